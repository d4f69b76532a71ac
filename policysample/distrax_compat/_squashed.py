"""A diagonal Gaussian through `Tanh`, whose bounds stand for whole tails as in `ps.tanh_normal`."""

import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import HALF_LOG_TWO_PI
from policysample._core.broadcasting import promote_and_broadcast
from policysample._core.dtypes import half_step, upcast
from policysample._core.types import Array
from policysample._kernels.elementwise import elementwise
from policysample._kernels.normal_tail import log_tail
from policysample._kernels.tanh import tanh_saturation
from policysample.distrax_compat._bijector import Bijector
from policysample.distrax_compat._bijectors import Chain, ScalarAffine
from policysample.distrax_compat._node import aligned, with_rank
from policysample.distrax_compat._normal import Normal


def squashed_log_prob(
    gaussian: Normal, before: list[Bijector], after: list[Bijector], y: Array
) -> Array:
    """The log-density of each entry of `y`, with affine maps `before` and `after` the `Tanh`."""
    loc, scale = gaussian._loc, gaussian._scale
    if before:
        loc, log_factor = Chain(before).forward_and_log_det(loc)
        scale = jnp.multiply(*aligned(scale=upcast(scale), bijector=jnp.exp(log_factor)))
    dtype = max(jnp.result_type(loc, gaussian._scale), y.dtype, key=lambda x: jnp.finfo(x).eps)
    saturated, rest = tanh_saturation(dtype)
    rest = max(rest, float(jnp.finfo(dtype).eps) / 4)
    rescale = Chain(after or [ScalarAffine(0.0)])
    unit, log_det = rescale.inverse_and_log_det(y) if after else (upcast(y), jnp.float32(0))

    def saturation(sign: float) -> tuple[Array, Array]:
        """Whether `y` has reached this end, and the gap in which the draws that do so lie."""
        end, log_factor = lax.stop_gradient(
            rescale.forward_and_log_det(jnp.asarray(sign * saturated, dtype))
        )
        other = lax.stop_gradient(rescale.forward(jnp.asarray(-sign, dtype)))
        end, inward = upcast(end.astype(y.dtype)), jnp.sign(upcast(other) - upcast(end))
        gap = jnp.maximum(half_step(end, inward, dtype) * jnp.exp(-log_factor), rest)
        value, end, gap = promote_and_broadcast(y, end, gap)
        return (value == end) | ((saturated <= sign * unit) & (sign * unit <= 1)), gap

    (on_low, low_gap), (on_high, high_gap) = saturation(-1.0), saturation(1.0)
    unit = jnp.where(jnp.abs(unit) > 1, jnp.nan, unit)
    below = jnp.where(on_low, -low_gap, jnp.where(on_high, 2 - high_gap, 1 + unit))
    above = jnp.where(on_high, -high_gap, jnp.where(on_low, 2 - low_gap, 1 - unit))
    logs = elementwise(_log_density, *aligned(loc=loc, scale=scale, value=below), above)
    return logs + with_rank(log_det, logs.ndim)


def _log_density(loc: Array, scale: Array, below: Array, above: Array) -> Array:
    """At these distances from -1 and 1. A negative one is a saturated gap."""
    on_low, on_high = below < 0, above < 0
    below, above = jnp.abs(below), jnp.abs(above)
    noise = (0.5 * jnp.log(below / above) - loc) / scale
    tail = log_tail(jnp.where(on_low, -noise, noise))
    slope = jnp.where(on_low, below, jnp.where(on_high, above, below * above * scale))
    return jnp.where(on_low | on_high, tail, -0.5 * noise**2 - HALF_LOG_TWO_PI) - jnp.log(slope)
