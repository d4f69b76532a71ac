"""Agents as pure functions, and the calls that train one into a folder and open it again."""

from policysample.agents import checkpoint, networks, policy, ppo, rollout, sac
from policysample.agents._runs import Run, RunError, TrainedPolicy, evaluate, load, train, watch

__all__ = [
    "Run",
    "RunError",
    "TrainedPolicy",
    "checkpoint",
    "evaluate",
    "load",
    "networks",
    "policy",
    "ppo",
    "rollout",
    "sac",
    "train",
    "watch",
]
