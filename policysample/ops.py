"""Selection: normalise a row of scores, or pick one entry from it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_float, as_index, as_real, class_axis
from policysample._autodiff import is_used, mark_bad
from policysample._checks import check
from policysample._numerics import at_least, computed_once, laid_out_like, narrow, widen
from policysample._row_sums import sum_pair
from policysample._softmax import Summary, check_rows, summarise
from policysample._types import Array, ArrayLike

# Up to this many classes, unrolled columns beat the library kernel.
_SHORT_ROW = 12


def log_softmax(x: ArrayLike, *, axis: int = -1) -> Array:
    """Log-probabilities `x - logsumexp(x)` along `axis`, in the dtype of `x`.

    A `-inf` entry stays `-inf`: its gradient is zero and its cotangent is dropped. That holds for
    a whole row of them too. A row that holds NaN or `+inf` comes back all NaN.

    Examples:
        >>> print(jnp.exp(ps.log_softmax([1e9, 1e9, -jnp.inf])))
        [0.5 0.5 0. ]
    """
    x = as_float("log_softmax", "x", x)
    return _log_softmax_along(x, class_axis("log_softmax", "x", x, axis))


@functools.partial(jax.jit, static_argnums=1)
def _log_softmax_along(x: Array, axis: int) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    check_rows("log_softmax", x)
    return jnp.moveaxis(_log_softmax(x), -1, axis)


@jax.custom_vjp
def _log_softmax(x: Array) -> Array:
    if x.shape[-1] <= _SHORT_ROW or x.dtype.itemsize < 4:
        return _log_softmax_forward(x)[0]
    # With no select in it, this is one library kernel on a CPU. Both floors serve an empty row.
    limits = jnp.finfo(x.dtype)
    shifted = x - jnp.maximum(x.max(-1, keepdims=True), limits.min)
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True) + limits.smallest_normal)


def _log_softmax_forward(x: Array) -> tuple[Array, tuple[Array, Summary]]:
    summary = summarise(x, False)
    top = jnp.where(summary.empty, 0, jnp.where(summary.bad, jnp.nan, summary.top))
    return narrow(summary._replace(top=top).log_probs(x), x.dtype), (x, summary)


def _log_softmax_backward(saved: tuple[Array, Summary], cotangent: Array) -> tuple[Array]:
    x, summary = saved
    total, uses = sum_pair(_kept_and_used, [x, cotangent])
    total = computed_once(mark_bad(total, summary.bad, uses > 0)[..., None])
    probs, _ = summary.probs_and_logs(x)
    kept = jnp.where(computed_once(summary.bad[..., None]), 0, _kept_and_used(x, cotangent)[0])
    return (narrow(kept - probs * total, x.dtype),)


@jax.jit
def _kept_and_used(x: Array, cotangent: Array) -> tuple[Array, Array]:
    kept = jnp.where(x == -jnp.inf, 0, widen(cotangent))
    return kept, is_used(kept).astype(kept.dtype)


_log_softmax.defvjp(_log_softmax_forward, _log_softmax_backward)


def gather(x: ArrayLike, index: ArrayLike, *, axis: int = -1) -> Array:
    """One entry of each row along `axis`. The gradient lands on that entry only.

    `index` has the shape of `x` without `axis`. An index out of range, a negative one included,
    gives NaN and a zero gradient. Integer `x` therefore comes back as float32.

    Examples:
        >>> print(ps.gather([[10, 20, 30], [40, 50, 60]], [2, -1]))
        [30. nan]
    """
    x, index = as_float("gather", "x", x), as_index("gather", "index", index)
    axis = class_axis("gather", "x", x, axis)
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    if index.shape != rows:
        raise ValueError(
            f"gather: index must have shape {rows}, that of x {x.shape} without axis {axis}, "
            f"got {index.shape}"
        )
    return _checked_gather(x, index, axis)


@functools.partial(jax.jit, static_argnums=2)
def _checked_gather(x: Array, index: Array, axis: int) -> Array:
    size = x.shape[axis]
    check(
        "gather",
        f"index {{}} is out of range for {size} entries (indices are 0-based)",
        lambda: (index < 0) | (index >= size),
        lambda: index,
    )
    index = jnp.expand_dims(index, axis)
    return _gather(axis, size, laid_out_like(x, index), index).squeeze(axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gather(axis: int, size: int, x: Array, index: Array) -> Array:
    return _gather_forward(axis, size, x, index)[0]


def _gather_forward(axis: int, size: int, x: Array, index: Array) -> tuple[Array, Array]:
    entry = jnp.take_along_axis(x, index, axis, mode="clip")
    return jnp.where((index >= 0) & (index < size), entry, jnp.nan), index


def _gather_backward(axis: int, size: int, index: Array, cotangent: Array) -> tuple[Array, None]:
    positions = lax.broadcast_in_dim(
        lax.iota(jnp.int32, size), [size if i == axis else 1 for i in range(index.ndim)], [axis]
    )
    return jnp.where(positions == index, cotangent, 0), None


_gather.defvjp(_gather_forward, _gather_backward)


def argmax(x: ArrayLike, *, axis: int = -1) -> Array:
    """The int32 index of the first largest entry along `axis`, never that of a NaN.

    A row with nothing above `-inf` gives 0.

    Examples:
        >>> print(ps.argmax([1, jnp.nan, 3, 3]))
        2
    """
    x = as_real("argmax", "x", x)
    return _argmax(x, class_axis("argmax", "x", x, axis))


@functools.partial(jax.jit, static_argnums=1)
def _argmax(x: Array, axis: int) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = at_least(x, -jnp.inf)
    return lax.argmax(x, axis, jnp.int32)


def max(x: ArrayLike, *, axis: int = -1) -> Array:
    """`gather(x, argmax(x))`: the largest entry, with the whole gradient on the first of a tie.

    Examples:
        >>> print(jax.grad(ps.max)(jnp.array([2.0, 2.0, 1.0])))
        [1. 0. 0.]
    """
    x = as_float("max", "x", x)
    axis = class_axis("max", "x", x, axis)
    return _checked_gather(x, _argmax(x, axis), axis)
