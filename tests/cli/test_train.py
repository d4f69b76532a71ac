import csv
import json
import sys
from pathlib import Path

import pytest

from policysample.agents import ppo
from policysample.cli import _run_folder, _train, main
from policysample.cli._flags import parse

CARTPOLE = ["train", "ppo", "CartPole-v1"]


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
    assert "100%" in printed.err


@pytest.mark.slow
def test_the_default_sac_run_solves_pendulum():
    assert main(["train", "sac", "Pendulum-v1", "--out", "run"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["eval_return"] >= -200


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["ppo", "cartpole"], "Pendulum-v1, gymnax:NAME"),
        (["sac", "CartPole-v1"], "actions must be continuous"),
        (["ppo", "CartPole-v1", "--head", "normal"], "(choose from categorical)"),
        (["sac", "Pendulum-v1", "--head", "normal"], "from beta, tanh_normal, truncated_normal"),
        (["ppo", "CartPole-v1", "--set", "gama=1"], "gamma"),
        (["ppo", "CartPole-v1", "--set", "gamma=2"], "gamma must lie in [0, 1]"),
        (["ppo", "CartPole-v1", "--devices", "999"], "JAX_NUM_CPU_DEVICES=999"),
        (["ppo", "CartPole-v1", "--seeds", "2", "--num-envs", "65536"], "at most 65536"),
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
        ([*CARTPOLE, "--set", "gamma"], "NAME=NUMBER"),
        (["train", "dqn", "CartPole-v1"], "ppo"),
        ([*CARTPOLE, "--seed", "-1"], "from 0 to 18446744073709551615"),
        ([*CARTPOLE, "--seed", "nan"], "a whole number"),
        ([*CARTPOLE, "--steps", "1.5"], "a whole number"),
        ([*CARTPOLE, "--steps", "1e999999999"], "from 1 to 1000000000"),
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


def test_a_64_bit_seed_is_read_exactly():
    assert parse([*CARTPOLE, "--seed", str(2**64 - 1)]).seed == 2**64 - 1


@pytest.mark.parametrize(
    ("out", "fragment"),
    [
        ("old", "--overwrite"),
        ("old/summary.json", "is a file"),
        ("old/summary.json/x", "is a file"),
    ],
)
def test_an_earlier_run_is_kept(out, fragment, capsys):
    Path("old").mkdir()
    Path("old/summary.json").write_text("mine")
    assert main([*CARTPOLE, "--out", out]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert fragment in line
    assert [path.read_text() for path in Path("old").iterdir()] == ["mine"]


def test_overwrite_removes_a_runs_files_and_no_others():
    for name in ("metrics.csv", "summary.json", "notes.txt"):
        Path(name).touch()
    assert [path.name for path in _run_folder.claim(Path()).iterdir()] == ["notes.txt"]


def test_a_run_that_cannot_start_overwrites_nothing(capsys):
    Path("summary.json").write_text("mine")
    assert main([*CARTPOLE, "--set", "hidden_sizes=99999,99999", "--out", ".", "--overwrite"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert Path("summary.json").read_text() == "mine"


def test_default_folders_are_numbered():
    assert [_run_folder.new("run").name for _ in range(3)] == ["run", "run-2", "run-3"]


def test_a_diverged_run_leaves_valid_json():
    _run_folder.write_summary(Path(), {"eval_return": float("nan")})
    assert json.loads(Path("summary.json").read_text())["eval_return"] is None


def test_a_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    monkeypatch.delitem(sys.modules, _train.__name__)
    assert main(CARTPOLE) == 1
    assert "tqdm is missing; run: pip install 'policysample[train]'" in capsys.readouterr().err
