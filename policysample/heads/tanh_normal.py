"""A diagonal Gaussian squashed by tanh into `[low, high]`.

A float32 action is on its bound once the raw, pre-tanh value passes about 9, and then no longer
says which raw value it came from. `sample_and_log_prob` scores the raw value and stays exact.
To score such an action later, store the raw value: draw it from `ps.normal` with the same key,
and use `squash` and `log_prob_raw`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from policysample._arguments import common_shape
from policysample._entries import per_entry
from policysample._numerics import laid_out_like
from policysample._types import Array, ArrayLike, ShapeLike
from policysample.heads import _gaussian
from policysample.heads._bounds import Bounds, as_bounds, coarser, kl_if_equal, with_full_bounds
from policysample.heads._gaussian import Gaussian, as_action, as_gaussian
from policysample.heads._request import Request, as_request
from policysample.heads._tanh import log_slope, mean_log_slope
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
    """The Gaussian's mean and `log_std`, as in `ps.normal.Params`, and the action's bounds.

    The bounds default to -1 and 1. They must broadcast to the shape of the other fields, and are
    rounded inward to the action's dtype. Bounds that are not finite and ordered give NaN.

    Examples:
        >>> print(ps.tanh_normal.mode(ps.tanh_normal.Params([0.0], [0.0], low=-2, high=6)))
        [2.]
    """

    mean: ArrayLike
    log_std: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw `squash` of what `ps.normal.sample` draws; `low <= action <= high` holds exactly.

    Examples:
        >>> print(ps.tanh_normal.sample(jax.random.key(0), ps.tanh_normal.Params([50.0], 0.0)))
        [1.]
    """
    function = "tanh_normal.sample"
    gaussian, bounds = _validate(function, params)
    request = as_request(function, key, shape, offset, gaussian.shape)
    return _sample(function, request, gaussian, bounds)[0]


def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-densities, exact however saturated.

    Examples:
        >>> params = ps.tanh_normal.Params([50.0], 0.0)
        >>> bool(ps.tanh_normal.sample_and_log_prob(jax.random.key(0), params)[1] > 80)
        True
    """
    function = "tanh_normal.sample_and_log_prob"
    gaussian, bounds = _validate(function, params)
    request = as_request(function, key, shape, offset, gaussian.shape)
    return _sample(function, request, gaussian, bounds)


def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-density of each action `[..., D]`, which may carry leading sample axes.

    An action on a bound is scored half a rounding step inside it, so its log-density and
    gradient are finite. An action beyond a bound gives `-inf`.

    Examples:
        >>> params = ps.tanh_normal.Params([0.0], [0.0], low=-2, high=6)
        >>> print(f"{ps.tanh_normal.log_prob(params, [4.0]):.4f}")
        -2.1684
    """
    function = "tanh_normal.log_prob"
    gaussian, bounds = _validate(function, params)
    return _log_prob(function, gaussian, bounds, as_action(function, "action", action, gaussian))


def squash(params: Params, raw: ArrayLike) -> Array:
    """The action for a pre-tanh value: `tanh(raw)`, moved from [-1, 1] to the bounds.

    Examples:
        >>> print(ps.tanh_normal.squash(ps.tanh_normal.Params([0.0], 0.0, 0, 10), [-20.0]))
        [0.]
    """
    function = "tanh_normal.squash"
    gaussian, bounds = _validate(function, params)
    return _squash(function, gaussian, bounds, as_action(function, "raw", raw, gaussian))


def log_prob_raw(params: Params, raw: ArrayLike) -> Array:
    """The log-density of the action `squash(params, raw)`, exact however saturated.

    Examples:
        >>> print(f"{ps.tanh_normal.log_prob_raw(ps.tanh_normal.Params([12.0], 0.0), [12.0]):.4f}")
        21.6948
    """
    function = "tanh_normal.log_prob_raw"
    gaussian, bounds = _validate(function, params)
    return _log_prob_raw(function, gaussian, bounds, as_action(function, "raw", raw, gaussian))


def entropy(params: Params) -> Array:
    """The entropy of the squashed action in nats, by quadrature, to 1e-3 or better.

    Examples:
        >>> print(f"{ps.tanh_normal.entropy(ps.tanh_normal.Params([0.0], [0.0])):.4f}")
        0.6698
    """
    return _entropy("tanh_normal.entropy", *_validate("tanh_normal.entropy", params))


def kl(p: Params, q: Params) -> Array:
    """KL(p || q), which for equal bounds is that of the Gaussians. The batch axes broadcast.

    It is `+inf` where `p` reaches beyond the bounds of `q`. Bounds that differ otherwise have
    no closed form, and give NaN.

    Examples:
        >>> p, q = ps.tanh_normal.Params([1.0], 0.0), ps.tanh_normal.Params([0.0], 0.0)
        >>> print(ps.tanh_normal.kl(p, q))
        0.5
    """
    function = "tanh_normal.kl"
    first, second = _validate(function, p, "p"), _validate(function, q, "q")
    common_shape(function, p=first[0].shape, q=second[0].shape)
    return _kl(function, *first, *second)


