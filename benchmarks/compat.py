"""Rows for `distrax_compat`, each the same program run on it and on distrax.

"act" draws an action with its log-probability. "learn" is the gradient of a loss in the
log-probability of stored actions and the entropy, as in PPO, or for a squashed Gaussian in a fresh
action and its log-probability, as in SAC. `python -m benchmarks.compat` times both imports.
"""

import functools
import importlib
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Case, Contender, Race, describe, keys, over_rows, standard_normal
from policysample import distrax_compat


def _gaussian(d: Any, x: jax.Array, shared: jax.Array) -> Any:
    return d.MultivariateNormalDiag(x, jnp.exp(shared))


def _correlated(d: Any, x: jax.Array, shared: jax.Array) -> Any:
    scale = jnp.exp(shared)
    return d.MultivariateNormalTri(x, jnp.diag(scale) + 0.1 * jnp.outer(shared, shared))


def _rescaled(d: Any, x: jax.Array, shared: jax.Array) -> Any:
    bijector = d.Block(d.Chain([d.ScalarAffine(0.5, 2.0), d.Tanh()]), 1)
    return d.Transformed(_gaussian(d, x, shared), bijector)


# Each takes the library, a network's outputs `[..., D]`, and learned numbers `[D]`.
WORKS: dict[str, Callable[[Any, jax.Array, jax.Array], Any]] = {
    "Categorical": lambda d, x, _: d.Categorical(logits=x),
    "Softmax": lambda d, x, _: d.Softmax(x, 0.7),
    "Greedy": lambda d, x, _: d.Greedy(x),
    "EpsilonGreedy": lambda d, x, _: d.EpsilonGreedy(x, 0.1),
    "Bernoulli": lambda d, x, _: d.Bernoulli(logits=x),
    "Normal": lambda d, x, shared: d.Normal(x, jnp.exp(shared)),
    "MultivariateNormalDiag": _gaussian,
    "MultivariateNormalTri": _correlated,
    "Beta": lambda d, x, _: d.Beta(1 + jnp.exp(x), 1 + jnp.exp(-x)),
    "Uniform": lambda d, x, shared: d.Uniform(x, x + jnp.exp(shared)),
    "Independent": lambda d, x, _: d.Independent(d.Normal(x, jnp.exp(0.1 * x)), 1),
    "ScalarAffine": lambda d, x, shared: d.Transformed(
        d.Normal(x, 1.0), d.ScalarAffine(shared, log_scale=shared)
    ),
    "Tanh": lambda d, x, shared: d.Transformed(d.Normal(x, jnp.exp(shared)), d.Tanh()),
    "Block, Chain, Tanh": _rescaled,
}


def cases(rows: int, size: int) -> list[Case]:
    """Both rows of each class, but that the greedy ones have no gradient to learn from."""
    return [
        Case(
            f"{name} {work}",
            describe((rows, size)),
            functools.partial(_race, name, work, rows, size),
            1,
        )
        for name in WORKS
        for work in (("act",) if "Greedy" in name else ("act", "learn"))
    ]


def _race(name: str, work: str, rows: int, size: int, mapped: bool) -> Race:
    make = WORKS[name]
    x, shared = 0.3 * standard_normal((rows, size)), 0.3 * standard_normal((size,), seed=1)
    key = keys("threefry2x32", rows, mapped)

    def act(d: Any, x: jax.Array, shared: jax.Array, key: jax.Array) -> Any:
        draw = over_rows(lambda x, key: make(d, x, shared).sample_and_log_prob(seed=key), mapped)
        return draw(x, key)

    def by_drawing(d: Any, x: jax.Array, shared: jax.Array, key: jax.Array) -> jax.Array:
        action, log_prob = act(d, x, shared, key)
        return (action * action).sum() + log_prob.sum()

    def by_scoring(d: Any, x: jax.Array, shared: jax.Array, action: jax.Array) -> jax.Array:
        def term(x: jax.Array, action: jax.Array) -> jax.Array:
            policy = make(d, x, shared)
            return jnp.exp(policy.log_prob(action)) + 0.01 * policy.entropy()

        return over_rows(term, mapped)(x, action).sum()

    last = key
    if work == "act":
        function = act
    elif "Tanh" in name:
        function = jax.grad(by_drawing, (1, 2))
    else:
        function = jax.grad(by_scoring, (1, 2))
        last = jax.jit(act, static_argnums=0)(distrax_compat, x, shared, key)[0]
    ours, theirs = (
        Contender(functools.partial(function, d), [x, shared, last])
        for d in (distrax_compat, importlib.import_module("distrax"))
    )
    return Race(ours, {"distrax": theirs})


def import_seconds(module: str) -> float:
    """The time to import `module` in a new process that has already imported JAX."""
    program = f"""
import jax, time
start = time.perf_counter()
import {module}
print(time.perf_counter() - start)
"""
    return float(subprocess.check_output([sys.executable, "-c", program]))


if __name__ == "__main__":
    for module in ("policysample.distrax_compat", "distrax"):
        print(
            f"import {module}: {statistics.median(import_seconds(module) for _ in range(5)):.2f} s"
        )
