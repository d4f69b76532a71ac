"""A loss's gradient, taken while each chunk's logits are at hand."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from policysample._core.arrays import where_rows
from policysample._core.sharding import spec_of
from policysample._core.types import Array, PyTree
from policysample._kernels.linear_score import formulas, tiles
from policysample._kernels.linear_score.groups import Logits
from policysample._kernels.linear_score.layer import Layer
from policysample._kernels.linear_score.sums import TileSums, running_sums
from policysample._kernels.linear_score.tiles import Gradients
from policysample._kernels.linear_score.tiling import Span, TileSizes, Tiling

Result = tuple[list[Array], Gradients]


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
    def on_mesh_of(cls, layer: Layer, *arrays: PyTree) -> "Term":
        """One that is yet to be traced, for these arguments."""
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((layer, arrays)))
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
        """The derivatives by the two scores, which lead the arrays `[G, t, ...]`.

        With `is_kept`, the other tokens pass no cotangent to the constants.
        """

        def loss(arrays: Sequence[Array], is_kept: Array | None) -> Array:
            own = constants if is_kept is None else detached_unless(is_kept, constants)
            return jax.core.eval_jaxpr(self.jaxpr, own, *arrays)[0]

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
    sizes: TileSizes,
    tile_sums: TileSums,
    logits: Logits,
    tokens: Array,
    is_kept: Array,
    data: Sequence[Array],
    constants: Sequence[Array],
    *,
    term: Term,
    wanted: Collection[str],
) -> Result:
    """A kept token that is invalid or out of range makes the gradients NaN."""

    def score(part: Logits, per_token: Any, constants: Any) -> tuple[Array, tiles.Cotangent]:
        tokens, is_kept, data = per_token
        sums = running_sums(sizes, tile_sums, part, tokens, n=0)
        log_prob, divergence = sums.scores(part)
        arrays = log_prob, -divergence, *data
        inputs = [where_rows(~is_kept, jnp.ones((), x.dtype), x) for x in arrays]
        d_log_prob, d_entropy = _term_gradient(term, constants, inputs, is_kept)
        cotangents = jnp.where(is_kept, d_log_prob, 0), jnp.where(is_kept, -d_entropy, 0)
        forces_nan = is_kept & (sums.invalid | (tokens < 0) | (tokens >= part.layers[0].classes))
        scores = jnp.stack([log_prob, 0 - divergence], -1)
        return scores, formulas.from_scores(tokens, sums, cotangents, forces_nan)

    def walk(logits: Logits, tiling: Tiling, per_token: PyTree, constants: PyTree) -> Result:
        def add_chunk(chunk: Span, carry: Any) -> Any:
            part, own = logits.of_chunk(chunk), tiling._replace(tokens=chunk.size)
            part = dataclasses.replace(part, products=tiles.all_products(part, own), tiling=own)
            arrays = jax.tree.map(lambda x: chunk.read(x, 1), per_token)
            scores, cotangent = score(part, arrays, constants)
            part, cotangent = part.unshared(), cotangent.only_new(chunk)

            def add_block(block: Span, sums: list[Gradients]) -> list[Gradients]:
                tile = part.of_block(block)
                return tiles.add_terms(sums, tile, block, cotangent, chunk, is_whole=True)

            return chunk.write(carry[0], scores, 1), tiling.over_blocks(add_block, carry[1])

        (layer,) = logits.layers
        zeros = jnp.zeros_like(layer.temperature, layer.dtype, (*logits.groups[:2], 2))
        carry = zeros, [tiles.zero_sums(logits.groups, layer, wanted)]
        scores, (sums,) = tiling.over_chunks(logits.count, add_chunk, carry)
        return list(jnp.unstack(scores, axis=-1)), tiles.sum_groups(layer, sums)

    return logits.tiled(walk, (tokens, is_kept, data), constants, sizes=sizes, keeps_chunk=True)
