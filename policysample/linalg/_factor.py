"""The Cholesky factor itself, with the identity standing in for a matrix that has none.

The stand-in keeps every derivative of a bad matrix finite, so a zero cotangent stays zero.
"""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._types import Array
from policysample.linalg._crossovers import FACTOR, by_size
from policysample.linalg._matrices import diagonal, identity_like, positions, product, symmetrise
from policysample.linalg._substitution import invert


@jax.custom_jvp
def factor(a: Array) -> tuple[Array, Array]:
    """The lower factor from the lower triangle, and whether each matrix is bad."""
    if a.size == 0:
        return a, jnp.zeros(a.shape[:-2], bool)
    lower, bad = by_size(FACTOR, a.shape[-1], _column_by_column, _library_factor, a)
    return jnp.where(bad[..., None, None], identity_like(a), lower), bad


@factor.defjvp
def _factor_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    lower, bad = factor(*primals)
    inverse = invert(lower)
    tangent = jnp.where(bad[..., None, None], 0, symmetrise(*tangents))
    lower_dot = product(lower, lower_half(product(inverse, tangent, inverse.mT)))
    return (lower, bad), (lower_dot, jax.custom_derivatives.zero_from_primal(bad))


def lower_half(a: Array) -> Array:
    """The lower triangle, with its diagonal halved."""
    below = positions(a, -2) - positions(a, -1)
    return jnp.where(below > 0, a, jnp.where(below == 0, 0.5 * a, 0))


def _column_by_column(a: Array) -> tuple[Array, Array]:
    columns: list[Array] = []
    for j in range(a.shape[-1]):
        rest = a[..., :, j]
        for column in columns:
            rest -= column * column[..., j : j + 1]
        column = jnp.where(positions(rest, -1) >= j, rest / jnp.sqrt(rest[..., j : j + 1]), 0)
        # One loop a column. Fused, each column would compute all earlier ones again.
        columns.append(lax.optimization_barrier(column))
    # A pivot that is not positive and finite makes every later pivot NaN.
    return jnp.stack(columns, -1), ~(columns[-1][..., -1] > 0)


def _library_factor(a: Array) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(a, symmetrize_input=False)
    # Some LAPACKs pass a NaN or infinite pivot without a word.
    return lower, ~jnp.isfinite(diagonal(lower)).all(-1)


@jax.jit
def failed_pivot(a: Array) -> Array:
    """The first pivot that is not positive and finite, or -1 if there is none."""
    n = a.shape[-1]
    a = lax.stop_gradient(a)

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, failed = state
        column = rest[..., :, j]
        pivot = column[..., j]
        failed = jnp.where((failed < 0) & ~((pivot > 0) & (pivot < jnp.inf)), j, failed)
        column /= jnp.sqrt(pivot)[..., None]
        return rest - column[..., :, None] * column[..., None, :], failed

    failed = jnp.full(a.shape[:-2], -1, jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(n), eliminate, (a, failed))[1] if n else failed
