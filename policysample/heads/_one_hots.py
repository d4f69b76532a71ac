"""Categorical draws that a gradient can pass through."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample import logits as logit_maps
from policysample._arguments import as_float, as_logits, broadcast_to
from policysample._autodiff import with_gradient_of
from policysample._checks import check
from policysample._numerics import widen
from policysample._softmax import check_rows, summarise
from policysample._types import Array, ArrayLike, ShapeLike
from policysample.heads import _choice
from policysample.heads._request import Request, as_request
from policysample.random import Key


def straight_through(
    key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
) -> Array:
    """The action of `sample` as an exact one-hot, with the gradient of the probabilities.

    It has shape `shape + batch + (K,)` and the logits' dtype. A row with no legal class is all
    zero, and one that holds NaN or `+inf` is all NaN.

    Examples:
        >>> print(ps.categorical.straight_through(jax.random.key(0), [-jnp.inf, 0.0]))
        [0. 1.]
    """
    function = "categorical.straight_through"
    logits = as_logits(function, "logits", logits)
    request = as_request(function, key, shape, offset, logits.shape[:-1])
    return _straight_through(logits, _choice.sample(function, request, logits))


def relaxed(
    key: Key,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    hard: bool = False,
    shape: ShapeLike = (),
    offset: int | Array = 0,
) -> Array:
    """A Gumbel-softmax draw, `softmax((logits + noise) / temperature)`; differentiable.

    A masked class gets exactly zero. `temperature` is as in `ps.logits.temperature`. With `hard`,
    the value is the one-hot of the largest entry, and the gradient that of the soft draw. The
    noise is that of `sample_without_replacement`, and the rest is as in `straight_through`.

    Examples:
        >>> print(ps.categorical.relaxed(jax.random.key(0), [-jnp.inf, 0.0], temperature=0.5))
        [0. 1.]
    """
    function = "categorical.relaxed"
    logits = as_logits(function, "logits", logits)
    temperature = as_float(function, "temperature", temperature)
    temperature = broadcast_to(function, "temperature", temperature, logits.shape[:-1])
    request = as_request(function, key, shape, offset, logits.shape)
    check_rows(function, logits)
    check(function, "temperature is negative or NaN", lambda: ~(temperature >= 0))
    return _relaxed(request, logits, temperature, bool(hard))


# Both are checkpoints, so that the backward pass keeps the logits and no float32 copy of them.
@jax.jit
@jax.checkpoint
def _straight_through(logits: Array, action: Array) -> Array:
    probs = jnp.broadcast_to(_probs(logits), (*action.shape, logits.shape[-1]))
    return _one_hot_with_gradient(action, probs).astype(logits.dtype)


@functools.partial(jax.jit, static_argnums=3)
@functools.partial(jax.checkpoint, static_argnums=3)
def _relaxed(request: Request, logits: Array, temperature: Array, hard: bool) -> Array:
    top = lax.stop_gradient(widen(logits).max(-1, keepdims=True))
    noise = request.gumbels(logits.shape)
    shifted = widen(logits) - jnp.where(jnp.isfinite(top), top, 0)
    noisy = jnp.broadcast_to(shifted, noise.shape) + noise
    probs = _probs(logit_maps.temperature(noisy, temperature))
    if hard:
        probs = _one_hot_with_gradient(_choice.mode("categorical.relaxed", noisy), probs)
    return probs.astype(logits.dtype)


def _probs(logits: Array) -> Array:
    summary = summarise(logits, False)
    return jnp.where(summary.bad[..., None], jnp.nan, summary.probs_and_logs(logits)[0])


def _one_hot_with_gradient(action: Array, probs: Array) -> Array:
    classes = lax.broadcasted_iota(jnp.int32, probs.shape, probs.ndim - 1)
    return with_gradient_of(probs, classes == action[..., None])
