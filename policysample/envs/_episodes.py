"""The time limit and the automatic reset, around a user's simulator or another package's."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample import random
from policysample._core.arguments import as_count
from policysample._core.arrays import strongly_typed
from policysample._core.checks import check
from policysample._core.errors import named, names_errors, type_error, user_code, value_error
from policysample._core.types import Array, ArrayLike, PyTree, Shape
from policysample.envs._protocol import Box, Env, Timestep, random_action, require_specs
from policysample.random import Key

# An episode's steps are counted in int32.
_MOST_STEPS = 2**31 - 1
# An environment that is made under `jit` must hold no tracers, since it can outlive the trace. pgx
# even makes its games' constants as it imports them.
untraced = jax.ensure_compile_time_eval


class State(NamedTuple):
    """The state of a built-in environment, or of one from `define`.

    Attributes:
        physics: the simulator's own state. It is in gymnasium's order, `[4]` for `CartPole` and
            `[2]` for `Pendulum`.
        time: the number of steps taken in this episode, an int32 scalar.
    """

    physics: PyTree
    time: Array


class Snapshot(NamedTuple):
    """A simulator's state, with the observation and the action mask that the agent gets for it."""

    state: PyTree
    obs: PyTree
    legal: PyTree = None


class Transition(NamedTuple):
    """What an action leads to, before any reset."""

    final: Snapshot
    reward: Array
    terminated: Array
    truncated: Array | bool = False
    info: dict[str, Array] | None = None


class AutoReset(abc.ABC):
    """`reset` and `step` around a simulator's `_start` and `_move`, keeping the final obs."""

    time_limit: int | None
    # Makes a state of `(physics, time)`. Its type names their arrays in a checkpoint.
    _as_state: Callable[..., Any] = State._make

    @abc.abstractmethod
    def _start(self, key: Any) -> Snapshot:
        """The start of an episode."""

    @abc.abstractmethod
    def _move(self, key: Any, state: PyTree, action: PyTree) -> Transition:
        """One step, with the reward and the flags in whatever types the simulator gives them."""

    @property
    def _agents_axis(self) -> Shape:
        return ()

    def _persistent(self, state: PyTree) -> tuple[PyTree, ...]:
        """What outlasts an episode, as further arguments of the next one's `_start`."""
        return ()

    def _call_start(self, key: Key, *persistent: PyTree) -> Snapshot:
        return jax.tree.map(strongly_typed, self._start(key, *persistent))

    def _call_move(self, key: Key, state: PyTree, action: PyTree) -> tuple[Transition, Key]:
        """The step, and the key for the episode that follows if this one ends."""
        return self._move(key, state, action), key

    def reset(self, key: Key) -> tuple[Any, Timestep]:
        """Return the state and the first `Timestep` of an episode that `key` draws."""
        with named(f"envs.{type(self).__name__}.reset"):
            state, obs, legal = self._call_start(key)
        no, zero = jnp.array(False), jnp.zeros(self._agents_axis, jnp.float32)
        timestep = Timestep(obs, zero, no, no, obs, legal, None, legal)
        return self._as_state((state, jnp.int32(0))), timestep

    def step(self, key: Key, state: Any, action: PyTree) -> tuple[Any, Timestep]:
        """Return the next `state` and `Timestep` after `action`. `key` also draws any new start."""
        inner, time = state
        with named(f"envs.{type(self).__name__}.step"):
            (final, reward, terminated, truncated, info), key = self._call_move(key, inner, action)
            first = self._call_start(key, *self._persistent(inner))
            reward = jnp.float32(reward if self._agents_axis else _scalar("reward", reward))
            terminated = _scalar("terminated", terminated).astype(bool)
            truncated = _scalar("truncated", truncated).astype(bool)
            final = jax.tree.map(_cast_like, final, first)
        if self.time_limit is not None:
            truncated |= time + 1 >= min(self.time_limit, _MOST_STEPS)
        ended = terminated | truncated
        inner, obs, legal = jax.tree.map(lambda x, y: jnp.where(ended, x, y), first, final)
        timestep = Timestep(obs, reward, terminated, truncated, final.obs, legal, info, final.legal)
        return self._as_state((inner, jnp.where(ended, 0, time + 1))), timestep


