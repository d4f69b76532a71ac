"""The log of `tanh`'s derivative, and where XLA's `tanh` stops telling its inputs apart."""

import math

import jax
import jax.numpy as jnp

from policysample._core.arithmetic import negative_abs, tanh
from policysample._core.types import Array, DTypeLike
from policysample._kernels.xla.exp import exp_non_positive, short_log1p


@jax.custom_jvp
def log_tanh_derivative(x: Array) -> Array:
    """`log(1 - tanh(x)**2)`, exact even where tanh saturates."""
    size = negative_abs(x)
    return 2 * (size - short_log1p(0.5 * exp_non_positive(2 * size) - 0.5))


log_tanh_derivative.defjvps(lambda tangent, _, x: -2 * tanh(x) * tangent)


def tanh_saturation(dtype: DTypeLike) -> tuple[float, float]:
    """The least `tanh` that counts as saturated, and the exact `1 - tanh(x)` where it begins.

    In float32 it is 1 from 8 on, and not from 9 as rounding would have it. In float64 it stalls
    seven steps short of 1, and jumps to 1 at 20.
    """
    return (1 - 2.0**-46, 2.0**-46) if dtype == jnp.float64 else (1.0, 1 - math.tanh(7.9988))
