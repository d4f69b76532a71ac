"""The same operations, from all the logits at once."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.types import Array
from policysample._kernels.linear_score.backward import Cotangent, Gradients
from policysample._kernels.linear_score.forward import Stats, Top
from policysample._kernels.linear_score.layer import Layer, Logits
from policysample._kernels.linear_score.products import Tile, capped, scaled
from policysample._kernels.xla.bitmask import unpacked


def _logits(layer: Layer) -> Array:
    """`[G, T, S * V]`, before the temperature."""
    x: Any = 0
    for hidden, weights, vocab_axis in layer.factors:
        spec = "gtd,dsv->gtsv" if vocab_axis else "gtd,svd->gtsv"
        x += jnp.einsum(spec, layer[hidden], layer[weights])
    x = x if layer.products is None else layer.products
    x = capped(x, None if layer.bias is None else layer.bias[None, None], layer.soft_cap)
    x = x.reshape(*x.shape[:2], -1)
    if layer.mask_words is not None:
        x = jnp.where(unpacked(layer.mask_words, x.shape[-1]), x, -jnp.inf)
    if layer.greedy_class is not None:
        greedy = layer.greedy_class[..., None]
        x = jnp.where((greedy < 0) | (greedy == _classes(x)), x, -jnp.inf)
    return x


def _classes(x: Array) -> Array:
    return jnp.arange(x.shape[-1], dtype=jnp.int32)[None, None]


def _shifted(layer: Layer, largest: Array) -> Array:
    return scaled(_logits(layer) - largest[..., None], 1 / layer.temperature[..., None])


def linear_score(logits: Logits, tokens: Array, *, n: int) -> Stats:
    p, q = (_logits(logits.layers[i]) for i in (0, -1))
    maxima = [jax.lax.stop_gradient(_logits(layer)).max(-1) for layer in logits.layers]
    z = list(map(_shifted, logits.layers, maxima))
    log_ratio = jnp.where(p > -jnp.inf, z[0] - z[1] if z[1:] else z[0], 0)
    return Stats(
        maxima,
        [jnp.exp(x).sum(-1) for x in z],
        (jnp.exp(z[0]) * log_ratio).sum(-1),
        jnp.take_along_axis(p, tokens[..., None], -1)[..., 0],
        ((p > -jnp.inf) & (q == -jnp.inf)).sum(-1, p.dtype),
        Top(*jax.lax.top_k(p, n)) if n else None,
    )


def linear_gradient(
    logits: Logits, cotangent: Cotangent, *, wanted: Sequence[Collection[str]]
) -> list[Gradients]:
    def shifted(fields: list[Gradients]) -> list[Array]:
        layers = (x.replace(**y) for x, y in zip(logits.layers, fields, strict=True))
        return list(map(_shifted, layers, cotangent.maxima))

    pairs = zip(logits.layers, wanted, strict=True)
    z, vjp = jax.vjp(shifted, [{name: x[name] for name in names} for x, names in pairs])
    formula = jax.tree.map(lambda x: x[..., None] if x.ndim == 2 else x, cotangent.formula)
    return vjp(formula(Tile(z, jnp.zeros((1, 1), jnp.int32), _classes(z[0]))))[0]


def linear_loss(
    logits: Logits,
    tokens: Array,
    is_kept: Array,
    data: Sequence[Array],
    constants: Sequence[Array],
    *,
    term: Any,
    wanted: Collection[str],
) -> tuple[list[Array], Gradients]:
    def scores(fields: Any) -> list[Array]:
        layer = logits.layers[0].replace(**fields)
        logs = jax.nn.log_softmax(_shifted(layer, jnp.zeros_like(layer.temperature)))
        entropy = -(jnp.exp(logs) * jnp.where(logs > -jnp.inf, logs, 0)).sum(-1)
        return [jnp.take_along_axis(logs, tokens[..., None], -1)[..., 0], entropy]

    values, vjp = jax.vjp(scores, {name: logits.layers[0][name] for name in wanted})
    return values, vjp([x * is_kept for x in term.gradient(constants, *values, *data)])[0]
