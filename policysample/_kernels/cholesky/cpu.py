"""The factor and its VJP on a CPU, a column at a time."""

import functools
import itertools

import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along, where_rows
from policysample._core.types import Array
from policysample._kernels.cholesky.entries import Cholesky, any_failed, first_failed, logdet_from
from policysample._kernels.cholesky.library import marked_vjp
from policysample._kernels.dispatch import barrier
from policysample._kernels.linalg.batches import TILE, batch_last, in_tiles, with_vmap_as_batch
from policysample._kernels.linalg.triangles import is_mirrored, is_mirrored_with_batch_last

_PANEL = 8

_at = functools.partial(lax.dynamic_index_in_dim, keepdims=False)


def by_columns(a: Array) -> Cholesky:
    columns: list[Array] = []
    for j in range(a.shape[-1]):
        rest = a[..., :, j]
        for column in columns:
            rest -= column * column[..., j : j + 1]
        column = jnp.where(indices_along(rest, -1) >= j, rest / jnp.sqrt(rest[..., j : j + 1]), 0)
        # Fused, each column would compute all earlier ones again.
        columns.append(barrier(column))
    roots = [column[..., j] for j, column in enumerate(columns)]
    lower = where_rows(barrier(any_failed(roots)), jnp.nan, jnp.stack(columns, -1))
    return _result(lower, roots, is_mirrored(a))


def unrolled_in_tiles(a: Array) -> Cholesky:
    return in_tiles(_unrolled, TILE, a)


def _unrolled(a: Array) -> Cholesky:
    """The arithmetic of `by_columns`, without the zeros above the diagonal."""
    a = barrier(jnp.moveaxis(a, (-2, -1), (0, 1)))
    columns: list[Array] = []
    for j in range(len(a)):
        rest = a[j:, j]
        for k, column in enumerate(columns):
            rest -= column[j - k :] * column[j - k][None]
        columns.append(barrier(rest / barrier(jnp.sqrt(rest[:1]))))
    padded = jnp.stack(
        [jnp.pad(column, [(j, 0)] + [(0, 0)] * (a.ndim - 2)) for j, column in enumerate(columns)]
    )
    roots = [column[0] for column in columns]
    lower = barrier(jnp.where(barrier(any_failed(roots))[None, None], jnp.nan, padded))
    lower = jnp.moveaxis(lower, (0, 1), (-1, -2))
    return _result(lower, roots, is_mirrored_with_batch_last(a))


def _result(lower: Array, roots: list[Array], mirrored: Array) -> Cholesky:
    return Cholesky(lower, logdet_from(roots), first_failed(roots), mirrored.astype(jnp.int32))


def loop_in_tiles(a: Array) -> Cholesky:
    return in_tiles(_in_panels, TILE, a)


def _in_panels(a: Array) -> Cholesky:
    n, a = a.shape[-1], batch_last(a)

    def step(start: int, stop: int, j: Array, lower: Array) -> Array:
        rest, row = _at(a, j, 1)[start:], _at(lower, j)
        for k in range(stop - 1):
            rest -= lower[start:, k] * row[k][None]
        rest = barrier(rest)
        root = barrier(jnp.sqrt(_at(rest, j - start)))
        column = jnp.where(indices_along(rest, 0) >= j - start, rest / root[None], 0)
        corner = jnp.int32(start), jnp.int32(j), *[jnp.int32(0)] * root.ndim
        return lax.dynamic_update_slice(lower, column[:, None], corner)

    # A loop for each panel of columns, which skips the rows above it and the columns after it.
    lower, panels = jnp.zeros_like(a), -(-n // _PANEL)
    for start, stop in itertools.pairwise(n * k // panels for k in range(panels + 1)):
        lower = lax.fori_loop(start, stop, functools.partial(step, start, stop), lower)
    roots = [lower[j, j] for j in range(n)]
    lower = barrier(jnp.where(barrier(any_failed(roots))[None, None], jnp.nan, lower[:n, :n]))
    return _result(jnp.moveaxis(lower, (0, 1), (-2, -1)), roots, is_mirrored_with_batch_last(a))


@marked_vjp
@with_vmap_as_batch
def vjp_in_a_loop(lower: Array, cotangent: Array) -> Array:
    return in_tiles(_vjp_of_tile, TILE, lower, cotangent)


def _vjp_of_tile(lower: Array, cotangent: Array) -> Array:
    """The recurrence of `entries.vjp`, with the batch last and a whole column at a time."""
    n = lower.shape[-1]
    lower, cotangent = (batch_last(x.mT)[:n, :n] for x in (lower, cotangent))
    rows = indices_along(lower[0], 0)

    def step(done: Array, gradient: Array) -> Array:
        j = n - 1 - done
        column, rest = _at(lower, j), 0.5 * _at(cotangent, j)
        root, corner = _at(column, j), _at(rest, j)
        for k in range(1, n):
            rest -= gradient[k] * column[k][None]
        below = barrier(jnp.where(rows > j, rest / root[None], 0))
        for k in range(1, n):
            corner -= below[k] * column[k]
        whole = barrier(jnp.where(rows == j, barrier(corner / root)[None], below))
        gradient = lax.dynamic_update_index_in_dim(gradient, whole, j, 0)
        return lax.dynamic_update_index_in_dim(gradient, whole, j, 1)

    gradient = lax.fori_loop(0, n, step, jnp.zeros_like(lower))
    return jnp.moveaxis(gradient, (0, 1), (-2, -1))
