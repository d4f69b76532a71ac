"""The eigendecomposition of the symmetric part of `[..., n, n]`. It has no derivative of its own.

The result is the ascending eigenvalues and the eigenvectors as columns, or NaN throughout for a
matrix that is not finite.
"""

import jax.numpy as jnp

from policysample._core.types import Array
from policysample._kernels.dispatch import Implementation, Operation
from policysample._kernels.eigh import cpu, library, reference
from policysample._kernels.linalg.batches import with_vmap_as_batch
from policysample._kernels.linalg.sizes import crossover, either, kernels, up_to

_JACOBI_WINS = either(crossover(8, older=4), crossover(16, older=4, least_batch=32))

eigh = Operation(
    "eigh",
    reference.eigh,
    Implementation("jacobi", "cpu", cpu.eigh, up_to(16), _JACOBI_WINS),
    Implementation("lapack", "cpu", library.by_lapack),
    Implementation("cusolver", "gpu", library.in_chunks),
    *kernels(__name__, "eigh", up_to(8)),
    core_ndim=2,
)


@with_vmap_as_batch
def symmetric_eigh(a: Array) -> tuple[Array, Array]:
    """`eigh`, for any batch. The implementations see a mapped axis as part of it."""
    return (jnp.zeros(a.shape[:-1], a.dtype), a) if a.size == 0 else eigh(a)
