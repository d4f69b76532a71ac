"""Sample transitions in proportion to their priorities, and change those.

Step `t` of environment `e` has index `t * num_envs + e`, with `t` modulo the buffer's `period`. Its
priority is at that index modulo the capacity.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample._core.arguments import as_count, as_index, as_scalar_or_like
from policysample._core.arrays import upcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.sharding import partitioned_by_xla, spec_of
from policysample._core.types import Array, ArrayLike
from policysample._kernels.replay import priority_tree
from policysample.replay import _windows
from policysample.replay._buffer import Buffer, period
from policysample.replay._windows import Batch

# A full buffer of these still has a sum that float32 holds.
_MAX_PRIORITY = 1e29


@public
def sample_prioritized(
    key: random.Key,
    buffer: Buffer,
    batch_size: int,
    *,
    gamma: ArrayLike,
    beta: ArrayLike = 1.0,
    n_step: int = 1,
    frames: int | None = None,
) -> tuple[Batch, Array, Array]:
    """Sample transitions in proportion to their priorities, independently and with replacement.

    The choice is among the transitions that `size` counts with the same options. One of priority 0
    is never drawn.

    Each row reads a random word for each level of a tree: the capacity's logarithm to base 16,
    rounded up, and at least 2.

    Args:
        buffer: a buffer made with `prioritized=True`.
        beta: the exponent of the importance weights, a scalar. At 1 they undo the priorities' bias.

    Returns:
        `(batch, index, weight)`: a `Batch`, the int32 indices `[B]` for `set_priorities`, and
        `(P / P_least) ** -beta`, `[B]`. `P` is the transition's probability, and `P_least` is the
        least of any that can be drawn. While none can, the floats are NaN and `index` is -1.

    Examples:
        >>> obs, no = jnp.zeros((2, 3)), jnp.zeros(2, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800, prioritized=True)
        >>> for _ in range(2):
        ...     buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.ones(2),
        ...         terminated=no, truncated=no, final_obs=obs)
        >>> buffer = ps.replay.set_priorities(buffer, [0, 1], [1.0, 1e4])
        >>> key = jax.random.key(0)
        >>> _, index, weight = ps.replay.sample_prioritized(key, buffer, 3, gamma=0.9, beta=0.5)
        >>> print(index, weight.round(4))
        [1 1 1] [0.01 0.01 0.01]
    """
    _require_priorities(buffer)
    gamma, beta = _windows.as_scalar("gamma", gamma), _windows.as_scalar("beta", beta)
    shape = as_count("batch_size", batch_size), priority_tree.count_levels(buffer.steps.reward.size)
    uniforms = random.uniform(key, shape, dtype=jnp.float32) + 2**-24
    return _sample(uniforms, buffer, gamma, beta, *_windows.as_window(buffer, n_step, frames))


@public
def set_priorities(buffer: Buffer, index: ArrayLike, priorities: ArrayLike) -> Buffer:
    """Give steps new priorities, which are used as they are: apply any exponent first.

    Of repeated indices the largest priority wins. A step that was overwritten since it was drawn is
    left alone. So is one whose new priority is negative, NaN or above 1e29, which `ps.checked`
    reports. Like `add`, this writes in place inside `scan`, or a `jit` that donates the buffer.

    Args:
        buffer: a replay buffer made with `prioritized=True`.
        index: indices from `sample_prioritized`, of any shape.
        priorities: their priorities, of the same shape or a scalar. They are kept in float32.

    Returns:
        The `Buffer` with the new priorities.

    Examples:
        >>> obs, no = jnp.zeros((8, 3)), jnp.zeros(8, bool)
        >>> buffer = ps.replay.init(obs=obs, action=no, capacity=800, prioritized=True)
        >>> for _ in range(2):
        ...     buffer = ps.replay.add(buffer, obs=obs, action=no, reward=jnp.ones(8),
        ...         terminated=no, truncated=no, final_obs=obs)
        >>> batch, index, _ = ps.replay.sample_prioritized(jax.random.key(0), buffer, 4, gamma=0.9)
        >>> buffer = ps.replay.set_priorities(buffer, index, (abs(batch.reward) + 1e-6) ** 0.6)
    """
    _require_priorities(buffer)
    index = as_index("index", index)
    return _set(buffer, index, as_scalar_or_like("priorities", priorities, index))


def _require_priorities(buffer: Buffer) -> None:
    if buffer.priorities is None:
        raise value_error("the buffer keeps no priorities; make it with prioritized=True")


@jax.jit(static_argnums=(4, 5))
def _sample(
    uniforms: Array, buffer: Buffer, gamma: Array, beta: Array, n_step: int, frames: int | None
) -> tuple[Batch, Array, Array]:
    length, envs = buffer.steps.reward.shape
    first, count = _windows.starts(buffer, n_step, frames)
    _windows.check_not_empty(count)
    low, high = (step % length * envs for step in (first, first + count))
    draw = functools.partial(priority_tree.draw_places, size=length * envs)
    arguments = buffer.priorities, low, high, uniforms
    place, priority, least = partitioned_by_xla(draw, *arguments, out_specs=(jax.P(),) * 3)
    has_steps = least < jnp.inf
    check("every step that can be sampled has priority 0", lambda: ~has_steps)
    start, env = first + (place // envs - first) % length, place % envs
    log_ratio = jnp.log(least) - jnp.log(priority)
    weight = jnp.where(has_steps, jnp.exp(upcast(beta).astype(jnp.float32) * log_ratio), jnp.nan)
    # Make the index depend on the weight, or XLA copies the tree before `set_priorities` writes it.
    index = jnp.where(jnp.isnan(weight), -1, start % period(buffer) * envs + env)
    return _windows.transitions(buffer, start, env, has_steps, gamma, n_step, frames), index, weight


@jax.jit
def _set(buffer: Buffer, index: Array, priorities: Array) -> Buffer:
    length, envs = buffer.steps.reward.shape
    priorities = upcast(lax.stop_gradient(priorities))
    is_index = (index >= 0) & (index < period(buffer) * envs)
    is_priority = (priorities >= 0) & (priorities <= _MAX_PRIORITY)
    check("index {} is not one that sample_prioritized gives", lambda: ~is_index, lambda: index)
    check("a priority is NaN", lambda: jnp.isnan(priorities))
    check("a priority is negative", lambda: priorities < 0)
    check(f"a priority is above {_MAX_PRIORITY:g}", lambda: priorities > _MAX_PRIORITY)

    age = (buffer.added - 1 - index // envs) % period(buffer)
    is_written = is_index & is_priority & (age < jnp.minimum(buffer.added, length))
    places = jnp.where(is_written, index % (length * envs), -1)
    arguments = buffer.priorities, places, jnp.where(is_written, priorities, 0).astype(jnp.float32)
    write = functools.partial(priority_tree.set_weights, size=length * envs)
    specs = jax.tree.map(spec_of, buffer.priorities)
    return buffer._replace(priorities=partitioned_by_xla(write, *arguments, out_specs=specs))
