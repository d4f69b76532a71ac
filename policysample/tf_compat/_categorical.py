"""Categorical draws, from a float64 running sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import (
    as_count,
    as_dtype,
    as_logits,
    check_draw_size,
    check_own_noise,
)
from policysample._core.arrays import upcast
from policysample._core.errors import public, value_error
from policysample._core.sharding import with_whole_rows
from policysample._core.types import Array, ArrayLike, DTypeLike
from policysample.random import Key, Stream, as_stream, skip, uniform
from policysample.tf_compat._draws import stateless_stream

# The stateful op advances by this many blocks for every four samples of each row.
_MULTINOMIAL_BLOCKS = 2048


@public
def stateless_categorical(
    logits: ArrayLike, num_samples: int, seed: ArrayLike, dtype: DTypeLike = jnp.int32
) -> Array:
    """Return the classes that `tf.random.stateless_categorical` draws, `[B, num_samples]`.

    As in TensorFlow, a class whose logit is `-inf`, `+inf` or NaN is never drawn. A row with no
    finite logit gives `K`, which is out of range.

    Examples:
        >>> print(ps.tf_compat.stateless_categorical([[0, 1, 2], [2, 1, 0]], 4, [1, 2]))
        [[2 2 1 2]
         [0 0 1 0]]
    """
    return _categorical(stateless_stream(seed), logits, num_samples, dtype)


@public
def multinomial(
    stream: Key, logits: ArrayLike, num_samples: int, dtype: DTypeLike = jnp.int32
) -> tuple[Array, Stream]:
    """Return the classes of one call of `tf.raw_ops.Multinomial`, and the next call's `Stream`.

    The first call's is `ps.random.stream(seed, seed2)`. When both seeds are 0, TensorFlow seeds
    itself at random, so its draws cannot be reproduced. Logits are treated as in
    `stateless_categorical`.
    """
    samples = _categorical(as_stream(stream), logits, num_samples, dtype)
    rows, count = samples.shape
    return samples, skip(stream, _MULTINOMIAL_BLOCKS * rows * -(-count // 4))


def _categorical(stream: Stream, logits: ArrayLike, num_samples: int, dtype: DTypeLike) -> Array:
    count = as_count("num_samples", num_samples)
    dtype = as_dtype(dtype, ("int32", "int64"))
    has_dtype = any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(logits))
    with jax.enable_x64(True):
        logits = as_logits("logits", logits)
        if logits.ndim != 2:
            raise value_error(f"logits must have shape [B, K], got {logits.shape}")
        check_own_noise(logits, stream)
        check_draw_size((len(logits), count), 2)
        return _draw(stream, logits if has_dtype else logits.astype(jnp.float32), count, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(stream: Stream, logits: Array, count: int, dtype: np.dtype) -> Array:
    logits = upcast(with_whole_rows(lax.stop_gradient(logits))).astype(jnp.float64)
    finite = jnp.isfinite(logits)
    largest = jnp.where(finite, logits, -jnp.inf).max(-1, keepdims=True)
    totals = _running_sum(jnp.where(finite, jnp.exp(logits - largest), 0))
    targets = uniform(stream, (len(logits), count), jnp.float64) * totals[-1][:, None]
    return _count_at_most(totals, targets).astype(dtype)


def _running_sum(weights: Array) -> Array:
    """Cumulative sums `[K, B]`, added in order. `jnp.cumsum` may reorder, and round differently."""

    def add(total: Array, weight: Array) -> tuple[Array, Array]:
        return total + weight, total + weight

    return lax.scan(add, jnp.zeros_like(weights[:, 0]), weights.T)[1]


def _count_at_most(totals: Array, targets: Array) -> Array:
    """How many of the ascending totals `[K, B]` are at most each target `[B, N]`, by bisection."""
    classes = len(totals)

    def try_step(count: Array, step: Array) -> tuple[Array, None]:
        larger = count + step
        total = jnp.take_along_axis(totals, larger.T - 1, 0, mode="clip").T
        return jnp.where((larger <= classes) & (total <= targets), larger, count), None

    steps = jnp.asarray(2 ** np.arange(classes.bit_length(), dtype=np.int32))
    return lax.scan(try_step, jnp.zeros_like(targets, jnp.int32), steps, reverse=True)[0]
