import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.agents import dqn, networks
from policysample.agents.policy import Actor
from tests.agents import tasks
from tests.support import assert_close, assert_equal, normals, quick_jit, raises

KEY = ps.random.stream(0)
SMALL = dqn.Config(
    total_steps=12_000,
    rollout_length=100,
    warmup_steps=200,
    capacity=4000,
    batch_size=64,
    n_step=1,
    hidden_sizes=(),
    learning_rate=0.03,
    gamma=0.5,
    tau=0.1,
    epsilon=0.5,
    **tasks.RAW,
)


@pytest.mark.parametrize("quantiles", [None, 2])
@jax.default_matmul_precision("highest")  # A GPU's default is TF32.
def test_the_loss_is_a_plain_loops(quantiles):
    rows, actions, atoms = 7, 3, quantiles or 1
    online, target = normals(2, 5, actions * atoms)
    (obs, next_obs), rng = normals(2, rows, 5, seed=1), np.random.default_rng(0)
    legal = (rng.random((rows, actions)) < 0.4) | np.eye(actions, dtype=bool)[np.arange(rows) % 3]
    action, reward = rng.integers(actions, size=rows), normals(rows, seed=2)
    discount = np.float32([0, 0.9, 0.81, 0.9, 0, 0.729, 0.9])
    batch = ps.replay.Batch(obs, action, reward, discount, discount == 0, next_obs, legal, legal)

    def total(*weights):
        online, target = ([networks.Layer(x, jnp.zeros(x.shape[1]))] for x in weights)
        config = dataclasses.replace(SMALL, quantiles=quantiles)
        each, _ = dqn.loss(Actor(online), target, batch, config)
        return each.sum(), each

    (derivative, target_gradient), actual = quick_jit(jax.grad(total, (0, 1), has_aux=True))(
        online, target
    )
    expected, gradient, choices = np.zeros(rows), np.zeros((5, actions, atoms)), []
    online, target = (np.float64(x).reshape(5, actions, atoms) for x in (online, target))
    for i in range(rows):
        means = next_obs[i] @ online.mean(-1)
        best = max(np.flatnonzero(legal[i]), key=means.__getitem__)
        choices += [(best, means.argmax(), (next_obs[i] @ target.mean(-1)).argmax())]
        for later in next_obs[i] @ target[:, best]:
            for k, value in enumerate(obs[i] @ online[:, action[i]]):
                error = reward[i] + discount[i] * later - value
                pull = ((k + 0.5) / atoms - (error < 0)) / atoms**2 if quantiles else error
                expected[i] += pull * error if quantiles else error**2 / 2
                gradient[:, action[i], k] -= pull * obs[i]
    assert len({*map(tuple, np.transpose(choices))}) == 3  # The mask and both networks matter.
    assert_close(actual, expected, 1e-5)
    assert_close(derivative, gradient.reshape(5, -1), 1e-5)
    assert not target_gradient.any()


def doors(scale=1.0):
    """Two rooms in turn, cut off after every step. Door 2 pays most, but only in the first room.

    Door 0 pays 0 or 2 at random. An illegal door pays NaN. Episodes start in either room.
    """

    def seen(room):
        return room, jax.nn.one_hot(room, 2)

    def step(key, room, door):
        pays = jnp.array([2.0 * jax.random.bernoulli(key), 0, jnp.where(room, jnp.nan, 4)])
        return *seen(1 - room), scale * pays[door], False

    return ps.envs.define(
        reset=lambda key: seen(jax.random.randint(key, (), 0, 2)),
        step=step,
        action_spec=ps.envs.Discrete(3),
        time_limit=1,
        legal=lambda room: jnp.array([True, True, room == 0]),
    )


@functools.cache
def trained(**changes):
    config = dataclasses.replace(SMALL, **changes)
    return config, *quick_jit(lambda key: dqn.train(key, doors(), config))(KEY)


