"""Write the tables of the README and of the manual from the saved figures."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.commits import ROOT
from benchmarks.race import Row

RESULTS, LAUNCHES, GPU = (
    Path(__file__).with_name(f"{x}.json") for x in ("results", "launches", "gpu")
)
PAGES = (ROOT / "README.md", *(ROOT / "docs" / f"{x}.md" for x in ("performance", "benchmarks")))
_PLACE = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_IMAGE = re.compile(r"(\d+) rows x (\d+) columns")
_GRADIENT = " and gradient"
# The README's lines: a title, and the works that it sums up.
_JOBS = {
    "from the command to a solved CartPole, with PPO": ["the time to a return of 475"],
    "PPO's training steps": ["PPO"],
    "SAC's": ["SAC"],
    "DQN's": ["DQN"],
}
_FUNCTIONS = {
    "a GRPO loss and its gradients, from hidden states": ["a GRPO loss"],
    "a language model's decoding step with top-k": ["decoding, top-k"],
    "categorical sample": ["categorical sample"],
    "log-probability, entropy and their gradient": ["score and gradient"],
    "`log_softmax` with its gradient": ["log_softmax and gradient"],
    "`top_p`": ["top_p"],
    "a Gaussian head's sample, log-probability and gradient": ["normal", "tanh_normal"],
    "`cholesky`": ["cholesky"],
}


def tables(
    results: dict[str, Any], launches: list[dict[str, Any]], gpu: dict[str, Any]
) -> dict[str, str]:
    """The Markdown for each place that a page may name."""
    rows, machine = results["rows"], results["machine"]

    def of(*suites: str) -> list[Row]:
        return [row for row in rows if row["suite"] in suites]

    decoding = [row for row in of("lm") if row["work"].startswith("decoding")]
    solving = [row for row in of("start") if row["peer"] == "rejax"]
    modules = {row["suite"]: None for row in rows if row["suite"].startswith("functions.")}
    return {
        "machine": (
            "Measured on {cores} cores of a shared {processor} with {vectors}, on jax {jax} and "
            "Python {python}.\n".format(**machine)
        ),
        "headline": _headline(rows, gpu["rows"]),
        "start": _each(solving, seconds="microseconds"),
        "agents": _each(of("agents"), seconds="microseconds", compiling="compile_seconds"),
        "losses": _each([row for row in of("lm") if row not in decoding], MB="megabytes"),
        "decoding": _by_work(decoding),
        "sweeps": _by_work(of("sampling", "scores", "heads", "matrices", "chains")),
        "compat": _by_work(of("compat")),
        "data": _by_work(of("data")),
        **{suite: _by_function(of(suite)) for suite in modules},
        "behind": _behind(rows),
        "late": _late(rows),
        "gpu": "Measured on an {device}, on jax {jax}.\n\n".format(**gpu["machine"])
        + _by_work(gpu["rows"]),
        "launches": _launches(launches),
    }


def filled(page: Path) -> str:
    """The page's text, with its tables as the saved figures give them."""
    texts = tables(*(json.loads(path.read_text()) for path in (RESULTS, LAUNCHES, GPU)))
    return _PLACE.sub(lambda x: f"{x[1]}\n{texts[x[2]]}\n{x[3]}", page.read_text())


def _table(names: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, cells))} |\n" for cells in (names, *lines))
    return "".join([head, "|---" * len(names) + "|\n", *body])


def _headline(cpu: list[Row], gpu: list[Row]) -> str:
    def cell(rows: list[Row], works: list[str]) -> str:
        group = [row for row in rows if row["work"] in works]
        return _summary(group) if group else "not timed"

    lines = (
        [title, "rejax" if title in _JOBS else "plain JAX", cell(cpu, works), cell(gpu, works)]
        for title, works in (_JOBS | _FUNCTIONS).items()
    )
    return _table(["work", "against", "two CPU cores", "an H100, with 0.3.0"], lines)


