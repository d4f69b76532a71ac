"""The beta distribution's density, and its inverse CDF as a logit, which is precise near 0 and 1.

`lgamma(a) + lgamma(b) - lgamma(a + b)` loses a digit for each factor of ten in `a` and `b`. Here
the large terms of Stirling's formula are cancelled by hand, and only its remainders are computed.

Every loop has a fixed length. One that ran until all entries had converged would make a draw
depend on its neighbours, and a sharded batch communicate.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import HALF_LOG_TWO_PI, exp_remainder, polynomial
from policysample._core.types import Array
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.exp import log_sigmoids

# The remainder is this series in 1 / x**2, over x.
_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
# With both concentrations this large, the fraction converges slowly, and a series is right to 1e-6.
_NEARLY_NORMAL = 150.0
# Enough to reach rounding, for concentrations from 1e-3 to 1e6.
_STEPS = {"float32": 3, "float64": 4}
_TERMS = {"float32": 20, "float64": 50}
_Pair = tuple[Array, Array]


class BetaAboutMean(NamedTuple):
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
        excess_x, excess_y = map(exp_remainder, (log_x - self.log_mean, log_y - self.log_rest))
        return self.log_peak - self.a * excess_x - self.b * excess_y


def beta_about_mean_reference(a: Array, b: Array) -> BetaAboutMean:
    log_mean, log_rest = jnp.log(a / (a + b)), jnp.log(b / (a + b))
    log_beta = lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)
    return BetaAboutMean(a, b, log_mean, log_rest, a * log_mean + b * log_rest - log_beta)


@jax.jit
def beta_about_mean(a: Array, b: Array) -> BetaAboutMean:
    """For positive concentrations of one shape and dtype."""
    log_mean, log_rest = -jnp.log1p(b / a), -jnp.log1p(a / b)
    remainders = stirling_remainder(a + b) - stirling_remainder(a) - stirling_remainder(b)
    log_peak = 0.5 * jnp.log(a * (b / (a + b))) - HALF_LOG_TWO_PI + remainders
    return BetaAboutMean(a, b, *materialize((log_mean, log_rest, log_peak)))


def _shift(x: Array) -> int:
    """How far to step up before Stirling's series is exact in this dtype."""
    return 12 if x.dtype == jnp.float64 else 4


def stirling_remainder_reference(x: Array) -> Array:
    return lax.lgamma(x) - ((x - 0.5) * jnp.log(x) - x + HALF_LOG_TWO_PI)


@jax.custom_jvp
def stirling_remainder(x: Array) -> Array:
    """`lgamma(x)`, less Stirling's formula."""
    steps = _shift(x)
    inverse = 1 / (x + steps)
    product = math.prod((x + step) * inverse for step in range(1, steps))
    series = inverse * polynomial(inverse * inverse, _STIRLING_SERIES)
    return series + ((x + 0.5) * jnp.log1p(steps / x) - steps) - jnp.log(product)


def digamma_minus_log_reference(x: Array) -> Array:
    return lax.digamma(x) - jnp.log(x)


@jax.jit
def digamma_minus_log(x: Array) -> Array:
    """For positive `x`, with all its digits where it is small."""
    steps = _shift(x)
    inverse = 1 / (x + steps)
    derivatives = [-(2 * i + 1) * term for i, term in enumerate(_STIRLING_SERIES)]
    series = inverse * (inverse * polynomial(inverse * inverse, derivatives) - 0.5)
    return series + (jnp.log1p(steps / x) - sum(1 / (x + step) for step in range(steps)))


stirling_remainder.defjvps(lambda tangent, _, x: tangent * (digamma_minus_log(x) + 0.5 / x))


def beta_logit_quantile_reference(a: Array, b: Array, uniforms: Array) -> Array:
    def bisect(logit: Array, step: Array) -> tuple[Array, None]:
        return logit + jnp.sign(uniforms - lax.betainc(a, b, jax.nn.sigmoid(logit))) * step, None

    return lax.scan(bisect, jnp.zeros_like(a), 32 * 0.5 ** jnp.arange(60, dtype=a.dtype))[0]


@jax.custom_jvp
def beta_logit_quantile(a: Array, b: Array, uniforms: Array) -> Array:
    """For arrays of one shape and dtype."""
    by_series = _by_series(a, b, _normal_at(uniforms))
    return materialize(jnp.where(_is_nearly_normal(a, b), by_series, _by_search(a, b, uniforms)))


@beta_logit_quantile.defjvp
def _quantile_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> _Pair:
    """Implicit reparameterization: with the CDF fixed, the logit moves by `-d cdf / density`."""
    (a, b, uniforms), (a_dot, b_dot, _) = primals, tangents
    logit = beta_logit_quantile(a, b, uniforms)
    along_a, along_b = beta_quantile_partials(a, b, uniforms, logit)
    return logit, along_a * a_dot + along_b * b_dot


def beta_quantile_partials_reference(a: Array, b: Array, uniforms: Array, logit: Array) -> _Pair:
    at, step = functools.partial(beta_logit_quantile_reference, uniforms=uniforms), 1e-4
    along_a, along_b = at(a + step, b) - at(a - step, b), at(a, b + step) - at(a, b - step)
    return along_a / (2 * step), along_b / (2 * step)


