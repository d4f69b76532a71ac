"""The categorical head's scores and their hand-derived gradients.

Each backward pass rebuilds the probabilities from the logits and a `Summary`, so nothing of the
logits' size is kept but the logits.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._autodiff import is_used, mark_bad
from policysample._numerics import (
    at_least,
    computed_once,
    exp_of_floored,
    floored,
    narrow,
    non_negative,
    widen,
)
from policysample._row_sums import sum_pair
from policysample._softmax import Summary, probs_and_logs, summarise
from policysample._types import Array

_ScoreSaved = tuple[Array, Array, Array, Summary]
_DivergenceSaved = tuple[Array, Array, Summary, Summary, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def score(with_entropy: bool, logits: Array, actions: Array) -> tuple[Array, Array | None]:
    """Log-probabilities `[..., S]` of actions `[..., S]`, and the entropy `[...]` if asked."""
    return _score_forward(with_entropy, logits, actions)[0]


def _score_forward(
    with_entropy: bool, logits: Array, actions: Array
) -> tuple[tuple[Array, Array | None], _ScoreSaved]:
    summary = summarise(logits, with_entropy)
    chosen = _take(logits, actions)
    in_range = (actions >= 0) & (actions < logits.shape[-1])
    valid = in_range | (summary.empty[..., None] & (actions == -1))
    legal = in_range & (chosen != -jnp.inf)
    log_prob = jnp.where(legal, summary.log_probs(chosen), -jnp.inf)
    log_prob = jnp.where(actions == -1, 0, log_prob)
    log_prob = jnp.where(valid & ~summary.bad[..., None], log_prob, jnp.nan)
    entropy = jnp.where(summary.bad, jnp.nan, summary.entropy) if with_entropy else None
    return (log_prob, entropy), (logits, actions, legal, summary)


def _score_backward(
    with_entropy: bool, saved: _ScoreSaved, cotangents: tuple[Array, Array]
) -> tuple[Array, None]:
    """d log_prob = onehot - p, and d entropy = -p (log p + entropy)."""
    logits, actions, legal, summary = saved
    of_log_prob, of_entropy = cotangents
    used = is_used(of_log_prob).any(-1)
    of_log_prob = jnp.where(legal & ~summary.bad[..., None], of_log_prob, 0)
    base = of_log_prob.sum(-1)
    slope = jnp.zeros_like(base)
    if with_entropy:
        used |= is_used(of_entropy)
        slope = jnp.where(summary.bad | summary.empty, 0, of_entropy)
        base += slope * (summary.entropy - summary.log_mass)
    # Dividing these two by the mass spares every class a step.
    share = jnp.exp(-summary.log_mass)
    for_row = (mark_bad(base * share, summary.bad, used), slope * share, summary.top)
    base, slope, top, of_log_prob = computed_once([*(x[..., None] for x in for_row), of_log_prob])
    shifted = floored(widen(logits) - top)
    factor = base + slope * shifted if with_entropy else base
    gradient = _spread(of_log_prob, actions, shifted) - exp_of_floored(shifted) * factor
    return narrow(gradient, logits.dtype), None


score.defvjp(_score_forward, _score_backward)


def _take(logits: Array, actions: Array) -> Array:
    return jnp.take_along_axis(logits, actions, -1, mode="clip")


def _spread(amounts: Array, actions: Array, like: Array) -> Array:
    """Add each amount to its action's class. One action a row needs no scatter, so it fuses."""
    if actions.shape[-1] == 1:
        classes = lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1)
        return jnp.where(classes == actions, amounts, 0)
    return jax.vjp(lambda x: _take(x, actions), jnp.zeros_like(like))[1](amounts)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def divergence(relative: bool, p: Array, q: Array) -> Array:
    """For logits of one shape, KL(p || q) if `relative`, else the cross-entropy."""
    return _divergence_forward(relative, p, q)[0]


def _row_numbers(of_p: Summary, of_q: Summary) -> tuple[Array, ...]:
    # An empty or bad `q` makes the KL infinite or NaN, and needs only to keep the terms finite.
    return of_p.top, of_p.log_mass, jnp.where(jnp.isfinite(of_q.top), of_q.top, 0), of_q.log_mass


def _log_ratio(relative: bool, p: Array, q: Array, *row_numbers: Array) -> tuple[Array, Array]:
    """The probabilities of `p`, and `log(p / q)` or `log(1 / q)`, made finite."""
    p_top, p_log_mass, q_top, q_log_mass = row_numbers
    probs, logs = probs_and_logs(p, p_top, p_log_mass)
    other_logs = at_least((widen(q) - q_top) - q_log_mass, float(jnp.finfo(logs.dtype).min))
    log_ratio = logs - other_logs if relative else -other_logs
    return probs, jnp.where((probs > 0) & jnp.isfinite(q), log_ratio, 0)


@functools.partial(jax.jit, static_argnums=0)
def _term_and_escape(
    relative: bool, p: Array, q: Array, *row_numbers: Array
) -> tuple[Array, Array]:
    probs, log_ratio = _log_ratio(relative, p, q, *row_numbers)
    # Support is read from the logits: a probability can round to zero and still be positive.
    escapes = (p > -jnp.inf) & (q == -jnp.inf)
    return probs * log_ratio, escapes.astype(log_ratio.dtype)


def _divergence_forward(relative: bool, p: Array, q: Array) -> tuple[Array, _DivergenceSaved]:
    of_p, of_q = summarise(p, False), summarise(q, False)
    terms = functools.partial(_term_and_escape, relative)
    total, escapes = sum_pair(terms, [p, q], *_row_numbers(of_p, of_q))
    total = jnp.where(escapes > 0, jnp.inf, non_negative(total))
    total = jnp.where(of_p.bad | of_q.bad, jnp.nan, total)
    return total, (p, q, of_p, of_q, total)


def _divergence_backward(
    relative: bool, saved: _DivergenceSaved, cotangent: Array
) -> tuple[Array, Array]:
    """d/dp = p (log_ratio - total), and d/dq = q - p."""
    p, q, of_p, of_q, total = saved
    finite = jnp.isfinite(total) & ~of_p.empty
    weight = mark_bad(jnp.where(finite, cotangent, 0), jnp.isnan(total), is_used(cotangent))
    for_row = (weight, jnp.where(finite, total, 0), *_row_numbers(of_p, of_q))
    weight, total, *row_numbers = computed_once([x[..., None] for x in for_row])
    probs, log_ratio = _log_ratio(relative, p, q, *row_numbers)
    to_p = probs * (log_ratio - total)
    to_q = of_q.probs_and_logs(q)[0] - probs
    return narrow(weight * to_p, p.dtype), narrow(weight * to_q, q.dtype)


divergence.defvjp(_divergence_forward, _divergence_backward)
