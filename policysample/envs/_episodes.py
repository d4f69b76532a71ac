"""The time limit and the automatic reset, which every environment here shares."""

import abc
import math
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from policysample._core.dtypes import strongly_typed
from policysample._core.errors import named, value_error
from policysample._core.types import Array, ArrayLike, PyTree
from policysample.envs._protocol import Timestep
from policysample.random import Key

_State = TypeVar("_State", bound=tuple[PyTree, Array])


class Snapshot(NamedTuple):
    """A simulator's state, with the observation and the action mask that the agent gets for it."""

    state: PyTree
    obs: PyTree
    legal: Array | None = None


class Transition(NamedTuple):
    """What an action leads to, before any reset."""

    final: Snapshot
    reward: Array
    terminated: Array
    truncated: Array | bool = False
    info: dict[str, Array] | None = None


class AutoReset(abc.ABC, Generic[_State]):
    """`reset` and `step` around a bare simulator, so that the final observation is kept."""

    time_limit: float | None

    @abc.abstractmethod
    def _first(self, key: Key) -> Snapshot:
        """The start of an episode."""

    @abc.abstractmethod
    def _next(self, key: Key, state: PyTree, action: PyTree) -> tuple[Transition, Snapshot]:
        """One step of the simulator, and the start of the episode that follows if this one ends."""

    @abc.abstractmethod
    def _with_time(self, state: PyTree, time: Array) -> _State:
        """The pair that users hold. Its type decides the names of its arrays in a checkpoint."""

    def _first_info(self, key: Key, state: PyTree) -> dict[str, Array] | None:
        """Zeros like the `info` of a step, so that every timestep has one structure."""
        return None

    def reset(self, key: Key) -> tuple[_State, Timestep]:
        """Start an episode.

        Args:
            key: a JAX key or a `Stream`, from which the first state is drawn.

        Returns:
            The environment's state, and a `Timestep` with the first observation and a reward of 0.
        """
        with named(f"envs.{type(self).__name__}.reset"):
            state, obs, legal = self._first(key)
            info = self._first_info(key, state)
        no = jnp.array(False)
        timestep = Timestep(obs, jnp.float32(0), no, no, obs, legal, info, legal)
        return self._with_time(state, jnp.int32(0)), timestep

    def step(self, key: Key, state: _State, action: PyTree) -> tuple[_State, Timestep]:
        """Take an action, and start a new episode if that ends this one.

        Args:
            key: a JAX key or a `Stream`, for the step and for the start of any new episode.
            state: the state that `reset` or the previous `step` returned.
            action: one environment's action: a scalar for a `Discrete` action space, or `[size]`
                for a `Box`.

        Returns:
            The next state and a `Timestep`. When an episode ends, the state and `obs` belong to
            the new episode, and `final_obs` is the last observation of the old one.
        """
        inner, time = state
        with named(f"envs.{type(self).__name__}.step"):
            (final, reward, terminated, truncated, info), first = self._next(key, inner, action)
            reward = _scalar("reward", reward).astype(jnp.float32)
            terminated = _scalar("terminated", terminated).astype(bool)
            truncated = _scalar("truncated", truncated).astype(bool)
        final = jax.tree.map(lambda x, like: strongly_typed(x).astype(like.dtype), final, first)
        truncated |= time + 1 >= (self.time_limit or math.inf)
        ended = terminated | truncated
        inner, obs, legal = jax.tree.map(lambda x, y: jnp.where(ended, x, y), first, final)
        timestep = Timestep(obs, reward, terminated, truncated, final.obs, legal, info, final.legal)
        return self._with_time(inner, jnp.where(ended, 0, time + 1)), timestep


def _scalar(name: str, x: ArrayLike) -> Array:
    if (x := jnp.asarray(x)).size != 1:
        raise value_error(
            f"{name} must be one number, got shape {x.shape}; several agents are not supported"
        )
    return x.reshape(())
