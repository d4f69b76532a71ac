"""Reduce the logits over their classes, and carry their gradient back, a tile at a time.

A tile is `[G, t, S, v]`. Its callers see rows `[..., v]`, with numbers `[...]` for each row.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample._core.arrays import broadcast_like, where_rows
from policysample._core.types import Array, PyTree
from policysample._kernels.linear_score.groups import Groups, Logits
from policysample._kernels.linear_score.layer import OF_CLASSES, OF_TOKENS, Layer, capped, scaled
from policysample._kernels.linear_score.tiling import (
    Span,
    TileSizes,
    Tiling,
    computing_dtype,
    contract,
    contract_gradient,
)
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.bitmask import unpacked
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.rows import as_columns

Gradients = dict[str, Array]


class Tile(NamedTuple):
    """Rows `[..., v]` of each layer's logits, for the consecutive classes from `first`, `[...]`.

    A class that an earlier tile held is masked, and has a negative number in `classes`.
    """

    logits: Sequence[Array]
    first: Array
    classes: Array


class Cotangent(NamedTuple):
    """The cotangent of each layer's `(logits - maximum) / temperature`.

    `formula`, one of those in `formulas.py`, gives 0 at a masked class and where its own arrays are
    0. Nothing that an `invalid` token holds is read.
    """

    maxima: Sequence[Array]
    invalid: Array
    formula: Any

    def only_new(self, chunk: Span) -> "Cotangent":
        """Zero for those tokens of this chunk that an earlier chunk held."""
        return self._replace(formula=jax.tree.map(lambda x: chunk.only_new(x, 1, 0), self.formula))


def fold(
    step: Callable[..., Any],
    empty: PyTree,
    logits: Logits,
    per_token: PyTree = (),
    sizes: TileSizes | None = None,
) -> Any:
    """Fold `state = step(state, tile, per_token)` over the classes, from one token's `empty` state.

    Each group of classes has a state of its own, so the results are `[G, T, S, ...]`.
    """

    def walk(logits: Logits, tiling: Tiling, empty: PyTree, per_token: PyTree) -> Any:
        first = logits.groups.first_classes[None, None]
        like = broadcast_like(first, logits.layers[0].temperature[..., None])
        per_token = jax.tree.map(lambda x: broadcast_like(x[..., None], like), per_token)

        def add_block(block: Span, state: Any) -> Any:
            block_logits = logits.of_block(block)

            def add_tile(chunk: Span, state: Any) -> Any:
                part, numbers = block_logits.of_chunk(chunk), _class_numbers(logits.groups, block)
                values = [
                    _masked(
                        capped(_products(part, x), _bias(block, x, like), x.soft_cap), x, *numbers
                    )
                    for x in part.layers
                ]
                old, own = jax.tree.map(lambda x: chunk.read(x, 1), (state, per_token))
                new = step(old, Tile(values, *numbers), own)
                return jax.tree.map(lambda x, y: chunk.write(x, y, 1), state, new)

            return tiling.over_chunks(logits.count, add_tile, state)

        def for_each_row(x: Any) -> Array:
            return broadcast_like(x[None, None, None], jnp.expand_dims(like, range(3, 3 + x.ndim)))

        return tiling.over_blocks(add_block, jax.tree.map(for_each_row, empty))

    return logits.tiled(walk, empty, per_token, sizes=sizes)


def _class_numbers(groups: Groups, block: Span) -> tuple[Array, Array]:
    first = (groups.first_classes + block.start)[None, None]
    classes = first[..., None] + jnp.arange(block.size, dtype=jnp.int32)[None, None, None]
    return first, block.only_new(classes, 3, jnp.iinfo(jnp.int32).min)


def _axes(vocab_axis: int) -> str:
    return "dsv" if vocab_axis else "svd"


def _products(part: Logits, layer: Layer) -> Array:
    if part.products is not None:
        return part.products
    terms = [
        contract(f"gtd,{_axes(axis)}->gtsv", getattr(layer, x), getattr(layer, w), layer.precision)
        for x, w, axis in layer.products
    ]
    return functools.reduce(jnp.add, terms).astype(part.dtype)


def _bias(block: Span, layer: Layer, like: Array) -> Array | None:
    """A block's bias as `[G, 1, S, v]`. It masks the classes that an earlier block held."""
    if layer.bias is None and block.is_new is None:
        return None
    bias = jnp.zeros((1, block.size), jnp.float32) if layer.bias is None else layer.bias
    return broadcast_like(block.only_new(bias, 1, -jnp.inf)[None, None], like[:, :1, :, None])


