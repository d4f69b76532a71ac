"""A diagonal Gaussian truncated to `[low, high]`.

It stays accurate when the mean lies thousands of standard deviations outside the interval, and when
the interval is as narrow as 1e-30 standard deviations.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arithmetic import non_negative, tanh
from policysample._core.autodiff import with_gradient_of
from policysample._core.broadcasting import promote_and_broadcast
from policysample._core.dtypes import is_half, round_to
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample._kernels.elementwise import elementwise, for_each_sample
from policysample.heads import _gaussian
from policysample.heads._bounds import (
    Bounded,
    Bounds,
    as_bounded,
    both_intervals,
    with_given_bounds,
)
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._request import DrawRequest, as_action, as_pair, as_request
from policysample.heads._traits import Traits
from policysample.heads.truncated_normal._distribution import truncate
from policysample.random import Key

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


@public
def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw actions within the bounds, which are differentiable in the parameters.

    Entry `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d` of
    float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        The actions, `[*shape, ..., D]`, in the parameters' dtype.
    """
    given = _validate(params)
    return _sample(as_request(key, shape, offset, given.shape), given, False)[0]


@public
def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    A float16 or bfloat16 action gets the log-probability of its rounded value, as in `log_prob`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        The actions, `[*shape, ..., D]`, in the parameters' dtype, and their log-probabilities,
        `[*shape, ...]`, in float32 or wider.
    """
    given = _validate(params)
    return _sample(as_request(key, shape, offset, given.shape), given, True)


@public
def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        action: the actions, `[*samples, ..., D]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, in float32 or wider. An action beyond a bound
        gives `-inf`.
    """
    given = _validate(params)
    return _log_prob(given, as_action("action", action, given.shape))


@public
def entropy(params: Params) -> Array:
    """The entropy of each distribution, in nats.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.

    Returns:
        The entropies, `[...]`, in float32 or wider.
    """
    return _entropy(_validate(params))


@public
def kl(p: Params, q: Params) -> Array:
    """The KL divergence KL(p || q), in nats.

    Args:
        p: the first distributions' `Params`.
        q: the second distributions' `Params`. The batch axes broadcast with those of `p`.

    Returns:
        The divergences, `[...]`, in float32 or wider. One is `+inf` where `p` reaches beyond the
        bounds of `q`.
    """
    return _kl(*as_pair(_validate, p, q))


@public
def mode(params: Params) -> Array:
    """The greedy action, which is the mean clipped to the bounds.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.

    Returns:
        The actions, `[..., D]`, in the parameters' dtype.
    """
    return _mode(_validate(params))


@public
def output_size(size: int) -> int:
    """The number of network outputs that `from_output` takes.

    Args:
        size: the number of action dimensions, `D`.

    Returns:
        `2 * size`: a mean and a `log_std` for each dimension.
    """
    return _gaussian.output_size(size)


@public
def from_output(
    flat: ArrayLike, size: int, *, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Params:
    """Split a network's output as `ps.normal.from_output` does, and fit it to the bounds.

    Where both bounds are finite, tanh keeps the mean between them, and the standard deviation is in
    units of `(high - low) / 2`.

    Args:
        flat: the network's output, `[..., 2 * size]`.
        size: the number of action dimensions, `D`.
        low: the lower bounds, which broadcast to `[..., size]`. None means -1.
        high: the upper bounds, which broadcast to `[..., size]`. None means 1.

    Returns:
        `Params` of shape `[..., size]`, in the dtype of `flat`. Bounds that you give are broadcast
        to that shape.

    Raises:
        ValueError: if the last axis of `flat` is not `output_size(size)` long.

    Examples:
        >>> params = ps.truncated_normal.from_output([0.0, 0.0], 1, low=0, high=10)
        >>> print(params.mean, jnp.exp(params.log_std).round())
        [5.] [5.]
    """
    given = _validate(Params(*_gaussian.from_output(flat, size), low, high))
    mean, log_std = _fit_to_bounds(given)
    return with_given_bounds(Params(mean, log_std, low, high), given.bounds)


def _validate(params: Params, name: str = "params") -> Bounded:
    return as_bounded(params, as_gaussian(name, params, Params))


@jax.jit
def _fit_to_bounds(unit: Bounded) -> Gaussian:
    mean, log_std, low, high = promote_and_broadcast(*unit.base, *unit.bounds)
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    interval = Bounds(jnp.where(finite, low, -1), jnp.where(finite, high, 1))
    mean = jnp.where(finite, interval.center + interval.radius * tanh(mean), mean)
    log_std += jnp.log(interval.radius)
    return Gaussian(mean.astype(unit.action_dtype), log_std.astype(unit.action_dtype))


def _interval(given: Bounded) -> Bounds:
    return given.interval(given.base.computed().mean, allow_infinite=True)


@jax.jit(static_argnums=2)
def _sample(
    request: DrawRequest, given: Bounded, with_log_prob: bool
) -> tuple[Array, Array | None]:
    dtype = given.action_dtype

    def draw(gaussian: Gaussian, interval: Bounds, uniforms: Array) -> tuple[Array, Array | None]:
        truncated = truncate(gaussian, interval)
        distance = truncated.quantile(uniforms)
        action = interval.clip(truncated.mode + jnp.exp(truncated.log_std) * distance)
        if is_half(dtype):
            distance = with_gradient_of(distance, truncated.distance_to(round_to(action, dtype)))
        return action.astype(dtype), truncated.log_density(distance) if with_log_prob else None

    uniforms = request.uniforms(given.shape)
    gaussian = for_each_sample(given.base, uniforms)
    action, logs = elementwise(draw, gaussian, _interval(given), uniforms)
    return action, None if logs is None else logs.sum(-1)


@jax.jit
def _log_prob(given: Bounded, action: Array) -> Array:
    def log_density(gaussian: Gaussian, interval: Bounds, action: Array) -> Array:
        truncated = truncate(gaussian, interval)
        return truncated.log_density(truncated.distance_to(interval.clip(action)))

    interval = given.interval(action, allow_infinite=True)
    logs = elementwise(log_density, for_each_sample(given.base, action), interval, action)
    return given.log_prob(action, logs)


@jax.jit
def _entropy(given: Bounded) -> Array:
    return elementwise(truncate, given.base, _interval(given)).entropy().sum(-1)


@jax.jit
def _kl(p: Bounded, q: Bounded) -> Array:
    pairs = ((given.base, _interval(given)) for given in (p, q))
    first, second = elementwise(lambda p, q: (truncate(*p), truncate(*q)), *pairs)
    terms = first.kl(second)
    inner, outer = both_intervals(p, q, terms, allow_infinite=True)
    return jnp.where(inner.reaches_beyond(outer), jnp.inf, non_negative(terms.sum(-1)))


@jax.jit
def _mode(given: Bounded) -> Array:
    interval = _interval(given)
    mode = jnp.where(jnp.isnan(interval.low), jnp.nan, interval.clip(given.base.computed().mean))
    return mode.astype(given.action_dtype)


def _initial_output(size: int, *, low: Any = -1.0, high: Any = 1.0) -> np.ndarray:
    """The mean starts at its only bound, which it could take too long to reach from zero."""
    mean = np.where(np.isinf(low) == np.isinf(high), 0, np.where(np.isinf(low), high, low))
    return np.concatenate([np.broadcast_to(mean, size), np.zeros(size)], dtype=np.float32)


traits = Traits(
    takes_bounds=True, keeps_to_bounds=True, scales_with_bounds=True, initial_output=_initial_output
)
