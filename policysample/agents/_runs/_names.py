"""Settings that may be code, such as an environment or a network, and how a file records them.

Only `from_caller` imports a module that is named. `from_file` knows the built-in names alone, so a
file never decides what code is imported.
"""

import contextlib
import importlib
import inspect
import json
import os
import re
import sys
from typing import Any

import jax
import numpy as np

from policysample import envs, heads
from policysample.agents import networks
from policysample.agents._runs._errors import SUITES, RunError, suite_errors

HEADS = {name: x for name in heads.__all__ if inspect.ismodule(x := getattr(heads, name))}
_NETWORKS = {"mlp": networks.Mlp, "conv": networks.Conv, "gru": networks.Gru}
# A member that tells such an object from a function that makes one.
_MEMBERS = {"env": "step", "head": "from_output", "network": "apply", "critic_network": "apply"}
_CODE = (*_MEMBERS, "optimizer", "learning_rate")


def from_caller(field: str, given: Any) -> tuple[Any, Any]:
    """The JSON value to store for a setting, and the value to use."""
    if isinstance(given, str) and field in _CODE:
        module, colon, _ = given.partition(":")
        if colon and not (field == "env" and module in (*SUITES, "gym", "gymnasium")):
            return given, _imported(field, given)
        if field == "env":
            with suite_errors(given):
                return given, envs.make(given)
        given = _look_up(field, given, HEADS if field == "head" else {})
    if isinstance(given, dict) and field.endswith("network"):
        options = {name: x for name, x in given.items() if name != "kind"}
        given = _look_up(field, given.get("kind"), _NETWORKS)(**options)
    return describe(field, given), given


def from_file(field: str, stored: Any) -> Any:
    """The value to use for a stored setting, unless it was the user's own code."""
    if is_own(field, stored):
        raise RunError(
            f"the run used its own {field}, {stored}, and a file cannot import code; "
            f"name it again with `{field}`"
        )
    return from_caller(field, stored)[1]


def with_networks_spelled_out(given: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Turn a built-in network's name, or some of its fields, into the dict that files hold.

    A given `hidden_sizes` applies to it. Its other fields are those of the `earlier` one, from a
    checkpoint or a preset, if that is of the same kind.
    """
    sizes = {name: given[name] for name in given.keys() & {"hidden_sizes"}}
    spelled = dict(given)
    for field in ("network", "critic_network"):
        wanted, base = given.get(field, {}), describe(field, earlier.get(field))
        wanted = {"kind": wanted} if isinstance(wanted, str) and ":" not in wanted else wanted
        base = base if isinstance(base, dict) else {}
        if not isinstance(wanted, dict) or not (wanted or base):
            continue
        kind = wanted.get("kind", base.get("kind", "mlp"))
        base = base if base.get("kind") == kind else {}
        # The agent's default is its own MLP, with the activation that suits it.
        is_default = field == "network" and wanted == {"kind": "mlp"} and not base
        spelled[field] = None if is_default else {"kind": kind} | base | sizes | wanted
    return spelled


def is_own(field: str, stored: Any) -> bool:
    """Whether a stored setting stands for the user's own code."""
    if not isinstance(stored, str):
        return False
    if field == "env":
        suite, colon, _ = stored.partition(":")
        return not (stored in envs.names() or (colon and suite in SUITES))
    return not (field == "head" and stored in HEADS)


def describe(field: str, value: Any) -> Any:
    """A JSON value: enough to make a built-in thing again, and to recognize anything else."""
    is_adapter = isinstance(value, envs.Gymnax | envs.Pgx | envs.Brax)
    names = [value.name] if is_adapter and value.name else envs.names()
    known = {name: envs.make(name) for name in names} if field == "env" else HEADS
    for name, built_in in known.items():
        if type(built_in) is type(value) and built_in == value:
            return name
    kinds = {network: kind for kind, network in _NETWORKS.items()}
    plain = {"kind": kinds[type(value)], **vars(value)} if type(value) in kinds else value
    if field not in _MEMBERS or isinstance(plain, dict | None):
        with contextlib.suppress(TypeError):
            return json.loads(json.dumps(plain, default=_number))
    # Without what differs between processes and machines.
    return re.sub(r" at 0x[0-9a-fA-F]+| from '.*?'(?=>)", "", repr(value))


def _number(x: Any) -> Any:
    if not isinstance(x, np.generic | np.ndarray | jax.Array):
        raise TypeError
    return x.tolist()


def _look_up(field: str, name: Any, known: dict[str, Any]) -> Any:
    if name not in known:
        raise RunError(f"{field} must be {' or '.join([*known, 'module:name'])}, got {name!r}")
    return known[name]


def _imported(field: str, text: str) -> Any:
    """The object that `module:name` names, or that the class or function of that name makes."""
    path, _, name = text.partition(":")
    module = path.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise RunError(f"{field} must be module:name, as in examples.tasks:Task, got {text!r}")
    # It stays, since the module may import its neighbours as late as it is traced.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RunError(
            f"{field} {text}: there is no module {error.name} in {os.getcwd()!r} or installed"
        ) from error
    if not hasattr(found, name):
        raise RunError(f"{field} {text}: {found!r} has no {name!r}")
    found = getattr(found, name)
    if field not in _MEMBERS:
        return found
    makes = inspect.isclass(found) or (callable(found) and not hasattr(found, _MEMBERS[field]))
    return found() if makes else found
