"""The matrix products, and the logits that a bias, a soft cap and a mask make of them."""

import functools
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arithmetic import tanh
from policysample._core.arrays import broadcast_like, promote, where_rows
from policysample._core.sharding import partitioned_by_xla, spec_of, varying_together
from policysample._core.types import Array
from policysample._kernels.dispatch import by_backend
from policysample._kernels.linear_score.layer import Groups, Layer, Logits
from policysample._kernels.linear_score.tiling import Span, Tiling, read_block, tiled
from policysample._kernels.xla.bitmask import unpacked

# The axes of grouped weights in an `einsum`, for each `vocab_axis`.
WEIGHT_AXES = "svd", "dsv"


def contract_reference(spec: str, x: Array, y: Array) -> Array:
    return jnp.einsum(spec, *promote(x, y), precision=lax.Precision.HIGHEST)


def contract(spec: str, x: Array, y: Array, precision: Any = None) -> Array:
    """An `einsum` that sums in float32 or wider, by default at the highest precision.

    Two operands of the same 16-bit dtype are multiplied as they are.
    """
    if x.dtype == jnp.bfloat16 and y.dtype.itemsize == 1:  # It holds every 8-bit float.
        y = y.astype(x.dtype)
    if x.dtype != y.dtype or x.dtype.itemsize != 2:
        x, y = promote(x, y)
    precision = "highest" if precision is None else precision
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    # With axes of one entry, XLA would transpose an operand in memory and not in the product.
    x_axes, y_axes, result_axes = re.split(",|->", spec)
    sizes = dict(zip(x_axes + y_axes, x.shape + y.shape, strict=True))
    spec = "".join(letter for letter in spec if sizes.get(letter) != 1)
    product = jnp.einsum(
        spec, x.squeeze(), y.squeeze(), precision=precision, preferred_element_type=dtype
    )
    return product.reshape([sizes[letter] for letter in result_axes])


def contract_gradient(
    spec: str, gradient: Array, y: Array, dtype: np.dtype, precision: Any
) -> Array:
    """`contract`, for a result that will be rounded to `dtype`.

    For bfloat16, a GPU rounds `gradient` too, to use its tensor cores. In float16 it would
    underflow, being a small probability over the number of tokens.
    """
    exact = functools.partial(contract, spec, precision=precision)
    if dtype != jnp.bfloat16 or (y.dtype != dtype and y.dtype.itemsize > 1):
        return exact(gradient, y)
    return by_backend(gradient, y, cpu=exact, gpu=lambda x, y: exact(x.astype(dtype), y))


def finite_rows(hidden: Array) -> tuple[Array, Array]:
    """Zero the non-finite rows, to keep NaN out of the weights' gradient, and flag them."""
    invalid = ~jnp.isfinite(hidden).all(-1)
    return _zeroed(hidden, invalid), invalid


@jax.custom_jvp
def _zeroed(hidden: Array, rows: Array) -> Array:
    return where_rows(rows, 0, hidden)


_zeroed.defjvps(lambda tangent, *_: tangent, None)


def capped(products: Array, bias: Array | None, soft_cap: Array | None) -> Array:
    """The logits before masks and the temperature. `bias` has as many axes as `products`."""
    x = products if bias is None else products + bias.astype(products.dtype)
    if soft_cap is None:
        return x
    # A mask stays a mask, and neither it nor a NaN may reach the gradient of the cap.
    finite, soft_cap = jnp.isfinite(x), soft_cap.astype(x.dtype)
    return jnp.where(finite, soft_cap * tanh(jnp.where(finite, x, 0) / soft_cap), x)


@jax.custom_jvp
def scaled(x: Array, scale: Array) -> Array:
    """`x * scale`, where a masked `x` adds no NaN to the gradient of `scale`."""
    return x * scale


scaled.defjvps(
    lambda tangent, _, __, scale: tangent * scale,
    lambda tangent, _, x, __: jnp.where(jnp.isfinite(x), x, 0) * tangent,
)


class Tile(NamedTuple):
    """Each layer's logits `[G, t, S, v]`, and their classes, which count up from `first_class`.

    A class that an earlier tile held is masked, and is negative in `classes`.
    """

    logits: Sequence[Array]
    first_class: Array
    classes: Array


def tile_classes(groups: Groups, block: Span) -> tuple[Array, Array]:
    """The last two fields of a `Tile`."""
    first = (groups.first_classes + block.start)[None, None]
    classes = first[..., None] + jnp.arange(block.size, dtype=jnp.int32)[None, None, None]
    return first, block.where_new(classes, 3, jnp.iinfo(jnp.int32).min)


