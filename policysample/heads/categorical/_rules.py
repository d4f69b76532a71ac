"""The categorical head's probabilities, log-probability and entropy, and their gradients.

A score's backward pass recomputes the probabilities from the logits and their `SoftmaxStats`, so
the logits are the only large array that it saves.
"""

import functools

import jax
import jax.numpy as jnp

from policysample._core.arrays import upcast
from policysample._core.autodiff import is_used, nan_if_used
from policysample._core.types import Array
from policysample._kernels.score import SoftmaxStats, logits_gradient, softmax, softmax_stats
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.indexing import take_actions
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns

_LogProbSaved = tuple[Array, Array, Array, SoftmaxStats]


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
    chosen = upcast(take_actions(logits, actions))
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
    log_prob_cotangent, entropy_cotangent = cotangents
    used = is_used(log_prob_cotangent).any(-1)
    amounts = jnp.where(legal & ~stats.invalid[..., None], log_prob_cotangent, 0)
    base, tilt = amounts.sum(-1), None
    # Normalize once for each row, rather than the weight of every class.
    share = jnp.exp(-stats.log_sum)
    if with_entropy:
        used |= is_used(entropy_cotangent)
        entropy_cotangent = jnp.where(stats.invalid | stats.empty, 0, entropy_cotangent)
        base += entropy_cotangent * (stats.entropy - stats.log_sum)
        tilt = entropy_cotangent * share
    base = nan_if_used(base * share, stats.invalid, used)
    return logits_gradient(logits, stats.max, actions, amounts, base, tilt), None


log_prob_and_entropy.defvjp(_log_prob_forward, _log_prob_backward)


@jax.custom_vjp
def probs(logits: Array) -> Array:
    """The softmax, which is 0 in an empty row and NaN in an invalid one."""
    return softmax(logits)


def _probs_forward(logits: Array) -> tuple[Array, tuple[Array, Array]]:
    probs = softmax(logits)
    return probs, (logits, probs)


def _probs_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array]:
    """`p * (cotangent - sum(p * cotangent))`, over the classes that are not masked."""
    logits, probs = saved
    (mean,) = as_columns(sum_pair(_weighted, [logits, probs, cotangent])[0])
    weighted, probs = _weighted(logits, probs, cotangent)
    return (downcast(weighted - probs * mean, logits.dtype),)


@jax.jit
def _weighted(logits: Array, probs: Array, cotangent: Array) -> tuple[Array, Array]:
    """`probs * cotangent`, which is NaN only where the loss uses it, and `probs` with 0 for NaN."""
    counts = (upcast(logits) != -jnp.inf) & (~jnp.isnan(probs) | is_used(cotangent))
    weighted = jnp.where(counts, probs, 0) * jnp.where(counts, cotangent, 0)
    return weighted, jnp.where(jnp.isnan(probs), 0, probs)


probs.defvjp(_probs_forward, _probs_backward)
