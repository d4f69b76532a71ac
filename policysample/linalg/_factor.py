"""The Cholesky factor itself, with the identity standing in for a matrix that has none.

The stand-in keeps every derivative of a bad matrix finite, so a zero cotangent stays zero.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._numerics import computed_once, pairwise
from policysample._sharding import partitioned_by_xla, spec_of
from policysample._types import Array
from policysample.linalg._batch_last import TILE, fills_tiles, in_tiles, sees_the_batch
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

# The sizes at which two transpositions cost less than a vectorised batch gains.
_TILED = range(4, 9)


class Factor(NamedTuple):
    """`failed_pivot` is -1 unless `bad`. XLA drops whichever fields are not used."""

    lower: Array
    logdet: Array
    bad: Array
    failed_pivot: Array


@jax.custom_jvp
def factor(a: Array) -> Factor:
    """Factor the symmetric matrices whose lower triangles `a` holds."""
    if a.size == 0:
        zeros = jnp.zeros(a.shape[:-2], a.dtype)
        return Factor(a, zeros, zeros.astype(bool), zeros.astype(jnp.int32) - 1)
    if a.shape[-1] == 1:
        bad = ~is_good_pivot(a)[..., 0, 0]
        a = unless(bad, 1, a)
        return Factor(jnp.sqrt(a), jnp.log(a[..., 0, 0]), bad, bad.astype(jnp.int32) - 1)
    lower, logdet, bad, pivot = by_size(FACTOR, a.shape[-1], unrolled_factor, library_factor, a)
    lower = unless(bad, identity_like(a), lower)
    return Factor(lower, unless(bad, 0, logdet), bad, jnp.where(bad, pivot, -1))


@factor.defjvp
def _factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factor, Factor]:
    lower, _, bad, pivot = result = factor(*primals)
    inverse = invert(lower)
    tangent = unless(bad, 0, symmetrise(*tangents))
    whitened = product(inverse, tangent, inverse.mT)
    slopes = product(lower, lower_half(whitened)), diagonal(whitened).sum(-1)
    return result, Factor(*slopes, zero_from_primal(bad), zero_from_primal(pivot))


def lower_half(a: Array) -> Array:
    """The lower triangle, with its diagonal halved."""
    below = positions(a, -2) - positions(a, -1)
    return jnp.where(below > 0, a, jnp.where(below == 0, 0.5 * a, 0))


def is_good_pivot(pivot: Array) -> Array:
    return (pivot > 0) & (pivot < jnp.inf)


def unrolled_factor(a: Array) -> Factor:
    if a.shape[-1] not in _TILED:
        return _column_by_column(a)
    return lax.platform_dependent(a, cpu=_tiled_if_many, default=_column_by_column)


@sees_the_batch
def _tiled_if_many(a: Array) -> Factor:
    return in_tiles(_with_the_batch_last, a, TILE) if fills_tiles(a, TILE) else _column_by_column(a)


def _with_the_batch_last(a: Array) -> Factor:
    """The arithmetic of `_column_by_column`, without the zeros above the diagonal."""
    a = lax.optimization_barrier(jnp.moveaxis(a, 0, -1))
    columns: list[Array] = []
    for j in range(len(a)):
        rest = a[j:, j]
        for k, column in enumerate(columns):
            rest -= column[j - k :] * column[j - k][None]
        columns.append(
            lax.optimization_barrier(rest / lax.optimization_barrier(jnp.sqrt(rest[:1])))
        )
    padded = jnp.stack([jnp.pad(column, [(j, 0), (0, 0)]) for j, column in enumerate(columns)])
    return _judged(lax.optimization_barrier(padded).T, [column[0] for column in columns])


def _column_by_column(a: Array) -> Factor:
    columns: list[Array] = []
    for j in range(a.shape[-1]):
        rest = a[..., :, j]
        for column in columns:
            rest -= column * column[..., j : j + 1]
        column = jnp.where(positions(rest, -1) >= j, rest / jnp.sqrt(rest[..., j : j + 1]), 0)
        # One loop a column. Fused, each column would compute all earlier ones again.
        columns.append(lax.optimization_barrier(column))
    return _judged(jnp.stack(columns, -1), [column[..., j] for j, column in enumerate(columns)])


def _judged(lower: Array, roots: list[Array]) -> Factor:
    # A pivot that is not positive and finite leaves a root of NaN.
    passed = jnp.int32(len(roots))
    for j, root in reversed(list(enumerate(roots))):
        passed = jnp.where(root > 0, passed, j)
    logdet = 2 * pairwise(lax.add, list(map(jnp.log, roots)))
    return Factor(lower, logdet, computed_once(jnp.isnan(pairwise(lax.add, roots))), passed)


def library_factor(a: Array) -> Factor:
    # On explicit mesh axes, jax 0.10.2 cannot lower this call.
    cholesky = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    lower = partitioned_by_xla(cholesky, a, out_specs=spec_of(a))
    # Some LAPACKs pass a NaN or infinite pivot without a word.
    roots = diagonal(lower)
    bad = ~jnp.isfinite(roots).all(-1)
    return Factor(lower, 2 * jnp.log(roots).sum(-1), bad, _search_for_the_pivot(a, bad))


def _search_for_the_pivot(a: Array, bad: Array) -> Array:
    """Eliminate until every bad matrix has failed: JAX drops the pivot that LAPACK reports."""

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        j, rest, searching, passed = state
        column = lax.dynamic_index_in_dim(rest, j, -1, keepdims=False)
        pivot = lax.dynamic_index_in_dim(column, j, -1)
        searching &= is_good_pivot(pivot)[..., 0]
        column /= jnp.sqrt(pivot)
        rest -= column[..., :, None] * column[..., None, :]
        return j + 1, rest, searching, passed + searching.astype(jnp.int32)

    def unfinished(state: tuple[Array, ...]) -> Array:
        j, _, searching, _ = state
        return (j < a.shape[-1] - 1) & searching.any()

    start: tuple[Array, ...] = (jnp.int32(0), a, bad, jnp.zeros_like(bad, jnp.int32))
    return lax.while_loop(unfinished, eliminate, start)[-1]
