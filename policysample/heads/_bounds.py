"""The interval that a bounded head's actions lie in."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_float, per_row
from policysample._core.arrays import broadcast_like, promote_and_broadcast, round_to, upcast
from policysample._core.checks import check
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.xla.elementwise import sum_entries

_Params = TypeVar("_Params")
_FromOutput = Callable[[Array, int, Any, Any], _Params]


class Bounds(NamedTuple):
    """Lower and upper bounds, each of the parameters' full shape."""

    low: Array
    high: Array

    @property
    def center(self) -> Array:
        """The midpoint, formed so that it cannot overflow."""
        return 0.5 * self.low + 0.5 * self.high

    @property
    def radius(self) -> Array:
        """Half the width."""
        return 0.5 * self.high - 0.5 * self.low

    def clip(self, x: Array) -> Array:
        """Clip `x` to the bounds. An `x` exactly on a bound keeps its whole gradient."""
        return jnp.where(x < self.low, self.low, jnp.where(x > self.high, self.high, x))

    def reaches_beyond(self, other: "Bounds") -> Array:
        """The rows in which `other` does not cover this interval."""
        return ((self.low < other.low) | (self.high > other.high)).any(-1)


class Bounded(NamedTuple):
    """A bounded head's validated parameters.

    `base` holds the parameters other than the bounds, and has the properties `shape` and
    `action_dtype`. `bounds` are as the caller gave them, broadcast to that shape.
    """

    base: Any
    bounds: Bounds

    @property
    def shape(self) -> Shape:
        """`batch + (D,)`."""
        return self.base.shape

    @property
    def action_dtype(self) -> Any:
        """The dtype of samples."""
        return self.base.action_dtype

    def interval(self, like: Array, *, dtype: Any = None, allow_infinite: bool = False) -> Bounds:
        """The bounds, rounded inward to `dtype`, which defaults to the action's.

        The result is in the computing dtype, with the shape and sharding of `like`. It is NaN where
        the interval is empty, or where a bound is infinite and that is not allowed.
        """
        dtype = self.action_dtype if dtype is None else dtype
        low = _round_inward(self.bounds.low, dtype, toward=jnp.inf)
        high = _round_inward(self.bounds.high, dtype, toward=-jnp.inf)
        valid = (low < high) & (allow_infinite | (jnp.isfinite(low) & jnp.isfinite(high)))
        rule = "have" if allow_infinite else "be finite, with"
        check(f"bounds must {rule} low < high", lambda: ~valid.all(-1))
        return Bounds(*(broadcast_like(jnp.where(valid, x, jnp.nan), like) for x in (low, high)))

    def log_prob(self, action: Array, log_densities: Array) -> Array:
        """The sum of each action's `log_densities`, or `-inf` if it lies beyond the bounds."""
        low, high, x = promote_and_broadcast(*self.bounds, action)
        # A bound that was rounded outward to the action's dtype still counts as inside.
        slack = max(_eps(action.dtype) / 2, _eps(upcast(self.bounds.low).dtype))
        outside = (x < low - slack * jnp.abs(low)) | (x > high + slack * jnp.abs(high))
        beyond = outside.any(-1) & (low < high).all(-1)
        check("the action lies beyond the bounds", lambda: beyond)
        return jnp.where(beyond, -jnp.inf, sum_entries(log_densities))


def as_bounded(params: Any, base: Any, *, default_low: float = -1.0) -> Bounded:
    """Pair `base` with the validated `low` and `high` of `params`, or with their defaults."""
    low = default_low if params.low is None else params.low
    high = 1.0 if params.high is None else params.high
    bounds = (
        per_row(name, _as_bound(name, bound, base.action_dtype), base.shape[:-1], base.shape[-1:])
        for name, bound in (("low", low), ("high", high))
    )
    return Bounded(base, Bounds(*bounds))


def representable_bounds(shape: Shape, dtype: Any, low: Any, high: Any) -> Bounds:
    """The bounds, or -1 and 1, rounded inward to `dtype`, in the computing dtype at `shape`."""

    def rounded(name: str, bound: Any, sign: float) -> Array:
        array = _as_bound(name, sign if bound is None else bound, dtype)
        array = _round_inward(array, dtype, toward=-sign * jnp.inf)
        return per_row(name, array, shape[:-1], shape[-1:])

    return Bounds(rounded("low", low, -1.0), rounded("high", high, 1.0))


def jit_with_bounds(from_output: _FromOutput[_Params]) -> _FromOutput[_Params]:
    """`jax.jit` for `(flat, size, low, high)`. It rounds host bounds inward, as `jit` would not."""
    jitted = jax.jit(from_output, static_argnums=1)

    @functools.wraps(from_output)
    def call(flat: Array, size: int, low: Any, high: Any) -> _Params:
        named = (("low", low), ("high", high))
        bounds = (None if x is None else _as_bound(name, x, flat.dtype) for name, x in named)
        return jitted(flat, size, *bounds)

    return call


def with_validated_bounds(params: Any, bounds: Bounds) -> Any:
    """`params`, with each bound that is not None replaced by its validated array."""
    arrays = {name: x for name, x in bounds._asdict().items() if getattr(params, name) is not None}
    return params._replace(**arrays)


def coarser(*dtypes: Any) -> Any:
    """The dtype with the largest rounding step."""
    return max(dtypes, key=_eps)


def both_intervals(p: Bounded, q: Bounded, like: Array, **options: bool) -> tuple[Bounds, Bounds]:
    """The intervals of `p` and `q`, rounded to one dtype so that equal bounds stay equal."""
    dtype = coarser(p.action_dtype, q.action_dtype)
    return p.interval(like, dtype=dtype, **options), q.interval(like, dtype=dtype, **options)


def kl_if_equal(p: Bounds, q: Bounds, kl: Array) -> Array:
    """`kl` where the bounds are equal, `+inf` where `p` reaches beyond `q`, and else NaN."""
    equal, unsupported = ((p.low == q.low) & (p.high == q.high)).all(-1), p.reaches_beyond(q)
    check("p and q have different bounds", lambda: ~equal & ~unsupported)
    return jnp.where(unsupported, jnp.inf, jnp.where(equal, kl, jnp.nan))


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def _as_bound(name: str, bound: ArrayLike, action_dtype: Any) -> Array:
    array = as_float(name, bound)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(bound)):
        return array
    # JAX would round a host number to the nearest float32, which may lie outside the interval.
    exact = np.asarray(bound, np.float64)
    nearest = np.asarray(exact, "float64" if action_dtype == jnp.float64 else "float32")
    outside, toward = (nearest < exact, np.inf) if name == "low" else (nearest > exact, -np.inf)
    return jnp.asarray(np.where(outside, np.nextafter(nearest, toward), nearest))


def _round_inward(bound: Array, dtype: Any, *, toward: float) -> Array:
    computing = jnp.float64 if dtype == jnp.float64 else jnp.float32
    bound = upcast(bound)
    if jnp.finfo(bound.dtype).bits <= jnp.finfo(dtype).bits:
        return bound.astype(computing)
    exact = lax.stop_gradient(bound)
    nearest = round_to(exact, dtype)
    outside = (jnp.less if toward > 0 else jnp.greater)(nearest.astype(exact.dtype), exact)
    inside = jnp.nextafter(exact.astype(dtype), jnp.full_like(exact, toward, dtype))
    rounded = jnp.where(outside, upcast(inside), nearest)
    return rounded + jnp.where(jnp.isinf(exact), 0, bound - exact).astype(computing)
