"""PPO's hyperparameters, and the values that each may take."""

import dataclasses
import math
import numbers

from policysample.heads import Head

# Steps are counted in int32, and a run is rounded up to whole updates.
MAX_STEPS = 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """PPO's hyperparameters. The defaults solve `CartPole-v1`.

    Attributes:
        total_steps: over all environments, rounded up to whole updates; at most 10**9.
        num_envs: environments that run side by side.
        rollout_length: steps in each environment for one update.
        epochs: passes over an update's steps.
        minibatches: gradient steps in a pass. It must divide `num_envs * rollout_length`.
        hidden_sizes: the widths of the actor's hidden layers, and of the critic's.
        head: any head that fits the actions. None is the default of `policy.for_actions`.
        learning_rate: Adam's, at the start. It falls linearly to zero.
        max_grad_norm: the limit on each network's gradient.
        gamma: the discount.
        lam: GAE's decay.
        clip: how far the probability ratio may fall below 1, and rise above it.
        clip_high: how far it may rise, if that differs.
        value_clip: how far a value may move in an update, if there is a limit.
        entropy_weight: the weight of the entropy bonus.
        reward_scale: multiplies the rewards that are learned from, but not those reported.

    Example:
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
    learning_rate: float = 1e-3
    max_grad_norm: float = 0.5
    gamma: float = 0.99
    lam: float = 0.95
    clip: float = 0.2
    clip_high: float | None = None
    value_clip: float | None = None
    entropy_weight: float = 0.01
    reward_scale: float = 0.1

    def __post_init__(self) -> None:
        # A list would make the config unhashable, and so unfit for `static_argnums`.
        object.__setattr__(self, "hidden_sizes", tuple(self.hidden_sizes))
        for name in ("total_steps", "num_envs", "rollout_length", "epochs", "minibatches"):
            _require(name, getattr(self, name), numbers.Integral, 1, MAX_STEPS)
        for width in self.hidden_sizes:
            _require("each of hidden_sizes", width, numbers.Integral, 1, math.inf)
        for name in ("gamma", "lam"):
            _require(name, getattr(self, name), numbers.Real, 0, 1)
        for name in ("learning_rate", "max_grad_norm", "clip", "entropy_weight", "reward_scale"):
            _require(name, getattr(self, name), numbers.Real, 0, math.inf)
        for name in ("clip_high", "value_clip"):
            if getattr(self, name) is not None:
                _require(name, getattr(self, name), numbers.Real, 0, math.inf)
        _require("num_envs * rollout_length", self.batch_size, numbers.Integral, 1, MAX_STEPS)
        if self.batch_size % self.minibatches:
            raise ValueError(
                f"ppo.Config: minibatches must divide num_envs * rollout_length = "
                f"{self.batch_size}, got {self.minibatches}"
            )
        if self.head is not None and not isinstance(self.head, Head):
            raise TypeError(f"ppo.Config: head must be one such as ps.normal, got {self.head!r}")

    @property
    def batch_size(self) -> int:
        """Steps in one update."""
        return self.num_envs * self.rollout_length

    @property
    def updates(self) -> int:
        """Updates in a whole run."""
        return -(-self.total_steps // self.batch_size)


def _require(name: str, value: float, kind: type, lowest: float, highest: float) -> None:
    if not isinstance(value, kind):
        noun = "an integer" if kind is numbers.Integral else "a number"
        raise TypeError(f"ppo.Config: {name} must be {noun}, got {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"ppo.Config: {name} must lie in [{lowest}, {highest}], got {value}")
