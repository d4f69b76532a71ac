"""Soft actor-critic, with twin critics and a learned temperature (Haarnoja et al., 2018).

It imports public names only, so copy it. The functions share these arguments:

- `key`: a JAX key or a `Stream`.
- `state`: the `State` from `init` or from the previous `step`.
- `env`: the environment. Like `config`, it is static: `jax.jit(sac.train, static_argnums=(1, 2))`.
- `config`: the hyperparameters.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from policysample import heads, losses, mappable, random, replay
from policysample.agents import base, descent, networks, normalization, rollout
from policysample.agents.base import PyTree
from policysample.agents.policy import Actor, Policy, for_actions
from policysample.envs import Box, Env, check

__all__ = [
    "Config",
    "Metrics",
    "Params",
    "State",
    "act",
    "evaluate",
    "init",
    "loss",
    "make_policy",
    "step",
    "train",
]

_Critics = tuple[PyTree, PyTree]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(base.ReplayConfig):
    """SAC's hyperparameters, beside those of `ReplayConfig`.

    Every float may be a traced scalar, so `vmap` can sweep it. Those that are not listed here are
    as in `ppo.Config`.

    Attributes:
        head: a continuous head that keeps to the bounds. None is `policy.for_actions`'s default.
        network: the actor's network. None is `networks.Mlp(hidden_sizes, "relu")`.
        critic_network: each critic's network, which gets `(obs, action)` with the action's bounds
            scaled to [-1, 1]. None is `network`.
        learning_rate: the learning rate of the networks and the temperature, or an optax schedule
            of the number of gradient steps.
        tau: how far the target critics move toward the critics in a gradient step.
        initial_alpha: the initial entropy temperature.
        target_entropy: the entropy to aim for in each dimension of the action, measured with its
            bounds scaled to [-1, 1].

    Examples:
        >>> ps.agents.sac.Config(total_steps=2000).updates
        4
    """

    total_steps: int = 20_000
    num_envs: int = 1
    rollout_length: int = 250
    hidden_sizes: tuple[int, ...] = (64, 64)
    head: heads.Head | None = None
    network: networks.Network | None = None
    critic_network: networks.Network | None = None
    obs_keys: tuple[str, ...] | None = None
    critic_obs_keys: tuple[str, ...] | None = None
    normalize_obs: bool = True
    normalize_rewards: bool = True
    optimizer: Callable[[optax.ScalarOrSchedule], optax.GradientTransformation] | None = None
    learning_rate: float | optax.Schedule = 1e-3
    gamma: float = 0.99
    tau: float = 0.005
    initial_alpha: float = 0.1
    target_entropy: float = -1.0
    reward_scale: float = 1.0

    # The default MLP's activation, which `--network mlp` gets too.
    mlp_activation: ClassVar[str] = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_flags("normalize_obs", "normalize_rewards")
        self.check_floats("gamma", "tau", most=1)
        self.check_floats("learning_rate", "reward_scale")
        self.check_floats("initial_alpha", least=1e-30, most=1e30)
        self.check_floats("target_entropy", least=-math.inf)


class Params(NamedTuple):
    """The parameters that SAC learns.

    Attributes:
        actor: the policy network's parameters, with the running statistics.
        critics: the parameters of each of the two Q-networks. Their input is `(obs, action)`, with
            the action's bounds scaled to [-1, 1].
        log_alpha: the logarithm of the entropy temperature, a scalar.
    """

    actor: Actor
    critics: _Critics
    log_alpha: jax.Array


class State(NamedTuple):
    """Everything that changes during training. The fields not listed are as in `ppo.State`.

    Attributes:
        params: the learned parameters.
        target_critics: the target networks, a moving average of `params.critics`.
        buffer: the replay buffer.
    """

    params: Params
    target_critics: _Critics
    optimiser: optax.OptState
    envs: rollout.Envs
    buffer: replay.Buffer
    updates: jax.Array


class Metrics(NamedTuple):
    """The scalar metrics of one update. Each name in the environment's `info` adds a field.

    Those of steps and episodes are as in `ppo.Metrics`, and the rest means over gradient steps.

    Attributes:
        critic_loss: half the squared error, summed over the two critics.
        actor_loss: the actor's loss, `alpha * log_prob - q`, with actions scaled to [-1, 1].
        entropy: an estimate of the policy's entropy, in nats, with actions in the environment's
            units.
        alpha: the entropy temperature.
        explained_variance: how much of the variance of the targets the first critic foresaw.
        gradient_norm: the norm of the gradient of all the parameters.
    """

    steps: jax.Array
    episodes: jax.Array
    episode_return: jax.Array
    critic_loss: jax.Array
    actor_loss: jax.Array
    entropy: jax.Array
    alpha: jax.Array
    episode_length: jax.Array
    explained_variance: jax.Array
    gradient_norm: jax.Array


@mappable
def train(key: random.Key, env: Env, config: Config) -> tuple[State, Metrics]:
    """Return the `State` after `init` and `config.updates` steps, and each `step`'s `Metrics`."""
    state = init(key, env, config)
    return lax.scan(lambda state, _: step(key, state, env, config), state, length=config.updates)


