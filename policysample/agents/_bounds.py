"""A head beside an action space: which part gets which bounds, and on what scale it is trained.

Bounds are static, so all that concerns them alone is NumPy.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads, random
from policysample._core.types import PyTree
from policysample.envs import Box
from policysample.heads import Composite, Head, Mixture, traits_of

_SIDES = ("low", "high")


def size_of(spec: PyTree) -> PyTree:
    """The `size` argument of a head for this action space."""
    return jax.tree.map(lambda space: space.size, spec)


def from_output(head: Head, flat: jax.Array, spec: PyTree) -> PyTree:
    """`head.from_output`, given every bound that it takes."""
    return head.from_output(flat, size_of(spec), **keywords(head, spec))


def keywords(head: Head, spec: PyTree) -> dict[str, PyTree]:
    """`low` and `high` for the parts that take them, nested as the parts are."""

    def part_bounds(side: str, part: Head, spec: PyTree) -> PyTree:
        is_taken = _boxes(spec) and side in _sides_taken(part)
        return jax.tree.map(functools.partial(_bound, side), spec) if is_taken else None

    bounds = {side: _map_parts(functools.partial(part_bounds, side), head, spec) for side in _SIDES}
    return {side: x for side, x in bounds.items() if jax.tree.leaves(x)}


def center_and_radius(box: Box) -> tuple[np.ndarray, np.ndarray]:
    """The origin and the unit of each dimension. One with a single bound is measured from it."""
    low, high = (np.where(np.isfinite(x), x, 0) for x in box.bounds())
    center = np.where(_is_bounded(box), (low + high) / 2, low + high)
    radius = np.where(_is_bounded(box) & ~_is_fixed(box), (high - low) / 2, 1)
    return center.astype(np.float32), radius.astype(np.float32)


def to_unit(spec: PyTree, action: PyTree) -> PyTree:
    """Continuous actions, with their bounds moved to [-1, 1], or their only bound to 0."""

    def scaled(box: Box, x: jax.Array) -> jax.Array:
        center, radius = (_for_rows(part, x) for part in center_and_radius(box))
        return (x - center) / radius

    return jax.tree.map(scaled, spec, action)


def log_volume(spec: PyTree) -> float:
    """How much entropy `to_unit` takes away."""
    return float(sum(np.log(center_and_radius(box)[1], dtype=float).sum() for box in _boxes(spec)))


class ActionMap:
    """The map from the actions of `head`, which lie in `spec`, to those of the environment.

    A fixed dimension has no density, so `spec` leaves it out, unless its part takes no bounds. With
    `rescales`, a part that scales with its bounds acts on [-1, 1], so that the rounding of an
    action in a narrow interval far from zero never reaches a loss.
    """

    def __init__(self, head: Head, env_spec: PyTree, *, rescales: bool = True) -> None:
        def part_spec(part: Head, spec: PyTree) -> PyTree:
            spec = jax.tree.map(_free, spec) if keywords(part, spec) else spec
            is_scaled = rescales and traits_of(part).scales_with_bounds
            return jax.tree.map(_unit, spec) if is_scaled else spec

        head = head.head if isinstance(head, WithFixed) else head
        self.env_spec, self.spec = env_spec, _map_parts(part_spec, head, env_spec)
        self.head = _without_empty_parts(head, self.spec)
        # How much greater the entropy is in the environment's units.
        self.log_scale = log_volume(env_spec) - log_volume(self.spec)

    def to_env(self, action: PyTree) -> PyTree:
        """Scale the head's actions to their bounds, and add the fixed dimensions."""
        return jax.tree.map(_to_env, self.spec, self.env_spec, action)

    def without_fixed(self, action: PyTree) -> PyTree:
        """Take from the environment's actions the dimensions that the head covers."""

        def free(own: Box, space: Box, x: jax.Array) -> jax.Array:
            return x if own.size == space.size else x[..., np.flatnonzero(~_is_fixed(space))]

        return jax.tree.map(free, self.spec, self.env_spec, action)

    @property
    def lacks_bounds(self) -> bool:
        """Whether a part needs finite bounds, and has an infinite one."""

        def lacks(part: Head, spec: PyTree) -> bool:
            is_bounded = all(_is_bounded(box).all() for box in _boxes(spec))
            return traits_of(part).needs_finite_bounds and not is_bounded

        return any(jax.tree.leaves(_map_parts(lacks, self.head, self.spec)))

    @property
    def keeps_to_bounds(self) -> bool:
        """Whether no action can lie beyond a finite bound."""

        def keeps(part: Head, spec: PyTree) -> bool:
            bounds = [zip(_SIDES, box.bounds(), strict=True) for box in _boxes(spec)]
            finite = {side for pair in bounds for side, x in pair if np.isfinite(x).any()}
            if finite and _declares_traits(part):
                return traits_of(part).keeps_to_bounds
            return finite <= _sides_taken(part)

        return all(jax.tree.leaves(_map_parts(keeps, self.head, self.spec)))


def with_fixed(head: Head, spec: PyTree) -> Head:
    """A head whose actions are the environment's: `head` itself, unless a dimension is fixed."""
    whole: Any = WithFixed(head, spec)
    return head if size_of(whole.map.spec) == size_of(spec) else whole


