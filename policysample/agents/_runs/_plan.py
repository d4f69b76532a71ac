"""Make an `Experiment` from a caller's arguments, a stored run, or both."""

import dataclasses
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from policysample import envs
from policysample._core.arguments import as_count
from policysample.agents._runs import _names
from policysample.agents._runs._errors import RunError, bad_input
from policysample.agents._runs._experiment import AGENTS, Experiment
from policysample.agents._runs._presets import PRESETS

MAX_ENVS, MAX_MEMBERS, MAX_POINTS = 65536, 1024, 64


@bad_input()
def plan(agent: str, given: Mapping[str, Any], saved: Mapping[str, Any] | None) -> Experiment:
    """`given` may hold `env`, `seed`, `seeds`, `sweep` and the fields of the agent's `Config`.

    What it leaves out comes from the saved run if there is one, or else from the presets.
    """
    defaults, given = vars(AGENTS[agent].Config()), dict(given)
    run: dict[str, Any] = {"seed": 0, "seeds": 1, "sweep": {}}
    run = {name: given.pop(name, (saved or {}).get(name, x)) for name, x in run.items()}
    earlier = {"env": saved["env"], **saved["config"]} if saved else {}
    if unknown := sorted({*given, *earlier, *run["sweep"]} - {"env", *defaults}):
        choices = f"choose from {', '.join(defaults)}"
        remedy = "upgrade policysample to open this run" if unknown[0] in earlier else choices
        raise RunError(f"{agent} has no {unknown[0]!r} ({remedy})")
    if "env" in given:
        env_name, env = _names.from_caller("env", given.pop("env"))
    else:
        env_name, env = earlier["env"], _names.from_file("env", earlier["env"])
    envs.check(env)
    preset = {} if saved else PRESETS.get((agent, env_name), {})
    given = preset | _names.with_networks_spelled_out(given, earlier or preset)
    settings = {
        name: (earlier[name], _names.from_file(name, earlier[name]))
        if name in earlier and name not in given
        else _names.from_caller(name, given.get(name, default))
        for name, default in defaults.items()
    }

    config = AGENTS[agent].Config(**{name: value for name, (_, value) in settings.items()})
    sweep = {name: _swept(config, name, values) for name, values in run["sweep"].items()}
    seed, seeds = as_count("seed", run["seed"]), as_count("seeds", run["seeds"], least=1)
    _check_size(seed, seeds, math.prod(map(len, sweep.values())), config.num_envs)
    stored = {"agent": agent, "env": env_name, "seed": seed, "seeds": seeds, "sweep": sweep}
    stored["config"] = {name: described for name, (described, _) in settings.items()}
    # A sweep of one value is not mapped, so the config must hold it.
    config = dataclasses.replace(config, **{name: values[0] for name, values in sweep.items()})
    experiment = Experiment(agent, env, config, seed, seeds, sweep, stored)
    _check_head(experiment)
    return experiment


def require_same(saved: Mapping[str, Any], wanted: Experiment) -> None:
    """Only the length of a run may change when it is resumed."""
    if saved["env"] != wanted.stored["env"]:
        raise RunError(f"the checkpoint is of {saved['agent']} on {saved['env']}")
    defaults = {k: _names.describe(k, x) for k, x in vars(wanted.module.Config()).items()}
    default_head = _names.describe("head", _policy(wanted, None).head)

    def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
        config = defaults | stored["config"]
        run = {name: stored[name] for name in ("seed", "seeds")}
        run["sweep"] = list(stored.get("sweep", {}).items())
        return run | config | {"head": config["head"] or default_head, "total_steps": None}

    before, now = settings(saved), settings(wanted.stored)
    for name in before:
        if before[name] != now[name]:
            raise RunError(
                f"the checkpoint has {name} {before[name]}, and cannot go on with {now[name]}"
            )


def _swept(config: Any, name: str, values: Iterable[float]) -> list[float]:
    hints = typing.get_type_hints(type(config))
    floats = [field for field, hint in hints.items() if float in (hint, *typing.get_args(hint))]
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
        dataclasses.replace(config, **{name: value})  # Once traced, it cannot be checked.
    values = [float(x) for x in values]
    if len(set(values)) < len(values):
        raise RunError(f"the sweep over {name} repeats a value: {values}")
    return values


def _check_size(seed: int, seeds: int, points: int, num_envs: int) -> None:
    if seed + seeds > 2**64:
        raise RunError("the last seed, `seed` plus `seeds` minus 1, must be below 2**64")
    if points > MAX_POINTS:
        raise RunError(f"a sweep may have at most {MAX_POINTS} combinations, got {points}")
    members = "`seeds`" if points == 1 else f"`seeds` times the {points} swept values"
    if seeds * points > MAX_MEMBERS:
        raise RunError(f"{members} must be at most {MAX_MEMBERS}")
    if seeds * points * num_envs > MAX_ENVS:
        raise RunError(f"{members} times `num_envs` must be at most {MAX_ENVS}")


def _policy(experiment: Experiment, head: Any) -> Any:
    config = dataclasses.replace(experiment.config, head=head)
    return experiment.module.make_policy(experiment.env, config)


def _check_head(experiment: Experiment) -> None:
    """A built-in head that does not fit gets the list of those that do."""

    def fits(head: Any) -> bool:
        try:
            _policy(experiment, head)
        except ValueError:
            return False
        return True

    name = experiment.stored["config"]["head"]
    _policy(experiment, None if name in _names.HEADS else experiment.config.head)
    if name in _names.HEADS and not fits(experiment.config.head):
        choices = ", ".join(name for name, head in _names.HEADS.items() if fits(head))
        raise RunError(
            f"the head {name} does not fit {experiment.agent} on {experiment.stored['env']} "
            f"(choose from {choices})"
        )
