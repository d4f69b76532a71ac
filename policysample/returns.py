"""Targets from trajectories. Arrays are `[T, ...]`, and the results carry no gradient."""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_flags, as_float, as_scalar_or_like, check_same_shape
from policysample._numerics import widen_together
from policysample._types import Array, ArrayLike

__all__ = ["gae"]


def gae(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> Array:
    """Generalised advantage estimates, in float32 or wider. Add `values` for a critic's targets.

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * lam * A[t + 1]

    A termination drops `next_values[t]`, whatever it holds, and a time limit keeps it.
    Either ending drops `A[t + 1]`.

    Args:
        rewards: the reward for the action at step `t`, for `t` in `[0, T)`.
        values: the value of the observation that this action was chosen for.
        next_values: the value of the observation it led to, before any reset.
        terminated: whether that observation is terminal.
        truncated: whether the episode was cut off there.
        gamma: the discount; a scalar, or one for each step.
        lam: the trace's decay; a scalar, or one for each step.

    Example:
        >>> print(ps.returns.gae(
        ...     rewards=[1, 1, 1], values=[1, 2, 10], next_values=[2, 4, 6],
        ...     terminated=[0, 0, 0], truncated=[0, 1, 0], gamma=0.5, lam=0.5))
        [ 1.25  1.   -6.  ]
    """
    function = "returns.gae"
    rewards = as_float(function, "rewards", rewards)
    if rewards.ndim == 0:
        raise ValueError(f"{function}: rewards must have shape [T, ...], got a scalar")
    steps = {
        "rewards": rewards,
        "values": as_float(function, "values", values),
        "next_values": as_float(function, "next_values", next_values),
        "terminated": as_flags(function, "terminated", terminated),
        "truncated": as_flags(function, "truncated", truncated),
    }
    check_same_shape(function, **steps)
    gamma = as_scalar_or_like(function, "gamma", gamma, rewards)
    lam = as_scalar_or_like(function, "lam", lam, rewards)
    return _gae(*lax.stop_gradient((*steps.values(), gamma, lam)))


@jax.jit
def _gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array,
    lam: Array,
) -> Array:
    rewards, values, next_values, gamma, lam = widen_together(
        rewards, values, next_values, gamma, lam
    )
    deltas = rewards + jnp.where(terminated, 0, gamma * next_values) - values
    return _sum_backwards(deltas, jnp.where(terminated | truncated, 0, gamma * lam))


def _sum_backwards(terms: Array, decays: Array) -> Array:
    """`x[t] = terms[t] + decays[t] * x[t + 1]`. No NaN passes a decay of zero."""

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        term, decay = now
        total = term + jnp.where(decay == 0, 0, decay * later)
        return total, total

    last = jnp.zeros_like(terms.sum(0))  # Unlike plain zeros, this is sharded as `terms` is.
    return lax.scan(step, last, (terms, decays), reverse=True)[1]
