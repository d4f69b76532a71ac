"""Arrays of random numbers. Element `i`, in row-major order, depends on the key and `i` alone."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_dtype, as_shape, check_draw_size
from policysample._core.errors import public, type_error
from policysample._core.types import Array, DTypeLike, Shape, ShapeLike
from policysample._kernels.random.elements import (
    Elements,
    elements_in_order,
    word_at,
    word_pair_at,
    words_in,
)
from policysample._kernels.random.noise import (
    gumbel32_in_order,
    normal32_in_order,
    normal64,
    to_float32,
    to_float64,
    words_in_order,
)
from policysample.random._keys import Key, Stream, as_stream

_Convert = Callable[[Elements, np.dtype], Array]
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{kind}{width}" for kind in ("uint", "int") for width in (8, 16, 32, 64))


@public
def bits(key: Key, shape: ShapeLike = (), dtype: DTypeLike = jnp.uint32) -> Array:
    """Return uniform integers over all of `dtype`: signed or unsigned, of 8, 16, 32 or 64 bits.

    Element `i` is 32-bit word `i` of the stream, or that word's low bits. A 64-bit element is made
    of words `2i` (low) and `2i + 1` (high).
    """
    return _draw(_bits, key, shape, dtype, _INTEGERS)


def _bits(elements: Elements, dtype: np.dtype) -> Array:
    if dtype.itemsize < 8:
        return elements.to(lambda x: word_at(x).astype(dtype))

    def joined(elements: Elements) -> Array:
        low, high = word_pair_at(elements)
        return (high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)).astype(dtype)

    return elements.to(joined)


@public
def jax_key(key: Key) -> Array:
    """Return a threefry key of the stream's first two words, for code that takes no `Stream`."""
    words = _draw(_bits, key, 2, jnp.uint32, _INTEGERS)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@public
def uniform(key: Key, shape: ShapeLike = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Return uniform numbers in [0, 1). Rounding to 16 bits never makes one of them 1.

    Element `i` comes from the low 23 bits of word `i` of the stream, or in float64 from 52 bits of
    words `2i` and `2i + 1`.

    Examples:
        >>> [f"{u:.3f}" for u in ps.random.uniform(ps.random.stream(0), 2)]
        ['0.312', '0.826']
    """
    return _draw(_uniform, key, shape, dtype, _FLOATS)


def _uniform(elements: Elements, dtype: np.dtype) -> Array:
    if dtype == jnp.float64:
        return elements.to(lambda x: to_float64(*word_pair_at(x)))
    below_one = 1 - float(jnp.finfo(dtype).epsneg)
    return jnp.minimum(words_in_order(to_float32, elements), below_one).astype(dtype)


@public
def normal(key: Key, shape: ShapeLike = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Return standard normal numbers, by the Box-Muller transform.

    Elements `2j` and `2j + 1` come from the same two elements of `uniform`. No float32 or float64
    draw exceeds 5.6777 in magnitude.
    """
    return _draw(_normal, key, shape, dtype, _FLOATS)


def _normal(elements: Elements, dtype: np.dtype) -> Array:
    if dtype == jnp.float64:
        return elements.to(normal64)
    return normal32_in_order(elements).astype(dtype)


@public
def gumbel(key: Key, shape: ShapeLike = (), dtype: DTypeLike = jnp.float32) -> Array:
    """Return standard Gumbel numbers, which are always finite.

    Element `i` is `-log(-log(u))`, where `u` is element `i` of `uniform` plus half its resolution.
    """
    return _draw(_gumbel, key, shape, dtype, _FLOATS)


def _gumbel(elements: Elements, dtype: np.dtype) -> Array:
    if dtype == jnp.float64:
        return elements.to(lambda x: -jnp.log(-jnp.log(to_float64(*word_pair_at(x)) + 2.0**-53)))
    return gumbel32_in_order(elements).astype(dtype)


def _draw(
    convert: _Convert, key: Key, shape: ShapeLike, dtype: DTypeLike, allowed: tuple[str, ...]
) -> Array:
    stream, shape = as_stream(key), as_shape("shape", shape)
    dtype = as_dtype(dtype, allowed)
    # JAX would silently narrow the dtype, but 32-bit draws are different numbers from 64-bit ones.
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise type_error(f"dtype {dtype} needs jax_enable_x64, which is off")
    check_draw_size(shape, words_in(dtype))
    return _fill(stream, convert, shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _fill(stream: Stream, convert: _Convert, shape: Shape, dtype: np.dtype) -> Array:
    return convert(elements_in_order(stream.key, stream.counter, shape, words_in(dtype)), dtype)
