"""Uniform, Gumbel and normal numbers from the words of a stream."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import polynomial
from policysample._core.types import Array
from policysample._kernels.random.elements import (
    Elements,
    block_at,
    in_pairs,
    word_at,
    word_pair_at,
)

# TensorFlow's floor under the radius's uniform. It bounds a normal draw by 5.6777.
_SMALLEST_RADIUS_UNIFORM = 1e-7
# Minimax for sin(2 pi r) / r in r**2 on |r| <= 1/4: relative error 5e-9 before rounding.
_SINE_SERIES = (6.28318527, -41.3416775, 81.6022311, -76.5749872, 39.7108743)


def to_float32(word: Array) -> Array:
    """The low 23 bits, as a fraction in [0, 1)."""
    return (word & 0x7FFFFF).astype(jnp.int32).astype(jnp.float32) * 2.0**-23


def to_float64(high: Array, low: Array) -> Array:
    """The low 20 bits of one word and all of the next, as a fraction in [0, 1)."""
    return (high & 0xFFFFF).astype(jnp.float64) * 2.0**-20 + low.astype(jnp.float64) * 2.0**-52


def _to_open_uniform(word: Array) -> Array:
    return to_float32(word) + 2.0**-24


def _to_gumbel(word: Array) -> Array:
    return -jnp.log(-jnp.log(_to_open_uniform(word)))


def open_uniform32(elements: Elements) -> Array:
    """The middle of each float32 uniform's cell, which is never 0 or 1."""
    return _to_open_uniform(word_at(elements))


def gumbel32(elements: Elements) -> Array:
    """The Gumbel quantile at each open uniform."""
    return _to_gumbel(word_at(elements))


def normal32_reference(elements: Elements) -> Array:
    first, second = map(to_float32, word_pair_at(elements))
    angle = 2 * math.pi * second
    wave = jnp.where(elements.position % 2 == 0, jnp.sin(angle), jnp.cos(angle))
    return box_muller_radius(first) * wave


def normal32(elements: Elements) -> Array:
    """Box-Muller on pairs of words, the sine first."""
    first, turns = map(to_float32, word_pair_at(elements))
    turns = jnp.where(elements.position & 1 == 0, turns, turns + 0.25)
    return box_muller_radius(first) * _sin_of_turns(turns)


def normal32_in_order_reference(elements: Elements) -> Array:
    return normal32_reference(elements)


def normal32_in_order(elements: Elements) -> Array:
    """Stored `normal32`, for elements numbered in row-major order from an even position."""
    return in_pairs(normal32, _both_normals, elements)


def words_in_order(to_float: Callable[[Array], Array], elements: Elements) -> Array:
    """The stored float32 that `to_float` makes of each word, for such elements."""
    return in_pairs(lambda x: to_float(word_at(x)), lambda *x: [*map(to_float, x)], elements)


def open_uniform32_in_order(elements: Elements) -> Array:
    """Stored `open_uniform32`, for such elements."""
    return words_in_order(_to_open_uniform, elements)


def gumbel32_in_order(elements: Elements) -> Array:
    """Stored `gumbel32`, for such elements."""
    return words_in_order(_to_gumbel, elements)


def _both_normals(first: Array, second: Array) -> list[Array]:
    radius, turns = box_muller_radius(to_float32(first)), to_float32(second)
    return [radius * _sin_of_turns(x) for x in (turns, turns + 0.25)]


def normal64(elements: Elements) -> Array:
    """Box-Muller on whole blocks, the sine first."""
    words = block_at(elements)
    angle = 2 * math.pi * to_float64(*words[2:])
    wave = jnp.where(elements.position & 2 == 0, jnp.sin(angle), jnp.cos(angle))
    return box_muller_radius(to_float64(*words[:2])) * wave


def box_muller_radius(uniform: Array) -> Array:
    """Box-Muller's radius."""
    return jnp.sqrt(-2 * jnp.log(jnp.maximum(uniform, _SMALLEST_RADIUS_UNIFORM)))


def _sin_of_turns(turns: Array) -> Array:
    """sin(2 pi turns). In turns the range reduction is exact, and far cheaper than jnp.sin's."""
    turns = turns - lax.round(turns, lax.RoundingMethod.TO_NEAREST_EVEN)
    turns = jnp.where(turns > 0.25, 0.5 - turns, jnp.where(turns < -0.25, -0.5 - turns, turns))
    return turns * polynomial(turns * turns, _SINE_SERIES)
