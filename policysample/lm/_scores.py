"""The logits and the scores of a language model, from its hidden states."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import indices_along, where_rows
from policysample._core.autodiff import (
    nan_if_used,
    perturbed_fields,
    values_of,
    with_transpose,
)
from policysample._core.checks import check, unchecked
from policysample._core.errors import public, value_error
from policysample._core.sharding import rows_are_split, with_whole_rows
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linear_score import backward, linear_gradient, linear_score
from policysample._kernels.linear_score.forward import Stats, greedy_classes
from policysample._kernels.linear_score.layer import Layer, Logits, for_kept_tokens
from policysample._kernels.linear_score.products import (
    capped,
    finite_rows,
    scaled,
    stored_if_small,
    ungrouped_products,
)
from policysample._kernels.linear_score.support import products_at
from policysample._kernels.select import top_k
from policysample._kernels.xla.bitmask import contains
from policysample._kernels.xla.indexing import take_classes
from policysample._kernels.xla.rows import row_nanmax
from policysample.heads import categorical
from policysample.lm._arguments import (
    Adapter,
    Precision,
    as_block_size,
    as_layer,
    as_scored,
    as_where,
    refuse_split_weights,
    with_checked_options,
    with_support,
)
from policysample.logits import Bitmask
from policysample.ops import argmax, log_softmax


@public
def logits(
    hidden: ArrayLike,
    weights: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    adapter: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_axis: int = 0,
    precision: Precision = None,
) -> Array:
    """The logits that the scorers use, for decoding, so that sampler and trainer agree.

    Returns:
        The logits, `[..., V]`, in float32 or wider. A row whose hidden state is not finite is NaN,
        and adds nothing to any gradient unless the loss uses it.

    Examples:
        >>> print(ps.lm.logits([1.0, 2.0], [[1.0, 0.0], [1.0, 1.0]], temperature=0.5))
        [2. 6.]
    """
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    return _logits(layer)


@public
def log_prob(
    hidden: ArrayLike,
    weights: ArrayLike,
    tokens: ArrayLike,
    *,
    where: ArrayLike | None = None,
    support: ArrayLike | Bitmask | None = None,
    bias: ArrayLike | None = None,
    adapter: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_axis: int = 0,
    precision: Precision = None,
    block_size: int | None = None,
) -> Array:
    """The log-probability of each token, with no large `[tokens, V]` array in either pass.

    Returns:
        The log-probabilities, `[...]`, in float32 or wider. A token that `bias` masks gives `-inf`,
        and one out of range or outside its `support` gives NaN. Both have a zero gradient.

    Examples:
        >>> hidden, weights = jnp.ones((2, 8)), jnp.zeros((100, 8))
        >>> tokens = jnp.array([7, -100])
        >>> print(jnp.exp(ps.lm.log_prob(hidden, weights, tokens, where=tokens >= 0)).round(2))
        [0.01 1.  ]
    """
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    return _scores(*as_scored(layer, tokens, where, support, block_size))[0]


@public
def log_prob_and_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    tokens: ArrayLike,
    *,
    where: ArrayLike | None = None,
    support: ArrayLike | Bitmask | None = None,
    bias: ArrayLike | None = None,
    adapter: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_axis: int = 0,
    precision: Precision = None,
    block_size: int | None = None,
) -> tuple[Array, Array]:
    """`log_prob`, and the entropy of each token's distribution, at almost no extra cost.

    Returns:
        The log-probabilities and the entropies in nats, each `[...]`, in float32 or wider.
    """
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    return _scores(*as_scored(layer, tokens, where, support, block_size))


@public
def top_log_probs(
    hidden: ArrayLike,
    weights: ArrayLike,
    n: int,
    *,
    where: ArrayLike | None = None,
    support: ArrayLike | Bitmask | None = None,
    bias: ArrayLike | None = None,
    adapter: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_axis: int = 0,
    precision: Precision = None,
    block_size: int | None = None,
) -> tuple[Array, Array]:
    """The `n` likeliest classes at each token, with no large `[tokens, V]` array in either pass.

    Args:
        n: how many classes to give; a static integer from 1 to `V`.

    Returns:
        The classes as int32 and their log-probabilities, each `[..., n]`, most likely first. The
        lower class wins a tie. Past the last legal class they are -1 and `-inf`.

    Examples:
        >>> print(ps.lm.top_log_probs([1.0], [[0.0], [2.0], [1.0]], 2)[0])
        [1 2]
    """
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    refuse_split_weights(layer, layer.hidden, "hidden")
    if (n := as_count("n", n, least=1)) > layer.classes:
        raise value_error(f"n must be at most the number of classes, {layer.classes}, got {n}")
    return _top(*with_support(layer, support), as_where(where, layer), n, as_block_size(block_size))


@jax.jit
def _logits(layer: Layer) -> Array:
    layer, (hidden, is_not_finite) = with_checked_options(layer), finite_rows(layer.hidden)
    check("hidden is infinite or NaN", lambda: is_not_finite)
    invalid = is_not_finite | jnp.isnan(layer.temperature)
    products = _products_with_nan_rows(layer.replace(hidden=hidden), invalid)
    bias = None if layer.bias is None else jnp.expand_dims(layer.bias, range(products.ndim - 1))
    if bias is not None and not rows_are_split(products):
        bias = with_whole_rows(bias)  # Its mesh axis may be the one that shards the batch.
    return _with_nan_gradient(_tempered(capped(products, bias, layer.soft_cap), layer), invalid)


@jax.custom_jvp
def _products_with_nan_rows(layer: Layer, rows: Array) -> Array:
    """NaN goes into `hidden`, which spares a pass over the logits. No derivative sees it."""
    return ungrouped_products(layer.replace(hidden=where_rows(rows, jnp.nan, layer.hidden)))


_products_with_nan_rows.defjvp(
    lambda x, dx: (_products_with_nan_rows(*x), jax.jvp(ungrouped_products, x[:1], dx[:1])[1])
)


@jax.custom_jvp
def _with_nan_gradient(x: Array, invalid: Array) -> Array:
    """An invalid row's gradient is NaN if the loss uses it, and otherwise zero."""
    return x


