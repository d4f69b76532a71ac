"""A diagonal Gaussian truncated to `[low, high]`.

It stays accurate when the mean lies thousands of standard deviations outside the interval, and when
the interval is as narrow as 1e-30 standard deviations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import non_negative, tanh
from policysample._core.arrays import is_half, promote_and_broadcast, round_to
from policysample._core.autodiff import nan_safe, with_gradient_of
from policysample._core.types import Array, ArrayLike
from policysample._kernels.xla.elementwise import (
    elementwise,
    for_each_sample,
    in_whole_vectors,
    where_rare,
)
from policysample.heads import _gaussian
from policysample.heads._bounds import (
    Bounded,
    Bounds,
    as_bounded,
    both_intervals,
    jit_with_bounds,
    with_given_bounds,
)
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._traits import Traits
from policysample.heads.truncated_normal._central import Central, central
from policysample.heads.truncated_normal._distribution import TruncatedNormal, truncate

__all__ = [
    "Params",
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]


class Params(NamedTuple):
    """The parameters of the Gaussian before truncation, and the action's bounds.

    The bounds may be infinite. They are rounded inward to the action's dtype, and give NaN unless
    `low < high`.

    Attributes:
        mean: the Gaussian's mean, `[..., D]`.
        log_std: the log of its standard deviation: `[..., D]` for each state, `[D]` shared by all
            states, or a scalar.
        low: the lower bounds, which must broadcast to `[..., D]`. None means -1.
        high: the upper bounds, which must broadcast to `[..., D]`. None means 1.

    Examples:
        >>> half = ps.truncated_normal.Params([0.0], [0.0], low=0, high=jnp.inf)
        >>> print(f"{ps.truncated_normal.entropy(half):.4f}")
        0.7258
    """

    mean: ArrayLike
    log_std: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


def _validate(params: Params, name: str = "params") -> Bounded:
    return as_bounded(params, as_gaussian(params, name))


_Truncated = Central | TruncatedNormal
_kit = Kit(__name__, Params, _validate, "the `Params`, with a mean `[..., D]` and optional bounds")


@_kit.sample
def sample(request: DrawRequest, given: Bounded) -> Array:
    """Draw actions within the bounds, which are differentiable in the parameters.

    Entry `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d` of
    float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.
    """
    return _sample(request, given, False)[0]


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, given: Bounded) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    A float16 or bfloat16 action gets the log-probability of its rounded value, as in `log_prob`.
    """
    return _sample(request, given, True)


@_kit.log_prob
@jax.jit
def log_prob(given: Bounded, action: Array) -> Array:
    """The log-density of each action, summed over its `D` dimensions, or `-inf` beyond a bound."""

    def log_density(truncated: _Truncated, interval: Bounds, action: Array) -> Array:
        return truncated.log_density(truncated.distance_to(interval.clip(action)))

    interval = given.interval(action, allow_infinite=True)
    logs = _of_truncated(log_density, for_each_sample(given.base, action), interval, action)
    return given.log_prob(action, logs)


@_kit.entropy
@jax.jit
def entropy(given: Bounded) -> Array:
    truncated = elementwise(truncate, given.base, _interval(given))
    return nan_safe(TruncatedNormal.entropy, truncated).sum(-1)


@_kit.kl
@jax.jit
def kl(p: Bounded, q: Bounded) -> Array:
    """The KL divergence KL(p || q) in nats, or `+inf` where `p` reaches beyond `q`'s bounds."""
    pairs = ((given.base, _interval(given)) for given in (p, q))
    first, second = elementwise(lambda p, q: (truncate(*p), truncate(*q)), *pairs)
    terms = nan_safe(TruncatedNormal.kl, first, second)
    inner, outer = both_intervals(p, q, terms, allow_infinite=True)
    return jnp.where(inner.reaches_beyond(outer), jnp.inf, non_negative(terms.sum(-1)))


@_kit.mode
@jax.jit
def mode(given: Bounded) -> Array:
    """The greedy action, which is the mean clipped to the bounds."""
    interval = _interval(given)
    mode = jnp.where(jnp.isnan(interval.low), jnp.nan, interval.clip(given.base.computed().mean))
    return mode.astype(given.action_dtype)


