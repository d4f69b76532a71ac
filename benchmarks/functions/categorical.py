"""The categorical head. The `sampling` and `scores` suites sweep more sizes of its main calls."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import normalising, scoring
from benchmarks.functions import Function
from benchmarks.functions.ops import CLASSES, logits, logits_and_actions, take

_SUBSET = 4


def _two_logits(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return [*logits(rng, **sizes), *logits(rng, **sizes)]


def _entropy(x: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(x, -1) - (jax.nn.softmax(x) * x).sum(-1)


def _cross_entropy(p: jax.Array, q: jax.Array) -> jax.Array:
    return -(jax.nn.softmax(p) * jax.nn.log_softmax(q)).sum(-1)


def _sample_and_log_prob(key: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    action = jax.random.categorical(key, x)
    return action, take(x, action) - jax.nn.logsumexp(x, -1)


def _straight_through(key: jax.Array, x: jax.Array) -> jax.Array:
    probs = jax.nn.softmax(x)
    one_hot = jax.nn.one_hot(jax.random.categorical(key, x), x.shape[-1])
    return one_hot + probs - lax.stop_gradient(probs)


def _relaxed(key: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.softmax((x + jax.random.gumbel(key, x.shape)) / 0.5)


def _subset(key: jax.Array, x: jax.Array) -> jax.Array:
    return lax.top_k(x + jax.random.gumbel(key, x.shape), _SUBSET)[1]


def _entry(name: str, plain: Any, inputs: Callable[..., Any] = logits, **more: Any) -> Function:
    return Function(f"categorical.{name}", plain, inputs, more.pop("sizes", CLASSES), **more)


_SCORES = {"log_softmax": scoring.by_log_softmax, "logsumexp": scoring.by_logsumexp}
_DRAWS: dict[str, Any] = {"draws": "rows", "sizes": [*CLASSES[:2], {"rows": 8, "classes": 32000}]}
_ENDS = CLASSES[:2]
FUNCTIONS = [
    _entry("sample", jax.random.categorical, differentiated=(), draws="rows", sizes=_ENDS),
    _entry("sample_and_log_prob", _sample_and_log_prob, **_DRAWS),
    _entry("straight_through", _straight_through, **_DRAWS),
    _entry("relaxed", _relaxed, call=lambda f, *x: f(*x, temperature=0.5), **_DRAWS),
    _entry(
        "sample_without_replacement",
        _subset,
        call=lambda f, *x: f(*x, _SUBSET),
        differentiated=(),
        **_DRAWS,
    ),
    _entry(
        "log_prob",
        {name: lambda x, a, f=f: f(x, a)[0] for name, f in _SCORES.items()},
        logits_and_actions,
    ),
    _entry("log_prob_and_entropy", _SCORES, logits_and_actions, sizes=_ENDS),
    _entry("entropy", {"softmax": lambda x: _cross_entropy(x, x), "logsumexp": _entropy}),
    _entry("probs", jax.nn.softmax),
    _entry("kl", normalising.kl, _two_logits, differentiated=(0, 1)),
    _entry("cross_entropy", _cross_entropy, _two_logits, differentiated=(0, 1)),
    _entry("mode", lambda x: jnp.argmax(x, -1), differentiated=()),
    _entry("from_output", lambda x: x, call=lambda f, x: f(x, x.shape[-1]), sizes=_ENDS),
]
