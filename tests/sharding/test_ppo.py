import dataclasses
import functools
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import policysample as ps
from policysample.agents import checkpoint, networks, ppo
from tests.sharding import first_update
from tests.support import assert_equal, assert_trees_close, quick_jit, raises


@functools.cache
def on_one_device():
    with jax.default_device(jax.devices("cpu")[0]):
        return first_update.first_update(None)


def assert_like_one_device(found):
    expected = on_one_device()
    assert_equal(found["rollout"].action, expected["rollout"].action)
    assert_trees_close(found, expected, 1e-5)


@pytest.mark.slow
def test_devices_share_the_work_and_agree_with_one():
    """The next two tests have a mesh of one axis."""
    devices = np.reshape(jax.devices("cpu"), (2, 2))
    found = first_update.first_update(Mesh(devices, ("x", "y")))
    assert_like_one_device(found)
    obs = found["state"].envs.timestep.obs
    assert obs.sharding.shard_shape(obs.shape) == (8 // devices.size, 4)


@pytest.mark.slow
def test_two_devices_agree_with_one_with_every_option_on():
    options = dict.fromkeys(("normalize_obs", "normalize_rewards", "shared_log_std"), True)
    config = dataclasses.replace(
        first_update.CONFIG, **options, network=networks.Gru(4, ()), total_steps=256
    )

    def train(mesh):
        env = ps.envs.Pendulum(time_limit=12)
        return quick_jit(lambda key: ppo.train(key, env, config, mesh=mesh))(ps.random.stream(0))

    found = train(Mesh(np.array(jax.devices("cpu")[:2]), ("envs",)))
    assert_trees_close(found, train(None), 1e-3)
    assert found[0].envs.carry[0].sharding.shard_shape((8, 4)) == (4, 4)
    assert found[0].params.actor.obs_statistics.mean.is_fully_replicated


@pytest.mark.slow
def test_two_processes_agree_with_one_device(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    saved = tmp_path / "result.safetensors"
    local = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command, local["JAX_PLATFORMS"] = [sys.executable, first_update.__file__, str(port)], "cpu"
    processes = [subprocess.Popen([*command, i, saved], env=local) for i in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert_like_one_device(checkpoint.load(saved, on_one_device()))


def test_a_mesh_must_fit():
    key, devices = jax.random.key(0), np.array(jax.devices("cpu"))
    config = dataclasses.replace(first_update.CONFIG, num_envs=6)
    with raises(ValueError, "num_envs must be a multiple of the 4 devices, got 6"):
        ppo.init(key, first_update.ENV, config, mesh=Mesh(devices, "x"))
    with raises(TypeError, "Auto axes"):
        ppo.init(key, first_update.ENV, config, mesh=Mesh(devices, "x", (AxisType.Explicit,)))
