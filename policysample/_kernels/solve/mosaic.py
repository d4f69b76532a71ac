"""Triangular systems as a Mosaic GPU kernel. A thread keeps its matrix in registers."""

from jax import lax

from policysample._core.types import Array
from policysample._kernels.linalg.entries import lower_entries
from policysample._kernels.linalg.threads import Slot, per_thread
from policysample._kernels.solve.xla import is_invalid, substitute


def solve(
    lower: Array, b: Array, *, transposes: tuple[bool, ...], marked: bool, staged: bool
) -> Array:
    n, m = b.shape[-2:]

    def body(lower: Slot, b: Slot, x: Slot) -> None:
        matrix = lower.matrix()
        lower_entries(matrix, n)  # Read them before the loop.
        invalid = is_invalid(matrix, n) if marked else None

        def solve_column(j: Array, _: None) -> None:
            column = [b(i, j) for i in range(n)]
            for i, entry in enumerate(substitute(matrix, column, transposes, invalid)):
                x[i, j] = entry

        lax.fori_loop(0, m, solve_column, None)

    return per_thread(body, [lower, b], [b], staged)[0]
