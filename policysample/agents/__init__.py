"""Agents as pure functions, and the calls that train one into a folder and open it again."""

from policysample.agents import (
    checkpoint,
    descent,
    dqn,
    networks,
    normalization,
    policy,
    ppo,
    rollout,
    sac,
)
from policysample.agents._runs import (
    Run,
    RunError,
    TrainedPolicy,
    evaluate,
    find,
    load,
    train,
    watch,
)
from policysample.agents.base import Agent, Config, ReplayConfig, as_metrics

__all__ = [
    "Agent",
    "Config",
    "ReplayConfig",
    "Run",
    "RunError",
    "TrainedPolicy",
    "as_metrics",
    "checkpoint",
    "descent",
    "dqn",
    "evaluate",
    "find",
    "load",
    "networks",
    "normalization",
    "policy",
    "ppo",
    "rollout",
    "sac",
    "train",
    "watch",
]
