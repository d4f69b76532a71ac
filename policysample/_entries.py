"""Elementwise work on arrays whose last axis is short, as an action's is."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from policysample._numerics import alike, computed_once
from policysample._types import Array, PyTree

_Result = TypeVar("_Result")

# On a CPU, a long formula over a last axis of these sizes runs as scalar code, ten times slower.
_UNVECTORISED = range(5, 16)
_LANES = 8


def in_whole_vectors(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    """`f(*arguments)` for an elementwise `f`, with the last axis padded where that is faster.

    A GPU fuses the padding away.
    """
    shape = jax.tree.leaves(arguments)[0].shape
    if not shape or shape[-1] not in _UNVECTORISED or shape[-1] % _LANES == 0:
        return f(*arguments)

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -shape[-1] % _LANES)], constant_values=1)

    results = computed_once(f(*computed_once(jax.tree.map(padded, arguments))))
    return jax.tree.map(lambda x: x[..., : shape[-1]], results)


def per_entry(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    """`in_whole_vectors`, once all arrays have one computing dtype, shape and sharding."""
    leaves, structure = jax.tree.flatten(arguments)
    return in_whole_vectors(f, *structure.unflatten(alike(*leaves)))
