"""A log-determinant with its gradient, marked where the matrix is invalid."""

from typing import NamedTuple

import jax.numpy as jnp

from policysample._core.arrays import where_rows
from policysample._core.types import Array
from policysample._kernels.linalg.invalid import used_nan
from policysample._kernels.linalg.triangles import fold_unless_mirrored
from policysample._kernels.xla.backend import materialize

# The `failure` of a matrix whose upper triangle is neither zero nor mirrored.
NOT_SYMMETRIC = -2


class Logdet(NamedTuple):
    """`value` is NaN for an invalid matrix, and `gradient` is `used_nan`."""

    value: Array
    failure: Array  # The first failed pivot, `NOT_SYMMETRIC`, or -1.
    gradient: Array


def marked_value(value: Array, failed_pivot: Array, general: Array) -> tuple[Array, Array]:
    """The value and the failure, given a value that is not finite after a failed pivot."""
    valid = ~general & (jnp.abs(value) < jnp.inf)
    failure = jnp.where(general & (failed_pivot < 0), NOT_SYMMETRIC, failed_pivot)
    return jnp.where(valid, value, jnp.nan), failure


def marked_gradient(inverse: Array, value: Array, mirrored: Array) -> Array:
    """From the symmetric inverse, and the value that `marked_value` gave."""
    invalid, mirrored = materialize((jnp.isnan(value), mirrored))
    return where_rows(invalid, used_nan(value.dtype), fold_unless_mirrored(mirrored, inverse))
