import csv
import dataclasses
import json
import sys
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import jax
import pytest
from gymnax.environments.classic_control import mountain_car

import policysample as ps
from policysample.agents import ppo
from policysample.agents._runs import _experiment
from policysample.agents._runs._settings import Settings
from policysample.agents.networks import Conv, Gru, Mlp
from policysample.cli import main
from policysample.cli._flags import read_settings
from tests.cli import own
from tests.cli.runs import RUNS, first_config

CARTPOLE = ["train", "ppo", "CartPole-v1"]


@pytest.mark.slow
def test_the_default_run_solves_cartpole(capsys):
    assert main(CARTPOLE) == 0
    folder = Path("runs/ppo-CartPole-v1-seed0")
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["eval_return"] >= 475
    assert summary["compile_seconds"] > 0
    assert summary["run_seconds"] > 0
    assert summary["device"]
    assert summary["versions"]["jax"]
    config = ppo.Config(**summary["config"])
    assert config == ppo.Config()

    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert len(rows) == config.updates
    assert int(rows[-1]["steps"]) == summary["steps"] >= config.total_steps
    assert float(rows[0]["episode_return"]) < 50
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert str(folder) in printed.out
    assert f"step {summary['steps']} of {summary['steps']}, return" in printed.err

    policy, env, totals = ps.agents.load(folder), gymnasium.make("CartPole-v1"), []
    for seed in range(5):
        (obs, _), ended = env.reset(seed=seed), False
        totals.append(0)
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            totals[-1], ended = totals[-1] + reward, terminated or truncated
    assert sum(totals) / 5 >= 475


