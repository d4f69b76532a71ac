"""Measured rows as text."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.race import BYSTANDERS, NEVER_SLOWER, Row

# On calls this short, a ratio says more about the launch than about the work.
SLACK_MICROSECONDS = 3
_COLUMNS = {
    "work": 40,
    "shape": 32,
    "call": 7,
    "ours, us": 8,
    "fastest peer, us": 22,
    "ratio": 11,
    "must": 12,
    "compile, s": 10,
    "temp, MB": 12,
    "error": 5,
    "others, us": 0,
}


def name(row: Row) -> str:
    """What `--only` looks in."""
    return f"{row['work']}, {row['shape']}, {row['call']}"


def meets_its_must(row: Row) -> bool:
    """A must of "never slower" also allows a few microseconds."""
    return row["ratio"] >= row["must"] or (row["must"] <= 1 and not is_behind(row))


def is_behind(row: Row) -> bool:
    """Whether we are slower by more than a run's noise, and by more than a launch."""
    ours, peer = pair(row, "microseconds")
    return row["ratio"] < NEVER_SLOWER and ours - peer > SLACK_MICROSECONDS


def compiles_in_time(row: Row) -> bool:
    """In a second, or in four times the peer's time."""
    seconds = pair(row, "compile_seconds")
    return len(seconds) < 2 or seconds[0] <= max(1, 4 * seconds[1])


def error(row: Row) -> float | None:
    """Ours against the reference, or else the furthest peer's against ours."""
    errors = [x["error"] for x in row["contenders"].values() if "error" in x]
    return row["contenders"]["ours"].get("error", max(errors, key=_nan_first, default=None))


def _nan_first(x: float) -> float:
    return math.inf if math.isnan(x) else x


def pair(row: Row, figure: str) -> list[float]:
    """Our figure and the fastest peer's, if they have it."""
    both = (row["contenders"][name] for name in ("ours", row["peer"]))
    return [x[figure] for x in both if figure in x]


def header() -> str:
    """The table's first two lines. A pair of figures is ours and the peer's."""
    return _line(list(_COLUMNS)) + "\n" + _line(["-" * max(n, 3) for n in _COLUMNS.values()])


def line(row: Row) -> str:
    """One measured row."""
    figures, (ours, peer) = row["contenders"], pair(row, "microseconds")
    missed = "" if meets_its_must(row) else " MISSED"
    missed += "" if compiles_in_time(row) else " LATE"
    cells = [
        row["work"],
        row["shape"],
        row["call"],
        f"{ours:.1f}",
        f"{peer:.1f} {row['peer']}",
        f"{times(row['ratio'])} ±{row['spread']:.0%}",
        f"{row['must']:g}x{missed}",
        *(", ".join(f"{x:.2f}" for x in pair(row, k)) for k in ("compile_seconds", "megabytes")),
        "" if error(row) is None else f"{error(row):.0e}",
        ", ".join(f"{x} {figures[x]['microseconds']:.1f}" for x in BYSTANDERS if x in figures),
    ]
    return _line(cells)


def rate(row: Row) -> str:
    """What our call does in a second, if that is known."""
    share = f" ({row['share']:.0%})" if "share" in row else ""
    return f"{row['rate']:.4g} {row['unit']}{share}" if "rate" in row else ""


def ceilings(machine: dict[str, Any]) -> str:
    """What a row's share is of."""
    copy, product, least = (machine["ceilings"][x] for x in ("GB/s", "TFLOP/s", "us a call"))
    return f"a copy {copy:.4g} GB/s, a product {product:.3g} TFLOP/s, a call {least:.1f} us"


def save(path: Path, machine: dict[str, Any], rows: Sequence[Row]) -> None:
    """Write a run as JSON, with a line for each row."""
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n')


def by_work(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each work, in the order in which they were measured."""
    return {x["work"]: [row for row in rows if row["work"] == x["work"]] for x in rows}


def span(rows: Sequence[Row]) -> str:
    """From the least ratio to the greatest."""
    ratios = [row["ratio"] for row in rows]
    return " to ".join(dict.fromkeys([times(min(ratios)), times(max(ratios))]))


def mean(rows: Sequence[Row]) -> str:
    """The geometric mean of the ratios."""
    return times(statistics.geometric_mean(row["ratio"] for row in rows))


def times(ratio: float) -> str:
    """A ratio, to the digits that a run can tell."""
    if ratio < 0.01:
        return f"{ratio:.1g}x"
    return f"{ratio:.{(round(ratio, 2) < 2) + (round(ratio, 1) < 10)}f}x"


def _line(cells: list[str]) -> str:
    return "| " + " | ".join(map(str.ljust, cells, _COLUMNS.values())) + " |"