def _cast_like(x: Array, like: Array) -> Array:
    """A step's result in the dtype of the reset's."""
    stored = (x := strongly_typed(x)).astype(like.dtype)
    if x.dtype != like.dtype:
        is_float = jnp.issubdtype(like.dtype, jnp.floating)
        check(
            f"a step gives a number beyond {like.dtype}, which is that array's dtype after a reset",
            lambda: (jnp.isfinite(x) > jnp.isfinite(stored) if is_float else stored != x).any(),
        )
    return stored


def _scalar(name: str, x: ArrayLike) -> Array:
    if (x := jnp.asarray(x)).size != 1:
        why = "for several agents, use define(agents=N)" if name == "reward" else "it holds for all"
        raise value_error(f"{name} must be one number, got shape {x.shape}; {why}")
    return x.reshape(())


@names_errors
def define(
    *,
    reset: Callable[[Array], tuple[PyTree, PyTree]],
    step: Callable[[Array, PyTree, PyTree], tuple[PyTree, ...]],
    action_spec: PyTree,
    time_limit: int | None = None,
    legal: Callable[[PyTree], PyTree] | None = None,
    agents: int | None = None,
) -> Env:
    """Make an `Env` from a simulator. This adds the reset, the time limit and `final_obs`.

    Args:
        reset: `(key) -> (state, obs)`, which starts one episode from a JAX key.
        step: `(key, state, action) -> (state, obs, reward, terminated)`. A fifth result is the
            timestep's `info`, a dict of scalars.
        action_spec: the action space: a spec such as `Discrete`, or a dict or tuple of them.
        time_limit: the number of steps after which an episode is truncated, or None for no limit.
        legal: `(state) -> mask` of the actions that are allowed, or None if all are.
        agents: the number of agents that act at once, each from `action_spec`. `obs`, `action`,
            `reward` and `legal` then have a leading axis over them, and a value of `info` may.
            `terminated` is one flag, which ends the episode for all.

    Returns:
        The environment.

    Examples:
        >>> corridor = ps.envs.define(
        ...     reset=lambda key: (0, 0),
        ...     step=lambda key, x, action: (x + action, x + action, -1.0, x + action == 3),
        ...     action_spec=ps.envs.Discrete(2),
        ... )
        >>> state, _ = corridor.reset(jax.random.key(0))
        >>> print(corridor.step(jax.random.key(1), state, 1)[1].obs)
        1
    """
    for name, function in {"reset": reset, "step": step, "legal": legal or reset}.items():
        if not callable(function):
            raise type_error(f"{name} must be a function, got {function!r}")
    require_specs("action_spec", action_spec)
    limit = None if time_limit is None else as_count("time_limit", time_limit, least=1)
    agents = None if agents is None else as_count("agents", agents, least=1)
    return Defined(reset, step, legal, action_spec, limit, agents)


