"""The logits of a few chosen classes for each token, read from those rows of the weights alone."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.autodiff import perturbed_fields, values_of
from policysample._core.dtypes import upcast
from policysample._core.sharding import zeros_sharded_like
from policysample._core.types import Array
from policysample._kernels.projection import Span, Tiling, contract
from policysample.lm._gradients import as_cotangent, of_weights, written, zeros_for_a_block
from policysample.lm._groups import Groups
from policysample.lm._projection import Projection


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def chosen_products(
    groups: Groups, model: Projection, support: Array, count: Array | None
) -> Array:
    """`hidden . weights + bias` at the distinct classes `[G, T, k]`, and 0 at one out of range."""
    return groups.in_tiles(_products, model, support, count)


def _places(groups: Groups, support: Array) -> tuple[Array, Array]:
    """Where each class lies in each group, as `[G, t, S, k]`, and whether it lies there."""
    places = support[:, :, None] - groups.first_classes[None, None, :, None]
    return places, (places >= 0) & (places < groups.classes)


def _rows(groups: Groups, weights: Array, support: Array) -> Array:
    """The chosen rows as `[G, t, S, k, D]`, with zeros from a group that does not hold them."""
    places, is_here = _places(groups, support)

    def of_group(weights: Array, places: Array) -> Array:
        rows = jnp.take(weights, places, groups.vocab_axis, mode="clip")
        return jnp.moveaxis(rows, 0, -1) if groups.vocab_axis else rows

    rows = jax.vmap(of_group, (groups.vocab_axis, 2), 2)(weights, places)
    return jnp.where(is_here[..., None], rows, 0)


def _products(
    groups: Groups, tiling: Tiling, model: Projection, support: Array, count: Array | None
) -> Array:
    def add_chunk(chunk: Span, products: Array) -> Array:
        rows = _rows(groups, model.weights, chunk.read(support, 1))
        part = contract("gtd,gtskd->gtsk", chunk.read(model.hidden, 1), rows).sum(2)
        return chunk.write(products, part, 1)

    dtype = jnp.result_type(jnp.float32, model.hidden, model.weights)
    tiling = tiling.for_rows_of(support.shape[-1] * model.hidden.shape[-1])
    products = tiling.over_chunks(count, add_chunk, jnp.zeros_like(support, dtype))
    if model.bias is None:
        return products
    places, is_here = _places(groups, support)
    bias = jax.vmap(functools.partial(jnp.take, mode="clip"), (0, 2), 2)(model.bias, places)
    return products + jnp.where(is_here, bias, 0).sum(2).astype(dtype)


def _forward(groups: Groups, *arguments: Any) -> tuple[Array, Any]:
    values = values_of(arguments)
    return groups.in_tiles(_products, *values), (perturbed_fields(arguments[0]), *values)


def _backward(groups: Groups, saved: Any, slopes: Array) -> tuple[Projection, None, None]:
    wanted, model, support, count = saved
    found = groups.in_tiles(functools.partial(_gradients, wanted), model, support, slopes, count)
    return as_cotangent(model, found), None, None


chosen_products.defvjp(_forward, _backward, symbolic_zeros=True)


def _gradients(
    wanted: Collection[str],
    groups: Groups,
    tiling: Tiling,
    model: Projection,
    support: Array,
    slopes: Array,
    count: Array | None,
) -> dict[str, Array]:
    def add_chunk(chunk: Span, total: Array) -> Array:
        rows = _rows(groups, model.weights, chunk.read(support, 1))
        slope = jnp.broadcast_to(chunk.read(slopes, 1)[:, :, None], rows.shape[:-1])
        return chunk.write(total, contract("gtsk,gtskd->gtsd", slope, rows).sum(2), 1)

    # The slopes are spread over each tile and multiplied. Adding rows into the weights' gradient
    # would sum in its 16-bit dtype, and in no fixed order on a GPU.
    def add_block(block: Span, totals: dict[str, Array]) -> dict[str, Array]:
        def add_tile(chunk: Span, sums: dict[str, Array]) -> dict[str, Array]:
            places, is_here = _places(groups, chunk.read(support, 1))
            own = chunk.only_new(chunk.read(slopes, 1), 1, 0)
            own = jnp.broadcast_to(own[:, :, None], places.shape)
            tile = _spread(block.size, jnp.where(is_here, places - block.start, -1), own)
            # An invalid token's slopes say whether it counts, so its state must not.
            hidden = jnp.nan_to_num(chunk.read(model.hidden, 1), posinf=0, neginf=0)
            of_rows = of_weights(groups, tile, hidden, model.weights.dtype)
            terms = {"weights": of_rows, "bias": tile.sum((0, 1))[None]}
            return {name: x + terms[name].astype(x.dtype) for name, x in sums.items()}

        sums = tiling.over_chunks(count, add_tile, zeros_for_a_block(groups, block, totals))
        return written(groups, block, totals, sums)

    names = {"weights", "bias"}.intersection(wanted)
    totals = {name: zeros_sharded_like(getattr(model, name)) for name in names}
    found = tiling.over_blocks(add_block, totals) if names else {}
    if "hidden" in wanted:
        by_rows = tiling.for_rows_of(support.shape[-1] * model.hidden.shape[-1])
        found["hidden"] = by_rows.over_chunks(
            count, add_chunk, jnp.zeros_like(upcast(model.hidden))
        )
    return found


def _spread(width: int, places: Array, amounts: Array) -> Array:
    """Rows `[..., width]` with `amounts` at their distinct `places`, dropping any out of range."""

    @functools.partial(jnp.vectorize, signature="(k),(k)->(v)")
    def of_row(places: Array, amounts: Array) -> Array:
        # Each dropped amount gets a place of its own beyond the row, so that none collide.
        spare = width + jnp.arange(len(places), dtype=places.dtype)
        places = jnp.where((places >= 0) & (places < width), places, spare)
        zeros = jnp.zeros_like(amounts, shape=width)
        return zeros.at[places].set(amounts, mode="drop", unique_indices=True)

    return of_row(places, amounts)
