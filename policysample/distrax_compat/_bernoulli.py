"""The elementwise Bernoulli distribution, on the `bernoulli` head with rows of one entry."""

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_float
from policysample._core.arrays import promote_and_broadcast, upcast
from policysample._core.errors import names_errors, public
from policysample._core.types import Array, ArrayLike, DTypeLike, Shape
from policysample._kernels.xla.elementwise import in_whole_vectors
from policysample._kernels.xla.exp import log_sigmoids
from policysample.distrax_compat._discrete import (
    check_one_given,
    log_or_masked,
    log_underflow,
    sample_dtype,
)
from policysample.distrax_compat._distribution import Distribution, as_value
from policysample.distrax_compat._node import as_floats
from policysample.heads import bernoulli
from policysample.random import Key


class Bernoulli(Distribution):
    """A distribution over 0 and 1 for each entry of the parameters.

    `log_prob` also takes a soft target between 0 and 1, and is then minus the cross-entropy.

    Args:
        logits: the log-odds of a 1.
        probs: the probabilities of a 1, in place of `logits`.
        dtype: the dtype of samples; boolean, integer or floating-point.
    """

    _batched = ("_logits", "_probs")

    @names_errors
    def __init__(
        self,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        dtype: DTypeLike = int,
    ) -> None:
        check_one_given(logits, probs)
        self._dtype = sample_dtype(dtype, allow_bool=True)
        self._probs = None
        if probs is not None:
            self._probs = upcast(as_float("probs", probs))
            self._logits = jnp.subtract(*_logs_of_both(self._probs))
        elif logits is not None:
            (self._logits,) = as_floats(logits=logits)

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def batch_shape(self) -> Shape:
        return self._logits.shape

    @property
    def logits(self) -> Array:
        """The log-odds of a 1."""
        return self._logits

    @property
    def probs(self) -> Array:
        """The probabilities of a 1."""
        return jax.nn.sigmoid(upcast(self._logits)) if self._probs is None else self._probs

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        parameter = self._logits if self._probs is None else self._probs
        parameter, x = promote_and_broadcast(parameter, as_value(value, self.batch_shape))

        def log_prob(parameter: Array, x: Array) -> Array:
            of_one, of_zero = (log_sigmoids if self._probs is None else _logs_of_both)(parameter)
            return _weighted(x, of_one) + _weighted(1 - x, of_zero)

        return in_whole_vectors(log_prob, parameter, x)

    @public
    def cdf(self, value: ArrayLike) -> Array:
        x, of_zero = promote_and_broadcast(as_value(value, self.batch_shape), self._of_zero())
        return jnp.where(x < 0, 0, jnp.where(x >= 1, 1, of_zero))

    def entropy(self) -> Array:
        return bernoulli.entropy(self._logits[..., None])

    def mean(self) -> Array:
        return self.probs

    def mode(self) -> Array:
        return bernoulli.mode(self._logits[..., None])[..., 0].astype(self._dtype)

    def variance(self) -> Array:
        return self.probs * self._of_zero()

    def _of_zero(self) -> Array:
        return jax.nn.sigmoid(-upcast(self._logits)) if self._probs is None else 1 - self._probs

    def _sample_n(self, key: Key, n: int) -> Array:
        return bernoulli.sample(key, self._logits[..., None], shape=n)[..., 0].astype(self._dtype)

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples, log_prob = bernoulli.sample_and_log_prob(key, self._logits[..., None], shape=n)
        return samples[..., 0].astype(self._dtype), log_prob

    def _kl_to(self, other: Distribution) -> Array:
        p, q = promote_and_broadcast(self._logits, self._of_family(other, Bernoulli)._logits)
        # A huge logit is as certain as an infinite one.
        p = jnp.where(jnp.isinf(q) & (p * jnp.sign(q) > -log_underflow(p)), q, p)
        return bernoulli.kl(p[..., None], q[..., None])


def _logs_of_both(probs: Array) -> tuple[Array, Array]:
    return log_or_masked(probs), log_or_masked(-probs, jnp.log1p, pole=-1)


def _weighted(weight: Array, log: Array) -> Array:
    """`weight * log`, in which an impossible value with no weight adds nothing."""
    return weight * jnp.where((weight == 0) & (log == -jnp.inf), 0, log)
