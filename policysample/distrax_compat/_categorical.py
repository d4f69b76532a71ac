"""Distributions over classes, on the `categorical` head."""

from typing import ClassVar

import jax.numpy as jnp
from jax import lax

from policysample import ops
from policysample._core.arguments import as_array, as_float, as_index, as_logits, common_shape
from policysample._core.arrays import broadcast_like, indices_along, promote, upcast
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check
from policysample._core.errors import names_errors, public, value_error
from policysample._core.types import Array, ArrayLike, DTypeLike, Shape
from policysample._divergence import divergence
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns, row_max
from policysample.distrax_compat._discrete import (
    check_one_given,
    log_or_masked,
    log_underflow,
    sample_dtype,
)
from policysample.distrax_compat._distribution import Distribution, as_value
from policysample.distrax_compat._node import aligned, joint_shape, with_rank
from policysample.heads import categorical
from policysample.random import Key


class Categorical(Distribution):
    """A distribution over the classes `0` to `K - 1`.

    To mask a class, give it a probability of 0, or a logit of `-inf` or a huge negative number.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.
        probs: unnormalized probabilities, `[..., K]`, in place of `logits`.
        dtype: the dtype of samples; integer or floating-point.

    Examples:
        >>> print(Categorical(probs=[1.0, 0.0, 3.0]).probs)
        [0.25 0.   0.75]
    """

    _batched: ClassVar[tuple[str, ...]] = ("_logits", "_probs")

    @names_errors
    def __init__(
        self,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        dtype: DTypeLike = int,
    ) -> None:
        check_one_given(logits, probs)
        self._dtype = sample_dtype(dtype, allow_bool=False)
        self._probs = None
        if probs is not None:
            weights = upcast(as_logits("probs", probs))
            total = jnp.where(weights < 0, jnp.nan, weights).sum(-1, keepdims=True)
            check("probs must be at least 0, with a positive sum", lambda: ~(total[..., 0] > 0))
            self._probs = nan_safe(jnp.divide, weights, total)
            self._logits = log_or_masked(self._probs)
        elif logits is not None:
            self._logits = as_logits("logits", logits)

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def batch_shape(self) -> Shape:
        return self._logits.shape[:-1]

    @property
    def num_categories(self) -> int:
        """The number of classes, `K`."""
        return self._logits.shape[-1]

    @property
    def logits(self) -> Array:
        """The normalized log-probabilities, `[..., K]`."""
        return ops.log_softmax(upcast(self._logits)) if self._probs is None else self._logits

    @property
    def probs(self) -> Array:
        """The probabilities, `[..., K]`."""
        return categorical.probs(self._logits) if self._probs is None else self._probs

    def logits_parameter(self) -> Array:
        """TensorFlow Probability's name for `logits`.

        Returns:
            The normalized log-probabilities, `[..., K]`.
        """
        return self.logits

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        given = as_array("value", value)
        if jnp.issubdtype(given.dtype, jnp.integer):
            action = as_index("value", value)
        else:
            number = upcast(as_value(given, ()))
            action = jnp.where(number == jnp.floor(number), number, -1).astype(jnp.int32)
        shape = joint_shape(**{"value": action.shape, "the distribution": self.batch_shape})
        logits, action = self._logits, jnp.broadcast_to(action, shape)
        if (batch := shape[len(shape) - len(self.batch_shape) :]) != self.batch_shape:
            logits = jnp.broadcast_to(upcast(logits), (*batch, self.num_categories))
        is_class = (action >= 0) & (action < self.num_categories)
        log_prob = categorical.log_prob(logits, jnp.where(is_class, action, 0))
        return jnp.where(broadcast_like(is_class, log_prob), log_prob, -jnp.inf)

    @public
    def cdf(self, value: ArrayLike) -> Array:
        x = upcast(as_value(value, self.batch_shape))
        probs = broadcast_like(self.probs, x[..., None])
        total = jnp.where(indices_along(probs, -1) > broadcast_like(x[..., None], probs), 0, probs)
        # The sum of all the probabilities may round to either side of 1.
        return jnp.where(x >= self.num_categories - 1, 1, jnp.minimum(total.sum(-1), 1))

    def entropy(self) -> Array:
        return categorical.entropy(self._logits)

    def mode(self) -> Array:
        return categorical.mode(self._logits).astype(self._dtype)

    def _sample_n(self, key: Key, n: int) -> Array:
        return categorical.sample(key, self._logits, shape=n).astype(self._dtype)

    def _kl_to(self, other: Distribution) -> Array:
        p, q = self._logits, self._of_family(other, Categorical)._logits
        p, q = with_rank(p, q.ndim), with_rank(q, p.ndim)
        common_shape(p=p.shape, q=q.shape)
        # A huge negative logit is a mask too, and `q` may rule out what it masks.
        return divergence(p, q, True, log_underflow(p))


