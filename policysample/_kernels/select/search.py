"""The threshold for a mass or a count: the largest cut at which a sum stays within a limit.

Top-p sums the mass that is dropped. For the usual `p`, near 1, that is the smaller sum, and so the
more exact.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import at_least
from policysample._core.arrays import broadcast_like, indices_along, upcast
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier
from policysample._kernels.score import block_stats
from policysample._kernels.select.ranking import block_entries, by_pairs
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.exp import class_weights
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import row_nanmax
from policysample._kernels.xla.unrolling import pairwise

# Candidates are the entries of the 16 best blocks in each group of 128, so an eighth of the row.
_BLOCK, _GROUP, _BEST = 16, 128, 16


class _Grid(NamedTuple):
    """The cuts to search, in rising order: `cut_at(i)` for unsigned `i` from 0 to `last`."""

    cut_at: Callable[[Array], Array]
    last: int


# Positive floats are ordered as their bits are, and no weight passes 1.
_WEIGHTS = _Grid(lambda i: lax.bitcast_convert_type(i, jnp.float32), 0x3F800000)


def _grid_for(x: Array) -> _Grid:
    """Every value that `x` may hold."""
    if x.dtype == jnp.int32:
        return _Grid(lambda i: i.astype(jnp.int32), x.shape[-1] + 1)
    word = np.dtype(f"u{x.dtype.itemsize}")
    infinity = np.array(np.inf, x.dtype).view(word).item()

    def cut_at(i: Array) -> Array:
        zero = i.dtype.type(infinity)
        bits = (jnp.maximum(i, zero) - jnp.minimum(i, zero)).astype(word)
        size = upcast(lax.bitcast_convert_type(bits, x.dtype))
        return jnp.where(i < zero, -size, size)

    return _Grid(cut_at, 2 * infinity)


def _search(
    term: Callable[..., Array], x: Array, limit: Array, grid: _Grid, cuts: int, *per_row: Array
) -> Array:
    """The largest cut at which the elementwise `term(x, cut, *per_row)` sums to `limit` or less.

    Each pass over the row tries several cuts, and so finds one digit in base `cuts + 1`. `cuts` is
    2, since a CPU's loop gives two sums, or it is odd.
    """
    index = np.uint32 if grid.last < 2**32 else np.uint64
    places = [place for i in range(64) if (place := (cuts + 1) ** i) <= grid.last]
    steps = [[min(place * (i + 1), grid.last) for i in range(cuts)] for place in reversed(places)]

    def terms(x: Array, *columns: Array) -> Any:
        return tuple(term(x, cut, *columns[cuts:]) for cut in columns[:cuts])

    def next_digit(low: Array, steps: Array) -> tuple[Array, None]:
        trials = [jnp.minimum(low, index(grid.last) - step) + step for step in steps]
        columns = [*map(grid.cut_at, trials), *(broadcast_like(y, low) for y in per_row)]
        if cuts == 2:
            sums = list(sum_pair(terms, [x], *columns))
        else:
            # Without the barrier, XLA sees that all passes share their weights, and stores them.
            columns = jnp.split(barrier(jnp.stack(columns, -1)), len(columns), -1)
            sums = _sums_at_once(terms(x, *columns))
        for trial, total in zip(trials, sums, strict=True):
            low = jnp.where(total <= limit, trial, low)
        return low, None

    low = jnp.zeros_like(broadcast_like(limit, x.sum(-1)), index)
    # On a GPU, a loop's counter would cost a launch in each pass.
    return grid.cut_at(
        lax.scan(next_digit, low, jnp.asarray(np.array(steps, index)), unroll=cuts > 2)[0]
    )


def _sums_at_once(terms: Sequence[Array]) -> list[Array]:
    """One reduction for all. Sums pair up as complex numbers, since XLA fuses fewer operands."""

    def add(x: Sequence[Array], y: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(map(lax.add, x, y))

    operands = (*map(lax.complex, terms[:-1:2], terms[1::2]), terms[-1])
    zeros = tuple(x.dtype.type(0) for x in operands)
    *pairs, last = lax.reduce(operands, zeros, add, [terms[0].ndim - 1])
    return [part for pair in pairs for part in (pair.real, pair.imag)] + [last]


def count_by_cuts(x: Array, k: Array, *, cuts: int) -> Array:
    def negated_count(x: Array, cut: Array) -> Array:
        return jnp.where(_comparable(x) >= cut, np.float32(-1), 0)

    return _search(negated_count, materialize(x), -k.astype(jnp.float32), _grid_for(x), cuts)


def count_by_pairs(x: Array, k: Array) -> Array:
    x = _comparable(x)
    counts = (x[..., None, :] >= x[..., None]).sum(-1, dtype=jnp.int32)
    return jnp.where(counts >= k[..., None], x, 0 if x.dtype == jnp.int32 else -jnp.inf).max(-1)


def count_by_columns(x: Array, k: Array) -> Array:
    def candidates(x: Array, counts: Array) -> Array:
        return jnp.where(counts >= k[..., None], upcast(x), -jnp.inf)

    x = _comparable(x)
    counts = pairwise(lax.add, [(y >= x).astype(jnp.int32) for y in jnp.split(x, x.shape[-1], -1)])
    return row_nanmax(x, materialize(counts), of=candidates).astype(x.dtype)


def _comparable(x: Array) -> Array:
    return x if x.dtype == jnp.int32 else upcast(x)


def _weights(logits: Array, largest: Array, scale: Array | None = None) -> Array:
    if scale is None:
        return class_weights(logits, largest)
    x = upcast(logits)
    return class_weights(jnp.where(x == largest, 0, (x - largest) * scale), jnp.zeros_like(largest))


def _columns(*per_row: Array | None) -> Any:
    return materialize(jax.tree.map(lambda x: x[..., None], per_row))


def _weights_and_limit(logits: Array, p: Array, scale: Array | None) -> tuple[Array, Array, Array]:
    """The largest logit, the weights, and the mass that may be dropped."""
    largest = row_nanmax(logits)
    weights = materialize(_weights(logits, *_columns(largest, scale)))
    return largest, weights, (1 - p).astype(weights.dtype) * weights.sum(-1)


def _threshold(cut: Array, largest: Array, p: Array) -> tuple[Array, Array]:
    """The results of `mass_threshold`. It always keeps the largest logit, and at `p = 1` all."""
    return materialize(jnp.where(p < 1, jnp.minimum(cut, largest), -jnp.inf)), largest


def _smallest_kept(logits: Array, ranks: Array, is_kept: Callable[[Array], Array]) -> Array:
    def negated(logits: Array, ranks: Array) -> Array:
        return jnp.where(is_kept(ranks), -upcast(logits), -jnp.inf)

    return -row_nanmax(logits, ranks, of=negated)


def mass_by_pairs(logits: Array, p: Array, scale: Array | None) -> tuple[Array, Array]:
    """Each logit is tried as the cut."""
    x, (largest, weights, limit) = upcast(logits), _weights_and_limit(logits, p, scale)
    masses = jnp.where(x[..., None, :] <= x[..., None], weights[..., None, :], 0).sum(-1)
    return _threshold(_smallest_kept(logits, masses, lambda x: x > limit[..., None]), largest, p)


def mass_by_columns(logits: Array, p: Array, scale: Array | None) -> tuple[Array, Array]:
    """`mass_by_pairs`, unrolled."""
    x, (largest, weights, limit) = upcast(logits), _weights_and_limit(logits, p, scale)
    columns = [np.s_[..., k : k + 1] for k in range(x.shape[-1])]
    masses = pairwise(lax.add, [jnp.where(x[k] <= x, weights[k], 0) for k in columns])
    return _threshold(_smallest_kept(logits, masses, lambda x: x > limit[..., None]), largest, p)


def mass_by_weights(
    logits: Array, p: Array, scale: Array | None, *, cuts: int
) -> tuple[Array, Array]:
    """Searches the stored weights, so that a pass takes no exponential."""
    largest, weights, limit = _weights_and_limit(logits, p, scale)
    cut = _search(lambda x, cut: jnp.where(x < cut, x, 0), weights, limit, _WEIGHTS, cuts)
    # Cutting at a logit keeps the order exact where rounding has swapped two weights.
    return _threshold(_smallest_kept(logits, weights, lambda x: x >= cut[..., None]), largest, p)


def mass_by_logits(
    logits: Array, p: Array, scale: Array | None, *, cuts: int
) -> tuple[Array, Array]:
    """Searches the logits and stores nothing. 16-bit logits take half as many passes."""
    largest, _, limit = _weights_and_limit(logits, p, scale)
    return _threshold(_cut_logits(logits, limit, largest, scale, cuts=cuts), largest, p)


def _cut_logits(
    logits: Array, limit: Array, largest: Array, scale: Array | None, *, cuts: int
) -> Array:
    def dropped_mass(x: Array, cut: Array, largest: Array, *scale: Array) -> Array:
        # Not `_weights`: XLA stores whatever takes more than a few operations.
        shifted = functools.reduce(jnp.multiply, scale, upcast(x) - largest)
        return jnp.where(upcast(x) < cut, jnp.exp(shifted.astype(jnp.float32)), 0)

    # A scale of 0 would make a masked class's weight NaN.
    per_row = (
        [largest]
        if scale is None
        else [largest, at_least(scale, float(jnp.finfo(scale.dtype).tiny))]
    )
    return _search(dropped_mass, logits, limit, _grid_for(logits), cuts, *per_row)


def mass_among_candidates(
    logits: Array, p: Array, scale: Array | None, *, cuts: int
) -> tuple[Array, Array]:
    """Searches the best blocks alone, if they hold the nucleus of every row."""
    *batch, classes = logits.shape
    blocks = block_stats(logits, None, scale, width=_BLOCK, with_entropy=False)
    largest, groups = blocks.max.max(-1), -(-blocks.max.shape[-1] // _GROUP)
    columns = _columns(largest, scale)
    masses = _weights(blocks.max, *columns) * blocks.total.astype(jnp.float32)

    # Likely tokens tend to be neighbors, so the blocks are dealt to the groups in turn.
    padding = [(0, 0)] * len(batch) + [(0, -blocks.max.shape[-1] % _GROUP)]
    maxima = jnp.pad(blocks.max, padding, constant_values=-jnp.inf)
    maxima, numbers = (
        x.reshape(*batch, _GROUP, groups).mT for x in (maxima, indices_along(maxima, -1))
    )
    maxima, numbers = by_pairs(maxima, numbers, maxima, _BEST)
    bound = maxima[..., -1].max(-1, keepdims=True)  # No block that is left out passes it.
    numbers = jnp.where(maxima > bound[..., None], numbers, groups * _GROUP)
    places = block_entries(numbers.reshape(*batch, groups * _BEST), _BLOCK)
    candidates = jnp.where(places < classes, take_classes(logits, places), -jnp.inf)

    limit = (1 - p).astype(masses.dtype) * masses.sum(-1)
    rest = limit - jnp.where(blocks.max <= bound, masses, 0).sum(-1)
    below = jnp.where(upcast(candidates) <= bound, _weights(candidates, *columns), 0).sum(-1)
    search = functools.partial(_cut_logits, largest=largest, scale=scale, cuts=cuts)
    cut = lax.cond(
        ((below > rest) & (p < 1)).any(),
        lambda: search(logits, limit),
        lambda: search(candidates, rest),
    )
    return _threshold(cut, largest, p)
