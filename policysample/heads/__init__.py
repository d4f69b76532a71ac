"""Action distributions (policy heads). Each is a module with the functions of `Head`."""

from policysample.heads import (
    bernoulli,
    beta,
    categorical,
    dirichlet,
    multi_categorical,
    multivariate_normal,
    normal,
    tanh_normal,
    truncated_normal,
)
from policysample.heads._composite import Composite
from policysample.heads._define import define
from policysample.heads._estimators import estimate_entropy, estimate_kl
from policysample.heads._mixture import Mixture
from policysample.heads._protocol import Head, RawActions, Traits, traits_of

__all__ = [
    "Composite",
    "Head",
    "Mixture",
    "RawActions",
    "Traits",
    "bernoulli",
    "beta",
    "categorical",
    "define",
    "dirichlet",
    "estimate_entropy",
    "estimate_kl",
    "multi_categorical",
    "multivariate_normal",
    "normal",
    "tanh_normal",
    "traits_of",
    "truncated_normal",
]
