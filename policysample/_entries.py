"""Elementwise work on arrays whose last axis is short, as an action's is."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from policysample._numerics import alike, computed_once
from policysample._types import PyTree

_Result = TypeVar("_Result")

# On a CPU, a long formula over a last axis of these sizes runs as scalar code, ten times slower.
# Each is padded to the next power of two.
_UNVECTORISED = {3, 5, 6, 7, *range(9, 16)}


def in_whole_vectors(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    """`f(*arguments)` for an elementwise `f`, with the last axis padded where that is faster.

    Only a CPU is made to store the padded arrays.
    """
    leaves, structure = jax.tree.flatten(arguments)
    shape = leaves[0].shape
    if not shape or shape[-1] not in _UNVECTORISED:
        return f(*arguments)

    # Fillers that rise within (0, 1) are valid as bounds, uniforms and concentrations, so the spare
    # lanes make no NaN for `jax_debug_nans` to find.
    fillers = np.linspace(0, 1, len(leaves) + 2)[1:-1]
    widths = [(0, 0)] * (len(shape) - 1) + [(0, 2 ** shape[-1].bit_length() - shape[-1])]
    padded = [
        jnp.pad(x, widths, constant_values=filler.astype(x.dtype))
        for x, filler in zip(leaves, fillers, strict=True)
    ]
    results = computed_once(f(*jax.tree.unflatten(structure, computed_once(padded))))
    return jax.tree.map(lambda x: x[..., : shape[-1]], results)


def per_entry(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    """`in_whole_vectors`, once all arrays have one computing dtype, shape and sharding."""
    leaves, structure = jax.tree.flatten(arguments)
    return in_whole_vectors(f, *jax.tree.unflatten(structure, alike(*leaves)))
