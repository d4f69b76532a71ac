"""A sum of token losses, whose gradient needs no second product for the logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from policysample._core.arguments import as_array, per_row
from policysample._core.arrays import broadcast_like, upcast_half, where_rows
from policysample._core.autodiff import perturbed_fields, values_of
from policysample._core.checks import check, unchecked
from policysample._core.errors import names_errors, type_error, user_code, value_error
from policysample._core.sharding import mappable
from policysample._core.types import Array, ArrayLike, PyTree, Shape
from policysample._kernels.linear_score import backward, linear_gradient, linear_loss, linear_score
from policysample._kernels.linear_score.fused import Term, detached_unless
from policysample._kernels.linear_score.layer import Layer, Logits, for_kept_tokens
from policysample.lm._arguments import Adapter, Precision, as_layer, as_scored, with_checked_options
from policysample.lm._scores import invalid_tokens, prepared, score
from policysample.logits import Bitmask

_Term = Callable[..., Array]


@names_errors
def fused_loss(
    term: _Term,
    hidden: ArrayLike,
    weights: ArrayLike,
    tokens: ArrayLike,
    *data: PyTree,
    where: ArrayLike | None = None,
    support: ArrayLike | Bitmask | None = None,
    bias: ArrayLike | None = None,
    adapter: Adapter | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_axis: int = 0,
    precision: Precision = None,
    block_size: int | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Sum a loss over tokens. Its gradient takes three products, or two for frozen weights.

    A scorer computes the logits again for its gradient. This knows the loss, and so need not.
    Floats in `data`, and whatever `term` closes over, get their gradients too.

    Args:
        term: the loss of one token, `term(log_prob, entropy, *data)`, as a scalar.
        *data: arrays with a value for each token, `[...]`, in which an axis of size 1 broadcasts.
            Any further axes belong to that value. They may be keys, or dicts or other pytrees of
            arrays. A weight among them gives any aggregation.

    Returns:
        `(total, (log_prob, entropy))`, for `jax.grad(..., has_aux=True)`. `total` sums `term` over
        the tokens that count. The scores are for logging: a gradient through them costs what a
        scorer's does.

    Examples:
        >>> def term(log_prob, entropy, weight):
        ...     return -weight * log_prob
        >>> hidden, weights = jnp.ones((2, 8)), jnp.zeros((4, 8))
        >>> total, _ = ps.lm.fused_loss(term, hidden, weights, [1, 3], [0.5, 0.5])
        >>> print(f"{jnp.exp(total):.2f}")
        4.00
    """
    if not callable(term):
        raise type_error(
            f"term must be a function of one token's scores, got {type(term).__name__}"
        )
    layer = as_layer(hidden, weights, bias, adapter, soft_cap, temperature, vocab_axis, precision)
    layer, ids, tokens, where, block_size = as_scored(layer, tokens, where, support, block_size)
    term, arrays = _with_flat_data(term, data, tokens.shape)
    untraced = Term.untraced(layer, tokens, arrays)

    # A new `jit` for each call, since what `term` closes over may have changed. Those arrays are on
    # the caller's mesh, so `_total` runs outside `mappable`.
    @jax.jit
    def loss(layer: Layer, ids: Any, tokens: Array, where: Any, data: Any) -> tuple[Array, Any]:
        data = list(map(upcast_half, data))
        fused = functools.partial(_fused, term, untraced, block_size)
        carrier, *scores = mappable(fused)(layer, ids, tokens, where, data)
        return carrier + _total(term, [*scores[2:], *data], where), (scores[0], scores[1])

    return loss(layer, ids, tokens, where, arrays)


def _with_flat_data(term: _Term, data: Sequence[Any], batch: Shape) -> tuple[_Term, list[Array]]:
    """`term` as a function of numeric arrays, and those arrays. A key becomes its words."""
    # A list or a plain tuple is an array, as everywhere in the library.
    leaves, structure = jax.tree.flatten_with_path(
        dict(enumerate(data)), lambda x: type(x) in (list, tuple)
    )
    arrays, key_impls = [], []
    for path, leaf in leaves:
        x = as_array(name := f"data{jax.tree_util.keystr(path)}", leaf)
        x = per_row(name, x, batch, x.shape[len(batch) :])
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        key_impls.append(jax.random.key_impl(x) if is_key else None)
        arrays.append(jax.random.key_data(x) if is_key else x)

    def flat_term(log_prob: Array, entropy: Array, *arrays: Array) -> Array:
        leaves = (
            x if impl is None else jax.random.wrap_key_data(x, impl=impl)
            for x, impl in zip(arrays, key_impls, strict=True)
        )
        return term(log_prob, entropy, *jax.tree.unflatten(structure, leaves).values())

    return flat_term, arrays


