"""Try an environment with random actions. Stored runs hold the results, so the draws are fixed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample import envs, random
from policysample._core.errors import named, value_error
from policysample._core.types import Array, PyTree

_COPIES, _FIRST_STEPS, _MOST_STEPS = 64, 8, 1000
# Of a valid environment's second episodes, this many are shorter than every first one, or longer,
# about once in 10^5 trials.
_SUSPICIOUS_EPISODES = 16


class RandomPlay(NamedTuple):
    """What random actions did in 64 copies of an environment, in at most 1000 steps.

    Attributes:
        returns: the return of each copy's first episode, or its mean over several agents, `[64]`.
        lengths: the length of that episode, `[64]`.
        first_steps: a fixed weighted sum of the observation, and the reward, `[8, 2, 64]`.
    """

    returns: np.ndarray
    lengths: np.ndarray
    first_steps: np.ndarray


class _Loop(NamedTuple):
    time: Array
    state: PyTree
    legal: PyTree
    episodes: Array
    returns: Array
    lengths: Array  # Of the first two episodes.
    first_steps: Array
    restarts: Array  # Whether an episode's end has led to another observation than its last.


def check_env(env: envs.Env) -> RandomPlay:
    """Play an environment at random, and require that it starts a new episode when one ends.

    A run does this with your own environment before it trains.

    Args:
        env: the environment.

    Returns:
        The `RandomPlay`, whose returns are those that an agent has to beat.

    Raises:
        ValueError: if it goes on from an episode's last state.

    Examples:
        >>> bool(15 < ps.testing.check_env(ps.envs.CartPole()).returns.mean() < 30)
        True
    """
    envs.check(env)
    with jax.default_matmul_precision("highest"):
        # It runs once, so optimizing it would take longer than it saves.
        play = jax.jit(lambda: _play(env), compiler_options={"xla_backend_optimization_level": 0})
        played = jax.device_get(play())
    first, second = played.lengths
    shorter, longer = (second < first.min()) & (played.episodes > 1), second > first.max()
    if max(shorter.sum(), longer.sum()) >= _SUSPICIOUS_EPISODES and not played.restarts:
        with named("testing.check_env"):
            raise value_error(
                "the environment never resets: when its step ends an episode, it must return the "
                "state and obs of a new one; ps.envs.define adds that to your reset and step"
            )
    return RandomPlay(played.returns, first, played.first_steps)


def _play(env: envs.Env) -> _Loop:
    keys = random.split(jax.random.key(0, impl="threefry2x32"), _COPIES)

    def choose(key: Array, legal: PyTree) -> PyTree:
        return envs.random_action(key, env.action_spec, legal)

    def step(key: Array, time: Array, state: PyTree, legal: PyTree) -> tuple[PyTree, envs.Timestep]:
        env_key, action_key = random.split(random.fold_in(key, time))
        if jnp.ndim(first.reward) < 2:
            return env.step(env_key, state, choose(action_key, legal))
        agents_keys = random.split(action_key, first.reward.shape[1])
        return env.step(env_key, state, jax.vmap(choose)(agents_keys, legal))

    def advance(loop: _Loop) -> _Loop:
        state, after = jax.vmap(step, (0, None, 0, 0))(keys, *loop[:3])
        ended = jnp.logical_or(after.terminated, after.truncated)
        reward = jnp.float32(after.reward).reshape(_COPIES, -1).mean(1)
        obs, final_obs = _weighted_sum(after.obs), _weighted_sum(after.final_obs)
        return _Loop(
            loop.time + 1,
            state,
            after.legal,
            loop.episodes + ended,
            loop.returns + jnp.where(loop.episodes == 0, reward, 0),
            loop.lengths + (loop.episodes[None] == jnp.arange(2)[:, None]),
            loop.first_steps.at[loop.time].set(jnp.stack([obs, reward]), mode="drop"),
            loop.restarts | (ended & (obs != final_obs)).any(),
        )

    def is_unfinished(loop: _Loop) -> Array:
        return (loop.time < _FIRST_STEPS) | (loop.time < _MOST_STEPS) & (loop.episodes < 2).any()

    state, first = jax.vmap(env.reset)(keys)
    counts, seen = jnp.zeros((2, _COPIES), int), jnp.zeros((_FIRST_STEPS, 2, _COPIES), jnp.float32)
    start = _Loop(
        jnp.int32(0), state, first.legal, counts[0], seen[0, 0], counts, seen, jnp.bool(0)
    )
    return lax.while_loop(is_unfinished, advance, start)._replace(state=None)


def _weighted_sum(obs: PyTree) -> Array:
    flat = jnp.hstack([jnp.float32(x).reshape(len(x), -1) for x in jax.tree.leaves(obs)])
    return flat @ (1 + random.uniform(random.stream(0), flat.shape[1]))
