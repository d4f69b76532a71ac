"""The normal distribution's special functions, with their derivatives.

Most are integrals of `exp(-rate * d - d**2 / 2)` from 0: a tail, relative to its start.
The hazard at `t` is `pdf(t) / (1 - cdf(t))`, the excess is `hazard - t`, and the decay over a
distance is the integral of the hazard: the tail's mass falls by `exp(-decay)`. The references
underflow for a large rate and cancel for a small width, and the kernels do neither.
"""

import functools
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import HALF_LOG_TWO_PI, exp_remainder, polynomial
from policysample._core.types import Array
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.exp import exp_non_positive

# The fit of the excess maps [0, inf) onto [-1, 1), with this point in the middle.
_PIVOT = 4.0
# The integral up to infinity, at a `rate` of 0.
_HALF_MASS = math.sqrt(math.pi / 2)
# The quantile's fit is in sqrt(1 - log(1 - share**2)), from 1 up to this.
_LARGEST_ROOT = 4.25
_STEEPEST = 1e12
# Beyond this many standard deviations, the mass underflows even in float64.
_FARTHEST = 40.0
_Arrays = tuple[Array, ...]


@jax.custom_jvp
def standardize(distance: Array, log_std: Array) -> Array:
    """`distance / std`, in two factors so that a distance of 0 gives 0 when std underflows."""
    half = _inverse_root(log_std)
    return distance * half * half


def _inverse_root(log_std: Array) -> Array:
    return jnp.exp(jnp.minimum(-0.5 * log_std, math.log(jnp.finfo(log_std.dtype).max) - 1))


@standardize.defjvp
def _standardize_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    result, half = standardize(*primals), _inverse_root(primals[1])
    return result, tangents[0] * half * half - result * tangents[1]


@jax.custom_jvp
def variance_term(log_ratio: Array) -> Array:
    """`ratio - 1 - log(ratio)`, which a ratio of variances adds to twice the KL divergence."""
    return exp_remainder(log_ratio)


# The derivative is stored, since a CPU does not vectorise so long a formula over short rows.
variance_term.defjvps(
    lambda tangent, term, x: tangent * materialize(jnp.where(x > -1, term + x, jnp.exp(x) - 1))
)


def side_width(distance: Array, log_std: Array) -> Array:
    """The distance to a bound in standard deviations, made finite."""
    far = standardize(distance, log_std) > _FARTHEST
    return materialize(jnp.where(far, _FARTHEST, standardize(jnp.where(far, 0, distance), log_std)))


def tail_rate(gap: Array, log_std: Array) -> _Arrays:
    """The `rate` of a tail that starts `gap` from the mean, and the `log_std` that it is in."""
    steep = standardize(gap, log_std) > _STEEPEST
    # So far out, the density is exponential, and a narrower Gaussian nearby has the same tail.
    nearby_log_std = 2 * log_std - jnp.log(jnp.where(steep, gap, 1)) + math.log(_STEEPEST)
    rate = jnp.where(steep, _STEEPEST, standardize(jnp.where(steep, 0, gap), log_std))
    return materialize((rate, jnp.where(steep, nearby_log_std, log_std)))


def relative_log_density(rate: Array | float, distance: Array) -> Array:
    """The log of the integrand."""
    return -distance * (rate + 0.5 * distance)


def relative_density(rate: Array | float, distance: Array) -> Array:
    """The integrand."""
    return exp_non_positive(relative_log_density(rate, distance))


def tail_mass_reference(rate: Array, width: Array) -> Array:
    between = lax.erfc(rate / math.sqrt(2)) - lax.erfc((rate + width) / math.sqrt(2))
    return math.sqrt(math.pi / 2) * jnp.exp(rate * rate / 2) * between


@jax.custom_jvp
def tail_mass(rate: Array, width: Array) -> Array:
    """The integral up to `width`."""
    start, end = _excesses(rate, width)
    decay = materialize(_decay(rate, width, start, end))
    return materialize(-jnp.expm1(-decay) / (rate + start))


@tail_mass.defjvp
def _mass_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    (rate, width), (rate_dot, width_dot) = primals, tangents
    mass, edge = tail_mass(rate, width), relative_density(rate, width)
    edge, moment = materialize((edge, tail_moment(rate, width, mass, edge)))
    return mass, edge * width_dot - moment * rate_dot


