"""Triangular systems, for batches that broadcast and may hold invalid systems."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import zero_from_primal

from policysample._core.arguments import as_float, as_square
from policysample._core.broadcasting import broadcast_like, where_rows
from policysample._core.checks import check
from policysample._core.dtypes import promote
from policysample._core.errors import public, value_error
from policysample._core.matrices import identity_like
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linalg.crossovers import quick_when_eager
from policysample._kernels.linalg.diagonal import diagonal
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.triangular import triangular_solve

_Pair = tuple[Array, Array]


@public
@quick_when_eager
def solve_triangular(l: ArrayLike, b: ArrayLike, *, transpose: bool = False) -> Array:  # noqa: E741
    """Solve the triangular system `l @ x = b`.

    Args:
        l: lower-triangular matrices, `[..., n, n]`. Only the lower triangle is read.
        b: vectors `[..., n]` if it has one axis, or one fewer than `l`, and otherwise matrices
            `[..., n, m]`. The batch axes broadcast with those of `l`, and a shared `l` is never
            copied. For a batch of vectors and one `l`, pass `l[None]`.
        transpose: whether to solve `l.mT @ x = b` instead.

    Returns:
        `x`, vectors or matrices as `b` is, in the common dtype of `l` and `b`. A column with no
        finite solution is NaN, with a zero gradient.

    Raises:
        ValueError: if the shape of `b` does not fit that of `l`.
    """
    return _validated(l, b, (bool(transpose),))


@public
@quick_when_eager
def cho_solve(l: ArrayLike, b: ArrayLike) -> Array:  # noqa: E741
    """Solve `a @ x = b`, given the Cholesky factor of `a`.

    Args:
        l: the factors `cholesky(a)`, `[..., n, n]`.
        b: vectors `[..., n]` or matrices `[..., n, m]`, as in `solve_triangular`.

    Returns:
        `x`, vectors or matrices as `b` is, in the common dtype of `l` and `b`. A column with no
        finite solution is NaN, with a zero gradient.

    Examples:
        >>> print(ps.linalg.cho_solve(ps.linalg.cholesky([[4, 2], [2, 10]]), [8, 22]))
        [1. 2.]
    """
    return _validated(l, b, (False, True))


def _validated(lower: ArrayLike, b: ArrayLike, transposes: tuple[bool, ...]) -> Array:
    lower, b = as_square("l", lower), as_float("b", b)
    are_vectors = b.ndim in (1, lower.ndim - 1)
    shape = (*b.shape, 1) if are_vectors else b.shape
    batches = zip(reversed(lower.shape[:-2]), reversed(shape[:-2]), strict=False)
    if shape[-2:-1] != lower.shape[-1:] or any(x != y and 1 not in (x, y) for x, y in batches):
        n = lower.shape[-1]
        raise value_error(
            f"for l of shape {lower.shape}, b must be vectors [..., {n}] with one axis "
            f"fewer than l, or matrices [..., {n}, m], with batch axes that broadcast; got "
            f"{b.shape}. For many vectors and one l, pass l[None]"
        )
    x = _solve(transposes, lower, b.reshape(shape)).astype(jnp.result_type(lower, b))
    return x[..., 0] if are_vectors else x


@functools.partial(jax.jit, static_argnums=0)
def _solve(transposes: tuple[bool, ...], lower: Array, b: Array) -> Array:
    """Solve for matrices `b`, once for each entry of `transposes`."""
    lower, b = promote(lower, b)
    batch = np.broadcast_shapes(lower.shape[:-2], b.shape[:-2])
    b = jnp.broadcast_to(b, batch + b.shape[-2:])
    if b.size == 0:
        return b
    # Batch axes that share one matrix become more columns of one system.
    sizes = (1,) * (b.ndim - lower.ndim) + lower.shape[:-2]
    shared = [axis for axis, size in enumerate(sizes) if size < batch[axis]]
    own = tuple(size for axis, size in enumerate(batch) if axis not in shared)
    places = range(len(own) + 1, b.ndim - 1)
    moved = jnp.moveaxis(b, shared, places)
    x = moved.reshape(*own, b.shape[-2], math.prod(moved.shape[len(own) + 1 :]))
    lower = lower.reshape(own + lower.shape[-2:])
    for transpose in transposes:
        x, invalid = _solve_where_finite(transpose, lower, broadcast_like(x, lower[..., :1]))
        x = jnp.where(invalid, jnp.nan, x)
    x = jnp.moveaxis(x.reshape(moved.shape), places, shared)
    check(
        "no finite solution: the matrix is singular, or an input is not finite",
        lambda: jnp.isnan(x).any((-2, -1)),
        place="at batch index",
    )
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve_where_finite(transpose: bool, lower: Array, b: Array) -> _Pair:
    """The solution, with zeros in its invalid columns, and a mask of those columns."""
    x = triangular_solve(lower, b, transpose=transpose)
    # Of all invalid inputs, only an infinite diagonal can leave the solution finite.
    invalid = ~(jnp.isfinite(x) & jnp.isfinite(diagonal(lower))[..., None]).all(-2, keepdims=True)
    return jnp.where(invalid, 0, x), invalid


@_solve_where_finite.defjvp
def _solve_where_finite_jvp(
    transpose: bool, primals: _Pair, tangents: _Pair
) -> tuple[_Pair, _Pair]:
    (lower, b), (lower_dot, b_dot) = primals, tangents
    x, invalid = _solve_where_finite(transpose, lower, b)
    singular = ~jnp.isfinite(jnp.tril(lower)).all((-2, -1)) | (diagonal(lower) == 0).any(-1)
    lower_dot = jnp.tril(lower_dot)
    change = jnp.where(invalid, 0, b_dot - matmul(lower_dot.mT if transpose else lower_dot, x))
    x_dot = triangular_solve(
        where_rows(singular, identity_like(lower), lower), change, transpose=transpose
    )
    return (x, invalid), (x_dot, zero_from_primal(invalid))
