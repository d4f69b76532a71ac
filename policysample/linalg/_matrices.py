"""Small pieces of matrix arithmetic that the factorisations and their rules share."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_float
from policysample._numerics import laid_out_like
from policysample._types import Array, ArrayLike
from policysample.linalg._crossovers import PRODUCT, by_size


def as_square(function: str, name: str, value: ArrayLike) -> Array:
    """A floating-point array whose last two axes are equal."""
    return check_square(function, name, as_float(function, name, value))


def check_square(function: str, name: str, a: Array) -> Array:
    """`a`, given that its last two axes are equal."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{function}: {name} must have shape [..., n, n], got {a.shape}")
    return a


def positions(like: Array, axis: int) -> Array:
    """Each entry's index along `axis`."""
    return laid_out_like(lax.broadcasted_iota(jnp.int32, like.shape, axis % like.ndim), like)


def identity_like(a: Array) -> Array:
    """Identity matrices, with the shape and dtype of `a`."""
    return (positions(a, -2) == positions(a, -1)).astype(a.dtype)


def diagonal(a: Array) -> Array:
    """The main diagonal, as a strided slice: `jnp.diagonal` is a gather, and slower."""
    n = a.shape[-1]
    flat = a.reshape(*a.shape[:-2], n * n)
    return lax.slice_in_dim(flat, 0, n * n, n + 1, axis=-1)


@jax.custom_jvp
def diagonal_for_gradients(a: Array) -> Array:
    """`diagonal`, whose gradient is a select. That of a strided slice runs as scalar code."""
    return diagonal(a)


diagonal_for_gradients.defjvps(
    lambda tangent, _, a: jnp.where(positions(a, -2) == positions(a, -1), tangent, 0).sum(-1)
)


def unless(bad: Array, stand_in: Array | float, x: Array) -> Array:
    """`x`, with a stand-in for the rows that are `bad`, which has the batch shape."""
    return jnp.where(jnp.expand_dims(bad, range(bad.ndim, x.ndim)), stand_in, x)


def symmetrise(a: Array) -> Array:
    """The mean of `a` and its transpose, formed so that it cannot overflow."""
    return 0.5 * a + 0.5 * a.mT


def product(*matrices: Array) -> Array:
    """The matrix product, at full precision."""
    return functools.reduce(_product_of_two, matrices)


def _product_of_two(a: Array, b: Array) -> Array:
    size = max(*a.shape[-2:], b.shape[-1])
    return by_size(PRODUCT, size, sum_of_outer_products, library_product, a, b)


@jax.custom_jvp
def lower_times(lower: Array, x: Array) -> Array:
    """`tril(lower) @ x` for vectors `[..., n]`, whose batch has as many axes as that of `lower`."""
    if lower.shape[:-1] != x.shape or x.size == 0:
        return _library_lower_times(lower, x)
    return by_size(PRODUCT, x.shape[-1], _sum_of_columns, _library_lower_times, lower, x)


lower_times.defjvps(
    lambda tangent, _, __, x: _library_lower_times(tangent, x),
    lambda tangent, _, lower, __: _library_lower_times(lower, tangent),
)


def _sum_of_columns(lower: Array, x: Array) -> Array:
    rows = positions(x, -1)
    columns = [jnp.where(rows >= k, lower[..., k], 0) * x[..., k, None] for k in range(x.shape[-1])]
    return functools.reduce(lax.add, columns)


def _library_lower_times(lower: Array, x: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", jnp.tril(lower), x, precision=lax.Precision.HIGHEST)


def sum_of_outer_products(a: Array, b: Array) -> Array:
    # Without the barrier, XLA would compute each entry of an operand once for every use.
    a, b = lax.optimization_barrier(a), lax.optimization_barrier(b)
    terms = [a[..., :, k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])]
    return functools.reduce(lax.add, terms) if terms else library_product(a, b)


def library_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
