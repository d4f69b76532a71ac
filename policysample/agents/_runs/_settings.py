"""A run's settings as its files hold them, and the code that some of them name.

Only `from_caller` imports a module that is named. `from_file` knows the built-in names alone, so a
file never decides what code is imported.
"""

import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from policysample import envs, heads
from policysample._core.arguments import as_count
from policysample.agents import base, networks
from policysample.agents._runs._errors import SUITES, RunError, bad_input, suite_errors
from policysample.agents.policy import for_actions

MAX_ENVS, MAX_MEMBERS, MAX_POINTS = 65536, 1024, 64
# The settings that a caller gives by name, beside the agent, the environment and the `Config`.
OPTIONS = (
    *("seed", "seeds", "sweep", "init_from", "eval_every", "eval_episodes"),
    *("devices", "deterministic", "tensorboard", "cache", "checkpoint_seconds"),
)
HEADS = {name: x for name in heads.__all__ if inspect.ismodule(x := getattr(heads, name))}
NETWORK_FIELDS = ("network", "critic_network")
_SUITES = (*SUITES, "gymnasium")
_NETWORKS = {"mlp": networks.Mlp, "conv": networks.Conv, "gru": networks.Gru}
# A member that tells such an object from a function that makes one.
_MEMBERS = {"env": "step", "head": "from_output", **dict.fromkeys(NETWORK_FIELDS, "apply")}
_CODE = (*_MEMBERS, "optimizer", "learning_rate")
_ARGUMENTS_OF_TRAIN = (
    *("agent", "env", "config", "out", "steps", "resume", "overwrite", "progress", "callback"),
    *("eval_env", "on_evaluation"),
    *OPTIONS,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """JSON values, checked against their limits. Those in `OPTIONS` are arguments of `train`.

    A run trains one *member* for each *point* of its sweep and each seed.

    Attributes:
        config: the fields of the agent's `Config`.
        own: which of `agent`, the environments and those fields are the user's code, only named.
        eval_env: the environment of the evaluations, or None for `env`.
        eval_seed: decides the evaluations' episodes. None, before format 3, is each member's seed.
        default_head: the head that a `head` of None stands for, on this environment's actions.
        integer_statistics: False if the parameters were first trained before format 4, when
            `normalize_obs` left integers as they were.
    """

    agent: str
    env: str
    seed: int = 0
    seeds: int = 1
    sweep: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    init_from: str | None = None
    eval_env: str | None = None
    eval_seed: int | None = 0
    eval_every: int | None = None
    eval_episodes: int = 100
    devices: int = 1
    deterministic: bool = False
    tensorboard: bool = False
    cache: bool = True
    checkpoint_seconds: float = 30
    config: dict[str, Any]
    own: list[str]
    default_head: str | None = None
    integer_statistics: bool = True

    def __post_init__(self) -> None:
        counts = {"seed": 0, "seeds": 1, "eval_every": 1, "eval_episodes": 1, "devices": 1}
        for name, least in counts.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        for name in ("deterministic", "tensorboard", "cache"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if not self.checkpoint_seconds >= 0:
            raise RunError(f"checkpoint_seconds must be at least 0, got {self.checkpoint_seconds}")
        object.__setattr__(self, "checkpoint_seconds", float(self.checkpoint_seconds))
        if self.seed + self.seeds > 2**64:
            raise RunError("the last seed, `seed` plus `seeds` minus 1, must be below 2**64")
        if self.eval_episodes > MAX_ENVS:
            raise RunError(f"`eval_episodes` must be at most {MAX_ENVS}, got {self.eval_episodes}")
        if (points := math.prod(map(len, self.sweep.values()))) > MAX_POINTS:
            raise RunError(f"a sweep may have at most {MAX_POINTS} combinations, got {points}")

    def check_members(self, num_envs: int) -> None:
        """Refuse too many members, each of which has this many environments."""
        points = len(self.points)
        members = "`seeds`" if points == 1 else f"`seeds` times the {points} swept values"
        if self.seeds * points > MAX_MEMBERS:
            raise RunError(f"{members} must be at most {MAX_MEMBERS}")
        if self.seeds * points * num_envs > MAX_ENVS:
            raise RunError(f"{members} times `num_envs` must be at most {MAX_ENVS}")

    @functools.cached_property
    def points(self) -> list[dict[str, float]]:
        """Each combination of the swept values. Without a sweep there is one, which is empty."""
        combinations = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, x, strict=True)) for x in combinations]

    @functools.cached_property
    def members(self) -> list[dict[str, Any]]:
        """The seed and the swept values of each member, in the order of the mapped axis."""
        seeds = range(self.seed, self.seed + self.seeds)
        return [{"seed": seed, **point} for point in self.points for seed in seeds]

    @property
    def shape(self) -> tuple[int, ...]:
        """The axis over the members, which a run of one lacks."""
        return (len(self.members),) if len(self.members) > 1 else ()

    @property
    def title(self) -> str:
        """The run in words."""
        last = self.seed + self.seeds - 1
        seeds = f"seed {last}" if self.seeds == 1 else f"seeds {self.seed} to {last}"
        name = self.agent.upper() if self.agent in base.BUILT_IN else self.agent[:30]
        return f"{name} on {self.env[:60]}, {seeds}"

    def by_point(self, x: ArrayLike) -> np.ndarray:
        """An array with a leading axis of members, or of one member, as `[points, seeds, -1]`."""
        return np.reshape(x, (len(self.points), self.seeds, -1))


