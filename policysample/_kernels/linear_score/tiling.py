"""Walk the product of hidden states and output weights one tile at a time.

A tile is a chunk of the tokens by a block of the vocabulary. A loop would gather an axis that is
sharded, so tokens come as `[G, T]` and classes as `[S, V]`: whole groups lie on one device, and a
tile `[G, t, S, v]` takes a part of each.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import promote
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import CPU_KEEPS_BARRIERS
from policysample._kernels.xla.casts import downcast

_Carry = TypeVar("_Carry")


class TileSizes(NamedTuple):
    """Upper limits. Left-out tokens are skipped a chunk at a time, so a masked chunk is smaller.

    A chunk whose logits are all kept has between the two `kept_chunks` of tokens.
    """

    chunk: int
    masked_chunk: int
    tile: int
    classes_per_token: int
    kept_chunks: tuple[int, int]
    kept_tile: int

    def tiling(
        self,
        tokens: int,
        classes: int,
        *,
        is_masked: bool,
        tiles_per_device: float,
        block_size: int | None,
        kept_width: int | None,
    ) -> "Tiling":
        """`kept_width` is the width of the weights, if all logits of a chunk are to be kept."""
        chunk = _equal_parts(tokens, self.masked_chunk if is_masked else self.chunk, 8)
        widest = max(min(tokens, self.chunk), self.masked_chunk) * self.classes_per_token
        most = min(self.tile // chunk, widest)
        if kept_width is not None:
            longest = np.clip(_KEPT_TOKENS_PER_WIDTH * kept_width, *self.kept_chunks)
            chunk = _equal_parts(tokens, int(longest), 8)
            most = self.kept_tile // chunk
        most = max(int(most / tiles_per_device), _ALIGNMENT)
        block = min(block_size or _equal_parts(classes, most, _ALIGNMENT), classes)
        return Tiling(tokens, classes, chunk, block)


# A CPU's tile stays in its cache. A GPU's is as large as memory allows, since each costs launches.
CPU_TILES = TileSizes(1024, 256, 2**21, 2, kept_chunks=(128, 512), kept_tile=2**18)
GPU_TILES = TileSizes(16384, 2048, 2**26, 16, kept_chunks=(1024, 1024), kept_tile=2**29)
# Each kept chunk reads all the weights, so wide weights want long chunks. Within the limits above,
# a chunk's logits take under half the memory that the weights do in float32.
_KEPT_TOKENS_PER_WIDTH = 0.45
_ALIGNMENT = 128


class Span(NamedTuple):
    """`size` entries from `start`. The last span overlaps the one before, so all have one size."""

    start: Array
    size: int
    is_new: Array | None

    def read(self, x: Array, axis: int) -> Array:
        """This span of an axis of `x`."""
        if self.size == x.shape[axis]:
            return x
        if x.dtype.itemsize == 2 and not CPU_KEEPS_BARRIERS:
            return _read_as_bits(self.size, axis, x, self.start)
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def write(self, x: Array, part: Array, axis: int) -> Array:
        """`x`, with `part` in those entries of this span that no earlier span held."""
        part = self.only_new(downcast(part, x.dtype), axis, self.read(x, axis))
        return lax.dynamic_update_slice_in_dim(x, part, self.start, axis)

    def add(self, x: Array, part: Array, axis: int) -> Array:
        """`x`, with `part` added to this span. It must be zero where spans overlap."""
        part = self.read(x, axis) + part.astype(x.dtype)
        return lax.dynamic_update_slice_in_dim(x, part, self.start, axis)

    def only_new(self, part: Array, axis: int, otherwise: Array | float) -> Array:
        """`part`, with `otherwise` in the entries that an earlier span held."""
        if self.is_new is None:
            return part
        return jnp.where(lax.broadcast_in_dim(self.is_new, part.shape, [axis]), part, otherwise)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _read_as_bits(size: int, axis: int, x: Array, start: Array) -> Array:
    """An older CPU backend would widen all of a 16-bit array before the loop that slices it."""
    x, start = barrier((x, start))
    bits = lax.dynamic_slice_in_dim(lax.bitcast_convert_type(x, jnp.uint16), start, size, axis)
    return lax.bitcast_convert_type(bits, x.dtype)


@_read_as_bits.defjvp
def _read_as_bits_jvp(size: int, axis: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    tangent = lax.dynamic_slice_in_dim(tangents[0], primals[1], size, axis)
    return _read_as_bits(size, axis, *primals), tangent


class Tiling(NamedTuple):
    """The tokens and classes in each group, and how many of them a tile takes."""

    tokens: int
    classes: int
    chunk: int
    block: int

    def for_rows_of(self, size: int) -> "Tiling":
        """With chunks of about a tile's memory, if each token takes `size` numbers."""
        most = max(self.chunk * self.block // size, 8)
        return self._replace(chunk=min(_equal_parts(self.tokens, most, 8), self.chunk))

    def over_blocks(self, step: Callable[[Span, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Fold `step` over the vocabulary."""
        return _over_spans(self.classes, self.block, self.classes, step, carry)

    def over_chunks(
        self, count: Array | None, step: Callable[[Span, _Carry], _Carry], carry: _Carry
    ) -> _Carry:
        """Fold `step` over the chunks that hold the first `count` tokens, or over all."""
        is_all = count is None or self.chunk == self.tokens
        return _over_spans(self.tokens, self.chunk, self.tokens if is_all else count, step, carry)


def _over_spans(
    length: int, size: int, needed: Any, step: Callable[[Span, _Carry], _Carry], carry: _Carry
) -> _Carry:
    if size == length and isinstance(needed, int):
        return step(Span(jnp.int32(0), size, None), carry)

    def visit(i: Array, carry: _Carry) -> _Carry:
        start = jnp.minimum(i * size, length - size).astype(jnp.int32)
        is_new = start + lax.iota(start.dtype, size) >= i * size if length % size else None
        return step(Span(start, size, is_new), carry)

    return lax.fori_loop(0, (needed + size - 1) // size, visit, carry)


def _equal_parts(length: int, most: int, alignment: int) -> int:
    """The size that cuts `length` into the fewest parts of about `most`, with little overlap."""
    parts = -(-length // most)
    return min(-(-length // (parts * alignment)) * alignment, length)


def computing_dtype(*dtypes: np.dtype) -> np.dtype:
    """float64 if any of these is, and else float32."""
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def contract_reference(spec: str, x: Array, y: Array) -> Array:
    return jnp.einsum(spec, *promote(x, y), precision=lax.Precision.HIGHEST)


def contract(spec: str, x: Array, y: Array, precision: Any = None) -> Array:
    """An `einsum` summed in float32 or wider, and exact unless `precision` says otherwise.

    16-bit pairs are multiplied as they are.
    """
    if x.dtype == jnp.bfloat16 and y.dtype.itemsize == 1:  # It holds every 8-bit float.
        y = y.astype(x.dtype)
    if x.dtype != y.dtype or x.dtype.itemsize != 2:
        x, y = promote(x, y)
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    options: dict[str, Any] = {
        "precision": "highest" if precision is None else precision,
        "preferred_element_type": dtype,
    }
    # With axes of one entry, XLA would transpose an operand in memory and not in the product.
    x_axes, y_axes, result_axes = re.split(",|->", spec)
    sizes = dict(zip(x_axes + y_axes, x.shape + y.shape, strict=True))
    spec = "".join(letter for letter in spec if sizes.get(letter) != 1)
    product = jnp.einsum(spec, x.squeeze(), y.squeeze(), **options)
    return product.reshape([sizes[letter] for letter in result_axes])


def contract_gradient(
    spec: str, gradient: Array, y: Array, dtype: np.dtype, precision: Any = None
) -> Array:
    """`contract`, for a result that will be rounded to `dtype`.

    For bfloat16, a GPU rounds `gradient` too, to use its tensor cores. float16 would lose most of
    it, which is a small probability over the number of tokens.
    """
    exact = functools.partial(contract, spec, precision=precision)
    if dtype != jnp.bfloat16 or (y.dtype != dtype and y.dtype.itemsize > 1):
        return exact(gradient, y)
    return by_backend(gradient, y, cpu=exact, gpu=lambda x, y: exact(x.astype(dtype), y))
