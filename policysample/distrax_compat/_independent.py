"""Batch axes of a distribution, taken as the axes of one event."""

from policysample._core.arguments import as_count
from policysample._core.errors import names_errors, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.xla.rows import event_sum
from policysample.distrax_compat._distribution import Distribution
from policysample.distrax_compat._node import check_kind
from policysample.random import Key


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
        return event_sum(x, self._ndims)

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

    Args:
        distribution: the batch of independent distributions.
        reinterpreted_batch_ndims: how many axes join the event. None means all but the first.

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
