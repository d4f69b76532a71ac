"""Proximal policy optimization (Schulman et al., 2017). It imports public names only, so copy it.

The functions share these arguments:

- `key`: a JAX key or a `Stream`.
- `state`: the `State` from `init` or from the previous `step`.
- `env`: the environment. Like `config`, it is static: `jax.jit(ppo.train, static_argnums=(1, 2))`.
- `config`: the hyperparameters.
- `mesh`: a mesh with `Auto` axes, over whose devices the environments and each minibatch are
  sharded with the same results as on one; or None.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from policysample import heads, lazy, losses, mappable, mean_grad, random, returns
from policysample.agents import base, descent, networks, normalization, rollout
from policysample.agents.base import PyTree
from policysample.agents.policy import Actor, Policy, for_actions
from policysample.envs import Env, check

__all__ = [
    "Batch",
    "Config",
    "Metrics",
    "Params",
    "State",
    "act",
    "collect",
    "evaluate",
    "init",
    "initial_carry",
    "loss",
    "make_policy",
    "step",
    "train",
]

# `mean_grad` speeds up a minibatch of more rows than this.
_ROWS_IN_CACHE = 4096
# The bounds on a rate that `desired_kl` adapts, as in rsl_rl and brax.
_LEAST_RATE, _MOST_RATE = 1e-5, 1e-2
# For the tasks that need a longer run than the default.
_PRESETS: dict[str, dict[str, float]] = {
    "brax:hopper:positional": {"total_steps": 3_000_000, "num_envs": 64},
    # With less noise and fewer gradient steps, or with each of its sparse pixels normalized, the
    # policy often learns one path through the bricks, and stalls near 24.
    "gymnax:Breakout-MinAtar": {"total_steps": 5_000_000, "num_envs": 64}
    | {"rollout_length": 64, "epochs": 2, "minibatches": 16}
    | {"lam": 0.8, "entropy_weight": 0.35, "normalize_obs": False},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(base.Config):
    """PPO's hyperparameters, beside `total_steps`, `num_envs` and `rollout_length`.

    Every float may be a traced scalar, so `vmap` can sweep it.

    Attributes:
        epochs: the number of passes over each rollout.
        minibatches: the number of gradient steps in an epoch. It must divide
            `num_envs * rollout_length`, and with a recurrent network `num_envs`.
        hidden_sizes: the widths of the default network's hidden layers.
        head: any head that fits the actions. None is the default of `policy.for_actions`.
        network: the actor's network, which may be recurrent. None is `networks.Mlp(hidden_sizes)`.
        critic_network: the critic's network, which has parameters of its own. None is `network`.
        obs_keys: the keys of a dict observation that the actor reads, or None for all.
        critic_obs_keys: those that the critic reads, or None for all.
        shared_log_std: whether the head's `log_std` is a learned vector, the same in every state,
            in place of outputs of the network.
        normalize_obs: whether the networks get observations less their running mean, divided by
            their running standard deviation.
        normalize_rewards: whether rewards are divided by the running standard deviation of the
            discounted return, before `reward_scale` is applied.
        optimizer: a function from the learning rate, which it gets as a schedule, to an optax
            transformation, such as `optax.adamw`. None is Adam.
        learning_rate: the initial learning rate, which falls linearly to zero; or an optax
            schedule of the number of gradient steps, which is used as it is.
        desired_kl: the `approx_kl` to which the learning rate adapts, in place of its decay; or
            None. After a gradient step with over twice that, the rate falls by a factor of 1.5,
            and with under half it rises. It is then the metric `learning_rate`.
        max_grad_norm: the norm to which each network's gradient is clipped; `inf` for no limit.
        gamma: the discount.
        lam: the lambda of generalized advantage estimation.
        clip: how far the probability ratio may fall below 1, and rise above it.
        clip_high: how far the ratio may rise above 1, if that differs from `clip`.
        value_clip: how far a value may move in an update, or None for no limit.
        entropy_weight: the weight of the entropy bonus.
        reward_scale: a factor for the rewards that are learned from. Reported returns are unscaled.
    """

    epochs: int = 4
    minibatches: int = 8
    hidden_sizes: tuple[int, ...] = (64, 64)
    head: heads.Head | None = None
    network: networks.Network | networks.RecurrentNetwork | None = None
    critic_network: networks.Network | networks.RecurrentNetwork | None = None
    obs_keys: tuple[str, ...] | None = None
    critic_obs_keys: tuple[str, ...] | None = None
    shared_log_std: bool = False
    normalize_obs: bool = True
    normalize_rewards: bool = True
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation] | None = None
    learning_rate: float | optax.Schedule = 2e-3
    desired_kl: float | None = None
    max_grad_norm: float = 0.5
    gamma: float = 0.99
    lam: float = 0.95
    clip: float = 0.2
    clip_high: float | None = None
    value_clip: float | None = None
    entropy_weight: float = 0.01
    reward_scale: float = 1.0

    env_presets = _PRESETS
    warm_start_fields = (*base.Config.warm_start_fields, "shared_log_std")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_parts()
        self.check_counts("epochs", "minibatches")
        self.check_flags("shared_log_std", "normalize_obs", "normalize_rewards")
        self.check_floats("gamma", "lam", most=1)
        self.check_floats("learning_rate", "entropy_weight", "reward_scale")
        self.check_limits("max_grad_norm", "clip", "clip_high", "value_clip")
        self.check_floats("desired_kl", least=1e-12, most=1e12)
        if self.desired_kl is not None and callable(self.learning_rate):
            raise ValueError("ppo.Config: desired_kl adapts learning_rate, which must be a number")
        if (rows := self.num_envs if self.recurrent else self.batch_size) % self.minibatches:
            name = "num_envs" if self.recurrent else "num_envs * rollout_length"
            why = ", since a recurrent network trains on whole sequences" * self.recurrent
            raise ValueError(
                f"ppo.Config: minibatches must divide {name} = {rows}{why}, got {self.minibatches}"
            )

    @property
    def recurrent(self) -> bool:
        """Whether the actor or the critic has a carry."""
        return any(networks.Stepper(x).recurrent for x in (self.network, self.critic_network))

    @property
    def batch_size(self) -> int:
        """The number of environment steps in one update."""
        return self.num_envs * self.rollout_length


class Params(NamedTuple):
    """The parameters that PPO learns.

    Attributes:
        actor: the policy network's parameters, with the running statistics.
        critic: the value network's parameters.
    """

    actor: Actor
    critic: PyTree


class State(NamedTuple):
    """Everything that changes during training.

    Attributes:
        params: the networks' parameters.
        optimiser: the state of the optax optimizer. With `desired_kl`, that and the learning rate.
        envs: the environments, with arrays `[num_envs, ...]`.
        updates: the number of finished updates, an int32 scalar.
    """

    params: Params
    optimiser: optax.OptState
    envs: rollout.Envs
    updates: jax.Array


class Metrics(NamedTuple):
    """The scalar metrics of one update. Each name in the environment's `info` adds a field.

    The losses, the entropy, the KL, the fraction and the norm are means over its gradient steps.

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
        episode_length: the mean length of the episodes of `episode_return`.
        explained_variance: how much of the variance of the value targets the critic foresaw.
        gradient_norm: the norm of both networks' gradient, before clipping.
    """

    steps: jax.Array
    episodes: jax.Array
    episode_return: jax.Array
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array
    episode_length: jax.Array
    explained_variance: jax.Array
    gradient_norm: jax.Array


class Batch(NamedTuple):
    """The steps of a rollout.

    The leading axes are `[rollout_length, num_envs]` from `collect`. In a minibatch they are `[B]`,
    or with a recurrent network `[rollout_length, B]`.

    Attributes:
        obs: the observations.
        legal: the masks of legal actions, or None.
        action: the actions taken.
        log_prob: their log-probabilities under the policy that took them.
        value: the critic's values of `obs` at the time of the rollout.
        advantage: the generalized advantage estimates, not yet normalized.
        raw_action: the actions' `policy.Draw.raw_action`, which is what `loss` scores.
        ended: whether each step ended its episode. Only a recurrent network needs it.
        carry: with a recurrent network, the actor's and the critic's carries before the first step,
            with a time axis of length 1.
    """

    obs: PyTree
    legal: PyTree
    action: PyTree
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    raw_action: PyTree
    ended: jax.Array | None = None
    carry: tuple[PyTree, PyTree] | None = None

    @property
    def first_carry(self) -> tuple[PyTree, PyTree]:
        """`carry` without its time axis."""
        return jax.tree.map(lambda x: x[0], self.carry or (None, None))

    def transposed(self) -> "Batch":
        """Return the same steps, with the axes of time and of the environments exchanged."""
        return jax.tree.map(lambda x: x.swapaxes(0, 1), self)


@mappable
def train(
    key: random.Key, env: Env, config: Config, *, mesh: Mesh | None = None
) -> tuple[State, Metrics]:
    """Return the `State` after `init` and `config.updates` steps, and each `step`'s `Metrics`.

    Examples:
        `vmap` trains several seeds at once, and gives metrics of shape `[seeds, updates]`:

        >>> ppo = ps.agents.ppo
        >>> train = lambda key: ppo.train(key, ps.envs.CartPole(), ppo.Config(total_steps=8192))
        >>> keys = ps.random.split(jax.random.key(0), 3)
        >>> jax.eval_shape(jax.vmap(train), keys)[1].episode_return.shape
        (3, 2)
    """
    update = functools.partial(step, key, env=env, config=config, mesh=mesh)
    state = init(key, env, config, mesh=mesh)
    return lax.scan(lambda state, _: update(state), state, length=config.updates)


def make_policy(env: Env, config: Config) -> Policy:
    """Return the `Policy` that turns `state.params.actor` into a distribution over actions."""
    check(env)
    return for_actions(
        env.action_spec,
        config.head,
        network=config.network,
        shared_log_std=config.shared_log_std,
        obs_keys=config.obs_keys,
    )


@mappable
def init(key: random.Key, env: Env, config: Config, *, mesh: Mesh | None = None) -> State:
    """Return the `State` before the first update: new networks, and environments just reset."""
    actor_key, critic_key, env_key = random.split(key, 3)
    policy, critic = make_policy(env, config), _critic(config)
    envs = rollout.reset(env_key, env, config.num_envs)
    actor = policy.init(
        actor_key,
        envs.timestep.obs,
        hidden_sizes=config.hidden_sizes,
        normalize_obs=config.normalize_obs,
        normalize_rewards=config.normalize_rewards,
        integers=critic.built_in,
    )
    inputs = _critic_inputs(actor, envs.timestep.obs, config)
    params = Params(actor, critic.init(critic_key, inputs, 1))
    envs = envs._replace(carry=_first_carries(config))
    opt_state = descent.init(_optimizer(config, 0), params)
    if config.desired_kl is not None:
        opt_state = opt_state, jnp.float32(config.learning_rate)
    return _on_mesh(State(params, opt_state, envs, jnp.int32(0)), mesh)


@mappable
def step(
    key: random.Key, state: State, env: Env, config: Config, *, mesh: Mesh | None = None
) -> tuple[State, Metrics]:
    """Return the `State` and the `Metrics` after one rollout and `config.epochs` epochs on it.

    The update count is folded into `key`, so the same key can be passed to every call.
    """
    rollout_key, shuffle_key = random.split(random.fold_in(key, state.updates))
    envs, batch, statistics = _collect(rollout_key, state, env, config, mesh)
    # Every device holds the whole rollout, so that the minibatches are those of one device.
    batch = descent.replicate(batch._replace(action=None), mesh)  # The loss scores `raw_action`.
    # A row to shuffle is one step, or for a recurrent network all the steps of one environment.
    rows = lazy.of(batch.transposed()) if config.recurrent else lazy.of(batch, batch_axes=2)
    policy, optimizer = make_policy(env, config), _optimizer(config, state.updates)

    def learn(key: random.Key, carry: PyTree, rows: lazy.Tensor) -> tuple[PyTree, jax.Array]:
        params, opt_state = carry
        minibatch = descent.shard(lazy.materialize(rows), mesh, "a minibatch's size")
        minibatch = minibatch.transposed() if config.recurrent else minibatch
        key = random.fold_in(key, rows.ids[0])  # No two minibatches of an epoch share a row.
        gradients, terms = _gradients(key, params, minibatch, policy, config)
        gradients = descent.replicate(descent.trainable(gradients), mesh)
        # Clipped together, a large value error would shrink the actor's gradient too.
        clipped, norms = zip(*(_clipped(x, config.max_grad_norm) for x in gradients), strict=True)
        if config.desired_kl is None:
            carry = descent.step(optimizer, params, Params(*clipped), opt_state)
        else:
            (opt_state, rate), approx_kl = opt_state, terms[3]
            adapted = _with_schedule(config, optax.constant_schedule(rate))
            params, opt_state = descent.step(adapted, params, Params(*clipped), opt_state)
            carry = params, (opt_state, _adapted_rate(rate, approx_kl, config.desired_kl))
        return carry, jnp.stack([*terms, jnp.hypot(*norms)])

    def epoch(carry: PyTree, key: random.Key) -> tuple[PyTree, jax.Array]:
        minibatches = lazy.minibatches(key, rows, len(rows) // config.minibatches)
        return minibatches.scan(functools.partial(learn, key), carry)

    keys = random.split(shuffle_key, config.epochs)
    (params, opt_state), terms = lax.scan(epoch, (state.params, state.optimiser), keys)
    # The statistics change only now, so that training saw the inputs that the rollout did.
    params = params._replace(actor=params.actor._replace(**statistics))
    state = _on_mesh(State(params, opt_state, envs, state.updates + 1), mesh)

    steps = config.steps_after(state.updates)
    names = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")
    scalars = dict(zip(names, terms.mean((0, 1)), strict=True), steps=steps)
    targets = batch.value + batch.advantage
    scalars["explained_variance"] = descent.explained_variance(batch.value, targets)
    scalars |= {} if config.desired_kl is None else {"learning_rate": opt_state[1]}
    metrics = base.as_metrics(Metrics, scalars, envs.metrics(steps.dtype))
    return state, descent.replicate(metrics, mesh)


def act(
    key: random.Key | None,
    params: Params,
    obs: PyTree,
    legal: PyTree,
    env: Env,
    config: Config,
    *,
    carry: PyTree = None,
) -> PyTree:
    """Return `Agent.act`'s actions for `params`, `obs` and `legal`, and any next `carry`."""
    return make_policy(env, config).act(key, params.actor, obs, legal, carry)


