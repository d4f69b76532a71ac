"""The beta law's inverse CDF, as a logit, which keeps its digits near both 0 and 1.

Every loop has a fixed length. One that ran until all entries had converged would make a draw
depend on its neighbours, and a sharded batch communicate.
"""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._numerics import computed_once
from policysample._types import Array
from policysample.heads._beta_law import Law, law_of

# With both concentrations this large, the fraction converges slowly, and a series is right to 1e-6.
_NEARLY_NORMAL = 150.0
# Enough to reach rounding, for concentrations from 1e-3 to 1e6.
_STEPS = {"float32": 3, "float64": 4}
_TERMS = {"float32": 20, "float64": 50}


_Pair = tuple[Array, Array]


def logs_at(logit: Array) -> _Pair:
    """The logs of `x` and of `y = 1 - x`."""
    above = logit > 0
    # At 0 this takes one side throughout, so that every derivative is right.
    of_larger = -jnp.log1p(jnp.exp(jnp.where(above, -logit, logit)))
    return of_larger + jnp.where(above, 0, logit), of_larger - jnp.where(above, logit, 0)


@jax.custom_jvp
def quantile(a: Array, b: Array, uniforms: Array) -> Array:
    """For arrays of one shape and dtype. `uniforms` count as constants."""
    by_series = _by_series(a, b, _normal_at(uniforms))
    return computed_once(jnp.where(_is_nearly_normal(a, b), by_series, _by_search(a, b, uniforms)))


@quantile.defjvp
def _quantile_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> _Pair:
    """The logit moves so as to keep the CDF where it is."""
    (a, b, uniforms), (a_dot, b_dot, _) = primals, tangents
    logit, one = quantile(a, b, uniforms), jnp.ones_like(a)
    upper = logit > jnp.log((a + 1) / (b + 1))
    logs, noise = computed_once((logs_at(jnp.where(upper, -logit, logit)), _normal_at(uniforms)))

    def forms(a: Array, b: Array) -> tuple[Array, ...]:
        return _by_series(a, b, noise), *_log_cdf(_reflected(law_of(a, b), upper), *logs)

    def partial(of_a: Array) -> Array:
        along = jnp.where(of_a, one, 0), jnp.where(of_a, 0, one)
        (_, _, slope), (of_series, of_log_cdf, _) = jax.jvp(forms, (a, b), along)
        of_search = jnp.where(upper, of_log_cdf, -of_log_cdf) / slope
        return jnp.where(_is_nearly_normal(a, b), of_series, of_search)

    # Taken forward, the two partials leave nothing of the loop for a backward pass to store.
    to_a, to_b = jax.vmap(partial)(jnp.array([True, False]))
    return logit, to_a * a_dot + to_b * b_dot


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

    The fraction converges below a pivot near the mean. A draw above it is found in the reflected
    law, in which it lies below.
    """
    law = law_of(a, b)
    pivot = -jnp.log1p((b + 1) / (a + 1)), -jnp.log1p((a + 1) / (b + 1))
    upper = computed_once(jnp.log(uniforms) > _log_cdf(law, *pivot)[0])
    target = jnp.log(jnp.where(upper, 1 - uniforms, uniforms))
    law, target, start = computed_once(
        (_reflected(law, upper), target, jnp.where(upper, *pivot[::-1]))
    )

    def improve(log_x: Array, _: None) -> tuple[Array, None]:
        """Step to the root of the local quadratic."""
        y = -jnp.expm1(log_x)
        log_cdf, slope = _log_cdf(law, log_x, _log_of_rest(log_x))
        slope /= y
        newton = (target - log_cdf) / slope
        bend = law.a - (law.b - 1) * jnp.exp(log_x) / y - slope
        step = 2 * newton / (1 + jnp.sqrt(jnp.maximum(1 + 2 * bend * newton, 0.0625)))
        return jnp.minimum(log_x + step, start), None

    log_x, _ = lax.scan(improve, start, length=_STEPS[a.dtype.name])
    logit = log_x - _log_of_rest(log_x)
    return jnp.where(upper, -logit, logit)


def _log_of_rest(log_x: Array) -> Array:
    return jnp.where(log_x < -0.7, jnp.log1p(-jnp.exp(log_x)), jnp.log(-jnp.expm1(log_x)))


def _reflected(law: Law, where: Array) -> Law:
    mirror = Law(law.b, law.a, law.log_rest, law.log_mean, law.log_peak)
    return Law(*(jnp.where(where, x, y) for x, y in zip(mirror, law, strict=True)))


@jax.jit
def _log_cdf(law: Law, log_x: Array, log_y: Array) -> _Pair:
    """The log of the CDF, and its slope in the logit, for `x` below the pivot.

    That slope is the continued fraction of DiDonato and Morris (1992), summed from its far end.
    """
    (a, b, *_), (x, y) = law, computed_once((jnp.exp(log_x), jnp.exp(log_y)))
    lead = a * y - b * x + 1

    def prepend(tail: Array, n: Array) -> tuple[Array, None]:
        behind = 1 / (a + (2 * n - 1))
        share = n * (b - n) * x * behind
        numerator = (a + (n - 1)) * behind * (a + b + (n - 1)) * x * share
        return numerator / (
            n + share + (a + n) / (a + (2 * n + 1)) * (lead + n * (1 + y)) + tail
        ), None

    terms = jnp.arange(_TERMS[a.dtype.name], 0, -1, dtype=a.dtype)
    slope = a / (a + 1) * lead + lax.scan(prepend, jnp.zeros_like(lead), terms)[0]
    return law.log_density_of_logit(log_x, log_y) - jnp.log(slope), slope
