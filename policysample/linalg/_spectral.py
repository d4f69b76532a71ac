"""Symmetric matrices: eigenvalues, eigenvectors and the square root, with their rules."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._checks import check
from policysample._numerics import widen
from policysample._types import Array, ArrayLike
from policysample.linalg._decomposition import Decomposition, decompose
from policysample.linalg._matrices import as_square, diagonal, product, symmetrise, unless

_Root = tuple[Array, Decomposition]


def eigh(a: ArrayLike) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors as columns, of `(a + a.mT) / 2`.

    Each eigenvector's largest entry is positive; of entries within 0.01% of the largest, the
    first is. A matrix that is not finite gives NaN, with a zero gradient.

    Eigenvalues that differ only by rounding count as repeated, and their eigenvectors do not turn
    into each other. So gradients stay finite, and are right for any loss that depends on the
    repeated eigenvectors only through the space they span.

    Examples:
        >>> values, vectors = ps.linalg.eigh([[2, 1], [1, 2]])
        >>> print(values.round(), jnp.sign(vectors[:, 0]))
        [1. 3.] [ 1. -1.]
    """
    return _checked_eigh(as_square("linalg.eigh", "a", a))


def sqrtm(a: ArrayLike) -> Array:
    """The symmetric square root of `(a + a.mT) / 2`, which must be positive semi-definite.

    Any other matrix gives NaN, with a zero gradient. Derivatives of every order are right at
    repeated eigenvalues. A singular matrix has none within its null space, and gets zero there.

    Examples:
        >>> print(ps.linalg.sqrtm([[5, 4], [4, 5]]).round())
        [[2. 1.]
         [1. 2.]]
    """
    return _checked_sqrtm(as_square("linalg.sqrtm", "a", a))


def _rounding_of(values: Array) -> Array:
    """How far rounding may have moved any of these eigenvalues, as `[..., 1]`."""
    share = 8 * math.sqrt(values.shape[-1]) * float(jnp.finfo(values.dtype).eps)
    return share * jnp.maximum(-values[..., :1], values[..., -1:])


def _reciprocal(x: Array, exists: Array) -> Array:
    return jnp.where(exists, 1 / jnp.where(exists, x, 1), 0)


@jax.jit
def _checked_eigh(a: Array) -> tuple[Array, Array]:
    values, vectors, bad = _eigh(symmetrise(widen(a)))
    check("linalg.eigh", "the matrix holds NaN or inf", lambda: bad, place="at batch index")
    return unless(bad, jnp.nan, values).astype(a.dtype), unless(bad, jnp.nan, vectors).astype(
        a.dtype
    )


@jax.custom_jvp
def _eigh(a: Array) -> Decomposition:
    return decompose(a)


@_eigh.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Decomposition, Decomposition]:
    values, vectors, bad = result = _eigh(*primals)
    change = product(vectors.mT, unless(bad, 0, *tangents), vectors)
    gaps = values[..., None, :] - values[..., :, None]
    turn = change * _reciprocal(gaps, jnp.abs(gaps) > _rounding_of(values)[..., None])
    return result, Decomposition(diagonal(change), product(vectors, turn), zero_from_primal(bad))


@jax.jit
def _checked_sqrtm(a: Array) -> Array:
    root, (_, _, bad) = _sqrtm(symmetrise(widen(a)))
    problem = "the matrix is not finite and positive semi-definite"
    check("linalg.sqrtm", problem, lambda: bad, place="at batch index")
    return unless(bad, jnp.nan, root).astype(a.dtype)


@jax.custom_jvp
def _sqrtm(a: Array) -> _Root:
    """The root, and its own decomposition, which counts as a constant."""
    values, vectors, bad = decompose(a)
    bad |= (values < -_rounding_of(values)).any(-1)
    roots = jnp.sqrt(jnp.maximum(values, 0))
    root = symmetrise(product(vectors * roots[..., None, :], vectors.mT))
    return root, Decomposition(roots, vectors, bad)


@_sqrtm.defjvp
def _sqrtm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Root, _Root]:
    """Solve `root @ x + x @ root = tangent`, which has no gap between eigenvalues in it."""
    root, decomposition = _sqrtm(*primals)
    roots, vectors, bad = decomposition
    sums = roots[..., None, :] + roots[..., :, None]

    def solve(_: object, change: Array) -> Array:
        scaled = product(vectors.mT, change, vectors) * _reciprocal(sums, sums > 0)
        return product(vectors, scaled, vectors.mT)

    # JAX differentiates the equation and not `solve`, so higher orders need no eigenvector's slope.
    root_dot = lax.custom_linear_solve(
        lambda x: product(root, x) + product(x, root),
        unless(bad, 0, *tangents),
        solve,
        symmetric=True,
    )
    return (root, decomposition), (root_dot, jax.tree.map(zero_from_primal, decomposition))
