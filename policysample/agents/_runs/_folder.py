"""A run so far, and the folder that holds it, in which it replaces only what a run wrote.

The checkpoint holds the metrics too, so that a run and its CSV files go on from one moment.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from policysample._core.files import replacing, sync_folder
from policysample._core.types import PyTree
from policysample.agents import _migration, checkpoint
from policysample.agents._runs import _programs, _settings
from policysample.agents._runs._errors import RunError, bad_input
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._programs import Programs, Row, evaluation_row, where_members
from policysample.agents._runs._settings import Settings, in_words
from policysample.agents.checkpoint import CheckpointError

CHECKPOINT = "checkpoint.safetensors"
METRICS, CURVE, SUMMARY, EVALUATIONS = "metrics.csv", "curve.png", "summary.json", "eval.csv"
_FILES = (CHECKPOINT, METRICS, CURVE, SUMMARY, EVALUATIONS)
EVENTS_SUFFIX = ".policysample"
_EVENTS = f"events.out.tfevents.*{EVENTS_SUFFIX}"
_LOCK = ".policysample.lock"
_RUNS = Path("runs")


class Saved(NamedTuple):
    """A checkpoint's metadata. Its fields are as in a `Record`."""

    settings: Settings
    updates: int
    probes: dict[str, Any]
    diverged: list[dict[str, Any]]


class Table(Sequence[Row]):
    """Named columns, `[rows]` or `[rows, members]`, which grow a row at a time."""

    def __init__(self, columns: Mapping[str, np.ndarray] | None = None) -> None:
        self._columns = dict(columns or {})
        self._length = len(next(iter(self._columns.values()), ()))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        if index >= len(self):
            raise IndexError(index)
        return {name: x[index] for name, x in self._columns.items()}

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Views of the rows so far."""
        return {name: x[: len(self)] for name, x in self._columns.items()}

    def append(self, row: Row) -> None:
        """Add a row. The room doubles when it is full."""
        for name, value in row.items():
            column = self._columns.get(name, np.asarray(value)[None][:0])
            if len(column) == len(self) or column.dtype != np.result_type(column, value):
                column = np.concatenate([column[: len(self)], np.stack([value] * (len(self) + 1))])
            column[len(self)] = value
            self._columns[name] = column
        self._length += 1


@dataclasses.dataclass
class Record:
    """The agent's state after some updates, and all that they reported.

    Attributes:
        best: each member's parameters at the best of its evaluations.
        diverged: for each member that has stopped, its index, the step and the cause.
        probes: what the user's own code does.
    """

    experiment: Experiment
    state: PyTree
    probes: dict[str, Any]
    metrics: Table = dataclasses.field(default_factory=Table)
    evaluations: Table = dataclasses.field(default_factory=Table)
    best: PyTree = None
    diverged: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def advance(self, programs: Programs, stoppable: Callable[..., Any]) -> tuple[Row, Row]:
        """Add an update and any evaluation that is due, and return their rows; or add nothing."""
        config, settings, done = self.experiment.config, self.experiment.settings, len(self.metrics)
        state, row, causes = stoppable(programs.step, self.state, done)
        if diverged := self._with_diverged(causes):  # They keep their last good state.
            stopped = np.isin(range(len(settings.members)), [x["index"] for x in diverged])
            shardings = jax.tree.map(lambda x: x.sharding, state)
            state = jax.device_put(where_members(stopped, self.state, state), shardings)
            row |= {k: np.where(stopped, np.nan, x) for k, x in row.items() if x.dtype.kind == "f"}
        evaluation, every = {}, settings.eval_every
        before, after = (config.steps_after(n) // (every or 1) for n in (done, done + 1))
        if every and (after > before or done + 1 == config.updates):
            played, env = stoppable(programs.evaluate, state.params), self.experiment.eval_env
            evaluation = {"steps": row["steps"], **evaluation_row(played, env, diverged)}
            self.evaluations.append(evaluation)
            highest = np.fmax.reduce(self.evaluations.columns["eval_return"])
            best = state.params if self.best is None else self.best
            self.best = where_members(evaluation["eval_return"] == highest, state.params, best)
        self.state, self.diverged = state, diverged
        self.metrics.append(row)
        return row, evaluation

    def _with_diverged(self, causes: Mapping[int, str]) -> list[dict[str, Any]]:
        members = self.experiment.settings.members
        done, diverged = len(self.metrics), [*self.diverged]
        before, step = map(self.experiment.config.steps_after, (done, done + 1))
        for i in sorted(causes.keys() - {member["index"] for member in diverged}):
            diverged.append({"index": i, "step": step, "cause": causes[i]})
            problem = f"{causes[i]} turned non-finite in the update that ended at step {step}"
            if len(diverged) == len(members):
                kept = f"the checkpoint holds step {before}" if done else "nothing was saved"
                raise RunError(f"{problem}, for {in_words(members[i])}; {kept}")
            print(f"{problem}, for {in_words(members[i])}; the others go on", file=sys.stderr)
        return diverged

    def save(self, path: Path) -> None:
        """Replace the checkpoint."""
        settings = dataclasses.asdict(self.experiment.settings)
        metadata = {"experiment": settings, "updates": len(self.metrics)}
        metadata |= {"probes": self.probes, "diverged": self.diverged}
        tables = {"metrics": self.metrics.columns, "evaluations": self.evaluations.columns}
        checkpoint.save(path, {"state": self.state, "best": self.best, **tables}, metadata)

    def load(self, path: Path, programs: Programs) -> None:
        """Take all that was saved in place of this first state."""
        saved = describe(path)
        metrics, evaluations = (checkpoint.arrays(path, x) for x in ("metrics/", "evaluations/"))
        like = {"state": self.state, "best": self.state.params if evaluations else None}
        like |= {"metrics": metrics, "evaluations": evaluations}
        loaded = checkpoint.load(path, like, action_spec=self.experiment.env.action_spec)
        self.state, self.best, self.diverged = loaded["state"], loaded["best"], saved.diverged
        self.metrics = _restored(metrics, programs.names)
        self.evaluations = _restored(evaluations, programs.eval_names)


def _restored(columns: Mapping[str, np.ndarray], names: list[str]) -> Table:
    """A saved table with today's `names`, of which an older release had fewer."""
    if lost := sorted(columns.keys() - {*names}):
        raise RunError(f"the run has a metric {lost[0]}, which going on without it would lose")
    if not columns:
        return Table()
    shape = columns["steps"].shape
    return Table({name: columns.get(name, np.full(shape, np.nan, np.float32)) for name in names})


