"""Independent beta distributions on `[low, high]`, one for each of `D` dimensions."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, common_shape
from policysample._core.arithmetic import is_positive, non_negative, tanh
from policysample._core.arrays import half_step, is_half, promote_and_broadcast, round_to
from policysample._core.autodiff import with_gradient_of
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.special.beta import (
    beta_about_mean,
    beta_logit_quantile,
    digamma_minus_log,
)
from policysample._kernels.xla.elementwise import elementwise, halves, sum_entries
from policysample._kernels.xla.exp import log_sigmoids
from policysample.heads import _bounds
from policysample.heads._bounds import Bounded, Bounds
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import RawActions, Traits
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

# `from_output` keeps the log of a concentration below this, so that float16 still holds it.
_LOG_LIMIT = 11.0
_Arrays = tuple[Array, ...]


class Params(NamedTuple):
    """The two concentrations of a beta distribution, and the action's bounds.

    A concentration that is not positive and finite gives NaN. The bounds are rounded inward to the
    action's dtype. They give NaN unless they are finite, with `low < high`.

    Attributes:
        alpha: the concentration that pulls toward `high`, `[..., D]`.
        beta: the concentration that pulls toward `low`, `[..., D]`. The batch axes of the two
            broadcast, and one of them may be a scalar.
        low: the lower bounds, which must broadcast to `[..., D]`. None means 0.
        high: the upper bounds, which must broadcast to `[..., D]`. None means 1.

    Examples:
        >>> print(ps.beta.mode(ps.beta.Params([4.0], [2.0], low=-4, high=4)))
        [2.]
    """

    alpha: ArrayLike
    beta: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


class _Concentrations(NamedTuple):
    alpha: Array
    beta: Array

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(self.alpha.shape, self.beta.shape)

    @property
    def action_dtype(self) -> Any:
        return jnp.result_type(self.alpha, self.beta)


def _validate(params: Params, name: str = "params") -> Bounded:
    a, b = as_float("alpha", params.alpha), as_float("beta", params.beta)
    if a.ndim == b.ndim == 0:
        raise value_error("alpha or beta must have shape [..., D], got two scalars")
    common_shape(alpha=a.shape or b.shape, beta=b.shape or a.shape)
    return _bounds.as_bounded(params, _Concentrations(a, b), default_low=0.0)


_kit = Kit(
    __name__, Params, _validate, "the `Params`, with concentrations `[..., D]` and optional bounds"
)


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

    They are exact even for an action that rounds onto a bound, except that a float16 or bfloat16
    action gets the log-probability of its rounded value, as in `log_prob`.
    """
    return _sample(request, valid, True)


@_kit.log_prob
@jax.jit
def log_prob(valid: Bounded, action: Array) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions.

    An action beyond a bound gives `-inf`. One on a bound stands for every draw that rounds to it,
    and gets their mean density.
    """
    dtype = _bounds.coarser(valid.action_dtype, action.dtype)
    logs = elementwise(functools.partial(_log_density, dtype), *_computed(valid), action)
    return valid.log_prob(action, logs)


@_kit.entropy
@jax.jit
def entropy(valid: Bounded) -> Array:
    def entropy(a: Array, b: Array, interval: Bounds) -> Array:
        return _unit_entropy(a, b) + _log_width(interval)

    return sum_entries(elementwise(entropy, *_computed(valid)))


@_kit.kl
@jax.jit
def kl(p: Bounded, q: Bounded) -> Array:
    """The KL divergence KL(p || q), in nats.

    It is `+inf` where `p` reaches beyond the bounds of `q`. Bounds that differ in any other way
    have no closed form, and give NaN.
    """
    terms = elementwise(_kl, *_computed(p)[:2], *_computed(q)[:2])
    return _bounds.kl_if_equal(
        *_bounds.both_intervals(p, q, terms), non_negative(sum_entries(terms))
    )


@_kit.mode
@jax.jit
def mode(valid: Bounded) -> Array:
    """The greedy action, which is the peak of the density.

    If neither concentration is above 1, it is the bound with more mass near it, or the midpoint if
    the two concentrations are equal.
    """
    a, b, interval = _computed(valid)
    no_peak = (a <= 1) & (b <= 1)
    up, down = (jnp.where(no_peak, x >= y, jnp.maximum(x - 1, 0)) for x, y in ((a, b), (b, a)))
    return _between(interval, up / (up + down), down / (up + down)).astype(valid.action_dtype)


@_kit.output_size
def output_size(size: int) -> int:
    """`2 * size`: two concentrations for each dimension."""
    return 2 * size


@_kit.from_output_and_bounds
@_bounds.jit_with_bounds
def from_output(flat: Array, size: int, low: Any, high: Any) -> Params:
    """Turn the two halves of a network's output into `alpha` and `beta`.

    Each is `1 + exp(x)`, with a scaled tanh on `x` that keeps it below 60000. The density then has
    one peak, and narrows exponentially with the output, as a Gaussian does with its `log_std`.
    """
    alpha, beta = map(to_concentrations, halves(flat))
    params = Params(alpha, beta, low, high)
    return _bounds.with_validated_bounds(params, _validate(params).bounds)


@jax.jit
def to_concentrations(flat: Array) -> Array:
    """A concentration above 1 for each of a network's outputs, in their dtype."""
    excess = elementwise(lambda x: jnp.exp(_LOG_LIMIT * tanh(x / _LOG_LIMIT)), flat, pad=False)
    return (1 + excess).astype(flat.dtype)


