"""Reading from ring buffers `[rows, num_envs, ...]`."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array, PyTree
from policysample._kernels.backend import computed_once


def wrap(x: Array, y: Array | int, length: int) -> Array:
    """`(x + y) % length`, for a sum that is not negative but may be too large for int32."""
    return lax.rem((x + y).astype(jnp.uint32), jnp.uint32(length)).astype(jnp.int32)


def read_rings_reference(rings: PyTree, row: Array, env: Array, found: Array) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(found, x[row % len(x), env], _mark(x)), rings)


def read_rings(rings: PyTree, row: Array, env: Array, found: Array) -> PyTree:
    """Entries of equally long rings, at rows that are not negative. Unless `found`, NaN or -1."""
    if not (leaves := jax.tree.leaves(rings)):
        return rings
    rows, envs = leaves[0].shape[:2]
    # Otherwise a CPU works out an entry's place again for each number in it.
    ids, found = computed_once((wrap(row, 0, rows) * envs + env, found))

    def take(ring: Array, ids: Array, found: Array) -> Array:
        flat = ring.reshape(rows * envs, math.prod(ring.shape[2:]))  # One long inner loop.
        entries = flat.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(found, entries, _mark(ring)).reshape(ids.shape + ring.shape[2:])

    return jax.tree.map(
        lambda x: partitioned_by_xla(take, x, ids, found, out_specs=spec_of(ids)), rings
    )


def _mark(like: Array) -> Array:
    return jnp.array(jnp.nan if jnp.issubdtype(like.dtype, jnp.inexact) else -1).astype(like.dtype)
