"""The folder that a run leaves behind, and its three files."""

import contextlib
import csv
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FORMAT_VERSION = 1
_METRICS, _CURVE, _SUMMARY = _FILES = ("metrics.csv", "curve.png", "summary.json")


def new(name: str) -> Path:
    """Make `runs/<name>`, or the first of `runs/<name>-2`, `-3` and so on that is free."""
    Path("runs").mkdir(exist_ok=True)
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    while True:
        folder = Path("runs", name + next(suffixes))
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def claim(folder: Path, *, overwrite: bool) -> Path:
    """Make `folder` ready for a run. Files that no run writes are left alone."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out must be a folder, but {str(folder)!r} is a file")
    earlier = [folder / name for name in _FILES if (folder / name).exists()]
    if earlier and not overwrite:
        raise FileExistsError(
            f"{str(folder)!r} already holds a run; choose another --out, or pass --overwrite"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for path in earlier:
        path.unlink()
    return folder


@contextlib.contextmanager
def metrics_writer(
    folder: Path, columns: Sequence[str]
) -> Iterator[Callable[[Sequence[Any]], object]]:
    """Yield a function that adds a row to `metrics.csv` at once, so a killed run keeps it."""
    with (folder / _METRICS).open("x", buffering=1, newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        yield writer.writerow


def write_curve(folder: Path, title: str, steps: Sequence[int], returns: Sequence[float]) -> None:
    """Plot the training return against environment steps."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, returns, marker="." if len(steps) < 30 else None)
    axes.set(title=title, xlabel="environment steps", ylabel="episode return")
    axes.grid(alpha=0.3)
    figure.savefig(folder / _CURVE, dpi=120)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """Write `summary.json`. JSON has no NaN, so a figure that is not finite becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in summary.items()
    }
    text = json.dumps({"format_version": FORMAT_VERSION, **finite}, indent=2)
    (folder / _SUMMARY).write_text(text + "\n", encoding="utf-8")
