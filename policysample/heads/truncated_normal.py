"""A diagonal Gaussian truncated to `[low, high]`.

It stays accurate when the mean lies thousands of standard deviations outside the interval, and when
the interval is as narrow as 1e-30 standard deviations.
"""

import dataclasses
import functools
import math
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
from policysample._kernels.special import normal
from policysample._kernels.xla.elementwise import (
    elementwise,
    for_each_sample,
    sum_entries,
    where_rare,
)
from policysample.heads import _bounds, _gaussian
from policysample.heads._bounds import Bounded, Bounds
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import Traits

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

# In an interval of fewer standard deviations, the central moments could underflow.
_NARROWEST = 1e-6
_Arrays = tuple[Array, ...]


class Params(NamedTuple):
    """The parameters of the Gaussian before truncation, and the action's bounds.

    The bounds may be infinite. They are rounded inward to the action's dtype, and give NaN unless
    `low < high`.

    Attributes:
        mean: the Gaussian's mean, `[..., D]`.
        log_std: the log of its standard deviation: `[..., D]`, `[D]` or a scalar.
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


@dataclasses.dataclass
class _Truncated:
    """The elementwise distribution, split into the two sides of its mode.

    At `d` standard deviations from a mode that lies `rate` of them above the mean, the density is
    `exp(-rate * d - d**2 / 2)` times the mode's. Masses are in those units too, so they neither
    underflow far out in a tail nor cancel in a narrow interval, as differences of the CDF do.
    """

    interval: Bounds
    log_std: Array
    mode: Array
    rate: Array
    left_width: Array
    right_width: Array
    left_mass: Array
    right_mass: Array

    def distance_to(self, action: Array) -> Array:
        """The action's signed distance from the mode, in standard deviations."""
        return normal.standardize(action - self.mode, self.log_std)

    def log_density(self, distance: Array) -> Array:
        """The log-density of the action at this distance from the mode."""
        return normal.relative_log_density(self.rate, distance) - self._log_mass

    def quantile(self, uniforms: Array) -> Array:
        """The inverse CDF, as a distance from the mode."""
        past_mode = uniforms * self.right_mass - (1 - uniforms) * self.left_mass
        to_left = past_mode < 0
        width = jnp.where(to_left, self.left_width, self.right_width)
        farther = jnp.where(to_left, uniforms, 1 - uniforms) * (self.left_mass + self.right_mass)
        return self._distance(past_mode, width, farther)

    def entropy(self) -> Array:
        unit, mean, square = self._moments()
        return self._log_mass + unit * (self.rate * mean + 0.5 * unit * square)

    def kl(self, other: "_Truncated") -> Array:
        """KL(self || other) of each entry, if `other` covers this interval."""
        unit, mean, square = self._moments()
        # A distance `d` from this mode is `shift + ratio * d` from the mode of `other`.
        shift, ratio = other.distance_to(self.mode), jnp.exp(self.log_std - other.log_std)
        other_unit = ratio * unit
        return (
            -(self._log_mass + other.log_density(shift))
            + (other_unit * (other.rate + shift) - unit * self.rate) * mean
            + 0.5 * (other_unit * other_unit - unit * unit) * square
        )

    @property
    def _log_mass(self) -> Array:
        return jnp.log(self.left_mass + self.right_mass) + self.log_std

    def _distance(self, past_mode: Array, width: Array, farther: Array) -> Array:
        """The distance up to which the mass is `past_mode`, which has the distance's sign."""
        sign = jnp.where(past_mode < 0, -1, jnp.ones_like(width))
        nearer = lax.stop_gradient(sign * past_mode)
        return sign * normal.tail_quantile(sign * self.rate, width, nearer, farther)

    def _moments(self) -> _Arrays:
        """A unit of length, in which nothing underflows, and the means of `d` and `d**2` in it.

        They come by quadrature, since a tail's closed forms cancel.
        """
        rate = self.rate
        wide = rate.dtype == jnp.float64
        # Outside the window, the density has fallen by this many nats.
        fall, count = (40.0, 48) if wide else (20.0, 24)
        size = jnp.abs(lax.stop_gradient(rate))
        reach = 2 * fall / (size + jnp.hypot(size, math.sqrt(2 * fall)))
        left, right = (
            jnp.where(x < reach, x, reach)[..., None] for x in (self.left_width, self.right_width)
        )
        nodes, weights = (
            jnp.expand_dims(jnp.asarray(x, rate.dtype), range(rate.ndim))
            for x in np.polynomial.legendre.leggauss(count)
        )
        unit = lax.stop_gradient(left + right)
        center, radius = 0.5 * (right - left), 0.5 * (right + left)
        # The density relative to the center's, whose own value cancels.
        linear, quadratic = radius * (rate[..., None] + center), 0.5 * radius * radius
        shares = weights * jnp.exp(-linear * nodes - quadratic * nodes**2)
        distance = center / unit + radius / unit * nodes
        total = shares.sum(-1)
        return unit[..., 0], *((shares * distance**power).sum(-1) / total for power in (1, 2))


