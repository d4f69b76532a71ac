"""The diagonal Gaussian that the `normal`, `tanh_normal` and `truncated_normal` heads share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_count, as_float, check_ends_with, common_shape
from policysample._checks import check_no_nan
from policysample._numerics import alike, non_negative, widen
from policysample._types import Array, ArrayLike, Shape
from policysample.heads._request import Request, as_output, check_kind

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# `from_output` keeps log_std within the range that SAC implementations commonly clip it to.
_LOG_STD_RANGE = (-20.0, 2.0)


class Gaussian(NamedTuple):
    """Validated parameters, as the caller gave them: not yet broadcast or widened."""

    mean: Array
    log_std: Array

    @property
    def shape(self) -> Shape:
        """`batch + (D,)`."""
        return jnp.broadcast_shapes(self.mean.shape, self.log_std.shape)

    @property
    def action_dtype(self) -> Any:
        """The dtype of samples."""
        return jnp.result_type(self.mean, self.log_std)

    def computed(self, samples: Shape = ()) -> "Gaussian":
        """Both fields in the computing dtype, at shape `samples + batch + (D,)`."""
        return Gaussian(*(jnp.broadcast_to(x, samples + self.shape) for x in alike(*self)))


def as_gaussian(function: str, name: str, params: Any, kind: type) -> Gaussian:
    """The mean and log_std of `params`, which must be an instance of `kind`."""
    check_kind(function, name, params, kind)
    mean, log_std = (
        as_float(function, field, getattr(params, field)) for field in Gaussian._fields
    )
    if mean.ndim == 0:
        raise ValueError(f"{function}: mean must have shape [..., D], got a scalar")
    if log_std.ndim > 0:
        common_shape(function, mean=mean.shape, log_std=log_std.shape)
    check_no_nan(function, mean=mean, log_std=log_std)
    return Gaussian(mean, log_std)


def as_action(function: str, name: str, action: ArrayLike, gaussian: Gaussian) -> Array:
    """Actions of shape `samples + batch + (D,)`."""
    action = as_float(function, name, action)
    check_ends_with(function, name, action, gaussian.shape)
    check_no_nan(function, **{name: action})
    return action


def draw(request: Request, gaussian: Gaussian) -> tuple[Array, Array]:
    """Reparameterised samples in the computing dtype, and the noise behind them."""
    mean, log_std = gaussian.computed(request.shape)
    noise = request.normals(gaussian.shape).astype(mean.dtype)
    return mean + jnp.exp(log_std) * noise, noise


def as_rounded(action: Array) -> Array:
    """A 16-bit action in float32. XLA may drop a cast down and up again, but not this."""
    return lax.reduce_precision(widen(action), 8, jnp.finfo(action.dtype).nmant)


def log_density(gaussian: Gaussian, x: Array) -> Array:
    """The log-density of each entry of `x`."""
    mean, log_std, x = alike(*gaussian, x)
    noise = standardise(x - mean, log_std)
    return log_density_of_noise(gaussian, noise)


def log_density_of_noise(gaussian: Gaussian, noise: Array) -> Array:
    """The log-density of each entry of `mean + std * noise`."""
    log_std = jnp.broadcast_to(gaussian.log_std.astype(noise.dtype), noise.shape)
    return -0.5 * noise * noise - log_std - HALF_LOG_TWO_PI


def standardise(distance: Array, log_std: Array) -> Array:
    """`distance / std`, in two halves so that a distance of 0 gives 0 when std underflows."""
    largest = math.log(jnp.finfo(log_std.dtype).max) - 1
    half = jnp.exp(jnp.minimum(-0.5 * log_std, largest))
    # The gradient to `log_std` is zero there too, but would come out as `inf * 0`.
    half = jnp.where((distance == 0) & jnp.isinf(half * half), lax.stop_gradient(half), half)
    return distance * half * half


def entropy(gaussian: Gaussian) -> Array:
    """The entropy of each dimension."""
    return gaussian.computed().log_std + (0.5 + HALF_LOG_TWO_PI)


@jax.jit
def kl(p: Gaussian, q: Gaussian) -> Array:
    """KL(p || q), summed over the dimensions."""
    p_mean, p_log_std, q_mean, q_log_std = alike(*p, *q)
    distance = standardise(p_mean - q_mean, q_log_std)
    log_ratio = 2 * (p_log_std - q_log_std)
    return non_negative(0.5 * (jnp.expm1(log_ratio) - log_ratio + distance * distance).sum(-1))


def output_size(function: str, size: int) -> int:
    """A mean and a log_std for each dimension."""
    return 2 * as_count(function, "size", size, least=1)


def from_output(function: str, flat: ArrayLike, size: int) -> Gaussian:
    """The first half as the mean, and the second, softly limited, as log_std."""
    flat = as_output(function, flat, output_size(function, size))
    raw = widen(flat[..., size:])
    # Unlike a clip, this keeps a gradient past the limits, and is the identity near zero.
    limit = jnp.where(raw < 0, -_LOG_STD_RANGE[0], _LOG_STD_RANGE[1])
    return Gaussian(flat[..., :size], (limit * jnp.tanh(raw / limit)).astype(flat.dtype))
