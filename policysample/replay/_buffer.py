"""The ring buffers that hold the steps, and writing to them.

Step `t` lies in slot `t` of `steps`, and its observation in row `t + spares` of `obs`, both modulo
their lengths. A truncation's final observation takes the row after its step's. Extras lie as the
observations do.

Step numbers are int32, so after the largest they go back by `period`, a whole number of laps. The
steps of that last period find their rows by the numbers that they will then have.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_array, as_count, as_flags
from policysample._core.arrays import upcast_half
from policysample._core.checks import check
from policysample._core.errors import public, type_error, value_error
from policysample._core.sharding import partitioned_by_xla, spec_of, varying_together
from policysample._core.types import Array, ArrayLike, PyTree
from policysample._kernels.replay import priority_tree
from policysample._kernels.replay.rings import wrap

CONTINUES, TERMINATED, TRUNCATED = range(3)
# A truncation's final observation takes a row of its own. This many steps share one spare row.
_STEPS_PER_SPARE_ROW = 16
_LAST_STEP = 2**31 - 1


class _Steps(NamedTuple):
    """`[capacity, num_envs, ...]`. `spares` grows by one with each truncation."""

    action: PyTree
    reward: Array
    ending: Array
    spares: Array


class _Step(NamedTuple):
    """The arguments of `add`, in the stored dtypes."""

    obs: PyTree
    action: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: PyTree
    extras: PyTree
    final_extras: PyTree


class Buffer(NamedTuple):
    """A replay buffer. Make one with `init`.

    Attributes:
        added: the number of calls of `add` so far, an int32 scalar. After 2**31 - 1 calls it stays
            at 2**30 or above, and no longer counts them. The other fields are private.
    """

    obs: PyTree
    steps: _Steps
    spares: Array
    added: Array
    extras: PyTree = None
    priorities: priority_tree.Tree | None = None


@public
def init(
    *, obs: PyTree, action: PyTree, capacity: int, extras: PyTree = None, prioritized: bool = False
) -> Buffer:
    """Make an empty replay buffer.

    If more than one step in 16 is truncated, the final observations of those episodes take the
    room of the oldest steps. At least half of `capacity` is always kept.

    Args:
        obs: an example of the observations that `add` will get: a pytree of arrays
            `[num_envs, ...]`. Only the shapes and dtypes are used.
        action: an example of the actions, in the same form.
        capacity: the number of steps to hold over all environments. It is rounded up to a multiple
            of `num_envs`.
        extras: an example of anything else to store with each step, in the same form, such as
            log-probabilities, action masks, keys or a recurrent carry.
        prioritized: whether to keep a priority for each step, for `sample_prioritized`.

    Returns:
        An empty `Buffer`.

    Raises:
        ValueError: if `capacity` is above 2**30 (2**28 if `prioritized`), or holds fewer than two
            steps of each environment.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8, int), capacity=800)
        >>> print(ps.replay.size(buffer))
        0
    """
    capacity = as_count("capacity", capacity, least=1)
    examples = [np.asarray(x) if _is_list_of_numbers(x) else x for x in (obs, action, extras)]
    obs, action, extras = examples
    shapes = [np.shape(x) for x in jax.tree.leaves(examples)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise value_error(
            f"obs, action and any extras must be arrays with one leading axis of environments, "
            f"got shapes {shapes}"
        )
    envs = shapes[0][0]
    length = -(-capacity // envs)
    bits = 28 if prioritized else 30  # An index must tell a step from those that overwrite it.
    if length < 2 or capacity > 2**bits:
        raise value_error(
            f"capacity must hold two steps of each of the {envs} environments, "
            f"and be at most 2**{bits}, got {capacity}"
        )

    def empty(tree: PyTree, rows: int) -> PyTree:
        dtype_of = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
        return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), dtype_of(x.dtype)), tree)

    scalars = (jnp.zeros((length, envs), dtype) for dtype in (jnp.float32, jnp.int8, jnp.int32))
    rows = length + length // _STEPS_PER_SPARE_ROW + 2
    return Buffer(
        obs=empty(obs, rows),
        steps=_Steps(empty(action, length), *scalars),
        spares=jnp.zeros(envs, jnp.int32),
        added=jnp.int32(0),
        extras=empty(extras, rows),
        priorities=priority_tree.zeros(length * envs) if prioritized else None,
    )


def period(buffer: Buffer) -> int:
    """The number of steps after which step numbers and indices repeat."""
    length, envs = buffer.steps.reward.shape
    return length * max((2**30 - 1) // (length * envs), 1)


def count_rows(buffer: Buffer) -> int:
    """The length of the rings of observations and extras."""
    return len(jax.tree.leaves(buffer.obs)[0])


def row_of(buffer: Buffer, step: Array, spares: Array) -> Array:
    """The row of a step's observation."""
    number = jnp.where(step > _LAST_STEP - period(buffer), step - period(buffer), step)
    return wrap(number, spares, count_rows(buffer))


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
    extras: PyTree = None,
    final_extras: PyTree = None,
) -> Buffer:
    """Store one step of every environment, overwriting the oldest once the buffer is full.

    Inside `scan`, or a `jit` that donates the buffer, this writes in place, at a cost that does not
    depend on the capacity. Elsewhere JAX copies the buffer. In a prioritized buffer, the new steps
    get the largest priority so far, which starts at 1.

    Args:
        obs: the observations at which the actions were taken, a pytree of `[num_envs, ...]`. Unless
            an episode ended, they are the previous call's `final_obs`; if not, `interrupt` first.
        action: the actions, a pytree of `[num_envs, ...]`.
        reward: their rewards, `[num_envs]`.
        terminated: whether each episode reached a terminal state, `[num_envs]`.
        truncated: whether each episode was cut off, as by a time limit, `[num_envs]`.
        final_obs: the observations that the actions led to, before any reset; shaped like `obs`.
        extras: what goes with `obs`, if `init` was given `extras`.
        final_extras: what goes with `final_obs`, shaped like `extras`. It is kept only where an
            episode is truncated, as that step's `next_extras`.

    Returns:
        The `Buffer` with the step in it.

    Raises:
        ValueError: if a structure or a shape differs from the examples given to `init`, or a number
            lies beyond the stored dtype. A traced one becomes infinite, and `checked` names it.
        TypeError: if an array does not fit the dtype that is stored.

    Examples:
        >>> obs, no = jnp.zeros((8, 3)), jnp.zeros(8, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800)
        >>> buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.ones(8),
        ...     terminated=no, truncated=no, final_obs=obs)
        >>> print(buffer.added)
        1
    """
    if buffer.extras is None and jax.tree.leaves((extras, final_extras)):
        raise value_error("the buffer has no room for extras; give replay.init an example of them")
    if jax.tree.leaves(buffer.extras) and (extras is None or final_extras is None):
        raise value_error(
            "the buffer stores extras, so it needs both extras and final_extras; "
            "if you never read next_extras, pass the same arrays as both"
        )
    flags = buffer.steps.ending
    step = _Step(
        _as_row("obs", obs, buffer.obs),
        _as_row("action", action, buffer.steps.action),
        _as_row("reward", reward, buffer.steps.reward),
        _as_row("terminated", as_flags("terminated", terminated), flags),
        _as_row("truncated", as_flags("truncated", truncated), flags),
        _as_row("final_obs", final_obs, buffer.obs),
        _as_row("extras", extras, buffer.extras),
        _as_row("final_extras", final_extras, buffer.extras),
    )
    return _add(buffer, step)


