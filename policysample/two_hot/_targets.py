"""The distribution over bins that stands for a value."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import is_positive, non_negative
from policysample._core.arrays import broadcast_like, indices_along, promote, upcast
from policysample._core.checks import check
from policysample._core.types import Array
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.intervals import edges_around, enclosing_interval
from policysample._kernels.xla.rows import as_columns


class TwoHot(NamedTuple):
    """The bin at or below each value, and the probability of the next one, `[...]`."""

    lower: Array
    share: Array

    @property
    def classes(self) -> Array:
        """The two bins, `[..., 2]`."""
        return jnp.stack([self.lower, self.lower + 1], -1)

    @property
    def probs(self) -> Array:
        """Their probabilities."""
        return jnp.stack([1 - self.share, self.share], -1)

    def pick(self, logits: Array) -> Array:
        """The logits that go with `probs`."""
        return take_classes(logits, self.classes)

    def over(self, count: int) -> Array:
        """The probabilities of all the bins, `[..., count]`. This fuses with whatever reads it."""
        lower, share = as_columns(*self)
        above = indices_along(broadcast_like(jnp.zeros(count), share), -1) - lower
        return jnp.where(above == 0, 1 - share, jnp.where(above == 1, share, 0))


class Smoothed(NamedTuple):
    """The probability of every bin, `[..., K]`, with the methods of `TwoHot`."""

    probs: Array

    def pick(self, logits: Array) -> Array:
        return logits

    def over(self, count: int) -> Array:
        return self.probs


def are_valid(bins: Array) -> Array:
    """Whether the bins are finite and increasing."""
    gaps = bins[1:] - bins[:-1]
    valid = (is_positive(gaps) & (gaps < jnp.inf)).all()
    check("bins must be finite and increasing", lambda: ~valid)
    return valid


def distribution(
    name: str, values: Array, bins: Array, sigma: Array | None
) -> tuple[TwoHot | Smoothed, Array]:
    """Each value's distribution, and whether it is valid. An invalid one is still finite."""
    values, bins = promote(values, bins)
    check(f"{name} hold NaN", lambda: jnp.isnan(values))
    valid = are_valid(bins) & ~jnp.isnan(values)
    values = jnp.where(values >= bins[0], jnp.where(values > bins[-1], bins[-1], values), bins[0])
    if sigma is None:
        lower, low, high = enclosing_interval(bins, values)
        # A GPU's division is not exact, even of a number by itself.
        share = jnp.where(values < high, jnp.minimum((values - low) / (high - low), 1), 1)
        return TwoHot(lower, share), valid
    sigma = broadcast_like(upcast(sigma).astype(values.dtype), values)
    has_width = is_positive(sigma) & (sigma < jnp.inf)
    check("sigma must be positive and finite", lambda: ~has_width)
    return _smoothed(values, bins, jnp.where(has_width, sigma, 1)), valid & has_width


def _smoothed(values: Array, bins: Array, sigma: Array) -> Smoothed:
    edges = edges_around(bins)
    values, scale = as_columns(values, math.sqrt(0.5) / sigma)
    cdf = lax.erf((jnp.expand_dims(edges, range(sigma.ndim)) - values) * scale)
    return Smoothed(non_negative(cdf[..., 1:] - cdf[..., :-1]) / (cdf[..., -1:] - cdf[..., :1]))
