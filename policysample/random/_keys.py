"""Streams, and making them from seeds, JAX keys and other streams.

Every constant and word order here determines users' draws, and is frozen by golden tests.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_count, as_words
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, Shape
from policysample._kernels.random.philox import Words, add_words, philox, stacked_philox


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


Key: TypeAlias = Array | np.ndarray | Stream
_AnyKey = TypeVar("_AnyKey", bound=Key)


def _tag(text: bytes) -> np.ndarray:
    return np.frombuffer(text, "<u4")


# JAX's own philox4x32 keys use counters whose word 2 is zero for draws, `split` and `fold_in`.
# A tag there keeps our draws clear of all three, and costs no hash under `vmap`.
_JAX_KEY_TAG = _tag(b"jax key.")
# XORed into the key, so that children come from a sequence that the parent never draws from.
_SPLIT_TAG = _tag(b"split...")
_FOLD_IN_TAG = _tag(b"fold_in.")


@public
def stream(seed: int | Array, subsequence: int | Array = 0) -> Stream:
    """Make a stream from a seed: the one that cuRAND's `curand_init(seed, subsequence, 0)` reads.

    Args:
        seed: any 64-bit integer, signed or not, even with x64 off. It may be traced.
        subsequence: another such integer, which selects an independent stream for the same seed.

    Returns:
        One `Stream`.
    """
    key = as_words("seed", seed, 2)
    high = as_words("subsequence", subsequence, 2)
    return Stream(key, jnp.pad(high, (2, 0)))


@public
def as_stream(key: Key) -> Stream:
    """Return the `Stream` that every sampler reads for this key. A `Stream` is its own.

    A JAX key's first two 32-bit words become the Philox key. Its next two, or zeros, are XORed with
    a fixed tag to give the counter's upper half. Only the words matter, so typed and raw keys
    agree. An integer seed raises `TypeError`, and a batch of keys `ValueError`.
    """
    return _to_stream(_one_key(key))


def _one_key(key: Key) -> Array | Stream:
    """Check that `key` is one key. Nothing is computed, so an eager caller compiles once."""
    if isinstance(key, Stream):
        return Stream(
            _raw_words("a Stream's key", key.key, (2,)),
            _raw_words("a Stream's counter", key.counter, (4,)),
        )
    if not _is_typed(key):
        return _raw_words("a raw key", key, (2, 4))
    if key.shape:
        raise value_error(f"key must be one key, got shape {key.shape}; use jax.vmap for several")
    return cast(Array, key)


def _to_stream(key: Array | Stream) -> Stream:
    return key if isinstance(key, Stream) else _from_jax_key(key)


def _is_typed(key: object) -> bool:
    return isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)


def _raw_words(name: str, words: object, lengths: tuple[int, ...]) -> Array:
    if isinstance(words, list | tuple) and all(isinstance(word, int) for word in words):
        words = np.array(words, np.uint32)
    if not isinstance(words, jax.Array | np.ndarray) or words.dtype != np.uint32:
        raise type_error(
            f"key must be a JAX key or a Stream of uint32 words, got "
            f"{getattr(words, 'dtype', type(words).__name__)}; "
            "make one with jax.random.key(seed) or ps.random.stream(seed)"
        )
    if words.shape not in [(length,) for length in lengths]:
        raise value_error(
            f"{name} must have shape ({lengths[0]},), got {words.shape}; "
            "use jax.vmap for several keys"
        )
    return jnp.asarray(words)


@jax.jit
def _from_jax_key(key: Array) -> Stream:
    words = list((jax.random.key_data(key) if _is_typed(key) else key).ravel())
    words += [jnp.uint32(0)] * (-len(words) % 4)
    while len(words) > 4:  # A custom impl may have any length, and every word must count.
        words[:6] = philox(words[:4], words[4:6])
    upper = [word ^ tag for word, tag in zip(words[2:], _JAX_KEY_TAG, strict=True)]
    return Stream(jnp.stack(words[:2]), jnp.pad(jnp.stack(upper), (2, 0)))


@public
def skip(stream: Key, blocks: int | Array) -> Stream:
    """Return `stream`, a `Stream` or a JAX key, advanced by `blocks` of four 32-bit words.

    `blocks` is an integer, which may be traced. A negative one goes back. The counter wraps at
    `2**128` blocks.

    Examples:
        >>> stream = ps.random.stream(0)
        >>> print(ps.random.bits(ps.random.skip(stream, 1)) == ps.random.bits(stream, 5)[4])
        True
    """
    return _skip(_one_key(stream), as_words("blocks", blocks, 4))


@jax.jit
def _skip(key: Array | Stream, distance: Array) -> Stream:
    start = _to_stream(key)
    return Stream(start.key, jnp.stack(add_words(list(start.counter), list(distance))))


@public
def split(key: _AnyKey, n: int = 2) -> _AnyKey:
    """Return `n` independent keys of the same kind as `key`, on a new leading axis.

    `n` is a static integer of at most `2**32`, and child `i` does not depend on it. The children
    are made with Philox for every kind of key, so they differ from those of `jax.random.split`, and
    no JAX setting changes them.
    """
    parent = _one_key(key)
    n = as_count("n", n)
    if n > 2**32:
        raise value_error(f"n must be at most 2**32, got {n}")
    return cast(_AnyKey, _split(parent, n))


@functools.partial(jax.jit, static_argnums=1)
def _split(parent: Array | Stream, n: int) -> Array | Stream:
    return _children(parent, _SPLIT_TAG, [lax.iota(jnp.uint32, n), jnp.uint32(0)])


@public
def fold_in(key: _AnyKey, i: int | Array) -> _AnyKey:
    """Return a new key of the same kind, from `key` and `i`, a 64-bit integer that may be traced.

    It is independent of the children of `split`.
    """
    return cast(_AnyKey, _fold_in(_one_key(key), as_words("i", i, 2)))


@jax.jit
def _fold_in(parent: Array | Stream, index: Array) -> Array | Stream:
    return _children(parent, _FOLD_IN_TAG, list(index))


def _children(key: Array | Stream, tag: np.ndarray, index: Words) -> Array | Stream:
    parent = _to_stream(key)
    # Hashing the parent first keeps the children of skipped streams from overlapping.
    digest = list(stacked_philox(list(parent.counter), list(parent.key ^ tag)))
    return _keys_like(key, stacked_philox([*index, *digest[2:]], digest[:2]))


def _keys_like(key: Array | Stream, words: Array) -> Array | Stream:
    """Make keys of the same kind as `key`, each from four new words."""
    if isinstance(key, Stream):
        return Stream(
            words[..., :2], jnp.pad(words[..., 2:], [(0, 0)] * (words.ndim - 1) + [(2, 0)])
        )
    if not _is_typed(key):
        return words[..., : len(key)]
    data = jax.random.key_data(key)
    fresh = words[..., np.arange(data.size).reshape(data.shape) % 4]
    return jax.random.wrap_key_data(fresh, impl=jax.random.key_impl(key))
