"""Distributions over classes and over bits, on the `categorical` and `bernoulli` heads."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample import ops
from policysample._core.arguments import as_array, as_float, as_index, as_logits, common_shape
from policysample._core.arrays import (
    broadcast_like,
    indices_along,
    promote,
    promote_and_broadcast,
    upcast,
)
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check
from policysample._core.errors import names_errors, public, value_error
from policysample._core.types import Array, ArrayLike, DTypeLike, Shape
from policysample._divergence import divergence
from policysample._kernels.xla.elementwise import in_whole_vectors
from policysample._kernels.xla.exp import log_sigmoids
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns, row_max
from policysample.distrax_compat._distribution import Distribution, Elementwise, as_value
from policysample.distrax_compat._node import aligned, as_floats, joint_shape, with_rank
from policysample.heads import bernoulli, categorical
from policysample.random import Key


class Categorical(Distribution):
    """A distribution over `K` classes, from unnormalized `logits` or `probs`, `[..., K]`.

    To mask a class, give it a probability of 0, or a logit of `-inf` or a huge negative number.
    Samples have `dtype`, which is integer or floating-point.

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
        self._dtype = _sample_dtype(logits, probs, dtype, allow_bool=False)
        self._probs = None
        if probs is not None:
            weights = upcast(as_logits("probs", probs))
            total = jnp.where(weights < 0, jnp.nan, weights).sum(-1, keepdims=True)
            check("probs must be at least 0, with a positive sum", lambda: ~(total[..., 0] > 0))
            self._probs = nan_safe(jnp.divide, weights, total)
            self._logits = _log_or_masked(self._probs)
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
        """Return `logits`, under TensorFlow Probability's name."""
        return self.logits

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        x = as_array("value", value)
        if jnp.issubdtype(x.dtype, jnp.integer):
            action = as_index("value", value)
        else:
            number = upcast(as_value(x, ()))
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
        p, q = self._logits, self._require_family(other, Categorical)._logits
        p, q = with_rank(p, q.ndim), with_rank(q, p.ndim)
        common_shape(p=p.shape, q=q.shape)
        # A huge negative logit is a mask too, and `q` may rule out what it masks.
        return divergence(p, q, True, _log_underflow(p))


class Softmax(Categorical):
    """The categorical distribution of `logits / temperature`, with `Categorical`'s arguments.

    `temperature` is positive: a scalar, or an array with as many axes as `logits`, as `[..., 1]`.
    """

    _batched = (*Categorical._batched, "_unscaled_logits")

    @names_errors
    def __init__(
        self, logits: ArrayLike, temperature: ArrayLike = 1.0, dtype: DTypeLike = int
    ) -> None:
        self._temperature = as_float("temperature", temperature)
        self._unscaled_logits, t = _with_row_parameter(
            "logits", logits, temperature=self._temperature
        )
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


class _FromPreferences(Categorical):
    _batched = (*Categorical._batched, "_preferences")
    _preferences: Array

    @property
    def preferences(self) -> Array:
        """The value of each class, `[..., K]`."""
        return self._preferences

    def _set_probs(self, probs: Array, dtype: DTypeLike) -> None:
        """For probabilities that already sum to 1."""
        super().__init__(_log_or_masked(probs), dtype=dtype)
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


class Greedy(_FromPreferences):
    """The classes that tie for the largest of `preferences`, `[..., K]`, share the probability."""

    @names_errors
    def __init__(self, preferences: ArrayLike, dtype: DTypeLike = int) -> None:
        self._preferences = as_logits("preferences", preferences)
        self._set_probs(self._greedy_and_uniform()[0], dtype)


