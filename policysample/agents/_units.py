"""The policy that an agent trains, which does not depend on the units of an action."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads
from policysample.agents import _boxes, _parts
from policysample.agents._pinned import Pinned
from policysample.agents.policy import Policy
from policysample.envs import Box
from policysample.heads import Head


class Units:
    """`policy` with no fixed dimensions, and with bounds moved to [-1, 1] if its head scales.

    The rounding of an action in a narrow interval far from zero then never reaches a loss.

    Attributes:
        inner: that policy. It takes the same actor.
        rescales: whether any bounds were moved.
        log_scale: how much greater the entropy is in the environment's units than under `inner`.
    """

    def __init__(self, policy: Policy) -> None:
        head = policy.head
        self._pinned = head if isinstance(head, Pinned) else Pinned(head, policy.spec)
        self._free = self._pinned.free_spec
        spec = _parts.map_parts(_inner_spec, self._pinned.free_head, self._free)
        self.inner = policy._replace(head=self._pinned.free_head, spec=spec)
        self.rescales = any(
            x is not y for x, y in zip(*map(jax.tree.leaves, (spec, self._free)), strict=True)
        )
        self.log_scale = log_volume(self._free) - log_volume(spec)

    def to_env(self, action: Any) -> Any:
        """Turn actions of `inner` into the environment's."""
        return self._pinned.with_fixed(jax.tree.map(_to_env, self.inner.spec, self._free, action))

    def env_to_unit(self, action: Any) -> Any:
        """`to_unit` of the free dimensions of the environment's actions."""
        return to_unit(self._free, self._pinned.without_fixed(action))

    def origin(self) -> np.ndarray:
        """The network's outputs for the policy to start from."""
        head, spec = self.inner.head, self.inner.spec
        if (initial_output := heads.traits_of(head).initial_output) is None:
            return np.zeros(self.inner.output_size, np.float32)
        origin = np.asarray(initial_output(_parts.size(spec), **_parts.bounds(head, spec)), "f4")
        return np.delete(origin, list(self.inner.shared_outputs))


def to_unit(spec: Any, action: Any) -> Any:
    """Continuous actions, with their bounds moved to [-1, 1], or their only bound to 0."""

    def scaled(box: Box, x: jax.Array) -> jax.Array:
        center, radius = (_boxes.for_rows(part, x) for part in _boxes.center_and_radius(box))
        return (x - center) / radius

    return jax.tree.map(scaled, spec, action)


def log_volume(spec: Any) -> float:
    """How much entropy `to_unit` takes away."""
    boxes = (space for space in jax.tree.leaves(spec) if isinstance(space, Box))
    return float(sum(np.log(_boxes.center_and_radius(box)[1], dtype=float).sum() for box in boxes))


def _inner_spec(head: Head, spec: Any) -> Any:
    def unit(space: Any) -> Any:
        if not isinstance(space, Box):
            return space
        (low, high), bounded = _boxes.bounds(space), _boxes.is_bounded(space)
        return _boxes.between(np.where(bounded, -1, low), np.where(bounded, 1, high))

    return jax.tree.map(unit, spec) if heads.traits_of(head).scales_with_bounds else spec


def _to_env(inner: Any, space: Any, action: jax.Array) -> jax.Array:
    if inner is space:
        return action
    center, radius = _boxes.center_and_radius(space)
    constants = (center * _boxes.is_bounded(space), radius, *_boxes.float32_bounds(space))
    center, radius, low, high = (_boxes.for_rows(x, action) for x in constants)
    return jnp.clip(center + radius * action, low, high)
