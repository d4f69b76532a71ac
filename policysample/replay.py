"""A ring buffer of steps from many environments, as pure functions.

Each observation is stored once. Frame stacks and n-step windows are built when they are sampled,
and never cross an episode's end, another environment or the write head.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample import lazy, random
from policysample._arguments import as_array, as_count, as_flags, as_float
from policysample._checks import check
from policysample._sharding import partitioned_by_xla, spec_of
from policysample._types import Array, ArrayLike, PyTree

__all__ = ["Batch", "Buffer", "add", "init", "sample", "size"]

_GOES_ON, _TERMINATED, _TRUNCATED = range(3)
# A truncation's final observation takes a row of its own. This many steps share one spare row.
_STEPS_FOR_A_SPARE_ROW = 16


class _Steps(NamedTuple):
    """`[capacity, num_envs, ...]`. `spares` counts the environment's earlier truncations."""

    action: PyTree
    reward: Array
    ending: Array
    spares: Array


class Buffer(NamedTuple):
    """What `init` makes. `added` counts the calls of `add`; the other fields are private.

    Examples:
        >>> print(ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8), capacity=800).added)
        0
    """

    obs: PyTree
    steps: _Steps
    spares: Array
    added: Array


class Batch(NamedTuple):
    """Sampled transitions. The n-step target is `reward + discount * value(next_obs)`.

    Attributes:
        obs: `[B, ...]`, or with `frames` `[B, frames, ...]`, oldest first. An episode's first
            observation stands in for any before it.
        action: the one taken at `obs`.
        reward: the discounted sum over the window's `k` steps, which stop at an episode's end.
        discount: `gamma**k`, or 0 after a termination.
        terminated: whether the window ended in a termination.
        next_obs: what the window led to. A terminal observation is not stored, as nothing is
            bootstrapped from it: the one before it stands in.

    Examples:
        >>> ps.replay.Batch._fields
        ('obs', 'action', 'reward', 'discount', 'terminated', 'next_obs')
    """

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    terminated: Array
    next_obs: PyTree


