"""Diagonals of batches of matrices."""

import jax.numpy as jnp

from policysample._arguments import as_count, as_real
from policysample._numerics import widen
from policysample._types import Array, ArrayLike, DTypeLike
from policysample.linalg._matrices import check_square, diagonal, positions


def eye(n: int, *, dtype: DTypeLike = jnp.float32) -> Array:
    """The `n` by `n` identity.

    Examples:
        >>> print(ps.linalg.eye(2))
        [[1. 0.]
         [0. 1.]]
    """
    return jnp.eye(as_count("linalg.eye", "n", n), dtype=dtype)


def diag(a: ArrayLike) -> Array:
    """The diagonals `[..., n]` of matrices `[..., n, n]`. `diag_embed` goes the other way.

    Examples:
        >>> print(ps.linalg.diag([[1, 2], [3, 4]]))
        [1 4]
    """
    return diagonal(check_square("linalg.diag", "a", as_real("linalg.diag", "a", a)))


def diag_embed(x: ArrayLike) -> Array:
    """Diagonal matrices `[..., n, n]` from their diagonals `[..., n]`.

    Examples:
        >>> print(ps.linalg.diag_embed([1.0, jnp.inf]))
        [[ 1.  0.]
         [ 0. inf]]
    """
    x = as_real("linalg.diag_embed", "x", x)
    if x.ndim == 0:
        raise ValueError("linalg.diag_embed: x must have shape [..., n], got a scalar")
    rows = jnp.repeat(x[..., None], x.shape[-1], -1)
    return jnp.where(positions(rows, -2) == positions(rows, -1), rows, 0)


def trace(a: ArrayLike) -> Array:
    """The sum of each matrix's diagonal. 16-bit floats come back as float32.

    Examples:
        >>> print(ps.linalg.trace([[1, 2], [3, 4]]))
        5
    """
    entries = diagonal(check_square("linalg.trace", "a", as_real("linalg.trace", "a", a)))
    return (widen(entries) if jnp.issubdtype(entries.dtype, jnp.floating) else entries).sum(-1)
