"""A Dirichlet distribution, whose actions are `D` positive shares that sum to 1.

Its formulas are expanded around the mean, so that nothing cancels at large concentrations.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_count, as_float
from policysample._core.arithmetic import HALF_LOG_TWO_PI, exp_remainder, is_positive, non_negative
from policysample._core.arrays import promote, promote_and_broadcast, round_to, upcast, where_rows
from policysample._core.autodiff import nan_safe, with_gradient_of
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.sharding import with_whole_rows
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.beta import (
    beta_logit_quantile,
    digamma_minus_log,
    stirling_remainder,
)
from policysample._kernels.xla.elementwise import elementwise, sum_entries
from policysample._kernels.xla.exp import log_sigmoids
from policysample._kernels.xla.rows import row_max
from policysample.heads._bounds import coarser
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import RawActions, Traits
from policysample.heads.beta import to_concentrations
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

# How far from 1 an action's sum may be, if its dtype is no coarser than this.
_SUM_TOLERANCE = 1e-4
_Arrays = tuple[Array, ...]


class Params(NamedTuple):
    """The parameters of a Dirichlet distribution.

    Attributes:
        concentration: `[..., D]`, with `D` at least 2. The mean action is proportional to it. A row
            gives NaN unless all its entries are positive and finite.

    Examples:
        >>> print(ps.dirichlet.mode(ps.dirichlet.Params([2.0, 2.0, 3.0])))
        [0.25 0.25 0.5 ]
    """

    concentration: ArrayLike


def _validate(params: Params, name: str) -> Array:
    concentration = as_float("concentration", params.concentration)
    if concentration.ndim == 0 or concentration.shape[-1] < 2:
        raise value_error(
            f"concentration must have shape [..., D], with D at least 2, got {concentration.shape}"
        )
    return with_whole_rows(concentration)


_kit = Kit(
    __name__,
    Params,
    _validate,
    "the `Params`, with concentrations `[..., D]`",
    as_size=lambda size: as_count("size", size, least=2),
    size_doc="the number of shares, `D`",
)


@_kit.sample
@jax.jit
def sample(request: DrawRequest, concentration: Array) -> Array:
    """Draw actions on the simplex, which are differentiable in the parameters.

    Entry `d` takes a share of what the earlier entries left, and the last takes the rest. That
    share is a beta distribution's inverse CDF at element `(row * samples + sample) * (D - 1) + d`
    of float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`. An entry too small for its dtype is raised to a tiny positive number.
    """
    return _as_action(_log_draws(request, _computed(concentration)), concentration.dtype)


@_kit.sample_and_log_prob
@jax.jit
def sample_and_log_prob(request: DrawRequest, concentration: Array) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    They are those of the rounded actions, as in `log_prob`, with the gradient of the exact draws.
    """
    a, dtype = _computed(concentration), concentration.dtype
    log_x = _log_draws(request, a)
    action = _as_action(log_x, dtype)
    rounded = _log_density_of_rounded(a, round_to(action, dtype), dtype)
    return action, with_gradient_of(_log_density(a, log_x, jnp.zeros_like(a)), rounded)


@_kit.log_prob
@jax.jit
def log_prob(concentration: Array, action: Array) -> Array:
    """The log-density of each action, over its first `D - 1` entries.

    An action with a negative entry gives `-inf`, and so does one whose sum misses 1 by more than
    1e-4, or two rounding steps in 16 bits. Any other is divided by its sum. The least entry that
    `sample` gives stands for all smaller ones, and it and 0 get their mean density.
    """
    dtype = coarser(concentration.dtype, action.dtype)
    a, x = promote(_computed(concentration), with_whole_rows(action))
    tolerance = max(_SUM_TOLERANCE, 2 * float(jnp.finfo(dtype).eps))
    total = sum_entries(jnp.where(is_positive(-x), jnp.inf, x))
    outside = jnp.abs(total - 1) > tolerance
    check("the action is not on the simplex", lambda: outside)
    logs = _log_density_of_rounded(a, where_rows(outside, 1, x), action.dtype)
    logs = jnp.where(outside & ~jnp.isnan(logs), -jnp.inf, logs)
    return jnp.where(jnp.isnan(total), jnp.nan, logs)


@_kit.entropy
@jax.jit
def entropy(concentration: Array) -> Array:
    a, log_mean, log_peak = _about_mean(_computed(concentration))
    return sum_entries(log_mean - (a - 1) * _mean_log_ratios(a)) - log_peak


@_kit.kl
@jax.jit
def kl(first: Array, second: Array) -> Array:
    p, q = map(_about_mean, promote_and_broadcast(_computed(first), _computed(second)))
    terms = q.a * exp_remainder(p.log_mean - q.log_mean) + (p.a - q.a) * _mean_log_ratios(p.a)
    return non_negative(p.log_peak - q.log_peak + sum_entries(terms))


@_kit.mode
@jax.jit
def mode(concentration: Array) -> Array:
    """The greedy action, which is the peak of the density.

    An entry whose concentration is at most 1 gets nothing. If all are, then the largest gets
    everything, and tied ones share it.
    """
    a = _computed(concentration)
    largest = row_max(a)[..., None]
    weights = jnp.where(largest <= 1, a == largest, jnp.maximum(a - 1, 0))
    return (weights / sum_entries(weights)[..., None]).astype(concentration.dtype)


@_kit.output_size
def output_size(size: int) -> int:
    """`size`: one concentration for each share."""
    return size


@_kit.from_output_and_bounds
def from_output(flat: Array, size: int, low: ArrayLike | None, high: ArrayLike | None) -> Params:
    """Turn a network's output into concentrations.

    Each is `1 + exp(x)`, with a scaled tanh on `x` that keeps it below 60000, as in `ps.beta`.
    Bounds change nothing, and are not kept. They must be static and contain [0, 1], so that agents
    can tell whether the simplex lies in a `Box`.
    """
    for name, bound, holds in (("low", low, lambda x: x <= 0), ("high", high, lambda x: x >= 1)):
        if bound is None:
            continue
        if isinstance(bound, jax.core.Tracer) or not holds(np.asarray(bound)).all():
            raise value_error(f"{name} must be static, with [0, 1] within the bounds, got {bound}")
    return Params(to_concentrations(flat))


def _computed(concentration: Array) -> Array:
    """The concentrations in the computing dtype, and NaN throughout an invalid row."""
    a = upcast(concentration)
    valid = jnp.isfinite(sum_entries(jnp.where(is_positive(a), a, jnp.inf)))
    check("concentration must be positive and finite", lambda: ~valid)
    return where_rows(~valid, jnp.nan, a)


class _AboutMean(NamedTuple):
    """The concentrations, the log of the mean, and `log(density * prod(x))` at the mean."""

    a: Array
    log_mean: Array
    log_peak: Array


def _about_mean(a: Array) -> _AboutMean:
    def rest(x: Array) -> Array:
        """`lgamma(x) - x * log(x) + x`."""
        return HALF_LOG_TWO_PI - 0.5 * jnp.log(x) + stirling_remainder(x)

    total = sum_entries(a)
    log_mean, rests = elementwise(
        lambda a, total: (jnp.log(a / total), rest(a)), a, total[..., None]
    )
    return _AboutMean(a, log_mean, rest(total) - sum_entries(rests))


def _mean_log_ratios(a: Array) -> Array:
    """The mean of each `log(x / mean(x))`."""
    shared = digamma_minus_log(sum_entries(a))[..., None]
    return elementwise(lambda a, shared: digamma_minus_log(a) - shared, a, shared)


@jax.custom_jvp
def _log_density(a: Array, log_x: Array, floored: Array) -> Array:
    """An entry for which `floored` is 1 gets the mean density from 0 up to it."""

    def fall(a: Array, log_mean: Array, log_x: Array, floored: Array) -> Array:
        # The mean of `x**(a - 1)` from 0 to the floor is its value there, over `a`.
        return a * exp_remainder(log_x - log_mean) + log_x + jnp.log(jnp.where(floored, a, 1))

    _, log_mean, log_peak = _about_mean(a)
    falls = sum_entries(elementwise(fall, a, log_mean, log_x, floored))
    return jnp.broadcast_to(log_peak, falls.shape) - falls


@_log_density.defjvp
def _log_density_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[Array, Array]:
    """d/da = log(x) - mean(log(x)), with both measured from the log of the mean."""

    def partials(a: Array, log_x: Array, floored: Array, log_mean: Array, ratio: Array) -> _Arrays:
        deviation = log_x - log_mean
        return deviation - ratio - floored / a, -a * jnp.expm1(deviation) - 1

    def linearized(*arguments: Array) -> Array:
        # Through `nan_safe`, or a left-out row's NaN partials would reach the gradient.
        return sum_entries(nan_safe(lambda a, x, u, v: a * u + x * v, *arguments, by_a, by_log_x))

    a = primals[0]
    by_a, by_log_x = elementwise(partials, *primals, _about_mean(a).log_mean, _mean_log_ratios(a))
    return _log_density(*primals), jax.jvp(linearized, primals[:2], tangents[:2])[1]


def _log_density_of_rounded(a: Array, x: Array, dtype: Any) -> Array:
    """For shares that were rounded to `dtype`, and that may not quite sum to 1."""
    least = _least_share(dtype)
    floor = 1.5 * least if dtype == jnp.float16 else least  # All below it rounds to `least`.
    log_x = elementwise(lambda x: jnp.log(jnp.where(x > least, x, floor)), x, pad=False)
    log_x -= jnp.log(sum_entries(x))[..., None]
    return _log_density(a, log_x, (x <= least).astype(x.dtype))


@jax.jit
def _log_draws(request: DrawRequest, a: Array) -> Array:
    """Stick breaking. Its beta draws are independent, so they are made side by side."""

    def break_off(own: Array, later: Array, uniforms: Array) -> tuple[Array, Array]:
        return log_sigmoids(beta_logit_quantile(own, later, uniforms))

    own, later = a[..., :-1], lax.cumsum(a[..., 1:], a.ndim - 1, reverse=True)
    taken, left = elementwise(break_off, own, later, request.uniforms(own.shape))
    nothing = jnp.zeros_like(taken[..., :1])
    return jnp.concatenate([taken, nothing], -1) + jnp.concatenate([nothing, left.cumsum(-1)], -1)


def _least_share(dtype: Any) -> float:
    """Of all the subnormal numbers, only float16's survive arithmetic on a CPU."""
    limits = jnp.finfo(dtype)
    return float(limits.smallest_subnormal if dtype == jnp.float16 else limits.smallest_normal)


def _as_action(log_x: Array, dtype: Any) -> Array:
    return jnp.maximum(jnp.exp(log_x), _least_share(dtype)).astype(dtype)


def _sample_raw(key: Key, params: Params, **options: Any) -> Array:
    request, concentration = _kit.request(key, params, **options)
    return _log_draws(request, _computed(concentration))


def _to_action(params: Params, raw: Array) -> Array:
    return _as_action(raw, _kit.validated(params).dtype)


def _log_prob_raw(params: Params, raw: Array) -> Array:
    a = _computed(_kit.validated(params))
    return _log_density(a, with_whole_rows(raw), jnp.zeros_like(a))


traits = Traits(
    takes_bounds=True,
    keeps_to_bounds=True,
    raw=RawActions(public(_sample_raw), public(_to_action), public(_log_prob_raw)),
)
