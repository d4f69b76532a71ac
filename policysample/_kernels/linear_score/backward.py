"""Each score's cotangent of `z`, and the VJP that takes it to a layer's fields, tile by tile."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from policysample._core.autodiff import is_used, nan_if_used
from policysample._core.types import Array
from policysample._kernels.linear_score.forward import Stats, against_mixture, log_ratio
from policysample._kernels.linear_score.layer import (
    CLASS_FIELDS,
    TOKEN_FIELDS,
    Groups,
    Layer,
    Logits,
    computing_dtype,
)
from policysample._kernels.linear_score.products import (
    WEIGHT_AXES,
    Tile,
    capped,
    contract_gradient,
    masked,
    scaled,
    tile_classes,
    tile_terms,
)
from policysample._kernels.linear_score.tiling import Span, Tiling, read_block, read_chunk
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.exp import exp_non_positive
from policysample._kernels.xla.rows import as_columns

# By the name of a layer's field.
Gradients = dict[str, Array]


class Cotangent(NamedTuple):
    """The cotangent of each layer's `z`, held as a few numbers for each token.

    `formula(tile)` expands them for a tile of `z`. It gives 0 at a masked class, and for a token
    whose numbers are all 0.
    """

    maxima: Sequence[Array]
    invalid: Array
    formula: Partial

    def without_overlap(self, chunk: Span) -> "Cotangent":
        """Zero it for those tokens of this chunk that an earlier chunk held."""
        return self._replace(formula=jax.tree.map(lambda x: chunk.where_new(x, 1, 0), self.formula))


def _cotangent(stats: Stats, formula: Callable[..., list[Array]], *per_token: Any) -> Cotangent:
    maxima = [jnp.where(stats.is_usable, x, 0) for x in stats.maxima]
    return Cotangent(maxima, stats.invalid, Partial(formula, *per_token))


def scores_cotangent(
    stats: Stats, tokens: Array | None, cotangents: Sequence[Any], forces_nan: Array | bool = False
) -> Cotangent:
    """For `Stats.scores`. It is NaN for a token that is invalid and used, or that `forces_nan`.

    d log_prob / d z_p = onehot - p
    d divergence / d z_p = p * (z_p - z_q - mean), where mean = sum(p * (z_p - z_q))
    d divergence / d z_q = q - p
    """

    def formula(tokens: Any, d_log_prob: Any, offset: Array, factors: Any, tile: Tile) -> Any:
        p, *others = map(exp_non_positive, tile.logits)
        d_p = p * (offset + factors[0] * log_ratio(tile.logits) if factors else offset)
        if not is_zero[0]:
            d_p += jnp.where(tile.classes == tokens, d_log_prob, 0)
        return [d_p, *(factors[1] * q - factors[0] * p for q in others)]

    is_zero, zeros = [isinstance(x, SymbolicZero) for x in cotangents], jnp.zeros_like(stats.moment)
    d_log_prob, d_divergence = (zeros if isinstance(x, SymbolicZero) else x for x in cotangents)
    used = is_used(d_log_prob) | is_used(d_divergence) | forces_nan
    nans = nan_if_used(zeros, stats.invalid | forces_nan, used)
    usable = stats.is_usable & (stats.unsupported == 0)
    d_log_prob = jnp.where(usable & (stats.token_logit > -jnp.inf), d_log_prob, 0)
    d_divergence = jnp.where(usable, d_divergence, 0)
    # `formula` has `exp(z)` in place of `p` and `q`, so its numbers take in the normalizers.
    normalizers = [1 / total for total in stats.safe_totals]
    mean = jnp.where(usable, stats.moment, 0) * normalizers[0]
    offset = nans - (d_log_prob + d_divergence * mean) * normalizers[0]
    needs_factors = len(normalizers) == 2 or not is_zero[1]
    factors = [d_divergence * x + nans for x in normalizers if needs_factors]
    return _cotangent(stats, formula, tokens, d_log_prob, offset, factors)


def top_cotangent(stats: Stats, d_log_probs: Array) -> Cotangent:
    """For the likeliest classes, each of which has d log_prob / d z = onehot - p."""

    def formula(classes: Array, d_log_probs: Array, offset: Array, tile: Tile) -> list[Array]:
        (z,) = tile.logits
        onehots = scatter_rows(z.shape[-1], classes - tile.first_class[..., None], d_log_probs)
        return [jnp.where(tile.classes >= 0, onehots, 0) + offset * exp_non_positive(z)]

    assert stats.top is not None
    nans = nan_if_used(jnp.zeros_like(stats.moment), stats.invalid, is_used(d_log_probs).any(-1))
    d_log_probs = jnp.where(stats.is_usable[..., None] & (stats.top.classes >= 0), d_log_probs, 0)
    offset = nans - d_log_probs.sum(-1) / stats.safe_totals[0]
    return _cotangent(stats, formula, stats.top.classes, d_log_probs, offset)


def jsd_cotangent(stats: Stats, beta: Array, kls: Sequence[Array], d_jsd: Array) -> Cotangent:
    """d jsd / d z_p = beta * p * (log(p / m) - KL(p || m)), and likewise for `q`."""

    def formula(beta: Array, normalizers: Any, factors: Any, kls: Any, tile: Tile) -> list[Array]:
        models = zip(against_mixture(tile.logits, normalizers, beta), factors, kls, strict=True)
        return [factor * probs * (logs - kl) for (probs, logs), factor, kl in models]

    normalizers, factors = [1 / x for x in stats.safe_totals], [d_jsd * beta, d_jsd * (1 - beta)]
    return _cotangent(stats, formula, beta, normalizers, factors, kls)


def scatter_rows(width: int, places: Array, values: Array) -> Array:
    """Rows `[..., width]` with `values` at their distinct `places`, dropping any out of range."""

    @functools.partial(jnp.vectorize, signature="(k),(k)->(v)")
    def scatter(places: Array, values: Array) -> Array:
        # Each dropped value gets a place of its own beyond the row, so that none collide.
        spare = width + jnp.arange(len(places), dtype=places.dtype)
        places = jnp.where((places >= 0) & (places < width), places, spare)
        zeros = jnp.zeros_like(values, shape=width)
        return zeros.at[places].set(values, mode="drop", unique_indices=True)

    return scatter(*jnp.broadcast_arrays(places, values))


def gradients(
    logits: Logits, tiling: Tiling, cotangent: Cotangent, *, wanted: Sequence[Collection[str]]
) -> list[Gradients]:
    """A block of the weights' gradient is summed over all chunks in float32, and then rounded."""

    def add_block(block: Span, totals: list[Gradients]) -> list[Gradients]:
        block_logits = read_block(logits, block)

        def add_tile(chunk: Span, sums: list[Gradients]) -> list[Gradients]:
            d_z = jax.tree.map(lambda x: chunk.read(x, 1), cotangent).without_overlap(chunk)
            # An invalid token that the loss leaves out must pass no NaN to the weights.
            part = read_chunk(block_logits, chunk).map_layers(
                lambda x: x.with_placeholders(d_z.invalid)
            )
            terms = tile_gradients(part, block, d_z, wanted)
            return [add_terms(x, y, chunk) for x, y in zip(sums, terms, strict=True)]

        sums = [
            x | zero_sums(logits.groups, layer, set(x) & set(CLASS_FIELDS))
            for x, layer in zip(totals, block_logits.layers, strict=True)
        ]
        sums = tiling.over_chunks(logits.kept_tokens, add_tile, sums)
        return list(map(functools.partial(write_block, block), logits.layers, totals, sums))

    totals = [
        zero_sums(logits.groups, layer, set(names) - set(CLASS_FIELDS))
        | {name: jnp.zeros_like(layer[name]) for name in CLASS_FIELDS if name in names}
        for layer, names in zip(logits.layers, wanted, strict=True)
    ]
    return list(map(sum_groups, logits.layers, tiling.over_blocks(add_block, totals)))


