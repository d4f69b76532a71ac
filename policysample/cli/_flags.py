"""The command's flags and their values. A wrong one gets one line that says what would be right."""

import argparse
import ast
import contextlib
import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn

import policysample
from policysample import envs, heads
from policysample.agents import Config, RunError, base, find, networks

MAX_ENVS = 65536
_HEADS = [name for name in heads.__all__ if inspect.ismodule(getattr(heads, name))]
_NETWORKS = ["mlp", "conv", "gru"]
_NETWORK_FIELDS = ("network", "critic_network")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"policysample: {' '.join(message.split())}\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="policysample", description=policysample.__doc__)
    parser.add_argument("--version", action="version", version=policysample.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="{train,eval,export}")
    flags = {"train": _add_train(commands), "eval": _add_eval(commands)}
    flags["export"] = _add_export(commands)
    options, unknown = parser.parse_known_args(argv)
    if unknown:
        choices = ", ".join(name for flag in flags[options.command] for name in flag.option_strings)
        parser.error(f"unknown argument {unknown[0]!r} (choose from {choices})")
    return options


def _add_train(commands: Any) -> list[argparse.Action]:
    description = "Train an agent, and write its checkpoint, metrics, curve and summary."
    train = commands.add_parser("train", help="train an agent", description=description)
    train.add_argument("agent", help=", ".join([*base.BUILT_IN, "or your own as module:name"]))
    others = "gymnasium:NAME, gymnax:NAME, pgx:NAME, brax:NAME[:BACKEND], playground:NAME[:IMPL], "
    others += "or your module:name"
    train.add_argument("env", help=", ".join([*envs.names(), others]))
    count = functools.partial(_add_count, train)
    switch = functools.partial(train.add_argument, action=argparse.BooleanOptionalAction)
    folder = functools.partial(train.add_argument, type=_folder, metavar="DIR")
    earlier_run = train.add_mutually_exclusive_group()
    steps, num_envs = (
        f"(default: {', '.join(f'{getattr(find(x).Config, name)} for {x}' for x in base.BUILT_IN)})"
        for name in ("total_steps", "num_envs")
    )
    return [
        count("--seed", 0, 2**64 - 1, "decides every random draw (default: 0)"),
        count("--seeds", 1, 1024, "train this many seeds at once, counting from --seed"),
        count("--steps", 1, base.MAX_STEPS, f"environment steps, rounded up to updates {steps}"),
        count("--num-envs", 1, MAX_ENVS, f"environments that run side by side {num_envs}"),
        *_add_parts(train),
        _add_pairs(train, "--set", "VALUE", "a field of the Config, such as hidden_sizes=256,256"),
        _add_pairs(train, "--sweep", "A,B,C", "values of a float field; several make a grid"),
        count("--eval-every", 1, base.MAX_STEPS, "evaluate after this many steps, again and again"),
        count("--eval-episodes", 1, MAX_ENVS, "in each evaluation (default: 100)"),
        train.add_argument("--eval-env", metavar="NAME", help="evaluate on this environment"),
        folder("--init-from", help="start from this run's parameters"),
        switch("--tensorboard", help="also log to TensorBoard"),
        count("--devices", 1, MAX_ENVS, "share the work among this many devices (default: 1)"),
        switch("--deterministic", help="have a GPU repeat a run exactly, at some cost in speed"),
        switch("--cache", help="keep the compiled programs in your cache folder (default: on)"),
        folder("--out", help="where the files go (default: a new folder under runs/)"),
        count("--checkpoint-seconds", 0, 10**9, "between checkpoints (default: 30)"),
        earlier_run.add_argument("--resume", action="store_true", help="go on from the checkpoint"),
        earlier_run.add_argument("--overwrite", action="store_true", help="replace a run in --out"),
    ]


