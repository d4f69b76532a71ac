"""Double Q-learning with n-step returns (van Hasselt et al., 2016), for `Discrete` actions.

Prioritized replay (Schaul et al., 2016) and a quantile critic (Dabney et al., 2018) are options.
It imports public names only, so copy it. The functions share these arguments:

- `key`: a JAX key or a `Stream`.
- `state`: the `State` from `init` or from the previous `step`.
- `env`: the environment. Like `config`, it is static: `jax.jit(dqn.train, static_argnums=(1, 2))`.
- `config`: the hyperparameters.
- `params`: `state.params`, a `policy.Actor` with the Q-network and the running statistics.
- `obs`: the observations as the environment gives them, a pytree of `[B, ...]`.
- `legal`: the masks of legal actions, `[B, actions]`, or None.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from policysample import argmax, categorical, gather, logits, losses, mappable, random, replay
from policysample.agents import base, descent, networks, normalization, rollout
from policysample.agents.base import PyTree
from policysample.agents.policy import Actor
from policysample.envs import Discrete, Env, Timestep, check

__all__ = [
    "Config",
    "Metrics",
    "State",
    "act",
    "action_values",
    "evaluate",
    "init",
    "loss",
    "step",
    "train",
]

# Added to each error, in units of scaled rewards, so that no step's priority is 0.
_LEAST_ERROR = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(base.ReplayConfig):
    """DQN's hyperparameters, beside those of `ReplayConfig`.

    Every float may be a traced scalar, so `vmap` can sweep it. Those that are not listed here are
    as in `ppo.Config`.

    Attributes:
        network: the Q-network. None is `networks.Mlp(hidden_sizes, "relu")`.
        quantiles: the number of quantiles of each action's return to learn, or None for its mean.
        prioritized: whether steps are replayed more often the greater their last error was.
        tau: how far the target network moves toward the Q-network in a gradient step.
        epsilon: the final probability of a random legal action, which `act` has when given a key.
        exploration_fraction: the share of the run in which that probability falls from 1.
        priority_exponent: the power of its error to which a step's priority is set.
        importance_exponent: how fully the loss corrects for the priorities at first. It rises to 1.

    Examples:
        >>> ps.agents.dqn.Config(total_steps=5000).updates
        2
    """

    total_steps: int = 300_000
    num_envs: int = 8
    rollout_length: int = 250
    n_step: int = 3
    hidden_sizes: tuple[int, ...] = (64, 64)
    network: networks.Network | None = None
    obs_keys: tuple[str, ...] | None = None
    quantiles: int | None = None
    prioritized: bool = False
    normalize_obs: bool = True
    normalize_rewards: bool = True
    optimizer: Callable[[optax.ScalarOrSchedule], optax.GradientTransformation] | None = None
    learning_rate: float | optax.Schedule = 1e-3
    gamma: float = 0.99
    tau: float = 0.01
    epsilon: float = 0.05
    exploration_fraction: float = 0.2
    priority_exponent: float = 0.6
    importance_exponent: float = 0.4

    # The default MLP's activation, which `--network mlp` gets too.
    mlp_activation: ClassVar[str] = "relu"
    warm_start_fields = (*base.Config.warm_start_fields, "quantiles")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantiles is not None:
            self.check_counts("quantiles", most=4096)
        self.check_flags("prioritized", "normalize_obs", "normalize_rewards")
        self.check_floats("gamma", "tau", "epsilon", "exploration_fraction", most=1)
        self.check_floats("priority_exponent", "importance_exponent", most=1)
        self.check_floats("learning_rate")


class State(NamedTuple):
    """Everything that changes during training. The fields not listed are as in `ppo.State`.

    Attributes:
        params: the Q-network, with the running statistics.
        target: the target network, a moving average of `params.network`.
        buffer: the replay buffer, whose extras are the masks of legal actions.
    """

    params: Actor
    target: PyTree
    optimiser: optax.OptState
    envs: rollout.Envs
    buffer: replay.Buffer
    updates: jax.Array


class Metrics(NamedTuple):
    """The scalar metrics of one update. Each name in the environment's `info` adds a field.

    The loss, the value and the norm are means over its gradient steps. Those of steps and episodes
    are as in `ppo.Metrics`, and the episodes include their random actions.

    Attributes:
        loss: half the squared error or the mean quantile loss, in units of scaled rewards.
        value: the mean value of the replayed actions, in those units.
        epsilon: the probability of a random action.
        explained_variance: how much of the variance of the targets the Q-network foresaw.
        gradient_norm: the norm of the gradient.
    """

    steps: jax.Array
    episodes: jax.Array
    episode_return: jax.Array
    episode_length: jax.Array
    loss: jax.Array
    value: jax.Array
    epsilon: jax.Array
    explained_variance: jax.Array
    gradient_norm: jax.Array


@mappable
def train(key: random.Key, env: Env, config: Config) -> tuple[State, Metrics]:
    """Return the `State` after `init` and `config.updates` steps, and each `step`'s `Metrics`."""
    state = init(key, env, config)
    return lax.scan(lambda state, _: step(key, state, env, config), state, length=config.updates)


