"""Advantages measured against the mean and the spread of their group or batch."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_flags, as_float, check_same_shape
from policysample._core.arrays import promote_and_broadcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike


@public
def group_advantages(
    rewards: ArrayLike,
    *,
    truncated: ArrayLike | None = None,
    axis: int | None = None,
    normalise: bool = True,
    epsilon: float = 1e-6,
    leave_one_out: bool = False,
) -> Array:
    """Group-relative advantages, as in GRPO: `(rewards - mean) / (std + epsilon)` in each group.

    A group is a set of episodes from the same start, such as several answers to one prompt. `std`
    is the population standard deviation. A group of equal rewards gives exactly zero.

    Args:
        rewards: each episode's total reward, such as `[prompts, completions]`.
        truncated: which episodes were cut off, in the shape of `rewards`. They have no final
            reward, so they get zero and are left out of the mean and the standard deviation.
        axis: the axis along which a group lies. It is required if `rewards` has several.
        normalise: whether to divide by `std + epsilon`.
        epsilon: a small number that keeps the divisor above zero.
        leave_one_out: whether to subtract the mean of the group's other episodes, which makes the
            baseline independent of the episode. `std` is still the whole group's, and a lone
            episode gets zero. RLOO is this with `normalise=False`.

    Returns:
        The advantages, in the shape of `rewards`.

    Examples:
        >>> print(ps.returns.group_advantages([1, 3, 100], truncated=[0, 0, 1], normalise=False))
        [-1.  1.  0.]
    """
    rewards = as_float("rewards", rewards)
    if axis is None and rewards.ndim > 1:
        raise value_error(
            f"rewards of shape {rewards.shape} need axis=, the axis along which a group lies: "
            "axis=-1 for [prompts, completions], or axis=0 for [completions, prompts]"
        )
    axis = axis or 0
    if not -rewards.ndim <= axis < rewards.ndim:
        raise value_error(f"rewards must have a group axis {axis}, got {rewards.shape}")
    if truncated is None:
        truncated = jnp.zeros_like(rewards, bool)
    truncated = as_flags("truncated", truncated)
    check_same_shape(rewards=rewards, truncated=truncated)
    return _centered(
        lax.stop_gradient(rewards), ~truncated, epsilon, axis, normalise, leave_one_out
    )


@public
def normalize(x: ArrayLike, *, where: ArrayLike | None = None, epsilon: float = 0.0) -> Array:
    """Normalize (whiten) a batch of advantages: `(x - mean) / (std + epsilon)`.

    The mean and the population standard deviation are taken over all axes. Equal inputs give
    exactly zero, where the plain formula would magnify the rounding error of their mean.

    Args:
        x: the advantages, of any shape.
        where: which entries count, in the shape of `x`. The others give 0, whatever they hold, and
            are left out of the mean and the standard deviation.
        epsilon: a number added to the divisor, which damps differences smaller than itself.

    Returns:
        The normalized values, in the shape of `x`. They pass no gradient.

    Examples:
        >>> print(ps.returns.normalize([1, 3, jnp.nan], where=[True, True, False]))
        [-1.  1.  0.]
    """
    x = as_float("x", x)
    kept = as_flags("where", True if where is None else where)
    if kept.ndim:
        check_same_shape(x=x, where=kept)
    return _centered(lax.stop_gradient(x), kept, epsilon, None, True, False)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _centered(
    x: Array, kept: Array, epsilon: float, axis: int | None, divide: bool, leave_one_out: bool
) -> Array:
    x, weights = promote_and_broadcast(x, kept)
    kept = weights != 0
    check("an entry that counts is infinite or NaN", lambda: kept & ~jnp.isfinite(x))

    def mean(x: Array) -> Array:
        return jnp.where(kept, x, 0).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)

    def largest(x: Array) -> Array:
        return jnp.where(kept, x, -jnp.inf).max(axis, keepdims=True, initial=-jnp.inf)

    # Measured from the largest entry, equal entries have a mean of exactly zero. Measured in units
    # of their range, no square overflows or vanishes. XLA may multiply by the reciprocal of that
    # range, and an eighth of it keeps both within the normal numbers.
    small = 0.125 * x
    highest = largest(small)
    radius = highest + largest(-small)
    unit = (small - highest) / jnp.where(radius > 0, radius, 1)
    centered = 8 * (unit - mean(unit))
    divisor = jnp.sqrt(mean(centered**2)) + epsilon / radius
    if leave_one_out:
        size = weights.sum(axis, keepdims=True)
        centered *= size / jnp.maximum(size - 1, 1)
    return jnp.where(kept & (centered != 0), centered / divisor if divide else centered * radius, 0)
