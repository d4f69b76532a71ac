"""The factor through LAPACK or cuSOLVER, and its VJP from whole-matrix operations."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import lower_half, symmetrize, where_rows
from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array
from policysample._kernels.cholesky.entries import Cholesky, is_valid_pivot
from policysample._kernels.linalg.batches import call_library, if_any, trsm
from policysample._kernels.linalg.invalid import is_invalid, placeholder_gradient, reaches_loss
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.triangles import diagonal, fold_unless_mirrored, is_mirrored
from policysample._kernels.solve import triangular_inverse


def cholesky(a: Array) -> Cholesky:
    # On explicit mesh axes, jax 0.10.2 cannot lower this call.
    potrf = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    lower = partitioned_by_xla(lambda a: call_library(potrf, a), a, out_specs=spec_of(a))
    # Some LAPACKs pass a NaN or infinite pivot without a word.
    roots = diagonal(lower)
    invalid = ~jnp.isfinite(roots).all(-1)
    return Cholesky(
        where_rows(invalid, jnp.nan, lower),
        jnp.where(invalid, jnp.nan, 2 * jnp.log(roots).sum(-1)),
        jnp.where(invalid, _search_for_the_pivot(a, invalid), -1),
        is_mirrored(a).astype(jnp.int32),
    )


def _search_for_the_pivot(a: Array, invalid: Array) -> Array:
    """Eliminate until every invalid matrix has failed: JAX drops the pivot that LAPACK reports."""

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        j, rest, searching, passed = state
        column = lax.dynamic_index_in_dim(rest, j, -1, keepdims=False)
        pivot = lax.dynamic_index_in_dim(column, j, -1)
        searching &= is_valid_pivot(pivot)[..., 0]
        column /= jnp.sqrt(pivot)
        rest -= column[..., :, None] * column[..., None, :]
        return j + 1, rest, searching, passed + searching.astype(jnp.int32)

    def unfinished(state: tuple[Array, ...]) -> Array:
        j, _, searching, _ = state
        return (j < a.shape[-1] - 1) & searching.any()

    start: tuple[Array, ...] = (jnp.int32(0), a, invalid, jnp.zeros_like(invalid, jnp.int32))
    return lax.while_loop(unfinished, eliminate, start)[-1]


def marked_vjp(symmetric_vjp: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """An implementation of `cholesky_vjp`, from the symmetric gradient at a valid factor."""

    def mark(gradient: Array, cotangent: Array, invalid: Array, mirrored: Array) -> Array:
        used = reaches_loss(jnp.tril(cotangent)).any((-2, -1), keepdims=True)
        placeholder = placeholder_gradient(used, gradient.dtype)
        return where_rows(invalid, placeholder, fold_unless_mirrored(mirrored, gradient))

    def vjp(lower: Array, cotangent: Array, mirrored: Array) -> Array:
        invalid, mirrored = is_invalid(lower), mirrored != 0
        gradient = symmetric_vjp(lower, cotangent)
        return if_any(invalid | ~mirrored, mark, gradient, cotangent, invalid, mirrored)

    return vjp


def symmetric_vjp(lower: Array, cotangent: Array) -> Array:
    """The symmetric part of `L^-T lower_half(L^T cotangent) L^-1`."""
    inverse = triangular_inverse(lower)
    return symmetrize(
        matmul(inverse.mT, lower_half(matmul(lower.mT, jnp.tril(cotangent))), inverse)
    )


vjp_by_inverse = marked_vjp(symmetric_vjp)


@marked_vjp
def vjp_by_solves(lower: Array, cotangent: Array) -> Array:
    """`symmetric_vjp` with no inverse. Its second solve takes the first's layout."""
    half = trsm(lower, lower_half(matmul(lower.mT, jnp.tril(cotangent))), transpose_a=True)
    return symmetrize(trsm(lower, half, left_side=False))
