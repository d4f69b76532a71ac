"""The continuous distributions over scalars."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from policysample import random
from policysample._core.arithmetic import HALF_LOG_TWO_PI, non_negative
from policysample._core.arrays import (
    broadcast_like,
    is_half,
    promote,
    promote_and_broadcast,
    upcast,
)
from policysample._core.autodiff import nan_safe
from policysample._core.errors import names_errors, public
from policysample._core.types import Array, ArrayLike, Shape
from policysample.distrax_compat._distribution import Distribution, Elementwise, as_value
from policysample.distrax_compat._node import as_floats, with_rank
from policysample.heads import beta as beta_head
from policysample.heads import normal
from policysample.random import Key


class Normal(Elementwise):
    """A Gaussian with mean `loc` and standard deviation `scale`, for each of their entries.

    Examples:
        >>> Normal(jnp.zeros((4, 2)), 1.0).log_prob(0.0).shape
        (4, 2)
    """

    # The formulas are in the scale. The `normal` head's are in its log, which would cost a `log`
    # and an `exp` more, and have no gradient at a scale of 0.
    _batched = ("_loc", "_scale")

    @names_errors
    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        self._loc, self._scale = as_floats(loc=loc, scale=scale)

    @property
    def loc(self) -> Array:
        """The means, in the shape of the batch."""
        return broadcast_like(self._loc, self._scale)

    @property
    def scale(self) -> Array:
        """The standard deviations, in the shape of the batch."""
        return broadcast_like(self._scale, self._loc)

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        x, loc, scale = promote(as_value(value, self.batch_shape), self._loc, self._scale)
        return nan_safe(_normal_log_density, x - with_rank(loc, x.ndim), scale)

    @public
    def cdf(self, value: ArrayLike) -> Array:
        return jax.scipy.special.ndtr(self._standardize(value))

    @public
    def log_cdf(self, value: ArrayLike) -> Array:
        return jax.scipy.special.log_ndtr(self._standardize(value))

    @public
    def survival_function(self, value: ArrayLike) -> Array:
        return jax.scipy.special.ndtr(-self._standardize(value))

    @public
    def log_survival_function(self, value: ArrayLike) -> Array:
        return jax.scipy.special.log_ndtr(-self._standardize(value))

    def entropy(self) -> Array:
        loc, scale = promote(self._loc, self._scale)
        return broadcast_like(jnp.log(scale) + (0.5 + HALF_LOG_TWO_PI), loc)

    def mean(self) -> Array:
        return self.loc

    def median(self) -> Array:
        return self.loc

    def mode(self) -> Array:
        return self.loc

    def stddev(self) -> Array:
        return self.scale

    def _standardize(self, value: ArrayLike) -> Array:
        x, loc, scale = promote(as_value(value, self.batch_shape), self._loc, self._scale)
        return (x - with_rank(loc, x.ndim)) * with_rank(1 / scale, x.ndim)

    def _samples_and_noise(self, key: Key, n: int) -> tuple[Array, Array]:
        loc, scale = promote(self._loc, self._scale)
        standard = normal.Params(jnp.zeros(self.batch_shape or 1, loc.dtype), 0.0)
        noise = normal.sample(key, standard, shape=n).reshape(n, *self.batch_shape)
        samples = loc[None] + scale[None] * noise
        dtype = jnp.result_type(self._loc, self._scale)
        return samples.astype(dtype), broadcast_like(noise, samples)

    def _sample_n(self, key: Key, n: int) -> Array:
        return self._samples_and_noise(key, n)[0]

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples, noise = self._samples_and_noise(key, n)
        if is_half(samples.dtype):
            # Use the rounded sample that the caller gets, or PPO's first ratio would not be 1.
            noise = lax.stop_gradient(self._standardize(samples))
        log_scale = nan_safe(jnp.log, upcast(self._scale).astype(noise.dtype))
        return samples, -0.5 * noise * noise - with_rank(log_scale + HALF_LOG_TWO_PI, noise.ndim)

    def _kl_to(self, other: Distribution) -> Array:
        q = self._require_family(other, Normal)
        ndim = max(self._loc.ndim, q._loc.ndim)
        p_loc, p_scale, q_loc, q_scale = (
            with_rank(x, ndim) for x in promote(self._loc, self._scale, q._loc, q._scale)
        )
        log_ratio, distance = 2 * jnp.log(p_scale / q_scale), (p_loc - q_loc) / q_scale
        return 0.5 * (non_negative(jnp.expm1(log_ratio) - log_ratio) + distance * distance)


@jax.custom_jvp
def _normal_log_density(deviation: Array, scale: Array) -> Array:
    return -0.5 * (deviation * (1 / scale)) ** 2 - (jnp.log(scale) + HALF_LOG_TWO_PI)


@functools.partial(_normal_log_density.defjvp, symbolic_zeros=True)
def _normal_log_density_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    """With no division but `1 / scale`, which XLA takes once for a scale that the batch shares."""
    deviation, scale = primals
    inverse = 1 / scale
    noise = deviation * inverse
    pairs = zip((-noise * inverse, (noise * noise - 1) * inverse), tangents, strict=True)
    # A fixed argument is left out, since its partial may overflow and `0 * inf` is NaN.
    tangent = sum(partial * dot for partial, dot in pairs if not isinstance(dot, SymbolicZero))
    return _normal_log_density(deviation, scale), tangent


class Beta(Elementwise):
    """A beta distribution on [0, 1], with mean `alpha / (alpha + beta)`, for each of their entries.

    A value of exactly 0 or 1 gets the mean density of the draws that round to it.
    """

    _batched = ("_alpha", "_beta")

    @names_errors
    def __init__(self, alpha: ArrayLike, beta: ArrayLike) -> None:
        self._alpha, self._beta = as_floats(alpha=alpha, beta=beta)

    @property
    def alpha(self) -> Array:
        """The concentrations that pull toward 1, in the shape of the batch."""
        return broadcast_like(self._alpha, self._beta)

    @property
    def beta(self) -> Array:
        """The concentrations that pull toward 0, in the shape of the batch."""
        return broadcast_like(self._beta, self._alpha)

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        x = as_value(value, self.batch_shape)
        params = self._params(x.shape[x.ndim - self._alpha.ndim :])
        return beta_head.log_prob(params, x[..., None])

    @public
    def cdf(self, value: ArrayLike) -> Array:
        a, b, x = promote_and_broadcast(self._alpha, self._beta, as_value(value, self.batch_shape))
        return lax.betainc(a, b, jnp.clip(x, 0, 1))

    def entropy(self) -> Array:
        return beta_head.entropy(self._params())

    def mean(self) -> Array:
        a, b = promote(self._alpha, self._beta)
        return a / (a + b)

    def mode(self) -> Array:
        return beta_head.mode(self._params())[..., 0]

    def variance(self) -> Array:
        a, b = promote(self._alpha, self._beta)
        return a / (a + b) * (b / (a + b)) / (a + b + 1)

    def _params(self, batch: Shape | None = None) -> beta_head.Params:
        """The head's parameters, with each entry as a row of its own."""
        alpha = self._alpha if batch is None else jnp.broadcast_to(self._alpha, batch)
        return beta_head.Params(alpha[..., None], with_rank(self._beta, alpha.ndim)[..., None])

    def _sample_n(self, key: Key, n: int) -> Array:
        return beta_head.sample(key, self._params(), shape=n)[..., 0]

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples, log_prob = beta_head.sample_and_log_prob(key, self._params(), shape=n)
        return samples[..., 0], log_prob

    def _kl_to(self, other: Distribution) -> Array:
        q = self._require_family(other, Beta)
        batch = jnp.broadcast_shapes(self.batch_shape, q.batch_shape)
        return beta_head.kl(self._params(batch), q._params(batch))


