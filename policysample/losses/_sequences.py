"""Reductions over the tokens of a sequence, which lie along the last axis."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_index, as_scalar_or_like, as_where
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import indices_along, promote_and_broadcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.xla.exp import exp
from policysample._kernels.xla.segments import first_positions, segment_sums
from policysample.losses._samples import as_same_shape, clamp, log_ratio, per_sample


@public
def aggregate(
    terms: ArrayLike,
    where: ArrayLike | None,
    *,
    mode: str = "token_mean",
    normalizer: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """Average the terms of the tokens that count into one loss (a masked mean).

    | mode | sums | and divides by the number of |
    |---|---|---|
    | `"token_mean"` | all terms, as DAPO and CISPO do | tokens |
    | `"sequence_mean"` | each sequence's mean, as GRPO and GSPO do | sequences |
    | `"sequence_sum"` | each sequence's sum | sequences |

    A sequence in which no token counts is not counted either.

    Args:
        terms: the loss of each token, `[..., T]`.
        where: which tokens count, `[..., T]`; None for all. The others add nothing to the result
            and get a zero gradient, even if they hold NaN.
        mode: one of the three above; a static string.
        normalizer: a positive scalar to divide by, in position of that number. Dr. GRPO divides by
            the batch size times the longest allowed completion. With the whole batch's number, the
            losses of its microbatches sum to its loss. It may be traced, and gets no gradient.

    Returns:
        The loss, a scalar. It is 0 if no token counts, and otherwise NaN if `normalizer` is not
        positive.

    Examples:
        >>> terms, where = [[1, 1, 1], [5, jnp.nan, 0]], [[1, 1, 1], [1, 0, 0]]
        >>> print(ps.losses.aggregate(terms, where))
        2.0
        >>> print(ps.losses.aggregate(terms, where, mode="sequence_mean"))
        3.0
    """
    terms = as_float("terms", terms)
    check_has_tokens("terms", terms)
    _check_choice("mode", mode, "token_mean", "sequence_mean", "sequence_sum")
    if normalizer is not None:
        normalizer = lax.stop_gradient(as_float("normalizer", normalizer))
        if normalizer.ndim:
            raise value_error(f"normalizer must be a scalar, got shape {normalizer.shape}")
    where = as_where(True if where is None else where, terms.shape)
    return _aggregate(mode, terms, where, normalizer, *as_segments(segment_ids, terms))


@functools.partial(jax.jit, static_argnums=0)
def _aggregate(
    mode: str, terms: Array, where: Array, normalizer: Array | None, segments: Array | None = None
) -> Array:
    terms, counted = promote_and_broadcast(terms, where)
    terms = jnp.where(counted != 0, terms, 0)
    if mode == "token_mean":
        total, count = terms.sum(-1).sum(), counted.sum(-1).sum()
    else:
        lengths = _sequence_sums(counted, segments)
        sums = terms.sum(-1, keepdims=True) if segments is None else terms
        total = (sums / jnp.maximum(lengths, 1) if mode == "sequence_mean" else sums).sum()
        is_first = True if segments is None else segments == indices_along(segments, -1)
        count = jnp.where(is_first, jnp.minimum(lengths, 1), 0).sum()
    if normalizer is None:
        return total / jnp.maximum(count, 1)
    total, divisor = promote_and_broadcast(total, normalizer)
    check("normalizer is not positive", lambda: (count > 0) & ~is_positive(divisor))
    return total / jnp.where(count > 0, jnp.where(is_positive(divisor), divisor, jnp.nan), 1)


@public
def importance_weights(
    log_prob: ArrayLike,
    rollout_log_prob: ArrayLike,
    *,
    level: str = "token",
    mode: str = "truncate",
    low: ArrayLike = 0.0,
    high: ArrayLike = 2.0,
    where: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """Truncated or masked importance sampling weights (TIS and MIS), to multiply loss terms by.

        ratio = exp(log_prob - rollout_log_prob)

    They correct for tokens that were drawn from other probabilities than the trainer computes, as
    when an inference engine rounds differently or holds older weights.

    Args:
        log_prob: the tokens' log-probabilities as the trainer computes them, `[..., T]`. With a
            clipped loss, pass that loss's `old_log_prob`.
        rollout_log_prob: their log-probabilities as the sampler reported them, `[..., T]`.
        level: `"token"` gives each token its own ratio. `"sequence"` gives each the product of the
            ratios in its sequence.
        mode: `"truncate"` clamps a ratio to `[low, high]`. `"mask"` makes it 0 outside that range.
        low: the smallest ratio; a scalar or `[..., T]`.
        high: the largest ratio; a scalar or `[..., T]`.
        where: which tokens count, `[..., T]`. The others give 0 and are left out of the product.

    Returns:
        The weight of each token, `[..., T]`, which passes no gradient. It is NaN unless
        `0 <= low <= high`.

    Examples:
        >>> print(ps.losses.importance_weights([-1.0, -1.0], [-1.0, -9.0]))
        [1. 2.]
        >>> print(ps.losses.importance_weights([-1.0, -1.0], [-1.0, -9.0], mode="mask"))
        [1. 0.]
    """
    log_prob, rollout_log_prob = as_same_shape(log_prob=log_prob, rollout_log_prob=rollout_log_prob)
    _check_choice("level", level, "token", "sequence")
    _check_choice("mode", mode, "truncate", "mask")
    if level == "sequence":
        check_has_tokens("log_prob", log_prob)
    low, high = as_scalar_or_like("low", low, log_prob), as_scalar_or_like("high", high, log_prob)
    arrays = lax.stop_gradient((log_prob, rollout_log_prob, low, high))
    segments = as_segments(segment_ids, log_prob)
    return per_sample(_weights, where, *arrays, *segments, level=level, mode=mode)


def _weights(kept: Array, *arrays: Array, level: str, mode: str) -> Array:
    log_prob, other, low, high, *segments = arrays
    valid = (low >= 0) & (low <= high)
    check("the limits must satisfy 0 <= low <= high", lambda: kept & ~valid)
    if level == "token":
        ratio = exp(log_ratio(log_prob, other))
    else:
        mean = mean_log_ratio(kept, log_prob, other, *segments)
        ratio = exp(mean * _sequence_sums(kept.astype(mean.dtype), *segments))
    if mode == "truncate":
        weights = clamp(ratio, low, high)
    else:
        weights = jnp.where((ratio < low) | (ratio > high), 0, ratio)
    return jnp.where(kept, jnp.where(valid, weights, jnp.nan), 0)


def check_has_tokens(name: str, x: Array) -> None:
    if x.ndim == 0:
        raise value_error(f"{name} must have shape [..., T], with the tokens last, got a scalar")


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise value_error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def as_segments(segment_ids: ArrayLike | None, like: Array) -> list[Array]:
    """For packed rows, one array: the position in its row at which each token's sequence starts."""
    if segment_ids is None:
        return []
    check_has_tokens("segment_ids", ids := as_index("segment_ids", segment_ids))
    if ids.shape != like.shape:
        raise value_error(f"segment_ids must have shape {like.shape}, got {ids.shape}")
    return [first_positions(ids)] if ids.size else []


def _sequence_sums(x: Array, segments: Array | None = None) -> Array:
    """The sum over each token's sequence: `[..., T]` in packed rows, and else `[..., 1]`."""
    if segments is None:
        return x.sum(-1, keepdims=True)
    return segment_sums(x, segments.astype(jnp.int32))


def mean_log_ratio(
    kept: Array, log_prob: Array, other: Array, segments: Array | None = None
) -> Array:
    """The mean over the kept tokens of each token's sequence."""
    length = jnp.maximum(_sequence_sums(kept.astype(log_prob.dtype), segments), 1)
    # Halved and divided first, finite inputs cannot sum to `inf - inf`.
    halves = jnp.where(kept, log_ratio(0.5 * log_prob, 0.5 * other), 0)
    return 2 * _sequence_sums(halves / length, segments)
