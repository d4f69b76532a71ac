"""Settings for the tasks that an agent's defaults do not suit, by agent and environment name.

A network is given as an object, such as `networks.Conv(hidden_sizes=(128,))`.
"""

from typing import Any

PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "Pendulum-v1"): {
        "gamma": 0.95,
        "epochs": 8,
        "learning_rate": 2e-3,
        "entropy_weight": 0.0,
    },
    ("ppo", "brax:hopper:positional"): {
        "total_steps": 3_000_000,
        "num_envs": 128,
        "rollout_length": 32,
        "normalize_obs": True,
        "normalize_rewards": True,
        "reward_scale": 1.0,
        "entropy_weight": 0.0,
    },
}