@mappable
def init(key: random.Key, env: Env, config: Config) -> State:
    """Return the `State` before the first update, with a warm-up of random actions stored."""
    check(env)
    if not isinstance(env.action_spec, Discrete):
        raise ValueError(f"dqn: the actions must be Discrete, got {env.action_spec}; use ppo")
    network_key, env_key, warmup_key = random.split(key, 3)
    envs = rollout.reset(env_key, env, config.num_envs)
    obs, legal = envs.timestep.obs, envs.timestep.legal
    if legal is not None and envs.timestep.final_legal is None:
        raise ValueError(
            "dqn: the environment gives legal but no final_legal, the mask at final_obs, which "
            "the target of a truncated episode needs; give both, as ps.envs.define does"
        )
    integers = _network(config).built_in
    obs_statistics = normalization.init(obs, integers=integers) if config.normalize_obs else None
    return_statistics = normalization.init(jnp.zeros(1)) if config.normalize_rewards else None
    outputs = env.action_spec.size * (config.quantiles or 1)
    inputs = normalization.standardize(obs_statistics, obs, keys=config.obs_keys)
    network = _network(config).init(network_key, inputs, outputs)
    params = Actor(network, obs_statistics=obs_statistics, return_statistics=return_statistics)
    buffer = replay.init(
        obs=obs,
        action=jnp.zeros(config.num_envs, jnp.int32),
        extras=legal,
        capacity=config.capacity,
        prioritized=config.prioritized,
    )
    opt_state = descent.init(_optimizer(config, 0.0), params)
    state = State(params, network, opt_state, envs, buffer, jnp.int32(0))
    keys = random.split(warmup_key, config.warmup_length)
    state, (obs, _) = lax.scan(lambda state, key: _explore(key, state, 1, env, config), state, keys)
    return _update_statistics(state, obs)._replace(target=state.params.network)


