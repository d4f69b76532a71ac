"""A validated trajectory, and sums along it that stop where an episode does."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_flags, as_float, as_scalar_or_like, per_row
from policysample._core.arrays import promote_and_broadcast
from policysample._core.autodiff import with_transpose
from policysample._core.errors import value_error
from policysample._core.types import Array, ArrayLike, PyTree
from policysample._kernels.xla import recurrence

_Pair = tuple[Array, Array]


class Steps(NamedTuple):
    rewards: Array
    next_values: Array
    terminated: Array
    truncated: Array
    gamma: Array
    is_last: Array | np.ndarray

    @property
    def stops(self) -> Array:
        """The steps that end an episode or the arrays."""
        return self.terminated | self.truncated | self.is_last

    def one_step(self, weight: Array | float = 1.0) -> Array:
        """The reward, plus `weight` times the discounted next value."""
        rewards, next_values, gamma = promote_and_broadcast(
            self.rewards, self.next_values, self.gamma
        )
        return rewards + scaled(jnp.where(self.terminated, 0, gamma * weight), next_values)

    def decays(self, lam: Array | float = 1.0) -> Array:
        """The factor by which each step discounts the return of the next."""
        gamma, lam, _ = promote_and_broadcast(self.gamma, jnp.asarray(lam), self.rewards)
        return jnp.where(self.stops, 0, scaled(gamma, lam))


def as_steps(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    stop_gradient: bool,
    **others: ArrayLike,
) -> tuple[Any, ...]:
    """The `Steps`, and then the other numbers for each step, which are not yet broadcast."""
    rewards = as_float("rewards", rewards)
    if rewards.ndim == 0:
        raise value_error("rewards must have shape [T, ...], got a scalar")
    terminated = per_row("terminated", as_flags("terminated", terminated), rewards.shape)
    truncated = per_row("truncated", as_flags("truncated", truncated), rewards.shape)
    numbers = {"next_values": next_values, "gamma": gamma, **others}
    next_values, gamma, *rest = (as_scalar_or_like(*item, rewards) for item in numbers.items())
    time = np.expand_dims(np.arange(len(rewards)), tuple(range(1, rewards.ndim)))
    arrays = Steps(rewards, next_values, terminated, truncated, gamma, time == len(time) - 1), *rest
    return lax.stop_gradient(arrays) if stop_gradient else arrays


@jax.custom_jvp
def scaled(weight: Array, x: Array) -> Array:
    """`weight * x`, which is zero for a weight of zero even if `x` is NaN."""
    return jnp.where(weight == 0, 0, weight * x)


@jax.custom_jvp
def weighted(ratio: Array, x: Array) -> Array:
    """`scaled`, which is also zero for an `x` of zero if an unclipped ratio has overflowed."""
    return scaled(jnp.where(x == 0, jnp.minimum(ratio, 1), ratio), x)


def _product_rule(product: Callable[..., Array], primals: _Pair, tangents: _Pair) -> _Pair:
    """Differentiating the selects would lose a weight's gradient at 0, as at `lam=1`."""
    a, b, a_dot, b_dot = promote_and_broadcast(*primals, *tangents)
    return product(*primals), _tangent_times(a_dot, b) + _tangent_times(b_dot, a)


def _tangent_times(tangent: Array, factor: Array) -> Array:
    """Zero on either side gives zero, so that no NaN leaves its episode in either direction."""
    finite = jnp.isfinite(factor)

    def marked(x: Array) -> list[Array]:
        x = jnp.where((factor == 0) & ~jnp.isfinite(x), 0, x)
        return [jnp.where(finite | (x == 0), x, jnp.nan)]

    return with_transpose(marked, marked, tangent)[0] * jnp.where(finite, factor, 1)


scaled.defjvp(functools.partial(_product_rule, scaled))
weighted.defjvp(functools.partial(_product_rule, weighted))


def sum_backwards(
    coefficients: Callable[..., _Pair], *inputs: PyTree, times: Callable[..., Array] = scaled
) -> Array:
    """`x[t] = terms[t] + decays[t] * x[t + 1]`, where an elementwise `coefficients` gives both."""
    return recurrence.sum_backwards(
        lambda *x: promote_and_broadcast(*coefficients(*x)), inputs, times
    )
