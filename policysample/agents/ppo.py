"""Proximal policy optimization (Schulman et al., 2017).

`env` and `config` are static: `jax.jit(ppo.train, static_argnums=(1, 2))`. Given a `mesh`, the
environments and each minibatch are sharded over its devices, with the same results as on one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh

from policysample import heads, lazy, losses, mappable, mean_grad, random, returns
from policysample.agents import _actor, _any_network, _placement, _ppo_critic, _shared, rollout
from policysample.agents._limits import MAX_STEPS
from policysample.agents._ppo_batch import Batch, draws_of, with_draw
from policysample.agents._ppo_config import Config
from policysample.agents._ppo_sequences import Sequences
from policysample.agents._units import Units
from policysample.agents.policy import Policy, for_actions
from policysample.envs import Env

__all__ = [
    "MAX_STEPS",
    "Batch",
    "Config",
    "Metrics",
    "Params",
    "Sequences",
    "State",
    "collect",
    "evaluate",
    "init",
    "loss",
    "make_policy",
    "step",
    "train",
]


class Params(NamedTuple):
    """The parameters that PPO learns.

    Attributes:
        actor: the parameters of the policy network, or a `policy.Actor` that holds them beside
            running statistics or a shared `log_std`.
        critic: the parameters of the value network.
    """

    actor: Any
    critic: Any


class State(NamedTuple):
    """Everything that changes during training.

    Attributes:
        params: the networks' parameters.
        optimiser: the state of the optax optimizer.
        envs: the environments, with arrays `[num_envs, ...]`.
        updates: the number of finished updates, an int32 scalar.
    """

    params: Params
    optimiser: optax.OptState
    envs: rollout.Envs
    updates: jax.Array


class Metrics(NamedTuple):
    """The scalar metrics of one update. The last five are means over its gradient steps.

    Attributes:
        steps: the environment steps so far.
        episodes: the episodes that have ended so far.
        episode_return: the mean return of each environment's last finished episode. It is NaN until
            an episode has ended.
        policy_loss: the clipped surrogate loss, on normalized advantages.
        value_loss: half the critic's squared error, in units of scaled rewards.
        entropy: the policy's entropy, in nats, with actions in the environment's units.
        approx_kl: an estimate of KL(rollout policy || current policy).
        clip_fraction: the fraction of probability ratios outside the clip range.
    """

    steps: jax.Array
    episodes: jax.Array
    episode_return: jax.Array
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


@mappable
def train(
    key: random.Key, env: Env, config: Config, *, mesh: Mesh | None = None
) -> tuple[State, Metrics]:
    """Train an agent from scratch: call `init`, and then `step` `config.updates` times.

    Args:
        key: a JAX key or a `Stream`, which is passed to `init` and to every `step`.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.
        mesh: a mesh with `Auto` axes to train on several devices, or None for one device.

    Returns:
        The final `State`, and `Metrics` whose fields are `[config.updates]`.

    Examples:
        `vmap` trains several seeds at once, and gives metrics of shape `[seeds, updates]`:

        >>> ppo = ps.agents.ppo
        >>> train = lambda key: ppo.train(key, ps.envs.CartPole(), ppo.Config(total_steps=8192))
        >>> keys = ps.random.split(jax.random.key(0), 3)
        >>> jax.eval_shape(jax.vmap(train), keys)[1].episode_return.shape
        (3, 2)
    """
    task: dict[str, Any] = {"env": env, "config": config, "mesh": mesh}
    state = init(key, **task)
    return lax.scan(lambda state, _: step(key, state, **task), state, length=config.updates)


def make_policy(env: Env, config: Config) -> Policy:
    """Make the `Policy` that turns the actor's outputs into a distribution over actions.

    Args:
        env: the environment, whose `action_spec` is used.
        config: the hyperparameters, whose `head`, `network` and `shared_log_std` are used.

    Returns:
        A `Policy`, to use with `state.params.actor`.

    Raises:
        ValueError: if the head does not fit the action space.
    """
    spec = _shared.action_spec(env)
    return for_actions(
        spec, config.head, network=config.network, shared_log_std=config.shared_log_std
    )


@mappable
def init(key: random.Key, env: Env, config: Config, *, mesh: Mesh | None = None) -> State:
    """Initialize the networks and the optimizer, and reset the environments.

    Args:
        key: a JAX key or a `Stream`.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.
        mesh: a mesh with `Auto` axes to train on several devices, or None for one device.

    Returns:
        The `State` before the first update.
    """
    _check_mesh(mesh, config)
    actor_key, critic_key, env_key = random.split(key, 3)
    policy, critic = make_policy(env, config), _ppo_critic.network(config)
    carries = (_any_network.initial_carry(x, config.num_envs) for x in (policy.network, critic))
    envs = _shared.reset(env_key, env, config, tuple(carries) if config.recurrent else None)
    actor = _shared.init_actor("ppo", actor_key, policy, envs.timestep.obs, config)
    inputs = _actor.normalized(actor, envs.timestep.obs)
    params = Params(actor, _any_network.init("ppo: the critic", critic, critic_key, inputs, 1))
    optimiser = _optimiser(config).init(_shared.trainable(params))
    return _shard_state(State(params, optimiser, envs, jnp.int32(0)), mesh)


@mappable
def step(
    key: random.Key, state: State, env: Env, config: Config, *, mesh: Mesh | None = None
) -> tuple[State, Metrics]:
    """Run one update: collect a rollout, and train on it for `config.epochs` epochs.

    Args:
        key: a JAX key or a `Stream`. The update count is folded into it, so the same key can be
            passed to every call.
        state: the state from `init` or from the previous `step`.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.
        mesh: a mesh with `Auto` axes to train on several devices, or None for one device.

    Returns:
        The next `State`, and this update's `Metrics`, which are scalars.
    """
    policy = make_policy(env, config)
    rollout_key, shuffle_key = random.split(random.fold_in(key, state.updates))
    envs, batch, observed = _collect(rollout_key, state, env, config, mesh)
    # Every device holds the whole rollout, so that the minibatches are those of one device.
    batch = _placement.replicate(batch, mesh)
    # A row to shuffle is one step, or for a recurrent network all the steps of one environment.
    steps = lazy.of(batch.transposed()) if config.recurrent else lazy.of(batch, batch_axes=2)
    # `mean_grad` may cut a minibatch into chunks, which sequences and random draws would notice.
    has_plain_rows = not config.recurrent and heads.traits_of(policy.head).has_entropy
    grad: Any = mean_grad if has_plain_rows else jax.grad

    def gradient_step(key: random.Key, carry: Any, rows: lazy.Tensor) -> tuple[Any, Any]:
        params, optimiser = carry
        minibatch = _placement.split(lazy.materialize(rows), mesh)
        minibatch = minibatch.transposed() if config.recurrent else minibatch
        key = random.fold_in(key, rows.ids[0])  # No two minibatches of an epoch share a row.

        def of_rows(params: Params, rows: tuple[Any, jax.Array]) -> Any:
            return loss(params, rows[0], policy, config, key=key, advantage=rows[1])

        advantage = _normalized(minibatch.advantage)
        gradients, metrics = grad(of_rows, has_aux=True)(params, (minibatch, advantage))
        gradients = _placement.replicate(_shared.trainable(gradients), mesh)
        clipped = Params(*(_clip_norm(part, config.max_grad_norm) for part in gradients))
        return _shared.descend(_optimiser(config), params, clipped, optimiser), jnp.stack(metrics)

    def epoch(carry: tuple[Params, optax.OptState], key: Any) -> tuple[Any, Any]:
        minibatches = lazy.minibatches(key, steps, len(steps) // config.minibatches)
        return minibatches.scan(functools.partial(gradient_step, key), carry)

    keys = random.split(shuffle_key, config.epochs)
    (params, optimiser), per_step = lax.scan(epoch, (state.params, state.optimiser), keys)
    # The statistics change only now, so that training saw the inputs that the rollout did.
    params = params._replace(actor=_actor.with_statistics(params.actor, observed))
    updates = state.updates + 1
    metrics = Metrics(*_shared.update_metrics(config.steps_after(updates), envs, per_step.T))
    state = _shard_state(State(params, optimiser, envs, updates), mesh)
    return state, _placement.replicate(metrics, mesh)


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


@mappable
def collect(
    key: random.Key, state: State, env: Env, config: Config, *, mesh: Mesh | None = None
) -> tuple[rollout.Envs, Batch | Sequences]:
    """Collect one rollout with the current policy, and compute its advantages.

    Args:
        key: a JAX key or a `Stream`, for the actions and the environments.
        state: the agent's state.
        env: the environment. It is static under `jit`.
        config: the hyperparameters. They are static under `jit`.
        mesh: a mesh with `Auto` axes to train on several devices, or None for one device.

    Returns:
        The environments after the rollout, and a `Batch` of `[rollout_length, num_envs, ...]`.
        With a recurrent network, it is `Sequences`.
    """
    return _collect(key, state, env, config, mesh)[:2]


def _collect(
    key: random.Key, state: State, env: Env, config: Config, mesh: Mesh | None
) -> tuple[rollout.Envs, Any, Any]:
    """`collect`, and the actor with this rollout added to its statistics."""
    _check_mesh(mesh, config)
    units = Units(make_policy(env, config))
    draws = draws_of(units.inner.head)

    def act(loop: tuple[Any, Any], keys: Any) -> tuple[Any, Any]:
        (envs, carry), (action_key, env_key) = loop, keys
        obs, legal = envs.timestep.obs, envs.timestep.legal
        params, carry = units.inner.step(state.params.actor, obs, legal, carry)
        draw = draws.sample(action_key, params)
        action = units.to_env(draws.to_action(params, draw))
        # The loss calls `log_prob` too, so that each ratio starts at 1.
        stored = (obs, legal, action, draw, draws.log_prob(params, draw) - units.log_scale)
        envs = _placement.split(rollout.step(env_key, env, envs, action), mesh)
        after = envs.timestep
        ended = jnp.logical_or(after.terminated, after.truncated)
        carry = _any_network.reset(config.network, carry, ended)
        outcome = (after.reward, after.terminated, after.truncated, after.final_obs)
        return (envs, carry), (stored, outcome)

    keys = tuple(random.split(part, config.rollout_length) for part in random.split(key))
    actor_carry, critic_carry = carries = getattr(state.envs, "carry", None) or (None, None)
    (envs, actor_carry), (stored, outcomes) = lax.scan(act, (state.envs, actor_carry), keys)
    obs, legal, action, draw, log_prob = stored
    rewards, terminated, truncated, final_obs = outcomes
    ended = jnp.logical_or(terminated, truncated)
    critic_carry, (values, next_values) = _ppo_critic.of_rollout(
        state.params, obs, final_obs, critic_carry, ended, config
    )
    observed, envs = _shared.observe(state.params.actor, envs, obs, rewards, ended, config.gamma)
    advantages = returns.gae(
        rewards=config.reward_scale * _actor.scaled_rewards(observed, rewards),
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        gamma=config.gamma,
        lam=config.lam,
    )
    batch = Batch(obs, legal, action, log_prob, values, advantages)
    draw = draw if units.rescales or heads.traits_of(units.inner.head).raw else None
    if config.recurrent:
        first = jax.tree.map(lambda x: x[None], carries)
        envs = envs._replace(carry=(actor_carry, critic_carry))
        return envs, Sequences(*batch, draw, ended, first), observed
    return envs, batch if draw is None else with_draw(batch, draw), observed


def loss(
    params: Params,
    batch: Batch | Sequences,
    policy: Policy,
    config: Config,
    *,
    key: random.Key | None = None,
    advantage: jax.Array | None = None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Compute PPO's loss on a minibatch: policy loss plus value loss, minus the entropy bonus.

    Args:
        params: the parameters to differentiate.
        batch: a minibatch of steps from `collect`, with arrays `[B, ...]`. With a recurrent
            network, it is `Sequences` of some of the environments, `[rollout_length, B, ...]`.
        policy: the result of `make_policy`.
        config: the hyperparameters.
        key: a JAX key or a `Stream`, needed only to estimate an entropy that has no closed form.
        advantage: the normalized advantages, if `batch` is only a part of the minibatch that they
            were normalized over. None normalizes `batch.advantage`.

    Returns:
        The scalar loss, and the scalars `(policy_loss, value_loss, entropy, approx_kl,
        clip_fraction)` that `Metrics` describes.
    """
    advantage = _normalized(batch.advantage) if advantage is None else advantage
    log_prob, entropy = _log_prob_and_entropy(key, params.actor, batch, policy)
    entropy = entropy.mean()
    clip_high = config.clip if config.clip_high is None else config.clip_high
    policy_loss = losses.ppo_policy(
        log_prob, batch.log_prob, advantage, clip=config.clip, clip_high=clip_high
    ).mean()
    value_loss = losses.ppo_value(
        _ppo_critic.of_minibatch(params, batch, config),
        batch.value + batch.advantage,
        old_values=batch.value,
        clip=config.value_clip,
    ).mean()

    approx_kl = losses.kl_k3(batch.log_prob, log_prob).mean()
    change = jnp.expm1(log_prob - batch.log_prob)
    clip_fraction = ((change < -config.clip) | (change > clip_high)).mean(dtype=jnp.float32)
    metrics = (policy_loss, value_loss, entropy, approx_kl, clip_fraction)
    return policy_loss + value_loss - config.entropy_weight * entropy, metrics


