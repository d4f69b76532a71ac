"""Running statistics, with which an agent learns in any units of observations and rewards.

- `statistics`: the result of `init` or of an update. With None, nothing is normalized.
- `obs`: a pytree of arrays, with one leading axis for `init` and otherwise any.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample import returns
from policysample._core.errors import names_errors, value_error
from policysample._core.types import PyTree
from policysample.agents.rollout import Envs

__all__ = [
    "Statistics",
    "init",
    "scale_rewards",
    "select",
    "standardize",
    "update",
    "update_returns",
]

# Both are in standard deviations: where an observation is clipped, and the most that is left of the
# mean return. Taking all of the mean away would end the optimism that explores a task of penalties.
_CLIP, _MOST_OFFSET = 10.0, 5.0


class Statistics(NamedTuple):
    """The moments of the samples so far, which stay accurate in float32 however long a run is.

    Attributes:
        count: the number of samples.
        mean: their mean.
        variance: their variance.
        lost: what rounding has left out of those three. Late in a run, a batch moves them by less
            than float32 resolves, so the increments wait until they add up (Kahan summation).
    """

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    variance: jax.Array
    lost: tuple[jax.Array, ...]


class _IntegerStatistics(Statistics):
    """Those of integers other than uint8, which a user's own network may read as indices."""


def init(obs: PyTree, *, integers: bool = False) -> PyTree:
    """Return `Statistics` for each floating-point or uint8 leaf, at first those of this batch.

    Other integers get them with `integers`, for a built-in network. The other leaves get None.
    """

    def start(x: jax.Array) -> Statistics | None:
        is_quantity = jnp.issubdtype(x.dtype, jnp.floating) or x.dtype == jnp.uint8
        if not (is_quantity or (integers and jnp.issubdtype(x.dtype, jnp.integer))):
            return None
        first, zero = x[0].astype(jnp.float32), jnp.float32(0)
        zeros = jnp.zeros_like(first)
        kind = Statistics if is_quantity else _IntegerStatistics
        empty = kind(zero, first, zeros, (zero, zeros, zeros))
        return _with_samples(x, empty)._replace(count=zero, lost=empty.lost)

    return jax.tree.map(start, obs)


def update(statistics: PyTree, obs: PyTree) -> PyTree:
    """Return the statistics with these samples added."""
    if statistics is None:
        return None
    return jax.tree.map(lambda x, moments: moments and _with_samples(x, moments), obs, statistics)


@names_errors
def select(obs: PyTree, keys: tuple[str, ...] | None) -> PyTree:
    """Return a dict of these `keys` of `obs`, or with None all of it."""
    if keys is None:
        return obs
    if not (isinstance(obs, Mapping) and obs.keys() >= {*keys}):
        has = f"the keys {[*obs]}" if isinstance(obs, Mapping) else "no keys, since it is no dict"
        raise value_error(
            f"obs_keys or critic_obs_keys asks for {[*keys]}, but the observation has {has}"
        )
    return {key: obs[key] for key in keys}


def standardize(
    statistics: PyTree, obs: PyTree, *, integers: bool = True, keys: tuple[str, ...] | None = None
) -> PyTree:
    """Return `(obs - mean) / std` in float32, clipped to 10 each way.

    A feature that the statistics have never seen vary gives 0, whatever its value is now. Without
    `integers`, those other than uint8 pass unchanged, as a user's own network gets them. With
    `keys`, it takes and returns only those that `select` does.

    Examples:
        >>> normalization, obs = ps.agents.normalization, jnp.array([1000.0, 3000.0])
        >>> print(normalization.standardize(normalization.init(obs), obs).round(3))
        [-1.  1.]
    """

    def standard(x: jax.Array, moments: Statistics | None) -> jax.Array:
        if moments is None or (isinstance(moments, _IntegerStatistics) and not integers):
            return x
        axes = tuple(range(x.ndim - moments.mean.ndim))
        mean, variance = (jnp.expand_dims(lax.stop_gradient(y), axes) for y in moments[1:3])
        # The floor is the mean's own rounding error, where a fixed one would suit only some units.
        scale = lax.rsqrt(jnp.maximum(variance, (1e-7 * mean) ** 2 + 1e-30))
        scale = jnp.where(variance == 0, 0, scale)
        return jnp.clip((x.astype(jnp.float32) - mean) * scale, -_CLIP, _CLIP)

    obs = select(obs, keys)
    if statistics is None:
        return obs
    return jax.tree.map(standard, obs, select(statistics, keys))


def update_returns(
    statistics: Statistics | None, envs: Envs, rewards: jax.Array, ended: jax.Array, gamma: float
) -> tuple[Statistics | None, Envs]:
    """Return the statistics and the `envs` after steps with these `rewards` and `ended`, `[T, N]`.

    Each step adds its episode's sum so far, discounted by `gamma`. Start from `init(jnp.zeros(1))`.
    """
    if statistics is None:
        return None, envs
    starts = jnp.roll(ended, 1, 0).at[0].set(False)
    # A sum over the past is a return in reversed time.
    totals = returns.discounted(
        rewards=rewards[::-1].astype(jnp.float32),
        next_values=jnp.broadcast_to(envs.discounted_return[None], rewards.shape),
        terminated=starts[::-1],
        truncated=jnp.zeros_like(starts),
        gamma=gamma,
    )
    envs = envs._replace(discounted_return=jnp.where(ended[-1], 0, totals[0]))
    return _with_samples(totals, statistics), envs


def scale_rewards(
    statistics: Statistics | None, rewards: jax.Array, discounts: jax.Array
) -> jax.Array:
    """Return `rewards` in deviations of the discounted return, which keeps the best policy.

    What the mean return has beyond 5 deviations is taken from every value, as a constant potential.
    `discounts` are the weights of the next values in the rewards' targets, and 0 at a termination.
    """
    rewards = rewards.astype(jnp.float32)
    if statistics is None:
        return rewards
    mean, variance = lax.stop_gradient(statistics[1:3])
    std = jnp.sqrt(jnp.maximum(variance, (1e-5 * mean) ** 2 + 1e-30))
    offset = mean - jnp.clip(mean, -_MOST_OFFSET * std, _MOST_OFFSET * std)
    return (rewards - offset * (1 - discounts.astype(jnp.float32))) / std


def _with_samples(x: jax.Array, statistics: Statistics) -> Statistics:
    """The formula of Chan, Golub and LeVeque."""
    count, mean, variance, lost = statistics
    axes = tuple(range(x.ndim - mean.ndim))
    added = jnp.float32(math.prod(x.shape[: len(axes)]))
    # Measured from the old mean, a constant feature is exactly zero, and so is its variance.
    x, weight = x.astype(jnp.float32), added / (count + added)
    shift = (x - jnp.expand_dims(mean, axes)).mean(axes)
    # Each pass reads `x` itself, since XLA would store deviations that both of them used.
    batch_variance = jnp.square(x - jnp.expand_dims(mean + shift, axes)).mean(axes)
    spread = batch_variance + (1 - weight) * shift**2
    increments = (added, weight * shift, weight * (spread - variance))
    (count, mean, variance), lost = zip(*map(_add, statistics[:3], lost, increments), strict=True)
    return type(statistics)(count, mean, variance, lost)


def _add(total: jax.Array, lost: jax.Array, increment: jax.Array) -> tuple[jax.Array, jax.Array]:
    increment = increment + lost
    after = total + increment
    return after, increment - (after - total)
