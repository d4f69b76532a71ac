"""One side of a truncated normal, measured from its anchor: the point of highest density.

At `d` standard deviations from an anchor that lies `slope` of them from the mean, the density is
`exp(-slope * d - d**2 / 2)` times the anchor's. Masses are in those units too, so they neither
underflow far out in a tail nor cancel in a narrow interval, as differences of the normal CDF do.

The hazard at `t` is `pdf(t) / (1 - cdf(t))`, the excess is `hazard - t`, and the decay over a
distance is the integral of the hazard: the tail's mass falls by `exp(-decay)`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._numerics import computed_once, exp_non_positive, polynomial
from policysample._types import Array

# Beyond this many standard deviations, no dtype holds any mass.
FARTHEST = 40.0
# The fit of the excess maps [0, inf) onto [-1, 1), with this point in the middle.
_PIVOT = 4.0

_Pair = tuple[Array, Array]


def log_density(slope: Array, distance: Array) -> Array:
    """Relative to the anchor's."""
    return -distance * (slope + 0.5 * distance)


@jax.custom_jvp
def mass(slope: Array, width: Array) -> Array:
    """The mass between the anchor and `width`."""
    start = _excess(slope)
    return -jnp.expm1(-_decay(slope, width, start, _excess(slope + width))) / (slope + start)


@mass.defjvp
def _mass_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    (slope, width), (slope_dot, width_dot) = primals, tangents
    total, edge = mass(slope, width), exp_non_positive(log_density(slope, width))
    return total, edge * width_dot - _moment(slope, width, total, edge) * slope_dot


def _moment(slope: Array, width: Array, total: Array, edge: Array) -> Array:
    """The integral of `d` times the density, given the mass and the density at `width`."""
    start, end = _excess(slope), _excess(slope + width)
    return start * total - edge * (width + end - start) / (slope + width + end)


@jax.custom_jvp
def quantile(slope: Array, width: Array, nearer: Array, farther: Array) -> Array:
    """The distance that parts a side's mass into `nearer` and `farther`.

    Either would do, but the smaller one has the digits. `nearer` counts as a constant.
    """
    start, end = _excess(slope), _excess(slope + width)
    hazard = slope + start
    tail = exp_non_positive(log_density(slope, width)) / (slope + width + end) + farther
    spent = nearer * hazard
    target = jnp.where(spent < 0.5, -jnp.log1p(-spent), -jnp.log(tail * hazard))
    # The decay's curvature grows from `hazard * start` to 1 along the way.
    curvature = 1 - (1 - hazard * start) / (1 + jnp.sqrt(target) * target / (8 * hazard + target))
    distance = _step(target, hazard, curvature)
    for _ in range(3 if slope.dtype == jnp.float64 else 1):
        here = _excess(slope + distance)
        hazard = slope + distance + here
        distance += _step(target - _decay(slope, distance, start, here), hazard, hazard * here)
    return computed_once(jnp.clip(distance, 0, width))


@quantile.defjvp
def _quantile_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> _Pair:
    """Differentiate `farther = density(d) * mass(slope + d, width - d)`."""
    (slope, width, _, farther), (slope_dot, width_dot, _, farther_dot) = primals, tangents
    distance = quantile(*primals)
    density = exp_non_positive(log_density(slope, distance))
    steeper, left = slope + distance, width - distance
    rest, edge = farther / density, exp_non_positive(log_density(steeper, left))
    moment = distance * rest + _moment(steeper, left, rest, edge)
    return distance, edge * width_dot - moment * slope_dot - farther_dot / density


def moments(slope: Array, left: Array, right: Array) -> _Pair:
    """The means of `d` and `d**2` over `[-left, right]`, for a signed `slope`, by quadrature.

    Closed forms cancel in a narrow interval, and this does not.
    """
    wide = slope.dtype == jnp.float64
    # Outside the window, the density has fallen by this many nats.
    fall, count = (40.0, 48) if wide else (20.0, 24)
    size = jnp.abs(lax.stop_gradient(slope))
    reach = 2 * fall / (size + jnp.hypot(size, math.sqrt(2 * fall)))
    left, right = (jnp.where(x < reach, x, reach)[..., None] for x in (left, right))
    nodes, weights = (
        jnp.expand_dims(jnp.asarray(x, slope.dtype), range(slope.ndim))
        for x in np.polynomial.legendre.leggauss(count)
    )
    distance = 0.5 * ((right - left) + (right + left) * nodes)
    shares = weights * exp_non_positive(log_density(slope[..., None], distance))
    total = shares.sum(-1)
    return (shares * distance).sum(-1) / total, (shares * distance * distance).sum(-1) / total


def _step(decay: Array, hazard: Array, curvature: Array) -> Array:
    """The root of `hazard * d + curvature * d**2 / 2 = decay`."""
    linear = decay / hazard
    return 2 * linear / (1 + jnp.sqrt(jnp.maximum(1 + 2 * curvature * linear / hazard, 0)))


def _decay(slope: Array, distance: Array, start: Array, end: Array) -> Array:
    """`start` and `end` are the excess at both ends."""
    near, far = slope + start, slope + distance + end
    # Over a short distance the log of a ratio loses its digits, and Hermite's rule is exact.
    short = distance < 8 * float(jnp.finfo(distance.dtype).eps) ** 0.2
    by_hermite = distance * (0.5 * (start + end) + distance / 12 * (near * start - far * end))
    return jnp.where(short, by_hermite, jnp.log(far / near)) - log_density(slope, distance)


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

    chebyshev = np.polynomial.chebyshev
    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, terms - 1)).tolist())
