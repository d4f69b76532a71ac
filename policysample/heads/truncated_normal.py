"""A diagonal Gaussian restricted to `[low, high]`.

It stays right with the mean thousands of standard deviations outside the interval, and with an
interval far narrower than one of them, down to 1e-30.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from policysample._arguments import common_shape
from policysample._autodiff import with_gradient_of
from policysample._entries import per_entry
from policysample._numerics import alike, non_negative
from policysample._types import Array, ArrayLike, ShapeLike
from policysample.heads import _gaussian
from policysample.heads._bounds import Bounds, as_bounds, coarser, with_full_bounds
from policysample.heads._gaussian import Gaussian, as_action, as_gaussian
from policysample.heads._request import Request, as_request
from policysample.heads._truncated_law import anchored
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
    """The mean and `log_std` before truncation, as in `ps.normal.Params`, and the bounds.

    The bounds are as in `ps.tanh_normal.Params`, but may be infinite.

    Examples:
        >>> half = ps.truncated_normal.Params([0.0], [0.0], low=0, high=jnp.inf)
        >>> print(f"{ps.truncated_normal.entropy(half):.4f}")
        0.7258
    """

    mean: ArrayLike
    log_std: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw actions of shape `shape + batch + (D,)`, within the bounds; differentiable.

    Entry `d` is the inverse CDF at element `(row * samples + sample) * D + d` of float32
    `ps.random.uniform(key, ...)`, so it consumes one word.

    Examples:
        >>> far = ps.truncated_normal.Params([-1e4], [0.0])
        >>> print(f"{ps.truncated_normal.sample(jax.random.key(0), far)[0]:.2f}")
        -1.00
    """
    function = "truncated_normal.sample"
    gaussian, bounds = _validate(function, params)
    request = as_request(function, key, shape, offset, gaussian.shape)
    return _sample(function, False, request, gaussian, bounds)[0]


def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-densities. 16-bit actions score as rounded.

    Examples:
        >>> flat = ps.truncated_normal.Params([0.0], [20.0])
        >>> print(f"{ps.truncated_normal.sample_and_log_prob(jax.random.key(0), flat)[1]:.4f}")
        -0.6931
    """
    function = "truncated_normal.sample_and_log_prob"
    gaussian, bounds = _validate(function, params)
    request = as_request(function, key, shape, offset, gaussian.shape)
    return _sample(function, True, request, gaussian, bounds)


def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-density of each action `[..., D]`, or `-inf` beyond a bound.

    Examples:
        >>> far = ps.truncated_normal.Params([101.0], [0.0])
        >>> print(f"{ps.truncated_normal.log_prob(far, [1.0]):.4f}")
        4.6053
    """
    function = "truncated_normal.log_prob"
    gaussian, bounds = _validate(function, params)
    return _log_prob(function, gaussian, bounds, as_action(function, "action", action, gaussian))


def entropy(params: Params) -> Array:
    """The entropy in nats.

    Examples:
        >>> print(f"{ps.truncated_normal.entropy(ps.truncated_normal.Params([0.0], [0.0])):.4f}")
        0.6828
    """
    return _entropy("truncated_normal.entropy", *_validate("truncated_normal.entropy", params))


def kl(p: Params, q: Params) -> Array:
    """KL(p || q), or `+inf` where `p` reaches beyond the bounds of `q`. The batch axes broadcast.

    Examples:
        >>> p, q = (ps.truncated_normal.Params([0.0], 0.0, low=x) for x in (0, -1))
        >>> print(f"{ps.truncated_normal.kl(p, q):.4f} {ps.truncated_normal.kl(q, p)}")
        0.6931 inf
    """
    function = "truncated_normal.kl"
    first, second = _validate(function, p, "p"), _validate(function, q, "q")
    common_shape(function, p=first[0].shape, q=second[0].shape)
    return _kl(function, *first, *second)


def mode(params: Params) -> Array:
    """The mean, clipped to the bounds.

    Examples:
        >>> print(ps.truncated_normal.mode(ps.truncated_normal.Params([0.5, 3.0], 0.0)))
        [0.5 1. ]
    """
    return _mode("truncated_normal.mode", *_validate("truncated_normal.mode", params))


def output_size(size: int) -> int:
    """A mean and a `log_std` for each of `size` dimensions.

    Examples:
        >>> ps.truncated_normal.output_size(3)
        6
    """
    return _gaussian.output_size("truncated_normal.output_size", size)


