"""Eigenvalues, eigenvectors and square roots of symmetric matrices, with their derivatives."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_square
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import identity_like, indices_along, symmetrize, where_rows
from policysample._core.autodiff import is_used, with_transpose
from policysample._core.checks import check
from policysample._core.errors import named, public
from policysample._core.types import Array, ArrayLike
from policysample._kernels.eigh import symmetric_eigh
from policysample._kernels.linalg.invalid import (
    argument_tangent,
    is_invalid,
    result_tangent,
    upcast_argument,
    with_placeholder,
)
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.triangles import diagonal

_Pair = tuple[Array, Array]
_Root = tuple[Array, Array, Array]


@public
def eigh(a: ArrayLike) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of symmetric matrices.

    Each eigenvector's sign makes its entry of largest magnitude positive. If several entries are
    within 0.01% of the largest, the first of them decides.

    A derivative is right or NaN. At eigenvalues that differ only by rounding, a loss of the
    eigenvalues alone has its gradient, and so has one of the space that their eigenvectors span.
    For `V @ diag(f(w)) @ V.mT`, use `funm`.

    Args:
        a: matrices, `[..., n, n]`, which are symmetrized as `(a + a.mT) / 2`.

    Returns:
        The eigenvalues in ascending order, `[..., n]`, and the eigenvectors as columns,
        `[..., n, n]`, both in the dtype of `a`. A matrix that is not finite gives NaN.

    Examples:
        >>> values, vectors = ps.linalg.eigh([[2, 1], [1, 2]])
        >>> print(values.round(), jnp.sign(vectors[:, 0]))
        [1. 3.] [ 1. -1.]
    """
    return _checked_eigh(as_square("a", a))


@public
def sqrtm(a: ArrayLike) -> Array:
    """The symmetric square root of positive semi-definite matrices.

    Derivatives of every order are correct at repeated eigenvalues. Within the null space of a
    singular matrix the derivative does not exist, and is taken as zero. An eigenvalue that rounding
    the matrix's entries could have produced counts as zero.

    Args:
        a: matrices, `[..., n, n]`, which are symmetrized as `(a + a.mT) / 2`.

    Returns:
        The square roots, `[..., n, n]`, in the dtype of `a`. A matrix that is not finite and
        positive semi-definite gives NaN.
    """
    return _checked_sqrtm(as_square("a", a))


def _relative_error(x: Array) -> float:
    return 8 * math.sqrt(x.shape[-1]) * float(jnp.finfo(x.dtype).eps)


def _largest_error(values: Array) -> Array:
    """How far rounding may have moved any of these eigenvalues, as `[..., 1]`."""
    return _relative_error(values) * jnp.maximum(-values[..., :1], values[..., -1:])


def _quadratic_forms(a: Array, vectors: Array) -> Array:
    """`v @ a @ v / n` for each column `v`. The division keeps it from overflowing."""
    return (vectors * matmul(a, vectors / a.shape[-1])).sum(-2)


def _eigenvalue_errors(a: Array, values: Array, vectors: Array) -> Array:
    """How far each eigenvalue may be off: by the rounding of its own terms, and by its residual."""
    n = a.shape[-1]
    rounding = _relative_error(a) * _quadratic_forms(jnp.abs(a), jnp.abs(vectors))
    return n * (rounding + 2 * jnp.abs(_quadratic_forms(a, vectors) - values / n))


@jax.custom_jvp
def _reciprocal(x: Array) -> Array:
    """`1 / x`, or 0 at 0. JAX's own derivative would square `x`, which may overflow."""
    exists = is_positive(jnp.abs(x))
    return jnp.where(exists, 1 / jnp.where(exists, x, 1), 0)


_reciprocal.defjvps(lambda tangent, reciprocal, _: -(tangent * reciprocal) * reciprocal)


def _pairs(x: Array) -> _Pair:
    return x[..., :, None], x[..., None, :]


