"""Sampling without replacement, by the Gumbel top-k trick."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count, as_logits
from policysample._core.arithmetic import at_least
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.checks import check_logits
from policysample._core.errors import public, value_error
from policysample._core.sharding import with_whole_rows
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample._kernels.select import top_k
from policysample.heads._kit import DrawRequest, as_request
from policysample.random import Key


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
