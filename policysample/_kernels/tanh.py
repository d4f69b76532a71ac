"""Where XLA's `tanh` stops telling its inputs apart."""

import math

import jax.numpy as jnp

from policysample._core.types import DTypeLike


def tanh_saturation(dtype: DTypeLike) -> tuple[float, float]:
    """The least `tanh` that counts as saturated, and the exact `1 - tanh(x)` where it begins.

    In float32 it is 1 from 8 on, and not from 9 as rounding would have it. In float64 it stalls
    seven steps short of 1, and jumps to 1 at 20.
    """
    return (1 - 2.0**-46, 2.0**-46) if dtype == jnp.float64 else (1.0, 1 - math.tanh(7.9988))
