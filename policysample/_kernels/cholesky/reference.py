"""The Cholesky factor and its VJP in plain JAX."""

import jax
import jax.numpy as jnp

from policysample._core.arrays import mirror_lower, where_rows
from policysample._core.types import Array
from policysample._kernels.cholesky.entries import Cholesky


def cholesky(a: Array) -> Cholesky:
    full = mirror_lower(a)
    corners = [jnp.linalg.cholesky(full[..., :j, :j]) for j in range(1, a.shape[-1] + 1)]
    failed = jnp.stack([~jnp.isfinite(corner).all((-2, -1)) for corner in corners], -1)
    lower = where_rows(failed.any(-1), jnp.nan, corners[-1])
    scales = jnp.sqrt(abs(jnp.linalg.diagonal(a)))
    mirrored = (abs(a - a.mT) <= 0.01 * scales[..., None] * scales[..., None, :]).all((-2, -1))
    logdet = 2 * jnp.log(jnp.linalg.diagonal(lower)).sum(-1)
    pivot = jnp.where(failed.any(-1), failed.argmax(-1), -1)
    return Cholesky(lower, logdet, pivot.astype(jnp.int32), mirrored.astype(jnp.int32))


def cholesky_vjp(lower: Array, cotangent: Array, mirrored: Array) -> Array:
    def factor(a: Array) -> Array:
        return jnp.linalg.cholesky(where_rows(mirrored == 0, mirror_lower(a), a))

    (gradient,) = jax.vjp(factor, lower @ lower.mT)[1](jnp.tril(cotangent))
    used = (abs(jnp.tril(cotangent)) > 0).any((-2, -1), keepdims=True)
    return jnp.where(jnp.isnan(lower), jnp.where(used, jnp.nan, 0), gradient)
