"""What decides a run's results. A run trains one *member* for each swept value and each seed."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from policysample import envs, random
from policysample._core.arguments import as_count
from policysample._core.types import PyTree
from policysample.agents import base, networks
from policysample.agents._runs import _settings
from policysample.agents._runs._errors import RunError, bad_input
from policysample.agents._runs._settings import HEADS, Setting
from policysample.agents.policy import for_actions

MAX_ENVS, MAX_MEMBERS, MAX_POINTS = 65536, 1024, 64
# The settings of a run that are not its agent's, and their defaults.
_OF_THE_RUN: dict[str, Any] = {"seed": 0, "seeds": 1, "sweep": {}, "init_from": None}
_OF_THE_RUN |= {"eval_every": None, "eval_episodes": 100}
# Acting needs none of these, so the user's own need not be given again.
ONLY_TO_TRAIN = ("critic_network", "optimizer", "learning_rate")
# By agent and environment, for the tasks that need a longer run than the default.
PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "brax:hopper:positional"): {"total_steps": 3_000_000, "num_envs": 64},
    # With less noise and fewer gradient steps, or with each of its sparse pixels normalized, the
    # policy often learns one path through the bricks, and stalls near 24.
    ("ppo", "gymnax:Breakout-MinAtar"): {"total_steps": 5_000_000, "num_envs": 64}
    | {"rollout_length": 64, "epochs": 2, "minibatches": 16}
    | {"lam": 0.8, "entropy_weight": 0.35, "normalize_obs": False},
}
Inputs = tuple[random.Stream, dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An agent and its task. `stored` has them, the seeds and the sweep as a file has them."""

    agent: base.Agent
    env: envs.Env
    fields: dict[str, Any]
    stored: dict[str, Any]

    @functools.cached_property
    def config(self) -> base.Config:
        """Made afresh from the `fields`, since its `__post_init__` may derive some from others."""
        config = self.agent.Config(**self.fields)
        base.Config.__post_init__(config)  # A subclass may not have called it.
        return config

    @functools.cached_property
    def points(self) -> list[dict[str, float]]:
        """Each combination of the swept values. Without a sweep there is one, which is empty."""
        sweep = self.stored["sweep"]
        return [dict(zip(sweep, x, strict=True)) for x in itertools.product(*sweep.values())]

    @functools.cached_property
    def members(self) -> list[dict[str, Any]]:
        """The seed and the swept values of each member, in the order of the mapped axis."""
        seeds = range(self.stored["seed"], self.stored["seed"] + self.stored["seeds"])
        return [{"seed": seed, **point} for point in self.points for seed in seeds]

    @property
    def shape(self) -> tuple[int, ...]:
        """The axis over the members, which a run of one lacks."""
        return (len(self.members),) if len(self.members) > 1 else ()

    @property
    def title(self) -> str:
        """The run in words."""
        agent, first, last = self.stored["agent"], *(self.members[i]["seed"] for i in (0, -1))
        seeds = f"seed {first}" if first == last else f"seeds {first} to {last}"
        name = agent.upper() if agent in base.BUILT_IN else agent[:30]
        return f"{name} on {self.stored['env'][:60]}, {seeds}"

    def inputs(self, subsequence: int = 0, seed: int | None = None) -> Inputs:
        """Each member's `stream(seed, subsequence)`, by default of its own seed, and its values."""
        seeds = [member["seed"] if seed is None else seed for member in self.members]
        rows = np.array([(x % 2**32, x >> 32, 0, 0, subsequence, 0) for x in seeds], np.uint32)
        words: Any = np.reshape(rows, (*self.shape, 6))
        swept = self.stored["sweep"] if self.shape else ()
        values = {name: np.array([x[name] for x in self.members], "f4") for name in swept}
        return random.Stream(words[..., :2], words[..., 2:]), values

    def with_values(self, **fields: Any) -> "Experiment":
        """The same, with other values in its config."""
        return dataclasses.replace(self, fields=self.fields | fields)

    def mapped(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function(member, stream, *args)` as one of `(inputs, *args)`, for all the members."""

        def bound(inputs: Inputs, *args: PyTree) -> PyTree:
            return function(self.with_values(**inputs[1]), inputs[0], *args)

        return jax.vmap(bound) if self.shape else bound

    def by_point(self, x: jax.typing.ArrayLike) -> np.ndarray:
        """An array with a leading axis of members, or of one member, as `[points, seeds, -1]`."""
        return np.reshape(x, (len(self.points), self.stored["seeds"], -1))


@bad_input()
def plan(
    given: Mapping[str, Any], saved: Mapping[str, Any] | None, *, only_to_act: bool = False
) -> Experiment:
    """`given` may hold `agent`, `env`, the run's settings and the fields of the agent's `Config`.

    What it leaves out comes from the saved run if there is one, or else from the presets.
    """
    given, earlier = dict(given), saved or {"config": {}, "own": []}
    if "agent" not in given and earlier["agent"] not in base.BUILT_IN:
        raise _settings.not_given("agent", earlier["agent"])
    agent = _settings.find(chosen := given.pop("agent", earlier.get("agent")))
    name, defaults = _settings.name_of(chosen), _defaults(agent.Config)
    if saved and name != saved["agent"] and {name, saved["agent"]} & {*base.BUILT_IN}:
        raise RunError(f"the checkpoint is of {saved['agent']} on {saved['env']}")
    run = {key: given.pop(key, earlier.get(key, x)) for key, x in _OF_THE_RUN.items()}
    run["eval_seed"] = earlier.get("eval_seed", 0)
    if unknown := sorted({*given, *earlier["config"], *run["sweep"]} - {"env", *defaults}):
        choices = f"choose from {', '.join(defaults)}"
        remedy = "the run has it" if unknown[0] in earlier["config"] else choices
        raise RunError(f"{name} has no {unknown[0]!r} ({remedy})")
    if "env" in given:
        env = _settings.from_caller("env", given.pop("env"))
    else:
        env = _settings.from_file("env", earlier["env"])
    envs.check(env.value)
    preset = {} if saved else PRESETS.get((name, str(env.stored)), {})
    given = preset | _settings.with_networks_spelled_out(given, earlier["config"], agent.Config)

    def setting(field: str, default: Any) -> Setting:
        if field in given or field not in earlier["config"]:
            return _settings.from_caller(field, given.get(field, default), default)
        stored = earlier["config"][field]
        if field not in earlier["own"]:
            return _settings.from_file(field, stored, default)
        if _settings.described(field, default).stored == stored:
            return Setting(default, stored, True)
        if not (only_to_act and field in ONLY_TO_TRAIN):
            raise _settings.not_given(field, stored)
        return Setting(networks.Mlp() if field == "critic_network" else default, stored, True)

    settings = {field: setting(field, default) for field, default in defaults.items()}
    if unset := [field for field, x in settings.items() if x.value is dataclasses.MISSING]:
        raise RunError(f"{name}'s {unset[0]} has no default, so it must be set")
    stored = {"agent": name, "env": env.stored}
    experiment = Experiment(agent, env.value, {k: x.value for k, x in settings.items()}, stored)
    for field in given:
        value = getattr(experiment.config, field)
        if isinstance(value, int | float) and np.array_equal(value, given[field]):
            settings[field] = _settings.described(field, value)  # Such as 5e5 as an integer.
    stored |= _checked(run, experiment)
    stored["config"] = {field: x.stored for field, x in settings.items()}
    stored["own"] = [field for field, x in {"env": env, **settings}.items() if x.is_own]
    stored["own"] += ["agent"] * (name not in base.BUILT_IN)
    # A sweep of one value is not mapped, so the config must hold it.
    return experiment.with_values(**experiment.points[0])


def require_same(saved: Mapping[str, Any], wanted: Experiment, probed: Collection[str]) -> None:
    """Of what is not `probed`, only the run's length and its evaluations may change."""
    defaults = _defaults(wanted.agent.Config)

    def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: _settings.described(name, x).stored for name, x in defaults.items()}
        found |= stored["config"] | {name: stored[name] for name in ("env", "seed", "seeds")}
        if found.get("head", True) is None:
            default = getattr(for_actions(wanted.env.action_spec).head, "__name__", "")
            found["head"] = default.rpartition(".")[2]
        # An agent's module may be named with its package or its suffix, or without.
        found["agent"] = re.split(r"[.:/]", stored["agent"].removesuffix(".py"))[-1]
        return found | {"sweep": [*stored["sweep"].items()], "total_steps": None}

    before, now = settings(saved), settings(wanted.stored)
    for name in (name for name in before if name not in probed and before[name] != now[name]):
        if name in ("agent", "env"):
            raise RunError(f"the checkpoint is of {saved['agent']} on {saved['env']}")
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
        name = (stored := experiment.stored)["config"].get("head")
        if name not in [*HEADS] or fits(HEADS[name]) or not fits(None):
            raise
        raise RunError(
            f"the head {name} does not fit {stored['agent']} on {stored['env']} "
            f"(choose from {', '.join(name for name, head in HEADS.items() if fits(head))})"
        ) from None


def in_words(values: Mapping[str, Any]) -> str:
    """Such as `seed 0, gamma 0.9`."""
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _defaults(config: type) -> dict[str, Any]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
        if x.init
    }


def _checked(run: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """The run's own settings, within their limits."""
    run["sweep"] = {name: _swept(experiment, name, x) for name, x in run["sweep"].items()}
    for name, least in {"seed": 0, "seeds": 1, "eval_every": 1, "eval_episodes": 1}.items():
        if run[name] is not None:
            run[name] = whole_number(name, run[name], least)
    points = math.prod(map(len, run["sweep"].values()))
    if run["seed"] + run["seeds"] > 2**64:
        raise RunError("the last seed, `seed` plus `seeds` minus 1, must be below 2**64")
    if points > MAX_POINTS:
        raise RunError(f"a sweep may have at most {MAX_POINTS} combinations, got {points}")
    members = "`seeds`" if points == 1 else f"`seeds` times the {points} swept values"
    if run["seeds"] * points > MAX_MEMBERS:
        raise RunError(f"{members} must be at most {MAX_MEMBERS}")
    if run["seeds"] * points * experiment.config.num_envs > MAX_ENVS:
        raise RunError(f"{members} times `num_envs` must be at most {MAX_ENVS}")
    if run["eval_episodes"] > MAX_ENVS:
        raise RunError(f"`eval_episodes` must be at most {MAX_ENVS}, got {run['eval_episodes']}")
    return run


def whole_number(name: str, value: Any, least: int) -> int:
    """A count, which may be written as `1e5`, and may not be True."""
    if isinstance(value, bool):
        raise RunError(f"`{name}` must be a whole number, got {value}")
    is_whole = isinstance(value, float) and value.is_integer()
    return as_count(name, int(value) if is_whole else value, least=least)


def _swept(experiment: Experiment, name: str, values: Iterable[Any]) -> list[float]:
    hints = experiment.config.field_types()
    unions = {k: typing.get_args(x) for k, x in hints.items() if typing.get_origin(x) is not tuple}
    floats = [field for field, kinds in unions.items() if float in (hints[field], *kinds)]
    if name not in floats:
        raise RunError(
            f"{name} cannot be swept: it sets a shape or the program itself, which all the values "
            f"of a sweep share (choose from {', '.join(floats)})"
        )
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if len(values) > MAX_POINTS:
        raise RunError(f"a sweep may have at most {MAX_POINTS} combinations, got {len(values)}")
    if not values or any(x is None or callable(x) for x in values):
        raise RunError(f"the sweep over {name} needs a list of one or more numbers")
    for value in values:
        experiment.agent.Config(**experiment.fields | {name: value})  # Traced, it is not checked.
    values = [float(x) for x in values]
    if len(set(values)) < len(values):
        raise RunError(f"the sweep over {name} repeats a value: {values}")
    return values
