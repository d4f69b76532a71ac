"""Run a small matrix's arithmetic with the batch on the last axis, where a CPU vectorizes it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import broadcast_like
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier
from policysample._kernels.linalg.sizes import batch_size
from policysample._kernels.xla import backend

# Matrices in a tile. With 32, LLVM unrolls the loop over them and does not vectorize it.
TILE = 64


def with_vmap_as_batch(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` of arrays with one batch shape, which a mapped axis joins. It then has no derivative.

    Left to itself, `vmap` would put its axis first in every array that `f` makes.
    """
    whole = jax.custom_batching.custom_vmap(f)

    @whole.def_vmap
    def join_the_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        mapped = arrays[batched.index(True)]

        def repeated(x: Array) -> Array:
            axis = jnp.zeros_like(mapped, bool).any(range(1, mapped.ndim))
            return broadcast_like(x[None], jnp.expand_dims(axis, range(1, x.ndim + 1)))

        result = whole(
            *(x if has_axis else repeated(x) for x, has_axis in zip(arrays, batched, strict=True))
        )
        return result, jax.tree.map(lambda _: True, result)

    return whole


def in_tiles(f: Callable[..., Any], size: int, *arrays: Array) -> Any:
    """`f(*arrays)`, `size` matrices at a time, so that its many passes stay in a core's cache.

    The first array is `[..., n, n]`, and its batch leads the others and the results.
    """
    batch, count = arrays[0].shape[:-2], batch_size(arrays[0])
    if count < 4 * size or backend.may_be_sharded():
        return f(*arrays)
    flat = [x.reshape(count, *x.shape[len(batch) :]) for x in arrays]
    types = jax.eval_shape(f, *(x[:size] for x in flat))

    def fill(i: Array, results: Any) -> Any:
        # The last tile overlaps the one before, so that one compiled body serves all.
        start = jnp.minimum(i * size, count - size)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        tiles = (lax.dynamic_slice_in_dim(x, start, size) for x in flat)
        return jax.tree.map(write, results, f(*tiles))

    empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), types)
    results = lax.fori_loop(0, -(-count // size), fill, empty)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)


def batch_last(a: Array) -> Array:
    """`[n, n, ...]`, or one size larger where rows would evict each other from the cache."""
    spare = int(a.shape[-1] % 16 == 0)
    padded = jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, spare)] * 2) if spare else a
    return barrier(jnp.moveaxis(padded, (-2, -1), (0, 1)))
