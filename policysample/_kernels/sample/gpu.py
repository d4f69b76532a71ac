"""Search a few wide levels of sums, since on a GPU each level is a launch or two."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import broadcast_like, indices_along, upcast
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier
from policysample._kernels.sample import strides
from policysample._kernels.score.blocks import Blocks
from policysample._kernels.xla.backend import has_sharded_type
from policysample._kernels.xla.exp import class_weights
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.rows import row_nanmax
from policysample._kernels.xla.sum_tree import find_mass_by_halving
from policysample._kernels.xla.unrolling import across_columns, pairwise

# A wider tree takes too long to compile.
_WIDEST_TREE = 64
_GROUP = 8


def in_one_launch(logits: Array, uniforms: Array) -> Array:
    """Selects a group's logits and weighs them again, since XLA may store weights read twice."""
    largest = row_nanmax(logits)[..., None]
    weigh = functools.partial(class_weights, largest=largest)
    columns = jnp.split(logits, logits.shape[-1], -1)
    groups = [columns[i : i + _GROUP] for i in range(0, len(columns), _GROUP)]
    masses = [broadcast_like(pairwise(lax.add, list(map(weigh, x))), uniforms) for x in groups]
    group, remainder = find_mass_by_halving(masses, uniforms * pairwise(lax.add, masses))
    members = [jnp.full_like(remainder, -jnp.inf, largest.dtype)] * _GROUP
    for k, column in enumerate(columns):
        members[k % _GROUP] = jnp.where(group == k // _GROUP, upcast(column), members[k % _GROUP])
    member, _ = find_mass_by_halving(list(map(weigh, members)), remainder)
    return _marked(largest, group * _GROUP + member)


def by_strides(logits: Array, uniforms: Array, *, top: int) -> Array:
    """A draw reads 8 entries of each level, and stores none of them."""
    index = strides.search(logits, uniforms, top=top)
    if has_sharded_type(index):
        return index
    # Fix the layout, or XLA would transpose every gather to suit a caller that puts draws first.
    return barrier(index.ravel()).reshape(index.shape)


def in_two_reads(logits: Array, uniforms: Array) -> Array:
    """The row's maximum, and then the sums of its groups."""
    largest = row_nanmax(logits)[..., None]
    weights, classes = class_weights(logits, largest), logits.shape[-1]
    # Three levels of about equal width, with two of them in a block.
    width = min(1 << (classes.bit_length() + 1) // 3, _WIDEST_TREE) ** 2
    if classes <= max(_WIDEST_TREE * 16, width * uniforms.shape[-1]):
        return _marked(largest, _search(weights, uniforms)[0])
    return _search_blocks(logits, largest, _group_sums(weights, width), width, uniforms)


def in_one_read(
    block_stats: Callable[..., Blocks], width: int, logits: Array, uniforms: Array
) -> Array:
    """Each block is summed under its own maximum, and only the chosen blocks are read again."""
    blocks = block_stats(logits, width=width, with_entropy=False)
    largest = blocks.max.max(-1, keepdims=True)
    masses = class_weights(blocks.max, largest) * blocks.total.astype(jnp.float32)
    return _search_blocks(logits, largest, masses, width, uniforms)


def _search_blocks(
    logits: Array, largest: Array, masses: Array, width: int, uniforms: Array
) -> Array:
    def weights_in(groups: Array, width: int) -> Array:
        return class_weights(_members(logits, groups, width, -jnp.inf), largest[..., None])

    block, remainder = _search(masses, uniforms)
    # A share of the block, unlike a mass, does not carry the rounding of its total inside it.
    share = remainder / take_classes(masses, block)
    group_width = 1 << width.bit_length() // 2
    weights = weights_in(block, width).reshape(*block.shape, width // group_width, group_width)
    # A tree first, so that no order of the reduction loses many small weights behind a large one.
    groups = barrier(pairwise(lax.add, jnp.split(weights, 4, -1)).sum(-1))
    group, remainder = _find_within(block, groups, share * across_columns(lax.add, groups))
    return _marked(largest, _find_within(group, weights_in(group, group_width), remainder)[0])


def _marked(largest: Array, index: Array) -> Array:
    return jnp.where(largest > -jnp.inf, index, -1)


def _search(weights: Array, uniforms: Array) -> tuple[Array, Array]:
    """The entry at each uniform, and how much of its weight lies below that point."""
    if (size := weights.shape[-1]) <= _WIDEST_TREE:
        for_each_draw = broadcast_like(weights[..., None, :], uniforms[..., None])
        columns = jnp.unstack(for_each_draw, axis=-1)
        return find_mass_by_halving(columns, uniforms * pairwise(lax.add, columns))
    width = min(1 << size.bit_length() // 2, _WIDEST_TREE)
    group, remainder = _search(_group_sums(weights, width), uniforms)
    return _find_within(group, _members(weights, group, width, 0), remainder)


def _find_within(group: Array, weights: Array, mass: Array) -> tuple[Array, Array]:
    member, remainder = find_mass_by_halving(jnp.unstack(weights, axis=-1), mass)
    return group * weights.shape[-1] + member, remainder


def _group_sums(weights: Array, width: int) -> Array:
    *batch, size = weights.shape
    padded = jnp.pad(weights, [(0, 0)] * len(batch) + [(0, -size % width)])
    sums = padded.reshape(*batch, padded.shape[-1] // width, width).sum(-1)
    # XLA would turn each slice of the sums into a reduction of its own.
    return barrier(sums)


def _members(values: Array, groups: Array, width: int, filler: float) -> Array:
    """The entries `[..., S, width]` of groups `[..., S]`, with `filler` past the row's end."""
    first = jnp.repeat(groups[..., None] * width, width, -1)
    index = first + indices_along(first, -1)
    return jnp.where(index < values.shape[-1], take_classes(values[..., None, :], index), filler)
