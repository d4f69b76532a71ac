"""Triangular systems, of matrices `[..., n, n]` and right sides `[..., n, m]` with one batch shape.

`transposes` lists the solves in turn, each with `lower` or its transpose. If `marked`, a column is
NaN where it has no finite solution, or where the matrix is an upper factor.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import broadcast_like
from policysample._core.types import Array
from policysample._kernels.dispatch import Implementation, Operation
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.sizes import crossover, kernels, up_to
from policysample._kernels.solve import reference, xla

_FOR_VECTORS, _FOR_MATRICES = crossover(24), crossover(12, older=8)


def _unrolls_on_cpu(lower: Array, b: Array, **_: object) -> bool:
    return (_FOR_VECTORS if b.shape[-1] == 1 else _FOR_MATRICES)(lower)


solve = Operation(
    "solve",
    reference.solve,
    Implementation("rows", "cpu", xla.by_rows, up_to(32), _unrolls_on_cpu),
    Implementation("entries", "gpu", xla.by_entries, up_to(8), crossover(8)),
    Implementation("library", "any", xla.by_the_library),
    *kernels(__name__, "solve", lambda _, b, **__: max(b.shape[-2:]) <= 16),
    core_ndim=2,
)


def linear_solve(lower: Array, b: Array, transpose: bool, skipped: Array | None = None) -> Array:
    """One unmarked solve, with derivatives of every order. `skipped` columns stay as in `b`."""

    def solver(transpose: bool) -> Callable[[object, Array], Array]:
        def run(_: object, b: Array) -> Array:
            x = solve(lower, b, transposes=(transpose,), marked=False)
            return x if skipped is None else jnp.where(skipped, b, x)

        return run

    def product(x: Array) -> Array:
        return matmul(jnp.tril(lower).mT if transpose else jnp.tril(lower), x)

    return lax.custom_linear_solve(product, b, solver(transpose), solver(not transpose))


def triangular_inverse(lower: Array) -> Array:
    """The inverse, which is lower triangular too."""
    return linear_solve(
        lower, broadcast_like(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower), False
    )
