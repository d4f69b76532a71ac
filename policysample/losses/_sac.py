"""SAC's target and its three losses."""

import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_flags, as_float, as_scalar_or_like, check_same_shape
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample.losses._samples import (
    as_same_shape,
    half_square,
    log_ratio_loss,
    masked,
    per_sample,
    times_ratio,
)


@public
def sac_target(
    *,
    rewards: ArrayLike,
    next_q: ArrayLike,
    next_log_prob: ArrayLike,
    terminated: ArrayLike,
    gamma: ArrayLike,
    alpha: ArrayLike,
    where: ArrayLike | None = None,
) -> Array:
    """The soft Bellman target, `rewards + gamma * (next_q - alpha * next_log_prob)`.

    Args:
        rewards: the transitions' rewards, `[...]`.
        next_q: the smallest of the target critics' values for a newly sampled action at the next
            observation (the one before any reset), `[...]`.
        next_log_prob: the log-probability of that action, `[...]`.
        terminated: whether the next observation is terminal, `[...]`. If so, the second term is
            dropped, even if it is NaN. A time limit does not count as a termination.
        gamma: the discount; a scalar or `[...]`.
        alpha: the entropy temperature; a scalar or `[...]`.

    Returns:
        The critics' targets, `[...]`, which pass no gradient.

    Examples:
        >>> print(ps.losses.sac_target(
        ...     rewards=[1, 1], next_q=[4, 4], next_log_prob=[-2, -2], terminated=[0, 1],
        ...     gamma=0.5, alpha=1.0))
        [4. 1.]
    """
    arrays = as_same_shape(rewards=rewards, next_q=next_q, next_log_prob=next_log_prob)
    terminated = as_flags("terminated", terminated)
    check_same_shape(rewards=arrays[0], terminated=terminated)
    gamma = as_scalar_or_like("gamma", gamma, terminated)
    alpha = as_scalar_or_like("alpha", alpha, terminated)
    return per_sample(_sac_target, where, *lax.stop_gradient((*arrays, terminated, gamma, alpha)))


@public
def sac_critic(q: ArrayLike, targets: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Half the squared error of one critic. Only `q` gets a gradient.

    Args:
        q: the critic's values for the stored actions, `[...]`.
        targets: the targets from `sac_target`, `[...]`.

    Returns:
        The loss of each sample, `[...]`.

    Examples:
        >>> print(ps.losses.sac_critic([3.0], [1.0]))
        [2.]
    """
    q, targets = as_same_shape(q=q, targets=targets)
    return per_sample(_sac_critic, where, q, lax.stop_gradient(targets))


@public
def sac_actor(
    log_prob: ArrayLike, q: ArrayLike, *, alpha: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """SAC's actor loss, `alpha * log_prob - q`, for a reparameterized action.

    `q` keeps its gradient, which reaches the actor through the action. So differentiate this loss
    with respect to the actor's parameters alone.

    Args:
        log_prob: the log-probability of an action newly sampled from the actor, `[...]`.
        q: the critics' value for that action, `[...]`.
        alpha: the entropy temperature; a scalar or `[...]`. It gets no gradient.

    Returns:
        The loss of each sample, `[...]`.

    Examples:
        >>> print(ps.losses.sac_actor([-2.0], [3.0], alpha=0.5))
        [-4.]
    """
    log_prob, q = as_same_shape(log_prob=log_prob, q=q)
    alpha = as_scalar_or_like("alpha", alpha, q)
    return per_sample(_sac_actor, where, log_prob, q, lax.stop_gradient(alpha))


@public
def sac_temperature(
    log_alpha: ArrayLike,
    log_prob: ArrayLike,
    *,
    target_entropy: ArrayLike,
    where: ArrayLike | None = None,
) -> Array:
    """SAC's temperature loss, `exp(log_alpha) * (-log_prob - target_entropy)`.

    Only `log_alpha` gets a gradient. Gradient descent raises the temperature while the policy's
    entropy is below its target.

    Args:
        log_alpha: the logarithm of the temperature; a scalar or `[...]`.
        log_prob: the log-probability of an action newly sampled from the actor, `[...]`.
        target_entropy: the entropy to aim for, in nats; a scalar or `[...]`.

    Returns:
        The loss of each sample, `[...]`.

    Examples:
        >>> print(ps.losses.sac_temperature(0.0, [3.0], target_entropy=-1.0))
        [-2.]
    """
    log_prob = as_float("log_prob", log_prob)
    log_alpha = as_scalar_or_like("log_alpha", log_alpha, log_prob)
    target = as_scalar_or_like("target_entropy", target_entropy, log_prob)
    return per_sample(_sac_temperature, where, log_alpha, *lax.stop_gradient((log_prob, target)))


@masked
def _sac_target(
    rewards: Array, next_q: Array, log_prob: Array, terminated: Array, gamma: Array, alpha: Array
) -> Array:
    return rewards + jnp.where(terminated != 0, 0, gamma * (next_q - alpha * log_prob))


@masked
def _sac_critic(q: Array, targets: Array) -> Array:
    return half_square(q - targets)


@masked
def _sac_actor(log_prob: Array, q: Array, alpha: Array) -> Array:
    return alpha * log_prob - q


_times_exp = log_ratio_loss(
    lambda x, weight: times_ratio(weight, jnp.exp(x)), lambda value, x, _: (value, ~jnp.isnan(x))
)


def _sac_temperature(kept: Array, log_alpha: Array, log_prob: Array, target: Array) -> Array:
    return _times_exp(kept, log_alpha, jnp.zeros_like(log_alpha), -log_prob - target)
