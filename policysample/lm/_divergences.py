"""Exact divergences between two language models, from their hidden states."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_count, as_float, per_row
from policysample._core.arithmetic import non_negative
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.autodiff import is_used, nan_if_used
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linear_score import linear_score
from policysample._kernels.linear_score.backward import Cotangent, jsd_cotangent
from policysample._kernels.linear_score.forward import mixture_kls
from policysample._kernels.linear_score.layer import Layer, Logits, for_kept_tokens
from policysample.lm._arguments import (
    Adapter,
    Precision,
    as_block_size,
    as_layer,
    as_where,
    refuse_split_weights,
    with_checked_options,
)
from policysample.lm._scores import log_prob_and_divergence, prepared, with_tiled_vjp

_Same: TypeAlias = Literal["same"]


@public
def kl(
    hidden_p: ArrayLike,
    weights_p: ArrayLike,
    hidden_q: ArrayLike,
    weights_q: ArrayLike,
    *,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    bias_q: ArrayLike | _Same | None = "same",
    adapter: Adapter | None = None,
    adapter_q: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    soft_cap_q: ArrayLike | _Same | None = "same",
    temperature: ArrayLike = 1.0,
    temperature_q: ArrayLike | _Same = "same",
    vocab_axis: int = 0,
    vocab_axis_q: int | _Same = "same",
    vocab_size: int | None = None,
    precision: Precision = None,
    block_size: int | None = None,
) -> Array:
    """The exact KL(p || q) of two models at each token, over the whole vocabulary.

    Returns:
        The divergences in nats, `[...]`, in float32 or wider. They are `+inf`, with a zero
        gradient, where `q` masks a class that `p` does not.
    """
    p = hidden_p, weights_p, bias, adapter, soft_cap, temperature, vocab_axis, precision
    q = hidden_q, weights_q, bias_q, adapter_q, soft_cap_q, temperature_q, vocab_axis_q, precision
    layers = _as_layers(p, q, vocab_size)
    return _divergence(layers, None, as_where(where, layers[0]), as_block_size(block_size))


@public
def jsd(
    hidden_p: ArrayLike,
    weights_p: ArrayLike,
    hidden_q: ArrayLike,
    weights_q: ArrayLike,
    *,
    beta: ArrayLike = 0.5,
    where: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    bias_q: ArrayLike | _Same | None = "same",
    adapter: Adapter | None = None,
    adapter_q: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    soft_cap_q: ArrayLike | _Same | None = "same",
    temperature: ArrayLike = 1.0,
    temperature_q: ArrayLike | _Same = "same",
    vocab_axis: int = 0,
    vocab_axis_q: int | _Same = "same",
    vocab_size: int | None = None,
    precision: Precision = None,
    block_size: int | None = None,
) -> Array:
    """The generalized Jensen-Shannon divergence at each token, as in on-policy distillation.

        m = beta * p + (1 - beta) * q
        jsd = beta * KL(p || m) + (1 - beta) * KL(q || m)

    Args:
        beta: the weight of `p`, strictly between 0 and 1; a scalar or `[...]`.

    Returns:
        The divergences in nats, `[...]`, in float32 or wider. Masks leave them finite.

    Examples:
        >>> weights = jnp.array([[50.0], [-50.0]])
        >>> print(f"{ps.lm.jsd([1.0], weights, [-1.0], weights):.4f}")
        0.6931
    """
    p = hidden_p, weights_p, bias, adapter, soft_cap, temperature, vocab_axis, precision
    q = hidden_q, weights_q, bias_q, adapter_q, soft_cap_q, temperature_q, vocab_axis_q, precision
    layers = _as_layers(p, q, vocab_size)
    if isinstance(beta, numbers.Real) and not 0 < float(beta) < 1:
        raise value_error(
            f"beta must lie strictly between 0 and 1, got {beta}; at either end it is 0, so "
            "for a KL divergence call lm.kl"
        )
    beta = per_row("beta", as_float("beta", beta), layers[0].temperature.shape)
    return _divergence(layers, beta, as_where(where, layers[0]), as_block_size(block_size))


def _as_layers(
    p_arguments: Sequence[Any], q_arguments: Sequence[Any], vocab_size: int | None
) -> list[Layer]:
    resolved: Any = (
        x if isinstance(y, str) and y == "same" else y
        for x, y in zip(p_arguments, q_arguments, strict=True)
    )
    p, q = as_layer(*p_arguments, suffix="_p"), as_layer(*resolved, suffix="_q")  # type: ignore[misc]
    refuse_split_weights(p, p.hidden, "hidden_p")
    refuse_split_weights(q, q.hidden, "hidden_q")
    if p.temperature.shape != q.temperature.shape:
        raise value_error(
            f"p and q must have the same batch shape, "
            f"got {p.temperature.shape} and {q.temperature.shape}"
        )
    if vocab_size is None and p.classes != q.classes:
        raise value_error(
            f"p and q must have the same vocabulary, got {p.classes} and {q.classes} classes; "
            "if they differ by padding alone, pass vocab_size="
        )
    classes = p.classes if vocab_size is None else as_count("vocab_size", vocab_size, least=1)
    if classes > min(p.classes, q.classes):
        raise value_error(f"vocab_size must be at most {min(p.classes, q.classes)}, got {classes}")
    return [layer.replace(classes=classes) for layer in (p, q)]


@functools.partial(jax.jit, static_argnums=3)
def _divergence(
    layers: list[Layer], beta: Array | None, where: Array | None, block_size: int | None
) -> Array:
    """The KL divergence, or with `beta` the Jensen-Shannon one."""

    def divergence(logits: Logits, beta: Array | None) -> list[Array]:
        logits = prepared(logits)
        if beta is None:
            return [log_prob_and_divergence(logits, None)[1]]
        return [_jsd(logits, beta.astype(logits.dtype))]

    layers = [with_checked_options(layer, where) for layer in layers]
    if beta is not None:
        beta = broadcast_like(upcast(beta), layers[0].temperature)
        valid = (beta > 0) & (beta < 1)
        invalid, beta = ~valid & (True if where is None else where), jnp.where(valid, beta, 0.5)
        check("beta must lie strictly between 0 and 1", lambda: invalid)
        layers[0] = layers[0].replace(
            temperature=jnp.where(invalid, jnp.nan, layers[0].temperature)
        )
    (values,) = for_kept_tokens(divergence, layers, beta, where, block_size, [()])
    check("the logits hold NaN or +inf, or no legal class", lambda: jnp.isnan(values))
    return non_negative(values)


def _jsd_forward(logits: Logits, beta: Array) -> tuple[Array, Any]:
    stats = linear_score(logits, None, n=0)
    kls = mixture_kls(logits, stats, beta)
    return jnp.where(stats.is_usable, beta * kls[0] + (1 - beta) * kls[1], jnp.nan), (stats, kls)


def _jsd_vjp(residuals: Any, beta: Array, d_jsd: Array) -> tuple[Cotangent, Array]:
    stats, kls = residuals
    d_jsd = nan_if_used(d_jsd, ~stats.is_usable, is_used(d_jsd))
    return jsd_cotangent(stats, beta, kls, d_jsd), d_jsd * (kls[0] - kls[1])


_jsd = with_tiled_vjp(_jsd_forward, _jsd_vjp)
