"""One choice among classes, compiled and checked in the name of the public `function`."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample._checks import check
from policysample._numerics import computed_once, laid_out_like, widen
from policysample._softmax import check_rows
from policysample._types import Array, Shape
from policysample.heads import _categorical_rules as rules
from policysample.heads._inverse_cdf import invert
from policysample.heads._request import Request
from policysample.ops import argmax
from policysample.random._elements import open_uniform32

_jit = functools.partial(jax.jit, static_argnums=0)


@_jit
def sample(function: str, request: Request, logits: Array) -> Array:
    """Actions `samples + batch`."""
    uniforms = open_uniform32(request.elements(logits.shape[:-1], (math.prod(request.shape),)))
    return at_uniforms(function, logits, uniforms, request.shape)


def at_uniforms(function: str, logits: Array, uniforms: Array, samples: Shape) -> Array:
    """Actions `samples + batch`, for uniforms `[..., S]`."""
    check_rows(function, logits)
    return _samples_first(computed_once(invert(lax.stop_gradient(logits), uniforms)), samples)


def _samples_first(x: Array, samples: Shape) -> Array:
    return jnp.moveaxis(x, -1, 0).reshape(samples + x.shape[:-1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def score(
    function: str, with_entropy: bool, logits: Array, action: Array
) -> tuple[Array, Array | None]:
    """The log-probabilities of actions `samples + batch`, and the entropy if asked."""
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


@_jit
def entropy(function: str, logits: Array) -> Array | None:
    """The entropy of each row."""
    check_rows(function, logits)
    return rules.score(True, logits, jnp.zeros_like(logits[..., :1], jnp.int32))[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def divergence(function: str, relative: bool, p: Array, q: Array) -> Array:
    """KL(p || q) if `relative`, else the cross-entropy. The batch axes broadcast."""
    check_rows(function, p, "logits of p")
    check_rows(function, q, "logits of q")
    # Shared logits sum their gradient over the batch, which 16 bits cannot hold.
    shape = jnp.broadcast_shapes(p.shape, q.shape)
    p, q = (x if x.shape == shape else widen(x) for x in (p, q))
    return rules.divergence(relative, laid_out_like(p, q), laid_out_like(q, p))


@_jit
def mode(function: str, logits: Array) -> Array:
    """The first most likely class, or -1."""
    check_rows(function, logits)
    return jnp.where((logits > -jnp.inf).any(-1), argmax(logits), -1)
