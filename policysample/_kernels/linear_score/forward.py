"""Reduce each token's logits to a few numbers, with a running maximum over the tiles.

Throughout, `z = (logits - max(logits)) / temperature`. With two models, the first is `p` and the
second is `q`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import is_positive
from policysample._core.arrays import broadcast_like
from policysample._core.types import Array, PyTree
from policysample._kernels.linear_score.layer import Logits
from policysample._kernels.linear_score.products import (
    Tile,
    capped,
    masked,
    scaled,
    tile_classes,
    tile_terms,
)
from policysample._kernels.linear_score.tiling import Span, Tiling, read_block, read_chunk, tiled
from policysample._kernels.score import BLOCK_WIDTH, block_stats
from policysample._kernels.score.blocks import joined
from policysample._kernels.select import top_k
from policysample._kernels.xla.exp import exp_and_clamped, exp_non_positive
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import row_max


class Top(NamedTuple):
    """The largest logits `[..., n]`, largest first, and their classes. The lower wins a tie."""

    logits: Array
    classes: Array

    @classmethod
    def empty(cls, n: int, dtype: Any) -> "Top":
        return cls(jnp.full(n, -jnp.inf, dtype), jnp.full(n, -1, jnp.int32))

    def with_tile(self, tile: Tile) -> "Top":
        (x,), n = tile.logits, self.logits.shape[-1]
        logits, places = top_k(x, k=min(n, x.shape[-1]))
        both = zip(self, (logits, tile.first_class[..., None] + places), strict=True)
        return Top(*(jnp.concatenate(pair, -1) for pair in both))._largest(n)

    def over_groups(self) -> "Top":
        """Merge `[..., S, n]` into `[..., n]`."""
        return Top(*(x.reshape(*x.shape[:-2], -1) for x in self))._largest(self.logits.shape[-1])

    def _largest(self, n: int) -> "Top":
        """Equal logits must already be in the order of their classes."""
        logits, places = top_k(self.logits, k=n)
        return Top(logits, jnp.where(logits == -jnp.inf, -1, take_classes(self.classes, places)))


class Stats(NamedTuple):
    """What every score is computed from, for each token.

    Attributes:
        maxima: each model's largest logit.
        totals: each model's `sum(exp(z))`.
        moment: `sum(exp(z_p) * (z_p - z_q))`, without `z_q` if there is one model.
        token_logit: the logit of the token's own class under `p`.
        unsupported: how many classes `p` allows and `q` masks.
    """

    maxima: Sequence[Array]
    totals: Sequence[Array]
    moment: Array
    token_logit: Array
    unsupported: Array
    top: Top | None = None

    def rescaled(self, maxima: Sequence[Array], scales: Sequence[Array]) -> "Stats":
        """The same sums, with `z` measured from larger maxima."""
        shifts = _shifted(self.maxima, maxima, scales)
        factors = list(map(exp_non_positive, shifts))
        moment = self.moment + log_ratio(shifts) * self.totals[0]
        # The moment may have overflowed, over classes that a huge finite bias masks.
        moment = factors[0] * jnp.where(factors[0] > 0, moment, 0)
        totals = list(map(jnp.multiply, factors, self.totals))
        return self._replace(maxima=maxima, totals=totals, moment=moment)

    @property
    def invalid(self) -> Array:
        """Tokens whose logits hold NaN or +inf, or whose temperature is NaN."""
        return ~functools.reduce(jnp.logical_and, [x < jnp.inf for x in self.maxima])

    @property
    def is_usable(self) -> Array:
        """Tokens that are valid, and have a legal class."""
        return functools.reduce(jnp.logical_and, map(jnp.isfinite, self.maxima))

    @property
    def safe_totals(self) -> list[Array]:
        """The totals, with 1 for a token that is not usable."""
        return [jnp.where(self.is_usable, total, 1) for total in self.totals]

    def log_probs(self, logits: Logits, x: Array) -> Array:
        """Normalize some logits `[..., n]` of `p`."""
        per_token = self.maxima[0], self.safe_totals[0], logits.scales[0], self.invalid
        largest, total, scale, invalid = (y[..., None] for y in per_token)
        z = scaled(jnp.where(x > -jnp.inf, x - largest, -jnp.inf), scale)
        return jnp.where(invalid, jnp.nan, z - jnp.log(total))

    def scores(self, logits: Logits) -> tuple[Array, Array]:
        """The token's log-probability, and KL(p || q) or, for one model, minus the entropy."""
        totals = self.safe_totals
        divergence = self.moment / totals[0] - jnp.log(functools.reduce(jnp.divide, totals))
        divergence = jnp.where(self.unsupported > 0, jnp.inf, divergence)
        log_prob = self.log_probs(logits, self.token_logit[..., None])[..., 0]
        return log_prob, jnp.where(self.invalid, jnp.nan, divergence)


