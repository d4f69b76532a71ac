"""A validated trajectory, and sums along it that stop where an episode does."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_flags, as_float, check_per_row, per_row
from policysample._core.arrays import promote_and_broadcast
from policysample._core.errors import value_error
from policysample._core.types import Array, ArrayLike, PyTree
from policysample._kernels.xla import recurrence
from policysample.returns._products import scaled


class Steps(NamedTuple):
    rewards: Array
    next_values: Array
    terminated: Array
    truncated: Array
    gamma: Array

    @property
    def stops(self) -> Array:
        """The steps that end an episode or the arrays."""
        time = lax.broadcasted_iota(jnp.int32, self.rewards.shape, 0)
        return self.terminated | self.truncated | (time == len(time) - 1)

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
) -> Steps:
    rewards = as_float("rewards", rewards)
    if rewards.ndim == 0:
        raise value_error("rewards must have shape [T, ...], got a scalar")
    ends = [
        per_row(name, as_flags(name, x), rewards.shape)
        for name, x in (("terminated", terminated), ("truncated", truncated))
    ]
    next_values, gamma = as_per_step(rewards, next_values=next_values, gamma=gamma)
    return Steps(rewards, next_values, ends[0], ends[1], gamma)


def as_per_step(rewards: Array, **given: ArrayLike) -> list[Array]:
    """Numbers for each step, which stay as small as they were given."""
    arrays = {name: as_float(name, value) for name, value in given.items()}
    for name, x in arrays.items():
        check_per_row(name, x.shape, rewards.shape)
    return list(arrays.values())


def stopped(stop_gradient: bool, *arrays: PyTree) -> PyTree:
    return lax.stop_gradient(arrays) if stop_gradient else arrays


def shifted_back(x: Array, steps: int) -> Array:
    return jnp.concatenate([x[steps:], jnp.zeros_like(x[:steps])])


def sum_backwards(
    terms: Array, decays: Array, times: Callable[[Array, Array], Array] = scaled
) -> Array:
    """`x[t] = terms[t] + decays[t] * x[t + 1]`."""
    terms, decays = promote_and_broadcast(terms, decays)
    return recurrence.sum_backwards(terms, decays, times)
