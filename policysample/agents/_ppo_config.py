"""PPO's hyperparameters."""

import dataclasses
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
from policysample.agents.networks import Network, RecurrentNetwork
from policysample.heads import Head


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """PPO's hyperparameters. The defaults solve `CartPole-v1`.

    Every float may be a traced scalar, so `vmap` can sweep it.

    Attributes:
        total_steps: the length of the run in steps over all environments, at most 10**9. It is
            rounded up to whole updates.
        num_envs: the number of environments that run in parallel.
        rollout_length: the number of steps in each environment for one update.
        epochs: the number of passes over each rollout.
        minibatches: the number of gradient steps in an epoch. It must divide
            `num_envs * rollout_length`, and with a recurrent network `num_envs`.
        hidden_sizes: the widths of the default network's hidden layers.
        head: any head that fits the actions. None is the default of `policy.for_actions`.
        network: the actor's network, which may be recurrent. None is `networks.Mlp(hidden_sizes)`.
        critic_network: the critic's network, which has parameters of its own. None is `network`.
        shared_log_std: whether the head's `log_std` is a learned vector, the same in every state,
            in place of outputs of the network.
        normalize_obs: whether the networks get observations less their running mean, divided by
            their running standard deviation.
        normalize_rewards: whether rewards are divided by the running standard deviation of the
            discounted return, before `reward_scale` is applied.
        optimizer: a function from the learning rate, which it gets as a schedule, to an optax
            transformation, such as `optax.adamw`. None is Adam.
        learning_rate: the initial learning rate, which falls linearly to zero; or an optax
            schedule of the number of gradient steps, which is used as it is.
        max_grad_norm: the norm to which each network's gradient is clipped.
        gamma: the discount.
        lam: the lambda of generalized advantage estimation.
        clip: how far the probability ratio may fall below 1, and rise above it.
        clip_high: how far the ratio may rise above 1, if that differs from `clip`.
        value_clip: how far a value may move in an update, or None for no limit.
        entropy_weight: the weight of the entropy bonus.
        reward_scale: a factor for the rewards that are learned from. Reported returns are unscaled.

    Examples:
        >>> ps.agents.ppo.Config(total_steps=10_000, num_envs=8).updates
        10
    """

    total_steps: int = 500_000
    num_envs: int = 32
    rollout_length: int = 128
    epochs: int = 4
    minibatches: int = 8
    hidden_sizes: tuple[int, ...] = (64, 64)
    head: Head | None = None
    network: Network | RecurrentNetwork | None = None
    critic_network: Network | RecurrentNetwork | None = None
    shared_log_std: bool = False
    normalize_obs: bool = False
    normalize_rewards: bool = False
    optimizer: Callable[[Any], optax.GradientTransformation] | None = None
    learning_rate: float | optax.Schedule = 1e-3
    max_grad_norm: float = 0.5
    gamma: float = 0.99
    lam: float = 0.95
    clip: float = 0.2
    clip_high: float | None = None
    value_clip: float | None = None
    entropy_weight: float = 0.01
    reward_scale: float = 0.1

    @errors_prefixed("ppo.Config")
    def __post_init__(self) -> None:
        limits = ("max_grad_norm", "clip", "clip_high", "value_clip")
        check_config(
            self,
            counts=("total_steps", "num_envs", "rollout_length", "epochs", "minibatches"),
            flags=("shared_log_std",),
            floats=dict.fromkeys(("gamma", "lam"), FRACTION)
            | dict.fromkeys((*limits, "entropy_weight", "reward_scale"), NON_NEGATIVE),
        )
        require("num_envs * rollout_length", self.batch_size, numbers.Integral, 1, MAX_STEPS)
        if self.batch_size % self.minibatches:
            raise ValueError(
                f"minibatches must divide num_envs * rollout_length = "
                f"{self.batch_size}, got {self.minibatches}"
            )
        if self.recurrent and self.num_envs % self.minibatches:
            raise ValueError(
                f"a recurrent network trains on whole sequences, so minibatches must divide "
                f"num_envs = {self.num_envs}, got {self.minibatches}"
            )

    @property
    def recurrent(self) -> bool:
        """Whether the actor or the critic has a carry."""
        return is_recurrent(self.network) or is_recurrent(self.critic_network)

    @property
    def batch_size(self) -> int:
        """The number of environment steps in one update."""
        return self.num_envs * self.rollout_length

    @property
    def updates(self) -> int:
        """The number of updates in a whole run."""
        return -(-self.total_steps // self.batch_size)

    def steps_after(self, updates: Any) -> Any:
        """Count the environment steps that some number of updates take.

        Args:
            updates: the number of finished updates; an integer or an array.

        Returns:
            The steps over all environments, in the shape of `updates`.
        """
        return updates * self.batch_size
