"""The `k` largest entries of a long row, in one read of it.

They lie in the `k` blocks with the largest maxima, so only those blocks are ranked. The same holds
for the parts of those blocks, and so on down to single entries.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import indices_along, upcast
from policysample._core.sharding import devices_along, partitioned_by_xla, spec_of
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import LANES, materialize
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.rows import nan_as_inf
from policysample._kernels.xla.unrolling import across_columns, pairwise

# The most entries of which every pair is compared.
MOST_PAIRED = 1024
# Below this, blocks save too little to pay for a second sort.
_NARROWEST_BLOCK = 8

# `(ranks, classes, values, k)` to the values and classes of the `k` highest ranks, in order.
_Ranker = Callable[[Array, Array, Array, int], tuple[Array, Array]]


def _without_negative_zero(x: Array) -> Array:
    """XLA's total order would put 0 above -0."""
    return jnp.where(x == 0, 0, x)


def by_sorting(
    ranks: Array, classes: Array, values: Array, k: int | None = None
) -> tuple[Array, Array]:
    _, classes, values = lax.sort(
        (-_without_negative_zero(ranks), classes, values), num_keys=2, is_stable=False
    )
    return values[..., :k], classes[..., :k]


def by_heap(ranks: Array, classes: Array, values: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k` needs ascending `classes`, and gathers a sharded batch."""
    places = lax.top_k(_without_negative_zero(ranks), k)[1]
    return take_classes(values, places), take_classes(classes, places)


def by_pairs(
    ranks: Array, classes: Array, values: Array, k: int | None = None
) -> tuple[Array, Array]:
    """An entry's place is the number of entries that beat it. The classes must be distinct."""
    rank, other = ranks[..., None], ranks[..., None, :]
    beats = (other > rank) | ((other == rank) & (classes[..., None, :] < classes[..., None]))
    places = beats.sum(-1, dtype=jnp.int32)[..., None, :]
    slots = lax.broadcasted_iota(
        jnp.int32, (*[1] * (ranks.ndim - 1), k or ranks.shape[-1], 1), ranks.ndim - 1
    )
    values, classes = (
        jnp.where(places == slots, x[..., None, :], 0).sum(-1, x.dtype) for x in (values, classes)
    )
    return values, classes


def by_columns(
    ranks: Array, classes: Array, values: Array, k: int | None = None
) -> tuple[Array, Array]:
    """`by_pairs`, unrolled, which a CPU runs as vector code."""
    columns = [np.s_[..., j : j + 1] for j in range(ranks.shape[-1])]
    beats = ((ranks[j] > ranks) | ((ranks[j] == ranks) & (classes[j] < classes)) for j in columns)
    places = materialize(pairwise(lax.add, [x.astype(jnp.int32) for x in beats]))
    slots = indices_along(places[..., :k], -1)
    values, classes = (
        pairwise(lax.add, [jnp.where(places[j] == slots, x[j], 0) for j in columns])
        for x in (values, classes)
    )
    return values, classes


def without_sorting(x: Array, *, k: int) -> tuple[Array, Array]:
    """Takes as many stages as keep each one small enough to compare every pair."""
    widths = [1]
    while (blocks := x.shape[-1] / widths[0]) > min(max(16 * k, 128), MOST_PAIRED):
        balanced = math.ceil(math.log2(blocks / k) / 2)
        widths.insert(0, widths[0] << min(balanced, int(math.log2(MOST_PAIRED / k))))
    return _in_stages(by_pairs, x, k, widths)


def in_two_sorts(x: Array, *, k: int) -> tuple[Array, Array]:
    return _in_stages(by_sorting, x, k, _two_widths(x, k, 1))


def on_a_cpu(rank: _Ranker, x: Array, *, k: int) -> tuple[Array, Array]:
    """A CPU ranks entries more cheaply than it ranks blocks, so its blocks are twice as wide."""
    return _in_stages(rank, x, k, _two_widths(x, k, 2))


def _two_widths(x: Array, k: int, factor: int) -> list[int]:
    width = 2 ** round(math.log2(x.shape[-1] / k) / 2)
    return [1] if width < _NARROWEST_BLOCK else [factor * width, 1]


def _in_stages(rank: _Ranker, x: Array, k: int, widths: Sequence[int]) -> tuple[Array, Array]:
    """Each stage keeps the `k` best blocks of its width. The last width is 1."""
    spec, shards = jax.P(*spec_of(x)[:-1], None), math.gcd(x.shape[-1], devices_along(x, [-1]))
    # Each shard of the row is padded to whole blocks. A place is an index into the padded row.
    size = x.shape[-1] // shards
    padded = size + -size % widths[0]

    def class_at(places: Array) -> Array:
        return places if shards == 1 else places - places // padded * (padded - size)

    def best(values: Array, blocks: Array, is_last: bool) -> tuple[Array, Array]:
        return rank(nan_as_inf(values) if is_last else values, blocks, values, k)

    def select(x: Array) -> tuple[Array, Array]:
        if len(widths) == 1:
            return best(upcast(x), indices_along(x, -1), True)
        values = _block_maxima(x.reshape(*x.shape[:-1], shards, size), widths[0])
        values = values.reshape(*x.shape[:-1], shards * values.shape[-1])
        values, blocks = best(values, indices_along(values, -1), False)
        for wide, narrow in itertools.pairwise(widths):
            blocks = materialize(jnp.sort(blocks) if rank is by_heap else blocks)
            places, blocks = block_entries(blocks, wide), block_entries(blocks, wide // narrow)
            is_real = (places if shards == 1 else places % padded) < size
            entries = jnp.where(is_real, upcast(take_classes(x, class_at(places))), -jnp.inf)
            if narrow > 1:
                entries = nan_as_inf(entries).reshape(*blocks.shape, narrow).max(-1)
            if rank is by_heap:  # The heap skips `-inf` quickly, and most entries cannot win.
                least = values.min(-1, keepdims=True)
                entries = jnp.where(entries < least, -jnp.inf, entries)
            values, blocks = best(entries, blocks, narrow == 1)
        return values, class_at(blocks)

    return partitioned_by_xla(select, x, out_specs=(spec, spec))


def block_entries(blocks: Array, width: int) -> Array:
    """The places `[..., n * width]` that blocks `[..., n]` cover."""
    places = jnp.broadcast_to(blocks[..., None] * width, (*blocks.shape, width))
    return (places + indices_along(places, -1)).reshape(
        *blocks.shape[:-1], blocks.shape[-1] * width
    )


def _block_maxima(x: Array, width: int) -> Array:
    """NaN counts as `+inf`. The last block may be short."""
    *batch, size = x.shape

    def padded(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * len(batch) + [(0, -size % width)], constant_values=-jnp.inf)
        return nan_as_inf(x).reshape(*batch, x.shape[-1] // width, width).max(-1)

    def folded(x: Array) -> Array:
        """Padding would copy the row, and a reduction over a short axis is not vectorized."""
        whole = size // width
        blocks = x[..., : whole * width].reshape(*batch, whole, width)
        lanes = pairwise(jnp.maximum, [upcast(y) for y in jnp.split(blocks, width // LANES, -1)])
        maxima = nan_as_inf(across_columns(jnp.maximum, barrier(lanes)))
        if size % width == 0:
            return maxima
        last = nan_as_inf(x[..., whole * width :]).max(-1, keepdims=True)
        return jnp.concatenate([maxima, last], -1)

    return by_backend(x, cpu=padded if width < LANES else folded, gpu=padded)
