"""What a run shows of itself: CSV files, a progress bar, TensorBoard, a curve and a summary."""

import contextlib
import dataclasses
import json
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policysample._core.files import replacing, writing_to
from policysample.agents._runs import _folder
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._folder import CHECKPOINT, Record, Table
from policysample.agents._runs._programs import EVALUATION_COLUMNS, Programs, Row, evaluation_row
from policysample.agents._runs._settings import Settings, in_words
from policysample.agents.rollout import Episodes

_SUMMARY_VERSION = 1
_LINES = 10  # In place of a progress bar, in a log.
_Listener = Iterator[Callable[[Row], object]]


@contextlib.contextmanager
def following(
    folder: Path, record: Record, programs: Programs, progress: bool
) -> Iterator[Callable[[Row, Row], None]]:
    """Show the record so far, and yield a function that shows an update's and an evaluation's row.

    However the block ends, the record is saved and plotted.
    """

    def report(row: Row, evaluation: Row) -> None:
        for listener in (*on_update, *events):
            listener(row)
        for listener in on_evaluation if evaluation else ():
            listener(evaluation)
        for listener in events if evaluation else ():
            listener(_as_tags(evaluation))

    experiment, settings, on_evaluation = record.experiment, record.experiment.settings, []
    with contextlib.ExitStack() as stack:
        stack.callback(write_curve, folder, record)
        stack.callback(record.save, folder / CHECKPOINT)
        start = stack.enter_context
        path = folder / _folder.METRICS
        on_update = [start(_csv(path, settings, programs.names, record.metrics))]
        (folder / _folder.SUMMARY).unlink(missing_ok=True)  # It describes an earlier end.
        if settings.eval_every:
            path, columns = folder / _folder.EVALUATIONS, programs.eval_names
            on_evaluation.append(start(_csv(path, settings, columns, record.evaluations)))
        events = [start(_tensorboard(folder, record))] if settings.tensorboard else []
        on_update += [start(_progress_bar(experiment, len(record.metrics)))] if progress else []
        yield report


@contextlib.contextmanager
def _csv(path: Path, settings: Settings, names: list[str], earlier: Table) -> _Listener:
    def lines(row: Row) -> bytes:
        rows = zip(*(np.atleast_1d(row[name]) for name in names), *labels.values(), strict=True)
        return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()

    labels = {
        f"swept_{name}" if name in names else name: [x[name] for x in settings.members]
        for name in settings.members[0]
    }
    with replacing(path) as partial, partial.open("wb") as start:
        start.write((",".join([*names, *labels]) + "\n").encode())
        start.writelines(map(lines, earlier))
    with _appending(path) as write:
        yield lambda row: write(lines(row))


@contextlib.contextmanager
def _appending(path: Path) -> Iterator[Callable[[bytes], None]]:
    def write(data: bytes) -> None:
        with writing_to(path):
            while data:  # A disk that fills up takes a part, and raises for the rest.
                data = data[file.write(data) :]

    with path.open("ab", buffering=0) as file:
        yield write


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
    """Write each swept value's mean over its seeds, starting afresh with the earlier rows.

    tensorboardX's own writer has a thread that dies on a full disk, and then blocks for ever.
    """
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import masked_crc32c
    from tensorboardX.summary import scalar

    def encoded(**fields: Any) -> bytes:
        data = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        return b"".join(x + struct.pack("<I", masked_crc32c(x)) for x in parts)

    def append(row: Row) -> None:
        means = {name: _mean(settings.by_point(row[name]), 1) for name in row.keys() - {"steps"}}
        for names in (EVALUATION_COLUMNS[1:3], EVALUATION_COLUMNS[3:]):
            if row.keys() >= {*names}:  # The error beside the seeds' mean is that mean's own.
                by_seed = (settings.by_point(row[name]).swapaxes(0, 1) for name in names)
                means |= zip(names, _over_seeds(*by_seed), strict=True)
        for i, write in enumerate(files):
            values = [scalar(k, x[i]).value[0] for k, x in means.items() if np.isfinite(x[i]).all()]
            write(encoded(step=int(row["steps"].max()), summary={"value": values}))

    settings, files = record.experiment.settings, []
    _folder.remove_events(folder, settings.sweep)  # They may go beyond the checkpoint.
    name = f"events.out.tfevents.{time.time():.6f}{_folder.EVENTS_SUFFIX}"
    # After a start at step 0, a TensorBoard that is open forgets what it read from the old files.
    header = encoded(file_version="brain.Event:2")
    header += encoded(step=0, session_log={"status": SessionLog.START})
    with contextlib.ExitStack() as stack:
        for place in _folder.event_folders(folder, settings.sweep):
            place.mkdir(parents=True, exist_ok=True)
            files.append(stack.enter_context(_appending(place / name)))
            files[-1](header)
        for row in (*record.metrics, *map(_as_tags, record.evaluations)):
            append(row)
        yield append


