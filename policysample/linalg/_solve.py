"""Triangular systems, for batches that broadcast and may hold invalid systems."""

import functools
import math

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_float, as_square
from policysample._core.arrays import broadcast_like, promote
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linalg.invalid import argument_tangent, result_tangent, upcast_argument
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.sizes import quick_when_eager
from policysample._kernels.linalg.triangles import has_only_upper
from policysample._kernels.solve import linear_solve, solve

_Pair = tuple[Array, Array]


@public
@quick_when_eager
def solve_triangular(l: ArrayLike, b: ArrayLike, *, transpose: bool = False) -> Array:  # noqa: E741
    """Solve the triangular system `l @ x = b`.

    Args:
        l: lower-triangular matrices, `[..., n, n]`. Entries above the diagonal are ignored, unless
            there are none below it: that is an upper factor, and gives NaN.
        b: vectors `[..., n]` if it has one axis, or one fewer than `l`, and otherwise matrices
            `[..., n, m]`. The batch axes broadcast with those of `l`, and a shared `l` is never
            copied. For a batch of vectors and one `l`, pass `l[None]`.
        transpose: whether to solve `l.mT @ x = b` instead.

    Returns:
        `x`, vectors or matrices as `b` is, in the common dtype of `l` and `b`. A column with no
        finite solution is NaN.

    Raises:
        ValueError: if the shape of `b` does not fit that of `l`.
    """
    return _validated(l, b, (bool(transpose),))


@public
@quick_when_eager
def cho_solve(l: ArrayLike, b: ArrayLike) -> Array:  # noqa: E741
    """Solve `a @ x = b`, given the Cholesky factor of `a`.

    Args:
        l: the factors `cholesky(a)`, `[..., n, n]`. An upper factor, as SciPy's default, gives NaN.
        b: vectors `[..., n]` or matrices `[..., n, m]`, as in `solve_triangular`.

    Returns:
        `x`, vectors or matrices as `b` is, in the common dtype of `l` and `b`. A column with no
        finite solution is NaN.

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
    lower, b = promote(upcast_argument(lower), upcast_argument(b))
    batch = jnp.broadcast_shapes(lower.shape[:-2], b.shape[:-2])
    b = jnp.broadcast_to(b, batch + b.shape[-2:])
    if b.size == 0:
        return b
    check(
        "l is upper triangular, where a lower factor is expected; pass its transpose",
        lambda: has_only_upper(lower),
        place="at batch index",
    )
    # Batch axes that share one matrix become more columns of one system.
    sizes = (1,) * (b.ndim - lower.ndim) + lower.shape[:-2]
    shared = [axis for axis, size in enumerate(sizes) if size != batch[axis]]
    own = tuple(size for axis, size in enumerate(batch) if axis not in shared)
    places = range(len(own) + 1, b.ndim - 1)
    moved = jnp.moveaxis(b, shared, places)
    x = moved.reshape(*own, b.shape[-2], math.prod(moved.shape[len(own) + 1 :]))
    lower = lower.reshape(own + lower.shape[-2:])
    x = _differentiable_solve(transposes, True, *_sharded_alike(lower, x))
    x = jnp.moveaxis(x.reshape(moved.shape), places, shared)
    check(
        "no finite solution: the matrix is singular, or an input is not finite",
        lambda: jnp.isnan(x).any((-2, -1)),
        place="at batch index",
    )
    return x


def _sharded_alike(lower: Array, b: Array) -> _Pair:
    column = b.sum(-1, keepdims=True)  # Only its type counts. Sharded columns cannot be sliced.
    return broadcast_like(lower, column), broadcast_like(b, lower[..., :1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable_solve(
    transposes: tuple[bool, ...], marked: bool, lower: Array, b: Array
) -> Array:
    return solve(lower, b, transposes=transposes, marked=marked)


@_differentiable_solve.defjvp
def _solve_jvp(transposes: tuple[bool, ...], _: bool, primals: _Pair, tangents: _Pair) -> _Pair:
    (lower, x), (lower_dot, x_dot) = primals, map(argument_tangent, tangents)
    lower_dot, solutions = jnp.tril(lower_dot), []
    for step, transpose in enumerate(transposes, 1):
        # Whatever makes one solve invalid makes the last so, and only that one is marked.
        x = _differentiable_solve((transpose,), step == len(transposes), lower, x)
        solutions.append(x)
    invalid = jnp.isnan(x[..., :1, :])
    for transpose, solution in zip(transposes, solutions, strict=True):
        change = matmul(lower_dot.mT if transpose else lower_dot, jnp.where(invalid, 1, -solution))
        x_dot = linear_solve(lower, x_dot + change, transpose, skipped=invalid)
    return x, result_tangent(invalid, x_dot, (-2,))
