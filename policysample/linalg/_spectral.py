"""Eigenvalues, eigenvectors and square roots of symmetric matrices, with their derivatives."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._core.arguments import as_square
from policysample._core.arithmetic import is_positive
from policysample._core.autodiff import is_used, with_transpose
from policysample._core.broadcasting import where_rows
from policysample._core.checks import check
from policysample._core.dtypes import upcast
from policysample._core.errors import named, public
from policysample._core.matrices import identity_like, symmetrize
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linalg.crossovers import quick_when_eager
from policysample._kernels.linalg.diagonal import diagonal
from policysample._kernels.linalg.eigh import Eigh, symmetric_eigh
from policysample._kernels.linalg.matmul import matmul

_Pair = tuple[Array, Array]
_Root = tuple[Array, Eigh]


@public
@quick_when_eager
def eigh(a: ArrayLike) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of symmetric matrices.

    Each eigenvector's sign makes its entry of largest magnitude positive. If several entries are
    within 0.01% of the largest, the first of them decides.

    Eigenvalues that differ only by rounding count as repeated. A loss of the eigenvalues alone has
    its right gradient there, and so has one of the space that their eigenvectors span. A loss of
    both, such as `V @ diag(f(w)) @ V.mT`, gets NaN: use `funm`. In forward mode, those eigenvectors
    get NaN along any direction that splits them.

    Args:
        a: matrices, `[..., n, n]`, which are symmetrized as `(a + a.mT) / 2`.

    Returns:
        The eigenvalues in ascending order, `[..., n]`, and the eigenvectors as columns,
        `[..., n, n]`, both in the dtype of `a`. A matrix that is not finite gives NaN, with a zero
        gradient.

    Examples:
        >>> values, vectors = ps.linalg.eigh([[2, 1], [1, 2]])
        >>> print(values.round(), jnp.sign(vectors[:, 0]))
        [1. 3.] [ 1. -1.]
    """
    return _checked_eigh(as_square("a", a))


@public
@quick_when_eager
def sqrtm(a: ArrayLike) -> Array:
    """The symmetric square root of positive semi-definite matrices.

    Derivatives of every order are correct at repeated eigenvalues. Within the null space of a
    singular matrix the derivative does not exist, and is taken as zero. An eigenvalue that rounding
    the matrix's entries could have produced counts as zero.

    Args:
        a: matrices, `[..., n, n]`, which are symmetrized as `(a + a.mT) / 2`.

    Returns:
        The square roots, `[..., n, n]`, in the dtype of `a`. A matrix that is not finite and
        positive semi-definite gives NaN, with a zero gradient.
    """
    return _checked_sqrtm(as_square("a", a))


def _rounding_error(values: Array) -> Array:
    """How far rounding may have moved any of these eigenvalues, as `[..., 1]`."""
    return _rounding_share(values) * jnp.maximum(-values[..., :1], values[..., -1:])


def _rounding_share(x: Array) -> float:
    return 8 * math.sqrt(x.shape[-1]) * float(jnp.finfo(x.dtype).eps)


def _reciprocal(x: Array, exists: Array) -> Array:
    exists &= is_positive(jnp.abs(x))
    return jnp.where(exists, 1 / jnp.where(exists, x, 1), 0)


@jax.jit
def _checked_eigh(a: Array) -> tuple[Array, Array]:
    values, vectors, invalid = _eigh(symmetrize(upcast(a)))
    check("the matrix holds NaN or inf", lambda: invalid, place="at batch index")
    values, vectors = (where_rows(invalid, jnp.nan, x).astype(a.dtype) for x in (values, vectors))
    return values, vectors


@jax.custom_jvp
def _eigh(a: Array) -> Eigh:
    return symmetric_eigh(a)


@_eigh.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Eigh, Eigh]:
    values, vectors, invalid = result = _eigh(*primals)
    change = matmul(vectors.mT, where_rows(invalid, 0, *tangents), vectors)
    gaps = values[..., None, :] - values[..., :, None]
    apart = jnp.abs(gaps) > _rounding_error(values)[..., None]
    tied = ~apart & (identity_like(gaps) == 0)
    turn = change * jnp.where(tied, 1, _reciprocal(gaps, apart))
    turn, probe = _marked_where_tied(tied, turn, change)
    # This adds nothing, but its transpose sends `0 * NaN` to the probe if the loss reads the
    # eigenvalues at all. Their cotangent could not show that, since it may well be zero.
    values_dot = diagonal(change) + jnp.where(False, jnp.nan * diagonal(probe), 0)
    return result, Eigh(values_dot, matmul(vectors, turn), zero_from_primal(invalid))


