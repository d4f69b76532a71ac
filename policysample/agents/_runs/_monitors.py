"""Ways to follow a live run. Each yields a function that takes an update's metrics."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policysample.agents._runs import _folder
from policysample.agents._runs._experiment import Experiment


@contextlib.contextmanager
def progress_bar(experiment: Experiment, done: int) -> Iterator[Callable[[Any], None]]:
    """Show the steps and the latest return on standard error, starting from `done` updates."""
    from tqdm import tqdm

    total, initial = map(experiment.config.steps_after, (experiment.config.updates, done))
    with tqdm(total=total, initial=initial, unit="step", unit_scale=True) as bar:

        def show(metrics: Any) -> None:
            bar.set_postfix_str(f"return {metrics.episode_return.mean():.2f}", refresh=False)
            bar.update(int(metrics.steps.max()) - bar.n)

        yield show


@contextlib.contextmanager
def tensorboard(
    folder: Path, experiment: Experiment, earlier: Sequence[Any]
) -> Iterator[Callable[[Any], None]]:
    """Write event files, starting afresh with the earlier updates.

    Each swept value is one of TensorBoard's runs, and shows the mean over its seeds.
    """
    from tensorboardX import SummaryWriter

    def append(metrics: Any) -> None:
        step = int(np.max(metrics.steps))
        for name, values in metrics._asdict().items():
            for events, mean in zip(files, experiment.by_point(values).mean((1, 2)), strict=True):
                if name != "steps" and np.isfinite(mean):
                    events.add_scalar(name, mean, step)

    _folder.remove_events(folder)  # They may go beyond the checkpoint that is resumed.
    with contextlib.ExitStack() as stack:
        files = []
        for point in experiment.points:
            name = ",".join(f"{field}={value}" for field, value in point.items())
            path = (folder / _folder.TENSORBOARD / name).absolute()
            # A TensorBoard that is already open forgets what it read from the old files.
            files.append(stack.enter_context(SummaryWriter(str(path), purge_step=0, flush_secs=5)))
        for metrics in earlier:
            append(metrics)
        yield append
