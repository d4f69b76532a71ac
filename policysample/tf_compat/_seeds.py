"""From the seed of a stateless op to its stream."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._types import Array, ArrayLike
from policysample.random import Stream, _philox

_SCRAMBLING_KEY = np.array([0x3EC8F720, 0x02461E29], np.uint32)


def stateless_stream(seed: ArrayLike) -> Stream:
    """The stream that every stateless op reads for `seed`, a pair of 32- or 64-bit integers.

    Examples:
        >>> [f"{word:08x}" for word in ps.tf_compat.stateless_stream([1, 2]).key]
        ['6d2f7fba', '908502c9']
    """
    return stream_of_seed("tf_compat.stateless_stream", seed)


def stream_of_seed(function: str, seed: Any) -> Stream:
    """`stateless_stream`, with errors in the name of `function`."""
    shape = (len(seed),) if isinstance(seed, list | tuple) else getattr(seed, "shape", ())
    if shape != (2,):
        raise ValueError(f"{function}: seed must be two integers, of shape (2,), got shape {shape}")
    with jax.enable_x64(True):
        halves = [_philox.words_of(function, "each entry of seed", seed[i], 2) for i in (0, 1)]
    return _scramble(*halves)


@jax.jit
def _scramble(first: Array, second: Array) -> Stream:
    words = _philox.stacked_block([*first, *second], list(jnp.asarray(_SCRAMBLING_KEY)))
    return Stream(words[:2], jnp.pad(words[2:], (2, 0)))