def tile_terms(part: Logits, layer: Layer, block: Span) -> tuple[Array, Array | None, Array | None]:
    """The arguments of `capped`. Each group has its own bias and cap, to sum their gradients in."""
    bias = layer.bias
    if block.is_new is not None:  # The bias masks the classes that an earlier block held.
        bias = block.where_new(
            jnp.zeros((1, block.size), "f4") if bias is None else bias, 1, -jnp.inf
        )
    like = broadcast_like(part.groups.first_classes[None, None], layer.temperature[:, :1, None])
    bias = None if bias is None else broadcast_like(bias[None, None], like[..., None])
    cap = None if layer.soft_cap is None else broadcast_like(layer.soft_cap, like[..., None])
    return _tile_products(layer).astype(part.dtype), bias, cap


def _tile_products(layer: Layer) -> Array:
    if layer.products is not None:
        return layer.products
    terms = (
        contract(f"gtd,{WEIGHT_AXES[axis]}->gtsv", layer[x], layer[w], layer.precision)
        for x, w, axis in layer.factors
    )
    return functools.reduce(jnp.add, terms)


def masked(x: Array, layer: Layer, first_class: Array, classes: Array) -> Array:
    """A tile's logits, with `-inf` outside each token's bitmask and beside its greedy class."""
    if layer.mask_words is not None:
        legal = unpacked(layer.mask_words, x.shape[-1], first_class[0, 0])
        x = jnp.where(legal, x, -jnp.inf)
    if layer.greedy_class is not None:
        greedy = layer.greedy_class[..., None, None]
        x = jnp.where((greedy < 0) | (greedy == classes), x, -jnp.inf)
    return x


def all_products(logits: Logits, tiling: Tiling) -> Array:
    """One layer's products `[G, T, S, V]`. Narrow weights are widened a block at a time."""

    def add_block(block: Span, products: Array) -> Array:
        return block.write(products, _tile_products(*read_block(logits, block).layers), 3)

    (layer,) = logits.layers
    return tiling.over_blocks(
        add_block, jnp.zeros_like(layer.hidden, layer.dtype, logits.groups[:4])
    )


def stored_if_small(logits: Logits) -> Logits:
    """Compute small products now, so that JAX differentiates them and nothing computes them again.

    Under `vmap`, JAX also sums the weights' gradient in one product, which a custom rule cannot.
    """

    def store(layer: Layer) -> Layer:
        hidden, invalid = finite_rows(layer.hidden)
        products = _tile_products(layer.replace(hidden=hidden))
        factors = [name for x in layer.factors for name in x[:2]]
        layer = layer.map_fields(factors, lambda _, x: lax.stop_gradient(x))
        marked = layer.temperature + jnp.where(invalid, jnp.nan, jnp.zeros_like(layer.temperature))
        return layer.replace(products=products, temperature=marked)

    if not logits.groups.is_small:
        return logits
    return read_block(logits, Span(jnp.int32(0), logits.groups.classes, None)).map_layers(store)


def ungrouped_products(layer: Layer) -> Array:
    """The products of an ungrouped layer, `[..., V]`, with no copy of the weights."""
    hidden, weights = layer.hidden, layer.weights
    batch_axes, class_axes = spec_of(hidden)[:-1], spec_of(weights)[layer.vocab_axis]
    shards_the_batch = set(jax.tree.leaves(class_axes)) & set(jax.tree.leaves(batch_axes))
    spec = jax.P(*batch_axes, None if shards_the_batch else class_axes)

    def at_once(layer: Layer) -> Array:
        terms = (_matmul(layer[x], layer[w], axis, layer.precision) for x, w, axis in layer.factors)
        return functools.reduce(jnp.add, terms)

    needs_widening = weights.dtype.itemsize == 1 or weights.dtype not in (hidden.dtype, layer.dtype)
    if not (needs_widening and hidden.size):
        return partitioned_by_xla(at_once, layer, out_specs=spec)
    groups = Groups.of([layer], None)

    @jax.custom_jvp
    def by_blocks(layer: Layer) -> Array:
        products = tiled(all_products)(Logits((groups.grouped(layer),), None, groups))
        return products.reshape(*hidden.shape[:-1], layer.classes)

    by_blocks.defjvp(lambda x, dx: (by_blocks(*x), jax.jvp(at_once, x, dx)[1]))
    return partitioned_by_xla(by_blocks, varying_together(layer), out_specs=spec)


@functools.partial(jax.jit, static_argnums=2)
def adapter_hidden(hidden: Array, a: Array, precision: Any) -> Array:
    """`hidden @ a` in float32 or wider, with zeros for a row that is not finite."""
    product = functools.partial(_matmul, vocab_axis=1, precision=precision)
    spec = jax.P(*spec_of(hidden)[:-1], None)
    return partitioned_by_xla(product, finite_rows(hidden)[0], a, out_specs=spec)


def _matmul(hidden: Array, weights: Array, vocab_axis: int, precision: Any) -> Array:
    batch = string.ascii_uppercase[: hidden.ndim - 1]
    return contract(f"{batch}d,{('vd', 'dv')[vocab_axis]}->{batch}v", hidden, weights, precision)
