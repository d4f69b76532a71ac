"""Soft actor-critic, with twin critics and a learned temperature (Haarnoja et al., 2018).

`env` and `config` are static: `jax.jit(sac.train, static_argnums=(1, 2))`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from policysample import heads, losses, mappable, random, replay
from policysample.agents import _actor, _any_network, _boxes, _shared, rollout
from policysample.agents._sac_config import Config
from policysample.agents._units import Units, log_volume, to_unit
from policysample.agents.policy import Policy, for_actions
from policysample.envs import Box, Env

__all__ = [
    "Config",
    "Metrics",
    "Params",
    "State",
    "evaluate",
    "init",
    "loss",
    "make_policy",
    "step",
    "train",
]

_Critics = tuple[Any, Any]


class Params(NamedTuple):
    """The parameters that SAC learns.

    Attributes:
        actor: the parameters of the policy network, or a `policy.Actor` that holds them beside
            running statistics.
        critics: the parameters of each of the two Q-networks. Their input is `(obs, action)`, with
            the action's bounds scaled to [-1, 1].
        log_alpha: the logarithm of the entropy temperature, a scalar.
    """

    actor: Any
    critics: _Critics
    log_alpha: jax.Array


class State(NamedTuple):
    """Everything that changes during training.

    Attributes:
        params: the learned parameters.
        target_critics: the target networks, a moving average of `params.critics`.
        optimiser: the state of the optax optimizer.
        envs: the environments, with arrays `[num_envs, ...]`.
        buffer: the replay buffer.
        updates: the number of finished updates, an int32 scalar.
    """

    params: Params
    target_critics: _Critics
    optimiser: optax.OptState
    envs: rollout.Envs
    buffer: replay.Buffer
    updates: jax.Array


class Metrics(NamedTuple):
    """The scalar metrics of one update. The last four are means over its gradient steps.

    Attributes:
        steps: the environment steps so far.
        episodes: the episodes that have ended so far.
        episode_return: the mean return of each environment's last finished episode. It is NaN until
            an episode has ended.
        critic_loss: half the squared error, summed over the two critics.
        actor_loss: the actor's loss, `alpha * log_prob - q`, with actions scaled to [-1, 1].
        entropy: an estimate of the policy's entropy, in nats, with actions in the environment's
            units.
        alpha: the entropy temperature.
    """

    steps: jax.Array
    episodes: jax.Array
    episode_return: jax.Array
    critic_loss: jax.Array
    actor_loss: jax.Array
    entropy: jax.Array
    alpha: jax.Array


class _ActionBounds(optax.EmptyState):
    """Static data in the optimizer's state, from which `checkpoint.load` converts old critics."""

    boxes: tuple[Box, ...] | None = None

    @classmethod
    def of(cls, boxes: Any, _leaves: Any = ()) -> "_ActionBounds":
        state = cls()
        state.boxes = boxes
        return state


jax.tree_util.register_pytree_node(_ActionBounds, lambda x: ((), x.boxes), _ActionBounds.of)


@mappable
def train(key: random.Key, env: Env, config: Config) -> tuple[State, Metrics]:
    """Train an agent from scratch: call `init`, and then `step` `config.updates` times.

    Args:
        key: a JAX key or a `Stream`, which is passed to `init` and to every `step`.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.

    Returns:
        The final `State`, and `Metrics` whose fields are `[config.updates]`.
    """
    state = init(key, env, config)
    return lax.scan(lambda state, _: step(key, state, env, config), state, length=config.updates)


def make_policy(env: Env, config: Config) -> Policy:
    """Make the `Policy` that turns the actor's outputs into a distribution over actions.

    Args:
        env: the environment, whose `action_spec` is used.
        config: the hyperparameters, whose `head` and `network` are used.

    Returns:
        A `Policy`, to use with `state.params.actor`.

    Raises:
        ValueError: if the actions are not continuous, or the head does not fit them, keep to
            their bounds, or have reparameterized draws.
    """
    if not all(isinstance(spec, Box) for spec in jax.tree.leaves(_shared.action_spec(env))):
        raise ValueError(f"sac: the actions must be continuous, got {env.action_spec}; use ppo")
    policy = for_actions(
        env.action_spec, config.head, activation=jax.nn.relu, network=config.network
    )
    if not heads.traits_of(policy.head).reparameterized:
        raise ValueError(
            "sac: the head must be reparameterized, since the actor's gradient goes through its "
            f"draws, and {getattr(config.head, '__name__', config.head)} is not; use ppo"
        )
    if not policy.keeps_to_bounds:
        # Beyond the bounds, entropy would be free, and the temperature would fall to zero.
        raise ValueError(f"sac: the head must keep to the bounds of {env.action_spec}")
    return policy


