"""The log-determinant and its gradient in plain JAX."""

import jax.numpy as jnp

from policysample._core.arrays import mirror_lower, where_rows
from policysample._core.types import Array
from policysample._kernels.cholesky.reference import cholesky
from policysample._kernels.logdet.xla import NOT_SYMMETRIC, Logdet


def logdet(a: Array) -> tuple[Array, Array]:
    _, value, pivot, mirrored = cholesky(a)
    general = (mirrored == 0) & (jnp.triu(a, 1) != 0).any((-2, -1)) & (pivot < 0)
    return jnp.where(general, jnp.nan, value), jnp.where(general, NOT_SYMMETRIC, pivot)


def with_gradient(a: Array) -> Logdet:
    value, failure = logdet(a)
    inverse = jnp.linalg.inv(mirror_lower(a))
    folded = jnp.tril(inverse) + jnp.tril(inverse, -1)
    gradient = where_rows(cholesky(a).mirrored == 0, folded, inverse)
    return Logdet(value, failure, where_rows(failure != -1, jnp.nan, gradient))
