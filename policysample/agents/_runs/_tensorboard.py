"""A run's metrics as TensorBoard event files."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policysample.agents._runs import _folder
from policysample.agents._runs._experiment import Experiment


@contextlib.contextmanager
def writer(
    folder: Path, experiment: Experiment, earlier: Sequence[Any]
) -> Iterator[Callable[[Any], None]]:
    """Log the earlier updates afresh, and yield a function that adds one more.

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
