"""The eigendecomposition through LAPACK or cuSOLVER."""

import functools
import math

import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along
from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array
from policysample._kernels.eigh import formulas
from policysample._kernels.linalg.batches import call_library
from policysample._kernels.linalg.sizes import batch_size
from policysample._kernels.linalg.triangles import diagonal
from policysample._kernels.xla.backend import materialize

# Up to this size the sign rule is unrolled, which on a CPU is ten times as fast as its reductions.
_UNROLLED_SIGN_RULE = 32
# cuSOLVER raises an error at 2**21 matrices. This many already keep a GPU busy for a millisecond.
_CHUNK = 2**16


def eigh(a: Array, *, ordered: bool = True) -> tuple[Array, Array]:
    """`ordered` by a falling diagonal, the QR iteration keeps the digits of small eigenvalues."""
    matrix, unit = formulas.scaled(a, (-2, -1), formulas.LIBRARY_RANGE)
    syev = functools.partial(lax.linalg.eigh, symmetrize_input=False)
    if ordered:
        rank, order = _falling(jnp.abs(diagonal(matrix)))
        matrix = _take_rows(materialize(_take_rows(matrix, order)).mT, order)
    vectors, values = call_library(syev, matrix.mT)
    vectors = materialize(_take_rows(vectors, rank)) if ordered else vectors
    leading, unit = materialize(_leading_entries(vectors))[..., None, :], unit[..., None]
    return values * unit, formulas.with_sign_rule(vectors, leading, unit[..., None])


def by_lapack(a: Array) -> tuple[Array, Array]:
    """Above 25 rows LAPACK divides and conquers, which loses small eigenvalues in any order."""
    return eigh(a, ordered=a.shape[-1] <= 25)


def in_chunks(a: Array) -> tuple[Array, Array]:
    if batch_size(a) <= _CHUNK:
        return eigh(a)
    specs = spec_of(a[..., 0]), spec_of(a)
    return partitioned_by_xla(_interleaved, a, out_specs=specs)


def _interleaved(a: Array) -> tuple[Array, Array]:
    """Each chunk takes matrices from the whole batch, so a sharded one stays where it is."""
    *batch, n, _ = a.shape
    count = math.prod(batch)
    chunks = 1 << ((count - 1) // _CHUNK).bit_length()
    padded = jnp.pad(a.reshape(count, n, n), [(0, -count % chunks), (0, 0), (0, 0)])
    results = lax.map(eigh, padded.reshape(-1, chunks, n, n).swapaxes(0, 1))
    values, vectors = (lax.collapse(x.swapaxes(0, 1), 0, 2)[:count] for x in results)
    return values.reshape(*batch, n), vectors.reshape(a.shape)


def _falling(sizes: Array) -> tuple[Array, Array]:
    """Each entry's place in falling order, and the entry at each place. Counting beats a sort."""
    sizes = materialize(sizes)
    other, own = jnp.broadcast_arrays(sizes[..., :, None], sizes[..., None, :])
    row, column = indices_along(own, -2), indices_along(own, -1)
    rank = materialize(((other > own) | (other == own) & (row < column)).sum(-2, dtype=jnp.int32))
    return rank, materialize(jnp.where(rank[..., :, None] == column, row, 0).max(-2))


def _take_rows(a: Array, rows: Array) -> Array:
    return jnp.take_along_axis(a, rows[..., None], -2, mode="promise_in_bounds")


def _leading_entries(vectors: Array) -> Array:
    """A number with the sign of each column's `leading_entry`."""
    n = vectors.shape[-1]
    if n <= _UNROLLED_SIGN_RULE:
        return formulas.leading_entry(jnp.unstack(vectors, axis=-2))
    sizes = jnp.abs(vectors)
    is_large = sizes >= formulas.NEARLY * sizes.max(-2, keepdims=True)
    # The least code is the first large entry's, and it is odd if that entry is negative.
    codes = (2 * indices_along(vectors, -2) + (vectors < 0).astype(jnp.int32)).astype(jnp.float32)
    first = jnp.where(is_large, codes, 2 * n).min(-2)
    return (-(first.astype(jnp.int32) & 1)).astype(vectors.dtype)
