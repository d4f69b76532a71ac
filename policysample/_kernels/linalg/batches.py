"""How a CPU works through a batch: in tiles, with `vmap` folded in, and skipping rare work."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import broadcast_like
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.linalg.sizes import batch_size
from policysample._kernels.xla.backend import LAPACK_MAY_DEADLOCK, may_be_sharded

# Matrices in a tile. With 32, LLVM unrolls the loop over them and does not vectorize it.
TILE = 64
# A program seldom has more independent factorizations than this.
_FEW_CORES = 4
# jaxlib splits a batch from 200000 operations. This leaves room for its own way of counting them.
_LEAST_SPLIT_WORK = 10000


def with_vmap_as_batch(f: Callable[..., Any], repeats: int | None = None) -> Callable[..., Any]:
    """`f` of arrays with one batch shape, which a mapped axis joins. It then has no derivative.

    Left to itself, `vmap` would put its axis first in every array that `f` makes. The first
    `repeats` arrays, or all, are repeated if they are not mapped. The others get an axis of size 1.
    """
    whole = jax.custom_batching.custom_vmap(f)

    @whole.def_vmap
    def join_the_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        mapped = arrays[batched.index(True)]

        def joined(i: int, x: Array) -> Array:
            if repeats is not None and i >= repeats:
                return x[None]
            axis = jnp.zeros_like(mapped, bool).any(range(1, mapped.ndim))
            return broadcast_like(x[None], jnp.expand_dims(axis, range(1, x.ndim + 1)))

        result = whole(*(x if batched[i] else joined(i, x) for i, x in enumerate(arrays)))
        return result, jax.tree.map(lambda _: True, result)

    return whole


def in_tiles(f: Callable[..., Any], size: int, *arrays: Array) -> Any:
    """`f(*arrays)`, `size` matrices at a time, so that its many passes stay in a core's cache.

    The first array is `[..., n, n]`, and its batch leads the others and the results.
    """
    batch, count = arrays[0].shape[:-2], batch_size(arrays[0])
    if count < 4 * size or may_be_sharded():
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
    unpadded = [(0, 0)] * (a.ndim - 2)
    if a.shape[-1] % 16 == 0:
        a = barrier(jnp.pad(a, [*unpadded, (0, 1), (0, 1)]))
    # Without a padded row, XLA would only relabel the axes, and leave the batch first in memory.
    return barrier(jnp.pad(jnp.moveaxis(a, (-2, -1), (0, 1)), [(0, 1), (0, 0), *unpadded]))[:-1]


def if_any(flags: Array, update: Callable[..., Array], x: Array, *others: Array) -> Array:
    """`update(x, *others)`, which must leave `x` as it is where no flag is set.

    The others' batch broadcasts to that of `x`. The result has no derivative.
    """

    def always(_: Array, *arrays: Array) -> Array:
        return update(*arrays)

    @functools.partial(with_vmap_as_batch, repeats=2)
    def skipping(flags: Array, x: Array, *others: Array) -> Array:
        # A loop of one step or none works in place, where a `cond` would copy `x`.
        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.bool_(False), update(state[1], *others)

        is_needed = flags.astype(jnp.float32).sum() > 0  # A CPU has a library kernel for this sum.
        return lax.while_loop(lambda state: state[0], step, (is_needed, x))[1]

    return by_backend(flags, x, *others, cpu=always if may_be_sharded(x) else skipping, gpu=always)


def call_library(f: Callable[..., Any], a: Array, *others: Array) -> Any:
    """`f(a, *others)` on matrices of one batch shape; one at a time if a batch might hang.

    In older releases of jaxlib a batched call splits its work among a pool of threads, and waits
    for it on one of them. As many independent calls as there are cores then wait forever.
    """
    count, n = batch_size(a), a.shape[-1]
    is_split = (
        count > 1 and count * n * n * max(x.shape[-1] for x in (a, *others)) >= _LEAST_SPLIT_WORK
    )
    has_few_cores = (os.cpu_count() or 1) <= _FEW_CORES
    if not (LAPACK_MAY_DEADLOCK and is_split and has_few_cores) or may_be_sharded():
        return f(a, *others)
    return by_backend(a, *others, cpu=functools.partial(_one_at_a_time, f), gpu=f)


def trsm(lower: Array, b: Array, *, left_side: bool = True, transpose_a: bool = False) -> Array:
    """BLAS's triangular solve."""
    options = {"left_side": left_side, "lower": True, "transpose_a": transpose_a}
    return call_library(functools.partial(lax.linalg.triangular_solve, **options), lower, b)


def _one_at_a_time(f: Callable[..., Any], *arrays: Array) -> Any:
    batch = arrays[0].shape[:-2]
    results = lax.map(lambda xs: f(*xs), [x.reshape(-1, *x.shape[-2:]) for x in arrays])
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)
