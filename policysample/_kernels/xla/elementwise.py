"""Long elementwise formulas on arrays whose last axis is short, as an action's is."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import promote_and_broadcast
from policysample._core.autodiff import nan_safe
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import CPU_KEEPS_BARRIERS, LANES, materialize, may_be_sharded

_Result = TypeVar("_Result")

# On a CPU, a long formula over a last axis of these sizes runs as scalar code, ten times slower.
# Each is padded to the next power of two.
_UNVECTORISED = {3, 5, 6, 7, *range(9, 16)}
# Many short rows are better run as one long one, but `vmap` and sharding hide or forbid that.
_MANY_ROWS, _LONG_ROW = 16, 32


def elementwise_reference(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    leaves, structure = jax.tree.flatten(arguments)
    return f(*jax.tree.unflatten(structure, promote_and_broadcast(*leaves)))


def elementwise(f: Callable[..., _Result], *arguments: PyTree, pad: bool = True) -> _Result:
    """An elementwise `f(*arguments)`, once all arrays have one dtype, shape and sharding."""
    return nan_safe(functools.partial(in_whole_vectors, f, pad=pad), *arguments)


def in_whole_vectors(f: Callable[..., _Result], *arguments: PyTree, pad: bool = True) -> _Result:
    """An elementwise `f` of arrays of one shape, flattened or padded where that is faster.

    Padding copies every argument, which a short formula does not repay.
    """
    *batch, size = jax.tree.leaves(arguments)[0].shape or (1,)
    is_ragged = size % LANES and 1 < size < _LONG_ROW and math.prod(batch) >= _MANY_ROWS
    if is_ragged and CPU_KEEPS_BARRIERS and not may_be_sharded(arguments):
        return by_backend(*arguments, cpu=functools.partial(_flattened, f), gpu=f)
    if pad and size in _UNVECTORISED:
        return by_backend(*arguments, cpu=functools.partial(_padded, f), gpu=f)
    return f(*arguments)


def _flattened(f: Callable[..., _Result], *arguments: PyTree) -> _Result:
    shape = jax.tree.leaves(arguments)[0].shape
    results = materialize(f(*materialize(jax.tree.map(jnp.ravel, arguments))))
    return jax.tree.map(lambda x: x.reshape(shape), results)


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
    results = materialize(f(*jax.tree.unflatten(structure, materialize(padded))))
    return jax.tree.map(lambda x: x[..., :size], results)


def where_rare_reference(
    flags: Array, f: Callable[..., _Result], arguments: tuple[PyTree, ...], otherwise: _Result
) -> _Result:
    return jax.tree.map(functools.partial(jnp.where, flags), f(*arguments), otherwise)


def where_rare(
    flags: Array, f: Callable[..., _Result], arguments: tuple[PyTree, ...], otherwise: _Result
) -> _Result:
    """An elementwise `f(*arguments)` where flagged, which a CPU skips if nothing is.

    All the arrays have one shape. Unlike `elementwise`, it lets a left-out row's NaN reach the
    gradient.
    """

    def always(flags: Array, arguments: tuple[PyTree, ...]) -> _Result:
        return in_whole_vectors(f, *arguments)

    on_cpu = always if may_be_sharded(flags, arguments) else functools.partial(_if_any, f)
    rare = by_backend(flags, arguments, cpu=on_cpu, gpu=always)
    return jax.tree.map(functools.partial(jnp.where, flags), rare, otherwise)


def _if_any(f: Callable[..., _Result], flags: Array, arguments: tuple[PyTree, ...]) -> _Result:
    # Recomputed for the gradient, or the unused branch would have to fill in all its residuals.
    rare = jax.checkpoint(jax.jit(functools.partial(in_whole_vectors, f)), prevent_cse=False)

    def zeros(*arguments: Array) -> _Result:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(rare, *arguments))

    return lax.cond(_any_at_all(flags), rare, zeros, *arguments)


@jax.custom_batching.custom_vmap
def _any_at_all(flags: Array) -> Array:
    """One answer for all the mapped calls too, or `vmap` would run both branches of a `cond`."""
    return flags.astype(jnp.float32).sum() > 0  # A CPU has a library kernel for a sum of floats.


_any_at_all.def_vmap(lambda _, __, flags: (_any_at_all(flags), False))


def for_each_sample_reference(params: PyTree, samples: Array) -> PyTree:
    return elementwise_reference(lambda params, _: params, params, samples)


def for_each_sample(params: PyTree, samples: Array) -> PyTree:
    """`params`, repeated along the sample axes that lead `samples`, for a very long formula.

    XLA moves a broadcast down a formula one step a pass, and logs an error if that takes too many.
    """
    if jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(params))) == samples.shape:
        return params
    return jax.tree.map(barrier, for_each_sample_reference(params, samples))


def halves_reference(x: Array) -> list[Array]:
    return jnp.split(x, 2, -1)


@jax.jit
def halves(x: Array) -> list[Array]:
    """Both halves of the last axis.

    A CPU would fuse the whole gradient of each into the scalar loop that joins them again.
    """
    return materialize([x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]])