def _as_row(name: str, row: PyTree, stored: PyTree) -> PyTree:
    """`row`, checked against one row of `stored` and cast to its dtypes."""
    structure: Any
    rings, structure = jax.tree.flatten_with_path(stored)
    try:
        parts = structure.flatten_up_to(row)
    except ValueError:
        raise value_error(
            f"{name} must have the structure {structure}, got {jax.tree.structure(row)}"
        ) from None
    rows = []
    for (path, ring), part in zip(rings, parts, strict=True):
        label = name + jax.tree_util.keystr(path)
        x = _as_host_or_array(label, part)
        if x.shape != ring.shape[1:]:
            raise value_error(f"{label} must have shape {ring.shape[1:]}, got {x.shape}")
        rows.append(_cast(label, x, ring.dtype))
    return structure.unflatten(rows)


def _as_host_or_array(name: str, value: Any) -> Array | np.ndarray:
    """Host numbers stay in NumPy, since with x64 off JAX would narrow them without a word."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        with contextlib.suppress(ValueError):
            if (x := np.asarray(value)).dtype.kind in "iuf":
                return x
    for leaf in jax.tree.leaves(value):  # A list may mix NumPy's numbers with JAX's.
        if isinstance(leaf, np.ndarray | np.number) and leaf.dtype.kind in "iuf":
            _cast(name, np.asarray(leaf), jax.dtypes.canonicalize_dtype(leaf.dtype))
    return as_array(name, value)


def _cast(name: str, x: Array | np.ndarray, dtype: Any) -> Array:
    """`x` in the stored dtype, which may round it, but may not wrap it or make it infinite."""
    if x.dtype == dtype:
        return jnp.asarray(x)
    own: Any = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    rounds = jnp.issubdtype(dtype, jnp.floating) and not jnp.issubdtype(own, jnp.complexfloating)
    if is_key(own) or is_key(dtype) or not (rounds or np.can_cast(own, dtype)):
        raise type_error(f"{name} must fit dtype {dtype}, got {own}")
    if isinstance(x, jax.Array) and jnp.issubdtype(own, jnp.number) and not _is_wider(own, dtype):
        return x.astype(dtype)
    problem = f"{name} holds a number beyond {dtype}, in which the buffer stores it"
    if isinstance(x, jax.core.Tracer):
        check(problem, lambda: _overflows(upcast_half(x), upcast_half(x.astype(dtype))))
        return x.astype(dtype)
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore", invalid="ignore"):
        stored = x.astype(dtype)
        if (_overflows(x, stored) if rounds else stored != x).any():
            remedy = "scale it, or give replay.init a wider example; 64 bits need jax_enable_x64"
            raise value_error(f"{problem}; {remedy}")
    return jnp.asarray(stored)


def _is_wider(own: np.dtype, stored: np.dtype) -> bool:
    """Whether some finite number of one dtype is beyond the other's range."""
    if not jnp.issubdtype(stored, jnp.floating):
        return False
    limits = jnp.finfo(own) if jnp.issubdtype(own, jnp.floating) else jnp.iinfo(own)
    return float(limits.max) > float(jnp.finfo(stored).max)


