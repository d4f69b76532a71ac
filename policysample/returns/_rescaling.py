"""The value rescaling of R2D2, and its inverse."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_float, as_scalar_or_like
from policysample._core.arrays import promote_and_broadcast
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample.returns._products import scaled


@public
def signed_hyperbolic(x: ArrayLike, *, epsilon: ArrayLike = 1e-3) -> Array:
    """Compress values as R2D2 does: `sign(x) * (sqrt(abs(x) + 1) - 1) + epsilon * x`.

    It keeps its digits near 0, and passes gradients.

    Args:
        x: the values, such as a critic's targets, of any shape.
        epsilon: the slope that remains far from 0; a scalar or like `x`.

    Returns:
        The compressed values, in the shape of `x`. They are NaN where `epsilon` is negative.

    Examples:
        >>> print(ps.returns.signed_hyperbolic([-8, 0, 99, jnp.inf], epsilon=0))
        [-2.  0.  9. inf]
    """
    x = as_float("x", x)
    return _rescaled(_hyperbolic, x, as_scalar_or_like("epsilon", epsilon, x))


@public
def signed_parabolic(x: ArrayLike, *, epsilon: ArrayLike = 1e-3) -> Array:
    """The inverse of `signed_hyperbolic`. It keeps its digits for any `epsilon`, 0 too.

    Args:
        x: compressed values, such as a critic's outputs, of any shape.
        epsilon: the one that they were compressed with; a scalar or like `x`.

    Returns:
        The values, in the shape of `x`. They are NaN where `epsilon` is negative.

    Examples:
        >>> print(ps.returns.signed_parabolic([-2, 0, 9, -jnp.inf], epsilon=0))
        [ -8.   0.  99. -inf]
    """
    x = as_float("x", x)
    return _rescaled(_parabolic, x, as_scalar_or_like("epsilon", epsilon, x))


@functools.partial(jax.jit, static_argnums=0)
def _rescaled(formula: Callable[[Array, Array], Array], x: Array, epsilon: Array) -> Array:
    x, epsilon = promote_and_broadcast(x, epsilon)
    check("epsilon is negative or NaN", lambda: ~(epsilon >= 0))

    def marked(x: Array, epsilon: Array) -> Array:
        return jnp.where(epsilon >= 0, 1, jnp.nan) * formula(x, epsilon)

    return nan_safe(marked, x, epsilon)


def _hyperbolic(x: Array, epsilon: Array) -> Array:
    root = jnp.sqrt(jnp.abs(x) + 1)
    # The two forms are equal. The second cancels near 0, and the first is NaN at infinity.
    return jnp.where(root < 4, x / (root + 1), jnp.sign(x) * (root - 1)) + scaled(epsilon, x)


def _parabolic(x: Array, epsilon: Array) -> Array:
    # `d = sqrt(abs(value) + 1) - 1` solves `epsilon * d**2 + (1 + 2 * epsilon) * d = abs(x)`.
    half = 0.5 + epsilon
    d = x / (half + jnp.sqrt(half**2 + epsilon * jnp.abs(x)))
    return jnp.where(jnp.isinf(x), x, d * (jnp.abs(d) + 2))
