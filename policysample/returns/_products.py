"""Products in which a zero cuts off whatever it multiplies, with the derivatives of plain ones."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from policysample._core.arrays import promote_and_broadcast
from policysample._core.autodiff import with_transpose
from policysample._core.types import Array

_Pair = tuple[Array, Array]


@jax.custom_jvp
def scaled(weight: Array, x: Array) -> Array:
    """`weight * x`, which is zero for a weight of zero even if `x` is NaN."""
    return jnp.where(weight == 0, 0, weight * x)


@jax.custom_jvp
def weighted(ratio: Array, x: Array) -> Array:
    """`scaled`, which is also zero for an `x` of zero if an unclipped ratio has overflowed."""
    return scaled(jnp.where(x == 0, jnp.minimum(ratio, 1), ratio), x)


def _product_rule(product: Callable[..., Array], primals: _Pair, tangents: _Pair) -> _Pair:
    """The selects' own derivative would miss the slope of a weight at 0, as at `lam=1`."""
    a, b, of_a, of_b = promote_and_broadcast(*primals, *tangents)
    return product(*primals), _tangent_times(of_a, b) + _tangent_times(of_b, a)


def _tangent_times(tangent: Array, factor: Array) -> Array:
    """Zero on either side gives zero, so that no NaN leaves its episode in either direction."""
    finite = jnp.isfinite(factor)

    def marked(x: Array) -> list[Array]:
        x = jnp.where((factor == 0) & ~jnp.isfinite(x), 0, x)
        return [jnp.where(finite | (x == 0), x, jnp.nan)]

    return with_transpose(marked, marked, tangent)[0] * jnp.where(finite, factor, 1)


scaled.defjvp(functools.partial(_product_rule, scaled))
weighted.defjvp(functools.partial(_product_rule, weighted))