@_with_nan_gradient.defjvp
def _with_nan_gradient_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    def transposed(cotangent: Array) -> list[Array]:
        return [nan_if_used(cotangent, primals[1], row_nanmax(cotangent, of=jnp.abs) > 0)]

    return _with_nan_gradient(*primals), with_transpose(lambda x: [x], transposed, tangents[0])[0]


def _tempered(x: Array, layer: Layer) -> Array:
    """Divide each row by its temperature. 0 is greedy, and NaN counts as 1."""
    t = layer.temperature[..., None].astype(x.dtype)
    divided = scaled(x, 1 / jnp.where(is_positive(t), t, 1))
    if not layer.may_be_greedy:
        return divided
    greedy = jnp.where(indices_along(x, -1) == argmax(x)[..., None], jnp.zeros_like(x), -jnp.inf)
    return jnp.where((t >= 0) & ~is_positive(t) & jnp.isfinite(x), greedy, divided)


def invalid_tokens(layer: Layer, ids: Array | None, tokens: Array, where: Array | None) -> Array:
    """Flag the kept tokens that no sampler can have drawn: out of range, or outside the support."""
    kept = True if where is None else where
    out_of_range = ((tokens < 0) | (tokens >= layer.classes)) & kept
    problem = f"token {{}} is out of range for {layer.classes} classes; leave it out with where="
    check(problem, lambda: out_of_range, lambda: tokens)
    _check_ids(layer, ids, where)
    if ids is not None:
        outside = (ids != tokens[..., None]).all(-1) & kept
    elif layer.mask_words is not None:
        outside = ~contains(layer.mask_words, tokens) & kept
    else:
        return out_of_range
    problem = "token {} is outside its support; tokens and support must come from the same draws"
    check(problem, lambda: outside, lambda: tokens)
    return out_of_range | outside


def _check_ids(layer: Layer, ids: Array | None, where: Array | None) -> None:
    if ids is not None:
        beyond = ((ids < -1) | (ids >= layer.classes)).any(-1) & (True if where is None else where)
        check(f"support must lie in [-1, {layer.classes})", lambda: beyond)


@functools.partial(jax.jit, static_argnums=4)
def _scores(
    layer: Layer, ids: Array | None, tokens: Array, where: Array | None, block_size: int | None
) -> tuple[Array, Array]:
    layer, invalid = with_checked_options(layer, where), invalid_tokens(layer, ids, tokens, where)
    log_prob, entropy = for_kept_tokens(score, [layer], (ids, tokens), where, block_size, [(), ()])
    check("the logits hold NaN or +inf", lambda: jnp.isnan(entropy))
    return jnp.where(invalid, jnp.nan, log_prob), entropy


def score(logits: Logits, per_token: Any) -> tuple[Array, Array]:
    """The log-probabilities and the entropies of grouped tokens, from `(ids, tokens)`."""
    ids, tokens = per_token
    if ids is None:
        log_prob, divergence = log_prob_and_divergence(prepared(logits), tokens)
        return log_prob, 0 - divergence  # Negation would give an entropy of -0.
    ids, x = _at_ids(logits, ids)
    is_token = ids == tokens[..., None]
    with unchecked():
        log_prob, entropy = categorical.log_prob_and_entropy(x, is_token.argmax(-1))
    is_listed = is_token.any(-1) & (x > -jnp.inf).any(-1)
    return jnp.where(is_listed | jnp.isnan(log_prob), log_prob, -jnp.inf), entropy


