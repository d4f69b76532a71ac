"""An agent that learns nothing, so that what a run makes of it can be worked out by hand."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import policysample as ps


@dataclasses.dataclass(frozen=True)
class Config(ps.agents.Config):
    total_steps: int = 60
    num_envs: int = 2
    rollout_length: int = 5
    rate: float = 1.0
    peak: float = 3.0
    mode: str = "a:b"
    sizes: tuple[int, ...] = (1, 2)
    squash: Any = jnp.tanh


class State(NamedTuple):
    params: dict
    target: dict
    updates: int


def init(key, env, config):
    params = {"total": jnp.float32(0)}
    return State(params, params, 0)


def step(key, state, env, config):
    total = state.params["total"] + config.rate
    metrics = {"loss": total, "draw/uniform": jax.random.uniform(key), "rate": config.rate}
    return State({"total": total}, state.target, state.updates + 1), metrics


def act(key, params, obs, legal, env, config):
    """It does best when its total is at the peak."""
    noise = 0 if key is None else jax.random.normal(key, (len(obs), 1))
    if isinstance(env.action_spec, ps.envs.Discrete):
        return jnp.zeros(len(obs), int)
    return jnp.zeros((len(obs), 1)) + config.squash(params["total"] - config.peak) + noise


# One step, which pays the observation less the square of the action.
TASK = ps.envs.define(
    reset=lambda key: (x := jax.random.normal(key), x),
    step=lambda key, x, action: (x, x, x - action[0] ** 2, True),
    action_spec=ps.envs.Box(1, -9.0, 9.0),
)
