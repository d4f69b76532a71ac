"""The Cholesky factor of the matrices whose lower triangles `[..., n, n]` holds, and its VJP."""

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from policysample._core.arrays import lower_half, mirror_lower, where_rows
from policysample._core.types import Array
from policysample._kernels.cholesky import cpu, entries, library, reference
from policysample._kernels.cholesky.entries import Cholesky
from policysample._kernels.dispatch import Implementation, Operation
from policysample._kernels.linalg.batches import with_vmap_as_batch
from policysample._kernels.linalg.invalid import with_placeholder
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.sizes import crossover, either, kernels, up_to
from policysample._kernels.linalg.triangles import diagonal
from policysample._kernels.solve import triangular_inverse

_SMALL_AND_MANY = crossover(8, smallest=4, least_batch=256)
_MEDIUM_AND_MANY = crossover(32, older=0, smallest=9, least_batch=64)
_VJP_LOOPS = either(crossover(12, older=0), crossover(20, older=0, least_batch=64))

cholesky = Operation(
    "cholesky",
    reference.cholesky,
    Implementation("tiles", "cpu", cpu.unrolled_in_tiles, up_to(32), _SMALL_AND_MANY),
    Implementation("loop", "cpu", cpu.loop_in_tiles, up_to(32), _MEDIUM_AND_MANY),
    Implementation("columns", "cpu", cpu.by_columns, up_to(32), crossover(24, older=8)),
    Implementation("entries", "gpu", entries.cholesky, up_to(8), crossover(8)),
    Implementation("library", "any", library.cholesky),
    *kernels(__name__, "cholesky", up_to(16)),
    core_ndim=2,
)

# It takes the factor, its cotangent and `Cholesky.mirrored`.
cholesky_vjp = Operation(
    "cholesky_vjp",
    reference.cholesky_vjp,
    Implementation("loop", "cpu", cpu.vjp_in_a_loop, up_to(32), _VJP_LOOPS),
    Implementation("solves", "cpu", library.vjp_by_solves),
    Implementation("inverse", "gpu", library.vjp_by_inverse),
    *kernels(__name__, "vjp", up_to(16)),
    core_ndim=2,
)


@jax.custom_jvp
def cholesky_factor(a: Array) -> Cholesky:
    """`cholesky`, with derivatives in the lower triangle. They are zero for an invalid matrix."""
    if a.size == 0:
        zeros = a.sum((-2, -1))
        return Cholesky(a, zeros, zeros.astype(jnp.int32) - 1, zeros.astype(jnp.int32) + 1)
    return with_vmap_as_batch(lambda a: cholesky(a))(a)


@cholesky_factor.defjvp
def _cholesky_factor_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Cholesky, Cholesky]:
    result = cholesky_factor(*primals)
    lower, invalid = with_placeholder(result.lower)
    inverse = triangular_inverse(lower)
    whitened = matmul(inverse, where_rows(invalid, 0, mirror_lower(*tangents)), inverse.mT)
    lower_dot, logdet_dot = matmul(lower, lower_half(whitened)), diagonal(whitened).sum(-1)
    return result, Cholesky(lower_dot, logdet_dot, *map(zero_from_primal, result[2:]))
