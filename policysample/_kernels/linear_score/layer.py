"""A language model's output layer, with its tokens and classes arranged in groups.

A loop over a sharded axis would gather it. So tokens are reshaped to `[G, T]` and classes to
`[S, V]`, where each of the `G` and `S` groups lies on one device, and loops run over `T` and `V`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import indices_along, where_rows
from policysample._core.sharding import devices_along, partitioned_by_xla, spec_of, varying_together
from policysample._core.types import Array, PyTree

TOKEN_FIELDS = ("hidden", "adapter_hidden", "temperature", "mask_words", "greedy_class", "products")
CLASS_FIELDS = ("weights", "adapter_weights", "bias")
# Logits are computed once and stored if they are as few as the first of these, which fit in a
# cache, or if they are as few as the second and no more than the weights.
_MOST_STORED = 2**21, 2**23
# Automatic axes may leave the classes unsharded, and then each device holds every group's sum.
_MOST_AUTOMATIC_SUMS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Validated arguments. `reference.py` spells out the logits that they stand for.

    Attributes:
        adapter_hidden: with an adapter `(a, b)`, `hidden @ a`. `adapter_weights` is then `b`.
        temperature: one for each token, and NaN for an invalid token.
        mask_words: the bitmask of each token's legal classes.
        greedy_class: a greedy token's one legal class, and -1 for any other token.
        products: the sum of the `factors`' products, `[G, T, S, V]`, once it is stored.
        classes: the size of the vocabulary. Any further rows of the weights are padding.
        may_be_greedy: whether a temperature may be 0.
    """

    hidden: Array
    weights: Array
    adapter_hidden: Array | None
    adapter_weights: Array | None
    bias: Array | None
    soft_cap: Array | None
    temperature: Array
    classes: int = dataclasses.field(metadata={"static": True})
    vocab_axis: int = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(metadata={"static": True})
    may_be_greedy: bool = dataclasses.field(metadata={"static": True})
    mask_words: Array | None = None
    greedy_class: Array | None = None
    products: Array | None = None

    @property
    def factors(self) -> list[tuple[str, str, int]]:
        """For each matrix product, the names of its two fields, and the second one's class axis."""
        adapter = [] if self.adapter_hidden is None else [("adapter_hidden", "adapter_weights", 1)]
        return [("hidden", "weights", self.vocab_axis), *adapter]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the logits."""
        return computing_dtype(*(self[name].dtype for x in self.factors for name in x[:2]))

    def __getitem__(self, name: str) -> Array:
        return getattr(self, name)

    def class_axis(self, name: str) -> int:
        """The axis that holds the classes in one of the `CLASS_FIELDS`, before grouping."""
        return {"weights": self.vocab_axis, "adapter_weights": 1, "bias": 0}[name]

    def replace(self, **fields: Any) -> "Layer":
        return dataclasses.replace(self, **fields)

    def map_fields(self, names: Sequence[str], f: Callable[[str, Array], Array]) -> "Layer":
        """Replace each of these fields that is not None by `f(name, field)`."""
        return self.replace(**{x: f(x, self[x]) for x in names if self[x] is not None})

    def with_placeholders(self, tokens: Array) -> "Layer":
        """Give the flagged tokens zeros and a temperature of 1, so that they hold no NaN."""
        layer = self.map_fields(("hidden", "adapter_hidden"), lambda _, x: where_rows(tokens, 0, x))
        return layer.replace(temperature=jnp.where(tokens, 1, self.temperature))


def computing_dtype(*dtypes: np.dtype) -> np.dtype:
    """float64 if any of these is, and else float32."""
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


class Groups(NamedTuple):
    """The sizes `G`, `T`, `S` and `V`, which an `einsum` names by the same letters.

    Grouped, `hidden` is `[G, T, D]`, `weights` is `[S, V, D]` or `[D, S, V]`, and `bias` `[S, V]`.

    Attributes:
        has_partial_sums: whether each group of classes sums its own part of the gradient of
            `hidden`, which then crosses devices once and not for each tile.
        is_small: whether all the logits are one tile, whose products are stored.
    """

    token_groups: int
    tokens: int
    class_groups: int
    classes: int
    devices: int
    has_partial_sums: bool
    block_size: int | None
    is_small: bool

    @classmethod
    def of(cls, layers: Sequence[Layer], block_size: int | None) -> "Groups":
        """As many groups as the shardings may need."""
        hidden, weights, batch = layers[0].hidden, layers[0].weights, layers[0].temperature.shape
        tokens, rows = math.prod(batch), min(x.weights.shape[x.vocab_axis] for x in layers)
        token_groups = math.gcd(tokens, devices_along(hidden, range(len(batch))))
        shards = math.lcm(*(devices_along(x.weights, [x.vocab_axis]) for x in layers))
        class_groups = math.gcd(rows, shards)
        classes = layers[0].classes if class_groups == 1 else rows // class_groups
        devices = max(1, *(jax.typeof(x).sharding.mesh.size for x in (hidden, weights)))
        has_partial_sums = devices_along(weights, []) <= _MOST_AUTOMATIC_SUMS
        # A lone token is most likely mapped, over a batch whose size does not show. Narrow weights
        # would have to be widened all at once.
        is_small = (
            (devices, class_groups, block_size) == (1, 1, None)
            and classes < tokens * classes <= int(np.clip(weights.size, *_MOST_STORED))
            and all(x.weights.dtype == x.dtype for x in layers)
        )
        sizes = token_groups, tokens // token_groups, class_groups, classes
        return cls(*sizes, devices, has_partial_sums, block_size, is_small)

    @property
    def first_classes(self) -> Array:
        """The first class of each group, `[S]`."""
        return self.classes * jnp.arange(self.class_groups, dtype=jnp.int32)

    def grouped(self, layer: Layer) -> Layer:
        """Reshape a layer's arrays into these groups."""
        batch_axes, size = layer.temperature.ndim, self.class_groups * self.classes

        def group_tokens(_: str, x: Array) -> Array:
            return _gathered_along(x, batch_axes).reshape(*self[:2], *x.shape[batch_axes:])

        def group_classes(name: str, x: Array) -> Array:
            axis = layer.class_axis(name)
            x = _gathered_along(x, 1 - axis)
            if self.class_groups == 1:  # The tiles stop short of any padding.
                return jnp.expand_dims(x, axis)
            x = lax.slice_in_dim(x, 0, size, axis=axis)
            if size > layer.classes:
                is_padding = indices_along(x, axis) >= layer.classes
                x = jnp.where(is_padding, -jnp.inf if name == "bias" else 0, x)
            return x.reshape(*x.shape[:axis], *self[2:4], *x.shape[axis + 1 :])

        if size > layer.classes and layer.bias is None:  # The bias masks the padding.
            layer = layer.replace(bias=varying_together((jnp.zeros(size, "f4"), layer))[0])
        return layer.map_fields(TOKEN_FIELDS, group_tokens).map_fields(CLASS_FIELDS, group_classes)


