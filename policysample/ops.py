"""Operations along one axis: normalize a row of logits, or select one entry from it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_index, as_real, class_axis
from policysample._core.arrays import broadcast_like, indices_along, upcast
from policysample._core.autodiff import in_either_mode, is_used, nan_if_used
from policysample._core.checks import check, check_logits
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels import score
from policysample._kernels.score import SoftmaxStats, softmax_stats
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.exp import exp_non_positive
from policysample._kernels.xla.indexing import add_to_classes, take_classes
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns, is_foldable, row_argmax, row_nanmax

__all__ = ["argmax", "gather", "log_softmax", "max"]


@public
def log_softmax(x: ArrayLike, *, axis: int = -1) -> Array:
    """Normalize logits into log-probabilities, `x - logsumexp(x)` along `axis`.

    A `-inf` entry stays `-inf`, even in a row of nothing else. Its gradient is zero, and any
    gradient that flows back into it is ignored.

    Args:
        x: the logits, with the classes along `axis`.
        axis: the class axis; a static integer.

    Returns:
        The log-probabilities, in the shape and dtype of `x` (float32 for integers). A row that
        holds NaN or `+inf` is all NaN.

    Examples:
        >>> print(jnp.exp(ps.log_softmax([1e9, 1e9, -jnp.inf])))
        [0.5 0.5 0. ]
    """
    x = as_float("x", x)
    return _log_softmax_along(x, class_axis("x", x, axis))


@in_either_mode
@functools.partial(jax.jit, static_argnums=1)
def _log_softmax_along(x: Array, axis: int) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    check_logits(x)
    return jnp.moveaxis(_log_softmax(x), -1, axis)


@jax.custom_vjp
def _log_softmax(x: Array) -> Array:
    return score.log_softmax(x)


def _log_softmax_forward(x: Array) -> tuple[Array, tuple[Array, SoftmaxStats]]:
    stats = softmax_stats(x, False)
    return stats.log_softmax(x), (x, stats)


def _log_softmax_backward(saved: tuple[Array, SoftmaxStats], cotangent: Array) -> tuple[Array]:
    """`cotangent - softmax(x) * sum(cotangent)`, over the classes that are not masked."""
    x, stats = saved
    total, uses = sum_pair(_kept_and_used, [x, cotangent])
    floor = jnp.where(stats.invalid, jnp.inf, jnp.full_like(total, -jnp.inf))
    total, floor = as_columns(nan_if_used(total, stats.invalid, uses > 0), floor)
    kept = jnp.where(upcast(x) > floor, upcast(cotangent), 0)
    return (downcast(kept - exp_non_positive(stats.log_probs(x)) * total, x.dtype),)


@jax.jit
def _kept_and_used(x: Array, cotangent: Array) -> tuple[Array, Array]:
    kept = jnp.where(upcast(x) == -jnp.inf, 0, upcast(cotangent))
    return kept, is_used(kept).astype(kept.dtype)


_log_softmax.defvjp(_log_softmax_forward, _log_softmax_backward)


@public
def gather(x: ArrayLike, index: ArrayLike, *, axis: int = -1) -> Array:
    """Select one entry from each row along `axis`. Only that entry gets a gradient.

    Args:
        x: the values, such as Q-values `[..., K]`.
        index: integer indices, in the shape of `x` without `axis`.
        axis: the axis to select along; a static integer.

    Returns:
        The entries, in the shape of `index` and the dtype of `x` (float32 for integers). An index
        that is out of range or negative gives NaN, with a zero gradient.

    Raises:
        ValueError: if `index` has any other shape. It is never broadcast.

    Examples:
        >>> print(ps.gather([[10, 20, 30], [40, 50, 60]], [2, -1]))
        [30. nan]
    """
    x, index = as_float("x", x), as_index("index", index)
    axis = class_axis("x", x, axis)
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    if index.shape != rows:
        raise value_error(
            f"index must have shape {rows}, that of x {x.shape} without axis {axis}, "
            f"got {index.shape}"
        )
    return _checked_gather(x, index, axis)


@in_either_mode
@functools.partial(jax.jit, static_argnums=2)
def _checked_gather(x: Array, index: Array, axis: int) -> Array:
    size = x.shape[axis]
    check(
        f"index {{}} is out of range for {size} entries (indices are 0-based)",
        lambda: (index < 0) | (index >= size),
        lambda: index,
    )
    index = jnp.expand_dims(index, axis)
    return _gather(axis, broadcast_like(x, index), index).squeeze(axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(axis: int, x: Array, index: Array) -> Array:
    return _gather_forward(axis, x, index)[0]


def _gather_forward(axis: int, x: Array, index: Array) -> tuple[Array, tuple[Array, Array]]:
    entry = take_classes(x, index, axis)
    # The sum is never computed. It gives the type of one row, with its sharding.
    row = x.sum([i for i in range(x.ndim) if i != axis], keepdims=True)
    in_range = (index >= 0) & (index < x.shape[axis])
    return jnp.where(in_range, entry, jnp.nan), (indices_along(row, axis), index)


def _gather_backward(axis: int, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, None]:
    positions, index = saved
    if not is_foldable(positions, axis):
        return jnp.where(positions == index, cotangent, 0), None
    amount = jnp.where((index >= 0) & (index < positions.shape[-1]), cotangent, 0)
    rows = broadcast_like(amount, positions)
    return add_to_classes(amount, index, rows, will_fuse=False), None


_gather.defvjp(_gather_forward, _gather_backward)


@public
def argmax(x: ArrayLike, *, axis: int = -1) -> Array:
    """The index of the first largest entry along `axis`. NaN counts as `-inf`.

    Args:
        x: the values, such as Q-values `[..., K]`.
        axis: the axis to select along; a static integer.

    Returns:
        int32 indices, in the shape of `x` without `axis`. A row with nothing above `-inf` gives 0.
    """
    x = as_real("x", x)
    return _argmax(x, class_axis("x", x, axis))


@functools.partial(jax.jit, static_argnums=1)
def _argmax(x: Array, axis: int) -> Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return row_argmax(x, axis) if is_float else lax.argmax(x, axis, jnp.int32)


@public
def max(x: ArrayLike, *, axis: int = -1) -> Array:
    """The largest entry along `axis`, as `gather(x, argmax(x))`.

    Where several entries tie, the first gets the whole gradient.

    Args:
        x: the values, such as Q-values `[..., K]`.
        axis: the axis to select along; a static integer.

    Returns:
        The largest entries, in the shape of `x` without `axis` and its dtype (float32 for
        integers).

    Examples:
        >>> print(jax.grad(ps.max)(jnp.array([2.0, 2.0, 1.0])))
        [1. 0. 0.]
    """
    x = as_float("x", x)
    return _max_along(x, class_axis("x", x, axis))


@in_either_mode
@jax.jit(static_argnums=1)
def _max_along(x: Array, axis: int) -> Array:
    return _max(axis, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max(axis: int, x: Array) -> Array:
    """Only the gradient needs the index."""
    if not is_foldable(x, axis):
        return _checked_gather(x, _argmax(x, axis), axis)
    largest = row_nanmax(x)
    return jnp.where(largest > -jnp.inf, largest.astype(x.dtype), x[..., 0])


def _max_forward(axis: int, x: Array) -> tuple[Array, tuple[Array, Array]]:
    largest, saved = _gather_forward(axis, x, jnp.expand_dims(_argmax(x, axis), axis))
    return largest.squeeze(axis), saved


def _max_backward(axis: int, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array]:
    return _gather_backward(axis, saved, jnp.expand_dims(cotangent, axis))[:1]


_max.defvjp(_max_forward, _max_backward)