def _add_eval(commands: Any) -> list[argparse.Action]:
    description = "Evaluate a run's last checkpoint, with greedy actions."
    command = commands.add_parser("eval", help="evaluate a saved run", description=description)
    watch = "save an episode as a .gif, or as .html for brax and .svg for pgx"
    many_or_one = command.add_mutually_exclusive_group()
    return [
        _add_count(many_or_one, "--episodes", 1, MAX_ENVS, "for each seed (default: the run's)"),
        command.add_argument("--eval-env", metavar="NAME", help="play on it (default: the run's)"),
        _add_count(command, "--seed", 0, 2**63, "decides the episodes (default: the run's)"),
        *_add_stored_run(command, "watch"),
        many_or_one.add_argument("--watch", metavar="FILE", help=watch),
    ]


def _add_export(commands: Any) -> list[argparse.Action]:
    description = "Write a run's greedy policy as one file, which runs without policysample."
    command = commands.add_parser(
        "export", help="export a saved run's policy", description=description
    )
    flags = _add_stored_run(command, "export")
    command.add_argument("file", metavar="FILE", help="a name that ends in .jax or .onnx")
    return flags


def _add_stored_run(command: Any, verb: str) -> list[argparse.Action]:
    """A run's folder, and the flags that say which of its policies to open, with what code."""
    command.add_argument("folder", type=_folder, metavar="DIR", help="the run's folder")
    count = functools.partial(_add_count, command)
    return [
        command.add_argument("--best", action="store_true", help="take the best of --eval-every"),
        command.add_argument("--agent", metavar="NAME", help="the run's own, as module:name"),
        _add_pairs(command, "--set", "CODE", "other code in the run's Config, as module:name"),
        command.add_argument("--env", metavar="NAME", help="the run's own, as module:name"),
        *_add_parts(command),
        count("--seed-index", 0, 1023, f"which of the seeds to {verb} (default: 0)"),
        count("--sweep-index", 0, 1023, f"which swept value to {verb} (default: 0)"),
    ]


def _add_parts(parser: Any) -> list[argparse.Action]:
    """The flags that take a built-in name or `module:name`."""

    def add(flag: str, names: list[str]) -> argparse.Action:
        choices = f"{', '.join(names)}, or your own as module:name"

        def convert(text: str) -> str:
            if text not in names and ":" not in text:
                raise argparse.ArgumentTypeError(f"must be {choices}, got {text!r}")
            return text

        return parser.add_argument(flag, type=convert, metavar="NAME", help=choices)

    return [add("--head", _HEADS), add("--network", _NETWORKS)]


def _add_count(parser: Any, flag: str, lowest: int, highest: int, text: str) -> argparse.Action:
    def convert(number: str) -> int:
        try:
            return whole_number(number, lowest, highest)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parser.add_argument(flag, type=convert, metavar="N", help=text)


def whole_number(text: str, lowest: int, highest: int) -> int:
    """Read a count as people type it, such as 1e6 or 1_000_000."""
    with contextlib.suppress(ArithmeticError):
        number = Decimal(text)  # A float would round a 64-bit seed.
        if lowest <= number <= highest and number == int(number):
            return int(number)
    raise ValueError(f"must be a whole number from {lowest} to {highest}, got {text!r}")


def _add_pairs(parser: Any, flag: str, value: str, text: str) -> argparse.Action:
    """A flag that takes `NAME=VALUE`, any number of times."""

    def convert(pair: str) -> tuple[str, str]:
        name, _, value = map(str.strip, pair.partition("="))
        if not value:
            raise argparse.ArgumentTypeError(f"must be NAME=VALUE, got {pair!r}")
        return name.replace("-", "_"), value

    options = {"action": "append", "default": [], "metavar": f"NAME={value}", "help": text}
    return parser.add_argument(flag, type=convert, **options)


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder, got ''")
    return Path(text)


