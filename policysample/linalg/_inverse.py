"""The log-determinant of a positive-definite matrix, with its derivative: the inverse."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._types import Array
from policysample.linalg._batch_last import in_tiles, sees_the_batch
from policysample.linalg._crossovers import INVERSE, by_size
from policysample.linalg._factor import factor
from policysample.linalg._matrices import diagonal, product, symmetrise, unless
from policysample.linalg._substitution import invert

# Above this size, the columns of a few thousand matrices outgrow the cache.
_LARGEST_UNTILED, _TILE = 4, 32


class Inverted(NamedTuple):
    """Both are finite for a `bad` matrix. XLA drops whichever is not used."""

    logdet: Array
    inverse: Array
    bad: Array
    failed_pivot: Array


@jax.custom_jvp
def inverted(a: Array) -> Inverted:
    """For the symmetric matrices whose lower triangles `a` holds."""
    if a.size == 0 or a.shape[-1] == 1:
        return from_the_factor(a)
    return by_size(INVERSE, a.shape[-1], with_the_batch_last, from_the_factor, a)


@inverted.defjvp
def _inverted_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Inverted, Inverted]:
    _, inverse, bad, pivot = result = inverted(*primals)
    tangent = unless(bad, 0, symmetrise(*tangents))
    slopes = (inverse * tangent).sum((-2, -1)), -product(inverse, tangent, inverse)
    return result, Inverted(*slopes, zero_from_primal(bad), zero_from_primal(pivot))


def from_the_factor(a: Array) -> Inverted:
    lower, bad, pivot = factor(a)
    inverse = invert(lower)
    return Inverted(2 * jnp.log(diagonal(lower)).sum(-1), product(inverse.mT, inverse), bad, pivot)


@sees_the_batch
def with_the_batch_last(a: Array) -> Inverted:
    return in_tiles(_in_one_go, a, _TILE) if a.shape[-1] > _LARGEST_UNTILED else _in_one_go(a)


def _in_one_go(a: Array) -> Inverted:
    """One transposition in and one out, for each costs as much as the arithmetic."""
    a = jnp.moveaxis(a, (-2, -1), (0, 1))
    columns: list[Array] = []  # Of the factor, each from its diagonal down.
    rows: list[Array] = []  # Of the factor's inverse.
    for j, unit in enumerate(np.eye(len(a), dtype=a.dtype)):
        down, along = a[j:, j], jnp.expand_dims(unit, range(1, a.ndim - 1))
        for k, (column, row) in enumerate(zip(columns, rows, strict=True)):
            down -= column[j - k :] * column[j - k][None]
            along -= row * column[j - k][None]
        columns.append(lax.optimization_barrier(down / jnp.sqrt(down[:1])))
        rows.append(lax.optimization_barrier(along / columns[j][:1]))
    # A pivot that is not positive and finite makes every later pivot NaN.
    good = functools.reduce(lax.add, [(column[0] > 0).astype(jnp.int32) for column in columns])
    pivot = lax.optimization_barrier(jnp.where(good == len(a), -1, good))
    logdet = 2 * functools.reduce(lax.add, [jnp.log(column[0]) for column in columns])
    inverse = functools.reduce(lax.add, [row[:, None] * row[None] for row in rows])
    inverse = lax.optimization_barrier(jnp.where(pivot[None, None] < 0, inverse, 0))
    inverse = jnp.moveaxis(inverse, (0, 1), (-2, -1))
    return Inverted(jnp.where(pivot < 0, logdet, 0), inverse, pivot >= 0, pivot)