def _shifted(
    logits: Sequence[Array], maxima: Sequence[Array], scales: Sequence[Array]
) -> list[Array]:
    return [scaled(x - y, scale) for x, y, scale in zip(logits, maxima, scales, strict=True)]


def log_ratio(z: Sequence[Array]) -> Array:
    """`z_p - z_q`, or `z_p` for one model. It is finite where `exp(z_p)` is zero."""
    weights, z_p = exp_and_clamped(z[0])
    return z_p if len(z) == 1 else z_p - jnp.where((weights > 0) & (z[1] > -jnp.inf), z[1], 0)


def _fold(
    step: Callable[..., Any],
    initial: PyTree,
    logits: Logits,
    tiling: Tiling,
    per_token: PyTree = (),
) -> Any:
    """Fold `state = step(state, tile, per_token)` over the tiles, from one token's initial state.

    Each group of classes has a state of its own, so the results are `[G, T, S, ...]`.
    """
    groups = logits.groups
    like = broadcast_like(groups.first_classes[None, None], logits.layers[0].temperature[..., None])
    per_token = jax.tree.map(lambda x: broadcast_like(x[..., None], like), per_token)

    def add_block(block: Span, state: Any) -> Any:
        block_logits = read_block(logits, block)

        def add_tile(chunk: Span, state: Any) -> Any:
            part, classes = read_chunk(block_logits, chunk), tile_classes(groups, block)
            values = [masked(capped(*tile_terms(part, x, block)), x, *classes) for x in part.layers]
            old, arguments = jax.tree.map(lambda x: chunk.read(x, 1), (state, per_token))
            new = step(old, Tile(values, *classes), arguments)
            return jax.tree.map(lambda x, y: chunk.write(x, y, 1), state, new)

        return tiling.over_chunks(logits.kept_tokens, add_tile, state)

    def for_each_token(x: Array) -> Array:
        return broadcast_like(x[None, None, None], jnp.expand_dims(like, range(3, 3 + x.ndim)))

    return tiling.over_blocks(add_block, jax.tree.map(for_each_token, initial))


def running_stats(
    add_sums: Callable[..., Stats], logits: Logits, tiling: Tiling, tokens: Array | None, *, n: int
) -> Stats:
    """`add_sums`, which is `one_read` or `two_reads`, adds a tile to the maxima and the sums."""

    def add_tile(stats: Stats, tile: Tile, per_token: Any) -> Stats:
        (scales, tokens), p = per_token, tile.logits[0]
        stats = add_sums(stats, tile.logits, scales)
        if tokens is not None:
            place = tokens - tile.first_class
            logit = take_classes(p, place[..., None])[..., 0]
            # Where tiles overlap, the later one has masked the class.
            is_here = (place >= 0) & (place < p.shape[-1]) & (logit > -jnp.inf)
            stats = stats._replace(token_logit=jnp.where(is_here, logit, stats.token_logit))
        return stats._replace(top=stats.top and stats.top.with_tile(tile))

    models, scales, zero = len(logits.layers), logits.scales, jnp.zeros((), logits.dtype)
    top = Top.empty(n, logits.dtype) if n else None
    empty = Stats([zero - jnp.inf] * models, [zero] * models, zero, zero - jnp.inf, zero, top)
    parts = _fold(add_tile, empty, logits, tiling, (scales, tokens))
    if logits.groups.class_groups == 1:
        stats = jax.tree.map(lambda x: x[:, :, 0], parts)
    else:
        stats = _over_groups(parts, scales)
    marked = (
        jnp.where(jnp.isnan(y), jnp.nan, x) for x, y in zip(stats.maxima, scales, strict=True)
    )
    return stats._replace(maxima=list(marked))


def _over_groups(parts: Stats, scales: Sequence[Array]) -> Stats:
    maxima = [lax.stop_gradient(row_max(x)) for x in parts.maxima]
    parts = parts.rescaled([x[..., None] for x in maxima], [x[..., None] for x in scales])
    totals, top = [x.sum(-1) for x in parts.totals], parts.top and parts.top.over_groups()
    moment, unsupported = parts.moment.sum(-1), parts.unsupported.sum(-1)
    return Stats(maxima, totals, moment, parts.token_logit.max(-1), unsupported, top)


