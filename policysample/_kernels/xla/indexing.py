"""Reading chosen classes of a row, and the transpose of that."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import broadcast_like, indices_along
from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array
from policysample._kernels.dispatch import by_backend
from policysample._kernels.xla.backend import LANES, materialize, rows_may_be_split
from policysample._kernels.xla.rows import MOST_COLUMNS, finished_with
from policysample._kernels.xla.unrolling import pairwise

# Up to this many amounts a row, a GPU compares each with every class.
_FEW_AMOUNTS = 8


def take_classes_reference(x: Array, classes: Array) -> Array:
    return jnp.take_along_axis(x, classes.clip(0, x.shape[-1] - 1), -1)


def take_classes(x: Array, classes: Array, axis: int = -1) -> Array:
    """The entries `[..., S]` of rows `[..., K]`. A class out of range reads some other entry."""
    take, spec = functools.partial(jnp.take_along_axis, axis=axis, mode="clip"), list(spec_of(x))
    if spec[axis] is None:
        return take(x, classes)
    spec[axis] = None  # Each device reads its own part of the row, and XLA sums what they found.
    return partitioned_by_xla(take, x, classes, out_specs=jax.P(*spec))


def take_actions_reference(logits: Array, actions: Array) -> Array:
    return take_classes_reference(logits, actions)


def take_actions(logits: Array, actions: Array) -> Array:
    """`take_classes`. On a GPU a gather is a launch of its own, and a short row's selects fuse."""
    if logits.shape[-1] > MOST_COLUMNS or rows_may_be_split(logits):
        return take_classes(logits, actions)
    return by_backend(logits, actions, cpu=take_classes, gpu=_take_by_selects)


def _take_by_selects(logits: Array, actions: Array) -> Array:
    first, *others = jnp.split(logits, logits.shape[-1], -1)
    taken, actions = broadcast_like(first, actions), broadcast_like(actions, first)
    for k, column in enumerate(others, 1):
        taken = jnp.where(actions >= k, column, taken)
    return finished_with(logits, taken)


def add_to_classes_reference(amounts: Array, classes: Array, like: Array) -> Array:
    return (jax.nn.one_hot(classes, like.shape[-1], dtype=like.dtype) * amounts[..., None]).sum(-2)


def add_to_classes(amounts: Array, classes: Array, like: Array, will_fuse: bool = True) -> Array:
    """Rows shaped as `like`, in which each class holds the sum of the `amounts` that name it.

    `amounts` and `classes` are `[..., S]`. The amount of a class out of range must be zero.
    `will_fuse` says that a loop over the classes reads the result, so that it need not be stored.
    """
    if classes.shape[-1] == 1 and (will_fuse or like.shape[-1] <= LANES):
        return _by_selects(materialize(amounts), classes, like)
    on_gpu = _by_selects if 0 < classes.shape[-1] <= _FEW_AMOUNTS else _without_collisions
    add = functools.partial(by_backend, cpu=_by_a_scatter, gpu=on_gpu)
    return partitioned_by_xla(add, materialize(amounts), classes, like, out_specs=spec_of(like))


def _by_selects(amounts: Array, classes: Array, like: Array) -> Array:
    """This fuses with whatever reads it."""
    positions = indices_along(like, -1)
    columns = (np.s_[..., s : s + 1] for s in range(classes.shape[-1]))
    return pairwise(lax.add, [jnp.where(positions == classes[s], amounts[s], 0) for s in columns])


def _by_a_scatter(amounts: Array, classes: Array, like: Array) -> Array:
    """As the transpose of a gather, it keeps the sharding of the batch."""
    return jax.vjp(lambda x: take_classes(x, classes), jnp.zeros_like(like))[1](amounts)[0]


def _without_collisions(amounts: Array, classes: Array, like: Array) -> Array:
    """A GPU adds colliding amounts in no fixed order, so total each class before the scatter."""

    def later(x: Array, steps: int) -> Array:
        return jnp.concatenate([jnp.full_like(x[..., :steps], -1), x[..., :-steps]], -1)

    classes, amounts = lax.sort((classes, amounts), num_keys=1)
    for steps in (1 << bit for bit in range((classes.shape[-1] - 1).bit_length())):
        amounts += jnp.where(later(classes, steps) == classes, later(amounts, steps), 0)
    is_last = (classes >= 0) & (classes != later(classes[..., ::-1], 1)[..., ::-1])
    places = jnp.where(is_last, classes, like.shape[-1] + indices_along(classes, -1))

    def write(row: Array, places: Array, totals: Array) -> Array:
        return row.at[places].add(totals, mode="drop", unique_indices=True)

    for _ in range(like.ndim - 1):
        write = jax.vmap(write)
    return write(
        jnp.zeros_like(like), *(broadcast_like(x, like[..., :1]) for x in (places, amounts))
    )