def whole_number(name: str, value: Any, least: int) -> int:
    """A count, which may be written as `1e5`, and may not be True."""
    if isinstance(value, bool):
        raise RunError(f"`{name}` must be a whole number, got {value}")
    is_whole = isinstance(value, float) and value.is_integer()
    return as_count(name, int(value) if is_whole else value, least=least)


def in_words(values: Mapping[str, Any]) -> str:
    """Such as `seed 0, gamma 0.9`."""
    return ", ".join(f"{name} {value}" for name, value in values.items())


class Setting(NamedTuple):
    """A value to use, the JSON value to store for it, and whether it is the user's own code."""

    value: Any
    stored: Any
    is_own: bool


@bad_input()
def find(agent: base.Agent | str) -> base.Agent:
    """Return an `agent` as a run looks it up, or raise `RunError` if it breaks the protocol.

    It is an `Agent`, a built-in one's name, a module's name, or `"module:name"`.

    Examples:
        >>> ps.agents.find("ppo") is ps.agents.ppo
        True
    """
    module: Any = agent
    if isinstance(agent, str):
        is_built_in, path = agent in base.BUILT_IN, f"{base.__package__}.{agent}"
        module = importlib.import_module(path) if is_built_in else _imported("agent", agent)
    members = ("Config", "init", "step", "act")
    if lacks := [name for name in members if not callable(getattr(module, name, None))]:
        raise RunError(f"the agent {name_of(agent)} lacks {' and '.join(lacks)}; see agents.Agent")
    config = module.Config
    is_dataclass = "__dataclass_fields__" in vars(config) or not inspect.get_annotations(config)
    if not (inspect.isclass(config) and issubclass(config, base.Config) and is_dataclass):
        raise RunError("an agent's Config must be a frozen dataclass that extends agents.Config")
    if taken := [x.name for x in dataclasses.fields(config) if x.name in _ARGUMENTS_OF_TRAIN]:
        raise RunError(f"an agent's Config may not have a field {taken[0]}, which is the run's")
    has_methods = "self" in inspect.signature(module.init).parameters and isinstance(module, type)
    return module() if has_methods else module


