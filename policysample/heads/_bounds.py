"""The interval that a bounded head's actions lie in."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._arguments import as_float, broadcast_to
from policysample._checks import check
from policysample._numerics import alike, laid_out_like, widen
from policysample._types import Array, ArrayLike, Shape


class Bounds(NamedTuple):
    """Lower and upper bounds, each of the parameters' full shape."""

    low: Array
    high: Array

    def inward(
        self, function: str, action_dtype: Any, like: Array, *, endless: bool = False
    ) -> "Bounds":
        """The widest interval inside this one whose ends `action_dtype` holds exactly.

        It has the computing dtype and the layout of `like`, and is NaN where it is empty.
        Unless `endless` allows it, an infinite bound gives NaN too.
        """
        low = _round_inward(self.low, action_dtype, toward=jnp.inf)
        high = _round_inward(self.high, action_dtype, toward=-jnp.inf)
        valid = (low < high) & (endless | (jnp.isfinite(low) & jnp.isfinite(high)))
        rule = "have" if endless else "be finite, with"
        check(function, f"bounds must {rule} low < high", lambda: ~valid.all(-1))
        return Bounds(*(laid_out_like(jnp.where(valid, x, jnp.nan), like) for x in (low, high)))

    @property
    def centre(self) -> Array:
        """The midpoint, formed so that it cannot overflow."""
        return 0.5 * self.low + 0.5 * self.high

    @property
    def radius(self) -> Array:
        """Half the width."""
        return 0.5 * self.high - 0.5 * self.low

    def clip(self, x: Array) -> Array:
        """`x` within the bounds, with its whole gradient where it lies on one."""
        return jnp.where(x < self.low, self.low, jnp.where(x > self.high, self.high, x))

    def log_gaps(self, action: Array, dtype: Any) -> tuple[Array, Array]:
        """The logs of the distances to both bounds. On one, that is half a step of `dtype`.

        These keep the digits that an action rescaled to the unit interval would lose.
        """

        def log_gap(gap: Array, bound: Array) -> Array:
            half_step = jnp.maximum(jnp.abs(bound), self.radius) * (float(jnp.finfo(dtype).eps) / 4)
            return jnp.log(jnp.where(gap <= 0, half_step, gap))

        return log_gap(action - self.low, self.low), log_gap(self.high - action, self.high)

    def excludes(self, function: str, action: Array) -> Array:
        """The rows of `action` that lie beyond these bounds, which are as they were given."""
        low, high, x = alike(*self, action)
        # An action that is a bound, rounded to the nearest, still counts.
        slack = max(
            float(jnp.finfo(action.dtype).eps) / 2, float(jnp.finfo(widen(self.low).dtype).eps)
        )
        outside = (x < low - slack * jnp.abs(low)) | (x > high + slack * jnp.abs(high))
        beyond = outside.any(-1) & (low < high).all(-1)
        check(function, "the action lies beyond the bounds", lambda: beyond)
        return beyond

    def reaches_beyond(self, other: "Bounds") -> Array:
        """The rows in which `other` does not cover this interval."""
        return ((self.low < other.low) | (self.high > other.high)).any(-1)


def coarser(*dtypes: Any) -> Any:
    """The dtype to round two heads' bounds to, so that equal bounds stay equal."""
    return max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))


def kl_if_equal(function: str, p: Bounds, q: Bounds, kl: Array) -> Array:
    """`kl` where the bounds are equal, `+inf` where `p` reaches beyond `q`, and else NaN."""
    equal, escapes = ((p.low == q.low) & (p.high == q.high)).all(-1), p.reaches_beyond(q)
    check(function, "p and q have different bounds", lambda: ~equal & ~escapes)
    return jnp.where(escapes, jnp.inf, jnp.where(equal, kl, jnp.nan))


def as_bounds(
    function: str, params: Any, shape: Shape, action_dtype: Any, default_low: float = -1.0
) -> Bounds:
    """The `low` and `high` of `params`, or their defaults, broadcast to `shape`."""
    low = default_low if params.low is None else params.low
    high = 1.0 if params.high is None else params.high
    return Bounds(
        broadcast_to(function, "low", _as_bound(function, "low", low, action_dtype), shape),
        broadcast_to(function, "high", _as_bound(function, "high", high, action_dtype), shape),
    )


def with_full_bounds(params: Any, bounds: Bounds) -> Any:
    """`params`, with the bounds that it was given replaced by their validated arrays."""
    given = {name: x for name, x in bounds._asdict().items() if getattr(params, name) is not None}
    return params._replace(**given)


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
    return rounded.astype(computing) + jnp.where(jnp.isinf(exact), 0, bound - exact).astype(
        computing
    )
