"""The distribution over bins that stands for a value, and a critic's mean and cross-entropy."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import is_positive, non_negative
from policysample._core.arrays import broadcast_like, indices_along, promote, upcast
from policysample._core.autodiff import is_used, nan_if_used
from policysample._core.checks import check
from policysample._core.types import Array
from policysample._kernels.score import SoftmaxStats, softmax_stats
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.exp import exp_non_positive
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.intervals import edges_around, enclosing_interval
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns, row_max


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


_MeanResiduals = tuple[Array, Array, Array, Array, Array]
_LossResiduals = tuple[Array, TwoHot | Smoothed, SoftmaxStats, Array]


@jax.custom_vjp
def mean(logits: Array, bins: Array) -> Array:
    """The mean of `bins`, which have the shape of `logits`."""
    return _mean_forward(logits, bins)[0]


def _weights(logits: Array, largest: Array) -> Array:
    return exp_non_positive(upcast(logits) - largest)


@jax.jit
def _mirrored_pair(
    x: Array, y: Array, bin_x: Array, bin_y: Array, largest: Array
) -> tuple[Array, Array]:
    """The weight and the moment of two bins. The weight that they share cancels exactly."""
    weight_x, weight_y = (_weights(logits, largest).astype(bin_x.dtype) for logits in (x, y))
    y_is_heavier = weight_y > weight_x
    excess = (weight_y - weight_x) * jnp.where(y_is_heavier, bin_y, -bin_x)
    shared = jnp.where(y_is_heavier, weight_x, weight_y)
    return weight_x + weight_y, excess + shared * (bin_x + bin_y)


def _mean_forward(logits: Array, bins: Array) -> tuple[Array, _MeanResiduals]:
    half, has_middle = divmod(logits.shape[-1], 2)
    largest = lax.stop_gradient(row_max(logits))
    pairs = [part for x in (logits, bins) for part in (x[..., :half], x[..., : -half - 1 : -1])]
    total, moment = sum_pair(_mirrored_pair, pairs, largest)
    if has_middle:
        middle = _weights(logits[..., half], largest)
        total, moment = total + middle, moment + middle * bins[..., half]
    total = jnp.where(jnp.isfinite(largest), total, 1)
    value = jnp.where(jnp.isfinite(largest), moment / total, jnp.nan)
    return value, (logits, bins, largest, total, value)


def _mean_backward(residuals: _MeanResiduals, cotangent: Array) -> tuple[Array, Array]:
    """d/d logits = p (bins - mean), and d/d bins = p."""
    logits, bins, largest, total, value = residuals
    invalid = jnp.isnan(value)
    scale = nan_if_used(cotangent / total, invalid, is_used(cotangent))
    scale, value, largest = as_columns(scale, jnp.where(invalid, 0, value), largest)
    bins_gradient = scale * _weights(logits, largest)
    return downcast(bins_gradient * (bins - value), logits.dtype), bins_gradient


mean.defvjp(_mean_forward, _mean_backward)


@jax.custom_vjp
def cross_entropy(logits: Array, target: TwoHot | Smoothed, valid: Array) -> Array:
    """The loss of each row, or NaN where its target is not `valid`."""
    return _loss_forward(logits, target, valid)[0]


def _loss_forward(
    logits: Array, target: TwoHot | Smoothed, valid: Array
) -> tuple[Array, _LossResiduals]:
    stats = softmax_stats(logits, False)
    logs = jnp.where(target.probs > 0, stats.log_probs(target.pick(logits)), 0)
    loss = jnp.where(valid & jnp.isfinite(stats.max), (target.probs * -logs).sum(-1), jnp.nan)
    return loss, (logits, target, stats, loss)


def _loss_backward(residuals: _LossResiduals, cotangent: Array) -> tuple[Array, None, None]:
    """d/d logits = p - target."""
    logits, target, stats, loss = residuals
    scale = jnp.where(jnp.isfinite(loss), cotangent, 0)
    (scale,) = as_columns(nan_if_used(scale, jnp.isnan(loss), is_used(cotangent)))
    errors = stats.probs_and_logs(logits)[0] - target.over(logits.shape[-1])
    return downcast(scale * errors, logits.dtype), None, None


cross_entropy.defvjp(_loss_forward, _loss_backward)
