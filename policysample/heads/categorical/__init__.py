"""A categorical distribution over `K` classes, with logits `[..., K]` and int32 actions.

To mask a class, set its logit to `-inf`, as `ps.logits.mask` does. It is then never drawn, its
log-probability is `-inf`, and the entropy and gradients stay finite. A row with no legal class
gives action -1, with log-probability 0, entropy 0 and a zero gradient. A class with a NaN logit is
never drawn, and `+inf` logits share all the probability. Both make the row's log-probabilities and
entropy NaN, so that you notice a network that has diverged.
"""

from policysample._core.arguments import (
    as_count,
    as_index,
    as_logits,
    check_ends_with,
    common_shape,
)
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample.heads._request import as_output, as_request
from policysample.heads._traits import Traits
from policysample.heads.categorical import _distribution
from policysample.heads.categorical._one_hots import relaxed, straight_through
from policysample.heads.categorical._subsets import sample_without_replacement
from policysample.logits import mask
from policysample.random import Key

__all__ = [
    "cross_entropy",
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "log_prob_and_entropy",
    "mode",
    "output_size",
    "relaxed",
    "sample",
    "sample_and_log_prob",
    "sample_without_replacement",
    "straight_through",
]


@public
def sample(key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw a class from each distribution.

    A draw is the inverse CDF at one random number: element `row * samples + sample` of float32
    `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and starts at
    `offset`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: unnormalized log-probabilities, `[..., K]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 actions, `[*shape, ...]`. A row with no legal class gives -1.

    Examples:
        >>> print(ps.categorical.sample(ps.random.stream(0), [0.0, -jnp.inf, 0.0], shape=4))
        [0 2 2 0]
    """
    logits = as_logits("logits", logits)
    request = as_request(key, shape, offset, logits.shape[:-1])
    return _distribution.sample(request, logits)


@public
def sample_and_log_prob(
    key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: unnormalized log-probabilities, `[..., K]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 actions and their log-probabilities in float32 or wider, both `[*shape, ...]`.
    """
    logits = as_logits("logits", logits)
    request = as_request(key, shape, offset, logits.shape[:-1])
    action = _distribution.sample(request, logits)
    return action, _distribution.log_prob_and_entropy(logits, action, False)[0]


@public
def log_prob(logits: ArrayLike, action: ArrayLike) -> Array:
    """The log-probability of each action.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.
        action: integer classes, `[*samples, ...]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, in float32 or wider. A masked action gives `-inf`,
        and one out of range gives NaN. Both have a zero gradient.

    Examples:
        >>> print(ps.categorical.log_prob([0.0, -jnp.inf], [0, 1, 2]))
        [  0. -inf  nan]
    """
    return _log_prob_and_entropy(logits, action, with_entropy=False)[0]


@public
def entropy(logits: ArrayLike) -> Array:
    """The entropy of each distribution, in nats.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.

    Returns:
        The entropies, `[...]`, in float32 or wider.
    """
    return _distribution.entropy(as_logits("logits", logits))


@public
def log_prob_and_entropy(logits: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
    """Compute `log_prob` and `entropy` together, sharing their forward and backward work.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.
        action: integer classes, `[*samples, ...]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, and the entropies, `[...]`, in float32 or wider.
    """
    return _log_prob_and_entropy(logits, action, with_entropy=True)


@public
def kl(p: ArrayLike, q: ArrayLike) -> Array:
    """The KL divergence KL(p || q), in nats.

    Args:
        p: the first distributions' logits, `[..., K]`.
        q: the second distributions' logits, `[..., K]`. The batch axes broadcast with those of `p`.

    Returns:
        The divergences, `[...]`, in float32 or wider. One is `+inf`, with a zero gradient, exactly
        when `q` masks a class that `p` allows.
    """
    return _divergence(p, q, relative=True)


@public
def cross_entropy(p: ArrayLike, q: ArrayLike) -> Array:
    """The mean of `-log q` under `p`, which equals `entropy(p) + kl(p, q)`.

    Args:
        p: the first distributions' logits, `[..., K]`.
        q: the second distributions' logits, `[..., K]`. The batch axes broadcast with those of `p`.

    Returns:
        The cross-entropies in nats, `[...]`, in float32 or wider.
    """
    return _divergence(p, q, relative=False)


@public
def mode(logits: ArrayLike) -> Array:
    """The greedy action: the most likely class, or the first of several that tie.

    Args:
        logits: unnormalized log-probabilities, `[..., K]`.

    Returns:
        int32 actions, `[...]`. A row with no legal class gives -1.
    """
    return _distribution.mode(as_logits("logits", logits))


@public
def output_size(size: int) -> int:
    """The number of network outputs that `from_output` takes.

    Args:
        size: the number of classes, `K`.

    Returns:
        `size`: one logit for each class.
    """
    return as_count("size", size, least=1)


@public
def from_output(flat: ArrayLike, size: int) -> Array:
    """Check the width of a network's output, which serves as the logits unchanged.

    Args:
        flat: the network's output, `[..., size]`.
        size: the number of classes, `K`.

    Returns:
        `flat`, as floating-point logits `[..., size]`.

    Raises:
        ValueError: if the last axis of `flat` is not `output_size(size)` long.
    """
    return as_output(flat, output_size(size))


def _log_prob_and_entropy(
    logits: ArrayLike, action: ArrayLike, *, with_entropy: bool
) -> tuple[Array, Array]:
    logits, action = as_logits("logits", logits), as_index("action", action)
    check_ends_with("action", action, logits.shape[:-1])
    return _distribution.log_prob_and_entropy(logits, action, with_entropy)


def _divergence(p: ArrayLike, q: ArrayLike, *, relative: bool) -> Array:
    p, q = as_logits("p", p), as_logits("q", q)
    common_shape(p=p.shape, q=q.shape)
    return _distribution.divergence(p, q, relative)


traits = Traits(reparameterized=False, mask=mask)
