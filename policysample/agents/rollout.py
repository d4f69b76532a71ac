"""Run many copies of an environment side by side, and keep their scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample.envs import Env, Timestep

__all__ = ["Envs", "evaluate", "reset", "step"]


class Envs(NamedTuple):
    """A batch of environments, with each one's return so far and in its last whole episode.

    Examples:
        >>> print(ps.agents.rollout.reset(jax.random.key(0), ps.envs.CartPole(), 2).episodes)
        [0 0]
    """

    state: Any
    timestep: Timestep
    running_return: jax.Array
    last_return: jax.Array
    episodes: jax.Array

    def mean_return(self) -> jax.Array:
        """The mean of each environment's last whole episode; NaN until one has ended."""
        return self.last_return.mean(where=self.episodes > 0)


def reset(key: random.Key, env: Env, count: int) -> Envs:
    """Start `count` environments. Environment `i` starts the same way whatever the count.

    Examples:
        >>> ps.agents.rollout.reset(jax.random.key(0), ps.envs.CartPole(), 8).timestep.obs.shape
        (8, 4)
    """
    state, timestep = jax.vmap(env.reset)(random.split(key, count))
    zeros = jnp.zeros(count, jnp.float32)
    return Envs(state, timestep, zeros, zeros, jnp.zeros(count, jnp.int32))


def step(key: random.Key, env: Env, envs: Envs, actions: Any) -> Envs:
    """Take one action in each environment.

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
    return Envs(
        state,
        timestep,
        running_return=jnp.where(ended, 0, total),
        last_return=jnp.where(ended, total, envs.last_return),
        episodes=envs.episodes + ended.astype(jnp.int32),
    )


def evaluate(
    key: random.Key,
    env: Env,
    act: Callable[[Timestep], Any],
    *,
    episodes: int = 100,
    max_steps: int = 100_000,
) -> jax.Array:
    """The returns of `episodes` episodes, in which `act` maps a batch of timesteps to actions.

    Each environment counts its first episode alone, so short episodes get no extra weight.
    One that has not ended after `max_steps` counts what it has earned by then.

    Examples:
        >>> push_left = lambda timestep: jnp.zeros(len(timestep.obs), int)
        >>> returns = ps.agents.rollout.evaluate(jax.random.key(0), ps.envs.CartPole(), push_left)
        >>> bool(returns.max() < 12)
        True
    """

    def unfinished(carry: tuple[jax.Array, Envs, jax.Array]) -> jax.Array:
        time, envs, _ = carry
        return (time < max_steps) & (envs.episodes == 0).any()

    def advance(carry: tuple[jax.Array, Envs, jax.Array]) -> tuple[jax.Array, Envs, jax.Array]:
        time, envs, returns = carry
        after = step(random.fold_in(key, time), env, envs, act(envs.timestep))
        earned = jnp.where(envs.episodes == 0, after.timestep.reward.astype(jnp.float32), 0)
        return time + 1, after, returns + earned

    envs = reset(key, env, episodes)
    return lax.while_loop(unfinished, advance, (jnp.int32(0), envs, envs.running_return))[2]
