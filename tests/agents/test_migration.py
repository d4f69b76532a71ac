"""States in older formats. In format 1, SAC's critics took actions in the environment's units."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import policysample as ps
from policysample.agents import checkpoint, ppo, rollout, sac
from policysample.envs import Box
from tests.agents.tasks import RAW, InUnits
from tests.cli.runs import VERSION_1
from tests.support import (
    assert_close,
    assert_equal,
    assert_trees_close,
    inf,
    normals,
    quick_jit,
    raises,
)

KEY, STORED = ps.random.stream(0), VERSION_1 / "sac" / "checkpoint.safetensors"
CONFIG = sac.Config(hidden_sizes=(4,), capacity=300, warmup_steps=8, **RAW)


def q_values(critic, *inputs):
    (first, first_bias), (last, last_bias) = jax.tree.map(np.float64, critic)
    return np.maximum(np.hstack(inputs) @ first + first_bias, 0) @ last + last_bias


@pytest.fixture(scope="module")
def like():
    return jax.eval_shape(lambda: sac.init(KEY, ps.envs.Pendulum(), CONFIG))


def test_the_stored_critics_keep_their_q_values(like, tmp_path):
    state = checkpoint.load(STORED, {"state": like}, partial=True)["state"]
    saved, obs, torque = load_file(STORED), normals(9, 3), normals(9, 1, seed=1)
    for name, critics in (
        ("params/critics", state.params.critics),
        ("target_critics", state.target_critics),
    ):
        for i, critic in enumerate(critics):
            old = [[saved[f"state/{name}/{i}/{j}/{x}"] for x in ("weights", "bias")] for j in "01"]
            assert_close(q_values(critic, obs, torque / 2), q_values(old, obs, torque))
    # The torque's weights are entries 38 to 41 and 63 to 66 of the 77.
    factor = np.ones(77)
    factor[38:42] = factor[63:67] = 0.5
    assert_equal(state.optimiser[0].mu, factor * saved["state/optimiser/0/mu"])
    assert_close(state.optimiser[0].nu, factor**2 * saved["state/optimiser/0/nu"])
    assert_equal(state.buffer.steps.action, saved["state/buffer/steps/action"])

    checkpoint.save(tmp_path / "again", state)
    assert_trees_close(checkpoint.load(tmp_path / "again", like), state, 0)


def test_a_file_that_no_run_wrote_needs_the_action_spec(like, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 1)
    checkpoint.save(tmp_path / "own", saved := checkpoint.arrays(STORED, "state/params/"))

    def weights(**options):
        return checkpoint.load(tmp_path / "own", like.params, **options).critics[1][0].weights

    expected = saved["critics/1/0/weights"] * [[1], [1], [1], [2]]
    assert_equal(weights(action_spec=Box(1, -2.0, 2.0)), expected)
    for wrong in (None, ps.envs.Discrete(2)):
        with raises(TypeError, "checkpoint.load", "pass action_spec=env.action_spec"):
            weights(action_spec=wrong)


def test_a_state_that_was_saved_with_the_old_defaults_opens_with_the_new(tmp_path, monkeypatch):
    old = load_file(VERSION_1 / "ppo" / "checkpoint.safetensors")
    task = (
        ps.envs.CartPole(),
        ppo.Config(total_steps=96, num_envs=4, rollout_length=8, hidden_sizes=(4,)),
    )
    state, metrics = jax.eval_shape(lambda: ppo.train(KEY, *task))
    batch = jax.eval_shape(lambda state: ppo.collect(KEY, state, *task)[1], state)
    old |= {
        f"batch/{name}": np.ones(x.shape, x.dtype)
        for name, x in zip(batch._fields, batch[:6], strict=False)
        if x
    }
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 2)
    checkpoint.save(tmp_path / "old", old)
    actual = checkpoint.load(tmp_path / "old", {"state": state, "metrics": metrics, "batch": batch})

    actor, moments = actual["state"].params.actor, actual["state"].optimiser[0]
    assert (actor.obs_statistics, actor.return_statistics) == (None, None)
    assert_equal(actor.network[1].weights, old["state/params/actor/1/weights"])
    assert_equal(moments.nu.actor.network[0].bias, old["state/optimiser/0/nu/actor/0/bias"])
    assert_equal(actual["batch"].raw_action, old["batch/action"])
    assert_equal(actual["metrics"].entropy, old["metrics/entropy"])
    assert np.isnan(actual["metrics"].gradient_norm).all()
    # The episodes that were under way have no known length, and the later ones have.
    envs, lengths, step = actual["state"].envs, [], quick_jit(rollout.step, static_argnums=1)
    for t in range(30):
        envs = step(ps.random.stream(t), task[0], envs, np.zeros(4, int))
        lengths.append(envs.metrics()["episode_length"])
    assert np.isnan(lengths[7])
    assert lengths[-1] == envs.mean_return() < 12


def test_shifted_nested_bounds_and_several_seeds(tmp_path, monkeypatch):
    class Nested(InUnits):
        def reward(self, sign, action):
            return sign

    env = Nested((Box(2, (0.0, 3.0), (10.0, inf)), Box(1, -0.1, 0.1)))
    center, radius = np.array([5, 3, 0]), np.array([5, 1, 0.1])
    like = jax.eval_shape(
        lambda: jax.vmap(lambda k: sac.init(k, env, CONFIG))(ps.random.split(KEY))
    )
    rng = np.random.default_rng(0)
    old = jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), like.params)
    obs, unit = normals(6, 1), normals(6, 3, seed=1)

    def flat_gradient(params, seed, action):
        """Of the sum of both critics' values, by the chain rule."""
        params = jax.tree.map(lambda x: np.float64(x[seed]), params)
        inputs, parts = np.hstack([obs, action]), [0 * x for x in jax.tree.leaves(params.actor)]
        for first, last in params.critics:
            hidden = np.maximum(inputs @ first.weights + first.bias, 0)
            derivative = (hidden > 0) * last.weights.T
            parts += [inputs.T @ derivative, derivative.sum(0), hidden.sum(0), len(obs)]
        return np.hstack([*map(np.ravel, parts), 0])

    mu = np.float32([flat_gradient(old, seed, center + radius * unit) for seed in (0, 1)])
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
    optimiser = state.optimiser[0]._replace(mu=mu, nu=mu**2), state.optimiser[1]
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 1)
    checkpoint.save(tmp_path / "old", state._replace(params=old, optimiser=optimiser))

    new = jax.device_get(checkpoint.load(tmp_path / "old", like, action_spec=env.action_spec))
    for seed in (0, 1):
        actual, before = (
            jax.tree.map(lambda x, i=seed: x[i], p.critics[1]) for p in (new.params, old)
        )
        assert_close(
            q_values(actual, obs, unit), q_values(before, obs, center + radius * unit), 1e-5
        )
        assert_close(new.optimiser[0].mu[seed], flat_gradient(new.params, seed, unit), 1e-4)
    # Adam's step is the ratio of the moments. It was 1, and the triangle inequality limits it.
    mean, rms = abs(new.optimiser[0].mu), np.sqrt(new.optimiser[0].nu)
    assert (mean <= (1 + 2 * max(center / radius)) * rms + 1e-4).all()
    assert rms.max() <= mean.max() + 1e-4
