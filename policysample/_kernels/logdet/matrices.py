"""The log-determinant and the inverse of whole matrices: by elimination, or from the factor."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along, mirror_lower
from policysample._core.types import Array
from policysample._kernels.cholesky import cholesky_factor
from policysample._kernels.cholesky.entries import Cholesky, first_failed, is_valid_pivot
from policysample._kernels.dispatch import barrier
from policysample._kernels.linalg.batches import (
    TILE,
    batch_last,
    if_any,
    in_tiles,
    with_vmap_as_batch,
)
from policysample._kernels.linalg.entries import entries_of, is_finite
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.sizes import batch_size
from policysample._kernels.linalg.triangles import (
    is_general,
    is_mirrored,
    is_mirrored_with_batch_last,
    mirrored_and_general,
)
from policysample._kernels.logdet.entries import Logdet, marked_gradient, marked_value
from policysample._kernels.solve import linear_solve, triangular_inverse

# A CPU vectorizes a loop over a batch or a row of these lengths, and not over a shorter one.
_LONG_BATCH, _LONG_ROW = 48, 32


def by_the_adjugate(a: Array) -> Logdet:
    """For 2 x 2. It works with the determinant's root, since the determinant may overflow."""
    entry = entries_of(a)
    first, mixed, second = entry(0, 0), entry(1, 0), entry(1, 1)
    root = jnp.sqrt(first)
    root *= jnp.sqrt(second - (mixed / root) ** 2)
    mirrored, general = mirrored_and_general(entry, 2)
    # One pass stores all three: the root's sign says whether the matrix is mirrored.
    signed = barrier(jnp.where(general, jnp.nan, jnp.where(mirrored, root, -root)))
    value = jnp.where(is_finite(log := 2 * jnp.log(jnp.abs(signed))), log, jnp.nan)
    _, failure = marked_value(value, first_failed([first, root]), general)

    # A CPU vectorizes these selects along a flat row, and neither a stack nor two short axes.
    index, scale = indices_along(lax.collapse(a, -2), -1), (1 / signed)[..., None]
    adjugate = jnp.where(index == 3, first[..., None], -mixed[..., None])
    inverse = jnp.where(index == 0, second[..., None], adjugate) * scale * scale

    def mark(inverse: Array, value: Array, signed: Array) -> Array:
        matrices = inverse.reshape(*value.shape, 2, 2)
        return marked_gradient(matrices, value, signed > 0).reshape(inverse.shape)

    is_unusual = ~((signed > 0) & (signed < jnp.inf))
    return Logdet(value, failure, if_any(is_unusual, mark, inverse, value, signed).reshape(a.shape))


@with_vmap_as_batch
def by_sweeping(a: Array) -> Logdet:
    value, failed_pivot, mirrored, inverse = in_tiles(_sweep_tile, TILE, a)
    value, failure = marked_value(value, failed_pivot, is_general(a, mirrored))
    return Logdet(
        value,
        failure,
        if_any(jnp.isnan(value) | ~mirrored, marked_gradient, inverse, value, mirrored),
    )


def _sweep_tile(a: Array) -> tuple[Array, Array, Array, Array]:
    """The log-determinant, the failed pivot, whether `a` is mirrored, and the inverse."""
    n = a.shape[-1]
    if batch_size(a) >= _LONG_BATCH:
        moved = batch_last(a)
        mirrored = is_mirrored_with_batch_last(moved)
        pivots, negated = _eliminate(moved, n, 0)
    else:
        spare = _LONG_ROW - n if _LONG_ROW / 2 < n < _LONG_ROW else 0
        padded = barrier(jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, spare)] * 2))
        mirrored = is_mirrored(a)
        pivots, negated = _eliminate(padded, n, a.ndim - 2)
    passed = jnp.where(is_valid_pivot(pivots), n, indices_along(pivots, 0)).min(0)
    failed_pivot = jnp.where(passed < n, passed, -1)
    return jnp.log(pivots).sum(0), failed_pivot, mirrored, 0 - negated[..., :n, :n]


def _eliminate(a: Array, steps: int, rows: int) -> tuple[Array, Array]:
    """The pivots `[steps, ...]` and minus the inverse. `rows` is the axis that `a` has rows on."""
    axes = rows, rows + 1
    index = jnp.arange(a.shape[rows], dtype=jnp.int32)
    i, j = (jnp.expand_dims(index, [k for k in range(a.ndim) if k != axis]) for axis in axes)

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(rest, k, rows)
        pivot = lax.dynamic_index_in_dim(row, k, rows + 1)
        root = barrier(jnp.sqrt(pivot))
        row = barrier(jnp.where(j == k, -1, row) / root)
        rest = jnp.where((i == k) | (j == k), 0, rest) - row * row.swapaxes(*axes)
        return barrier(rest), pivot.squeeze(axes)

    negated, pivots = lax.scan(eliminate, jnp.where(i >= j, a, a.swapaxes(*axes)), index[:steps])
    return pivots, jnp.moveaxis(negated, axes, (-2, -1))


def logdet(a: Array) -> tuple[Array, Array]:
    return _value(a, cholesky_factor(a))


def by_a_product(a: Array) -> Logdet:
    return _with_gradient(a, lambda _, inverse: matmul(inverse.mT, inverse))


def by_two_solves(a: Array) -> Logdet:
    return _with_gradient(a, lambda lower, inverse: linear_solve(lower, inverse, True))


def _value(a: Array, factor: Cholesky) -> tuple[Array, Array]:
    return marked_value(factor.logdet, factor.failed_pivot, is_general(a, factor.mirrored != 0))


def _with_gradient(a: Array, invert: Callable[[Array, Array], Array]) -> Logdet:
    factor = cholesky_factor(a)
    inverse = mirror_lower(invert(factor.lower, triangular_inverse(factor.lower)))
    value, failure = _value(a, factor)
    return Logdet(value, failure, marked_gradient(inverse, value, factor.mirrored != 0))
