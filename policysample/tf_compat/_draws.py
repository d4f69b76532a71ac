"""Uniform and normal draws, and the stream of a stateless op's seed."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import (
    as_dtype,
    as_real,
    as_shape,
    as_words,
    broadcast_to,
    check_draw_size,
    check_own_noise,
)
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike, DTypeLike, Shape, ShapeLike
from policysample._kernels.random.elements import (
    Elements,
    elements_in_order,
    in_pairs,
    word_pair_at,
    words_in,
)
from policysample._kernels.random.noise import box_muller_radius, normal64, to_float32
from policysample._kernels.random.philox import stacked_philox
from policysample.random import Key, Stream, as_stream, bits, skip, uniform

_UNIFORM_DTYPES = ("float32", "float64", "int32", "uint32", "int64", "uint64")
_NORMAL_DTYPES = ("float16", "float32", "float64")
_SCRAMBLING_KEY = np.array([0x3EC8F720, 0x02461E29], np.uint32)
# A generator advances by this many blocks for each element, far more than it reads.
_GENERATOR_BLOCKS = 256


@public
def stateless_uniform(
    shape: ShapeLike,
    seed: ArrayLike,
    dtype: DTypeLike = jnp.float32,
    *,
    minval: ArrayLike | None = None,
    maxval: ArrayLike | None = None,
) -> Array:
    """Return the numbers that `tf.random.stateless_uniform` draws, bit for bit.

    Floats lie between `minval` and `maxval`, which broadcast to `shape` and default to 0 and 1.
    Integers cover their dtype's whole range, as with TensorFlow's `minval=None`, and a bound for
    them raises `ValueError`.

    Examples:
        >>> print(ps.tf_compat.stateless_uniform([2], [1, 2]))
        [0.8440604  0.19204533]
    """
    check_own_noise((minval, maxval), seed)
    draws = _uniform(stateless_stream(seed), shape, dtype)
    if minval is None and maxval is None:
        return draws
    if jnp.issubdtype(draws.dtype, jnp.integer):
        raise value_error(f"minval and maxval need a float dtype, got {draws.dtype}")
    with jax.enable_x64(True):
        low = _like("minval", 0 if minval is None else minval, draws)
        high = _like("maxval", 1 if maxval is None else maxval, draws)
        return _scale_and_shift(draws, high - low, low)


@public
def stateless_normal(
    shape: ShapeLike,
    seed: ArrayLike,
    dtype: DTypeLike = jnp.float32,
    *,
    mean: ArrayLike = 0.0,
    stddev: ArrayLike = 1.0,
) -> Array:
    """Return the numbers that `tf.random.stateless_normal` draws.

    They are within 4 ulp of TensorFlow's before `mean` and `stddev`, which broadcast to `shape`,
    are applied.
    """
    check_own_noise((mean, stddev), seed)
    draws = _normal(stateless_stream(seed), shape, dtype)
    with jax.enable_x64(True):
        return _scale_and_shift(draws, _like("stddev", stddev, draws), _like("mean", mean, draws))


@public
def generator_uniform(
    stream: Key, shape: ShapeLike, dtype: DTypeLike = jnp.float32
) -> tuple[Array, Stream]:
    """Return a `tf.random.Generator`'s `uniform` or `uniform_full_int`, and its next `Stream`.

    The state of `Generator.from_key_counter(key, [low, high], "philox")` is
    `ps.random.skip(ps.random.stream(key, high), low)`.
    """
    draws = _uniform(as_stream(stream), shape, dtype)
    return draws, skip(stream, _GENERATOR_BLOCKS * draws.size)


@public
def generator_normal(
    stream: Key, shape: ShapeLike, dtype: DTypeLike = jnp.float32
) -> tuple[Array, Stream]:
    """Return a `tf.random.Generator`'s standard `normal` numbers, and its next `Stream`."""
    draws = _normal(as_stream(stream), shape, dtype)
    return draws, skip(stream, _GENERATOR_BLOCKS * draws.size)


def _validate(
    shape: ShapeLike, dtype: DTypeLike, allowed: tuple[str, ...]
) -> tuple[Shape, np.dtype]:
    shape, dtype = as_shape("shape", shape), as_dtype(dtype, allowed)
    check_draw_size(shape, words_in(dtype))
    return shape, dtype


def _uniform(stream: Stream, shape: ShapeLike, dtype: DTypeLike) -> Array:
    shape, dtype = _validate(shape, dtype, _UNIFORM_DTYPES)
    with jax.enable_x64(True):
        return (bits if jnp.issubdtype(dtype, jnp.integer) else uniform)(stream, shape, dtype)


def _normal(stream: Stream, shape: ShapeLike, dtype: DTypeLike) -> Array:
    shape, dtype = _validate(shape, dtype, _NORMAL_DTYPES)
    with jax.enable_x64(True):
        return _box_muller(stream, shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _box_muller(stream: Stream, shape: Shape, dtype: np.dtype) -> Array:
    elements = elements_in_order(stream.key, stream.counter, shape, words_in(dtype))
    if dtype == jnp.float64:
        return normal64(elements)

    def one(elements: Elements) -> Array:
        sine, cosine = _normal_pair(*word_pair_at(elements))
        return jnp.where(elements.position & 1 == 0, sine, cosine)

    return in_pairs(one, _normal_pair, elements).astype(dtype)


def _normal_pair(first: Array, second: Array) -> list[Array]:
    with jax.enable_x64(True):  # A rule for `vmap` may trace this later.
        # Round the angle as TensorFlow does, or results near a zero of the sine would differ.
        angle = (math.tau * to_float32(second).astype(jnp.float64)).astype(jnp.float32)
    radius = box_muller_radius(to_float32(first))
    return [jnp.sin(angle) * radius, jnp.cos(angle) * radius]


def _like(name: str, value: ArrayLike, draws: Array) -> Array:
    array = as_real(name, value).astype(draws.dtype)
    return broadcast_to(name, array, draws.shape)


@jax.jit
def _scale_and_shift(draws: Array, scale: Array, shift: Array) -> Array:
    # TensorFlow rounds after each step. A fused multiply-add is harmless on this exact product.
    scaled = draws * scale
    return jnp.sign(scaled) * jnp.abs(scaled) + shift


@public
def stateless_stream(seed: ArrayLike) -> Stream:
    """Return the `Stream` that every stateless TensorFlow op reads for `seed`."""
    pair: Any = seed
    shape = (len(pair),) if isinstance(pair, list | tuple) else getattr(pair, "shape", ())
    if shape != (2,):
        raise value_error(f"seed must be two integers, of shape (2,), got shape {shape}")
    with jax.enable_x64(True):
        halves = [as_words("each entry of seed", pair[i], 2) for i in (0, 1)]
    return _scramble(*halves)


@jax.jit
def _scramble(first: Array, second: Array) -> Stream:
    words = stacked_philox([*first, *second], list(jnp.asarray(_SCRAMBLING_KEY)))
    return Stream(words[:2], jnp.pad(words[2:], (2, 0)))
