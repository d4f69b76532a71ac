"""A decoding step's filters together, so that they share one maximum and store no row.

Every threshold is in the logits' own units, so the temperature is applied once, at the end.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from policysample._core.arithmetic import is_positive
from policysample._core.arrays import broadcast_like, indices_along, upcast
from policysample._core.types import Array
from policysample._kernels import select
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.bitmask import packed
from policysample._kernels.xla.rows import as_columns, row_argmax, row_nanmax


class Filters(NamedTuple):
    """A value for each row, `[...]`. A NaN temperature makes its row NaN.

    The temperature is sharded wherever another filter is.
    """

    temperature: Array
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None


def filter_rows(logits: Array, filters: Filters) -> tuple[Array, Array]:
    """The filtered logits `[..., V]`, and the bitmask of their support."""
    logits = broadcast_like(logits, filters.temperature[..., None])
    if filters.top_k is not None:
        logits = jnp.where(_among_largest(logits, filters.top_k), logits, -jnp.inf)
    x, is_kept = _filtered(logits, filters)
    # A CPU has already stored `x`. A GPU has not, and computes the flags again.
    return x, packed(by_backend(x, cpu=lambda x: x > -jnp.inf, gpu=lambda _: is_kept()))


def filter_top_k(logits: Array, filters: Filters, width: int) -> tuple[Array, Array]:
    """The `width` largest classes' filtered logits, and those classes. The kept ones lead."""
    x, classes = select.top_k(logits, k=width)
    x = broadcast_like(x, filters.temperature[..., None])
    if filters.top_k is not None:
        x = jnp.where(indices_along(x, -1) < filters.top_k[..., None], x, -jnp.inf)
    x, _ = _filtered(x, filters)
    # Sort by class, so that the inverse CDF draws the same token as it would from the whole row.
    return select.order((x > -jnp.inf).astype(jnp.int32), broadcast_like(classes, x), x)


def _among_largest(logits: Array, k: Array) -> Array:
    """Flags for the classes that `top_k` would give, for any `k` in each row."""
    ranks, classes = jnp.where(jnp.isnan(logits), jnp.inf, logits), logits.shape[-1]
    cut = select.count_threshold(ranks, k)[..., None]
    # A second search breaks the ties at the cut, in favor of the lower class.
    tied = jnp.where(upcast(ranks) == cut, classes - indices_along(ranks, -1), 0)
    ranks = materialize(jnp.where(upcast(ranks) > cut, classes + 1, tied))
    return ranks >= select.count_threshold(ranks, k)[..., None]


def _filtered(logits: Array, filters: Filters) -> tuple[Array, Callable[[], Array]]:
    """The filtered logits over the temperature, and a function that flags the classes left."""
    x = upcast(logits)
    t = filters.temperature.astype(x.dtype)
    divisor = jnp.where(is_positive(t), t, 1)
    if filters.top_p is None:
        cut, largest = jnp.full_like(t, -jnp.inf), row_nanmax(logits)
    else:
        cut, largest = select.mass_threshold(logits, filters.top_p, 1 / divisor)
    # A class that lies more than `max_gap` below the largest fails min-p, or overflows to `-inf`.
    min_p = jnp.zeros_like(t) if filters.min_p is None else filters.min_p.astype(x.dtype)
    max_gap = divisor * jnp.minimum(-jnp.log(min_p), jnp.finfo(x.dtype).max)
    best = row_argmax(x)[..., None]
    cut, largest, max_gap, scale = as_columns(cut, largest, max_gap, 1 / divisor)
    t = t[..., None]

    def is_dropped(cut: Array, largest: Array, max_gap: Array, best: Array) -> Array:
        dropped = (x < cut) | (largest - x > max_gap) | (x == -jnp.inf)
        return dropped | ~is_positive(t) & (indices_along(x, -1) != best)

    def is_kept() -> Array:
        # Without the barrier, XLA would store the flags that the draw and the support share.
        return ~(is_dropped(*barrier((cut, largest, max_gap, best))) | invalid)

    invalid = jnp.isnan(x) | jnp.isnan(t)
    scaled = jnp.where(x < jnp.inf, (x - largest) * scale, x)
    scaled = jnp.where(is_dropped(cut, largest, max_gap, best), -jnp.inf, scaled)
    return materialize(jnp.where(invalid, jnp.nan, scaled)), is_kept
