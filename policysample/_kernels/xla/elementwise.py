"""Long elementwise formulas on arrays whose last axis is short, as an action's is."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from policysample._core.arrays import broadcast_like, promote_and_broadcast
from policysample._core.autodiff import nan_safe
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import (
    CPU_KEEPS_BARRIERS,
    LANES,
    materialize,
    may_be_sharded,
    rows_may_be_split,
)
from policysample._kernels.xla.unrolling import across_columns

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


def elementwise_sum(f: Callable[..., Array], *arguments: PyTree) -> Array:
    """`elementwise(f, *arguments).sum(-1)` for a short formula, which repays no padding.

    A CPU vectorises such a formula over short rows as they are, so long as it reads no broadcast.
    """
    size = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(arguments)))[-1]
    return sum_entries((nan_safe if size < 2 * LANES else elementwise)(f, *arguments))


def sum_entries_reference(x: Array) -> Array:
    return x.sum(-1)


def sum_entries(x: Array) -> Array:
    """The sum of floats over the last axis. A CPU adds a short one's columns, ten times faster."""
    if CPU_KEEPS_BARRIERS and 1 < x.shape[-1] < _LONG_ROW and not rows_may_be_split(x):
        return by_backend(x, cpu=_sum_columns, gpu=sum_entries_reference)
    return x.sum(-1)


@jax.custom_jvp
def _sum_columns(x: Array) -> Array:
    return barrier(across_columns(lax.add, barrier(x)))


# The broadcast cotangent is stored, since a loop that broadcast it would run as scalar code.
_sum_columns.defjvps(lambda tangent, _, __: barrier(barrier(tangent).sum(-1)))


def in_whole_vectors(f: Callable[..., _Result], *arguments: PyTree, pad: bool = True) -> _Result:
    """An elementwise `f` of arrays of one shape, flattened or padded where that is faster.

    Padding copies every argument, which a short formula does not repay.
    """
    *batch, size = jax.tree.leaves(arguments)[0].shape or (1,)
    rows = math.prod(batch)
    is_many = jax.export.is_symbolic_dim(rows) or rows >= _MANY_ROWS
    is_ragged = size % LANES and 1 < size < _LONG_ROW and is_many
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

    All the arrays have one shape and `f` closes over none. What `f` gives elsewhere, even NaN,
    reaches neither the result nor its gradient.
    """
    return jax.tree.map(functools.partial(jnp.where, flags), _rare(f, flags, arguments), otherwise)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rare(f: Callable[..., Any], flags: Array, arguments: tuple[PyTree, ...]) -> Any:
    run = jax.jit(functools.partial(in_whole_vectors, f))

    def always(flags: Array, arguments: tuple[PyTree, ...]) -> Any:
        return run(*arguments)

    def if_any(flags: Array, arguments: tuple[PyTree, ...]) -> Any:
        def zeros(*arguments: PyTree) -> Any:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(run, *arguments))

        return lax.cond(_any_at_all(flags), run, zeros, *arguments)

    on_cpu = always if may_be_sharded(flags, arguments) else if_any
    return by_backend(flags, arguments, cpu=on_cpu, gpu=always)


@functools.partial(_rare.defjvp, symbolic_zeros=True)
def _rare_jvp(f: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The partials are taken with the values, so the backward pass needs no branch of its own."""
    flags, arguments = primals
    dots = jax.tree.leaves(tangents[1])
    moving = [i for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)]

    def with_partials(*arguments: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(arguments)

        def call(chosen: dict[int, Array]) -> Any:
            merged = [chosen.get(i, x) for i, x in enumerate(leaves)]
            return f(*jax.tree.unflatten(structure, merged))

        results, vjp = jax.vjp(call, {i: leaves[i] for i in moving})
        outputs, tree = jax.tree.flatten(results)
        one_hots = (map(jnp.full_like, outputs, row) for row in np.eye(len(outputs)))
        rows = [vjp(jax.tree.unflatten(tree, one_hot))[0] for one_hot in one_hots]
        return results, jax.tree.unflatten(tree, rows)

    def tangent(_: Array, partials: dict[int, Array]) -> Any:
        return sum(jnp.where(flags, partials[i], 0) * dots[i] for i in moving)

    results, jacobian = _rare(with_partials, flags, arguments)
    return results, jax.tree.map(tangent, results, jacobian)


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


def for_each_entry(per_row: Array, like: Array) -> Array:
    """`per_row`, repeated along the axes of `like` that follow its own.

    A CPU stores it, since a loop that broadcast it along a short row would run as scalar code.
    """
    return materialize(
        broadcast_like(jnp.expand_dims(per_row, range(per_row.ndim, like.ndim)), like)
    )


def halves_reference(x: Array) -> list[Array]:
    return jnp.split(x, 2, -1)


@jax.jit
def halves(x: Array) -> list[Array]:
    """Both halves of the last axis.

    A CPU would fuse the whole gradient of each into the scalar loop that joins them again.
    """
    return materialize([x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]])
