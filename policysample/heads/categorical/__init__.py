"""A categorical distribution over `K` classes, with logits `[..., K]` and int32 actions.

To mask a class, set its logit to `-inf`, as `ps.logits.mask` does. It is then never drawn, its
log-probability is `-inf`, and the entropy and gradients stay finite. A row with no legal class
gives action -1, with log-probability 0, entropy 0 and a zero gradient. A class with a NaN logit is
never drawn, and `+inf` logits share all the probability. Both make the row's log-probabilities and
entropy NaN, so that you notice a network that has diverged.
"""

import math

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_index, as_logits, check_ends_with, common_shape
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.autodiff import in_either_mode
from policysample._core.checks import check, check_logits
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample._divergence import divergence
from policysample.heads._kit import DrawRequest, LogitsKit
from policysample.heads._protocol import Traits
from policysample.heads.categorical import _rules
from policysample.heads.categorical._draws import (
    draw,
    greedy,
    relaxed,
    sample_without_replacement,
    samples_first,
    straight_through,
)
from policysample.logits import mask

__all__ = [
    "cross_entropy",
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "log_prob_and_entropy",
    "mode",
    "output_size",
    "probs",
    "relaxed",
    "sample",
    "sample_and_log_prob",
    "sample_without_replacement",
    "straight_through",
]


_kit = LogitsKit(
    __name__,
    None,
    lambda logits, name: as_logits(name, logits),
    "unnormalized log-probabilities, `[..., K]`",
    draw_shape=lambda logits: logits.shape[:-1],
    as_action=as_index,
    size_doc="the number of classes, `K`",
    action_doc="int32 actions, `[{}]`, which are -1 in a row with no legal class",
)
traits = Traits(reparameterized=False, mask=mask)


@_kit.sample
def sample(request: DrawRequest, logits: Array) -> Array:
    """Draw a class from each distribution.

    A draw is the inverse CDF at one random number: element `row * samples + sample` of float32
    `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and starts at
    `offset`.

    Examples:
        >>> print(ps.categorical.sample(ps.random.stream(0), [0.0, -jnp.inf, 0.0], shape=4))
        [0 2 2 0]
    """
    return draw(request, logits)


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, logits: Array) -> tuple[Array, Array]:
    action = draw(request, logits)
    return action, _scores(logits, action, False)[0]


@_kit.log_prob
def log_prob(logits: Array, action: Array) -> Array:
    """The log-probability of each action, which is an integer class.

    A masked action gives `-inf`, and one out of range gives NaN. Both have a zero gradient.

    Examples:
        >>> print(ps.categorical.log_prob([0.0, -jnp.inf], [0, 1, 2]))
        [  0. -inf  nan]
    """
    return _scores(logits, action, False)[0]


@_kit.entropy
def entropy(logits: Array) -> Array:
    return _entropy(logits)


@public
def log_prob_and_entropy(logits: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
    """Compute `log_prob` and `entropy` together, sharing their forward and backward work.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.
        action: integer classes, `[*samples, ...]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, and the entropies, `[...]`, in float32 or wider.
    """
    logits, action = as_logits("logits", logits), as_index("action", action)
    check_ends_with("action", action, logits.shape[:-1])
    return _scores(logits, action, True)


@public
def probs(logits: ArrayLike) -> Array:
    """The probability of each class: the softmax of the logits.

    A masked class has exactly 0, and any gradient that flows back into it is ignored.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.

    Returns:
        The probabilities, `[..., K]`, in float32 or wider. A row with no legal class is all 0, and
        one that holds NaN or `+inf` is all NaN.

    Examples:
        >>> print(ps.categorical.probs([[0.0, -jnp.inf, 0.0], [-jnp.inf] * 3]))
        [[0.5 0.  0.5]
         [0.  0.  0. ]]
    """
    return _probs(as_logits("logits", logits))


@_kit.kl
def kl(p: Array, q: Array) -> Array:
    """The KL divergence KL(p || q), in nats.

    It is `+inf`, with a zero gradient, exactly when `q` masks a class that `p` allows.
    """
    return divergence(p, q, True)


@public
def cross_entropy(p: ArrayLike, q: ArrayLike) -> Array:
    """The mean of `-log q` under `p`, which equals `entropy(p) + kl(p, q)`.

    Args:
        p: the first distributions' logits, `[..., K]`.
        q: the second distributions' logits, `[..., K]`. Each has no batch axes or all of them.

    Returns:
        The cross-entropies in nats, `[...]`, in float32 or wider.
    """
    p, q = as_logits("p", p), as_logits("q", q)
    common_shape(p=p.shape, q=q.shape)
    return divergence(p, q, False)


@_kit.mode
def mode(logits: Array) -> Array:
    """The greedy action: the most likely class, or the first of several that tie."""
    return greedy(logits)


@_kit.output_size
def output_size(size: int) -> int:
    """`size`: one logit for each class."""
    return size


@_kit.from_output
def from_output(flat: Array, size: int) -> Array:
    """Check the width of a network's output, which serves as the logits unchanged."""
    return flat


@in_either_mode
@jax.jit(static_argnums=2)
def _scores(logits: Array, action: Array, with_entropy: bool) -> tuple[Array, Array | None]:
    """The log-probabilities of actions `samples + batch`, and the entropy if asked."""
    *batch, classes = logits.shape
    check_logits(logits)
    check(
        f"action {{}} is out of range for {classes} classes (indices are 0-based)",
        lambda: (
            ((action < 0) | (action >= classes))
            & jnp.broadcast_to((upcast(logits) > -jnp.inf).any(-1), action.shape)
        ),
        lambda: action,
    )
    samples = action.shape[: action.ndim - len(batch)]
    actions = jnp.moveaxis(action.reshape(math.prod(samples), *batch), 0, -1)
    logits = broadcast_like(logits, actions.sum(-1, keepdims=True))
    log_probs, entropy = _rules.log_prob_and_entropy(with_entropy, logits, actions)
    return samples_first(log_probs, samples), entropy


@in_either_mode
@jax.jit
def _entropy(logits: Array) -> Array | None:
    check_logits(logits)
    first_class = jnp.zeros_like(logits.sum(-1, keepdims=True), jnp.int32)
    return _rules.log_prob_and_entropy(True, logits, first_class)[1]


@in_either_mode
@jax.jit
def _probs(logits: Array) -> Array:
    check_logits(logits)
    return _rules.probs(logits)
