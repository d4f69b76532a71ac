"""The adapter for brax."""

from typing import Any

from policysample._core.arguments import as_count
from policysample._core.errors import public, value_error
from policysample._core.types import Array, PyTree
from policysample.envs._adapter import Adapter, import_suite, require_name, untraced
from policysample.envs._episodes import Snapshot, Transition
from policysample.envs._specs import Box


class Brax(Adapter):
    """An adapter for a brax environment. Actions lie in [-1, 1].

    brax's own wrappers report a time limit as `done`, drop the final observation, and start every
    episode from the same state. So this adapter keeps the time itself, and draws each start anew.

    Args:
        env: a brax environment with no wrappers, or the name of one.
        time_limit: the number of steps after which an episode is truncated.
        backend: the physics of a named environment: `generalized`, `positional`, `spring` or
            `mjx`. None takes brax's default for it.
    """

    @public
    @untraced()
    def __init__(self, env: Any, time_limit: int = 1000, *, backend: str | None = None) -> None:
        name = env if isinstance(env, str) else None
        if name is not None:
            envs = import_suite("brax.envs")
            require_name("brax", name, envs._envs)  # It has no public list.
            if backend is not None:
                require_name("brax", backend, ("generalized", "positional", "spring", "mjx"))
            env = envs.get_environment(name, **({} if backend is None else {"backend": backend}))
            name = f"brax:{name}:{backend}" if backend else f"brax:{name}"
        elif backend is not None:
            raise value_error("backend is for an environment's name, since an object has its own")
        if env.unwrapped is not env:
            raise value_error(
                f"env must have no wrappers, which hide how an episode ended, got "
                f"{type(env).__name__}; use brax.envs.get_environment, not brax.envs.create"
            )
        super().__init__(as_count("time_limit", time_limit, least=1), name)
        self.env, self.action_spec = env, Box(env.action_size, -1.0, 1.0)

    def _start(self, key: Array) -> Snapshot:
        state = self.env.reset(key)
        return Snapshot(state, state.obs)

    def _move(self, key: Array, state: PyTree, action: Array) -> Transition:
        state = self.env.step(state, action)
        return Transition(Snapshot(state, state.obs), state.reward, state.done)
