"""The log-determinant as Mosaic GPU kernels."""

import jax.numpy as jnp

from policysample._core.types import Array
from policysample._kernels.cholesky.entries import factor
from policysample._kernels.linalg.threads import Slot, materialized, per_thread, scalars
from policysample._kernels.linalg.triangles import mirrored_and_general
from policysample._kernels.logdet.xla import Logdet, marked_value, sweep


def logdet(a: Array, *, staged: bool) -> tuple[Array, Array]:
    n = a.shape[-1]

    def body(a: Slot, value: Slot, failure: Slot) -> None:
        matrix = a.matrix()
        _, general = mirrored_and_general(matrix, n, materialized)
        value[()], failure[()] = marked_value(*factor(matrix, n)[1:], general)

    value, failure = per_thread(body, [a], scalars(a, a.dtype, jnp.int32), staged)
    return value, failure


def with_gradient(a: Array, *, staged: bool) -> Logdet:
    n = a.shape[-1]

    def body(a: Slot, value: Slot, failure: Slot, gradient: Slot) -> None:
        matrix = a.matrix()
        flags = mirrored_and_general(matrix, n, materialized)
        value[()], failure[()], entry = sweep(matrix, n, *flags, unroll=False)
        gradient.fill(entry)

    return Logdet(*per_thread(body, [a], [*scalars(a, a.dtype, jnp.int32), a], staged))
