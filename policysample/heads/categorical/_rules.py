"""The categorical head's probabilities, log-probability, entropy and KL, and their gradients.

Each backward pass recomputes the probabilities from the logits and their `SoftmaxStats`, so the
logits are the only large arrays that it saves.
"""

import functools

import jax
import jax.numpy as jnp

from policysample._core.arithmetic import at_least, non_negative
from policysample._core.autodiff import is_used, nan_if_used
from policysample._core.broadcasting import where_rows
from policysample._core.dtypes import upcast
from policysample._core.types import Array
from policysample._kernels.casts import downcast
from policysample._kernels.exp import exp_and_clamped
from policysample._kernels.indexing import add_to_classes, take_classes
from policysample._kernels.row_sums import sum_pair
from policysample._kernels.rows import as_columns
from policysample._kernels.softmax import SoftmaxStats, softmax_stats

_LogProbSaved = tuple[Array, Array, Array, SoftmaxStats]
_DivergenceSaved = tuple[Array, Array, SoftmaxStats, SoftmaxStats, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def log_prob_and_entropy(
    with_entropy: bool, logits: Array, actions: Array
) -> tuple[Array, Array | None]:
    """Log-probabilities `[..., S]` of actions `[..., S]`, and the entropy `[...]` if asked."""
    return _log_prob_forward(with_entropy, logits, actions)[0]


def _log_prob_forward(
    with_entropy: bool, logits: Array, actions: Array
) -> tuple[tuple[Array, Array | None], _LogProbSaved]:
    stats = softmax_stats(logits, with_entropy)
    chosen = upcast(take_classes(logits, actions))
    in_range = (actions >= 0) & (actions < logits.shape[-1])
    valid = in_range | (stats.empty[..., None] & (actions == -1))
    legal = in_range & (chosen != -jnp.inf)
    log_prob = jnp.where(legal, stats.log_probs(chosen), -jnp.inf)
    log_prob = jnp.where(actions == -1, 0, log_prob)
    log_prob = jnp.where(valid & ~stats.invalid[..., None], log_prob, jnp.nan)
    entropy = jnp.where(stats.invalid, jnp.nan, stats.entropy) if with_entropy else None
    return (log_prob, entropy), (logits, actions, legal, stats)


def _log_prob_backward(
    with_entropy: bool, saved: _LogProbSaved, cotangents: tuple[Array, Array]
) -> tuple[Array, None]:
    """d log_prob = onehot - p, and d entropy = -p (log p + entropy)."""
    logits, actions, legal, stats = saved
    of_log_prob, of_entropy = cotangents
    used = is_used(of_log_prob).any(-1)
    of_log_prob = jnp.where(legal & ~stats.invalid[..., None], of_log_prob, 0)
    base = of_log_prob.sum(-1)
    slope = jnp.zeros_like(base)
    if with_entropy:
        used |= is_used(of_entropy)
        slope = jnp.where(stats.invalid | stats.empty, 0, of_entropy)
        base += slope * (stats.entropy - stats.log_sum)
    # Normalize these two once for each row, rather than the weight of every class.
    share = jnp.exp(-stats.log_sum)
    base, slope = nan_if_used(base * share, stats.invalid, used), slope * share
    base, slope, largest = as_columns(base, slope, stats.max)
    weights, shifted = exp_and_clamped(upcast(logits) - largest)
    factor = base + slope * shifted if with_entropy else base
    gradient = add_to_classes(of_log_prob, actions, weights) - weights * factor
    return downcast(gradient, logits.dtype), None


log_prob_and_entropy.defvjp(_log_prob_forward, _log_prob_backward)


@jax.custom_vjp
def probs(logits: Array) -> Array:
    """The softmax, which is 0 in an empty row and NaN in an invalid one."""
    return _probs_forward(logits)[0]


def _probs_forward(logits: Array) -> tuple[Array, tuple[Array, SoftmaxStats]]:
    stats = softmax_stats(logits, False)
    return where_rows(stats.invalid, jnp.nan, stats.probs_and_logs(logits)[0]), (logits, stats)


def _probs_backward(saved: tuple[Array, SoftmaxStats], cotangent: Array) -> tuple[Array]:
    """`p * (cotangent - sum(p * cotangent))`, over the classes that are not masked."""
    logits, stats = saved
    kept = jnp.where(upcast(logits) == -jnp.inf, 0, cotangent)
    probs, _ = stats.probs_and_logs(logits)
    gradient = probs * (kept - (probs * kept).sum(-1, keepdims=True))
    return (downcast(nan_if_used(gradient, stats.invalid, is_used(kept).any(-1)), logits.dtype),)


probs.defvjp(_probs_forward, _probs_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def divergence(relative: bool, p: Array, q: Array) -> Array:
    """For logits of one shape, KL(p || q) if `relative`, else the cross-entropy."""
    return _divergence_forward(relative, p, q)[0]


def _normalizers(of_p: SoftmaxStats, of_q: SoftmaxStats) -> tuple[Array, ...]:
    # An empty or invalid `q` makes the KL infinite or NaN, and needs only to keep the terms finite.
    return of_p.max, of_p.log_sum, jnp.where(jnp.isfinite(of_q.max), of_q.max, 0), of_q.log_sum


def _log_ratio(relative: bool, p: Array, q: Array, *normalizers: Array) -> tuple[Array, Array]:
    """The probabilities of `p`, and `log(p / q)` or `log(1 / q)`, made finite."""
    (p_max, p_log_sum, q_max, q_log_sum), q = normalizers, upcast(q)
    probs, logs = exp_and_clamped((upcast(p) - p_max) - p_log_sum)
    other_logs = at_least((q - q_max) - q_log_sum, float(jnp.finfo(logs.dtype).min))
    log_ratio = logs - other_logs if relative else -other_logs
    return probs, jnp.where((probs > 0) & jnp.isfinite(q), log_ratio, 0)


@functools.partial(jax.jit, static_argnums=0)
def _term_and_unsupported(
    relative: bool, p: Array, q: Array, *normalizers: Array
) -> tuple[Array, Array]:
    probs, log_ratio = _log_ratio(relative, p, q, *normalizers)
    # Support is read from the logits: a probability can round to zero and still be positive.
    unsupported = (upcast(p) > -jnp.inf) & (upcast(q) == -jnp.inf)
    return probs * log_ratio, unsupported.astype(log_ratio.dtype)


def _divergence_forward(relative: bool, p: Array, q: Array) -> tuple[Array, _DivergenceSaved]:
    of_p, of_q = softmax_stats(p, False), softmax_stats(q, False)
    terms = functools.partial(_term_and_unsupported, relative)
    total, unsupported = sum_pair(terms, [p, q], *_normalizers(of_p, of_q))
    total = jnp.where(unsupported > 0, jnp.inf, non_negative(total))
    total = jnp.where(of_p.invalid | of_q.invalid, jnp.nan, total)
    return total, (p, q, of_p, of_q, total)


def _divergence_backward(
    relative: bool, saved: _DivergenceSaved, cotangent: Array
) -> tuple[Array, Array]:
    """d/dp = p (log_ratio - total), and d/dq = q - p."""
    p, q, of_p, of_q, total = saved
    finite = jnp.isfinite(total) & ~of_p.empty
    weight = nan_if_used(jnp.where(finite, cotangent, 0), jnp.isnan(total), is_used(cotangent))
    total = jnp.where(finite, total, 0)
    weight, total, *normalizers = as_columns(weight, total, *_normalizers(of_p, of_q))
    probs, log_ratio = _log_ratio(relative, p, q, *normalizers)
    to_p = probs * (log_ratio - total)
    to_q = of_q.probs_and_logs(q)[0] - probs
    return downcast(weight * to_p, p.dtype), downcast(weight * to_q, q.dtype)


divergence.defvjp(_divergence_forward, _divergence_backward)
