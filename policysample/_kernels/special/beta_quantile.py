"""The beta distribution's inverse CDF, as a logit, which keeps its digits near both 0 and 1.

Every loop has a fixed length. One that ran until all entries had converged would make a draw
depend on its neighbours, and a sharded batch communicate.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array
from policysample._kernels.special.beta_density import BetaAboutMean, beta_about_mean
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.exp import log_sigmoids

# With both concentrations this large, the fraction converges slowly, and a series is right to 1e-6.
_NEARLY_NORMAL = 150.0
# Enough to reach rounding, for concentrations from 1e-3 to 1e6.
_STEPS = {"float32": 3, "float64": 4}
_TERMS = {"float32": 20, "float64": 50}
_Pair = tuple[Array, Array]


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
        return numerator / (
            n + share + (a + n) / (a + (2 * n + 1)) * (lead + n * (1 + y)) + tail
        ), None

    terms = jnp.arange(_TERMS[a.dtype.name], 0, -1, dtype=a.dtype)
    rate = a / (a + 1) * lead + lax.scan(prepend, jnp.zeros_like(lead), terms)[0]
    return beta.log_density_of_logit(log_x, log_y) - jnp.log(rate), rate
