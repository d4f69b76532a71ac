"""The process that runs a suite's rows, on this checkout's library or on another commit's.

Nothing here imports JAX or the library until `use_library` has run.
"""

import dataclasses
import functools
import importlib
import os
import platform
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.suites import SUITES

# A call from Python costs up to a few hundred microseconds in waking threads and in page faults.
_LOOP_BELOW_SECONDS = 2e-3
_timers: dict[str, Any] = {}
_contenders: dict[str, Any] = {}


def use_library(root: Path) -> None:
    """Import `policysample` from this folder."""
    sys.path.insert(0, str(root))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Two may share a GPU.
    importlib.import_module("jax").config.update("jax_cpu_enable_async_dispatch", False)


def machine() -> dict[str, Any]:
    """What the figures are measured on."""
    import jax

    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else f"model name: {platform.machine()}"
    return {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "processor": re.findall(r"model name\s*: (.*)|\Z", text)[0],
        "vectors": "AVX-512" if "avx512f" in text else "no AVX-512",
        "jax": jax.__version__,
        "python": platform.python_version(),
    }


def rows(suite: str) -> list[dict[str, Any]]:
    """The name and the must of each row."""
    return [
        {"suite": suite, "work": case.work, "shape": case.shape, "call": call, "must": case.must}
        for case in SUITES[suite]()
        for call in ("batched", "vmap")[: 1 + case.maps]
    ]


def case_of(row: dict[str, Any]) -> Any:
    """The `Case` of that name."""
    (case,) = (
        x for x in SUITES[row["suite"]]() if (x.work, x.shape) == (row["work"], row["shape"])
    )
    return case


def race_of(row: dict[str, Any]) -> Any:
    """The row's contenders, with their data."""
    return case_of(row).build(row["call"] == "vmap")


def lowered(row: dict[str, Any]) -> str | None:
    """The StableHLO that makes the data and calls ours, with its functions' names as numbers."""
    import jax

    def call() -> Any:
        ours = race_of(row).ours
        return ours.function(*ours.arguments)

    if row["suite"] == "start":  # Its rows are whole processes.
        return None
    numbers: dict[str, str] = {}
    text = jax.jit(call).lower().as_text()
    for name in re.findall(r"(?:module|func\.func \w+) (@\S+?)[ (]", text):
        numbers[name] = f"@{len(numbers)}"
    return re.sub(r'@(?:"[^"]*"|[\w.$]+)', lambda x: numbers.get(x[0], x[0]), text)


def optimized(row: dict[str, Any]) -> str:
    """The fingerprint of the program that our call compiles to."""
    from benchmarks import hlo, timing

    return hlo.fingerprint(timing.compiled(race_of(row).ours).as_text())


def prepare(row: dict[str, Any], others: Sequence[str] | None) -> dict[str, dict[str, float]]:
    """Compile ours and, unless `others` is None, its peers and those. Return their facts."""
    from benchmarks import case, queueing, timing

    _timers.clear()
    _contenders.clear()
    race = race_of(row)
    _contenders["ours"] = race.ours
    if others is not None:
        _contenders.update(race.peers, **({"floor": race.floor} if "floor" in others else {}))
        if "distrax" in others and race.distrax:
            function = functools.partial(race.distrax.function, importlib.import_module("distrax"))
            _contenders["distrax"] = dataclasses.replace(race.distrax, function=function)
        if "torch" in others and race.torch:
            _timers["torch"] = queueing.in_torch(race.torch)
    is_queued = not _on_a_cpu() and row["suite"] != "start"
    timer = queueing.queued if is_queued else timing.call_by_call
    _timers.update({name: timer(x) for name, x in _contenders.items() if x})
    if race.agree and others is not None and not is_queued:
        for name in race.peers:
            _timers[name].facts["error"] = case.distance(
                _timers[name].call(), _timers["ours"].call()
            )
    return {name: timer.facts for name, timer in _timers.items()}


def is_short() -> bool:
    """Whether our call is so short that Python's part in it would show."""
    if getattr(_contenders["ours"], "updates", True) or not _on_a_cpu():
        return False
    first = seconds("ours")
    return first < 4 * _LOOP_BELOW_SECONDS and min(first, seconds("ours")) < _LOOP_BELOW_SECONDS


def use_loops() -> None:
    """Time every compiled contender inside a loop, so that all are timed alike."""
    from benchmarks import timing

    with ThreadPoolExecutor() as threads:
        loops = {name: threads.submit(timing.in_a_loop, x) for name, x in _contenders.items() if x}
    for name, loop in loops.items():
        _timers[name].seconds = loop.result()


def _on_a_cpu() -> bool:
    return importlib.import_module("jax").default_backend() == "cpu"


def seconds(name: str) -> float:
    """One measurement of a contender."""
    # A shared machine's cores differ in speed for seconds on end, so all start on the same one.
    if sys.platform == "linux":
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        os.sched_setaffinity(0, cores)
    return _timers[name].seconds()
