"""Independent beta laws on `[low, high]`, one for each of `D` dimensions."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample._arguments import as_count, as_float, check_ends_with, common_shape
from policysample._autodiff import with_gradient_of
from policysample._checks import check, check_no_nan
from policysample._entries import per_entry
from policysample._numerics import alike, non_negative, widen
from policysample._types import Array, ArrayLike, Shape, ShapeLike
from policysample.heads import _beta_law
from policysample.heads._beta_law import law_of
from policysample.heads._beta_quantile import logs_at, quantile
from policysample.heads._bounds import Bounds, as_bounds, coarser, kl_if_equal, with_full_bounds
from policysample.heads._gaussian import as_rounded
from policysample.heads._request import Request, as_output, as_request, check_kind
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


class Params(NamedTuple):
    """Two positive concentrations `[..., D]`, whose batch axes broadcast, and the bounds.

    The bounds default to 0 and 1, and are otherwise as in `ps.tanh_normal.Params`.
    A concentration that is not positive and finite gives NaN.

    Examples:
        >>> print(ps.beta.mode(ps.beta.Params([4.0], [2.0], low=-4, high=4)))
        [2.]
    """

    alpha: ArrayLike
    beta: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw actions of shape `shape + batch + (D,)`, within the bounds; differentiable.

    Entry `d` is the inverse CDF at element `(row * samples + sample) * D + d` of float32
    `ps.random.uniform(key, ...)`, so it consumes one word.

    Examples:
        >>> print(f"{ps.beta.sample(ps.random.stream(0), ps.beta.Params([1.0], [1.0]))[0]:.3f}")
        0.312
    """
    function = "beta.sample"
    given = _validate(function, params)
    return _sample(function, False, as_request(function, key, shape, offset, given.shape), given)[0]


def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-densities, exact even on a bound.

    16-bit actions score as rounded.

    Examples:
        >>> flat = ps.beta.Params([1.0], [1.0], low=-1, high=1)
        >>> print(f"{ps.beta.sample_and_log_prob(jax.random.key(0), flat)[1]:.4f}")
        -0.6931
    """
    function = "beta.sample_and_log_prob"
    given = _validate(function, params)
    return _sample(function, True, as_request(function, key, shape, offset, given.shape), given)


def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-density of each action `[..., D]`, which may carry leading sample axes.

    An action on a bound is scored half a rounding step inside it, so its log-density and
    gradient are finite. An action beyond a bound gives `-inf`.

    Examples:
        >>> print(f"{jnp.exp(ps.beta.log_prob(ps.beta.Params([2.0], [2.0]), [0.5])):.4f}")
        1.5000
    """
    function = "beta.log_prob"
    given, action = _validate(function, params), as_float(function, "action", action)
    check_ends_with(function, "action", action, given.shape)
    check_no_nan(function, action=action)
    return _log_prob(function, given, action)


def entropy(params: Params) -> Array:
    """The entropy in nats.

    Examples:
        >>> print(f"{ps.beta.entropy(ps.beta.Params([2.0], [2.0])):.4f}")
        -0.1251
    """
    return _entropy("beta.entropy", _validate("beta.entropy", params))


def kl(p: Params, q: Params) -> Array:
    """KL(p || q). The batch axes broadcast, and unequal bounds are as in `ps.tanh_normal.kl`.

    Examples:
        >>> print(f"{ps.beta.kl(ps.beta.Params([2.0], [2.0]), ps.beta.Params([1.0], [1.0])):.4f}")
        0.1251
    """
    first, second = _validate("beta.kl", p, "p"), _validate("beta.kl", q, "q")
    common_shape("beta.kl", p=first.shape, q=second.shape)
    return _kl("beta.kl", first, second)


def mode(params: Params) -> Array:
    """The peak. With no concentration above 1, it is the heavier end, or else the middle.

    Examples:
        >>> print(ps.beta.mode(ps.beta.Params([2.0, 3.0, 1.0], [4.0, 0.5, 1.0])))
        [0.25 1.   0.5 ]
    """
    return _mode("beta.mode", _validate("beta.mode", params))


def output_size(size: int) -> int:
    """Two concentrations for each of `size` dimensions.

    Examples:
        >>> ps.beta.output_size(3)
        6
    """
    return 2 * as_count("beta.output_size", "size", size, least=1)


