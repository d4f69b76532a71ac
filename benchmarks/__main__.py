"""Time policysample beside the fastest plain JAX, on JAX's default device."""

import argparse
import json
import os
import platform
from pathlib import Path

import jax

from benchmarks import report
from benchmarks.suites import SUITES


def main(argv: list[str] | None = None) -> None:
    """Print a table, a row at a time."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, help="default: cpu or gpu, as the device is")
    parser.add_argument("--only", default="", help="run the rows whose work and shape hold this")
    parser.add_argument("--rounds", type=int, default=9, help="measurements for each median")
    parser.add_argument("--torch", action="store_true", help="time PyTorch as well")
    parser.add_argument("--distrax", action="store_true", help="time distrax as well")
    parser.add_argument("--json", type=Path, help="save every contender's figures in this file")
    options = parser.parse_args(argv)

    suite = options.suite or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    cases = [case for case in SUITES[suite] if options.only in f"{case.work} {case.shape}"]
    if not cases:
        parser.error(f"no row of the {suite} suite holds {options.only!r}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} to hold --json")

    machine = {
        "jax": jax.__version__,
        "python": platform.python_version(),
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n")
    libraries = [name for name in ("distrax", "torch") if getattr(options, name)]
    print(report.header(libraries))
    rows = []
    for case in cases:
        for mapped in (False, True) if case.maps else (False,):
            row = report.measure(case, mapped=mapped, rounds=options.rounds, libraries=libraries)
            print(report.line(row, libraries), flush=True)
            rows.append(row)
            if options.json:  # After every row, so that a run cut short keeps what it measured.
                options.json.write_text(json.dumps({**machine, "rows": rows}, indent=2) + "\n")
    print(f"\n{report.ranges(rows)}")


if __name__ == "__main__":
    main()
