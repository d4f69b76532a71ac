"""The Cholesky factor and determinant of positive-definite matrices, with their gradients."""

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_square
from policysample._core.autodiff import in_either_mode, is_used, nan_if_used
from policysample._core.broadcasting import where_rows
from policysample._core.checks import check
from policysample._core.dtypes import upcast
from policysample._core.errors import public
from policysample._core.matrices import lower_half, symmetrize
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linalg.cholesky import Cholesky, cholesky_factor
from policysample._kernels.linalg.crossovers import quick_when_eager
from policysample._kernels.linalg.inverse import logdet_alone, logdet_and_inverse
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.triangular import triangular_inverse

_Pair = tuple[Array, Array]


@public
@quick_when_eager
def cholesky(a: ArrayLike) -> Array:
    """The Cholesky factor: the lower-triangular `l` with `l @ l.mT = a`.

    The gradient is symmetric, and is correct for symmetric changes to `a`. If your parameters are
    one triangle, mirror it into a full matrix first.

    Args:
        a: symmetric positive-definite matrices, `[..., n, n]`. Only the lower triangle is read.

    Returns:
        The factors, `[..., n, n]`, in the dtype of `a`. A matrix that is not positive definite
        gives all NaN.

    Examples:
        >>> print(ps.linalg.cholesky([[4, 2], [2, 10]]))
        [[2. 0.]
         [1. 3.]]
    """
    return _checked_cholesky(as_square("a", a))


@public
@quick_when_eager
def try_cholesky(a: ArrayLike) -> tuple[Array, Array]:
    """Compute `cholesky`, and report where each factorization failed.

    A pivot fails if it is not positive and finite. That is not an error under `ps.checked`.

    Args:
        a: symmetric matrices, `[..., n, n]`. Only the lower triangle is read.

    Returns:
        The factors, as from `cholesky`, and the 0-based index of each matrix's first failed pivot,
        int32 `[...]`, which is -1 on success.

    Examples:
        >>> print(ps.linalg.try_cholesky([[[4, 2], [2, 3]], [[1, 2], [2, 1]]])[1])
        [-1  1]
    """
    return _try_cholesky(as_square("a", a))


@public
@quick_when_eager
def logdet(a: ArrayLike) -> Array:
    """The log-determinant of positive-definite matrices.

    The gradient is the inverse of `a`, and is correct for symmetric changes to `a`.

    Args:
        a: symmetric positive-definite matrices, `[..., n, n]`. Only the lower triangle is read.

    Returns:
        The log-determinants, `[...]`, in float32 or wider. A matrix that is not positive definite
        gives NaN.
    """
    return _checked_logdet(as_square("a", a))


@public
@quick_when_eager
def det(a: ArrayLike) -> Array:
    """The determinant of positive-definite matrices, `exp(logdet(a))`.

    Args:
        a: symmetric positive-definite matrices, `[..., n, n]`. Only the lower triangle is read.

    Returns:
        The determinants, `[...]`, in float32 or wider. A matrix that is not positive definite gives
        NaN.
    """
    return jnp.exp(_checked_logdet(as_square("a", a)))


@in_either_mode
@jax.jit
def _checked_cholesky(a: Array) -> Array:
    lower, failed_pivot = _try_cholesky(a)
    _check_definite(failed_pivot)
    return lower


@in_either_mode
@jax.jit
def _try_cholesky(a: Array) -> _Pair:
    lower, failed_pivot = _cholesky(upcast(a))
    return lower.astype(a.dtype), failed_pivot


@in_either_mode
@jax.jit
def _checked_logdet(a: Array) -> Array:
    value, failed_pivot = _logdet(upcast(a))
    _check_definite(failed_pivot)
    return value


def _check_definite(failed_pivot: Array) -> None:
    check(
        "the matrix is not positive definite: pivot {} (0-based) is not positive and finite",
        lambda: failed_pivot >= 0,
        lambda: failed_pivot,
        place="at batch index",
    )


@jax.custom_vjp
def _cholesky(a: Array) -> _Pair:
    return _cholesky_forward(a)[0]


def _cholesky_forward(a: Array) -> tuple[_Pair, Cholesky]:
    lower, _, invalid, failed_pivot = saved = cholesky_factor(a)
    return (where_rows(invalid, jnp.nan, lower), failed_pivot), saved


def _cholesky_backward(saved: Cholesky, cotangents: _Pair) -> tuple[Array]:
    """The symmetric part of `L^-T lower_half(L^T cotangent) L^-1`."""
    (lower, _, invalid, _), (cotangent, _) = saved, cotangents
    used = is_used(cotangent).any((-2, -1))
    inverse = triangular_inverse(lower)
    inner = lower_half(matmul(lower.mT, where_rows(invalid, 0, jnp.tril(cotangent))))
    return (nan_if_used(symmetrize(matmul(inverse.mT, inner, inverse)), invalid, used),)


_cholesky.defvjp(_cholesky_forward, _cholesky_backward)


@jax.custom_vjp
def _logdet(a: Array) -> _Pair:
    logdet, invalid, failed_pivot = logdet_alone(a)
    return where_rows(invalid, jnp.nan, logdet), failed_pivot


def _logdet_forward(a: Array) -> tuple[_Pair, _Pair]:
    logdet, inverse, invalid, failed_pivot = logdet_and_inverse(a)
    return (where_rows(invalid, jnp.nan, logdet), failed_pivot), (inverse, invalid)


def _logdet_backward(saved: _Pair, cotangents: _Pair) -> tuple[Array]:
    """The gradient of the log-determinant is the inverse."""
    (inverse, invalid), (cotangent, _) = saved, cotangents
    return (nan_if_used(cotangent, invalid, is_used(cotangent))[..., None, None] * inverse,)


_logdet.defvjp(_logdet_forward, _logdet_backward)
