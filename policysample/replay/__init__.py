"""A ring buffer of steps from many environments, as pure functions.

Each observation is stored once. Frame stacks and n-step windows are built when they are sampled,
and never cross an episode's end, another environment or the write head.
"""

from policysample.replay._buffer import Buffer, add, init
from policysample.replay._windows import Batch, sample, size

__all__ = ["Batch", "Buffer", "add", "init", "sample", "size"]
