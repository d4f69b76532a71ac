"""The categorical head's scores and their hand-derived gradients.

Each backward pass rebuilds the probabilities from the logits and a `Summary`, so nothing of the
logits' size is kept but the logits.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._autodiff import is_used, mark_bad
from policysample._numerics import at_least, non_negative
from policysample._softmax import Summary, summarise
from policysample._types import Array

_ScoreSaved = tuple[Array, Array, Array, Summary]
_KlSaved = tuple[Array, Array, Summary, Summary, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def score(with_entropy: bool, logits: Array, actions: Array) -> tuple[Array, Array | None]:
    """Log-probabilities `[..., S]` of actions `[..., S]`, and the entropy `[...]` if asked."""
    return _score_forward(with_entropy, logits, actions)[0]


def _score_forward(
    with_entropy: bool, logits: Array, actions: Array
) -> tuple[tuple[Array, Array | None], _ScoreSaved]:
    summary = summarise(logits)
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
        base += slope * summary.entropy
    base = mark_bad(base, summary.bad, used)
    probs, logs = summary.probs_and_logs(logits)
    weight = base[..., None] + slope[..., None] * logs if with_entropy else base[..., None]
    gradient = _spread(of_log_prob, actions, probs) - probs * weight
    return gradient.astype(logits.dtype), None


score.defvjp(_score_forward, _score_backward)


def _take(logits: Array, actions: Array) -> Array:
    return jnp.take_along_axis(logits, actions, -1, mode="clip")


def _spread(amounts: Array, actions: Array, like: Array) -> Array:
    """Add each amount to its action's class. One action a row needs no scatter, so it fuses."""
    if actions.shape[-1] == 1:
        classes = lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1)
        return jnp.where(classes == actions, amounts, 0)
    return jax.vjp(lambda x: _take(x, actions), jnp.zeros_like(like))[1](amounts)[0]


@jax.custom_vjp
def kl(p: Array, q: Array) -> Array:
    """KL(p || q) for logits of one shape."""
    return _kl_forward(p, q)[0]


def _log_ratio(p: Array, q: Array, of_p: Summary, of_q: Summary) -> tuple[Array, Array]:
    """The probabilities of `p`, and `log(p / q)` made finite."""
    probs, logs = of_p.probs_and_logs(p)
    other_logs = at_least(of_q.log_probs(q), float(jnp.finfo(logs.dtype).min))
    return probs, jnp.where(
        (probs > 0) & (q > -jnp.inf) & ~of_q.bad[..., None], logs - other_logs, 0
    )


def _kl_forward(p: Array, q: Array) -> tuple[Array, _KlSaved]:
    of_p, of_q = summarise(p), summarise(q)
    probs, log_ratio = _log_ratio(p, q, of_p, of_q)
    # Support is read from the logits: a probability can round to zero and still be positive.
    escapes = ((p > -jnp.inf) & (q == -jnp.inf)).any(-1)
    divergence = jnp.where(escapes, jnp.inf, non_negative((probs * log_ratio).sum(-1)))
    divergence = jnp.where(of_p.bad | of_q.bad, jnp.nan, divergence)
    return divergence, (p, q, of_p, of_q, divergence)


def _kl_backward(saved: _KlSaved, cotangent: Array) -> tuple[Array, Array]:
    """d/dp = p (log(p / q) - KL), and d/dq = q - p."""
    p, q, of_p, of_q, divergence = saved
    finite = jnp.isfinite(divergence) & ~of_p.empty
    weight = mark_bad(jnp.where(finite, cotangent, 0), jnp.isnan(divergence), is_used(cotangent))
    probs, log_ratio = _log_ratio(p, q, of_p, of_q)
    to_p = probs * (log_ratio - jnp.where(finite, divergence, 0)[..., None])
    to_q = of_q.probs_and_logs(q)[0] - probs
    return (weight[..., None] * to_p).astype(p.dtype), (weight[..., None] * to_q).astype(q.dtype)


kl.defvjp(_kl_forward, _kl_backward)