def beta_quantile_partials(a: Array, b: Array, uniforms: Array, logit: Array) -> _Pair:
    """The partial derivatives in `a` and `b` of `logit = beta_logit_quantile(a, b, uniforms)`."""
    one = jnp.ones_like(a)
    upper = logit > jnp.log((a + 1) / (b + 1))
    logs, noise = materialize((log_sigmoids(jnp.where(upper, -logit, logit)), _normal_at(uniforms)))

    def estimates(a: Array, b: Array) -> tuple[Array, ...]:
        return _by_series(a, b, noise), *_log_cdf(_reflected(beta_about_mean(a, b), upper), *logs)

    def partial(is_along_a: Array) -> Array:
        along = jnp.where(is_along_a, one, 0), jnp.where(is_along_a, 0, one)
        (_, _, rate), (series_tangent, log_cdf_tangent, _) = jax.jvp(estimates, (a, b), along)
        search_tangent = jnp.where(upper, log_cdf_tangent, -log_cdf_tangent) / rate
        return jnp.where(_is_nearly_normal(a, b), series_tangent, search_tangent)

    # Taken forward, the two partials leave nothing of the loop for a backward pass to store.
    along_a, along_b = jax.vmap(partial)(jnp.array([True, False]))
    return along_a, along_b


def _normal_at(uniforms: Array) -> Array:
    # Under jax 0.10.2, `ndtri` refuses an explicitly sharded array.
    return 2**0.5 * lax.erf_inv(2 * uniforms - 1)


def _is_nearly_normal(a: Array, b: Array) -> Array:
    return (a >= _NEARLY_NORMAL) & (b >= _NEARLY_NORMAL)


def _by_series(a: Array, b: Array, z: Array) -> Array:
    """Cornish and Fisher's expansion to third order, from the cumulants of `log(Ga) - log(Gb)`."""
    # In 1 / (a - 1/2), each polygamma function is its first term, but for a share of that squared.
    s, t = (1 / (jnp.where(x >= _NEARLY_NORMAL, x, _NEARLY_NORMAL) - 0.5) for x in (a, b))
    mean, std = jnp.log(t / s) + (s * s - t * t) / 24, jnp.sqrt(s + t - (s**3 + t**3) / 12)
    s, t = s / std, t / std
    skew, kurtosis, fifth = (t - s), 2 * (s * s - s * t + t * t), 6 * (t - s) * (s * s + t * t)
    square = z * z
    first = skew * (square - 1) / 6
    second = z * (kurtosis * (square - 3) / 24 - skew**2 * (2 * square - 5) / 36)
    third = (
        fifth * ((square - 6) * square + 3) / 120
        - skew * kurtosis * ((square - 5) * square + 2) / 24
        + skew**3 * ((12 * square - 53) * square + 17) / 324
    )
    return mean + std * (z + first + second + third)


def _by_search(a: Array, b: Array, uniforms: Array) -> Array:
    """Solve for `log(x)`, in which the log of the CDF is nearly linear or quadratic.

    The fraction converges below a pivot near the mean. A draw above that pivot lies below the
    reflected distribution's, and is solved there.
    """
    beta = beta_about_mean(a, b)
    pivot = -jnp.log1p((b + 1) / (a + 1)), -jnp.log1p((a + 1) / (b + 1))
    upper = materialize(jnp.log(uniforms) > _log_cdf(beta, *pivot)[0])
    target = jnp.log(jnp.where(upper, 1 - uniforms, uniforms))
    beta, target, start = materialize(
        (_reflected(beta, upper), target, jnp.where(upper, *pivot[::-1]))
    )

    def improve(log_x: Array, _: None) -> tuple[Array, None]:
        """Step to the root of the local quadratic."""
        y = -jnp.expm1(log_x)
        log_cdf, rate = _log_cdf(beta, log_x, _log1mexp(log_x))
        rate /= y
        newton = (target - log_cdf) / rate
        curvature = beta.a - (beta.b - 1) * jnp.exp(log_x) / y - rate
        step = 2 * newton / (1 + jnp.sqrt(jnp.maximum(1 + 2 * curvature * newton, 0.0625)))
        return jnp.minimum(log_x + step, start), None

    log_x, _ = lax.scan(improve, start, length=_STEPS[a.dtype.name])
    logit = log_x - _log1mexp(log_x)
    return jnp.where(upper, -logit, logit)


def _log1mexp(log_x: Array) -> Array:
    return jnp.where(log_x < -0.7, jnp.log1p(-jnp.exp(log_x)), jnp.log(-jnp.expm1(log_x)))


def _reflected(beta: BetaAboutMean, where: Array) -> BetaAboutMean:
    mirror = BetaAboutMean(beta.b, beta.a, beta.log_rest, beta.log_mean, beta.log_peak)
    return BetaAboutMean(*(jnp.where(where, x, y) for x, y in zip(mirror, beta, strict=True)))


@jax.jit
def _log_cdf(beta: BetaAboutMean, log_x: Array, log_y: Array) -> _Pair:
    """The log of the CDF, and its derivative in the logit, for `x` below the pivot.

    The latter is the continued fraction of DiDonato and Morris (1992), summed from its far end.
    """
    (a, b, *_), (x, y) = beta, materialize((jnp.exp(log_x), jnp.exp(log_y)))
    lead = a * y - b * x + 1

    def prepend(tail: Array, n: Array) -> tuple[Array, None]:
        behind = 1 / (a + (2 * n - 1))
        share = n * (b - n) * x * behind
        numerator = (a + (n - 1)) * behind * (a + b + (n - 1)) * x * share
        denominator = n + share + (a + n) / (a + (2 * n + 1)) * (lead + n * (1 + y))
        return numerator / (denominator + tail), None

    terms = jnp.arange(_TERMS[a.dtype.name], 0, -1, dtype=a.dtype)
    rate = a / (a + 1) * lead + lax.scan(prepend, jnp.zeros_like(lead), terms)[0]
    return beta.log_density_of_logit(log_x, log_y) - jnp.log(rate), rate