def expanded(path: str | os.PathLike[str]) -> Path:
    """A path as a user writes it, with any leading "~" made their home."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise RunError(f"{os.fspath(path)!r} starts at a home folder that is not known") from None


def path_of(folder: str | os.PathLike[str]) -> Path:
    """The checkpoint of a run that is named by its folder, or by that file."""
    path = expanded(folder)
    return path / CHECKPOINT if path.is_dir() else path


@bad_input()
def describe(path: Path, **unsaved: Any) -> Saved:
    """Read no arrays. `unsaved` are values for the settings that an older format lacks."""
    metadata = checkpoint.metadata(path)
    if not isinstance(metadata, dict) or not metadata.keys() >= {"experiment", "updates"}:
        raise RunError(f"{str(path)!r} was not written by `policysample train`")
    settings = Settings(**unsaved | _migration.settings(metadata["experiment"]))
    return Saved(
        settings, metadata["updates"], metadata.get("probes", {}), metadata.get("diverged", [])
    )


def load_params(
    path: Path, experiment: Experiment, like_state: PyTree, wanted: PyTree, *, best: bool = False
) -> PyTree:
    """The parameters alone, which open whatever has become of the environment's state.

    `wanted` is `like_state.params`, with None for any leaf to leave out.
    """
    ids = {id(x) for x in jax.tree.leaves(wanted)}
    bare = jax.tree.map(lambda x: x if id(x) in ids else None, like_state)
    like = {"best": wanted} if best else {"state": bare}
    loaded = checkpoint.load(path, like, partial=True, action_spec=experiment.env.action_spec)
    return loaded["best"] if best else loaded["state"].params


def default_name(request: Mapping[str, Any]) -> str:
    agent, env = _settings.name_of(request["agent"]), _settings.from_value("env", request["env"])
    task = type(env.value).__name__ if env.is_own else env.stored
    return re.sub(r"[^\w.-]", "-", f"{agent}-{task}-seed{request.get('seed', 0)}")


@contextlib.contextmanager
def locked(out: Path | None, name: str, resume: bool) -> Iterator[Path]:
    """The run's folder, which no other run can take until the block ends or the process dies."""
    import filelock

    place = out or _RUNS
    for path in (place, *place.parents):
        if path.is_file():
            raise RunError(f"`out` must be a folder, but {str(path)!r} is a file")
    made = [path for path in (place, *place.parents) if not path.exists()]
    place.mkdir(parents=True, exist_ok=True)
    folder = out or (_latest(name) if resume else _new(name))
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RunError(
            f"{str(folder)!r} is in use by another run; stop that run, or choose another `out`"
        ) from None
    try:
        for path in folder.glob("*.partial"):  # A run was killed as it wrote.
            if re.sub(r"(\.[0-9a-f]{8}\.partial)+$", "", path.name) in _FILES:
                path.unlink()
        yield folder
    finally:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()  # While it is held, so that it is nobody else's.
        lock.release()
        with contextlib.suppress(OSError):  # A run that wrote nothing leaves no empty folder.
            for path in made if out else [folder, *made]:
                path.rmdir()


