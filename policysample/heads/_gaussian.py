"""The diagonal Gaussian that the `normal`, `tanh_normal` and `truncated_normal` heads share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_float, common_shape
from policysample._core.arithmetic import HALF_LOG_TWO_PI, tanh
from policysample._core.arrays import promote_and_broadcast, upcast
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check_no_nan
from policysample._core.errors import value_error
from policysample._core.types import Array, Shape
from policysample._kernels.special.normal import standardize, variance_term
from policysample._kernels.xla.elementwise import elementwise_sum, halves
from policysample.heads._kit import DrawRequest

# `from_output` keeps log_std within the range that SAC implementations commonly clip it to.
_LOG_STD_RANGE = (-20.0, 2.0)


class Gaussian(NamedTuple):
    """Validated parameters, not yet broadcast or upcast."""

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
        return Gaussian(
            *(jnp.broadcast_to(x, samples + self.shape) for x in promote_and_broadcast(*self))
        )


def as_gaussian(params: Any, name: str) -> Gaussian:
    """The validated mean and log_std of `params`."""
    mean, log_std = (as_float(field, getattr(params, field)) for field in Gaussian._fields)
    if mean.ndim == 0:
        raise value_error("mean must have shape [..., D], got a scalar")
    if log_std.ndim > 0:
        common_shape(mean=mean.shape, log_std=log_std.shape)
    check_no_nan(mean=mean, log_std=log_std)
    return Gaussian(mean, log_std)


def draw(request: DrawRequest, gaussian: Gaussian) -> tuple[Array, Array]:
    """Reparameterized samples in the computing dtype, and their standard normal noise."""
    mean, log_std = gaussian.computed(request.shape)
    noise = request.normals(gaussian.shape).astype(mean.dtype)
    return mean + nan_safe(lambda x, noise: jnp.exp(x) * noise, log_std, noise), noise


def log_density(gaussian: Gaussian, x: Array) -> Array:
    """The log-density of each entry of `x`. All the arrays have one shape and dtype."""
    return log_density_of_noise(gaussian, standardize(x - gaussian.mean, gaussian.log_std))


def log_density_of_noise(gaussian: Gaussian, noise: Array) -> Array:
    """The log-density of each entry of `mean + std * noise`."""
    log_std = jnp.broadcast_to(upcast(gaussian.log_std).astype(noise.dtype), noise.shape)
    return -0.5 * noise * noise - log_std - HALF_LOG_TWO_PI


def entropy(gaussian: Gaussian) -> Array:
    """The entropy of each dimension."""
    return gaussian.computed().log_std + (0.5 + HALF_LOG_TWO_PI)


@jax.jit
def kl(p: Gaussian, q: Gaussian) -> Array:
    """KL(p || q), summed over the dimensions."""

    def terms(p: Gaussian, q: Gaussian) -> Array:
        distance = standardize(p.mean - q.mean, q.log_std)
        return 0.5 * (variance_term(2 * (p.log_std - q.log_std)) + distance * distance)

    return elementwise_sum(terms, p, q)


@jax.jit
def from_output(flat: Array) -> Gaussian:
    """The first half as the mean, and the second, softly limited, as log_std."""
    mean, raw = halves(flat)
    raw = upcast(raw)
    # Unlike a clip, this keeps a gradient past the limits, and is the identity near zero.
    limit = jnp.where(raw < 0, -_LOG_STD_RANGE[0], _LOG_STD_RANGE[1])
    return Gaussian(mean, (limit * nan_safe(tanh, raw / limit)).astype(mean.dtype))
