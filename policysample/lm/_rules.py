"""Log-probability, entropy and KL over the whole vocabulary, a tile of logits at a time.

For each model, with `z = (logits - max(logits)) / temperature` and `total = sum(exp(z))`:

    log_prob = z_p[token] - log(total_p)
    mean = sum(exp(z_p) * (z_p - z_q)) / total_p
    divergence = mean - log(total_p) + log(total_q)

With a second model `q` that is KL(p || q). Without its terms it is minus the entropy of `p`.
The forward pass keeps running sums, and the backward pass computes each tile again.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample._core.autodiff import is_used, nan_if_used, perturbed_fields, values_of
from policysample._core.broadcasting import broadcast_like
from policysample._core.types import Array
from policysample._kernels.exp import exp_and_clamped
from policysample._kernels.projection import Span, Tiling
from policysample._kernels.row_sums import sum_pair
from policysample._kernels.rows import as_columns, row_max
from policysample.lm._gradients import Tile, bias_in, pull_back_tiles
from policysample.lm._groups import Groups
from policysample.lm._projection import Projection, capped, scaled


class _Sums(NamedTuple):
    """Each model's largest logit and total, the sum in `mean`, and the token's own logit."""

    maxima: Sequence[Array]
    totals: Sequence[Array]
    moment: Array
    chosen: Array

    def rescaled(self, maxima: Sequence[Array], scales: Sequence[Array]) -> "_Sums":
        """The same sums, measured from larger maxima."""
        shifts = [scaled(x - y, s) for x, y, s in zip(self.maxima, maxima, scales, strict=True)]
        factors = [exp_and_clamped(shift)[0] for shift in shifts]
        moment = self.moment + _log_ratio(shifts) * self.totals[0]
        # Over classes that a huge finite bias masks, it may have overflowed.
        moment = factors[0] * jnp.where(factors[0] > 0, moment, 0)
        totals = [factor * total for factor, total in zip(factors, self.totals, strict=True)]
        return _Sums(maxima, totals, moment, self.chosen)

    @property
    def invalid(self) -> Array:
        """Tokens whose logits hold NaN or +inf."""
        return ~functools.reduce(jnp.logical_and, [x < jnp.inf for x in self.maxima])

    @property
    def is_usable(self) -> Array:
        """Tokens that are neither invalid nor without a legal class."""
        return functools.reduce(jnp.logical_and, map(jnp.isfinite, self.maxima))


def _log_ratio(shifted: Sequence[Array]) -> Array:
    """`z_p - z_q`, made finite where `exp(z_p)` is zero."""
    weights, of_p = exp_and_clamped(shifted[0])
    if len(shifted) == 1:
        return of_p
    return of_p - jnp.where((weights > 0) & (shifted[1] > -jnp.inf), shifted[1], 0)


def _weight_and_moment(*logits_maxima_scales: Array) -> tuple[Array, Array]:
    models = len(logits_maxima_scales) // 3
    triples = (logits_maxima_scales[i::models] for i in range(models))
    shifted = [scaled(x - largest, scale) for x, largest, scale in triples]
    weights = exp_and_clamped(shifted[0])[0]
    return weights, weights * _log_ratio(shifted)


def _sums(
    groups: Groups,
    tiling: Tiling,
    models: Sequence[Projection],
    tokens: Array,
    count: Array | None,
) -> _Sums:
    dtype = jnp.result_type(jnp.float32, *(x for m in models for x in (m.hidden, m.weights)))
    # These are `[G, T, S]`, since each group of classes has sums of its own until the end.
    places = tokens[..., None] - groups.first_classes[None, None]
    scales = [broadcast_like(1 / m.temperature[..., None], places).astype(dtype) for m in models]

    def add_block(block: Span, sums: _Sums) -> _Sums:
        weights = [groups.weights_in(block, m.weights) for m in models]
        biases = [bias_in(groups, block, m) for m in models]

        def add_tile(chunk: Span, sums: _Sums) -> _Sums:
            old, own_scales, place = jax.tree.map(
                lambda x: chunk.read(x, 1), (sums, scales, places)
            )
            logits = [
                capped(groups.products(chunk.read(m.hidden, 1), w).astype(dtype), bias, m.soft_cap)
                for m, w, bias in zip(models, weights, biases, strict=True)
            ]
            new = _with_tile(old, logits, own_scales, place - block.start.astype(jnp.int32))
            return jax.tree.map(lambda x, part: chunk.write(x, part, 1), sums, new)

        return tiling.over_chunks(count, add_tile, sums)

    zeros = jnp.zeros_like(scales[0])
    empty = _Sums([zeros - jnp.inf] * len(models), [zeros] * len(models), zeros, zeros - jnp.inf)
    sums = tiling.over_blocks(add_block, empty)
    maxima = [jax.lax.stop_gradient(row_max(x)) for x in sums.maxima]
    sums = sums.rescaled([x[..., None] for x in maxima], scales)
    totals = [total.sum(-1) for total in sums.totals]
    return _Sums(maxima, totals, sums.moment.sum(-1), sums.chosen.max(-1))


def _with_tile(
    sums: _Sums, logits: Sequence[Array], scales: Sequence[Array], place: Array
) -> _Sums:
    """The sums, with rows of logits added. `place` is each token's column, if it has one."""
    found = (row_max(jax.lax.stop_gradient(x)) for x in logits)
    maxima = [jnp.maximum(x, y) for x, y in zip(sums.maxima, found, strict=True)]
    sums = sums.rescaled(maxima, scales)
    total, moment = sum_pair(_weight_and_moment, logits, *maxima, *scales)
    of_q = [sum_pair(_weight_and_moment, [x], maxima[1], scales[1])[0] for x in logits[1:]]
    totals = [x + y for x, y in zip(sums.totals, [total, *of_q], strict=True)]
    own = jnp.take_along_axis(logits[0], place[..., None], -1, mode="clip")[..., 0]
    # Where blocks overlap, the later one has masked the class.
    is_here = (place >= 0) & (place < logits[0].shape[-1]) & (own > -jnp.inf)
    return _Sums(maxima, totals, sums.moment + moment, jnp.where(is_here, own, sums.chosen))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def log_prob_and_divergence(
    groups: Groups, models: Sequence[Projection], tokens: Array, count: Array | None
) -> tuple[Array, Array]:
    """Both `[G, T]`, for one model or two. A token out of range has a log-probability of `-inf`."""
    return _results(models, groups.in_tiles(_sums, models, tokens, count))