@pytest.mark.parametrize(
    "changes", [{}, pytest.param({"prioritized": True, "quantiles": 2}, marks=pytest.mark.slow)]
)
def test_it_learns_the_values_of_legal_actions_through_truncations(changes):
    config, state, metrics = trained(**changes)
    # V0 = 4 + V1 / 2 and V1 = 1 + V0 / 2.
    first, second = 6, 4
    legal = np.array([[1, 1, 1], [1, 1, 0]], bool)
    actual = dqn.action_values(state.params, np.eye(2, dtype=np.float32), legal, config)
    expected = [[1 + second / 2, second / 2, first], [second, first / 2, -np.inf]]
    np.testing.assert_allclose(actual, expected, atol=0.5 if changes else 0.2)
    assert np.isfinite(metrics).all()
    assert_equal(metrics.steps, 200 + 800 * np.arange(1, 16))
    assert_close(metrics.epsilon[:5], [1, 5 / 6, 4 / 6, 0.5, 0.5])
    if changes:
        (layer,) = state.params.network
        low, high = (layer.weights[0] + layer.bias)[:2]
        assert high - low > 1.5  # Door 0's two outcomes.


def test_acting_is_greedy_or_epsilon_greedy_among_the_legal_actions():
    actor = Actor([networks.Layer(np.zeros((1, 4), "f4"), np.float32([1, 2, 0, 3]))])
    obs, legal = np.zeros((6000, 1), "f4"), np.tile([True, True, True, False], (6000, 1))
    greedy, sampled = quick_jit(
        lambda key: [dqn.act(x, actor, obs, legal, None, SMALL) for x in (None, key)]
    )(KEY)
    assert (greedy == 1).all()
    np.testing.assert_allclose(np.bincount(sampled) / 6000, [1 / 6, 2 / 3, 1 / 6], atol=0.03)


@pytest.mark.slow
def test_it_learns_alike_in_any_units_and_marks_a_nan_observation():
    normalized = {"normalize_obs": True, "normalize_rewards": True, "total_steps": 500}
    config = dataclasses.replace(SMALL, rollout_length=20, n_step=2, **normalized)

    def run(scale, shift):
        env = tasks.Seen(doors(scale), lambda obs: obs / scale + shift)
        state, metrics = dqn.train(KEY, env, config)
        return state.params.network, metrics.loss

    scales, shifts = np.float32([[1, 2**-20, 2**20, 1], [0, 2**22, 0, np.nan]])
    (layer,), loss = quick_jit(jax.vmap(run))(scales, shifts)
    for x in (*layer, loss):
        assert_close(x[1:3], np.stack([x[0]] * 2), 1e-3)
    assert np.isnan(loss[3]).all()


def test_a_wrapper_that_gives_no_final_legal_still_serves_ppo():
    class Wrapper(tasks.Seen):
        def step(self, key, state, action):
            state, timestep = self.env.step(key, state, action)
            return state, ps.envs.Timestep(*timestep[:6])

    env, rollout = Wrapper(doors(), lambda obs: obs), ps.agents.rollout
    first = jax.eval_shape(lambda: rollout.reset(KEY, env, 2))
    assert jax.eval_shape(lambda x: rollout.step(KEY, env, x, np.zeros(2, "i4")), first) == first
    with raises(ValueError, "no final_legal"):
        jax.eval_shape(lambda: dqn.init(KEY, env, SMALL))


def test_x64_widens_nothing():
    def dtypes():
        config = dataclasses.replace(SMALL, prioritized=True)
        state, _ = jax.eval_shape(lambda: dqn.train(KEY, ps.envs.CartPole(), config))
        return [leaf.dtype for leaf in jax.tree.leaves(state)]

    expected = dtypes()
    with jax.enable_x64():
        assert dtypes() == expected


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (ps.envs.Pendulum(), {}, "actions must be Discrete"),
        (tasks.Endless(), {}, "gives legal but no final_legal"),
        (ps.envs.CartPole(), {"network": networks.Gru()}, "dqn.Config: network is recurrent"),
        (ps.envs.CartPole(), {"quantiles": 0}, "quantiles must lie in [1,"),
        (ps.envs.CartPole(), {"epsilon": 2}, "epsilon must lie in [0, 1]"),
    ],
)
def test_bad_configs(env, changes, message):
    with raises(ValueError, message):
        jax.eval_shape(lambda: dqn.init(KEY, env, dqn.Config(**changes)))
