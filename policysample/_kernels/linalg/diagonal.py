"""The main diagonal of a batch of matrices."""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import identity_like
from policysample._core.types import Array


def diagonal_reference(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


@jax.custom_jvp
def diagonal(a: Array) -> Array:
    """A strided slice, since `jnp.diagonal` is a gather, and slower."""
    n = a.shape[-1]
    flat = a.reshape(*a.shape[:-2], n * n)
    return lax.slice_in_dim(flat, 0, n * n, n + 1, axis=-1)


# The gradient of a strided slice would run as scalar code, and that of a select does not.
diagonal.defjvps(lambda tangent, _, a: jnp.where(identity_like(a) == 1, tangent, 0).sum(-1))
