"""What a run asks of an agent, and the settings that every agent has."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads
from policysample._core.checks import check
from policysample._core.errors import named, type_error, value_error
from policysample._core.types import PyTree
from policysample.agents import networks
from policysample.envs import Env

__all__ = ["BUILT_IN", "MAX_STEPS", "Agent", "Config", "PyTree", "ReplayConfig", "as_metrics"]

# Each is a module of this package, which a run finds by its name.
BUILT_IN = ("ppo", "sac", "dqn")
MAX_STEPS = 10**12
_MAX_COUNT = 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings that every agent's `Config` extends. A count may be written as `5e5`.

    A subclass checks its own fields in `__post_init__`, with the `check_` methods. They take:

    - `names`: the fields.
    - `least`: the lowest value.
    - `most`: the highest value.

    Attributes:
        total_steps: the length of the run in steps over all environments, at most 10**12. It is
            rounded up to whole updates.
        num_envs: the number of environments that run in parallel.
        rollout_length: the number of steps in each environment for one update.
        env_presets: a class's settings for named environments, which a run takes in place of the
            defaults.
        warm_start_fields: the fields that give parameters their meaning, which `init_from` takes
            from the other run. Those that the class lacks are ignored.
        training_fields: those that `act` never reads, whose code a run loads without.
        from_checkpoint: whether a stored run has these settings. Such a run must go on opening, so
            an agent skips any check that is only for new ones.

    Examples:
        >>> ps.agents.Config(total_steps=1e4, num_envs=8).updates
        10
    """

    total_steps: int = 500_000
    num_envs: int = 32
    rollout_length: int = 128

    env_presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    warm_start_fields: ClassVar[tuple[str, ...]] = (
        *("hidden_sizes", "network", "critic_network", "head", "obs_keys", "critic_obs_keys"),
        *("normalize_obs", "normalize_rewards", "reward_scale"),
    )
    training_fields: ClassVar[tuple[str, ...]] = ("critic_network", "optimizer", "learning_rate")
    from_checkpoint: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.check_counts("total_steps", most=MAX_STEPS)
        self.check_counts("num_envs", "rollout_length")
        with self._named():
            _within("num_envs * rollout_length", self.num_envs * self.rollout_length, 1, _MAX_COUNT)

    @property
    def updates(self) -> int:
        """The number of updates in a whole run."""
        left = self.total_steps - self.steps_after(0)
        return max(-(-left // (self.num_envs * self.rollout_length)), 1)

    def steps_after(self, updates: Any) -> Any:
        """Return the steps of this many `updates`. Past 10**9, a JAX array becomes float32."""
        if isinstance(updates, jax.Array) and self.total_steps > _MAX_COUNT:
            updates = updates.astype(jnp.float32)
        return updates * (self.num_envs * self.rollout_length)

    @classmethod
    def field_types(cls) -> dict[str, object]:
        """Return each field's annotation, or the type of its default if that cannot be resolved."""
        hints: dict[str, object] = {}
        for field in dataclasses.fields(cls):
            one = types.SimpleNamespace(__annotations__={field.name: field.type})
            try:
                hints |= typing.get_type_hints(one, vars(inspect.getmodule(cls) or typing))
            except (NameError, AttributeError):
                hints[field.name] = type(field.default)
        return hints

    def check_counts(self, *names: str, least: int = 1, most: int = _MAX_COUNT) -> None:
        """Require whole numbers, and make them `int`."""
        for name in names:
            with self._named():
                value = _within(name, _number(name, getattr(self, name)), least, most)
                if value != int(value):
                    raise type_error(f"{name} must be an integer, got {value}")
            object.__setattr__(self, name, int(value))

    def check_floats(self, *names: str, least: float = 0, most: float = math.inf) -> None:
        """Require numbers or traced scalars, a default of None, or a `learning_rate` schedule.

        A traced value that is out of range becomes NaN, which `ps.checked` names.
        """
        for name in names:
            value = getattr(self, name)
            is_schedule = name == "learning_rate" and callable(value)
            if is_schedule or value is getattr(type(self), name, 0) is None:
                continue
            with self._named():
                if isinstance(value, jax.core.Tracer) and not jnp.ndim(value):
                    value = jnp.asarray(value, jnp.float32)
                    is_wrong = ~((least <= value) & (value <= most))
                    value = _marked(value, is_wrong, f"{name} must lie in [{least}, {most}]")
                else:
                    value = _within(name, _number(name, value), least, most)
            object.__setattr__(self, name, value)

    def check_limits(self, *names: str) -> None:
        """As `check_floats`, for limits on what an update may do. One of 0 would stop learning."""
        self.check_floats(*names)
        for name in names:
            value = getattr(self, name)
            problem = f"{name} of 0 would stop learning; for no limit, use inf"
            with self._named():
                if isinstance(value, jax.core.Tracer):
                    object.__setattr__(self, name, _marked(value, value == 0, problem))
                elif value == 0:
                    raise value_error(problem)

    def check_flags(self, *names: str) -> None:
        """Require True or False."""
        for name in names:
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                with self._named():
                    raise type_error(f"{name} must be True or False, got {_described(value)}")

    def check_parts(self) -> None:
        """Check any fields `hidden_sizes`, `head`, `optimizer`, `*network` and `*obs_keys`."""
        parts = {name: x for name, x in vars(self).items() if x is not None}
        with self._named():
            if hasattr(self, "hidden_sizes"):
                if isinstance(sizes := self.hidden_sizes, jax.core.Tracer):
                    raise type_error(f"hidden_sizes must be a tuple, got {_described(sizes)}")
                object.__setattr__(self, "hidden_sizes", networks.Mlp(sizes).hidden_sizes)
            if "head" in parts:
                heads.traits_of(parts["head"])
            for name in sorted(parts.keys() & {"network", "critic_network"}):
                networks.Stepper(parts[name], name).check()
            for name in sorted(parts.keys() & {"obs_keys", "critic_obs_keys"}):
                object.__setattr__(self, name, _as_keys(name, parts[name]))
            if not callable(optimizer := parts.get("optimizer", callable)):
                raise type_error(
                    "optimizer must be a function from the learning rate to an optax "
                    f"transformation, such as optax.adamw, got {type(optimizer).__name__}"
                )

    def _named(self) -> contextlib.AbstractContextManager[None]:
        return named(f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    """The settings of an agent that learns from a replay buffer after each step that it takes.

    Attributes:
        gradient_steps: the number of gradient steps after each step of the environments.
        warmup_steps: the number of steps over all environments that `init` takes before learning.
        capacity: the number of steps in the replay buffer, over all environments.
        batch_size: the number of transitions in a gradient step.
        n_step: the number of rewards in a target before it bootstraps.
    """

    gradient_steps: int = 1
    warmup_steps: int = 1000
    capacity: int = 250_000
    batch_size: int = 128
    n_step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts()
        self.check_counts("gradient_steps", "warmup_steps", "batch_size", "n_step")
        # Room for a window even if every step is cut off, and so takes a spare row.
        self.check_counts("capacity", least=16 * self.n_step * self.num_envs)
        with self._named():
            for name in ("network", "critic_network"):
                if networks.Stepper(getattr(self, name, None)).recurrent:
                    raise value_error(
                        f"{name} is recurrent, but this agent learns from single transitions; "
                        "use a feedforward network, or ppo"
                    )

    @property
    def warmup_length(self) -> int:
        """The warm-up steps in each environment, which are enough for one n-step window."""
        return max(-(-self.warmup_steps // self.num_envs), self.n_step)

    def steps_after(self, updates: Any) -> Any:
        """Return the environment steps of the warm-up and of this many `updates`."""
        return super().steps_after(updates) + self.num_envs * self.warmup_length


class Agent(Protocol):
    """The protocol for an algorithm. Any module or object with these four members will do.

    A recurrent agent also has `initial_carry(batch_size, config)`, and then `act(..., carry=)`
    returns `(action, carry)`. One whose `init` and `step` take `mesh=` can use several devices.

    - `key`: a JAX key, which is new for each update of a run.
    - `env`: the environment.
    - `config`: the agent's `Config`, whose floats are traced in a sweep.
    """

    @property
    def Config(self) -> type[Config]:
        """A frozen dataclass that extends `ps.agents.Config`."""

    def init(self, key: jax.Array, env: Env, config: Any, /) -> PyTree:
        """Return any pytree with an attribute `params`, which holds all that `act` needs."""

    def step(self, key: jax.Array, state: Any, env: Env, config: Any, /) -> tuple[PyTree, PyTree]:
        """Return the `state` after one update, and a dict or named tuple of scalar metrics."""

    def act(
        self, key: jax.Array | None, params: Any, obs: Any, legal: Any, env: Env, config: Any, /
    ) -> PyTree:
        """Return actions `[B, ...]` for a batch of `obs`, which are greedy if `key` is None.

        `params` is `state.params`, and `legal` holds the masks of `Timestep.legal`, or is None.
        """


def as_metrics(kind: Any, *parts: Mapping[str, Any]) -> PyTree:
    """Return a `kind`, which is `dict` or a named tuple, with the values in all the `parts`.

    Names that a named tuple lacks become the last fields of a subclass.

    Examples:
        >>> from collections import namedtuple
        >>> ps.agents.as_metrics(namedtuple("Metrics", "loss"), {"success": 1, "loss": 2})
        Metrics(loss=2, success=1)
    """
    names, make = [name for part in parts for name in part], kind
    values = {name: x for part in parts for name, x in part.items()}
    if repeated := [name for name in values if names.count(name) > 1]:
        with named("as_metrics"):
            raise value_error(f"two metrics are named {repeated[0]!r}; rename one, as in an info")
    if hasattr(kind, "_fields"):
        make = _with_fields(kind, tuple(name for name in names if name not in kind._fields))
    return make(**values)


@functools.cache
def _with_fields(kind: Any, names: tuple[str, ...]) -> Any:
    if not names:
        return kind
    fields = collections.namedtuple(kind.__name__, (*kind._fields, *names))  # type: ignore[misc]
    return type(kind.__name__, (fields, kind), {"__slots__": (), "__reduce__": _reduced})


def _reduced(metrics: Any) -> tuple[Any, ...]:
    """For pickle, which cannot find a class that was made at run time."""
    return as_metrics, (type(metrics).__bases__[1], metrics._asdict())


def _number(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        raise type_error(
            f"{name} must be a scalar, got shape {value.shape}; to sweep it, "
            "make the Config inside a function, and vmap that"
        )
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise type_error(f"{name} must be a number, got {_described(value)}")
    return value


def _as_keys(name: str, value: Any) -> tuple[str, ...]:
    keys = (value,) if isinstance(value, str) else value
    if not (isinstance(keys, tuple | list) and keys and all(isinstance(x, str) for x in keys)):
        raise type_error(f"{name} must be one or more keys of the observation, got {value!r}")
    return tuple(keys)


def _within(name: str, value: Any, least: float, most: float) -> Any:
    if not least <= value <= most:
        raise value_error(f"{name} must lie in [{least}, {most}], got {value}")
    return value


def _marked(value: Any, is_wrong: jax.Array, problem: str) -> jax.Array:
    check(problem, lambda: is_wrong)
    return jnp.where(is_wrong, jnp.nan, value)


def _described(value: object) -> str:
    if isinstance(value, jax.core.Tracer):
        return "a traced value; it sets a shape or the program, so only floats can be swept"
    return repr(value)
