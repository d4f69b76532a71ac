"""What a run shows of itself: CSV files, a progress bar, TensorBoard, a curve and a summary."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policysample._core.files import replacing
from policysample.agents._runs import _folder
from policysample.agents._runs._experiment import Experiment, in_words
from policysample.agents._runs._programs import Row, evaluation_row
from policysample.agents._runs._record import CHECKPOINT, Record, Table

_SUMMARY_VERSION = 1
_LINES = 10  # In place of a progress bar, in a log.
_EVALUATION = ["steps", "eval_return", "eval_stderr", "sampled_return", "sampled_stderr"]
_Listener = Iterator[Callable[[Row], object]]


@contextlib.contextmanager
def following(
    folder: Path, record: Record, names: list[str], progress: bool, tensorboard: bool
) -> Iterator[Callable[[Row, Row], None]]:
    """Show the record so far, and yield a function that shows an update's and an evaluation's row.

    However the block ends, the record is saved and plotted.
    """

    def report(row: Row, evaluation: Row) -> None:
        for listener in (*of_updates, *events):
            listener(row)
        for listener in (*of_evaluations, *events) if evaluation else ():
            listener(evaluation)

    experiment, of_evaluations = record.experiment, []
    with contextlib.ExitStack() as stack:
        stack.callback(write_curve, folder, record)
        stack.callback(record.save, folder / CHECKPOINT)
        start = stack.enter_context
        of_updates = [start(_csv(folder / _folder.METRICS, experiment, names, record.metrics))]
        (folder / _folder.SUMMARY).unlink(missing_ok=True)  # It describes an earlier end.
        if experiment.stored["eval_every"]:
            path = folder / _folder.EVALUATIONS
            of_evaluations.append(start(_csv(path, experiment, _EVALUATION, record.evaluations)))
        events = [start(_tensorboard(folder, record))] if tensorboard else []
        of_updates += [start(_progress_bar(experiment, len(record.metrics)))] if progress else []
        yield report


@contextlib.contextmanager
def _csv(path: Path, experiment: Experiment, names: list[str], earlier: Table) -> _Listener:
    def lines(row: Row) -> bytes:
        rows = zip(*(np.atleast_1d(row[name]) for name in names), *labels.values(), strict=True)
        return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()

    labels = {
        f"swept_{name}" if name in names else name: [x[name] for x in experiment.members]
        for name in experiment.members[0]
    }
    with replacing(path) as partial, partial.open("wb") as start:
        start.write((",".join([*names, *labels]) + "\n").encode())
        start.writelines(map(lines, earlier))
    with path.open("ab", buffering=0) as file:
        yield lambda row: file.write(lines(row))


@contextlib.contextmanager
def _progress_bar(experiment: Experiment, done: int) -> _Listener:
    from tqdm import tqdm

    def show(row: Row) -> None:
        before, steps = bar.n, int(row["steps"].max())
        note = f"return {_mean(row['episode_return']):.4g}" if "episode_return" in row else ""
        if not bar.disable:
            bar.set_postfix_str(note, refresh=False)
            bar.update(steps - before)
            return
        bar.n = steps
        if steps * _LINES // total > before * _LINES // total:
            print(f"step {steps} of {total}{', ' * bool(note)}{note}", file=sys.stderr, flush=True)

    total, initial = map(experiment.config.steps_after, (experiment.config.updates, done))
    # None shows a bar only on a terminal. A notebook can redraw a line too.
    hidden = False if "ipykernel" in sys.modules else None
    with tqdm(total=total, initial=initial, unit="step", unit_scale=True, disable=hidden) as bar:
        yield show


@contextlib.contextmanager
def _tensorboard(folder: Path, record: Record) -> _Listener:
    """Write each swept value's mean over its seeds, starting afresh with the earlier rows."""
    from tensorboardX import SummaryWriter

    def append(row: Row) -> None:
        for name in row.keys() - {"steps"}:
            for events, values in zip(files, experiment.by_point(row[name]), strict=True):
                if np.isfinite(mean := _mean(values)):
                    events.add_scalar(name, mean, int(row["steps"].max()))

    experiment = record.experiment
    _folder.remove_events(folder, experiment.stored["sweep"])  # They may go beyond the checkpoint.
    # A TensorBoard that is already open forgets what it read from the old files.
    options = {"purge_step": 0, "flush_secs": 5, "filename_suffix": _folder.EVENTS_SUFFIX}
    with contextlib.ExitStack() as stack:
        places = _folder.event_folders(folder.absolute(), experiment.stored["sweep"])
        files = [stack.enter_context(SummaryWriter(str(place), **options)) for place in places]
        for row in (*record.metrics, *record.evaluations):
            append(row)
        yield append