def tile_gradients(
    part: Logits, block: Span, cotangent: Cotangent, wanted: Sequence[Collection[str]]
) -> list[Gradients]:
    """What one tile adds to each layer's gradients, with the extra axis of `zero_sums`."""
    classes = tile_classes(part.groups, block)
    maxima = (jnp.where(cotangent.invalid, 0, x) for x in cotangent.maxima)
    z, vjps = zip(
        *map(functools.partial(_z_and_vjp, part, block), part.layers, maxima), strict=True
    )
    formula = jax.tree.map(
        lambda x: as_columns(x[..., None])[0] if x.ndim == 2 else x[:, :, None], cotangent.formula
    )
    d_z = formula(Tile(z, *classes))
    return [vjp(x, names) for vjp, x, names in zip(vjps, d_z, wanted, strict=True)]


def _z_and_vjp(part: Logits, block: Span, layer: Layer, largest: Array) -> tuple[Array, Any]:
    x, capped_vjp = jax.vjp(capped, *tile_terms(part, layer, block))
    x = masked(x, layer, *tile_classes(part.groups, block))
    largest, scale = as_columns(
        largest[..., None], (1 / layer.temperature).astype(x.dtype)[..., None]
    )
    z = scaled(x - largest, scale)
    z = jnp.where(z > 0, 0, z)  # An invalid token's placeholder may exceed the maximum.
    s = "s" if part.groups.has_partial_sums else ""

    def vjp(d_z: Array, names: Collection[str]) -> Gradients:
        d_products, d_bias, d_cap = capped_vjp(d_z * scale)
        terms = {}
        if "products" in names:  # Or each of the two products that read it would compute it.
            terms["products"] = materialize(d_products[:, :, None])
        if "bias" in names:
            terms["bias"] = d_bias[:, 0]
        if "soft_cap" in names:
            terms["soft_cap"] = d_cap[:, 0, :, 0]
        if "temperature" in names:
            per_class = -scale * d_z * jnp.where(z > -jnp.inf, z, 0)
            terms["temperature"] = per_class.sum(3) if s else per_class.sum((2, 3))[..., None]
        for h, w, axis in layer.factors:
            if h in names:
                spec = f"gtsv,{WEIGHT_AXES[axis]}->gt{s}d"
                term = contract_gradient(
                    spec, d_products, layer[w], layer[h].dtype, layer.precision
                )
                terms[h] = term if s else term[:, :, None]
            if w in names:
                terms[w] = weights_gradient(layer, w, d_products, layer[h])
        return terms

    return z, vjp


