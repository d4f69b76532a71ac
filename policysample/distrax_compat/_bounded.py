"""The elementwise distributions on an interval."""

import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample._core.arrays import broadcast_like, promote, promote_and_broadcast
from policysample._core.errors import names_errors, public
from policysample._core.types import Array, ArrayLike, Shape
from policysample.distrax_compat._distribution import Distribution, as_value
from policysample.distrax_compat._node import as_floats, with_rank
from policysample.heads import beta as beta_head
from policysample.random import Key


class Beta(Distribution):
    """A beta distribution on [0, 1] for each entry of the parameters.

    A value of exactly 0 or 1 gets the mean density of the draws that round to it.

    Args:
        alpha: the concentrations that pull toward 1.
        beta: the concentrations that pull toward 0, which broadcast with `alpha`.
    """

    _batched = ("_alpha", "_beta")

    @names_errors
    def __init__(self, alpha: ArrayLike, beta: ArrayLike) -> None:
        self._alpha, self._beta = as_floats(alpha=alpha, beta=beta)

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self._alpha.shape, self._beta.shape)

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
        q = self._of_family(other, Beta)
        batch = jnp.broadcast_shapes(self.batch_shape, q.batch_shape)
        return beta_head.kl(self._params(batch), q._params(batch))


class Uniform(Distribution):
    """A uniform distribution from `low` to `high` for each entry of the parameters.

    Args:
        low: the lower bounds.
        high: the upper bounds, which broadcast with `low`.
    """

    _batched = ("_low", "_high")

    @names_errors
    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        self._low, self._high = as_floats(low=low, high=high)

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self._low.shape, self._high.shape)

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
        low, high, x = self._beside(value)
        return jnp.where((x < low) | (x > high), -jnp.inf, -jnp.log(high - low))

    @public
    def cdf(self, value: ArrayLike) -> Array:
        low, high, x = self._beside(value)
        return jnp.where(x < low, 0, jnp.where(x > high, 1, (x - low) / (high - low)))

    def entropy(self) -> Array:
        return jnp.log(self.range)

    def mean(self) -> Array:
        return 0.5 * jnp.add(*promote(self._low, self._high))

    def median(self) -> Array:
        return self.mean()

    def variance(self) -> Array:
        return self.range**2 / 12

    def _beside(self, value: ArrayLike) -> list[Array]:
        return promote_and_broadcast(self._low, self._high, as_value(value, self.batch_shape))

    def _sample_n(self, key: Key, n: int) -> Array:
        low, high = promote(self._low, self._high)
        shares = jnp.moveaxis(random.uniform(key, (*self.batch_shape, n), low.dtype), -1, 0)
        samples = low[None] + (high - low)[None] * shares
        return samples.astype(jnp.result_type(self._low, self._high))

    def _kl_to(self, other: Distribution) -> Array:
        q = self._of_family(other, Uniform)
        low, high, q_low, q_high = promote_and_broadcast(self._low, self._high, q._low, q._high)
        log_ratio = jnp.log((q_high - q_low) / (high - low))
        return jnp.where((low < q_low) | (high > q_high), jnp.inf, log_ratio)
