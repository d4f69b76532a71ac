"""Philox4x32-10 (Salmon et al., 2011), and wide integers as lists of uint32 words.

Word 0 is the least significant. Words are separate arrays, never one stacked array: XLA would
repeat the ten rounds for each word of a stack.
"""

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._numerics import laid_out_like
from policysample._types import Array

Words: TypeAlias = Sequence[Array]

_ROUNDS = 10
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


@jax.jit
def block(counter: Words, key: Words) -> list[Array]:
    """The four output words for a four-word counter and a two-word key, elementwise."""
    state = [*jnp.broadcast_arrays(*counter), *key]
    for _ in range(_ROUNDS):
        state = _round(state)
    return state[:4]


def stacked_block(counter: Words, key: Words) -> Array:
    """`block` as one array `[..., 4]`, for a key that many later loops will read."""
    like = functools.reduce(laid_out_like, [*counter, *key])
    state = [laid_out_like(word, like) for word in counter] + list(key)
    return lax.platform_dependent(state, cpu=_stacked_by_a_loop, default=_stacked_in_place)


def _stacked_by_a_loop(state: Words) -> Array:
    # Nothing fuses with a loop, so its rounds are compiled once and not once for each reader.
    words, _ = lax.scan(lambda state, _: (_round(state), None), list(state), length=_ROUNDS)
    return jnp.stack(words[:4], -1)


def _stacked_in_place(state: Words) -> Array:
    # One kernel launch, in which each lane selects its word.
    a, b, c, d = block([word[..., None] for word in state[:4]], state[4:])
    lane = lax.broadcasted_iota(jnp.int32, (*a.shape[:-1], 4), a.ndim - 1)
    words = jnp.where(lane < 2, jnp.where(lane == 0, a, b), jnp.where(lane == 2, c, d))
    return lax.optimization_barrier(words)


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


def add(x: Words, y: Words) -> list[Array]:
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


def multiply(x: Words, factor: int) -> list[Array]:
    """`x * factor` for a one-word factor, in full: one word longer than `x`."""
    zero, word = jnp.uint32(0), np.uint32(factor)
    return add(
        [*(part * word for part in x), zero], [zero, *(_high_word(part, word) for part in x)]
    )


def words_of(function: str, name: str, value: int | Array, count: int) -> Array:
    """An integer scalar as `count` words, in two's complement, whether or not x64 is on."""
    if not isinstance(value, jax.Array):
        try:
            number = operator.index(value)
        except TypeError:
            raise TypeError(f"{function}: {name} must be one integer, got {value!r}") from None
        if not -(1 << (32 * count - 1)) <= number < 1 << (32 * count):
            raise ValueError(f"{function}: {name} must fit in {32 * count} bits, got {number}")
        return jnp.asarray(np.array([number >> 32 * i & 0xFFFFFFFF for i in range(count)], "u4"))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{function}: {name} must be one integer, got dtype {value.dtype} and shape "
            f"{value.shape}; use jax.vmap for several"
        )
    words = [value, value >> 32] if value.dtype.itemsize == 8 else [value]
    sign = jnp.where(value < 0, np.uint32(0xFFFFFFFF), np.uint32(0))
    return jnp.stack([word.astype(jnp.uint32) for word in words] + [sign] * (count - len(words)))