def weights_gradient(layer: Layer, name: str, d_products: Array, hidden: Array) -> Array:
    """What each group of tokens adds to the gradient of a block of these weights."""
    spec = f"gtsv,gtd->g{WEIGHT_AXES[layer.class_axis(name)]}"
    return contract_gradient(spec, d_products, hidden, layer[name].dtype, layer.precision)


def zero_sums(groups: Groups, layer: Layer, names: Collection[str]) -> Gradients:
    """Zeros in float32 or wider. An extra axis gives each group its own sum, on its own device."""

    def zeros(name: str, x: Array) -> Array:
        if name in TOKEN_FIELDS:
            shape = (
                *x.shape[:2],
                groups.class_groups if groups.has_partial_sums else 1,
                *x.shape[2:],
            )
        else:
            shape = groups.token_groups, *(x.shape or (groups.class_groups,))
        return jnp.zeros_like(x, computing_dtype(x.dtype), shape)

    return {name: zeros(name, layer[name]) for name in sorted(names)}


def add_terms(sums: Gradients, terms: Gradients, chunk: Span) -> Gradients:
    """Add a tile's terms to sums that hold all the tokens, and one block of the classes."""
    return {
        name: chunk.add(x, terms[name], 1)
        if name in TOKEN_FIELDS
        else x + terms[name].astype(x.dtype)
        for name, x in sums.items()
    }


def write_block(block: Span, layer: Layer, totals: Gradients, sums: Gradients) -> Gradients:
    """Round the finished sums of one block of the classes into their `totals`. Keep the others."""
    return sums | {
        name: block.write(totals[name], sums[name].sum(0), layer.class_axis(name) + 1)
        for name in CLASS_FIELDS
        if name in totals
    }


def sum_groups(layer: Layer, sums: Gradients) -> Gradients:
    """Sum over the axes that `zero_sums` added."""
    return {
        name: x.sum(2 if name in TOKEN_FIELDS else range(x.ndim - layer[name].ndim))
        if x.ndim > layer[name].ndim
        else x
        for name, x in sums.items()
    }


def as_cotangent(logits: Logits, gradients: Sequence[Gradients]) -> Logits:
    """What a `custom_vjp` returns: the gradients in their fields' dtypes, and None elsewhere."""

    def cast(layer: Layer, fields: Gradients) -> Layer:
        rounded = {name: downcast(x, layer[name].dtype) for name, x in fields.items()}
        return jax.tree.map(lambda _: None, layer).replace(**rounded)

    return Logits(tuple(map(cast, logits.layers, gradients)), None, logits.groups)
