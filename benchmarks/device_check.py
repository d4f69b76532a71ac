"""Run the accuracy tests and the benchmark on JAX's default device, in under 8 minutes."""

import argparse
import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

# Those whose results depend on the device's arithmetic and on the paths chosen for it.
_TESTS = [
    "tests/random/test_frozen_draws.py",
    "tests/heads/test_inverse_cdf.py",
    "tests/heads/test_categorical.py",
    "tests/logits/test_filters.py",
    "tests/linalg/test_cholesky.py",
    "tests/linalg/test_spectral.py",
]
_SECONDS_FOR_TESTS, _SECONDS_IN_ALL = 240, 470


def _run(arguments: list[str], seconds: float) -> dict[str, Any]:
    """Its exit status, which is None if the time ran out."""
    started = time.monotonic()
    try:
        command = [sys.executable, "-m", *arguments]
        status = subprocess.run(command, cwd=Path(__file__).parents[1], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        status = None
    return {"status": status, "seconds": round(time.monotonic() - started)}


def main(argv: list[str] | None = None) -> int:
    """Leave `check.json`, `tests.xml` and `benchmark.json`, which keeps the rows that had time."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the results go")
    parser.add_argument("--small", action="store_true", help="rehearse on a CPU, in a minute")
    options = parser.parse_args(argv)
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    chosen = ["-n0", "-k", "symmetrised"] if options.small else []
    report = f"--junitxml={folder / 'tests.xml'}"
    tests = _run(["pytest", "-q", "-m", "", report, *chosen, *_TESTS], _SECONDS_FOR_TESTS)
    peers = [name for name in ("torch", "distrax") if importlib.util.find_spec(name)]
    sizes = ["--suite", "small", "--rounds", "1"] if options.small else ["--suite", "gpu"]
    flags = [*sizes, "--json", str(folder / "benchmark.json"), "--also", "floor", *peers]
    benchmark = _run(["benchmarks", *flags], _SECONDS_IN_ALL - tests["seconds"])
    (folder / "check.json").write_text(json.dumps({"tests": tests, "benchmark": benchmark}) + "\n")
    return 0 if tests["status"] == benchmark["status"] == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
