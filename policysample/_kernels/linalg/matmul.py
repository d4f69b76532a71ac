"""Products of small matrices, at full precision."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import indices_along
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.linalg.sizes import crossover

# From 8 columns, a CPU makes a library call of each outer product.
_UNROLLED_ON_CPU, _UNROLLED_ON_GPU = crossover(7), crossover(8)
_MATVEC_UNROLLED_ON_CPU = crossover(24)


def matmul_reference(*matrices: Array) -> Array:
    return functools.reduce(_library_matmul, matrices)


def matmul(*matrices: Array) -> Array:
    """The matrix product, at full precision."""
    return functools.reduce(_product_of_two, matrices)


def _product_of_two(a: Array, b: Array) -> Array:
    widest = max(a, a.mT, b, key=lambda x: x.shape[-1])
    cpu = _sum_of_outer_products if _UNROLLED_ON_CPU(widest) else _library_matmul
    gpu = _sum_of_products if _UNROLLED_ON_GPU(widest) else _library_matmul
    return by_backend(a, b, cpu=cpu, gpu=gpu)


def lower_matvec_reference(lower: Array, x: Array) -> Array:
    return _library_matmul(jnp.tril(lower), x[..., None])[..., 0]


@jax.custom_jvp
def lower_matvec(lower: Array, x: Array) -> Array:
    """`tril(lower) @ x` for vectors `[..., n]`, whose batch has as many axes as that of `lower`."""
    if lower.shape[:-1] != x.shape or x.size == 0:
        return _library_lower_matvec(lower, x)
    cpu = _unless_shared if _MATVEC_UNROLLED_ON_CPU(x) else _library_lower_matvec
    gpu = _sum_of_columns if _UNROLLED_ON_GPU(x) else _library_lower_matvec
    return by_backend(lower, x, cpu=cpu, gpu=gpu)


lower_matvec.defjvps(
    lambda tangent, _, __, x: _library_lower_matvec(tangent, x),
    lambda tangent, _, lower, __: _library_lower_matvec(lower, tangent),
)


def _sum_of_columns(lower: Array, x: Array) -> Array:
    rows = indices_along(x, -1)
    columns = [jnp.where(rows >= k, lower[..., k], 0) * x[..., k, None] for k in range(x.shape[-1])]
    return functools.reduce(lax.add, columns)


_unless_shared = jax.custom_batching.custom_vmap(_sum_of_columns)


@_unless_shared.def_vmap
def _mapped_matvec(_: int, is_mapped: list[bool], *arrays: Array) -> tuple[Array, bool]:
    """Vectors that share a matrix under `vmap` take one product, as they do in a batch."""
    if all(is_mapped):
        return _unless_shared(*arrays), True
    return jax.vmap(_library_lower_matvec, [0 if x else None for x in is_mapped])(*arrays), True


def _library_lower_matvec(lower: Array, x: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", jnp.tril(lower), x, precision=lax.Precision.HIGHEST)


def _sum_of_outer_products(a: Array, b: Array) -> Array:
    # Without the barrier, XLA would compute each entry of an operand once for every use.
    a, b = barrier(a), barrier(b)
    terms = [a[..., :, k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])]
    return functools.reduce(lax.add, terms) if terms else _library_matmul(a, b)


def _sum_of_products(a: Array, b: Array) -> Array:
    """One reduction, which a GPU fuses with its neighbours, as it does not a library call."""
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def _library_matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
