"""Agents as pure functions, written with the library's public API alone."""

from policysample.agents import networks, policy, ppo, rollout

__all__ = ["networks", "policy", "ppo", "rollout"]
