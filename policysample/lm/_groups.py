"""Arrange tokens and classes in the groups that the tiles walk, with left-out tokens last."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from policysample._core.broadcasting import where_rows
from policysample._core.sharding import (
    devices_along,
    partitioned_by_xla,
    spec_of,
    varying_together,
)
from policysample._core.types import Array, PyTree
from policysample._kernels.projection import Span, contract, with_tiling
from policysample.lm._projection import Projection

_Result = TypeVar("_Result")


class Groups(NamedTuple):
    """`G` groups of `T` tokens and `S` groups of `V` classes. Each group lies on one device.

    Grouped, `hidden` is `[G, T, D]`, `weights` is `[S, V, D]` or `[D, S, V]`, and `bias` is
    `[S, V]`. In an `einsum`, these axes have the same letters.
    """

    token_groups: int
    tokens: int
    class_groups: int
    classes: int
    vocab_axis: int
    devices: int
    is_masked: bool
    block_size: int | None

    @property
    def weight_axes(self) -> str:
        """The letters of the weights' axes."""
        return "dsv" if self.vocab_axis else "svd"

    def in_tiles(self, f: Callable[..., _Result], *arrays: PyTree) -> _Result:
        """`f(self, tiling, *arrays)`."""
        return with_tiling(
            lambda tiling, *arrays: f(self, tiling, *arrays),
            *arrays,
            tokens=self.tokens,
            classes=self.classes,
            is_masked=self.is_masked,
            crowding=max(self.token_groups * self.class_groups / self.devices, 1),
            block_size=self.block_size,
        )

    def weights_in(self, block: Span, weights: Array) -> Array:
        """One block of each group of the weights."""
        return block.read(weights, self.vocab_axis + 1)

    def products(self, hidden: Array, weights: Array) -> Array:
        """The tile `[G, t, S, v]` of a chunk and a block."""
        return contract(f"gtd,{self.weight_axes}->gtsv", hidden, weights)

    @property
    def first_classes(self) -> Array:
        """The first class of each group, `[S]`."""
        return self.classes * jnp.arange(self.class_groups, dtype=jnp.int32)

    def class_ids(self, block: Span) -> Array:
        """The classes `[S, v]` of a block."""
        return (
            self.first_classes[:, None]
            + (block.start + jnp.arange(block.size)).astype(jnp.int32)[None]
        )

    def of_projection(self, projection: Projection) -> Projection:
        """The projection, grouped."""
        classes, width = (self.class_groups, self.classes), projection.hidden.shape[-1]
        shape = (width, *classes) if self.vocab_axis else (*classes, width)
        return dataclasses.replace(
            projection,
            hidden=projection.hidden.reshape(self.token_groups, self.tokens, width),
            weights=projection.weights.reshape(shape),
            bias=None if projection.bias is None else projection.bias.reshape(classes),
            temperature=projection.temperature.reshape(self.token_groups, self.tokens),
        )


def groups_of(projection: Projection, is_masked: bool, block_size: int | None) -> Groups:
    """As many groups as the shardings may need."""
    hidden, weights, classes = projection.hidden, projection.weights, projection.classes
    tokens = math.prod(hidden.shape[:-1])
    token_groups = math.gcd(tokens, devices_along(hidden, range(hidden.ndim - 1)))
    class_groups = math.gcd(classes, devices_along(weights, [projection.vocab_axis]))
    devices = max(jax.typeof(x).sharding.mesh.size for x in (hidden, weights))
    sizes = token_groups, tokens // token_groups, class_groups, classes // class_groups
    return Groups(*sizes, projection.vocab_axis, max(devices, 1), is_masked, block_size)


def for_kept_tokens(
    score: Callable[..., Any],
    projections: Sequence[Projection],
    per_token: PyTree,
    where: Array | None,
    block_size: int | None,
    results: int,
) -> list[Array]:
    """The `results` arrays of `score(groups, projections, per_token, count)`, in the batch's shape.

    `score` gets grouped arrays. The kept tokens lead each group, and no group has more than `count`
    of them. Left-out tokens are zeroed on the way in and out, so they pass no gradient.
    """
    batch, like = projections[0].hidden.shape[:-1], projections[0].temperature
    if not math.prod(batch):
        return [jnp.zeros_like(like, jnp.result_type(jnp.float32, projections[0].hidden))] * results
    groups = groups_of(projections[0], where is not None, block_size)

    def grouped(x: Array) -> Array:
        return x.reshape(groups.token_groups, groups.tokens, *x.shape[len(batch) :])

    def run(projections: Sequence[Projection], per_token: PyTree, where: Array | None) -> Any:
        projections = [groups.of_projection(projection) for projection in projections]
        per_token = jax.tree.map(grouped, per_token)
        if where is None:
            return [x.reshape(batch) for x in score(groups, projections, per_token, None)]
        kept = grouped(where)
        counts = kept.sum(-1, dtype=jnp.int32)
        order = jnp.argsort(~kept, stable=True)
        places = jnp.argsort(order)

        def gathered(x: Array) -> Array:
            return _permuted(where_rows(~kept, 0, x), order)

        projections = [
            dataclasses.replace(
                x, hidden=gathered(x.hidden), temperature=_permuted(x.temperature, order)
            )
            for x in projections
        ]
        found = score(groups, projections, jax.tree.map(gathered, per_token), counts.max())
        return [jnp.where(kept, _permuted(x, places), 0).reshape(batch) for x in found]

    arguments = varying_together((projections, per_token, where))
    return partitioned_by_xla(run, *arguments, out_specs=[spec_of(like)] * results)


@jax.vmap
def _permuted(x: Array, order: Array) -> Array:
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")
