"""Each block's maximum, sum and entropy term, in one read of the logits.

The elementwise formulas serve XLA and the Mosaic kernel alike.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import LOG_ZERO, at_least
from policysample._core.arrays import upcast
from policysample._core.types import Array, PyTree
from policysample._kernels.score.stats import SoftmaxStats, from_sums
from policysample._kernels.xla.rows import finished_with
from policysample._kernels.xla.unrolling import pairwise

_WARP = 32


class Blocks(NamedTuple):
    """One entry a block. With `x = (logits - max) * scale`, the sums of `exp(x)` and `exp(x) * x`.

    NaN counts as `-inf`, and sets `has_nan`. An empty block has `max = -inf` and a total of 0. One
    that holds `+inf` has that `max`, and its total counts those entries. They have no derivative:
    a rule above them supplies it.
    """

    max: Array
    total: Array
    moment: Array | None
    has_nan: Array

    def as_row(self) -> SoftmaxStats:
        """The statistics of blocks that are whole rows."""
        return from_sums(jnp.where(self.has_nan, jnp.nan, self.max), self.total, self.moment)


def masked(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask, x, x.dtype.type(-np.inf))


def without_nan(x: Array) -> Array:
    return at_least(x, x.dtype.type(-np.inf))


def weighed(x: Array, largest: Array, scale: Array | None) -> tuple[Array, Array]:
    """The weight `exp((x - largest) * scale)`, and its exponent, kept finite."""
    number = x.dtype.type
    shifted = x - jnp.maximum(largest, jnp.finfo(x.dtype).min)
    shifted = jnp.where(shifted <= 0, shifted, number(0))  # Only `inf - inf` is not.
    shifted = shifted if scale is None else shifted * scale
    shifted = at_least(shifted, number(LOG_ZERO))
    return jnp.exp(shifted), shifted


def by_slices(
    logits: Array,
    mask: Array | None = None,
    scale: Array | None = None,
    *,
    width: int,
    with_entropy: bool,
    slices: int,
) -> Blocks:
    """A thread sums one entry from each of a block's slices, and one reduction joins the threads.

    A join costs several times as much as an entry, so more slices mean less arithmetic. With one
    slice, every entry is joined.
    """
    slices = math.gcd(slices, width // _WARP) if width % _WARP == 0 else 1
    count = -(-logits.shape[-1] // width)
    x = masked(upcast(logits), mask)
    ends = [(0, 0, 0)] * (x.ndim - 1) + [(0, count * width - x.shape[-1], 0)]
    x = lax.pad(x, x.dtype.type(-np.inf), ends)  # XLA fuses this, and makes no copy.
    entries = jnp.unstack(x.reshape(*x.shape[:-1], count, slices, width // slices), axis=-2)
    scale = None if scale is None else scale[..., None, None]
    if slices > 1:
        return joined(_summed(entries, scale, with_entropy), scale)
    (x,), zeros = entries, jnp.zeros_like(entries[0])
    each = Blocks(without_nan(x), zeros + 1, zeros if with_entropy else None, jnp.isnan(x))
    return joined(each, scale)


def by_columns(logits: Array, *, with_entropy: bool) -> SoftmaxStats:
    """A thread sums a whole short row. That is elementwise, so it fuses with its neighbours."""
    sums = _summed(jnp.unstack(upcast(logits), axis=-1), None, with_entropy)
    return finished_with(logits, sums).as_row()


def from_blocks(
    block_stats: Callable[..., Blocks],
    block_width: Callable[[int], int],
    logits: Array,
    *,
    with_entropy: bool,
) -> SoftmaxStats:
    """A row's statistics, from those of its blocks."""
    width = block_width(logits.shape[-1])
    return joined(block_stats(logits, width=width, with_entropy=with_entropy)).as_row()


def joined(blocks: Blocks, scale: Array | None = None) -> Blocks:
    """The blocks along the last axis as one. `scale` broadcasts with them."""
    # A reducer cannot close over an array, so the scale rides along.
    scales = None if scale is None else jnp.zeros_like(blocks.max) + scale
    # The largest entry's own weight of 1 stays out of the sum, where it would round small weights
    # away. A floor keeps the rest from zero, so that its sign can hold the flag.
    rest = jnp.maximum(blocks.total - 1, jnp.finfo(blocks.total.dtype).smallest_normal)
    # XLA counts a read of the logits for each operand that depends on them, and would then store
    # what it computes from them. So one complex number holds the maximum, the rest and the flag.
    packed = _packed(blocks.max, rest, blocks.has_nan)
    _, *zeros = jax.tree.map(lambda x: x.dtype.type(0), operands := (packed, blocks.moment, scales))
    start = packed.dtype.type(-np.inf), *zeros
    packed, moment, _ = lax.reduce(operands, start, _join, [packed.ndim - 1])
    total = jnp.where(packed.real > -np.inf, 1 + abs(packed.imag), 0)
    return Blocks(packed.real, total, moment, jnp.signbit(packed.imag))


def _packed(largest: Array, rest: Array, has_nan: Array) -> Array:
    return lax.complex(largest, lax.select(has_nan, -rest, rest))


def _join(left: PyTree, right: PyTree) -> PyTree:
    is_left_higher = left[0].real > right[0].real
    (high, high_moment), (low, low_moment) = (
        jax.tree.map(functools.partial(lax.select, is_left_higher), a[:2], b[:2])
        for a, b in ((left, right), (right, left))
    )
    scale = jax.tree.map(lax.max, left[2], right[2])
    factor, shift = weighed(low.real, high.real, scale)
    has_nan = jnp.signbit(high.imag) | jnp.signbit(low.imag)
    low_total = 1 + abs(low.imag)
    packed = _packed(high.real, abs(high.imag) + factor * low_total, has_nan)
    if high_moment is None:
        return packed, None, scale
    return packed, high_moment + factor * (low_moment + shift * low_total), scale


@jax.jit  # Traced once for all the slices.
def _terms(x: Array, largest: Array, scale: Array | None) -> tuple[Array, Array]:
    weight, shifted = weighed(x, largest, scale)
    return weight, weight * shifted


def _summed(entries: Sequence[Array], scale: Array | None, with_entropy: bool) -> Blocks:
    has_nan = pairwise(lax.bitwise_or, [lax.ne(x, x) for x in entries])
    entries = list(map(jax.jit(without_nan), entries))
    largest = pairwise(lax.max, entries)
    weights, moments = zip(*(_terms(x, largest, scale) for x in entries), strict=True)
    moment = pairwise(lax.add, moments) if with_entropy else None
    return Blocks(largest, pairwise(lax.add, weights), moment, has_nan)
