"""Philox4x32-10 (Salmon et al., 2011), and wide integers as lists of uint32 words.

Word 0 is the least significant. Words are separate arrays, never one stacked array: XLA would
repeat the ten rounds for each word of a stack.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import broadcast_like
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier, by_backend

Words: TypeAlias = Sequence[Array]

_ROUNDS = 10
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def philox_reference(counter: Words, key: Words) -> list[Array]:
    """In uint64, so it needs x64."""
    a, b, c, d, key_0, key_1 = (word.astype(jnp.uint64) for word in (*counter, *key))
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ key_0, second, (first >> 32) ^ d ^ key_1, first
        a, b, c, d = (word & 0xFFFFFFFF for word in (a, b, c, d))
        key_0, key_1 = key_0 + _KEY_STEPS[0], key_1 + _KEY_STEPS[1]
    return [word.astype(jnp.uint32) for word in (a, b, c, d)]


@jax.jit
def philox(counter: Words, key: Words) -> list[Array]:
    """The four output words for a four-word counter and a two-word key, elementwise."""
    state = [*jnp.broadcast_arrays(*counter), *key]
    for _ in range(_ROUNDS):
        state = _round(state)
    return state[:4]


def stacked_philox_reference(counter: Words, key: Words) -> Array:
    return jnp.stack(philox_reference(counter, key), -1)


def stacked_philox(counter: Words, key: Words) -> Array:
    """`philox` as one array `[..., 4]`, for a key that many later loops will read."""
    like = functools.reduce(broadcast_like, [*counter, *key])
    state = [broadcast_like(word, like) for word in counter] + list(key)
    return by_backend(state, cpu=_stacked_by_a_loop, gpu=_stacked_in_place)


def _stacked_by_a_loop(state: Words) -> Array:
    # Nothing fuses with a loop, so its rounds are compiled once and not once for each reader.
    words, _ = lax.scan(lambda state, _: (_round(state), None), list(state), length=_ROUNDS)
    return jnp.stack(words[:4], -1)


def _stacked_in_place(state: Words) -> Array:
    # One kernel launch, in which each lane selects its word.
    a, b, c, d = philox([word[..., None] for word in state[:4]], state[4:])
    lane = lax.broadcasted_iota(jnp.int32, (*a.shape[:-1], 4), a.ndim - 1)
    words = jnp.where(lane < 2, jnp.where(lane == 0, a, b), jnp.where(lane == 2, c, d))
    return barrier(words)


@jax.jit
def _round(state: Words) -> list[Array]:
    a, b, c, d, key_0, key_1 = state
    return [
        _high_word(c, _MULTIPLIERS[1]) ^ b ^ key_0,
        c * _MULTIPLIERS[1],
        _high_word(a, _MULTIPLIERS[0]) ^ d ^ key_1,
        a * _MULTIPLIERS[0],
        key_0 + _KEY_STEPS[0],
        key_1 + _KEY_STEPS[1],
    ]


def _high_word(x: Array, factor: np.uint32) -> Array:
    """The upper half of a 64-bit product. jaxlib 0.10.2 cannot shard a program with `lax.mulhi`."""
    with jax.enable_x64(True):
        # Cast in the program: with x64 off, a later transform would narrow a 64-bit constant.
        wide, factor_64, shift = (_to_uint64(word) for word in (x, factor, np.uint32(32)))
        return ((wide * factor_64) >> shift).astype(jnp.uint32)


def _to_uint64(word: Array | np.uint32) -> Array:
    return lax.convert_element_type(word, jnp.uint64)


def add_words(x: Words, y: Words) -> list[Array]:
    """`x + y`, wrapping at the width of `x`. `y` may be shorter."""
    total, carry = [], None
    for i, word in enumerate(x):
        result = word + y[i] if i < len(y) else word
        overflow = result < word
        if carry is not None:
            result = result + carry.astype(jnp.uint32)
            overflow = overflow | (carry & (result == 0))
        total.append(result)
        carry = overflow
    return total


def multiply_words(x: Words, factor: int) -> list[Array]:
    """`x * factor` for a one-word factor, in full: one word longer than `x`."""
    zero, word = jnp.uint32(0), np.uint32(factor)
    return add_words(
        [*(part * word for part in x), zero], [zero, *(_high_word(part, word) for part in x)]
    )
