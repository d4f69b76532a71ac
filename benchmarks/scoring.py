"""Rows for the categorical log-probability, the entropy and their gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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

_Scores = tuple[jax.Array, jax.Array]
_ENTROPY_WEIGHT = 0.01


def score(rows: int, classes: int, dtype: str = "float32") -> Case:
    """The error is relative, and the largest of the three results'."""
    build = functools.partial(_race, rows, classes, dtype)
    return Case("score and gradient", named_sizes(dtype, rows=rows, classes=classes), build)


def _take(x: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, action[..., None], -1)[..., 0]


def by_log_softmax(x: jax.Array, action: jax.Array) -> _Scores:
    logs = jax.nn.log_softmax(x.astype(jnp.float32))
    return _take(logs, action), -(jnp.exp(logs) * logs).sum(-1)


def _by_one_hot(x: jax.Array, action: jax.Array) -> _Scores:
    logs = jax.nn.log_softmax(x.astype(jnp.float32))
    return (jax.nn.one_hot(action, x.shape[-1]) * logs).sum(-1), -(jnp.exp(logs) * logs).sum(-1)


def by_logsumexp(x: jax.Array, action: jax.Array) -> _Scores:
    x = x.astype(jnp.float32)
    total = jax.nn.logsumexp(x, -1)
    return _take(x, action) - total, total - (jax.nn.softmax(x) * x).sum(-1)


def _by_distrax(distrax: Any, x: jax.Array, action: jax.Array) -> _Scores:
    distribution = distrax.Categorical(x.astype(jnp.float32))
    return distribution.log_prob(action), distribution.entropy()


def _race(rows: int, classes: int, dtype: str, mapped: bool) -> Race:
    logits = standard_normal((rows, classes), dtype)
    actions = jax.random.randint(jax.random.key(1), (rows,), 0, classes)
    advantages = standard_normal((rows,), seed=2)
    arguments = [logits, actions, advantages]

    def error(results: Any) -> float:
        return relative_error(results, reference(*map(checked_rows, arguments)))

    def contender(scores: Callable[[jax.Array, jax.Array], _Scores]) -> Contender:
        def with_gradient(x: jax.Array, action: jax.Array, advantage: jax.Array) -> Any:
            values, vjp = jax.vjp(lambda x: over_rows(scores, mapped)(x, action), x)
            return *values, *vjp((advantage, jnp.full_like(advantage, _ENTROPY_WEIGHT)))

        return Contender(with_gradient, arguments, error)

    peers = {
        "log_softmax": contender(by_log_softmax),
        "one_hot": contender(_by_one_hot),
        "logsumexp": contender(by_logsumexp),
    }
    ours = contender(ps.categorical.log_prob_and_entropy)

    def in_distrax(distrax: Any, *arguments: jax.Array) -> Any:
        return contender(functools.partial(_by_distrax, distrax)).function(*arguments)

    others = Contender(_in_torch, arguments), Contender(in_distrax, arguments)
    return Race(ours, peers, copy_floor(logits), *others)


def reference(x: np.ndarray, actions: np.ndarray, advantages: np.ndarray) -> list[np.ndarray]:
    logs = special.log_softmax(x, -1)
    probs, chosen = np.exp(logs), np.arange(x.shape[-1]) == actions[:, None]
    entropy = -(probs * logs).sum(-1)
    entropy_gradient = -probs * (logs + entropy[:, None])
    gradient = advantages[:, None] * (chosen - probs) + _ENTROPY_WEIGHT * entropy_gradient
    return [logs[chosen], entropy, gradient]


def _in_torch(torch: Any, x: Any, action: Any, advantage: Any) -> Any:
    x = x.detach().requires_grad_()
    logs = x.log_softmax(-1, dtype=torch.float32)
    log_prob, entropy = logs.gather(-1, action.long()[:, None])[:, 0], -(logs.exp() * logs).sum(-1)
    return torch.autograd.grad((advantage * log_prob + _ENTROPY_WEIGHT * entropy).sum(), x)