def name_of(agent: object) -> str:
    """An agent's name in files and messages."""
    name = agent if isinstance(agent, str) else getattr(agent, "__name__", type(agent).__name__)
    built_in = {f"{base.__package__}.{name}": name for name in base.BUILT_IN}
    # An object that is called `ppo` must not be stored as the built-in one.
    return built_in.get(name, f"own {name}" if name in base.BUILT_IN and name != agent else name)


def from_caller(field: str, value: Any, default: Any = None) -> Setting:
    """A setting as the caller gives it. A field whose default is text never names code."""
    is_code = (field in _CODE and not isinstance(default, str)) or callable(default)
    if is_code and isinstance(value, str):
        module, colon, _ = value.partition(":")
        if colon and not (field == "env" and module in (*_SUITES, "gym")):
            return Setting(_imported(field, value), value, True)
        if field == "env":
            with suite_errors(value):
                return Setting(envs.make(value), value, False)
        value = _look_up(field, value, HEADS if field == "head" else {})
    if field in NETWORK_FIELDS and isinstance(value, dict):
        value = from_file(field, value).value
    return from_value(field, value)


def from_file(field: str, stored: Any, default: Any = None) -> Setting:
    """A stored setting that is not the user's own code."""
    if field == "env":
        suite, colon, _ = stored.partition(":")
        if not (stored in envs.names() or (colon and suite in _SUITES)):
            raise missing_code(field, stored)
        return from_caller(field, stored)
    if field == "head" and isinstance(stored, str) and not isinstance(default, str):
        return Setting(_look_up(field, stored, HEADS), stored, False)
    if field in NETWORK_FIELDS and isinstance(stored, dict):
        return Setting(_network(field, **stored), stored, False)
    return Setting(_with_tuples(stored), stored, False)


def missing_code(field: str, stored: str) -> RunError:
    """The error for own code that the caller left out."""
    return RunError(
        f"the run used its own {field}, {stored}, and a file cannot import code; "
        f"name it again with `{field}`"
    )


def from_value(field: str, value: Any) -> Setting:
    """A setting with what to store: enough to make a built-in one again, or else its `repr`."""
    if isinstance(value, envs.Gymnasium) and type(value) is envs.Gymnasium and value.name:
        return Setting(value, value.name, False)
    is_adapter = isinstance(value, envs.Gymnax | envs.Pgx | envs.Brax | envs.Playground)
    names = [value.name] if is_adapter and value.name else envs.names()
    known = {name: envs.make(name) for name in names} if field == "env" else {}
    for name, built_in in (HEADS if field == "head" else known).items():
        if type(built_in) is type(value) and built_in == value:
            return Setting(value, name, False)
    kinds = {network: kind for kind, network in _NETWORKS.items() if field in NETWORK_FIELDS}
    plain = {"kind": kinds[type(value)], **vars(value)} if type(value) in kinds else value
    if _is_json(plain):
        return Setting(value, json.loads(json.dumps(plain, default=lambda x: x.item())), False)
    return Setting(value, stable_repr(value), True)


def stable_repr(value: object) -> str:
    """Its `repr`, without what differs between processes and machines."""
    # Files before format 4 name a `Conv` and an `Mlp` without their last fields.
    added = ", channels_first=None|, layer_norm=False"
    return re.sub(rf" at 0x[0-9a-fA-F]+| from '.*?'(?=>)|{added}", "", repr(value))


def default_head(env: envs.Env) -> str:
    """The name of the head that an agent takes for these actions."""
    head = for_actions(env.action_spec).head
    return getattr(head, "__name__", repr(head)).removeprefix(f"{heads.__name__}.")


