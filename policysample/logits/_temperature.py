"""Sharpen or flatten a distribution."""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_logits, per_row
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import indices_along, promote
from policysample._core.checks import check
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample.ops import argmax

# Beyond this, float32 rounding of a scaled logit starts to show in the probabilities.
_LARGEST_UNSHIFTED = 64.0


@public
def temperature(x: ArrayLike, t: ArrayLike) -> Array:
    """Divide logits by a temperature. Masked classes stay masked.

    If a row's largest result would exceed 64 in magnitude, the row is shifted to make that result
    0. This leaves the distribution unchanged, and keeps a tiny `t` from overflowing.

    Args:
        x: the logits, `[..., K]`.
        t: the temperature; a scalar or `[...]`, which may be traced. 0 is greedy: only the first
            largest logit stays legal. A negative or NaN value makes its row NaN.

    Returns:
        The logits `x / t`, `[..., K]`, in float32 or wider.

    Examples:
        >>> print(ps.logits.temperature([[1, 3, 2], [1, 3, 2]], [2.0, 0.0]))
        [[ 0.5  1.5  1. ]
         [-inf  0.  -inf]]
    """
    x, t = as_logits("x", x), as_float("t", t)
    return _temperature(x, per_row("t", t, x.shape[:-1]))


@jax.jit
def _temperature(x: Array, t: Array) -> Array:
    x, t = promote(x, t)
    check("t is negative or NaN", lambda: ~(t >= 0))
    t = t[..., None]
    finite = jnp.isfinite(x)
    largest = lax.stop_gradient(jnp.where(finite, x, jnp.finfo(x.dtype).min).max(-1, keepdims=True))
    shift = jnp.where(jnp.abs(largest) > _LARGEST_UNSHIFTED * t, largest, 0)
    is_warm = is_positive(t)
    scaled = _divide(jnp.where(finite, x - shift, 0), jnp.where(is_warm, t, 1))
    is_best = indices_along(x, -1) == argmax(x)[..., None]
    greedy = jnp.where(is_best, jnp.zeros((), x.dtype), -jnp.inf)
    return jnp.where(t >= 0, jnp.where(finite, jnp.where(is_warm, scaled, greedy), x), jnp.nan)


@jax.custom_jvp
def _divide(x: Array, t: Array) -> Array:
    return x / t


@_divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's rule forms x / t**2, which overflows for a tiny t or a large finite mask. The zero
    # cotangent of such a class would then make the gradient of t NaN.
    (x, t), (x_dot, t_dot) = primals, tangents
    out = _divide(x, t)
    return out, x_dot / t - jnp.where(jnp.isfinite(out), out, 0) * (t_dot / t)
