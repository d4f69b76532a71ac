"""Sets of classes as bits: class `v` is bit `v % 32` of word `v // 32`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_array
from policysample._core.arrays import broadcast_like, indices_along
from policysample._core.errors import type_error, value_error
from policysample._core.sharding import partitioned_by_xla, spec_of, with_whole_rows
from policysample._core.types import Array, ArrayLike
from policysample._kernels.dispatch import by_backend
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.indexing import take_classes


def as_mask_words(name: str, words: ArrayLike, classes: int) -> Array:
    """The words of a `Bitmask` over this many classes, as uint32."""
    if isinstance(words, list | tuple) and np.asarray(words).dtype == np.int64:
        if np.min(words) < -(2**31) or np.max(words) >= 2**32:
            raise value_error(f"the words of {name} must fit in 32 bits")
        words = np.asarray(words).astype(np.uint32)
    # Before the conversion, which with x64 off would cut wider words in half.
    dtype = getattr(words, "dtype", None) or as_array(name, words).dtype
    if dtype not in (np.int32, np.uint32):
        raise type_error(f"the words of {name} must be int32 or uint32, got dtype {dtype}")
    words = as_array(name, words)
    if words.shape[-1:] != (count := -(-classes // 32),):
        raise value_error(
            f"{name} must have {count} words for {classes} classes, got shape {words.shape}"
        )
    return words.view(jnp.uint32)


def packed_reference(flags: Array) -> Array:
    flags = jnp.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)])
    return jnp.packbits(flags, -1, bitorder="little").view(jnp.int32)


def packed(flags: Array) -> Array:
    """Booleans `[..., V]` as int32 words."""

    def pack(flags: Array) -> Array:
        *batch, classes = flags.shape
        flags = jnp.pad(flags, [(0, 0)] * len(batch) + [(0, -classes % 32)])
        bits = flags.reshape(*batch, -(-classes // 32), 32).astype(jnp.int32)
        return (bits << indices_along(bits, -1)).sum(-1, dtype=jnp.int32)

    return partitioned_by_xla(pack, flags, out_specs=jax.P(*spec_of(flags)[:-1]))


def contains(words: Array, classes: Array) -> Array:
    """Whether each row's set holds that row's class, `[...]`."""
    column = broadcast_like(classes[..., None], words.sum(-1, keepdims=True))
    word = take_classes(broadcast_like(words, column), column // 32)
    return (word >> (column % 32).astype(jnp.uint32))[..., 0] & 1 != 0


def unpacked_reference(words: Array, size: int, first: Array | None = None) -> Array:
    classes = jnp.arange(size) if first is None else first[:, None] + jnp.arange(size)[None]
    return jnp.unpackbits(words.view(jnp.uint8), -1, bitorder="little")[..., classes] > 0


def unpacked(words: Array, size: int, first: Array | None = None) -> Array:
    """The flags of the first `size` classes, or as `[..., S, size]` of those from each `first`.

    Only the words that hold them are read.
    """
    words = with_whole_rows(words)
    if first is not None:
        places = first[:, None] // 32 + np.arange(-(-size // 32) + 1, dtype=np.int32)[None]
        near = jnp.take(words, places, -1, mode="clip")
        shift = lax.broadcast_in_dim(first % 32, near[..., 1:].shape, [near.ndim - 2])
        shift = shift.astype(jnp.uint32)
        words = materialize(near[..., :-1] >> shift | (near[..., 1:] << 1) << (31 - shift))
    flags = by_backend(words, cpu=_by_nibbles, gpu=lambda x: _fields(x, 1).astype(jnp.uint8))
    return flags.reshape(*words.shape[:-1], 32 * words.shape[-1])[..., :size] != 0


def _fields(words: Array, bits: int) -> Array:
    """Cut each word into fields of this many bits, lowest first, along a new last axis."""
    x = jnp.broadcast_to(words[..., None], (*words.shape, 32 // bits))
    return x >> bits * indices_along(x, -1).astype(jnp.uint32) & (2**bits - 1)


def _by_nibbles(words: Array) -> Array:
    """One multiplication spreads four bits over the four bytes of a word."""
    return materialize(_fields(words, 4) * 0x00204081 & 0x01010101).view(jnp.uint8)


@jax.jit
def masked(x: Array, words: Array) -> Array:
    """`x` with `-inf` outside the sets. A CPU stores it, or each reader would unpack them."""
    flags, x = jnp.broadcast_arrays(unpacked(words, x.shape[-1]), x)
    return materialize(jnp.where(flags, x, -jnp.inf))
