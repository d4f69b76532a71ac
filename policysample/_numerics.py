"""Arithmetic that XLA turns into one vectorised loop."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._types import Array

_Term = TypeVar("_Term")

# exp() of this is zero in every dtype, and a product with it is still finite.
LOG_ZERO = -1000.0
# float32 numbers in the vectors that XLA uses on a CPU.
LANES = 8
# On jax 0.10.2, a CPU's maximum of a large array skips NaN. This is the first release known not to.
MAXIMUM_SEES_NAN = jax.__version_info__ >= (0, 12, 2)

_LN2_HIGH, _LN2_LOW = 355 / 512, np.log(2).item() - 355 / 512
# Minimax on |r| <= ln(2) / 2 with exp(0) exact: relative error 3e-9 before rounding.
_EXP_SERIES = (1.0, 1.0, 0.499999934, 0.166665205, 0.0416683899, 0.00836873726, 0.00138145659)
# Minimax for 2**r on |r| <= 1/2 with 2**0 exact: relative error 1e-7.
_EXP2_SERIES = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647276)


def widen(x: Array) -> Array:
    """`x` in the dtype it is computed in: float64 stays, all else becomes float32."""
    return x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def narrow(x: Array, dtype: np.dtype) -> Array:
    """`x.astype(dtype)`. A CPU rounds to bfloat16 twice as fast when it is spelled out."""
    if (x.dtype, dtype) != (jnp.float32, jnp.bfloat16):
        return x.astype(dtype)
    return lax.platform_dependent(x, cpu=_to_bfloat16, default=lambda x: x.astype(dtype))


narrow.defjvp(lambda dtype, x, tangent: (narrow(*x, dtype), tangent[0].astype(dtype)))


def _to_bfloat16(x: Array) -> Array:
    word = lax.bitcast_convert_type(x, jnp.uint32)
    to_nearest_even = word + (0x7FFF + (word >> 16 & 1))
    word = jnp.where(jnp.isnan(x), jnp.uint32(0x7FC00000), to_nearest_even)
    return lax.bitcast_convert_type((word >> 16).astype(jnp.uint16), jnp.bfloat16)


def widen_together(*arrays: Array) -> list[Array]:
    """The arrays in one computing dtype. Python numbers follow the others."""
    wide = any(x.dtype == jnp.float64 and not jax.typeof(x).weak_type for x in arrays)
    return [x.astype(jnp.float64 if wide else jnp.float32) for x in arrays]


def laid_out_like(x: Array, like: Array) -> Array:
    """`x`, broadcast with `like` and sharded wherever either is. XLA drops the addition.

    A select and a custom rule both need their operands sharded alike.
    """
    x, like = jnp.broadcast_arrays(x, like)
    return x + jnp.zeros_like(like, x.dtype)


def alike(*arrays: Array) -> list[Array]:
    """The arrays in one computing dtype, one shape and one sharding."""
    like = functools.reduce(laid_out_like, arrays)
    return [laid_out_like(x, like) for x in widen_together(*arrays)]


def computed_once(arrays: _Term) -> _Term:
    """Have a CPU store these, where XLA would compute them again inside each loop that reads them.

    A GPU is left to fuse them, since there each barrier costs a kernel launch.
    """
    stored = functools.partial(jax.tree.map, lax.optimization_barrier)
    return lax.platform_dependent(arrays, cpu=stored, default=lambda x: x)


def pairwise(combine: Callable[[_Term, _Term], _Term], terms: Sequence[_Term]) -> _Term:
    """Reduce as a balanced tree, whose rounding error grows with log(n) and not with n."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(pairwise(combine, terms[:half]), pairwise(combine, terms[half:]))


def across(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    """Reduce a short last axis by elementwise work on its columns, which a CPU does faster."""
    return pairwise(combine, [x[..., k] for k in range(x.shape[-1])])


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, with the constant term first."""
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def at_least(x: Array, floor: float | Array) -> Array:
    """`max(x, floor)` in which NaN gives `floor`, with no gradient to `x` at or below it."""
    return jnp.where(x > floor, x, floor)


def nan_as_inf(x: Array) -> Array:
    """`x` widened, for a maximum that must notice a NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, widen(x))


def exp_remainder(x: Array) -> Array:
    """`exp(x) - 1 - x`, with all its digits near zero, where it is about `x**2 / 2`."""
    small = jnp.abs(x) < 0.25
    near = jnp.where(small, x, 0)
    orders = range(2, 14 if x.dtype == jnp.float64 else 8)
    series = near * near * polynomial(near, [1 / math.factorial(order) for order in orders])
    return jnp.where(small, series, jnp.exp(x) - 1 - jnp.where(x == jnp.inf, 0, x))


def largest_few(x: Array, k: int) -> tuple[Array, Array]:
    """The `k` largest entries of each row, and their indices; exact, in no stated order.

    `lax.top_k` would gather a sharded batch onto every device.
    """
    return lax.approx_max_k(x, k, recall_target=1.0)


def non_negative(x: Array) -> Array:
    """Lift a rounding error below zero to zero, and leave every derivative as it is."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


def floored(x: Array) -> Array:
    """`x`, or in place of NaN and of all below it, a finite number whose `exp_of_floored` is 0."""
    return at_least(x, -88.0 if x.dtype == jnp.float32 else LOG_ZERO)


def exp_non_positive(x: Array) -> Array:
    """`exp(x)` for `x <= 0`. In float32 it is exact at 0, and zero below -88 and at NaN.

    On CPU, `jnp.exp` costs twice as much, and XLA will not repeat it in a second loop:
    it writes the result to memory.
    """
    return exp_of_floored(floored(x))


@jax.custom_jvp
def exp_of_floored(x: Array) -> Array:
    """`exp_non_positive`, for a caller that needs `floored(x)` as well."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    exponent = lax.round(x * (1 / np.log(2)).item(), lax.RoundingMethod.TO_NEAREST_EVEN)
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    return polynomial(remainder, _EXP_SERIES) * _power_of_two(exponent)


exp_of_floored.defjvps(lambda tangent, out, _: tangent * out)


def exp2_up_to_one(x: Array) -> Array:
    """float32 `min(2**x, 1)` to 2.5e-7. It is exact at 0, and zero below -127 and at NaN."""
    x = at_least(x, -127.0)
    x = jnp.where(x < 0, x, 0)
    exponent = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return polynomial(x - exponent, _EXP2_SERIES) * _power_of_two(exponent)


def _power_of_two(exponent: Array) -> Array:
    # Adding 2**23 leaves the biased exponent in the low bits, with no float-to-int conversion.
    biased = lax.bitcast_convert_type(exponent + (2.0**23 + 127), jnp.int32)
    return lax.bitcast_convert_type(biased << 23, jnp.float32)
