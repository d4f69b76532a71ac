"""Diagonals of batches of matrices."""

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count, as_real, check_square
from policysample._core.arrays import below_diagonal, upcast
from policysample._core.errors import public, value_error
from policysample._core.sharding import rows_are_split
from policysample._core.types import Array, ArrayLike, DTypeLike
from policysample._kernels.linalg.triangles import diagonal


@public
def eye(n: int, *, dtype: DTypeLike = jnp.float32) -> Array:
    """The identity matrix.

    Args:
        n: the number of rows and columns; a static integer.
        dtype: the dtype of the result.

    Returns:
        An `[n, n]` array of that dtype.
    """
    return jnp.eye(as_count("n", n), dtype=dtype)


@public
def diag(a: ArrayLike) -> Array:
    """Extract the diagonal of each matrix. `diag_embed` goes the other way.

    Args:
        a: square matrices, `[..., n, n]`.

    Returns:
        The diagonals, `[..., n]`, in the dtype of `a`.
    """
    return diagonal(check_square("a", as_real("a", a)))


@public
def diag_embed(x: ArrayLike) -> Array:
    """Build diagonal matrices from their diagonals.

    Args:
        x: the diagonals, `[..., n]`.

    Returns:
        The matrices, `[..., n, n]`, in the dtype of `x`.

    Examples:
        >>> print(ps.linalg.diag_embed([1.0, jnp.inf]))
        [[ 1.  0.]
         [ 0. inf]]
    """
    x = as_real("x", x)
    if x.ndim == 0:
        raise value_error("x must have shape [..., n], got a scalar")
    return _diag_embed(x)


@jax.jit
def _diag_embed(x: Array) -> Array:
    return _by_a_mask(x) if rows_are_split(x) else _with_a_sliced_gradient(x)


def _by_a_mask(x: Array) -> Array:
    rows = jnp.repeat(x[..., None], x.shape[-1], -1)
    return jnp.where(below_diagonal(rows) == 0, rows, 0)


def _by_padding(x: Array) -> Array:
    """Slower than a mask, but its gradient reads the diagonal alone."""
    n = x.shape[-1]
    gaps = [(0, 0, 0)] * (x.ndim - 1) + [(0, 0, n)]
    return lax.pad(x, jnp.zeros((), x.dtype), gaps).reshape(*x.shape, n)


_with_a_sliced_gradient = jax.custom_jvp(_by_a_mask)
_with_a_sliced_gradient.defjvps(lambda tangent, *_: _by_padding(tangent))


@public
def trace(a: ArrayLike) -> Array:
    """The sum of each matrix's diagonal.

    Args:
        a: square matrices, `[..., n, n]`.

    Returns:
        The traces, `[...]`. They are integers for an integer `a`, and otherwise in float32 or
        wider.
    """
    entries = diagonal(check_square("a", as_real("a", a)))
    return (upcast(entries) if jnp.issubdtype(entries.dtype, jnp.floating) else entries).sum(-1)