def _overflows(x: Any, stored: Any) -> Any:
    """The rows in which a finite number was stored as one that is not."""
    return ((abs(x) < np.inf) & ~(abs(stored) < np.inf)).any(tuple(range(1, x.ndim)))


def is_key(dtype: Any) -> bool:
    """Whether this is the dtype of JAX's typed keys."""
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


@public
def interrupt(buffer: Buffer, where: ArrayLike = True) -> Buffer:
    """End the stored episodes, because the environments were restarted since the last `add`.

    Otherwise the last step would lead to the first observation of another episode. What it did lead
    to was never stored. So its episode is truncated a step earlier, and that step takes its place.

    Args:
        where: whether they were restarted, a boolean scalar.

    Returns:
        The `Buffer`, to which the next step of each environment starts an episode.

    Examples:
        >>> obs, no = jnp.zeros(1), jnp.zeros(1, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800)
        >>> for t in range(3):
        ...     buffer = ps.replay.add(buffer, obs=obs + t, action=no, reward=obs,
        ...         terminated=no, truncated=no, final_obs=obs + t + 1)
        >>> steps = ps.replay.sample_sequences(jax.random.key(0), ps.replay.interrupt(buffer), 1, 2)
        >>> print(steps.next_obs[:, 0], steps.truncated[:, 0])
        [1. 2.] [False  True]
    """
    if (where := as_flags("where", where)).ndim:
        raise value_error(f"where must be a scalar, got shape {where.shape}")
    return _interrupt(buffer, where)


