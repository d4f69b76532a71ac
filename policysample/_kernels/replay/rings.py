"""Reading from ring buffers `[rows, num_envs, ...]`."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import by_backend
from policysample._kernels.xla.backend import materialize

# The sizes of entry, in bytes, whose reading on a CPU is mostly a wait for memory.
_NARROW = range(32, 513)
# Reading run by run repays its reordering in a ring of this many bytes, which no cache holds.
_UNCACHED = 2**25


def wrap(x: Array, y: Array | int, length: int) -> Array:
    """`(x + y) % length`, for a sum that is not negative but may be too large for int32."""
    return lax.rem((x + y).astype(jnp.uint32), jnp.uint32(length)).astype(jnp.int32)


def read_rings_reference(rings: PyTree, row: Array, env: Array, present: Array) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(present, x[row % len(x), env], _mark(x)), rings)


def read_rings(rings: PyTree, row: Array, env: Array, present: Array) -> PyTree:
    """Entries of equally long rings, at rows that are not negative. Unless `present`, NaN or -1."""
    if not (leaves := jax.tree.leaves(rings)):
        return rings
    ids, present = materialize((_ids(leaves[0], row, env), present))
    take = functools.partial(partitioned_by_xla, _take, out_specs=spec_of(ids))
    return jax.tree.map(lambda ring: take(ring, ids, present), rings)


def read_runs_reference(
    ring: Array, row: Array, next_row: Array, env: Array, present: Array
) -> tuple[Array, ...]:
    return tuple(read_rings_reference(ring, x, env, present) for x in (row, next_row))


def read_runs(
    ring: Array, row: Array, next_row: Array, env: Array, present: Array
) -> tuple[Array, ...]:
    """`read_rings` at two sets of rows `[T, B]`, where `next_row[t]` is mostly `row[t + 1]`."""
    ids, next_ids = (_ids(ring, x, env) for x in (row, next_row))
    ids, next_ids, present = materialize((ids, next_ids, present))
    is_narrow = math.prod(ring.shape[2:]) * ring.dtype.itemsize in _NARROW
    waits = is_narrow and ring.size * ring.dtype.itemsize >= _UNCACHED
    read = functools.partial(by_backend, cpu=_run_by_run if waits else _directly, gpu=_directly)
    return partitioned_by_xla(read, ring, ids, next_ids, present, out_specs=(spec_of(ids),) * 2)


def _directly(ring: Array, ids: Array, next_ids: Array, present: Array) -> tuple[Array, ...]:
    return _take(ring, ids, present), _take(ring, next_ids, present)


def _run_by_run(ring: Array, ids: Array, next_ids: Array, present: Array) -> tuple[Array, ...]:
    """Read along each run, at a stride that a CPU foresees, and reorder that in its cache."""
    steps, runs = ids.shape
    all_ids = jnp.concatenate([ids, next_ids[-1:]])
    cached = materialize(_take(ring, materialize(all_ids.T), present))
    places = jnp.arange(runs)[None] * (steps + 1) + jnp.arange(steps)[:, None]
    is_cached = next_ids == all_ids[1:]
    other_ids = jnp.where(is_cached, 0, next_ids)
    places, is_cached, other_ids = materialize((places, is_cached, other_ids))
    others = _take(ring, other_ids, present)
    is_cached = jnp.expand_dims(is_cached, range(2, ring.ndim))
    return _take(cached, places, True), jnp.where(
        is_cached, _take(cached, places + 1, True), others
    )


def _ids(ring: Array, row: Array, env: Array) -> Array:
    return wrap(row, 0, len(ring)) * ring.shape[1] + env


def _take(ring: Array, ids: Array, present: Array | bool) -> Array:
    """Store `ids` first, or a CPU works out an entry's place again for each number in it."""
    flat = ring.reshape(math.prod(ring.shape[:2]), math.prod(ring.shape[2:]))  # One inner loop.
    entries = flat.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(present, entries, _mark(ring)).reshape(ids.shape + ring.shape[2:])


def _mark(like: Array) -> Array:
    return jnp.array(jnp.nan if jnp.issubdtype(like.dtype, jnp.inexact) else -1).astype(like.dtype)