def default_mlp(config: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    """What a `network` of None stands for beside these `fields`, as files hold it."""
    mlp = {"kind": "mlp", "activation": getattr(config, "mlp_activation", "tanh")}
    widths = fields.get("hidden_sizes", getattr(config, "hidden_sizes", None))
    return mlp if widths is None else mlp | {"hidden_sizes": widths}


def with_networks_spelled_out(
    request: dict[str, Any], earlier: Mapping[str, Any], config: type
) -> dict[str, Any]:
    """Turn a built-in network's name, or some of its fields, into the dict that files hold.

    What is not given stays as in the `earlier` run or the field's default, for the critic as in the
    actor's network, or else as in the agent's MLP. A given `hidden_sizes` applies to both.
    """
    sizes = {name: request[name] for name in request.keys() & {"hidden_sizes"}}
    default, spelled, actor = default_mlp(config, earlier), dict(request), None
    for field in NETWORK_FIELDS:
        if isinstance(first := getattr(config, field, ""), str):
            continue
        wanted, before = request.get(field, {}), earlier.get(field, from_value(field, first).stored)
        wanted = {"kind": wanted} if isinstance(wanted, str) and ":" not in wanted else wanted
        if type(wanted) is networks.Conv and wanted.channels_first is None:
            order = before.get("channels_first") if isinstance(before, dict) else None
            spelled[field] = dataclasses.replace(wanted, channels_first=order)
        if isinstance(wanted, dict) and (wanted or isinstance(before, dict)):
            bases = [x for x in (before, actor, default) if isinstance(x, dict)]
            kind = wanted.get("kind", bases[0]["kind"])
            fields = next((x for x in bases if x["kind"] == kind), {}) | sizes | wanted
            # None is the agent's own MLP.
            is_default = field == "network" and wanted == {"kind": "mlp"} and before is None
            spelled[field] = None if is_default else fields
        actor = from_value(field, spelled.get(field)).stored
    return spelled


def _network(field: str, /, kind: str | None = None, **options: Any) -> object:
    make = _look_up(field, kind, _NETWORKS)
    names = {name: [x.name for x in dataclasses.fields(net)] for name, net in _NETWORKS.items()}
    for option in (option for option in options if option not in names[str(kind)]):
        others = [name for name in names if option in names[name]]
        remedy = f"; for that, set {field}={others[0]}" if others else ""
        raise RunError(
            f"{field} is {kind}, which has no {option!r} "
            f"(choose from {', '.join(names[str(kind)])}){remedy}"
        )
    return make(**options)


def _is_json(x: object) -> bool:
    if type(x) in (tuple, list):
        return all(map(_is_json, x))  # type: ignore[call-overload]
    if type(x) is dict:
        return all(type(name) is str and _is_json(part) for name, part in x.items())
    return type(x) in (bool, int, float, str, type(None)) or isinstance(x, np.number | np.bool_)


def _with_tuples(x: Any) -> Any:
    return tuple(map(_with_tuples, x)) if isinstance(x, list) else x


def _look_up(field: str, name: Any, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise RunError(f"{field} must be {' or '.join([*known, 'module:name'])}, got {name!r}")
    return known[name]


def _imported(field: str, text: str) -> Any:
    """The object that `module:name` names, or that the class or function of that name makes."""
    path, colon, name = text.partition(":")
    module = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(part.isidentifier() for part in (*module.split("."), *[name] * len(colon))):
        raise RunError(f"{field} must be module:name, as in examples.tasks:Task, got {text!r}")
    # The folder stays on the path, since the module may import others while it is traced.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        code: Any = importlib.import_module(module)
        if colon and hasattr(code, "__path__") and not hasattr(code, name):
            importlib.import_module(f"{module}.{name}")
    except ModuleNotFoundError as error:
        choices = f" (choose from {', '.join(base.BUILT_IN)}, module:name)" * (field == "agent")
        raise RunError(
            f"{field} {text}: there is no module {error.name} in {os.getcwd()!r} or installed"
            + choices
        ) from error
    if colon and not hasattr(code, name):
        raise RunError(f"{field} {text}: {code!r} has no {name!r}")
    code = getattr(code, name) if colon else code
    if field not in _MEMBERS:
        return code
    makes = inspect.isclass(code) or (callable(code) and not hasattr(code, _MEMBERS[field]))
    return code() if makes else code
