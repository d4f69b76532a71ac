"""The folder that a run leaves behind, and its files."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policysample._core.files import replacing, sync_folder
from policysample.agents._runs._errors import RunError
from policysample.agents._runs._experiment import Experiment, in_words

FORMAT_VERSION = 1
_FILES = ("checkpoint.safetensors", "metrics.csv", "curve.png", "summary.json")
CHECKPOINT, _METRICS, _CURVE, _SUMMARY = _FILES
TENSORBOARD = "tensorboard"
_LOCK = ".policysample.lock"
_RUNS = Path("runs")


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
        for file in _FILES:
            for partial in folder.glob(f"{file}.*.partial"):  # A run was killed as it wrote.
                partial.unlink()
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
    found = (re.fullmatch(re.escape(name) + r"(?:-(\d+))?", path.name) for path in _RUNS.glob("*"))
    return {int(match[1] or 1): _RUNS / match[0] for match in found if match}


def can_resume(folder: Path) -> bool:
    """Whether it holds a checkpoint. A run writes that first, so no other file comes without it."""
    present = [name for name in _FILES if (folder / name).exists()]
    if present and CHECKPOINT not in present:
        raise RunError(f"{str(folder)!r} holds a run, but no {CHECKPOINT} to resume from")
    return bool(present)


def require_free(folder: Path) -> None:
    """Refuse a folder that holds a run."""
    if any((folder / name).exists() for name in _FILES):
        raise RunError(
            f"{str(folder)!r} already holds a run; pass `resume` or `overwrite`, "
            "or choose another `out`"
        )


def start(folder: Path, save: Callable[[Path], None]) -> None:
    """Replace any run in `folder` with the checkpoint that `save` writes. Other files are kept.

    The old checkpoint goes last. So a crash leaves files of one run only, and that run can resume.
    """
    with replacing(folder / CHECKPOINT) as partial:
        save(partial)
        for name in (_SUMMARY, _CURVE, _METRICS):
            (folder / name).unlink(missing_ok=True)
        remove_events(folder)
        sync_folder(folder)


def remove_events(folder: Path) -> None:
    """Remove the run's TensorBoard files."""
    for path in (folder / TENSORBOARD).rglob("events.out.tfevents.*"):
        path.unlink()


@contextlib.contextmanager
def metrics_writer(
    folder: Path, columns: Sequence[str], members: Sequence[dict[str, Any]], earlier: Sequence[Any]
) -> Iterator[Callable[[Any], object]]:
    """Start `metrics.csv` with the earlier updates, and yield a function that adds one more."""

    def lines(metrics: Sequence[Any]) -> bytes:
        rows = zip(*map(np.atleast_1d, metrics), *labels, strict=True)
        return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()

    labels = [[member[name] for member in members] for name in members[0]]
    header = (",".join([*columns, *members[0]]) + "\n").encode()
    with replacing(folder / _METRICS) as partial:
        partial.write_bytes(b"".join([header, *map(lines, earlier)]))
        (folder / _SUMMARY).unlink(missing_ok=True)  # It would describe an earlier end of this run.
    with (folder / _METRICS).open("ab") as file:

        def append(metrics: Sequence[Any]) -> None:
            file.write(lines(metrics))
            file.flush()

        yield append


def write_curve(folder: Path, experiment: Experiment, steps: Any, returns: Any) -> None:
    """Plot the training returns, `[members, updates]`, with a curve for each swept value."""
    from matplotlib.figure import Figure

    from policysample import plot

    figure = Figure(figsize=(7, 4), layout="constrained")
    ax = figure.subplots()
    band = "mean, from the lowest seed to the highest" if experiment.seeds > 1 else None
    for point, xs, ys in zip(
        experiment.points, experiment.by_point(steps), experiment.by_point(returns), strict=True
    ):
        plot.learning_curve(xs, ys, label=in_words(point) or band, ax=ax)
    ax.set_title(experiment.title, parse_math=False)
    with replacing(folder / _CURVE) as partial:
        figure.savefig(partial, format="png", dpi=120)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """Write `summary.json`. JSON has no NaN, so a number that is not finite becomes null."""
    finite = json.loads(json.dumps(summary), parse_constant=lambda _: None)
    text = json.dumps({"format_version": FORMAT_VERSION, **finite}, indent=2)
    with replacing(folder / _SUMMARY) as partial:
        partial.write_text(text + "\n", encoding="utf-8")
