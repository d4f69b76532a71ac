"""What all losses share: left-out samples, and derivatives that survive an overflow."""

import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_where, check_same_shape
from policysample._core.arrays import promote_and_broadcast
from policysample._core.types import Array, ArrayLike

_Formula = Callable[..., Array]


def as_same_shape(**arguments: ArrayLike) -> list[Array]:
    arrays = {name: as_float(name, value) for name, value in arguments.items()}
    check_same_shape(**arrays)
    return list(arrays.values())


def per_sample(
    formula: _Formula, where: ArrayLike | None, *arrays: Array, **options: Hashable
) -> Array:
    """Compile `formula(kept, *arrays, **options)`, for arrays of one dtype, shape and sharding."""
    if where is not None:
        where = as_where(where, jnp.broadcast_shapes(*(x.shape for x in arrays)))
    return _per_sample(formula, tuple(options.items()), where, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _per_sample(formula: _Formula, options: tuple, where: Array | None, *arrays: Array) -> Array:
    kept, *inputs = promote_and_broadcast(jnp.asarray(True) if where is None else where, *arrays)
    return formula(kept != 0, *inputs, **dict(options))


def gradient_where(flags: Array, x: Array) -> Array:
    """`x`, whose other entries get a zero gradient, even from a NaN. XLA drops the select."""
    return jnp.where(flags, x, lax.stop_gradient(x))


def masked(formula: _Formula) -> _Formula:
    """Give `formula` the first argument `kept`. Other samples give 0 and pass no gradient."""

    def loss(kept: Array, *arrays: Array) -> Array:
        return jnp.where(kept, formula(*(gradient_where(kept, x) for x in arrays)), 0)

    return loss


def log_ratio(log_prob: Array, other: Array) -> Array:
    # Padding that both policies mask must not turn a masked mean into NaN.
    return jnp.where((log_prob == -jnp.inf) & (other == -jnp.inf), 0, log_prob - other)


def log_ratio_loss(formula: _Formula, derivative: Callable[..., tuple[Array, Array]]) -> _Formula:
    """Make `loss(kept, log_prob, other, *constants)` from `formula(log_ratio, *constants)`.

    `derivative(value, log_ratio, *constants)` reads the value, to save a second exponential. It
    also returns flags, false where the loss is clipped or the log-ratio is NaN. There the gradient
    is zero, as for an infinite term, unless the value is NaN too.
    """

    @jax.custom_jvp
    def loss(kept: Array, log_prob: Array, other: Array, *constants: Array) -> Array:
        return jnp.where(kept, formula(log_ratio(log_prob, other), *constants), 0)

    @loss.defjvp
    def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        kept, log_prob, other, *constants = primals
        value = loss(*primals)
        # Subtracted the other way round, or XLA would store the difference in a pass of its own.
        partial, applies = derivative(value, -(other - log_prob), *constants)
        live = kept & ((applies & (jnp.abs(value) < jnp.inf)) | jnp.isnan(value))
        return value, jnp.where(live, tangents[1] - tangents[2], 0) * jnp.where(live, partial, 0)

    return loss


def clamp(ratio: Array, lower: Array, upper: Array) -> Array:
    """`jnp.clip` in fewer instructions, for limits that are not NaN."""
    ratio = jnp.where(ratio < lower, lower, ratio)
    return jnp.where(ratio > upper, upper, ratio)


def times_ratio(weight: Array, ratio: Array) -> Array:
    """`weight * ratio`. A weight of 0 or infinity decides, if the ratio overflows or underflows."""
    product = weight * ratio
    return jnp.where(jnp.isnan(product) & ~jnp.isnan(ratio), weight, product)


def half_square(x: Array) -> Array:
    """Its derivative is `x`, which is still right where only the square overflows."""
    finite = ~jnp.isinf(x)
    x = gradient_where(finite, x)
    return gradient_where(finite, 0.5 * x * x)