def make_policy(env: Env, config: Config) -> Policy:
    """Return the `Policy` that turns `state.params.actor` into a distribution over actions.

    Raises:
        ValueError: if the actions are not continuous, or the head does not fit them, keep to
            their bounds, or have reparameterized draws.
    """
    check(env)
    if not all(isinstance(spec, Box) for spec in jax.tree.leaves(env.action_spec)):
        raise ValueError(f"sac: the actions must be continuous, got {env.action_spec}; use ppo")
    activation = getattr(jax.nn, config.mlp_activation)
    policy = for_actions(
        env.action_spec,
        config.head,
        activation=activation,
        network=config.network,
        obs_keys=config.obs_keys,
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
    """Return the `State` before the first update, with the untrained policy's warm-up stored."""
    policy = make_policy(env, config)
    if config.head is not None and not config.from_checkpoint:
        _require_traits(config.head)
    actor_key, *critic_keys, env_key, warmup_key = random.split(key, 5)
    envs = rollout.reset(env_key, env, config.num_envs)
    actor = policy.init(
        actor_key,
        obs := envs.timestep.obs,
        hidden_sizes=config.hidden_sizes,
        normalize_obs=config.normalize_obs,
        normalize_rewards=config.normalize_rewards,
        integers=_critic(config).built_in,
    )
    action = jax.tree.map(jnp.zeros_like, jax.eval_shape(policy.greedy, actor, envs.timestep))
    inputs = _critic_inputs(actor, obs, config), policy.to_unit(action)
    first, second = (_critic(config).init(key, inputs, 1) for key in critic_keys)
    params = Params(actor, (first, second), jnp.log(jnp.float32(config.initial_alpha)))

    buffer = replay.init(obs=obs, action=action, capacity=config.capacity)
    opt_state = descent.init(_optimizer(config), params)
    state = State(params, params.critics, opt_state, envs, buffer, jnp.int32(0))
    keys = random.split(warmup_key, config.warmup_length)
    state = _update_statistics(
        *lax.scan(lambda state, key: _explore(key, state, env, config), state, keys)
    )
    return state._replace(target_critics=state.params.critics)


@mappable
def step(key: random.Key, state: State, env: Env, config: Config) -> tuple[State, Metrics]:
    """Return the `State` and the `Metrics` after `rollout_length` steps, each with its learning.

    The update count is folded into `key`, so the same key can be passed to every call.
    """
    state, policy = rollout.resume(env, state), make_policy(env, config)

    def explore_and_learn(state: State, key: random.Key) -> tuple[State, PyTree]:
        explore_key, learn_key = random.split(key)
        state, obs = _explore(explore_key, state, env, config)
        keys = random.split(learn_key, config.gradient_steps)
        state, (terms, q_pairs) = lax.scan(
            lambda s, key: _learn(key, s, policy, config), state, keys
        )
        return state, (obs, terms, q_pairs[-1])

    keys = random.split(random.fold_in(key, state.updates), config.rollout_length)
    state, (obs, terms, q_pairs) = lax.scan(explore_and_learn, state, keys)
    state = _update_statistics(state, obs)._replace(updates=state.updates + 1)

    steps = config.steps_after(state.updates)
    names = ("critic_loss", "actor_loss", "entropy", "alpha", "gradient_norm")
    scalars = dict(zip(names, terms.mean((0, 1)), strict=True), steps=steps)
    values, targets = q_pairs[:, 0], q_pairs[:, 1]
    scalars["explained_variance"] = descent.explained_variance(values, targets)
    return state, base.as_metrics(Metrics, scalars, state.envs.metrics(steps.dtype))


def act(
    key: random.Key | None, params: Params, obs: PyTree, legal: None, env: Env, config: Config
) -> PyTree:
    """Return `Agent.act`'s actions for `params`, `obs` and `legal`."""
    return make_policy(env, config).act(key, params.actor, obs, legal)


@mappable
def evaluate(
    key: random.Key, state: State, env: Env, config: Config, *, episodes: int = 100
) -> jax.Array:
    """Return the undiscounted returns of `episodes` new episodes with greedy actions."""
    return make_policy(env, config).evaluate(key, state.params.actor, env, episodes)


def loss(
    params: Params,
    key: random.Key,
    target_critics: _Critics,
    batch: replay.Batch,
    policy: Policy,
    config: Config,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Return the sum of the three losses, and `(critic_loss, actor_loss, entropy, alpha)`.

    The critics', the actor's and the temperature's loss each pass a gradient only to their own part
    of `params`. `target_critics` are the target networks, `policy` is from `make_policy`, and
    `batch` holds transitions from `ps.replay.sample`, `[B, ...]`.
    """
    total, terms = _loss(params, key, target_critics, batch, policy, config)
    return total, terms[:4]


def _loss(
    params: Params,
    key: random.Key,
    target_critics: _Critics,
    batch: replay.Batch,
    policy: Policy,
    config: Config,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """`loss`, with the first critic's values and their targets as a last term."""
    now_key, next_key = random.split(key)
    actor, alpha = params.actor, jnp.exp(params.log_alpha)

    def q_values(critics: _Critics, obs: PyTree, action: PyTree) -> list[jax.Array]:
        inputs = _critic_inputs(actor, obs, config), action
        return [_critic(config).apply(critic, inputs)[0][:, 0] for critic in critics]

    def sampled(key: random.Key, actor: Actor, critics: _Critics, obs: PyTree) -> PyTree:
        # In other units, the entropy bonus would be a reward or a penalty for staying alive.
        action, log_prob = policy.sample_unit(key, actor, obs)
        return log_prob, jnp.minimum(*q_values(lax.stop_gradient(critics), obs, action))

    fixed = lax.stop_gradient(actor)
    next_log_prob, next_q = sampled(next_key, fixed, target_critics, batch.next_obs)
    rewards = normalization.scale_rewards(actor.return_statistics, batch.reward, batch.discount)
    targets = losses.sac_target(
        rewards=config.reward_scale * rewards,
        next_q=next_q,
        next_log_prob=next_log_prob,
        terminated=batch.terminated,
        gamma=batch.discount,
        alpha=alpha,
    )
    taken = policy.to_unit(batch.action)
    first, second = q_values(params.critics, batch.obs, taken)
    critic_loss = (losses.sac_critic(first, targets) + losses.sac_critic(second, targets)).mean()

    log_prob, q = sampled(now_key, actor, params.critics, batch.obs)
    actor_loss = losses.sac_actor(log_prob, q, alpha=alpha).mean()
    target = config.target_entropy * sum(x.shape[-1] for x in jax.tree.leaves(taken))
    alpha_loss = losses.sac_temperature(params.log_alpha, log_prob, target_entropy=target).mean()
    terms = critic_loss, actor_loss, policy.log_volume - log_prob.mean(), alpha
    return critic_loss + actor_loss + alpha_loss, (*terms, jnp.stack([first, targets]))


def _explore(key: random.Key, state: State, env: Env, config: Config) -> tuple[State, PyTree]:
    """One step of the environments into the buffer, and the observations before and after it."""
    (action_key, env_key), actor = random.split(key), state.params.actor
    obs = state.envs.timestep.obs
    action = make_policy(env, config).sample(action_key, actor, obs, None)[0].action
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
    # A task's first reward must be in the statistics before a batch divides by them.
    statistics, envs = normalization.update_returns(
        actor.return_statistics, envs, after.reward[None], envs.ended[None], config.gamma
    )
    params = state.params._replace(actor=actor._replace(return_statistics=statistics))
    return state._replace(params=params, envs=envs, buffer=buffer), (obs, after.final_obs)


def _update_statistics(state: State, obs: tuple[PyTree, PyTree]) -> State:
    """Add the observations of `_explore`, `(obs, final_obs)`, to the running statistics."""
    actor, _, log_alpha = state.params
    actor = actor._replace(obs_statistics=normalization.update(actor.obs_statistics, obs[0]))
    # A NaN observation could lie in a large buffer for long before a batch holds it.
    has_nan = jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(obs)]).any()
    log_alpha = jnp.where(has_nan, jnp.nan, log_alpha)
    return state._replace(params=state.params._replace(actor=actor, log_alpha=log_alpha))


