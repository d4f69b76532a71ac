"""Time policysample beside the fastest plain JAX, or beside another of its commits."""

import argparse
import contextlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import commits, race, report, worker
from benchmarks.suites import PUBLISHED, SUITES


def main(argv: list[str] | None = None) -> None:
    """Print a table, a row at a time."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=PUBLISHED, help="default: all for a CPU")
    add("--only", nargs="+", default=[""], help="run the rows whose name holds one of these")
    add("--against", metavar="REV", help="the peer is the library at this commit")
    add("--rounds", type=int, default=35, help="measurements for each median; fewer of a long call")
    add("--also", nargs="+", choices=race.BYSTANDERS, default=[], help="time these as well")
    add("--json", type=Path, help="save every contender's figures in this file")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} to hold --json")
    try:
        other = options.against and commits.library_at(options.against)
    except subprocess.CalledProcessError:
        parser.error(f"git finds no library at {options.against!r}")

    with race.Process(commits.ROOT) as process:
        machine = process.call(worker.machine)
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print(f"\n{report.header()}")
    rows = []
    for row in (row for suite in options.suite for row in _measured(suite, other, options)):
        print(report.line(row), flush=True)
        rows.append(row)
        if options.json:  # After every row, so that a run cut short keeps what it measured.
            lines = ",\n".join(map(json.dumps, rows))
            options.json.write_text(
                f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n'
            )
    if not rows:
        where = f" that {options.against} can run" if other else ""
        parser.error(f"there is no row{where} whose name holds one of {options.only}")
    print()
    for work, group in report.by_work(rows).items():
        print(f"{work}: {report.span(group)}, geometric mean {report.mean(group)}")


def _measured(suite: str, other: Path | None, options: argparse.Namespace) -> Iterator[race.Row]:
    with race.Process(commits.ROOT) as process, contextlib.ExitStack() as stack:
        earlier = stack.enter_context(race.Process(other)) if other else None
        for row in process.call(worker.rows, suite):
            name = f"{row['work']}, {row['shape']}, {row['call']}"
            if not any(part in name for part in options.only):
                continue
            if earlier is None:
                yield race.against_peers(row, process, options.rounds, options.also)
                continue
            try:
                yield race.against_commit(row, process, options.rounds, earlier, options.against)
            except (AttributeError, ImportError, TypeError) as error:  # It is newer than that.
                print(f"{name} is left out: {error}", flush=True)


if __name__ == "__main__":
    main()
