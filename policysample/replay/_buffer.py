"""The ring buffers that hold the steps, and writing to them.

Step `t` lies in slot `t` of `steps`, and its observation in row `t + spares` of `obs`, both modulo
their lengths. A truncation's final observation takes the row after its step's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_array, as_count, as_flags, as_float
from policysample._core.errors import public, type_error, value_error
from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array, ArrayLike, PyTree

CONTINUES, TERMINATED, TRUNCATED = range(3)
# A truncation's final observation takes a row of its own. This many steps share one spare row.
_STEPS_PER_SPARE_ROW = 16
# Steps and spare rows are counted in int32, and added together.
MOST_ADDS = 2**30


class _Steps(NamedTuple):
    """`[capacity, num_envs, ...]`. `spares` counts the environment's earlier truncations."""

    action: PyTree
    reward: Array
    ending: Array
    spares: Array


class Buffer(NamedTuple):
    """A replay buffer. Make one with `init`.

    Attributes:
        added: the number of calls of `add` so far, an int32 scalar. The other fields are private.
    """

    obs: PyTree
    steps: _Steps
    spares: Array
    added: Array


@public
def init(*, obs: PyTree, action: PyTree, capacity: int) -> Buffer:
    """Make an empty replay buffer.

    If more than one step in 16 is truncated, the final observations of those episodes take the
    room of the oldest steps. At least half of `capacity` is always kept.

    Args:
        obs: an example of the observations that `add` will get: a pytree of arrays
            `[num_envs, ...]`. Only the shapes and dtypes are used.
        action: an example of the actions, in the same form.
        capacity: the number of steps to hold over all environments. It is rounded up to a multiple
            of `num_envs`.

    Returns:
        An empty `Buffer`.

    Raises:
        ValueError: if `capacity` is above 2**30, or holds fewer than two steps of each environment.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8, int), capacity=800)
        >>> print(ps.replay.size(buffer))
        0
    """
    capacity = as_count("capacity", capacity, least=1)
    obs, action = (np.asarray(x) if _is_list_of_numbers(x) else x for x in (obs, action))
    shapes = [np.shape(x) for x in jax.tree.leaves((obs, action))]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise value_error(
            f"obs and action must be arrays with one leading axis of environments, "
            f"got shapes {shapes}"
        )
    envs = shapes[0][0]
    length = -(-capacity // envs)
    if length < 2 or capacity > 2**30:
        raise value_error(
            f"capacity must hold two steps of each of the {envs} environments, "
            f"and be at most 2**30, got {capacity}"
        )

    def empty(tree: PyTree, rows: int) -> PyTree:
        dtype_of = jax.dtypes.canonicalize_dtype
        return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), dtype_of(x.dtype)), tree)

    scalars = (jnp.zeros((length, envs), dtype) for dtype in (jnp.float32, jnp.int8, jnp.int32))
    return Buffer(
        obs=empty(obs, length + length // _STEPS_PER_SPARE_ROW + 2),
        steps=_Steps(empty(action, length), *scalars),
        spares=jnp.zeros(envs, jnp.int32),
        added=jnp.int32(0),
    )


def _is_list_of_numbers(x: PyTree) -> bool:
    return isinstance(x, list) and all(map(np.isscalar, jax.tree.leaves(x)))


@public
def add(
    buffer: Buffer,
    *,
    obs: PyTree,
    action: PyTree,
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    final_obs: PyTree,
) -> Buffer:
    """Store one step of every environment, overwriting the oldest once the buffer is full.

    Inside `scan`, or a `jit` that donates the buffer, this writes in place, at a cost that does not
    depend on the capacity. Elsewhere JAX copies the buffer. After more than 2**30 calls, its `size`
    is 0 and its samples are NaN.

    Args:
        buffer: the buffer to add to.
        obs: the observations at which the actions were taken, a pytree of `[num_envs, ...]`. Unless
            an episode ended, they must be the previous call's `final_obs`.
        action: the actions, a pytree of `[num_envs, ...]`.
        reward: their rewards, `[num_envs]`.
        terminated: whether each episode reached a terminal state, `[num_envs]`.
        truncated: whether each episode was cut off, as by a time limit, `[num_envs]`.
        final_obs: the observations that the actions led to, before any reset; shaped like `obs`.

    Returns:
        The `Buffer` with the step in it.

    Raises:
        ValueError: if a structure or a shape differs from the examples given to `init`.
        TypeError: if an array does not fit the dtype that is stored.

    Examples:
        >>> obs, no = jnp.zeros((8, 3)), jnp.zeros(8, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800)
        >>> buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.ones(8),
        ...     terminated=no, truncated=no, final_obs=obs)
        >>> print(buffer.added)
        1
    """
    flags = buffer.steps.ending
    return _add(
        buffer,
        _as_row("obs", obs, buffer.obs),
        _as_row("action", action, buffer.steps.action),
        _as_row("reward", as_float("reward", reward), buffer.steps.reward),
        _as_row("terminated", as_flags("terminated", terminated), flags),
        _as_row("truncated", as_flags("truncated", truncated), flags),
        _as_row("final_obs", final_obs, buffer.obs),
    )


def _as_row(name: str, given: PyTree, stored: PyTree) -> PyTree:
    """`given`, checked against one row of `stored` and cast to its dtypes."""
    structure: Any
    rings, structure = jax.tree.flatten_with_path(stored)
    try:
        parts = structure.flatten_up_to(given)
    except ValueError:
        raise value_error(
            f"{name} must have the structure {structure}, got {jax.tree.structure(given)}"
        ) from None
    rows = []
    for (path, ring), part in zip(rings, parts, strict=True):
        label = name + jax.tree_util.keystr(path)
        x = as_array(label, part)
        if x.shape != ring.shape[1:]:
            raise value_error(f"{label} must have shape {ring.shape[1:]}, got {x.shape}")
        if not (jnp.issubdtype(ring.dtype, jnp.floating) or np.can_cast(x.dtype, ring.dtype)):
            raise type_error(f"{label} must fit dtype {ring.dtype}, got {x.dtype}")
        rows.append(x.astype(ring.dtype))
    return structure.unflatten(rows)


@jax.jit
def _add(buffer: Buffer, *step: Any) -> Buffer:
    return partitioned_by_xla(_write, buffer, *step, out_specs=jax.tree.map(spec_of, buffer))


def _write(buffer: Buffer, *step: Any) -> Buffer:
    obs, action, reward, terminated, truncated, final_obs = step
    length, envs = buffer.steps.reward.shape
    ending = jnp.where(terminated > 0, TERMINATED, truncated * TRUNCATED)
    is_truncation = ending == TRUNCATED

    def store(ring: Array, x: Array, final: Array) -> Array:
        row, env = buffer.added + buffer.spares, jnp.arange(envs)
        ring = ring.at[lax.rem(row, jnp.int32(len(ring))), env].set(x, mode="promise_in_bounds")
        spare_row = jnp.where(is_truncation, lax.rem(row + 1, jnp.int32(len(ring))), len(ring))
        return ring.at[spare_row, env].set(final, mode="drop")

    def write(ring: Array, x: Array) -> Array:
        slot = lax.rem(buffer.added, jnp.int32(length))
        return lax.dynamic_update_index_in_dim(ring, x, slot, 0, allow_negative_indices=False)

    return Buffer(
        obs=jax.tree.map(store, buffer.obs, obs, final_obs),
        steps=jax.tree.map(write, buffer.steps, _Steps(action, reward, ending, buffer.spares)),
        spares=buffer.spares + is_truncation,
        added=jnp.minimum(buffer.added, MOST_ADDS) + 1,
    )
