"""Loop over the logits in tiles `[G, t, S, v]`: a chunk of the tokens by a block of the classes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.linear_score.layer import CLASS_FIELDS, TOKEN_FIELDS, Layer, Logits
from policysample._kernels.xla.backend import CPU_KEEPS_BARRIERS
from policysample._kernels.xla.casts import downcast

_T = TypeVar("_T")
_BLOCK_ALIGNMENT = 128
# A block with fewer weights makes too small a product to repay a trip of the loop.
_FEWEST_WEIGHTS = 2**18


class Span(NamedTuple):
    """A chunk or a block. The last one overlaps the one before it, so that all have one size.

    `is_new` flags the entries that no earlier span held. It is None if no two spans overlap.
    """

    start: Array
    size: int
    is_new: Array | None

    def read(self, x: Array, axis: int) -> Array:
        if self.size == x.shape[axis]:
            return x
        if x.dtype.itemsize == 2 and not CPU_KEEPS_BARRIERS:
            return _read_as_bits(self.size, axis, x, self.start)
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def write(self, x: Array, part: Array, axis: int) -> Array:
        """Write the new entries of `part` into this span of `x`."""
        part = self.where_new(downcast(part, x.dtype), axis, self.read(x, axis))
        return lax.dynamic_update_slice_in_dim(x, part, self.start, axis)

    def add(self, x: Array, part: Array, axis: int) -> Array:
        """Add `part` to this span of `x`. It must be zero where spans overlap."""
        part = self.read(x, axis) + part.astype(x.dtype)
        return lax.dynamic_update_slice_in_dim(x, part, self.start, axis)

    def where_new(self, part: Array, axis: int, otherwise: Array | float) -> Array:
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


def read_chunk(logits: Logits, chunk: Span) -> Logits:
    layers = tuple(x.map_fields(TOKEN_FIELDS, lambda _, y: chunk.read(y, 1)) for x in logits.layers)
    return Logits(layers, None, logits.groups._replace(tokens=chunk.size))


def read_block(logits: Logits, block: Span) -> Logits:
    def read(layer: Layer) -> Layer:
        part = layer.map_fields(CLASS_FIELDS, lambda x, y: block.read(y, layer.class_axis(x) + 1))
        return part.map_fields(["products"], lambda _, x: block.read(x, 3))

    return logits.map_layers(read)


class Tiling(NamedTuple):
    """The tokens and the classes in a group, and how many of each a tile takes."""

    tokens: int
    classes: int
    chunk: int
    block: int

    @classmethod
    def of(cls, logits: Logits, chunk: int, widest: int) -> "Tiling":
        """Tiles of `chunk` tokens, with blocks of about `widest` classes on each device."""
        groups = logits.groups
        tiles_per_device = max(groups.token_groups * groups.class_groups / groups.devices, 1)
        widest = max(int(widest / tiles_per_device), _BLOCK_ALIGNMENT)
        block = groups.block_size or part_size(groups.classes, widest, _BLOCK_ALIGNMENT)
        return cls(groups.tokens, groups.classes, chunk, min(block, groups.classes))

    def over_blocks(self, step: Callable[[Span, _T], _T], carry: _T) -> _T:
        """Fold `step` over the blocks."""
        return _over_spans(self.classes, self.block, self.classes, step, carry)

    def over_chunks(self, kept: Array | None, step: Callable[[Span, _T], _T], carry: _T) -> _T:
        """Fold `step` over the chunks that hold the first `kept` tokens, or over all."""
        is_all = kept is None or self.chunk == self.tokens
        return _over_spans(self.tokens, self.chunk, self.tokens if is_all else kept, step, carry)


def _over_spans(length: int, size: int, end: Any, step: Callable[[Span, _T], _T], carry: _T) -> _T:
    if size == length:
        return step(Span(jnp.int32(0), size, None), carry)

    def visit(i: Array, carry: _T) -> _T:
        start = jnp.minimum(i * size, length - size).astype(jnp.int32)
        is_new = start + lax.iota(start.dtype, size) >= i * size if length % size else None
        return step(Span(start, size, is_new), carry)

    return lax.fori_loop(0, (end + size - 1) // size, visit, carry)


def part_size(length: int, most: int, alignment: int = 8) -> int:
    """The size that cuts `length` into the fewest parts of about `most`, with little overlap."""
    parts = -(-length // most)
    return min(-(-length // (parts * alignment)) * alignment, length)


class Sizes(Protocol):
    def tiling(self, logits: Logits) -> Tiling: ...


class TileSizes(NamedTuple):
    """Upper limits. Left-out tokens are skipped a chunk at a time, so a masked chunk is shorter."""

    chunk: int
    masked_chunk: int
    tile: int
    classes_per_token: int

    def tiling(self, logits: Logits) -> Tiling:
        tokens = logits.groups.tokens
        chunk = part_size(tokens, self.chunk if logits.kept_tokens is None else self.masked_chunk)
        widest = max(min(tokens, self.chunk), self.masked_chunk) * self.classes_per_token
        widest = max(widest, _FEWEST_WEIGHTS // logits.layers[0].hidden.shape[-1])
        return Tiling.of(logits, chunk, min(self.tile // chunk, widest))


# A CPU's tile stays in its cache. A GPU's is as large as memory allows, since each costs launches.
CPU_TILES = TileSizes(chunk=1024, masked_chunk=256, tile=2**21, classes_per_token=2)
GPU_TILES = TileSizes(chunk=16384, masked_chunk=2048, tile=2**26, classes_per_token=16)


def tiled(walk: Callable[..., _T], sizes: Sizes | None = None) -> Callable[..., _T]:
    """Supply the tiling of `walk(logits, tiling, *arrays, **options)`, by default the backend's."""

    def run(logits: Logits, *arrays: PyTree, **options: Any) -> _T:
        groups = logits.groups
        if groups.is_small:
            one_tile = Tiling(groups.tokens, groups.classes, groups.tokens, groups.classes)
            return walk(logits, one_tile, *arrays, **options)
        if sizes is None:
            cpu, gpu = (
                functools.partial(tiled(walk, x), **options) for x in (CPU_TILES, GPU_TILES)
            )
            return by_backend(logits, *arrays, cpu=cpu, gpu=gpu)
        tiling = sizes.tiling(logits)

        def loop(logits: Logits, *arrays: PyTree) -> _T:
            return walk(logits, tiling, *arrays, **options)

        return (
            loop(logits, *arrays)
            if logits.kept_tokens is None
            else _skipping(loop, logits, *arrays)
        )

    return run


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _skipping(loop: Callable[..., _T], *arrays: PyTree) -> _T:
    """A loop of unknown length has no reverse mode, so its derivative visits every token."""
    return loop(*arrays)


@functools.partial(_skipping.defjvp, symbolic_zeros=True)
def _skipping_jvp(loop: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    tangents = enumerate(structure.flatten_up_to(tangents))
    nonzero = {i: x for i, x in tangents if not isinstance(x, SymbolicZero)}

    def over_all_tokens(perturbed: dict[int, Array]) -> Any:
        logits, *arrays = structure.unflatten(perturbed.get(i, x) for i, x in enumerate(leaves))
        return loop(dataclasses.replace(logits, kept_tokens=None), *arrays)

    return jax.jvp(over_all_tokens, ({i: leaves[i] for i in nonzero},), (nonzero,))
