"""The `Stream` pytree."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from policysample._core.types import Array, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """A position in a Philox sequence, which every sampler accepts in place of a JAX key.

    The sequence consists of blocks of four 32-bit words: word `i` of the stream is word `i % 4` of
    block `counter + i // 4`. A batch of streams, as `split` returns, can be indexed and unpacked
    like a batch of JAX keys.

    Attributes:
        key: the Philox key, uint32 `[..., 2]`.
        counter: the 128-bit block index, uint32 `[..., 4]`, least significant word first.
    """

    key: Array
    counter: Array

    @property
    def shape(self) -> Shape:
        """The batch shape; `()` for one stream."""
        return self.key.shape[:-1]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("one Stream has no length; use ps.random.split to make several")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Stream"]:
        return map(Stream, self.key, self.counter) if len(self) else iter(())

    def __getitem__(self, index: Any) -> "Stream":
        batch_index = index if isinstance(index, tuple) else (index,)
        return Stream(self.key[*batch_index, :], self.counter[*batch_index, :])