@dataclasses.dataclass(frozen=True, eq=False)
class Defined(AutoReset):
    """The result of `define`."""

    own_reset: Callable[..., PyTree] = dataclasses.field(repr=False)
    own_step: Callable[..., PyTree] = dataclasses.field(repr=False)
    own_legal: Callable[..., PyTree] | None = dataclasses.field(repr=False)
    action_spec: PyTree = dataclasses.field()
    time_limit: int | None = dataclasses.field()
    agents: int | None = dataclasses.field(default=None, repr=False)

    @property
    def _agents_axis(self) -> Shape:
        return (self.agents,) if self.agents else ()

    def reset(self, key: Key) -> tuple[State, Timestep]:
        """Start an episode. Its `info` is zeros like a step's, so that all timesteps are alike."""
        state, timestep = super().reset(key)

        def info() -> dict[str, Array] | None:
            action = random_action(key, self.action_spec)
            action = jax.tree.map(lambda x: jax.lax.broadcast(x, self._agents_axis), action)
            return self._move(key, state.physics, action).info

        with named("envs.Defined.reset"):
            return state, timestep._replace(info=jax.tree.map(jnp.zeros_like, jax.eval_shape(info)))

    def _start(self, key: Key) -> Snapshot:
        key = random.jax_key(key)
        with user_code():
            results = self.own_reset(key)
        if not isinstance(results, tuple) or len(results) != 2:
            raise type_error(f"reset must return (state, obs), got {_types(results)}")
        return self._snapshot(*jax.tree.map(strongly_typed, results))

    def _move(self, key: Key, state: PyTree, action: PyTree) -> Transition:
        # The next episode starts from `key` itself.
        own_key = random.jax_key(random.fold_in(key, 0))
        with user_code():
            results = self.own_step(own_key, state, action)
        count = len(results) if isinstance(results, tuple) else 0
        if not (count == 4 or (count == 5 and isinstance(results[4], dict | None))):
            raise type_error(
                "step must return (state, obs, reward, terminated), and may add a dict of info, "
                f"got {_types(results)}"
            )
        state, obs, reward, terminated, *info = jax.tree.map(strongly_typed, results)
        _require_alike(jax.eval_shape(self._start, key)[:2], (state, obs))
        if self.agents and getattr(reward, "shape", None) != (self.agents,):
            raise value_error(f"reward must be one array [{self.agents}], got {_types(reward)}")
        return Transition(self._snapshot(state, obs), reward, terminated, False, *info)

    def _snapshot(self, state: PyTree, obs: PyTree) -> Snapshot:
        with user_code():
            legal = self.own_legal and jax.tree.map(strongly_typed, self.own_legal(state))
        for name, tree in (("obs", obs), ("legal", legal)) if self.agents else ():
            if any(x.shape[:1] != (self.agents,) for x in jax.tree.leaves(tree)):
                raise value_error(
                    f"{name} must have a leading axis of the {self.agents} agents, "
                    f"got {_types(tree)}"
                )
        return Snapshot(state, obs, legal)


def _require_alike(first: PyTree, later: PyTree) -> None:
    """A step's results are cast to the dtypes of `reset`'s, which must not drop their fractions."""

    def fits(x: Array, y: Array) -> bool:
        return x.shape == y.shape and _dtype_rank(x) >= _dtype_rank(y)

    same_structure = len({*map(jax.tree.structure, (first, later))}) == 1
    if not (same_structure and jax.tree.all(jax.tree.map(fits, first, later))):
        raise type_error(
            f"step must return a state and obs like those of reset, {_types(first)}, "
            f"got {_types(later)}"
        )


def _dtype_rank(x: Array) -> int:
    return 2 if jnp.issubdtype(x.dtype, jnp.floating) else int(x.dtype != bool)


def _types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.typeof(x).str_short(), tree)


class Adapter(AutoReset):
    """Another package's environment, given JAX keys and clipped actions, and with fixed dtypes."""

    action_spec: Any
    env: Any
    _as_state = tuple

    def __init__(self, time_limit: int | None, name: str | None) -> None:
        self.time_limit = time_limit
        self.name = name  # As `make` takes it, or None if an object was wrapped.

    def __repr__(self) -> str:
        wrapped = self.name or type(self.env).__name__
        return f"{type(self).__name__}({wrapped}, {self._settings()})"

    def _settings(self) -> str:
        return f"time_limit={self.time_limit}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapter) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> object:
        """Adapters that were made from one name are equal, so that `jit` compiles once for all."""
        # A user's own environment or subclass may differ in ways that cannot be seen from here.
        if self.name is None or not type(self).__module__.startswith("policysample."):
            return id(self)
        return type(self), type(self.env), self.name, self.time_limit

    def _call_start(self, key: random.Key, *persistent: PyTree) -> Snapshot:
        key = random.jax_key(key)
        with user_code():
            return super()._call_start(key, *persistent)

    def _call_move(
        self, key: random.Key, state: PyTree, action: PyTree
    ) -> tuple[Transition, random.Key]:
        action = jnp.asarray(action)
        if isinstance(self.action_spec, Box):
            low, high = np.array([self.action_spec.low, self.action_spec.high], np.float32)
            action = jnp.clip(action, low, high)
        move_key = random.jax_key(random.skip(key, 0))
        with user_code():
            # Some environments write into the dicts of the state that they are given.
            transition = self._move(move_key, jax.tree.map(lambda x: x, state), action)
        return transition, random.skip(key, 1)


def require_name(suite: str, name: str, names: Any) -> None:
    if name not in names:
        raise value_error(f"{suite} has no {name!r}; choose from {', '.join(names)}")
