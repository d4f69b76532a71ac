"""Train an agent into a folder, and stop at a signal only where that is safe."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import jax

import policysample
from policysample._core.extras import import_extra
from policysample._core.types import PyTree
from policysample._kernels.host import own_errors
from policysample.agents import base
from policysample.agents._runs import _cache, _experiment, _folder, _probes, _reports, _sizes
from policysample.agents._runs._errors import RunError, bad_input, leaked_sweeps, suite_errors
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._folder import CHECKPOINT, Record, Saved
from policysample.agents._runs._load import policies
from policysample.agents._runs._programs import Programs, Row, evaluation_row
from policysample.agents._runs._settings import find, name_of
from policysample.agents._runs._warm_start import Source, set_fields, with_params
from policysample.envs import Env, Gymnasium

_Values = dict[str, Any]
_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_Result = TypeVar("_Result")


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
    eval_env: Env | str | None = None,
    init_from: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_seconds: float | None = None,
    devices: int | None = None,
    deterministic: bool | None = None,
    cache: bool | None = None,
    tensorboard: bool | None = None,
    progress: bool = True,
    callback: Callable[[PyTree], object] | None = None,
    on_evaluation: Callable[[dict[str, Any], Any], object] | None = None,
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
        eval_env: the environment of the evaluations, given as `env` is. None is `env`.
        init_from: the folder of another run, from whose last parameters this one starts.
            Unless they are set, its networks, head and normalization come with them.
        resume: go on from the folder's checkpoint, if it has one. Settings and options that are
            not given are read from it, except for your own code, which must be given again.
        overwrite: replace the run that the folder holds.
        checkpoint_seconds: the time between checkpoints. The default is 30, and 0 saves after
            every update.
        devices: the number of devices that share the work of an agent that takes `mesh=`.
            The default is 1.
        deterministic: have a GPU repeat a run exactly, at some cost in speed.
        cache: keep the compiled programs in your cache folder, unless JAX has a cache set already.
            It is on by default.
        tensorboard: also log the metrics to TensorBoard. It needs the `tensorboard` extra.
        progress: show a progress bar, and a line now and then in a long evaluation.
        callback: called after each update with its metrics, as NumPy scalars, or as arrays over
            the seeds and swept values. An exception that it raises stops the run, which is saved.
        on_evaluation: called like that after each evaluation, with a dict of its row in `eval.csv`
            and the `TrainedPolicy` of that moment, or a list over the seeds and swept values.
        **settings: fields of the `Config`, such as `total_steps=100_000`. A head or a network may
            also be given by name, as `"module:name"`, or like `{"kind": "gru", "size": 32}`.

    Returns:
        The finished `Run`.

    Raises:
        RunError: if a setting is wrong, the run does not fit in memory or on its disk, the folder
            is in use or holds a run, or every seed and swept value diverges.
    """
    for package in ("filelock", "matplotlib", "platformdirs", "safetensors", "tqdm"):
        import_extra(package, "train")
    options: _Values = {"total_steps": steps, "seed": seed, "seeds": seeds, "sweep": sweep}
    options |= {"eval_every": eval_every, "eval_episodes": eval_episodes, "init_from": init_from}
    options |= {"devices": devices, "deterministic": deterministic, "tensorboard": tensorboard}
    options |= {"cache": cache, "checkpoint_seconds": checkpoint_seconds, "eval_env": eval_env}
    with bad_input():
        request = _request(agent, config, settings, options) | {"agent": agent, "env": env}
        place = None if out is None else _folder.expanded(out)
    for name, function in {"callback": callback, "on_evaluation": on_evaluation}.items():
        if not (function is None or callable(function)):
            raise RunError(f"{name} must be a function, got {function!r}")
    if resume and overwrite:
        raise RunError("pass `resume` or `overwrite`, but not both")

    with _StopSignals() as signals, own_errors(), contextlib.ExitStack() as stack:
        folder = stack.enter_context(_folder.locked(place, _folder.default_name(request), resume))
        started, stoppable = time.perf_counter(), signals.interruptible
        earlier = _folder.earlier_run(folder, resume=resume, overwrite=overwrite)
        saved = earlier if resume else None
        experiment, source = stoppable(_plan, request, saved)
        _folder.require_room(folder, experiment.settings, earlier)
        stack.enter_context(_sizes.naming_the_sizes(lambda: _sizes.remedy(experiment)))
        programs, record = stoppable(_prepare, folder, experiment, saved, source, progress)
        done, ready = len(record.metrics), time.perf_counter()
        for task in (experiment.env, experiment.eval_env):
            if isinstance(task, Gymnasium):
                stack.callback(task.close)

        def announce(results: Row) -> None:
            if on_evaluation is not None:
                stoppable(on_evaluation, results, policies(experiment, record.state.params))

        announced = len(record.evaluations)
        if not saved:
            if resume:
                print(f"{folder} held no checkpoint, so the run starts afresh", file=sys.stderr)
            # A new run replaces nothing until it has a finite update of its own to show.
            record.advance(programs, stoppable)
            with bad_input():  # The state may have a dtype that no checkpoint can hold.
                _folder.start(folder, record.save, earlier)
        elif experiment.settings != saved.settings:
            record.save(folder / CHECKPOINT)  # So that it accounts for any new kind of file.
        with _reports.following(folder, record, programs, progress) as report:
            saved_at = time.monotonic()
            for update in range(done, experiment.config.updates):
                if update == len(record.metrics):
                    report(*record.advance(programs, stoppable))
                if time.monotonic() - saved_at >= experiment.settings.checkpoint_seconds:
                    record.save(folder / CHECKPOINT)
                    saved_at = time.monotonic()
                if callback is not None:
                    stoppable(callback, base.as_metrics(programs.kind, record.metrics[update]))
                if len(record.evaluations) > announced:
                    announce(record.evaluations[announced])
                    announced += 1
        played = stoppable(programs.evaluate, record.state.params)
        summary = {
            **_reports.summarize(experiment, len(record.metrics), played, record.diverged),
            "resumed_at_step": experiment.config.steps_after(done) if saved else None,
            "compile_seconds": round(ready - started, 3),
            "run_seconds": round(time.perf_counter() - ready, 3),
            "device": jax.devices()[0].device_kind,
            "versions": _versions(),
        }
        _reports.write_summary(folder, summary)
        if not experiment.settings.eval_every:  # Otherwise training has announced this one.
            results = evaluation_row(played, experiment.eval_env, record.diverged)
            announce({"steps": record.metrics.columns["steps"][-1], **results})
    metrics = {name: x.T for name, x in record.metrics.columns.items()}
    return Run(folder, record.state, base.as_metrics(programs.kind, metrics), summary)