def write_curve(folder: Path, record: Record) -> None:
    """Plot the training returns and the evaluations, with a color for each swept value."""
    from matplotlib.figure import Figure

    from policysample import plot

    if not record.metrics:
        return
    experiment, figure = record.experiment, Figure(figsize=(7, 4), layout="constrained")
    ax, kinds = figure.subplots(), [("greedy", "eval", "o--"), ("sampled", "sampled", "x:")]
    band = "mean, from the lowest seed to the highest" if experiment.stored["seeds"] > 1 else None
    for i, point in enumerate(experiment.points):
        metrics, tests = (
            {name: experiment.by_point(x.T)[i] for name, x in table.columns.items()}
            for table in (record.metrics, record.evaluations)
        )
        returns = metrics.get("episode_return", np.nan * metrics["steps"])
        plot.learning_curve(metrics["steps"], returns, label=in_words(point) or band, ax=ax)
        color = ax.lines[-1].get_color()
        for kind, prefix, style in kinds if tests else ():
            x, y, dy = (
                _mean(tests[k], 0) for k in ("steps", f"{prefix}_return", f"{prefix}_stderr")
            )
            ax.errorbar(x, y, dy, fmt=style, color=color, label=None if i else f"{kind} evaluation")
            ax.legend()
    ax.set_title(experiment.title, parse_math=False)
    with replacing(folder / _folder.CURVE) as partial:
        figure.savefig(partial, format="png", dpi=120)


def summarize(
    experiment: Experiment, updates: int, returns: np.ndarray, diverged: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """The settings, and the results of each member's greedy episodes."""

    def results(means: np.ndarray, errors: np.ndarray) -> dict[str, Any]:
        each = {"eval_returns": means.ravel().tolist(), "eval_stderrs": errors.ravel().tolist()}
        return {"eval_return": float(_mean(means)), **each}

    row, stored = evaluation_row(returns, diverged), experiment.stored
    both = [experiment.by_point(row[name]) for name in ("eval_return", "eval_stderr")]
    by_point = [point | results(*x) for point, *x in zip(experiment.points, *both, strict=True)]
    return {
        "title": experiment.title,
        **stored,
        "config": {name: x for name, x in stored["config"].items() if name not in stored["sweep"]},
        "steps": experiment.config.steps_after(updates),
        **results(*both),
        # A mean over the swept values would describe none of them.
        **({"eval_return": None} if len(by_point) > 1 else {}),
        "eval_episodes": returns.shape[-1],
        "sweep_results": by_point if stored["sweep"] else [],
        "diverged": [experiment.members[member["index"]] | member for member in diverged],
    }


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """Write `summary.json`. JSON has no NaN, so a number that is not finite becomes null."""
    finite = json.loads(json.dumps(summary), parse_constant=lambda _: None)
    text = json.dumps({"format_version": _SUMMARY_VERSION, **finite}, indent=2)
    with replacing(folder / _folder.SUMMARY) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _mean(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Of the members that have a value."""
    known = ~np.isnan(x)
    return np.where(known, x, 0).sum(axis) / np.where(known.any(axis), known.sum(axis), np.nan)
