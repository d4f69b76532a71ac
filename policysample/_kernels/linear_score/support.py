"""The products at a few listed classes for each token, from those rows of the weights alone."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.autodiff import perturbed_fields, values_of
from policysample._core.sharding import zeros_sharded_like
from policysample._core.types import Array
from policysample._kernels.linear_score import backward
from policysample._kernels.linear_score.backward import Gradients
from policysample._kernels.linear_score.layer import CLASS_FIELDS, Groups, Logits
from policysample._kernels.linear_score.products import contract
from policysample._kernels.linear_score.tiling import Span, Tiling, part_size, read_block, tiled


@jax.custom_vjp
def products_at(logits: Logits, ids: Array) -> Array:
    """The products and the bias at the distinct classes `[G, T, k]`, and 0 at one out of range."""
    return _products(logits, ids)


def _forward(*arguments: Any) -> tuple[Array, Any]:
    logits, ids = values_of(arguments)
    return _products(logits, ids), (perturbed_fields(*arguments[0].layers), logits, ids)


def _backward(residuals: Any, cotangent: Array) -> tuple[Logits, None]:
    wanted, logits, ids = residuals
    return backward.as_cotangent(logits, [_gradients(logits, ids, cotangent, wanted=wanted)]), None


products_at.defvjp(_forward, _backward, symbolic_zeros=True)


def _places(groups: Groups, ids: Array) -> tuple[Array, Array]:
    """Each class's index in each group, `[G, t, S, k]`, and whether that group holds it."""
    places = ids[:, :, None] - groups.first_classes[None, None, :, None]
    return places, (places >= 0) & (places < groups.classes)


def _rows(groups: Groups, weights: Array, vocab_axis: int, ids: Array) -> Array:
    """The listed rows as `[G, t, S, k, D]`, with zeros from a group that does not hold them."""
    places, is_here = _places(groups, ids)

    def take_rows(weights: Array, places: Array) -> Array:
        rows = jnp.take(weights, places, vocab_axis, mode="clip")
        return jnp.moveaxis(rows, 0, -1) if vocab_axis else rows

    rows = jax.vmap(take_rows, (vocab_axis, 2), 2)(weights, places)
    return jnp.where(is_here[..., None], rows, 0)


def _for_rows(logits: Logits, tiling: Tiling, ids: Array) -> Tiling:
    """Shorten the chunks, so that their rows of the weights take about a tile's memory."""
    per_token = ids.shape[-1] * logits.layers[0].hidden.shape[-1]
    most = max(tiling.chunk * tiling.block // per_token, 8)
    return tiling._replace(chunk=min(part_size(tiling.tokens, most), tiling.chunk))


@tiled
def _products(logits: Logits, tiling: Tiling, ids: Array) -> Array:
    groups, (layer,) = logits.groups, logits.layers

    def add_chunk(chunk: Span, products: Array) -> Array:
        total: Any = 0
        for h, w, axis in layer.factors:
            rows = _rows(groups, layer[w], axis, chunk.read(ids, 1))
            total += contract("gtd,gtskd->gtsk", chunk.read(layer[h], 1), rows, layer.precision)
        return chunk.write(products, total.sum(2), 1)

    zeros = jnp.zeros_like(ids, layer.dtype)
    products = _for_rows(logits, tiling, ids).over_chunks(logits.kept_tokens, add_chunk, zeros)
    if layer.bias is None:
        return products
    places, is_here = _places(groups, ids)
    bias = jax.vmap(functools.partial(jnp.take, mode="clip"), (0, 2), 2)(layer.bias, places)
    return products + jnp.where(is_here, bias, 0).sum(2).astype(layer.dtype)


@tiled
def _gradients(
    logits: Logits, tiling: Tiling, ids: Array, cotangent: Array, *, wanted: Collection[str]
) -> Gradients:
    groups, (layer,), kept = logits.groups, logits.layers, logits.kept_tokens

    def add_chunk(chunk: Span, sums: Gradients) -> Gradients:
        def term(weights: str, axis: int) -> Array:
            rows = _rows(groups, layer[weights], axis, chunk.read(ids, 1))
            d_products = jnp.broadcast_to(chunk.read(cotangent, 1)[:, :, None], rows.shape[:-1])
            terms = contract("gtsk,gtskd->gtsd", d_products, rows, layer.precision)
            return terms if groups.has_partial_sums else terms.sum(2, keepdims=True)

        return {
            h: chunk.write(sums[h], term(w, axis), 1) for h, w, axis in layer.factors if h in sums
        }

    # The cotangents are scattered into each tile and multiplied. Adding rows into the weights'
    # gradient would sum in its 16-bit dtype, and in no fixed order on a GPU.
    def add_block(block: Span, totals: Gradients) -> Gradients:
        def add_tile(chunk: Span, sums: Gradients) -> Gradients:
            places, is_here = _places(groups, chunk.read(ids, 1))
            places = jnp.where(is_here, places - block.start, -1)
            values = chunk.where_new(chunk.read(cotangent, 1), 1, 0)[:, :, None]
            d_products = backward.scatter_rows(block.size, places, values)
            terms = {"bias": d_products.sum(1)}
            for h, w, _ in layer.factors:
                # Keep an unused token's NaN out of the sum. A used one has a NaN cotangent.
                hidden = jnp.nan_to_num(chunk.read(layer[h], 1), posinf=0, neginf=0)
                terms[w] = backward.weights_gradient(layer, w, d_products, hidden)
            return backward.add_terms(sums, terms, chunk)

        zeros = backward.zero_sums(groups, read_block(logits, block).layers[0], totals)
        return backward.write_block(block, layer, totals, tiling.over_chunks(kept, add_tile, zeros))

    gradients = {x: zeros_sharded_like(layer[x]) for x in CLASS_FIELDS if x in wanted}
    if gradients:
        gradients = tiling.over_blocks(add_block, gradients)
    if sums := backward.zero_sums(groups, layer, {"hidden", "adapter_hidden"}.intersection(wanted)):
        sums = _for_rows(logits, tiling, ids).over_chunks(kept, add_chunk, sums)
    return gradients | backward.sum_groups(layer, sums)
