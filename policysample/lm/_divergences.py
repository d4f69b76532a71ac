"""Exact divergences between two language models, from their hidden states."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_count, as_float, per_row
from policysample._core.arithmetic import non_negative
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linear_score.groups import Logits, for_kept_tokens
from policysample._kernels.linear_score.layer import Layer
from policysample.lm._arguments import (
    Adapter,
    Precision,
    as_block_size,
    as_layer,
    as_where,
    check_whole_layer,
    checked,
)
from policysample.lm._rules import jensen_shannon, log_prob_and_divergence, with_greedy_tokens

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

    An option of `q` that is left at `"same"` is that of `p`.

    Args:
        hidden_p: the first model's hidden states, `[..., D]`.
        weights_p: its output matrix, `[V, D]`, or `[D, V]` with `vocab_axis=1`.
        hidden_q: the second model's hidden states, `[..., E]`.
        weights_q: its output matrix, `[V, E]`, or `[E, V]` with `vocab_axis_q=1`.
        where: as in `log_prob`.
        bias: as in `log_prob`.
        bias_q: the bias of `q`. None is no bias.
        adapter: as in `log_prob`. It belongs to `weights_p` alone.
        adapter_q: the adapter of `weights_q`.
        soft_cap: as in `log_prob`.
        soft_cap_q: the soft cap of `q`. None is no cap.
        temperature: as in `log_prob`.
        temperature_q: the temperature of `q`.
        vocab_axis: as in `log_prob`.
        vocab_axis_q: the axis of `weights_q` that holds the vocabulary.
        vocab_size: how many classes are real, if the matrices are padded, perhaps to unequal sizes.
        precision: as in `log_prob`.
        block_size: as in `log_prob`.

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
        hidden_p: as in `kl`.
        weights_p: as in `kl`.
        hidden_q: as in `kl`.
        weights_q: as in `kl`.
        beta: the weight of `p`, strictly between 0 and 1; a scalar or `[...]`.
        where: as in `kl`.
        bias: as in `kl`.
        bias_q: as in `kl`.
        adapter: as in `kl`.
        adapter_q: as in `kl`.
        soft_cap: as in `kl`.
        soft_cap_q: as in `kl`.
        temperature: as in `kl`.
        temperature_q: as in `kl`.
        vocab_axis: as in `kl`.
        vocab_axis_q: as in `kl`.
        vocab_size: as in `kl`.
        precision: as in `kl`.
        block_size: as in `kl`.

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
    own: Any = (
        x if isinstance(y, str) and y == "same" else y
        for x, y in zip(p_arguments, q_arguments, strict=True)
    )
    p, q = as_layer(*p_arguments, suffix="_p"), as_layer(*own, suffix="_q")  # type: ignore[misc]
    check_whole_layer(p, p.hidden, "hidden_p")
    check_whole_layer(q, q.hidden, "hidden_q")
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
    return [dataclasses.replace(layer, classes=classes) for layer in (p, q)]


@functools.partial(jax.jit, static_argnums=3)
def _divergence(
    layers: Sequence[Layer], beta: Array | None, where: Array | None, block_size: int | None
) -> Array:
    """The KL divergence, or with `beta` the Jensen-Shannon one."""

    def divergence(logits: Logits, beta: Array | None) -> list[Array]:
        logits = with_greedy_tokens(logits)
        if beta is None:
            return [log_prob_and_divergence(logits, None)[1]]
        return [jensen_shannon(logits, beta.astype(logits.dtype))]

    layers = [checked(layer, where) for layer in layers]
    if beta is not None:
        beta = broadcast_like(upcast(beta), layers[0].temperature)
        valid = (beta > 0) & (beta < 1)
        invalid, beta = ~valid & (True if where is None else where), jnp.where(valid, beta, 0.5)
        check("beta must lie strictly between 0 and 1", lambda: invalid)
        marked = jnp.where(invalid, jnp.nan, layers[0].temperature)
        layers = [dataclasses.replace(layers[0], temperature=marked), layers[1]]
    (values,) = for_kept_tokens(divergence, layers, beta, where, block_size, [()])
    check("the logits hold NaN or +inf, or no legal class", lambda: jnp.isnan(values))
    return non_negative(values)