def initial_carry(batch_size: int, config: Config) -> PyTree:
    """Return the actor's memory at the start of `batch_size` episodes, or None if it has none."""
    return networks.Stepper(config.network).initial_carry(batch_size)


@mappable
def evaluate(
    key: random.Key, state: State, env: Env, config: Config, *, episodes: int = 100
) -> jax.Array:
    """Return the undiscounted returns of `episodes` new episodes with greedy actions."""
    return make_policy(env, config).evaluate(key, state.params.actor, env, episodes)


@mappable
def collect(
    key: random.Key, state: State, env: Env, config: Config, *, mesh: Mesh | None = None
) -> tuple[rollout.Envs, Batch]:
    """Return the environments after one rollout, and its `Batch` with the advantages."""
    return _collect(key, state, env, config, mesh)[:2]


def _collect(
    key: random.Key, state: State, env: Env, config: Config, mesh: Mesh | None
) -> tuple[rollout.Envs, Batch, dict[str, PyTree]]:
    """`collect`, and the actor's statistics with this rollout added."""
    state = rollout.resume(env, state, _first_carries(config))
    policy, actor = make_policy(env, config), state.params.actor

    def advance(loop: tuple[rollout.Envs, PyTree], keys: PyTree) -> tuple[PyTree, PyTree]:
        (envs, carry), (action_key, env_key) = loop, keys
        obs, legal = envs.timestep.obs, envs.timestep.legal
        draw, carry = policy.sample(action_key, actor, obs, legal, carry)
        envs = descent.shard(rollout.step(env_key, env, envs, draw.action), mesh)
        return (envs, policy.stepper.reset(carry, envs.ended)), (obs, legal, draw, envs.timestep)

    keys = tuple(random.split(part, config.rollout_length) for part in random.split(key))
    actor_carry, critic_carry = state.envs.carry or (None, None)
    (envs, actor_carry), steps = lax.scan(advance, (state.envs, actor_carry), keys)
    obs, legal, (action, raw_action, log_prob), after = steps
    ended = jnp.logical_or(after.terminated, after.truncated)
    critic_carry, (values, next_values) = _rollout_values(
        state.params, (obs, after.final_obs), critic_carry, ended, config
    )
    return_statistics, envs = normalization.update_returns(
        actor.return_statistics, envs, after.reward, ended, config.gamma
    )
    discounts = jnp.where(after.terminated, 0, config.gamma)
    rewards = normalization.scale_rewards(return_statistics, after.reward, discounts)
    advantages = returns.gae(
        rewards=config.reward_scale * rewards,
        values=values,
        next_values=next_values,
        terminated=after.terminated,
        truncated=after.truncated,
        gamma=config.gamma,
        lam=config.lam,
    )
    first = jax.tree.map(lambda x: x[None], state.envs.carry)
    envs = envs._replace(carry=(actor_carry, critic_carry) if config.recurrent else None)
    batch = Batch(obs, legal, action, log_prob, values, advantages, raw_action, ended, first)
    obs_statistics = normalization.update(actor.obs_statistics, obs)
    return envs, batch, {"obs_statistics": obs_statistics, "return_statistics": return_statistics}


