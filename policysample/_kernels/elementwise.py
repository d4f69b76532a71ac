"""Long elementwise formulas on arrays whose last axis is short, as an action's is."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.autodiff import quiet_if_unused
from policysample._core.broadcasting import promote_and_broadcast
from policysample._core.types import Array, PyTree
from policysample._kernels.backend import by_backend, computed_once, may_be_sharded

_Result = TypeVar("_Result")

# On a CPU, a long formula over a last axis of these sizes runs as scalar code, ten times slower.
# Each is padded to the next power of two.
_UNVECTORISED = {3, 5, 6, 7, *range(9, 16)}


def elementwise_reference(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    leaves, structure = jax.tree.flatten(arguments)
    return f(*jax.tree.unflatten(structure, promote_and_broadcast(*leaves)))


def elementwise(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    """An elementwise `f(*arguments)`, once all arrays have one dtype, shape and sharding."""
    return quiet_if_unused(functools.partial(in_whole_vectors, f), *arguments)


def in_whole_vectors(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    """An elementwise `f` of arrays of one shape, with the last axis padded where that is faster."""
    shape = jax.tree.leaves(arguments)[0].shape
    if not shape or shape[-1] not in _UNVECTORISED:
        return f(*arguments)
    return by_backend(*arguments, cpu=functools.partial(_padded, f), gpu=f)


def _padded(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    leaves, structure = jax.tree.flatten(arguments)
    *batch, size = leaves[0].shape
    # Fillers that rise within (0, 1) are valid as bounds, uniforms and concentrations, so the spare
    # lanes make no NaN for `jax_debug_nans` to find.
    fillers = np.linspace(0, 1, len(leaves) + 2)[1:-1]
    widths = [(0, 0)] * len(batch) + [(0, 2 ** size.bit_length() - size)]
    padded = [
        jnp.pad(x, widths, constant_values=filler.astype(x.dtype))
        for x, filler in zip(leaves, fillers, strict=True)
    ]
    results = computed_once(f(*jax.tree.unflatten(structure, computed_once(padded))))
    return jax.tree.map(lambda x: x[..., :size], results)


def where_rare_reference(
    flags: Array, f: Callable[..., Array], arguments: tuple[Array, ...], otherwise: Array
) -> Array:
    return jnp.where(flags, elementwise(f, *arguments), otherwise)


def where_rare(
    flags: Array, f: Callable[..., Array], arguments: tuple[Array, ...], otherwise: Array
) -> Array:
    """An elementwise `f(*arguments)` where flagged, which a CPU skips if nothing is."""

    def always(flags: Array, arguments: tuple[Array, ...], otherwise: Array) -> Array:
        return where_rare_reference(flags, f, arguments, otherwise)

    def if_any(flags: Array, arguments: tuple[Array, ...], otherwise: Array) -> Array:
        # Without the checkpoint, the branch that is not taken would still fill its residuals.
        rare = jax.checkpoint(functools.partial(elementwise, f))
        found = lax.cond(flags.any(), rare, lambda *_: jnp.zeros_like(otherwise), *arguments)
        return jnp.where(flags, found, otherwise)

    on_cpu = always if may_be_sharded(flags, arguments) else if_any
    return by_backend(flags, arguments, otherwise, cpu=on_cpu, gpu=always)


def for_each_sample_reference(params: PyTree, samples: Array) -> PyTree:
    return elementwise_reference(lambda params, _: params, params, samples)


def for_each_sample(params: PyTree, samples: Array) -> PyTree:
    """`params`, repeated along the sample axes that lead `samples`, for a very long formula.

    XLA moves a broadcast down a formula one step a pass, and logs an error if that takes too many.
    """
    if jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(params))) == samples.shape:
        return params
    return jax.tree.map(lax.optimization_barrier, for_each_sample_reference(params, samples))


def halves_reference(x: Array) -> list[Array]:
    return jnp.split(x, 2, -1)


@jax.jit
def halves(x: Array) -> list[Array]:
    """Both halves of the last axis.

    A CPU would fuse the whole gradient of each into the scalar loop that joins them again.
    """
    return computed_once([x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]])
