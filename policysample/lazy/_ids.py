"""Arithmetic on row ids. A known id out of range raises; a traced one becomes `INVALID`."""

from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_index
from policysample._core.checks import check
from policysample._core.errors import type_error, with_caller
from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array, Shape
from policysample._kernels.gather import wrap_ids

# A range lets a host source of any length cost no memory.
Ids: TypeAlias = range | np.ndarray | Array
INVALID = -1


def is_traced(tree: Any) -> bool:
    """Whether any value in it is unknown until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def shape_of(ids: Ids) -> Shape:
    """The shape, without expanding a range."""
    return (len(ids),) if isinstance(ids, range) else ids.shape


def to_array(ids: Ids) -> Any:
    """The ids as an array."""
    return np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids


def namespace(*ids: Any) -> ModuleType:
    """NumPy for as long as no id is on the device."""
    return jnp if any(isinstance(part, jax.Array) for part in ids) else np


def positions(index: Any, length: int, *, from_end: bool) -> Any:
    """Integers or a mask, as positions below `length`. `from_end` admits negative ones."""
    lowest = -length if from_end else 0
    if is_traced(index):
        index = as_index("traced ids", index)
        outside = (index < lowest) | (index >= length)
        problem = f"id {{}} is out of range for {length} rows (ids are 0-based)"
        check(problem, lambda: outside, lambda: index, place="at position")
        return wrap_ids(index, length, outside, INVALID)
    index = np.asarray(index)
    if index.dtype == np.bool_:
        if index.shape != (length,):
            raise IndexError(with_caller(f"a mask must have shape ({length},), got {index.shape}"))
        return np.flatnonzero(index)
    if index.size and not np.issubdtype(index.dtype, np.integer):
        raise type_error(f"ids must be integers or a mask, got dtype {index.dtype}")
    outside = index[(index < lowest) | (index >= length)]
    if outside.size:
        raise RowError(
            with_caller(f"id {outside[0]} is out of range for {length} rows (ids are 0-based)")
        )
    index = index.astype(np.int64)
    return np.where(index < 0, index + length, index)


class RowError(IndexError, ValueError):
    """An id out of range: an `IndexError` as in NumPy, and a `ValueError` as under `checked`."""


def take(ids: Ids, where: Any) -> Ids:
    """`ids[where]`, for positions that have been checked."""
    if isinstance(ids, range):
        return np.asarray(ids.start + ids.step * where)
    if namespace(ids, where) is np:
        return np.asarray(ids[where])
    return _take(ids, where)


@jax.jit
def _take(ids: Array, where: Array) -> Array:
    if not len(ids):
        return jnp.full(where.shape + ids.shape[1:], INVALID, ids.dtype)

    def gather(ids: Array, where: Array) -> Array:
        return ids.at[where].get(mode="fill", fill_value=INVALID, wrap_negative_indices=False)

    return partitioned_by_xla(gather, ids, where, out_specs=spec_of(where))


def put(ids: Any, where: Any, new: Any) -> Ids:
    """A copy with `new` at these positions. Of repeated positions, the last wins."""
    if namespace(ids, where, new) is np:
        ids = ids.copy()
        ids[where] = new
        return ids
    return _put(ids, where, new) if where.size else ids


@jax.jit
def _put(ids: Array, where: Array, new: Array) -> Array:
    # A scatter of the ids themselves would leave the winner to the backend.
    turns = jnp.arange(where.size, dtype=jnp.int32)
    last = jnp.full(len(ids), -1, jnp.int32).at[where.ravel()]
    winner = last.max(turns, mode="drop", wrap_negative_indices=False)
    new = jnp.broadcast_to(new, where.shape + ids.shape[1:]).reshape(where.size, *ids.shape[1:])
    written = jnp.expand_dims(winner >= 0, range(1, ids.ndim))
    return jnp.where(written, new[winner], ids).astype(ids.dtype)