@_kit.output_size
def output_size(size: int) -> int:
    """`2 * size`: a mean and a `log_std` for each dimension."""
    return 2 * size


@_kit.from_output_and_bounds
@jit_with_bounds
def from_output(flat: Array, size: int, low: Any, high: Any) -> Params:
    """Split a network's output as `ps.normal.from_output` does, and fit it to the bounds.

    Where both bounds are finite, tanh keeps the mean between them, and the standard deviation is in
    units of `(high - low) / 2`.

    Examples:
        >>> params = ps.truncated_normal.from_output([0.0, 0.0], 1, low=0, high=10)
        >>> print(params.mean, jnp.exp(params.log_std).round())
        [5.] [5.]
    """
    mean, log_std = _gaussian.from_output(flat)
    given = _validate(Params(mean, log_std, low, high))
    mean, log_std = _fit_to_bounds(given)
    return with_given_bounds(Params(mean, log_std, low, high), given.bounds)


def _fit_to_bounds(unit: Bounded) -> Gaussian:
    mean, log_std, low, high = promote_and_broadcast(*unit.base, *unit.bounds)
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    interval = Bounds(jnp.where(finite, low, -1), jnp.where(finite, high, 1))
    mean = jnp.where(finite, interval.center + interval.radius * nan_safe(tanh, mean), mean)
    log_std += jnp.log(interval.radius)
    return Gaussian(mean.astype(unit.action_dtype), log_std.astype(unit.action_dtype))


def _interval(given: Bounded) -> Bounds:
    return given.interval(given.base.computed().mean, allow_infinite=True)


def _of_truncated(f: Callable[..., Any], gaussian: Gaussian, interval: Bounds, x: Array) -> Any:
    """An elementwise `f(truncated, interval, x)`. Each entry takes the form that its mean needs."""

    def usual(gaussian: Gaussian, interval: Bounds, x: Array) -> Any:
        return f(central(gaussian, interval), interval, x)

    def rare(gaussian: Gaussian, interval: Bounds, x: Array) -> Any:
        return f(truncate(gaussian, interval), interval, x)

    def either(*arguments: Any) -> Any:
        (mean, _), interval, _ = arguments
        outside = (mean < interval.low) | (mean > interval.high)

        def only_where(flags: Array) -> Any:  # The other form's gradient may be 0 * inf.
            return jax.tree.map(lambda x: jnp.where(flags, x, lax.stop_gradient(x)), arguments)

        inside = in_whole_vectors(usual, *only_where(~outside))
        return where_rare(outside, rare, only_where(outside), inside)

    return nan_safe(either, gaussian, interval, x)


@jax.jit(static_argnums=2)
def _sample(
    request: DrawRequest, given: Bounded, with_log_prob: bool
) -> tuple[Array, Array | None]:
    dtype = given.action_dtype

    def draw(truncated: _Truncated, interval: Bounds, uniforms: Array) -> tuple[Array, Any]:
        distance = truncated.quantile(uniforms)
        action = interval.clip(truncated.mode + jnp.exp(truncated.log_std) * distance)
        if is_half(dtype):
            distance = with_gradient_of(distance, truncated.distance_to(round_to(action, dtype)))
        return action, truncated.log_density(distance) if with_log_prob else None

    uniforms = request.uniforms(given.shape)
    gaussian = for_each_sample(given.base, uniforms)
    action, logs = _of_truncated(draw, gaussian, _interval(given), uniforms)
    return action.astype(dtype), None if logs is None else logs.sum(-1)


def _initial_output(size: int, *, low: Any = -1.0, high: Any = 1.0) -> np.ndarray:
    """The mean starts at its only bound, which it could take too long to reach from zero."""
    mean = np.where(np.isinf(low) == np.isinf(high), 0, np.where(np.isinf(low), high, low))
    return np.concatenate([np.broadcast_to(mean, size), np.zeros(size)], dtype=np.float32)


traits = Traits(
    takes_bounds=True, keeps_to_bounds=True, scales_with_bounds=True, initial_output=_initial_output
)
