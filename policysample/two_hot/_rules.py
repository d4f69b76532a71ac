"""A critic's mean and its cross-entropy, with hand-derived gradients."""

import jax
import jax.numpy as jnp

from policysample._core.arrays import upcast
from policysample._core.autodiff import is_used, nan_if_used
from policysample._core.types import Array
from policysample._kernels.score import SoftmaxStats, softmax_stats
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.exp import exp_non_positive
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns, row_max
from policysample.two_hot._targets import Smoothed, TwoHot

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
    largest = jax.lax.stop_gradient(row_max(logits))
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
