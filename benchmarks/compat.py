"""Rows for `distrax_compat`, each the same program run on it and on distrax.

"act" is `sample` and then `log_prob`, as in PPO, or for a squashed Gaussian `sample_and_log_prob`,
as in SAC. "learn" is the gradient of a loss in the log-probability of stored actions and the
entropy, or for a squashed Gaussian in a fresh action and its log-probability.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Case, Contender, Race, keys, named_sizes, over_rows, standard_normal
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
    "Tanh in a Chain": _rescaled,
}
# The classes that a row times, where its name is not the only one.
_CLASSES = {
    "ScalarAffine": ("ScalarAffine", "Transformed"),
    "Tanh in a Chain": ("Block", "Chain"),
}


def cases(rows: int, size: int) -> list[Case]:
    """The rows of each class. The greedy ones have no gradient to learn from."""
    return [
        Case(
            f"{name}, {work}",
            named_sizes(rows=rows, outputs=size),
            functools.partial(_race, name, work, rows, size),
            function=" ".join(f"distrax_compat.{x}" for x in _CLASSES.get(name, [name])),
        )
        for name in WORKS
        for work in ("act", "learn")
        if work == "act" or "Greedy" not in name
    ]


def _race(name: str, work: str, rows: int, size: int, mapped: bool) -> Race:
    make = WORKS[name]
    x, shared = 0.3 * standard_normal((rows, size)), 0.3 * standard_normal((size,), seed=1)
    key = keys("threefry2x32", rows, mapped)

    def act(d: Any, x: jax.Array, shared: jax.Array, key: jax.Array) -> Any:
        def draw(x: jax.Array, key: jax.Array) -> Any:
            policy = make(d, x, shared)
            if "Tanh" in name:
                return policy.sample_and_log_prob(seed=key)
            return (action := policy.sample(seed=key)), policy.log_prob(action)

        return over_rows(draw, mapped)(x, key)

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
    return Race(ours, {"distrax itself": theirs})
