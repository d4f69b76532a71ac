"""Time the tape on graphs of growing size. The time for a node should stay level."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import policysample as ps

_GRAPHS: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "chain": (jnp.sin, (1_000, 10_000, 30_000)),
    "each node used twice": (lambda x: x * x, (100, 1_000, 10_000)),
}


def _repeat(step: Callable[[Any], Any], count: int, x: Any) -> Any:
    for _ in range(count):
        x = step(x)
    return x


def main() -> None:
    """Print a row for each graph, whose input is a NaN that has to be traced through all of it."""
    print("| graph | nodes | record, us a node | first_nonfinite, us a node |\n|---|---|---|---|")
    for name, (step, counts) in _GRAPHS.items():
        repr(ps.tape.record(step, jnp.nan))  # Compiles the one operation.
        for count in counts:
            started = time.perf_counter()
            t = ps.tape.record(functools.partial(_repeat, step, count), jnp.nan)
            recorded = time.perf_counter()
            ps.tape.first_nonfinite(t)
            times = (recorded - started, time.perf_counter() - recorded)
            cells = (f"{seconds / count * 1e6:.0f}" for seconds in times)
            print(f"| {name} | {len(t.nodes)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
