"""The KL divergence of two rows of logits, for the categorical head and for `distrax_compat`.

The backward pass recomputes the probabilities, so the logits are the only large arrays it saves.
"""

import functools

import jax
import jax.numpy as jnp

from policysample._core.arithmetic import at_least, non_negative
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.autodiff import in_either_mode, is_used, nan_if_used
from policysample._core.checks import check_logits
from policysample._core.types import Array
from policysample._kernels.score import SoftmaxStats, softmax_stats
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.exp import exp_and_clamped
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns

_DivergenceSaved = tuple[Array, Array, SoftmaxStats, SoftmaxStats, Array]


@in_either_mode
@jax.jit(static_argnums=(2, 3))
def divergence(p: Array, q: Array, relative: bool, floor: float = -jnp.inf) -> Array:
    """KL(p || q) if `relative`, else the cross-entropy. The batch axes broadcast.

    `q` may mask a class whose log-odds against the likeliest of `p` are below `floor`.
    """
    check_logits(p, "logits of p")
    check_logits(q, "logits of q")
    # The gradient of broadcast logits is a sum over the batch, which needs more than 16 bits.
    shape = jnp.broadcast_shapes(p.shape, q.shape)
    p, q = (x if x.shape == shape else upcast(x) for x in (p, q))
    return _divergence(relative, floor, broadcast_like(p, q), broadcast_like(q, p))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _divergence(relative: bool, floor: float, p: Array, q: Array) -> Array:
    return _divergence_forward(relative, floor, p, q)[0]


def _normalizers(p_stats: SoftmaxStats, q_stats: SoftmaxStats) -> tuple[Array, ...]:
    # An empty or invalid `q` makes the KL infinite or NaN, and needs only to keep the terms finite.
    q_max = jnp.where(jnp.isfinite(q_stats.max), q_stats.max, 0)
    return p_stats.max, p_stats.log_sum, q_max, q_stats.log_sum


def _log_ratio(relative: bool, p: Array, q: Array, *normalizers: Array) -> tuple[Array, Array]:
    """The probabilities of `p`, and `log(p / q)` or `log(1 / q)`, made finite."""
    (p_max, p_log_sum, q_max, q_log_sum), q = normalizers, upcast(q)
    probs, logs = exp_and_clamped((upcast(p) - p_max) - p_log_sum)
    other_logs = at_least((q - q_max) - q_log_sum, float(jnp.finfo(logs.dtype).min))
    log_ratio = logs - other_logs if relative else -other_logs
    return probs, jnp.where((probs > 0) & jnp.isfinite(q), log_ratio, 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _term_and_unsupported(
    relative: bool, floor: float, p: Array, q: Array, *normalizers: Array
) -> tuple[Array, Array]:
    probs, log_ratio = _log_ratio(relative, p, q, *normalizers)
    # Support is read from the logits: a probability can round to zero and still be positive.
    allowed = upcast(p) > -jnp.inf if floor == -jnp.inf else upcast(p) - normalizers[0] >= floor
    unsupported = allowed & (upcast(q) == -jnp.inf)
    return probs * log_ratio, unsupported.astype(log_ratio.dtype)


def _divergence_forward(
    relative: bool, floor: float, p: Array, q: Array
) -> tuple[Array, _DivergenceSaved]:
    p_stats, q_stats = softmax_stats(p, False), softmax_stats(q, False)
    terms = functools.partial(_term_and_unsupported, relative, floor)
    total, unsupported = sum_pair(terms, [p, q], *_normalizers(p_stats, q_stats))
    total = jnp.where(unsupported > 0, jnp.inf, non_negative(total))
    total = jnp.where(p_stats.invalid | q_stats.invalid, jnp.nan, total)
    return total, (p, q, p_stats, q_stats, total)


def _divergence_backward(
    relative: bool, _: float, saved: _DivergenceSaved, cotangent: Array
) -> tuple[Array, Array]:
    """d/dp = p (log_ratio - total), and d/dq = q - p."""
    p, q, p_stats, q_stats, total = saved
    finite = jnp.isfinite(total) & ~p_stats.empty
    weight = nan_if_used(jnp.where(finite, cotangent, 0), jnp.isnan(total), is_used(cotangent))
    total = jnp.where(finite, total, 0)
    weight, total, *normalizers = as_columns(weight, total, *_normalizers(p_stats, q_stats))
    probs, log_ratio = _log_ratio(relative, p, q, *normalizers)
    p_gradient = probs * (log_ratio - total)
    q_gradient = q_stats.probs_and_logs(q)[0] - probs
    return downcast(weight * p_gradient, p.dtype), downcast(weight * q_gradient, q.dtype)


_divergence.defvjp(_divergence_forward, _divergence_backward)
