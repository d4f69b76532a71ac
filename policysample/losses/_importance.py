"""Weights that correct for a sampler whose probabilities differ from the trainer's."""

import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_scalar_or_like
from policysample._core.checks import check
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample.losses._sequences import (
    as_segments,
    check_choice,
    check_has_tokens,
    mean_log_ratio,
    sequence_sums,
)
from policysample.losses._terms import difference, of_one_shape, terms_of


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
        segment_ids: for packed rows, integers `[..., T]`. The tokens of a row that share an id,
            which may be 0, are a sequence.

    Returns:
        The weight of each token, `[..., T]`, which passes no gradient. It is NaN unless
        `0 <= low <= high`.

    Examples:
        >>> print(ps.losses.importance_weights([-1.0, -1.0], [-1.0, -9.0]))
        [1. 2.]
        >>> print(ps.losses.importance_weights([-1.0, -1.0], [-1.0, -9.0], mode="mask"))
        [1. 0.]
    """
    log_prob, rollout_log_prob = of_one_shape(log_prob=log_prob, rollout_log_prob=rollout_log_prob)
    check_choice("level", level, "token", "sequence")
    check_choice("mode", mode, "truncate", "mask")
    if level == "sequence":
        check_has_tokens("log_prob", log_prob)
    low, high = as_scalar_or_like("low", low, log_prob), as_scalar_or_like("high", high, log_prob)
    arrays = lax.stop_gradient((log_prob, rollout_log_prob, low, high, jnp.asarray(1.0)))
    segments = as_segments(segment_ids, log_prob)
    return terms_of(_weights, where, *arrays, *segments, level=level, mode=mode)


def _weights(
    log_prob: Array,
    other: Array,
    low: Array,
    high: Array,
    counted: Array,
    segments: Array | None = None,
    *,
    level: str,
    mode: str,
) -> Array:
    valid = (low >= 0) & (low <= high)
    check("the limits must satisfy 0 <= low <= high", lambda: ~valid)
    if level == "token":
        ratio = jnp.exp(difference(log_prob, other))
    else:
        mean = mean_log_ratio(log_prob, other, counted, segments)
        ratio = jnp.exp(mean * sequence_sums(counted, segments))
    below, above = (low, high) if mode == "truncate" else (0, 0)
    weights = jnp.where(ratio < low, below, jnp.where(ratio > high, above, ratio))
    return jnp.where(valid, weights, jnp.nan)
