"""Launch a Mosaic GPU kernel with one matrix a thread, in the caller's own layout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from policysample._core.types import Array
from policysample._kernels.dispatch import barrier

_THREADS = 128
_VECTOR = 4  # Neighbouring entries that one instruction moves.
# An H100's block may have 227 KB.
_SHARED_BYTES = 200_000
# Lane semantics compile fifty times as fast at n = 16. With no barrier around each access,
# neighbouring ones are joined into 16 bytes.
_OPTIONS: dict[str, Any] = {
    "lowering_semantics": plgpu.LoweringSemantics.Lane,
    "unsafe_no_auto_barriers": True,
}


class Slot:
    """The entries of one array that belong to a thread. `slot(i, j)` reads, `slot[i, j]` writes."""

    def __init__(self, ref: Any, rows: Any, shape: tuple[int, ...]) -> None:
        self._ref, self._rows, self._shape = ref, rows, shape

    def __call__(self, *index: int | Array) -> Array:
        if not isinstance(self._rows, pl.Slice):
            return self._ref[self._rows, self._offset(index)]
        return _load(self._ref.at[self._rows, self._offset(index)])

    def __setitem__(self, index: tuple[int | Array, ...], value: Array) -> None:
        self._ref[self._rows, self._offset(index)] = value

    def matrix(self) -> Callable[[int, int], Array]:
        """Read each entry once. All 256 of a matrix at once would not fit in the registers."""
        columns = self._shape[1]

        @functools.cache
        def vector(i: int, start: int) -> list[Array]:
            return [self(i, j) for j in range(start, min(start + _VECTOR, columns))]

        return lambda i, j: vector(i, j - j % _VECTOR)[j % _VECTOR]

    def fill(self, entry: Callable[[int, int], Array]) -> None:
        """Write a whole matrix, in the order of memory."""
        for i, j in np.ndindex(self._shape):
            self[i, j] = entry(i, j)

    def _offset(self, index: tuple[int | Array, ...]) -> int | Array:
        return sum(i * math.prod(self._shape[axis + 1 :]) for axis, i in enumerate(index))


def per_thread(
    body: Callable[..., None], arrays: Sequence[Array], results: Sequence[Any], staged: bool
) -> list[Array]:
    """Call `body` with a `Slot` for each array and each result, which share one leading batch axis.

    A thread's own accesses are a matrix apart from its neighbour's. If `staged`, they go to shared
    memory, and the block copies that in coalesced runs. `results` are shapes and dtypes.
    """
    count, types = len(arrays[0]), [*arrays, *results]
    widths = [math.prod(x.shape[1:]) for x in types]
    # Too few matrices for a block get one block each, whose threads all do the same.
    is_full = count >= _THREADS
    buffered = _buffered(widths) if staged and is_full else []

    def kernel(*refs: Any) -> None:
        rows: Any = lax.axis_index("block")
        if is_full:
            # The last block overlaps the one before, and both write the same values.
            rows = pl.ds(jnp.minimum(rows * _THREADS, count - _THREADS), _THREADS)
        slots = [Slot(ref, rows, x.shape[1:]) for ref, x in zip(refs, types, strict=False)]
        loads, stores = [], []
        for k, buffer in zip(buffered, refs[len(types) :], strict=True):
            slots[k] = Slot(buffer, pl.ds(0, _THREADS), types[k].shape[1:])
            pair = refs[k].at[rows], buffer.at[:, pl.ds(0, widths[k])]
            loads += [pair] if k < len(arrays) else []
            stores += [pair[::-1]] if k >= len(arrays) else []
        for source, target in loads:
            target[...] = _load(source)
        if loads:
            plgpu.commit_smem()  # It is also the block's barrier.
        body(*slots)
        if stores:
            plgpu.commit_smem()
        for source, target in stores:
            target[...] = _load(source)

    launch = functools.partial(
        plgpu.kernel,
        out_type=[jax.ShapeDtypeStruct((count, math.prod(x.shape[1:])), x.dtype) for x in results],
        scratch_types=[
            plgpu.SMEM((_THREADS, _padded(widths[k])), types[k].dtype) for k in buffered
        ],
        grid=(pl.cdiv(count, _THREADS) if is_full else count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(**_OPTIONS),
    )
    with jax.enable_x64(False):  # Or Python numbers would widen.
        flat = launch(kernel)(*(x.reshape(count, -1) for x in arrays))
    return [x.reshape(like.shape) for x, like in zip(flat, results, strict=True)]


def materialized(flag: Array) -> Array:
    """Compute a flag now. Left to the end, it would keep all that it reads in registers."""
    return barrier(flag.astype(jnp.int32)) != 0


def scalars(a: Array, *dtypes: Any) -> list[jax.ShapeDtypeStruct]:
    """The types of results with one number for each matrix."""
    return [jax.ShapeDtypeStruct(a.shape[:1], dtype) for dtype in dtypes]


def _buffered(widths: list[int]) -> list[int]:
    """The arrays that shared memory has room for, results first: scattered stores cost most."""
    chosen, room = [], _SHARED_BYTES
    for k in reversed(range(len(widths))):
        size = 4 * _THREADS * _padded(widths[k])
        if widths[k] > 1 and size <= room:
            chosen.append(k)
            room -= size
    return chosen


def _padded(width: int) -> int:
    """An odd number of vectors, so that the threads' entries lie in different banks."""
    return width + _VECTOR * (width % (2 * _VECTOR) == 0)


def _load(ref: Any) -> Array:
    vector = math.gcd(ref.shape[1], _VECTOR) if len(ref.shape) > 1 else 1
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vector), optimized=False)
