"""A diagonal Gaussian through `Tanh`, whose bounds stand for whole tails as in `ps.tanh_normal`."""

import jax.numpy as jnp
from jax import lax

from policysample._core.broadcasting import promote_and_broadcast
from policysample._core.dtypes import half_step, upcast
from policysample._core.types import Array
from policysample._kernels.elementwise import where_rare
from policysample._kernels.normal_tail import log_tail
from policysample._kernels.tanh import tanh_saturation
from policysample.distrax_compat._bijector import Bijector
from policysample.distrax_compat._bijectors import Chain, ScalarAffine, Tanh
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
    on_bound = on_low | on_high
    loc, scale, unit = aligned(loc=loc, scale=scale, value=jnp.where(on_bound, 0, unit))
    raw, log_slope = Tanh().inverse_and_log_det(unit)
    logs = Normal(loc, scale).log_prob(raw) + log_slope
    gap = jnp.where(on_low, -low_gap, high_gap)
    logs = where_rare(on_bound, _log_mean_density, (loc, scale, gap), logs)
    return logs + with_rank(log_det, logs.ndim)


def _log_mean_density(loc: Array, scale: Array, gap: Array) -> Array:
    """Over this gap below 1 or, if it is negative, above -1."""
    size = jnp.abs(gap)
    noise = (0.5 * jnp.log(2 / size - 1) - jnp.sign(gap) * loc) / scale
    return log_tail(noise) - jnp.log(size)
