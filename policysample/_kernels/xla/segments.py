"""Sums over the sequences that are packed into a row, with no `[T, T]` array."""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along
from policysample._core.sharding import partitioned_by_xla, spec_of, varying_together
from policysample._core.types import Array
from policysample._kernels.xla.indexing import add_to_classes, take_classes


def first_positions_reference(ids: Array) -> Array:
    return (ids[..., None] == ids[..., None, :]).argmax(-1)


@jax.jit
def first_positions(ids: Array) -> Array:
    """For each of `ids`, `[..., T]`, the first position in its row that holds the same id."""

    def find(ids: Array) -> Array:
        positions = indices_along(ids, -1)
        ascending, order = lax.sort((ids, positions), num_keys=2)
        starts = jnp.where(ascending != jnp.roll(ascending, 1, -1), positions, 0)
        firsts = take_classes(order, lax.cummax(starts, ids.ndim - 1))
        return lax.sort((order, firsts), num_keys=1)[1]

    return partitioned_by_xla(find, ids, out_specs=spec_of(ids))


def segment_sums_reference(x: Array, positions: Array) -> Array:
    return jnp.where(positions[..., None] == positions[..., None, :], x[..., None, :], 0).sum(-1)


def segment_sums(x: Array, positions: Array) -> Array:
    """For each entry, the sum of those in its row whose `positions` equal its own."""

    def add(x: Array, positions: Array) -> Array:
        return take_classes(add_to_classes(x, positions, x), positions)

    return partitioned_by_xla(add, *varying_together((x, positions)), out_specs=spec_of(x))
