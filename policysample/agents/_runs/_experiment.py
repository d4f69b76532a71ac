"""A run's settings with the code that they name, from what a caller gives and a file holds."""

import contextlib
import copy
import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from policysample import envs, random
from policysample._core.types import PyTree
from policysample.agents import base, networks, normalization, rollout
from policysample.agents._runs import _settings
from policysample.agents._runs._errors import RunError, bad_input
from policysample.agents._runs._settings import HEADS, OPTIONS, Setting, Settings

Inputs = tuple[random.Stream, dict[str, np.ndarray]]
_MOST_TRIES = 1024


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An agent, its task, the `fields` of its config, and the task of its evaluations."""

    agent: base.Agent
    env: envs.Env
    fields: dict[str, Any]
    settings: Settings
    from_checkpoint: bool
    eval_env: envs.Env

    @functools.cached_property
    def config(self) -> base.Config:
        """Made afresh from the `fields`, since its `__post_init__` may derive some from others."""
        config = _config(self.agent, self.fields)
        object.__setattr__(config, "from_checkpoint", self.from_checkpoint)
        return config

    def inputs(self, subsequence: int = 0, seed: int | None = None) -> Inputs:
        """Each member's `stream(seed, subsequence)`, by default of its own seed, and its values."""
        members, shape = self.settings.members, self.settings.shape
        seeds = [member["seed"] if seed is None else seed for member in members]
        rows = np.array([(x % 2**32, x >> 32, 0, 0, subsequence, 0) for x in seeds], np.uint32)
        words: Any = np.reshape(rows, (*shape, 6))
        swept = self.settings.sweep if shape else ()
        values = {name: np.array([x[name] for x in members], "f4") for name in swept}
        return random.Stream(words[..., :2], words[..., 2:]), values

    def with_values(self, **fields: Any) -> "Experiment":
        """The same, with other values in its config."""
        return dataclasses.replace(self, fields=self.fields | fields)

    def mapped(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function(member, stream, *args)` as one of `(inputs, *args)`, for all the members."""

        def bound(inputs: Inputs, *args: PyTree) -> PyTree:
            return function(self.with_values(**inputs[1]), inputs[0], *args)

        return jax.vmap(bound) if self.settings.shape else bound

    def one_member(self, like: PyTree) -> PyTree:
        """These types without their axis over the members."""
        axes = len(self.settings.shape)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), like)

    def initial_carry(self, batch_size: int) -> PyTree:
        """The agent's memory at the start of episodes, or None if it has none."""
        make = getattr(self.agent, "initial_carry", None)
        return make and make(batch_size, self.config)

    def act(self, key: Any, params: PyTree, obs: PyTree, legal: PyTree, carry: PyTree) -> PyTree:
        """The actions and the next carry, whether or not the agent has one."""
        act = functools.partial(self.agent.act, key, params, obs, legal, self.env, self.config)
        return (act(), None) if carry is None else act(carry=carry)  # type: ignore[call-arg]

    def first_action(self, key: Any, params: PyTree) -> PyTree:
        """`act` at the start of one episode, to trace."""
        timestep = first_timestep(self.env)
        return self.act(key, params, timestep.obs, timestep.legal, self.initial_carry(1))

    def select(self, obs: PyTree) -> PyTree:
        """The part of an observation that the agent's `act` reads."""
        return normalization.select(obs, getattr(self.config, "obs_keys", None))

    def policy_inputs(self, env: envs.Env) -> envs.Timestep:
        """The types of one agent's timestep in `env`, whose `obs` is what the policy reads."""
        timestep = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], first_timestep(env)))
        return timestep._replace(obs=self.select(timestep.obs))


def first_timestep(env: envs.Env) -> envs.Timestep:
    """The start of an episode as a batch of one row, to trace."""
    timestep = rollout.reset(jax.random.key(0), env, rollout.round_up(env, 1)).timestep
    return jax.tree.map(lambda x: x[:1], timestep)


@bad_input()
def plan(
    request: Mapping[str, Any],
    saved: Settings | None = None,
    *,
    source: Settings | None = None,
    only_to_act: bool = False,
) -> Experiment:
    """`request` may hold `agent`, `env`, `eval_env`, the `OPTIONS` and the fields of the `Config`.

    What it leaves out comes from the `saved` run. A new run takes the config that is left in its
    `source` of parameters, and then the agent's preset.
    """
    request = dict(request)
    if saved and "agent" not in request and saved.agent not in base.BUILT_IN:
        raise _settings.missing_code("agent", saved.agent)
    chosen = request.pop("agent", saved and saved.agent)
    agent, name = _settings.find(chosen), _settings.name_of(chosen)
    if saved and name != saved.agent and {name, saved.agent} & {*base.BUILT_IN}:
        raise RunError(f"the checkpoint is of {saved.agent} on {saved.env}")
    options = {key: getattr(saved, key) for key in (*OPTIONS, "eval_seed") if saved}
    options |= {key: request.pop(key) for key in OPTIONS if key in request}
    earlier, defaults = saved or source, field_defaults(agent.Config)
    stored, sweep = earlier.config if earlier else {}, options.pop("sweep", {})
    if unknown := sorted({*request, *stored, *sweep} - {"env", "eval_env", *defaults}):
        remedy = "the run has it" if unknown[0] in stored else f"choose from {', '.join(defaults)}"
        raise RunError(f"{name} has no {unknown[0]!r} ({remedy})")
    env, eval_env = _environment("env", request, saved), None
    if "eval_env" in request or (saved and saved.eval_env):
        eval_env = _environment("eval_env", request, saved)
    preset = {} if saved else agent.Config.env_presets.get(env.stored, {})
    request = _settings.with_networks_spelled_out(request, stored, agent.Config)
    request = {field: x for field, x in preset.items() if field not in stored} | request

    def setting(field: str, default: Any) -> Setting:
        if field in request or not earlier or field not in stored:
            return _settings.from_caller(field, request.get(field, default), default)
        if field not in earlier.own:
            return _settings.from_file(field, stored[field], default)
        if _settings.from_value(field, default).stored == stored[field]:
            return Setting(default, stored[field], True)
        if not (only_to_act and field in agent.Config.training_fields):
            raise _settings.missing_code(field, stored[field])
        placeholder = networks.Mlp() if field in _settings.NETWORK_FIELDS else default
        return Setting(placeholder, stored[field], True)

    fields = {field: setting(field, default) for field, default in defaults.items()}
    if unset := [field for field, x in fields.items() if x.value is dataclasses.MISSING]:
        raise RunError(f"{name}'s {unset[0]} has no default, so it must be set")
    values = {field: x.value for field, x in fields.items()}
    if "num_envs" in values.keys() - request.keys() and not saved:
        values["num_envs"] = _fitting_num_envs(agent, values, env.value, options.get("devices", 1))
        fields["num_envs"] = _settings.from_value("num_envs", values["num_envs"])
    config = _config(agent, values)
    for field in request:
        value = getattr(config, field)
        if isinstance(value, int | float) and np.array_equal(value, request[field]):
            fields[field] = _settings.from_value(field, value)  # Such as 5e5 as an integer.
    named = {"env": env, "eval_env": eval_env, **fields}
    own = [field for field, x in named.items() if x and x.is_own]
    settings = Settings(
        agent=name,
        env=env.stored,
        eval_env=eval_env.stored if eval_env else None,
        sweep={field: _swept(agent, values, field, x) for field, x in sweep.items()},
        config={field: x.stored for field, x in fields.items()},
        own=own + ["agent"] * (name not in base.BUILT_IN),
        default_head=_settings.default_head(env.value)
        if values.get("head", True) is None
        else None,
        integer_statistics=not earlier or earlier.integer_statistics,
        **options,
    )
    settings.check_members(config.num_envs)
    eval_task = (eval_env or env).value
    episodes = rollout.round_up(eval_task, settings.eval_episodes)
    settings = dataclasses.replace(settings, eval_episodes=episodes)
    values |= settings.points[0]  # A sweep of one value is not mapped, so the config must hold it.
    return Experiment(agent, env.value, values, settings, bool(saved), eval_task)


def _environment(field: str, request: dict[str, Any], saved: Settings | None) -> Setting:
    """The `env` or the `eval_env`, which is taken out of the request or else is the saved one."""
    stored = getattr(saved, field, None)
    if saved and field not in request:
        if field in saved.own:
            raise _settings.missing_code(field, getattr(saved, field))
        env = _settings.from_file("env", stored)
    else:
        env = _settings.from_caller("env", request.pop(field))
    envs.check(env.value)
    # An older run's own environment may be given in another way, and so under another name.
    is_stored = env.stored == stored or (stored and saved and not saved.integer_statistics)
    if is_stored and getattr(env.value, "updating_wrappers", ()):
        # `rollout.reset` refuses these, but a run that was stored with them must go on opening.
        env = env._replace(value=copy.copy(env.value))
        env.value.updating_wrappers = ()
    return env


def _fitting_num_envs(
    agent: base.Agent, fields: Mapping[str, Any], env: envs.Env, devices: int
) -> Any:
    """`num_envs`, rounded up to whole copies for several agents, and to what the config takes."""
    if (agents := rollout.round_up(env, 1)) == 1:
        return fields["num_envs"]
    step = agents * _settings.whole_number("devices", devices, 1)
    least = step * math.ceil(fields["num_envs"] / step)
    for num_envs in range(least, least + _MOST_TRIES * step, step):
        with contextlib.suppress(ValueError):
            return _config(agent, {**fields, "num_envs": num_envs}).num_envs
    return least  # Something else is wrong, which its config will say.


def require_same(saved: Settings, wanted: Experiment, probed: Collection[str]) -> None:
    """Refuse a change to any setting that decides the results, but for the run's length.

    The `probed` ones are code, which is compared by what it does.
    """
    defaults = field_defaults(wanted.agent.Config)

    def compared(settings: Settings) -> dict[str, Any]:
        values = {name: _settings.from_value(name, x).stored for name, x in defaults.items()}
        values |= settings.config | {"env": settings.env, "eval_env": settings.eval_env}
        values |= {"seed": settings.seed, "seeds": settings.seeds}
        if values.get("head", True) is None:
            values["head"] = settings.default_head or _settings.default_head(wanted.env)
        # An agent's module may be named with its package or its suffix, or without.
        values["agent"] = re.split(r"[.:/]", settings.agent.removesuffix(".py"))[-1]
        return values | {"sweep": [*settings.sweep.items()], "total_steps": None}

    before, now = compared(saved), compared(wanted.settings)
    for name in (name for name in before if name not in probed and before[name] != now[name]):
        if name in ("agent", "env"):
            raise RunError(f"the checkpoint is of {saved.agent} on {saved.env}")
        raise RunError(
            f"the checkpoint has {name} {before[name]}, and cannot go on with {now[name]}"
        )


@contextlib.contextmanager
def naming_the_heads_that_fit(experiment: Experiment) -> Iterator[None]:
    """If the agent cannot start with a built-in head but can with others, list those."""

    def fits(head: object) -> bool:
        config = experiment.with_values(head=head).config
        try:
            jax.eval_shape(lambda: experiment.agent.init(jax.random.key(0), experiment.env, config))
        except (TypeError, ValueError):
            return False
        return True

    try:
        yield
    except ValueError:
        name = (settings := experiment.settings).config.get("head")
        if name not in [*HEADS] or fits(HEADS[name]) or not fits(None):
            raise
        raise RunError(
            f"the head {name} does not fit {settings.agent} on {settings.env} "
            f"(choose from {', '.join(name for name, head in HEADS.items() if fits(head))})"
        ) from None


def field_defaults(config: type) -> dict[str, Any]:
    """The default of each field that a `Config` takes, or `dataclasses.MISSING`."""
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
        if x.init
    }


def _config(agent: base.Agent, fields: Mapping[str, Any]) -> base.Config:
    config = agent.Config(**fields)
    base.Config.__post_init__(config)  # A subclass may not have called it.
    return config


def _swept(
    agent: base.Agent, fields: dict[str, Any], name: str, values: Iterable[Any]
) -> list[float]:
    hints = agent.Config.field_types()
    unions = {k: typing.get_args(x) for k, x in hints.items() if typing.get_origin(x) is not tuple}
    float_fields = [field for field, kinds in unions.items() if float in (hints[field], *kinds)]
    if name not in float_fields:
        raise RunError(
            f"{name} cannot be swept: it sets a shape or the program itself, which all the values "
            f"of a sweep share (choose from {', '.join(float_fields)})"
        )
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if len(values) > _settings.MAX_POINTS:
        raise RunError(
            f"a sweep may have at most {_settings.MAX_POINTS} combinations, got {len(values)}"
        )
    if not values or any(x is None or callable(x) for x in values):
        raise RunError(f"the sweep over {name} needs a list of one or more numbers")
    for value in values:
        agent.Config(**fields | {name: value})  # Once it is traced, it cannot raise.
    values = [float(x) for x in values]
    if len(set(values)) < len(values):
        raise RunError(f"the sweep over {name} repeats a value: {values}")
    return values