def init(*, obs: PyTree, action: PyTree, capacity: int) -> Buffer:
    """An empty buffer for `capacity` steps in all, rounded up to a multiple of the environments.

    `obs` and `action` are examples of what `add` will get: pytrees of arrays `[num_envs, ...]`,
    of which only the shapes and dtypes count. If time limits cut off more than one step in 16,
    their final observations take the room of the oldest steps.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8, int), capacity=800)
        >>> print(ps.replay.size(buffer))
        0
    """
    function = "replay.init"
    capacity = as_count(function, "capacity", capacity, least=1)
    obs, action = (np.asarray(x) if _is_list_of_numbers(x) else x for x in (obs, action))
    shapes = [np.shape(x) for x in jax.tree.leaves((obs, action))]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"{function}: obs and action must be arrays with one leading axis of environments, "
            f"got shapes {shapes}"
        )
    envs = shapes[0][0]
    length = -(-capacity // envs)
    if length < 2 or capacity > 2**30:
        raise ValueError(
            f"{function}: capacity must hold two steps of each of the {envs} environments, "
            f"and be at most 2**30, got {capacity}"
        )

    def empty(tree: PyTree, rows: int) -> PyTree:
        dtype_of = jax.dtypes.canonicalize_dtype
        return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), dtype_of(x.dtype)), tree)

    scalars = (jnp.zeros((length, envs), dtype) for dtype in (jnp.float32, jnp.int8, jnp.int32))
    return Buffer(
        obs=empty(obs, length + length // _STEPS_FOR_A_SPARE_ROW + 2),
        steps=_Steps(empty(action, length), *scalars),
        spares=jnp.zeros(envs, jnp.int32),
        added=jnp.int32(0),
    )


def _is_list_of_numbers(x: PyTree) -> bool:
    return isinstance(x, list) and all(map(np.isscalar, jax.tree.leaves(x)))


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
    """Store one step of every environment, over the oldest. A buffer takes 2**30 calls.

    `action` was taken at `obs` and led to `final_obs`, before any reset. The next call's `obs`
    must follow on from it. Inside `scan`, or a `jit` that donates the buffer, this writes in
    place, at a cost that does not depend on the capacity. Elsewhere JAX copies the buffer.

    Examples:
        >>> obs, no = jnp.zeros((8, 3)), jnp.zeros(8, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800)
        >>> buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.ones(8),
        ...     terminated=no, truncated=no, final_obs=obs)
        >>> print(buffer.added)
        1
    """
    function = "replay.add"
    flags = buffer.steps.ending
    return _add(
        buffer,
        _like("obs", obs, buffer.obs),
        _like("action", action, buffer.steps.action),
        _like("reward", as_float(function, "reward", reward), buffer.steps.reward),
        _like("terminated", as_flags(function, "terminated", terminated), flags),
        _like("truncated", as_flags(function, "truncated", truncated), flags),
        _like("final_obs", final_obs, buffer.obs),
    )


def _like(name: str, given: PyTree, stored: PyTree) -> PyTree:
    """One row for `stored`, in its dtypes."""
    structure: Any
    named, structure = jax.tree.flatten_with_path(stored)
    try:
        parts = structure.flatten_up_to(given)
    except ValueError:
        raise ValueError(
            f"replay.add: {name} must have the structure {structure}, "
            f"got {jax.tree.structure(given)}"
        ) from None
    rows = []
    for (path, ring), part in zip(named, parts, strict=True):
        label = name + jax.tree_util.keystr(path)
        x = as_array("replay.add", label, part)
        if x.shape != ring.shape[1:]:
            raise ValueError(f"replay.add: {label} must have shape {ring.shape[1:]}, got {x.shape}")
        if not (jnp.issubdtype(ring.dtype, jnp.floating) or np.can_cast(x.dtype, ring.dtype)):
            raise TypeError(f"replay.add: {label} must fit dtype {ring.dtype}, got {x.dtype}")
        rows.append(x.astype(ring.dtype))
    return structure.unflatten(rows)


@jax.jit
def _add(buffer: Buffer, *step: Any) -> Buffer:
    return partitioned_by_xla(_write, buffer, *step, out_specs=jax.tree.map(spec_of, buffer))


def _write(buffer: Buffer, *step: Any) -> Buffer:
    obs, action, reward, terminated, truncated, final_obs = step
    length, envs = buffer.steps.reward.shape
    ending = jnp.where(terminated > 0, _TERMINATED, truncated * _TRUNCATED)
    cut_off = ending == _TRUNCATED

    def store(ring: Array, x: Array, final: Array) -> Array:
        row, env = buffer.added + buffer.spares, jnp.arange(envs)
        ring = ring.at[lax.rem(row, jnp.int32(len(ring))), env].set(x, mode="promise_in_bounds")
        spare_row = jnp.where(cut_off, lax.rem(row + 1, jnp.int32(len(ring))), len(ring))
        return ring.at[spare_row, env].set(final, mode="drop")

    def write(ring: Array, x: Array) -> Array:
        slot = lax.rem(buffer.added, jnp.int32(length))
        return lax.dynamic_update_index_in_dim(ring, x, slot, 0, allow_negative_indices=False)

    return Buffer(
        obs=jax.tree.map(store, buffer.obs, obs, final_obs),
        steps=jax.tree.map(write, buffer.steps, _Steps(action, reward, ending, buffer.spares)),
        spares=buffer.spares + cut_off,
        added=buffer.added + 1,
    )


def size(buffer: Buffer, *, n_step: int = 1, frames: int | None = None) -> Array:
    """How many transitions `sample` chooses among, with these options. It needs at least one.

    A step counts once `n_step` later ones have been added, and while its frames are all kept.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8), capacity=800)
        >>> print(ps.replay.size(buffer, n_step=3) >= 256)
        False
    """
    _, count = _starts(buffer, *_window("replay.size", buffer, n_step, frames))
    return count * len(buffer.spares)


def sample(
    key: random.Key,
    buffer: Buffer,
    batch_size: int,
    *,
    gamma: ArrayLike,
    n_step: int = 1,
    frames: int | None = None,
) -> Batch:
    """Transitions drawn uniformly, with replacement. Row `i` reads words `2i` and `2i + 1`.

    While `size` is 0, every row is marked: its reward, its discount and all other floats are NaN.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8), capacity=800)
        >>> batch = ps.replay.sample(jax.random.key(0), buffer, 2, gamma=0.99, frames=4)
        >>> batch.obs.shape, batch.reward.tolist()
        ((2, 4, 3), [nan, nan])
    """
    function = "replay.sample"
    gamma = as_float(function, "gamma", gamma)
    if gamma.ndim:
        raise ValueError(f"{function}: gamma must be a scalar, got shape {gamma.shape}")
    words = random.bits(key, (as_count(function, "batch_size", batch_size), 2))
    batch = _sample(words, buffer, gamma, *_window(function, buffer, n_step, frames))
    if frames is not None:
        return batch
    obs, next_obs = jax.tree.map(lambda x: x[:, 0], (batch.obs, batch.next_obs))
    return batch._replace(obs=obs, next_obs=next_obs)


def _window(function: str, buffer: Buffer, n_step: int, frames: int | None) -> tuple[int, int]:
    n_step = as_count(function, "n_step", n_step, least=1)
    frames = as_count(function, "frames", 1 if frames is None else frames, least=1)
    if n_step + frames > (length := len(buffer.steps.reward)):
        raise ValueError(
            f"{function}: n_step + frames must be at most the {length} steps that the buffer "
            f"holds of each environment, got {n_step} + {frames}"
        )
    return n_step, frames


def _starts(buffer: Buffer, n_step: int, frames: int) -> tuple[Array, Array]:
    """The first step at which a window may start, and the number of such steps."""
    length, rows = len(buffer.steps.reward), len(jax.tree.leaves(buffer.obs)[0])
    oldest = jnp.maximum(buffer.added - length, 0)
    spares = (buffer.spares - buffer.steps.spares[oldest % length]).max()
    # Every step holds a row at least, so dropping this many leaves none that was overwritten.
    oldest = jnp.maximum(oldest, buffer.added + spares - rows)
    first = jnp.where(oldest > 0, oldest + frames - 1, 0)
    return first, jnp.maximum(buffer.added - n_step - first, 0)


@jax.jit(static_argnums=(3, 4))
def _sample(words: Array, buffer: Buffer, gamma: Array, n_step: int, frames: int) -> Batch:
    envs = len(buffer.spares)
    first, count = _starts(buffer, n_step, frames)
    problem = "the buffer holds no whole window yet; wait until replay.size is above 0"
    check("replay.sample", problem, lambda: count == 0)
    start = first + (words[:, 0] % jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)
    env = (words[:, 1] % envs).astype(jnp.int32)

    def read(rings: PyTree, row: Array) -> PyTree:
        rows = len(jax.tree.leaves(rings)[0])
        ids = lax.rem(row, jnp.int32(rows)) * envs + jnp.expand_dims(env, range(1, row.ndim))
        return lazy.materialize(lazy.of(rings, ids=jnp.where(count > 0, ids, -1), batch_axes=2))

    def window(first_offset: int, length: int) -> Array:
        return (
            start[:, None] + jnp.arange(first_offset, first_offset + length, dtype=jnp.int32)[None]
        )

    action, spares = read((buffer.steps.action, buffer.steps.spares), start)
    rewards, endings = read((buffer.steps.reward, buffer.steps.ending), window(0, n_step))
    steps = 1 + _leading(endings[:, :-1] == _GOES_ON)
    taken = jnp.arange(n_step)[None] < steps[:, None]
    terminated = (taken & (endings == _TERMINATED)).any(1)
    powers = jnp.stack([gamma.astype(jnp.float32) ** k for k in range(n_step + 1)])

    earlier = window(1 - frames, frames - 1)[:, ::-1]
    age = _leading((earlier >= 0) & (read(buffer.steps.ending, earlier.clip(0)) == _GOES_ON))

    def stack(ahead: Array | int) -> PyTree:
        # Within an episode, rows follow each other, and a truncation's spare row comes next.
        offsets = jnp.reshape(ahead, (-1, 1)) + jnp.arange(1 - frames, 1, dtype=jnp.int32)[None]
        offsets = jnp.clip(offsets, -age[:, None], (steps - terminated)[:, None])
        return read(buffer.obs, (start + spares)[:, None] + offsets)

    return Batch(
        obs=stack(0),
        action=action,
        reward=jnp.where(taken, powers[None, :-1] * rewards, 0).sum(1),
        discount=jnp.where(count > 0, jnp.where(terminated, 0, powers[steps]), jnp.nan),
        terminated=terminated,
        next_obs=stack(steps),
    )


def _leading(flags: Array) -> Array:
    """How many of each row's flags are true before its first false one."""
    width = flags.shape[1]
    return jnp.where(flags, width, jnp.arange(width, dtype=jnp.int32)[None]).min(1, initial=width)
