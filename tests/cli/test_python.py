"""`ps.agents.train` and `load`, on which the command is built."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import policysample as ps
from policysample.agents import RunError, checkpoint, ppo
from policysample.agents._runs import _experiment
from policysample.cli import main
from tests.cli import own
from tests.cli.runs import SHORT, VERSION_1, VERSION_2, VERSION_4, contents, rows, scalars
from tests.support import assert_close, assert_equal, assert_trees_close, normals, raises

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("compiles_once", "no_curve")]
TINY = {"num_envs": 4, "hidden_sizes": (4,), "rollout_length": 8, "total_steps": 192}


@pytest.mark.slow
def test_the_call_gives_what_the_command_does_in_any_thread(capsys):
    seen, config = [], ppo.Config(**TINY)
    options = {"callback": seen.append, "progress": False}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(ps.agents.train, "ppo", ps.envs.CartPole(), config, **options).result()
    assert capsys.readouterr() == ("", "")
    assert run.folder == Path("runs/ppo-CartPole-v1-seed0")
    assert run.summary["env"] == "CartPole-v1"
    assert run.summary.items() <= json.loads(contents(run.folder)["summary.json"]).items()
    assert_equal(np.transpose(seen), run.metrics)
    assert run.state.updates == len(seen) == 6
    assert type(run.metrics) is type(seen[0]) is ppo.Metrics
    assert len(repr(run)) < 300
    assert main([*SHORT, "--out", "command"]) == 0
    assert rows("command") == rows(run.folder)


@pytest.mark.slow
def test_a_callback_can_stop_a_run_and_tensorboard_gets_each_update_once():
    def stop(metrics):
        if metrics.steps == 96:
            raise StopIteration

    others = [Path("run/tensorboard", x, "events.out.tfevents.1.host") for x in ("", "other")]
    others.append(Path("run/tensorboard/copy/events.out.tfevents.1.host.policysample"))
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    options = {"out": "run", "tensorboard": True}
    with pytest.raises(StopIteration):
        ps.agents.train("ppo", "CartPole-v1", callback=stop, **options, **TINY)
    run = ps.agents.train("ppo", "CartPole-v1", resume=True, **options)
    assert run.summary["resumed_at_step"] == 96
    expected = np.transpose([run.metrics.steps, run.metrics.entropy])
    assert_close(scalars("run/tensorboard", "entropy"), expected)
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 0
    assert not scalars("run/tensorboard", "entropy")
    assert all(path.exists() for path in others)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ({"agent": "nothing"}, "choose from ppo, sac"),
        ({"env": gymnasium.make("CartPole-v1")}, "pass ps.envs.Gymnasium a function"),
        ({"env": gymnasium.make_vec("CartPole-v1")}, "pass ps.envs.Gymnasium a function"),
        ({"env": ps.envs.CartPole}, "pass an instance"),
        ({"config": ps.agents.sac.Config()}, "must be a ppo.Config"),
        ({"step": 5}, "ppo has no 'step' (choose from total_steps"),
        ({"steps": 5, "total_steps": 6}, "total_steps is both set and in steps"),
        ({"eval_every": 0}, "eval_every must be at least 1"),
        ({"eval_episodes": True}, "`eval_episodes` must be a whole number"),
        ({"max_grad_norm": 0}, "for no limit, use inf"),
        ({"sweep": {"clip": [0, 0.1]}}, "for no limit, use inf"),
        (
            {"init_from": VERSION_1 / "ppo", "hidden_sizes": (4, 4)},
            "no array 'state/params/actor/2",
        ),
        ({"init_from": VERSION_1 / "ppo", "hidden_sizes": (8,)}, "[4, 4], where float32[4, 8] is"),
        ({"init_from": VERSION_1 / "sac", "hidden_sizes": (4,)}, "`init_from` does not fit"),
        ({"init_from": VERSION_2 / "every_option"}, "has 2 seeds and swept values"),
        (
            {"init_from": VERSION_1 / "ppo", "hidden_sizes": (4,), "normalize_obs": True},
            "keep its networks and its normalization",
        ),
        ({"seed": -1}, "seed must be at least 0"),
        ({"seeds": 1.5}, "seeds must be a static integer"),
        ({"head": "gaussian"}, "or module:name, got 'gaussian'"),
        ({"sweep": {"gamma": 0.9}}, "needs a list"),
        ({"sweep": {"clip_high": [None, 0.1]}}, "needs a list"),
        ({"sweep": ["gamma"]}, "must be a dict"),
        ({"sweep": {"gamma": range(10**6)}}, "at most 64"),
        ({"resume": True, "overwrite": True}, "not both"),
        ({"callback": []}, "must be a function"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(arguments, fragment):
    with raises(RunError, fragment):
        ps.agents.train(**{"agent": "ppo", "env": "CartPole-v1", **arguments})
    assert not any(Path().iterdir())


@pytest.mark.parametrize("agent", [ppo, ps.agents.sac])
def test_the_pure_functions_refuse_a_bare_gymnasium_environment(agent):
    with raises(TypeError, "pass ps.envs.Gymnasium a function"):
        agent.train(jax.random.key(0), gymnasium.make("Pendulum-v1"), agent.Config())


@pytest.mark.slow
def test_a_member_of_a_sweep_equals_its_single_run(capsys):
    sweeps = ["--sweep", "learning_rate=1e-2,1e-3", "--sweep", "gamma=0.99,0.5", "--seeds", "2"]
    assert main([*SHORT, *sweeps, "--tensorboard", "--out", "sweep"]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    run = ps.agents.train("ppo", "CartPole-v1", seed=1, gamma=0.5, learning_rate=1e-2, **TINY)
    member = [row for row in rows("sweep") if [*row.values()][-3:] == ["1", "0.01", "0.5"]]
    assert_close(
        [[float(row[x]) for row in member] for x in run.metrics._fields], run.metrics, 1e-4
    )
    loaded = ps.agents.load("sweep", seed_index=1, sweep_index=1)
    assert_trees_close(loaded.actor, run.state.params.actor, 1e-5)

    summary = json.loads(Path("sweep/summary.json").read_text())
    assert summary["eval_return"] is None
    assert not summary["config"].keys() & {"gamma", "learning_rate"}
    results = summary["sweep_results"]
    assert_close(results[1]["eval_returns"][1], run.summary["eval_return"], 0.01)
    assert table[0] == ["learning_rate", "gamma", "eval_return"]
    assert table[2][:3] == ["0.01", "0.5", f"{results[1]['eval_return']:.2f}"]
    assert ps.agents.evaluate("sweep")["sweep_results"] == results
    assert len(scalars("sweep/tensorboard/learning_rate=0.001,gamma=0.5", "entropy")) == 6

    before = rows("sweep")
    assert main([*SHORT, "--out", "sweep", "--resume"]) == 0
    assert rows("sweep") == before
    assert main([*SHORT, "--out", "sweep", "--resume", "--sweep", "gamma=0.99,0.5"]) == 1
    assert "the checkpoint has sweep" in capsys.readouterr().err


@pytest.mark.parametrize("folder", [VERSION_1 / "ppo", VERSION_1 / "sac", VERSION_2 / "sac"])
def test_a_stored_policy_acts_as_its_weights_say(folder):
    saved, is_ppo = load_file(folder / "checkpoint.safetensors"), folder.name == "ppo"
    first, last = (
        [saved[f"state/params/actor/{i}/{x}"] for x in ("weights", "bias")] for i in "01"
    )
    obs = normals(50, len(first[0]), dtype=float)
    hidden = obs @ first[0] + first[1]
    outputs = (np.tanh(hidden) if is_ppo else hidden.clip(0)) @ last[0] + last[1]
    policy = ps.agents.load(folder)
    assert_close(policy.act(obs), outputs.argmax(1) if is_ppo else 2 * np.tanh(outputs[:, :1]))


def test_a_policy_takes_one_observation_or_many_with_masks_and_keys():
    policy, obs = ps.agents.load(VERSION_1 / "ppo"), np.zeros((50, 4))
    assert gymnasium.spaces.Discrete(2).contains(policy.act([0, 0, 0.1, 0]))
    assert [policy.act(obs[0], legal=x) for x in ([True, False], np.int8([0, 1]))] == [0, 1]
    assert {*jax.jit(policy.act)(obs, key=jax.random.key(0)).tolist()} == {0, 1}
    for wrong in (obs[:, :3], obs[None], 0.0, {"x": obs}):
        with raises(ValueError, "obs must have the shape [4]"):
            policy.act(wrong)
    with raises(ValueError, "one mask [size] for each observation"):
        policy.act(obs[0], legal=np.ones((50, 2)))
    with raises(RunError, "`best` needs evaluations"):
        ps.agents.load(VERSION_1 / "ppo", best=True)
    with raises(RunError, "`seed_index` must be from 0 to 0"):
        ps.agents.load(VERSION_1 / "ppo", seed_index=1)


@pytest.mark.slow
def test_a_recurrent_policy_takes_and_returns_its_carry():
    policy = ps.agents.load(VERSION_2 / "every_option", sweep_index=1, env=own.Camera())
    obs = jax.jit(jax.vmap(policy.env.observe))(normals(3, 3).clip(-1, 1))

    @jax.jit
    def as_in_training(obs):
        inner, steps = policy.policy, jax.tree.map(lambda x: x[:, None], obs)
        no_ends = np.zeros((3, 1), bool)
        params = inner.unroll(policy.actor, steps, None, inner.initial_carry(1), no_ends)
        return inner.head.mode(params)[:, 0]

    actions, carry = [], None
    for t in range(3):
        action, carry = policy.act(jax.tree.map(itemgetter(t), jax.device_get(obs)), carry=carry)
        actions.append(action)
    assert_close(actions, as_in_training(obs))
    fresh, carries = policy.act(obs)
    assert carries.shape == (3, *carry.shape)
    with raises(ValueError, "carry must come from a call with as many observations"):
        policy.act(obs, carry=carry)
    assert_equal(abs(fresh - actions)[:, 0] > 1e-5, [False, True, True])


@pytest.mark.parametrize("field", ["env", "head", "network"])
def test_a_file_never_decides_what_is_imported(field, capsys, monkeypatch):
    Path(f"own_{field}.py").write_text(
        "import policysample as ps\n"
        "env, head, network = ps.envs.CartPole, ps.categorical, ps.agents.networks.Mlp((4,))"
    )
    name, path = f"own_{field}:{field}", Path("checkpoint.safetensors")
    about = checkpoint.metadata(VERSION_1 / "ppo" / path)
    (about["experiment"] if field == "env" else about["experiment"]["config"])[field] = name
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 2)
    checkpoint.save(path, load_file(VERSION_1 / "ppo" / path), about)
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 4)
    sys.path.insert(0, "")
    with raises(RunError, f"its own {field}, {name}", f"name it again with `{field}`"):
        ps.agents.load(".")
    assert main(["eval", "."]) == main([*SHORT, "--out", ".", "--resume"]) == 1
    assert f"name it again with --{field}" in capsys.readouterr().err.splitlines()[0]
    assert f"own_{field}" not in sys.modules
    sys.path.pop(0)
    assert ps.agents.load(".", **{field: name}).act(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize(
    ("field", "stored"),
    [
        ("critic_network", "planted:make"),
        ("optimizer", "planted:make"),
        ("learning_rate", "planted:make"),
        ("network", {"kind": "planted:make"}),
        ("network", {"kind": "mlp", "activation": "planted:make"}),
        ("network", {"kind": "mlp", "activation": "softmax"}),
        ("head", "define"),
    ],
)
@pytest.mark.parametrize("is_marked", [False, True])
def test_no_other_stored_name_is_looked_up(field, stored, is_marked):
    Path("planted.py").write_text("raise SystemExit")
    path = Path("checkpoint.safetensors")
    about = checkpoint.metadata(VERSION_4 / "frames" / path)
    about["experiment"] |= {"env": "Pendulum-v1", "own": [field] * is_marked}
    about["experiment"]["config"][field] = stored
    checkpoint.save(path, {}, about)
    with raises(RunError, field if is_marked or isinstance(stored, str) else "must be"):
        ps.agents.train("ppo", "Pendulum-v1", out=".", resume=True)


def test_a_suites_environment_is_stored_by_name_or_by_what_sets_it_apart():
    def stored(env):
        return _experiment.plan({"agent": "ppo", "env": env}).settings.env

    env = ps.envs.Gymnax("Acrobot-v1")
    assert stored(env) == "gymnax:Acrobot-v1"
    shorter = ps.envs.Gymnax("Acrobot-v1", env.params.replace(max_steps_in_episode=7))
    assert "max_steps_in_episode=7" in stored(shorter)


class Noise:
    """An environment as most are written, with `jax.random`."""

    action_spec = ps.envs.Discrete(2)

    def reset(self, key):
        return self.step(key, None, 0)

    def step(self, key, state, action):
        obs = jax.random.uniform(key, (2, 2))
        return key, ps.envs.Timestep(obs, 1.0, True, False, obs)


@pytest.mark.slow
def test_an_environment_may_draw_with_jax_random():
    run = ps.agents.train("ppo", Noise(), seeds=2, **TINY)
    assert not np.array_equal(*run.state.envs.timestep.obs)
    assert ps.agents.watch(run.folder, "noise.gif", env=Noise(), seed_index=1) == 1


def test_an_error_in_the_users_code_is_located(capsys):
    Path("faulty.py").write_text("def make():\n    return int('x')")
    assert main(["train", "ppo", "faulty.py:make"]) == 1
    assert "'x' (at line 2 of faulty)" in capsys.readouterr().err


def test_watching_saves_an_episode_and_leaves_the_run_alone(capsys):
    before = contents(shutil.copytree(VERSION_1 / "ppo", "run"))
    assert main(["eval", "run", "--watch", "run/summary.json"]) == 1
    assert "saved as a .gif file" in capsys.readouterr().err
    assert main(["eval", "run", "--seed-index", "0"]) == 1
    assert "--seed-index needs --watch" in capsys.readouterr().err
    assert main(["eval", "run", "--watch", "new/episode.gif"]) == 0
    with Image.open("new/episode.gif") as gif:
        assert 1 < gif.n_frames <= float(capsys.readouterr().out.split()[1])
    assert contents("run") == before


@pytest.mark.slow
def test_observations_keep_their_dtypes_through_replay_and_a_checkpoint():
    env, options = own.Camera(), {"out": "run", "network": "conv", "normalize_obs": True}
    sizes = TINY | {"num_envs": 1, "warmup_steps": 8, "capacity": 64, "total_steps": 24}
    state = ps.agents.train("sac", env, **options, **sizes).state
    again = ps.agents.train("sac", env, out="run", resume=True).state
    dtypes = [str(x.dtype) for x in jax.tree.leaves(again.buffer.obs)]
    assert dtypes == ["uint8", "bfloat16", "bool", "int8"]
    assert again.buffer.obs["image"].max() > 60
    assert_trees_close(again, state, 0)
    policy, obs = ps.agents.load("run", env=env), state.envs.timestep.obs
    assert_close(policy.act(obs), policy.policy.greedy(state.params.actor, state.envs.timestep))
    with raises(TypeError, "must hold uint8"):
        policy.act(obs | {"image": obs["image"] / 255})


class Glitch(ps.envs.Pendulum):
    """One observation is NaN, and the physics does not notice."""

    def step(self, key, state, action):
        state, timestep = super().step(key, state, jax.numpy.nan_to_num(action))
        obs = jax.numpy.where(state.time == 19, np.nan, timestep.obs)
        return state, timestep._replace(obs=obs, final_obs=obs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings"),
    [("ppo", {"minibatches": 1}), ("sac", {"warmup_steps": 8, "capacity": 300, "batch_size": 1})],
)
def test_one_nan_observation_stops_the_run(agent, settings):
    with raises(RunError, "non-finite in the update that ended at step 24", "holds step 16"):
        ps.agents.train(agent, Glitch(), out="run", **TINY | {"num_envs": 1}, **settings)
    saved = load_file("run/checkpoint.safetensors")
    assert all(np.isfinite(x).all() for name, x in saved.items() if name.startswith("state"))
