"""Weights that change a few at a time, under a tree of their sums and their least positive values.

A node has 16 children, which fill a cache line. A changed node is summed again from its children,
so no error builds up. Each level of a draw takes a uniform number of its own, since one float32
cannot tell millions of weights apart.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array
from policysample._kernels.sum_tree import find_share
from policysample._kernels.unrolling import across_columns

_BITS = 4
_CHILDREN = 2**_BITS
MOST_LEVELS = 8


class Tree(NamedTuple):
    """Flat levels from the weights upwards, each padded to whole nodes. The root is not stored."""

    sums: tuple[Array, ...]
    # From the second level on. Where nothing is positive, inf.
    least: tuple[Array, ...]
    # The largest weight that any place has had, or 1 if that is more.
    largest: Array


def zeros(size: int) -> Tree:
    """A tree of `size` weights."""
    nodes = [-(-size // _CHILDREN)]
    while nodes[-1] > 1:
        nodes.append(-(-nodes[-1] // _CHILDREN))
    return Tree(
        tuple(jnp.zeros(n * _CHILDREN, jnp.float32) for n in nodes),
        tuple(jnp.full(n * _CHILDREN, jnp.inf, jnp.float32) for n in nodes[1:]),
        jnp.float32(1),
    )


def fill(tree: Tree, first: Array, count: int) -> Tree:
    """Give `count` places in a row the largest weight so far."""
    run = jnp.full(count, tree.largest)
    weights = lax.dynamic_update_slice(tree.sums[0], run, (first,), allow_negative_indices=False)
    offsets = jnp.arange(0, count + _CHILDREN - 1, _CHILDREN, jnp.int32).clip(max=count - 1)
    return _refreshed(tree, weights, first + offsets)


def update(tree: Tree, places: Array, weights: Array) -> Tree:
    """Set the weights at `places`, other than -1. Of repeated places the largest weight wins."""
    places, weights = places.ravel(), weights.ravel()
    tree = tree._replace(largest=jnp.maximum(tree.largest, weights.max(initial=0)))
    drop: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    cleared = tree.sums[0].at[places].set(0, **drop)
    return _refreshed(tree, cleared.at[places].max(weights, **drop), places.clip(0))


def _children(level: Array, nodes: Array) -> Array:
    rows = level.reshape(-1, _CHILDREN)
    return rows.at[nodes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _positive(weights: Array) -> Array:
    return jnp.where(weights > 0, weights, jnp.inf)


def _refreshed(tree: Tree, weights: Array, places: Array) -> Tree:
    """The tree over `weights`, which differ from its own only at `places`."""
    sums = [weights]
    least: list[Array] = []
    for old_sums, old_least in zip(tree.sums[1:], tree.least, strict=True):
        places >>= _BITS
        below = _children(sums[-1], places)
        least_below = _children(least[-1], places) if least else _positive(below)
        known: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        sums.append(old_sums.at[places].set(across_columns(lax.add, below), **known))
        least.append(old_least.at[places].set(across_columns(lax.min, least_below), **known))
    return Tree(tuple(sums), tuple(least), tree.largest)


def draw(tree: Tree, low: Array, high: Array, shares: Array) -> tuple[Array, Array, Array]:
    """Places from `low` up to `high`, round the end if that is lower, in proportion to weight.

    `shares` is `[B, MOST_LEVELS]`, in (0, 1). Returns the places, their weights, and the least
    positive weight in the range, or inf.
    """
    ends = jnp.stack([low, high])

    def within(
        level: int, values: Array, nodes: Array, at_ends: Array | None, empty: float
    ) -> Array:
        """The children of `nodes`, as if the tree held nothing outside the range."""
        ids = nodes[:, None] * _CHILDREN + jnp.arange(_CHILDREN, dtype=jnp.int32)[None]
        first, last = low >> _BITS * level, high >> _BITS * level
        found = jnp.where(
            (ids >= first) ^ (ids >= last) ^ (high < low), _children(values, nodes), empty
        )
        if at_ends is None:
            return found
        return jnp.where(ids == first, at_ends[0], jnp.where(ids == last, at_ends[1], found))

    # On each level, only the two nodes that hold the range's ends can lie partly inside it.
    end_sums: list[Any] = [None]
    least: Any = None
    for level, sums in enumerate(tree.sums):
        nodes = ends >> _BITS * (level + 1)
        below = within(level, sums, nodes, end_sums[-1], 0)
        end_sums.append(across_columns(lax.add, below))
        below = (
            within(level, tree.least[level - 1], nodes, least, jnp.inf)
            if level
            else _positive(below)
        )
        least = across_columns(lax.min, below)

    places = jnp.zeros(len(shares), jnp.int32)
    for level, sums in reversed(list(enumerate(tree.sums))):
        below = within(level, sums, places, end_sums[level], 0)
        places = places * _CHILDREN + find_share(jnp.unstack(below, axis=1), shares[:, level])[0]
    return places, tree.sums[0][places], least[0]
