"""Action distributions: one module each, all with the functions of `Head`."""

from policysample.heads import categorical, multivariate_normal, normal, tanh_normal
from policysample.heads._protocol import Head

__all__ = ["Head", "categorical", "multivariate_normal", "normal", "tanh_normal"]