class Uniform(Elementwise):
    """A uniform distribution from `low` to `high`, for each of their entries."""

    _batched = ("_low", "_high")

    @names_errors
    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        self._low, self._high = as_floats(low=low, high=high)

    @property
    def low(self) -> Array:
        """The lower bounds, in the shape of the batch."""
        return broadcast_like(self._low, self._high)

    @property
    def high(self) -> Array:
        """The upper bounds, in the shape of the batch."""
        return broadcast_like(self._high, self._low)

    @property
    def range(self) -> Array:
        """`high - low`."""
        return jnp.subtract(*promote(self._high, self._low))

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        low, high, x = self._bounds_and_value(value)
        return jnp.where((x < low) | (x > high), -jnp.inf, -jnp.log(high - low))

    @public
    def cdf(self, value: ArrayLike) -> Array:
        low, high, x = self._bounds_and_value(value)
        return jnp.where(x < low, 0, jnp.where(x > high, 1, (x - low) / (high - low)))

    def entropy(self) -> Array:
        return jnp.log(self.range)

    def mean(self) -> Array:
        return 0.5 * jnp.add(*promote(self._low, self._high))

    def median(self) -> Array:
        return self.mean()

    def variance(self) -> Array:
        return self.range**2 / 12

    def _bounds_and_value(self, value: ArrayLike) -> list[Array]:
        return promote_and_broadcast(self._low, self._high, as_value(value, self.batch_shape))

    def _sample_n(self, key: Key, n: int) -> Array:
        low, high = promote(self._low, self._high)
        uniforms = jnp.moveaxis(random.uniform(key, (*self.batch_shape, n), low.dtype), -1, 0)
        samples = low[None] + (high - low)[None] * uniforms
        return samples.astype(jnp.result_type(self._low, self._high))

    def _kl_to(self, other: Distribution) -> Array:
        q = self._require_family(other, Uniform)
        low, high, q_low, q_high = promote_and_broadcast(self._low, self._high, q._low, q._high)
        log_ratio = jnp.log((q_high - q_low) / (high - low))
        return jnp.where((low < q_low) | (high > q_high), jnp.inf, log_ratio)
