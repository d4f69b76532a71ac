"""A diagonal Gaussian squashed by tanh into `[low, high]`, as SAC uses.

Once the raw (pre-tanh) value passes about 8, a float32 action lies on its bound, and the raw value
cannot be recovered from it. `log_prob` then scores the whole tail that the bound stands for.
`sample_and_log_prob`, `squash` and `log_prob_raw` work from the raw value.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import tanh
from policysample._core.arrays import broadcast_like, half_step, promote_and_broadcast, round_to
from policysample._core.autodiff import nan_safe, with_gradient_of
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.normal_tail import log_tail
from policysample._kernels.special.tanh import log_tanh_slope, tanh_saturation
from policysample._kernels.xla.elementwise import elementwise, where_rare
from policysample.heads import _gaussian, normal
from policysample.heads._bounds import (
    Bounded,
    Bounds,
    as_bounded,
    both_intervals,
    coarser,
    jit_with_bounds,
    kl_if_equal,
    with_given_bounds,
)
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._traits import RawActions, Traits
from policysample.heads.tanh_normal._jacobian import mean_log_tanh_slope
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


def _validate(params: Params, name: str = "params") -> Bounded:
    return as_bounded(params, as_gaussian(params, name))


_kit = Kit(__name__, Params, _validate, "the `Params`, with a mean `[..., D]` and optional bounds")


@_kit.sample
def sample(request: DrawRequest, given: Bounded) -> Array:
    """Draw `squash` of what `ps.normal.sample` draws, which is differentiable in the parameters.

    `low <= action <= high` holds exactly.
    """
    return _sample(request, given)[0]


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, given: Bounded) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    The log-probabilities come from the raw values, so they are exact even where tanh saturates.
    """
    return _sample(request, given)


@_kit.log_prob
@jax.jit
def log_prob(given: Bounded, action: Array) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions.

    An action beyond a bound gives `-inf`. One on a bound stands for every raw value that lands
    there, and gets their probability over the width of the actions that they round from.
    """

    def log_density(gaussian: Gaussian, below: Array, above: Array) -> Array:
        on_low, on_high = below < 0, above < 0
        below, above = jnp.abs(below), jnp.abs(above)
        width = below + above
        noise = _gaussian.standardize(
            0.5 * jnp.log(below / above) - gaussian.mean, gaussian.log_std
        )
        inside = _gaussian.log_density_of_noise(gaussian, noise)
        slope = jnp.where(on_low, below, jnp.where(on_high, above, 2 * below * (above / width)))
        outward = jnp.where(on_low, -noise, noise)
        return where_rare(on_low | on_high, log_tail, (outward,), inside) - jnp.log(slope)

    return given.log_prob(action, elementwise(log_density, given.base, *_gaps(given, action)))


@public
def squash(params: Params, raw: ArrayLike) -> Array:
    """Turn raw values into actions: `tanh(raw)`, rescaled from [-1, 1] to the bounds.

    Args:
        params: the `Params`, with a mean `[..., D]` and optional bounds.
        raw: the values before tanh, `[*samples, ..., D]`, with optional leading sample axes.

    Returns:
        The actions, in the shape of `raw` and the parameters' dtype.
    """
    given = _kit.validated(params)
    return _squash(given, _kit.action("raw", raw, given))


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
    given = _kit.validated(params)
    return _log_prob_raw(given, _kit.action("raw", raw, given))


@_kit.entropy
@jax.jit
def entropy(given: Bounded) -> Array:
    """The entropy of the squashed action in nats, computed by quadrature to 1e-3 or better."""
    mean, log_std = given.base.computed()
    log_slope = nan_safe(mean_log_tanh_slope, mean, log_std)
    log_jacobian = log_slope + jnp.log(given.interval(mean).radius)
    return (_gaussian.entropy(given.base) + log_jacobian).sum(-1)


@_kit.kl
@jax.jit
def kl(p: Bounded, q: Bounded) -> Array:
    """The KL divergence KL(p || q) in nats, which for equal bounds is that of the Gaussians.

    It is `+inf` where `p` reaches beyond the bounds of `q`. Bounds that differ in any other way
    have no closed form, and give NaN.
    """
    like = broadcast_like(p.base.computed().mean, q.base.computed().mean)
    return kl_if_equal(*both_intervals(p, q, like), _gaussian.kl(p.base, q.base))


@_kit.mode
def mode(given: Bounded) -> Array:
    """The greedy action, `squash(params, mean)`.

    Strictly this is the median, since the density may peak near the bounds.
    """
    return _squash(given, jnp.broadcast_to(given.base.mean, given.shape))


@_kit.output_size
def output_size(size: int) -> int:
    """`2 * size`: a mean and a `log_std` for each dimension."""
    return 2 * size


@_kit.from_output_and_bounds
@jit_with_bounds
def from_output(flat: Array, size: int, low: Any, high: Any) -> Params:
    """Split a network's output as `ps.normal.from_output` does, and attach the bounds."""
    mean, log_std = _gaussian.from_output(flat)
    params = Params(mean, log_std, low, high)
    return with_given_bounds(params, _validate(params).bounds)


def _squashed(interval: Bounds, raw: Array) -> Array:
    action = interval.center + interval.radius * tanh(raw)
    # Only rounding takes it past a bound, so the clip must not cut its gradient.
    return with_gradient_of(action, interval.clip(action))


def _gaps(given: Bounded, action: Array) -> tuple[Array, Array]:
    """The action's distances to both bounds.

    A saturated action is moved to where saturation begins, and that distance is made negative.
    """
    dtype = coarser(given.action_dtype, action.dtype)
    saturated, rest = tanh_saturation(given.action_dtype)
    low, high, action = promote_and_broadcast(*given.interval(action), action)
    fixed = lax.stop_gradient(Bounds(low, high))

    def saturation(sign: float, bound: Array) -> tuple[Array, Array]:
        first = round_to(fixed.clip(fixed.center + fixed.radius * (sign * saturated)), dtype)
        gap = jnp.abs(bound - first) + half_step(first, -sign, dtype)
        return first, jnp.maximum(gap, fixed.radius * rest)

    (bottom, low_gap), (top, high_gap) = saturation(-1, fixed.low), saturation(1, fixed.high)
    tiny = jnp.finfo(action.dtype).tiny  # A GPU keeps subnormal gaps, whose slope overflows.
    on_low, on_high = action - bottom < tiny, top - action < tiny
    return (
        jnp.where(on_low, -low_gap, jnp.where(on_high, high - low - high_gap, action - low)),
        jnp.where(on_high, -high_gap, jnp.where(on_low, high - low - low_gap, high - action)),
    )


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


def _sample_raw(key: Key, params: Params, **options: Any) -> Array:
    return normal.sample(key, normal.Params(params.mean, params.log_std), **options)


def _sample_raw_and_log_prob(key: Key, params: Params, **options: Any) -> tuple[Array, Array]:
    """The noise is known here, which a raw value no longer shows if its spread is tiny."""
    return _sample_raw(key, params, **options), sample_and_log_prob(key, params, **options)[1]


traits = Traits(
    takes_bounds=True,
    keeps_to_bounds=True,
    needs_finite_bounds=True,
    scales_with_bounds=True,
    raw=RawActions(_sample_raw, squash, log_prob_raw, _sample_raw_and_log_prob),
)