def _computed(valid: Bounded) -> tuple[Array, Array, Bounds]:
    """Both concentrations in the computing dtype, NaN where they are invalid, and the interval."""
    a, b = promote_and_broadcast(*valid.base)
    usable = is_positive(a) & is_positive(b) & jnp.isfinite(a + b)
    check("alpha and beta must be positive and finite", lambda: ~usable.all(-1))
    return jnp.where(usable, a, jnp.nan), jnp.where(usable, b, jnp.nan), valid.interval(a)


def _log_width(interval: Bounds) -> Array:
    return jnp.log(interval.radius) + math.log(2)


def _between(interval: Bounds, x: Array, y: Array) -> Array:
    """The action a fraction `x = 1 - y` of the way up, measured from the nearer bound."""
    low, high = interval
    return jnp.where(x < y, low + interval.radius * (2 * x), high - interval.radius * (2 * y))


@jax.custom_jvp
def _unit_log_density(a: Array, b: Array, log_x: Array, log_y: Array) -> Array:
    """The log-density on (0, 1), from the logs of `x` and of `y = 1 - x`."""
    return beta_about_mean(a, b).log_density_of_logit(log_x, log_y) - log_x - log_y


@_unit_log_density.defjvp
def _unit_log_density_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    """d/da = log(x) - mean(log(x)), with both measured from the log of the mean."""
    (a, b, log_x, log_y), (a_dot, b_dot, x_dot, y_dot) = primals, tangents
    about, (x_ratio, y_ratio) = beta_about_mean(a, b), _mean_log_ratios(a, b)
    x, y = log_x - about.log_mean, log_y - about.log_rest
    by_parameters = (x - x_ratio) * a_dot + (y - y_ratio) * b_dot
    by_action = (a * jnp.expm1(x) + 1) * x_dot + (b * jnp.expm1(y) + 1) * y_dot
    return _unit_log_density(*primals), by_parameters - by_action


@jax.custom_jvp
def _unit_entropy(a: Array, b: Array) -> Array:
    """The entropy on (0, 1), expanded around the mean to avoid cancellation."""
    _, _, log_mean, log_rest, log_peak = beta_about_mean(a, b)
    x_ratio, y_ratio = _mean_log_ratios(a, b)
    return log_mean + log_rest - log_peak - (a - 1) * x_ratio - (b - 1) * y_ratio


@_unit_entropy.defjvp
def _unit_entropy_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    """d/da = g(a + b, 2) - g(a, 1), where g(x, k) = (x - k) trigamma(x) - 1."""

    def g(x: Array, k: int) -> Array:
        return (x - k) * jax.jvp(digamma_minus_log, [x], [jnp.ones_like(x)])[1] - k / x

    (a, b), (a_dot, b_dot) = primals, tangents
    shared = g(a + b, 2)
    return _unit_entropy(a, b), (shared - g(a, 1)) * a_dot + (shared - g(b, 1)) * b_dot


