"""Rows for `log_softmax`, `probs` and the KL. The peers do not handle masks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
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
    relative_error,
    standard_normal,
)


def kl(p: jax.Array, q: jax.Array) -> jax.Array:
    logs = jax.nn.log_softmax(p)
    return (jnp.exp(logs) * (logs - jax.nn.log_softmax(q))).sum(-1)


def _reference_kl(p: Any, q: Any) -> Any:
    return special.rel_entr(special.softmax(p, -1), special.softmax(q, -1)).sum(-1)


# Ours, the peer, the reference, and how many arrays of logits they take.
WORKS: dict[str, Any] = {
    "log_softmax": (ps.log_softmax, jax.nn.log_softmax, lambda x: special.log_softmax(x, -1), 1),
    "probs": (
        lambda x: ps.categorical.probs(x),
        jax.nn.softmax,
        lambda x: special.softmax(x, -1),
        1,
    ),
    "kl": (ps.categorical.kl, kl, _reference_kl, 2),
}


def case(name: str, rows: int, classes: int, *, gradient: bool) -> Case:
    """One of `WORKS`. The error is the value's, and relative."""
    build = functools.partial(_race, name, rows, classes, gradient)
    return Case(name + " and gradient" * gradient, named_sizes(rows=rows, classes=classes), build)


def _race(name: str, rows: int, classes: int, gradient: bool, mapped: bool) -> Race:
    ours, peer, reference, count = WORKS[name]
    logits = [standard_normal((rows, classes), seed=seed) for seed in range(count)]
    cotangent = standard_normal(jax.eval_shape(peer, *logits).shape, seed=count)

    def error(results: tuple[jax.Array, ...]) -> float:
        return relative_error(results[:1], [reference(*map(checked_rows, logits))])

    def contender(function: Callable[..., jax.Array]) -> Contender:
        def run(cotangent: jax.Array, *logits: jax.Array) -> tuple[jax.Array, ...]:
            if not gradient:
                return (over_rows(function, mapped)(*logits),)
            value, vjp = jax.vjp(over_rows(function, mapped), *logits)
            return value, *vjp(cotangent)

        return Contender(run, [cotangent, *logits], error)

    return Race(contender(ours), {"jax.nn": contender(peer)}, copy_floor(logits[0]))
