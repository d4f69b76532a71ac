import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.agents import networks, sac
from policysample.envs import Box
from tests.agents import tasks
from tests.support import assert_close, assert_equal, quick_jit, raises

KEY = ps.random.stream(0)
SMALL = sac.Config(
    total_steps=6000,
    num_envs=4,
    rollout_length=100,
    warmup_steps=200,
    capacity=2000,
    batch_size=32,
    hidden_sizes=(32,),
    learning_rate=1e-2,
    tau=0.05,
)


@pytest.mark.slow
@pytest.mark.parametrize("head", [None, ps.truncated_normal])
def test_learns_and_reaches_its_target_entropy(head):
    env, config = tasks.Reach(), dataclasses.replace(SMALL, head=head)

    def run(key):
        state, metrics = sac.train(key, env, config)
        return metrics, sac.evaluate(key, state, env, config)

    metrics, returns = quick_jit(run)(KEY)
    assert np.isfinite(metrics).all()
    assert returns.min() > 0.9
    assert_close(metrics.entropy[-1], -2 + np.log(2 * 2.5), 0.1)
    assert_equal(metrics.steps, 200 + 400 * np.arange(1, 16))


@pytest.mark.slow
def test_learns_shares_of_a_budget():
    env, config = tasks.Allocate(), dataclasses.replace(SMALL, head=ps.dirichlet, total_steps=2400)
    returns = quick_jit(lambda key: sac.evaluate(key, sac.train(key, env, config)[0], env, config))
    assert returns(KEY).min() > 0.9


@dataclasses.dataclass(frozen=True)
class Endless(tasks.Endless):
    action_spec = Box(1, -1.0, 1.0)

    def legal(self, sign):
        return None


@pytest.mark.slow
def test_a_time_limit_bootstraps_for_each_seed():
    config = dataclasses.replace(SMALL, gamma=0.5, initial_alpha=1e-8, n_step=2, **tasks.RAW)

    def values(key):
        state = sac.train(key, Endless(), config)[0]
        actions = state.buffer.steps.action[:8, 0]
        inputs = jnp.hstack([jnp.ones_like(actions), actions])
        return [networks.apply(x, inputs, activation=jax.nn.relu) for x in state.params.critics]

    actual = quick_jit(jax.vmap(values))(ps.random.split(KEY))
    assert_close(actual, np.full((2, 2, 8, 1), 2.0), 0.05)


def test_x64_widens_nothing():
    def dtypes():
        state, _ = jax.eval_shape(lambda: sac.train(KEY, ps.envs.Pendulum(), SMALL))
        return [leaf.dtype for leaf in jax.tree.leaves(state)]

    expected = dtypes()
    with jax.enable_x64():
        assert dtypes() == expected


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("CartPole-v1", {}, "actions must be continuous"),
        ("Pendulum-v1", {"head": ps.normal}, "must keep to the bounds"),
        ("Pendulum-v1", {"capacity": 10}, "capacity must lie in [16,"),
        ("Pendulum-v1", {"initial_alpha": 0}, "initial_alpha must lie in"),
    ],
)
def test_bad_configs(env, changes, message):
    with raises(ValueError, message):
        sac.init(KEY, ps.envs.make(env), sac.Config(**changes))
