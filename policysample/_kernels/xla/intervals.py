"""Intervals on a line: their edges, and where values fall among them."""

import jax.numpy as jnp

from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array
from policysample._kernels.xla.backend import materialize

_Interval = tuple[Array, Array, Array]


def edges_around_reference(centers: Array) -> Array:
    longer = jnp.pad(centers, 1, "reflect", reflect_type="odd")
    return (longer[1:] + longer[:-1]) / 2


def edges_around(centers: Array) -> Array:
    """The midpoints between `centers`, and an edge as far beyond each end."""
    halves = (centers[1:] - centers[:-1]) / 2
    parts = [centers[:1] - halves[:1], centers[:-1] + halves, centers[-1:] + halves[-1:]]
    # Fused into a loop over a batch, the concatenation would make that loop scalar on a CPU.
    return materialize(jnp.concatenate(parts))


def enclosing_interval_reference(edges: Array, values: Array) -> _Interval:
    index = (jnp.searchsorted(edges, values, side="right") - 1).clip(0, edges.size - 2)
    return index, edges[index], edges[index + 1]


def enclosing_interval(edges: Array, values: Array) -> _Interval:
    """The index of the interval that holds each value, or is nearest to it, and its two edges."""
    specs = (spec_of(values),) * 3
    return partitioned_by_xla(_by_bisection, edges, values, out_specs=specs)


def _by_bisection(edges: Array, values: Array) -> _Interval:
    """Unrolled, so that it is one loop over the values."""

    def edge(index: Array) -> Array:
        return edges.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    index, intervals = jnp.zeros_like(values, jnp.int32), edges.size - 1
    while intervals > 1:
        step = intervals // 2
        index = jnp.where(edge(index + step) <= values, index + step, index)
        intervals -= step
    index = materialize(index)
    return index, edge(index), edge(index + 1)
