"""A diagonal Gaussian through `Tanh`, whose bounds stand for whole tails as in `ps.tanh_normal`."""

import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import HALF_LOG_TWO_PI, negative_abs
from policysample._core.arrays import half_step, promote_and_broadcast, upcast
from policysample._core.types import Array
from policysample._kernels.special.normal_tail import log_tail
from policysample._kernels.special.tanh import tanh_saturation
from policysample._kernels.xla.elementwise import elementwise, where_rare
from policysample._kernels.xla.exp import short_log1p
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
    gap = jnp.where(on_low, -low_gap, jnp.where(on_high, high_gap, 0))
    logs = elementwise(_log_density, *aligned(loc=loc, scale=scale, value=unit, gap=gap), pad=False)
    return logs + with_rank(log_det, logs.ndim)


def _log_density(loc: Array, scale: Array, unit: Array, gap: Array) -> Array:
    """At `unit` if `gap` is 0. Else the mean over that gap below 1, or above -1 if negative."""
    on_bound, is_high = gap != 0, jnp.where(gap == 0, unit, gap) > 0
    size = jnp.where(on_bound, 1 - jnp.abs(gap), -negative_abs(unit))
    rest = jnp.where(on_bound, jnp.abs(gap), 1 - size)
    farther, nearer = short_log1p(size), jnp.log(rest)
    nearer = jnp.where(size < 0.5, short_log1p(-jnp.minimum(size, 0.75)), nearer)
    outward = (0.5 * (farther - nearer) - jnp.where(is_high, loc, -loc)) / scale
    inside = -0.5 * outward * outward - (jnp.log(scale) + HALF_LOG_TWO_PI) - farther
    return where_rare(on_bound, log_tail, (outward,), inside) - nearer