def _new(name: str) -> Path:
    """Make `runs/<name>`, or after such runs the next of `runs/<name>-2`, `-3` and so on."""
    numbers = itertools.count(max(_numbered(name), default=0) + 1)
    while True:
        folder = _RUNS / f"{name}-{number}" if (number := next(numbers)) > 1 else _RUNS / name
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder


def _latest(name: str) -> Path:
    """The last folder that `_new` made for this name, or else the first that it would make."""
    folders = _numbered(name)
    folder = folders[max(folders)] if folders else _RUNS / name
    folder.mkdir(exist_ok=True)
    return folder


def _numbered(name: str) -> dict[int, Path]:
    matches = (
        re.fullmatch(re.escape(name) + r"(?:-(\d+))?", path.name) for path in _RUNS.glob("*")
    )
    return {int(match[1] or 1): _RUNS / match[0] for match in matches if match}


def earlier_run(folder: Path, *, resume: bool, overwrite: bool) -> Saved | None:
    """What the folder's checkpoint says of its run, if it has one that may go on or be replaced."""
    if not (folder / CHECKPOINT).exists():
        return None
    try:
        saved = describe(folder / CHECKPOINT, **_options_in_other_files(folder))
    except (CheckpointError, RunError) as error:
        if resume:
            raise
        raise RunError(f"{error}; remove it yourself, or choose another `out`") from None
    if not (resume or overwrite):
        raise RunError(
            f"{str(folder)!r} already holds a run; pass `resume` or `overwrite`, "
            "or choose another `out`"
        )
    return saved


def _options_in_other_files(folder: Path) -> dict[str, Any]:
    """Before format 4, only the summary and the event files told how a run was started."""
    options: dict[str, Any] = {"tensorboard": any(folder.glob(f"tensorboard/**/{_EVENTS}"))}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((folder / SUMMARY).read_bytes())
        options |= {"devices": int(summary["devices"]), "deterministic": summary["deterministic"]}
    return options


def require_room(folder: Path, settings: Settings, earlier: Saved | None) -> None:
    """Refuse to replace a file that the earlier run did not write."""
    for file in _files_of(settings):
        if (folder / file).exists() and not (earlier and _is_written_by(earlier, folder / file)):
            raise RunError(
                f"{str(folder)!r} holds a {file} that no {CHECKPOINT} there accounts for, and a "
                "run replaces only its own files; move it, or choose another `out`"
            )


def _is_written_by(run: Saved, path: Path) -> bool:
    if path.name in _files_of(run.settings):
        return True
    # Before format 4, a resumed run could be killed between its first eval.csv and its checkpoint.
    header = ",".join(_programs.EVALUATION_COLUMNS).encode()
    with path.open("rb") as file:
        return not run.settings.integer_statistics and file.read(len(header)) == header


def _files_of(settings: Settings) -> tuple[str, ...]:
    return _FILES if settings.eval_every else _FILES[:-1]


def start(folder: Path, save: Callable[[Path], None], earlier: Saved | None) -> None:
    """Replace the earlier run with the checkpoint that `save` writes.

    The old checkpoint goes last. So a crash leaves files of one run only, and that run can resume.
    """
    with replacing(folder / CHECKPOINT) as partial:
        save(partial)
        if earlier:
            for path in (folder / file for file in _FILES[1:]):
                if path.is_file() and _is_written_by(earlier, path):
                    path.unlink()
            remove_events(folder, earlier.settings.sweep)
        sync_folder(folder)


def event_folders(folder: Path, sweep: Mapping[str, list[float]]) -> list[Path]:
    """Each swept value is one of TensorBoard's runs."""
    values = [[f"{name}={x}" for x in xs] for name, xs in sweep.items()]
    return [folder / "tensorboard" / ",".join(point) for point in itertools.product(*values)]


def remove_events(folder: Path, sweep: Mapping[str, list[float]]) -> None:
    for place in event_folders(folder, sweep):
        for path in place.glob(_EVENTS):
            path.unlink()
