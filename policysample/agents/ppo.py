"""Proximal policy optimisation (Schulman et al., 2017).

`env` and `config` are static: `jax.jit(ppo.train, static_argnums=(1, 2))`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from policysample import losses, random, returns
from policysample.agents import networks, rollout
from policysample.agents._ppo_config import MAX_STEPS, Config
from policysample.agents.policy import Policy, for_actions
from policysample.envs import Env, Timestep

__all__ = ["MAX_STEPS", "Config", "Metrics", "Params", "State", "evaluate", "init", "step", "train"]


class Params(NamedTuple):
    """The two networks."""

    actor: list[networks.Layer]
    critic: list[networks.Layer]


class State(NamedTuple):
    """All that changes in training."""

    params: Params
    optimiser: optax.OptState
    envs: rollout.Envs
    updates: jax.Array


class Metrics(NamedTuple):
    """One update's figures. The last five are means over its gradient steps.

    Attributes:
        steps: environment steps so far.
        episodes: episodes ended so far.
        episode_return: the mean of each environment's last whole episode; NaN until one ends.
        policy_loss: the clipped surrogate, on normalised advantages.
        value_loss: half the critic's squared error, in scaled rewards.
        entropy: the policy's, in nats.
        approx_kl: an estimate of KL(rollout policy || policy).
        clip_fraction: the share of probability ratios outside the clip range.
    """

    steps: jax.Array
    episodes: jax.Array
    episode_return: jax.Array
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


class _Batch(NamedTuple):
    obs: jax.Array
    legal: Any
    action: Any
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array


def train(key: random.Key, env: Env, config: Config) -> tuple[State, Metrics]:
    """`init`, then `config.updates` times `step`, all with this key. Metrics are `[updates]`.

    Example:
        >>> ppo = ps.agents.ppo
        >>> train = lambda key: ppo.train(key, ps.envs.CartPole(), ppo.Config(total_steps=8192))
        >>> seeds = ps.random.split(jax.random.key(0), 3)
        >>> jax.eval_shape(jax.vmap(train), seeds)[1].episode_return.shape
        (3, 2)
    """
    state = init(key, env, config)
    return lax.scan(lambda state, _: step(key, state, env, config), state, length=config.updates)


def init(key: random.Key, env: Env, config: Config) -> State:
    """Fresh networks, and environments at the start of an episode."""
    actor_key, critic_key, env_key = random.split(key, 3)
    envs = rollout.reset(env_key, env, config.num_envs)
    sizes = (envs.timestep.obs[0].size, *config.hidden_sizes)
    outputs = for_actions(env.action_spec, config.head).output_size
    params = Params(
        # Small first outputs make the first policy nearly the same in every state.
        actor=networks.init(actor_key, (*sizes, outputs), output_scale=0.01),
        critic=networks.init(critic_key, (*sizes, 1)),
    )
    return State(params, _optimiser(config).init(params), envs, jnp.int32(0))


def step(key: random.Key, state: State, env: Env, config: Config) -> tuple[State, Metrics]:
    """One rollout and one update. The update count is folded into `key`, so one key will do."""
    policy = for_actions(env.action_spec, config.head)
    rollout_key, shuffle_key = random.split(random.fold_in(key, state.updates))
    envs, batch = _collect(rollout_key, state, env, policy, config)

    def descend(carry: tuple[Params, optax.OptState], rows: jax.Array) -> tuple[Any, Any]:
        params, optimiser = carry
        minibatch = jax.tree.map(lambda x: x[rows], batch)
        gradients, figures = jax.grad(_loss, has_aux=True)(params, minibatch, policy, config)
        clipped = Params(*(_clip_norm(part, config.max_grad_norm) for part in gradients))
        changes, optimiser = _optimiser(config).update(clipped, optimiser)
        return (optax.apply_updates(params, changes), optimiser), figures

    orders = jnp.argsort(random.bits(shuffle_key, (config.epochs, config.batch_size)))
    minibatches = orders.reshape(config.epochs * config.minibatches, -1)
    (params, optimiser), figures = lax.scan(descend, (state.params, state.optimiser), minibatches)
    updates = state.updates + 1
    progress = (updates * config.batch_size, envs.episodes.sum(), envs.mean_return())
    metrics = Metrics(*progress, *(figure.mean() for figure in figures))
    return State(params, optimiser, envs, updates), metrics


def evaluate(
    key: random.Key, state: State, env: Env, config: Config, *, episodes: int = 100
) -> jax.Array:
    """The returns of `episodes` fresh episodes, with greedy actions."""
    policy = for_actions(env.action_spec, config.head)

    def greedy(timestep: Timestep) -> Any:
        return policy.head.mode(policy.params(state.params.actor, timestep.obs, timestep.legal))

    return rollout.evaluate(key, env, greedy, episodes=episodes)


def _collect(
    key: random.Key, state: State, env: Env, policy: Policy, config: Config
) -> tuple[rollout.Envs, _Batch]:
    value_of = functools.partial(_value, state.params)

    def act(envs: rollout.Envs, keys: Any) -> tuple[rollout.Envs, Any]:
        action_key, env_key = keys
        obs, legal = envs.timestep.obs, envs.timestep.legal
        params = policy.params(state.params.actor, obs, legal)
        action = policy.head.sample(action_key, params)
        # Scored as the loss will score it, so that a saturated action's ratio starts at 1.
        seen = (obs, legal, action, policy.head.log_prob(params, action), value_of(obs))
        envs = rollout.step(env_key, env, envs, action)
        after = envs.timestep
        return envs, (
            seen,
            (after.reward, after.terminated, after.truncated, value_of(after.final_obs)),
        )

    keys = tuple(random.split(part, config.rollout_length) for part in random.split(key))
    envs, (seen, (rewards, terminated, truncated, next_values)) = lax.scan(act, state.envs, keys)
    obs, legal, action, log_prob, values = seen
    advantages = returns.gae(
        rewards=config.reward_scale * rewards.astype(jnp.float32),
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=config.gamma,
        lam=config.lam,
    )
    batch = _Batch(obs, legal, action, log_prob, values, advantages)
    return envs, jax.tree.map(lambda x: x.reshape(config.batch_size, *x.shape[2:]), batch)


def _loss(
    params: Params, batch: _Batch, policy: Policy, config: Config
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    distribution = policy.params(params.actor, batch.obs, batch.legal)
    log_prob = policy.head.log_prob(distribution, batch.action)
    entropy = policy.head.entropy(distribution).mean()
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    clip_high = config.clip if config.clip_high is None else config.clip_high
    policy_loss = losses.ppo_policy(
        log_prob, batch.log_prob, advantage, clip=config.clip, clip_high=clip_high
    ).mean()
    value_loss = losses.ppo_value(
        _value(params, batch.obs),
        batch.value + batch.advantage,
        old_values=batch.value,
        clip=config.value_clip,
    ).mean()

    approx_kl = losses.kl_k3(batch.log_prob, log_prob).mean()
    change = jnp.expm1(log_prob - batch.log_prob)
    clip_fraction = ((change < -config.clip) | (change > clip_high)).mean(dtype=jnp.float32)
    figures = (policy_loss, value_loss, entropy, approx_kl, clip_fraction)
    return policy_loss + value_loss - config.entropy_weight * entropy, figures


def _value(params: Params, obs: jax.Array) -> jax.Array:
    return networks.apply(params.critic, obs)[:, 0]


def _clip_norm(gradient: list[networks.Layer], limit: float) -> list[networks.Layer]:
    # Clipped together, a large value error would shrink the actor's gradient too.
    return optax.clip_by_global_norm(limit).update(gradient, optax.EmptyState())[0]


def _optimiser(config: Config) -> optax.GradientTransformation:
    gradient_steps = config.updates * config.epochs * config.minibatches
    schedule = optax.linear_schedule(config.learning_rate, 0.0, gradient_steps)
    return optax.flatten(optax.adam(schedule, eps=1e-5))  # One vector makes fewer kernels.
