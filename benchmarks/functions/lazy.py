"""Lazy tensors, materialized, against indexing by hand. `vmap` maps the ids over one source."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.functions import Function
from policysample import lazy

_SIZES = (
    {"rows": 256, "features": 4, "batches": 4, "ids": 8},
    {"rows": 65536, "features": 64, "batches": 8, "ids": 512},
)


def _source_and_ids(
    rng: np.random.Generator, rows: int, features: int, batches: int, ids: int
) -> list[Any]:
    return [rng.normal(size=(rows, features)), rng.integers(rows, size=(batches, ids))]


def _entry(name: str, plain: Any, call: Callable[..., Any], gradient: bool = False) -> Function:
    return Function(
        f"lazy.{name}", plain, _source_and_ids, _SIZES, call, (0,) * gradient, in_axes=(None, 0)
    )


def _building(name: str, plain: Any, build: Callable[..., Any]) -> Function:
    """`build(f, t)` makes a tensor from the one that holds the ids."""
    return _entry(name, plain, lambda f, x, ids: lazy.materialize(build(f, lazy.of(x, ids=ids))))


def _equal(f: Callable[..., Any], x: jax.Array, ids: jax.Array) -> jax.Array:
    t = lazy.of(x, ids=ids)
    return f(t, t[::-1])


FUNCTIONS = [
    _entry("of", lambda x, ids: x[ids], lambda f, x, ids: lazy.materialize(f(x, ids=ids))),
    _entry("materialize", lambda x, ids: x[ids], lambda f, x, i: f(lazy.of(x)[i]), gradient=True),
    _building("map", lambda x, ids: jnp.tanh(x[ids]), lambda f, t: f(t, jnp.tanh)),
    _building(
        "concatenate",
        lambda x, ids: x[jnp.concatenate([ids[2:], ids[:2]])],
        lambda f, t: f([t[2:], t[:2]]),
    ),
    _building("repeat", lambda x, ids: x[ids.repeat(2, 0)], lambda f, t: f(t, 2)),
    _entry("equal", lambda _, ids: ids == ids[::-1], _equal),
]
