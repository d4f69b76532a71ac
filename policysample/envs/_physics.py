"""The adapters for brax and MuJoCo Playground, whose states and metrics are alike."""

import contextlib
import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count
from policysample._core.errors import public, type_error, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.types import Array, PyTree
from policysample.envs._episodes import Adapter, Snapshot, Transition, require_name, untraced
from policysample.envs._protocol import Box, Timestep
from policysample.random import Key

_SUMS = "metric_sums"
# A run has columns of these names already.
_TAKEN = ("steps", "episodes", "episode_return", "episode_length", "seed")
# The arrays of a model that are one environment's own, by their index among the model's leaves.
_Randomized = dict[int, Array]
_TRAINING_WRAPPERS = {"BraxAutoResetWrapper", "BraxDomainRandomizationVmapWrapper"}
_TRAINING_WRAPPERS |= {"AutoResetWrapper", "EpisodeWrapper", "VmapWrapper"}


class SumsMetrics(Adapter):
    """An adapter whose `info` is the simulator's `state.metrics`, summed over the episode."""

    def reset(self, key: Key) -> tuple[Any, Timestep]:
        """Return the state and the first `Timestep` of an episode that `key` draws."""
        state, timestep = super().reset(key)
        return state, timestep._replace(info=self._info(state[0]))

    def _info(self, state: PyTree) -> dict[str, Array]:
        info = {_info_name(name): x for name, x in state.info[_SUMS].items()}
        if len(info) < len(names := [*state.info[_SUMS]]):
            raise value_error(f"two of the metrics {names} have one name, once it is a word")
        return info


class Brax(SumsMetrics):
    """An adapter for a brax environment. Actions lie in [-1, 1].

    brax's own wrappers report a time limit as `done`, drop the final observation, and start every
    episode from the same state. So this adapter keeps the time itself, and draws each start anew.
    Its `info` is brax's `state.metrics`, summed over the episode.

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
            envs = import_extra("brax.envs")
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
        state = _with_zero_sums(self.env.reset(key))
        return Snapshot(state, state.obs)

    def _move(self, key: Array, state: PyTree, action: Array) -> Transition:
        state = _step_with_sums(self.env, state, action)
        final = Snapshot(state, state.obs)
        return Transition(final, state.reward, state.done, False, self._info(state))


def _with_zero_sums(state: PyTree) -> PyTree:
    """An episode's first state, with a sum for each of its metrics that is one number."""
    scalars = [name for name, x in state.metrics.items() if jnp.isscalar(x)]
    return state.replace(info={**state.info, _SUMS: dict.fromkeys(scalars, jnp.float32(0))})


def _step_with_sums(env: Any, state: PyTree, action: Array) -> PyTree:
    after = env.step(state, action)
    sums = {name: x + jnp.float32(after.metrics[name]) for name, x in state.info[_SUMS].items()}
    return after.replace(info={**after.info, _SUMS: sums})


def _info_name(metric: str) -> str:
    name = re.sub(r"\W", "_", metric)
    is_free = name[:1].isalpha() and not keyword.iskeyword(name) and name not in _TAKEN
    return name if is_free else f"metric_{name}"