def mode(params: Params) -> Array:
    """The greedy action, `squash(mean)`. It is the median: the density may peak at the bounds.

    Examples:
        >>> print(ps.tanh_normal.mode(ps.tanh_normal.Params([0.0, 30.0], 0.0)))
        [0. 1.]
    """
    gaussian, bounds = _validate("tanh_normal.mode", params)
    mean = jnp.broadcast_to(gaussian.mean, gaussian.shape)
    return _squash("tanh_normal.mode", gaussian, bounds, mean)


def output_size(size: int) -> int:
    """A mean and a `log_std` for each of `size` dimensions.

    Examples:
        >>> ps.tanh_normal.output_size(3)
        6
    """
    return _gaussian.output_size("tanh_normal.output_size", size)


def from_output(
    flat: ArrayLike, size: int, *, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Params:
    """As `ps.normal.from_output`, with any given bounds broadcast to the full shape.

    Examples:
        >>> ps.tanh_normal.from_output(jnp.zeros((5, 4)), 2, low=-2.0, high=2.0).high.shape
        (5, 2)
    """
    function = "tanh_normal.from_output"
    params = Params(*_gaussian.from_output(function, flat, size), low, high)
    return with_full_bounds(params, _validate(function, params)[1])


def _validate(function: str, params: Params, name: str = "params") -> tuple[Gaussian, Bounds]:
    gaussian = as_gaussian(function, name, params, Params)
    return gaussian, as_bounds(function, params, gaussian.shape, gaussian.action_dtype)


_jit = functools.partial(jax.jit, static_argnums=0)


def _squashed(interval: Bounds, raw: Array) -> Array:
    return interval.clip(interval.centre + interval.radius * jnp.tanh(raw))


def _log_stretch(interval: Bounds, raw: Array) -> Array:
    """The change of variables from the raw value to the action."""
    return log_slope(raw) + jnp.log(interval.radius)


def _log_density(gaussian: Gaussian, interval: Bounds, raw: Array) -> Array:
    return _gaussian.log_density(gaussian, raw) - _log_stretch(interval, raw)


@_jit
def _sample(
    function: str, request: Request, gaussian: Gaussian, bounds: Bounds
) -> tuple[Array, Array]:
    raw, noise = _gaussian.draw(request, gaussian)
    interval = bounds.inward(function, gaussian.action_dtype, raw)
    action, stretch = per_entry(lambda *x: (_squashed(*x), _log_stretch(*x)), interval, raw)
    log_density = _gaussian.log_density_of_noise(gaussian, noise) - stretch
    return action.astype(gaussian.action_dtype), log_density.sum(-1)


@_jit
def _squash(function: str, gaussian: Gaussian, bounds: Bounds, raw: Array) -> Array:
    interval = bounds.inward(function, gaussian.action_dtype, raw)
    return per_entry(_squashed, interval, raw).astype(gaussian.action_dtype)


@_jit
def _log_prob_raw(function: str, gaussian: Gaussian, bounds: Bounds, raw: Array) -> Array:
    interval = bounds.inward(function, gaussian.action_dtype, raw)
    return per_entry(_log_density, gaussian, interval, raw).sum(-1)


@_jit
def _log_prob(function: str, gaussian: Gaussian, bounds: Bounds, action: Array) -> Array:
    def log_density(gaussian: Gaussian, interval: Bounds, action: Array) -> Array:
        return _log_density(
            gaussian, interval, 0.5 * jnp.subtract(*interval.log_gaps(action, dtype))
        )

    dtype = coarser(gaussian.action_dtype, action.dtype)
    interval = bounds.inward(function, gaussian.action_dtype, action)
    beyond = bounds.excludes(function, action)
    return jnp.where(beyond, -jnp.inf, per_entry(log_density, gaussian, interval, action).sum(-1))


@_jit
def _entropy(function: str, gaussian: Gaussian, bounds: Bounds) -> Array:
    mean, log_std = gaussian.computed()
    radius = bounds.inward(function, gaussian.action_dtype, mean).radius
    shrinkage = mean_log_slope(mean, log_std) + jnp.log(radius)
    return (_gaussian.entropy(gaussian) + shrinkage).sum(-1)


@_jit
def _kl(function: str, p: Gaussian, p_bounds: Bounds, q: Gaussian, q_bounds: Bounds) -> Array:
    like = laid_out_like(p.computed().mean, q.computed().mean)
    dtype = coarser(p.action_dtype, q.action_dtype)
    first, second = (bounds.inward(function, dtype, like) for bounds in (p_bounds, q_bounds))
    return kl_if_equal(function, first, second, _gaussian.kl(p, q))
