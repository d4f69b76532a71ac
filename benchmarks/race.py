"""Measure one row: its contenders take turns, in fresh processes."""

import concurrent.futures
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import worker

Row = dict[str, Any]
_Facts = dict[str, dict[str, float]]
# These are timed beside the peers, but the ratio is never taken against them.
BYSTANDERS = ("floor", "torch", "distrax")
NEVER_SLOWER = 0.95
_LEAST_ROUNDS, _SECONDS_FOR_A_ROW = 5, 0.3


class Process(concurrent.futures.ProcessPoolExecutor):
    """A fresh process that runs `worker`'s functions, with the library from the folder `root`."""

    def __init__(self, root: Path) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), worker.use_library, (root,))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Wait for the result."""
        return self.submit(function, *arguments).result()


def against_peers(row: Row, process: Process, rounds: int, bystanders: Sequence[str]) -> Row:
    """Every contender's figures, and our ratio to the fastest peer."""
    facts = process.call(worker.prepare, row, bystanders)
    if process.call(worker.is_short):
        process.call(worker.use_loops)
    timers = {name: functools.partial(process.call, worker.seconds, name) for name in facts}
    return row | summary(take_turns(timers, rounds, facts), facts)


def same_program(row: Row, process: Process, other: Process) -> bool | None:
    """Whether our call compiles alike on both libraries, or None for a row of whole processes."""
    for stage in (worker.lowered, worker.optimized):
        ours, theirs = (job.result() for job in [x.submit(stage, row) for x in (process, other)])
        if ours is None:
            return None
        if ours == theirs:  # Programs that lower alike need no compiling.
            return True
    return False


def against_commit(row: Row, process: Process, rounds: int, other: Process, name: str) -> Row:
    """The row's figures, where the only peer is our own call on the `other` process's library."""
    both = {name: other, "ours": process}

    def in_both(*call: Any) -> dict[str, Any]:
        jobs = {key: x.submit(*call) for key, x in both.items()}
        return {key: job.result() for key, job in jobs.items()}

    facts = {key: x["ours"] for key, x in in_both(worker.prepare, row, None).items()}
    if process.call(worker.is_short):
        in_both(worker.use_loops)
    timers = {key: functools.partial(x.call, worker.seconds, "ours") for key, x in both.items()}
    return row | {"must": NEVER_SLOWER} | summary(take_turns(timers, rounds, facts), facts)


def take_turns(timers: dict[str, Any], rounds: int, facts: _Facts) -> dict[str, list[float]]:
    """One measurement of each a round, so that drift in the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    # A row that was long to compile is worth more rounds.
    limit = max(_SECONDS_FOR_A_ROW, 0.5 * facts["ours"].get("compile_seconds", 0))
    for done in range(rounds):
        if done <= 1:  # The first round also finds how many calls fill a measurement.
            start = time.monotonic()
        if done >= _LEAST_ROUNDS and time.monotonic() - start > limit:
            break
        for name, timer in timers.items():
            seconds[name].append(timer())
    return seconds


def summary(seconds: dict[str, list[float]], facts: _Facts) -> Row:
    """The ratio is the median of each round's, and the spread their interquartile range over it."""
    medians = {name: statistics.median(x) for name, x in seconds.items()}
    figures = {name: {"microseconds": 1e6 * medians[name], **facts[name]} for name in seconds}
    contenders = {name: {k: _rounded(v) for k, v in x.items()} for name, x in figures.items()}
    if not (peers := [name for name in seconds if name not in ("ours", *BYSTANDERS)]):
        return {"contenders": contenders}
    peer = min(peers, key=medians.__getitem__)
    ratios = [theirs / ours for theirs, ours in zip(seconds[peer], seconds["ours"], strict=True)]
    low, ratio, high = statistics.quantiles(2 * ratios, method="inclusive")
    return {
        "peer": peer,
        "ratio": _rounded(ratio),
        "spread": _rounded((high - low) / ratio),
        "contenders": contenders,
    }


def with_rate(row: Row, ceilings: dict[str, float]) -> Row:
    """Add what our call does in a second, and its share of what a copy or a product does."""
    ours = row["contenders"]["ours"]
    amount, unit = row.get("amount") or (ours.get("needed_bytes", 0) / 1e9, "GB")
    rate, unit = 1e6 * amount / ours["microseconds"], f"{unit}/s"
    share = {"share": _rounded(rate / ceilings[unit])} if unit in ceilings else {}
    return row | {"rate": _rounded(rate), "unit": unit} | share if amount else row


def _rounded(x: float) -> float:
    return float(f"{x:.4g}")
