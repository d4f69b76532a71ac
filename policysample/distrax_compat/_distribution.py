"""The methods of every distribution, and the defaults by which one follows from another."""

import math
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_array, as_float, as_shape, check_own_noise
from policysample._core.errors import public, value_error
from policysample._core.sharding import varying_like
from policysample._core.types import Array, ArrayLike, PyTree, Shape, ShapeLike
from policysample.distrax_compat._node import Node, check_kind, joint_shape
from policysample.random import Key

_Kind = TypeVar("_Kind")


class Distribution(Node):
    """A batch of distributions. A sample has shape `sample_shape + batch_shape + event_shape`.

    As in distrax, a subclass defines `event_shape`, `log_prob` and `_sample_n(key, n)`, which
    stacks `n` samples. A method that a distribution lacks raises `NotImplementedError`. The methods
    share these arguments:

    - `seed`: a JAX key, a `ps.random.Stream` or an integer.
    - `sample_shape`: the sample axes, as one size or a sequence of sizes.
    - `value`: events, whose leading axes broadcast with the batch.
    - `other_dist`: a distribution of the same family, whose batch broadcasts with this one.
    """

    # JAX clamps an index that is out of range, so iterating by `__getitem__` would never end.
    __iter__ = None

    @property
    def event_shape(self) -> Shape:
        """The shape of one sample from one distribution."""
        raise self._lacks("event_shape")

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch."""
        shape = self._one_sample().shape[1:]
        return shape[: len(shape) - len(self.event_shape)]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of samples."""
        return self._one_sample().dtype

    @public
    def sample(self, *, seed: int | Key, sample_shape: ShapeLike = ()) -> Array:
        """Return samples. Continuous ones are differentiable in the parameters."""
        return _draw(self, self._sample_n, seed, sample_shape)

    @public
    def sample_and_log_prob(
        self, *, seed: int | Key, sample_shape: ShapeLike = ()
    ) -> tuple[Array, Array]:
        """Return the same samples as `sample`, and their log-probabilities."""
        return _draw(self, self._sample_n_and_log_prob, seed, sample_shape)

    def log_prob(self, value: ArrayLike) -> Array:
        """Return each event's log-probability or log-density, in float32 or wider."""
        raise self._lacks("log_prob")

    def prob(self, value: ArrayLike) -> Array:
        """Return `exp(log_prob(value))`."""
        return jnp.exp(self.log_prob(value))

    def cdf(self, value: ArrayLike) -> Array:
        """Return the probability that no entry of a sample exceeds that of `value`."""
        return jnp.exp(self.log_cdf(value))

    def log_cdf(self, value: ArrayLike) -> Array:
        """Return `log(cdf(value))`."""
        if type(self).cdf is Distribution.cdf:
            raise self._lacks("cdf or log_cdf")
        return jnp.log(self.cdf(value))

    def survival_function(self, value: ArrayLike) -> Array:
        """Return `1 - cdf(value)`, for scalar events."""
        if self.event_shape:
            raise self._lacks("survival_function")
        return 1 - self.cdf(value)

    def log_survival_function(self, value: ArrayLike) -> Array:
        """Return `log(1 - cdf(value))`, for scalar events."""
        if self.event_shape:
            raise self._lacks("log_survival_function")
        return jnp.log1p(-self.cdf(value))

    def entropy(self) -> Array:
        """Return the entropy in nats, of shape `batch_shape`."""
        raise self._lacks("entropy")

    def mean(self) -> Array:
        """Return the mean, of shape `batch_shape + event_shape`."""
        raise self._lacks("mean")

    def median(self) -> Array:
        """Return the median of each entry."""
        raise self._lacks("median")

    def mode(self) -> Array:
        """Return the most likely event."""
        raise self._lacks("mode")

    def variance(self) -> Array:
        """Return the variance of each entry."""
        if type(self).stddev is Distribution.stddev:
            raise self._lacks("variance or stddev")
        return self.stddev() ** 2

    def stddev(self) -> Array:
        """Return the standard deviation of each entry."""
        return jnp.sqrt(self.variance())

    @public
    def kl_divergence(self, other_dist: "Distribution") -> Array:
        """Return KL(self || other_dist), in nats and in closed form."""
        check_kind("other_dist", other_dist, Distribution)
        joint_shape(**{"the batch": self.batch_shape, "that of other_dist": other_dist.batch_shape})
        if self.event_shape != other_dist.event_shape:
            raise value_error(
                f"other_dist must have the event shape {self.event_shape}, "
                f"got {other_dist.event_shape}"
            )
        return self._kl_to(other_dist)

    def cross_entropy(self, other_dist: "Distribution") -> Array:
        """Return the mean of `-other_dist.log_prob` under this distribution."""
        kl = self.kl_divergence(other_dist)
        return kl + jnp.broadcast_to(self.entropy(), kl.shape)

    def __getitem__(self, index: Any) -> Self:
        """The distributions at an index into the batch axes."""
        if any(isinstance(x, Node) for x in self._parameters()):
            raise self._lacks("indexing")
        batch, index = self.batch_shape, index if isinstance(index, tuple) else (index,)
        if not any(part is ... for part in index):
            index = (*index, ...)

        def take(x: Array) -> Array:
            own = x.shape[len(batch) :]
            return jnp.broadcast_to(x, batch + own)[*index, *(slice(None) for _ in own)]

        return self._map_parameters(take)

    def _sample_n(self, key: Key, n: int) -> Array:
        raise self._lacks("_sample_n")

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples = self._sample_n(key, n)
        return samples, self.log_prob(samples)

    def _kl_to(self, other: "Distribution") -> Array:
        raise self._lacks("kl_divergence")

    def _require_family(self, other: "Distribution", family: type[_Kind]) -> _Kind:
        if not isinstance(other, family):
            raise self._lacks(f"kl_divergence to {other.name}")
        return other

    def _one_sample(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(lambda: self._sample_n(varying_like(jax.random.key(0), self), 1))

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name} has no {what}")


class Elementwise(Distribution):
    """A scalar distribution for each entry of its parameters."""

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(*(x.shape for x in self._parameters()))


def as_value(value: ArrayLike, shape: Shape) -> Array:
    """Floating-point events, broadcast with a distribution of this `batch_shape + event_shape`."""
    x = as_array("value", value)
    x = as_float("value", x.astype(jnp.float32) if x.dtype == jnp.bool_ else x)
    return jnp.broadcast_to(x, joint_shape(**{"value": x.shape, "the distribution": shape}))


def _draw(distribution: Distribution, sample_n: Any, seed: Any, sample_shape: ShapeLike) -> PyTree:
    shape = as_shape("sample_shape", sample_shape)
    key = jax.random.key(seed) if isinstance(seed, int | np.integer) else seed
    check_own_noise(distribution, key)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), sample_n(key, math.prod(shape)))
