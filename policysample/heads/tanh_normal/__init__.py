"""A diagonal Gaussian squashed by tanh into `[low, high]`, as SAC uses.

Once the raw (pre-tanh) value passes about 9, a float32 action lies on its bound, and the raw value
cannot be recovered from it. `sample_and_log_prob` works from the raw value, so it stays exact. If
you need the log-probability of such an action later, as PPO does, store the raw value: draw it from
`ps.normal` with the same key, and use `squash` and `log_prob_raw`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample._core.arithmetic import tanh
from policysample._core.autodiff import with_gradient_of
from policysample._core.broadcasting import broadcast_like
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample._kernels.elementwise import elementwise
from policysample.heads import _gaussian, normal
from policysample.heads._bounds import (
    Bounded,
    Bounds,
    as_bounded,
    both_intervals,
    coarser,
    kl_if_equal,
    with_given_bounds,
)
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._request import DrawRequest, as_action, as_pair, as_request
from policysample.heads._traits import RawActions, Traits
from policysample.heads.tanh_normal._jacobian import log_tanh_slope, mean_log_tanh_slope
from policysample.random import Key

__all__ = [
    "Params",
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "log_prob_raw",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
    "squash",
]


class Params(NamedTuple):
    """The parameters of the Gaussian before tanh, and the action's bounds.

    The bounds are rounded inward to the action's dtype. They give NaN unless they are finite, with
    `low < high`.

    Attributes:
        mean: the Gaussian's mean, `[..., D]`.
        log_std: the log of its standard deviation: `[..., D]` for each state, `[D]` shared by all
            states, or a scalar.
        low: the lower bounds, which must broadcast to `[..., D]`. None means -1.
        high: the upper bounds, which must broadcast to `[..., D]`. None means 1.

    Examples:
        >>> print(ps.tanh_normal.mode(ps.tanh_normal.Params([0.0], [0.0], low=-2, high=6)))
        [2.]
    """

    mean: ArrayLike
    log_std: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


@public
def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw `squash` of what `ps.normal.sample` draws, which is differentiable in the parameters.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        The actions, `[*shape, ..., D]`, in the parameters' dtype. `low <= action <= high` holds
        exactly.
    """
    given = _validate(params)
    return _sample(as_request(key, shape, offset, given.shape), given)[0]


@public
def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    The log-probabilities come from the raw values, so they are exact even where tanh saturates.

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
    return _sample(as_request(key, shape, offset, given.shape), given)


@public
def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions.

    An action exactly on a bound is evaluated half a rounding step inside it, so its log-probability
    and gradient are finite.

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
def squash(params: Params, raw: ArrayLike) -> Array:
    """Turn raw values into actions: `tanh(raw)`, rescaled from [-1, 1] to the bounds.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        raw: the values before tanh, `[*samples, ..., D]`, with optional leading sample axes.

    Returns:
        The actions, in the shape of `raw` and the parameters' dtype.
    """
    given = _validate(params)
    return _squash(given, as_action("raw", raw, given.shape))


@public
def log_prob_raw(params: Params, raw: ArrayLike) -> Array:
    """The log-probability of the action `squash(params, raw)`, exact even where tanh saturates.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        raw: the values before tanh, `[*samples, ..., D]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, in float32 or wider.

    Examples:
        >>> print(f"{ps.tanh_normal.log_prob_raw(ps.tanh_normal.Params([12.0], 0.0), [12.0]):.4f}")
        21.6948
    """
    given = _validate(params)
    return _log_prob_raw(given, as_action("raw", raw, given.shape))


@public
def entropy(params: Params) -> Array:
    """The entropy of the squashed action in nats, computed by quadrature to 1e-3 or better.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.

    Returns:
        The entropies, `[...]`, in float32 or wider.
    """
    return _entropy(_validate(params))


