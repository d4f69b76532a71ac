"""Positive-definite matrices: the Cholesky factor and the determinant, with their rules."""

import functools

import jax
import jax.numpy as jnp

from policysample._autodiff import is_used, mark_bad
from policysample._checks import check
from policysample._numerics import widen
from policysample._types import Array, ArrayLike
from policysample.linalg._factor import Factor, factor, lower_half
from policysample.linalg._inverse import in_separate_steps, inverted
from policysample.linalg._matrices import as_square, product, symmetrise, unless
from policysample.linalg._substitution import invert

_Pair = tuple[Array, Array]


def cholesky(a: ArrayLike) -> Array:
    """The lower-triangular `l` with `l @ l.mT = a`, in the dtype of `a`.

    Only the lower triangle is read. The gradient is symmetric and holds for symmetric changes,
    so if you store one triangle, mirror it first. A matrix that is not positive definite comes
    back all NaN.

    Examples:
        >>> print(ps.linalg.cholesky([[4, 2], [2, 10]]))
        [[2. 0.]
         [1. 3.]]
    """
    return checked_cholesky("linalg.cholesky", as_square("linalg.cholesky", "a", a))


def try_cholesky(a: ArrayLike) -> tuple[Array, Array]:
    """`cholesky`, and each matrix's failed pivot: -1 where it succeeded, else 0-based.

    A pivot fails if it is not positive and finite. That is no error under `ps.checked`.

    Examples:
        >>> print(ps.linalg.try_cholesky([[[4, 2], [2, 3]], [[1, 2], [2, 1]]])[1])
        [-1  1]
    """
    return _try_cholesky(as_square("linalg.try_cholesky", "a", a))


def logdet(a: ArrayLike) -> Array:
    """The log-determinant of a positive-definite matrix, in float32 or wider; else NaN.

    Only the lower triangle is read. The gradient is the inverse, and holds for symmetric changes.

    Examples:
        >>> print(f"{ps.linalg.logdet(1e20 * jnp.eye(2)):.3f}")
        92.103
    """
    return _checked_logdet("linalg.logdet", as_square("linalg.logdet", "a", a))


def det(a: ArrayLike) -> Array:
    """`exp(logdet(a))`: the determinant of a positive-definite matrix; else NaN.

    Examples:
        >>> print(f"{ps.linalg.det([[4, 2], [2, 3]]):.3f}")
        8.000
    """
    return jnp.exp(_checked_logdet("linalg.det", as_square("linalg.det", "a", a)))


@functools.partial(jax.jit, static_argnums=0)
def checked_cholesky(function: str, a: Array) -> Array:
    """`cholesky`, with checks in the name of `function`."""
    lower, failed_pivot = _try_cholesky(a)
    _check_definite(function, failed_pivot)
    return lower


@jax.jit
def _try_cholesky(a: Array) -> _Pair:
    lower, failed_pivot = _cholesky(widen(a))
    return lower.astype(a.dtype), failed_pivot


@functools.partial(jax.jit, static_argnums=0)
def _checked_logdet(function: str, a: Array) -> Array:
    value, failed_pivot = _logdet(widen(a))
    _check_definite(function, failed_pivot)
    return value


def _check_definite(function: str, failed_pivot: Array) -> None:
    check(
        function,
        "the matrix is not positive definite: pivot {} (0-based) is not positive and finite",
        lambda: failed_pivot >= 0,
        lambda: failed_pivot,
        place="at batch index",
    )


@jax.custom_vjp
def _cholesky(a: Array) -> _Pair:
    return _cholesky_forward(a)[0]


def _cholesky_forward(a: Array) -> tuple[_Pair, Factor]:
    lower, _, bad, failed_pivot = saved = factor(a)
    return (unless(bad, jnp.nan, lower), failed_pivot), saved


def _cholesky_backward(saved: Factor, cotangents: _Pair) -> tuple[Array]:
    """The symmetric part of `L^-T lower_half(L^T cotangent) L^-1`."""
    (lower, _, bad, _), (cotangent, _) = saved, cotangents
    used = is_used(cotangent).any((-2, -1))
    inverse = invert(lower)
    inner = lower_half(product(lower.mT, unless(bad, 0, jnp.tril(cotangent))))
    return (mark_bad(symmetrise(product(inverse.mT, inner, inverse)), bad, used),)


_cholesky.defvjp(_cholesky_forward, _cholesky_backward)


@jax.custom_vjp
def _logdet(a: Array) -> _Pair:
    logdet, _, bad, failed_pivot = in_separate_steps(a)
    return unless(bad, jnp.nan, logdet), failed_pivot


def _logdet_forward(a: Array) -> tuple[_Pair, _Pair]:
    logdet, inverse, bad, failed_pivot = inverted(a)
    return (unless(bad, jnp.nan, logdet), failed_pivot), (inverse, bad)


def _logdet_backward(saved: _Pair, cotangents: _Pair) -> tuple[Array]:
    """The inverse."""
    (inverse, bad), (cotangent, _) = saved, cotangents
    return (mark_bad(cotangent, bad, is_used(cotangent))[..., None, None] * inverse,)


_logdet.defvjp(_logdet_forward, _logdet_backward)
