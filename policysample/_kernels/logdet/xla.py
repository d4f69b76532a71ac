"""The log-determinant and the inverse: by elimination, or from the Cholesky factor.

The arithmetic on a matrix's entries serves XLA on a GPU and the Mosaic kernels.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along, mirror_lower, where_rows
from policysample._core.types import Array
from policysample._kernels.cholesky import cholesky_factor
from policysample._kernels.cholesky.entries import Cholesky, factor, first_failed, is_valid_pivot
from policysample._kernels.dispatch import barrier
from policysample._kernels.linalg.batches import (
    TILE,
    batch_last,
    if_any,
    in_tiles,
    with_vmap_as_batch,
)
from policysample._kernels.linalg.entries import (
    Entries,
    Matrix,
    entries_of,
    in_lower,
    is_finite,
    lower_entries,
    stacked,
)
from policysample._kernels.linalg.invalid import used_nan
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.sizes import batch_size
from policysample._kernels.linalg.triangles import (
    fold_unless_mirrored,
    gradient_entry,
    is_general,
    is_mirrored,
    is_mirrored_with_batch_last,
    mirrored_and_general,
)
from policysample._kernels.solve import linear_solve, triangular_inverse
from policysample._kernels.xla.backend import materialize

# The `failure` of a matrix whose upper triangle is neither zero nor mirrored.
NOT_SYMMETRIC = -2
# A CPU vectorizes a loop over a batch or a row of these lengths, and not over a shorter one.
_LONG_BATCH, _LONG_ROW = 48, 32

_State = tuple[Entries, Array, Array]


class Logdet(NamedTuple):
    """`value` is NaN for an invalid matrix, and `gradient` is `used_nan`."""

    value: Array
    failure: Array  # The first failed pivot, `NOT_SYMMETRIC`, or -1.
    gradient: Array


def marked_value(value: Array, failed_pivot: Array, general: Array) -> tuple[Array, Array]:
    """The value and the failure, given a value that is not finite after a failed pivot."""
    valid = ~general & (jnp.abs(value) < jnp.inf)
    failure = jnp.where(general & (failed_pivot < 0), NOT_SYMMETRIC, failed_pivot)
    return jnp.where(valid, value, jnp.nan), failure


def marked_gradient(inverse: Array, value: Array, mirrored: Array) -> Array:
    """The gradient, from the symmetric inverse and the value that `marked_value` gave."""
    invalid, mirrored = materialize((jnp.isnan(value), mirrored))
    return where_rows(invalid, used_nan(value.dtype), fold_unless_mirrored(mirrored, inverse))


def _pivot_on_the_first(n: int, step: Array, state: _State) -> _State:
    """Pivot on the first entry, and move it to the end. So every step has the same code."""
    rest, logdet, failed_pivot = state
    pivot = rest[0, 0]
    root = lax.sqrt(pivot)
    row = [*(lax.div(rest[j, 0], root) for j in range(1, n)), -1 / root]
    products = {(i, j): lax.mul(row[i], row[j]) for i, j in rest}
    rest = {
        (i, j): lax.sub(rest[i + 1, j + 1], x) if i < n - 1 else lax.neg(x)
        for (i, j), x in products.items()
    }
    failed_pivot = jnp.where(
        (failed_pivot < 0) & ~is_valid_pivot(pivot), jnp.int32(step), failed_pivot
    )
    return rest, logdet + jnp.log(pivot), failed_pivot


def sweep(
    a: Matrix, n: int, mirrored: Array, general: Array, *, unroll: bool
) -> tuple[Array, Array, Matrix]:
    """The fields of `Logdet`, by the arithmetic of `by_sweeping`."""
    # A kernel's loop must start with the layout that it keeps, and a constant has none.
    start = lower_entries(a, n), 0 * a(0, 0), first_failed([a(0, 0)])
    rest, total, failed_pivot = lax.fori_loop(
        0, n, functools.partial(_pivot_on_the_first, n), start, unroll=unroll
    )
    logdet, failure = marked_value(total, failed_pivot, general)
    if unroll:
        # XLA would compute each entry for both triangles, and a GPU may round the two apart.
        rest = barrier(rest)
    invalid, marker = jnp.isnan(logdet), used_nan(logdet.dtype)

    def gradient(i: int, j: int) -> Array:
        valid = gradient_entry(mirrored, 0 - rest[in_lower(i, j)], i - j)
        return jnp.where(invalid, marker, valid)

    return logdet, failure, gradient


@jax.jit
def from_entries(a: Array) -> tuple[Array, Array]:
    matrix, n = entries_of(a), a.shape[-1]
    return marked_value(*factor(matrix, n)[1:], mirrored_and_general(matrix, n)[1])


@jax.jit
def by_entries(a: Array) -> Logdet:
    matrix, n = entries_of(a), a.shape[-1]
    logdet, failure, gradient = sweep(matrix, n, *mirrored_and_general(matrix, n), unroll=True)
    return Logdet(logdet, failure, stacked(gradient, n))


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
    gradient = if_any(jnp.isnan(value) | ~mirrored, marked_gradient, inverse, value, mirrored)
    return Logdet(value, failure, gradient)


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


def from_the_factor(a: Array) -> tuple[Array, Array]:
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