def from_output(
    flat: ArrayLike, size: int, *, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Params:
    """As `ps.normal.from_output`, but fitted to the interval where that is finite.

    There, tanh keeps the mean within the bounds, and the standard deviation is in units of half
    their distance. Any given bounds are broadcast to the full shape.

    Examples:
        >>> params = ps.truncated_normal.from_output([0.0, 0.0], 1, low=0, high=10)
        >>> print(params.mean, jnp.exp(params.log_std).round())
        [5.] [5.]
    """
    function = "truncated_normal.from_output"
    unit = Params(*_gaussian.from_output(function, flat, size), low, high)
    gaussian, bounds = _validate(function, unit)
    mean, log_std = _fitted(gaussian, bounds)
    return with_full_bounds(Params(mean, log_std, low, high), bounds)


def _validate(function: str, params: Params, name: str = "params") -> tuple[Gaussian, Bounds]:
    gaussian = as_gaussian(function, name, params, Params)
    return gaussian, as_bounds(function, params, gaussian.shape, gaussian.action_dtype)


@jax.jit
def _fitted(unit: Gaussian, bounds: Bounds) -> Gaussian:
    mean, log_std, low, high = alike(*unit, *bounds)
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    interval = Bounds(jnp.where(finite, low, -1), jnp.where(finite, high, 1))
    mean = jnp.where(finite, interval.centre + interval.radius * jnp.tanh(mean), mean)
    log_std += jnp.log(interval.radius)
    return Gaussian(mean.astype(unit.action_dtype), log_std.astype(unit.action_dtype))


_jit = functools.partial(jax.jit, static_argnums=0)


def _interval(function: str, gaussian: Gaussian, bounds: Bounds) -> Bounds:
    return bounds.inward(function, gaussian.action_dtype, gaussian.computed().mean, endless=True)


def _for_each_sample(gaussian: Gaussian, samples: Array) -> Gaussian:
    """XLA moves a broadcast down a formula one step a pass, and logs an error on one this long."""
    if samples.shape == gaussian.shape:
        return gaussian
    return Gaussian(*map(jax.lax.optimization_barrier, alike(*gaussian, samples)[:2]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample(
    function: str, scored: bool, request: Request, gaussian: Gaussian, bounds: Bounds
) -> tuple[Array, Array | None]:
    dtype = gaussian.action_dtype

    def draw(gaussian: Gaussian, interval: Bounds, uniforms: Array) -> tuple[Array, Array | None]:
        law = anchored(gaussian, interval)
        distance = law.quantile(uniforms)
        action = interval.clip(law.anchor + jnp.exp(law.log_std) * distance).astype(dtype)
        if jnp.finfo(dtype).bits < 32:
            distance = with_gradient_of(distance, law.distance_to(_gaussian.as_rounded(action)))
        return action, law.log_density(distance) if scored else None

    interval = _interval(function, gaussian, bounds)
    uniforms = request.uniforms(gaussian.shape)
    action, logs = per_entry(draw, _for_each_sample(gaussian, uniforms), interval, uniforms)
    return action, None if logs is None else logs.sum(-1)


@_jit
def _log_prob(function: str, gaussian: Gaussian, bounds: Bounds, action: Array) -> Array:
    def log_density(gaussian: Gaussian, interval: Bounds, action: Array) -> Array:
        law = anchored(gaussian, interval)
        return law.log_density(law.distance_to(interval.clip(action)))

    interval = bounds.inward(function, gaussian.action_dtype, action, endless=True)
    beyond = bounds.excludes(function, action)
    logs = per_entry(log_density, _for_each_sample(gaussian, action), interval, action)
    return jnp.where(beyond, -jnp.inf, logs.sum(-1))


@_jit
def _entropy(function: str, gaussian: Gaussian, bounds: Bounds) -> Array:
    return per_entry(anchored, gaussian, _interval(function, gaussian, bounds)).entropy().sum(-1)


@_jit
def _kl(function: str, p: Gaussian, p_bounds: Bounds, q: Gaussian, q_bounds: Bounds) -> Array:
    laws = (p, _interval(function, p, p_bounds)), (q, _interval(function, q, q_bounds))
    first, second = per_entry(lambda *laws: [anchored(*law) for law in laws], *laws)
    terms = first.kl(second)
    dtype = coarser(p.action_dtype, q.action_dtype)
    inner, outer = (x.inward(function, dtype, terms, endless=True) for x in (p_bounds, q_bounds))
    return jnp.where(inner.reaches_beyond(outer), jnp.inf, non_negative(terms.sum(-1)))


@_jit
def _mode(function: str, gaussian: Gaussian, bounds: Bounds) -> Array:
    interval = _interval(function, gaussian, bounds)
    peak = jnp.where(jnp.isnan(interval.low), jnp.nan, interval.clip(gaussian.computed().mean))
    return peak.astype(gaussian.action_dtype)