def loss(
    params: Params,
    batch: Batch,
    policy: Policy,
    config: Config,
    *,
    key: random.Key | None = None,
    advantage: jax.Array | None = None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Return PPO's loss on a minibatch, and its terms as `Metrics` describes them.

    The terms are `(policy_loss, value_loss, entropy, approx_kl, clip_fraction)`.
    The loss of `params` is the policy loss plus the value loss, minus the entropy bonus. `policy`
    is from `make_policy`. `batch` holds steps from `collect`, `[B, ...]`, or with a recurrent
    network the sequences of some of the environments, `[rollout_length, B, ...]`.

    `key` is needed only to estimate an entropy that has no closed form. If `batch` is only a part
    of a minibatch, pass its `advantage` as normalized over the whole.
    """
    if config.recurrent and (batch.ended is None or batch.carry is None):
        raise TypeError("ppo.loss: a recurrent network needs the batch's ended and carry")
    actor_carry, critic_carry = batch.first_carry
    ended = batch.ended if config.recurrent else None
    steps = batch.obs, batch.legal, batch.action, batch.raw_action
    log_prob, entropy = policy.score(params.actor, *steps, carry=actor_carry, ended=ended, key=key)
    advantage = _normalized(batch.advantage) if advantage is None else advantage
    clip_high = config.clip if config.clip_high is None else config.clip_high
    policy_loss = losses.ppo_policy(
        log_prob, batch.log_prob, advantage, clip=config.clip, clip_high=clip_high
    ).mean()

    inputs = _critic_inputs(params.actor, batch.obs, config)
    if ended is None:
        values = _critic(config).apply(params.critic, inputs)[0]
    else:
        values = _critic(config).unroll(params.critic, inputs, critic_carry, ended)
    targets = batch.value + batch.advantage
    value_loss = losses.ppo_value(
        values[..., 0], targets, old_values=batch.value, clip=config.value_clip
    ).mean()

    approx_kl = losses.kl_k3(batch.log_prob, log_prob).mean()
    change = jnp.expm1(log_prob - batch.log_prob)
    clip_fraction = ((change < -config.clip) | (change > clip_high)).mean(dtype=jnp.float32)
    metrics = (policy_loss, value_loss, entropy.mean(), approx_kl, clip_fraction)
    return policy_loss + value_loss - config.entropy_weight * entropy.mean(), metrics


def _gradients(
    key: random.Key, params: Params, batch: Batch, policy: Policy, config: Config
) -> tuple[Params, tuple[jax.Array, ...]]:
    def row_loss(params: Params, row: tuple[Batch, jax.Array]) -> PyTree:
        batch, advantage = jax.tree.map(lambda x: x[None], row)
        return loss(params, batch, policy, config, advantage=advantage)

    # `mean_grad` takes one step at a time, so it fits neither sequences nor an estimated entropy,
    # which would get the same noise in every row.
    has_rows = not config.recurrent and heads.traits_of(policy.head).has_entropy
    if not has_rows or len(batch.value) <= _ROWS_IN_CACHE:
        return jax.grad(loss, has_aux=True)(params, batch, policy, config, key=key)
    rows = batch, _normalized(batch.advantage)
    return mean_grad(row_loss, has_aux=True, per_row=True)(params, rows)


def _rollout_values(
    params: Params, obs: tuple[PyTree, PyTree], carry: PyTree, ended: jax.Array, config: Config
) -> tuple[PyTree, tuple[jax.Array, jax.Array]]:
    """The critic's carry after a rollout, and its values of the observations and the final ones."""
    critic = _critic(config)

    def value(obs: PyTree, carry: PyTree) -> tuple[jax.Array, PyTree]:
        inputs = _critic_inputs(params.actor, obs, config)
        outputs, carry = critic.apply(params.critic, inputs, carry)
        return outputs[:, 0], carry

    def one_step(carry: PyTree, now: PyTree) -> tuple[PyTree, tuple[jax.Array, jax.Array]]:
        (obs, final_obs), ended = now
        values, carry = value(obs, carry)
        # A final observation belongs to the old episode, so it is valued before the reset.
        return critic.reset(carry, ended), (values, value(final_obs, carry)[0])

    def many_steps(obs: PyTree) -> jax.Array:
        # Put the environments' axis first, since it may be sharded.
        rows = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), obs)
        return value(rows, None)[0].reshape(ended.shape[1], -1).T

    if critic.recurrent:
        return lax.scan(one_step, carry, (obs, ended))
    count = math.gcd(config.rollout_length, config.minibatches)  # For about a minibatch's memory.
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), obs)
    values = lax.map(lambda both: tuple(map(many_steps, both)), parts)
    return None, jax.tree.map(lambda x: x.reshape(ended.shape), values)


