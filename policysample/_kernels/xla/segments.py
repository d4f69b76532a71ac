"""Sums over the sequences that are packed into a row, with no `[T, T]` array."""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along
from policysample._core.sharding import partitioned_by_xla, spec_of, varying_together
from policysample._core.types import Array
from policysample._kernels.xla.indexing import add_to_classes, take_classes


def first_places_reference(ids: Array) -> Array:
    return (ids[..., None] == ids[..., None, :]).argmax(-1)


@jax.jit
def first_places(ids: Array) -> Array:
    """For each of `ids`, `[..., T]`, the first place in its row that holds the same one."""

    def find(ids: Array) -> Array:
        places = indices_along(ids, -1)
        ascending, order = lax.sort((ids, places), num_keys=2)
        starts = jnp.where(ascending != jnp.roll(ascending, 1, -1), places, 0)
        firsts = take_classes(order, lax.cummax(starts, ids.ndim - 1))
        return lax.sort((order, firsts), num_keys=1)[1]

    return partitioned_by_xla(find, ids, out_specs=spec_of(ids))


def segment_sums_reference(x: Array, places: Array) -> Array:
    return jnp.where(places[..., None] == places[..., None, :], x[..., None, :], 0).sum(-1)


def segment_sums(x: Array, places: Array) -> Array:
    """For each entry, the sum of those in its row that have the same one of the `places`."""

    def add(x: Array, places: Array) -> Array:
        return take_classes(add_to_classes(x, places, x), places)

    return partitioned_by_xla(add, *varying_together((x, places)), out_specs=spec_of(x))