@pytest.mark.slow
def test_the_default_sac_run_solves_pendulum():
    assert main(["train", "sac", "Pendulum-v1", "--out", "run"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["eval_return"] >= -200


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["ppo", "cartpole"], "Pendulum-v1, gymnasium:NAME, gymnax:NAME"),
        (["ppo", "Acrobot-v1"], "Did you mean gymnax:Acrobot-v1?"),
        (["nothing", "CartPole-v1"], "choose from ppo, sac, dqn, module:name"),
        (["ppo", "CartPole-v1", "--set", "max_grad_norm=0"], "for no limit, use inf"),
        (["sac", "Pendulum-v1", "--devices", "2"], "init and step take mesh="),
        (["sac", "CartPole-v1"], "actions must be continuous"),
        (["ppo", "CartPole-v1", "--head", "normal"], "(choose from categorical)"),
        (["sac", "Pendulum-v1", "--head", "normal"], "from beta, tanh_normal, truncated_normal"),
        (["ppo", "CartPole-v1", "--set", "gama=1"], "gamma"),
        (["ppo", "CartPole-v1", "--set", "gamma=2"], "gamma must lie in [0, 1]"),
        (["ppo", "CartPole-v1", "--set", "gamma=nan"], "gamma must lie in [0, 1]"),
        (["ppo", "CartPole-v1", "--set", "gamma=True"], "gamma must be a number, got 'True'"),
        (["ppo", "CartPole-v1", "--set", "gamma=None"], "gamma must be a number, got 'None'"),
        (["ppo", "CartPole-v1", "--set", "clip_high=0,2"], "clip_high must be a number or None"),
        (["ppo", "CartPole-v1", "--set", "epochs=True"], "epochs must be a whole number"),
        (["ppo", "CartPole-v1", "--set", "epochs=1.5"], "epochs must be a whole number"),
        (["ppo", "CartPole-v1", "--set", "epochs=inf"], "epochs must be a whole number"),
        (["ppo", "CartPole-v1", "--set", "hidden_sizes=8,True"], "must be whole numbers"),
        (["ppo", "CartPole-v1", "--set", "hidden_sizes=1e30"], "must be whole numbers"),
        (["ppo", "CartPole-v1", "--set", "head=beta"], "has no 'head'"),
        (["ppo", "CartPole-v1", "--out", "a/b", "--set", "lam=2"], "lam must lie in"),
        (["ppo", "CartPole-v1", "--devices", "999"], "JAX_NUM_CPU_DEVICES=999"),
        (["ppo", "CartPole-v1", "--seeds", "2", "--num-envs", "65536"], "at most 65536"),
        (["ppo", "LunarLander-v3"], "Did you mean gymnasium:LunarLander-v3?"),
        (["ppo", "gymnasium:CartPole-v1", "--devices", "2"], "--devices must be 1 for gymnasium"),
        (["ppo", "gymnasium:this:Task-v0"], "names a module"),
        (["dqn", "Pendulum-v1"], "actions must be Discrete"),
        (["ppo", "nowhere:Task"], "there is no module nowhere in"),
        (["ppo", "examples.tasks:Task"], "has no 'Task'"),
        (["ppo", "examples.tasks:"], "must be module:name"),
        (["ppo", "math:pi"], "env must have reset, step and action_spec, got float"),
        (["ppo", "CartPole-v1", "--head", "math:pi"], "head"),
        (["ppo", "CartPole-v1", "--sweep", "num_envs=4,8"], "num_envs cannot be swept: it sets"),
        (["ppo", "CartPole-v1", "--sweep", "hidden_sizes=4,8"], "hidden_sizes cannot be swept"),
        (["ppo", "CartPole-v1", "--sweep", "gama=0.5,1"], "has no 'gama'"),
        (["ppo", "CartPole-v1", "--sweep", "gamma=0.5,2"], "gamma must lie in [0, 1]"),
        (["ppo", "CartPole-v1", "--sweep", "gamma=0.5;1"], "numbers with commas between"),
        (["ppo", "CartPole-v1", "--sweep", "gamma=0.5,.5"], "repeats a value"),
        (["ppo", "CartPole-v1", "--sweep", "lam=1", "--sweep", "lam=0"], "given twice"),
        (["ppo", "CartPole-v1", "--sweep", "lam=0,1", "--set", "lam=1"], "both set and swept"),
        (["ppo", "CartPole-v1", "--sweep", "lam=0,1", "--seeds", "513"], "--seeds times the 2"),
        (["ppo", "CartPole-v1", "--sweep", f"clip={str([*range(65)])[1:-1]}"], "at most 64"),
        (["sac", "Pendulum-v1", "--network", "gru"], "recurrent"),
        (["ppo", "CartPole-v1", "--network", "conv"], "obs must hold an image"),
        (["ppo", "CartPole-v1", "--network", "tests.cli.own:too_wide"], "(32, 2), got (32, 3)"),
        (["ppo", "CartPole-v1", "--set", "critic_network=cnn"], "mlp or conv or gru or module"),
        (["ppo", "CartPole-v1", "--set", "optimizer=adamw"], "optimizer must be module:name"),
        (["ppo", "CartPole-v1", "--set", "network.size=8"], "mlp, which has no 'size' (choose"),
        (["ppo", "CartPole-v1", "--set", "critic_network.size=8"], "set critic_network=gru"),
        (["ppo", "CartPole-v1", "--out", "~nobody-at-all/run"], "a home folder that is not known"),
        (["ppo", "CartPole-v1", "--set", "network.convolutions=8,3"], "channels,size,stride"),
        (
            ["ppo", "CartPole-v1", "--network", "a:b", "--set", "network.size=8"],
            "built-in networks",
        ),
        (["ppo", "CartPole-v1", "--sweep", "normalize_obs=0,1"], "normalize_obs cannot be swept"),
        (["sac", "Pendulum-v1", "--set", "warmup_steps=1e9"], "lower it, or raise --steps"),
        (["dqn", "CartPole-v1", "--set", "warmup_steps=1e6"], "fills the run's 300000 steps"),
        (["ppo", "pgx:2048"], "pgx is missing; run: pip install 'policysample[pgx]'"),
    ],
)
def test_a_run_that_cannot_be_gets_one_line(arguments, fragment, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pgx", None)
    assert main(["train", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert fragment in line
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ([], "train"),
        ([*CARTPOLE, "--head", "gaussian"], "multivariate_normal"),
        ([*CARTPOLE, "--set", "gamma"], "NAME=VALUE"),
        ([*CARTPOLE, "--seed", "-1"], "from 0 to 18446744073709551615"),
        ([*CARTPOLE, "--seed", "nan"], "a whole number"),
        ([*CARTPOLE, "--steps", "1.5"], "a whole number"),
        ([*CARTPOLE, "--steps", "1e999999999"], "from 1 to 1000000000000"),
        ([*CARTPOLE, "--num-envs", "many\nlines"], "from 1 to 65536"),
        ([*CARTPOLE, "--out", ""], "must name a folder"),
        ([*CARTPOLE, "--num_envs", "4"], "--num-envs"),
    ],
)
def test_a_bad_flag_gets_one_line_with_the_choices(arguments, fragment, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert fragment in line
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("max_grad_norm=1e10", 1e10),
        ("max_grad_norm=10000000000", 1e10),
        ("max_grad_norm=inf", float("inf")),
        ("gamma = 1", 1.0),
        ("learning-rate=.5e-3", 5e-4),
        ("clip_high=none", None),
        ("total_steps=1e12", 10**12),
        ("total_steps=1_000", 1000),
        ("epochs=08", 8),
        ("hidden_sizes=8", (8,)),
        ("hidden_sizes=1e2, 8", (100, 8)),
        ("hidden_sizes=(8,)", (8,)),
        ("hidden_sizes=[8, 4]", (8, 4)),
        ("hidden_sizes=()", ()),
        ("obs_keys=a,b", ("a", "b")),
        ("critic_obs_keys=None", None),
    ],
)
def test_a_setting_is_read_by_its_fields_type(setting, expected):
    config = first_config(ppo, main, [*CARTPOLE, "--set", setting])
    name = setting.partition("=")[0].strip().replace("-", "_")
    assert repr(getattr(config, name)) == repr(expected)


