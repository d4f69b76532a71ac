"""Sample transitions and sequences, and build their frame stacks and n-step windows."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from policysample import random
from policysample._core.arguments import as_count, as_float
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike, PyTree
from policysample._kernels.replay.rings import read_rings, read_runs, wrap
from policysample.replay._buffer import (
    CONTINUES,
    TERMINATED,
    TRUNCATED,
    Buffer,
    count_rows,
    is_key,
    row_of,
)

_MAX_PRODUCTS = 64


class Batch(NamedTuple):
    """A batch of sampled transitions. The n-step target is `reward + discount * value(next_obs)`.

    Attributes:
        obs: the observations, `[B, ...]`. With `frames` they are `[B, frames, ...]`, oldest first,
            and an episode's first observation is repeated in place of any frames before it.
        action: the actions taken at `obs`, `[B, ...]`.
        reward: the discounted sum of the window's `k` rewards, `[B]`. `k` is `n_step`, or less if
            the episode ends first.
        discount: `gamma**k`, or 0 after a termination, `[B]`.
        terminated: whether the window ended in a termination, `[B]`.
        next_obs: the observations that the windows led to, shaped like `obs`. A terminal
            observation is not stored, as nothing bootstraps from it; the one before is used.
        extras: the extras that go with `obs`, `[B, ...]` and never stacked; None if the buffer
            stores none.
        next_extras: those that go with `next_obs`. After a truncation they are `final_extras`.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    terminated: Array
    next_obs: PyTree
    extras: PyTree = None
    next_extras: PyTree = None


