"""TensorFlow's random numbers, as its CPU kernels draw them with one thread and no XLA.

These functions compute in float64 where TensorFlow does, and return 64-bit dtypes when asked,
whether x64 is on or off. Use them to check a port from TensorFlow; `ps.categorical` and `ps.random`
are faster. They share these arguments:

- `shape`: the static shape of the result.
- `seed`: a pair of 32- or 64-bit integers, of shape `[2]`.
- `stream`: the state of a generator or of a stateful op.
- `logits`: unnormalized log-probabilities, `[B, K]`. Python floats are read as float32.
- `num_samples`: how many classes to draw for each row; a static integer.
- `dtype`: float32, float64, int32, uint32, int64 or uint64 for uniform numbers; float16, float32 or
  float64 for normal ones; int32 or int64 for classes.
"""

from policysample.tf_compat._categorical import multinomial, stateless_categorical
from policysample.tf_compat._draws import (
    generator_normal,
    generator_uniform,
    stateless_normal,
    stateless_stream,
    stateless_uniform,
)

__all__ = [
    "generator_normal",
    "generator_uniform",
    "multinomial",
    "stateless_categorical",
    "stateless_normal",
    "stateless_stream",
    "stateless_uniform",
]