def _request(agent: base.Agent | str, config: Any, settings: _Values, options: _Values) -> _Values:
    """The options and the fields of the config that the caller has set, by name."""
    options = {name: x for name, x in options.items() if x is not None}
    if not isinstance(config, (config_type := find(agent).Config) | None):
        raise RunError(f"config must be a {name_of(agent)}.Config, got {config!r}")
    if not isinstance(sweep := options.get("sweep", {}), Mapping):
        raise RunError(f"sweep must be a dict from a field's name to its values, got {sweep!r}")
    if both := sorted(settings.keys() & {*sweep, *options}):
        raise RunError(f"{both[0]} is both set and {'swept' if both[0] in sweep else 'in steps'}")
    names = [x.name for x in dataclasses.fields(config) if x.init] if config else []
    fields = {name: getattr(config, name) for name in names}
    if config and repr(type(config)(**fields)) != repr(config):
        raise RunError("this config changes when it is made from its own fields; pass settings")
    if "init_from" not in options:
        return fields | settings | options
    options["init_from"] = os.fspath(options["init_from"])
    return set_fields(config_type, fields, settings) | options


def _plan(request: _Values, saved: Saved | None) -> tuple[Experiment, Source | None]:
    if not saved:
        source = Source(request["init_from"]) if "init_from" in request else None
        experiment = source.plan(request) if source else _experiment.plan(request)
        _check_warmup(experiment.config)
        return experiment, source
    experiment = _experiment.plan(request, saved.settings)
    _experiment.require_same(saved.settings, experiment, saved.probes.keys() - {"agent"})
    if saved.updates > experiment.config.updates:
        step = experiment.config.steps_after(saved.updates)
        raise RunError(f"the checkpoint is at step {step}, beyond `total_steps`")
    return experiment, None


def _check_warmup(config: base.Config) -> None:
    """A short run may be a trial or be resumed, but no run can use more than its buffer holds."""
    if not isinstance(config, base.ReplayConfig) or config.warmup_steps < config.total_steps:
        return
    problem = f"warmup_steps ({config.warmup_steps}) fills the run's {config.total_steps} steps"
    if config.warmup_steps > max(config.capacity, base.ReplayConfig.warmup_steps):
        raise RunError(f"{problem}, and is over its capacity; lower it, or raise `total_steps`")
    print(f"{problem}, so the run ends after one update", file=sys.stderr)


def _prepare(
    folder: Path, experiment: Experiment, saved: Saved | None, source: Source | None, progress: bool
) -> tuple[Programs, Record]:
    """Check all that can be checked, and only then compile."""
    settings = experiment.settings
    if settings.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    with bad_input(), suite_errors(settings.env), leaked_sweeps(bool(settings.sweep)):
        with _experiment.naming_the_heads_that_fit(experiment):
            programs = Programs(experiment, progress)
        like = programs.like_state
        _sizes.require_disk(experiment, folder / CHECKPOINT, like)
        params = source.params(experiment, like) if source else None
        probes = _probes.probe_all(experiment, like)
        _probes.require_same(saved.probes if saved else {}, experiment, like, probes)
    with _cache.kept(settings.cache, settings.deterministic):
        record = Record(experiment, programs.compile(starts=not saved), probes)
    if source:
        record.state = with_params(record.state, params, len(settings.members))
    if saved:
        record.load(folder / CHECKPOINT, programs)
    return programs, record


def _versions() -> dict[str, str]:
    packages = ("jax", "jaxlib", "optax", "numpy")
    return {
        "policysample": policysample.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }


class _StopSignals:
    """Ctrl-C, a scheduler's SIGTERM and a closed terminal stop a run, but never while it writes.

    Inside this context, a signal is held until a call of `interruptible`.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._is_interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in _SIGNALS:
                # `nohup` ignores SIGHUP, and None is a handler that Python could not put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def interruptible(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """`work(*args)`, or after a signal a `KeyboardInterrupt` whose argument is its number."""
        self._is_interruptible = True
        try:
            self._stop_if_asked()
            result = work(*args)
        finally:
            self._is_interruptible = False
        self._stop_if_asked()  # Python drops an exception that is raised in a finalizer.
        return result

    def _receive(self, number: int, _: object) -> None:
        self._received = self._received or number
        if self._is_interruptible:
            self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self._received:
            self._is_interruptible = False
            raise KeyboardInterrupt(self._received)
