"""Print inputs on which distrax or plain JAX gives NaN or a wrong value, beside the right one."""

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from scipy import stats

import policysample as ps

_KEY = jax.random.key(0)
_DRAWS = 10_000_000


class Row(NamedTuple):
    """`right` comes from a closed form or SciPy. `theirs` takes the distrax module."""

    case: str
    peer: str
    right: float
    ours: Callable[[], Any]
    theirs: Callable[[Any], Any]


def _masked(x: jax.Array) -> jax.Array:
    return jnp.stack([x, jnp.zeros(()), -jnp.inf])


def _plain_entropy(logits: jax.Array) -> jax.Array:
    return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum()


def _share_of_a_rare_class(sample: Callable[..., jax.Array]) -> jax.Array:
    return sample(_KEY, jnp.array([0, -10], jnp.bfloat16), shape=(_DRAWS,)).mean()


def _root_gradient(sqrtm: Callable[[jax.Array], jax.Array]) -> jax.Array:
    return jax.grad(lambda a: sqrtm(a).sum())(4 * jnp.eye(2))[0, 1]


def _plain_root(a: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(a)
    return vectors * jnp.sqrt(values)[None] @ vectors.T


ROWS = [
    Row(
        "the entropy's gradient, with a masked action",
        "`jax.nn`",
        -math.e / (1 + math.e) ** 2,
        lambda: jax.grad(lambda x: ps.categorical.entropy(_masked(x)))(1.0),
        lambda _: jax.grad(lambda x: _plain_entropy(_masked(x)))(1.0),
    ),
    Row(
        "how often epsilon-greedy takes a masked action, at epsilon 0.3",
        "distrax",
        0,
        lambda: jnp.exp(ps.logits.epsilon_greedy(_masked(jnp.ones(())), 0.3))[2],
        lambda distrax: distrax.EpsilonGreedy(_masked(jnp.ones(())), 0.3).probs[2],
    ),
    Row(
        "how often bfloat16 logits `[0, -10]` draw class 1",
        "`jax.random`",
        1 / (1 + math.exp(10)),
        lambda: _share_of_a_rare_class(ps.categorical.sample),
        lambda _: _share_of_a_rare_class(jax.random.categorical),
    ),
    Row(
        "the gradient of a tanh action, at a mean of 10",
        "`jnp.tanh`",
        math.cosh(10) ** -2,
        lambda: jax.grad(lambda x: ps.tanh_normal.mode(ps.tanh_normal.Params([x], 0.0))[0])(10.0),
        lambda _: jax.grad(jnp.tanh)(10.0),
    ),
    Row(
        "the mean draw of a normal cut to [6, 7]",
        "`jax.random`",
        stats.truncnorm.mean(6, 7),
        lambda: ps.truncated_normal.sample(
            _KEY, ps.truncated_normal.Params([0.0], 0.0, 6.0, 7.0), shape=_DRAWS
        ).mean(),
        lambda _: jax.random.truncated_normal(_KEY, 6.0, 7.0, (_DRAWS,)).mean(),
    ),
    Row(
        "a matrix square root's gradient, at `4 * eye(2)`",
        "`jnp.linalg.eigh`",
        0.25,
        lambda: _root_gradient(ps.linalg.sqrtm),
        lambda _: _root_gradient(_plain_root),
    ),
]


def main() -> None:
    """Print a Markdown table."""
    distrax = importlib.import_module("distrax")
    print("| input | right | policysample | others |\n|---|---|---|---|")
    for row in ROWS:
        ours, theirs = float(row.ours()), float(row.theirs(distrax))
        print(f"| {row.case} | {row.right:.3g} | {ours:.3g} | {theirs:.3g} ({row.peer}) |")


if __name__ == "__main__":
    main()
