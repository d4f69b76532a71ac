"""Sample transitions, and build their frame stacks and n-step windows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample import lazy, random
from policysample._core.arguments import as_count, as_float
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike, PyTree
from policysample.replay._buffer import CONTINUES, MOST_ADDS, TERMINATED, Buffer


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
    """

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    terminated: Array
    next_obs: PyTree


@public
def size(buffer: Buffer, *, n_step: int = 1, frames: int | None = None) -> Array:
    """Count the transitions that `sample` can choose among, with the same options.

    A step counts once `n_step` later steps have been added, and for as long as all its frames are
    still in the buffer.

    Args:
        buffer: the replay buffer.
        n_step: the number of rewards in a transition.
        frames: the number of observations in a frame stack, or None for no stacking.

    Returns:
        An int32 scalar. Wait until it is above 0 before you call `sample`.

    Examples:
        >>> buffer = ps.replay.init(obs=jnp.zeros((8, 3)), action=jnp.zeros(8), capacity=800)
        >>> print(ps.replay.size(buffer, n_step=3) >= 256)
        False
    """
    _, count = _starts(buffer, *_window(buffer, n_step, frames))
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
    """Sample transitions uniformly, with replacement.

    Args:
        key: a JAX key or a `Stream`. Row `i` reads its random words `2i` and `2i + 1`.
        buffer: the replay buffer.
        batch_size: the number of transitions, `B`; a static integer.
        gamma: the discount, a scalar.
        n_step: the number of rewards to sum before bootstrapping; a static integer.
        frames: the number of consecutive observations to stack, or None for no stacking.

    Returns:
        A `Batch` of arrays `[B, ...]`. While `size` is 0, all its floating-point arrays hold NaN.

    Raises:
        ValueError: if `n_step + frames` is more steps than the buffer holds of each environment.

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
    gamma = as_float("gamma", gamma)
    if gamma.ndim:
        raise value_error(f"gamma must be a scalar, got shape {gamma.shape}")
    words = random.bits(key, (as_count("batch_size", batch_size), 2))
    batch = _sample(words, buffer, gamma, *_window(buffer, n_step, frames))
    if frames is not None:
        return batch
    obs, next_obs = jax.tree.map(lambda x: x[:, 0], (batch.obs, batch.next_obs))
    return batch._replace(obs=obs, next_obs=next_obs)


def _window(buffer: Buffer, n_step: int, frames: int | None) -> tuple[int, int]:
    n_step = as_count("n_step", n_step, least=1)
    frames = as_count("frames", 1 if frames is None else frames, least=1)
    if n_step + frames > (length := len(buffer.steps.reward)):
        raise value_error(
            f"n_step + frames must be at most the {length} steps that the buffer "
            f"holds of each environment, got {n_step} + {frames}"
        )
    return n_step, frames


def _starts(buffer: Buffer, n_step: int, frames: int) -> tuple[Array, Array]:
    """The first step at which a window may start, and the number of such steps."""
    length, rows = len(buffer.steps.reward), len(jax.tree.leaves(buffer.obs)[0])
    oldest = jnp.maximum(buffer.added - length, 0)
    spares = (buffer.spares - buffer.steps.spares[oldest % length]).max()
    # A step holds one row or two. Either bound leaves none that was overwritten.
    oldest = jnp.maximum(oldest, buffer.added - jnp.maximum(rows - spares, rows // 2))
    first = jnp.where(oldest > 0, oldest + frames - 1, 0)
    count = jnp.maximum(buffer.added - n_step - first, 0)
    return first, jnp.where(buffer.added > MOST_ADDS, 0, count)


@jax.jit(static_argnums=(3, 4))
def _sample(words: Array, buffer: Buffer, gamma: Array, n_step: int, frames: int) -> Batch:
    envs = len(buffer.spares)
    first, count = _starts(buffer, n_step, frames)
    check("add was called more than 2**30 times", lambda: buffer.added > MOST_ADDS)
    problem = "the buffer holds no whole window yet; wait until replay.size is above 0"
    check(problem, lambda: count == 0)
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
    steps = 1 + _count_leading_true(endings[:, :-1] == CONTINUES)
    taken = jnp.arange(n_step)[None] < steps[:, None]
    terminated = (taken & (endings == TERMINATED)).any(1)
    powers = jnp.stack([gamma.astype(jnp.float32) ** k for k in range(n_step + 1)])

    earlier = window(1 - frames, frames - 1)[:, ::-1]
    age = _count_leading_true(
        (earlier >= 0) & (read(buffer.steps.ending, earlier.clip(0)) == CONTINUES)
    )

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


def _count_leading_true(flags: Array) -> Array:
    """How many of each row's flags are true before its first false one."""
    width = flags.shape[1]
    return jnp.where(flags, width, jnp.arange(width, dtype=jnp.int32)[None]).min(1, initial=width)
