"""`D` independent switches. The parameters are log-odds `[..., D]`, and actions are int32 0 or 1.

A `-inf` logit is always 0 and a `+inf` one always 1, so `ps.logits.mask` keeps a switch off. The
other value then has log-probability `-inf`, and entropy and gradients stay finite. A NaN logit
gives action -1, and makes its row's scores and its own gradient NaN.
"""

import functools

import jax
import jax.numpy as jnp

from policysample._arguments import (
    as_array,
    as_count,
    as_index,
    as_logits,
    as_real,
    check_ends_with,
    common_shape,
)
from policysample._checks import check
from policysample._entries import per_entry
from policysample._numerics import (
    LOG_ZERO,
    alike,
    at_least,
    computed_once,
    exp_non_positive,
    laid_out_like,
    non_negative,
    widen,
)
from policysample._types import Array, ArrayLike, ShapeLike
from policysample.heads._request import Request, as_output, as_request
from policysample.random import Key

__all__ = [
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]


def sample(key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw actions of shape `shape + batch + (D,)`.

    Entry `d` is the inverse CDF at element `(row * samples + sample) * D + d` of float32
    `ps.random.uniform(key, ...)`, so it consumes one word.

    Examples:
        >>> print(ps.bernoulli.sample(jax.random.key(0), [-jnp.inf, jnp.inf]))
        [0 1]
    """
    function = "bernoulli.sample"
    logits = as_logits(function, "logits", logits)
    request = as_request(function, key, shape, offset, logits.shape)
    return _sample(function, False, request, logits)[0]


def sample_and_log_prob(
    key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-probabilities.

    Examples:
        >>> print(f"{ps.bernoulli.sample_and_log_prob(jax.random.key(0), [0, 0])[1]:.4f}")
        -1.3863
    """
    function = "bernoulli.sample_and_log_prob"
    logits = as_logits(function, "logits", logits)
    return _sample(function, True, as_request(function, key, shape, offset, logits.shape), logits)


def log_prob(logits: ArrayLike, action: ArrayLike) -> Array:
    """The log-probability of each action `[..., D]`, which may carry leading sample axes.

    Actions are booleans, or numbers that are 0 or 1. Any other number gives NaN.

    Examples:
        >>> print(ps.bernoulli.log_prob([-200.0], [[True], [False]]) + 1)
        [-199.    1.]
    """
    function = "bernoulli.log_prob"
    logits, switches = as_logits(function, "logits", logits), as_array(function, "action", action)
    if jnp.issubdtype(switches.dtype, jnp.integer):
        switches = as_index(function, "action", action)
    elif switches.dtype != jnp.bool_:
        as_real(function, "action", switches)
    check_ends_with(function, "action", switches, logits.shape)
    return _log_prob(function, logits, switches)


def entropy(logits: ArrayLike) -> Array:
    """The entropy in nats.

    Examples:
        >>> print(f"{ps.bernoulli.entropy([0, -jnp.inf]):.4f}")
        0.6931
    """
    return _entropy(as_logits("bernoulli.entropy", "logits", logits))


def kl(p: ArrayLike, q: ArrayLike) -> Array:
    """KL(p || q). The batch axes broadcast.

    It is `+inf`, with zero gradient, exactly when `q` rules out a value that `p` allows.

    Examples:
        >>> print(f"{ps.bernoulli.kl([jnp.inf], [0]):.4f}")
        0.6931
    """
    p, q = as_logits("bernoulli.kl", "p", p), as_logits("bernoulli.kl", "q", q)
    common_shape("bernoulli.kl", p=p.shape, q=q.shape)
    return _kl(p, q)


def mode(logits: ArrayLike) -> Array:
    """1 where the logit is positive, else 0.

    Examples:
        >>> print(ps.bernoulli.mode([-1, 0, 1]))
        [0 0 1]
    """
    logits = as_logits("bernoulli.mode", "logits", logits)
    _check("bernoulli.mode", logits)
    return _as_action(logits, logits > 0)


def output_size(size: int) -> int:
    """One logit for each of `size` switches.

    Examples:
        >>> ps.bernoulli.output_size(6)
        6
    """
    return as_count("bernoulli.output_size", "size", size, least=1)


def from_output(flat: ArrayLike, size: int) -> Array:
    """A network's output `[..., size]` as logits: it already is.

    Examples:
        >>> ps.bernoulli.from_output(jnp.zeros((4, 6)), 6).shape
        (4, 6)
    """
    return as_output("bernoulli.from_output", flat, output_size(size))


def _check(function: str, logits: Array) -> None:
    check(function, "logits hold NaN", lambda: jnp.isnan(logits).any(-1))


def _nan_mark(logits: Array) -> Array:
    """Zero, but NaN in value and in gradient at a NaN logit, which the formulas would hide."""
    return jnp.where(jnp.isnan(logits), logits, 0) ** 2


def _as_action(logits: Array, is_on: Array) -> Array:
    return jnp.where(jnp.isnan(logits), -1, is_on.astype(jnp.int32))


def _log_odds_of_the_rarer(logits: Array) -> Array:
    """`-abs(logits)`, made finite. At 0 it takes one side, so that every derivative is right."""
    return at_least(jnp.where(logits > 0, -logits, logits), LOG_ZERO)


def _softplus(x: Array) -> Array:
    return jnp.where(x > 0, x, 0) + jnp.log1p(exp_non_positive(_log_odds_of_the_rarer(x)))


def _log_chance(against: Array) -> Array:
    """The log-probability of a value with these log-odds against it."""
    return jnp.where(against == jnp.inf, -jnp.inf, _nan_mark(against) - _softplus(against))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample(
    function: str, scored: bool, request: Request, logits: Array
) -> tuple[Array, Array | None]:
    def draw(logits: Array, uniforms: Array) -> tuple[Array, Array | None]:
        odds, rest = exp_non_positive(_log_odds_of_the_rarer(logits)), 1 - uniforms
        # `uniforms >= P(0)`, from the end at which the rarer value keeps its digits.
        is_on = jnp.where(logits > 0, uniforms >= odds * rest, odds * uniforms >= rest)
        action = computed_once(_as_action(logits, is_on))
        return action, _log_chance(jnp.where(action == 1, -logits, logits)) if scored else None

    _check(function, logits)
    action, logs = per_entry(draw, logits, request.uniforms(logits.shape))
    return action, None if logs is None else logs.sum(-1)


@functools.partial(jax.jit, static_argnums=0)
def _log_prob(function: str, logits: Array, action: Array) -> Array:
    _check(function, logits)
    valid = (action == 0) | (action == 1)
    check(function, "an action is neither 0 nor 1", lambda: ~valid.all(-1))
    logits = laid_out_like(widen(logits), action)
    against = jnp.where(valid, jnp.where(action == 1, -logits, logits), jnp.nan)
    return per_entry(_log_chance, against).sum(-1)


@jax.jit
def _entropy(logits: Array) -> Array:
    def entropy(logits: Array) -> Array:
        log_odds = _log_odds_of_the_rarer(logits)
        odds = exp_non_positive(log_odds)
        return jnp.log1p(odds) - log_odds * odds / (1 + odds) + _nan_mark(logits)

    _check("bernoulli.entropy", logits)
    return per_entry(entropy, logits).sum(-1)


@jax.jit
def _kl(p: Array, q: Array) -> Array:
    def term(p: Array, q: Array) -> Array:
        log_p = at_least(-_softplus(p), LOG_ZERO)
        return exp_non_positive(log_p) * (log_p + _softplus(q))

    p, q = alike(p, q)
    escapes = (jnp.isinf(q) & (p != q)).any(-1)
    _check("bernoulli.kl", p)
    _check("bernoulli.kl", q)
    marks = (_nan_mark(p) + _nan_mark(q)).sum(-1)
    p, q = (jnp.where(jnp.isinf(q), 0, x) for x in (p, q))
    total = non_negative(per_entry(lambda p, q: term(p, q) + term(-p, -q), p, q).sum(-1))
    return jnp.where(escapes, jnp.inf, total) + marks
