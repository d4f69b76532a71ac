"""Weights that change a few at a time, under a tree of their sums and their least positive values.

A node has 16 children, which fill a cache line. A changed node is summed again from its children,
so no error builds up. Each level of a draw takes a uniform number of its own, since one float32
cannot tell millions of weights apart.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.sharding import varying_together
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.sum_tree import find_share
from policysample._kernels.xla.unrolling import across_columns

_BITS = 4
_CHILDREN = 2**_BITS
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_OR_DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class Tree(NamedTuple):
    """Flat levels from below the root down to the weights, each padded to whole nodes."""

    sums: Array
    # It ends before the weights' level. Where nothing is positive, inf.
    least: Array
    # The largest weight that any place has had, or 1 if that is more.
    largest: Array


def _starts(size: int) -> np.ndarray:
    """Where each level starts, from the weights up. There are at least two."""
    nodes = [-(-size // _CHILDREN)]
    while nodes[-1] > 1 or len(nodes) == 1:
        nodes.append(-(-nodes[-1] // _CHILDREN))
    return _CHILDREN * np.array([sum(nodes[i + 1 :]) for i in range(len(nodes))], np.int32)


def count_levels(size: int) -> int:
    """The number of choices that a draw among `size` weights makes."""
    return len(_starts(size))


def zeros(size: int) -> Tree:
    """A tree of `size` weights."""
    above = int(_starts(size)[0])
    sums = jnp.zeros(above + size + -size % _CHILDREN, jnp.float32)
    return Tree(sums, jnp.full(above, jnp.inf, jnp.float32), jnp.float32(1))


def fill(tree: Tree, first: Array, count: int, *, size: int) -> Tree:
    """Give `count` places in a row the largest weight so far."""
    run, start = jnp.full(count, tree.largest), first + _starts(size)[0]
    sums = lax.dynamic_update_slice(tree.sums, run, (start,), allow_negative_indices=False)
    offsets = np.arange(0, count + _CHILDREN - 1, _CHILDREN, dtype=np.int32).clip(max=count - 1)
    return _refreshed(tree._replace(sums=sums), size, first + offsets)


def set_weights_reference(tree: Tree, places: Array, weights: Array, *, size: int) -> Tree:
    sums = tree.sums[len(tree.least) :]
    chosen = places[None] == jnp.arange(len(sums))[:, None]
    sums = jnp.where(chosen.any(1), (chosen * weights[None]).max(1), sums)
    levels = [(sums, jnp.where(sums > 0, sums, jnp.inf))]
    for width in -np.diff(_starts(size)):
        sums, least = (x.reshape(-1, _CHILDREN) for x in levels[0])
        pad = functools.partial(jnp.pad, pad_width=(0, width - len(sums)))
        levels.insert(0, (pad(sums.sum(1)), pad(least.min(1), constant_values=jnp.inf)))
    sums, least = map(jnp.concatenate, zip(*levels, strict=True))
    return Tree(sums, least[: len(tree.least)], jnp.maximum(tree.largest, weights.max()))


def set_weights(tree: Tree, places: Array, weights: Array, *, size: int) -> Tree:
    """Set the weights at `places`, other than -1. Of repeated places the largest weight wins."""
    places, weights = materialize((places.ravel(), weights.ravel()))
    at = jnp.where(places < 0, -1, places + _starts(size)[0])
    sums = tree.sums.at[at].set(0, **_OR_DROP).at[at].max(weights, **_OR_DROP)
    largest = jnp.maximum(tree.largest, weights.max(initial=0))
    return _refreshed(Tree(sums, tree.least, largest), size, places.clip(0))


def _over_levels(
    step: Callable[..., PyTree], carry: PyTree, levels: PyTree, reverse: bool = False
) -> PyTree:
    """A scan: a loop on a CPU, to compile faster, and unrolled on a GPU, for fewer launches."""
    cpu, gpu = (functools.partial(lax.scan, step, reverse=reverse, unroll=x) for x in (1, True))
    return by_backend(*varying_together((carry, levels)), cpu=cpu, gpu=gpu)


def _children(values: Array, start: Array | int, nodes: Array) -> Array:
    return values.reshape(-1, _CHILDREN).at[(start >> _BITS) + nodes].get(**_IN_BOUNDS)


def _least_of_children(tree: Tree, start: Array, nodes: Array, sums: Array) -> Array:
    is_lowest = start == len(tree.least)
    stored = _children(tree.least, 0, jnp.where(is_lowest, 0, (start >> _BITS) + nodes))
    return jnp.where(is_lowest, jnp.where(sums > 0, sums, jnp.inf), stored)


def _refreshed(tree: Tree, size: int, places: Array) -> Tree:
    """The tree, with every node above `places` computed again."""

    def climb(carry: PyTree, starts: PyTree) -> PyTree:
        (tree, nodes), (below, above) = carry, starts
        sums = _children(tree.sums, below, nodes)
        least = _least_of_children(tree, below, nodes, sums)
        tree = tree._replace(
            sums=tree.sums.at[above + nodes].set(across_columns(lax.add, sums), **_IN_BOUNDS),
            least=tree.least.at[above + nodes].set(across_columns(lax.min, least), **_IN_BOUNDS),
        )
        return (tree, nodes >> _BITS), None

    starts = _starts(size)
    # On a level with no more nodes than there are places, recomputing every node is less work.
    widths = (-np.diff(starts)).tolist()
    top = [width for width in widths if width <= _CHILDREN * max(len(places), 1)]
    climbs = 1 + len(widths) - len(top)
    levels = starts[:climbs], starts[1 : climbs + 1]
    tree = _over_levels(climb, (tree, places >> _BITS), levels)[0][0]
    if len(top) == 1:
        return tree
    return tree._replace(
        sums=_with_new_top(tree.sums, top, lax.add, 0),
        least=_with_new_top(tree.least, top, lax.min, jnp.inf),
    )


def _with_new_top(
    values: Array, widths: list[int], join: Callable[..., Array], empty: float
) -> Array:
    """Recompute the top levels from the lowest of them. `widths` are theirs, from that one up."""
    # Stored, or XLA would copy the tree to read and write it in one loop.
    levels = [barrier(values[sum(widths[1:]) : sum(widths)])]
    for width in widths[1:]:
        parents = across_columns(join, levels[0].reshape(-1, _CHILDREN))
        padded = jnp.pad(parents, (0, width - len(parents)), constant_values=empty)
        levels.insert(0, materialize(padded))
    # A scatter, since under `vmap` a `dynamic_update_slice` would rewrite the whole tree.
    return values.at[np.arange(sum(widths[1:]))].set(jnp.concatenate(levels[:-1]), **_IN_BOUNDS)


def draw_places_reference(
    tree: Tree, low: Array, high: Array, uniforms: Array, *, size: int
) -> tuple[Array, ...]:
    ids = jnp.arange(_CHILDREN ** count_levels(size))
    inside = (ids < size) & ((ids - low) % size < (high - low) % size)
    weights = jnp.where(inside, tree.sums[len(tree.least) + ids], 0)
    places = jnp.zeros(len(uniforms), jnp.int32)
    for depth, uniform in enumerate(uniforms.T):
        totals = weights.reshape(_CHILDREN**depth, _CHILDREN, -1).sum(2)[places].cumsum(1)
        places = places * _CHILDREN + (totals <= uniform[:, None] * totals[:, -1:]).sum(1)
    return places, weights[places], jnp.where(weights > 0, weights, jnp.inf).min()


def draw_places(
    tree: Tree, low: Array, high: Array, uniforms: Array, *, size: int
) -> tuple[Array, ...]:
    """Places from `low` up to `high`, wrapping if that is lower, in proportion to weight.

    `uniforms` is `[B, levels]`, in (0, 1), from the root down. Returns the places, their weights,
    and the least positive weight in the range, or inf.
    """
    tree, low, high = varying_together((tree, low, high))
    starts = _starts(size)
    shifts = _BITS * np.arange(len(starts), dtype=np.int32)
    levels = starts, jnp.stack([low, high])[None] >> shifts[:, None]

    def within(values: Array, nodes: Array, ends: Array, at_ends: Array, empty: float) -> Array:
        """The values of the children of `nodes`, as if the tree held nothing outside the range."""
        ids = nodes[:, None] * _CHILDREN + jnp.arange(_CHILDREN, dtype=jnp.int32)[None]
        values = jnp.where((ids >= ends[0]) ^ (ids >= ends[1]) ^ (high < low), values, empty)
        return jnp.where(ids == ends[1], at_ends[1], jnp.where(ids == ends[0], at_ends[0], values))

    # On each level, only the two nodes that hold the range's ends can lie partly inside it.
    def climb(at_ends: PyTree, level: PyTree) -> PyTree:
        start, ends = level
        sums = _children(tree.sums, start, nodes := ends >> _BITS)
        least = _least_of_children(tree, start, nodes, sums)
        return (
            across_columns(lax.add, within(sums, nodes, ends, at_ends[0], 0)),
            across_columns(lax.min, within(least, nodes, ends, at_ends[1], jnp.inf)),
        ), at_ends[0]

    def descend(nodes: Array, level: PyTree) -> PyTree:
        start, ends, at_ends, uniform = level
        sums = within(_children(tree.sums, start, nodes), nodes, ends, at_ends, 0)
        return nodes * _CHILDREN + find_share(jnp.unstack(sums, axis=1), uniform)[0], None

    inside = jnp.stack([tree.sums[starts[0] + low], jnp.float32(0)])
    (_, least), at_ends = _over_levels(
        climb, (inside, jnp.where(inside > 0, inside, jnp.inf)), levels
    )
    root = jnp.zeros(len(uniforms), jnp.int32)
    places = _over_levels(descend, root, (*levels, at_ends, uniforms.T[::-1]), reverse=True)[0]
    return places, tree.sums[starts[0] + places], least[0]