def _fused(
    f: _Term,
    untraced: Term,
    block_size: int | None,
    layer: Layer,
    ids: Array | None,
    tokens: Array,
    where: Array | None,
    data: Sequence[Array],
) -> list[Array]:
    """The results of `_scores_and_carrier`, in the batch's shape."""

    def grouped(logits: Logits, per_token: Any) -> Sequence[Array]:
        like = logits.layers[0].temperature.astype(logits.dtype)
        call = functools.partial(_call_term, f)
        with unchecked():
            term, constants = untraced.traced(call, like, like, *per_token[2])
        return _scores_and_carrier(term, prepared(logits), *per_token, constants)

    layer, invalid = with_checked_options(layer, where), invalid_tokens(layer, ids, tokens, where)
    if ids is None:
        per_token = jnp.where(invalid, -1, tokens), jnp.ones_like(tokens, bool), data
        results = for_kept_tokens(grouped, [layer], per_token, where, block_size, [None, *[()] * 4])
    else:  # A few rows of the weights cost little to read again.
        layer = layer.replace(temperature=jnp.where(invalid, jnp.nan, layer.temperature))
        scores = for_kept_tokens(score, [layer], (ids, tokens), where, block_size, [(), ()])
        # `term` would give a NaN row a NaN cotangent, which a scorer reads as unused. So those rows
        # reach the total through the carrier.
        is_nan = jnp.isnan(scores[1])
        for_term = [jnp.where(is_nan, jax.lax.stop_gradient(x), x) for x in scores]
        results = [jnp.where(is_nan, scores[1], 0).sum(), *scores, *for_term]
    carrier, log_prob, entropy, term_log_prob, term_entropy = results
    check("the logits hold NaN or +inf", lambda: jnp.isnan(entropy) & ~invalid)
    log_prob, term_log_prob = (jnp.where(invalid, jnp.nan, x) for x in (log_prob, term_log_prob))
    return [carrier, log_prob, entropy, term_log_prob, term_entropy]


def _call_term(term: _Term, *values: Array) -> Array:
    with user_code():
        results = term(*values)
    if isinstance(results, tuple | list | dict | None) or jnp.shape(results):
        got = f"shape {results.shape}" if hasattr(results, "shape") else type(results).__name__
        raise value_error(f"term must return one scalar for one token, got {got}")
    return jnp.asarray(results, values[0].dtype)


def _total(term: _Term, arrays: Sequence[Array], where: Array | None) -> Array:
    """The sum of the terms. A left-out token copies the first kept one, and gets a weight of 0.

    On its own values, its term could pass `0 * NaN` to whatever `term` closes over.
    """
    like, mapped = arrays[0], functools.partial(_call_term, term)
    for _ in range(like.ndim):
        mapped = jax.vmap(mapped)
    arrays = [broadcast_like(x, jnp.expand_dims(like, range(like.ndim, x.ndim))) for x in arrays]
    if where is None:
        return mapped(*arrays).sum()
    where, axes = broadcast_like(where, like), tuple(range(like.ndim))
    place = jnp.arange(like.size, dtype=jnp.int32).reshape(like.shape)
    is_first = where & (place == jnp.where(where, place, like.size).min(initial=like.size))

    def with_placeholders(x: Array) -> Array:
        first = where_rows(~is_first, jnp.zeros((), x.dtype), x).sum(axes, keepdims=True)
        first = jnp.where(where.any(), first.astype(x.dtype), jnp.ones((), x.dtype))
        return where_rows(~where, jax.lax.stop_gradient(first), x)

    # With no token to copy, the placeholders are arbitrary, so cut the closure's gradient off.
    arrays = list(map(with_placeholders, arrays))
    traced = jax.make_jaxpr(mapped)(*arrays)
    constants = detached_unless(where.any(), traced.consts)
    return jnp.where(where, jax.core.eval_jaxpr(traced.jaxpr, constants, *arrays)[0], 0).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores_and_carrier(
    term: Term, logits: Logits, tokens: Array, is_kept: Array, data: Any, constants: Any
) -> tuple[Array, ...]:
    """Returns `(carrier, log_prob, entropy, log_prob, entropy)`.

    `carrier` is a zero that has the total's gradient by the layer. The first pair of scores is for
    the caller. The second is for the total, and passes no gradient, which `carrier` already has.
    """
    log_prob, divergence = linear_score(logits, tokens, n=0).scores(logits)
    return _with_carrier(term, data, constants, log_prob, 0 - divergence)


def _with_carrier(term: Term, data: Any, constants: Any, log_prob: Array, entropy: Array) -> Any:
    # Make `carrier` depend on every batched input, or `vmap` treats it as unbatched and sums its
    # cotangents.
    inputs = log_prob, *term.gradient(constants, log_prob, entropy, *data)
    carrier = jax.lax.stop_gradient(sum(x[:, :0].sum() for x in inputs))
    return carrier, *[log_prob + carrier, entropy + carrier] * 2


def _forward(term: Term, *arguments: Any) -> tuple[tuple[Array, ...], Any]:
    wanted = perturbed_fields(arguments[0].layers[0])
    logits, tokens, _, data, constants = arrays = values_of(arguments)
    scores, gradients = linear_loss(*arrays, term=term, wanted=wanted)
    return _with_carrier(term, data, constants, *scores), (gradients, logits, tokens)


def _backward(_: Term, residuals: Any, cotangents: Sequence[Any]) -> tuple[Logits | None, ...]:
    (gradients, logits, tokens), (d_total, d_log_prob, d_entropy) = residuals, cotangents[:3]
    factor = 0.0 if isinstance(d_total, SymbolicZero) else d_total
    # A total that the loss leaves out adds nothing, whatever its gradient holds.
    gradients = {
        k: factor * jnp.where((factor != 0) | jnp.isfinite(x), x, 0) for k, x in gradients.items()
    }
    if not isinstance(d_log_prob, SymbolicZero) or not isinstance(d_entropy, SymbolicZero):
        d_divergence = d_entropy if isinstance(d_entropy, SymbolicZero) else -d_entropy
        stats = linear_score(logits, tokens, n=0)
        cotangent = backward.scores_cotangent(stats, tokens, (d_log_prob, d_divergence))
        (more,) = linear_gradient(logits, cotangent, wanted=[gradients.keys()])
        gradients = {name: x + more[name].astype(x.dtype) for name, x in gradients.items()}
    return backward.as_cotangent(logits, [gradients]), None, None, None, None


_scores_and_carrier.defvjp(_forward, _backward, symbolic_zeros=True)
