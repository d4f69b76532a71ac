"""Policy-gradient losses that clip an importance ratio."""

import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_scalar_or_like
from policysample._core.checks import check
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.xla.exp import exp
from policysample.losses._samples import (
    as_same_shape,
    clamp,
    gradient_where,
    log_ratio,
    log_ratio_loss,
    per_sample,
    times_ratio,
)
from policysample.losses._sequences import as_segments, check_has_tokens, mean_log_ratio


@public
def ppo_policy(
    log_prob: ArrayLike,
    old_log_prob: ArrayLike,
    advantages: ArrayLike,
    *,
    clip: ArrayLike = 0.2,
    clip_high: ArrayLike | None = None,
    dual_clip: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """PPO's clipped surrogate objective, as a loss to minimize. GRPO and DAPO use it too.

        ratio = exp(log_prob - old_log_prob)
        loss = -min(ratio * advantages, clamp(ratio, 1 - clip, 1 + clip_high) * advantages)

    Only `log_prob` gets a gradient. A clipped sample has a zero gradient however large its ratio
    is. So has a sample whose loss overflows to infinity.

    Args:
        clip: how far the ratio may fall below 1; a scalar or `[...]`.
        clip_high: how far the ratio may rise above 1; a scalar or `[...]`. It defaults to `clip`.
        dual_clip: the largest ratio that counts where the advantage is negative, which bounds the
            loss (dual-clip PPO); a scalar or `[...]`, such as 3. None is no limit.

    Returns:
        The loss of each sample, `[...]`. It is NaN where a clip is negative or `dual_clip` is
        below 1.

    Examples:
        >>> print(ps.losses.ppo_policy([0.0, 0.0], [0.0, -200.0], [2.0, 2.0], clip=0.5))
        [-2. -3.]
    """
    arrays = _arguments(log_prob, old_log_prob, advantages, clip, clip_high)
    dual = as_scalar_or_like("dual_clip", jnp.inf if dual_clip is None else dual_clip, arrays[0])
    return per_sample(_ppo_policy, where, *arrays, lax.stop_gradient(dual))


@public
def gspo(
    log_prob: ArrayLike,
    old_log_prob: ArrayLike,
    advantages: ArrayLike,
    *,
    clip: ArrayLike | None = None,
    clip_high: ArrayLike | None = None,
    where: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """Group sequence policy optimization (GSPO; Zheng et al., 2025): one ratio for each sequence.

        ratio = exp(mean of log_prob - old_log_prob over the sequence's tokens that count)
        loss = -min(ratio * advantages, clamp(ratio, 1 - clip, 1 + clip_high) * advantages)

    Each term passes its gradient to its own token's `log_prob` alone, as in the paper's GSPO-token.
    With one advantage for each sequence, `aggregate(terms, where, mode="sequence_mean")` has the
    value and the gradient of GSPO. This ratio stays much nearer to 1 than a token's does, so the
    paper's clips, which are the defaults, are far narrower than PPO's. With `segment_ids` there
    must be an advantage for each token.

    Args:
        clip: how far the ratio may fall below 1; a scalar or `[..., T]`. It defaults to 3e-4.
        clip_high: how far it may rise above 1; a scalar or `[..., T]`. It defaults to `clip` if
            that is given, and else to 4e-4.

    Returns:
        The loss of each token, `[..., T]`. It is NaN where a clip is negative.

    Examples:
        >>> print(ps.losses.gspo([[-1.0, -3.0]], [[-2.0, -2.0]], [2.0]))
        [[-2. -2.]]
    """
    if clip is None:
        clip, clip_high = 3e-4, 4e-4 if clip_high is None else clip_high
    arrays = _arguments(log_prob, old_log_prob, advantages, clip, clip_high)
    check_has_tokens("log_prob", arrays[0])
    if segment_ids is not None and arrays[2].shape != arrays[0].shape:
        raise value_error(
            f"with segment_ids a row holds several sequences, so advantages must have the shape of "
            f"log_prob, {arrays[0].shape}: give each token its sequence's advantage"
        )
    return per_sample(_gspo, where, *arrays, *as_segments(segment_ids, arrays[0]))


@public
def cispo(
    log_prob: ArrayLike,
    old_log_prob: ArrayLike,
    advantages: ArrayLike,
    *,
    clip: ArrayLike | None = None,
    clip_high: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Clipped importance sampling policy optimization (CISPO; MiniMax, 2025).

        weight = stop_gradient(clamp(exp(log_prob - old_log_prob), 1 - clip, 1 + clip_high))
        loss = -weight * advantages * log_prob

    A clipped token keeps its gradient, where PPO drops it. Only `log_prob` gets a gradient. The
    paper sets no lower limit and gives no value for the upper one, so that has no default here.

    Args:
        clip: how far the ratio may fall below 1; a scalar or `[..., T]`. None is no limit.
        clip_high: how far it may rise above 1, so that 4 caps the weight at 5; a scalar or
            `[..., T]`. It is required, unless `clip` is given to set both sides.

    Returns:
        The loss of each token, `[..., T]`. It is NaN where a clip is negative.

    Examples:
        >>> print(ps.losses.cispo([[-1.0, -1.0]], [[-1.0, -9.0]], [2.0], clip_high=4))
        [[ 2. 10.]]
    """
    if clip is None and clip_high is None:
        raise type_error(
            "the paper gives no default for clip_high; pass one, such as clip_high=4 to cap the "
            "weight at 5, or clip=0.2 to keep it within [0.8, 1.2]"
        )
    clip = 1.0 if clip is None else clip
    arrays = _arguments(log_prob, old_log_prob, advantages, clip, clip_high)
    return per_sample(_cispo, where, *arrays)


def _arguments(
    log_prob: ArrayLike,
    old_log_prob: ArrayLike,
    advantages: ArrayLike,
    clip: ArrayLike,
    clip_high: ArrayLike | None,
) -> tuple[Array, ...]:
    log_prob, old_log_prob = as_same_shape(log_prob=log_prob, old_log_prob=old_log_prob)
    advantages = _as_advantages(advantages, log_prob.shape)
    low = as_scalar_or_like("clip", clip, log_prob)
    high = as_scalar_or_like("clip_high", clip if clip_high is None else clip_high, log_prob)
    return log_prob, *lax.stop_gradient((old_log_prob, advantages, low, high))


def _as_advantages(value: ArrayLike, shape: Shape) -> Array:
    advantages = as_float("advantages", value)
    column = (*shape[:-1], 1) if shape else ()
    if advantages.shape in (shape, column):
        return advantages
    # `[B]` against `[B, 1]` is more often a stray axis than sequences of one token.
    if advantages.shape == shape[:-1] and shape != column:
        return advantages[..., None]
    hint = f"; one for each sequence has shape {shape[:-1]} or {column}" if shape != column else ""
    raise value_error(
        f"advantages must have the shape of log_prob, {shape}, got {advantages.shape}{hint}"
    )


def _weight(kept: Array, advantages: Array, low: Array, high: Array) -> Array:
    """The factor of the ratio in the loss: `-advantages`, or NaN for a wrong clip."""
    valid = (low >= 0) & (high >= 0)
    check("a clip is negative or NaN", lambda: kept & ~valid)
    return jnp.where(valid, -advantages, jnp.nan)


def _surrogate_value(x: Array, weight: Array, low: Array, high: Array, dual: Array) -> Array:
    lower, upper = jnp.where(weight > 0, 1 - low, 0), jnp.where(weight > 0, dual, 1 + high)
    return times_ratio(weight, clamp(exp(x), lower, upper))


def _surrogate_derivative(
    value: Array, x: Array, weight: Array, low: Array, high: Array, dual: Array
) -> tuple[Array, Array]:
    inside = (x >= jnp.log1p(-jnp.minimum(low, 1))) & (x <= jnp.log(dual))
    return value, jnp.where(weight > 0, inside, x <= jnp.log1p(high))


_surrogate = log_ratio_loss(_surrogate_value, _surrogate_derivative)


def _ppo_policy(kept: Array, log_prob: Array, old: Array, *arrays: Array) -> Array:
    advantages, low, high, dual = arrays
    check("dual_clip is below 1 or NaN", lambda: kept & ~(dual >= 1))
    weight = _weight(kept, jnp.where(dual >= 1, advantages, jnp.nan), low, high)
    return _surrogate(kept, log_prob, old, weight, low, high, dual)


def _gspo(kept: Array, log_prob: Array, old: Array, *arrays: Array) -> Array:
    advantages, low, high, *segments = arrays
    fixed, zeros = lax.stop_gradient(log_prob), jnp.zeros_like(log_prob)
    # The value of the sequence's log-ratio, with the gradient of the token's.
    x = mean_log_ratio(kept, fixed, old, *segments)
    x += jnp.where(jnp.isfinite(fixed), log_prob - fixed, 0)
    weight = _weight(kept, advantages, low, high)
    return _surrogate(kept, x, zeros, weight, low, high, zeros + jnp.inf)


def _cispo(
    kept: Array, log_prob: Array, old: Array, advantages: Array, low: Array, high: Array
) -> Array:
    fixed = lax.stop_gradient(log_prob)
    ratio = clamp(jnp.exp(log_ratio(fixed, old)), 1 - low, 1 + high)
    weight = times_ratio(_weight(kept, advantages, low, high), ratio)
    # A factor of 0 decides, even against an infinite one.
    kept &= ~jnp.isnan(weight * fixed) | jnp.isnan(weight)
    finite = kept & ~jnp.isinf(weight * fixed)
    return jnp.where(kept, gradient_where(finite, weight * gradient_where(finite, log_prob)), 0)
