"""A Gaussian over `D` real numbers, with the full covariance `scale_tril @ scale_tril.mT`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_count, as_float, check_ends_with, common_shape
from policysample._checks import check_no_nan
from policysample._numerics import laid_out_like, non_negative, widen, widen_together
from policysample._types import Array, ArrayLike, Shape, ShapeLike
from policysample.heads import _gaussian
from policysample.heads._correlation import correlation_factor
from policysample.heads._gaussian import HALF_LOG_TWO_PI
from policysample.heads._request import Request, as_output, as_request, check_kind
from policysample.linalg._cholesky import checked_cholesky
from policysample.linalg._matrices import as_square, diagonal, diagonal_for_gradients, lower_times
from policysample.linalg._solve import solve
from policysample.random import Key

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


class Params(NamedTuple):
    """A mean `[..., D]`, and a factor for each state `[..., D, D]` or shared `[D, D]`.

    Only the factor's lower triangle is read. Its diagonal may have either sign.

    Examples:
        >>> params = ps.multivariate_normal.Params(jnp.zeros((5, 2)), jnp.eye(2))
        >>> ps.multivariate_normal.entropy(params).shape
        (5,)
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


def from_covariance(mean: ArrayLike, cov: ArrayLike) -> Params:
    """Parameters for a covariance `[..., D, D]`; NaN where it is not positive definite.

    Examples:
        >>> print(ps.multivariate_normal.from_covariance([0, 0], [[4, 2], [2, 10]]).scale_tril)
        [[2. 0.]
         [1. 3.]]
    """
    function = "multivariate_normal.from_covariance"
    mean, cov = as_float(function, "mean", mean), as_square(function, "cov", cov)
    common_shape(function, **{"mean": mean.shape, "the rows of cov": cov.shape[:-1]})
    return Params(mean, checked_cholesky(function, cov))


def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw `mean + scale_tril @ noise`, with the noise of `ps.normal.sample`; differentiable.

    Examples:
        >>> params = ps.multivariate_normal.Params([0, 1], jnp.eye(2))
        >>> ps.multivariate_normal.sample(jax.random.key(0), params, shape=3).shape
        (3, 2)
    """
    function = "multivariate_normal.sample"
    law = _validate(function, params)
    return _sample(as_request(function, key, shape, offset, law.shape), law)[0]


def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-densities. 16-bit actions score as rounded.

    Examples:
        >>> params = ps.multivariate_normal.Params([0, 1], jnp.eye(2))
        >>> ps.multivariate_normal.sample_and_log_prob(jax.random.key(0), params)[1].shape
        ()
    """
    function = "multivariate_normal.sample_and_log_prob"
    law = _validate(function, params)
    return _sample_and_log_prob(function, as_request(function, key, shape, offset, law.shape), law)