class Sequences(NamedTuple):
    """Consecutive steps of one environment in each column, as arrays `[length, B, ...]`.

    Attributes:
        obs: the observations.
        action: the actions taken at `obs`.
        reward: their rewards.
        terminated: whether the step reached a terminal state.
        truncated: whether the episode was cut off after the step, and did not terminate.
        next_obs: the observations that the actions led to, before any reset. A terminal
            observation is not stored, as nothing bootstraps from it; the one before is used.
        extras: the extras that go with `obs`; None if the buffer stores none.
        next_extras: those that go with `next_obs`. After a truncation they are `final_extras`.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: PyTree
    extras: PyTree = None
    next_extras: PyTree = None


_Sampled = TypeVar("_Sampled", Batch, Sequences)


@public
def size(buffer: Buffer, *, n_step: int = 1, frames: int | None = None) -> Array:
    """Return how many transitions `sample` can choose among with these options, as an int32.

    A step counts once `n_step` later steps have been added, and for as long as all its frames are
    still in the buffer. Wait until the count is above 0 before you sample.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8), capacity=800)
        >>> print(ps.replay.size(buffer, n_step=3) >= 256)
        False
    """
    _, count = starts(buffer, *as_window(buffer, n_step, frames))
    return count * len(buffer.spares)


@public
def sample(
    key: random.Key,
    buffer: Buffer,
    batch_size: int,
    *,
    gamma: ArrayLike,
    n_step: int = 1,
    frames: int | None = None,
) -> Batch:
    """Return a `Batch` of transitions, drawn uniformly and with replacement.

    Row `i` reads the key's random words `2i` and `2i + 1`. While `size` is 0, all the
    floating-point arrays hold NaN.

    Examples:
        >>> obs, no = jnp.zeros((8, 3)), jnp.zeros(8, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800)
        >>> for _ in range(3):
        ...     buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.ones(8),
        ...         terminated=no, truncated=no, final_obs=obs)
        >>> batch = ps.replay.sample(jax.random.key(0), buffer, 2, gamma=0.5, n_step=2, frames=4)
        >>> print(batch.obs.shape, batch.reward, batch.discount)
        (2, 4, 3) [1.5 1.5] [0.25 0.25]
    """
    gamma = as_scalar("gamma", gamma)
    words = random.bits(key, (as_count("batch_size", batch_size), 2))
    return _sample(words, buffer, gamma, *as_window(buffer, n_step, frames))


@public
def sample_sequences(key: random.Key, buffer: Buffer, batch_size: int, length: int) -> Sequences:
    """Return `Sequences` of `length` consecutive steps, drawn as `sample` draws transitions.

    A sequence may cross the end of an episode, which `terminated` or `truncated` marks. It never
    joins the newest steps to the oldest. `size(buffer, n_step=length)` counts the choices. `length`
    is static, and must be below the number of steps that the buffer holds of each environment.

    Examples:
        >>> obs, no = jnp.zeros((8, 3)), jnp.zeros(8, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800)
        >>> for t in range(4):
        ...     buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.full(8, t),
        ...         terminated=no, truncated=no, final_obs=obs)
        >>> steps = ps.replay.sample_sequences(jax.random.key(0), buffer, 2, 3)
        >>> print(steps.obs.shape, steps.reward[:, 0])
        (3, 2, 3) [0. 1. 2.]
    """
    if (length := as_count("length", length, least=1)) >= (held := len(buffer.steps.reward)):
        raise value_error(
            f"length must be below the {held} steps that the buffer holds of each environment, "
            f"got {length}"
        )
    words = random.bits(key, (as_count("batch_size", batch_size), 2))
    return _sample_sequences(words, buffer, length)


def as_scalar(name: str, value: ArrayLike) -> Array:
    """One floating-point number."""
    if (x := as_float(name, value)).ndim:
        raise value_error(f"{name} must be a scalar, got shape {x.shape}")
    return x


def as_window(buffer: Buffer, n_step: int, frames: int | None) -> tuple[int, int | None]:
    """Check `n_step` and `frames`, and that the buffer has room for them."""
    n_step = as_count("n_step", n_step, least=1)
    frames = None if frames is None else as_count("frames", frames, least=1)
    if n_step + (frames or 1) > (length := len(buffer.steps.reward)):
        raise value_error(
            f"n_step + frames must be at most the {length} steps that the buffer "
            f"holds of each environment, got {n_step} + {frames or 1}"
        )
    return n_step, frames


def starts(buffer: Buffer, n_step: int, frames: int | None) -> tuple[Array, Array]:
    """The first step at which a window may start, and the number of such steps."""
    length, rows = len(buffer.steps.reward), count_rows(buffer)
    oldest = jnp.maximum(buffer.added - length, 0)
    oldest_row = row_of(buffer, oldest, buffer.steps.spares[oldest % length])
    ahead = row_of(buffer, buffer.added, buffer.spares) - wrap(
        oldest_row, buffer.added - oldest, rows
    )
    spares = (ahead % rows).max()
    # Leave out steps whose observations were overwritten. A step takes at most two rows.
    oldest = jnp.maximum(oldest, buffer.added - jnp.maximum(rows - spares, rows // 2))
    first = jnp.where(oldest > 0, oldest + (frames or 1) - 1, 0)
    return first, jnp.maximum(buffer.added - n_step - first, 0)


def check_not_empty(count: Array) -> None:
    """Under `checked`, report that there is no step at which to start."""
    problem = "the buffer holds no whole window yet; wait until replay.size is above 0"
    check(problem, lambda: count == 0)


def _choose(
    words: Array, buffer: Buffer, n_step: int, frames: int | None
) -> tuple[Array, Array, Array]:
    """Each row's first step and its environment, and whether there was any to choose."""
    first, count = starts(buffer, n_step, frames)
    check_not_empty(count)
    start = first + (words[:, 0] % jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)
    return start, (words[:, 1] % len(buffer.spares)).astype(jnp.int32), count > 0


@jax.jit(static_argnums=2)
def _sample_sequences(words: Array, buffer: Buffer, length: int) -> Sequences:
    like, buffer = buffer, _with_key_data(buffer)
    start, env, has_steps = _choose(words, buffer, length, None)
    step = start[None] + jnp.arange(length, dtype=jnp.int32)[:, None]
    action, reward, ending, spares = read_rings(buffer.steps, step, env[None], has_steps)
    row, terminated = row_of(buffer, step, spares), ending == TERMINATED
    structure: Any
    rings, structure = jax.tree.flatten((buffer.obs, buffer.extras))
    pairs = (read_runs(ring, row, row + ~terminated, env[None], has_steps) for ring in rings)
    (obs, extras), (next_obs, next_extras) = map(structure.unflatten, zip(*pairs, strict=True))
    truncated = ending == TRUNCATED
    steps = Sequences(obs, action, reward, terminated, truncated, next_obs, extras, next_extras)
    return _with_keys(steps, like)


