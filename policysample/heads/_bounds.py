"""The interval that a bounded head's actions lie in."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._arguments import as_float, broadcast_to
from policysample._checks import check
from policysample._numerics import laid_out_like
from policysample._types import Array, ArrayLike, Shape


class Bounds(NamedTuple):
    """Lower and upper bounds, each of the parameters' full shape."""

    low: Array
    high: Array

    def inward(self, function: str, action_dtype: Any, like: Array) -> "Bounds":
        """The widest interval inside this one whose ends `action_dtype` holds exactly.

        It has the computing dtype and the layout of `like`, and is NaN where empty or endless.
        """
        low = _round_inward(self.low, action_dtype, toward=jnp.inf)
        high = _round_inward(self.high, action_dtype, toward=-jnp.inf)
        valid = (low < high) & jnp.isfinite(low) & jnp.isfinite(high)
        check(function, "bounds must be finite, with low < high", lambda: ~valid.all(-1))
        return Bounds(*(laid_out_like(jnp.where(valid, x, jnp.nan), like) for x in (low, high)))

    @property
    def centre(self) -> Array:
        """The midpoint, formed so that it cannot overflow."""
        return 0.5 * self.low + 0.5 * self.high

    @property
    def radius(self) -> Array:
        """Half the width."""
        return 0.5 * self.high - 0.5 * self.low


def as_bounds(
    function: str, low: ArrayLike, high: ArrayLike, shape: Shape, action_dtype: Any
) -> Bounds:
    """Bounds broadcast to `shape`."""
    return Bounds(
        broadcast_to(function, "low", _as_bound(function, "low", low, action_dtype), shape),
        broadcast_to(function, "high", _as_bound(function, "high", high, action_dtype), shape),
    )


def _as_bound(function: str, name: str, bound: ArrayLike, action_dtype: Any) -> Array:
    array = as_float(function, name, bound)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(bound)):
        return array
    # JAX would round a host number to the nearest float32, which may lie outside the interval.
    exact = np.asarray(bound, np.float64)
    nearest = np.asarray(exact, "float64" if action_dtype == jnp.float64 else "float32")
    outside, toward = (nearest < exact, np.inf) if name == "low" else (nearest > exact, -np.inf)
    return jnp.asarray(np.where(outside, np.nextafter(nearest, toward), nearest))


def _round_inward(bound: Array, action_dtype: Any, *, toward: float) -> Array:
    computing = jnp.float64 if action_dtype == jnp.float64 else jnp.float32
    if jnp.finfo(bound.dtype).bits < 32:
        bound = bound.astype(jnp.float32)
    if jnp.finfo(bound.dtype).bits <= jnp.finfo(action_dtype).bits:
        return bound.astype(computing)
    exact = lax.stop_gradient(bound)
    # Without the barrier, XLA may drop a cast down and up again.
    nearest = lax.optimization_barrier(exact.astype(action_dtype))
    widened = nearest.astype(exact.dtype)
    outside = widened < exact if toward > 0 else widened > exact
    rounded = jnp.where(outside, jnp.nextafter(nearest, jnp.full_like(nearest, toward)), nearest)
    return rounded.astype(computing) + (bound - exact).astype(computing)
