"""Selection by sorting the whole row."""

import jax.numpy as jnp

from policysample._core.arithmetic import at_least
from policysample._core.arrays import upcast
from policysample._core.types import Array
from policysample._kernels.xla.rows import nan_as_inf


def top_k(x: Array, *, k: int) -> tuple[Array, Array]:
    classes = jnp.argsort(-nan_as_inf(x), stable=True)[..., :k]
    return jnp.take_along_axis(upcast(x), classes, -1), classes


def order(ranks: Array, classes: Array, values: Array) -> tuple[Array, Array]:
    places = jnp.lexsort((classes, -ranks))
    return jnp.take_along_axis(values, places, -1), jnp.take_along_axis(classes, places, -1)


def mass_threshold(logits: Array, p: Array, scale: Array | None) -> tuple[Array, Array]:
    x = jnp.sort(at_least(upcast(logits), -jnp.inf))
    largest = x[..., -1:]
    shifted = (x - largest) * (1 if scale is None else scale[..., None])
    masses = jnp.where(x == largest, 1, jnp.exp(shifted)).cumsum(-1)
    dropped = masses <= (1 - p[..., None]) * masses[..., -1:]
    return jnp.where(p < 1, jnp.where(dropped, largest, x).min(-1), -jnp.inf), largest[..., 0]


def count_threshold(x: Array, k: Array) -> Array:
    x = x if x.dtype == jnp.int32 else at_least(upcast(x), -jnp.inf)
    return jnp.take_along_axis(jnp.sort(x), x.shape[-1] - k[..., None], -1)[..., 0]
