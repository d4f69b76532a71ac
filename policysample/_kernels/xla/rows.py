"""Maxima and sums of a row, and moving numbers between a row and its entries."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import at_least
from policysample._core.arrays import indices_along, upcast
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import (
    CPU_MAXIMUM_SEES_NAN,
    LANES,
    materialize,
    rows_may_be_split,
)
from policysample._kernels.xla.elementwise import sum_entries
from policysample._kernels.xla.unrolling import across_columns

# Slices of a long row that a CPU compares elementwise before it reduces them to their maximum.
_FOLDS = 16
# Up to this many classes, a CPU does better to take them as columns, vectorised over the batch.
# At 80, XLA no longer makes one vector loop of a tree over them.
MOST_COLUMNS = 64
_FEW_COLUMNS, _SMALL_BATCH = 8, 2**18
# From this many classes a CPU's own argmax is scalar code. float32 holds an index up to the second.
_SCALAR_ARGMAX, _EXACT_INDEX = 24, 2**24


def finished_with(rows: Array, results: PyTree) -> PyTree:
    """Store what a GPU has computed from the columns of `rows`, or XLA may read them again later.

    A few columns or a small batch do not repay the launch that this can cost. A lone row is most
    likely mapped, over a batch whose size does not show.
    """
    is_small = rows.ndim > 1 and isinstance(rows.size, int) and rows.size < _SMALL_BATCH
    return results if is_small or rows.shape[-1] <= _FEW_COLUMNS else barrier(results)


def as_columns_reference(*per_row: Array) -> list[Array]:
    return [x[..., None] for x in per_row]


def as_columns(*per_row: Array) -> list[Array]:
    """Numbers `[...]`, one for each row, as `[..., 1]` to broadcast along it."""
    return materialize(as_columns_reference(*per_row))


def event_sum(x: Array) -> Array:
    """The last axis's sum of a long formula. From two vectors on, XLA's own runs it faster."""
    return sum_entries(x) if x.shape[-1] < 2 * LANES else x.sum(-1)


def row_nanmax_reference(*rows: Array, of: Callable[..., Array] = upcast) -> Array:
    return at_least(of(*rows), -jnp.inf).max(-1)


def row_nanmax(*rows: Array, of: Callable[..., Array] = upcast) -> Array:
    """The largest of the elementwise `of(*rows)` in each row, with NaN counted as `-inf`."""
    if rows_may_be_split(rows[0]):
        return row_nanmax_reference(*rows, of=of)
    folded = functools.partial(_folded_nanmax, of=of)
    if rows[0].shape[-1] <= MOST_COLUMNS:  # This is elementwise, so a GPU needs no launch for it.
        return folded(*rows)
    return by_backend(*rows, cpu=folded, gpu=functools.partial(row_nanmax_reference, of=of))


def _folded_nanmax(*rows: Array, of: Callable[..., Array]) -> Array:
    classes = rows[0].shape[-1]
    width = 1 if classes <= MOST_COLUMNS else -(-classes // _FOLDS)
    largest: Any = -jnp.inf
    for start in range(0, classes, width):
        start = min(start, classes - width)  # The last slice may overlap, which a maximum allows.
        parts = (lax.slice_in_dim(x, start, start + width, axis=-1) for x in rows)
        largest = at_least(of(*parts), largest)
    return largest.max(-1)


def row_max_reference(x: Array) -> Array:
    return nan_as_inf(x).max(-1)


def row_max(x: Array) -> Array:
    """Each row's largest entry, upcast. It is NaN or `+inf` in a row that holds NaN."""
    if rows_may_be_split(x):
        return row_max_reference(x)
    if x.shape[-1] <= _FOLDS:
        return upcast(across_columns(jnp.maximum, x))
    folds = x.shape[-1] > MOST_COLUMNS or not CPU_MAXIMUM_SEES_NAN
    on_cpu = functools.partial(_folded_nanmax, of=nan_as_inf) if folds else _plain_max
    return by_backend(x, cpu=on_cpu, gpu=_plain_max)


def _plain_max(x: Array) -> Array:
    return upcast(x.max(-1))


def row_argmax_reference(x: Array, axis: int = -1) -> Array:
    return lax.argmax(at_least(upcast(x), -jnp.inf), axis % x.ndim, jnp.int32)


def row_argmax(x: Array, axis: int = -1) -> Array:
    """The first largest entry's index, with NaN counted as `-inf`."""
    if not is_foldable(x, axis) or not _SCALAR_ARGMAX <= x.shape[-1] <= _EXACT_INDEX:
        return row_argmax_reference(x, axis)
    return by_backend(x, cpu=_argmax_by_two_maxima, gpu=row_argmax_reference)


def is_foldable(x: Array, axis: int) -> bool:
    """Whether `axis` is a last axis that can be cut into slices."""
    is_last = axis % x.ndim == x.ndim - 1
    return is_last and not jax.export.is_symbolic_dim(x.shape[-1]) and not rows_may_be_split(x)


def _argmax_by_two_maxima(x: Array) -> Array:
    def negated_index(x: Array, index: Array) -> Array:
        return jnp.where(upcast(x) == largest, -index, -jnp.inf)

    (largest,) = as_columns(row_nanmax(x))
    first = -row_nanmax(x, indices_along(x, -1).astype(jnp.float32), of=negated_index)
    return jnp.where(largest[..., 0] > -jnp.inf, first, 0).astype(jnp.int32)


def nan_as_inf(x: Array) -> Array:
    """`x` upcast, for a maximum that must notice a NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, upcast(x))