def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-density of each action `[..., D]`, which may carry leading sample axes.

    Examples:
        >>> params = ps.multivariate_normal.Params([0, 0], [[2, 0], [1, 3]])
        >>> print(f"{ps.multivariate_normal.log_prob(params, [2, 1]):.4f}")
        -4.1296
    """
    function = "multivariate_normal.log_prob"
    law, action = _validate(function, params), as_float(function, "action", action)
    check_ends_with(function, "action", action, law.shape)
    return _log_prob(function, law, action)


def entropy(params: Params) -> Array:
    """The entropy in nats.

    Examples:
        >>> params = ps.multivariate_normal.Params([0], [[1]])
        >>> print(f"{ps.multivariate_normal.entropy(params):.4f}")
        1.4189
    """
    return _entropy(_validate("multivariate_normal.entropy", params))


def kl(p: Params, q: Params) -> Array:
    """KL(p || q), in closed form. The batch axes broadcast.

    Examples:
        >>> p, q = (ps.multivariate_normal.Params([x, 0], jnp.eye(2)) for x in (1, 0))
        >>> print(ps.multivariate_normal.kl(p, q))
        0.5
    """
    function = "multivariate_normal.kl"
    first, second = _validate(function, p, "p"), _validate(function, q, "q")
    common_shape(function, p=first.shape, q=second.shape)
    return _kl(function, first, second)


def mode(params: Params) -> Array:
    """The mean.

    Examples:
        >>> print(ps.multivariate_normal.mode(ps.multivariate_normal.Params([1, 2], jnp.eye(2))))
        [1. 2.]
    """
    law = _validate("multivariate_normal.mode", params)
    return jnp.broadcast_to(law.mean.astype(law.action_dtype), law.shape)


def output_size(size: int) -> int:
    """A mean and a `log_std` for each of `size` dimensions, and a number for each pair of them.

    Examples:
        >>> ps.multivariate_normal.output_size(3)
        9
    """
    size = as_count("multivariate_normal.output_size", "size", size, least=1)
    return 2 * size + size * (size - 1) // 2


def from_output(flat: ArrayLike, size: int) -> Params:
    """The mean and standard deviations of `ps.normal.from_output`, then the correlations.

    Zeros mean no correlation. The correlation matrix's eigenvalues stay above 0.01, so the factor
    is well conditioned at any size, and two dimensions correlate by up to 0.99. In float16,
    a standard deviation stays above 6e-4.

    Examples:
        >>> print(ps.multivariate_normal.from_output(jnp.zeros(5), 2).scale_tril)
        [[1. 0.]
         [0. 1.]]
    """
    function = "multivariate_normal.from_output"
    flat = as_output(function, flat, output_size(size))
    mean, log_std = _gaussian.from_output(function, widen(flat[..., : 2 * size]), size)
    # A correlation factor's diagonal is at least 0.1, and float16 must still hold the product.
    std = jnp.maximum(jnp.exp(log_std), 10 * float(jnp.finfo(flat.dtype).smallest_normal))
    lower = std[..., None] * correlation_factor(widen(flat[..., 2 * size :]), size)
    return Params(mean.astype(flat.dtype), lower.astype(flat.dtype))


def _validate(function: str, params: Params, name: str = "params") -> _Validated:
    check_kind(function, name, params, Params)
    mean = as_float(function, "mean", params.mean)
    lower = as_square(function, "scale_tril", params.scale_tril)
    common_shape(function, **{"mean": mean.shape, "the rows of scale_tril": lower.shape[:-1]})
    check_no_nan(function, mean=mean)
    return _Validated(mean, lower)


@jax.jit
def _sample(request: Request, law: _Validated) -> tuple[Array, Array]:
    mean, lower = widen_together(*law)
    noise = request.normals(law.shape).astype(mean.dtype)
    noise = laid_out_like(noise, diagonal(lower))
    spread = lower_times(jnp.expand_dims(lower, range(noise.ndim + 1 - lower.ndim)), noise)
    return (jnp.broadcast_to(mean, noise.shape) + spread).astype(law.action_dtype), noise


@functools.partial(jax.jit, static_argnums=0)
def _sample_and_log_prob(function: str, request: Request, law: _Validated) -> tuple[Array, Array]:
    action, noise = _sample(request, law)
    if jnp.finfo(action.dtype).bits < 32:
        noise = lax.stop_gradient(_whiten(function, law, _gaussian.as_rounded(action)))
    return action, _log_density(law, noise)


@functools.partial(jax.jit, static_argnums=0)
def _log_prob(function: str, law: _Validated, action: Array) -> Array:
    return _log_density(law, _whiten(function, law, action))


def _whiten(function: str, law: _Validated, action: Array) -> Array:
    mean, lower, action = widen_together(*law, action)
    distance = jnp.subtract(*jnp.broadcast_arrays(action, mean))
    return solve(function, (False,), lower, distance[..., None])[..., 0]


def _log_density(law: _Validated, noise: Array) -> Array:
    log_scale = jnp.broadcast_to(_log_scales(law).sum(-1), noise.shape[:-1])
    return -0.5 * (noise * noise).sum(-1) - log_scale - noise.shape[-1] * HALF_LOG_TWO_PI


def _log_scales(law: _Validated) -> Array:
    return jnp.log(jnp.abs(diagonal_for_gradients(widen_together(*law)[1])))


@jax.jit
def _entropy(law: _Validated) -> Array:
    return jnp.broadcast_to((_log_scales(law) + (0.5 + HALF_LOG_TWO_PI)).sum(-1), law.shape[:-1])


@functools.partial(jax.jit, static_argnums=0)
def _kl(function: str, p: _Validated, q: _Validated) -> Array:
    """A sum of terms that are each at least zero, so that close laws keep their digits."""
    shear = jnp.tril(solve(function, (False,), q.lower, jnp.tril(p.lower)), -1)
    log_ratio = 2 * jnp.subtract(*jnp.broadcast_arrays(_log_scales(p), _log_scales(q)))
    of_shapes = (jnp.expm1(log_ratio) - log_ratio).sum(-1) + (shear * shear).sum((-2, -1))
    distance = _whiten(function, q, p.mean)
    return non_negative(0.5 * jnp.add(*jnp.broadcast_arrays(of_shapes, (distance**2).sum(-1))))
