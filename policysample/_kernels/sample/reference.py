"""The inverse CDF in plain `jnp`."""

import jax.numpy as jnp

from policysample._core.arrays import upcast
from policysample._core.types import Array


def categorical_quantile(logits: Array, uniforms: Array) -> Array:
    x = jnp.where(jnp.isnan(logits), -jnp.inf, upcast(logits))
    largest = x.max(-1, keepdims=True)
    cdf = jnp.where(x == largest, 1, jnp.exp(x - largest)).cumsum(-1)
    classes = (cdf[..., None, :] <= (uniforms * cdf[..., -1:])[..., None]).sum(-1, dtype=jnp.int32)
    return jnp.where(largest > -jnp.inf, classes, -1)