@jax.jit
def _interrupt(buffer: Buffer, where: Array) -> Buffer:
    return partitioned_by_xla(_rewrite, buffer, where, out_specs=jax.tree.map(spec_of, buffer))


def _rewrite(buffer: Buffer, where: Array) -> Buffer:
    """Write the last two steps again, with an open last one replaced by the one before it."""
    length, first = len(buffer.steps.reward), jnp.maximum(buffer.added - 2, 0)

    def read(rings: PyTree, row: Array) -> PyTree:
        return jax.tree.map(lambda x: x[row, jnp.arange(x.shape[1])], rings)

    def stored(number: Array) -> tuple[_Step, Array]:
        action, reward, ending, spares = read(buffer.steps, number % length)
        row, rings = row_of(buffer, number, spares), (buffer.obs, buffer.extras)
        obs, extras = read(rings, row)
        final_obs, final_extras = read(rings, wrap(row, 1, count_rows(buffer)))
        ended, cut = ((ending == kind).astype(ending.dtype) for kind in (TERMINATED, TRUNCATED))
        return _Step(obs, action, reward, ended, cut, final_obs, extras, final_extras), spares

    def if_open(x: Array, otherwise: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_open, range(1, x.ndim)), x, otherwise)

    (before, spares), (last, _) = stored(first), stored(first + 1)
    is_open = where & (buffer.added > 1) & (last.terminated + last.truncated == 0)
    before = before._replace(truncated=if_open(jnp.ones_like(last.truncated), before.truncated))
    rewound = buffer._replace(added=first, spares=spares, priorities=None)
    steps = jax.tree.map(lambda x, y: jnp.stack([x, if_open(x, y)]), before, last)
    # A loop starts once all is read. Writes that fused with the reads would copy the whole buffer.
    after, _ = lax.scan(lambda x, y: (_write(x, y), None), *varying_together((rewound, steps)))
    # A lone step has none before it.
    empties = where & (buffer.added == 1)
    return after._replace(
        added=jnp.where(empties, 0, buffer.added),
        spares=jnp.where(empties, 0, after.spares),
        priorities=buffer.priorities,
    )


@jax.jit
def _add(buffer: Buffer, step: _Step) -> Buffer:
    return partitioned_by_xla(_write, buffer, step, out_specs=jax.tree.map(spec_of, buffer))


def _write(buffer: Buffer, step: _Step) -> Buffer:
    obs, action, reward, terminated, truncated, final_obs, extras, final_extras = step
    (length, envs), rows = buffer.steps.reward.shape, count_rows(buffer)
    ending = jnp.where(terminated > 0, TERMINATED, truncated * TRUNCATED)
    is_truncation = ending == TRUNCATED
    slot = lax.rem(buffer.added, jnp.int32(length))
    row = row_of(buffer, buffer.added, buffer.spares)
    spare_row = jnp.where(is_truncation, jnp.where(row + 1 < rows, row + 1, 0), rows)

    def store(ring: Array, x: Array, final: Array) -> Array:
        ring = ring.at[row, jnp.arange(envs)].set(x, mode="promise_in_bounds")
        return ring.at[spare_row, jnp.arange(envs)].set(final, mode="drop")

    def write(ring: Array, x: Array) -> Array:
        return lax.dynamic_update_index_in_dim(ring, x, slot, 0, allow_negative_indices=False)

    if buffer.priorities is not None:
        priorities = priority_tree.fill(buffer.priorities, slot * envs, envs, size=length * envs)
        buffer = buffer._replace(priorities=priorities)
    last_period = _LAST_STEP - period(buffer) + 1
    added = jnp.where(buffer.added == _LAST_STEP, last_period, buffer.added + 1)
    shift = jnp.where(added == last_period, jnp.int32(period(buffer) % rows), 0)
    return buffer._replace(
        obs=jax.tree.map(store, buffer.obs, obs, final_obs),
        steps=jax.tree.map(write, buffer.steps, _Steps(action, reward, ending, buffer.spares)),
        spares=wrap(buffer.spares + is_truncation, shift, rows),
        added=added,
        extras=jax.tree.map(store, buffer.extras, extras, final_extras),
    )
