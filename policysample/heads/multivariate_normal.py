"""A Gaussian over `D` real numbers, with the full covariance `scale_tril @ scale_tril.mT`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_float, as_square, common_shape
from policysample._core.arithmetic import HALF_LOG_TWO_PI, non_negative
from policysample._core.arrays import (
    broadcast_like,
    identity_like,
    indices_along,
    is_half,
    promote,
    round_to,
    upcast,
)
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check, check_no_nan
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.cholesky import cholesky_factor
from policysample._kernels.linalg.matmul import lower_matvec, matmul
from policysample._kernels.linalg.sizes import quick_when_eager
from policysample._kernels.linalg.triangles import diagonal, has_only_upper, nan_if_upper
from policysample.heads import _gaussian
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import Traits
from policysample.linalg import cholesky, solve_triangular

__all__ = [
    "Params",
    "entropy",
    "from_covariance",
    "from_output",
    "kl",
    "log_prob",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]

_SMALLEST_EIGENVALUE = 0.01


class Params(NamedTuple):
    """The parameters of a Gaussian with a full covariance.

    Attributes:
        mean: the mean, `[..., D]`.
        scale_tril: the covariance's Cholesky factor: `[..., D, D]` for each state, or `[D, D]`
            shared by all states. Its diagonal may have either sign. Entries above it are ignored,
            unless there are none below it: that is an upper factor, and gives NaN.
    """

    mean: ArrayLike
    scale_tril: ArrayLike


class _Validated(NamedTuple):
    mean: Array
    lower: Array

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(self.mean.shape, self.lower.shape[:-1])

    @property
    def action_dtype(self) -> Any:
        return jnp.result_type(self.mean, self.lower)


def _validate(params: Params, name: str) -> _Validated:
    mean = as_float("mean", params.mean)
    lower = as_square("scale_tril", params.scale_tril)
    common_shape(**{"mean": mean.shape, "the rows of scale_tril": lower.shape[:-1]})
    check_no_nan(mean=mean)
    check("scale_tril is upper triangular; pass its transpose", lambda: has_only_upper(lower))
    return _Validated(mean, lower)


_kit = Kit(
    __name__, Params, _validate, "the `Params`, with a mean `[..., D]` and a factor `[..., D, D]`"
)
traits = Traits()


@public
def from_covariance(mean: ArrayLike, cov: ArrayLike) -> Params:
    """Make parameters from a mean and a covariance matrix.

    Args:
        mean: the mean, `[..., D]`.
        cov: the covariance, `[..., D, D]` or shared `[D, D]`. Only its lower triangle is read.

    Returns:
        `Params` whose factor has the shape and dtype of `cov`. The factor is NaN where `cov` is not
        positive definite.

    Examples:
        >>> print(ps.multivariate_normal.from_covariance([0, 0], [[4, 2], [2, 10]]).scale_tril)
        [[2. 0.]
         [1. 3.]]
    """
    mean, cov = as_float("mean", mean), as_square("cov", cov)
    common_shape(**{"mean": mean.shape, "the rows of cov": cov.shape[:-1]})
    return Params(mean, cholesky(cov))


@_kit.sample
def sample(request: DrawRequest, params: _Validated) -> Array:
    """Draw `mean + scale_tril @ noise`, which is differentiable in the parameters.

    The noise is the same as in `ps.normal.sample`.
    """
    return _sample(request, params)[0]


@_kit.sample_and_log_prob
@jax.jit
def sample_and_log_prob(request: DrawRequest, params: _Validated) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    A float16 or bfloat16 action gets the log-probability of its rounded value, as in `log_prob`.
    """
    action, noise = _sample(request, params)
    if is_half(action.dtype):
        noise = lax.stop_gradient(_whiten(params, round_to(action, action.dtype)))
    return action, _log_density(params, noise)


@_kit.log_prob
@quick_when_eager
@jax.jit
def log_prob(params: _Validated, action: Array) -> Array:
    return _log_density(params, _whiten(params, action))


@_kit.entropy
@jax.jit
def entropy(params: _Validated) -> Array:
    return jnp.broadcast_to(
        (_log_scales(params) + (0.5 + HALF_LOG_TWO_PI)).sum(-1), params.shape[:-1]
    )


@_kit.kl
@quick_when_eager
@jax.jit
def kl(p: _Validated, q: _Validated) -> Array:
    # A sum of non-negative terms, so that nothing cancels when `p` and `q` are close.
    q_lower, p_lower = promote(q.lower, p.lower)
    shear = jnp.tril(_solve(q_lower, jnp.tril(p_lower) + nan_if_upper(p_lower)[..., None]), -1)
    log_ratio = 2 * jnp.subtract(*jnp.broadcast_arrays(_log_scales(p), _log_scales(q)))
    from_scales = nan_safe(jnp.expm1, log_ratio) - log_ratio
    from_shapes = from_scales.sum(-1) + (shear * shear).sum((-2, -1))
    distance = _whiten(q, p.mean)
    return non_negative(0.5 * jnp.add(*jnp.broadcast_arrays(from_shapes, (distance**2).sum(-1))))