class Playground(SumsMetrics):
    """An adapter for a MuJoCo Playground task. Actions lie in [-1, 1].

    It keeps to the task's `episode_length` and `action_repeat`, and draws each start anew. Its
    `info` is the task's `state.metrics`, summed over the episode.

    Args:
        env: a task without Playground's wrappers for training, or the name of one.
        impl: the back end of a named task, `jax` or `warp`. None takes the task's default.
        randomize: a function `(model, keys) -> (models, in_axes)`, as in Playground, which gives
            each environment a model of its own for all its episodes; or True for a named task's.
    """

    @public
    @untraced()
    def __init__(
        self,
        env: Any,
        *,
        impl: str | None = None,
        randomize: Callable[..., Any] | bool | None = None,
    ) -> None:
        name = None
        if isinstance(env, str):
            registry = import_extra("mujoco_playground", "playground").registry
            require_name("playground", env, registry.ALL_ENVS)
            if impl is not None:
                require_name("playground", impl, ("jax", "warp"))
            if randomize is True and not (randomize := registry.get_domain_randomizer(env)):
                raise value_error(f"{env} has no randomizer of its own; pass a function")
            name = ":".join(filter(None, ("playground", env, impl)))
            env = registry.load(env, config_overrides={"impl": impl} if impl else None)
        elif impl is not None or randomize is True:
            raise value_error("impl and randomize=True are for a task's name, not for an object")
        if randomize and not callable(randomize):
            raise type_error(f"randomize must be a function or True, got {randomize!r}")
        _require_task(env)
        config = env.unwrapped._config  # It has no public one.
        self.action_repeat: int = config.get("action_repeat", 1)
        length = config.get("episode_length")
        self._title, self.randomize = name, randomize or None
        super().__init__(length and -(-length // self.action_repeat), None if randomize else name)
        self.env, self.action_spec = env, Box(env.action_size, -1.0, 1.0)
        # A randomizer may also change the arrays that it does not map.
        self._shared_model = self._draw_models(jax.random.key(0))[0]

    def __repr__(self) -> str:
        randomizer = getattr(self.randomize, "__name__", bool(self.randomize))
        return f"Playground({self._title or type(self.env).__name__}, randomize={randomizer})"

    def _start(self, key: Array, randomized: _Randomized | None = None) -> Snapshot:
        model_key, key = jax.random.split(key)
        randomized = self._draw_models(model_key)[1] if randomized is None else randomized
        with self._using(randomized):
            state = _with_zero_sums(self.env.reset(key))
        return Snapshot((self._without_contacts(state), randomized), state.obs)

    def _persistent(self, state: PyTree) -> tuple[PyTree, ...]:
        return (state[1],)

    def _move(self, key: Array, state: PyTree, action: Array) -> Transition:
        def once(state: PyTree, _: None) -> tuple[PyTree, tuple[Array, Array]]:
            state = _step_with_sums(self.env, state, action)
            return state, (state.reward, state.done)

        state, randomized = self._with_contacts(state[0]), state[1]
        with self._using(randomized):
            state, (rewards, done) = lax.scan(once, state, length=self.action_repeat)
        final = Snapshot((self._without_contacts(state), randomized), state.obs)
        return Transition(final, rewards.sum(0), done.any(0), False, self._info(final.state))

    def _info(self, state: PyTree) -> dict[str, Array]:
        return super()._info(state[0])

    def _draw_models(self, key: Array) -> tuple[PyTree, _Randomized]:
        """The randomizer's batch of one model, and the arrays in it that it maps."""
        if self.randomize is None:
            return None, {}
        with user_code():
            result = self.randomize(self.env.mjx_model, key[None])
        if not (isinstance(result, tuple) and len(result) == 2):
            raise type_error(
                f"randomize must return (models, in_axes), got {type(result).__name__}"
            )
        structure: Any
        leaves, structure = jax.tree.flatten(result[0])
        pairs = enumerate(zip(leaves, structure.flatten_up_to(result[1]), strict=True))
        return result[0], {i: x.squeeze(axis) for i, (x, axis) in pairs if axis is not None}

    @contextlib.contextmanager
    def _using(self, randomized: _Randomized) -> Iterator[None]:
        """Swap the task's model while it is traced, as Playground's own wrapper does."""
        if self.randomize is None:
            yield
            return
        structure: Any
        task, (leaves, structure) = self.env.unwrapped, jax.tree.flatten(self._shared_model)
        original = task._mjx_model
        task._mjx_model = structure.unflatten(randomized.get(i, x) for i, x in enumerate(leaves))
        try:
            yield
        finally:
            task._mjx_model = original

    # Warp keeps the contacts of all environments in one buffer, which `vmap` must never map. A step
    # finds its contacts afresh, so the state leaves them out, and has only each environment's own.
    def _without_contacts(self, state: PyTree) -> PyTree:
        return _map_shared_arrays(lambda data, names: dict.fromkeys(names), state)

    def _with_contacts(self, state: PyTree) -> PyTree:
        def empty(data: Any, names: list[str]) -> dict[str, Array]:
            sizes = {"naconmax": data.naconmax, "njmax": data.njmax}
            new = import_extra("mujoco.mjx").make_data(self.env.mj_model, impl="warp", **sizes)
            return {name: getattr(new._impl, name) for name in names}

        return _map_shared_arrays(empty, state)


def _map_shared_arrays(replace: Callable[[Any, list[str]], Any], state: PyTree) -> PyTree:
    """Replace the arrays that all environments share, in each of warp's `Data` in a state."""
    warp = import_extra("mujoco.mjx.warp.types", "playground")

    def is_warp(node: object) -> bool:
        return isinstance(node, warp.DataWarp)

    def replaced(data: Any) -> Any:
        names = [x for x in sorted(warp.DATA_NON_VMAP) if not isinstance(getattr(data, x), int)]
        return data.replace(**replace(data, names))

    return jax.tree.map(lambda x: replaced(x) if is_warp(x) else x, state, is_leaf=is_warp)


def _require_task(env: Any) -> None:
    if not hasattr(env, "mjx_model"):
        raise type_error(f"env must be a Playground task or its name, got {type(env).__name__}")
    while env is not env.unwrapped:
        if (name := type(env).__name__) in _TRAINING_WRAPPERS:
            raise value_error(
                f"env must not be wrapped for training, which hides how an episode ended, got "
                f"{name}; pass the result of mujoco_playground.registry.load"
            )
        env = env.env