def _normalized(advantage: jax.Array) -> jax.Array:
    return returns.normalize(advantage, epsilon=1e-8)


def _log_prob_and_entropy(
    key: random.Key | None, actor: Any, batch: Any, policy: Policy
) -> tuple[jax.Array, jax.Array]:
    def distribution(policy: Policy) -> Any:
        if isinstance(batch, Sequences):
            return policy.unroll(actor, batch.obs, batch.legal, batch.first_carry[0], batch.ended)
        return policy.params(actor, batch.obs, batch.legal)

    def entropy(params: Any) -> jax.Array:
        if heads.traits_of(head := units.inner.head).has_entropy:
            return head.entropy(params)
        if key is None:
            raise TypeError("ppo.loss: this head's entropy must be estimated, so pass key=")
        return heads.estimate_entropy(head, key, params, samples=2)  # Each is the other's baseline.

    units = Units(policy)
    if (draw := getattr(batch, "draw", None)) is None:
        params = distribution(policy)
        return policy.head.log_prob(params, batch.action), entropy(params)
    params = distribution(units.inner)
    log_prob = draws_of(units.inner.head).log_prob(params, draw)
    return log_prob - units.log_scale, entropy(params) + units.log_scale


def _check_mesh(mesh: Mesh | None, config: Config) -> None:
    if config.recurrent:
        rows = {"num_envs / minibatches": config.num_envs // config.minibatches}
    else:
        rows = {"a minibatch's size": config.batch_size // config.minibatches}
    _placement.check_mesh(mesh, {"num_envs": config.num_envs, **rows})


def _shard_state(state: State, mesh: Mesh | None) -> State:
    shared = _placement.replicate(state._replace(envs=None), mesh)  # type: ignore[arg-type]
    return shared._replace(envs=_placement.split(state.envs, mesh))


def _clip_norm(gradient: Any, limit: float) -> Any:
    # Clipped together, a large value error would shrink the actor's gradient too.
    clip = optax.flatten(optax.clip_by_global_norm(limit))  # One vector makes fewer kernels.
    return clip.update(gradient, optax.EmptyState())[0] if jax.tree.leaves(gradient) else gradient


def _optimiser(config: Config) -> optax.GradientTransformation:
    rate, gradient_steps = config.learning_rate, config.updates * config.epochs * config.minibatches
    schedule = rate if callable(rate) else optax.linear_schedule(rate, 0.0, gradient_steps)
    if config.optimizer is None:
        return optax.adam(schedule, eps=1e-5)
    return _shared.own_optimizer("ppo", config, schedule)
