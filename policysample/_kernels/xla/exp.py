"""The exponential of a log-probability.

On a CPU, `jnp.exp` costs twice as much as the polynomials here, and XLA will not repeat it in a
second loop: it writes the result to memory.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import LOG_ZERO, at_least, negative_abs, polynomial
from policysample._core.arrays import upcast
from policysample._core.types import Array
from policysample._kernels.dispatch import by_backend

# Below this, a float32 exponential counts as zero.
_LOG_ZERO_32 = -88.0
_LN2_HIGH, _LN2_LOW = 355 / 512, np.log(2).item() - 355 / 512
# Minimax on |r| <= ln(2) / 2 with exp(0) exact: relative error 3e-9 before rounding.
_EXP_SERIES = (1.0, 1.0, 0.499999934, 0.166665205, 0.0416683899, 0.00836873726, 0.00138145659)
# Minimax for 2**r on |r| <= 1/2 with 2**0 exact: relative error 1e-7.
_EXP2_SERIES = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647276)
# Taylor's terms of 2 * atanh(t / 2) after the first: relative error 1e-9 on |t| <= 2/3.
_ATANH_SERIES = tuple(1 / (4**k * (2 * k + 1)) for k in range(1, 8))


def exp_non_positive_reference(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, jnp.exp(x))


def exp_non_positive(x: Array) -> Array:
    """`exp(x)` for `x <= 0`. In float32 it is exact at 0, and zero below -88 and at NaN."""
    return exp_and_clamped(x)[0]


def exp_and_clamped(x: Array) -> tuple[Array, Array]:
    """`exp_non_positive(x)`, and `x` made finite where that is 0, so that their product is too."""
    clamped = at_least(x, _LOG_ZERO_32 if x.dtype == jnp.float32 else LOG_ZERO)
    return _exp(clamped), clamped


@jax.custom_jvp
def _exp(x: Array) -> Array:
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    return by_backend(x, cpu=_exp_by_polynomial, gpu=exp_or_zero)


_exp.defjvps(lambda tangent, out, _: tangent * out)


def exp_or_zero(x: Array) -> Array:
    """A GPU's own float32 `exp`. It keeps subnormal numbers, so zero has to be asked for."""
    return jnp.where(x > _LOG_ZERO_32, jnp.exp(x), 0)


def exp_reference(x: Array) -> Array:
    return jnp.exp(x)


@jax.custom_jvp
def exp(x: Array) -> Array:
    """`exp(x)` of any number. In float32 it is exact at 0, and a CPU gives zero below -87."""

    def on_cpu(x: Array) -> Array:
        # These limits give 0 and infinity. The largest results need 2**128, so halve that factor.
        x = jnp.where(x < -87.3, -87.3, x)
        return _exp_by_polynomial(jnp.where(x > 89, 89, x), halvings=1)

    return by_backend(x, cpu=on_cpu, gpu=jnp.exp) if x.dtype == jnp.float32 else jnp.exp(x)


exp.defjvps(lambda tangent, out, _: tangent * out)


def _exp_by_polynomial(x: Array, halvings: int = 0) -> Array:
    exponent = lax.round(x * (1 / np.log(2)).item(), lax.RoundingMethod.TO_NEAREST_EVEN)
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = [2**halvings * coefficient for coefficient in _EXP_SERIES]
    return polynomial(remainder, series) * _power_of_two(exponent - halvings)


def exp2_up_to_one_reference(x: Array) -> Array:
    return jnp.where(x > -127, jnp.minimum(jnp.exp2(x), 1), 0)


def exp2_up_to_one(x: Array) -> Array:
    """float32 `min(2**x, 1)` to 2.5e-7. It is exact at 0, and zero below -127 and at NaN."""
    x = at_least(x, -127.0)
    x = jnp.where(x < 0, x, 0)
    exponent = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return polynomial(x - exponent, _EXP2_SERIES) * _power_of_two(exponent)


def class_weights_reference(logits: Array, largest: Array) -> Array:
    return jnp.where(logits == jnp.inf, 1, jnp.nan_to_num(jnp.exp(logits - largest)))


@jax.jit
def class_weights(logits: Array, largest: Array) -> Array:
    """float32 `exp(logits - largest)`. NaN weighs 0, and so does all below a `largest` of +inf."""
    return by_backend(upcast(logits), largest, cpu=_weights_in_base_two, gpu=_weights_by_exp)


def _weights_in_base_two(logits: Array, largest: Array) -> Array:
    # Under +inf, a finite shift and a penalty that only +inf survives cost each class nothing.
    penalty = jnp.where(largest == jnp.inf, jnp.float32(LOG_ZERO), 0)
    shifted = logits - jnp.minimum(largest, jnp.finfo(largest.dtype).max)
    return exp2_up_to_one(shifted.astype(jnp.float32) * math.log2(math.e) + penalty)


def _weights_by_exp(logits: Array, largest: Array) -> Array:
    return jnp.where(logits == jnp.inf, 1, exp_or_zero((logits - largest).astype(jnp.float32)))


def _power_of_two(exponent: Array) -> Array:
    # Adding 2**23 leaves the biased exponent in the low bits, with no float-to-int conversion.
    biased = lax.bitcast_convert_type(exponent + (2.0**23 + 127), jnp.int32)
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


@jax.custom_jvp
def short_log1p(x: Array) -> Array:
    """`log1p(x)` for `-1/2 <= x <= 1`, as `2 * atanh(x / (2 + x))`, with no logarithm."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    twice = x / (1 + 0.5 * x)
    square = twice * twice
    return twice + twice * square * polynomial(square, _ATANH_SERIES)


short_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def log_sigmoids_reference(x: Array) -> tuple[Array, Array]:
    return jax.nn.log_sigmoid(x), jax.nn.log_sigmoid(-x)


def log_sigmoids(x: Array) -> tuple[Array, Array]:
    """The logs of `sigmoid(x)` and of `1 - sigmoid(x)`, from one exponential."""
    log_larger = -jnp.log1p(exp_non_positive(negative_abs(x)))
    return log_larger + jnp.where(x > 0, 0, x), log_larger - jnp.where(x <= 0, 0, x)