def _masked(x: Array, layer: Layer, first: Array, classes: Array) -> Array:
    if layer.words is not None:
        x = jnp.where(materialize(unpacked(layer.words, x.shape[-1], first[0, 0])), x, -jnp.inf)
    if layer.only is not None:
        only = layer.only[..., None, None]
        x = jnp.where((only < 0) | (only == classes), x, -jnp.inf)
    return x


def all_products(logits: Logits, tiling: Tiling) -> Array:
    """The first layer's products `[G, T, S, V]`. Narrow weights are widened a block at a time."""

    def add_block(block: Span, products: Array) -> Array:
        part = logits.of_block(block)
        return block.write(products, _products(part, part.layers[0]), 3)

    layer = logits.layers[0]
    return tiling.over_blocks(
        add_block, jnp.zeros_like(layer.hidden, layer.dtype, logits.groups[:4])
    )


def gradients(
    sizes: TileSizes, logits: Logits, cotangent: Cotangent, *, wanted: Sequence[Collection[str]]
) -> list[Gradients]:
    """Each tile is computed again. A block of the weights' gradient is summed, and then rounded."""

    def walk(logits: Logits, tiling: Tiling, cotangent: Cotangent) -> list[Gradients]:
        def add_block(block: Span, totals: list[Gradients]) -> list[Gradients]:
            block_logits = logits.of_block(block)

            def add_tile(chunk: Span, sums: list[Gradients]) -> list[Gradients]:
                own = jax.tree.map(lambda x: chunk.read(x, 1), cotangent).only_new(chunk)
                part = block_logits.of_chunk(chunk)
                return add_terms(sums, part, block, own, chunk, is_whole=False)

            sums = [
                x | zero_sums(logits.groups, layer, set(x) & set(OF_CLASSES))
                for x, layer in zip(totals, block_logits.layers, strict=True)
            ]
            sums = tiling.over_chunks(logits.count, add_tile, sums)
            return list(map(functools.partial(written, block), logits.layers, totals, sums))

        totals = [
            zero_sums(logits.groups, layer, set(names) - set(OF_CLASSES))
            | {name: jnp.zeros_like(getattr(layer, name)) for name in OF_CLASSES if name in names}
            for layer, names in zip(logits.layers, wanted, strict=True)
        ]
        return list(map(sum_groups, logits.layers, tiling.over_blocks(add_block, totals)))

    return logits.tiled(walk, cotangent, sizes=sizes)


def zero_sums(groups: Groups, layer: Layer, names: Collection[str]) -> Gradients:
    """Zeros in float32 or wider. An extra axis gives each group its own sum, on its own device."""

    def zeros(name: str) -> Array:
        x = getattr(layer, name)
        if name in OF_TOKENS:
            shape = *x.shape[:2], groups.class_groups if groups.sums_apart else 1, *x.shape[2:]
        else:
            shape = groups.token_groups, *(x.shape or (groups.class_groups,))
        return jnp.zeros_like(x, computing_dtype(x.dtype), shape)

    return {name: zeros(name) for name in sorted(names)}


def sum_groups(layer: Layer, sums: Gradients) -> Gradients:
    """Sum over the axis that `zero_sums` adds."""

    def summed(name: str, x: Array) -> Array:
        if name in OF_TOKENS:
            return x.sum(2)
        extra = x.ndim - getattr(layer, name).ndim
        return x.sum(range(extra)) if extra else x

    return {name: summed(name, x) for name, x in sums.items()}


def written(block: Span, layer: Layer, totals: Gradients, sums: Gradients) -> Gradients:
    """The sums, where those of one block of the classes are rounded into their totals."""
    return sums | {
        name: block.write(totals[name], sums[name].sum(0), layer.class_axis(name) + 1)
        for name in OF_CLASSES
        if name in totals
    }


def add_terms(
    sums: list[Gradients],
    part: Logits,
    block: Span,
    cotangent: Cotangent,
    chunk: Span,
    *,
    is_whole: bool,
) -> list[Gradients]:
    """Add one tile's terms to the sums. `is_whole` says that the sums hold all blocks."""
    numbers = _class_numbers(part.groups, block)
    shifted, vjps = zip(
        *(
            _shifted(part, layer, block, largest, cotangent.invalid)
            for layer, largest in zip(part.layers, cotangent.maxima, strict=True)
        ),
        strict=True,
    )
    columns = jax.tree.map(
        lambda x: as_columns(x[..., None])[0] if x.ndim == 2 else x[:, :, None], cotangent.formula
    )
    d_shifted = columns.at(Tile(shifted, *numbers))

    def add(layer: Layer, totals: Gradients, vjp: Callable[..., Any], d_z: Array) -> Any:
        terms = vjp(d_z)

        def added(name: str, total: Array) -> Array:
            term = terms[name]()
            if name in OF_TOKENS:
                return chunk.add(total, term, 1)
            if is_whole and name in OF_CLASSES:
                return block.add(total, term, layer.class_axis(name) + 2)
            return total + term.astype(total.dtype)

        return {name: added(name, total) for name, total in totals.items()}

    return list(map(add, part.layers, sums, vjps, d_shifted))


