"""Advantages that need no critic, from several episodes with one start."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import (
    as_flags,
    as_float,
    check_same_shape,
)
from policysample._numerics import widen
from policysample._types import Array, ArrayLike


def group_advantages(
    rewards: ArrayLike,
    *,
    truncated: ArrayLike | None = None,
    axis: int = 0,
    normalise: bool = True,
    epsilon: float = 1e-6,
) -> Array:
    """Each episode's total reward against its group's: `(rewards - mean) / (std + epsilon)`.

    A group lies along `axis`; heads put their sample axis first. Equal rewards give exactly zero.
    A truncated episode has no final reward, so it gets zero and is left out of the mean and of the
    population standard deviation. Without `normalise`, there is no division.

    Examples:
        >>> print(ps.returns.group_advantages([1, 3, 100], truncated=[0, 0, 1], normalise=False))
        [-1.  1.  0.]
    """
    function = "returns.group_advantages"
    rewards = as_float(function, "rewards", rewards)
    if not -rewards.ndim <= axis < rewards.ndim:
        raise ValueError(f"{function}: rewards must have a group axis {axis}, got {rewards.shape}")
    if truncated is None:
        truncated = jnp.zeros_like(rewards, bool)
    truncated = as_flags(function, "truncated", truncated)
    check_same_shape(function, rewards=rewards, truncated=truncated)
    return _group_advantages(lax.stop_gradient(rewards), ~truncated, epsilon, axis, normalise)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _group_advantages(
    rewards: Array, whole: Array, epsilon: float, axis: int, normalise: bool
) -> Array:
    def mean(x: Array) -> Array:
        return x.mean(axis, keepdims=True, where=whole)

    # Measured from one of their own, equal rewards have a mean of exactly zero.
    shifted = widen(rewards) - rewards.max(axis, keepdims=True, initial=-jnp.inf, where=whole)
    centred = shifted - mean(shifted)
    # Squares of rewards could overflow or vanish, and squares of their shares cannot.
    largest = jnp.abs(centred).max(axis, keepdims=True, initial=0, where=whole)
    scale = largest * jnp.sqrt(mean((centred / largest) ** 2)) + epsilon if normalise else 1
    return jnp.where(whole & (centred != 0), centred / scale, 0)