class _Central(_Truncated):
    """A mean within the bounds has a `rate` of 0, and formulas that cost a third as much."""

    def entropy(self) -> Array:
        # It needs only the second moment's absolute digits, which the closed form keeps.
        edges = sum(x * normal.relative_density(0, x) for x in (self.left_width, self.right_width))
        log_mass = jnp.log(self.left_mass + self.right_mass)
        return log_mass + self.log_std + 0.5 - 0.5 * edges * jnp.exp(-log_mass)

    def _distance(self, past_mode: Array, width: Array, farther: Array) -> Array:
        return normal.central_quantile(past_mode, width, farther)

    def _moments(self) -> _Arrays:
        left, right = map(normal.central_moments, (self.left_width, self.right_width))
        scale = 1 / (self.left_mass + self.right_mass)
        return jnp.ones_like(scale), (right[0] - left[0]) * scale, (right[1] + left[1]) * scale


def _truncate(gaussian: Gaussian, interval: Bounds) -> _Truncated:
    """Truncate `gaussian` to `interval`. All the arrays have one shape and dtype."""
    mean, log_std = gaussian
    below, above, mode = mean < interval.low, mean > interval.high, interval.clip(mean)

    gap = jnp.where(below, mode - mean, jnp.where(above, mean - mode, 0))
    rate, log_std = normal.tail_rate(gap, log_std)

    # With a mean beyond a bound, that side has no width, and its gradient could be 0 * inf.
    left = normal.side_width(jnp.where(below, 0, mode - interval.low), log_std)
    right = normal.side_width(jnp.where(above, 0, interval.high - mode), log_std)
    outer = normal.tail_mass(rate, jnp.where(above, left, right))
    masses = jnp.where(above, outer, normal.central_mass(left)), jnp.where(above, 0, outer)
    rate = jnp.where(above, -rate, rate)
    return _Truncated(interval, log_std, mode, rate, left, right, *masses)


def _truncate_central(gaussian: Gaussian, interval: Bounds) -> _Truncated:
    """`_truncate`, for an `interval` that holds the mean."""
    mean, log_std = gaussian
    widths = [normal.side_width(x, log_std) for x in (mean - interval.low, interval.high - mean)]
    rate = jnp.zeros_like(mean)
    return _Central(interval, log_std, mean, rate, *widths, *map(normal.central_mass, widths))


def _validate(params: Params, name: str = "params") -> Bounded:
    return _bounds.as_bounded(params, as_gaussian(params, name))


_kit = Kit(__name__, Params, _validate, "the `Params`, with a mean `[..., D]` and optional bounds")


@_kit.sample
def sample(request: DrawRequest, valid: Bounded) -> Array:
    """Draw actions within the bounds, which are differentiable in the parameters.

    Entry `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d` of
    float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.
    """
    return _sample(request, valid, False)[0]


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, valid: Bounded) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    A float16 or bfloat16 action gets the log-probability of its rounded value, as in `log_prob`.
    """
    return _sample(request, valid, True)


@_kit.log_prob
@jax.jit
def log_prob(valid: Bounded, action: Array) -> Array:
    """The log-density of each action, summed over its `D` dimensions, or `-inf` beyond a bound."""

    def log_density(truncated: _Truncated, action: Array) -> Array:
        return truncated.log_density(truncated.distance_to(truncated.interval.clip(action)))

    pair = for_each_sample(valid.base, action), valid.interval(action, allow_infinite=True)
    return valid.log_prob(action, _map_truncated(log_density, [pair], action))


@_kit.entropy
@jax.jit
def entropy(valid: Bounded) -> Array:
    pair = valid.base, _interval(valid)
    return sum_entries(_map_truncated(lambda truncated: truncated.entropy(), [pair]))


@_kit.kl
@jax.jit
def kl(p: Bounded, q: Bounded) -> Array:
    """The KL divergence KL(p || q) in nats, or `+inf` where `p` reaches beyond `q`'s bounds."""
    pairs = [(x.base, _interval(x)) for x in (p, q)]
    terms = _map_truncated(_Truncated.kl, pairs, narrowest=_NARROWEST)
    inner, outer = _bounds.both_intervals(p, q, terms, allow_infinite=True)
    return jnp.where(inner.reaches_beyond(outer), jnp.inf, non_negative(sum_entries(terms)))


