"""Reading the rows of a data set by their ids.

The ids are stored first, or a CPU works out a row's id again for each number in it.
"""

import functools
import math

import jax
import jax.numpy as jnp

from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array
from policysample._kernels.xla.backend import materialize


def wrap_ids(ids: Array, length: int, outside: Array, invalid: int) -> Array:
    """Count negative ids from the end, and replace those that are `outside` by `invalid`."""
    return materialize(jnp.where(outside, invalid, jnp.where(ids < 0, ids + length, ids)))


@jax.jit(static_argnums=2)
def take_rows(x: Array, ids: Array, batch_axes: int) -> Array:
    """Rows counted over the first `batch_axes` axes. An id out of range reads some other row."""
    take = functools.partial(_take_rows, batch_axes)
    return partitioned_by_xla(take, x, materialize(ids), out_specs=spec_of(ids))


def _take_rows(batch_axes: int, x: Array, ids: Array) -> Array:
    row_shape = x.shape[batch_axes:]
    if not x.size:
        return jnp.zeros(ids.shape + row_shape, x.dtype)
    rows = x.reshape(-1, math.prod(row_shape))  # One long inner loop copies fastest.
    return rows.at[ids].get(mode="clip", wrap_negative_indices=False).reshape(ids.shape + row_shape)