def _kl(p_a: Array, p_b: Array, q_a: Array, q_b: Array) -> Array:
    """KL(p || q), with the log-ratio of the densities expanded around the mean of `p`."""
    p, q = beta_about_mean(p_a, p_b), beta_about_mean(q_a, q_b)
    x_ratio, y_ratio = _mean_log_ratios(p_a, p_b)
    at_the_mean = p.log_peak - q.log_density_of_logit(p.log_mean, p.log_rest)
    return at_the_mean + (p_a - q_a) * x_ratio + (p_b - q_b) * y_ratio


def _mean_log_ratios(a: Array, b: Array) -> _Arrays:
    """The means of `log(x / mean(x))` and of `log(y / mean(y))`."""
    shared = digamma_minus_log(a + b)
    return digamma_minus_log(a) - shared, digamma_minus_log(b) - shared


def _log_density(dtype: Any, a: Array, b: Array, interval: Bounds, action: Array) -> Array:
    """The log-density of an action that was rounded to `dtype`."""
    tiny = float(jnp.finfo(a.dtype).smallest_normal)

    def share(gap: Array, bound: Array, inward: float) -> tuple[Array, Array]:
        own, step = (0.5 * x / interval.radius for x in (gap, half_step(bound, inward, dtype)))
        return jnp.where(own < tiny, jnp.maximum(step, tiny), own), own < tiny

    x, on_low = share(action - interval.low, interval.low, 1)
    y, on_high = share(interval.high - action, interval.high, -1)
    log_x, log_y = jnp.log(jnp.where(on_high, 1 - y, x)), jnp.log(jnp.where(on_low, 1 - x, y))
    # The mean of `x**(a - 1)` from 0 to a share is its value there, over `a`.
    power = jnp.where(on_low, a, jnp.where(on_high, b, 1))
    log_density = _unit_log_density(a, b, log_x, log_y)
    return log_density - jnp.log(power * interval.radius) - math.log(2)


@jax.jit(static_argnums=2)
def _sample(
    request: DrawRequest, valid: Bounded, with_log_prob: bool
) -> tuple[Array, Array | None]:
    dtype = valid.action_dtype

    def draw(a: Array, b: Array, interval: Bounds, uniforms: Array) -> tuple[Array, Array | None]:
        logit = beta_logit_quantile(a, b, uniforms)
        action = _at_logit(interval, logit)
        if not with_log_prob:
            return action.astype(dtype), None
        logs = _log_density_at_logit(a, b, interval, logit)
        if is_half(dtype):
            rounded = lax.stop_gradient((a, b, interval, round_to(action, dtype)))
            logs = with_gradient_of(logs, _log_density(dtype, *rounded))
        return action.astype(dtype), logs

    action, logs = elementwise(draw, *_computed(valid), request.uniforms(valid.shape))
    return action, None if logs is None else sum_entries(logs)


def _at_logit(interval: Bounds, logit: Array) -> Array:
    return _between(interval, *map(jnp.exp, log_sigmoids(logit)))


def _log_density_at_logit(a: Array, b: Array, interval: Bounds, logit: Array) -> Array:
    return _unit_log_density(a, b, *log_sigmoids(logit)) - _log_width(interval)


def _sample_raw(key: Key, params: Params, **options: Any) -> Array:
    return _logits(*_kit.request(key, params, **options))


@jax.jit
def _logits(request: DrawRequest, valid: Bounded) -> Array:
    return elementwise(beta_logit_quantile, *_computed(valid)[:2], request.uniforms(valid.shape))


def _to_action(params: Params, raw: Array) -> Array:
    valid = _kit.validated(params)
    return elementwise(_at_logit, valid.interval(raw), raw).astype(valid.action_dtype)


def _log_prob_raw(params: Params, raw: Array) -> Array:
    return sum_entries(elementwise(_log_density_at_logit, *_computed(_kit.validated(params)), raw))


traits = Traits(
    takes_bounds=True,
    keeps_to_bounds=True,
    needs_finite_bounds=True,
    scales_with_bounds=True,
    raw=RawActions(public(_sample_raw), public(_to_action), public(_log_prob_raw)),
)