@mappable
def init(key: random.Key, env: Env, config: Config) -> State:
    """Initialize the networks, and fill the replay buffer with the untrained policy's warm-up.

    Args:
        key: a JAX key or a `Stream`.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.

    Returns:
        The `State` before the first update.
    """
    policy = make_policy(env, config)
    actor_key, *critic_keys, env_key, warmup_key = random.split(key, 5)
    envs = _shared.reset(env_key, env, config)
    actor = _shared.init_actor("sac", actor_key, policy, envs.timestep.obs, config)
    action = jax.tree.map(jnp.zeros_like, jax.eval_shape(policy.greedy, actor, envs.timestep))
    inputs = _actor.normalized(actor, envs.timestep.obs), Units(policy).env_to_unit(action)
    critic = _shared.critic_network(config, "relu")
    first, second = (
        _any_network.init("sac: the critic", critic, k, inputs, 1) for k in critic_keys
    )
    params = Params(actor, (first, second), jnp.log(jnp.float32(config.initial_alpha)))

    buffer = replay.init(obs=envs.timestep.obs, action=action, capacity=config.capacity)
    optimiser = _optimiser(config).init(_shared.trainable(params))
    if config.optimizer is None and not callable(config.learning_rate):
        boxes = tuple(_boxes.between(*_boxes.bounds(box)) for box in jax.tree.leaves(policy.spec))
        optimiser = (optimiser[0], _ActionBounds.of(boxes))
    state = State(params, params.critics, optimiser, envs, buffer, jnp.int32(0))
    keys = random.split(warmup_key, config.warmup_length)
    state, seen = lax.scan(lambda state, key: _act(key, state, env, policy), state, keys)
    return _observe(state, seen, config)


@mappable
def step(key: random.Key, state: State, env: Env, config: Config) -> tuple[State, Metrics]:
    """Run one update: `config.rollout_length` times, step the environments and then learn.

    Args:
        key: a JAX key or a `Stream`. The update count is folded into it, so the same key can be
            passed to every call.
        state: the state from `init` or from the previous `step`.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.

    Returns:
        The next `State`, and this update's `Metrics`, which are scalars.
    """
    policy = make_policy(env, config)

    def act_and_learn(state: State, key: Any) -> tuple[State, Any]:
        act_key, learn_key = random.split(key)
        state, seen = _act(act_key, state, env, policy)
        keys = random.split(learn_key, config.gradient_steps)
        state, metrics = lax.scan(lambda state, k: _learn(k, state, policy, config), state, keys)
        return state, (seen, metrics)

    keys = random.split(random.fold_in(key, state.updates), config.rollout_length)
    state, (seen, per_step) = lax.scan(act_and_learn, state, keys)
    state, updates = _observe(state, seen, config), state.updates + 1
    metrics = Metrics(*_shared.update_metrics(config.steps_after(updates), state.envs, per_step))
    # A NaN observation could lie in a large buffer for long before a batch holds it.
    has_nan = jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(seen[0])]).any()
    metrics = metrics._replace(critic_loss=jnp.where(has_nan, jnp.nan, metrics.critic_loss))
    return state._replace(updates=updates), metrics


@mappable
def evaluate(
    key: random.Key, state: State, env: Env, config: Config, *, episodes: int = 100
) -> jax.Array:
    """Run the policy with greedy actions on new episodes.

    Args:
        key: a JAX key or a `Stream`, for the environments.
        state: the agent's state. Only `state.params` is read.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.
        episodes: the number of episodes, which run in parallel.

    Returns:
        The undiscounted return of each episode, `[episodes]`.
    """
    return _shared.evaluate_greedy(key, env, make_policy(env, config), state.params.actor, episodes)


