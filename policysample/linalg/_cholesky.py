"""The Cholesky factor and determinant of positive-definite matrices, with their gradients."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._core.arguments import as_square
from policysample._core.arrays import symmetrize, where_rows
from policysample._core.autodiff import in_either_mode
from policysample._core.checks import check
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample._kernels import logdet as logdets
from policysample._kernels.cholesky import cholesky_factor, cholesky_vjp
from policysample._kernels.cholesky.library import symmetric_vjp
from policysample._kernels.linalg.invalid import (
    reaches_loss,
    result_cotangent,
    upcast_argument,
    used_nan,
    with_derivatives_of,
    with_placeholder,
)
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.sizes import quick_when_eager
from policysample._kernels.linalg.triangles import fold_unless_mirrored, is_mirrored
from policysample._kernels.logdet.xla import NOT_SYMMETRIC, Logdet

_Pair = tuple[Array, Array]


@public
@quick_when_eager
def cholesky(a: ArrayLike) -> Array:
    """The Cholesky factor: the lower-triangular `l` with `l @ l.mT = a`.

    If the upper triangle mirrors the lower, to 1% of `sqrt(a_ii * a_jj)`, the gradient is
    symmetric. Otherwise it is the derivative in the lower triangle, and zero above.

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

    The gradient of a symmetric `a` is its inverse. That of a lower triangle is as in `cholesky`.

    Args:
        a: positive-definite matrices, `[..., n, n]`. The upper triangle is zero, or mirrors the
            lower to 1% of `sqrt(a_ii * a_jj)`.

    Returns:
        The log-determinants, `[...]`, in float32 or wider. Any other matrix gives NaN.
    """
    return _checked_logdet(as_square("a", a))


@public
@quick_when_eager
def det(a: ArrayLike) -> Array:
    """The determinant of positive-definite matrices, `exp(logdet(a))`.

    The gradient stays right where the determinant overflows or underflows. It is NaN once the
    determinant's square root overflows too.

    Args:
        a: positive-definite matrices, `[..., n, n]`, as in `logdet`.

    Returns:
        The determinants, `[...]`, in float32 or wider. Any other matrix gives NaN.
    """
    return _checked_det(as_square("a", a))


@in_either_mode
@jax.jit
def _checked_cholesky(a: Array) -> Array:
    lower, failed_pivot = _try_cholesky(a)
    _check_definite(failed_pivot)
    return lower


@in_either_mode
@jax.jit
def _try_cholesky(a: Array) -> _Pair:
    lower, failed_pivot = _cholesky(upcast_argument(a))
    return lower.astype(a.dtype), failed_pivot


@in_either_mode
@jax.jit
def _checked_logdet(a: Array) -> Array:
    return _checked(*_logdet(upcast_argument(a))) if a.size else upcast_argument(a).sum((-2, -1))


@in_either_mode
@jax.jit
def _checked_det(a: Array) -> Array:
    return _checked(*_det(upcast_argument(a))) if a.size else jnp.exp(_checked_logdet(a))


def _checked(value: Array, failure: Array) -> Array:
    _check_definite(failure)
    check(
        "the matrix is not symmetric, nor a lower triangle; for a general one, use jnp.linalg",
        lambda: failure == NOT_SYMMETRIC,
        place="at batch index",
    )
    return value


def _check_definite(failed_pivot: Array) -> None:
    check(
        "the matrix is not positive definite: pivot {} (0-based) is not positive and finite",
        lambda: failed_pivot >= 0,
        lambda: failed_pivot,
        place="at batch index",
    )


@jax.custom_jvp
def _as_read(a: Array) -> Array:
    """`a`, whose tangent is symmetrized if `a` is symmetric. This is for second derivatives."""
    return a


_as_read.defjvps(lambda tangent, _, a: _symmetric_tangent(_is_mirrored(a), tangent))


def _is_mirrored(a: Array) -> Array:
    return is_mirrored(lax.stop_gradient(a))


def _symmetric_tangent(mirrored: Array, tangent: Array) -> Array:
    return symmetrize(fold_unless_mirrored(mirrored, tangent))


@jax.custom_vjp
def _cholesky(a: Array) -> _Pair:
    return _cholesky_forward(a)[0]


def _cholesky_forward(a: Array) -> tuple[_Pair, _Pair]:
    lower, _, failed_pivot, mirrored = cholesky_factor(_as_read(a))
    return (lower, failed_pivot), (lower, mirrored)


def _cholesky_backward(saved: _Pair, cotangents: _Pair) -> tuple[Array]:
    (lower, mirrored), (cotangent, _) = saved, cotangents
    return (_cholesky_gradient(lower, cotangent, mirrored) if lower.size else cotangent,)


def _cholesky_gradient_formula(lower: Array, cotangent: Array, mirrored: Array) -> Array:
    lower, invalid = with_placeholder(lower)
    cotangent = result_cotangent(invalid[..., None, None], jnp.tril(cotangent), (-2, -1))
    return fold_unless_mirrored(mirrored != 0, symmetric_vjp(lower, cotangent))


_cholesky_gradient = with_derivatives_of(_cholesky_gradient_formula, lambda *x: cholesky_vjp(*x))
_cholesky.defvjp(_cholesky_forward, _cholesky_backward)


@jax.custom_vjp
def _logdet(a: Array) -> _Pair:
    return logdets.logdet(a)


def _logdet_forward(a: Array) -> tuple[_Pair, _Pair]:
    value, failure, gradient = _logdet_and_gradient(a)
    return (value, failure), (gradient, jnp.isnan(value))


def _logdet_backward(saved: _Pair, cotangents: _Pair) -> tuple[Array]:
    return (_weighted_gradient(*saved, cotangents[0]),)


def _weighted_formula(gradient: Array, invalid: Array, weight: Array) -> Array:
    return result_cotangent(invalid, weight, ())[..., None, None] * where_rows(invalid, 1, gradient)


@functools.partial(with_derivatives_of, _weighted_formula)
def _weighted_gradient(gradient: Array, invalid: Array, weight: Array) -> Array:
    """At a constant weight of 1, as from a sum, XLA reduces this to `gradient` itself."""
    weighted = where_rows(invalid, gradient, weight[..., None, None] * gradient)
    return where_rows(invalid & ~reaches_loss(weight), 0, weighted)


_logdet.defvjp(_logdet_forward, _logdet_backward)


@jax.custom_vjp
def _det(a: Array) -> _Pair:
    value, failure = logdets.logdet(a)
    return jnp.exp(value), failure


def _det_forward(a: Array) -> tuple[_Pair, tuple[Array, ...]]:
    value, failure, gradient = _logdet_and_gradient(a)
    invalid = ~(value < 2 * math.log(jnp.finfo(a.dtype).max) - 1e-3)
    root = jnp.exp(jnp.where(invalid, 0, value) / 2)
    return (jnp.exp(value), failure), (gradient, invalid, root)


def _det_backward(saved: tuple[Array, ...], cotangents: _Pair) -> tuple[Array]:
    """`det * inverse` as `root * inverse * root`, which stays in range wherever the result is."""
    (gradient, invalid, root), (weight, _) = saved, cotangents
    gradient = where_rows(invalid, used_nan(root.dtype), gradient)
    half = _weighted_gradient(gradient, invalid, jnp.where(invalid, weight, weight * root))
    return (where_rows(invalid, half, half * root[..., None, None]),)


_det.defvjp(_det_forward, _det_backward)


@jax.custom_jvp
def _logdet_and_gradient(a: Array) -> Logdet:
    return logdets.logdet_and_gradient(a)


@_logdet_and_gradient.defjvp
def _logdet_and_gradient_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Logdet, Logdet]:
    result, mirrored = _logdet_and_gradient(*primals), _is_mirrored(*primals)
    gradient, invalid = with_placeholder(result.gradient)
    inverse = symmetrize(gradient)
    tangent = where_rows(invalid, 0, _symmetric_tangent(mirrored, *tangents))
    gradient_dot = fold_unless_mirrored(mirrored, -matmul(inverse, tangent, inverse))
    value_dot = (inverse * tangent).sum((-2, -1))
    return result, Logdet(value_dot, zero_from_primal(result.failure), gradient_dot)