@_kit.mode
@jax.jit
def mode(valid: Bounded) -> Array:
    """The greedy action, which is the mean clipped to the bounds."""
    interval = _interval(valid)
    mode = jnp.where(jnp.isnan(interval.low), jnp.nan, interval.clip(valid.base.computed().mean))
    return mode.astype(valid.action_dtype)


@_kit.output_size
def output_size(size: int) -> int:
    """`2 * size`: a mean and a `log_std` for each dimension."""
    return 2 * size


@_kit.from_output_and_bounds
@_bounds.jit_with_bounds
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
    valid = _validate(Params(mean, log_std, low, high))
    mean, log_std = _fit_to_bounds(valid)
    return _bounds.with_validated_bounds(Params(mean, log_std, low, high), valid.bounds)


def _fit_to_bounds(unit: Bounded) -> Gaussian:
    mean, log_std, low, high = promote_and_broadcast(*unit.base, *unit.bounds)
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    interval = Bounds(jnp.where(finite, low, -1), jnp.where(finite, high, 1))
    mean = jnp.where(finite, interval.center + interval.radius * nan_safe(tanh, mean), mean)
    log_std += jnp.log(interval.radius)
    return Gaussian(mean.astype(unit.action_dtype), log_std.astype(unit.action_dtype))


def _interval(valid: Bounded) -> Bounds:
    return valid.interval(valid.base.computed().mean, allow_infinite=True)


def _map_truncated(
    f: Callable[..., Any], pairs: list[tuple[Gaussian, Bounds]], *more: Array, narrowest: float = 0
) -> Any:
    """An elementwise `f(*distributions, *more)`, with each Gaussian truncated to its interval.

    An entry takes the central formulas, unless its mean lies beyond a bound or its interval is
    under `narrowest` standard deviations wide.
    """

    def call(truncate: Any, lows: Any, gaussians: Any, highs: Any, *more: Array) -> Any:
        return f(*map(truncate, gaussians, map(Bounds, lows, highs)), *more)

    def is_rare(low: Array, gaussian: Gaussian, high: Array) -> Array:
        is_narrow = narrowest > 0 and high - low < narrowest * jnp.exp(gaussian.log_std)
        return (gaussian.mean < low) | (gaussian.mean > high) | is_narrow

    def either(*arguments: Any) -> Any:
        rare = functools.reduce(jnp.logical_or, map(is_rare, *arguments[:3]))
        # In a rare entry, the central formulas' gradient may be 0 * inf.
        usual = jax.tree.map(lambda x: jnp.where(rare, lax.stop_gradient(x), x), arguments)
        general = functools.partial(call, _truncate)
        return where_rare(rare, general, arguments, call(_truncate_central, *usual))

    gaussians, intervals = zip(*pairs, strict=True)
    lows, highs = zip(*intervals, strict=True)
    # In this order the rising fillers of a padded row put its mean between its bounds.
    return elementwise(either, lows, gaussians, highs, *more)


@jax.jit(static_argnums=2)
def _sample(
    request: DrawRequest, valid: Bounded, with_log_prob: bool
) -> tuple[Array, Array | None]:
    dtype = valid.action_dtype

    def draw(truncated: _Truncated, uniforms: Array) -> tuple[Array, Any]:
        distance = truncated.quantile(uniforms)
        action = truncated.interval.clip(truncated.mode + jnp.exp(truncated.log_std) * distance)
        if is_half(dtype):
            distance = with_gradient_of(distance, truncated.distance_to(round_to(action, dtype)))
        return action, truncated.log_density(distance) if with_log_prob else None

    uniforms = request.uniforms(valid.shape)
    gaussian = for_each_sample(valid.base, uniforms)
    action, logs = _map_truncated(draw, [(gaussian, _interval(valid))], uniforms)
    return action.astype(dtype), None if logs is None else sum_entries(logs)


def _initial_output(size: int, *, low: Any = -1.0, high: Any = 1.0) -> np.ndarray:
    """The mean starts at its only bound, which it could take too long to reach from zero."""
    mean = np.where(np.isinf(low) == np.isinf(high), 0, np.where(np.isinf(low), high, low))
    return np.concatenate([np.broadcast_to(mean, size), np.zeros(size)], dtype=np.float32)


traits = Traits(
    takes_bounds=True, keeps_to_bounds=True, scales_with_bounds=True, initial_output=_initial_output
)
