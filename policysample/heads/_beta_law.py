"""The beta law on (0, 1), in forms that do not cancel at large concentrations.

`lgamma(a) + lgamma(b) - lgamma(a + b)` loses a digit for each factor of ten in `a` and `b`. Here
the large terms of Stirling's formula are cancelled by hand, and only its remainders are computed.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from policysample._numerics import computed_once, exp_remainder, polynomial
from policysample._types import Array
from policysample.heads._gaussian import HALF_LOG_TWO_PI

# The remainder is this series in 1 / x**2, over x.
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


class Law(NamedTuple):
    """The concentrations, the logs of the mean and of one less the mean, and `log_peak`.

    `log_peak` is the log-density of `logit(x)` at its largest, where `x` is the mean.
    """

    a: Array
    b: Array
    log_mean: Array
    log_rest: Array
    log_peak: Array

    def log_density_of_logit(self, log_x: Array, log_y: Array) -> Array:
        """At `x`, given the logs of `x` and of `y = 1 - x`."""
        of_x, of_y = exp_remainder(log_x - self.log_mean), exp_remainder(log_y - self.log_rest)
        return self.log_peak - self.a * of_x - self.b * of_y

    def log_density(self, log_x: Array, log_y: Array) -> Array:
        """That of `x` itself."""
        return self.log_density_of_logit(log_x, log_y) - log_x - log_y


@jax.jit
def law_of(a: Array, b: Array) -> Law:
    """For positive concentrations of one shape and dtype."""
    log_mean, log_rest = -jnp.log1p(b / a), -jnp.log1p(a / b)
    remainders = _remainder(a + b) - _remainder(a) - _remainder(b)
    log_peak = 0.5 * jnp.log(a * (b / (a + b))) - HALF_LOG_TWO_PI + remainders
    return Law(a, b, *computed_once((log_mean, log_rest, log_peak)))


def entropy(law: Law) -> Array:
    """Of each entry."""
    of_x, of_y = _mean_log_ratios(law)
    return law.log_mean + law.log_rest - law.log_peak - (law.a - 1) * of_x - (law.b - 1) * of_y


def kl(p: Law, q: Law) -> Array:
    """KL(p || q) of each entry."""
    of_x, of_y = _mean_log_ratios(p)
    at_the_mean = p.log_peak - q.log_density_of_logit(p.log_mean, p.log_rest)
    return at_the_mean + (p.a - q.a) * of_x + (p.b - q.b) * of_y


def _mean_log_ratios(law: Law) -> tuple[Array, Array]:
    """The means of `log(x) - log_mean` and of `log(y) - log_rest`."""
    of_a, of_b, of_sum = (_digamma_less_log(x) for x in (law.a, law.b, law.a + law.b))
    return of_a - of_sum, of_b - of_sum


def _shift(x: Array) -> int:
    """How far to step up before Stirling's series is exact in this dtype."""
    return 12 if x.dtype == jnp.float64 else 4


@jax.custom_jvp
def _remainder(x: Array) -> Array:
    """`lgamma(x)`, less Stirling's formula."""
    steps = _shift(x)
    inverse = 1 / (x + steps)
    product = math.prod((x + step) * inverse for step in range(1, steps))
    series = inverse * polynomial(inverse * inverse, _STIRLING_SERIES)
    return series + ((x + 0.5) * jnp.log1p(steps / x) - steps) - jnp.log(product)


@jax.jit
def _digamma_less_log(x: Array) -> Array:
    steps = _shift(x)
    inverse = 1 / (x + steps)
    slopes = [-(2 * i + 1) * term for i, term in enumerate(_STIRLING_SERIES)]
    series = inverse * (inverse * polynomial(inverse * inverse, slopes) - 0.5)
    return series + (jnp.log1p(steps / x) - sum(1 / (x + step) for step in range(steps)))


_remainder.defjvps(lambda tangent, _, x: tangent * (_digamma_less_log(x) + 0.5 / x))
