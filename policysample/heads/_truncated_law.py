"""The truncated normal, entry by entry, as the two sides of its anchor."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from policysample._numerics import computed_once
from policysample._types import Array
from policysample.heads import _truncated_side as side
from policysample.heads._bounds import Bounds
from policysample.heads._gaussian import Gaussian, standardise

_STEEPEST = 1e12


class Law(NamedTuple):
    """In the terms of `_truncated_side`. `slope` is negative where the mean is above the bounds."""

    log_std: Array
    anchor: Array
    slope: Array
    left_width: Array
    right_width: Array
    left_mass: Array
    right_mass: Array

    def distance_to(self, action: Array) -> Array:
        """From the anchor, in standard deviations."""
        return standardise(action - self.anchor, self.log_std)

    def log_density(self, distance: Array) -> Array:
        """That of the action at this distance."""
        return side.log_density(self.slope, distance) - self._log_mass

    def quantile(self, uniforms: Array) -> Array:
        """The inverse CDF, as a distance."""
        past_anchor = uniforms * self.right_mass - (1 - uniforms) * self.left_mass
        to_left = past_anchor < 0
        sign = jnp.where(to_left, -1, jnp.ones_like(uniforms))
        return sign * side.quantile(
            sign * self.slope,
            jnp.where(to_left, self.left_width, self.right_width),
            lax.stop_gradient(sign * past_anchor),
            jnp.where(to_left, uniforms, 1 - uniforms) * (self.left_mass + self.right_mass),
        )

    def entropy(self) -> Array:
        """Of each entry."""
        mean, square = side.moments(self.slope, self.left_width, self.right_width)
        return self._log_mass + self.slope * mean + 0.5 * square

    def kl(self, other: "Law") -> Array:
        """KL(self || other) of each entry, given that `other` covers this interval."""
        mean, square = side.moments(self.slope, self.left_width, self.right_width)
        # A distance `d` here is the distance `shift + ratio * d` there.
        shift, ratio = other.distance_to(self.anchor), jnp.exp(self.log_std - other.log_std)
        return (
            -(self._log_mass + other.log_density(shift))
            + (ratio * (other.slope + shift) - self.slope) * mean
            + 0.5 * (ratio * ratio - 1) * square
        )

    @property
    def _log_mass(self) -> Array:
        return jnp.log(self.left_mass + self.right_mass) + self.log_std


def anchored(gaussian: Gaussian, interval: Bounds) -> Law:
    """The law for arrays of one shape and dtype."""
    mean, log_std = gaussian
    below, above, anchor = mean < interval.low, mean > interval.high, interval.clip(mean)

    outside = jnp.where(below, anchor - mean, jnp.where(above, mean - anchor, 0))
    steep = standardise(outside, log_std) > _STEEPEST
    # So far out, the law is exponential, and a narrower Gaussian nearby has the same tail.
    nearby_log_std = 2 * log_std - jnp.log(jnp.where(steep, outside, 1)) + math.log(_STEEPEST)
    slope = jnp.where(steep, _STEEPEST, standardise(jnp.where(steep, 0, outside), log_std))
    log_std = jnp.where(steep, nearby_log_std, log_std)

    def width(distance: Array, is_zero: Array) -> Array:
        # What is set aside stays out of the product, where it could make a gradient 0 * inf.
        far = ~is_zero & (standardise(distance, log_std) > side.FARTHEST)
        return jnp.where(
            far, side.FARTHEST, standardise(jnp.where(far | is_zero, 0, distance), log_std)
        )

    left, right = width(anchor - interval.low, below), width(interval.high - anchor, above)
    masses = computed_once([side.mass(slope, x) for x in (left, right)])
    return Law(log_std, anchor, jnp.where(above, -slope, slope), left, right, *masses)
