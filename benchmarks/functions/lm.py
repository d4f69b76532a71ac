"""A language model's head. `vmap` maps the sequences, which share the weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import language_models, scoring
from benchmarks.functions import Function, ops

_SIZES = (
    {"sequences": 2, "tokens": 16, "width": 64, "classes": 256},
    {"sequences": 4, "tokens": 64, "width": 128, "classes": 32000},
)
_SCORES = {"log_softmax": scoring.by_log_softmax, "logsumexp": scoring.by_logsumexp}
_BEST = 5


def _model(
    rng: np.random.Generator, sequences: int, tokens: int, width: int, classes: int
) -> list[Any]:
    weights = 2 / width**0.5 * rng.standard_normal((classes, width), np.float32)
    return [rng.normal(size=(sequences, tokens, width)), weights]


def _with_tokens(rng: np.random.Generator, **sizes: int) -> list[Any]:
    hidden, weights = _model(rng, **sizes)
    return [hidden, weights, rng.integers(len(weights), size=hidden.shape[:-1])]


def _with_rollout(rng: np.random.Generator, **sizes: int) -> list[Any]:
    hidden, weights, tokens = _with_tokens(rng, **sizes)
    old, advantages = rng.normal(size=(2, *tokens.shape))
    return [hidden, weights, tokens, old - np.log(len(weights)), advantages]


def _two_models(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return [*_model(rng, **sizes), *_model(rng, **sizes)]


def _logits(hidden: jax.Array, weights: jax.Array) -> jax.Array:
    return hidden @ weights.T


def _scores(score: Any, hidden: jax.Array, weights: jax.Array, tokens: jax.Array) -> Any:
    return score(_logits(hidden, weights), tokens)


def _log_prob(score: Any, *arguments: jax.Array) -> jax.Array:
    return _scores(score, *arguments)[0]


def _loss(score: Any, hidden: jax.Array, weights: jax.Array, *per_token: jax.Array) -> jax.Array:
    return language_models.loss_by_whole_logits(hidden, weights, None, *per_token, score=score)


def _by_each_score(f: Any) -> dict[str, Any]:
    return {name: functools.partial(f, score) for name, score in _SCORES.items()}


def _top_log_probs(hidden: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = _logits(hidden, weights)
    largest, classes = lax.top_k(x, _BEST)
    return classes, largest - jax.nn.logsumexp(x, -1, keepdims=True)


def _log_probs(*models: jax.Array) -> list[jax.Array]:
    return [jax.nn.log_softmax(_logits(*model)) for model in (models[:2], models[2:])]


def _kl(*models: jax.Array) -> jax.Array:
    log_p, log_q = _log_probs(*models)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def _jsd(*models: jax.Array) -> jax.Array:
    log_p, log_q = _log_probs(*models)
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    log_m = jnp.log((p + q) / 2)
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2


def _trained(name: str, plain: Any, inputs: Any, in_axes: Any, **fields: Any) -> Function:
    """The first model's hidden states and weights get a gradient."""
    return Function(name, plain, inputs, _SIZES, differentiated=(0, 1), in_axes=in_axes, **fields)


FUNCTIONS = [
    _trained("lm.logits", _logits, _model, (0, None)),
    _trained("lm.log_prob", _by_each_score(_log_prob), _with_tokens, (0, None, 0)),
    _trained("lm.log_prob_and_entropy", _by_each_score(_scores), _with_tokens, (0, None, 0)),
    _trained(
        "lm.top_log_probs", _top_log_probs, _model, (0, None), call=lambda f, *x: f(*x, _BEST)
    ),
    _trained(
        "lm.fused_loss",
        _by_each_score(_loss),
        _with_rollout,
        (0, None, 0, 0, 0),
        call=lambda f, *x: f(language_models.grpo_term, *x)[0],
    ),
    _trained("lm.kl", _kl, _two_models, (0, None) * 2),
    _trained("lm.jsd", _jsd, _two_models, (0, None) * 2),
    Function(
        "lm.sample",
        language_models.TOP_K_DECODERS,
        ops.logits,
        ({"rows": 1, "classes": 256}, {"rows": 8, "classes": 50257}),
        lambda _, key, x: language_models.decode(key, x),
        differentiated=(),
        draws="rows",
    ),
]
