"""Round-robin Jacobi, for many small symmetric matrices at once.

Matrices are `[n, n, ...]`: with the batch last, every step is one vectorised loop over it.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._numerics import laid_out_like
from policysample._types import Array
from policysample.linalg._matrices import positions

# Convergence is quadratic and takes under ten sweeps. This only keeps the loop finite.
_MOST_SWEEPS = 40

_Pair = tuple[Array, Array]


def diagonalise(matrix: Array) -> _Pair:
    """Ascending eigenvalues, and eigenvectors as rows, given a largest entry of about 1."""
    n = len(matrix)
    identity = laid_out_like(_leading(np.eye(n, dtype=matrix.dtype), matrix), matrix)
    negligible = float(jnp.finfo(matrix.dtype).eps) / 2

    def unconverged(state: tuple[Array, _Pair]) -> Array:
        sweeps, (matrix, _) = state
        largest = jnp.where(positions(matrix, 0) < positions(matrix, 1), jnp.abs(matrix), 0).max()
        return (sweeps < _MOST_SWEEPS) & (largest > negligible)

    def rotate(pair: _Pair, partner: Array) -> tuple[_Pair, None]:
        return _rotate(*pair, partner, negligible), None

    def sweep(state: tuple[Array, _Pair]) -> tuple[Array, _Pair]:
        # Two rounds a step write back into the first buffer, which saves a copy.
        return state[0] + 1, lax.scan(rotate, state[1], jnp.asarray(_pairings(n)), unroll=2)[0]

    _, (matrix, vectors) = lax.while_loop(unconverged, sweep, (jnp.int32(0), (matrix, identity)))
    return _ascending(jnp.stack([matrix[i, i] for i in range(n)]), vectors)


def _pairings(n: int) -> np.ndarray:
    """Each index's partner in each round, such that every pair meets once. Some sit a round out."""
    rounds = n - 1 + n % 2
    partners = (2 * np.arange(rounds)[:, None] - np.arange(n)) % rounds
    if n > rounds:
        partners[:, -1] = np.arange(rounds)
        np.fill_diagonal(partners, n - 1)
    return partners.astype(np.int32)


def _rotate(matrix: Array, vectors: Array, partner: Array, negligible: float) -> _Pair:
    """Zero the entry between each index and its partner. A converged result stays as it is."""
    own = jnp.arange(len(partner), dtype=jnp.int32)
    first, second = jnp.minimum(own, partner), jnp.maximum(own, partner)
    coupling = _at(matrix, first, second)
    gap = _at(matrix, second, second) - _at(matrix, first, first)
    size = 2 * coupling / (jnp.abs(gap) + jnp.sqrt(gap * gap + 4 * coupling * coupling))
    tan = jnp.where((gap < 0) == _leading(own < partner, gap), size, -size)
    tan = jnp.where(_leading(own != partner, gap) & (jnp.abs(coupling) > negligible), tan, 0)
    # LLVM vectorises none of these loops if they fuse.
    tan = lax.optimization_barrier(tan)
    cos = lax.optimization_barrier(1 / jnp.sqrt(1 + tan * tan))

    def rotated_rows(x: Array) -> Array:
        return lax.optimization_barrier(cos[:, None] * (x + tan[:, None] * _at(x, partner)))

    matrix = rotated_rows(matrix)
    matrix = cos[None] * (matrix + tan[None] * _at(matrix, slice(None), partner))
    kept = (partner[:, None] != own[None]) | (own == partner)[:, None]
    matrix = lax.optimization_barrier(jnp.where(_leading(kept, matrix), matrix, 0))
    return matrix, rotated_rows(vectors)


def _ascending(values: Array, vectors: Array) -> _Pair:
    """Sort by counting, which is elementwise over the batch."""
    values, n = lax.optimization_barrier(values), len(values)
    index = _leading(np.arange(n, dtype=np.int32), values)
    before = [
        (values[j : j + 1] < values) | (values[j : j + 1] == values) & (j < index) for j in range(n)
    ]
    rank = lax.optimization_barrier(jnp.sum(jnp.stack(before), 0, dtype=jnp.int32))
    lands = [rank[i : i + 1] == index for i in range(n)]
    sorted_values, sorted_vectors = values, vectors
    for i, here in enumerate(lands):
        sorted_values = jnp.where(here, values[i : i + 1], sorted_values)
        sorted_vectors = jnp.where(here[:, None], vectors[i : i + 1], sorted_vectors)
    return sorted_values, lax.optimization_barrier(sorted_vectors)


def _at(x: Array, *index: Array | slice) -> Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _leading(x: Array | np.ndarray, like: Array) -> Array:
    """`x` on the first axes of an array of the rank of `like`."""
    return jnp.expand_dims(x, range(x.ndim, like.ndim))
