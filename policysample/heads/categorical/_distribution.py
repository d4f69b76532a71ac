"""The categorical head's jitted functions, which check values and arrange the sample axes."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import broadcast_like, upcast
from policysample._core.autodiff import in_either_mode
from policysample._core.checks import check, check_logits
from policysample._core.types import Array, Shape
from policysample._kernels.random.noise import open_uniform32
from policysample._kernels.sample import categorical_quantile
from policysample.heads._kit import DrawRequest
from policysample.heads.categorical import _rules
from policysample.ops import argmax


@jax.jit
def sample(request: DrawRequest, logits: Array) -> Array:
    """Draw actions of shape `samples + batch`."""
    uniforms = open_uniform32(request.elements(logits.shape[:-1], (math.prod(request.shape),)))
    check_logits(logits)
    return _samples_first(categorical_quantile(lax.stop_gradient(logits), uniforms), request.shape)


def _samples_first(x: Array, samples: Shape) -> Array:
    return jnp.moveaxis(x, -1, 0).reshape(samples + x.shape[:-1])


@in_either_mode
@jax.jit(static_argnums=2)
def log_prob_and_entropy(
    logits: Array, action: Array, with_entropy: bool
) -> tuple[Array, Array | None]:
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
    return _samples_first(log_probs, samples), entropy


@in_either_mode
@jax.jit
def entropy(logits: Array) -> Array | None:
    """The entropy of each row."""
    check_logits(logits)
    first_class = jnp.zeros_like(logits.sum(-1, keepdims=True), jnp.int32)
    return _rules.log_prob_and_entropy(True, logits, first_class)[1]


@in_either_mode
@jax.jit
def probs(logits: Array) -> Array:
    """The probability of each class."""
    check_logits(logits)
    return _rules.probs(logits)


@jax.jit
def mode(logits: Array) -> Array:
    """The first most likely class, or -1."""
    check_logits(logits)
    return jnp.where((upcast(logits) > -jnp.inf).any(-1), argmax(logits), -1)