def _summary(rows: list[Row]) -> str:
    """The geometric mean, and the range."""
    span = report.span(rows)
    return f"{report.mean(rows)} ({span})" if " to " in span else span


def _each(rows: list[Row], **columns: str) -> str:
    """A line for each row, with a pair of figures in each of the `columns`."""

    def both(row: Row, name: str) -> str:
        return _pair(row, columns[name], 1e6 if name == "seconds" else 1)

    return _table(
        ["work", "input", "peer", "ratio", *(f"{name}: ours, peer" for name in columns)],
        (
            [x["work"], x["shape"], x["peer"], report.span([x]), *(both(x, n) for n in columns)]
            for x in rows
        ),
    )


def _by_work(rows: list[Row]) -> str:
    lines = ([work, _sizes(x), _summary(x)] for work, x in report.by_work(rows).items())
    return _table(["work", "inputs", "ratio"], lines)


def _by_function(rows: list[Row]) -> str:
    """A line for each function. A ratio of two calls that are shorter than a launch is left out."""

    def cell(group: list[Row]) -> str:
        slack = report.SLACK_MICROSECONDS
        timed = [row for row in group if max(report.pair(row, "microseconds")) > slack]
        return report.span(timed) if timed else f"under {slack} us" * bool(group)

    works = report.by_work(rows)
    lines = []
    for name in dict.fromkeys(work.removesuffix(_GRADIENT) for work in works):
        value, gradient = works.get(name, []), works.get(name + _GRADIENT, [])
        lines.append([name, _sizes(value + gradient), cell(value), cell(gradient)])
    return _table(["function", "inputs", "value", "with its gradient"], lines)


def _behind(rows: list[Row]) -> str:
    def line(work: str, group: list[Row]) -> list[str]:
        worst = min(group, key=lambda row: row["ratio"])
        return [work, _sizes(group), report.span(group), _pair(worst, "microseconds")]

    works = report.by_work([row for row in rows if report.is_behind(row)])
    return _table(
        ["work", "inputs", "ratios", "us at worst: ours, peer"], (line(*x) for x in works.items())
    )


def _late(rows: list[Row]) -> str:
    def line(work: str, group: list[Row]) -> list[str]:
        worst = max(group, key=lambda row: report.pair(row, "compile_seconds"))
        return [work, _sizes(group), _pair(worst, "compile_seconds")]

    works = report.by_work([row for row in rows if not report.compiles_in_time(row)])
    names = ["work", "inputs", "seconds at worst: ours, peer"]
    return _table(names, (line(*x) for x in works.items()))


def _pair(row: Row, figure: str, unit: float = 1) -> str:
    return ", ".join(f"{float(f'{x / unit:.2g}'):g}" for x in report.pair(row, figure))


def _sizes(rows: list[Row]) -> str:
    """The range of each named axis, as in `1 to 4096 rows, 6 classes`."""
    axes: dict[str, list[tuple[int, str]]] = {}
    for row in rows:
        shape = _IMAGE.sub(lambda x: f"{int(x[1]) * int(x[2])} features", row["shape"])
        for size, name in re.findall(r"(\d+) (?!x )([a-z]+)", shape):
            axes.setdefault(name[:4].removesuffix("s"), []).append((int(size), name))
    ranges = ((min(x)[0], *max(x)) for x in axes.values())
    return ", ".join(f"{low} to " * (low < high) + f"{high} {name}" for low, high, name in ranges)


def _launches(rows: list[dict[str, Any]]) -> str:
    def cells(cost: dict[str, float] | None) -> list[str]:
        figures = {name: f"{x:g}" for name, x in (cost or {}).items()}
        moved = f"{figures['GB moved']} GB" if "GB moved" in figures else ""
        return [figures.get("launches", ""), figures.get("MB", ""), figures.get("passes", moved)]

    return _table(
        ["work", "launches", "MB", "passes", "plain JAX: launches", "MB", "passes"],
        ([x["work"], *cells(x["ours"]), *cells(x["plain"])] for x in rows),
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path))
