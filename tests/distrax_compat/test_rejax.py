"""The published rejax trains, unchanged, with `distrax_compat` in the place of distrax."""

import importlib
import sys

import jax
import numpy as np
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


def best_return(algorithm, steps, eval_freq, **config):
    """The highest mean return in rejax's own evaluations, each of 128 episodes."""
    agent = algorithm.create(
        total_timesteps=steps, eval_freq=eval_freq, skip_initial_evaluation=True, **config
    )
    _, (_, returns) = jax.jit(agent.train)(jax.random.key(0))
    return returns.mean(-1).max()


def test_ppo_solves_cartpole(rejax):
    # At rejax's constant learning rate the return keeps swinging, so the last is not the best.
    batches = {"num_envs": 16, "num_steps": 32, "num_epochs": 4, "num_minibatches": 2}
    network = {"activation": "tanh", "hidden_layer_sizes": (32, 32)}
    config = {"learning_rate": 1e-3, "gamma": 0.98, "max_grad_norm": 0.5, "ent_coef": 0.0}
    found = best_return(
        rejax.PPO, 2**18, 2**13, env="CartPole-v1", agent_kwargs=network, **batches, **config
    )
    assert found >= 475


def test_sac_learns_pendulum(rejax):
    config = {"buffer_size": 2**15, "fill_buffer": 1024, "batch_size": 64, "num_envs": 4}
    found = best_return(
        rejax.SAC, 2**15, 2**15, env="Pendulum-v1", learning_rate=3e-3, gamma=0.98, **config
    )
    assert found > -400  # A random policy gets about -1200.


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
