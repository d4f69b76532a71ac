"""Categorical draws that a gradient can pass through."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample import logits as logit_maps
from policysample._core.arguments import as_float, as_logits, per_row
from policysample._core.arrays import indices_along, upcast
from policysample._core.autodiff import with_gradient_of
from policysample._core.checks import check, check_logits
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample._kernels.score import softmax_stats
from policysample.heads._kit import DrawRequest, as_request
from policysample.heads.categorical import _distribution
from policysample.random import Key


@public
def straight_through(
    key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
) -> Array:
    """Draw the action of `sample` as an exact one-hot, with the gradient of the probabilities.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: unnormalized log-probabilities, `[..., K]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        One-hot vectors, `[*shape, ..., K]`, in the dtype of `logits`. A row with no legal class is
        all zero, and one that holds NaN or `+inf` is all NaN.
    """
    logits = as_logits("logits", logits)
    request = as_request(key, shape, offset, logits.shape[:-1], logits)
    return _straight_through(logits, _distribution.sample(request, logits))


@public
def relaxed(
    key: Key,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    hard: bool = False,
    shape: ShapeLike = (),
    offset: int | Array = 0,
) -> Array:
    """Draw a differentiable Gumbel-softmax sample, `softmax((logits + noise) / temperature)`.

    A masked class gets exactly zero. The noise is that of `sample_without_replacement`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: unnormalized log-probabilities, `[..., K]`.
        temperature: a scalar or `[...]`, which may be traced. Lower is closer to one-hot, 0 is
            exactly one-hot, and a negative or NaN one makes its row NaN.
        hard: whether to return the one-hot of the largest entry, with the soft draw's gradient.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        Probability vectors, `[*shape, ..., K]`, in the dtype of `logits`. A row with no legal class
        is all zero, and one that holds NaN or `+inf` is all NaN.

    Examples:
        >>> print(ps.categorical.relaxed(jax.random.key(0), [-jnp.inf, 0.0], temperature=0.5))
        [0. 1.]
    """
    logits = as_logits("logits", logits)
    temperature = as_float("temperature", temperature)
    temperature = per_row("temperature", temperature, logits.shape[:-1])
    request = as_request(key, shape, offset, logits.shape, (logits, temperature))
    check_logits(logits)
    check("temperature is negative or NaN", lambda: ~(temperature >= 0))
    return _relaxed(request, logits, temperature, bool(hard))


# With `jax.checkpoint`, these two save only the logits for the backward pass, not a float32 copy.
@jax.jit
@jax.checkpoint
def _straight_through(logits: Array, action: Array) -> Array:
    probs = jnp.broadcast_to(_probs(logits), (*action.shape, logits.shape[-1]))
    return _one_hot_with_gradient(action, probs).astype(logits.dtype)


@functools.partial(jax.jit, static_argnums=3)
@functools.partial(jax.checkpoint, static_argnums=3)
def _relaxed(request: DrawRequest, logits: Array, temperature: Array, hard: bool) -> Array:
    largest = lax.stop_gradient(upcast(logits).max(-1, keepdims=True))
    noise = request.gumbels(logits.shape)
    shifted = upcast(logits) - jnp.where(jnp.isfinite(largest), largest, 0)
    noisy = jnp.broadcast_to(shifted, noise.shape) + noise
    each = jnp.broadcast_to(temperature, noisy.shape[:-1])  # Samples share their row's.
    probs = _probs(logit_maps.temperature(noisy, each))
    if hard:
        probs = _one_hot_with_gradient(_distribution.mode(noisy), probs)
    return probs.astype(logits.dtype)


def _probs(logits: Array) -> Array:
    stats = softmax_stats(logits, False)
    return jnp.where(stats.invalid[..., None], jnp.nan, stats.probs_and_logs(logits)[0])


def _one_hot_with_gradient(action: Array, probs: Array) -> Array:
    return with_gradient_of(probs, indices_along(probs, -1) == action[..., None])
