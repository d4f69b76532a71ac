"""Arrange tokens and classes in the groups that the tiles walk, with left-out tokens last."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import indices_along, where_rows
from policysample._core.sharding import (
    devices_along,
    partitioned_by_xla,
    spec_of,
    varying_together,
)
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.linear_score.layer import OF_CLASSES, OF_TOKENS, Layer
from policysample._kernels.linear_score.tiling import (
    CPU_TILES,
    GPU_TILES,
    Span,
    TileSizes,
    Tiling,
    computing_dtype,
)

_Result = TypeVar("_Result")
# Automatic axes may leave the classes unsharded, and then each device holds every group's sum.
_MOST_AUTOMATIC_SUMS = 8


class Groups(NamedTuple):
    """`G` groups of `T` tokens and `S` groups of `V` classes. Each group lies on one device.

    Grouped, `hidden` is `[G, T, D]`, `weights` is `[S, V, D]` or `[D, S, V]`, and `bias` is
    `[S, V]`. In an `einsum`, these axes have the same letters. With `sums_apart`, each group of
    classes keeps its own sum for the gradient of `hidden`, so that it crosses devices once.
    """

    token_groups: int
    tokens: int
    class_groups: int
    classes: int
    devices: int
    sums_apart: bool
    block_size: int | None

    @property
    def first_classes(self) -> Array:
        """The first class of each group, `[S]`."""
        return self.classes * jnp.arange(self.class_groups, dtype=jnp.int32)

    def of_layer(self, layer: Layer) -> Layer:
        """Reshape a layer's arrays into these groups."""
        batch_axes, size = layer.temperature.ndim, self.class_groups * self.classes

        def group_tokens(_: str, x: Array) -> Array:
            return _with_whole(x, batch_axes).reshape(*self[:2], *x.shape[batch_axes:])

        def group_classes(name: str, x: Array) -> Array:
            axis = layer.class_axis(name)
            if self.class_groups == 1:  # The tiles stop short of any padding.
                return jnp.expand_dims(_with_whole(x, 1 - axis), axis)
            x = lax.slice_in_dim(_with_whole(x, 1 - axis), 0, size, axis=axis)
            if size > layer.classes:
                is_padding = indices_along(x, axis) >= layer.classes
                x = jnp.where(is_padding, -jnp.inf if name == "bias" else 0, x)
            return x.reshape(*x.shape[:axis], *self[2:4], *x.shape[axis + 1 :])

        if size > layer.classes and layer.bias is None:
            layer = dataclasses.replace(
                layer, bias=varying_together((jnp.zeros(size, "f4"), layer))[0]
            )
        return layer.mapped(OF_TOKENS, group_tokens).mapped(OF_CLASSES, group_classes)


def _with_whole(x: Array, axis: int) -> Array:
    """Gather a sharded width once, as FSDP does for any layer, and not for each tile."""
    mesh = jax.typeof(x).sharding.mesh
    if axis >= x.ndim or not mesh.auto_axes:
        return x
    spec = jax.P(*(None if i == axis else jax.P.UNCONSTRAINED for i in range(x.ndim)))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


