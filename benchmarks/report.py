"""Run one row, and print it as a line of a Markdown table."""

import dataclasses
import functools
import importlib
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.case import Case
from benchmarks.timing import interleave, jax_timer, torch_timer

# On calls this short, a ratio says more about the launch than about the work.
_SLACK_MICROSECONDS = 5
_COLUMNS = {
    "work": 19,
    "shape": 22,
    "call": 7,
    "ours, us": 15,
    "fastest peer, us": 30,
    "ratio": 6,
    "must": 11,
    "floor, us": 9,
    "compile, s: ours, peer": 22,
    "temp, MB: ours, peer": 20,
    "error": 5,
}


def measure(case: Case, *, mapped: bool, rounds: int, libraries: Sequence[str]) -> dict[str, Any]:
    """Every contender's figures, and our ratio to the fastest plain-JAX peer."""
    race = case.build(mapped)
    contenders = {"ours": race.ours, "floor": race.floor, **race.peers}
    timers = {name: jax_timer(contender) for name, contender in contenders.items() if contender}
    if "distrax" in libraries and race.distrax:
        function = functools.partial(race.distrax.function, importlib.import_module("distrax"))
        timers["distrax"] = jax_timer(dataclasses.replace(race.distrax, function=function))
    if "torch" in libraries and race.torch:
        timers["torch"] = torch_timer(race.torch)
    interleave(list(timers.values()), rounds)
    figures: dict[str, Any] = {name: timer.summary() for name, timer in timers.items()}
    fastest = min(race.peers, key=lambda name: figures[name]["microseconds"])
    ours, peer = (figures[name]["microseconds"] for name in ("ours", fastest))
    close_behind = case.must < 1 and ours - peer <= _SLACK_MICROSECONDS
    return {
        "work": case.work,
        "shape": case.shape,
        "call": "vmap" if mapped else "batched",
        "fastest_peer": fastest,
        "ratio": peer / ours,
        "must": case.must,
        "met": peer / ours >= case.must or close_behind,
        "contenders": figures,
    }


def header(libraries: Sequence[str]) -> str:
    """The table's first two lines."""
    names = [*_COLUMNS, *(f"{name}, us" for name in libraries)]
    return _line(names) + "\n" + _line(["-" * _COLUMNS.get(name, 9) for name in names])


def line(row: dict[str, Any], libraries: Sequence[str]) -> str:
    """One measured row."""
    figures = row["contenders"]
    ours = figures["ours"]
    cells = [
        row["work"],
        row["shape"],
        row["call"],
        _time(ours),
        f"{_time(figures[row['fastest_peer']])} {row['fastest_peer']}",
        _ratio(row["ratio"]),
        f"{row['must']:g}x" + ("" if row["met"] else " MISSED"),
        f"{figures['floor']['microseconds']:.1f}" if "floor" in figures else "",
        f"{ours['compile_seconds']:.2f}, {figures[row['fastest_peer']]['compile_seconds']:.2f}",
        ", ".join(
            f"{figures[x]['temporary_bytes'] / 1e6:.2f}" for x in ("ours", row["fastest_peer"])
        ),
        "" if ours["error"] is None else f"{ours['error']:.0e}",
    ]
    return _line(cells + [_time(figures[name]) if name in figures else "" for name in libraries])


def ranges(rows: Sequence[dict[str, Any]]) -> str:
    """For each work, the least and the greatest ratio over its rows, and their geometric mean."""
    lines = []
    for work in dict.fromkeys(row["work"] for row in rows):
        ratios = [row["ratio"] for row in rows if row["work"] == work]
        low, high, mean = (_ratio(f(ratios)) for f in (min, max, statistics.geometric_mean))
        lines.append(f"{work}: {low} to {high}, geometric mean {mean}")
    return "\n".join(lines)


def _ratio(ratio: float) -> str:
    return f"{ratio:.1f}x" if round(ratio, 2) >= 2 else f"{ratio:.2f}x"


def _time(figures: dict[str, float]) -> str:
    return f"{figures['microseconds']:.1f} ±{figures['spread']:.0%}"


def _line(cells: list[str]) -> str:
    widths = [*_COLUMNS.values(), 9, 9]
    return "| " + " | ".join(map(str.ljust, cells, widths)) + " |"
