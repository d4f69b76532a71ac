"""Solve triangular systems whose matrices are known to be good."""

import functools

import jax.numpy as jnp
from jax import lax

from policysample._types import Array
from policysample.linalg._crossovers import SOLVE, by_size
from policysample.linalg._matrices import identity_like


def solve(lower: Array, b: Array, *, transpose: bool = False) -> Array:
    """`x` with `lower @ x = b`, or `lower.mT @ x = b`, for `b` of shape `[..., n, m]`."""
    paths = (functools.partial(path, transpose) for path in (_row_by_row, _library_solve))
    return by_size(SOLVE, lower.shape[-1], *paths, lower, b)


def invert(lower: Array) -> Array:
    """The inverse, which is lower triangular too."""
    return solve(lower, identity_like(lower))


def _row_by_row(transpose: bool, lower: Array, b: Array) -> Array:
    n = lower.shape[-1]
    matrix = lower.mT if transpose else lower
    rows: dict[int, Array] = {}
    for i in reversed(range(n)) if transpose else range(n):
        rest = b[..., i, :]
        for k, row in rows.items():
            rest -= matrix[..., i, k : k + 1] * row
        rows[i] = lax.optimization_barrier(rest / matrix[..., i, i : i + 1])
    return jnp.stack([rows[i] for i in range(n)], -2) if n else b


def _library_solve(transpose: bool, lower: Array, b: Array) -> Array:
    return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True, transpose_a=transpose)
