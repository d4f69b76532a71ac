"""The log-determinant over a matrix's entries, for XLA on a GPU and for the Mosaic kernels."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import where_rows
from policysample._core.types import Array
from policysample._kernels.cholesky.entries import factor, first_failed, is_valid_pivot
from policysample._kernels.dispatch import barrier
from policysample._kernels.linalg.entries import (
    Entries,
    Matrix,
    entries_of,
    in_lower,
    lower_entries,
    stacked,
)
from policysample._kernels.linalg.invalid import used_nan
from policysample._kernels.linalg.triangles import (
    fold_unless_mirrored,
    gradient_entry,
    mirrored_and_general,
)
from policysample._kernels.xla.backend import materialize

# The `failure` of a matrix whose upper triangle is neither zero nor mirrored.
NOT_SYMMETRIC = -2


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


_State = tuple[Entries, Array, Array]


def _eliminate(n: int, step: Array, state: _State) -> _State:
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
    """The fields of `Logdet`, by the arithmetic of `matrices.by_sweeping`."""
    # A kernel's loop must start with the layout that it keeps, and a constant has none.
    start = lower_entries(a, n), 0 * a(0, 0), first_failed([a(0, 0)])
    rest, total, failed_pivot = lax.fori_loop(
        0, n, functools.partial(_eliminate, n), start, unroll=unroll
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
def logdet(a: Array) -> tuple[Array, Array]:
    matrix, n = entries_of(a), a.shape[-1]
    return marked_value(*factor(matrix, n)[1:], mirrored_and_general(matrix, n)[1])


@jax.jit
def with_gradient(a: Array) -> Logdet:
    matrix, n = entries_of(a), a.shape[-1]
    logdet, failure, gradient = sweep(matrix, n, *mirrored_and_general(matrix, n), unroll=True)
    return Logdet(logdet, failure, stacked(gradient, n))
