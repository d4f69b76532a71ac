"""The `policysample` command: each subcommand as a call of `ps.agents`, and its result in words."""

import argparse
import atexit
import gc
import math
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from policysample import agents
from policysample.agents import RunError
from policysample.agents.checkpoint import CheckpointError
from policysample.cli._flags import parse, read_settings, read_sweep

__all__ = ["main"]

# A `RunError` names the arguments of the Python calls, in backticks.
_ARGUMENTS = (
    "out resume overwrite seed seeds num_envs devices agent env head network seed_index "
    "sweep_index best eval_every eval_episodes episodes init_from"
)
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in _ARGUMENTS.split()}
_FLAGS |= {name: f"--set {name}=NAME" for name in ("critic_network", "optimizer", "learning_rate")}
_FLAGS |= {"total_steps": "--steps"}


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status of the command with the arguments `argv`, or with None `sys.argv`'s.

    That is 0 on success, 1 after an error, and 128 plus the signal's number after an interrupt. A
    wrong flag raises `SystemExit` with status 2, and `--help` or `--version` with 0.
    """
    if argv is None:
        _collect_less()
    try:
        options = parse(argv)
        {"train": _train, "eval": _evaluate, "export": _export}[options.command](options)
    except RunError as error:
        return _fail(re.sub(r"`(\w+)`", lambda word: _FLAGS.get(word[1], word[0]), str(error)))
    except (ModuleNotFoundError, CheckpointError, jax.errors.JaxRuntimeError) as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{str(error.filename)!r}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt as error:
        number = error.args[0] if error.args else signal.SIGINT
        return _fail("interrupted; --resume goes on from a run's checkpoint", status=128 + number)
    return 0


def _collect_less() -> None:
    """In a process of its own, spare the collector a second of walking JAX's long-lived objects."""
    gc.freeze()
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _fail(message: str, status: int = 1) -> int:
    print(f"policysample: {' '.join(message.splitlines())}", file=sys.stderr)
    return status


def _train(options: argparse.Namespace) -> None:
    config_type = agents.find(options.agent).Config
    network = [("network", options.network)] if options.network else []
    settings = read_settings(options.agent, config_type, [*options.set, *network])
    settings |= _options(options, "num_envs", "head", "seed", "seeds")
    settings |= {} if options.steps is None else {"total_steps": options.steps}
    flags = _options(options, "out", "resume", "overwrite", "checkpoint_seconds", "tensorboard")
    flags |= _options(options, "cache", "devices", "deterministic", "init_from")
    flags |= _options(options, "eval_every", "eval_episodes", "eval_env")
    sweep = read_sweep(options.sweep) or None
    run = agents.train(options.agent, options.env, sweep=sweep, **flags, **settings)
    print(f"{_report(run.summary)}; see {run.folder}")


def _evaluate(options: argparse.Namespace) -> None:
    shared = _options(options, "seed", "eval_env") | _stored_run(options)
    member = _options(options, "seed_index", "sweep_index")
    if member and not options.watch:
        raise RunError(f"`{min(member)}` needs --watch; without it, all are evaluated")
    if options.watch:
        total = agents.watch(options.folder, options.watch, **member, **shared)
        print(f"return {total:.2f} in one greedy episode of up to 1000 steps; see {options.watch}")
        return
    summary = agents.evaluate(options.folder, **_options(options, "episodes"), **shared)
    when = "at its best in" if options.best else "after"
    print(f"{_report(summary)}; {summary['title']}, {when} {summary['steps']} steps")
    if options.best and options.seed is None:
        print("these episodes chose it, and flatter it; --seed 1 plays others", file=sys.stderr)


def _export(options: argparse.Namespace) -> None:
    member = _options(options, "seed_index", "sweep_index")
    policy = agents.load(options.folder, **member, **_stored_run(options))
    policy.export(options.file)
    print(f"exported the greedy policy, and checked it against act; see {options.file}")


def _stored_run(options: argparse.Namespace) -> dict[str, Any]:
    return _options(options, "best", "agent", "env", "head", "network") | dict(options.set)


def _options(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: x for name in names if (x := getattr(options, name)) is not None}


def _report(summary: dict[str, Any]) -> str:
    episodes = f"over {summary['eval_episodes']} greedy episodes"
    if not summary["sweep"]:
        return f"eval_return {_result(summary)} {episodes}"
    rows = [[*summary["sweep"], "eval_return"]]
    for result in summary["sweep_results"]:
        rows += [[*(str(result[name]) for name in summary["sweep"]), _result(result)]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([*lines, f"each {episodes}"])


def _result(result: dict[str, Any]) -> str:
    returns = [x for x in result["eval_returns"] if not math.isnan(x)]
    if not returns:
        return "diverged"
    # Enough digits for rewards in any units.
    digits = max(2, 2 - math.floor(math.log10(min(max(map(abs, returns)) or 1, 1))))
    error = result["eval_stderr"]
    notes = [f"standard error {_rounded(error)}"] if error > 0 else []
    if len(returns) > 1:
        notes.append(f"seeds from {min(returns):.{digits}f} to {max(returns):.{digits}f}")
        # The seeds play the same episodes, so their spread leaves out the episodes' error.
        if (shared := max(x for x in [*result["eval_stderrs"], 0] if x >= 0)) > error:
            notes.append(f"the episodes that they share add an error of {_rounded(shared)}")
    if cut := result["eval_cut"]:
        notes.append(f"{cut} episodes were cut")
    if diverged := len(result["eval_returns"]) - len(returns):
        notes.append(f"without {diverged} that diverged")
    return f"{result['eval_return']:.{digits}f}" + f" ({'; '.join(notes)})" * bool(notes)


def _rounded(x: float) -> str:
    return np.format_float_positional(x, 3, fractional=False, trim="-")
