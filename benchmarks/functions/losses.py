"""`ps.losses`. The losses of language models take a mask, and one advantage for each sequence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.functions import Function

_SAMPLES = ({"samples": 256}, {"samples": 262144})
_TOKENS = ({"sequences": 8, "tokens": 128}, {"sequences": 128, "tokens": 2048})
_QUANTILES = ({"rows": 32, "quantiles": 8}, {"rows": 256, "quantiles": 51})
_CLIP, _GAMMA, _ALPHA, _TARGET_ENTROPY = 0.2, 0.99, 0.2, -6.0


def _samples(count: int) -> Callable[..., list[Any]]:
    return lambda rng, samples: list(0.3 * rng.normal(size=(count, samples)))


def _transitions(rng: np.random.Generator, samples: int) -> list[Any]:
    return [*_samples(3)(rng, samples), rng.random(samples) < 0.01]


def _temperature(rng: np.random.Generator, samples: int) -> list[Any]:
    return [np.log(_ALPHA), rng.normal(size=samples)]


def _completions(rng: np.random.Generator, sequences: int, tokens: int) -> list[Any]:
    """New and old log-probabilities, advantages, and the mask of the tokens before the padding."""
    old = -rng.exponential(size=(sequences, tokens))
    mask = np.arange(tokens) < rng.integers(tokens // 4, tokens, (sequences, 1))
    return [old + 0.1 * rng.normal(size=old.shape), old, rng.normal(size=(sequences, 1)), mask]


def _log_probs(rng: np.random.Generator, **sizes: int) -> list[Any]:
    new, old, _, mask = _completions(rng, **sizes)
    return [new, old, mask]


def _terms(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return _log_probs(rng, **sizes)[1:]


def _quantiles(rng: np.random.Generator, rows: int, quantiles: int) -> list[Any]:
    return list(rng.normal(size=(2, rows, quantiles)))


def _surrogate(
    log_ratio: jax.Array, advantages: jax.Array, low: float = _CLIP, high: float = _CLIP
) -> jax.Array:
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantages, ratio.clip(1 - low, 1 + high) * advantages)


def _ppo_policy(new: jax.Array, old: jax.Array, advantages: jax.Array) -> jax.Array:
    return _surrogate(new - old, advantages)


def _gspo(new: jax.Array, old: jax.Array, advantages: jax.Array, mask: jax.Array) -> jax.Array:
    length = jnp.maximum(mask.sum(-1, keepdims=True), 1)
    mean = lax.stop_gradient(((new - old) * mask).sum(-1, keepdims=True) / length)
    return _surrogate(mean + (new - lax.stop_gradient(new)), advantages, 3e-4, 4e-4) * mask


def _cispo(new: jax.Array, old: jax.Array, advantages: jax.Array) -> jax.Array:
    return -lax.stop_gradient(jnp.minimum(jnp.exp(new - old), 5)) * advantages * new


def _ppo_value(values: jax.Array, targets: jax.Array, old: jax.Array) -> jax.Array:
    clipped = old + (values - old).clip(-_CLIP, _CLIP)
    return 0.5 * jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2)


def _quantile(quantiles: jax.Array, targets: jax.Array) -> jax.Array:
    taus = (jnp.arange(quantiles.shape[-1]) + 0.5) / quantiles.shape[-1]
    errors = targets[..., None, :] - quantiles[..., None]
    quadratic = jnp.minimum(jnp.abs(errors), 1)
    huber = 0.5 * quadratic**2 + (jnp.abs(errors) - quadratic)
    return (jnp.abs(taus[:, None] - (errors < 0)) * huber).mean(-1).sum(-1)


def _token_mean(terms: jax.Array, mask: jax.Array) -> jax.Array:
    return (terms * mask).sum() / jnp.maximum(mask.sum(), 1)


def _sequence_mean(terms: jax.Array, mask: jax.Array) -> jax.Array:
    return ((terms * mask).sum(-1) / jnp.maximum(mask.sum(-1), 1)).mean()


def _masked(name: str, plain: Any, inputs: Any, options: Any = (), **more: Any) -> Function:
    """A loss of tokens, whose last input is the mask."""
    peers = {
        "product": lambda *x: plain(*x[:-1]) * x[-1],
        "where": lambda *x: jnp.where(x[-1], plain(*x[:-1]), 0),
    }
    call = functools.partial(_with_mask, **dict(options))
    return Function(f"losses.{name}", peers, inputs, _TOKENS, call, **more)


def _with_mask(f: Callable[..., jax.Array], *inputs: jax.Array, **options: Any) -> jax.Array:
    return f(*inputs[:-1], where=inputs[-1], **options)


FUNCTIONS = [
    Function("losses.ppo_policy", _ppo_policy, _samples(3), _SAMPLES),
    _masked("ppo_policy", _ppo_policy, _completions, variant="masked"),
    Function("losses.gspo", _gspo, _completions, _TOKENS, _with_mask),
    _masked("cispo", _cispo, _completions, {"clip_high": 4.0}),
    _masked(
        "importance_weights",
        lambda new, old: jnp.minimum(jnp.exp(new - old), 2),
        _log_probs,
        differentiated=(),
    ),
    _masked("kl_k1", jnp.subtract, _log_probs),
    _masked("kl_k2", lambda p, q: 0.5 * (p - q) ** 2, _log_probs),
    _masked("kl_k3", lambda p, q: jnp.exp(q - p) - 1 - (q - p), _log_probs),
    Function("losses.aggregate", _token_mean, _terms, _TOKENS, copies=2),
    Function(
        "losses.aggregate",
        _sequence_mean,
        _terms,
        _TOKENS,
        lambda f, *x: f(*x, mode="sequence_mean"),
        copies=2,
        variant="by sequence",
    ),
    Function(
        "losses.ppo_value",
        _ppo_value,
        _samples(3),
        _SAMPLES,
        lambda f, values, targets, old: f(values, targets, old_values=old, clip=_CLIP),
    ),
    Function("losses.quantile", _quantile, _quantiles, _QUANTILES),
    Function(
        "losses.sac_target",
        lambda r, q, log_prob, ended: r + _GAMMA * (1 - ended) * (q - _ALPHA * log_prob),
        _transitions,
        _SAMPLES,
        lambda f, r, q, log_prob, ended: f(
            rewards=r,
            next_q=q,
            next_log_prob=log_prob,
            terminated=ended,
            gamma=_GAMMA,
            alpha=_ALPHA,
        ),
        differentiated=(),
    ),
    Function("losses.sac_critic", lambda q, y: 0.5 * (q - y) ** 2, _samples(2), _SAMPLES),
    Function(
        "losses.sac_actor",
        lambda log_prob, q: _ALPHA * log_prob - q,
        _samples(2),
        _SAMPLES,
        lambda f, *x: f(*x, alpha=_ALPHA),
        differentiated=(0, 1),
    ),
    Function(
        "losses.sac_temperature",
        lambda log_alpha, log_prob: jnp.exp(log_alpha) * (-log_prob - _TARGET_ENTROPY),
        _temperature,
        _SAMPLES,
        lambda f, *x: f(*x, target_entropy=_TARGET_ENTROPY),
        in_axes=(None, 0),
    ),
]
