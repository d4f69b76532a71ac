"""Advantage actor-critic, to train as `policysample train examples:actor_critic CartPole-v1`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import optax

import policysample as ps
from policysample.agents import networks, rollout


@dataclasses.dataclass(frozen=True)
class Config(ps.agents.Config):
    rollout_length: int = 16
    learning_rate: float = 1e-3
    gamma: float = 0.99
    entropy_weight: float = 0.01


class State(NamedTuple):
    params: dict
    moments: Any
    envs: rollout.Envs


def init(key, env, config):
    actor_key, critic_key, env_key = jax.random.split(key, 3)
    envs, mlp = rollout.reset(env_key, env, config.num_envs), networks.Mlp()
    actor = mlp.init(actor_key, envs.timestep.obs, env.action_spec.size, output_scale=0.01)
    params = {"actor": actor, "critic": mlp.init(critic_key, envs.timestep.obs, 1)}
    return State(params, optax.adam(config.learning_rate).init(params), envs)


def masked_logits(params, obs, legal):
    outputs = networks.apply(params["actor"], obs)
    return outputs if legal is None else ps.logits.mask(outputs, legal)


def act(key, params, obs, legal, env, config):
    logits = masked_logits(params, obs, legal)
    return ps.categorical.mode(logits) if key is None else ps.categorical.sample(key, logits)


def loss(params, before, action, after, config):
    values = jax.vmap(lambda obs: networks.apply(params["critic"], obs)[:, 0])
    ends = {"terminated": after.terminated, "truncated": after.truncated}
    targets = ps.returns.discounted(
        rewards=after.reward, next_values=values(after.final_obs), gamma=config.gamma, **ends
    )
    errors = targets - values(before.obs)
    logits = jax.vmap(masked_logits, (None, 0, 0))(params, before.obs, before.legal)
    log_prob, entropy = ps.categorical.log_prob_and_entropy(logits, action)
    advantages = ps.returns.normalize(jax.lax.stop_gradient(errors))
    return (errors**2 - advantages * log_prob - config.entropy_weight * entropy).mean()


def step(key, state, env, config):
    def advance(envs, key):
        (action_key, env_key), before = jax.random.split(key), envs.timestep
        action = act(action_key, state.params, before.obs, before.legal, env, config)
        envs = rollout.step(env_key, env, envs, action)
        return envs, (before, action, envs.timestep)

    envs, steps = jax.lax.scan(advance, state.envs, jax.random.split(key, config.rollout_length))
    total, gradients = jax.value_and_grad(loss)(state.params, *steps, config)
    updates, moments = optax.adam(config.learning_rate).update(gradients, state.moments)
    params = optax.apply_updates(state.params, updates)
    return State(params, moments, envs), {"loss": total, **envs.metrics()}
