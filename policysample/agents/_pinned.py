"""A head for an action space with fixed dimensions, which have no density."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads
from policysample.agents import _boxes, _parts
from policysample.envs import Box
from policysample.heads import Head


class _NoDimensions:
    """The head of a `Box` whose dimensions are all fixed."""

    def __init__(self) -> None:
        vars(self).update({name: getattr(heads.normal, name) for name in heads.normal.__all__})
        self.output_size = lambda size: 0
        self.from_output = lambda flat, size: heads.normal.Params(flat, flat)


_NO_DIMENSIONS: Any = _NoDimensions()


@dataclasses.dataclass(frozen=True)
class Pinned:
    """`head` over the free dimensions of `spec`, with the fixed ones added to its actions.

    A part that takes no bounds keeps all its dimensions.
    """

    head: Head
    spec: Any

    @property
    def __name__(self) -> str:
        return getattr(self.head, "__name__", repr(self.head))

    @functools.cached_property
    def free_spec(self) -> Any:
        """The action space without its fixed dimensions."""

        def free(head: Head, spec: Any) -> Any:
            return jax.tree.map(_free, spec) if _parts.bounds(head, spec) else spec

        return _parts.map_parts(free, self.head, self.spec)

    @functools.cached_property
    def free_head(self) -> Head:
        """The head for `free_spec`."""

        def free(head: Head, spec: Any) -> Head:
            return _NO_DIMENSIONS if isinstance(spec, Box) and not spec.size else head

        return _parts.map_heads(free, self.head, self.free_spec)

    @functools.cached_property
    def traits(self) -> heads.Traits:
        """Those of `free_head` that do not concern bounds, which this head applies itself."""
        own = heads.traits_of(self.free_head)
        return heads.Traits(
            reparameterized=own.reparameterized,
            has_entropy=own.has_entropy,
            has_kl=own.has_kl,
            mask=own.mask,
        )

    def with_fixed(self, action: Any) -> Any:
        """Turn actions in `free_spec` into actions in `spec`."""
        return jax.tree.map(_with_fixed, self.spec, self.free_spec, action)

    def without_fixed(self, action: Any) -> Any:
        """Turn actions in `spec` into actions in `free_spec`."""
        return jax.tree.map(_without_fixed, self.spec, self.free_spec, action)

    def sample(self, key: Any, params: Any, **options: Any) -> Any:
        return self.with_fixed(self.free_head.sample(key, params, **options))

    def sample_and_log_prob(self, key: Any, params: Any, **options: Any) -> tuple[Any, jax.Array]:
        action, log_prob = self.free_head.sample_and_log_prob(key, params, **options)
        return self.with_fixed(action), log_prob

    def log_prob(self, params: Any, action: Any) -> jax.Array:
        return self.free_head.log_prob(params, self.without_fixed(action))

    def entropy(self, params: Any) -> jax.Array:
        return self.free_head.entropy(params)

    def kl(self, p: Any, q: Any) -> jax.Array:
        return self.free_head.kl(p, q)

    def mode(self, params: Any) -> Any:
        return self.with_fixed(self.free_head.mode(params))

    def output_size(self, size: Any) -> int:
        return self.free_head.output_size(_parts.size(self.free_spec))

    def from_output(self, flat: Any, size: Any) -> Any:
        return _parts.from_output(self.free_head, flat, self.free_spec)


def _free(space: Any) -> Any:
    if not isinstance(space, Box) or not (fixed := _boxes.is_fixed(space)).any():
        return space
    return _boxes.between(*(x[~fixed] for x in _boxes.bounds(space)))


def _with_fixed(space: Any, free: Any, action: jax.Array) -> jax.Array:
    if free is space:
        return action
    values = _boxes.center_and_radius(space)[0]
    whole = jnp.broadcast_to(values, (*action.shape[:-1], space.size)).astype(action.dtype)
    return whole.at[..., np.flatnonzero(~_boxes.is_fixed(space))].set(action)


def _without_fixed(space: Any, free: Any, action: Any) -> jax.Array:
    return action if free is space else action[..., np.flatnonzero(~_boxes.is_fixed(space))]
