"""The factor and its VJP over a matrix's entries, for XLA on a GPU and for the Mosaic kernels."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array
from policysample._kernels.linalg.entries import (
    Entries,
    Matrix,
    any_of,
    entries_of,
    in_lower,
    is_finite,
    lower_entries,
    stacked,
)
from policysample._kernels.linalg.invalid import placeholder_gradient, reaches_loss
from policysample._kernels.linalg.triangles import gradient_entry, mirrored_and_general
from policysample._kernels.xla.unrolling import pairwise


class Cholesky(NamedTuple):
    """`lower` and `logdet` are NaN if a pivot fails. XLA drops whichever fields are not used."""

    lower: Array
    logdet: Array
    failed_pivot: Array  # Or -1.
    mirrored: Array  # 1 if the upper triangle mirrors the lower. A kernel cannot store booleans.


def is_valid_pivot(pivot: Array) -> Array:
    return (pivot > 0) & (pivot < jnp.inf)


def first_failed(pivots: Sequence[Array]) -> Array:
    """The index of the first pivot, or of its root, that is not positive and finite; or -1."""
    failed = jnp.int32(-1)
    for j in reversed(range(len(pivots))):
        failed = jnp.where(is_valid_pivot(pivots[j]), failed, j)
    return failed


def any_failed(roots: Sequence[Array]) -> Array:
    """Whether a pivot failed, which leaves the factor's diagonal not finite."""
    return ~is_finite(pairwise(lax.add, roots))


def logdet_from(roots: Sequence[Array]) -> Array:
    logdet = 2 * pairwise(lax.add, [jnp.log(root) for root in roots])
    return jnp.where(is_finite(logdet), logdet, jnp.nan)


def factor(a: Matrix, n: int) -> tuple[Matrix, Array, Array]:
    """The factor, the log-determinant and the failed pivot."""
    lower = lower_entries(a, n)
    for j in range(n):
        for i, k in itertools.product(range(j, n), range(j)):
            lower[i, j] = lax.sub(lower[i, j], lax.mul(lower[i, k], lower[j, k]))
        root = lax.sqrt(lower[j, j])
        lower |= {(i, j): lax.div(lower[i, j], root) for i in range(j, n)}
    roots = [lower[j, j] for j in range(n)]
    invalid = any_failed(roots)

    def entry(i: int, j: int) -> Array:
        return jnp.where(invalid, jnp.nan, lower.get((i, j), jnp.zeros((), root.dtype)))

    return entry, logdet_from(roots), first_failed(roots)


@jax.jit
def cholesky(a: Array) -> Cholesky:
    matrix, n = entries_of(a), a.shape[-1]
    lower, logdet, failed_pivot = factor(matrix, n)
    mirrored = mirrored_and_general(matrix, n)[0].astype(jnp.int32)
    return Cholesky(stacked(lower, n), logdet, failed_pivot, mirrored)


def vjp(
    lower: Matrix,
    cotangent: Matrix,
    mirrored: Array,
    n: int,
    materialized: Callable[[Array], Array],
) -> Matrix:
    """Undo the factorization from its last column, in `n**3 / 3` products.

    Column `j` of the symmetric gradient `G` solves `G @ L = cotangent / 2` on and below the
    diagonal, and needs only the later columns.
    """
    gradient: Entries = {}
    used = jnp.bool_(False)
    for j in reversed(range(n)):
        column, weights = ({i: x(i, j) for i in range(j, n)} for x in (lower, cotangent))
        used = materialized(used | any_of(map(reaches_loss, weights.values())))
        for i in reversed(range(j, n)):
            rest = 0.5 * weights[i]
            for k in range(j + 1, n):
                rest = lax.sub(rest, lax.mul(gradient[in_lower(i, k)], column[k]))
            gradient[i, j] = lax.div(rest, column[j])
    invalid, placeholder = jnp.isnan(column[0]), placeholder_gradient(used, rest.dtype)

    def entry(i: int, j: int) -> Array:
        valid = gradient_entry(mirrored, gradient[in_lower(i, j)], i - j)
        return jnp.where(invalid, placeholder, valid)

    return entry
