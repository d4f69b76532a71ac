"""`D` independent binary actions. The parameters are logits `[..., D]`, and actions are 0 or 1.

A `-inf` logit always gives 0 and a `+inf` logit always gives 1, so `ps.logits.mask` keeps an action
at 0. The other value then has log-probability `-inf`, and the entropy and gradients stay finite. A
NaN logit gives action -1, and makes its own gradient and its row's log-probability and entropy NaN.
"""

import jax
import jax.numpy as jnp

from policysample._core.arguments import (
    as_array,
    as_index,
    as_logits,
    as_real,
)
from policysample._core.arithmetic import negative_abs, non_negative
from policysample._core.arrays import broadcast_like, promote_and_broadcast, upcast, upcast_half
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.bernoulli_quantile import bernoulli_quantile
from policysample._kernels.xla.elementwise import elementwise
from policysample._kernels.xla.exp import (
    exp_and_clamped,
    exp_non_positive,
    log_sigmoids,
    short_log1p,
)
from policysample.heads._kit import DrawRequest, LogitsKit
from policysample.heads._traits import Traits
from policysample.logits import mask

__all__ = [
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]


def _as_action(name: str, action: ArrayLike) -> Array:
    values = as_array(name, action)
    if jnp.issubdtype(values.dtype, jnp.integer):
        return as_index(name, action)
    return values if values.dtype == jnp.bool_ else upcast_half(as_real(name, values))


_kit = LogitsKit(
    __name__,
    None,
    lambda logits, name: as_logits(name, logits),
    "the log-odds that each action is 1, `[..., D]`",
    as_action=_as_action,
    size_doc="the number of binary actions, `D`",
    action_doc="int32 actions, `[{}, D]`",
)
traits = Traits(reparameterized=False, mask=mask)


@_kit.sample
def sample(request: DrawRequest, logits: Array) -> Array:
    """Draw binary actions.

    Entry `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d` of
    float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.

    Examples:
        >>> print(ps.bernoulli.sample(jax.random.key(0), [-jnp.inf, jnp.inf]))
        [0 1]
    """
    return _sample(request, logits, False)[0]


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, logits: Array) -> tuple[Array, Array]:
    return _sample(request, logits, True)


@_kit.log_prob
@jax.jit
def log_prob(logits: Array, action: Array) -> Array:
    """The log-probability of each action, summed over its `D` entries.

    The entries are booleans or numbers. One that is neither 0 nor 1 gives NaN.
    """
    _check_logits(logits)
    valid = (action == 0) | (action == 1)
    check("an action is neither 0 nor 1", lambda: ~valid.all(-1))
    logits = broadcast_like(upcast(logits), action)
    log_odds = jnp.where(valid, jnp.where(action == 1, logits, -logits), jnp.nan)
    return elementwise(_log_sigmoid, log_odds).sum(-1)


@_kit.entropy
@jax.jit
def entropy(logits: Array) -> Array:
    def entropy(logits: Array) -> Array:
        odds, log_odds = exp_and_clamped(negative_abs(logits))  # Of the less likely value.
        return short_log1p(odds) - log_odds * odds / (1 + odds) + _zero_or_nan(logits)

    _check_logits(logits)
    return elementwise(entropy, logits).sum(-1)


@_kit.kl
@jax.jit
def kl(p: Array, q: Array) -> Array:
    """The KL divergence KL(p || q), in nats.

    It is `+inf`, with a zero gradient, exactly when `q` rules out a value that `p` allows.
    """

    def term(log_p: Array, log_q: Array) -> Array:
        probs, log_p = exp_and_clamped(log_p)
        return probs * (log_p - log_q)

    def both_terms(p: Array, q: Array) -> Array:
        return jnp.add(*map(term, log_sigmoids(p), log_sigmoids(q)))

    p, q = promote_and_broadcast(p, q)
    _check_logits(p)
    _check_logits(q)
    unsupported = (jnp.isinf(q) & (p != q)).any(-1)
    nan_rows = nan_safe(lambda p, q: _zero_or_nan(p) + _zero_or_nan(q), p, q).sum(-1)
    p, q = (jnp.where(jnp.isinf(q), 0, x) for x in (p, q))
    total = non_negative(elementwise(both_terms, p, q).sum(-1))
    return jnp.where(unsupported, jnp.inf, total) + nan_rows


@_kit.mode
def mode(logits: Array) -> Array:
    """The greedy action: 1 where the logit is positive, -1 where it is NaN, and otherwise 0."""
    logits = upcast(logits)
    _check_logits(logits)
    return jnp.where(jnp.isnan(logits), -1, (logits > 0).astype(jnp.int32))


@_kit.output_size
def output_size(size: int) -> int:
    """`size`: one logit for each binary action."""
    return size


@_kit.from_output
def from_output(flat: Array, size: int) -> Array:
    """Check the width of a network's output, which serves as the logits unchanged."""
    return flat


def _check_logits(logits: Array) -> None:
    check("logits hold NaN", lambda: jnp.isnan(logits).any(-1))


def _zero_or_nan(logits: Array) -> Array:
    """Zero, but NaN in value and in gradient at a NaN logit, which the formulas would hide."""
    return jnp.where(jnp.isnan(logits), logits, 0) ** 2


def _log_sigmoid(log_odds: Array) -> Array:
    """The log-probability of a value with these log-odds. An impossible one has no gradient."""
    of_larger = -short_log1p(exp_non_positive(negative_abs(log_odds)))
    log_prob = of_larger + jnp.where(log_odds > 0, 0, log_odds) + _zero_or_nan(log_odds)
    return jnp.where(log_odds == -jnp.inf, -jnp.inf, log_prob)


@jax.jit(static_argnums=2)
def _sample(request: DrawRequest, logits: Array, with_log_prob: bool) -> tuple[Array, Array | None]:
    def draw(logits: Array, uniforms: Array) -> tuple[Array, Array | None]:
        action = bernoulli_quantile(logits, uniforms)
        log_odds = jnp.where(action == 1, logits, -logits)
        return action, _log_sigmoid(log_odds) if with_log_prob else None

    _check_logits(logits)
    action, logs = elementwise(draw, logits, request.uniforms(logits.shape))
    return action, None if logs is None else logs.sum(-1)
