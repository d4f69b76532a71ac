"""The factor and its VJP as Mosaic GPU kernels."""

import jax.numpy as jnp

from policysample._core.types import Array
from policysample._kernels.cholesky import entries
from policysample._kernels.cholesky.entries import Cholesky
from policysample._kernels.linalg.threads import Slot, materialized, per_thread, scalars
from policysample._kernels.linalg.triangles import mirrored_and_general


def cholesky(a: Array, *, staged: bool) -> Cholesky:
    n = a.shape[-1]

    def body(a: Slot, lower: Slot, logdet: Slot, failed_pivot: Slot, mirrored: Slot) -> None:
        matrix = a.matrix()
        mirrored[()] = mirrored_and_general(matrix, n, materialized)[0].astype(jnp.int32)
        entry, logdet[()], failed_pivot[()] = entries.factor(matrix, n)
        lower.fill(entry)

    results = [a, *scalars(a, a.dtype, jnp.int32, jnp.int32)]
    return Cholesky(*per_thread(body, [a], results, staged))


def vjp(lower: Array, cotangent: Array, mirrored: Array, *, staged: bool) -> Array:
    n = lower.shape[-1]

    def body(lower: Slot, cotangent: Slot, mirrored: Slot, gradient: Slot) -> None:
        gradient.fill(
            entries.vjp(lower.matrix(), cotangent.matrix(), mirrored() != 0, n, materialized)
        )

    return per_thread(body, [lower, cotangent, mirrored], [lower], staged)[0]