def _results(models: Sequence[Projection], sums: _Sums) -> tuple[Array, Array]:
    invalid = sums.invalid | jnp.isnan(models[0].temperature)
    totals = [jnp.where(sums.is_usable, total, 1) for total in sums.totals]
    shifted = jnp.where(sums.chosen > -jnp.inf, sums.chosen - sums.maxima[0], -jnp.inf)
    log_prob = scaled(shifted, (1 / models[0].temperature).astype(shifted.dtype)) - jnp.log(
        totals[0]
    )
    divergence = sums.moment / totals[0] - jnp.log(functools.reduce(jnp.divide, totals))
    return jnp.where(invalid, jnp.nan, log_prob), jnp.where(invalid, jnp.nan, divergence)


def _forward(groups: Groups, *arguments: Any) -> tuple[tuple[Array, Array], Any]:
    wanted = [perturbed_fields(model) for model in arguments[0]]
    models, tokens, count = values_of(arguments)
    sums = groups.in_tiles(_sums, models, tokens, count)
    return _results(models, sums), (wanted, models, tokens, count, sums)


def _backward(groups: Groups, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, None, None]:
    """d log_prob = onehot - p, d divergence = p (z_p - z_q - mean) for `p`, and q - p for `q`."""
    wanted, models, tokens, count, sums = saved
    is_zero = [isinstance(x, jax.custom_derivatives.SymbolicZero) for x in cotangents]
    hit, slope = (
        jnp.zeros_like(sums.moment) if no else x for x, no in zip(cotangents, is_zero, strict=True)
    )
    invalid = sums.invalid | jnp.isnan(models[0].temperature)
    spoiled = nan_if_used(jnp.zeros_like(hit), invalid, is_used(hit) | is_used(slope))
    usable = sums.is_usable & ~invalid
    hit, slope = jnp.where(usable & (sums.chosen > -jnp.inf), hit, 0), jnp.where(usable, slope, 0)
    shares = [1 / jnp.where(usable, total, 1) for total in sums.totals]
    mean = jnp.where(usable, sums.moment, 0) * shares[0]
    slopes = [slope * share + spoiled for share in shares]
    base = spoiled - (hit + slope * mean) * shares[0]
    maxima = [jnp.where(usable, x, 0) for x in sums.maxima]

    def of_tile(tile: Tile, per_token: Any) -> list[Array]:
        tokens, hit, base, slopes = jax.tree.map(lambda x: as_columns(x[..., None])[0], per_token)
        # The stand-in of an invalid token may pass its maximum.
        shifted = [jnp.where(z > 0, 0, z) for z in tile.shifted]
        weights = [exp_and_clamped(z)[0] for z in shifted]
        to_p = weights[0] * (base if is_zero[1] else base + slopes[0] * _log_ratio(shifted))
        if not is_zero[0]:
            to_p += jnp.where(tile.class_ids == tokens, hit, 0)
        return [to_p, *(slopes[1] * w - slopes[0] * weights[0] for w in weights[1:])]

    per_token = tokens, hit, base, slopes
    pull_back = functools.partial(pull_back_tiles, of_tile, wanted)
    return groups.in_tiles(pull_back, models, maxima, invalid, per_token, count), None, None


log_prob_and_divergence.defvjp(_forward, _backward, symbolic_zeros=True)
