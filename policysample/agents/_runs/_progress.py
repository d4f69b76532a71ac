"""A run so far, and its checkpoint.

The checkpoint holds the metrics too, so that a run and its `metrics.csv` go on from one moment.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from policysample.agents import checkpoint
from policysample.agents._runs._errors import RunError
from policysample.agents._runs._experiment import AGENTS, Experiment


class Progress(NamedTuple):
    """The agent's state after some updates, and a log whose first `updates` entries are theirs."""

    state: Any
    updates: int
    log: list[Any]

    def advanced(self, state: Any, metrics: Any) -> "Progress":
        """One update later. The log is shared, and this one stays whole."""
        self.log[self.updates :] = [metrics]
        return Progress(state, self.updates + 1, self.log)

    def columns(self) -> dict[str, np.ndarray]:
        """Each metric as `[updates]` or `[updates, members]`; none before the first update."""
        rows = self.log[: self.updates]
        names = rows[0]._fields if rows else ()
        return dict(zip(names, map(np.stack, zip(*rows, strict=True)), strict=True))


def save(path: Path, experiment: Experiment, progress: Progress) -> None:
    """Replace the checkpoint."""
    about = {"experiment": experiment.stored, "updates": progress.updates}
    checkpoint.save(path, {"state": progress.state, "metrics": progress.columns()}, about)


def describe(path: Path) -> tuple[dict[str, Any], int]:
    """The saved run's `Experiment.stored`, and the number of its updates."""
    about = checkpoint.metadata(path)
    if not isinstance(about, dict) or about.keys() != {"experiment", "updates"}:
        raise RunError(f"{str(path)!r} was not written by `policysample train`")
    if (agent := about["experiment"]["agent"]) not in AGENTS:
        raise RunError(f"{str(path)!r} is of the agent {agent!r}; upgrade policysample")
    return about["experiment"], about["updates"]


def load(path: Path, like_state: Any, like_metrics: Any) -> Progress:
    """All that was saved, given examples of the state and of one update's metrics."""
    _, updates = describe(path)
    named = like_metrics._asdict() if updates else {}
    columns = jax.tree.map(lambda x: np.empty((updates, *x.shape), x.dtype), named)
    found = checkpoint.load(path, {"state": like_state, "metrics": columns})
    rows = zip(*(found["metrics"][name] for name in named), strict=True)
    return Progress(found["state"], updates, list(map(like_metrics._make, rows)))
