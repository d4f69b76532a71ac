"""The elementwise truncated normal, split into the two sides of its mode.

At `d` standard deviations from a mode that lies `rate` of them from the mean, the density is
`exp(-rate * d - d**2 / 2)` times the mode's. Masses are in those units too, so they neither
underflow far out in a tail nor cancel in a narrow interval, as differences of the normal CDF do.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import polynomial
from policysample._core.types import Array
from policysample._kernels.special import normal_tail
from policysample._kernels.special.normal_tail import relative_log_density, tail_moment
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.exp import exp_non_positive
from policysample.heads._bounds import Bounds
from policysample.heads._gaussian import Gaussian, standardize

_STEEPEST = 1e12
# Beyond this many standard deviations, the mass underflows even in float64.
_FARTHEST = 40.0
_Arrays = tuple[Array, ...]


@dataclasses.dataclass
class TruncatedNormal:
    """Widths and masses are those of each side. `rate` is negative for a mean above the bounds."""

    interval: Bounds
    log_std: Array
    mode: Array
    rate: Array
    left_width: Array
    right_width: Array
    left_mass: Array
    right_mass: Array

    def distance_to(self, action: Array) -> Array:
        """The action's signed distance from the mode, in standard deviations."""
        return standardize(action - self.mode, self.log_std)

    def log_density(self, distance: Array) -> Array:
        """The log-density of the action at this distance from the mode."""
        return relative_log_density(self.rate, distance) - self._log_mass

    def quantile(self, uniforms: Array) -> Array:
        """The inverse CDF, as a distance from the mode."""
        past_mode = uniforms * self.right_mass - (1 - uniforms) * self.left_mass
        to_left = past_mode < 0
        width = jnp.where(to_left, self.left_width, self.right_width)
        farther = jnp.where(to_left, uniforms, 1 - uniforms) * (self.left_mass + self.right_mass)
        return self._distance(past_mode, width, farther)

    def entropy(self) -> Array:
        """The entropy of each entry."""
        mean, square = self._moments()
        return self._log_mass + self.rate * mean + 0.5 * square

    def kl(self, other: "TruncatedNormal") -> Array:
        """KL(self || other) of each entry, if `other` covers this interval."""
        mean, square = self._moments()
        # A distance `d` from this mode is `shift + ratio * d` from the mode of `other`.
        shift, ratio = other.distance_to(self.mode), jnp.exp(self.log_std - other.log_std)
        return (
            -(self._log_mass + other.log_density(shift))
            + (ratio * (other.rate + shift) - self.rate) * mean
            + 0.5 * (ratio * ratio - 1) * square
        )

    @property
    def _log_mass(self) -> Array:
        return jnp.log(self.left_mass + self.right_mass) + self.log_std

    def _distance(self, past_mode: Array, width: Array, farther: Array) -> Array:
        """The distance up to which the mass is `past_mode`, which has the distance's sign."""
        sign = jnp.where(past_mode < 0, -1, jnp.ones_like(width))
        return sign * _quantile(
            sign * self.rate, width, lax.stop_gradient(sign * past_mode), farther
        )

    def _moments(self) -> _Arrays:
        """The means of `d` and `d**2`, by quadrature, since a tail's closed forms cancel."""
        rate = self.rate
        wide = rate.dtype == jnp.float64
        # Outside the window, the density has fallen by this many nats.
        fall, count = (40.0, 48) if wide else (20.0, 24)
        size = jnp.abs(lax.stop_gradient(rate))
        reach = 2 * fall / (size + jnp.hypot(size, math.sqrt(2 * fall)))
        left, right = (
            jnp.where(x < reach, x, reach)[..., None] for x in (self.left_width, self.right_width)
        )
        nodes, weights = (
            jnp.expand_dims(jnp.asarray(x, rate.dtype), range(rate.ndim))
            for x in np.polynomial.legendre.leggauss(count)
        )
        distance = 0.5 * ((right - left) + (right + left) * nodes)
        shares = weights * _density(rate[..., None], distance)
        total = shares.sum(-1)
        return (shares * distance).sum(-1) / total, (shares * distance * distance).sum(-1) / total


class _Central(TruncatedNormal):
    """A mean within the bounds has a `rate` of 0, and formulas that cost a third as much."""

    def entropy(self) -> Array:
        # It needs only the second moment's absolute digits, which the closed form keeps.
        edges = sum(width * _density(0, width) for width in (self.left_width, self.right_width))
        log_mass = jnp.log(self.left_mass + self.right_mass)
        return log_mass + self.log_std + 0.5 - 0.5 * edges * jnp.exp(-log_mass)

    def _distance(self, past_mode: Array, width: Array, farther: Array) -> Array:
        return _central_quantile(past_mode, width, farther)

    def _moments(self) -> _Arrays:
        left, right = _central_moments(self.left_width), _central_moments(self.right_width)
        scale = 1 / (self.left_mass + self.right_mass)
        return materialize(((right[0] - left[0]) * scale, (right[1] + left[1]) * scale))