def tail_moment_reference(rate: Array, width: Array, total: Array, edge: Array) -> Array:
    return 1 - edge - rate * total


def tail_moment(rate: Array, width: Array, total: Array, edge: Array) -> Array:
    """The integral of `d` times the density, given the mass and the density at `width`."""
    start, end = _excesses(rate, width)
    return start * total - edge * (width + end - start) / (rate + width + end)


def tail_quantile_reference(rate: Array, width: Array, nearer: Array, farther: Array) -> Array:
    share = nearer / (math.sqrt(math.pi / 2) * jnp.exp(rate * rate / 2))
    return math.sqrt(2) * lax.erf_inv(lax.erf(rate / math.sqrt(2)) + share) - rate


@jax.custom_jvp
def tail_quantile(rate: Array, width: Array, nearer: Array, farther: Array) -> Array:
    """The distance that parts `tail_mass(rate, width)` into `nearer` and `farther`.

    Either mass determines it, but the smaller one is more precise. `nearer` gets no gradient.
    """
    start, end = _excesses(rate, width)
    hazard = rate + start
    tail = relative_density(rate, width) / (rate + width + end) + farther
    spent = nearer * hazard
    target = jnp.where(spent < 0.5, -jnp.log1p(-spent), -jnp.log(tail * hazard))
    # A CPU runs these stages faster as loops of their own than as one long dependent chain.
    start, hazard, target = materialize((start, hazard, target))
    # The decay's curvature grows from `hazard * start` to 1 along the way.
    curvature = 1 - (1 - hazard * start) / (1 + jnp.sqrt(target) * target / (8 * hazard + target))
    distance = _step(target, hazard, curvature)
    for _ in range(3 if rate.dtype == jnp.float64 else 1):
        distance = materialize(distance)
        here = materialize(_excess(rate + distance))
        hazard, miss = rate + distance + here, target - _decay(rate, distance, start, here)
        distance += _step(materialize(miss), hazard, hazard * here)
    return materialize(jnp.clip(distance, 0, width))


@tail_quantile.defjvp
def _quantile_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    """Differentiate `farther = density(d) * mass(rate + d, width - d)`."""
    (rate, width, _, farther), (rate_dot, width_dot, _, farther_dot) = primals, tangents
    distance = tail_quantile(*primals)
    density, steeper, left = relative_density(rate, distance), rate + distance, width - distance
    rest, edge = farther / density, relative_density(steeper, left)
    moment = distance * rest + tail_moment(steeper, left, rest, edge)
    density, edge, moment = materialize((density, edge, moment))
    return distance, edge * width_dot - moment * rate_dot - farther_dot / density


def central_mass_reference(width: Array) -> Array:
    return tail_mass_reference(jnp.zeros_like(width), width)


@jax.custom_jvp
def central_mass(width: Array) -> Array:
    """`tail_mass` at a `rate` of 0."""
    return materialize(_HALF_MASS * lax.erf(width / math.sqrt(2)))


central_mass.defjvps(lambda tangent, _, width: tangent * relative_density(0, width))


@jax.custom_jvp
def central_moments(width: Array) -> _Arrays:
    """The integrals of `d` and `d**2` times the density up to `width`, at a `rate` of 0."""
    edge, square = relative_density(0, width), width * width
    terms = 16 if width.dtype == jnp.float64 else 8

    def series(power: int) -> Array:
        coefficients = 1 / np.cumprod(power + 1.0 + 2 * np.arange(terms))
        return edge * width ** (power + 1) * polynomial(square, coefficients.tolist())

    # The closed forms cancel on a narrow side.
    first = jnp.where(width < 1, series(1), 1 - edge)
    return materialize((first, jnp.where(width < 1, series(2), central_mass(width) - width * edge)))


@central_moments.defjvp
def _central_moments_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[_Arrays, _Arrays]:
    (width,), (width_dot,) = primals, tangents
    first_dot = width * relative_density(0, width) * width_dot
    return central_moments(width), (first_dot, width * first_dot)


