"""Distributions over arrays: products of independent ones, and Gaussians over vectors."""

import math

import jax.numpy as jnp

from policysample._core.arguments import as_count, as_float, as_square, broadcast_shape
from policysample._core.arithmetic import HALF_LOG_TWO_PI
from policysample._core.arrays import broadcast_like, identity_like, promote, upcast
from policysample._core.autodiff import nan_safe
from policysample._core.errors import names_errors, public, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.linalg.triangles import diagonal
from policysample._kernels.solve.xla import by_the_library
from policysample._kernels.xla.elementwise import sum_entries
from policysample._kernels.xla.rows import event_sum
from policysample.distrax_compat._continuous import Normal
from policysample.distrax_compat._distribution import Distribution, as_value
from policysample.distrax_compat._node import check_kind, with_rank
from policysample.heads import multivariate_normal
from policysample.linalg import cholesky
from policysample.random import Key

# A factor of this many entries is inverted even for one event, which `vmap` may make many.
_CHEAP_TO_INVERT = 32 * 32


class Product(Distribution):
    """The joint distribution of `_factors()` along their last `_ndims` batch axes."""

    _ndims: int

    def _factors(self) -> Distribution:
        raise NotImplementedError

    @property
    def event_shape(self) -> Shape:
        factors = self._factors()
        return factors.batch_shape[len(self.batch_shape) :] + factors.event_shape

    @property
    def batch_shape(self) -> Shape:
        shape = self._factors().batch_shape
        return shape[: len(shape) - self._ndims]

    @names_errors
    def log_prob(self, value: ArrayLike) -> Array:
        return self._total(self._factors().log_prob(value))

    @names_errors
    def log_cdf(self, value: ArrayLike) -> Array:
        return self._total(self._factors().log_cdf(value))

    def entropy(self) -> Array:
        return self._total(self._factors().entropy())

    def mean(self) -> Array:
        return self._factors().mean()

    def median(self) -> Array:
        return self._factors().median()

    def mode(self) -> Array:
        return self._factors().mode()

    def variance(self) -> Array:
        return self._factors().variance()

    def stddev(self) -> Array:
        return self._factors().stddev()

    def _total(self, x: Array) -> Array:
        for _ in range(self._ndims):
            x = event_sum(x)
        return x

    def _sample_n(self, key: Key, n: int) -> Array:
        return self._factors()._sample_n(key, n)

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples, log_prob = self._factors()._sample_n_and_log_prob(key, n)
        return samples, self._total(log_prob)

    def _kl_to(self, other: Distribution) -> Array:
        q = self._require_family(other, Product)
        return self._total(self._factors().kl_divergence(q._factors()))


class Independent(Product):
    """A distribution whose last batch axes become event axes, over which log-probabilities add.

    `reinterpreted_batch_ndims` counts those axes. None means all but the first.

    Examples:
        >>> policy = Independent(ps.distrax_compat.Bernoulli(jnp.zeros((4, 3))), 1)
        >>> policy.batch_shape, policy.event_shape
        ((4,), (3,))
    """

    _batched = ("_distribution",)

    @names_errors
    def __init__(
        self, distribution: Distribution, reinterpreted_batch_ndims: int | None = None
    ) -> None:
        check_kind("distribution", distribution, Distribution)
        batch, ndims = distribution.batch_shape, reinterpreted_batch_ndims
        self._distribution = distribution
        self._ndims = as_count(
            "reinterpreted_batch_ndims", len(batch[1:]) if ndims is None else ndims
        )
        if self._ndims > len(batch):
            raise value_error(
                f"reinterpreted_batch_ndims must be at most {len(batch)} for the batch shape "
                f"{batch}, got {ndims}"
            )

    @property
    def distribution(self) -> Distribution:
        """The distribution before its axes joined the event."""
        return self._distribution

    @property
    def reinterpreted_batch_ndims(self) -> int:
        """How many axes joined the event."""
        return self._ndims

    def _factors(self) -> Distribution:
        return self._distribution


