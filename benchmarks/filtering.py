"""Rows for `top_p` and `top_k`, against a sort."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

import policysample as ps
from benchmarks.case import (
    Case,
    Contender,
    Race,
    checked_rows,
    copy_floor,
    named_sizes,
    over_rows,
    standard_normal,
)

P = 0.9
# Normal logits of this scale keep a few classes of a vocabulary in most rows, as a model's do.
PEAKED = 10


def top_p(rows: int, classes: int, *, peaked: bool = False) -> Case:
    """The error is the probability of the classes that a float64 sort decides otherwise."""
    build = functools.partial(_race, rows, classes, peaked)
    return Case("top_p" + ", peaked" * peaked, named_sizes(rows=rows, classes=classes), build)


def top_k(rows: int, classes: int) -> Case:
    """Each row has its own `k`. The error is the share of rows that keep other classes."""
    build = functools.partial(_top_k_race, rows, classes)
    return Case("top_k for each row", named_sizes(rows=rows, classes=classes), build)


def mask_by_unpacking(x: jax.Array, words: jax.Array) -> jax.Array:
    legal = jnp.unpackbits(words.view(jnp.uint8), -1, count=x.shape[-1], bitorder="little")
    return jnp.where(legal, x, -jnp.inf)


def top_k_by_sorting(x: jax.Array, k: jax.Array) -> jax.Array:
    ascending = jnp.sort(lax.stop_gradient(x), stable=False)
    kth = jnp.take_along_axis(ascending, x.shape[-1] - k[..., None], -1)
    return jnp.where(x < kth, -jnp.inf, x)


def _top_k_race(rows: int, classes: int, mapped: bool) -> Race:
    logits = standard_normal((rows, classes))
    counts = jax.random.randint(jax.random.key(1), (rows,), 1, classes)

    def error(filtered: jax.Array) -> float:
        x, k = checked_rows(logits), checked_rows(counts).astype(int)
        kept = x >= np.take_along_axis(np.sort(x), classes - k[:, None], -1)
        return float((np.isfinite(checked_rows(filtered)) != kept).any(-1).mean())

    ways: tuple[Callable[..., jax.Array], ...] = ps.logits.top_k, top_k_by_sorting
    ours, peer = (Contender(over_rows(f, mapped), [logits, counts], error) for f in ways)
    return Race(ours, {"sort": peer}, copy_floor(logits))


def _cut(x: jax.Array, descending: jax.Array) -> jax.Array:
    probs = jax.nn.softmax(descending)
    smallest = jnp.where(probs.cumsum(-1) - probs < P, descending, jnp.inf).min(-1, keepdims=True)
    return jnp.where(x < smallest, -jnp.inf, x)


def by_sorting(x: jax.Array) -> jax.Array:
    """The usual way to write it."""
    return _cut(x, -jnp.sort(-lax.stop_gradient(x), stable=False))


TOP_P_PEERS = {
    "sort": by_sorting,
    "top_k": lambda x: _cut(x, lax.top_k(lax.stop_gradient(x), x.shape[-1])[0]),
}


def _race(rows: int, classes: int, peaked: bool, mapped: bool) -> Race:
    logits = (PEAKED if peaked else 1) * standard_normal((rows, classes))

    def error(filtered: jax.Array) -> float:
        probs = special.softmax(checked_rows(logits), -1)
        descending = -np.sort(-probs)
        before = descending.cumsum(-1) - descending
        kept = probs >= np.where(before < P, descending, 1).min(-1, keepdims=True)
        return float((probs * (np.isfinite(checked_rows(filtered)) != kept)).sum(-1).max())

    def contender(function: Callable[[jax.Array], jax.Array]) -> Contender:
        return Contender(over_rows(function, mapped), [logits], error)

    peers = {name: contender(f) for name, f in TOP_P_PEERS.items()}
    return Race(contender(lambda x: ps.logits.top_p(x, P)), peers, copy_floor(logits))
