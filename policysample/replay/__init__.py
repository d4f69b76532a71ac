"""A replay buffer for many parallel environments, as pure functions.

Each observation is stored once. Frame stacks and n-step windows are built when they are sampled,
and never cross into another episode or another environment, or past the newest step.

The functions share these arguments:

- `buffer`: a `Buffer` from `init`.
- `key`: a JAX key or a `Stream`.
- `batch_size`: the number of transitions or sequences, `B`; a static integer.
- `gamma`: the discount, a scalar.
- `n_step`: the number of rewards to sum before bootstrapping; a static integer.
- `frames`: the number of consecutive observations to stack, or None for no stacking. With `n_step`,
  it must fit in the steps that the buffer holds of each environment, or `ValueError` is raised.
"""

from policysample.replay._buffer import Buffer, add, init, interrupt
from policysample.replay._priorities import sample_prioritized, set_priorities
from policysample.replay._windows import Batch, Sequences, sample, sample_sequences, size

__all__ = [
    "Batch",
    "Buffer",
    "Sequences",
    "add",
    "init",
    "interrupt",
    "sample",
    "sample_prioritized",
    "sample_sequences",
    "set_priorities",
    "size",
]
