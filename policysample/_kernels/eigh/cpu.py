"""Round-robin Jacobi, for many small matrices at once on a CPU.

Matrices are `[n, n, ...]`: with the batch last, every step is one vectorized loop over it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import broadcast_like
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier
from policysample._kernels.eigh import formulas
from policysample._kernels.linalg.batches import TILE, in_tiles

# Matrices in a tile, where not `TILE`. Each tile stops at its own convergence.
_TILES = {2: 1024, 3: 512, 4: 256, 5: 128, 6: 128, 7: 128}

_Pair = tuple[Array, Array]


class _Round(NamedTuple):
    """Where one round's rotations read. Only the upper triangle is kept, an entry a row."""

    partner: Array  # Of each index.
    corners: Array  # Of each index's pair: both diagonal entries, then the one between.
    sources: Array  # Of each entry: it with the partner for its row, for its column, and for both.
    kept: Array  # Whether an entry outlasts the round.


def eigh(a: Array) -> _Pair:
    n = a.shape[-1]
    return in_tiles(_decompose, _TILES.get(n, TILE), a)


def _decompose(a: Array) -> _Pair:
    batch_last = barrier(jnp.moveaxis(a, (-2, -1), (0, 1)))
    matrix, unit = formulas.scaled(batch_last, (0, 1), formulas.JACOBI_RANGE)
    values, rows = _diagonalize(matrix)
    leading = barrier(formulas.leading_entry(jnp.unstack(rows, axis=1)))
    vectors = barrier(formulas.with_sign_rule(rows, leading[:, None], unit[None, None]))
    return jnp.moveaxis(values, 0, -1) * unit[..., None], jnp.moveaxis(vectors, (0, 1), (-1, -2))


def _diagonalize(matrix: Array) -> _Pair:
    """Ascending eigenvalues, and eigenvectors as rows."""
    n = len(matrix)
    identity = broadcast_like(_leading(np.eye(n, dtype=matrix.dtype), matrix), matrix)
    rounds, (rows, columns) = _rounds(n), _triangle(n)

    def unconverged(state: tuple[Array, _Pair]) -> Array:
        sweeps, (entries, _) = state
        coupled = formulas.is_coupled(
            _at(entries, rows[n:]), _at(entries, columns[n:]), entries[n:]
        )
        return (sweeps < formulas.MOST_SWEEPS) & (barrier(coupled.astype(jnp.float32)).sum() > 0)

    def rotate(pair: _Pair, round_: _Round) -> tuple[_Pair, None]:
        return _rotate(*pair, round_), None

    def sweep(state: tuple[Array, _Pair]) -> tuple[Array, _Pair]:
        # Two rounds a step write back into the first buffer, which saves a copy.
        return state[0] + 1, lax.scan(rotate, state[1], rounds, unroll=2)[0]

    start = _at(matrix, rows, columns), identity
    _, (entries, vectors) = lax.while_loop(unconverged, sweep, (jnp.int32(0), start))
    return _ascending(entries[:n], vectors)


def _triangle(n: int) -> np.ndarray:
    """The row and the column of each entry that is kept, with the diagonal first."""
    return np.hstack([np.diag_indices(n), np.triu_indices(n, 1)]).astype(np.int32)


def _rounds(n: int) -> _Round:
    rows, columns = _triangle(n)
    place, own, partner = np.zeros((n, n), np.int32), np.arange(n, dtype=np.int32), _pairings(n)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    corners = np.minimum(own, partner), np.maximum(own, partner), place[own, partner]
    other_rows, other_columns = partner[:, rows], partner[:, columns]
    sources = (
        place[other_rows, columns],
        place[rows, other_columns],
        place[other_rows, other_columns],
    )
    kept = (other_rows != columns) | (rows == columns)
    return _Round(*map(jnp.asarray, (partner, np.stack(corners, 1), np.stack(sources, 1), kept)))


def _pairings(n: int) -> np.ndarray:
    """Each index's partner in each round, such that every pair meets once. Some sit a round out."""
    rounds = n - 1 + n % 2
    partners = (2 * np.arange(rounds)[:, None] - np.arange(n)) % rounds
    if n > rounds:
        partners[:, -1] = np.arange(rounds)
        np.fill_diagonal(partners, n - 1)
    return partners.astype(np.int32)


def _rotate(entries: Array, vectors: Array, round_: _Round) -> _Pair:
    """Zero the entry between each index and its partner. A converged result stays as it is."""
    partner = round_.partner
    own = jnp.arange(len(partner), dtype=jnp.int32)
    tan = formulas.rotation_tangent(*(_at(entries, index) for index in round_.corners))
    tan = jnp.where(_leading(own < partner, tan), -tan, tan)
    tan = jnp.where(_leading(own != partner, tan), tan, 0)
    # LLVM vectorizes none of these loops if they fuse.
    tan = barrier(tan)
    cos = barrier(1 / jnp.sqrt(1 + tan * tan))

    rows, columns = _triangle(len(partner))
    below, beside, across = (_at(entries, index) for index in round_.sources)
    row_tan = _at(tan, rows)
    entries = entries + row_tan * below + _at(tan, columns) * (beside + row_tan * across)
    entries = jnp.where(
        _leading(round_.kept, entries), _at(cos, rows) * _at(cos, columns) * entries, 0
    )
    vectors = cos[:, None] * (vectors + tan[:, None] * _at(vectors, partner))
    return barrier(entries), barrier(vectors)


def _ascending(values: Array, vectors: Array) -> _Pair:
    """Sort by counting, which is elementwise over the batch."""
    values, n = barrier(values), len(values)
    index = _leading(np.arange(n, dtype=np.int32), values)
    before = [
        (values[j : j + 1] < values) | (values[j : j + 1] == values) & (j < index) for j in range(n)
    ]
    rank = barrier(jnp.sum(jnp.stack(before), 0, dtype=jnp.int32))
    lands = [rank[i : i + 1] == index for i in range(n)]
    sorted_values, sorted_vectors = values, vectors
    for i, here in enumerate(lands):
        sorted_values = jnp.where(here, values[i : i + 1], sorted_values)
        sorted_vectors = jnp.where(here[:, None], vectors[i : i + 1], sorted_vectors)
    return sorted_values, barrier(sorted_vectors)


def _at(x: Array, *index: Array | slice) -> Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _leading(x: Array | np.ndarray, like: Array) -> Array:
    """`x` on the first axes of an array of the rank of `like`."""
    return jnp.expand_dims(x, range(x.ndim, like.ndim))