@dataclasses.dataclass(frozen=True)
class WithFixed:
    """`head` on the free dimensions of `spec`, with the fixed ones added to its actions."""

    head: Head
    spec: PyTree

    @property
    def __name__(self) -> str:
        return getattr(self.head, "__name__", repr(self.head))

    @functools.cached_property
    def map(self) -> ActionMap:
        return ActionMap(self.head, self.spec, rescales=False)

    @functools.cached_property
    def traits(self) -> heads.Traits:
        """Those that do not concern bounds, which this head applies itself."""
        kept = ("reparameterized", "has_entropy", "has_kl", "mask")
        return heads.Traits(**{name: getattr(traits_of(self.map.head), name) for name in kept})

    def sample(self, key: random.Key, params: PyTree, **options: Any) -> PyTree:
        return self.map.to_env(self.map.head.sample(key, params, **options))

    def sample_and_log_prob(self, key: random.Key, params: PyTree, **options: Any) -> PyTree:
        action, log_prob = self.map.head.sample_and_log_prob(key, params, **options)
        return self.map.to_env(action), log_prob

    def log_prob(self, params: PyTree, action: PyTree) -> jax.Array:
        return self.map.head.log_prob(params, self.map.without_fixed(action))

    def entropy(self, params: PyTree) -> jax.Array:
        return self.map.head.entropy(params)

    def kl(self, p: PyTree, q: PyTree) -> jax.Array:
        return self.map.head.kl(p, q)

    def mode(self, params: PyTree) -> PyTree:
        return self.map.to_env(self.map.head.mode(params))

    def output_size(self, size: PyTree) -> int:
        return self.map.head.output_size(size_of(self.map.spec))

    def from_output(self, flat: jax.Array, size: PyTree, **bounds: PyTree) -> PyTree:
        return from_output(self.map.head, flat, self.map.spec)


class _NoDimensions:
    """The head of a `Box` whose dimensions are all fixed."""

    def __init__(self) -> None:
        vars(self).update({name: getattr(heads.normal, name) for name in heads.normal.__all__})
        self.output_size = lambda size: 0
        self.from_output = lambda flat, size: heads.normal.Params(flat, flat)


_NO_DIMENSIONS: Any = _NoDimensions()


def _without_empty_parts(head: Head, spec: PyTree) -> Head:
    if isinstance(head, Mixture):
        return Mixture(_without_empty_parts(head.head, spec), head.components)
    if isinstance(head, Composite):
        return Composite(jax.tree.map(_without_empty_parts, head.heads, spec))
    return _NO_DIMENSIONS if isinstance(spec, Box) and not spec.size else head


def _map_parts(f: Callable[[Head, PyTree], PyTree], head: Head, spec: PyTree) -> PyTree:
    """`f(part, its spec)` for each part inside any `Composite` or `Mixture`, nested as they are."""
    if isinstance(head, Mixture):
        return _map_parts(f, head.head, spec)
    if isinstance(head, Composite):
        return jax.tree.map(functools.partial(_map_parts, f), head.heads, spec)
    return f(head, spec)


def _declares_traits(head: Head) -> bool:
    return traits_of(head) == getattr(head, "traits", None)


def _sides_taken(head: Head) -> set[str]:
    """Without traits, a head that names one side in its signature gets only that one."""
    if not traits_of(head).takes_bounds:
        return set()
    named = set(_SIDES) & set(inspect.signature(head.from_output).parameters)
    return named if named and not _declares_traits(head) else set(_SIDES)


def _bound(side: str, space: object) -> np.ndarray | None:
    if not isinstance(space, Box):
        return None
    bound = space.bounds()[side == "high"]
    return np.array(bound if np.ndim(getattr(space, side)) else bound[0])


def _boxes(spec: PyTree) -> list[Box]:
    return [space for space in jax.tree.leaves(spec) if isinstance(space, Box)]


def _float32_bounds(box: Box) -> tuple[np.ndarray, np.ndarray]:
    """The bounds, rounded inward."""
    low, high = box.bounds()
    near_low, near_high = low.astype(np.float32), high.astype(np.float32)
    return (
        np.where(near_low < low, np.nextafter(near_low, np.inf), near_low),
        np.where(near_high > high, np.nextafter(near_high, -np.inf), near_high),
    )


def _is_fixed(box: Box) -> np.ndarray:
    """The dimensions that have no room for two float32 actions."""
    return np.greater_equal(*_float32_bounds(box))


def _is_bounded(box: Box) -> np.ndarray:
    return np.logical_and(*map(np.isfinite, box.bounds()))


def _between(low: np.ndarray, high: np.ndarray) -> Box:
    return Box(len(low), tuple(low.tolist()), tuple(high.tolist()))


def _free(space: object) -> object:
    if not isinstance(space, Box) or not (fixed := _is_fixed(space)).any():
        return space
    return _between(*(x[~fixed] for x in space.bounds()))


def _unit(space: object) -> object:
    if not isinstance(space, Box):
        return space
    (low, high), bounded = space.bounds(), _is_bounded(space)
    return _between(np.where(bounded, -1, low), np.where(bounded, 1, high))


def _to_env(own: Box, space: Box, x: jax.Array) -> jax.Array:
    if own is space:
        return x
    free = np.flatnonzero(~_is_fixed(space) | (own.size == space.size))
    center, radius = center_and_radius(space)
    if not np.array_equal(own.bounds(), np.take(space.bounds(), free, 1)):
        constants = (center * _is_bounded(space), radius, *_float32_bounds(space))
        shift, scale, low, high = (_for_rows(y[free], x) for y in constants)
        x = jnp.clip(shift + scale * x, low, high)
    if own.size == space.size:
        return x
    whole = jnp.broadcast_to(center, (*x.shape[:-1], space.size)).astype(x.dtype)
    return whole.at[..., free].set(x)


def _for_rows(x: np.ndarray, like: jax.Array) -> np.ndarray:
    """A value for each dimension, with the rank of a batch of actions."""
    return np.expand_dims(x, tuple(range(np.ndim(like) - 1)))
