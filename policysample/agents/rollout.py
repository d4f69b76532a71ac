"""Run many copies of an environment in parallel, and track their episode returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample.envs import Env, Timestep

__all__ = ["Envs", "EnvsWithMemory", "evaluate", "reset", "step"]


class Envs(NamedTuple):
    """A batch of `N` environments, with their episode statistics.

    Attributes:
        state: the environments' states, a pytree of `[N, ...]`.
        timestep: their latest `Timestep`, with arrays `[N, ...]`.
        running_return: the sum of the rewards so far in each current episode, `[N]`.
        last_return: the return of each environment's last finished episode, `[N]`.
        episodes: the number of episodes that each has finished, `[N]`.
    """

    state: Any
    timestep: Timestep
    running_return: jax.Array
    last_return: jax.Array
    episodes: jax.Array

    def mean_return(self) -> jax.Array:
        """Average `last_return` over the environments that have finished an episode.

        Returns:
            A scalar, which is NaN until an episode has ended.
        """
        return self.last_return.mean(where=self.episodes > 0)


class EnvsWithMemory(NamedTuple):
    """What an agent's state holds in place of `Envs` if it is recurrent or normalizes rewards.

    `step` takes it as it takes `Envs`, and leaves the last two fields to the agent.

    Attributes:
        state: as in `Envs`, like the next four.
        timestep: the latest `Timestep`.
        running_return: the sum of the rewards so far in each current episode.
        last_return: the return of each last finished episode.
        episodes: the number of finished episodes.
        carry: a recurrent agent's memory of each current episode, a pytree of `[N, ...]`, or None.
        discounted_return: the discounted sum of each current episode's rewards, `[N]`, or None.
    """

    state: Any
    timestep: Timestep
    running_return: jax.Array
    last_return: jax.Array
    episodes: jax.Array
    carry: Any = None
    discounted_return: Any = None

    mean_return = Envs.mean_return  # type: ignore[misc]


def reset(key: random.Key, env: Env, count: int) -> Envs:
    """Start a batch of environments.

    Args:
        key: a JAX key or a `Stream`. Environment `i` starts the same way whatever `count` is.
        env: the environment to make copies of.
        count: the number of copies.

    Returns:
        An `Envs` with arrays `[count, ...]`.

    Examples:
        >>> ps.agents.rollout.reset(jax.random.key(0), ps.envs.CartPole(), 8).timestep.obs.shape
        (8, 4)
    """
    state, timestep = jax.vmap(env.reset)(random.split(key, count))
    zeros = jnp.zeros(count, jnp.float32)
    return Envs(state, timestep, zeros, zeros, jnp.zeros(count, jnp.int32))


def step(key: random.Key, env: Env, envs: Envs, actions: Any) -> Envs:
    """Take one action in each environment. One whose episode ends starts a new episode.

    Args:
        key: a JAX key or a `Stream`.
        env: the environment that was given to `reset`.
        envs: the batch of `N` environments.
        actions: an action for each, `[N, ...]`.

    Returns:
        The `Envs` after the step.

    Examples:
        >>> env, key = ps.envs.CartPole(), jax.random.key(0)
        >>> envs = ps.agents.rollout.reset(key, env, 2)
        >>> print(ps.agents.rollout.step(key, env, envs, jnp.array([0, 1])).running_return)
        [1. 1.]
    """
    keys = random.split(key, len(envs.episodes))
    state, timestep = jax.vmap(env.step)(keys, envs.state, actions)
    ended = jnp.logical_or(timestep.terminated, timestep.truncated)
    total = envs.running_return + timestep.reward.astype(jnp.float32)
    return envs._replace(
        state=state,
        timestep=timestep,
        running_return=jnp.where(ended, 0, total),
        last_return=jnp.where(ended, total, envs.last_return),
        episodes=envs.episodes + ended.astype(jnp.int32),
    )


def evaluate(
    key: random.Key,
    env: Env,
    act: Callable[..., Any],
    *,
    episodes: int = 100,
    max_steps: int = 100_000,
    carry: Any = None,
) -> jax.Array:
    """Run a policy for whole episodes, in parallel.

    Only the first episode of each environment counts, so short episodes get no extra weight.

    Args:
        key: a JAX key or a `Stream`, for the environments.
        env: the environment.
        act: a function from a `Timestep` of arrays `[episodes, ...]` to actions `[episodes, ...]`.
        episodes: the number of episodes.
        max_steps: an episode that has not ended after this many steps counts its rewards so far.
        carry: a recurrent policy's initial carry. With one, `act(timestep, carry)` returns the
            actions and the next carry.

    Returns:
        The undiscounted return of each episode, `[episodes]`.

    Examples:
        >>> push_left = lambda timestep: jnp.zeros(len(timestep.obs), int)
        >>> returns = ps.agents.rollout.evaluate(jax.random.key(0), ps.envs.CartPole(), push_left)
        >>> bool(returns.max() < 12)
        True
    """

    def unfinished(loop: tuple[jax.Array, Envs, Any, jax.Array]) -> jax.Array:
        time, envs, _, _ = loop
        return (time < max_steps) & (envs.episodes == 0).any()

    def advance(loop: tuple[jax.Array, Envs, Any, jax.Array]) -> tuple[Any, ...]:
        time, envs, memory, returns = loop
        actions, memory = (
            (act(envs.timestep), None) if carry is None else act(envs.timestep, memory)
        )
        after = step(random.fold_in(key, time), env, envs, actions)
        earned = jnp.where(envs.episodes == 0, after.timestep.reward.astype(jnp.float32), 0)
        return time + 1, after, memory, returns + earned

    envs = reset(key, env, episodes)
    return lax.while_loop(unfinished, advance, (jnp.int32(0), envs, carry, envs.running_return))[3]