def _first_carries(config: Config) -> tuple[PyTree, PyTree] | None:
    """The actor's and the critic's, at the start of every environment's episode."""
    carries = initial_carry(config.num_envs, config), _critic(config).initial_carry(config.num_envs)
    return carries if config.recurrent else None


def _critic(config: Config) -> networks.Stepper:
    choices = (config.critic_network, config.network, networks.Mlp(config.hidden_sizes))
    return networks.Stepper(next(x for x in choices if x is not None), "the critic's network")


def _critic_inputs(actor: Actor, obs: PyTree, config: Config) -> PyTree:
    integers, keys = _critic(config).built_in, config.critic_obs_keys
    return normalization.standardize(actor.obs_statistics, obs, integers=integers, keys=keys)


def _normalized(advantage: jax.Array) -> jax.Array:
    return returns.normalize(advantage, epsilon=1e-8)


def _clipped(gradient: PyTree, limit: float) -> tuple[PyTree, jax.Array]:
    flat, unflatten = ravel_pytree(gradient)  # One vector makes fewer kernels.
    norm = jnp.linalg.norm(flat.astype(jnp.float32))
    return unflatten(jnp.where(norm < limit, flat, flat / norm * limit).astype(flat.dtype)), norm


def _optimizer(config: Config, updates: jax.Array | int) -> optax.GradientTransformation:
    rate, gradient_steps = config.learning_rate, config.updates * config.epochs * config.minibatches
    if callable(rate):
        schedule = rate
    elif gradient_steps < 2**31:
        schedule = optax.linear_schedule(rate, 0.0, gradient_steps)
    else:  # optax cannot count that far, so the rate falls once an update.
        left = jnp.maximum(1 - updates / float(config.updates), 0)
        schedule = optax.constant_schedule(rate * left)
    return _with_schedule(config, schedule)


def _with_schedule(config: Config, schedule: optax.Schedule) -> optax.GradientTransformation:
    return (config.optimizer or functools.partial(optax.adam, eps=1e-5))(schedule)


def _adapted_rate(rate: jax.Array, kl: jax.Array, desired_kl: float) -> jax.Array:
    # A rate that starts beyond a bound never moves the wrong way.
    lower = jnp.minimum(rate, jnp.maximum(rate / 1.5, _LEAST_RATE))
    higher = jnp.maximum(rate, jnp.minimum(rate * 1.5, _MOST_RATE))
    return jnp.select([kl > 2 * desired_kl, kl < desired_kl / 2], [lower, higher], rate)


def _on_mesh(state: State, mesh: Mesh | None) -> State:
    params, opt_state, updates = descent.replicate((*state[:2], state.updates), mesh)
    return State(params, opt_state, descent.shard(state.envs, mesh), updates)
