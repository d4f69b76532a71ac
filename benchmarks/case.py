"""What one row of the benchmark is made of."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.race import NEVER_SLOWER

KEY_IMPLS = ("threefry2x32", "philox4x32")
_CHECKED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Contender:
    """A function, its arguments, and its result's distance from the float64 reference.

    One that `updates` returns its first argument's successor, and may write over it.
    """

    function: Callable[..., Any]
    arguments: Sequence[Any]
    error: Callable[[Any], float] | None = None
    updates: bool = False


@dataclasses.dataclass(frozen=True)
class Process:
    """A contender that runs in a process of its own, and measures itself."""

    seconds: Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Race:
    """The contenders of one row. A PyTorch or distrax function takes that module first.

    `amount` is what a call gets done, such as `(3.2, "TFLOP")`, where its bytes do not say.
    Where the contenders should `agree`, each peer's error is its distance from our result.
    """

    ours: Contender | Process
    peers: Mapping[str, Contender | Process]
    floor: Contender | None = None
    torch: Contender | None = None
    distrax: Contender | None = None
    amount: tuple[float, str] | None = None
    agree: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """A named row. `build(mapped)` makes its race, batched or, if it `maps`, under `vmap`.

    `build` also runs on tracers, to show the call without making its data. So only a contender's
    `error` may read an array's values.

    `must` is the least ratio to the fastest peer that we accept, and `function` the public name
    that the row times. The rest is for `device_check`: the size that this row's `sweep` varies, the
    largest error, and a process's memory on the GPU.
    """

    work: str
    shape: str
    build: Callable[[bool], Race]
    must: float = NEVER_SLOWER
    maps: bool = True
    function: str = ""
    sweep: str = ""
    tolerance: float = 1e-4
    gigabytes: float = 3.5


def keys(impl: str, rows: int, mapped: bool) -> jax.Array:
    """One key, or one for each row."""
    key = jax.random.key(0, impl=impl)
    return jax.random.split(key, rows) if mapped else key


def over_rows(function: Callable[..., Any], mapped: bool) -> Callable[..., Any]:
    """`function`, under `vmap` if asked."""
    return jax.vmap(function) if mapped else function


def standard_normal(shape: tuple[int, ...], dtype: str = "float32", seed: int = 0) -> jax.Array:
    """Input data, made on the device."""
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def checked_rows(x: Any) -> np.ndarray:
    """Rows from the first to the last, in float64, to compare with a reference."""
    rows = np.linspace(0, len(x) - 1, min(len(x), _CHECKED_ROWS)).round().astype(int)
    return np.asarray(x[rows]).astype(np.float64)


def relative_error(results: Sequence[Any], expected: Sequence[np.ndarray]) -> float:
    """The largest error in any result, relative to that result's largest entry."""
    pairs = zip(map(checked_rows, results), expected, strict=True)
    return float(np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in pairs]))


def distance(results: Any, others: Any) -> float:
    """As `relative_error`, between two contenders' whole results. Equal infinities agree."""
    errors = [0.0]
    for pair in zip(jax.tree.leaves(results), jax.tree.leaves(others), strict=True):
        x, y = (np.asarray(leaf).astype(np.float64) for leaf in pair)
        scale = np.abs(y[np.isfinite(y)]).max(initial=1e-30)
        errors.append(np.abs(x[x != y] - y[x != y]).max(initial=0) / scale)
    return float(np.max(errors))


def read_floor(x: jax.Array) -> Contender:
    """One read of `x`, as 32-bit words, so that no conversion is timed."""
    words = x.reshape(-1, 4 // x.dtype.itemsize).view(jnp.float32).ravel()
    return Contender(jnp.sum, [words])


def copy_floor(x: jax.Array) -> Contender:
    """One read and one write of `x`, flat: a CPU does not vectorise over a short last axis."""
    return Contender(jnp.negative, [x.ravel()])


def named_sizes(dtype: str = "float32", **sizes: int) -> str:
    """A shape as it stands in the table, such as `4096 rows x 18 classes`."""
    shape = " x ".join(f"{size} {name}" for name, size in sizes.items())
    return re.sub(r"\b(1 \w*[^e])s\b", r"\1", shape) + f", {dtype}" * (dtype != "float32")
