"""One of K classes. The parameters are logits `[..., K]`, and actions are int32.

A masked class is a `-inf` logit. It is never drawn, its log-probability is `-inf`, and entropy
and gradients stay finite. A row with no legal class gives action -1, whose log-probability is 0,
with entropy 0 and zero gradient. A NaN logit is never drawn and `+inf` logits share all the mass,
but both make the row's scores NaN, so that divergence shows.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import as_count, as_index, as_logits, check_ends_with, common_shape
from policysample._checks import check
from policysample._numerics import computed_once, laid_out_like, widen
from policysample._softmax import check_rows
from policysample._types import Array, ArrayLike, Shape, ShapeLike
from policysample.heads import _categorical_rules as rules
from policysample.heads._inverse_cdf import invert
from policysample.heads._request import Request, as_output, as_request
from policysample.ops import argmax
from policysample.random import Key
from policysample.random._elements import open_uniform32

__all__ = [
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "log_prob_and_entropy",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]


def sample(key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw actions of shape `shape + batch`.

    A draw is the inverse CDF at element `row * samples + sample` of float32
    `ps.random.uniform(key, ...)`, so it consumes one word. `row` runs over the flattened batch
    and starts at `offset`.

    Example:
        >>> print(ps.categorical.sample(ps.random.stream(0), [0.0, -jnp.inf, 0.0], shape=4))
        [0 2 2 0]
    """
    function = "categorical.sample"
    logits = as_logits(function, "logits", logits)
    return _sample(function, as_request(function, key, shape, offset, logits.shape[:-1]), logits)


def sample_and_log_prob(
    key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-probabilities.

    Example:
        >>> action, log_prob = ps.categorical.sample_and_log_prob(jax.random.key(0), [-jnp.inf, 3])
        >>> print(action, log_prob)
        1 0.0
    """
    function = "categorical.sample_and_log_prob"
    logits = as_logits(function, "logits", logits)
    action = _sample(function, as_request(function, key, shape, offset, logits.shape[:-1]), logits)
    return action, _score(function, False, logits, action)[0]


def log_prob(logits: ArrayLike, action: ArrayLike) -> Array:
    """The log-probability of each action, which may carry leading sample axes.

    An action out of range gives NaN. It and a masked action have zero gradient.

    Example:
        >>> print(ps.categorical.log_prob([0.0, -jnp.inf], [0, 1, 2]))
        [  0. -inf  nan]
    """
    return _validated_score("categorical.log_prob", False, logits, action)[0]


def entropy(logits: ArrayLike) -> Array:
    """The entropy in nats.

    Example:
        >>> print(f"{ps.categorical.entropy([0.0, 1.0, -jnp.inf]):.4f}")
        0.5822
    """
    logits = as_logits("categorical.entropy", "logits", logits)
    return _entropy(logits)


def log_prob_and_entropy(logits: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
    """`log_prob` and `entropy` in one rule, which shares their passes in both directions.

    Example:
        >>> log_prob, entropy = ps.categorical.log_prob_and_entropy([0.0, 0.0], 1)
        >>> print(f"{log_prob:.4f} {entropy:.4f}")
        -0.6931 0.6931
    """
    return _validated_score("categorical.log_prob_and_entropy", True, logits, action)


def kl(p: ArrayLike, q: ArrayLike) -> Array:
    """KL(p || q) between two sets of logits, whose batch axes broadcast.

    It is `+inf`, with zero gradient, exactly when `q` masks a class that `p` allows.

    Example:
        >>> print(f"{ps.categorical.kl([0, 1, -jnp.inf], [1, 0, -jnp.inf]):.4f}")
        0.4621
    """
    p, q = as_logits("categorical.kl", "p", p), as_logits("categorical.kl", "q", q)
    return _kl(p, q, common_shape("categorical.kl", p=p.shape, q=q.shape))


def mode(logits: ArrayLike) -> Array:
    """The first most likely class, or -1 in a row with no legal class.

    Example:
        >>> print(ps.categorical.mode([[1, 3, 3], [-jnp.inf] * 3]))
        [ 1 -1]
    """
    return _mode(as_logits("categorical.mode", "logits", logits))


def output_size(size: int) -> int:
    """One logit for each of `size` classes.

    Example:
        >>> ps.categorical.output_size(6)
        6
    """
    return as_count("categorical.output_size", "size", size, least=1)


def from_output(flat: ArrayLike, size: int) -> Array:
    """A network's output `[..., size]` as logits: it already is.

    Example:
        >>> ps.categorical.from_output(jnp.zeros((4, 6)), 6).shape
        (4, 6)
    """
    return as_output("categorical.from_output", flat, output_size(size))


@functools.partial(jax.jit, static_argnums=0)
def _sample(function: str, request: Request, logits: Array) -> Array:
    check_rows(function, logits)
    uniforms = open_uniform32(request.elements(logits.shape[:-1], (math.prod(request.shape),)))
    actions = computed_once(invert(lax.stop_gradient(logits), uniforms))
    return _samples_first(actions, request.shape)


def _samples_first(x: Array, samples: Shape) -> Array:
    return jnp.moveaxis(x, -1, 0).reshape(samples + x.shape[:-1])


def _validated_score(
    function: str, with_entropy: bool, logits: ArrayLike, action: ArrayLike
) -> tuple[Array, Array]:
    logits, action = as_logits(function, "logits", logits), as_index(function, "action", action)
    check_ends_with(function, "action", action, logits.shape[:-1])
    return _score(function, with_entropy, logits, action)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score(
    function: str, with_entropy: bool, logits: Array, action: Array
) -> tuple[Array, Array | None]:
    *batch, classes = logits.shape
    check_rows(function, logits)
    check(
        function,
        f"action {{}} is out of range for {classes} classes (indices are 0-based)",
        lambda: (
            ((action < 0) | (action >= classes))
            & jnp.broadcast_to((logits > -jnp.inf).any(-1), action.shape)
        ),
        lambda: action,
    )
    samples = action.shape[: action.ndim - len(batch)]
    actions = jnp.moveaxis(action.reshape(math.prod(samples), *batch), 0, -1)
    logits = laid_out_like(logits, actions.sum(-1, keepdims=True))
    log_probs, entropy = rules.score(with_entropy, logits, actions)
    return _samples_first(log_probs, samples), entropy


@jax.jit
def _entropy(logits: Array) -> Array | None:
    check_rows("categorical.entropy", logits)
    return rules.score(True, logits, jnp.zeros_like(logits[..., :1], jnp.int32))[1]


@functools.partial(jax.jit, static_argnums=2)
def _kl(p: Array, q: Array, shape: Shape) -> Array:
    check_rows("categorical.kl", p, "logits of p")
    check_rows("categorical.kl", q, "logits of q")
    # Shared logits sum their gradient over the batch, which 16 bits cannot hold.
    p, q = (x if x.shape == shape else widen(x) for x in (p, q))
    return rules.kl(laid_out_like(p, q), laid_out_like(q, p))


@jax.jit
def _mode(logits: Array) -> Array:
    check_rows("categorical.mode", logits)
    return jnp.where((logits > -jnp.inf).any(-1), argmax(logits), -1)
