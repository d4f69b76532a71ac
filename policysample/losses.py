"""Loss terms, one for each sample and in float32 or wider. The caller masks and averages them.

The arrays of one call must have one shape: `[B, 1]` against `[B]` is an error, not `[B, B]`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_float, as_scalar_or_like, check_same_shape
from policysample._checks import check
from policysample._numerics import alike
from policysample._types import Array, ArrayLike

__all__ = ["ppo_policy", "ppo_value"]


def ppo_policy(
    log_prob: ArrayLike,
    old_log_prob: ArrayLike,
    advantages: ArrayLike,
    *,
    clip: ArrayLike = 0.2,
    clip_high: ArrayLike | None = None,
) -> Array:
    """PPO's clipped surrogate, as a loss. Only `log_prob` gets a gradient.

        -min(ratio * A, clamp(ratio, 1 - clip, 1 + clip_high) * A)

    `ratio` is `exp(log_prob - old_log_prob)`, and `clip_high` defaults to `clip`. The clip acts
    before the exponential, so a clipped sample has a zero gradient however large its ratio.
    A negative clip gives NaN.

    Example:
        >>> print(ps.losses.ppo_policy([0.0, 0.0], [0.0, -200.0], [2.0, 2.0], clip=0.5))
        [-2. -3.]
    """
    function = "losses.ppo_policy"
    log_prob, old_log_prob, advantages = _of_one_shape(
        function, log_prob=log_prob, old_log_prob=old_log_prob, advantages=advantages
    )
    low = as_scalar_or_like(function, "clip", clip, log_prob)
    high = as_scalar_or_like(
        function, "clip_high", clip if clip_high is None else clip_high, log_prob
    )
    return _ppo_policy(log_prob, *lax.stop_gradient((old_log_prob, advantages, low, high)))


def ppo_value(
    values: ArrayLike,
    targets: ArrayLike,
    *,
    old_values: ArrayLike | None = None,
    clip: ArrayLike | None = None,
) -> Array:
    """Half the squared error, with PPO's value clip if asked. Only `values` gets a gradient.

        0.5 * max((values - targets)**2, (clipped - targets)**2)

    `clipped` is `values`, kept within `clip` of `old_values`. A negative clip gives NaN.

    Example:
        >>> print(ps.losses.ppo_value([3.0], [4.0], old_values=[1.0], clip=1.0))
        [2.]
    """
    function = "losses.ppo_value"
    if clip is not None and old_values is None:
        raise ValueError(f"{function}: clip needs old_values, the values at the rollout")
    values, targets, old_values = _of_one_shape(
        function,
        values=values,
        targets=targets,
        old_values=values if old_values is None else old_values,
    )
    clip = as_scalar_or_like(function, "clip", jnp.inf if clip is None else clip, values)
    return _ppo_value(values, *lax.stop_gradient((targets, old_values, clip)))


def _of_one_shape(function: str, **named: ArrayLike) -> list[Array]:
    arrays = {name: as_float(function, name, value) for name, value in named.items()}
    check_same_shape(function, **arrays)
    return list(arrays.values())


@jax.jit
def _ppo_policy(*arrays: Array) -> Array:
    log_prob, old_log_prob, advantages, low, high = alike(*arrays)
    valid = (low >= 0) & (high >= 0)
    check("losses.ppo_policy", "a clip is negative or NaN", lambda: ~valid)
    log_ratio = log_prob - old_log_prob
    limit = jnp.log1p(jnp.where(advantages < 0, -jnp.minimum(low, 1), high))
    clipped = jnp.where(advantages < 0, log_ratio < limit, log_ratio > limit)
    return jnp.where(valid, -advantages, jnp.nan) * jnp.exp(jnp.where(clipped, limit, log_ratio))


@jax.jit
def _ppo_value(*arrays: Array) -> Array:
    values, targets, old_values, clip = alike(*arrays)
    check("losses.ppo_value", "clip is negative or NaN", lambda: ~(clip >= 0))
    move = values - old_values
    error = values - targets
    clipped_error = old_values + jnp.where(move > 0, clip, -clip) - targets
    clipped = (jnp.abs(move) > clip) & (jnp.abs(clipped_error) > jnp.abs(error))
    return jnp.where(clip >= 0, 0.5, jnp.nan) * jnp.where(clipped, clipped_error, error) ** 2
