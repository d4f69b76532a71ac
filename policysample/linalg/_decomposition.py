"""The eigendecomposition itself: one scaling, one order and one sign rule for every path."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from policysample._numerics import MAXIMUM_SEES_NAN, computed_once, nan_as_inf, pairwise
from policysample._types import Array
from policysample.linalg._batch_last import in_tiles, sees_the_batch
from policysample.linalg._crossovers import EIGH, by_size
from policysample.linalg._jacobi import diagonalise
from policysample.linalg._matrices import positions

# Entries that tie in exact arithmetic differ by rounding, which must not decide a sign.
_NEARLY = 0.9999
# Up to this size, the reductions of the sign rule would add a tenth to the time.
_UNROLLED_SIGN_RULE = 16
# Matrices in a tile, for the sizes at which tiles pay.
_TILES = {4: 256, 5: 128, 6: 128, 7: 128, 8: 64}


class Decomposition(NamedTuple):
    """A matrix that is not finite is `bad`, and the zero matrix stands in for it."""

    values: Array
    vectors: Array
    bad: Array


@sees_the_batch
def decompose(a: Array) -> Decomposition:
    """Decompose symmetric matrices. It has no derivative of its own."""
    if a.size == 0:
        return Decomposition(jnp.zeros(a.shape[:-1], a.dtype), a, jnp.zeros(a.shape[:-2], bool))
    return by_size(EIGH, a.shape[-1], by_jacobi, by_library, a)


def by_jacobi(a: Array) -> Decomposition:
    """The path for small matrices. Tiles also stop at their own convergence."""
    tile = _TILES.get(a.shape[-1])
    return _rotated(a) if tile is None else in_tiles(_rotated, a, tile)


def _rotated(a: Array) -> Decomposition:
    batch_last = jnp.moveaxis(a, (-2, -1), (0, 1))
    matrix, scale, bad = _scaled(lax.optimization_barrier(batch_last), (0, 1))
    values, rows = diagonalise(matrix)
    vectors = jnp.moveaxis(lax.optimization_barrier(_with_sign_rule(rows, 1)), (0, 1), (-1, -2))
    return Decomposition(jnp.moveaxis(values, 0, -1) * scale[..., None], vectors, bad)


def by_library(a: Array) -> Decomposition:
    """The path through LAPACK or cuSOLVER."""
    matrix, scale, bad = _scaled(a, (-2, -1))
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    return Decomposition(values * scale[..., None], _with_sign_rule(vectors, -2), bad)


def _scaled(a: Array, axes: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Matrices with a largest entry of about 1, the powers of two that undo that, and the bad."""
    info = jnp.finfo(a.dtype)
    largest = jnp.abs(a if MAXIMUM_SEES_NAN else nan_as_inf(a)).max(axes)
    bad = ~jnp.isfinite(largest)
    largest = jnp.clip(jnp.where(bad, 1, largest), info.smallest_normal, 1 / info.smallest_normal)
    words = lax.bitcast_convert_type(largest, f"int{info.bits}")
    scale = lax.bitcast_convert_type(words >> info.nmant << info.nmant, a.dtype)
    shrink = computed_once(jnp.expand_dims(jnp.where(bad, 0, 1 / scale), axes))
    return jnp.where(shrink == 0, 0, a * shrink), scale, bad


def _with_sign_rule(vectors: Array, axis: int) -> Array:
    if vectors.shape[axis] <= _UNROLLED_SIGN_RULE:
        entries = jnp.split(vectors, vectors.shape[axis], axis)
        large = _NEARLY * pairwise(jnp.maximum, [jnp.abs(entry) for entry in entries])
        first = entries[-1]
        for entry in reversed(entries[:-1]):
            first = jnp.where(jnp.abs(entry) >= large, entry, first)
        return jnp.where(computed_once(first < 0), 0 - vectors, vectors)
    sizes = jnp.abs(vectors)
    is_large = sizes >= _NEARLY * sizes.max(axis, keepdims=True)
    # The least code is the first large entry's, and it is odd if that entry is negative.
    codes = (2 * positions(vectors, axis) + (vectors < 0).astype(jnp.int32)).astype(jnp.float32)
    first = jnp.where(is_large, codes, 2 * vectors.shape[axis]).min(axis, keepdims=True)
    return jnp.where(first.astype(jnp.int32) & 1 == 1, 0 - vectors, vectors)
