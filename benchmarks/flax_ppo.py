"""PPO on a gymnax environment in plain Flax and JAX, with the networks of our `Conv` and `Gru`."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import lax

from policysample.agents import ppo


class Conv(nn.Module):
    """Both networks take sequences `[T, B, ...]`. This one has no use for its carry."""

    outputs: int

    @nn.compact
    def __call__(self, carry: jax.Array, obs: jax.Array, _: jax.Array) -> tuple[Any, jax.Array]:
        x = nn.relu(nn.Conv(16, (3, 3), padding="VALID")(obs))
        x = nn.relu(nn.Dense(64)(x.reshape(*obs.shape[:2], -1)))
        return carry, nn.Dense(self.outputs)(x)


class Gru(nn.Module):
    """The carry is reset before each step that starts an episode."""

    outputs: int

    @nn.compact
    def __call__(self, carry: jax.Array, obs: jax.Array, starts: jax.Array) -> tuple[Any, Any]:
        def step(cell: nn.GRUCell, carry: jax.Array, now: Any) -> Any:
            return cell(jnp.where(now[1][:, None], 0, carry), now[0])

        unroll = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        carry, x = unroll(nn.GRUCell(64), carry, (nn.tanh(nn.Dense(64)(obs)), starts))
        return carry, nn.Dense(self.outputs)(x)


def train(key: jax.Array, name: str, network: type[Conv | Gru], config: ppo.Config) -> Any:
    """The trained parameters of the actor and the critic."""
    env, settings = importlib.import_module("gymnax").make(name)
    actor: Any = network(env.num_actions)
    critic: Any = network(1)
    count = config.num_envs
    schedule = optax.linear_schedule(
        config.learning_rate, 0, config.updates * config.epochs * config.minibatches
    )
    clip = optax.clip_by_global_norm(config.max_grad_norm)
    optimizer = optax.chain(clip, optax.adam(schedule, eps=1e-5))

    def both(params: Any, carries: Any, obs: jax.Array, starts: jax.Array) -> Any:
        of_actor, logits = actor.apply(params[0], carries[0], obs, starts)
        of_critic, values = critic.apply(params[1], carries[1], obs, starts)
        return (of_actor, of_critic), jax.nn.log_softmax(logits), values[..., 0]

    def loss(params: Any, minibatch: Any) -> jax.Array:
        (obs, starts, action, old, value, advantage), carries = minibatch
        _, logs, values = both(params, carries, obs, starts)
        ratio = jnp.exp(jnp.take_along_axis(logs, action[..., None], -1)[..., 0] - old)
        scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * scaled, ratio.clip(1 - config.clip, 1 + config.clip) * scaled)
        bonus = -config.entropy_weight * (jnp.exp(logs) * logs).sum(-1)
        return (0.5 * (values - value - advantage) ** 2 - gain - bonus).mean()

    def update(state: Any, key: jax.Array) -> tuple[Any, None]:
        (params, moments), acting = state

        def act(acting: Any, key: jax.Array) -> tuple[Any, Any]:
            (obs, inner, starts, carries), (key, env_key) = acting, jax.random.split(key)
            carries, logs, value = both(params, carries, obs[None], starts[None])
            action = jax.random.categorical(key, logs[0])
            log_prob = jnp.take_along_axis(logs[0], action[:, None], -1)[:, 0]
            after, inner, reward, done, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(env_key, count), inner, action, settings
            )
            stored = (obs, starts, action, log_prob, value[0])
            return (after, inner, done, carries), (stored, (reward, done, value[0]))

        def back(later: Any, now: Any) -> tuple[Any, jax.Array]:
            (advantage, next_value), (reward, done, value) = later, now
            ahead = config.gamma * ~done * (next_value + config.lam * advantage)
            advantage = config.reward_scale * reward + ahead - value
            return (advantage, value), advantage

        first, (key, shuffle_key) = acting[3], jax.random.split(key)
        keys = jax.random.split(key, config.rollout_length)
        acting, (stored, outcomes) = lax.scan(act, acting, keys)
        last = both(params, acting[3], acting[0][None], acting[2][None])[2][0]
        steps = *stored, lax.scan(back, (jnp.zeros(count), last), outcomes, reverse=True)[1]
        if network is Conv:  # Shuffle single steps, and not whole sequences.
            steps = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), steps)

        def descend(learning: Any, rows: jax.Array) -> tuple[Any, None]:
            params, moments = learning
            carries = first if network is Conv else jax.tree.map(lambda x: x[rows], first)
            gradients = jax.grad(loss)(params, (jax.tree.map(lambda x: x[:, rows], steps), carries))
            updates, moments = zip(*map(optimizer.update, gradients, moments), strict=True)
            return (optax.apply_updates(params, updates), moments), None

        def epoch(learning: Any, key: jax.Array) -> tuple[Any, None]:
            order = jax.random.permutation(key, steps[0].shape[1])
            return lax.scan(descend, learning, order.reshape(config.minibatches, -1))

        keys = jax.random.split(shuffle_key, config.epochs)
        return (lax.scan(epoch, (params, moments), keys)[0], acting), None

    key, env_key, *keys = jax.random.split(key, 4)
    obs, inner = jax.vmap(env.reset, (0, None))(jax.random.split(env_key, count), settings)
    starts, carry = jnp.ones(count, bool), jnp.zeros((count, 64))
    params = tuple(
        net.init(key, carry, obs[None], starts[None])
        for net, key in zip((actor, critic), keys, strict=True)
    )
    state = (params, tuple(map(optimizer.init, params))), (obs, inner, starts, (carry, carry))
    return lax.scan(update, state, jax.random.split(key, config.updates))[0][0][0]
