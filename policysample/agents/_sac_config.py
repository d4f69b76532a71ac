"""SAC's hyperparameters."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import optax

from policysample.agents._any_network import is_recurrent
from policysample.agents._limits import (
    FRACTION,
    MAX_STEPS,
    NON_NEGATIVE,
    check_config,
    errors_prefixed,
    require,
)
from policysample.agents.networks import Network
from policysample.heads import Head


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """SAC's hyperparameters. The defaults solve `Pendulum-v1`.

    Every float may be a traced scalar, so `vmap` can sweep it.

    Attributes:
        total_steps: the length of the run in steps over all environments, at most 10**9. It is
            rounded up to whole updates.
        num_envs: the number of environments that run in parallel.
        rollout_length: the number of steps in each environment for one update, which gives one row
            of metrics.
        gradient_steps: the number of gradient steps after each step of the environments.
        warmup_steps: the number of steps over all environments that `init` takes with the
            untrained policy.
        capacity: the number of steps in the replay buffer, over all environments.
        batch_size: the number of transitions in a gradient step.
        n_step: the number of rewards in a target before it bootstraps.
        hidden_sizes: the widths of the default network's hidden layers.
        head: a continuous head that keeps to the bounds. None is `policy.for_actions`'s default.
        network: the actor's network. None is `networks.Mlp(hidden_sizes, "relu")`.
        critic_network: each critic's network, which gets `(obs, action)` with the action's bounds
            scaled to [-1, 1]. None is `network`.
        normalize_obs: whether the networks get observations less their running mean, divided by
            their running standard deviation.
        normalize_rewards: whether rewards are divided by the running standard deviation of the
            discounted return, before `reward_scale` is applied.
        optimizer: a function from the learning rate to an optax transformation, such as
            `optax.adamw`. None is Adam.
        learning_rate: the learning rate of the networks and the temperature, or an optax schedule
            of the number of gradient steps.
        gamma: the discount.
        tau: how far the target critics move toward the critics in a gradient step.
        initial_alpha: the initial entropy temperature.
        target_entropy: the entropy to aim for in each dimension of the action, measured with its
            bounds scaled to [-1, 1].
        reward_scale: a factor for the rewards that are learned from. Reported returns are unscaled.

    Examples:
        >>> ps.agents.sac.Config(total_steps=2000).updates
        4
    """

    total_steps: int = 20_000
    num_envs: int = 1
    rollout_length: int = 250
    gradient_steps: int = 1
    warmup_steps: int = 1000
    capacity: int = 250_000
    batch_size: int = 128
    n_step: int = 1
    hidden_sizes: tuple[int, ...] = (64, 64)
    head: Head | None = None
    network: Network | None = None
    critic_network: Network | None = None
    normalize_obs: bool = False
    normalize_rewards: bool = False
    optimizer: Callable[[Any], optax.GradientTransformation] | None = None
    learning_rate: float | optax.Schedule = 1e-3
    gamma: float = 0.99
    tau: float = 0.005
    initial_alpha: float = 1.0
    target_entropy: float = -1.0
    reward_scale: float = 1.0

    @errors_prefixed("sac.Config")
    def __post_init__(self) -> None:
        steps = ("total_steps", "rollout_length", "gradient_steps", "warmup_steps", "n_step")
        check_config(
            self,
            counts=(*steps, "num_envs", "capacity", "batch_size"),
            flags=(),
            floats={
                "gamma": FRACTION,
                "tau": FRACTION,
                "initial_alpha": (1e-30, 1e30),
                "target_entropy": (-math.inf, math.inf),
                "reward_scale": NON_NEGATIVE,
            },
        )
        for name in ("network", "critic_network"):
            if is_recurrent(getattr(self, name)):
                raise ValueError(
                    f"{name} is recurrent, but SAC learns from single transitions; "
                    "use a feedforward network, or ppo"
                )
        least_steps = self.num_envs * (self.warmup_length + self.rollout_length)
        require("the steps of one update", least_steps, numbers.Integral, 1, MAX_STEPS)
        # Room for a window even if every step is cut off, and so takes a spare row.
        least = 16 * self.n_step * self.num_envs
        require("capacity", self.capacity, numbers.Integral, least, MAX_STEPS)

    @property
    def warmup_length(self) -> int:
        """The warm-up steps in each environment, which are enough for one n-step window."""
        return max(-(-self.warmup_steps // self.num_envs), self.n_step)

    @property
    def updates(self) -> int:
        """The number of updates in a whole run."""
        left = self.total_steps - self.warmup_length * self.num_envs
        return max(-(-left // (self.num_envs * self.rollout_length)), 1)

    def steps_after(self, updates: Any) -> Any:
        """Count the environment steps that some number of updates take, with the warm-up.

        Args:
            updates: the number of finished updates; an integer or an array.

        Returns:
            The steps over all environments, in the shape of `updates`.
        """
        return self.num_envs * (self.warmup_length + updates * self.rollout_length)
