"""Integrals of `exp(-rate * d - d**2 / 2)` from 0: a normal tail, relative to its start.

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

from policysample._core.arithmetic import HALF_LOG_TWO_PI, polynomial
from policysample._core.types import Array
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.exp import exp_non_positive

# The fit of the excess maps [0, inf) onto [-1, 1), with this point in the middle.
_PIVOT = 4.0
# The integral up to infinity, at a `rate` of 0.
_HALF_MASS = math.sqrt(math.pi / 2)
# The quantile's fit is in sqrt(1 - log(1 - share**2)), from 1 up to this.
_LARGEST_ROOT = 4.25


def relative_log_density(rate: Array | float, distance: Array) -> Array:
    """The log of the integrand."""
    return -distance * (rate + 0.5 * distance)


def tail_mass_reference(rate: Array, width: Array) -> Array:
    between = lax.erfc(rate / math.sqrt(2)) - lax.erfc((rate + width) / math.sqrt(2))
    return math.sqrt(math.pi / 2) * jnp.exp(rate * rate / 2) * between


def tail_mass(rate: Array, width: Array) -> Array:
    """The integral up to `width`."""
    start, end = _excesses(rate, width)
    decay = materialize(_decay(rate, width, start, end))
    return materialize(-jnp.expm1(-decay) / (rate + start))


def tail_moment_reference(rate: Array, width: Array, total: Array, edge: Array) -> Array:
    return 1 - edge - rate * total


def tail_moment(rate: Array, width: Array, total: Array, edge: Array) -> Array:
    """The integral of `d` times the density, given the mass and the density at `width`."""
    start, end = _excesses(rate, width)
    return start * total - edge * (width + end - start) / (rate + width + end)


def tail_quantile_reference(rate: Array, width: Array, nearer: Array, farther: Array) -> Array:
    share = nearer / (math.sqrt(math.pi / 2) * jnp.exp(rate * rate / 2))
    return math.sqrt(2) * lax.erf_inv(lax.erf(rate / math.sqrt(2)) + share) - rate


def tail_quantile(rate: Array, width: Array, nearer: Array, farther: Array) -> Array:
    """The distance that parts `tail_mass(rate, width)` into `nearer` and `farther`."""
    start, end = _excesses(rate, width)
    hazard = rate + start
    tail = exp_non_positive(relative_log_density(rate, width)) / (rate + width + end) + farther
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


def central_mass_reference(width: Array) -> Array:
    return tail_mass_reference(jnp.zeros_like(width), width)


def central_mass(width: Array) -> Array:
    """`tail_mass` at a `rate` of 0."""
    return materialize(_HALF_MASS * lax.erf(width / math.sqrt(2)))


def central_quantile_reference(nearer: Array, width: Array, farther: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(nearer / _HALF_MASS)


def central_quantile(nearer: Array, width: Array, farther: Array) -> Array:
    """`tail_quantile` at a `rate` of 0, for a signed `nearer` and `farther` of at least 2**-25."""
    if width.dtype != jnp.float32:
        return jnp.sign(nearer) * tail_quantile(jnp.zeros_like(width), width, abs(nearer), farther)
    cut_off = exp_non_positive(-0.5 * width * width) / (width + _excess(width))
    rest = materialize((farther + cut_off) / _HALF_MASS)
    root = jnp.sqrt(1 - jnp.log(rest * (2 - rest)))
    return materialize(nearer * polynomial(_to_unit(root), _quantile_series()))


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
