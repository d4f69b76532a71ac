"""What the beta and Dirichlet heads share."""

import jax
import jax.numpy as jnp

from policysample._core.arithmetic import tanh
from policysample._core.autodiff import nan_safe
from policysample._core.types import Array
from policysample._kernels.special.beta_quantile import beta_logit_quantile, beta_quantile_slopes

# `from_output` keeps the log of a concentration below this, so that float16 still holds it.
_LOG_LIMIT = 11.0


@jax.jit
def concentration_of(flat: Array) -> Array:
    """A concentration above 1 for each of a network's outputs, in their dtype."""
    excess = nan_safe(lambda x: jnp.exp(_LOG_LIMIT * tanh(x / _LOG_LIMIT)), flat)
    return (1 + excess).astype(flat.dtype)


@jax.custom_jvp
def logit_quantile(a: Array, b: Array, uniforms: Array) -> Array:
    """The logit of a beta distribution's inverse CDF, which stays precise near 0 and 1."""
    return beta_logit_quantile(a, b, uniforms)


@logit_quantile.defjvp
def _quantile_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Implicit reparameterization: with the CDF fixed, the logit moves by `-d cdf / density`."""
    (a, b, uniforms), (a_dot, b_dot, _) = primals, tangents
    logit = logit_quantile(a, b, uniforms)
    along_a, along_b = beta_quantile_slopes(a, b, uniforms, logit)
    return logit, along_a * a_dot + along_b * b_dot
