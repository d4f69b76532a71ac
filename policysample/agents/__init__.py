"""Agents as pure functions, written with the library's public API alone."""

from policysample.agents import checkpoint, networks, policy, ppo, rollout, sac

__all__ = ["checkpoint", "networks", "policy", "ppo", "rollout", "sac"]