@public
def kl(p: Params, q: Params) -> Array:
    """The KL divergence KL(p || q) in nats, which for equal bounds is that of the Gaussians.

    Args:
        p: the first distributions' `Params`.
        q: the second distributions' `Params`. The batch axes broadcast with those of `p`.

    Returns:
        The divergences, `[...]`, in float32 or wider. One is `+inf` where `p` reaches beyond the
        bounds of `q`. Bounds that differ in any other way have no closed form, and give NaN.
    """
    return _kl(*as_pair(_validate, p, q))


@public
def mode(params: Params) -> Array:
    """The greedy action, `squash(params, mean)`.

    Strictly this is the median, since the density may peak near the bounds.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.

    Returns:
        The actions, `[..., D]`, in the parameters' dtype.
    """
    given = _validate(params)
    return _squash(given, jnp.broadcast_to(given.base.mean, given.shape))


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
    """Split a network's output as `ps.normal.from_output` does, and attach the bounds.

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
    """
    params = Params(*_gaussian.from_output(flat, size), low, high)
    return with_given_bounds(params, _validate(params).bounds)


def _validate(params: Params, name: str = "params") -> Bounded:
    return as_bounded(params, as_gaussian(name, params, Params))


def _squashed(interval: Bounds, raw: Array) -> Array:
    action = interval.center + interval.radius * tanh(raw)
    # Only rounding takes it past a bound, so the clip must not cut its gradient.
    return with_gradient_of(action, interval.clip(action))


def _log_jacobian(interval: Bounds, raw: Array) -> Array:
    """The log of the action's derivative with respect to the raw value."""
    return log_tanh_slope(raw) + jnp.log(interval.radius)


def _log_density(gaussian: Gaussian, interval: Bounds, raw: Array) -> Array:
    return _gaussian.log_density(gaussian, raw) - _log_jacobian(interval, raw)


@jax.jit
def _sample(request: DrawRequest, given: Bounded) -> tuple[Array, Array]:
    def transform(interval: Bounds, raw: Array) -> tuple[Array, Array]:
        return _squashed(interval, raw), _log_jacobian(interval, raw)

    raw, noise = _gaussian.draw(request, given.base)
    action, log_jacobian = elementwise(transform, given.interval(raw), raw)
    log_density = _gaussian.log_density_of_noise(given.base, noise) - log_jacobian
    return action.astype(given.action_dtype), log_density.sum(-1)


@jax.jit
def _squash(given: Bounded, raw: Array) -> Array:
    return elementwise(_squashed, given.interval(raw), raw).astype(given.action_dtype)


@jax.jit
def _log_prob_raw(given: Bounded, raw: Array) -> Array:
    return elementwise(_log_density, given.base, given.interval(raw), raw).sum(-1)


@jax.jit
def _log_prob(given: Bounded, action: Array) -> Array:
    def log_density(gaussian: Gaussian, interval: Bounds, action: Array) -> Array:
        raw = 0.5 * jnp.subtract(*interval.log_gaps(action, dtype))
        return _log_density(gaussian, interval, raw)

    dtype = coarser(given.action_dtype, action.dtype)
    logs = elementwise(log_density, given.base, given.interval(action), action)
    return given.log_prob(action, logs)


@jax.jit
def _entropy(given: Bounded) -> Array:
    mean, log_std = given.base.computed()
    log_jacobian = mean_log_tanh_slope(mean, log_std) + jnp.log(given.interval(mean).radius)
    return (_gaussian.entropy(given.base) + log_jacobian).sum(-1)


@jax.jit
def _kl(p: Bounded, q: Bounded) -> Array:
    like = broadcast_like(p.base.computed().mean, q.base.computed().mean)
    return kl_if_equal(*both_intervals(p, q, like), _gaussian.kl(p.base, q.base))


def _sample_raw(key: Key, params: Params, **options: Any) -> Array:
    return normal.sample(key, normal.Params(params.mean, params.log_std), **options)


traits = Traits(
    takes_bounds=True,
    keeps_to_bounds=True,
    needs_finite_bounds=True,
    scales_with_bounds=True,
    raw=RawActions(_sample_raw, squash, log_prob_raw),
)
