"""Elementwise formulas that keep their digits or their gradients where the obvious ones do not."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# exp() of this is zero in every dtype, and a product with it is still finite.
LOG_ZERO = -1000.0


def at_least(x: Array, floor: float | Array) -> Array:
    """`max(x, floor)` in which NaN gives `floor`, with no gradient to `x` at or below it."""
    return jnp.where(x > floor, x, floor)


def is_positive(x: Array) -> Array:
    """`x > 0`, where a subnormal number counts as zero: a CPU reads it so, and a GPU does not."""
    return x >= jnp.finfo(x.dtype).smallest_normal


def non_negative(x: Array) -> Array:
    """Lift a rounding error below zero to zero, and leave every derivative as it is."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, with the constant term first."""
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def exp_remainder(x: Array, exp: Callable[[Array], Array] = jnp.exp) -> Array:
    """`exp(x) - 1 - x`, with all its digits near zero, where it is about `x**2 / 2`."""
    small = jnp.abs(x) < 0.25
    near = jnp.where(small, x, 0)
    orders = range(2, 14 if x.dtype == jnp.float64 else 8)
    series = near * near * polynomial(near, [1 / math.factorial(order) for order in orders])
    return jnp.where(small, series, exp(x) - 1 - jnp.where(x == jnp.inf, 0, x))


def negative_abs(x: Array) -> Array:
    """`-abs(x)`. At 0 it takes the left side throughout, so that every derivative is right."""
    return jnp.where(x > 0, -x, x)


@jax.custom_jvp
def tanh(x: Array) -> Array:
    """`tanh(x)`, whose derivative keeps its digits where the value has rounded to 1."""
    return jnp.tanh(x)


@tanh.defjvp
def _tanh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    decay = jnp.exp(2 * negative_abs(*primals))
    return tanh(*primals), tangents[0] * (4 * decay / (1 + decay) ** 2)
