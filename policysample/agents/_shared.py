"""The parts of training and evaluation that are the same for every agent."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from policysample import random
from policysample.agents import _actor, _any_network, _statistics, networks, rollout
from policysample.agents._actor import Actor
from policysample.agents._units import Units
from policysample.agents.policy import Policy
from policysample.envs import Env, Timestep, check


def action_spec(env: Env) -> Any:
    """The environment's action space, or advice for one that is not ours, such as gymnasium's."""
    if not hasattr(env, "action_spec"):
        check(env)
    return env.action_spec


def reset(key: random.Key, env: Env, config: Any, carry: Any = None) -> Any:
    """The environments at the start of training."""
    envs: Any = rollout.reset(key, env, config.num_envs)
    if carry is None and not config.normalize_rewards:
        return envs
    returns = jnp.zeros_like(envs.running_return) if config.normalize_rewards else None
    return rollout.EnvsWithMemory(**envs._asdict(), carry=carry, discounted_return=returns)


def init_actor(agent: str, key: random.Key, policy: Policy, obs: Any, config: Any) -> Any:
    """The network's first parameters, inside an `Actor` if there is more to hold."""
    actor, origin = Actor(None), Units(policy).origin()
    if config.normalize_obs:
        actor = actor._replace(obs_statistics=jax.tree.map(_first_statistics, obs))
    if config.normalize_rewards:
        actor = actor._replace(return_statistics=_statistics.init(jnp.zeros(1)))
    if policy.shared_outputs:
        actor = actor._replace(log_std=jnp.zeros(len(policy.shared_outputs), jnp.float32))
    is_default = config.network is None
    network = networks.Mlp(config.hidden_sizes) if is_default else config.network
    inputs = _actor.normalized(actor, obs)
    # Small first outputs make the first policy nearly the same in every state.
    params = _any_network.init(
        f"{agent}: the actor", network, key, inputs, policy.output_size, output_scale=0.01
    )
    if is_default:
        params[-1] = params[-1]._replace(bias=params[-1].bias + origin)
    elif origin.any():
        actor = actor._replace(bias=jnp.asarray(origin))
    return actor._replace(network=params) if jax.tree.leaves(actor) else params


def critic_network(config: Any, activation: str) -> Any:
    """`config.critic_network`, or its default."""
    default = networks.Mlp(config.hidden_sizes, activation)
    return next(x for x in (config.critic_network, config.network, default) if x is not None)


def observe(
    actor: Any, envs: Any, obs: Any, rewards: jax.Array, ended: jax.Array, gamma: float
) -> tuple[Any, Any]:
    """Add steps `[T, num_envs, ...]` to whichever statistics the actor keeps."""

    def add(x: jax.Array, statistics: Any) -> Any:
        return None if statistics is None else _statistics.update(statistics, x)

    def discount(total: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        total = (gamma * total + step[0]).astype(jnp.float32)
        return jnp.where(step[1], 0, total), total

    if _actor.whole(actor).obs_statistics is not None:
        actor = actor._replace(obs_statistics=jax.tree.map(add, obs, actor.obs_statistics))
    if _actor.whole(actor).return_statistics is not None:
        last, totals = lax.scan(discount, envs.discounted_return, (rewards, ended))
        actor = actor._replace(return_statistics=add(totals, actor.return_statistics))
        envs = envs._replace(discounted_return=last)
    return actor, envs


def trainable(params: Any) -> Any:
    """An agent's `Params` without the statistics, which weight decay must not reach."""
    return params._replace(actor=_actor.with_statistics(params.actor, None))


def descend(
    optimizer: optax.GradientTransformation, params: Any, gradients: Any, state: optax.OptState
) -> tuple[Any, optax.OptState]:
    """One step of the optimizer, given the gradients of `trainable(params)`."""
    updates, state = optimizer.update(gradients, state, trainable(params))
    after = optax.apply_updates(trainable(params), updates)
    return after._replace(actor=_actor.with_statistics(after.actor, params.actor)), state


def own_optimizer(agent: str, config: Any, learning_rate: Any) -> optax.GradientTransformation:
    """What `config.optimizer` makes of the learning rate."""
    optimizer = config.optimizer(learning_rate)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"{agent}: optimizer must return an optax transformation, got {optimizer!r}"
        )
    return optimizer


def evaluate_greedy(
    key: random.Key, env: Env, policy: Policy, actor: Any, episodes: int
) -> jax.Array:
    """The returns of fresh episodes in which the actor takes its most likely actions."""

    def act(timestep: Timestep, carry: tuple[Any]) -> tuple[Any, tuple[Any]]:
        params, after = policy.step(actor, timestep.obs, timestep.legal, *carry)
        return policy.head.mode(params), (after,)

    first = (policy.initial_carry(episodes),)
    return rollout.evaluate(key, env, act, episodes=episodes, carry=first)


def update_metrics(
    steps: Any, envs: rollout.Envs, per_step: Iterable[jax.Array]
) -> list[jax.Array]:
    """The fields of an agent's `Metrics`: its progress, then means over its gradient steps."""
    return [steps, envs.episodes.sum(), envs.mean_return(), *(x.mean() for x in per_step)]


def _first_statistics(x: jax.Array) -> _statistics.Statistics | None:
    """Floats and pixels are normalized. Flags and other integers may be masks or indices."""
    is_quantity = jnp.issubdtype(x.dtype, jnp.floating) or x.dtype == jnp.uint8
    return _statistics.init(x) if is_quantity else None
