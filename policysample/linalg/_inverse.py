"""The log-determinant of a positive-definite matrix, with its derivative: the inverse."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from policysample._numerics import computed_once
from policysample._types import Array
from policysample.linalg._batch_last import TILE, in_tiles, sees_the_batch
from policysample.linalg._crossovers import INVERSE, by_size
from policysample.linalg._factor import factor, is_good_pivot
from policysample.linalg._matrices import positions, product, symmetrise, unless
from policysample.linalg._substitution import invert, substitute

# A CPU vectorises a loop over a batch or a row of these lengths, and not over a shorter one.
_LONG_BATCH, _LONG_ROW = 48, 32


class Inverted(NamedTuple):
    """Both are finite for a `bad` matrix."""

    logdet: Array
    inverse: Array
    bad: Array
    failed_pivot: Array


@jax.custom_jvp
def inverted(a: Array) -> Inverted:
    """For the symmetric matrices whose lower triangles `a` holds."""
    if a.size == 0 or a.shape[-1] <= 2:
        return in_separate_steps(a)
    return by_size(INVERSE, a.shape[-1], by_sweeping, in_separate_steps, a)


@inverted.defjvp
def _inverted_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Inverted, Inverted]:
    _, inverse, bad, pivot = result = inverted(*primals)
    tangent = unless(bad, 0, symmetrise(*tangents))
    slopes = (inverse * tangent).sum((-2, -1)), -product(inverse, tangent, inverse)
    return result, Inverted(*slopes, zero_from_primal(bad), zero_from_primal(pivot))


def in_separate_steps(a: Array) -> Inverted:
    """The path in which XLA drops the inverse if it is not used."""
    if a.shape[-1] == 2:
        return _by_the_adjugate(a)
    lower, logdet, bad, pivot = factor(a)
    on_cpu = _by_a_product if a.shape[-1] <= INVERSE.cpu else _by_a_second_solve
    inverse = lax.platform_dependent(lower, cpu=on_cpu, default=_by_a_product)
    return Inverted(logdet, inverse, bad, pivot)


def _by_a_product(lower: Array) -> Array:
    inverse = invert(lower)
    return product(inverse.mT, inverse)


def _by_a_second_solve(lower: Array) -> Array:
    """It stays in LAPACK's column-major layout, which a product would first have to transpose."""
    return symmetrise(substitute(lower, invert(lower), transpose=True).mT)


def _by_the_adjugate(a: Array) -> Inverted:
    """It works with the determinant's root, since the determinant itself may overflow."""
    first, mixed, second = a[..., 0, 0], a[..., 1, 0], a[..., 1, 1]
    root = jnp.sqrt(first)
    root *= jnp.sqrt(second - (mixed / root) ** 2)
    root = computed_once(jnp.where(is_good_pivot(root), root, 0))
    bad, root = root == 0, unless(root == 0, 1, root)
    scale = (1 / root)[..., None, None]
    adjugate = jnp.stack([jnp.stack(row, -1) for row in ([second, -mixed], [-mixed, first])], -2)
    pivot = jnp.where(bad, is_good_pivot(first).astype(jnp.int32), -1)
    return Inverted(2 * jnp.log(root), unless(bad, 0, adjugate * scale * scale), bad, pivot)


@sees_the_batch
def by_sweeping(a: Array) -> Inverted:
    """Gauss-Jordan elimination that keeps the symmetry. Its pivots are Cholesky's."""
    logdet, negated, passed = in_tiles(_swept, a, TILE)
    bad = passed < a.shape[-1]
    inverse = unless(bad, 0, 0 - negated)
    return Inverted(unless(bad, 0, logdet), inverse, bad, jnp.where(bad, passed, -1))


def _swept(a: Array) -> tuple[Array, Array, Array]:
    """The log-determinant, minus the inverse, and the number of pivots before the first bad one."""
    *_, count, n, _ = (1, *a.shape)
    if count >= _LONG_BATCH:
        pivots, negated = _eliminated(a, n, 0)
    else:
        spare = _LONG_ROW - n if _LONG_ROW / 2 < n < _LONG_ROW else 0
        padded = jnp.pad(a, [(0, 0)] * (a.ndim - 2) + [(0, spare)] * 2)
        pivots, negated = _eliminated(padded, n, a.ndim - 2)
    passed = jnp.where(is_good_pivot(pivots), n, positions(pivots, 0)).min(0)
    return jnp.log(pivots).sum(0), negated[..., :n, :n], passed


def _eliminated(a: Array, steps: int, rows: int) -> tuple[Array, Array]:
    """The pivots `[steps, ...]` and minus the inverse. `rows` is the axis to keep rows on."""
    axes = rows, rows + 1
    a = lax.optimization_barrier(jnp.moveaxis(a, (-2, -1), axes))
    index = jnp.arange(a.shape[rows], dtype=jnp.int32)
    i, j = (jnp.expand_dims(index, [k for k in range(a.ndim) if k != axis]) for axis in axes)

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(rest, k, rows)
        pivot = lax.dynamic_index_in_dim(row, k, rows + 1)
        root = lax.optimization_barrier(jnp.sqrt(pivot))
        row = lax.optimization_barrier(jnp.where(j == k, -1, row) / root)
        rest = jnp.where((i == k) | (j == k), 0, rest) - row * row.swapaxes(*axes)
        return lax.optimization_barrier(rest), pivot.squeeze(axes)

    negated, pivots = lax.scan(eliminate, jnp.where(i >= j, a, a.swapaxes(*axes)), index[:steps])
    return pivots, jnp.moveaxis(negated, axes, (-2, -1))