def central_quantile_reference(nearer: Array, width: Array, farther: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(nearer / _HALF_MASS)


@jax.custom_jvp
def central_quantile(nearer: Array, width: Array, farther: Array) -> Array:
    """`tail_quantile` at a `rate` of 0, for a signed `nearer` and `farther` of at least 2**-25."""
    if width.dtype != jnp.float32:
        return jnp.sign(nearer) * tail_quantile(jnp.zeros_like(width), width, abs(nearer), farther)
    cut_off = relative_density(0, width) / (width + _excess(width))
    rest = materialize((farther + cut_off) / _HALF_MASS)
    root = jnp.sqrt(1 - jnp.log(rest * (2 - rest)))
    return materialize(nearer * polynomial(_to_unit(root), _quantile_series()))


# The first argument determines the quantile. The others only keep its digits in a tail.
central_quantile.defjvps(lambda tangent, d, *_: tangent / relative_density(0, d), None, None)


def log_tail_reference(z: Array) -> Array:
    return jnp.log(lax.erfc(z / math.sqrt(2)) / 2)


@jax.custom_jvp
def log_tail(z: Array) -> Array:
    """The log of the standard normal mass above `z`, to an absolute rounding error."""
    return _log_tail_and_hazard(z)[0]


@log_tail.defjvp
def _log_tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, hazard = _log_tail_and_hazard(*primals)
    return value, -hazard * tangents[0]


def _log_tail_and_hazard(z: Array) -> tuple[Array, Array]:
    z = materialize(z)
    size, log_density = jnp.where(z > 0, z, -z), -0.5 * z * z - HALF_LOG_TWO_PI
    hazard, density = size + _excess(size), exp_non_positive(log_density)
    # Above 0 this is the mass over the density, which cannot underflow.
    mass = materialize(jnp.where(z > 0, 1, hazard - density) / hazard)
    return jnp.log(mass) + jnp.where(z > 0, log_density, 0), jnp.where(z > 0, 1, density) / mass


def _step(decay: Array, hazard: Array, curvature: Array) -> Array:
    """The root of `hazard * d + curvature * d**2 / 2 = decay`."""
    linear = decay / hazard
    return 2 * linear / (1 + jnp.sqrt(jnp.maximum(1 + 2 * curvature * linear / hazard, 0)))


def _decay(rate: Array, distance: Array, start: Array, end: Array) -> Array:
    """`start` and `end` are the excess at both ends."""
    near, far = rate + start, rate + distance + end
    # Over a short distance the log of a ratio loses its digits, and Hermite's rule is exact.
    short = distance < 8 * float(jnp.finfo(distance.dtype).eps) ** 0.2
    by_hermite = distance * (0.5 * (start + end) + distance / 12 * (near * start - far * end))
    return jnp.where(short, by_hermite, jnp.log(far / near)) - relative_log_density(rate, distance)


def _excesses(rate: Array, width: Array) -> tuple[Array, Array]:
    """The excess at both ends."""
    return materialize((_excess(rate), _excess(rate + width)))


@jax.jit
def _excess(t: Array) -> Array:
    """For `t >= 0`, to rounding."""
    scale = 1 / (t + _PIVOT)
    terms = 26 if t.dtype == jnp.float64 else 11
    return scale * polynomial(1 - 2 * _PIVOT * scale, _excess_series(terms))


@functools.cache
def _excess_series(terms: int) -> tuple[float, ...]:
    def exact(t: float) -> float:
        if t < 1:
            return math.sqrt(2 / math.pi) * math.exp(-t * t / 2) / math.erfc(t / math.sqrt(2)) - t
        return functools.reduce(lambda tail, n: n / (t + tail), range(1000, 0, -1), 0.0)

    def scaled(points: np.ndarray) -> Any:
        return np.array([exact(t) * (t + _PIVOT) for t in _PIVOT * (1 + points) / (1 - points)])

    return _fit(scaled, terms)


def _to_unit(root: Array) -> Array:
    return (root - (_LARGEST_ROOT + 1) / 2) * (2 / (_LARGEST_ROOT - 1))


@functools.cache
def _quantile_series() -> tuple[float, ...]:
    """The polynomial in `root` that gives the quantile divided by `nearer`."""

    def ratio(points: np.ndarray) -> Any:
        shares = np.sqrt(-np.expm1(1 - (1 + (points + 1) * (_LARGEST_ROOT - 1) / 2) ** 2))
        quantiles = [-statistics.NormalDist().inv_cdf((1 - share) / 2) for share in shares]
        return quantiles / (shares * _HALF_MASS)

    return _fit(ratio, 18)


def _fit(f: Any, terms: int) -> tuple[float, ...]:
    chebyshev = np.polynomial.chebyshev
    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(f, terms - 1)).tolist())