def loss(
    params: Params,
    key: random.Key,
    target_critics: _Critics,
    batch: replay.Batch,
    policy: Policy,
    config: Config,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Compute the sum of the critics', the actor's and the temperature's losses.

    Each of the three passes a gradient only to its own parameters.

    Args:
        params: the parameters to differentiate.
        key: a JAX key or a `Stream`, for the actions that are sampled.
        target_critics: the target networks.
        batch: transitions from `ps.replay.sample`, with arrays `[B, ...]`.
        policy: the result of `make_policy`.
        config: the hyperparameters.

    Returns:
        The scalar loss, and the scalars `(critic_loss, actor_loss, entropy, alpha)` that `Metrics`
        describes.
    """
    now_key, next_key = random.split(key)
    alpha, units = jnp.exp(params.log_alpha), Units(policy)
    inner, network = units.inner, _shared.critic_network(config, "relu")

    def q_values(critics: _Critics, obs: Any, action: Any) -> list[jax.Array]:
        inputs = _actor.normalized(params.actor, obs), action
        return [_any_network.apply(network, critic, inputs, None)[0][:, 0] for critic in critics]

    def act(key: Any, actor: Any, critics: _Critics, obs: Any) -> tuple[jax.Array, jax.Array]:
        action, log_prob = inner.head.sample_and_log_prob(key, inner.params(actor, obs, None))
        values = q_values(lax.stop_gradient(critics), obs, to_unit(inner.spec, action))
        # In other units, the entropy bonus would be a reward or a penalty for staying alive.
        return log_prob + log_volume(inner.spec), jnp.minimum(*values)

    fixed_actor = lax.stop_gradient(params.actor)
    next_log_prob, next_q = act(next_key, fixed_actor, target_critics, batch.next_obs)
    targets = losses.sac_target(
        rewards=config.reward_scale * _actor.scaled_rewards(params.actor, batch.reward),
        next_q=next_q,
        next_log_prob=next_log_prob,
        terminated=batch.terminated,
        gamma=batch.discount,
        alpha=alpha,
    )
    first, second = q_values(params.critics, batch.obs, units.env_to_unit(batch.action))
    critic_loss = (losses.sac_critic(first, targets) + losses.sac_critic(second, targets)).mean()

    log_prob, q = act(now_key, params.actor, params.critics, batch.obs)
    actor_loss = losses.sac_actor(log_prob, q, alpha=alpha).mean()
    target = config.target_entropy * _dimensions(units)
    alpha_loss = losses.sac_temperature(params.log_alpha, log_prob, target_entropy=target).mean()
    entropy = log_volume(inner.spec) + units.log_scale - log_prob.mean()
    return critic_loss + actor_loss + alpha_loss, (critic_loss, actor_loss, entropy, alpha)


def _act(key: random.Key, state: State, env: Env, policy: Policy) -> tuple[State, Any]:
    action_key, env_key = random.split(key)
    obs, units = state.envs.timestep.obs, Units(policy)
    params = units.inner.params(state.params.actor, obs, None)
    action = units.to_env(units.inner.head.sample(action_key, params))
    envs = rollout.step(env_key, env, state.envs, action)
    after = envs.timestep
    buffer = replay.add(
        state.buffer,
        obs=obs,
        action=action,
        reward=after.reward,
        terminated=after.terminated,
        truncated=after.truncated,
        final_obs=after.final_obs,
    )
    seen = obs, after.reward, jnp.logical_or(after.terminated, after.truncated)
    return state._replace(envs=envs, buffer=buffer), seen


def _observe(state: State, seen: tuple[Any, jax.Array, jax.Array], config: Config) -> State:
    actor, envs = _shared.observe(state.params.actor, state.envs, *seen, config.gamma)
    return state._replace(params=state.params._replace(actor=actor), envs=envs)


def _learn(key: random.Key, state: State, policy: Policy, config: Config) -> tuple[State, Any]:
    batch_key, loss_key = random.split(key)
    window: dict[str, Any] = {"gamma": config.gamma, "n_step": config.n_step}
    batch = replay.sample(batch_key, state.buffer, config.batch_size, **window)
    gradients, metrics = jax.grad(loss, has_aux=True)(
        state.params, loss_key, state.target_critics, batch, policy, config
    )
    gradients = _shared.trainable(gradients)
    params, optimiser = _shared.descend(
        _optimiser(config), state.params, gradients, state.optimiser
    )
    targets = optax.incremental_update(params.critics, state.target_critics, config.tau)
    return state._replace(params=params, target_critics=targets, optimiser=optimiser), metrics


def _dimensions(units: Units) -> int:
    return sum(box.size for box in jax.tree.leaves(units.inner.spec))


def _optimiser(config: Config) -> optax.GradientTransformation:
    if config.optimizer is not None:
        return _shared.own_optimizer("sac", config, config.learning_rate)
    return optax.flatten(optax.adam(config.learning_rate))  # One vector makes fewer kernels.