def _learn(key: random.Key, state: State, policy: Policy, config: Config) -> tuple[State, PyTree]:
    batch_key, loss_key = random.split(key)
    batch = replay.sample(
        batch_key, state.buffer, config.batch_size, gamma=config.gamma, n_step=config.n_step
    )
    gradients, (*terms, q_pairs) = jax.grad(_loss, has_aux=True)(
        state.params, loss_key, state.target_critics, batch, policy, config
    )
    norm = jnp.linalg.norm(ravel_pytree(descent.trainable(gradients))[0])
    params, opt_state = descent.step(_optimizer(config), state.params, gradients, state.optimiser)
    targets = optax.incremental_update(params.critics, state.target_critics, config.tau)
    state = state._replace(params=params, target_critics=targets, optimiser=opt_state)
    return state, (jnp.stack([*terms, norm]), q_pairs)


def _critic(config: Config) -> networks.Stepper:
    default = networks.Mlp(config.hidden_sizes, config.mlp_activation)
    choices = (config.critic_network, config.network, default)
    return networks.Stepper(next(x for x in choices if x is not None), "the critic's network")


def _critic_inputs(actor: Actor, obs: PyTree, config: Config) -> PyTree:
    integers, keys = _critic(config).built_in, config.critic_obs_keys
    return normalization.standardize(actor.obs_statistics, obs, integers=integers, keys=keys)


def _require_traits(head: heads.Head) -> None:
    """Only a head's `traits` tell whether the gradient through its draws is unbiased."""
    if isinstance(head, heads.Composite):
        jax.tree.map(_require_traits, head.heads)
    elif heads.traits_of(head) != getattr(head, "traits", None):
        raise ValueError(
            f"sac: the head {getattr(head, '__name__', type(head).__name__)} does not say whether "
            "its draws are reparameterized; if they are, give it the attribute traits = "
            "ps.heads.Traits(reparameterized=True), with takes_bounds=True and "
            "keeps_to_bounds=True if it has bounds"
        )


def _optimizer(config: Config) -> optax.GradientTransformation:
    if config.optimizer is not None:
        return config.optimizer(config.learning_rate)
    return optax.flatten(optax.adam(config.learning_rate))  # One vector makes fewer kernels.
