"""Targets from trajectories, in float32 or wider and with no gradient. Arrays are `[T, ...]`.

A termination drops `next_values[t]`, whatever it holds. A time limit, and the last step of the
arrays, bootstrap from it. Nothing passes from one episode into another. `gae` describes the
arguments that the functions share.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import (
    as_count,
    as_flags,
    as_float,
    as_scalar_or_like,
    check_same_shape,
)
from policysample._numerics import alike, widen
from policysample._types import Array, ArrayLike

__all__ = ["VTrace", "discounted", "gae", "group_advantages", "lambda_return", "n_step", "vtrace"]


class VTrace(NamedTuple):
    """The critic's targets, and the importance-weighted advantages for the policy gradient.

    Example:
        >>> ps.returns.VTrace._fields
        ('targets', 'advantages')
    """

    targets: Array
    advantages: Array


class _Steps(NamedTuple):
    rewards: Array
    next_values: Array
    terminated: Array
    truncated: Array
    gamma: Array

    @property
    def stops(self) -> Array:
        """Steps that the next entry does not follow from."""
        time = lax.broadcasted_iota(jnp.int32, self.rewards.shape, 0)
        return self.terminated | self.truncated | (time == len(time) - 1)

    def one_step(self, share: Array | float = 1.0) -> Array:
        """The reward, and a share of the discounted next value."""
        rewards, next_values, gamma = alike(self.rewards, self.next_values, self.gamma)
        return rewards + _scaled(jnp.where(self.terminated, 0, gamma * share), next_values)

    def decays(self, lam: Array | float = 1.0) -> Array:
        """How much of the next entry each step takes on."""
        return jnp.where(self.stops, 0, alike(self.gamma, self.rewards)[0] * lam)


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
    """Generalised advantage estimates. Add `values` for a critic's targets.

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * lam * A[t + 1]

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
    steps = _as_steps(function, rewards, next_values, terminated, truncated, gamma)
    return _gae(
        steps, *_per_step(function, steps, values=values), *_rates(function, steps, lam=lam)
    )


def discounted(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
) -> Array:
    """Discounted returns, `G[t] = rewards[t] + gamma * G[t + 1]`.

    `next_values` is read only at a time limit and at the last step. With no critic, pass 0.

    Example:
        >>> print(ps.returns.discounted(
        ...     rewards=[1, 1, 1], next_values=8, terminated=[0, 1, 0], truncated=[0, 0, 0],
        ...     gamma=0.5))
        [1.5 1.  5. ]
    """
    steps = _as_steps("returns.discounted", rewards, next_values, terminated, truncated, gamma)
    return _lambda_return(steps, 1.0)


def n_step(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    n: int,
) -> Array:
    """The discounted rewards of steps `[t, t + n)`, plus `gamma**n * next_values[t + n - 1]`.

    A window stops early at the end of its episode or of the arrays. `n` is static.

    Example:
        >>> print(ps.returns.n_step(
        ...     rewards=[1, 1, 1], next_values=[2, 4, 8], terminated=[0, 0, 1],
        ...     truncated=[0, 0, 0], gamma=0.5, n=2))
        [2.5 1.5 1. ]
    """
    steps = _as_steps("returns.n_step", rewards, next_values, terminated, truncated, gamma)
    n = as_count("returns.n_step", "n", n, least=1)
    return _n_step(steps, min(n, max(len(steps.rewards), 1)))


