"""A loss and its gradient in one walk, which stores the products of one chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from policysample._core.arrays import where_rows
from policysample._core.sharding import spec_of
from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import barrier, by_backend
from policysample._kernels.linear_score import backward
from policysample._kernels.linear_score.backward import Cotangent, Gradients
from policysample._kernels.linear_score.forward import Stats
from policysample._kernels.linear_score.layer import CLASS_FIELDS, Layer, Logits
from policysample._kernels.linear_score.products import all_products
from policysample._kernels.linear_score.tiling import (
    Span,
    Tiling,
    part_size,
    read_block,
    read_chunk,
)

# Each chunk reads all the weights, so wide weights want long chunks. At this ratio, a chunk's
# logits take under half the memory that the weights do in float32.
_TOKENS_PER_WIDTH = 0.45


class ChunkSizes(NamedTuple):
    """The bounds on a chunk's tokens, and the most logits in a tile of it."""

    shortest: int
    longest: int
    tile: int

    def tiling(self, logits: Logits) -> Tiling:
        tokens = int(_TOKENS_PER_WIDTH * logits.layers[0].hidden.shape[-1])
        chunk = part_size(logits.groups.tokens, min(max(tokens, self.shortest), self.longest))
        return Tiling.of(logits, chunk, self.tile // chunk)


@dataclasses.dataclass(frozen=True)
class Term:
    """One token's loss as a jaxpr. It runs on the caller's mesh, while XLA partitions the tiles.

    Attributes:
        mesh: the caller's mesh, if that has explicit axes.
        axes: those that shard the batch, and so the groups of tokens.
    """

    mesh: AbstractMesh | None
    axes: tuple[str, ...]
    jaxpr: Any = None

    @classmethod
    def untraced(cls, layer: Layer, *arrays: PyTree) -> "Term":
        """Note the mesh of the caller's arguments."""
        meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((layer, arrays))]
        mesh = next(
            (x for x in (jax.sharding.get_abstract_mesh(), *meshes) if x.explicit_axes), None
        )
        return cls(mesh, tuple(jax.tree.leaves(spec_of(layer.hidden)[:-1])))

    def traced(self, f: Callable[..., Array], *arrays: Array) -> tuple["Term", list[Array]]:
        """Trace `f` for one token of arrays `[G, T, ...]`. Returns `(term, constants)`.

        `jax.closure_convert` would leave traced integers in the closure.
        """
        examples = [jnp.zeros_like(x, shape=x.shape[2:]) for x in arrays]
        if self.mesh is None:
            closed = jax.make_jaxpr(f)(*examples)
        else:
            with jax.sharding.use_abstract_mesh(self.mesh):
                closed = jax.make_jaxpr(f)(*jax.reshard(examples, jax.P()))
        return dataclasses.replace(self, jaxpr=closed.jaxpr), closed.consts

    def gradient(
        self, constants: Sequence[Array], *arrays: Array, is_kept: Array | None = None
    ) -> tuple[Array, Array]:
        """The derivatives by the first two arrays `[G, t]`: the log-probability and the entropy.

        With `is_kept`, the other tokens pass no cotangent to the constants.
        """

        def loss(arrays: Sequence[Array], is_kept: Array | None) -> Array:
            closure = constants if is_kept is None else detached_unless(is_kept, constants)
            return jax.core.eval_jaxpr(self.jaxpr, closure, *arrays)[0]

        def one_token(arrays: Sequence[Array], is_kept: Array | None) -> tuple[Array, Array]:
            return jax.grad(lambda scores: loss([*scores, *arrays[2:]], is_kept))(arrays[:2])

        f = jax.vmap(jax.vmap(one_token))
        if self.mesh is None:
            return f(arrays, is_kept)
        with jax.sharding.use_abstract_mesh(self.mesh):
            gradient = f(*jax.reshard((arrays, is_kept), jax.P(self.axes or None)))
        inner = jax.sharding.get_abstract_mesh()
        return gradient if inner.empty else jax.reshard(gradient, jax.NamedSharding(inner, jax.P()))


