"""Train an agent into a folder."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import policysample
from policysample._core.signals import StopSignals
from policysample._core.types import PyTree
from policysample._kernels.host import own_errors
from policysample.agents import base
from policysample.agents._runs import (
    _cache,
    _experiment,
    _folder,
    _load,
    _probes,
    _reports,
    _settings,
)
from policysample.agents._runs._errors import RunError, bad_input, require_extra, suite_errors
from policysample.agents._runs._experiment import whole_number
from policysample.agents._runs._programs import Programs
from policysample.agents._runs._record import CHECKPOINT, Record
from policysample.envs import Env, Gymnasium

_Values = dict[str, Any]


class Run(NamedTuple):
    """A finished run. With several seeds or a sweep, each array has a leading axis over them.

    Attributes:
        folder: the folder that holds the run's files.
        state: the agent's final state.
        metrics: the agent's metrics, as NumPy arrays whose last axis is over the updates.
        summary: what `summary.json` holds, such as `eval_return`.
    """

    folder: Path
    state: PyTree
    metrics: PyTree
    summary: dict[str, Any]

    def __repr__(self) -> str:
        results = {name: self.summary[name] for name in ("title", "steps", "eval_return")}
        return f"Run(folder={str(self.folder)!r}, state=..., metrics=..., summary={results} | ...)"


def train(
    agent: base.Agent | str,
    env: Env | str,
    config: base.Config | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    init_from: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_seconds: float = 30,
    devices: int = 1,
    deterministic: bool = False,
    cache: bool = True,
    tensorboard: bool = False,
    progress: bool = True,
    callback: Callable[[PyTree], object] | None = None,
    **settings: Any,
) -> Run:
    """Train and evaluate an agent, and write its checkpoint, metrics, curve and summary.

    This is what `policysample train` does, and it needs the `train` extra. However the run ends,
    its last good update is saved. Unlike `ppo.train`, it cannot be put under `jit`.

    Args:
        agent: `"ppo"`, `"sac"`, `"dqn"`, your own `Agent`, or `"module:name"` of one.
        env: an environment, a name that `ps.envs.make` takes, or `"module:name"`.
        config: the agent's `Config`. None takes the defaults, with the environment's preset.
        out: the run's folder. None makes a new one under `runs/`.
        steps: the length of the run, which is the `Config`'s `total_steps`.
        seed: decides every random draw. The default is 0.
        seeds: how many consecutive seeds to train at once. The default is 1.
        sweep: values for float fields, as in `{"learning_rate": [1e-4, 1e-3]}`. Every combination
            is trained with every seed, under one `vmap`.
        eval_every: the number of steps between evaluations during training, or None for none.
        eval_episodes: the number of episodes in an evaluation. The default is 100.
        init_from: the folder of another run, from whose last parameters this one starts.
        resume: go on from the folder's checkpoint, if it has one. Settings that are not given are
            read from it, except for your own code, which must be given again.
        overwrite: replace the run that the folder holds.
        checkpoint_seconds: the time between checkpoints. 0 saves after every update.
        devices: the number of devices that share the work of an agent that takes `mesh=`.
        deterministic: have a GPU repeat a run exactly, at some cost in speed.
        cache: keep the compiled programs in your cache folder, unless JAX has a cache set already.
        tensorboard: also log the metrics to TensorBoard. It needs the `tensorboard` extra.
        progress: show a progress bar.
        callback: called after each update with its metrics, as NumPy scalars, or as arrays over
            the seeds and swept values. An exception that it raises stops the run, which is saved.
        **settings: fields of the `Config`, such as `total_steps=100_000`. A head or a network may
            also be given by name, as `"module:name"`, or like `{"kind": "gru", "size": 32}`.

    Returns:
        The finished `Run`.

    Raises:
        RunError: if a setting is wrong, the folder is in use or holds a run, or every seed and
            swept value diverges.
    """
    require_extra("train", "filelock", "matplotlib", "platformdirs", "safetensors", "tqdm")
    if tensorboard:
        require_extra("tensorboard", "tensorboardX")
    run: _Values = {"total_steps": steps, "seed": seed, "seeds": seeds, "sweep": sweep}
    run |= {"eval_every": eval_every, "eval_episodes": eval_episodes, "init_from": init_from}
    with bad_input():
        given = _given(agent, env, config, settings, run)
        compiling = {"devices": whole_number("devices", devices, 1)}
        compiling["deterministic"] = bool(deterministic)
        place = None if out is None else Path(out).expanduser()
        if not checkpoint_seconds >= 0:
            raise RunError(f"checkpoint_seconds must be at least 0, got {checkpoint_seconds}")
    if not (callback is None or callable(callback)):
        raise RunError(f"callback must be a function, got {callback!r}")
    if resume and overwrite:
        raise RunError("pass `resume` or `overwrite`, but not both")

    with StopSignals() as signals, own_errors(), contextlib.ExitStack() as stack:
        folder = stack.enter_context(_folder.locked(place, _folder.name(given), resume))
        started, stoppable = time.perf_counter(), signals.interruptible
        earlier = _folder.earlier_run(folder, resume=resume, overwrite=overwrite)
        programs, record = stoppable(_prepare, folder, given, earlier, resume, compiling, cache)
        experiment, done, ready = record.experiment, len(record.metrics), time.perf_counter()
        if isinstance(experiment.env, Gymnasium):
            stack.callback(experiment.env.close)
        if not (resumes := bool(resume and earlier)):
            if resume:
                print(f"{folder} held no checkpoint, so the run starts afresh", file=sys.stderr)
            # A new run replaces nothing until it has a finite update of its own to show.
            record.advance(programs, stoppable)
            with bad_input():  # The state may have a dtype that no checkpoint can hold.
                _folder.start(folder, record.save, earlier)
        with _reports.following(folder, record, programs.names, progress, tensorboard) as report:
            saved_at = time.monotonic()
            for update in range(done, experiment.config.updates):
                if update == len(record.metrics):
                    report(*record.advance(programs, stoppable))
                if time.monotonic() - saved_at >= checkpoint_seconds:
                    record.save(folder / CHECKPOINT)
                    saved_at = time.monotonic()
                if callback is not None:
                    stoppable(callback, base.as_metrics(programs.kind, record.metrics[update]))
        returns = stoppable(programs.evaluate, record.state.params)
        summary = {
            **_reports.summarize(experiment, len(record.metrics), returns, record.diverged),
            "resumed_at_step": experiment.config.steps_after(done) if resumes else None,
            "compile_seconds": round(ready - started, 3),
            "run_seconds": round(time.perf_counter() - ready, 3),
            "device": jax.devices()[0].device_kind,
            **compiling,
            "versions": _versions(),
        }
        _reports.write_summary(folder, summary)
    metrics = {name: x.T for name, x in record.metrics.columns.items()}
    return Run(folder, record.state, base.as_metrics(programs.kind, metrics), summary)


def _given(
    agent: base.Agent | str, env: Env | str, config: Any, settings: _Values, run: _Values
) -> _Values:
    """All that the caller has said of the experiment, by name."""
    run = {name: x for name, x in run.items() if x is not None}
    if not isinstance(config, _settings.find(agent).Config | None):
        raise RunError(f"config must be a {_settings.name_of(agent)}.Config, got {config!r}")
    if not isinstance(sweep := run.get("sweep", {}), Mapping):
        raise RunError(f"sweep must be a dict from a field's name to its values, got {sweep!r}")
    if both := sorted(settings.keys() & {*sweep, *run}):
        raise RunError(f"{both[0]} is both set and {'swept' if both[0] in sweep else 'in steps'}")
    if "init_from" in run:
        run["init_from"] = os.fspath(run["init_from"])
    names = [x.name for x in dataclasses.fields(config) if x.init] if config else []
    fields = {name: getattr(config, name) for name in names}
    if config and repr(type(config)(**fields)) != repr(config):
        raise RunError("this config changes when it is made from its own fields; pass settings")
    return {"agent": agent, "env": env} | fields | settings | run


def _prepare(
    folder: Path,
    given: _Values,
    earlier: _Values | None,
    resume: bool,
    compiling: _Values,
    cache: bool,
) -> tuple[Programs, Record]:
    """Check all that can be checked, and only then compile."""
    saved, source = (earlier, None) if resume and earlier else (None, given.get("init_from"))
    given = _load.settings_to_keep(source, given["agent"]) | given if source else given
    experiment = _experiment.plan(given, saved and saved["experiment"])
    _folder.require_room(folder, experiment.stored, earlier)
    if saved:
        _experiment.require_same(
            saved["experiment"], experiment, saved["probes"].keys() - {"agent"}
        )
        if saved["updates"] > experiment.config.updates:
            step = experiment.config.steps_after(saved["updates"])
            raise RunError(f"the checkpoint is at step {step}, beyond `total_steps`")
    with bad_input(), suite_errors(experiment.stored["env"]):
        with _experiment.naming_the_heads_that_fit(experiment):
            programs = Programs(experiment, **compiling)
        params = source and _load.params_to_start_from(source, experiment, programs.like_state)
        probes = _probes.probe_all(experiment, programs.like_state)
        _probes.require_same(
            saved["probes"] if saved else {}, experiment, programs.like_state, probes
        )
    with _cache.kept(cache):
        record = Record(experiment, programs.compile(params, starts=not saved), probes)
    if saved:
        record.load(folder / CHECKPOINT, programs.names)
    return programs, record


def _versions() -> dict[str, str]:
    packages = ("jax", "jaxlib", "optax", "numpy")
    return {
        "policysample": policysample.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }
