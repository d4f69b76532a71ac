"""A run that starts from another's parameters starts with that run's policy."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policysample as ps
from policysample.agents import RunError, descent, networks, normalization, ppo
from policysample.agents._runs import _train, _warm_start
from policysample.agents._runs._programs import start
from tests.agents.tasks import Custom
from tests.cli import counting, own
from tests.cli.runs import VERSION_1, VERSION_2, VERSION_3, first_config
from tests.cli.test_any_agent import changed, train
from tests.support import assert_equal, assert_trees_close, normals, raises

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("no_curve")]
TINY = {"steps": 16, "num_envs": 2, "rollout_length": 8, "epochs": 1, "minibatches": 1}
RELU = networks.Mlp((5,), "relu")


def checked_config(source, agent="ppo", env="Pendulum-v1", config=None, **settings):
    """All that a warm start does before it compiles."""
    request = _train._request(agent, config, settings, {"init_from": source})
    experiment, source = _train._plan(request | {"agent": agent, "env": env}, None)
    source.params(experiment, jax.eval_shape(start(experiment), experiment.inputs()))
    return experiment.config


@pytest.fixture(scope="module")
def relu_run(tmp_path_factory):
    settings = {"network": RELU, "head": "truncated_normal", "shared_log_std": True}
    out, options = tmp_path_factory.mktemp("relu"), {"normalize_obs": False, "learning_rate": 0.1}
    return train("ppo", "Pendulum-v1", out=out, **settings, **options, **TINY).folder


@pytest.mark.slow
def test_a_run_that_learns_nothing_acts_as_its_source(relu_run):
    train("ppo", "Pendulum-v1", init_from=relu_run, learning_rate=0, **TINY)
    obs, policies = 5 * normals(20, 3), [ps.agents.load(x) for x in (relu_run, "run")]
    for key in (None, jax.random.key(0)):
        assert_equal(*(policy.act(obs, key=key) for policy in policies))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"config": ppo.Config(learning_rate=0)},
        {"network": "mlp", "head": None},
        {"network": networks.Mlp((5,), jax.nn.relu), "head": Custom(ps.truncated_normal)},
        {"critic_network": {"activation": "relu"}},
    ],
)
def test_the_networks_and_the_head_come_from_the_source_or_do_the_same(settings, relu_run):
    config = checked_config(relu_run, **settings)
    assert config.network in (RELU, settings.get("network"))
    assert config.head in (ps.truncated_normal, settings.get("head"))
    assert (config.shared_log_std, config.normalize_obs) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"network": {"activation": "tanh"}},
        {"network": networks.Mlp((5,), jax.nn.leaky_relu)},
        {"critic_network": networks.Mlp((5,))},
        {"head": "tanh_normal"},
    ],
)
def test_a_part_with_other_outputs_on_the_same_weights_is_refused(settings, relu_run):
    with raises(RunError, f"this {min(settings)} gives other outputs", "leave `"):
        checked_config(relu_run, **settings)


def test_a_default_network_is_known_by_its_agents_activation():
    source, options = VERSION_2 / "sac", {"agent": "sac", "capacity": 64}
    assert checked_config(source, **options).hidden_sizes == (4,)
    checked_config(source, network=networks.Mlp((4,), "relu"), **options)
    with raises(RunError, "this network gives other outputs than that run's, the default"):
        checked_config(source, network=networks.Mlp((4,), "tanh"), **options)


def test_other_bounds_do_not_change_a_default_head():
    @dataclasses.dataclass(frozen=True)
    class Unbounded(ps.envs.Pendulum):
        action_spec = ps.envs.Box(1, -np.inf, np.inf)

    with raises(RunError, "this head gives other outputs"):
        checked_config(VERSION_2 / "sac", "sac", Unbounded(), capacity=64)
    assert checked_config(VERSION_1 / "ppo", env="CartPole-v1").head is None


def test_an_older_source_brings_its_raw_integers_and_its_order_of_axes():
    with raises(ValueError, "does not say whether its draws are reparameterized"):
        checked_config(VERSION_3 / "frames", "sac", own.Frames(), head=own.undeclared)
    config = checked_config(VERSION_3 / "frames", "sac", own.Frames(), head="tanh_normal")
    assert config.network.channels_first is False


def test_a_sources_own_network_must_be_named_again():
    with raises(RunError, "this network gives other"):
        checked_config(VERSION_1 / "ppo", env="CartPole-v1", network=networks.Mlp((4,), jnp.sin))
    source = _warm_start.Source(VERSION_1 / "ppo")
    source._settings.config["network"], source._settings.own[:] = repr(own.Linear()), ["network"]
    with raises(RunError, "its own network, Linear", "name it again with `network`"):
        source.plan({"agent": "ppo", "env": "CartPole-v1"})


def test_ones_own_agent_keeps_the_fields_that_it_acts_by_unless_they_are_set(compiles_once):
    train(out="first", peak=5.0, rate=2.0)
    train(out="second", squash=jnp.sin)
    task = counting, counting.TASK
    for whole in (None, counting.Config()):  # A default in a whole config counts as not set.
        config = checked_config("first", *task, whole)
        assert (config.peak, config.rate) == (5, 1)
        with raises(RunError, "name it again with `squash`"):
            checked_config("second", *task, whole)
    assert checked_config("first", *task, peak=4.0).peak == 4
    assert checked_config("first", *task, counting.Config(peak=4.0)).peak == 4


def test_a_whole_config_still_turns_the_preset_off(monkeypatch):
    monkeypatch.setattr(ppo.Config, "env_presets", {"CartPole-v1": {"lam": 0.5}})
    run = ppo, train, ppo, "CartPole-v1"
    assert first_config(*run, init_from=VERSION_1 / "ppo").lam == 0.5
    assert (
        first_config(*run, init_from=VERSION_1 / "ppo", config=ppo.Config()).lam == ppo.Config.lam
    )


def test_a_target_that_is_a_copy_follows(compiles_once):
    def init(key, env, config):
        params = {"total": jnp.float32(0)}
        return counting.State(params, jax.tree.map(jnp.copy, params), 0)

    train(agent := changed(init=init), out="first")
    assert train(agent, init_from="first").state.target["total"] == 6


class State(NamedTuple):
    params: Any
    follows: Any
    stays: Any


def assert_follows(params, copy, stays):
    """`copy(params)` must become `copy` of the new parameters."""
    state = jax.device_put(State(params, copy(params), stays))
    new = jax.tree.map(lambda x: np.asarray(x + 1), params)
    after = _warm_start.with_params(state, new, 1)
    assert jax.tree.structure(after) == jax.tree.structure(state)
    assert_trees_close(after, State(new, copy(new), stays), 0)


def test_copies_of_the_whole_or_of_a_part_follow_and_nothing_else_does():
    layers = [networks.Layer(normals(2, 2, seed=i), np.zeros(2, "f4")) for i in range(3)]
    statistics = normalization.Statistics(*np.float32([0, 1, 2]), ())
    params = {"actor": layers[:1], "critics": (layers[1:2], layers[2:]), "alpha": np.float32(1)}
    params |= {"last": networks.Layer(*np.zeros((2, 3), "f4")), "statistics": statistics}
    zeros = jax.tree.map(np.zeros_like, params)
    stays = zeros, optax.ScaleByAdamState(np.int32(0), zeros, zeros), np.float32(1), layers[0].bias

    def copy(x):
        return x, descent.trainable(x), {"q": x["critics"][1]}, x["last"], x["actor"][0].weights

    assert_follows(params, copy, stays)


def test_a_table_of_zeros_moves_its_target_and_not_its_optimizers_moments():
    table = np.zeros((3, 2), "f4")
    assert_follows(table, lambda x: x, optax.ScaleByAdamState(np.int32(0), table, table))