def _shifted(
    part: Logits, layer: Layer, block: Span, largest: Array, invalid: Array
) -> tuple[Array, Callable[[Array], dict[str, Callable[[], Array]]]]:
    """A tile's shifted logits, and a function from their gradient to that of each field."""
    groups, numbers = part.groups, _class_numbers(part.groups, block)
    if part.products is None:
        layer = layer.mapped(
            ("hidden", "low_hidden", "temperature"),
            lambda name, x: where_rows(invalid, jnp.array(name == "temperature", x.dtype), x),
        )
    products = _products(part, layer)
    like = broadcast_like(numbers[0], layer.temperature[:, :1, None])
    cap = None if layer.soft_cap is None else broadcast_like(layer.soft_cap, like[..., None])
    logits, cap_vjp = jax.vjp(capped, products, _bias(block, layer, like), cap)
    logits = _masked(logits, layer, *numbers)
    scale = (1 / layer.temperature).astype(logits.dtype)[..., None, None]
    shifted = scaled(logits - jnp.where(invalid, 0, largest)[..., None, None], scale)
    # An invalid token's placeholder may exceed the maximum.
    shifted = jnp.where(shifted > 0, 0, shifted)

    def vjp(d_z: Array) -> dict[str, Callable[[], Array]]:
        d_products, d_bias, d_cap = cap_vjp(d_z * scale)
        apart = "s" if groups.sums_apart else ""

        def d_temperature() -> Array:
            terms = -scale * d_z * jnp.where(shifted > -jnp.inf, shifted, 0)
            return terms.sum(3) if apart else terms.sum((2, 3))[..., None]

        def d_hidden(hidden: Array, weights: Array, vocab_axis: int) -> Array:
            spec = f"gtsv,{_axes(vocab_axis)}->gt{apart}d"
            term = contract_gradient(spec, d_products, weights, hidden.dtype, layer.precision)
            return term if apart else term[:, :, None]

        terms = {
            "bias": lambda: d_bias[:, 0],
            "soft_cap": lambda: d_cap[:, 0, :, 0],
            "temperature": d_temperature,
        }
        for x, w, axis in layer.products:
            factors = getattr(layer, x), getattr(layer, w), axis
            terms[x] = functools.partial(d_hidden, *factors)
            terms[w] = functools.partial(weights_gradient, d_products, *factors, layer.precision)
        return terms

    return shifted, vjp


def weights_gradient(d_z: Array, hidden: Array, weights: Array, axis: int, precision: Any) -> Array:
    """What each group of tokens adds to the gradient of a block of the weights."""
    return contract_gradient(f"gtsv,gtd->g{_axes(axis)}", d_z, hidden, weights.dtype, precision)


def as_cotangent(logits: Logits, gradients: Sequence[Gradients]) -> Logits:
    """The gradients in their fields' dtypes, and None for any other field."""

    def cast(layer: Layer, fields: Gradients) -> Layer:
        rounded: Any = {name: downcast(x, getattr(layer, name).dtype) for name, x in fields.items()}
        return dataclasses.replace(jax.tree.map(lambda _: None, layer), **rounded)

    return Logits(tuple(map(cast, logits.layers, gradients)), None, logits.groups)


def spread(width: int, places: Array, amounts: Array) -> Array:
    """Rows `[..., width]` with `amounts` at their distinct `places`, dropping any out of range."""

    @functools.partial(jnp.vectorize, signature="(k),(k)->(v)")
    def of_row(places: Array, amounts: Array) -> Array:
        # Each dropped amount gets a place of its own beyond the row, so that none collide.
        spare = width + jnp.arange(len(places), dtype=places.dtype)
        places = jnp.where((places >= 0) & (places < width), places, spare)
        zeros = jnp.zeros_like(amounts, shape=width)
        return zeros.at[places].set(amounts, mode="drop", unique_indices=True)

    return of_row(*jnp.broadcast_arrays(places, amounts))