@_kit.mode
def mode(params: _Validated) -> Array:
    """The greedy action, which is the mean."""
    return jnp.broadcast_to(upcast(params.mean).astype(params.action_dtype), params.shape)


@_kit.output_size
def output_size(size: int) -> int:
    """A mean and a `log_std` for each dimension, and a correlation parameter for each pair."""
    return 2 * size + size * (size - 1) // 2


@_kit.from_output
def from_output(flat: Array, size: int) -> Params:
    """Turn a network's output into a mean and a Cholesky factor.

    The first `2 * size` entries give the mean and the standard deviations, as in
    `ps.normal.from_output`. The rest give the correlations, and zeros mean no correlation. The
    correlation matrix's eigenvalues stay above 0.01, so it is well conditioned at any size, and two
    dimensions can have a correlation of up to 0.99. In float16, a standard deviation stays above
    6e-4.
    """
    return quick_when_eager(_from_output, axes=1)(flat, size)


@jax.jit(static_argnums=1)
def _from_output(flat: Array, size: int) -> Params:
    def factor(log_std: Array, pairs: Array) -> Array:
        # A correlation factor's diagonal is at least 0.1, and float16 must still hold the product.
        std = jnp.maximum(jnp.exp(log_std), 10 * float(jnp.finfo(flat.dtype).smallest_normal))
        return std[..., None] * _correlation_factor(pairs, size)

    mean, log_std = _gaussian.from_output(upcast(flat[..., : 2 * size]))
    lower = nan_safe(factor, log_std, upcast(flat[..., 2 * size :]), axes=1)
    return Params(mean.astype(flat.dtype), lower.astype(flat.dtype))


@jax.jit
def _sample(request: DrawRequest, params: _Validated) -> tuple[Array, Array]:
    mean, lower = promote(*params)
    noise = request.normals(params.shape).astype(mean.dtype)
    noise = broadcast_like(noise, diagonal(lower))
    lower = jnp.expand_dims(lower, range(noise.ndim + 1 - lower.ndim))
    spread = lower_matvec(lower, noise) + nan_if_upper(lower)
    return (jnp.broadcast_to(mean, noise.shape) + spread).astype(params.action_dtype), noise


def _whiten(params: _Validated, action: Array) -> Array:
    mean, lower, action = promote(*params, action)
    distance = jnp.subtract(*jnp.broadcast_arrays(action, mean))
    return _solve(lower, distance[..., None])[..., 0]


def _solve(lower: Array, b: Array) -> Array:
    """A triangular solve that always reads `b` as matrices, however many axes it has."""
    return solve_triangular(lower, jnp.expand_dims(b, range(lower.ndim - b.ndim)))


def _log_density(params: _Validated, noise: Array) -> Array:
    log_scale = jnp.broadcast_to(_log_scales(params).sum(-1), noise.shape[:-1])
    return -0.5 * (noise * noise).sum(-1) - log_scale - noise.shape[-1] * HALF_LOG_TWO_PI


def _log_scales(params: _Validated) -> Array:
    return nan_safe(lambda x: jnp.log(jnp.abs(x)), diagonal(promote(*params)[1]))


def _correlation_factor(pairs: Array, size: int) -> Array:
    """The Cholesky factor `[..., size, size]`, from one number per pair in `tril_indices` order.

    Used directly as a triangular factor, they would give a condition number that grows
    exponentially with the size.
    """
    source = np.full((size, size), pairs.shape[-1] + 1, np.int32)
    source[np.tril_indices(size, -1)] = np.arange(pairs.shape[-1])
    # The other entries are out of range, so no gradients collide. The padding is for a size of 1.
    rows = (
        jnp.pad(pairs, [(0, 0)] * (pairs.ndim - 1) + [(0, 1)])
        .at[..., source]
        .get(mode="fill", fill_value=0)
    )
    rows += identity_like(rows)
    rows /= lax.stop_gradient(jnp.abs(rows).max(-1, keepdims=True))  # So that no square overflows.
    rows /= jnp.sqrt((rows * rows).sum(-1, keepdims=True))
    cosines = (1 - _SMALLEST_EIGENVALUE) * matmul(rows, rows.mT)
    correlations = jnp.where(indices_along(rows, -2) == indices_along(rows, -1), 1, cosines)
    return cholesky_factor(correlations).lower
