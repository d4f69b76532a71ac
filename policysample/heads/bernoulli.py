"""`D` independent binary actions. The parameters are logits `[..., D]`, and actions are 0 or 1.

A `-inf` logit always gives 0 and a `+inf` logit always gives 1, so `ps.logits.mask` keeps an action
at 0. The other value then has log-probability `-inf`, and the entropy and gradients stay finite. A
NaN logit gives action -1, and makes its own gradient and its row's log-probability and entropy NaN.
"""

import jax
import jax.numpy as jnp

from policysample._core.arguments import (
    as_array,
    as_count,
    as_index,
    as_logits,
    as_real,
    check_ends_with,
    common_shape,
)
from policysample._core.arithmetic import negative_abs, non_negative
from policysample._core.broadcasting import broadcast_like, promote_and_broadcast
from policysample._core.checks import check
from policysample._core.dtypes import upcast, upcast_half
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample._kernels.bernoulli_quantile import bernoulli_quantile
from policysample._kernels.elementwise import elementwise
from policysample._kernels.exp import exp_and_clamped, log_sigmoids
from policysample.heads._request import DrawRequest, as_output, as_request
from policysample.heads._traits import Traits
from policysample.logits import mask
from policysample.random import Key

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


@public
def sample(key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw binary actions.

    Entry `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d` of
    float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: the log-odds that each action is 1, `[..., D]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 actions, `[*shape, ..., D]`.

    Examples:
        >>> print(ps.bernoulli.sample(jax.random.key(0), [-jnp.inf, jnp.inf]))
        [0 1]
    """
    logits = as_logits("logits", logits)
    request = as_request(key, shape, offset, logits.shape)
    return _sample(request, logits, False)[0]


@public
def sample_and_log_prob(
    key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: the log-odds that each action is 1, `[..., D]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 actions, `[*shape, ..., D]`, and their log-probabilities, `[*shape, ...]`, in float32
        or wider.
    """
    logits = as_logits("logits", logits)
    return _sample(as_request(key, shape, offset, logits.shape), logits, True)


@public
def log_prob(logits: ArrayLike, action: ArrayLike) -> Array:
    """The log-probability of each action, summed over its `D` entries.

    Args:
        logits: the log-odds that each action is 1, `[..., D]`.
        action: booleans, or numbers that are 0 or 1, `[*samples, ..., D]`, with optional leading
            sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, in float32 or wider. An entry that is neither 0
        nor 1 gives NaN.
    """
    logits, values = as_logits("logits", logits), as_array("action", action)
    if jnp.issubdtype(values.dtype, jnp.integer):
        values = as_index("action", action)
    elif values.dtype != jnp.bool_:
        as_real("action", values)
    check_ends_with("action", values, logits.shape)
    return _log_prob(logits, upcast_half(values))


@public
def entropy(logits: ArrayLike) -> Array:
    """The entropy of each distribution, in nats.

    Args:
        logits: the log-odds that each action is 1, `[..., D]`.

    Returns:
        The entropies, `[...]`, in float32 or wider.
    """
    return _entropy(as_logits("logits", logits))


@public
def kl(p: ArrayLike, q: ArrayLike) -> Array:
    """The KL divergence KL(p || q), in nats.

    Args:
        p: the first distributions' logits, `[..., D]`.
        q: the second distributions' logits, `[..., D]`. The batch axes broadcast with those of `p`.

    Returns:
        The divergences, `[...]`, in float32 or wider. One is `+inf`, with a zero gradient, exactly
        when `q` rules out a value that `p` allows.
    """
    p, q = as_logits("p", p), as_logits("q", q)
    common_shape(p=p.shape, q=q.shape)
    return _kl(p, q)


@public
def mode(logits: ArrayLike) -> Array:
    """The greedy action: 1 where the logit is positive, and otherwise 0.

    Args:
        logits: the log-odds that each action is 1, `[..., D]`.

    Returns:
        int32 actions, `[..., D]`. A NaN logit gives -1.
    """
    logits = upcast(as_logits("logits", logits))
    _check_logits(logits)
    return jnp.where(jnp.isnan(logits), -1, (logits > 0).astype(jnp.int32))


@public
def output_size(size: int) -> int:
    """The number of network outputs that `from_output` takes.

    Args:
        size: the number of binary actions, `D`.

    Returns:
        `size`: one logit for each binary action.
    """
    return as_count("size", size, least=1)


@public
def from_output(flat: ArrayLike, size: int) -> Array:
    """Check the width of a network's output, which serves as the logits unchanged.

    Args:
        flat: the network's output, `[..., size]`.
        size: the number of binary actions, `D`.

    Returns:
        `flat`, as floating-point logits `[..., size]`.

    Raises:
        ValueError: if the last axis of `flat` is not `output_size(size)` long.
    """
    return as_output(flat, output_size(size))


def _check_logits(logits: Array) -> None:
    check("logits hold NaN", lambda: jnp.isnan(logits).any(-1))


def _zero_or_nan(logits: Array) -> Array:
    """Zero, but NaN in value and in gradient at a NaN logit, which the formulas would hide."""
    return jnp.where(jnp.isnan(logits), logits, 0) ** 2


def _log_sigmoid(log_odds: Array) -> Array:
    """The log-probability of a value with these log-odds. An impossible one has no gradient."""
    log_prob = log_sigmoids(log_odds)[0] + _zero_or_nan(log_odds)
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


@jax.jit
def _log_prob(logits: Array, action: Array) -> Array:
    _check_logits(logits)
    valid = (action == 0) | (action == 1)
    check("an action is neither 0 nor 1", lambda: ~valid.all(-1))
    logits = broadcast_like(upcast(logits), action)
    log_odds = jnp.where(valid, jnp.where(action == 1, logits, -logits), jnp.nan)
    return elementwise(_log_sigmoid, log_odds).sum(-1)


@jax.jit
def _entropy(logits: Array) -> Array:
    def entropy(logits: Array) -> Array:
        odds, log_odds = exp_and_clamped(negative_abs(logits))  # Of the less likely value.
        return jnp.log1p(odds) - log_odds * odds / (1 + odds) + _zero_or_nan(logits)

    _check_logits(logits)
    return elementwise(entropy, logits).sum(-1)


@jax.jit
def _kl(p: Array, q: Array) -> Array:
    def term(log_p: Array, log_q: Array) -> Array:
        probs, log_p = exp_and_clamped(log_p)
        return probs * (log_p - log_q)

    def both_terms(p: Array, q: Array) -> Array:
        return jnp.add(*map(term, log_sigmoids(p), log_sigmoids(q)))

    p, q = promote_and_broadcast(p, q)
    _check_logits(p)
    _check_logits(q)
    unsupported = (jnp.isinf(q) & (p != q)).any(-1)
    nan_rows = (_zero_or_nan(p) + _zero_or_nan(q)).sum(-1)
    p, q = (jnp.where(jnp.isinf(q), 0, x) for x in (p, q))
    total = non_negative(elementwise(both_terms, p, q).sum(-1))
    return jnp.where(unsupported, jnp.inf, total) + nan_rows


traits = Traits(reparameterized=False, mask=mask)
