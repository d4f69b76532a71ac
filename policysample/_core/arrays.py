"""Casts, broadcasts and triangles that keep an array's digits and its sharding.

Numbers are computed in float32, or in float64 if they come so. Broadcasting here also aligns
shardings, which a select and a custom rule both need.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array, DTypeLike


def upcast(x: Array) -> Array:
    """`x` in the dtype that it is computed in. Every read of a 16-bit input goes through this."""
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return _through_its_bits(x)
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def upcast_half(x: Array) -> Array:
    """`upcast` for 16-bit floats alone, so that integers and Python numbers stay what they are."""
    return upcast(x) if x.dtype in (jnp.bfloat16, jnp.float16) else x


@jax.custom_jvp
def _through_its_bits(x: Array) -> Array:
    """XLA may drop a cast down and up again, in some reads of an array and not in others.

    It cannot see through integer work. `lax.reduce_precision` would miss float16's subnormals.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint16)
    if x.dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)
    size = lax.bitcast_convert_type(bits & 0x7FFF, jnp.float16).astype(jnp.float32)
    return jnp.where(bits > 0x7FFF, -size, size)


_through_its_bits.defjvps(lambda tangent, _, __: tangent.astype(jnp.float32))


def promote(*arrays: Array) -> list[Array]:
    """The arrays in one computing dtype. Python numbers follow the others."""
    wide = any(x.dtype == jnp.float64 and not jax.typeof(x).weak_type for x in arrays)
    return [upcast(x).astype(jnp.float64 if wide else jnp.float32) for x in arrays]


def is_half(dtype: DTypeLike) -> bool:
    """Whether this floating-point dtype is narrower than float32."""
    return jnp.finfo(dtype).bits < 32


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """The value that `x` takes in `dtype`, in the dtype that it is computed in."""
    if is_half(dtype):
        return upcast(x.astype(dtype))
    return lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant).astype(dtype)


def half_step(x: Array, direction: Array | float, dtype: DTypeLike) -> Array:
    """How far a number may lie from `x`, in this direction, and still round to it in `dtype`."""
    own, limits = jnp.finfo(x.dtype), jnp.finfo(dtype)
    x = lax.stop_gradient(x)
    # The steps just below a power of two are half as long.
    size = jnp.abs(x) * jnp.where(x * direction < 0, 1 - own.epsneg, 1).astype(x.dtype)
    bits = lax.bitcast_convert_type(size, f"uint{own.bits}")
    power = lax.bitcast_convert_type(bits >> own.nmant << own.nmant, x.dtype)
    least = max(float(limits.smallest_subnormal) / 2, float(own.smallest_normal))
    return jnp.maximum(power * (float(limits.eps) / 2), least)


def strongly_typed(x: jax.typing.ArrayLike) -> Array:
    """A Python number in a state would change the type of a scan's carry."""
    x = jnp.asarray(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x


def broadcast_like(x: Array, like: Array) -> Array:
    """`x`, broadcast with `like` and sharded wherever either is. XLA drops the addition."""
    x, like = jnp.broadcast_arrays(x, like)
    return x + jnp.zeros_like(like, x.dtype)


def promote_and_broadcast(*arrays: Array) -> list[Array]:
    """The arrays in one computing dtype, one shape and one sharding."""
    like = functools.reduce(broadcast_like, arrays)
    return [broadcast_like(x, like) for x in promote(*arrays)]


def indices_along(like: Array, axis: int) -> Array:
    """Each entry's int32 index along `axis`, with the shape and sharding of `like`."""
    return broadcast_like(lax.broadcasted_iota(jnp.int32, like.shape, axis % like.ndim), like)


def where_rows(rows: Array, placeholder: Array | float, x: Array) -> Array:
    """`x`, with `placeholder` in the chosen `rows`, whose shape leads that of `x`."""
    return jnp.where(jnp.expand_dims(rows, range(rows.ndim, x.ndim)), placeholder, x)


def identity_like(a: Array) -> Array:
    """Identity matrices, with the shape and dtype of `a`."""
    return (indices_along(a, -2) == indices_along(a, -1)).astype(a.dtype)


def symmetrize(a: Array) -> Array:
    """The mean of `a` and its transpose, formed so that it cannot overflow."""
    return 0.5 * a + 0.5 * a.mT


def below_diagonal(a: Array) -> Array:
    """Each entry's row minus its column."""
    return indices_along(a, -2) - indices_along(a, -1)


def mirror_lower(a: Array) -> Array:
    """The symmetric matrices with the lower triangles of `a`."""
    return jnp.where(below_diagonal(a) >= 0, a, a.mT)


def lower_half(a: Array) -> Array:
    """The lower triangle, with its diagonal halved."""
    below = below_diagonal(a)
    return jnp.where(below > 0, a, jnp.where(below == 0, 0.5 * a, 0))