def _marked_where_tied(tied: Array, turn: Array, change: Array) -> tuple[Array, ...]:
    """The eigenvectors' rotation, which between tied ones is 0 or NaN, and a probe of zeros."""

    def marked(turn: Array, probe: Array, wrong: Array, cause: str) -> _Pair:
        with named("linalg.eigh"):
            check(
                f"{cause}, so its derivative is NaN; for V @ diag(f(w)) @ V.mT, use linalg.funm",
                lambda: (tied & wrong).any((-2, -1)),
                place="at batch index",
            )
        stand_in = jnp.where(wrong, jnp.nan, jnp.zeros_like(turn))
        return jnp.where(tied, stand_in, turn), jnp.zeros_like(probe)

    def forward(turn: Array, change: Array) -> _Pair:
        splits = jnp.abs(turn) > _rounding_share(turn) * jnp.abs(change).max(
            (-2, -1), keepdims=True, initial=0
        )
        return marked(turn, change, splits, "the direction splits a repeated eigenvalue")

    def backward(turn: Array, probe: Array) -> _Pair:
        wrong = is_used(turn).any(-2, keepdims=True) & jnp.isnan(diagonal(probe))[..., None, :]
        cause = "the loss uses the eigenvalues, and the eigenvectors of a repeated one"
        return marked(turn, probe, wrong, cause)

    return with_transpose(forward, backward, turn, change)


@jax.jit
def _checked_sqrtm(a: Array) -> Array:
    root, (_, _, invalid) = _sqrtm(symmetrize(upcast(a)))
    problem = "the matrix is not finite and positive semi-definite"
    check(problem, lambda: invalid, place="at batch index")
    return where_rows(invalid, jnp.nan, root).astype(a.dtype)


@jax.custom_jvp
def _sqrtm(a: Array) -> _Root:
    """The square root, and its eigendecomposition, which gets no derivative."""
    values, vectors, invalid = symmetric_eigh(a)
    invalid |= (values < -_rounding_error(values)).any(-1)
    roots = jnp.sqrt(jnp.where(_is_null(a, vectors), 0, jnp.maximum(values, 0)))
    root = symmetrize(matmul(vectors * roots[..., None, :], vectors.mT))
    return root, Eigh(roots, vectors, invalid)


def _is_null(a: Array, vectors: Array) -> Array:
    """Whether `v @ a @ v` is lost in the rounding of its own terms, for each eigenvector `v`.

    A comparison with the largest eigenvalue would also drop the exact small ones of a matrix whose
    dimensions have different scales.
    """
    # Both sides carry this factor, so that neither can overflow.
    shrunk = vectors / a.shape[-1]
    quotients = (shrunk * matmul(a, vectors)).sum(-2)
    sizes = (shrunk * vectors * diagonal(a)[..., None]).sum(-2)
    return quotients <= 2 * math.sqrt(a.shape[-1]) * float(jnp.finfo(a.dtype).eps) * sizes


@_sqrtm.defjvp
def _sqrtm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Root, _Root]:
    """Solve `root @ x + x @ root = tangent`, which never divides by a gap between eigenvalues."""
    root, decomposition = _sqrtm(*primals)
    roots, vectors, invalid = decomposition
    sums = roots[..., None, :] + roots[..., :, None]
    exists = sums > _rounding_error(roots)[..., None]

    def solve(_: object, change: Array) -> Array:
        scaled = matmul(vectors.mT, change, vectors) * _reciprocal(sums, exists)
        return matmul(vectors, scaled, vectors.mT)

    # JAX differentiates the equation, not `solve`, so no order needs the eigenvectors' derivatives.
    root_dot = lax.custom_linear_solve(
        lambda x: matmul(root, x) + matmul(x, root),
        where_rows(invalid, 0, *tangents),
        solve,
        symmetric=True,
    )
    return (root, decomposition), (root_dot, jax.tree.map(zero_from_primal, decomposition))