def groups_of(layers: Sequence[Layer], block_size: int | None) -> Groups:
    """As many groups as the shardings may need."""
    hidden, batch = layers[0].hidden, layers[0].temperature.shape
    tokens, rows = math.prod(batch), min(x.weights.shape[x.vocab_axis] for x in layers)
    token_groups = math.gcd(tokens, devices_along(hidden, range(len(batch))))
    class_groups = math.gcd(
        rows, math.lcm(*(devices_along(x.weights, [x.vocab_axis]) for x in layers))
    )
    classes = layers[0].classes if class_groups == 1 else rows // class_groups
    devices = max(1, *(jax.typeof(x).sharding.mesh.size for x in (hidden, layers[0].weights)))
    sums_apart = devices_along(layers[0].weights, []) <= _MOST_AUTOMATIC_SUMS
    sizes = token_groups, tokens // token_groups, class_groups, classes
    return Groups(*sizes, devices, sums_apart, block_size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """The logits of one or two grouped layers, which exist only a tile at a time.

    Attributes:
        count: no group has more tokens that count than this, and they lead it. None is all.
        products: the first layer's products `[G, T, S, V]`, if they are kept.
    """

    layers: tuple[Layer, ...]
    count: Array | None
    groups: Groups = dataclasses.field(metadata={"static": True})
    products: Array | None = None
    tiling: Tiling | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        """The dtype that they are computed in."""
        return computing_dtype(*(layer.dtype for layer in self.layers))

    @property
    def scales(self) -> list[Array]:
        """Each layer's `1 / temperature`."""
        return [(1 / layer.temperature).astype(self.dtype) for layer in self.layers]

    def tiled(
        self,
        f: Callable[..., _Result],
        *arrays: PyTree,
        sizes: TileSizes | None = None,
        keeps_chunk: bool = False,
    ) -> _Result:
        """`f(self, tiling, *arrays)`, by default in the backend's tiles. `f` holds no tracer."""
        if self.tiling is not None:
            return f(self, self.tiling, *arrays)
        groups = self.groups

        def walk(sizes: TileSizes, logits: Logits, *arrays: PyTree) -> _Result:
            tiling = sizes.tiling(
                groups.tokens,
                groups.classes,
                is_masked=self.count is not None,
                tiles_per_device=max(groups.token_groups * groups.class_groups / groups.devices, 1),
                block_size=groups.block_size,
                kept_width=self.layers[0].hidden.shape[-1] if keeps_chunk else None,
            )
            return f(logits, tiling, *arrays)

        cpu, gpu = (functools.partial(walk, x) for x in (sizes or CPU_TILES, GPU_TILES))
        run = cpu if sizes else functools.partial(by_backend, cpu=cpu, gpu=gpu)
        return run(self, *arrays) if self.count is None else _skipping(run, self, *arrays)

    def unshared(self) -> "Logits":
        """Have a GPU apply the cap and the mask again, where it would store their results."""
        (layer,), opaque = self.layers, functools.partial(by_backend, cpu=lambda x: x, gpu=barrier)
        # Behind a barrier, their gradient could not overwrite the products.
        products = self.products if layer.soft_cap is None else opaque(self.products)
        layers = (layer.mapped(("words",), lambda _, x: opaque(x)),)
        return dataclasses.replace(self, layers=layers, products=products)

    def of_chunk(self, chunk: Span) -> "Logits":
        """The logits of a chunk of the tokens."""
        layers = tuple(x.mapped(OF_TOKENS, lambda _, y: chunk.read(y, 1)) for x in self.layers)
        products = None if self.products is None else chunk.read(self.products, 1)
        return Logits(layers, None, self.groups._replace(tokens=chunk.size), products)

    def of_block(self, block: Span) -> "Logits":
        """The logits of a block of each group of the classes."""

        def read(layer: Layer) -> Layer:
            return layer.mapped(
                OF_CLASSES, lambda name, x: block.read(x, layer.class_axis(name) + 1)
            )

        products = None if self.products is None else block.read(self.products, 3)
        return dataclasses.replace(self, layers=tuple(map(read, self.layers)), products=products)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _skipping(f: Callable[..., _Result], *arrays: PyTree) -> _Result:
    """A loop of unknown length has no reverse mode, so its derivative visits every token."""
    return f(*arrays)


@functools.partial(_skipping.defjvp, symbolic_zeros=True)
def _skipping_jvp(f: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    moves = dict(enumerate(structure.flatten_up_to(tangents)))
    moves = {
        i: x for i, x in moves.items() if not isinstance(x, jax.custom_derivatives.SymbolicZero)
    }

    def with_leaves(moved: dict[int, Array]) -> Any:
        logits, *arrays = structure.unflatten(moved.get(i, x) for i, x in enumerate(leaves))
        return f(dataclasses.replace(logits, count=None), *arrays)

    return jax.jvp(with_leaves, ({i: leaves[i] for i in moves},), (moves,))


def for_kept_tokens(
    score: Callable[..., Sequence[Array]],
    layers: Sequence[Layer],
    per_token: PyTree,
    where: Array | None,
    block_size: int | None,
    results: Sequence[tuple[int, ...] | None],
) -> list[Array]:
    """`score(logits, per_token)`, which sees arrays `[G, T, ...]`, in the batch's shape.

    `results` has each result's shape for one token, or None for one scalar. Left-out tokens are
    zeroed on the way in and out, so they pass no gradient.
    """
    like = layers[0].temperature
    batch, groups = like.shape, groups_of(layers, block_size) if like.size else None
    if groups is None:
        shapes = (() if shape is None else batch + shape for shape in results)
        return [jnp.zeros(shape, layers[0].dtype) for shape in shapes]

    def grouped(x: Array) -> Array:
        return x.reshape(*groups[:2], *x.shape[len(batch) :])

    def run(layers: Sequence[Layer], per_token: PyTree, where: Array | None) -> Any:
        layers, per_token = tuple(map(groups.of_layer, layers)), jax.tree.map(grouped, per_token)
        if where is None:
            outputs = score(Logits(layers, None, groups), per_token)
        else:
            outputs = _kept_first(score, groups, layers, per_token, grouped(where))
        return [x.reshape(batch + x.shape[2:]) if x.ndim else x for x in outputs]

    specs = [jax.P() if shape is None else spec_of(like) for shape in results]
    return partitioned_by_xla(run, *varying_together((layers, per_token, where)), out_specs=specs)


def _kept_first(
    score: Callable[..., Sequence[Array]],
    groups: Groups,
    layers: Sequence[Layer],
    per_token: PyTree,
    kept: Array,
) -> list[Array]:
    order = jnp.argsort(~kept, stable=True)
    places = jnp.argsort(order)

    def gathered(name: str, x: Array) -> Array:
        return _permuted(where_rows(~kept, jnp.array(name == "temperature", x.dtype), x), order)

    layers = tuple(x.mapped(OF_TOKENS, gathered) for x in layers)
    logits = Logits(layers, kept.sum(-1, dtype=jnp.int32).max(), groups)
    outputs = score(logits, jax.tree.map(functools.partial(gathered, ""), per_token))
    return [where_rows(~kept, 0, _permuted(x, places)) if x.ndim else x for x in outputs]


@jax.vmap
def _permuted(x: Array, order: Array) -> Array:
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")
