"""The published rejax trains, unchanged, with `distrax_compat` in the place of distrax."""

import importlib
import sys

import jax
import numpy as np
import optax
import pytest

from policysample import distrax_compat

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info < (3, 12), reason="the test extra has rejax from 3.12"),
]


@pytest.fixture(scope="module")
def rejax():
    # Flax broadcasts its biases.
    with pytest.MonkeyPatch.context() as patch, jax.numpy_rank_promotion("allow"):
        patch.setitem(sys.modules, "distrax", distrax_compat)
        module = importlib.import_module("rejax")
        assert module.networks.distrax is distrax_compat
        yield module
    assert "tensorflow_probability" not in sys.modules


def final_returns(algorithm, steps, seeds, **config):
    """Each seed's mean return over the 128 episodes that rejax plays after its last update."""
    agent = algorithm.create(
        total_timesteps=steps, eval_freq=steps, skip_initial_evaluation=True, **config
    )
    train = jax.jit(lambda key: agent.train(key)[1][1].mean())
    return [train(jax.random.key(seed)) for seed in range(seeds)]


def test_ppo_learns_cartpole(rejax):
    batches = {"num_envs": 16, "num_steps": 128, "num_epochs": 8, "num_minibatches": 8}
    network = {"activation": "tanh", "hidden_layer_sizes": (32, 32)}
    # At a constant learning rate the return keeps swinging.
    rate = optax.linear_schedule(3e-3, 0, 8192)
    config = {"learning_rate": rate, "gamma": 0.99, "max_grad_norm": 0.5, "ent_coef": 0.0}
    found = final_returns(
        rejax.PPO, 2**18, 3, env="CartPole-v1", agent_kwargs=network, **batches, **config
    )
    assert np.mean(found) > 400  # Of 500. A random policy gets 22.


def test_sac_learns_pendulum(rejax):
    config = {"buffer_size": 2**15, "fill_buffer": 1024, "batch_size": 64, "num_envs": 4}
    (found,) = final_returns(
        rejax.SAC, 2**15, 1, env="Pendulum-v1", learning_rate=3e-3, gamma=0.98, **config
    )
    assert found > -400  # A random policy gets about -1200.


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["DQN", "IQN"])
def test_q_learning_runs_and_explores(rejax, name):
    agent = getattr(rejax, name).create(
        env="CartPole-v1",
        total_timesteps=64,
        eval_freq=64,
        skip_initial_evaluation=True,
        buffer_size=64,
        fill_buffer=16,
        batch_size=4,
        eps_end=1.0,
    )
    train = jax.jit(agent.replace(eval_callback=lambda *_: ()).train)
    state, _ = train(jax.random.key(0))
    assert state.q_ts.step > 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.q_ts.params))
    assert set(np.asarray(state.replay_buffer.data.action[16:]).tolist()) == {0, 1}
