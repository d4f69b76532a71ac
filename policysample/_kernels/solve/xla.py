"""Substitution by rows on a CPU, by entries on a GPU and in the kernel, or through BLAS."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array
from policysample._kernels.dispatch import barrier
from policysample._kernels.linalg.batches import if_any, trsm
from policysample._kernels.linalg.entries import Matrix, any_of, entries_of, in_lower, is_finite
from policysample._kernels.linalg.triangles import (
    diagonal,
    entries_are_upper_factor,
    has_only_upper,
    may_be_upper,
)


def _chained(solve_once: Callable[[Array, Array, bool], Array]) -> Callable[..., Array]:
    """An implementation of `solve`, from a function of `lower`, `b` and one `transpose`."""

    @jax.jit(static_argnames=("transposes", "marked"))  # A gradient traces each solve many times.
    def solve(lower: Array, x: Array, *, transposes: tuple[bool, ...], marked: bool) -> Array:
        for transpose in transposes:
            x = solve_once(lower, x, transpose)
        if not marked:
            return x
        # The last row to be solved depends on all the others. Of the entries that are not finite,
        # only an infinite diagonal can leave it finite.
        last = 0 if transposes[-1] else -1

        def mark(x: Array, lower: Array) -> Array:
            bad_matrix = ~jnp.isfinite(diagonal(lower)).all(-1) | has_only_upper(lower)
            invalid = ~jnp.isfinite(x[..., last, :]) | bad_matrix[..., None]
            return jnp.where(invalid[..., None, :], jnp.nan, x)

        # A sum that overflows only has `mark` look.
        total = x[..., last, :].sum(-1) + diagonal(lower).sum(-1)
        return if_any(~jnp.isfinite(total) | may_be_upper(lower), mark, x, lower)

    return solve


@_chained
def by_rows(lower: Array, b: Array, transpose: bool) -> Array:
    n = lower.shape[-1]
    matrix = lower.mT if transpose else lower
    rows: dict[int, Array] = {}
    for i in reversed(range(n)) if transpose else range(n):
        rest = b[..., i, :]
        for k, row in rows.items():
            rest -= matrix[..., i, k : k + 1] * row
        # Fused, each row would compute all earlier ones again.
        rows[i] = barrier(rest / matrix[..., i, i : i + 1])
    return jnp.stack([rows[i] for i in range(n)], -2)


@_chained
def by_the_library(lower: Array, b: Array, transpose: bool) -> Array:
    return trsm(lower, b, transpose_a=transpose)


def is_invalid(lower: Matrix, n: int) -> Array:
    """The invalid matrices whose solution may yet be finite."""
    return any_of(~is_finite(lower(i, i)) for i in range(n)) | entries_are_upper_factor(lower, n)


def substitute(
    lower: Matrix, column: list[Array], transposes: tuple[bool, ...], invalid: Array | None
) -> list[Array]:
    """Solve for one column. If `invalid` is given, a column with no solution is NaN."""
    x, n = list(column), len(column)
    for transpose in transposes:
        order = range(n)[::-1] if transpose else range(n)
        for step, i in enumerate(order):
            for k in order[:step]:
                x[i] = lax.sub(x[i], lax.mul(lower(*in_lower(i, k)), x[k]))
            x[i] = lax.div(x[i], lower(i, i))
    if invalid is None:
        return x
    invalid |= ~is_finite(x[order[-1]])  # The last entry to be solved depends on all the others.
    return [jnp.where(invalid, jnp.nan, entry) for entry in x]


@jax.jit(static_argnames=("transposes", "marked"))
def by_entries(lower: Array, b: Array, *, transposes: tuple[bool, ...], marked: bool) -> Array:
    """One column of `b` a thread."""
    n, columns = lower.shape[-1], b.mT
    matrix = entries_of(jnp.broadcast_to(lower[..., None, :, :], (*columns.shape, n)))
    invalid = is_invalid(matrix, n) if marked else None
    return jnp.stack(
        substitute(matrix, [columns[..., i] for i in range(n)], transposes, invalid), -1
    ).mT