@pytest.mark.parametrize("setting", ["capacity=64", "warmup_steps=5000"])
def test_a_short_run_may_end_with_its_warm_up_and_is_told_so(setting, capsys):
    first_config(
        ps.agents.sac, main, ["train", "sac", "Pendulum-v1", "--steps=9", "--set", setting]
    )
    assert "fills the run's 9 steps, so the run ends after one update" in capsys.readouterr().err


def test_a_config_with_slots_is_told_of_a_long_warm_up_too(capsys, monkeypatch):
    config = dataclasses.make_dataclass(
        "Config", [], bases=(ps.agents.dqn.Config,), frozen=True, slots=True
    )
    monkeypatch.setattr(ps.agents.dqn, "Config", config)
    first_config(ps.agents.dqn, ps.agents.train, "dqn", "CartPole-v1", steps=9)
    assert "fills the run's 9 steps" in capsys.readouterr().err


RELU = Mlp((64, 64), "relu")


@pytest.mark.parametrize(
    ("agent", "settings", "network", "critic_network"),
    [
        ("ppo", {"network": "mlp"}, None, None),
        ("ppo", {"network": "gru", "hidden_sizes": "7"}, Gru(hidden_sizes=(7,)), None),
        (
            "ppo",
            {"network": "conv", "network.convolutions": "(8,3,1), (4,2,2)"},
            Conv([[8, 3, 1], [4, 2, 2]]),
            None,
        ),
        ("ppo", {"network.layer_norm": "true"}, Mlp(layer_norm=True), None),
        ("ppo", {"network": "tests.cli.own:Linear"}, own.Linear(), None),
        (
            "ppo",
            {"network": "gru", "network.size": "5", "critic_network.activation": "elu"},
            Gru(5),
            Gru(5, activation="elu"),
        ),
        (
            "ppo",
            {"network.activation": "elu", "critic_network.hidden_sizes": "5"},
            Mlp(activation="elu"),
            Mlp((5,), "elu"),
        ),
        ("sac", {"network.hidden_sizes": "256,256"}, Mlp((256, 256), "relu"), None),
        ("sac", {"critic_network": "mlp"}, None, RELU),
        ("sac", {"network": "conv", "critic_network": "mlp"}, Conv(), RELU),
    ],
)
def test_a_setting_of_a_network_changes_no_other(agent, settings, network, critic_network):
    request = read_settings(agent, ps.agents.find(agent).Config, settings.items())
    request |= {"agent": agent, "env": "Pendulum-v1"}
    experiment = _experiment.plan(request, None)
    assert (experiment.config.network, experiment.config.critic_network) == (
        network,
        critic_network,
    )
    stored = Settings(**json.loads(json.dumps(dataclasses.asdict(experiment.settings))))
    assert _experiment.plan(request, stored).config == experiment.config


@pytest.mark.parametrize(
    ("method", "error"),
    [
        ("__init__", OSError),
        ("reset_env", ValueError),
        pytest.param("step_env", IndexError, marks=pytest.mark.slow),
    ],
)
def test_a_broken_suite_gets_the_blame_in_one_line(method, error, capsys, monkeypatch):
    # An environment that no other test traces, with a function as if from gymnax's own module.
    names = {**vars(mountain_car), "fail": Mock(side_effect=error("a\nb"))}
    monkeypatch.setattr(mountain_car.MountainCar, method, eval("lambda *_: fail()", names))
    assert main(["train", "ppo", "gymnax:MountainCar-v0", *RUNS["ppo"][3:]]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "gymnax:MountainCar-v0 fails inside gymnax" in line
    assert f"{error.__name__} at line 1 of {mountain_car.__name__}: a b" in line
    assert not any(Path().iterdir())


def test_a_suite_is_not_blamed_for_a_wrong_name(capsys):
    assert main(["train", "ppo", "gymnax:nope"]) == 1
    assert capsys.readouterr().err.startswith("policysample: envs.make: gymnax has no 'nope'")


@pytest.mark.unoptimized
@pytest.mark.parametrize("flags", [[], ["--deterministic"]])
def test_deterministic_and_a_64_bit_seed_reach_the_run(flags, monkeypatch, no_curve):
    monkeypatch.setattr(jax, "jit", jit := Mock(wraps=jax.jit))
    flags = [*flags, "--seed", str(2**64 - 1), "--out", "run"]
    assert main(["train", "tests.cli.counting", "CartPole-v1", *flags]) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["deterministic"], summary["seed"]) == ("--deterministic" in flags, 2**64 - 1)
    repeatable = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
    options = [call.kwargs.get("compiler_options") for call in jit.call_args_list]
    assert options.count(repeatable) == 3 * summary["deterministic"]


def test_a_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert main(CARTPOLE) == 1
    assert "tqdm is missing; run: pip install 'policysample[train]'" in capsys.readouterr().err
