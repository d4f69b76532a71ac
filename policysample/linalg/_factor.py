"""The Cholesky factor itself, with the identity standing in for a matrix that has none.

The stand-in keeps every derivative of a bad matrix finite, so a zero cotangent stays zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._types import Array
from policysample.linalg._crossovers import FACTOR, by_size
from policysample.linalg._matrices import (
    diagonal,
    identity_like,
    positions,
    product,
    symmetrise,
    unless,
)
from policysample.linalg._substitution import invert


class Factor(NamedTuple):
    """`failed_pivot` is -1 unless `bad`. It stands apart since it costs more, if it is used."""

    lower: Array
    bad: Array
    failed_pivot: Array


@jax.custom_jvp
def factor(a: Array) -> Factor:
    """Factor the symmetric matrices whose lower triangles `a` holds."""
    if a.size == 0:
        return Factor(a, jnp.zeros(a.shape[:-2], bool), jnp.full(a.shape[:-2], -1, jnp.int32))
    if a.shape[-1] == 1:
        bad = ~((a > 0) & (a < jnp.inf))[..., 0, 0]
        return Factor(jnp.sqrt(unless(bad, 1, a)), bad, bad.astype(jnp.int32) - 1)
    lower, bad, pivot = by_size(FACTOR, a.shape[-1], column_by_column, library_factor, a)
    return Factor(unless(bad, identity_like(a), lower), bad, jnp.where(bad, pivot, -1))


@factor.defjvp
def _factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factor, Factor]:
    lower, bad, pivot = result = factor(*primals)
    inverse = invert(lower)
    tangent = unless(bad, 0, symmetrise(*tangents))
    lower_dot = product(lower, lower_half(product(inverse, tangent, inverse.mT)))
    return result, Factor(lower_dot, zero_from_primal(bad), zero_from_primal(pivot))


def lower_half(a: Array) -> Array:
    """The lower triangle, with its diagonal halved."""
    below = positions(a, -2) - positions(a, -1)
    return jnp.where(below > 0, a, jnp.where(below == 0, 0.5 * a, 0))


def column_by_column(a: Array) -> Factor:
    columns: list[Array] = []
    for j in range(a.shape[-1]):
        rest = a[..., :, j]
        for column in columns:
            rest -= column * column[..., j : j + 1]
        column = jnp.where(positions(rest, -1) >= j, rest / jnp.sqrt(rest[..., j : j + 1]), 0)
        # One loop a column. Fused, each column would compute all earlier ones again.
        columns.append(lax.optimization_barrier(column))
    # A pivot that is not positive and finite makes every later pivot NaN.
    good = [column[..., j] > 0 for j, column in enumerate(columns)]
    return Factor(jnp.stack(columns, -1), ~good[-1], jnp.stack(good).sum(0, dtype=jnp.int32))


def library_factor(a: Array) -> Factor:
    lower = lax.linalg.cholesky(a, symmetrize_input=False)
    # Some LAPACKs pass a NaN or infinite pivot without a word.
    bad = ~jnp.isfinite(diagonal(lower)).all(-1)
    return Factor(lower, bad, _search_for_the_pivot(a, bad))


def _search_for_the_pivot(a: Array, bad: Array) -> Array:
    """Eliminate until every bad matrix has failed: JAX drops the pivot that LAPACK reports."""

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        j, rest, searching, passed = state
        column = lax.dynamic_index_in_dim(rest, j, -1, keepdims=False)
        pivot = lax.dynamic_index_in_dim(column, j, -1)
        searching &= ((pivot > 0) & (pivot < jnp.inf))[..., 0]
        column /= jnp.sqrt(pivot)
        rest -= column[..., :, None] * column[..., None, :]
        return j + 1, rest, searching, passed + searching.astype(jnp.int32)

    def unfinished(state: tuple[Array, ...]) -> Array:
        j, _, searching, _ = state
        return (j < a.shape[-1] - 1) & searching.any()

    start: tuple[Array, ...] = (jnp.int32(0), a, bad, jnp.zeros_like(bad, jnp.int32))
    return lax.while_loop(unfinished, eliminate, start)[-1]
