"""distrax's distributions and bijectors, for programs that change only their import.

The classes have distrax's arguments, methods, shapes and broadcasting, and need neither distrax nor
TensorFlow Probability. They are pytrees, so `jit`, `vmap` and `scan` can take and return them. A
seed gives other samples than in distrax. The manual's porting page lists the other differences.

Examples:
    >>> from policysample import distrax_compat as distrax
    >>> policy = distrax.MultivariateNormalDiag(jnp.zeros((4, 2)), jnp.ones(2))
    >>> action, log_prob = policy.sample_and_log_prob(seed=jax.random.key(0))
    >>> action.shape, log_prob.shape
    ((4, 2), (4,))
"""

from typing import NoReturn

from policysample.distrax_compat._bijectors import Bijector, Block, Chain, ScalarAffine, Tanh
from policysample.distrax_compat._continuous import Beta, Normal, Uniform
from policysample.distrax_compat._discrete import (
    Bernoulli,
    Categorical,
    EpsilonGreedy,
    Greedy,
    Softmax,
)
from policysample.distrax_compat._distribution import Distribution
from policysample.distrax_compat._multivariate import (
    Independent,
    MultivariateNormalDiag,
    MultivariateNormalTri,
)
from policysample.distrax_compat._transformed import Transformed

__all__ = [
    "Bernoulli",
    "Beta",
    "Bijector",
    "Block",
    "Categorical",
    "Chain",
    "Distribution",
    "EpsilonGreedy",
    "Greedy",
    "Independent",
    "MultivariateNormalDiag",
    "MultivariateNormalTri",
    "Normal",
    "ScalarAffine",
    "Softmax",
    "Tanh",
    "Transformed",
    "Uniform",
]

# Programs name these in annotations. In distrax they also admit TensorFlow Probability's classes.
DistributionLike = Distribution
BijectorLike = Bijector


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"{__name__} does not offer {name!r}. It has {', '.join(__all__)}.")