@jax.jit(static_argnums=(3, 4))
def _sample(words: Array, buffer: Buffer, gamma: Array, n_step: int, frames: int | None) -> Batch:
    return transitions(buffer, *_choose(words, buffer, n_step, frames), gamma, n_step, frames)


def transitions(
    buffer: Buffer,
    start: Array,
    env: Array,
    has_steps: Array,
    gamma: Array,
    n_step: int,
    frames: int | None,
) -> Batch:
    """The windows that start at these steps of these environments."""
    like, buffer = buffer, _with_key_data(buffer)

    def read(rings: PyTree, row: Array) -> PyTree:
        return read_rings(rings, row, jnp.expand_dims(env, range(1, row.ndim)), has_steps)

    def span(first: int, stop: int) -> Array:
        return jnp.arange(first, stop, dtype=jnp.int32)[None]

    action, spares = read((buffer.steps.action, buffer.steps.spares), start)
    window = start[:, None] + span(0, n_step)
    rewards, endings = read((buffer.steps.reward, buffer.steps.ending), window)
    steps = 1 + _count_leading_true(endings[:, :-1] == CONTINUES)
    taken = span(0, n_step) < steps[:, None]
    terminated = (taken & (endings == TERMINATED)).any(1)
    powers = _powers(gamma.astype(jnp.float32), n_step)
    # Within an episode, rows follow each other, and a truncation's spare row comes next.
    row, last = row_of(buffer, start, spares), steps - terminated

    if frames is None:
        obs, next_obs = read(buffer.obs, row), read(buffer.obs, row + last)
    else:
        earlier = start[:, None] - span(1, frames)
        continues = read(buffer.steps.ending, earlier.clip(0)) == CONTINUES
        age = _count_leading_true((earlier >= 0) & continues)

        def stack(offsets: Array) -> PyTree:
            offsets = jnp.clip(offsets, -age[:, None], last[:, None])
            return read(buffer.obs, row[:, None] + offsets + count_rows(buffer))

        obs, next_obs = stack(span(1 - frames, 1)), stack(span(1 - frames, 1) + steps[:, None])

    batch = Batch(
        obs=obs,
        action=action,
        reward=jnp.where(taken, powers[None, :-1] * rewards, 0).sum(1),
        discount=jnp.where(has_steps, jnp.where(terminated, 0, powers[steps]), jnp.nan),
        terminated=terminated,
        next_obs=next_obs,
        extras=read(buffer.extras, row),
        next_extras=read(buffer.extras, row + last),
    )
    return _with_keys(batch, like)


def _with_key_data(buffer: Buffer) -> Buffer:
    """Keys are read as their words, which can be marked as other integers are."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x.dtype) else x, buffer)


def _with_keys(sampled: _Sampled, buffer: Buffer) -> _Sampled:
    def wrapped(x: Array, ring: Array) -> Array:
        if not is_key(ring.dtype):
            return x
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(ring))

    rings = {"obs": buffer.obs, "extras": buffer.extras}
    rings |= {f"next_{name}": x for name, x in rings.items()} | {"action": buffer.steps.action}
    fields = {name: jax.tree.map(wrapped, getattr(sampled, name), x) for name, x in rings.items()}
    return sampled._replace(**fields)


def _powers(gamma: Array, n_step: int) -> Array:
    """`gamma**k` from 0 to `n_step`. Products fuse and fold, but each takes time to trace."""
    if n_step <= _MAX_PRODUCTS:
        return jnp.stack([gamma**k for k in range(n_step + 1)])
    return gamma ** jnp.arange(n_step + 1, dtype=gamma.dtype)


def _count_leading_true(flags: Array) -> Array:
    """How many of each row's flags are true before its first false one."""
    width = flags.shape[1]
    return jnp.where(flags, width, jnp.arange(width, dtype=jnp.int32)[None]).min(1, initial=width)
