"""Validate the output layer's arguments, and those that come with each token."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import (
    as_count,
    as_flags,
    as_float,
    as_index,
    broadcast_to,
    per_row,
)
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.checks import check
from policysample._core.errors import type_error, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linear_score.layer import Layer
from policysample._kernels.linear_score.products import adapter_hidden
from policysample._kernels.xla.bitmask import as_mask_words
from policysample.logits import Bitmask

Adapter: TypeAlias = Sequence[ArrayLike]
Precision: TypeAlias = jax.lax.PrecisionLike


def as_layer(
    hidden: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None,
    adapter: Adapter | None,
    soft_cap: ArrayLike | None,
    temperature: ArrayLike,
    vocab_axis: int,
    precision: Precision,
    suffix: str = "",
) -> Layer:
    """One model's arguments. The names of its `hidden` and `weights` end in `suffix`."""
    hidden, weights = as_float(f"hidden{suffix}", hidden), as_float(f"weights{suffix}", weights)
    q = suffix.removeprefix("_p")  # The options of `p` have no suffix.
    if vocab_axis not in (0, 1, -1, -2):
        raise value_error(f"vocab_axis{q} must be 0 or 1, got {vocab_axis!r}")
    vocab_axis %= 2
    if (
        weights.ndim != 2
        or hidden.shape[-1:] != (weights.shape[1 - vocab_axis],)
        or not weights.size
    ):
        raise value_error(
            f"with vocab_axis{q}={vocab_axis}, hidden{suffix} must be [..., D] and "
            f"weights{suffix} {'[D, V]' if vocab_axis else '[V, D]'}, "
            f"got shapes {hidden.shape} and {weights.shape}"
        )
    classes = weights.shape[vocab_axis]
    bias = None if bias is None else as_float(f"bias{q}", bias)
    if bias is not None and bias.shape != (classes,):
        raise value_error(f"bias{q} must have shape ({classes},), got {bias.shape}")
    if isinstance(soft_cap, numbers.Real) and not 0 < float(soft_cap) < np.inf:
        raise value_error(f"soft_cap{q} must be positive and finite, or None, got {soft_cap}")
    if soft_cap is not None:
        soft_cap = broadcast_to(f"soft_cap{q}", as_float(f"soft_cap{q}", soft_cap), ())
    if isinstance(temperature, numbers.Real) and not 0 <= float(temperature) < np.inf:
        raise value_error(f"temperature{q} must be finite and not negative, got {temperature}")
    may_be_greedy = not isinstance(temperature, numbers.Real) or temperature < np.finfo("f4").tiny
    temperature = as_float(f"temperature{q}", temperature)
    return Layer(
        hidden,
        weights,
        *_as_adapter(f"adapter{q}", adapter, hidden, classes, precision),
        bias,
        soft_cap,
        per_row(f"temperature{q}", temperature, hidden.shape[:-1]),
        classes=classes,
        vocab_axis=vocab_axis,
        precision=precision,
        may_be_greedy=bool(may_be_greedy),
    )


def _as_adapter(
    name: str, adapter: Adapter | None, hidden: Array, classes: int, precision: Precision
) -> tuple[Array | None, Array | None]:
    if adapter is None:
        return None, None
    if not isinstance(adapter, tuple | list) or len(adapter) != 2:
        raise type_error(f"{name} must be a pair (a, b), got {type(adapter).__name__}")
    a, b = (as_float(name, x) for x in adapter)
    if a.ndim != 2 or (a.shape[0], b.shape) != (hidden.shape[-1], (a.shape[1], classes)):
        raise value_error(
            f"{name} must be a of shape ({hidden.shape[-1]}, r) and b of shape (r, {classes}), "
            f"whatever vocab_axis is, got {a.shape} and {b.shape}"
        )
    return adapter_hidden(hidden, a, precision), b


def with_checked_options(layer: Layer, where: Array | None = None) -> Layer:
    """Upcast the options. A token for which one is out of range gets a NaN temperature."""
    layer = layer.map_fields(("bias", "soft_cap", "temperature"), lambda _, x: upcast(x))
    t = broadcast_like(layer.temperature, upcast(layer.hidden).sum(-1))
    if where is not None:
        t = jnp.where(broadcast_like(where, t), t, 1)
    valid = (t >= 0) & (t < jnp.inf)
    check("temperature must be finite and not negative", lambda: ~valid)
    if (cap := layer.soft_cap) is not None:
        is_cap = is_positive(cap) & (cap < jnp.inf)
        check("soft_cap must be positive and finite", lambda: ~is_cap)
        valid, cap = valid & is_cap, jnp.where(is_cap, cap, 1)
    return layer.replace(soft_cap=cap, temperature=jnp.where(valid, t, jnp.nan))


def refuse_split_weights(layer: Layer, batch: Array, name: str) -> None:
    """If `shard_map` split the weights, each device would normalize over its own part."""
    weight_axes, batch_axes = (
        jax.typeof(x).manual_axis_type.varying for x in (layer.weights, batch)
    )
    if split := tuple(sorted(weight_axes - batch_axes)):
        raise value_error(
            f"inside shard_map, the weights vary over the mesh axes {split} and {name} does not, "
            "so each device would see a part of the logits. Shard the weights outside shard_map; "
            f"or, if each device has a whole matrix, pass lax.pcast({name}, {split}, to='varying')"
        )


def as_where(where: ArrayLike | None, layer: Layer) -> Array | None:
    batch = layer.temperature.shape
    return None if where is None else per_row("where", as_flags("where", where), batch)


def as_block_size(block_size: int | None) -> int | None:
    return None if block_size is None else as_count("block_size", block_size, least=1)


def with_support(layer: Layer, support: ArrayLike | Bitmask | None) -> tuple[Layer, Array | None]:
    """Returns `(layer, ids)`. A `Bitmask` goes into the layer, and leaves no ids."""
    batch = layer.temperature.shape
    if support is None:
        return layer, None
    if isinstance(support, Bitmask):
        words = as_mask_words("support", support.words, layer.classes)
        return layer.replace(mask_words=per_row("support", words, batch, words.shape[-1:])), None
    ids = as_index("support", support)
    if ids.shape[:-1] != batch or ids.shape[-1:] in ((), (0,)):
        raise value_error(
            f"support must have the batch shape of hidden, {batch}, and then at least one "
            f"class, got {ids.shape}"
        )
    return layer, ids


def as_scored(
    layer: Layer, tokens: ArrayLike, where: ArrayLike | None, support: Any, block_size: int | None
) -> tuple[Layer, Array | None, Array, Array | None, int | None]:
    """Returns `(layer, ids, tokens, where, block_size)`."""
    tokens, batch = as_index("tokens", tokens), layer.temperature.shape
    if tokens.shape != batch:
        raise value_error(
            f"tokens must have the batch shape of hidden, {batch}, got {tokens.shape}"
        )
    refuse_split_weights(layer, tokens, "tokens")
    return *with_support(layer, support), tokens, as_where(where, layer), as_block_size(block_size)