def _at_ids(logits: Logits, ids: Array) -> tuple[Array, Array]:
    """The ids in ascending order, with -1 for any repeat, and their tempered logits."""
    (layer,), ids = logits.layers, jnp.sort(ids, stable=False)
    ids = jnp.where((ids == jnp.roll(ids, 1, -1)) & (indices_along(ids, -1) > 0), -1, ids)
    x = jnp.where(ids == -1, -jnp.inf, capped(products_at(logits, ids), None, layer.soft_cap))
    x = jnp.where((ids < -1) | (ids >= layer.classes), jnp.nan, x)
    # Shifted first, so that the division does not round a large common offset into each logit.
    largest = lax.stop_gradient(x).max(-1, keepdims=True)
    x = _tempered(x - jnp.where(jnp.isfinite(largest), largest, 0), layer)
    # Added, so that the NaN gradient of a row that is used reaches the products.
    return ids, x + jnp.where(jnp.isnan(layer.temperature), jnp.nan, 0)[..., None].astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _top(
    layer: Layer, ids: Array | None, where: Array | None, n: int, block_size: int | None
) -> tuple[Array, Array]:
    def top(logits: Logits, ids: Array | None) -> tuple[Array, Array]:
        if ids is None:
            return _top_of_all(prepared(logits), n)
        padding = [(0, 0), (0, 0), (0, max(n - ids.shape[-1], 0))]
        ids, x = _at_ids(logits, jnp.pad(ids, padding, constant_values=-1))
        with unchecked():
            log_probs, places = top_k(log_softmax(x), k=n)
        return jnp.where(log_probs > -jnp.inf, take_classes(ids, places), -1), log_probs

    _check_ids(layer, ids, where)
    layer = with_checked_options(layer, where)
    classes, log_probs = for_kept_tokens(top, [layer], ids, where, block_size, [(n,)] * 2)
    check("the logits hold NaN or +inf", lambda: jnp.isnan(log_probs).any(-1))
    return classes.astype(jnp.int32), log_probs


def prepared(logits: Logits) -> Logits:
    """Store small products, and leave a greedy token one legal class and a temperature of 1."""
    logits = stored_if_small(logits)

    def with_greedy_class(layer: Layer) -> Layer:
        t = layer.temperature
        is_greedy, none = (t >= 0) & ~is_positive(t), jnp.full_like(t, -1, jnp.int32)
        alone = lax.stop_gradient(dataclasses.replace(logits, layers=(layer,)))
        best = jnp.where(
            is_greedy, lax.cond(is_greedy.any(), greedy_classes, lambda _: none, alone), -1
        )
        return layer.replace(greedy_class=best, temperature=jnp.where(is_greedy, 1, t))

    return logits.map_layers(lambda x: with_greedy_class(x) if x.may_be_greedy else x)


def with_tiled_vjp(forward: Callable[..., Any], vjp: Callable[..., Any]) -> Callable[..., Any]:
    """A `custom_vjp` of `forward(logits, extra) -> (results, residuals)`.

    `vjp(residuals, extra, cotangents)` returns the logits' `Cotangent`, and that of `extra`.
    """

    def fwd(*arguments: Any) -> tuple[Any, Any]:
        logits, extra = values_of(arguments)
        results, residuals = forward(logits, extra)
        return results, (list(map(perturbed_fields, arguments[0].layers)), logits, residuals, extra)

    def bwd(saved: Any, cotangents: Any) -> tuple[Logits, Any]:
        wanted, logits, residuals, extra = saved
        cotangent, d_extra = vjp(residuals, extra, cotangents)
        gradients = linear_gradient(logits, cotangent, wanted=wanted)
        return backward.as_cotangent(logits, gradients), d_extra

    f = jax.custom_vjp(lambda logits, extra: forward(logits, extra)[0])
    f.defvjp(fwd, bwd, symbolic_zeros=True)
    return f


def _scores_forward(logits: Logits, tokens: Array | None) -> tuple[tuple[Array, Array], Stats]:
    stats = linear_score(logits, tokens, n=0)
    return stats.scores(logits), stats


log_prob_and_divergence = with_tiled_vjp(
    _scores_forward, lambda *x: (backward.scores_cotangent(*x), None)
)


def _top_of_all(logits: Logits, n: int) -> tuple[Array, Array]:
    def forward(logits: Logits, _: None) -> tuple[Any, Stats]:
        stats = linear_score(logits, None, n=n)
        assert stats.top is not None
        classes = jnp.where(stats.invalid[..., None], -1, stats.top.classes)
        return (classes, stats.log_probs(logits, stats.top.logits)), stats

    def vjp(stats: Stats, _: None, cotangents: Any) -> tuple[backward.Cotangent, None]:
        return backward.top_cotangent(stats, cotangents[1]), None

    return with_tiled_vjp(forward, vjp)(logits, None)
