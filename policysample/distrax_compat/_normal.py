"""The elementwise Gaussian.

Its noise is the `normal` head's. Its formulas are in the scale: the head's are in the log of the
scale, which would cost a `log` and an `exp` more, and have no gradient at a scale of 0.
"""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import HALF_LOG_TWO_PI, non_negative
from policysample._core.arrays import broadcast_like, is_half, promote, upcast
from policysample._core.autodiff import nan_safe
from policysample._core.errors import names_errors, public
from policysample._core.types import Array, ArrayLike, Shape
from policysample.distrax_compat._distribution import Distribution, as_value
from policysample.distrax_compat._node import as_floats, with_rank
from policysample.heads import normal
from policysample.random import Key


class Normal(Distribution):
    """A Gaussian for each entry of the parameters.

    Args:
        loc: the means.
        scale: the standard deviations, which broadcast with `loc`.

    Examples:
        >>> Normal(jnp.zeros((4, 2)), 1.0).log_prob(0.0).shape
        (4, 2)
    """

    _batched = ("_loc", "_scale")

    @names_errors
    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        self._loc, self._scale = as_floats(loc=loc, scale=scale)

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self._loc.shape, self._scale.shape)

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
        return self._log_density(self._squared_noise(value))

    @public
    def cdf(self, value: ArrayLike) -> Array:
        return jax.scipy.special.ndtr(self._noise_of(value))

    @public
    def log_cdf(self, value: ArrayLike) -> Array:
        return jax.scipy.special.log_ndtr(self._noise_of(value))

    @public
    def survival_function(self, value: ArrayLike) -> Array:
        return jax.scipy.special.ndtr(-self._noise_of(value))

    @public
    def log_survival_function(self, value: ArrayLike) -> Array:
        return jax.scipy.special.log_ndtr(-self._noise_of(value))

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

    def _noise_of(self, value: ArrayLike) -> Array:
        x, loc, scale = promote(as_value(value, self.batch_shape), self._loc, self._scale)
        return (x - with_rank(loc, x.ndim)) * with_rank(1 / scale, x.ndim)

    def _squared_noise(self, value: ArrayLike) -> Array:
        x, loc, scale = promote(as_value(value, self.batch_shape), self._loc, self._scale)
        inverse = nan_safe(jnp.reciprocal, scale)
        return nan_safe(lambda x, y: (x * y) ** 2, x - with_rank(loc, x.ndim), inverse)

    def _log_density(self, squares: Array) -> Array:
        log_scale = nan_safe(jnp.log, upcast(self._scale).astype(squares.dtype))
        return -0.5 * squares - with_rank(log_scale + HALF_LOG_TWO_PI, squares.ndim)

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
            noise = lax.stop_gradient(self._noise_of(samples))
        return samples, self._log_density(noise * noise)

    def _kl_to(self, other: Distribution) -> Array:
        q = self._of_family(other, Normal)
        ndim = max(self._loc.ndim, q._loc.ndim)
        p_loc, p_scale, q_loc, q_scale = (
            with_rank(x, ndim) for x in promote(self._loc, self._scale, q._loc, q._scale)
        )
        log_ratio, distance = 2 * jnp.log(p_scale / q_scale), (p_loc - q_loc) / q_scale
        return 0.5 * (non_negative(jnp.expm1(log_ratio) - log_ratio) + distance * distance)