def from_output(
    flat: ArrayLike, size: int, *, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Params:
    """`1 + exp` of each half of `[..., 2 * size]`, kept smoothly below 60000.

    The law then has one peak, and narrows as fast as a Gaussian does with its `log_std`.
    Any given bounds are broadcast to the full shape.

    Examples:
        >>> print(ps.beta.from_output([0.0, 0.0], 1).alpha)
        [2.]
    """
    function = "beta.from_output"
    flat = as_output(function, flat, output_size(size))
    both = (1 + jnp.exp(_LOG_LIMIT * jnp.tanh(widen(flat) / _LOG_LIMIT))).astype(flat.dtype)
    params = Params(both[..., :size], both[..., size:], low, high)
    return with_full_bounds(params, _validate(function, params).bounds)


class _Validated(NamedTuple):
    alpha: Array
    beta: Array
    bounds: Bounds

    @property
    def shape(self) -> Shape:
        return self.bounds.low.shape

    @property
    def action_dtype(self) -> Any:
        return jnp.result_type(self.alpha, self.beta)

    def computed(self, function: str) -> tuple[Array, Array, Bounds]:
        a, b = alike(self.alpha, self.beta)
        valid = (a > 0) & (b > 0) & jnp.isfinite(a + b)
        check(function, "alpha and beta must be positive and finite", lambda: ~valid.all(-1))
        interval = self.bounds.inward(function, self.action_dtype, a)
        return jnp.where(valid, a, jnp.nan), jnp.where(valid, b, jnp.nan), interval


def _validate(function: str, params: Params, name: str = "params") -> _Validated:
    check_kind(function, name, params, Params)
    a, b = as_float(function, "alpha", params.alpha), as_float(function, "beta", params.beta)
    if a.ndim == b.ndim == 0:
        raise ValueError(f"{function}: alpha or beta must have shape [..., D], got two scalars")
    shape = common_shape(function, alpha=a.shape or b.shape, beta=b.shape or a.shape)
    return _Validated(a, b, as_bounds(function, params, shape, jnp.result_type(a, b), 0.0))


def _log_width(interval: Bounds) -> Array:
    return jnp.log(interval.radius) + math.log(2)


def _between(interval: Bounds, x: Array, y: Array) -> Array:
    """The action a share `x = 1 - y` of the way up, measured from the nearer bound."""
    low, high = interval
    return jnp.where(x < y, low + interval.radius * (2 * x), high - interval.radius * (2 * y))


def _log_shares(interval: Bounds, action: Array, dtype: Any) -> list[Array]:
    return [gap - _log_width(interval) for gap in interval.log_gaps(action, dtype)]


_jit = functools.partial(jax.jit, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample(
    function: str, scored: bool, request: Request, given: _Validated
) -> tuple[Array, Array | None]:
    def draw(a: Array, b: Array, interval: Bounds, uniforms: Array) -> tuple[Array, Array | None]:
        log_x, log_y = logs_at(quantile(a, b, uniforms))
        action = _between(interval, jnp.exp(log_x), jnp.exp(log_y)).astype(given.action_dtype)
        if not scored:
            return action, None
        if jnp.finfo(action.dtype).bits < 32:
            rounded = _log_shares(interval, as_rounded(action), action.dtype)
            log_x, log_y = map(with_gradient_of, (log_x, log_y), rounded)
        return action, law_of(a, b).log_density(log_x, log_y) - _log_width(interval)

    action, logs = per_entry(draw, *given.computed(function), request.uniforms(given.shape))
    return action, None if logs is None else logs.sum(-1)


@_jit
def _log_prob(function: str, given: _Validated, action: Array) -> Array:
    def log_density(a: Array, b: Array, interval: Bounds, action: Array) -> Array:
        return law_of(a, b).log_density(*_log_shares(interval, action, dtype)) - _log_width(
            interval
        )

    a, b, interval = given.computed(function)
    dtype = coarser(given.action_dtype, action.dtype)
    beyond = given.bounds.excludes(function, action)
    return jnp.where(beyond, -jnp.inf, per_entry(log_density, a, b, interval, action).sum(-1))


@_jit
def _entropy(function: str, given: _Validated) -> Array:
    def entropy(a: Array, b: Array, interval: Bounds) -> Array:
        return _beta_law.entropy(law_of(a, b)) + _log_width(interval)

    return per_entry(entropy, *given.computed(function)).sum(-1)


@_jit
def _kl(function: str, p: _Validated, q: _Validated) -> Array:
    pairs = (given.computed(function)[:2] for given in (p, q))
    terms = per_entry(lambda p, q: _beta_law.kl(law_of(*p), law_of(*q)), *pairs)
    dtype = coarser(p.action_dtype, q.action_dtype)
    first, second = (given.bounds.inward(function, dtype, terms) for given in (p, q))
    return kl_if_equal(function, first, second, non_negative(terms.sum(-1)))


@_jit
def _mode(function: str, given: _Validated) -> Array:
    a, b, interval = given.computed(function)
    no_peak = (a <= 1) & (b <= 1)
    up, down = (jnp.where(no_peak, x >= y, jnp.maximum(x - 1, 0)) for x, y in ((a, b), (b, a)))
    return _between(interval, up / (up + down), down / (up + down)).astype(given.action_dtype)