class EpsilonGreedy(_FromPreferences):
    """`Greedy`, mixed with the uniform distribution over the classes that are not `-inf`.

    `epsilon` is the probability of exploring: a scalar, or `[..., 1]`.

    Examples:
        >>> print(EpsilonGreedy([1.0, 2.0], epsilon=0.5).probs)
        [0.25 0.75]
    """

    @names_errors
    def __init__(self, preferences: ArrayLike, epsilon: ArrayLike, dtype: DTypeLike = int) -> None:
        self._epsilon = as_float("epsilon", epsilon)
        self._preferences, explore = _with_row_parameter(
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


def _with_row_parameter(name: str, values: ArrayLike, **rate: Array) -> list[Array]:
    """Both at one rank. Refuses a `[B]`, which would line up with the classes if there are `B`."""
    classes = as_logits(name, values)
    ((rate_name, x),) = rate.items()
    both = aligned(**{name: classes}, **rate)
    if x.ndim < classes.ndim and x.size > 1:
        raise value_error(
            f"{rate_name} must be a scalar or have as many axes as {name}, {classes.shape}, got "
            f"shape {x.shape}; for one in each row, write {rate_name}[..., None]"
        )
    return both


class Bernoulli(Elementwise):
    """A distribution over 0 and 1, for each entry of the `logits` or `probs` of a 1.

    `log_prob` also takes a soft target between 0 and 1, and is then minus the cross-entropy.
    Samples have `dtype`, which may also be boolean.
    """

    _batched = ("_logits", "_probs")

    @names_errors
    def __init__(
        self,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        dtype: DTypeLike = int,
    ) -> None:
        self._dtype = _sample_dtype(logits, probs, dtype, allow_bool=True)
        self._probs = None
        if probs is not None:
            self._probs = upcast(as_float("probs", probs))
            self._logits = jnp.subtract(*_log_probs_of_1_and_0(self._probs))
        elif logits is not None:
            (self._logits,) = as_floats(logits=logits)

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
        to_logs = log_sigmoids if self._probs is None else _log_probs_of_1_and_0

        def log_prob(parameter: Array, x: Array) -> Array:
            log_p1, log_p0 = to_logs(parameter)
            return _weighted(x, log_p1) + _weighted(1 - x, log_p0)

        return in_whole_vectors(log_prob, parameter, x)

    @public
    def cdf(self, value: ArrayLike) -> Array:
        x, p0 = promote_and_broadcast(as_value(value, self.batch_shape), self._prob_of_0())
        return jnp.where(x < 0, 0, jnp.where(x >= 1, 1, p0))

    def entropy(self) -> Array:
        return bernoulli.entropy(self._logits[..., None])

    def mean(self) -> Array:
        return self.probs

    def mode(self) -> Array:
        return bernoulli.mode(self._logits[..., None])[..., 0].astype(self._dtype)

    def variance(self) -> Array:
        return self.probs * self._prob_of_0()

    def _prob_of_0(self) -> Array:
        return jax.nn.sigmoid(-upcast(self._logits)) if self._probs is None else 1 - self._probs

    def _sample_n(self, key: Key, n: int) -> Array:
        return bernoulli.sample(key, self._logits[..., None], shape=n)[..., 0].astype(self._dtype)

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        samples, log_prob = bernoulli.sample_and_log_prob(key, self._logits[..., None], shape=n)
        return samples[..., 0].astype(self._dtype), log_prob

    def _kl_to(self, other: Distribution) -> Array:
        p, q = promote_and_broadcast(self._logits, self._require_family(other, Bernoulli)._logits)
        # A huge logit is as certain as an infinite one.
        p = jnp.where(jnp.isinf(q) & (p * jnp.sign(q) > -_log_underflow(p)), q, p)
        return bernoulli.kl(p[..., None], q[..., None])


def _log_probs_of_1_and_0(probs: Array) -> tuple[Array, Array]:
    return _log_or_masked(probs), _log_or_masked(-probs, jnp.log1p, pole=-1)


def _weighted(weight: Array, log: Array) -> Array:
    """`weight * log`, in which an impossible value with no weight adds nothing."""
    return weight * jnp.where((weight == 0) & (log == -jnp.inf), 0, log)


def _sample_dtype(logits: object, probs: object, dtype: DTypeLike, *, allow_bool: bool) -> np.dtype:
    """Check a constructor's arguments. Python's `int` and `float` mean JAX's default dtypes."""
    if (logits is None) == (probs is None):
        problem = "neither" if logits is None else "both"
        raise value_error(f"give one of logits and probs, got {problem}")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    kinds: tuple[Any, ...] = (jnp.integer, jnp.floating, *([jnp.bool_] * allow_bool))
    if not any(jnp.issubdtype(dtype, kind) for kind in kinds):
        raise value_error(f"dtype must be an integer or floating-point dtype, got {dtype}")
    return dtype


def _log_or_masked(x: Array, log: Callable[[Array], Array] = jnp.log, pole: float = 0) -> Array:
    """`log(x)`, which at its pole is `-inf` with a zero gradient, as a masked logit is."""
    return jnp.where(x == pole, -jnp.inf, log(jnp.where(x == pole, 1, x)))


def _log_underflow(logits: Array) -> float:
    """The log-odds below which a probability is 0, in the dtype that `logits` are computed in."""
    return math.log(jnp.finfo(jnp.promote_types(logits.dtype, jnp.float32)).smallest_normal)