@jax.jit
def _checked_eigh(a: Array) -> tuple[Array, Array]:
    values, vectors = _eigh(float(jnp.finfo(a.dtype).eps), upcast_argument(a))
    check("the matrix holds NaN or inf", lambda: is_invalid(vectors), place="at batch index")
    return values.astype(a.dtype), vectors.astype(a.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eigh(eps: float, a: Array) -> _Pair:
    """`eps` is that of the dtype in which the results and their cotangents are held."""
    return symmetric_eigh(a)


@_eigh.defjvp
def _eigh_jvp(eps: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Pair, _Pair]:
    values, vectors = result = _eigh(eps, *primals)
    vectors, invalid = with_placeholder(vectors)
    values = where_rows(invalid, indices_along(values, -1).astype(values.dtype), values)
    tangent = symmetrize(argument_tangent(*tangents))
    change = matmul(vectors.mT, tangent, vectors)

    gaps = -jnp.subtract(*_pairs(values))
    errors = _eigenvalue_errors(*lax.stop_gradient((symmetrize(*primals), values, vectors)))
    # An invalid matrix has NaN errors, and so no ties.
    close = jnp.abs(gaps) <= jnp.minimum(
        jnp.add(*_pairs(errors)), _largest_error(values)[..., None]
    )
    tied = (close | ~is_positive(jnp.abs(gaps))) & (identity_like(gaps) == 0)
    rotation = change * jnp.where(tied, 1, _reciprocal(jnp.where(tied, 0, gaps)))
    rotation, probe = _marked_where_tied(eps, tied, lax.stop_gradient(vectors), rotation, tangent)

    values_dot = result_tangent(invalid[..., None], diagonal(change), (-1,))
    # This adds nothing, but its transpose sends `0 * NaN` to the probe if the loss reads the
    # eigenvalues at all. Their cotangent could not show that, since it may well be zero.
    values_dot += jnp.where(False, jnp.nan * diagonal(probe), 0)
    vectors_dot = result_tangent(invalid[..., None, None], matmul(vectors, rotation), (-2, -1))
    return result, (values_dot, vectors_dot)


def _marked_where_tied(
    eps: float, tied: Array, vectors: Array, rotation: Array, tangent: Array
) -> tuple[Array, ...]:
    """Set the rotation between tied eigenvectors to 0, or to NaN where the derivative needs it.

    Also returns a probe of zeros, whose cotangent is NaN if the loss reads the eigenvalues.
    """

    def marked(rotation: Array, wrong: Array, cause: str) -> _Pair:
        with named("linalg.eigh"):
            check(
                f"{cause}, so its derivative is NaN; for V @ diag(f(w)) @ V.mT, use linalg.funm",
                lambda: (tied & wrong).any((-2, -1)),
                place="at batch index",
            )
        zeros = jnp.zeros_like(rotation)
        return jnp.where(tied, jnp.where(wrong, jnp.nan, zeros), rotation), zeros

    def sizes(x: Array) -> Array:
        """The largest magnitude in either column of each pair."""
        return jnp.maximum(*_pairs(jnp.abs(x).max(-2, initial=0)))

    def forward(rotation: Array, tangent: Array) -> _Pair:
        rounding = _relative_error(rotation) * sizes(matmul(jnp.abs(tangent), jnp.abs(vectors)))
        return marked(
            rotation, jnp.abs(rotation) > rounding, "the direction splits a repeated eigenvalue"
        )

    def backward(rotation: Array, probe: Array) -> _Pair:
        with_values = (
            is_used(rotation).any(-2, keepdims=True) & jnp.isnan(diagonal(probe))[..., None, :]
        )
        # A loss of the subspace alone has a symmetric block here, to within its own rounding.
        tolerance = max(16 * _relative_error(rotation), 4 * eps)
        rotates = jnp.abs(rotation - rotation.mT) > tolerance * sizes(rotation)
        cause = "the loss depends on more than the span of a repeated eigenvalue's eigenvectors"
        return marked(rotation, with_values | rotates, cause)

    return with_transpose(forward, backward, rotation, tangent)


@jax.jit
def _checked_sqrtm(a: Array) -> Array:
    root, _, _ = _sqrtm(upcast_argument(a))
    problem = "the matrix is not finite and positive semi-definite"
    check(problem, lambda: is_invalid(root), place="at batch index")
    return root.astype(a.dtype)


@jax.custom_jvp
def _sqrtm(a: Array) -> _Root:
    """The square root, and its eigenvalues and eigenvectors, which get no derivative."""
    values, vectors = symmetric_eigh(a)
    roots = jnp.sqrt(jnp.where(_is_null(symmetrize(a), values, vectors), 0, jnp.maximum(values, 0)))
    roots = jnp.where(values[..., :1] >= -_largest_error(values), roots, jnp.nan)
    # One NaN among the roots reaches every entry.
    return symmetrize(matmul(vectors * roots[..., None, :], vectors.mT)), roots, vectors


def _is_null(a: Array, values: Array, vectors: Array) -> Array:
    """Whether `v @ a @ v` is lost in the rounding of its own terms, for each eigenvector `v`.

    A comparison with the largest eigenvalue would also drop the exact small ones of a matrix whose
    dimensions have different scales. So that drops only one which `v @ a @ v` does not confirm.
    """
    n, error = a.shape[-1], _relative_error(a)
    quotients = _quadratic_forms(a, vectors)
    sizes = (vectors / n * vectors * diagonal(a)[..., None]).sum(-2)
    is_noise = (values <= error * _largest_error(values)) & (
        jnp.abs(values / n - quotients) > quotients / 2
    )
    return is_noise | (quotients <= error / 4 * sizes)


@_sqrtm.defjvp
def _sqrtm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Root, _Root]:
    """Solve `root @ x + x @ root = tangent`, which never divides by a gap between eigenvalues."""
    root, roots, vectors = result = _sqrtm(*primals)
    root, invalid = with_placeholder(root)
    vectors = where_rows(invalid, identity_like(vectors), vectors)
    weights = _reciprocal(jnp.add(*_pairs(where_rows(invalid, 1, roots))))

    def solve(_: object, change: Array) -> Array:
        return matmul(vectors, matmul(vectors.mT, change, vectors) * weights, vectors.mT)

    # JAX differentiates the equation, not `solve`, so no order needs the eigenvectors' derivatives.
    root_dot = lax.custom_linear_solve(
        lambda x: matmul(root, x) + matmul(x, root),
        symmetrize(argument_tangent(*tangents)),
        solve,
        symmetric=True,
    )
    root_dot = result_tangent(invalid[..., None, None], root_dot, (-2, -1))
    return result, (root_dot, jnp.zeros_like(roots), jnp.zeros_like(vectors))
