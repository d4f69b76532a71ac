"""Philox4x32-10 random numbers that do not depend on the batch size, device or sharding.

The functions share these arguments:

- `key`: one JAX key, typed or raw, or one `Stream`. Use `jax.vmap` for a batch of them.
- `shape`: the static shape of the result.
- `dtype`: float16, bfloat16, float32 or float64, except in `bits`. 16-bit floats are the float32
  draws, rounded. A 64-bit dtype raises `TypeError` unless `jax_enable_x64` is on.
"""

from policysample.random._draws import bits, gumbel, jax_key, normal, uniform
from policysample.random._keys import Key, Stream, as_stream, fold_in, skip, split, stream

__all__ = [
    "Key",
    "Stream",
    "as_stream",
    "bits",
    "fold_in",
    "gumbel",
    "jax_key",
    "normal",
    "skip",
    "split",
    "stream",
    "uniform",
]
