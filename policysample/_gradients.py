"""The gradient of a loss over a large batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arrays import upcast
from policysample._core.errors import named, names_errors, user_code, value_error
from policysample._core.sharding import mappable
from policysample._core.types import Array, PyTree
from policysample._kernels.nn import mean_in_chunks


@names_errors
def mean_grad(
    loss: Callable[..., Any], *, has_aux: bool = False, per_row: bool = False
) -> Callable[..., Any]:
    """`jax.grad` of a loss over a batch, which is faster if the loss is written for one row.

    Under `per_row=True`, a CPU with one device differentiates many rows in chunks whose
    activations stay in the cache. Otherwise this is `jax.grad(loss, has_aux=has_aux)`.

    Args:
        loss: a function `(params, batch) -> scalar`.
        has_aux: whether `loss` returns `(scalar, aux)`.
        per_row: whether `loss` takes one row of `batch`, which is then a pytree of arrays
            `[B, ...]`. It is mapped over the rows, and the loss and `aux` are averaged.

    Returns:
        A function `(params, batch)` that gives the gradient of `params`, or `(gradient, aux)`.

    Examples:
        >>> squared_error = lambda w, x: (w - x) ** 2
        >>> print(ps.mean_grad(squared_error, per_row=True)(1.0, jnp.full(8192, 0.25)))
        1.5
    """
    if not per_row:
        return jax.grad(loss, has_aux=has_aux)

    def row_loss(params: PyTree, row: PyTree) -> Any:
        with user_code():
            result = loss(params, row)
        if shape := np.shape(result[0] if has_aux else result):
            raise value_error(f"loss must return a scalar for one row, got shape {shape}")
        return result

    def mean_loss(params: PyTree, rows: PyTree) -> Any:
        return jax.tree.map(_row_mean, jax.vmap(mappable(row_loss), (None, 0))(params, rows))

    def gradient(params: PyTree, batch: PyTree) -> Any:
        with named("mean_grad"):
            shapes = [np.shape(x) for x in jax.tree.leaves(batch)]
            if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
                raise value_error(
                    f"batch must hold arrays [B, ...] with one B, got shapes {shapes}"
                )
            return mean_in_chunks(jax.grad(mean_loss, has_aux=has_aux), params, batch)

    return gradient


def _row_mean(x: Array) -> Array:
    return jnp.mean(upcast(x), axis=0)
