"""Positive-definite matrices: the Cholesky factor and the log-determinant, with their rules."""

import functools

import jax
import jax.numpy as jnp

from policysample._autodiff import is_used, mark_bad
from policysample._checks import check
from policysample._numerics import widen
from policysample._types import Array, ArrayLike
from policysample.linalg._factor import factor, failed_pivot, lower_half
from policysample.linalg._matrices import as_square, diagonal, product, symmetrise
from policysample.linalg._substitution import invert

_Factored = tuple[Array, Array]


def cholesky(a: ArrayLike) -> Array:
    """The lower-triangular `l` with `l @ l.mT = a`, in the dtype of `a`.

    Only the lower triangle is read. The gradient is symmetric and holds for symmetric changes,
    so if you store one triangle, mirror it first. A matrix that is not positive definite comes
    back all NaN.

    Example:
        >>> print(ps.linalg.cholesky([[4, 2], [2, 10]]))
        [[2. 0.]
         [1. 3.]]
    """
    return _checked_cholesky(as_square("linalg.cholesky", "a", a))


def logdet(a: ArrayLike) -> Array:
    """The log-determinant of a positive-definite matrix, in float32 or wider; else NaN.

    Only the lower triangle is read. The gradient is the inverse, and holds for symmetric changes.

    Example:
        >>> print(f"{ps.linalg.logdet(1e20 * jnp.eye(2)):.3f}")
        92.103
    """
    return _checked_logdet("linalg.logdet", as_square("linalg.logdet", "a", a))


def check_definite(function: str, a: Array, bad: Array) -> None:
    """Under `checked`, report the first bad matrix and its pivot."""
    check(
        function,
        "the matrix is not positive definite: pivot {} (0-based) is not positive and finite",
        lambda: bad,
        lambda: failed_pivot(a) % a.shape[-1],
        place="at batch index",
    )


@jax.jit
def _checked_cholesky(a: Array) -> Array:
    lower, bad = _cholesky(widen(a))
    check_definite("linalg.cholesky", widen(a), bad)
    return lower.astype(a.dtype)


@jax.custom_vjp
def _cholesky(a: Array) -> _Factored:
    return _cholesky_forward(a)[0]


def _cholesky_forward(a: Array) -> tuple[_Factored, _Factored]:
    lower, bad = factor(a)
    return (jnp.where(bad[..., None, None], jnp.nan, lower), bad), (lower, bad)


def _cholesky_backward(saved: _Factored, cotangents: _Factored) -> tuple[Array]:
    """The symmetric part of `L^-T lower_half(L^T cotangent) L^-1`."""
    (lower, bad), (cotangent, _) = saved, cotangents
    used = is_used(cotangent).any((-2, -1))
    cotangent = jnp.where(bad[..., None, None], 0, jnp.tril(cotangent))
    inverse = invert(lower)
    gradient = product(inverse.mT, lower_half(product(lower.mT, cotangent)), inverse)
    return (mark_bad(symmetrise(gradient), bad, used),)


_cholesky.defvjp(_cholesky_forward, _cholesky_backward)


@functools.partial(jax.jit, static_argnums=0)
def _checked_logdet(function: str, a: Array) -> Array:
    value, bad = _logdet(widen(a))
    check_definite(function, widen(a), bad)
    return value


@jax.custom_vjp
def _logdet(a: Array) -> _Factored:
    return _logdet_forward(a)[0]


def _logdet_forward(a: Array) -> tuple[_Factored, _Factored]:
    lower, bad = factor(a)
    return (jnp.where(bad, jnp.nan, 2 * jnp.log(diagonal(lower)).sum(-1)), bad), (lower, bad)


def _logdet_backward(saved: _Factored, cotangents: _Factored) -> tuple[Array]:
    """The inverse, `L^-T L^-1`."""
    (lower, bad), (cotangent, _) = saved, cotangents
    inverse = invert(lower)
    weight = mark_bad(cotangent, bad, is_used(cotangent))
    return (weight[..., None, None] * product(inverse.mT, inverse),)


_logdet.defvjp(_logdet_forward, _logdet_backward)