@mappable
def step(key: random.Key, state: State, env: Env, config: Config) -> tuple[State, Metrics]:
    """Return the `State` and the `Metrics` after `rollout_length` steps, each with its learning.

    The update count is folded into `key`, so the same key can be passed to every call.
    """
    state = rollout.resume(env, state)
    progress = jnp.minimum(state.updates.astype(jnp.float32) / float(config.updates), 1)
    explores = progress < config.exploration_fraction
    remaining = jnp.where(explores, 1 - progress / config.exploration_fraction, 0)
    epsilon = jnp.minimum(config.epsilon + (1 - config.epsilon) * remaining, 1)

    def explore_and_learn(state: State, keys: PyTree) -> tuple[State, PyTree]:
        state, obs = _explore(keys[0], state, epsilon, env, config)
        learn = functools.partial(_learn, progress=progress, config=config)
        state, (terms, q_pairs) = lax.scan(
            learn, state, random.split(keys[1], config.gradient_steps)
        )
        return state, (obs, terms, q_pairs[-1])

    parts = random.split(random.fold_in(key, state.updates))
    keys = tuple(random.split(part, config.rollout_length) for part in parts)
    state, (obs, terms, q_pairs) = lax.scan(explore_and_learn, state, keys)
    state = _update_statistics(state, obs[0])._replace(updates=state.updates + 1)

    steps, (mean_loss, norm) = config.steps_after(state.updates), terms.mean((0, 1))
    # A NaN observation could lie in a large buffer for long before a batch holds it.
    has_nan = jnp.stack([jnp.isnan(x).any() for x in jax.tree.leaves(obs)]).any()
    scalars = {"steps": steps, "loss": jnp.where(has_nan, jnp.nan, mean_loss), "epsilon": epsilon}
    values, targets = q_pairs[:, 0], q_pairs[:, 1]
    scalars |= {"value": values.mean(), "gradient_norm": norm}
    scalars["explained_variance"] = descent.explained_variance(values, targets)
    return state, base.as_metrics(Metrics, scalars, state.envs.metrics(steps.dtype))


def action_values(params: Actor, obs: PyTree, legal: PyTree, config: Config) -> jax.Array:
    """Return the values in units of scaled rewards, `[B, actions]`, with `-inf` where illegal."""
    values = _atoms(params, obs, config).mean(-1)
    return values if legal is None else logits.mask(values, legal)


def act(
    key: random.Key | None, params: Actor, obs: PyTree, legal: PyTree, env: Env, config: Config
) -> jax.Array:
    """Return `Agent.act`'s actions, which with a `key` are random at the rate `config.epsilon`."""
    values = action_values(params, obs, legal, config)
    if key is None:
        return categorical.mode(values)
    return categorical.sample(key, logits.epsilon_greedy(values, config.epsilon))


@mappable
def evaluate(
    key: random.Key, state: State, env: Env, config: Config, *, episodes: int = 100
) -> jax.Array:
    """Return the undiscounted returns of `episodes` new episodes with greedy actions."""

    def greedy(timestep: Timestep) -> jax.Array:
        return act(None, state.params, timestep.obs, timestep.legal, env, config)

    return rollout.evaluate(key, env, greedy, episodes=episodes)


