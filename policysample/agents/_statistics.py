"""A running mean and variance that stay accurate in float32, however long a run is."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Normalized values are clipped to this many standard deviations.
_CLIP = 10.0


class Statistics(NamedTuple):
    """The count, mean and variance of the samples so far, and what rounding has left out of each.

    Late in a run, a batch moves them by less than float32 resolves. `lost` keeps those moves until
    they add up to something (Kahan summation).
    """

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    variance: jax.Array
    lost: tuple[jax.Array, ...]


def init(x: jax.Array) -> Statistics:
    """No samples yet. Until the first `update`, the mean and variance are those of `x [B, ...]`."""
    first, none = x[0].astype(jnp.float32), jnp.float32(0)
    zeros = jnp.zeros_like(first)
    empty = Statistics(none, first, zeros, (none, zeros, zeros))
    return update(empty, x)._replace(count=none, lost=empty.lost)


def update(statistics: Statistics, x: jax.Array) -> Statistics:
    """Add samples with any leading axes, by the formula of Chan, Golub and LeVeque."""
    count, mean, variance, lost = statistics
    axes = tuple(range(x.ndim - mean.ndim))
    added = jnp.float32(math.prod(x.shape[: len(axes)]))
    # Measured from the old mean, a constant feature is exactly zero, and so is its variance.
    deviations = x.astype(jnp.float32) - jnp.expand_dims(mean, axes)
    shift, weight = deviations.mean(axes), added / (count + added)
    spread = deviations.var(axes) + (1 - weight) * shift**2
    moves = (added, weight * shift, weight * (spread - variance))
    totals, remainders = zip(*map(_add, (count, mean, variance), lost, moves), strict=True)
    return Statistics._make((*totals, remainders))


def standardize(statistics: Statistics, x: jax.Array, *, center: bool = True) -> jax.Array:
    """`(x - mean) / std`, clipped, for `x` with any leading axes. NaN stays NaN."""
    axes = tuple(range(x.ndim - statistics.mean.ndim))
    mean, variance = (jnp.expand_dims(lax.stop_gradient(y), axes) for y in statistics[1:3])
    # The floor is the mean's own rounding error, where a fixed one would suit only some units.
    scale = lax.rsqrt(jnp.maximum(variance, (1e-7 * mean) ** 2 + 1e-30))
    return jnp.clip((x.astype(jnp.float32) - (mean if center else 0)) * scale, -_CLIP, _CLIP)


def _add(total: jax.Array, lost: jax.Array, move: jax.Array) -> tuple[jax.Array, jax.Array]:
    move = move + lost
    after = total + move
    return after, move - (after - total)