def detached_unless(condition: Array, constants: Sequence[Any]) -> list[Any]:
    """The same constants, which get a cotangent of 0, and never NaN, unless `condition` holds."""
    return [
        jnp.where(condition, x, jax.lax.stop_gradient(x))
        if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
        else x
        for x in constants
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _term_gradient(term: Term, constants: Any, arrays: Any, is_kept: Array) -> tuple[Array, Array]:
    """Only a second derivative needs `is_kept`, which costs each token a copy of the constants."""
    return term.gradient(constants, *arrays)


@_term_gradient.defjvp
def _term_gradient_jvp(term: Term, primals: Any, tangents: Any) -> Any:
    def gradient(constants: Any, arrays: Any) -> tuple[Array, Array]:
        return term.gradient(constants, *arrays, is_kept=primals[2])

    return jax.jvp(gradient, primals[:2], tangents[:2])


def scores_and_gradients(
    running_stats: Callable[..., Stats],
    logits: Logits,
    tiling: Tiling,
    tokens: Array,
    is_kept: Array,
    data: Sequence[Array],
    constants: Sequence[Array],
    *,
    term: Term,
    wanted: Collection[str],
) -> tuple[list[Array], Gradients]:
    """A kept token that is invalid or out of range makes the gradients NaN."""
    (layer,), one_chunk = logits.layers, tiling._replace(tokens=tiling.chunk)

    def score(part: Logits, tokens: Array, is_kept: Array, data: Any) -> tuple[Array, Cotangent]:
        stats = running_stats(part, one_chunk, tokens, n=0)
        log_prob, divergence = stats.scores(part)
        arrays = log_prob, -divergence, *data
        inputs = [where_rows(~is_kept, jnp.ones((), x.dtype), x) for x in arrays]
        d_log_prob, d_entropy = _term_gradient(term, constants, inputs, is_kept)
        cotangents = jnp.where(is_kept, d_log_prob, 0), jnp.where(is_kept, -d_entropy, 0)
        forces_nan = is_kept & (stats.invalid | (tokens < 0) | (tokens >= layer.classes))
        scores = jnp.stack([log_prob, 0 - divergence], -1)
        return scores, backward.scores_cotangent(stats, tokens, cotangents, forces_nan)

    def add_chunk(chunk: Span, carry: tuple[Array, Gradients]) -> tuple[Array, Gradients]:
        part = read_chunk(logits, chunk)
        stored = part.map_layers(lambda x: x.replace(products=all_products(part, one_chunk)))
        per_token = jax.tree.map(lambda x: chunk.read(x, 1), (tokens, is_kept, data))
        scores, cotangent = score(stored, *per_token)
        stored, cotangent = stored.map_layers(_recomputed), cotangent.without_overlap(chunk)

        def add_block(block: Span, sums: Gradients) -> Gradients:
            (terms,) = backward.tile_gradients(
                read_block(stored, block), block, cotangent, [wanted]
            )
            others = {name: x for name, x in sums.items() if name not in CLASS_FIELDS}
            return backward.add_terms(others, terms, chunk) | {
                name: block.add(sums[name], terms[name], layer.class_axis(name) + 2)
                for name in CLASS_FIELDS
                if name in sums
            }

        return chunk.write(carry[0], scores, 1), tiling.over_blocks(add_block, carry[1])

    scores = jnp.zeros_like(layer.temperature, layer.dtype, (*logits.groups[:2], 2))
    sums = backward.zero_sums(logits.groups, layer, wanted)
    scores, sums = tiling.over_chunks(logits.kept_tokens, add_chunk, (scores, sums))
    return list(jnp.unstack(scores, axis=-1)), backward.sum_groups(layer, sums)


def _recomputed(layer: Layer) -> Layer:
    """Make a GPU apply the cap and the mask again for the gradient, and not store their results."""
    # Without a cap the products need no barrier, which would keep their gradient from reusing them.
    names = ["mask_words"] if layer.soft_cap is None else ["products", "mask_words"]
    return layer.map_fields(names, lambda _, x: by_backend(x, cpu=lambda x: x, gpu=barrier))
