"""Time each unrolled path against the library call, to fill `_kernels/linalg/crossovers.py`.

Each cell is the library's time over the unrolled path's. Where the unrolled path loses, the cell
also says by how many microseconds.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.case import Contender
from benchmarks.matrices import positive_definite
from benchmarks.timing import in_a_loop
from policysample._kernels.linalg import cholesky, eigh, inverse, matmul, triangular

_Path = Callable[..., Any]


def _twice(function: _Path) -> _Path:
    return lambda a: function(a, a)


def _on_a_vector(function: _Path) -> _Path:
    return lambda a: function(False, a, a[..., :1])


_ON_A_CPU = jax.default_backend() == "cpu"
_CHOLESKY = cholesky.by_columns if _ON_A_CPU else cholesky.by_entries
_SOLVES = (
    triangular.row_by_row if _ON_A_CPU else triangular.by_entries_of_the_matrix,
    triangular.library_solve,
)
_PATHS: dict[str, list[_Path]] = {
    "cholesky": [lambda a: _CHOLESKY(a)[::2], lambda a: cholesky.library_cholesky(a)[::2]],
    "inverse": [
        inverse.by_sweeping if _ON_A_CPU else inverse.by_sweeping_entries,
        inverse.in_separate_steps,
    ],
    "solve": [_twice(functools.partial(solve, False)) for solve in _SOLVES],
    "solve-vector": [_on_a_vector(solve) for solve in _SOLVES],
    "matmul": [
        _twice(matmul.sum_of_outer_products if _ON_A_CPU else matmul.sum_of_products),
        _twice(matmul.library_matmul),
    ],
    "eigh": [eigh.by_jacobi, eigh.by_library],
}


def main() -> None:
    """Print a line for each size, with a cell for each batch."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crossovers", description=__doc__)
    parser.add_argument("op", choices=_PATHS)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 6, 8, 12, 16, 24, 32])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 256, 4096, 65536])
    options = parser.parse_args()
    print("   n", *(f"{batch:>16}" for batch in options.batches))
    for n in options.sizes:
        print(f"{n:>4}", *(_cell(options.op, batch, n) for batch in options.batches), flush=True)


def _cell(op: str, batch: int, n: int) -> str:
    timers = [in_a_loop(Contender(path, [positive_definite(batch, n)])) for path in _PATHS[op]]
    unrolled, library = 1e6 * np.min([[timer() for timer in timers] for _ in range(5)], 0)
    behind = f" (+{unrolled - library:.0f})" if unrolled > library else ""
    return f"{library / unrolled:.2f}x{behind}".rjust(16)


if __name__ == "__main__":
    main()
