"""The diagonal, and what the upper triangle shows about a matrix whose lower one is used.

Each test is written for whole arrays, and for the entries of `linalg.entries`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import below_diagonal, identity_like
from policysample._core.types import Array
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.linalg.batches import if_any
from policysample._kernels.linalg.entries import Matrix, any_of, entries_of, off_diagonal
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.unrolling import pairwise

# A GPU fuses a test of this size's entries with its neighbours, and launches a reduction alone.
_FUSED = 8


def diagonal_reference(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


@jax.custom_jvp
def diagonal(a: Array) -> Array:
    """A strided slice, since `jnp.diagonal` is a gather, and slower."""
    n = a.shape[-1]
    flat = a.reshape(*a.shape[:-2], n * n)
    return lax.slice_in_dim(flat, 0, n * n, n + 1, axis=-1)


# The gradient of a strided slice would run as scalar code, and that of a select does not. The
# cotangent is stored, or the select would compute it again for each column.
diagonal.defjvps(lambda dot, _, a: materialize(jnp.where(identity_like(a) == 1, dot, 0).sum(-1)))


def _allowance(diagonal: Array) -> Array:
    """`a[i, j]` mirrors `a[j, i]` to within the product of these: 1% of `sqrt(a_ii * a_jj)`."""
    return 0.1 * jnp.sqrt(diagonal)


def _differ(x: Array, y: Array, allowance: Array) -> Array:
    return ~(jnp.abs(x - y) <= allowance)


def is_mirrored(a: Array) -> Array:
    """Whether the upper triangle mirrors the lower."""
    allowance = materialize(_allowance(diagonal(a)))
    differs = _differ(a, a.mT, allowance[..., :, None] * allowance[..., None, :])
    return ~differs.any(-2).any(-1)


def is_mirrored_with_batch_last(a: Array) -> Array:
    """`is_mirrored` for `[n, n, ...]`."""
    n = len(a)
    allowance = barrier(_allowance(lax.slice_in_dim(lax.collapse(a, 0, 2), 0, n * n, n + 1)))
    # Counted in floats, which a CPU vectorizes better than booleans.
    differs = [_differ(a[i], a[:, i], allowance[i : i + 1] * allowance) for i in range(n)]
    counts = barrier(pairwise(lax.add, [x.astype(a.dtype) for x in differs]))
    return pairwise(lax.add, list(counts)) == 0


def mirrored_and_general(
    a: Matrix, n: int, materialized: Callable[[Array], Array] = lambda flag: flag
) -> tuple[Array, Array]:
    """`is_mirrored` and `is_general` for entries. A kernel passes `threads.materialized`."""
    allowance: list[Array] = []
    differs = has_upper = jnp.zeros_like(a(0, 0), bool)
    for i in range(n):
        allowance.append(_allowance(a(i, i)))
        for j in range(i):
            differs |= _differ(a(i, j), a(j, i), allowance[i] * allowance[j])
            has_upper |= a(j, i) != 0
        differs, has_upper = materialized(differs), materialized(has_upper)
    return ~differs, differs & has_upper


def is_general(a: Array, mirrored: Array) -> Array:
    """Whether the upper triangle is neither mirrored nor zero."""
    return _among(~mirrored, lambda a: ((below_diagonal(a) < 0) & (a != 0)).any((-2, -1)), a)


def has_only_upper(a: Array) -> Array:
    """Whether there is nothing below the diagonal, and a nonzero number above it."""
    below = below_diagonal(a)
    has_lower = ((below > 0) & (a != 0)).any((-2, -1))
    return ~has_lower & ((below < 0) & (jnp.abs(a) > 0)).any((-2, -1))


def may_be_upper(a: Array) -> Array:
    """One entry rules out nearly every lower factor."""
    return a[..., min(1, a.shape[-1] - 1), 0] == 0


def nan_if_upper(a: Array) -> Array:
    """Zeros `[..., n]` to add to a product with `a`, or NaN if it `has_only_upper`."""
    a, n = lax.stop_gradient(a), a.shape[-1]

    def marked(flags: Array) -> Array:
        return jnp.where(flags, jnp.nan, jnp.zeros((), a.dtype))

    def on_cpu(a: Array) -> Array:
        return jnp.repeat(
            barrier(marked(_among(may_be_upper(a), has_only_upper, a)))[..., None], n, -1
        )

    def on_gpu(a: Array) -> Array:
        if n > _FUSED:
            return jnp.repeat(marked(has_only_upper(a))[..., None], n, -1)
        # Tested again for each row, it fuses with the product, and the matrices are read once.
        return marked(
            entries_are_upper_factor(entries_of(jnp.repeat(a[..., None, :, :], n, -3)), n)
        )

    return by_backend(a, cpu=on_cpu, gpu=on_gpu) if n > 1 else jnp.zeros_like(a.sum(-1))


def entries_are_upper_factor(a: Matrix, n: int) -> Array:
    has_lower = any_of(a(i, j) != 0 for i, j in off_diagonal(n))
    return ~has_lower & any_of(jnp.abs(a(j, i)) > 0 for i, j in off_diagonal(n))


def _among(candidates: Array, test: Callable[[Array], Array], a: Array) -> Array:
    """`candidates & test(a)`. A CPU skips the test if there is no candidate."""
    return if_any(candidates, lambda candidates, a: candidates & test(a), candidates, a)


def gradient_entry(mirrored: Array, gradient: Array, below: int | Array) -> Array:
    """A symmetric gradient as it is if the matrix is mirrored, and else in the lower triangle.

    `below` is each entry's row minus its column.
    """
    if isinstance(below, int):
        folded = 2 * gradient if below > 0 else 0
        return jnp.where(mirrored, gradient, folded) if below else gradient
    folded = jnp.where(below > 0, 2 * gradient, 0)
    return jnp.where(mirrored | (below == 0), gradient, folded)


def fold_unless_mirrored(mirrored: Array, gradient: Array) -> Array:
    """`gradient_entry` for `[..., n, n]`. It is linear, and its own transpose."""
    return gradient_entry(mirrored[..., None, None], gradient, below_diagonal(gradient))
