"""Find where `top_p` cuts a row, without sorting it.

Both paths sum the mass that is dropped, not the mass that is kept: for the usual `p`, near 1, it
is the smaller sum and so the more exact.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._numerics import computed_once, pairwise, widen
from policysample._row_sums import sum_pair
from policysample._softmax import largest_number, weight
from policysample._types import Array

# Up to this many classes, comparing every pair takes less work than the search.
_FEW_CLASSES = 32
# No weight passes 1, whose bits these are. They have 19 ternary digits.
_ONE = 0x3F800000
_PLACES = 3 ** np.arange(18, -1, -1, dtype=np.int32)


def smallest_in_nucleus(logits: Array, p: Array) -> Array:
    """The smallest logit to keep, `[..., 1]`, for `p` as `[..., 1]`."""
    top = computed_once(largest_number(logits))
    weights = computed_once(weight(logits, top))
    allowance = (1 - p).astype(weights.dtype) * weights.sum(-1, keepdims=True)
    few = logits.shape[-1] <= _FEW_CLASSES
    ranks = _mass_up_to_each(logits, weights) if few else weights
    cut = allowance if few else _lightest_kept(weights, allowance[..., 0])[..., None]

    def negated_if_kept(logits: Array, ranks: Array) -> Array:
        return -jnp.where(ranks > cut if few else ranks >= cut, widen(logits), top)

    # Cutting at a logit keeps the order exact where rounding has swapped two weights.
    return -largest_number(logits, ranks, of=negated_if_kept)


def _mass_up_to_each(logits: Array, weights: Array) -> Array:
    columns = [np.s_[..., k : k + 1] for k in range(logits.shape[-1])]
    return pairwise(lax.add, [jnp.where(logits[k] <= logits, weights[k], 0) for k in columns])


def _lightest_kept(weights: Array, allowance: Array) -> Array:
    """The largest number such that the weights below it sum to `allowance` or less.

    Positive floats are ordered as their bits are. Each pass over the weights settles one ternary
    digit of those bits, since it yields two sums.
    """

    def settle(bits: Array, place: Array) -> tuple[Array, None]:
        low, high = (jnp.minimum(bits + digit * place, _ONE) for digit in (1, 2))
        cuts = (lax.bitcast_convert_type(candidate, weights.dtype) for candidate in (low, high))
        below_low, below_high = sum_pair(_below_each, [weights], *cuts)
        bits = jnp.where(below_low <= allowance, low, bits)
        return jnp.where(below_high <= allowance, high, bits), None

    bits, _ = lax.scan(settle, jnp.zeros_like(allowance, jnp.int32), jnp.asarray(_PLACES))
    return lax.bitcast_convert_type(bits, weights.dtype)


def _below_each(weights: Array, low: Array, high: Array) -> tuple[Array, Array]:
    return jnp.where(weights < low, weights, 0), jnp.where(weights < high, weights, 0)