class MultivariateNormalDiag(Product):
    """A Gaussian with mean `loc` and standard deviations `scale_diag`, each `[..., D]` or `[D]`.

    One of them may be None, for zeros or for ones.
    """

    _batched = ("_loc", "_scale_diag")
    _ndims = 1

    @names_errors
    def __init__(self, loc: ArrayLike | None = None, scale_diag: ArrayLike | None = None) -> None:
        mean = None if loc is None else _as_vectors("loc", loc)
        if scale_diag is not None:
            scale = _as_vectors("scale_diag", scale_diag)
        elif mean is not None:
            scale = jnp.ones(mean.shape[-1], mean.dtype)
        else:
            raise value_error("give loc or scale_diag, got neither")
        mean = jnp.zeros(scale.shape[-1], scale.dtype) if mean is None else mean
        ndim = len(broadcast_shape(loc=mean.shape, scale_diag=scale.shape))
        self._loc, self._scale_diag = with_rank(mean, ndim), with_rank(scale, ndim)

    @property
    def loc(self) -> Array:
        """The mean, `batch_shape + (D,)`."""
        return broadcast_like(self._loc, self._scale_diag)

    @property
    def scale_diag(self) -> Array:
        """The standard deviations, `batch_shape + (D,)`."""
        return broadcast_like(self._scale_diag, self._loc)

    def entropy(self) -> Array:
        loc, scale = promote(self._loc, self._scale_diag)
        return broadcast_like(_log_normalizer(scale) + 0.5 * scale.shape[-1], loc[..., 0])

    def covariance(self) -> Array:
        """Return the covariance matrix, `batch_shape + (D, D)`."""
        return self._triangular(True).covariance()

    def _total(self, x: Array) -> Array:
        is_shared = math.prod(self._scale_diag.shape[:-1]) == 1  # Then no entry takes a logarithm.
        return sum_entries(x) if is_shared else event_sum(x)

    def _factors(self) -> Normal:
        return Normal(self._loc, jnp.abs(self._scale_diag))

    def _triangular(self, is_lower: bool) -> "MultivariateNormalTri":
        scale = self._scale_diag[..., None]
        identity = with_rank(jnp.eye(scale.shape[-2], dtype=scale.dtype), scale.ndim)
        return MultivariateNormalTri(self._loc, scale * identity, is_lower)

    def _kl_to(self, other: Distribution) -> Array:
        if isinstance(other, MultivariateNormalTri):
            return self._triangular(other.is_lower)._kl_to(other)
        return super()._kl_to(other)


