"""The gradient of a loss over a large batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.errors import named, names_errors, type_error, user_code, value_error
from policysample._core.types import PyTree
from policysample._kernels.batches import mean_in_chunks


@names_errors
def mean_grad(loss: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.grad`, for a loss that is a mean over a batch's rows, and faster if there are many.

    On a CPU with one device, more than 4096 rows are differentiated in equal chunks whose
    activations stay in the cache. So no row may depend on another: normalize advantages before the
    call. On a GPU, or with fewer rows, this is `jax.grad`.

    Args:
        loss: a function `(params, batch) -> scalar`, where `batch` is a pytree of arrays
            `[B, ...]`.
        has_aux: whether `loss` returns `(scalar, aux)`. Each array of `aux` must be a
            floating-point mean over the rows too.

    Returns:
        A function `(params, batch)` that gives the gradient of `params`, or `(gradient, aux)`.

    Examples:
        >>> squared_error = lambda w, x: ((w - x) ** 2).mean()
        >>> print(ps.mean_grad(squared_error)(1.0, jnp.full(8192, 0.25)))
        1.5
    """

    def of_rows(params: PyTree, batch: PyTree) -> Any:
        with user_code():
            found = jax.grad(loss, has_aux=has_aux)(params, batch)
        for dtype in map(jnp.result_type, jax.tree.leaves(found[1] if has_aux else None)):
            if not jnp.issubdtype(dtype, jnp.inexact):  # A count would be that of one chunk.
                raise type_error(f"aux must hold floating-point means over the rows, got {dtype}")
        return found

    def gradient(params: PyTree, batch: PyTree) -> Any:
        with named("mean_grad"):
            shapes = [np.shape(x) for x in jax.tree.leaves(batch)]
            if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
                raise value_error(
                    f"batch must hold arrays [B, ...] with one B, got shapes {shapes}"
                )
            return mean_in_chunks(of_rows, params, batch)

    return gradient
