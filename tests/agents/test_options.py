"""Sweeps, optimizers, schedules, a shared log_std, and heads with no closed-form entropy."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policysample as ps
from policysample.agents import networks, ppo, sac
from policysample.agents.policy import Actor, for_actions
from policysample.envs import Box, Discrete
from tests.agents import tasks, test_ppo
from tests.agents.test_units import CONFIGS
from tests.support import assert_close, assert_equal, assert_trees_close, inf, quick_jit, raises

KEY, ENV = ps.random.stream(0), ps.envs.Pendulum(time_limit=3)
SHARED = {"learning_rate": 0.02, "gamma": 0.9, "reward_scale": 0.5}
FLOATS = {
    ppo: SHARED
    | {"max_grad_norm": 0.3, "lam": 0.8, "entropy_weight": 0.1}
    | {"clip": 0.01, "clip_high": 0.02, "value_clip": 0.01, "desired_kl": 0.1},
    sac: SHARED | {"tau": 0.1, "initial_alpha": 0.3, "target_entropy": -0.5},
}


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "unset"), [(ppo, None), (ppo, "desired_kl"), (sac, None)])
def test_a_member_of_a_sweep_over_every_float_equals_the_single_run(agent, unset):
    def run(floats):
        config = dataclasses.replace(CONFIGS[agent], **floats, total_steps=40)
        state, metrics = agent.train(KEY, ENV, config)
        return state.params, metrics[3:]

    floats = FLOATS[agent]
    assert floats.keys() == {
        x.name
        for x in dataclasses.fields(agent.Config)
        if float in (x.type, *typing.get_args(x.type))
    }
    floats = {name: x for name, x in floats.items() if name != unset}
    swept = {name: np.float32([x / 2, x]) for name, x in floats.items()}
    actual = jax.device_get(quick_jit(jax.vmap(run))(swept))
    assert_trees_close(jax.tree.map(lambda x: x[1], actual), quick_jit(lambda: run(floats))(), 1e-4)
    assert not np.allclose(*actual[0].actor.network[0].weights, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ppo, sac])
def test_an_optimizer_gets_the_schedule_as_it_is(agent):
    def ignoring_gradients(rate):
        ones = optax.stateless(lambda gradients, _: jax.tree.map(jnp.ones_like, gradients))
        return optax.chain(ones, optax.scale_by_learning_rate(rate))

    options = {"optimizer": ignoring_gradients, "learning_rate": lambda step: 0.5 + step}
    config = dataclasses.replace(CONFIGS[agent], **options)
    bias = quick_jit(lambda key: agent.train(key, ENV, config)[0].params.actor.network[0].bias)
    assert_equal(bias(KEY), np.full(4, -0.5 - 1.5))  # Two gradient steps.


@pytest.mark.parametrize(
    ("agent", "name"),
    [(ppo, "num_envs"), (ppo, "normalize_obs"), (sac, "batch_size"), (sac, "hidden_sizes")],
)
def test_what_sets_a_shape_cannot_be_swept(agent, name):
    with raises(TypeError, f"Config: {name} must be", "sets a shape", "only floats can be swept"):
        jax.vmap(lambda x: agent.Config(**{name: x}).updates)(np.arange(1, 3))


def test_a_concrete_array_is_a_number():
    assert hash(ppo.Config(gamma=jnp.float32(0.5))) == hash(ppo.Config(gamma=0.5))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gamma": np.array(2.0)}, ValueError, "gamma must lie in [0, 1]"),
        ({"learning_rate": np.ones(3)}, TypeError, "must be a scalar, got shape (3,); to sweep"),
        ({"optimizer": optax.adam(0.1)}, TypeError, "optimizer must be a function from"),
        ({"optimizer": lambda rate: None}, TypeError, "must return an optax transformation"),
        ({"optimizer": lambda rate: optax.lbfgs()}, TypeError, "needs the loss's value is not"),
        ({"normalize_obs": "no"}, TypeError, "normalize_obs must be True or False"),
        ({"shared_log_std": True}, ValueError, "needs a head whose parameters have a log_std"),
    ],
)
def test_bad_options(changes, error, message):
    with raises(error, message):
        jax.eval_shape(lambda: ppo.train(KEY, ps.envs.CartPole(), ppo.Config(**changes)))


def test_a_shared_log_std_takes_the_place_of_outputs():
    policy = for_actions((Box(2, -inf, inf), Discrete(3)), shared_log_std=True)
    assert policy.output_size == 5
    layer = networks.Layer(np.float32([[1, 2, 3, 4, 5]]), np.zeros(5, np.float32))
    actor = Actor([layer], log_std=np.float32([-1, -2]))
    aim, logits = quick_jit(policy.params)(actor, np.float32([[1], [2]]), None)
    assert_trees_close(aim, ps.normal.from_output(np.float32([[1, 2, -1, -2], [2, 4, -1, -2]]), 2))
    assert_equal(logits, [[3, 4, 5], [6, 8, 10]])


def test_any_network_starts_at_an_actions_only_bound():
    env = tasks.InUnits(Box(1, 100.0, inf))
    config = dataclasses.replace(CONFIGS[ppo], network=networks.Mlp(()), shared_log_std=True)

    def first_actions(key):
        state = ppo.init(key, env, config)
        return ppo.make_policy(env, config).params(state.params.actor, jnp.ones((1, 1)), None)

    assert_close(quick_jit(first_actions)(KEY).mean - 100, [[0]], 0.05)


@dataclasses.dataclass(frozen=True)
class Unpaid(tasks.Reach):
    def reward(self, sign, action):
        return 0 * sign


@pytest.mark.slow
def test_ppo_estimates_an_entropy_with_no_closed_form():
    head = tasks.Custom(ps.normal, entropy=lambda params: 1 / 0)
    head.traits = ps.heads.Traits(has_entropy=False)
    options = {"head": head, "shared_log_std": True, "entropy_weight": 10, "total_steps": 512}
    state, metrics = test_ppo.train(KEY, Unpaid(), dataclasses.replace(test_ppo.SMALL, **options))
    # The bonus alone has a steady gradient, so each of Adam's 16 steps is about its learning rate.
    assert_close(state.params.actor.log_std, np.full(2, 0.01 * 17 / 2), 0.005)
    assert_close(metrics.entropy[0], np.log(2 * np.pi * np.e) + 2 * 0.03, 0.03)


def test_ppos_loss_asks_for_a_key_when_it_needs_one():
    task = ENV, dataclasses.replace(CONFIGS[ppo], head=ps.Mixture(ps.tanh_normal, 2))

    def loss(**key):
        state = ppo.init(KEY, *task)
        batch = jax.tree.map(lambda x: x[0], ppo.collect(KEY, state, *task)[1])
        return ppo.loss(state.params, batch, ppo.make_policy(*task), task[1], **key)[0]

    assert jax.eval_shape(loss, key=KEY).shape == ()
    with raises(TypeError, "must be estimated, so pass key="):
        jax.eval_shape(loss)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "network"), [(ppo, networks.Gru()), (sac, networks.Mlp())])
def test_x64_widens_nothing_with_the_options_on(agent, network):
    def train(rate):
        options = {"normalize_obs": True, "normalize_rewards": True, "network": network}
        config = dataclasses.replace(CONFIGS[agent], **options, learning_rate=rate, gamma=rate)
        return agent.train(KEY, ENV, config)[0]

    with jax.enable_x64():
        state = jax.eval_shape(train, np.float64(0.5))
    assert np.dtype(float) not in [x.dtype for x in jax.tree.leaves(state)]


@pytest.mark.slow
def test_a_minibatch_in_chunks_gives_the_update_of_a_whole_one(monkeypatch):
    config = ppo.Config(num_envs=100, rollout_length=60, epochs=1, minibatches=1, total_steps=1)
    config = dataclasses.replace(config, hidden_sizes=(4,), optimizer=optax.sgd, learning_rate=1.0)

    def of_the_whole(key, params, batch, policy, config):
        return jax.grad(ppo.loss, has_aux=True)(params, batch, policy, config)

    @quick_jit
    def in_chunks_and_whole(key):
        env = ps.envs.CartPole()
        state = ppo.init(key, env, config)
        in_chunks = ppo.step(key, state, env, config)
        monkeypatch.setattr(ppo, "_gradients", of_the_whole)
        whole = ppo.step(key, state, env, config)
        return [(after.params, metrics) for after, metrics in (in_chunks, whole)]

    assert_trees_close(*in_chunks_and_whole(jax.random.key(0)), 1e-5)


@pytest.mark.parametrize(("name", "wrong"), [("gamma", 1.5), ("learning_rate", -1), ("clip", 0)])
def test_a_traced_value_out_of_range_is_marked_and_named(name, wrong):
    values = np.float32([0.5, wrong])
    checked_values = quick_jit(jax.vmap(lambda x: getattr(ppo.Config(**{name: x}), name)))
    assert_close(checked_values(values), [0.5, np.nan])
    with raises(ps.CheckError, "ppo.Config", name):
        ps.checked(checked_values)(values)
