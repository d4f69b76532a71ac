"""Monte Carlo estimates of the entropy and the KL divergence, for heads with no closed form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count
from policysample._core.arrays import upcast_half
from policysample._core.autodiff import with_gradient_of
from policysample._core.errors import public, value_error, with_caller
from policysample._core.types import Array, PyTree, Shape
from policysample.heads._protocol import Head, raw_actions, sample_raw_and_log_prob, traits_of
from policysample.random import Key


@public
def estimate_entropy(
    head: Head, key: Key, params: PyTree, *, samples: int = 1, offset: int | Array = 0
) -> Array:
    """Estimate the entropy as the mean of `-log_prob` over the head's own draws.

    The estimate and its gradient are unbiased. The gradient goes through the draws of a
    reparameterized head. Any other head gets the score-function (REINFORCE) gradient, in which the
    other samples are each sample's baseline, so two samples are far less noisy than one. That
    gradient does not hold for bounds, which move the support.

    Args:
        head: any head.
        key: a JAX key or a `ps.random.Stream`. The draws are `head.sample`'s with `shape=samples`,
            before any rounding to 16 bits.
        params: the head's parameters, with batch axes `[...]`.
        samples: the number of draws for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        The estimates in nats, `[...]`, in float32 or wider.

    Examples:
        >>> entropy = ps.heads.estimate_entropy(ps.categorical, jax.random.key(0), jnp.zeros(4))
        >>> print(f"{entropy:.4f}")
        1.3863
    """
    options: dict[str, Any] = {"shape": as_count("samples", samples, least=1), "offset": offset}
    raw, params = raw_actions(head), _widened(params)
    draws, log_p = sample_raw_and_log_prob(head, key, params, **options)
    if _has_path_gradient(head, draws):
        return -log_p.mean(0)
    log_p = raw.log_prob(params, lax.stop_gradient(draws))
    return -_mean_with_score_gradient(lax.stop_gradient(log_p), log_p)


@public
def estimate_kl(
    head: Head, key: Key, p: PyTree, q: PyTree, *, samples: int = 1, offset: int | Array = 0
) -> Array:
    """As `estimate_entropy`, for KL(`p` || `q`): the mean of `log p - log q` over draws from `p`.

    It takes the same `head`, `key`, `samples` and `offset`. `q` has the batch axes of `p`, or none.
    The estimate and its gradients in both are unbiased. So, unlike the divergence, an estimate can
    be negative. It is `+inf` if `q` rules out a draw.

    Examples:
        >>> p, q = jnp.array([0.0, -jnp.inf]), jnp.zeros(2)
        >>> print(f"{ps.heads.estimate_kl(ps.categorical, jax.random.key(0), p, q):.4f}")
        0.6931
    """
    options: dict[str, Any] = {"shape": as_count("samples", samples, least=1), "offset": offset}
    raw, (p, q) = raw_actions(head), _widened((p, q))
    draws, log_p = sample_raw_and_log_prob(head, key, p, **options)
    first, second = batch_shape(head, p), batch_shape(head, q)
    if second not in (first, ()):
        raise value_error(
            f"q must have the batch axes of p, {first}, or none, got {second}; broadcast it first"
        )
    if _has_path_gradient(head, draws):
        return (log_p - log_prob_of_draws(head, [p], q, draws, raw.to_action(p, draws))).mean(0)
    draws, actions = lax.stop_gradient((draws, raw.to_action(p, draws)))
    log_p, log_q = raw.log_prob(p, draws), log_prob_of_draws(head, [p], q, draws, actions)
    return _mean_with_score_gradient(lax.stop_gradient(log_p) - log_q, log_p)


def no_closed_form(name: str) -> Callable[..., NoReturn]:
    """The formula for an `entropy` or a `kl` that a head lacks."""

    def refuse(*_: Any) -> NoReturn:
        message = f"this head has no closed form; use ps.heads.estimate_{name}"
        raise NotImplementedError(with_caller(message))

    return refuse


def log_prob_of_draws(
    head: Head, sources: Sequence[PyTree], params: PyTree, draws: PyTree, actions: PyTree
) -> Array:
    """The log-probability of `actions`, which one of the `sources` made from the raw `draws`.

    The raw form is exact, but it stands for the same action only under the same bounds.
    """
    if (raw := traits_of(head).raw) is None:
        return head.log_prob(params, actions)
    has_bounds = hasattr(params, "low") and hasattr(params, "high")
    if has_bounds and all(x.low is params.low and x.high is params.high for x in sources):
        return raw.log_prob(params, draws)
    log_probs = head.log_prob(params, actions)
    equal = jax.tree.leaves(jax.tree.map(jnp.equal, raw.to_action(params, draws), actions))
    same = functools.reduce(jnp.logical_and, (x.all(range(log_probs.ndim, x.ndim)) for x in equal))
    return jnp.where(same, raw.log_prob(params, draws), log_probs)


def batch_shape(head: Head, params: PyTree) -> Shape:
    """The batch axes of any head's parameters, which only its log-probabilities show."""
    return jax.eval_shape(lambda: head.log_prob(params, head.mode(params))).shape


def _widened(params: PyTree) -> PyTree:
    """Upcast 16-bit parameters, or the head would round its draws and bias the estimate."""
    return jax.tree.map(lambda x: upcast_half(x) if hasattr(x, "dtype") else x, params)


def _has_path_gradient(head: Head, draws: PyTree) -> bool:
    is_continuous = (jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(draws))
    return traits_of(head).reparameterized and all(is_continuous)


@jax.jit
def _mean_with_score_gradient(terms: Array, log_p: Array) -> Array:
    """The mean of `terms` over draws from `p`, with the gradient through their probabilities."""
    mean, count = terms.mean(0, keepdims=True), len(terms)
    # A term less the mean of the others, which does not depend on its draw.
    weights = terms if count == 1 else (terms - mean) * (count / (count - 1))
    weights = lax.stop_gradient(jnp.where(jnp.isfinite(weights), weights, 0))
    score = jnp.where(weights == 0, 0, weights * log_p).mean(0)
    return mean[0] + with_gradient_of(score, jnp.zeros_like(score))
