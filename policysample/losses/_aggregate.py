"""Reduce the terms of a batch of sequences to one loss."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_float, as_where
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import indices_along, promote_and_broadcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample.losses._sequences import (
    as_segments,
    check_choice,
    check_has_tokens,
    sequence_sums,
)


@public
def aggregate(
    terms: ArrayLike,
    where: ArrayLike | None,
    *,
    mode: str = "token_mean",
    normalizer: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """Average the terms of the tokens that count into one loss (a masked mean).

    | mode | sums | and divides by the number of |
    |---|---|---|
    | `"token_mean"` | all terms, as DAPO and CISPO do | tokens |
    | `"sequence_mean"` | each sequence's mean, as GRPO and GSPO do | sequences |
    | `"sequence_sum"` | each sequence's sum | sequences |

    A sequence in which no token counts is not counted either.

    Args:
        terms: the loss of each token, `[..., T]`.
        where: which tokens count, `[..., T]`; None for all. The others add nothing to the result
            and get a zero gradient, even if they hold NaN.
        mode: one of the three above; a static string.
        normalizer: a positive scalar to divide by, in place of that number. Dr. GRPO divides by
            the batch size times the longest allowed completion. With the whole batch's number, the
            losses of its microbatches sum to its loss. It may be traced, and gets no gradient.
        segment_ids: for packed rows, integers `[..., T]`. The tokens of a row that share an id,
            which may be 0, are a sequence.

    Returns:
        The loss, a scalar. It is 0 if no token counts, and otherwise NaN if `normalizer` is not
        positive.

    Examples:
        >>> terms, where = [[1, 1, 1], [5, jnp.nan, 0]], [[1, 1, 1], [1, 0, 0]]
        >>> print(ps.losses.aggregate(terms, where))
        2.0
        >>> print(ps.losses.aggregate(terms, where, mode="sequence_mean"))
        3.0
    """
    terms = as_float("terms", terms)
    check_has_tokens("terms", terms)
    check_choice("mode", mode, "token_mean", "sequence_mean", "sequence_sum")
    if normalizer is not None:
        normalizer = lax.stop_gradient(as_float("normalizer", normalizer))
        if normalizer.ndim:
            raise value_error(f"normalizer must be a scalar, got shape {normalizer.shape}")
    where = as_where(True if where is None else where, terms.shape)
    return _aggregate(mode, terms, where, normalizer, *as_segments(segment_ids, terms))


@functools.partial(jax.jit, static_argnums=0)
def _aggregate(
    mode: str, terms: Array, where: Array, normalizer: Array | None, segments: Array | None = None
) -> Array:
    terms, counted = promote_and_broadcast(terms, where)
    terms = jnp.where(counted != 0, terms, 0)
    if mode == "token_mean":
        total, count = terms.sum(-1).sum(), counted.sum(-1).sum()
    else:
        lengths = sequence_sums(counted, segments)
        total = (terms / jnp.maximum(lengths, 1) if mode == "sequence_mean" else terms).sum()
        is_first = True if segments is None else segments == indices_along(segments, -1)
        count = jnp.where(is_first, jnp.minimum(lengths, 1), 0).sum()
    if normalizer is None:
        return total / jnp.maximum(count, 1)
    total, divisor = promote_and_broadcast(total, normalizer)
    check("normalizer is not positive", lambda: (count > 0) & ~is_positive(divisor))
    return total / jnp.where(count > 0, jnp.where(is_positive(divisor), divisor, jnp.nan), 1)
