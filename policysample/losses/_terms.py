"""What all losses share: left-out samples, and arithmetic whose gradient survives an overflow."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_where, check_same_shape
from policysample._core.arrays import promote_and_broadcast
from policysample._core.types import Array, ArrayLike


def of_one_shape(**given: ArrayLike) -> list[Array]:
    arrays = {name: as_float(name, value) for name, value in given.items()}
    check_same_shape(**arrays)
    return list(arrays.values())


def terms_of(
    formula: Callable[..., Array], where: ArrayLike | None, *arrays: Array, **options: Hashable
) -> Array:
    """`formula` of the arrays, in one dtype, shape and sharding, and 0 for a left-out sample.

    The formula sees 0 in every array at such a sample. `options` are its static keywords.
    """
    if where is not None:
        where = as_where(where, jnp.broadcast_shapes(*(x.shape for x in arrays)))
    return _compiled_terms(formula, tuple(options.items()), where, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_terms(
    formula: Callable[..., Array],
    options: tuple[tuple[str, Hashable], ...],
    where: Array | None,
    *arrays: Array,
) -> Array:
    formula = functools.partial(formula, **dict(options))
    if where is None:
        return formula(*promote_and_broadcast(*arrays))
    kept, *inputs = promote_and_broadcast(where, *arrays)
    return _only(kept != 0, formula, *inputs, otherwise=0)


def _only(
    kept: Array, formula: Callable[..., Array], *arrays: Array, otherwise: Array | float
) -> Array:
    """`formula` where `kept`. The other inputs are zeroed, or they would pass back `0 * NaN`."""
    return jnp.where(kept, formula(*(jnp.where(kept, x, 0) for x in arrays)), otherwise)


def no_gradient_at_inf(formula: Callable[..., Array], *arrays: Array) -> Array:
    value = formula(*lax.stop_gradient(arrays))
    return _only(~jnp.isinf(value), formula, *arrays, otherwise=value)


def difference(log_prob: Array, other: Array) -> Array:
    # Padding that both policies mask must not turn a masked mean into NaN.
    return jnp.where((log_prob == -jnp.inf) & (other == -jnp.inf), 0, log_prob - other)


def times_exp(weight: Array, x: Array) -> Array:
    """`weight * exp(x)`, in which a weight of 0 or infinity decides, however far `x` is from 0."""
    x = jnp.where(((weight == 0) & (x > 0)) | (jnp.isinf(weight) & (x < 0)), 0, x)
    return no_gradient_at_inf(lambda weight, x: weight * jnp.exp(x), weight, x)


def half_square(x: Array) -> Array:
    # The slope is `x`, which is still right where only the square overflows.
    return _only(~jnp.isinf(x), lambda x: 0.5 * x * x, x, otherwise=jnp.inf)