def _gathered_along(x: Array, axis: int) -> Array:
    """Gather a sharded width once, as FSDP does for any layer, and not for each tile."""
    mesh = jax.typeof(x).sharding.mesh
    if axis >= x.ndim or not mesh.auto_axes:
        return x
    spec = jax.P(*(None if i == axis else jax.P.UNCONSTRAINED for i in range(x.ndim)))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """Stands for the logits of one or two grouped layers, without computing them.

    Attributes:
        kept_tokens: in every group, the tokens after this many are left out. None keeps all.
    """

    layers: tuple[Layer, ...]
    kept_tokens: Array | None
    groups: Groups = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return computing_dtype(*(layer.dtype for layer in self.layers))

    @property
    def scales(self) -> list[Array]:
        """Each layer's `1 / temperature`."""
        return [(1 / layer.temperature).astype(self.dtype) for layer in self.layers]

    def map_layers(self, f: Callable[[Layer], Layer]) -> "Logits":
        return dataclasses.replace(self, layers=tuple(map(f, self.layers)))


def for_kept_tokens(
    score: Callable[..., Sequence[Array]],
    layers: Sequence[Layer],
    per_token: PyTree,
    where: Array | None,
    block_size: int | None,
    shapes: Sequence[tuple[int, ...] | None],
) -> list[Array]:
    """Call `score(logits, per_token)` on arrays `[G, T, ...]`, and ungroup its results.

    `shapes` has each result's shape for one token, or None for a scalar of the whole batch. Tokens
    that `where` leaves out are zeroed on the way in and out, so they pass no gradient.
    """
    temperature = layers[0].temperature
    batch, groups = temperature.shape, Groups.of(layers, block_size)
    if not temperature.size:
        return [jnp.zeros(() if x is None else batch + x, layers[0].dtype) for x in shapes]
    if groups.is_small:
        # XLA merges the two computations of the products, unless a loop parts them. So the
        # gradient of a `scan` does not hold the logits of every step.
        score = jax.checkpoint(score, prevent_cse=False)

    def run(layers: Sequence[Layer], *arrays: PyTree) -> list[Array]:
        logits = Logits(tuple(map(groups.grouped, layers)), None, groups)
        per_token, kept = jax.tree.map(
            lambda x: x.reshape(groups[:2] + x.shape[len(batch) :]), arrays
        )
        results = (
            score(logits, per_token)
            if kept is None
            else _score_kept(score, logits, per_token, kept)
        )
        return [x.reshape(batch + x.shape[2:]) if x.ndim else x for x in results]

    specs = [jax.P() if shape is None else spec_of(temperature) for shape in shapes]
    return partitioned_by_xla(run, *varying_together((layers, per_token, where)), out_specs=specs)


def _score_kept(
    score: Callable[..., Sequence[Array]], logits: Logits, per_token: PyTree, kept: Array
) -> list[Array]:
    """Move each group's kept tokens to its front, so that the loops can stop after them."""
    logits = logits.map_layers(lambda layer: layer.with_placeholders(~kept))
    per_token = jax.tree.map(lambda x: where_rows(~kept, jnp.zeros((), x.dtype), x), per_token)
    if logits.groups.is_small:
        results = score(logits, per_token)
    else:
        order = jnp.argsort(~kept, stable=True)
        layers = (
            x.map_fields(TOKEN_FIELDS, lambda _, y: _permuted(y, order)) for x in logits.layers
        )
        logits = Logits(tuple(layers), kept.sum(-1, dtype=jnp.int32).max(), logits.groups)
        results = score(logits, jax.tree.map(lambda x: _permuted(x, order), per_token))
        inverse = jnp.argsort(order)
        results = [_permuted(x, inverse) if x.ndim else x for x in results]
    return [where_rows(~kept, 0, x) if x.ndim else x for x in results]


@jax.vmap
def _permuted(x: Array, order: Array) -> Array:
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")
