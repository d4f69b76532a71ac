"""The logits and the scores of a language model, from its hidden states."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_count
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import indices_along, where_rows
from policysample._core.autodiff import is_used, nan_if_used, with_transpose
from policysample._core.checks import check, unchecked
from policysample._core.errors import public, value_error
from policysample._core.sharding import rows_are_split, with_whole_rows
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linear_score.chosen import chosen_products
from policysample._kernels.linear_score.groups import Logits, for_kept_tokens
from policysample._kernels.linear_score.layer import Layer, capped
from policysample._kernels.linear_score.products import whole_products
from policysample._kernels.select import top_k
from policysample._kernels.xla.bitmask import contains
from policysample._kernels.xla.indexing import take_classes
from policysample.heads import categorical
from policysample.lm._arguments import (
    Adapter,
    Precision,
    as_block_size,
    as_layer,
    as_tokens,
    as_where,
    check_whole_layer,
    checked,
    finite_rows,
    with_support,
)
from policysample.lm._rules import best_log_probs, log_prob_and_divergence, with_greedy_tokens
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

    Args:
        hidden: the hidden states that predict the tokens, `[..., D]`.
        weights: the output matrix, `[V, D]`, or `[D, V]` with `vocab_axis=1`.
        bias: as in `log_prob`.
        adapter: as in `log_prob`.
        soft_cap: as in `log_prob`.
        temperature: as in `log_prob`.
        vocab_axis: as in `log_prob`.
        precision: as in `log_prob`.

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
    """The log-probability of each token, with no `[tokens, V]` array in either pass.

    Every floating-point argument is differentiable, and one that is not differentiated costs no
    gradient work.

    Args:
        hidden: the hidden states that predict the tokens, `[..., D]`.
        weights: the output matrix, `[V, D]`, or `[D, V]` with `vocab_axis=1`.
        tokens: integer classes, `[...]`.
        where: which tokens count, `[...]`. The others are skipped, and give 0 and no gradient
            whatever they hold.
        support: the classes to normalize over, as `Draw.support` has them: a `ps.logits.Bitmask`,
            or ids `[..., k]` in any order, padded with -1. Only those rows of `weights` are read.
        bias: added to the products, `[V]`. `-inf` masks a class.
        adapter: low-rank factors `(a, b)`, `[D, r]` and `[r, V]`, which add `(hidden @ a) @ b`.
        soft_cap: a positive scalar `c`, which turns each logit `x` into `c * tanh(x / c)`.
        temperature: the divisor, applied last; a scalar or `[...]`. 0 is greedy.
        vocab_axis: the axis of `weights` that holds the vocabulary.
        precision: JAX's precision for the matrix products. The default is the highest.
        block_size: how many classes to compute at a time. The default suits the backend.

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
    return scores(*as_scored(layer, tokens, where, support, block_size))[0]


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

    Args:
        hidden: the hidden states that predict the tokens, `[..., D]`.
        weights: the output matrix, `[V, D]`, or `[D, V]` with `vocab_axis=1`.
        tokens: integer classes, `[...]`.
        where: as in `log_prob`.
        support: as in `log_prob`.
        bias: as in `log_prob`.
        adapter: as in `log_prob`.
        soft_cap: as in `log_prob`.
        temperature: as in `log_prob`.
        vocab_axis: as in `log_prob`.
        precision: as in `log_prob`.
        block_size: as in `log_prob`.

    Returns:
        The log-probabilities and the entropies in nats, each `[...]`, in float32 or wider.
    """
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    return scores(*as_scored(layer, tokens, where, support, block_size))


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
    """The `n` likeliest classes at each token, with no `[tokens, V]` array in either pass.

    Args:
        hidden: the hidden states that predict the tokens, `[..., D]`.
        weights: the output matrix, `[V, D]`, or `[D, V]` with `vocab_axis=1`.
        n: how many classes to give; a static integer from 1 to `V`.
        where: as in `log_prob`.
        support: as in `log_prob`.
        bias: as in `log_prob`.
        adapter: as in `log_prob`.
        soft_cap: as in `log_prob`.
        temperature: as in `log_prob`.
        vocab_axis: as in `log_prob`.
        precision: as in `log_prob`.
        block_size: as in `log_prob`.

    Returns:
        The classes as int32 and their log-probabilities, each `[..., n]`, most likely first. The
        lower class wins a tie. Past the last legal class they are -1 and `-inf`.

    Examples:
        >>> print(ps.lm.top_log_probs([1.0], [[0.0], [2.0], [1.0]], 2)[0])
        [1 2]
    """
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    check_whole_layer(layer, layer.hidden, "hidden")
    if (n := as_count("n", n, least=1)) > layer.classes:
        raise value_error(f"n must be at most the number of classes, {layer.classes}, got {n}")
    return _top(*with_support(layer, support), as_where(where, layer), n, as_block_size(block_size))


def as_scored(
    layer: Layer, tokens: ArrayLike, where: ArrayLike | None, support: Any, block_size: int | None
) -> tuple[Layer, Array | None, Array, Array | None, int | None]:
    """The arguments of `scores`."""
    tokens, where = as_tokens(tokens, layer), as_where(where, layer)
    check_whole_layer(layer, tokens, "tokens")
    return *with_support(layer, support), tokens, where, as_block_size(block_size)


@jax.jit
def _logits(layer: Layer) -> Array:
    layer, (hidden, invalid) = checked(layer), finite_rows(layer.hidden)
    check("hidden is infinite or NaN", lambda: invalid)
    products = whole_products(dataclasses.replace(layer, hidden=hidden))
    bias = None if layer.bias is None else jnp.expand_dims(layer.bias, range(products.ndim - 1))
    if bias is not None and not rows_are_split(products):
        bias = with_whole_rows(bias)  # Its mesh axis may be the one that shards the batch.
    x = _tempered(capped(products, bias, layer.soft_cap), layer)
    return _marked(x, invalid | jnp.isnan(layer.temperature))


@jax.custom_jvp
def _marked(x: Array, invalid: Array) -> Array:
    """NaN in the invalid rows, whose gradient is NaN if the loss uses them, and else zero."""
    return where_rows(invalid, jnp.nan, x)


@_marked.defjvp
def _marked_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    def backward(cotangent: Array) -> list[Array]:
        return [nan_if_used(cotangent, primals[1], is_used(cotangent).any(-1))]

    return _marked(*primals), with_transpose(lambda x: [x], backward, tangents[0])[0]


def _tempered(x: Array, layer: Layer) -> Array:
    """Rows over their temperatures, where one that is NaN counts as 1."""
    finite, t = jnp.isfinite(x), layer.temperature[..., None].astype(x.dtype)
    divided = jnp.where(finite, x, 0) / jnp.where(is_positive(t), t, 1)
    if layer.may_be_greedy:
        is_best = indices_along(x, -1) == argmax(x)[..., None]
        divided = jnp.where(
            is_positive(t) | jnp.isnan(t), divided, jnp.where(is_best, jnp.zeros_like(x), -jnp.inf)
        )
    return jnp.where(finite, divided, x)


def invalid_tokens(layer: Layer, ids: Array | None, tokens: Array, where: Array | None) -> Array:
    """Flag the kept tokens that no sampler can have drawn: out of range, or outside the support."""
    kept = True if where is None else where
    out_of_range = ((tokens < 0) | (tokens >= layer.classes)) & kept
    problem = f"token {{}} is out of range for {layer.classes} classes; leave it out with where="
    check(problem, lambda: out_of_range, lambda: tokens)
    _check_ids(layer, ids, where)
    if ids is not None:
        outside = (ids != tokens[..., None]).all(-1) & kept
    elif layer.words is not None:
        outside = ~contains(layer.words, tokens) & kept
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
def scores(
    layer: Layer, ids: Array | None, tokens: Array, where: Array | None, block_size: int | None
) -> tuple[Array, Array]:
    """The log-probabilities and the entropies."""
    layer, invalid = checked(layer, where), invalid_tokens(layer, ids, tokens, where)
    log_prob, entropy = for_kept_tokens(score, [layer], (ids, tokens), where, block_size, [(), ()])
    check("the logits hold NaN or +inf", lambda: jnp.isnan(entropy))
    return jnp.where(invalid, jnp.nan, log_prob), entropy


def score(logits: Logits, per_token: Any) -> tuple[Array, Array]:
    """The log-probabilities and the entropies of grouped tokens, from `(ids, tokens)`."""
    ids, tokens = per_token
    if ids is None:
        log_prob, divergence = log_prob_and_divergence(with_greedy_tokens(logits), tokens)
        return log_prob, 0 - divergence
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
    x = jnp.where(ids == -1, -jnp.inf, capped(chosen_products(logits, ids), None, layer.soft_cap))
    x = jnp.where((ids < -1) | (ids >= layer.classes), jnp.nan, x)
    # Shifted first, so that the division does not round a large common offset into each logit.
    largest = jax.lax.stop_gradient(x).max(-1, keepdims=True)
    x = _tempered(x - jnp.where(jnp.isfinite(largest), largest, 0), layer)
    # Added, so that the NaN gradient of a row that is used reaches the products.
    return ids, x + jnp.where(jnp.isnan(layer.temperature), jnp.nan, 0)[..., None].astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _top(
    layer: Layer, ids: Array | None, where: Array | None, n: int, block_size: int | None
) -> tuple[Array, Array]:
    def best(logits: Logits, ids: Array | None) -> tuple[Array, Array]:
        if ids is None:
            return best_log_probs(with_greedy_tokens(logits), n)
        padding = [(0, 0), (0, 0), (0, max(n - ids.shape[-1], 0))]
        ids, x = _at_ids(logits, jnp.pad(ids, padding, constant_values=-1))
        with unchecked():
            log_probs, places = top_k(log_softmax(x), k=n)
        return jnp.where(log_probs > -jnp.inf, take_classes(ids, places), -1), log_probs

    _check_ids(layer, ids, where)
    classes, log_probs = for_kept_tokens(
        best, [checked(layer, where)], ids, where, block_size, [(n,)] * 2
    )
    check("the logits hold NaN or +inf", lambda: jnp.isnan(log_probs).any(-1))
    return classes.astype(jnp.int32), log_probs