def loss(
    params: Actor, target: PyTree, batch: replay.Batch, config: Config
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Return each transition's loss, and the values of its action and of its target, each `[B]`.

    The Q-network chooses the next action, and the network with the parameters `target` rates it.
    `batch` holds transitions from `ps.replay`, `[B, ...]`, with any masks as their extras.
    """

    def action_atoms(params: Actor, obs: PyTree, action: jax.Array) -> jax.Array:
        atoms = _atoms(params, obs, config)
        return gather(atoms, jnp.broadcast_to(action[:, None], atoms[:, 0].shape), axis=1)

    fixed = lax.stop_gradient(params)
    best = argmax(action_values(fixed, batch.next_obs, batch.next_extras, config))
    next_atoms = action_atoms(fixed._replace(network=target), batch.next_obs, best)
    rewards = normalization.scale_rewards(fixed.return_statistics, batch.reward, batch.discount)
    targets = lax.stop_gradient(rewards[:, None] + batch.discount[:, None] * next_atoms)
    atoms = action_atoms(params, batch.obs, batch.action)
    if config.quantiles is None:
        row_losses = optax.l2_loss(atoms, targets)[:, 0]
    else:  # Scaled returns spread by about 1, so Huber's loss would learn expectiles instead.
        row_losses = losses.quantile(atoms, targets, kappa=0) / config.quantiles
    return row_losses, (atoms.mean(-1), targets.mean(-1))


def _explore(
    key: random.Key, state: State, epsilon: jax.Array | float, env: Env, config: Config
) -> tuple[State, PyTree]:
    """One step of the environments into the buffer, and the observations before and after it."""
    (action_key, env_key), before = random.split(key), state.envs.timestep
    values = action_values(state.params, before.obs, before.legal, config)
    action = categorical.sample(action_key, logits.epsilon_greedy(values, epsilon))
    envs = rollout.step(env_key, env, state.envs, action)
    after = envs.timestep
    buffer = replay.add(
        state.buffer,
        obs=before.obs,
        action=action,
        extras=before.legal,
        reward=after.reward,
        terminated=after.terminated,
        truncated=after.truncated,
        final_obs=after.final_obs,
        final_extras=None if before.legal is None else after.final_legal,
    )
    # A task's first reward must be in the statistics before a batch divides by them.
    statistics, envs = normalization.update_returns(
        state.params.return_statistics, envs, after.reward[None], envs.ended[None], config.gamma
    )
    params = state.params._replace(return_statistics=statistics)
    return state._replace(params=params, envs=envs, buffer=buffer), (before.obs, after.final_obs)


def _learn(
    state: State, key: random.Key, progress: jax.Array, config: Config
) -> tuple[State, PyTree]:
    """One gradient step, with its loss and norm, and its batch's values and targets."""
    buffer, size, gamma = state.buffer, config.batch_size, config.gamma
    if config.prioritized:
        beta = 1 - (1 - config.importance_exponent) * (1 - progress)
        batch, index, weight = replay.sample_prioritized(
            key, buffer, size, gamma=gamma, beta=beta, n_step=config.n_step
        )
        # The weights are relative to the least priority, which would set the size of the step.
        weight /= weight.sum()
    else:
        batch = replay.sample(key, buffer, size, gamma=gamma, n_step=config.n_step)
        weight = jnp.float32(1 / size)

    def weighted_loss(params: Actor) -> tuple[jax.Array, PyTree]:
        row_losses, values_and_targets = loss(params, state.target, batch, config)
        return (weight * row_losses).sum(), values_and_targets

    value_and_grad = jax.value_and_grad(weighted_loss, has_aux=True)
    (mean_loss, (values, targets)), gradients = value_and_grad(state.params)
    if config.prioritized:
        priorities = (abs(targets - values) + _LEAST_ERROR) ** config.priority_exponent
        buffer = replay.set_priorities(buffer, index, priorities)
    optimizer = _optimizer(config, progress)
    params, opt_state = descent.step(optimizer, state.params, gradients, state.optimiser)
    target = optax.incremental_update(params.network, state.target, config.tau)
    state = state._replace(params=params, target=target, optimiser=opt_state, buffer=buffer)
    norm = jnp.linalg.norm(ravel_pytree(gradients.network)[0])
    return state, (jnp.stack([mean_loss, norm]), jnp.stack([values, targets]))


def _atoms(params: Actor, obs: PyTree, config: Config) -> jax.Array:
    """Each action's quantiles, or its one value, `[B, actions, atoms]`."""
    inputs = normalization.standardize(params.obs_statistics, obs, keys=config.obs_keys)
    outputs, _ = _network(config).apply(params.network, inputs)
    atoms = config.quantiles or 1
    return outputs.reshape(len(outputs), outputs.shape[1] // atoms, atoms)


def _update_statistics(state: State, obs: PyTree) -> State:
    statistics = normalization.update(state.params.obs_statistics, obs)
    return state._replace(params=state.params._replace(obs_statistics=statistics))


def _network(config: Config) -> networks.Stepper:
    default = networks.Mlp(config.hidden_sizes, config.mlp_activation)
    return networks.Stepper(default if config.network is None else config.network)


def _optimizer(config: Config, progress: jax.Array | float) -> optax.GradientTransformation:
    rate = config.learning_rate
    rate = rate if callable(rate) else rate * (1 - progress)
    if config.optimizer is not None:
        return config.optimizer(rate)
    return optax.flatten(optax.adam(rate))  # One vector makes fewer kernels.