class MultivariateNormalTri(Distribution):
    """A Gaussian with mean `loc`, `[..., D]`, and covariance `scale_tri @ scale_tri.mT`.

    `scale_tri` is `[..., D, D]` or a shared `[D, D]`, and `is_lower` says which of its triangles is
    read. One of the two parameters may be None, for zeros or for the identity.
    """

    _batched = ("_loc", "_scale_tri")

    @names_errors
    def __init__(
        self,
        loc: ArrayLike | None = None,
        scale_tri: ArrayLike | None = None,
        is_lower: bool = True,
    ) -> None:
        mean = None if loc is None else _as_vectors("loc", loc)
        if scale_tri is not None:
            scale = as_square("scale_tri", scale_tri)
        elif mean is not None:
            scale = jnp.eye(mean.shape[-1], dtype=mean.dtype)
        else:
            raise value_error("give loc or scale_tri, got neither")
        mean = jnp.zeros(scale.shape[-1], scale.dtype) if mean is None else mean
        shapes = {"loc": mean.shape, "the rows of scale_tri": scale.shape[:-1]}
        ndim = len(broadcast_shape(**shapes))
        self._loc, self._scale_tri = with_rank(mean, ndim), with_rank(scale, ndim + 1)
        self._is_lower = bool(is_lower)

    @property
    def event_shape(self) -> Shape:
        return self._loc.shape[-1:]

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self._loc.shape[:-1], self._scale_tri.shape[:-2])

    @property
    def loc(self) -> Array:
        """The mean, `batch_shape + (D,)`."""
        return broadcast_like(self._loc, self._scale_tri[..., 0])

    @property
    def scale_tri(self) -> Array:
        """The factor, `batch_shape + (D, D)`, with zeros in the triangle that is not read."""
        triangle = jnp.tril if self._is_lower else jnp.triu
        return broadcast_like(triangle(self._scale_tri), self._loc[..., None])

    @property
    def is_lower(self) -> bool:
        """Whether the factor is lower triangular."""
        return self._is_lower

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        x = self._flip_if_upper(as_value(value, self.batch_shape + self.event_shape))
        mean, lower = map(jnp.asarray, self._params())
        if math.prod(lower.shape[:-2]) == 1 and lower.size <= max(x.size, _CHEAP_TO_INVERT):
            x, mean, lower = promote(x, mean, lower.reshape(lower.shape[-2:]))
            squared_distance = _squared_distance(x - with_rank(mean, x.ndim), lower)
            return -0.5 * squared_distance - _log_normalizer(diagonal(lower))
        mean = jnp.broadcast_to(upcast(mean), x.shape[x.ndim - self._loc.ndim :])
        return multivariate_normal.log_prob(multivariate_normal.Params(mean, lower), x)

    def entropy(self) -> Array:
        return multivariate_normal.entropy(self._params())

    def mean(self) -> Array:
        return self.loc

    def median(self) -> Array:
        return self.loc

    def mode(self) -> Array:
        return self.loc

    def variance(self) -> Array:
        return (upcast(self.scale_tri) ** 2).sum(-1)

    def covariance(self) -> Array:
        """Return the covariance matrix, `batch_shape + (D, D)`."""
        scale = upcast(self.scale_tri)
        return jnp.matmul(scale, scale.mT, precision="highest")

    def _flip_if_upper(self, x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
        """The head takes a lower factor, which an upper one is with the dimensions reversed."""
        return x if self._is_lower else jnp.flip(x, axes)

    def _params(self) -> multivariate_normal.Params:
        lower = jnp.tril(self._flip_if_upper(self._scale_tri, (-2, -1)))
        return multivariate_normal.Params(self._flip_if_upper(self._loc), lower)

    def _triangular(self, is_lower: bool) -> "MultivariateNormalTri":
        """The same distribution, with a factor of this kind."""
        if is_lower == self._is_lower:
            return self
        axes = () if is_lower else (-2, -1)
        lower = cholesky(jnp.flip(self.covariance(), axes))
        return MultivariateNormalTri(self._loc, jnp.flip(lower, axes), is_lower)

    def _sample_n(self, key: Key, n: int) -> Array:
        return self._flip_if_upper(multivariate_normal.sample(key, self._params(), shape=n))

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples, log_prob = multivariate_normal.sample_and_log_prob(key, self._params(), shape=n)
        return self._flip_if_upper(samples), log_prob

    def _kl_to(self, other: Distribution) -> Array:
        if not isinstance(other, MultivariateNormalDiag):
            other = self._require_family(other, MultivariateNormalTri)
        pair = self._params(), other._triangular(self._is_lower)._params()
        ndim = max(self._loc.ndim, other._loc.ndim)
        return multivariate_normal.kl(*(_with_batch_rank(params, ndim - 1) for params in pair))


def _with_batch_rank(params: multivariate_normal.Params, ndim: int) -> multivariate_normal.Params:
    mean, lower = map(jnp.asarray, params)
    return multivariate_normal.Params(with_rank(mean, ndim + 1), with_rank(lower, ndim + 2))


def _squared_distance(x: Array, lower: Array) -> Array:
    """For events that share a factor. One solve for all of them would gather a sharded batch."""
    inverse = by_the_library(lower, identity_like(lower), transposes=(False,), marked=False)
    noise = jnp.tensordot(inverse, x, (1, -1), precision="highest")
    return (noise * noise).sum(0)


def _log_normalizer(scales: Array) -> Array:
    """Summed before it is broadcast, since the batch often shares its scales."""
    return (nan_safe(jnp.log, jnp.abs(scales)) + HALF_LOG_TWO_PI).sum(-1)


def _as_vectors(name: str, value: ArrayLike) -> Array:
    x = as_float(name, value)
    if x.ndim == 0:
        raise value_error(f"{name} must have shape [..., D], got a scalar")
    return x
