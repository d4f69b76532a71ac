"""The functions at the top of the package."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.functions import Function

CLASSES = ({"rows": 8, "classes": 6}, {"rows": 4096, "classes": 18}, {"rows": 32, "classes": 50257})


def logits(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    return [rng.normal(size=(rows, classes))]


def logits_and_actions(rng: np.random.Generator, rows: int, classes: int) -> list[Any]:
    return [*logits(rng, rows, classes), rng.integers(classes, size=rows)]


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, index[..., None], -1)[..., 0]


def _by_one_hot(x: jax.Array, index: jax.Array) -> jax.Array:
    return (x * jax.nn.one_hot(index, x.shape[-1])).sum(-1)


def _regression(rng: np.random.Generator, rows: int, features: int) -> list[Any]:
    shapes = [(features, features), (features,), (rows, features)]
    *weights, x = (rng.normal(size=shape) / features**0.5 for shape in shapes)
    return [weights, x]


def _squared_output(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2)


FUNCTIONS = [
    Function("log_softmax", jax.nn.log_softmax, logits, CLASSES),
    Function("gather", {"take": take, "one_hot": _by_one_hot}, logits_and_actions, CLASSES),
    Function("argmax", lambda x: jnp.argmax(x, -1), logits, CLASSES, differentiated=()),
    Function("max", lambda x: jnp.max(x, -1), logits, CLASSES),
    Function(
        "mean_grad",
        jax.grad(_squared_output),
        _regression,
        [{"rows": 64, "features": 8}, {"rows": 32768, "features": 64}],
        call=lambda f, *x: f(_squared_output, per_row=True)(*x),
        differentiated=(),
        copies=2,
    ),
]
