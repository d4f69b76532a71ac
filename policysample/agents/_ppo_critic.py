"""The values that PPO's critic gives to a rollout and to a minibatch."""

import math
from typing import Any

import jax
from jax import lax

from policysample.agents import _actor, _any_network, _shared
from policysample.agents._ppo_config import Config
from policysample.agents._ppo_sequences import Sequences


def network(config: Config) -> Any:
    """The critic's network."""
    return _shared.critic_network(config, "tanh")


def of_rollout(
    params: Any, obs: Any, final_obs: Any, carry: Any, ended: jax.Array, config: Config
) -> tuple[Any, tuple[jax.Array, jax.Array]]:
    """The carry after a rollout, and the values of its `obs` and its `final_obs`."""

    def step(carry: Any, now: Any) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        obs, final_obs, ended = now
        value, carry = _value(params, obs, carry, config)
        # A final observation belongs to the old episode, so it is valued before the reset.
        next_value, _ = _value(params, final_obs, carry, config)
        return _any_network.reset(network(config), carry, ended), (value, next_value)

    def many_steps(obs: Any) -> jax.Array:
        # The environments lead, since they may be sharded.
        rows = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), obs)
        return _value(params, rows, None, config)[0].reshape(ended.shape[1], -1).T

    if _any_network.is_recurrent(network(config)):
        return lax.scan(step, carry, (obs, final_obs, ended))
    # Many steps at once, but on about a minibatch's memory.
    count = math.gcd(config.rollout_length, config.minibatches)
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (obs, final_obs))
    found = lax.map(lambda both: tuple(map(many_steps, both)), parts)
    return None, jax.tree.map(lambda x: x.reshape(ended.shape), found)


def of_minibatch(params: Any, batch: Any, config: Config) -> jax.Array:
    """The values of `batch.obs`."""
    if not isinstance(batch, Sequences):
        return _value(params, batch.obs, None, config)[0]
    inputs, carry = _actor.normalized(params.actor, batch.obs), batch.first_carry[1]
    return _any_network.unroll(network(config), params.critic, inputs, carry, batch.ended)[..., 0]


def _value(params: Any, obs: Any, carry: Any, config: Config) -> tuple[jax.Array, Any]:
    inputs = _actor.normalized(params.actor, obs)
    outputs, carry = _any_network.apply(network(config), params.critic, inputs, carry)
    return outputs[:, 0], carry
