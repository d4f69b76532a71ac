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

    def of_part(side: str, part: Head, spec: PyTree) -> PyTree:
        is_taken = _boxes(spec) and side in _sides_taken(part)
        return jax.tree.map(functools.partial(_bound, side), spec) if is_taken else None

    found = {side: _map_parts(functools.partial(of_part, side), head, spec) for side in _SIDES}
    return {side: x for side, x in found.items() if jax.tree.leaves(x)}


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


@dataclasses.dataclass(frozen=True)
class Fitted:
    """`head` on `spec`. It is itself a head, which adds the fixed dimensions to the actions.

    A fixed dimension has no density, so the *free* head and spec leave it out, unless its part
    takes no bounds. In the *inner* spec, a part that scales with its bounds has [-1, 1], so that
    the rounding of an action in a narrow interval far from zero never reaches a loss.
    """

    head: Head
    spec: PyTree

    @property
    def __name__(self) -> str:
        return getattr(self.head, "__name__", repr(self.head))

    @functools.cached_property
    def free_spec(self) -> PyTree:
        def free(head: Head, spec: PyTree) -> PyTree:
            return jax.tree.map(_free, spec) if keywords(head, spec) else spec

        return _map_parts(free, self.head, self.spec)

    @functools.cached_property
    def free_head(self) -> Head:
        return _without_empty_parts(self.head, self.free_spec)

    @functools.cached_property
    def inner_spec(self) -> PyTree:
        def inner(head: Head, spec: PyTree) -> PyTree:
            return jax.tree.map(_unit, spec) if traits_of(head).scales_with_bounds else spec

        return _map_parts(inner, self.free_head, self.free_spec)

    @property
    def log_scale(self) -> float:
        """How much greater the entropy is in the environment's units than in the inner spec's."""
        return log_volume(self.free_spec) - log_volume(self.inner_spec)

    @property
    def lacks_bounds(self) -> bool:
        """Whether a part needs finite bounds, and has an infinite one."""

        def lacks(part: Head, spec: PyTree) -> bool:
            is_bounded = all(_is_bounded(box).all() for box in _boxes(spec))
            return traits_of(part).needs_finite_bounds and not is_bounded

        return any(jax.tree.leaves(_map_parts(lacks, self.free_head, self.free_spec)))

    @property
    def keeps_to_bounds(self) -> bool:
        """Whether no action can lie beyond a finite bound."""

        def keeps(part: Head, spec: PyTree) -> bool:
            bounds = [zip(_SIDES, box.bounds(), strict=True) for box in _boxes(spec)]
            finite = {side for pair in bounds for side, x in pair if np.isfinite(x).any()}
            if finite and _declares_traits(part):
                return traits_of(part).keeps_to_bounds
            return finite <= _sides_taken(part)

        return all(jax.tree.leaves(_map_parts(keeps, self.free_head, self.free_spec)))

    def to_env(self, action: PyTree) -> PyTree:
        """Turn actions in `inner_spec` into actions in `spec`."""
        return self._with_fixed(jax.tree.map(_to_env, self.inner_spec, self.free_spec, action))

    def without_fixed(self, action: PyTree) -> PyTree:
        """Turn actions in `spec` into actions in `free_spec`."""

        def free(space: Box, free: Box, x: jax.Array) -> jax.Array:
            return x if free is space else x[..., np.flatnonzero(~_is_fixed(space))]

        return jax.tree.map(free, self.spec, self.free_spec, action)

    def _with_fixed(self, action: PyTree) -> PyTree:
        def whole(space: Box, free: Box, x: jax.Array) -> jax.Array:
            if free is space:
                return x
            values = jnp.broadcast_to(center_and_radius(space)[0], (*x.shape[:-1], space.size))
            return values.astype(x.dtype).at[..., np.flatnonzero(~_is_fixed(space))].set(x)

        return jax.tree.map(whole, self.spec, self.free_spec, action)

    @functools.cached_property
    def traits(self) -> heads.Traits:
        """Those of `free_head` that do not concern bounds, which this head applies itself."""
        kept = ("reparameterized", "has_entropy", "has_kl", "mask")
        return heads.Traits(**{name: getattr(traits_of(self.free_head), name) for name in kept})

    def sample(self, key: random.Key, params: PyTree, **options: Any) -> PyTree:
        return self._with_fixed(self.free_head.sample(key, params, **options))

    def sample_and_log_prob(
        self, key: random.Key, params: PyTree, **options: Any
    ) -> tuple[PyTree, jax.Array]:
        action, log_prob = self.free_head.sample_and_log_prob(key, params, **options)
        return self._with_fixed(action), log_prob

    def log_prob(self, params: PyTree, action: PyTree) -> jax.Array:
        return self.free_head.log_prob(params, self.without_fixed(action))

    def entropy(self, params: PyTree) -> jax.Array:
        return self.free_head.entropy(params)

    def kl(self, p: PyTree, q: PyTree) -> jax.Array:
        return self.free_head.kl(p, q)

    def mode(self, params: PyTree) -> PyTree:
        return self._with_fixed(self.free_head.mode(params))

    def output_size(self, size: PyTree) -> int:
        return self.free_head.output_size(size_of(self.free_spec))

    def from_output(self, flat: jax.Array, size: PyTree, **bounds: PyTree) -> PyTree:
        return from_output(self.free_head, flat, self.free_spec)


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
    each = space.bounds()[side == "high"]
    return np.array(each if np.ndim(getattr(space, side)) else each[0])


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


def _to_env(inner: Box, space: Box, action: jax.Array) -> jax.Array:
    if inner is space:
        return action
    center, radius = center_and_radius(space)
    constants = (center * _is_bounded(space), radius, *_float32_bounds(space))
    center, radius, low, high = (_for_rows(x, action) for x in constants)
    return jnp.clip(center + radius * action, low, high)


def _for_rows(x: np.ndarray, like: jax.Array) -> np.ndarray:
    """A value for each dimension, with the rank of a batch of actions."""
    return np.expand_dims(x, tuple(range(np.ndim(like) - 1)))
