"""`obs_keys`, `desired_kl` and `layer_norm`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policysample as ps
from policysample.agents import dqn, networks, ppo, sac
from tests.agents import tasks
from tests.support import assert_close, assert_trees_close, normals, quick_jit, raises

pytestmark = pytest.mark.unoptimized
KEY = jax.random.key(0)
SMALL = ppo.Config(num_envs=4, rollout_length=8, epochs=2, minibatches=2, hidden_sizes=())


def in_parts(obs):
    return {"a": jnp.ones(2) * obs[0], "b": jnp.ones(4) * obs[0], "c": jnp.ones(8) * obs[0]}


@pytest.mark.parametrize("normalize_obs", [True, False])
@pytest.mark.parametrize("agent", [ppo, sac, dqn])
def test_each_network_reads_its_own_keys(agent, normalize_obs):
    env = tasks.Seen(ps.envs.Pendulum() if agent is sac else ps.envs.CartPole(), in_parts)
    keys = {"obs_keys": ["c", "a"]} | ({} if agent is dqn else {"critic_obs_keys": "b"})
    config = agent.Config(**keys, normalize_obs=normalize_obs)
    params = jax.eval_shape(lambda: agent.train(KEY, env, config))[0].params
    assert getattr(params, "actor", params).network[0].weights.shape[0] == 10
    if agent is not dqn:
        critic = params.critic if agent is ppo else params.critics[1]
        assert critic[0].weights.shape[0] == 4 + (agent is sac)
    obs = {"a": jnp.ones((5, 2)), "c": jnp.ones((5, 8))}
    assert len(jax.eval_shape(lambda x: agent.act(None, x, obs, None, env, config), params)) == 5


def test_a_key_is_normalized_by_its_own_statistics():
    normalization, obs = (
        ps.agents.normalization,
        {"a": jnp.array([0, 2.0]), "b": jnp.array([9, 5.0])},
    )
    inputs = normalization.standardize(normalization.init(obs), {"b": obs["b"]}, keys=("b",))
    assert_trees_close(inputs, {"b": np.array([1.0, -1.0])})


def test_wrong_keys_are_named():
    env = tasks.Seen(ps.envs.CartPole(), in_parts)
    with raises(ValueError, "asks for ['d'], but the observation has the keys ['a', 'b', 'c']"):
        jax.eval_shape(lambda: ppo.init(KEY, env, ppo.Config(critic_obs_keys="d")))
    with raises(ValueError, "since it is no dict"):
        jax.eval_shape(lambda: dqn.init(KEY, ps.envs.CartPole(), dqn.Config(obs_keys="a")))
    with raises(TypeError, "obs_keys must be one or more keys"):
        sac.Config(obs_keys=())


def test_the_rate_adapts_after_each_gradient_step_and_is_the_one_that_is_used():
    def summing_the_rates(schedule):
        def update(gradients, total, params):
            return optax.tree.scale(-schedule(0), gradients), total + schedule(0)

        return optax.GradientTransformation(lambda _: jnp.float32(0), update)

    def run(rate, desired_kl):
        fields = {"learning_rate": rate, "desired_kl": desired_kl, "optimizer": summing_the_rates}
        config = dataclasses.replace(SMALL, total_steps=64, **fields)
        state, metrics = ppo.train(KEY, ps.envs.CartPole(), config)
        return metrics.learning_rate, state.optimiser[0]

    rates, totals = quick_jit(jax.vmap(run))(jnp.array([1e-3, 1.0]), jnp.array([10, 1e-12]))
    rising = np.minimum(1e-3 * 1.5 ** np.arange(9), 1e-2)
    # The first step of an update is on the policy that collected it, with a KL of 0.
    falling = 1.5 ** -np.array([0, 0, 1, 2, 3, 3, 4, 5, 6])
    assert_close(rates / np.stack([rising, falling])[:, [4, 8]], np.ones((2, 2)))
    assert_close(totals, [rising[:8].sum(), falling[:8].sum()])


def test_desired_kl_takes_no_schedule():
    with raises(ValueError, "desired_kl adapts learning_rate"):
        ppo.Config(desired_kl=0.01, learning_rate=optax.constant_schedule(1e-3))
    with raises(ValueError, "desired_kl must lie in"):
        ppo.Config(desired_kl=0)


@pytest.mark.parametrize("rows", [1, 5])
def test_layer_norm_comes_before_each_activation(rows):
    mlp, obs = networks.Mlp((6, 7), layer_norm=True), normals(rows, 3)
    params = jax.tree.map(lambda x: x + normals(*x.shape), mlp.init(KEY, obs, 2))
    x, (*hidden, last) = np.float64(obs), jax.tree.map(np.float64, params)
    for weights, bias, scale, offset in hidden:
        x = x @ weights + bias
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        x = np.tanh(x * scale + offset)
    assert_close(mlp.apply(params, obs), x @ last.weights + last.bias, 1e-5)
