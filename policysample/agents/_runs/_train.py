"""Train an agent into a folder."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import policysample
from policysample._core.arguments import as_count
from policysample.agents._runs import (
    _evaluate,
    _folder,
    _monitors,
    _names,
    _plan,
    _programs,
    _progress,
)
from policysample.agents._runs._errors import RunError, bad_input, require_extra
from policysample.agents._runs._experiment import AGENTS, Experiment
from policysample.agents._runs._progress import Progress
from policysample.agents._runs._signals import StopSignals
from policysample.envs import Env


class Run(NamedTuple):
    """A finished run. With several seeds or a sweep, each array has a leading axis over them.

    Attributes:
        folder: the folder that holds the run's files.
        state: the agent's final `State`.
        metrics: the agent's `Metrics`, as NumPy arrays whose last axis is over the updates.
        summary: what `summary.json` holds, such as `eval_return`.
    """

    folder: Path
    state: Any
    metrics: Any
    summary: dict[str, Any]


def train(
    agent: str,
    env: Env | str,
    config: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_seconds: float = 30,
    devices: int = 1,
    deterministic: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
    callback: Callable[[Any], object] | None = None,
    **settings: Any,
) -> Run:
    """Train and evaluate an agent, and write its checkpoint, metrics, curve and summary.

    This is what `policysample train` does, and it needs the `train` extra. However the run ends,
    its last good update is saved. Unlike `ppo.train`, it cannot be put under `jit`.

    Args:
        agent: `"ppo"` or `"sac"`.
        env: an environment, a name that `ps.envs.make` takes, or `"module:name"`.
        config: the agent's `Config`. None takes the defaults, with the environment's preset.
        out: the run's folder. None makes a new one under `runs/`.
        seed: decides every random draw. The default is 0.
        seeds: how many consecutive seeds to train at once. The default is 1.
        sweep: values for float fields, as in `{"learning_rate": [1e-4, 1e-3]}`. Every combination
            is trained with every seed, under one `vmap`.
        resume: go on from the folder's checkpoint, if it has one. Settings that are not given are
            read from it, except for your own code, which must be given again.
        overwrite: replace the run that the folder holds.
        checkpoint_seconds: the time between checkpoints. 0 saves after every update.
        devices: the number of devices that share PPO's work.
        deterministic: have a GPU repeat a run exactly, at some cost in speed.
        tensorboard: also log the metrics to TensorBoard. It needs the `tensorboard` extra.
        progress: show a progress bar.
        callback: called after each update with its `Metrics`, as NumPy scalars, or as arrays over
            the seeds and swept values. An exception that it raises stops the run, which is saved.
        **settings: fields of the `Config`, such as `total_steps=100_000`. A head or a network may
            also be given by name, as `"module:name"`, or like `{"kind": "gru", "size": 32}`.

    Returns:
        The finished `Run`.

    Raises:
        RunError: if a setting is wrong, the folder is in use or holds a run, or the run diverges.

    Examples:
        >>> run = ps.agents.train("ppo", "CartPole-v1", out="runs/first")  # doctest: +SKIP
        >>> run.summary["eval_return"]  # doctest: +SKIP
        500.0
    """
    require_extra("train", "filelock", "matplotlib", "safetensors", "tqdm")
    if tensorboard:
        require_extra("tensorboard", "tensorboardX")
    _check(agent, config, sweep, devices, checkpoint_seconds, callback)
    if resume and overwrite:
        raise RunError("pass `resume` or `overwrite`, but not both")
    if both := sorted(settings.keys() & (sweep or {})):
        raise RunError(f"{both[0]} is both set and swept")
    run = {"seed": seed, "seeds": seeds, "sweep": sweep}
    given = {"env": env, **(vars(config) if config else {}), **settings}
    given |= {name: value for name, value in run.items() if value is not None}
    place = None if out is None else Path(out).expanduser()

    with StopSignals() as signals, _folder.locked(place, _name(agent, given), resume) as folder:
        path = folder / _folder.CHECKPOINT
        resumes = resume and _folder.can_resume(folder)
        saved, done = _progress.describe(path) if resumes else (None, 0)
        experiment = signals.interruptible(_planned, agent, given, saved, done)
        if not (resumes or overwrite):
            _folder.require_free(folder)

        started, inputs = time.perf_counter(), experiment.inputs(0)
        state, step, evaluate = signals.interruptible(
            _programs.compile_all, experiment, devices, deterministic
        )
        if resumes:
            so_far = _progress.load(path, state, step.out_info[1][0])
        else:
            # Only now, so that a run that cannot start replaces nothing.
            so_far = Progress(state, 0, [])
            with bad_input():  # The state may have a dtype that no checkpoint can hold.
                _folder.start(folder, lambda path: _progress.save(path, experiment, so_far))
            if resume:
                print(f"{folder} held no checkpoint, so the run starts afresh", file=sys.stderr)
        del state

        def update(state: Any) -> tuple[Any, Any]:
            state, report = step(inputs, state)
            return state, jax.device_get(report)

        ready = time.perf_counter()
        with contextlib.ExitStack() as stack:
            monitors = [_monitors.progress_bar(experiment, done)] if progress else []
            if tensorboard:
                monitors.append(_monitors.tensorboard(folder, experiment, so_far.log))
            listeners: list[Any] = [stack.enter_context(monitor) for monitor in monitors]
            if callback is not None:
                listeners.append(functools.partial(signals.interruptible, callback))
            stoppable = functools.partial(signals.interruptible, update)
            so_far = _advance(folder, experiment, so_far, stoppable, checkpoint_seconds, listeners)
        returns = signals.interruptible(
            lambda: jax.device_get(evaluate(experiment.inputs(1), so_far.state))
        )
        summary = {
            **_evaluate.summarize(experiment, so_far.updates, returns),
            "resumed_at_step": experiment.config.steps_after(done) if resumes else None,
            "compile_seconds": round(ready - started, 3),
            "run_seconds": round(time.perf_counter() - ready, 3),
            "device": jax.devices()[0].device_kind,
            "devices": int(devices),
            "deterministic": bool(deterministic),
            "versions": _versions(),
        }
        _folder.write_summary(folder, summary)
    metrics = experiment.module.Metrics(*(x.T for x in so_far.columns().values()))
    return Run(folder, so_far.state, metrics, summary)


@bad_input()
def _check(
    agent: str, config: Any, sweep: Any, devices: int, seconds: float, callback: Any
) -> None:
    if agent not in AGENTS:
        raise RunError(f"agent must be {' or '.join(map(repr, AGENTS))}, got {agent!r}")
    if not isinstance(config, AGENTS[agent].Config | None):
        raise RunError(f"config must be a {agent}.Config, got {config!r}")
    if not isinstance(sweep, Mapping | None):
        raise RunError(f"sweep must be a dict from a field's name to its values, got {sweep!r}")
    as_count("devices", devices, least=1)
    if not seconds >= 0:
        raise RunError(f"checkpoint_seconds must be at least 0, got {seconds}")
    if not (callback is None or callable(callback)):
        raise RunError(f"callback must be a function, got {callback!r}")


def _name(agent: str, given: Mapping[str, Any]) -> str:
    """The name of the default folder."""
    env = given["env"]
    if not isinstance(env, str):
        stored = _names.describe("env", env)
        env = type(env).__name__ if _names.is_own("env", stored) else stored
    return re.sub(r"[^\w.-]", "-", f"{agent}-{env}-seed{given.get('seed', 0)}")


def _planned(agent: str, given: dict[str, Any], saved: Any, done: int) -> Experiment:
    if saved and saved["agent"] != agent:
        raise RunError(f"the checkpoint is of {saved['agent']} on {saved['env']}")
    experiment = _plan.plan(agent, given, saved)
    if saved:
        _plan.require_same(saved, experiment)
    if done > experiment.config.updates:
        step = experiment.config.steps_after(done)
        raise RunError(f"the checkpoint is at step {step}, beyond `total_steps`")
    return experiment


def _advance(
    folder: Path,
    experiment: Experiment,
    progress: Progress,
    step: Callable[[Any], Any],
    seconds: float,
    listeners: Sequence[Callable[[Any], object]],
) -> Progress:
    """Run the remaining updates. However that ends, the last good state is saved and plotted."""
    path, saved_at = folder / _folder.CHECKPOINT, time.monotonic()
    fields = experiment.module.Metrics._fields
    try:
        with _folder.metrics_writer(folder, fields, experiment.members, progress.log) as write:
            while progress.updates < experiment.config.updates:
                state, (metrics, flags) = step(progress.state)
                write(metrics)
                _programs.require_finite(experiment, progress.updates, flags)
                progress = progress.advanced(state, metrics)
                if time.monotonic() - saved_at >= seconds:
                    _progress.save(path, experiment, progress)
                    saved_at = time.monotonic()
                for listener in listeners:
                    listener(metrics)
    finally:
        _progress.save(path, experiment, progress)
        if columns := progress.columns():
            _folder.write_curve(folder, experiment, columns["steps"].T, columns["episode_return"].T)
    return progress


def _versions() -> dict[str, str]:
    packages = ("jax", "jaxlib", "optax", "numpy")
    return {
        "policysample": policysample.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }
