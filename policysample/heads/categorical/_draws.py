"""Draws from logits: one class, several distinct ones, or a one-hot that has a gradient."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample import logits as logit_maps
from policysample._core.arguments import as_count, as_float, as_logits, per_row
from policysample._core.arithmetic import at_least
from policysample._core.arrays import broadcast_like, indices_along, is_half, upcast
from policysample._core.autodiff import with_gradient_of
from policysample._core.checks import check, check_logits
from policysample._core.errors import public, value_error
from policysample._core.sharding import rows_are_split, with_whole_rows
from policysample._core.types import Array, ArrayLike, Shape, ShapeLike
from policysample._kernels.random.noise import open_uniform32
from policysample._kernels.sample import categorical_quantile
from policysample._kernels.score import softmax
from policysample._kernels.select import top_k
from policysample._kernels.xla.rows import as_columns, row_argmax, row_nanmax
from policysample.heads._kit import DrawRequest, as_request
from policysample.random import Key


@jax.jit
def draw(request: DrawRequest, logits: Array) -> Array:
    """Draw actions of shape `samples + batch`."""
    uniforms = open_uniform32(request.elements(logits.shape[:-1], (math.prod(request.shape),)))
    check_logits(logits)
    return samples_first(categorical_quantile(lax.stop_gradient(logits), uniforms), request.shape)


def samples_first(x: Array, samples: Shape) -> Array:
    return jnp.moveaxis(x, -1, 0).reshape(samples + x.shape[:-1])


@jax.jit
def greedy(logits: Array) -> Array:
    """The first most likely class, or -1."""
    check_logits(logits)
    action = row_argmax(logits)
    # An action above 0 is legal, so only the first class is in doubt. A shard cannot be sliced.
    in_doubt = logits if rows_are_split(logits) else logits[..., :1]
    return jnp.where((action > 0) | (upcast(in_doubt) > -jnp.inf).any(-1), action, -1)


@public
def sample_without_replacement(
    key: Key, logits: ArrayLike, k: int, *, shape: ShapeLike = (), offset: int | Array = 0
) -> Array:
    """Draw `k` distinct classes in order, each from the classes that are left.

    A smaller `k` gives the first of the same classes. A draw uses `K` random numbers: the noise of
    a class is element `(row * samples + sample) * K + class` of float32
    `ps.random.gumbel(key, ...)`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: unnormalized log-probabilities, `[..., K]`.
        k: how many classes to draw; a static integer from 1 to `K`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 classes, `[*shape, ..., k]`. Once no legal class is left, the rest are -1.

    Raises:
        ValueError: if `k` is less than 1 or more than `K`.

    Examples:
        >>> logits = [0, -jnp.inf, -100, -jnp.inf]
        >>> print(ps.categorical.sample_without_replacement(jax.random.key(0), logits, 3))
        [ 0  2 -1]
    """
    logits, k = as_logits("logits", logits), as_count("k", k, least=1)
    if k > logits.shape[-1]:
        raise value_error(f"k must be at most the {logits.shape[-1]} classes, got {k}")
    return _largest(as_request(key, shape, offset, logits.shape, logits), logits, k)


@functools.partial(jax.jit, static_argnums=2)
def _largest(request: DrawRequest, logits: Array, k: int) -> Array:
    check_logits(logits)
    logits = at_least(upcast(with_whole_rows(lax.stop_gradient(logits))), -jnp.inf)
    logits = jnp.minimum(logits, jnp.finfo(logits.dtype).max)
    noise = request.gumbels(logits.shape).astype(logits.dtype)
    if k == logits.shape[-1]:
        # All are chosen. The exact sort below is twice as fast once they are nearly in order.
        classes = jnp.argsort(-(broadcast_like(logits, noise) + noise), dtype=jnp.int32)
    else:
        # A large logit would round its noise away, so center on the k-th, where the noise decides.
        kth = top_k(logits, k=k)[0].min(-1, keepdims=True)
        shifted = jnp.broadcast_to(logits - jnp.where(kth > -jnp.inf, kth, 0), noise.shape)
        _, classes = top_k(shifted + noise, k=k)
    chosen, noise = (
        jnp.take_along_axis(jnp.broadcast_to(x, noise.shape), classes, -1) for x in (logits, noise)
    )
    # Sort the chosen by logit plus noise, and break ties by that sum's rounding error.
    total = chosen + noise
    classes = jnp.where(chosen > -jnp.inf, classes, -1)
    return lax.sort((-total, (total - chosen) - noise, classes), num_keys=2)[2]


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
    return _straight_through(logits, draw(request, logits))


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
    t = as_float("temperature", temperature)
    each = per_row("temperature", t, logits.shape[:-1])
    request = as_request(key, shape, offset, logits.shape, (logits, each))
    check_logits(logits)
    check("temperature is negative or NaN", lambda: ~(each >= 0))
    # A scalar goes on as it came: a Python number above 0 spares the search for a one-hot.
    if t.ndim:
        temperature = jnp.broadcast_to(each, request.shape + each.shape)

    def relax(logits: Array) -> Array:
        noisy = _with_noise(request, logits)
        scaled = logit_maps.temperature(noisy, temperature)
        return _relaxed(noisy, scaled, bool(hard)).astype(logits.dtype)

    # For 16-bit logits, the backward pass draws the noise again, and keeps no float32 copy.
    return (jax.checkpoint(relax) if is_half(logits.dtype) else relax)(logits)


# With `jax.checkpoint`, this saves only the logits for the backward pass, not a float32 copy.
@jax.jit
@jax.checkpoint
def _straight_through(logits: Array, action: Array) -> Array:
    probs = jnp.broadcast_to(softmax(logits), (*action.shape, logits.shape[-1]))
    return _one_hot_with_gradient(action, probs).astype(logits.dtype)


@jax.jit
def _with_noise(request: DrawRequest, logits: Array) -> Array:
    (largest,) = as_columns(row_nanmax(lax.stop_gradient(logits)))
    noise = request.gumbels(logits.shape)
    shifted = upcast(logits) - jnp.where(jnp.isfinite(largest), largest, 0)
    return jnp.broadcast_to(shifted, noise.shape) + noise


@jax.jit(static_argnums=2)
def _relaxed(noisy: Array, scaled: Array, hard: bool) -> Array:
    return _one_hot_with_gradient(greedy(noisy), softmax(scaled)) if hard else softmax(scaled)


def _one_hot_with_gradient(action: Array, probs: Array) -> Array:
    return with_gradient_of(probs, indices_along(probs, -1) == action[..., None])
