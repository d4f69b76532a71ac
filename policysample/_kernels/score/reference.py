"""What the score's operations compute, in plain `jnp`."""

import jax
import jax.numpy as jnp

from policysample._core.arrays import upcast
from policysample._core.types import Array
from policysample._kernels.score.blocks import Blocks
from policysample._kernels.score.stats import SoftmaxStats


def block_stats(
    logits: Array,
    mask: Array | None = None,
    scale: Array | None = None,
    *,
    width: int,
    with_entropy: bool,
) -> Blocks:
    x = upcast(logits if mask is None else jnp.where(mask, logits, -jnp.inf))
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % width)], constant_values=-jnp.inf)
    x = x.reshape(*x.shape[:-1], -1, width)
    has_nan, x = jnp.isnan(x).any(-1), jnp.where(jnp.isnan(x), -jnp.inf, x)
    largest = x.max(-1, keepdims=True)
    counts = (x > -jnp.inf) & ((largest < jnp.inf) | (x == jnp.inf))
    shifted = jnp.where(counts & (x < jnp.inf), x - largest, 0)
    shifted *= 1 if scale is None else scale[..., None, None]
    weights = jnp.exp(shifted) * counts
    moment = (weights * shifted).sum(-1) if with_entropy else None
    return Blocks(largest[..., 0], weights.sum(-1), moment, has_nan)


def row_stats(logits: Array, *, with_entropy: bool) -> SoftmaxStats:
    x = upcast(logits)
    largest = jnp.where(jnp.isnan(x), jnp.inf, x).max(-1)
    log_sum = jnp.log(jnp.exp(x - largest[..., None]).sum(-1))
    entropy = jax.scipy.special.entr(jax.nn.softmax(x)).sum(-1) * with_entropy
    return SoftmaxStats(largest, *(jnp.where(jnp.isinf(largest), 0, y) for y in (log_sum, entropy)))


def logits_gradient(
    logits: Array, largest: Array, actions: Array, amounts: Array, base: Array, tilt: Array | None
) -> Array:
    shifted = upcast(logits) - largest[..., None]
    counts = shifted > -jnp.inf
    shifted = jnp.where(counts, shifted, 0)
    factor = base[..., None] + (0 if tilt is None else tilt[..., None] * shifted)
    one_hots = jax.nn.one_hot(actions, logits.shape[-1], dtype=shifted.dtype)
    gradient = (one_hots * amounts[..., None]).sum(-2) - jnp.exp(shifted) * counts * factor
    return gradient.astype(logits.dtype)


def log_softmax(x: Array) -> Array:
    empty = (x == -jnp.inf).all(-1, keepdims=True)
    return jnp.where(empty, x, jax.nn.log_softmax(upcast(x))).astype(x.dtype)


def softmax(x: Array) -> Array:
    return jnp.where((x == -jnp.inf).all(-1, keepdims=True), 0, jax.nn.softmax(upcast(x)))
