"""Which word of a Philox stream each element of a draw reads.

Every element can compute its own block, so a draw is one elementwise loop that shards with no
communication. Where nothing is sharded, `in_pairs` has neighbours share a block.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from policysample._core.types import Array, Shape
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.random.philox import add_words, multiply_words, philox
from policysample._kernels.xla.backend import (
    CPU_KEEPS_BARRIERS,
    has_sharded_type,
    materialize,
    may_be_sharded,
)
from policysample._kernels.xla.elementwise import in_whole_vectors

_One = Callable[["Elements"], Array]
_Both = Callable[[Array, Array], list[Array]]

# Fewer numbers do not repay a CPU's loop that interleaves the pairs, or a GPU's gathers.
_MIN_PAIRED = 64


class Elements(NamedTuple):
    """A stream's key and counter, and the position in it of each element's first word."""

    key: Array
    counter: Array
    position: Array

    def to(self, convert: _One) -> Array:
        """The number that `convert` makes of each element, computed once."""
        numbers = in_whole_vectors(lambda x: convert(self._replace(position=x)), self.position)
        return materialize(numbers)

    def skip_rows(self, rows: Array, row_size: int) -> "Elements":
        """These elements, after `rows` (two words) earlier rows of `row_size` words each."""
        low, middle, high = multiply_words(list(rows), row_size)
        blocks = [low >> 2 | middle << 30, middle >> 2 | high << 30, high >> 2]
        counter = jnp.stack(add_words(list(self.counter), blocks))
        return Elements(self.key, counter, self.position + (low & 3))


def words_in(dtype: np.dtype) -> int:
    """How many words an element of this dtype reads."""
    return 2 if dtype.itemsize == 8 else 1


def elements_in_order(key: Array, counter: Array, shape: Shape, words_each: int = 1) -> Elements:
    """Elements numbered in row-major order from the start of the stream."""
    position = jnp.zeros(shape, jnp.uint32)
    if position.size:
        for axis in range(len(shape)):
            stride = math.prod(shape[axis + 1 :]) * words_each % 2**32
            position += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
    return Elements(key, counter, position)


def block_at(elements: Elements) -> list[Array]:
    """The four words of the block that holds each position."""
    counter = add_words(list(elements.counter), [elements.position >> 2])
    return philox(counter, list(elements.key))


def word_pair_at(elements: Elements) -> tuple[Array, Array]:
    """The aligned pair of words that holds each position."""
    words, in_front = block_at(elements), elements.position & 2 == 0
    return jnp.where(in_front, words[0], words[2]), jnp.where(in_front, words[1], words[3])


def word_at_reference(elements: Elements) -> Array:
    return jnp.choose(elements.position % 4, block_at(elements), mode="clip")


def word_at(elements: Elements) -> Array:
    """The word at each position."""
    return jnp.where(elements.position & 1 == 0, *word_pair_at(elements))


def in_pairs(one: _One, both: _Both, elements: Elements) -> Array:
    """`elements.to(one)`, for elements numbered in row-major order from an even position.

    `both` makes the same float32 numbers, two at a time, from an aligned pair of words.
    """
    if elements.position.size < 2 or has_sharded_type(elements):
        return elements.to(one)
    cpu, gpu = functools.partial(_on_a_cpu, one, both), functools.partial(_on_a_gpu, one)
    return by_backend(elements, cpu=cpu, gpu=gpu)


def _on_a_gpu(one: _One, elements: Elements) -> Array:
    """A thread's four neighbours share their block only if it can see how positions are made.

    Under `vmap`, XLA would store the work that the calls share, so they are drawn as one axis.
    """
    shape, size = elements.position.shape, elements.position.size
    if size % 4 or size < _MIN_PAIRED:
        return one(elements)

    def mapped(count: int, batched: list[Any], elements: Elements) -> tuple[Array, bool]:
        if is_symbolic_dim(count) or not 0 < count * size < 2**31 or has_sharded_type(elements):
            return _each_call(one, batched, elements), True
        index = lax.iota(jnp.uint32, count * size)
        call = lax.div(index >> 2 << 2, jnp.uint32(size))  # Visibly the same for all four.

        def for_each(x: Array, is_batched: bool) -> Array:
            return x.at[call].get(mode="promise_in_bounds") if is_batched else x

        (key, counter, position), (key_varies, counter_varies, start_varies) = elements, *batched
        keys: Any = [for_each(x, key_varies) for x in jnp.unstack(key, axis=-1)]
        counters: Any = [for_each(x, counter_varies) for x in jnp.unstack(counter, axis=-1)]
        start = for_each(position[(..., *(0,) * len(shape))], start_varies)
        position = start + ((index >> 2) - call * (size // 4) << 2 | index & 3)
        return one(Elements(keys, counters, position)).reshape(count, *shape), True

    draw = jax.custom_batching.custom_vmap(one)
    draw.def_vmap(mapped)
    return draw(elements)


def _each_call(draw: _One, batched: list[Elements], elements: Elements) -> Array:
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
    return jax.vmap(draw, axes)(elements)


def _on_a_cpu(one: _One, both: _Both, elements: Elements) -> Array:
    if not CPU_KEEPS_BARRIERS or may_be_sharded(elements):
        return elements.to(one)
    shape, size = elements.position.shape, elements.position.size

    def alone(elements: Elements) -> Array:
        if size < _MIN_PAIRED:
            return elements.to(one)
        start = elements.position[(0,) * len(shape)]
        return _interleaved(_pairs(both, elements._replace(position=start), size), shape)

    def mapped(count: int, batched: list[Elements], elements: Elements) -> tuple[Array, bool]:
        if (
            size >= _MIN_PAIRED
            or is_symbolic_dim(count)
            or count < size
            or count * size < _MIN_PAIRED
        ):
            return _each_call(alone, batched, elements), True
        # Many short draws: the vectors run across them.
        key, counter, position = (
            jnp.moveaxis(x if is_batched else x[None], 0, -1)
            for x, is_batched in zip(elements, *batched, strict=True)
        )
        key, counter = (barrier(x)[:, None] for x in (key, counter))
        first = Elements(key, counter, position[(0,) * len(shape)][None])
        return _interleaved(_pairs(both, first, size).T, shape), True

    draw = jax.custom_batching.custom_vmap(alone)
    draw.def_vmap(mapped)
    return draw(elements)


def _pairs(both: _Both, first: Elements, size: int) -> Array:
    """The pairs from `first` on, along axis 0. Each is complex, as a loop has one output."""
    shape = (-(-size // 2), *first.position.shape[1:])
    position = first.position + 2 * lax.broadcasted_iota(jnp.uint32, shape, 0)
    words = word_pair_at(first._replace(position=position))
    return barrier(lax.complex(*both(*words)))


def _interleaved(pairs: Array, shape: Shape) -> Array:
    batch = pairs.shape[:-1]
    numbers = barrier(jnp.stack([pairs.real, pairs.imag], -1))
    return numbers.reshape(*batch, -1)[..., : math.prod(shape)].reshape(*batch, *shape)
