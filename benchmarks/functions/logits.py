"""The transformations of logits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import policysample as ps
from benchmarks import filtering
from benchmarks.functions import Function
from benchmarks.functions.ops import logits
from benchmarks.language_models import MIN_P, TEMPERATURE, TOP_K

_FEW, _ACTIONS = {"rows": 8, "classes": 6}, {"rows": 4096, "classes": 18}
_VOCABULARY = {"rows": 8, "classes": 50257}
# For what only a language model uses: one request at the level of bytes, and a batch of tokens.
_TEXT = {"rows": 1, "classes": 256}, _VOCABULARY
_EPSILON = 0.1
_PENALTIES = {"repetition": 1.2, "presence": 0.3, "frequency": 0.1}


def _with_flags(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    return [*logits(rng, rows, classes), rng.random((rows, classes)) < 0.7]


def _with_words(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    words = rng.integers(2**32, size=(rows, -(-classes // 32)), dtype=np.uint32)
    return [*logits(rng, rows, classes), words]


def _with_ks(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    return [*logits(rng, rows, classes), rng.integers(1, classes, size=rows)]


def _with_counts(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    return [*logits(rng, rows, classes), rng.poisson(0.1, (rows, classes))]


def _peaked(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    return [filtering.PEAKED * x for x in logits(rng, rows, classes)]


def _k(x: jax.Array) -> int:
    return min(x.shape[-1] // 3, TOP_K)


def _top_k(x: jax.Array) -> jax.Array:
    # A slice of the result would have XLA sort the whole row.
    kth = lax.top_k(lax.stop_gradient(x), _k(x))[0].min(-1, keepdims=True)
    return jnp.where(x < kth, -jnp.inf, x)


def _min_p(x: jax.Array) -> jax.Array:
    return jnp.where(x < x.max(-1, keepdims=True) + math.log(MIN_P), -jnp.inf, x)


def _epsilon_greedy(q: jax.Array) -> jax.Array:
    explored = _EPSILON / q.shape[-1]
    is_best = q == q.max(-1, keepdims=True)
    return jnp.log(explored + (1 - _EPSILON) * is_best / is_best.sum(-1, keepdims=True))


def _epsilon_greedy_by_argmax(q: jax.Array) -> jax.Array:
    explored = _EPSILON / q.shape[-1]
    is_best = jax.nn.one_hot(q.argmax(-1), q.shape[-1], dtype=bool)
    return jnp.where(is_best, math.log(explored + 1 - _EPSILON), math.log(explored))


def _penalize(x: jax.Array, counts: jax.Array) -> jax.Array:
    repetition, presence, frequency = _PENALTIES.values()
    scaled = jnp.where(x > 0, x / repetition, x * repetition)
    return jnp.where(counts > 0, scaled - presence - frequency * counts, x)


FUNCTIONS = [
    Function(
        "logits.mask", lambda x, legal: jnp.where(legal, x, -jnp.inf), _with_flags, (_FEW, _ACTIONS)
    ),
    Function(
        "logits.mask",
        filtering.mask_by_unpacking,
        _with_words,
        _TEXT,
        lambda f, x, words: f(x, ps.logits.Bitmask(words)),
        variant="a bitmask",
    ),
    Function(
        "logits.temperature",
        lambda x: x / TEMPERATURE,
        logits,
        (_FEW, _ACTIONS, _VOCABULARY),
        lambda f, x: f(x, TEMPERATURE),
    ),
    Function(
        "logits.top_k", _top_k, logits, (_FEW, _ACTIONS, _VOCABULARY), lambda f, x: f(x, _k(x))
    ),
    Function("logits.top_k", filtering.top_k_by_sorting, _with_ks, _TEXT, variant="k for each row"),
    Function("logits.top_p", filtering.TOP_P_PEERS, _peaked, _TEXT, lambda f, x: f(x, filtering.P)),
    Function("logits.min_p", _min_p, logits, _TEXT, lambda f, x: f(x, MIN_P)),
    Function(
        "logits.epsilon_greedy",
        {"max": _epsilon_greedy, "argmax": _epsilon_greedy_by_argmax},
        logits,
        (_FEW, _ACTIONS),
        lambda f, q: f(q, _EPSILON),
        differentiated=(),
    ),
    Function("logits.penalize", _penalize, _with_counts, _TEXT, lambda f, *x: f(*x, **_PENALTIES)),
]
