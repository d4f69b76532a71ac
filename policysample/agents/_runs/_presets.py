"""Settings for the tasks that an agent's defaults do not suit, by agent and environment name."""

from typing import Any

PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("ppo", "Pendulum-v1"): {
        "gamma": 0.95,
        "epochs": 8,
        "learning_rate": 2e-3,
        "entropy_weight": 0.0,
    },
    # With less entropy, the policy learns one path through the bricks and stalls near 24.
    ("ppo", "gymnax:Breakout-MinAtar"): {
        "total_steps": 5_000_000,
        "num_envs": 64,
        "rollout_length": 64,
        "epochs": 2,
        "learning_rate": 2e-3,
        "entropy_weight": 0.25,
        "reward_scale": 1.0,
    },
    # Other settings often learn a gait that relies on its noise, and falls when it is greedy.
    ("ppo", "brax:hopper:positional"): {
        "total_steps": 3_000_000,
        "num_envs": 256,
        "rollout_length": 32,
        "gamma": 0.97,
        "shared_log_std": True,
        "normalize_obs": True,
        "normalize_rewards": True,
        "reward_scale": 1.0,
        "entropy_weight": 0.0,
    },
}
