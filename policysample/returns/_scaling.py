"""Change the scale of advantages, by their group or batch, and of values, as R2D2 does."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_flags, as_float, as_scalar_or_like, check_same_shape
from policysample._core.arrays import promote_and_broadcast
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample.returns._steps import scaled


@public
def group_advantages(
    rewards: ArrayLike,
    *,
    truncated: ArrayLike | None = None,
    axis: int | None = None,
    normalise: bool = True,
    epsilon: float = 1e-6,
    leave_one_out: bool = False,
) -> Array:
    """Group-relative advantages, as in GRPO: `(rewards - mean) / (std + epsilon)` in each group.

    A group is a set of episodes from the same start, such as several answers to one prompt. `std`
    is the population standard deviation. A group of equal rewards gives exactly zero.

    Args:
        rewards: each episode's total reward, such as `[prompts, completions]`.
        truncated: which episodes were cut off, in the shape of `rewards`. They have no final
            reward, so they get zero and are left out of the mean and the standard deviation.
        axis: the axis along which a group lies. It is required if `rewards` has several.
        normalise: whether to divide by `std + epsilon`.
        epsilon: a small number that keeps the divisor above zero.
        leave_one_out: whether to subtract the mean of the group's other episodes, which makes the
            baseline independent of the episode. `std` is still the whole group's, and a lone
            episode gets zero. RLOO is this with `normalise=False`.

    Returns:
        The advantages, in the shape of `rewards`.

    Examples:
        >>> print(ps.returns.group_advantages([1, 3, 100], truncated=[0, 0, 1], normalise=False))
        [-1.  1.  0.]
    """
    rewards = as_float("rewards", rewards)
    if axis is None and rewards.ndim > 1:
        raise value_error(
            f"rewards of shape {rewards.shape} need axis=, the axis along which a group lies: "
            "axis=-1 for [prompts, completions], or axis=0 for [completions, prompts]"
        )
    axis = axis or 0
    if not -rewards.ndim <= axis < rewards.ndim:
        raise value_error(f"rewards must have a group axis {axis}, got {rewards.shape}")
    kept = None
    if truncated is not None:
        kept = ~as_flags("truncated", truncated)
        check_same_shape(rewards=rewards, truncated=kept)
    return _centered(lax.stop_gradient(rewards), kept, epsilon, axis, normalise, leave_one_out)


@public
def normalize(x: ArrayLike, *, where: ArrayLike | None = None, epsilon: float = 0.0) -> Array:
    """Normalize (whiten) a batch of advantages: `(x - mean) / (std + epsilon)`.

    The mean and the population standard deviation are taken over all axes. Equal inputs give
    exactly zero, where the plain formula would magnify the rounding error of their mean.

    Args:
        x: the advantages, of any shape.
        where: which entries count, in the shape of `x`. The others give 0, whatever they hold, and
            are left out of the mean and the standard deviation.
        epsilon: a number added to the divisor, which damps differences smaller than itself.

    Returns:
        The normalized values, in the shape of `x`. They pass no gradient.

    Examples:
        >>> print(ps.returns.normalize([1, 3, jnp.nan], where=[True, True, False]))
        [-1.  1.  0.]
    """
    x = as_float("x", x)
    kept = None if where is None else as_flags("where", where)
    if kept is not None and kept.ndim:
        check_same_shape(x=x, where=kept)
    return _centered(lax.stop_gradient(x), kept, epsilon, None, True, False)


@public
def signed_hyperbolic(x: ArrayLike, *, epsilon: ArrayLike = 1e-3) -> Array:
    """Compress values as R2D2 does: `sign(x) * (sqrt(abs(x) + 1) - 1) + epsilon * x`.

    It keeps its digits near 0, and passes gradients.

    Args:
        x: the values, such as a critic's targets, of any shape.
        epsilon: the derivative that remains far from 0; a scalar or like `x`.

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


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _centered(
    x: Array,
    where: Array | None,
    epsilon: float,
    axis: int | None,
    divide: bool,
    leave_one_out: bool,
) -> Array:
    x, weights = promote_and_broadcast(x, jnp.asarray(True) if where is None else where)
    kept = weights != 0
    check("an entry that counts is infinite or NaN", lambda: kept & ~jnp.isfinite(x))
    size = x.size if axis is None else x.shape[axis]
    count = jnp.asarray(size, x.dtype) if where is None else weights.sum(axis, keepdims=True)

    def mean(x: Array) -> Array:
        return jnp.where(kept, x, 0).sum(axis, keepdims=True) / count

    # Measured from the largest entry, equal entries have a mean of exactly zero. Measured in units
    # of their range, no square overflows or vanishes. An eighth of that range keeps both it and its
    # reciprocal within the normal numbers.
    highest = 0.125 * jnp.where(kept, x, -jnp.inf).max(axis, keepdims=True, initial=-jnp.inf)
    radius = highest - 0.125 * jnp.where(kept, x, jnp.inf).min(axis, keepdims=True, initial=jnp.inf)
    unit = (0.125 * x - highest) * (1 / jnp.where(radius > 0, radius, 1))
    centered = unit - mean(unit)
    divisor = jnp.sqrt(mean(centered * centered)) + 0.125 * epsilon / radius
    scale = count / jnp.maximum(count - 1, 1) if leave_one_out else 1
    result = centered * (scale / divisor) if divide else centered * radius * (8 * scale)
    return jnp.where(kept & (centered != 0), result, 0)


@functools.partial(jax.jit, static_argnums=0)
def _rescaled(formula: Callable[[Array, Array], Array], x: Array, epsilon: Array) -> Array:
    x, epsilon = promote_and_broadcast(x, epsilon)
    check("epsilon is negative or NaN", lambda: ~(epsilon >= 0))

    def marked(x: Array, epsilon: Array) -> Array:
        return jnp.where(epsilon >= 0, 1, jnp.nan) * formula(x, epsilon)

    return nan_safe(marked, x, epsilon)


def _hyperbolic(x: Array, epsilon: Array) -> Array:
    d = jnp.sqrt(jnp.abs(x) + 1) - 1
    # Near 0 that cancels. A Newton step on `d**2 + 2 * d = abs(x)` restores the digits, with
    # `1 - d` for `1 / (1 + d)`, which would cost as much as the root.
    step = jnp.where(d < 1, 0.5 * (1 - d) * (jnp.abs(x) - 2 * d - d * d), 0)
    d += lax.stop_gradient(step)
    return jnp.where(x < 0, -d, d) + scaled(epsilon, x)


def _parabolic(x: Array, epsilon: Array) -> Array:
    # `d = sqrt(abs(value) + 1) - 1` solves `epsilon * d**2 + (1 + 2 * epsilon) * d = abs(x)`.
    half = 0.5 + epsilon
    d = x / (half + jnp.sqrt(half**2 + epsilon * jnp.abs(x)))
    return jnp.where(jnp.isinf(x), x, d * (jnp.abs(d) + 2))
