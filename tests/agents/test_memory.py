"""Recurrent PPO."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.agents import networks, ppo
from policysample.envs import Discrete, Timestep
from tests.agents import tasks
from tests.agents.test_ppo import SMALL
from tests.support import assert_close, assert_equal, quick_jit, raises

KEY = ps.random.stream(0)


@pytest.mark.slow
def test_a_recurrent_policy_solves_a_recall_task_under_a_mask():
    # Rollouts of 6 steps cut every other episode between its cue and its question.
    env = tasks.Recall()
    options = {"rollout_length": 6, "total_steps": 10_000}
    config = dataclasses.replace(SMALL, network=networks.Gru(16, ()), **options)

    def run(key):
        state, metrics = ppo.train(key, env, config)
        return metrics, ppo.evaluate(key, state, env, config)

    metrics, returns = quick_jit(run)(KEY)
    assert np.isfinite(metrics).all()  # One illegal action would have made them NaN.
    assert metrics.episode_return[0] < 0.8
    assert_equal(returns, np.ones(100))


class Clock:
    """Shows 1, 2, 3 and so on. An episode is cut off at random, or terminates at random."""

    action_spec = Discrete(2)

    def reset(self, key):
        one, no = jnp.float32(1), jnp.array(False)
        return one, Timestep(one, 0 * one, no, no, one)

    def step(self, key, time, action):
        terminated, truncated = ps.random.uniform(key, 2) < 0.2
        after = jnp.where(terminated | truncated, 1, time + 1)
        return after, Timestep(after, terminated * jnp.float32(7), terminated, truncated, time + 1)


class Sum:
    """Its first output is 10 plus the sum of the episode's observations, times a parameter."""

    def init(self, key, obs, outputs):
        return jnp.zeros(outputs).at[0].set(0.1)

    def initial_carry(self, batch_size):
        return {"sum": jnp.full(batch_size, 10.0)}

    def apply(self, params, obs, carry):
        total = carry["sum"] + obs
        return total[:, None] * params[None], {"sum": total}


@pytest.mark.slow
def test_a_carry_outlasts_a_rollout_and_never_an_episode():
    options = {"num_envs": 16, "rollout_length": 5, "gamma": 0.5, "lam": 0, **tasks.RAW}
    task = Clock(), ppo.Config(network=Sum(), **options)

    @quick_jit
    def second_rollout(key):
        def collect(state, key):
            envs, batch = ppo.collect(key, state, *task)
            return state._replace(envs=envs), batch

        state, batches = jax.lax.scan(collect, ppo.init(key, *task), ps.random.split(key))
        batch = jax.tree.map(lambda x: x[1], batches)
        return batch, ppo.loss(state.params, batch, ppo.make_policy(*task), task[1])[1]

    def output(time):
        return 0.1 * (10 + time * (time + 1) / 2)

    batch, (_, value_loss, _, approx_kl, _) = jax.device_get(second_rollout(KEY))
    time = np.float64(batch.obs)
    assert time[0].max() > 1
    assert_close(batch.value, output(time))
    assert_close(batch.log_prob, -np.logaddexp(0, output(time) * (2 * batch.action - 1)), 1e-5)
    # A termination's target is its reward. Every other step bootstraps within its own episode.
    terminated = np.isclose(targets := batch.value + batch.advantage, 7)
    assert (batch.ended & ~terminated).any()
    assert terminated.any()
    assert batch.ended[terminated].all()
    assert_close(targets[~terminated], 0.5 * output(time + 1)[~terminated])
    # The loss runs through the sequences again, and must find the same outputs.
    assert approx_kl < 1e-10
    assert_close(value_loss, 0.5 * np.mean(batch.advantage**2))


@pytest.mark.parametrize("name", ["network", "critic_network"])
def test_one_network_alone_may_be_recurrent(name):
    both = {"network": networks.Mlp(), "critic_network": networks.Mlp(), name: networks.Gru(5)}
    config = dataclasses.replace(SMALL, **both)
    state, _ = jax.eval_shape(lambda: ppo.train(KEY, ps.envs.Pendulum(), config))
    carries = dict(zip(both, state.envs.carry, strict=True))
    assert carries.pop(name).shape == (32, 5)
    assert [*carries.values()] == [None]


def test_a_recurrent_policy_needs_its_carry():
    policy = ps.agents.policy.for_actions(Discrete(2), network=Sum())
    with raises(TypeError, "needs a carry; use Policy.step"):
        policy.params(ps.agents.policy.Actor(np.ones(2)), np.ones(3), None)
