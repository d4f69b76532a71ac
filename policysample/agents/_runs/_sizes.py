"""Refuse a run that cannot fit in memory or on its disk, and name the settings to lower."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from policysample._core.types import PyTree
from policysample.agents._runs import _experiment
from policysample.agents._runs._errors import RunError
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._settings import Settings

# XLA holds the results of these in memory, where it may fuse others away.
_MATERIALIZED = ("dot_general", "conv_general_dilated", "scan", "while", "sort")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def byte_count(arrays: PyTree) -> int:
    """The size of a pytree of arrays, or of their types."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def least_bytes(jaxpr: Any) -> int:
    """A lower bound on a program's memory. Compiling one of absurd sizes can take minutes."""
    sizes = [0]
    for equation in jaxpr.eqns:
        if equation.primitive.name in _MATERIALIZED:
            sizes.append(byte_count([x.aval for x in equation.outvars]))
        sizes += [least_bytes(x) for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]
    return max(sizes)


def planned_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that XLA has planned for a program on each device, or 0 if it does not say."""
    plan, parts = compiled.memory_analysis(), ("argument", "output", "temp")
    return sum(getattr(plan, f"{part}_size_in_bytes", 0) for part in parts)


def require_memory(experiment: Experiment, needed: float) -> None:
    """Refuse a run that needs more bytes than one device has."""
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit") or _host_memory()
    if needed > limit:
        raise RunError(
            f"this run needs at least {_in_gigabytes(needed)} of memory, and the "
            f"{device.platform.upper()} has {_in_gigabytes(limit)}; {remedy(experiment)}"
        )


def require_disk(experiment: Experiment, path: Path, like_state: PyTree) -> None:
    """Refuse a run whose checkpoint cannot be written beside the one that it replaces."""
    usage, size = shutil.disk_usage(path.parent), byte_count(like_state)
    room = usage.free + (path.stat().st_size if path.exists() else 0)
    if usage.total and room < 2 * size:  # Some network file systems report no sizes.
        raise RunError(
            f"this run's checkpoints need {_in_gigabytes(2 * size)}, and {str(path.parent)!r} has "
            f"room for {_in_gigabytes(room)}; choose another `out`, or {remedy(experiment)}"
        )


@contextlib.contextmanager
def naming_the_sizes(advice: Callable[[], str]) -> Iterator[None]:
    """Report running out of memory, or of a draw's positions, as a `RunError`."""
    try:
        yield
    except RunError as error:
        if "random words that one call can index" not in str(error):
            raise
        raise RunError(f"this run draws too many random numbers at once; {advice()}") from error
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        is_exhausted = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if not (is_exhausted or isinstance(error, MemoryError)):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise RunError(f"the run ran out of memory ({cause}); {advice()}") from error


def _host_memory() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)


def remedy(experiment: Experiment) -> str:
    """The sizes furthest above their defaults, and unless one is far above, the largest."""
    settings, run_sizes = experiment.settings, ("seeds", "eval_episodes")
    values = settings.config | {name: getattr(settings, name) for name in run_sizes}
    defaults = _experiment.field_defaults(experiment.agent.Config)
    defaults |= _experiment.field_defaults(Settings)
    sizes = {name: _largest(x) for name, x in values.items() if name != "total_steps"}
    ratios = {name: x / max(_largest(defaults[name]), 1) for name, x in sizes.items()}
    names = [name for name in sorted(ratios, key=lambda x: -ratios[x]) if ratios[name] > 1][:2]
    if max(ratios.values()) < 100:  # The observations may be what is large.
        names += [name for name in sorted(sizes, key=lambda x: -sizes[x]) if name not in names][:1]
    return "lower " + " or ".join(f"`{name}` ({values[name]})" for name in names)


def _largest(setting: object) -> int:
    return max((x for x in jax.tree.leaves(setting) if type(x) is int), default=0)


def _in_gigabytes(count: float) -> str:
    return f"{count / 1e9:,.0f} GB" if count >= 1e11 else f"{count / 1e9:.3g} GB"