def _as_tags(evaluation: Row) -> Row:
    """An evaluation's `info` gets a prefix, since training's has the bare name in TensorBoard."""
    return {
        name if name in EVALUATION_COLUMNS else f"eval_{name}": x for name, x in evaluation.items()
    }


def write_curve(folder: Path, record: Record) -> None:
    """Plot the training returns and the evaluations, with a color for each swept value."""
    from matplotlib.figure import Figure

    from policysample import plot

    if not record.metrics:
        return
    settings, figure = record.experiment.settings, Figure(figsize=(7, 4), layout="constrained")
    ax, kinds = figure.subplots(), [("greedy", "eval", "o--"), ("sampled", "sampled", "x:")]
    band = "mean, from the lowest seed to the highest" if settings.seeds > 1 else None
    for i, point in enumerate(settings.points):
        metrics, evaluations = (
            {name: settings.by_point(x.T)[i] for name, x in table.columns.items()}
            for table in (record.metrics, record.evaluations)
        )
        returns = metrics.get("episode_return", np.nan * metrics["steps"])
        plot.learning_curve(metrics["steps"], returns, label=in_words(point) or band, ax=ax)
        color = ax.lines[-1].get_color()
        for kind, prefix, style in kinds if evaluations else ():
            y, dy = _over_seeds(evaluations[f"{prefix}_return"], evaluations[f"{prefix}_stderr"])
            label = None if i else f"{kind} evaluation"
            ax.errorbar(evaluations["steps"][0], y, dy, fmt=style, color=color, label=label)
            ax.legend()
    ax.set_title(settings.title, parse_math=False)
    with replacing(folder / _folder.CURVE) as partial:
        figure.savefig(partial, format="png", dpi=120)


def summarize(
    experiment: Experiment, updates: int, played: Episodes, diverged: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """The settings, and the results of each member's greedy episodes."""

    def results(
        means: np.ndarray, errors: np.ndarray, cut: np.ndarray, *info: np.ndarray
    ) -> dict[str, Any]:
        mean, error = _over_seeds(means.ravel(), errors.ravel())
        by_member = {
            "eval_returns": means.ravel().tolist(),
            "eval_stderrs": errors.ravel().tolist(),
        }
        return {
            "eval_return": float(mean),
            "eval_stderr": float(error),
            **by_member,
            "eval_cut": int(cut.sum(where=~np.isnan(means))),
            "eval_info": {k: float(_mean(x)) for k, x in zip(played.info, info, strict=True)},
        }

    row, settings = evaluation_row(played, experiment.eval_env, diverged), experiment.settings
    columns = (row["eval_return"], row["eval_stderr"], played.cut[..., 0, :].sum(-1))
    grids = [settings.by_point(x) for x in columns]
    grids += [settings.by_point(row[name]) for name in played.info]
    by_point = [point | results(*x) for point, *x in zip(settings.points, *grids, strict=True)]
    return {
        "title": settings.title,
        **dataclasses.asdict(settings),
        "config": {name: x for name, x in settings.config.items() if name not in settings.sweep},
        "steps": experiment.config.steps_after(updates),
        **results(*grids),
        # A mean over the swept values would describe none of them.
        **dict.fromkeys(("eval_return", "eval_stderr", "eval_info") if len(by_point) > 1 else ()),
        "eval_episodes": played.returns.shape[-1],
        "sweep_results": by_point if settings.sweep else [],
        "diverged": [settings.members[member["index"]] | member for member in diverged],
    }


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """Write `summary.json`. JSON has no NaN, so a number that is not finite becomes null."""
    finite = json.loads(json.dumps(summary), parse_constant=lambda _: None)
    text = json.dumps({"format_version": _SUMMARY_VERSION, **finite}, indent=2)
    with replacing(folder / _folder.SUMMARY) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _over_seeds(means: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of `[seeds, ...]` and its standard error, which for one seed is that seed's."""
    mean, count = _mean(means, 0), (~np.isnan(means)).sum(0)
    variance = _mean((means - mean) ** 2, 0) / np.maximum(count - 1, 1)
    return mean, np.where(count > 1, np.sqrt(variance), _mean(errors, 0))


def _mean(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The mean of the members that are not NaN."""
    known = ~np.isnan(x)
    return np.where(known, x, 0).sum(axis) / np.where(known.any(axis), known.sum(axis), np.nan)
