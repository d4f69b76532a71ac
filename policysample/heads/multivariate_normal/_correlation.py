"""A well-conditioned correlation matrix from unconstrained numbers.

Used directly as a triangular factor, they would give a condition number that grows exponentially
with the matrix's size.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import identity_like, indices_along
from policysample._core.types import Array
from policysample._kernels.cholesky import cholesky_factor
from policysample._kernels.linalg.matmul import matmul

_SMALLEST_EIGENVALUE = 0.01


def correlation_factor(pairs: Array, size: int) -> Array:
    """The Cholesky factor `[..., size, size]`, from one number per pair in `tril_indices` order."""
    source = np.full((size, size), pairs.shape[-1] + 1, np.int32)
    source[np.tril_indices(size, -1)] = np.arange(pairs.shape[-1])
    # The other entries are out of range, so no gradients collide. The padding is for a size of 1.
    rows = (
        jnp.pad(pairs, [(0, 0)] * (pairs.ndim - 1) + [(0, 1)])
        .at[..., source]
        .get(mode="fill", fill_value=0)
    )
    rows += identity_like(rows)
    rows /= lax.stop_gradient(jnp.abs(rows).max(-1, keepdims=True))  # So that no square overflows.
    rows /= jnp.sqrt((rows * rows).sum(-1, keepdims=True))
    cosines = (1 - _SMALLEST_EIGENVALUE) * matmul(rows, rows.mT)
    correlations = jnp.where(indices_along(rows, -2) == indices_along(rows, -1), 1, cosines)
    return cholesky_factor(correlations).lower