def two_reads(stats: Stats, logits: Sequence[Array], scales: Sequence[Array]) -> Stats:
    """Read the tile for its maxima, and again for its sums."""

    def p_terms(*arrays: Array) -> tuple[Array, Array]:
        z = _shifted(arrays[:models], arrays[models:-models], arrays[-models:])
        weights = exp_non_positive(z[0])
        return weights, weights * log_ratio(z)

    def q_terms(p: Array, q: Array, largest: Array, scale: Array) -> tuple[Array, Array]:
        unsupported = (p > -jnp.inf) & (q == -jnp.inf)
        return exp_non_positive(scaled(q - largest, scale)), unsupported.astype(q.dtype)

    models, tile_maxima = len(logits), (row_max(lax.stop_gradient(x)) for x in logits)
    maxima = list(map(jnp.maximum, stats.maxima, tile_maxima))
    stats = stats.rescaled(maxima, scales)
    total, moment = sum_pair(p_terms, logits, *maxima, *scales)
    totals, unsupported = [stats.totals[0] + total], stats.unsupported
    if models == 2:
        total, count = sum_pair(q_terms, logits, maxima[1], scales[1])
        totals, unsupported = [*totals, stats.totals[1] + total], unsupported + count
    return stats._replace(totals=totals, moment=stats.moment + moment, unsupported=unsupported)


@jax.custom_jvp
def one_read(stats: Stats, logits: Sequence[Array], scales: Sequence[Array]) -> Stats:
    """Sum each block of the tile under its own maximum. Two models still take two reads."""
    if len(logits) == 2:
        return two_reads(stats, logits, scales)
    (x,), (scale,) = logits, scales
    width = min(BLOCK_WIDTH, 1 << (x.shape[-1] - 1).bit_length())
    tile = joined(block_stats(x, None, scale, width=width, with_entropy=True), scale[..., None])
    assert tile.moment is not None
    maxima = [jnp.maximum(stats.maxima[0], jnp.where(tile.has_nan, jnp.inf, tile.max))]
    new = stats._replace(maxima=[tile.max], totals=[tile.total], moment=tile.moment)
    old, new = (x.rescaled(maxima, scales) for x in (stats, new))
    return old._replace(totals=[old.totals[0] + new.totals[0]], moment=old.moment + new.moment)


one_read.defjvp(functools.partial(jax.jvp, two_reads))


@tiled
def greedy_classes(logits: Logits, tiling: Tiling) -> Array:
    """The class of each token's first largest logit."""
    top = _fold(
        lambda top, tile, _: top.with_tile(tile), Top.empty(1, logits.dtype), logits, tiling
    )
    return top.over_groups().classes[..., 0]


def against_mixture(z: Sequence[Array], normalizers: Sequence[Array], beta: Array) -> list[Any]:
    """`(p, log(p / m))` and `(q, log(q / m))`, for `m = beta * p + (1 - beta) * q`."""
    p, q = (exp_non_positive(x) * y for x, y in zip(z, normalizers, strict=True))
    m = beta * p + (1 - beta) * q

    def log_over_m(x: Array) -> Array:
        has_mass = is_positive(x) & is_positive(m)
        return jnp.log(jnp.where(has_mass, x, 1) / jnp.where(has_mass, m, 1))

    return [(x, log_over_m(x)) for x in (p, q)]


@tiled
def mixture_kls(logits: Logits, tiling: Tiling, stats: Stats, beta: Array) -> list[Array]:
    """KL(p || m) and KL(q || m), in a second walk over the tiles. An unusable token gets 0."""

    def terms(p: Array, q: Array, beta: Array, *per_model: Array) -> Any:
        maxima, scales, normalizers = per_model[:2], per_model[2:4], per_model[4:]
        pairs = against_mixture(_shifted((p, q), maxima, scales), normalizers, beta)
        return tuple(probs * logs for probs, logs in pairs)

    def add_tile(kls: Sequence[Array], tile: Tile, per_token: Any) -> list[Array]:
        return list(map(jnp.add, kls, sum_pair(terms, tile.logits, *per_token)))

    per_token = beta, *stats.maxima, *logits.scales, *(1 / x for x in stats.safe_totals)
    parts = _fold(add_tile, [jnp.zeros((), logits.dtype)] * 2, logits, tiling, per_token)
    return [jnp.where(stats.is_usable, x.sum(-1), 0) for x in parts]