def truncate(gaussian: Gaussian, interval: Bounds) -> TruncatedNormal:
    """Truncate `gaussian` to `interval`. All the arrays have one shape and dtype."""
    mean, log_std = gaussian
    below, above, mode = mean < interval.low, mean > interval.high, interval.clip(mean)

    gap = jnp.where(below, mode - mean, jnp.where(above, mean - mode, 0))
    steep = standardize(gap, log_std) > _STEEPEST
    # So far out, the density is exponential, and a narrower Gaussian nearby has the same tail.
    nearby_log_std = 2 * log_std - jnp.log(jnp.where(steep, gap, 1)) + math.log(_STEEPEST)
    rate = jnp.where(steep, _STEEPEST, standardize(jnp.where(steep, 0, gap), log_std))
    rate, log_std = materialize((rate, jnp.where(steep, nearby_log_std, log_std)))

    # With a mean beyond a bound, that side has no width, and its gradient could be 0 * inf.
    left = _width(jnp.where(below, 0, mode - interval.low), log_std)
    right = _width(jnp.where(above, 0, interval.high - mode), log_std)
    outer = _mass(rate, jnp.where(above, left, right))
    masses = jnp.where(above, outer, _central_mass(left)), jnp.where(above, 0, outer)
    rate = jnp.where(above, -rate, rate)
    return TruncatedNormal(interval, log_std, mode, rate, left, right, *masses)


def truncate_central(gaussian: Gaussian, interval: Bounds) -> TruncatedNormal:
    """`truncate`, for an `interval` that holds the mean."""
    mean, log_std = gaussian
    widths = _width(mean - interval.low, log_std), _width(interval.high - mean, log_std)
    rate = jnp.zeros_like(mean)
    return _Central(interval, log_std, mean, rate, *widths, *map(_central_mass, widths))


def _width(distance: Array, log_std: Array) -> Array:
    far = standardize(distance, log_std) > _FARTHEST
    return materialize(jnp.where(far, _FARTHEST, standardize(jnp.where(far, 0, distance), log_std)))


def _density(rate: Array | float, distance: Array) -> Array:
    return exp_non_positive(relative_log_density(rate, distance))


@jax.custom_jvp
def _mass(rate: Array, width: Array) -> Array:
    """The mass between the mode and `width`."""
    return normal_tail.tail_mass(rate, width)


@_mass.defjvp
def _mass_jvp(primals: _Arrays, tangents: _Arrays) -> _Arrays:
    (rate, width), (rate_dot, width_dot) = primals, tangents
    mass, edge = _mass(rate, width), _density(rate, width)
    edge, moment = materialize((edge, tail_moment(rate, width, mass, edge)))
    return mass, edge * width_dot - moment * rate_dot


@jax.custom_jvp
def _quantile(rate: Array, width: Array, nearer: Array, farther: Array) -> Array:
    """The distance that splits a side's mass into `nearer` and `farther`.

    Either mass determines it, but the smaller one is more precise. `nearer` gets no gradient.
    """
    return normal_tail.tail_quantile(rate, width, nearer, farther)


@_quantile.defjvp
def _quantile_jvp(primals: _Arrays, tangents: _Arrays) -> _Arrays:
    """Differentiate `farther = density(d) * mass(rate + d, width - d)`."""
    (rate, width, _, farther), (rate_dot, width_dot, _, farther_dot) = primals, tangents
    distance = _quantile(*primals)
    density, steeper, left = _density(rate, distance), rate + distance, width - distance
    rest, edge = farther / density, _density(steeper, left)
    moment = distance * rest + tail_moment(steeper, left, rest, edge)
    density, edge, moment = materialize((density, edge, moment))
    return distance, edge * width_dot - moment * rate_dot - farther_dot / density


_central_mass = jax.custom_jvp(normal_tail.central_mass)
_central_mass.defjvps(lambda tangent, _, width: tangent * _density(0, width))
# The first argument determines the quantile. The others only keep its digits in a tail.
_central_quantile = jax.custom_jvp(normal_tail.central_quantile)
_central_quantile.defjvps(lambda tangent, distance, *_: tangent / _density(0, distance), None, None)


@jax.custom_jvp
def _central_moments(width: Array) -> _Arrays:
    """The integrals of `d` and `d**2` times the density up to `width`, at a `rate` of 0."""
    edge, square = _density(0, width), width * width
    terms = 16 if width.dtype == jnp.float64 else 8

    def series(power: int) -> Array:
        coefficients = 1 / np.cumprod(power + 1.0 + 2 * np.arange(terms))
        return edge * width ** (power + 1) * polynomial(square, coefficients.tolist())

    # The closed forms cancel on a narrow side.
    return (
        jnp.where(width < 1, series(1), 1 - edge),
        jnp.where(width < 1, series(2), _central_mass(width) - width * edge),
    )


@_central_moments.defjvp
def _central_moments_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[_Arrays, _Arrays]:
    (width,), (width_dot,) = primals, tangents
    first_dot = width * _density(0, width) * width_dot
    return _central_moments(width), (first_dot, width * first_dot)
