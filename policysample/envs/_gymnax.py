"""The adapter for gymnax."""

import math
from typing import Any

import jax
import numpy as np

from policysample._core.errors import public, type_error, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.types import Array, PyTree
from policysample.envs._episodes import Adapter, Snapshot, Transition, require_name, untraced
from policysample.envs._protocol import Box, Discrete


class Gymnax(Adapter):
    """An adapter for a gymnax environment whose actions are `Discrete` or `Box`.

    It calls `step_env` and `reset_env`, since `step` loses an episode's final observation. So a
    wrapper or subclass must override those two, and one that overrides `step` or `reset` is
    refused. gymnax's `FlattenObservationWrapper` and `LogWrapper` are accepted.

    Args:
        env: a gymnax environment, or the name of one.
        params: its parameters, which include the time limit. None takes its defaults.

    Examples:
        >>> ps.envs.Gymnax("Acrobot-v1").action_spec
        Discrete(size=3)
    """

    @public
    @untraced()
    def __init__(self, env: Any, params: Any = None) -> None:
        name = env if isinstance(env, str) else None
        if name is not None:
            gymnax = import_extra("gymnax")
            require_name("gymnax", name, gymnax.registered_envs)
            env, _ = gymnax.make(name)
        self._flattens = _check_wrappers(env)
        self.env, self._defaults = env, env.default_params if params is None else None
        self.params: Any = self._defaults if params is None else params
        super().__init__(_time_limit(env, self.params), name and f"gymnax:{name}")
        with user_code():
            self._space = space = env.action_space(self.params)
        if hasattr(space, "n"):
            self.action_spec = Discrete(int(space.n))
        elif hasattr(space, "low"):
            bounds = (np.broadcast_to(x, space.shape).ravel() for x in (space.low, space.high))
            self.action_spec = Box(math.prod(space.shape), *(tuple(map(float, x)) for x in bounds))
        else:
            raise type_error(f"actions must be Discrete or Box, got {type(space).__name__}")

    def _settings(self) -> str:
        return repr(self.params)

    def _identity(self) -> object:
        return super()._identity() if self.params is self._defaults else id(self)

    def _start(self, key: Array) -> Snapshot:
        obs, state = self.env.reset_env(key, self.params)
        return self._snapshot(state, obs)

    def _move(self, key: Array, state: PyTree, action: Array) -> Transition:
        if isinstance(self.action_spec, Box):
            action = action.reshape(self._space.shape)
        obs, after, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        if hasattr(self.env, "is_truncated"):
            truncated = self.env.is_truncated(after, self.params)
        else:
            # Before 1.0, the flag includes the time limit. Without a limit, it is a termination.
            unlimited = self.params.replace(max_steps_in_episode=2**31 - 1)
            terminated = self.env.step_env(key, state, action, unlimited)[3]
            truncated = after.time >= self.params.max_steps_in_episode
        return Transition(self._snapshot(after, obs), reward, terminated, truncated)

    def _snapshot(self, state: PyTree, obs: PyTree) -> Snapshot:
        return Snapshot(state, obs.reshape(-1) if self._flattens else obs)


def _time_limit(env: Any, params: Any) -> int | None:
    """The limit in the parameters, unless it is traced or the environment has a rule of its own."""
    rule = getattr(env, "is_truncated", None)
    if rule and getattr(rule, "__qualname__", "") != "Environment.is_truncated":
        return None
    limit: Any = getattr(params, "max_steps_in_episode", None)
    is_known = limit is not None and not isinstance(limit, jax.core.Tracer)
    return math.ceil(np.asarray(limit)) if is_known and np.asarray(limit) < math.inf else None


def _check_wrappers(env: Any) -> bool:
    """Refuse a `step` or `reset` that would be skipped. Returns whether a wrapper flattens."""
    wrappers = import_extra("gymnax.wrappers.purerl")
    flatten, log = vars(wrappers.FlattenObservationWrapper), vars(wrappers.LogWrapper)
    flattens = False
    for name in ("step", "reset"):
        # A wrapper that lacks the method passes on that of the first layer which has it.
        method: Any = getattr(env, name, None)
        while (function := getattr(method, "__func__", None)) in (flatten[name], log[name]):
            flattens |= function is flatten[name]
            method = getattr(method.__self__._env, name, None)
        if method and not (function and function.__module__.startswith("gymnax.environments.")):
            layer = getattr(method, "__self__", env)
            raise value_error(
                f"{type(layer).__name__} overrides {name}, which would be skipped along with "
                f"gymnax's automatic reset; override {name}_env instead"
            )
    return flattens
