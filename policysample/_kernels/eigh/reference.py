"""The eigendecomposition in plain JAX."""

import jax.numpy as jnp

from policysample._core.arrays import where_rows
from policysample._core.types import Array


def eigh(a: Array) -> tuple[Array, Array]:
    invalid = ~jnp.isfinite(a).all((-2, -1))
    values, vectors = jnp.linalg.eigh(where_rows(invalid, 0, a))
    vectors *= jnp.sign(jnp.take_along_axis(vectors, abs(vectors).argmax(-2, keepdims=True), -2))
    return where_rows(invalid, jnp.nan, values), where_rows(invalid, jnp.nan, vectors)