def read_settings(
    agent: str, config: type[Config], settings: Sequence[tuple[str, str]]
) -> dict[str, Any]:
    """The value of each `--set`, read by the type of its field. The last one of a name wins."""
    code = [name for name in (*_NETWORK_FIELDS, "optimizer") if hasattr(config, name)]
    fields = {name: _types(hint) for name, hint in config.field_types().items() if name != "head"}
    fields |= {name: [str] for name in code}
    for network in (networks.Mlp, networks.Conv, networks.Gru):
        for field in (name for name in code if name in _NETWORK_FIELDS):
            fields |= {f"{field}.{x.name}": _types(x.type) for x in dataclasses.fields(network)}
    if unknown := [name for name, _ in settings if name not in fields]:
        choices = ", ".join(fields)
        raise RunError(f"--set: {agent} has no {unknown[0]!r} (choose from {choices})")
    values = {name: _value(name, fields[name], text) for name, text in settings}
    for name in [name for name in values if "." in name]:
        field, _, option = name.partition(".")
        chosen = values.get(field, {})
        if isinstance(chosen, str) and ":" in chosen:
            raise RunError(f"--set: {name} is for the built-in networks, and not for {chosen}")
        chosen = {"kind": chosen} if isinstance(chosen, str) else chosen
        values[field] = chosen | {option: values.pop(name)}
    return values


def read_sweep(sweeps: Sequence[tuple[str, str]]) -> dict[str, list[float]]:
    sweep = {}
    for name, text in sweeps:
        if name in sweep:
            raise RunError(f"--sweep: {name} is given twice; list all its values at once")
        try:
            sweep[name] = [float(value) for value in text.split(",")]
        except ValueError:
            raise RunError(
                f"--sweep: only a float field can be swept, over numbers with commas between "
                f"them, got {name}={text!r}"
            ) from None
    return sweep


def _types(hint: Any) -> list[Any]:
    """The readers of a field. What has none of its own is read as a literal, or as a name."""
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    kinds = typing.get_args(hint) if is_union else [hint]
    known = [kind for kind in kinds if kind in [*_READERS]]
    if not set(known) - {NoneType}:
        return [object]
    return known + [Callable] * any(typing.get_origin(kind) is Callable for kind in kinds)


def _value(name: str, types: list[Any], text: str) -> Any:
    for kind in types:
        with contextlib.suppress(ValueError, KeyError):
            return _READERS[kind][1](text)
    expected = " or ".join(_READERS[kind][0] for kind in types)
    raise RunError(f"--set: {name} must be {expected}, got {text!r}")


def _integer(text: str) -> int:
    return whole_number(text, -(2**63), 2**63 - 1)


def _integers(text: str) -> tuple[int, ...]:
    inside = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    parts = inside.strip().removesuffix(",").split(",") if inside else ()
    return tuple(whole_number(part, -(2**31), 2**31 - 1) for part in parts)


def _names(text: str) -> tuple[str, ...]:
    if text.lower() == "none":
        raise ValueError(text)
    return tuple(name.strip(" '\"") for name in text.strip("()[]").removesuffix(",").split(","))


def _triples(text: str) -> tuple[tuple[int, ...], ...]:
    numbers = iter(_integers(re.sub(r"[][()]", "", text)))
    return tuple(zip(numbers, numbers, numbers, strict=True))


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _code(text: str) -> str:
    if ":" not in text:
        raise ValueError(text)
    return text


_READERS: dict[Any, tuple[str, Callable[[str], Any]]] = {
    int: ("a whole number", _integer),
    float: ("a number", float),
    tuple[int, ...]: ("whole numbers below 2**31, with commas between them", _integers),
    tuple[tuple[int, int, int], ...]: ("channels,size,stride for each layer", _triples),
    tuple[str, ...]: ("names with commas between them", _names),
    str: ("a name", str),
    object: ("a value", _literal),
    Callable: ("module:name", _code),
    bool: ("True or False", lambda text: {"true": True, "false": False}[text.lower()]),
    NoneType: ("None", lambda text: {"none": None}[text.lower()]),
}
