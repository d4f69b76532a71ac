"""Which word of a stream each element of a draw reads, and the numbers made from words.

Every element computes its own block, so a draw is one elementwise loop that shards with no
communication.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._entries import in_whole_vectors
from policysample._numerics import computed_once, polynomial
from policysample._types import Array, Shape
from policysample.random import _philox
from policysample.random._stream import Stream

# Positions are uint32, and an offset may add up to 3 to them.
MAX_WORDS = 2**32 - 4

# TensorFlow's floor under the radius's uniform. It bounds a normal draw by 5.6777.
_SMALLEST_RADIUS_UNIFORM = 1e-7
# Minimax for sin(2 pi r) / r in r**2 on |r| <= 1/4: relative error 5e-9 before rounding.
_SINE_SERIES = (6.28318527, -41.3416775, 81.6022311, -76.5749872, 39.7108743)


class Elements(NamedTuple):
    """A stream, and the position in it of each element's first word."""

    stream: Stream
    position: Array

    def to(self, convert: Callable[["Elements"], Array]) -> Array:
        """The number that `convert` makes of each element, computed once."""
        numbers = in_whole_vectors(lambda x: convert(Elements(self.stream, x)), self.position)
        return computed_once(numbers)


def words_in(dtype: np.dtype) -> int:
    """How many words an element of this dtype reads."""
    return 2 if dtype.itemsize == 8 else 1


def check_size(function: str, shape: Shape, words_each: int = 1) -> None:
    """Refuse a draw whose positions would wrap."""
    if math.prod(shape) * words_each > MAX_WORDS:
        raise ValueError(
            f"{function}: a draw of shape {shape} needs more than the {MAX_WORDS} random words "
            "that one call can index; draw it in parts, with ps.random.skip or `offset`"
        )


def in_order(stream: Stream, shape: Shape, words_each: int = 1) -> Elements:
    """Elements numbered in row-major order from the start of the stream."""
    position = jnp.zeros(shape, jnp.uint32)
    if position.size:
        for axis in range(len(shape)):
            stride = math.prod(shape[axis + 1 :]) * words_each % 2**32
            position += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
    return Elements(stream, position)


def in_rows(stream: Stream, batch: Shape, row: Shape, offset: Array | None) -> Elements:
    """One-word elements of shape `batch + row`, after `offset` earlier rows (two words)."""
    position = in_order(stream, batch + row).position
    if offset is None or position.size == 0:
        return Elements(stream, position)
    low, middle, high = _philox.multiply(list(offset), math.prod(row))
    blocks = [low >> 2 | middle << 30, middle >> 2 | high << 30, high >> 2]
    counter = jnp.stack(_philox.add(list(stream.counter), blocks))
    return Elements(Stream(stream.key, counter), position + (low & 3))


def _block(elements: Elements) -> list[Array]:
    counter = _philox.add(list(elements.stream.counter), [elements.position >> 2])
    return _philox.block(counter, list(elements.stream.key))


def word_pair(elements: Elements) -> tuple[Array, Array]:
    """The aligned pair of words that holds each position."""
    words, in_front = _block(elements), elements.position & 2 == 0
    return jnp.where(in_front, words[0], words[2]), jnp.where(in_front, words[1], words[3])


def word(elements: Elements) -> Array:
    """The word at each position."""
    return jnp.where(elements.position & 1 == 0, *word_pair(elements))


def to_float32(word: Array) -> Array:
    """The low 23 bits, as a fraction in [0, 1)."""
    return (word & 0x7FFFFF).astype(jnp.int32).astype(jnp.float32) * 2.0**-23


def to_float64(high: Array, low: Array) -> Array:
    """The low 20 bits of one word and all of the next, as a fraction in [0, 1)."""
    return (high & 0xFFFFF).astype(jnp.float64) * 2.0**-20 + low.astype(jnp.float64) * 2.0**-52


def open_uniform32(elements: Elements) -> Array:
    """The middle of each float32 uniform's cell, which is never 0 or 1."""
    return to_float32(word(elements)) + 2.0**-24


def gumbel32(elements: Elements) -> Array:
    """The Gumbel quantile at each open uniform."""
    return -jnp.log(-jnp.log(open_uniform32(elements)))


def normal32(elements: Elements) -> Array:
    """Box-Muller on pairs of words, the sine first."""
    first, turns = map(to_float32, word_pair(elements))
    turns = jnp.where(elements.position & 1 == 0, turns, turns + 0.25)
    return radius(first) * _sin_of_turns(turns)


def normal32_in_pairs(elements: Elements) -> Array:
    """`normal32` with half the blocks and radii, where the last axis holds whole pairs."""
    first, turns = map(
        to_float32, word_pair(Elements(elements.stream, elements.position[..., ::2]))
    )
    # A loop has one output, and a complex number holds both.
    pairs = lax.complex(*(radius(first) * _sin_of_turns(x) for x in (turns, turns + 0.25)))
    pairs = lax.optimization_barrier(pairs)
    return jnp.stack([pairs.real, pairs.imag], -1).reshape(elements.position.shape)


def normal64(elements: Elements) -> Array:
    """Box-Muller on whole blocks, the sine first."""
    words = _block(elements)
    angle = 2 * math.pi * to_float64(*words[2:])
    wave = jnp.where(elements.position & 2 == 0, jnp.sin(angle), jnp.cos(angle))
    return radius(to_float64(*words[:2])) * wave


def radius(uniform: Array) -> Array:
    """Box-Muller's radius."""
    return jnp.sqrt(-2 * jnp.log(jnp.maximum(uniform, _SMALLEST_RADIUS_UNIFORM)))


def _sin_of_turns(turns: Array) -> Array:
    """sin(2 pi turns). In turns the range reduction is exact, and far cheaper than jnp.sin's."""
    turns = turns - lax.round(turns, lax.RoundingMethod.TO_NEAREST_EVEN)
    turns = jnp.where(turns > 0.25, 0.5 - turns, jnp.where(turns < -0.25, -0.5 - turns, turns))
    return turns * polynomial(turns * turns, _SINE_SERIES)