class Softmax(Categorical):
    """The categorical distribution of `logits / temperature`.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.
        temperature: positive; a scalar, or an array with as many axes as `logits`, as `[..., 1]`.
        dtype: the dtype of samples; integer or floating-point.
    """

    _batched = (*Categorical._batched, "_unscaled_logits")

    @names_errors
    def __init__(
        self, logits: ArrayLike, temperature: ArrayLike = 1.0, dtype: DTypeLike = int
    ) -> None:
        self._temperature = as_float("temperature", temperature)
        self._unscaled_logits, t = _beside_classes("logits", logits, temperature=self._temperature)
        x, t = promote(self._unscaled_logits, t)
        check("temperature must be positive", lambda: ~(t > 0).all(-1))
        t = jnp.where(t > 0, t, jnp.nan)
        # A masked class must stay out of the division, or the temperature's gradient is NaN.
        masked = broadcast_like(x, t) == -jnp.inf
        super().__init__(jnp.where(masked, -jnp.inf, jnp.where(masked, 0, x) / t), dtype=dtype)

    @property
    def temperature(self) -> Array:
        """The temperature, as it was given."""
        return self._temperature

    @property
    def unscaled_logits(self) -> Array:
        """The logits before the division."""
        return self._unscaled_logits


class _Preferring(Categorical):
    _batched = (*Categorical._batched, "_preferences")
    _preferences: Array

    @property
    def preferences(self) -> Array:
        """The value of each class, `[..., K]`."""
        return self._preferences

    def _set_probs(self, probs: Array, dtype: DTypeLike) -> None:
        """For probabilities that already sum to 1."""
        super().__init__(log_or_masked(probs), dtype=dtype)
        self._probs = probs

    def _greedy_and_uniform(self) -> list[Array]:
        """Equal probabilities for the best classes, and for all that are not masked."""

        def members(x: Array, best: Array) -> tuple[Array, Array]:
            legal = x != -jnp.inf
            return ((x == best) & legal).astype(x.dtype), legal.astype(x.dtype)

        x = upcast(lax.stop_gradient(self._preferences))
        largest = row_max(x)
        best, *counts = as_columns(largest, *sum_pair(members, [x], largest))
        return [flags / count for flags, count in zip(members(x, best), counts, strict=True)]


class Greedy(_Preferring):
    """The classes that tie for the largest preference share all the probability.

    Args:
        preferences: the value of each class, `[..., K]`.
        dtype: the dtype of samples; integer or floating-point.
    """

    @names_errors
    def __init__(self, preferences: ArrayLike, dtype: DTypeLike = int) -> None:
        self._preferences = as_logits("preferences", preferences)
        self._set_probs(self._greedy_and_uniform()[0], dtype)


class EpsilonGreedy(_Preferring):
    """`Greedy`, mixed with the uniform distribution over the classes that are not `-inf`.

    Args:
        preferences: the value of each class, `[..., K]`.
        epsilon: the probability of exploring; a scalar or `[..., 1]`.
        dtype: the dtype of samples; integer or floating-point.

    Examples:
        >>> print(EpsilonGreedy([1.0, 2.0], epsilon=0.5).probs)
        [0.25 0.75]
    """

    @names_errors
    def __init__(self, preferences: ArrayLike, epsilon: ArrayLike, dtype: DTypeLike = int) -> None:
        self._epsilon = as_float("epsilon", epsilon)
        self._preferences, explore = _beside_classes(
            "preferences", preferences, epsilon=self._epsilon
        )
        if explore.shape[-1] != 1:
            raise value_error(f"epsilon must be a scalar or [..., 1], got {self._epsilon.shape}")
        greedy, uniform, explore = promote(*self._greedy_and_uniform(), explore)
        check("epsilon must lie in [0, 1]", lambda: ~((explore >= 0) & (explore <= 1)).all(-1))
        explore = jnp.where((explore >= 0) & (explore <= 1), explore, jnp.nan)
        self._set_probs((1 - explore) * greedy + explore * uniform, dtype)

    @property
    def epsilon(self) -> Array:
        """The probability of exploring, as it was given."""
        return self._epsilon


def _beside_classes(name: str, values: ArrayLike, **rate: Array) -> list[Array]:
    """Both at one rank. A `[B]` would be lined up with the classes whenever there are `B`."""
    classes = as_logits(name, values)
    ((rate_name, x),) = rate.items()
    both = aligned(**{name: classes}, **rate)
    if x.ndim < classes.ndim and x.size > 1:
        raise value_error(
            f"{rate_name} must be a scalar or have as many axes as {name}, {classes.shape}, got "
            f"shape {x.shape}; for one in each row, write {rate_name}[..., None]"
        )
    return both