def lambda_return(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> Array:
    """`G[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * G[t + 1])`.

    Example:
        >>> print(ps.returns.lambda_return(
        ...     rewards=[1, 1], next_values=[2, 4], terminated=[0, 0], truncated=[0, 0],
        ...     gamma=0.5, lam=0.5))
        [2.25 3.  ]
    """
    function = "returns.lambda_return"
    steps = _as_steps(function, rewards, next_values, terminated, truncated, gamma)
    return _lambda_return(steps, *_rates(function, steps, lam=lam))


def vtrace(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratios: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike,
    clip_rho: ArrayLike = 1.0,
    clip_c: ArrayLike = 1.0,
) -> VTrace:
    """V-trace (Espeholt et al., 2018), for actions that another policy took.

        rho, c = min(ratio, clip_rho), min(ratio, clip_c)
        E[t] = rho[t] * delta[t] + gamma * lam * c[t] * E[t + 1]
        targets[t] = values[t] + E[t]
        advantages[t] = rho[t] * (delta[t] + gamma * lam * E[t + 1])

    `log_ratios` is each action's log-probability under the learner's policy, less that under the
    policy that took it. `delta` is as in `gae`. The paper has `lam = 1`.

    Example:
        >>> print(ps.returns.vtrace(
        ...     rewards=[1, 1], values=[1, 2], next_values=[2, 4], terminated=[0, 0],
        ...     truncated=[0, 0], log_ratios=[0, -jnp.inf], gamma=0.5, lam=1).targets)
        [2. 2.]
    """
    function = "returns.vtrace"
    steps = _as_steps(function, rewards, next_values, terminated, truncated, gamma)
    return _vtrace(
        steps,
        *_per_step(function, steps, values=values, log_ratios=log_ratios),
        *_rates(function, steps, lam=lam, clip_rho=clip_rho, clip_c=clip_c),
    )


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

    Example:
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


def _as_steps(
    function: str,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
) -> _Steps:
    rewards = as_float(function, "rewards", rewards)
    if rewards.ndim == 0:
        raise ValueError(f"{function}: rewards must have shape [T, ...], got a scalar")
    terminated = as_flags(function, "terminated", terminated)
    truncated = as_flags(function, "truncated", truncated)
    check_same_shape(function, rewards=rewards, terminated=terminated, truncated=truncated)
    next_values = as_scalar_or_like(function, "next_values", next_values, rewards)
    gamma = as_scalar_or_like(function, "gamma", gamma, rewards)
    return lax.stop_gradient(_Steps(rewards, next_values, terminated, truncated, gamma))


def _per_step(function: str, steps: _Steps, **named: ArrayLike) -> list[Array]:
    arrays = {name: as_float(function, name, value) for name, value in named.items()}
    check_same_shape(function, rewards=steps.rewards, **arrays)
    return lax.stop_gradient(list(arrays.values()))


def _rates(function: str, steps: _Steps, **named: ArrayLike) -> list[Array]:
    rates = [as_scalar_or_like(function, name, x, steps.rewards) for name, x in named.items()]
    return lax.stop_gradient(rates)


@jax.jit
def _gae(steps: _Steps, values: Array, lam: Array) -> Array:
    one_step, values, lam = alike(steps.one_step(), values, lam)
    return _sum_backwards(one_step - values, steps.decays(lam))


@jax.jit
def _lambda_return(steps: _Steps, lam: Array) -> Array:
    lam, _ = alike(lam, steps.rewards)
    return _sum_backwards(steps.one_step(jnp.where(steps.stops, 1, 1 - lam)), steps.decays(lam))


@functools.partial(jax.jit, static_argnums=1)
def _n_step(steps: _Steps, n: int) -> Array:
    """Prepend spans of 1, 2, 4 and so on steps to a one-step return, as the bits of `n - 1` say."""
    total = steps.one_step()
    terms, decays = steps.one_step(steps.stops), steps.decays()
    for span in (1 << bit for bit in range((n - 1).bit_length())):
        if (n - 1) & span:
            total = terms + _scaled(decays, _later(total, span))
        terms, decays = terms + _scaled(decays, _later(terms, span)), decays * _later(decays, span)
    return total


@jax.jit
def _vtrace(steps: _Steps, *arrays: Array) -> VTrace:
    one_step, values, log_ratios, lam, clip_rho, clip_c = alike(steps.one_step(), *arrays)
    rho, c = (jnp.minimum(jnp.exp(log_ratios), clip) for clip in (clip_rho, clip_c))
    deltas, decays = one_step - values, steps.decays(lam)
    errors = _sum_backwards(rho * deltas, c * decays)
    return VTrace(values + errors, rho * (deltas + _scaled(decays, _later(errors, 1))))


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


def _scaled(weight: Array, x: Array) -> Array:
    """`weight * x`, in which no NaN passes a weight of zero."""
    return jnp.where(weight == 0, 0, weight * x)


def _later(x: Array, steps: int) -> Array:
    return jnp.concatenate([x[steps:], jnp.zeros_like(x[:steps])])


def _sum_backwards(terms: Array, decays: Array) -> Array:
    """`x[t] = terms[t] + decays[t] * x[t + 1]`."""

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = now[0] + _scaled(now[1], later)
        return total, total

    terms, decays = alike(terms, decays)
    last = jnp.zeros_like(terms.sum(0))  # Unlike plain zeros, this is sharded as `terms` is.
    return lax.scan(step, last, (terms, decays), reverse=True)[1]
