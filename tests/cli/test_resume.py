"""Runs that are stopped, and go on from their checkpoints."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import policysample as ps
from policysample._core.files import replacing
from policysample.agents._runs import _probes, _reports
from policysample.cli import main
from tests.cli import own
from tests.cli.runs import (
    COUNTING,
    EVERY_OPTION,
    OWN_AGENT,
    RUNS,
    VERSION_1,
    VERSION_2,
    VERSION_3,
    VERSION_4,
    contents,
    first_config,
    rows,
    scalars,
)
from tests.cli.test_any_agent import train
from tests.support import assert_close, assert_equal, raises

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("no_curve")]

# The command, in a process that is killed between an update's row of metrics and its checkpoint.
KILLED = """
import runpy, signal, sys
from policysample.agents._runs._folder import Record
last, save = int(sys.argv.pop()), Record.save
Record.save = lambda x, path: signal.raise_signal(9) if len(x.metrics) > last else save(x, path)
runpy.run_module("policysample", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "updates"),
    # By its 50th update, SAC's buffer has wrapped.
    [(OWN_AGENT, 3), ([*RUNS["sac"], "--steps", "640"], 50), (EVERY_OPTION, 3)],
    ids=["own_agent", "sac", "every_option"],
)
def test_a_killed_run_ends_as_an_uninterrupted_one(flags, updates, compiles_once):
    killed = [*flags, "--out", "a b/killed", "--checkpoint-seconds", "0", "--resume"]
    members, again = (1 if flags[1] == "sac" else 2), flags[-2:] * (flags is EVERY_OPTION)
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    command = [sys.executable, "-c", KILLED, *killed, str(updates)]
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": path})
    assert process.returncode == -signal.SIGKILL
    log = Path("a b/killed/metrics.csv")
    assert len(rows(log.parent)) == members * (updates + 1)
    assert main([*flags[:3], *again, "--out", "a b/killed", "--resume"]) == 0
    assert main([*flags, "--out", "whole"]) == 0
    summary = json.loads(Path("a b/killed/summary.json").read_text())
    assert summary["resumed_at_step"] == int(rows("whole")[members * updates - 1]["steps"])
    tables = [
        {k: x for k, x in contents(out).items() if ".csv" in k} for out in (log.parent, "whole")
    ]
    assert tables[0] == tables[1]
    actual, expected = (load_file(f"{out}/checkpoint.safetensors") for out in (log.parent, "whole"))
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_equal(actual[name], expected[name])


def assert_goes_on(stored, folder, steps):
    before, after = rows(stored), rows(folder)
    assert [{name: row[name] for name in before[0]} for row in after[: len(before)]] == before
    assert after[-1]["steps"] == steps
    assert after[-1].get("gradient_norm") != "nan"


@pytest.mark.parametrize(
    ("stored", "agent"),
    [
        (VERSION_1, "ppo"),
        *(pytest.param(x, "sac", marks=pytest.mark.slow) for x in (VERSION_1, VERSION_2)),
    ],
)
def test_a_stored_run_opens_whole(stored, agent, capsys, compiles_once):
    folder = shutil.copytree(stored / agent, "run")
    summary, before = json.loads(Path(folder, "summary.json").read_text()), contents(folder)
    assert main(["eval", folder]) == 0
    assert_close(float(capsys.readouterr().out.split()[1]), summary["eval_return"], 0.02)
    assert contents(folder) == before
    longer = str(2 * summary["steps"])
    assert main([*RUNS[agent][:3], "--out", folder, "--resume", "--steps", longer]) == 0
    assert_goes_on(stored / agent, folder, longer)
    config = json.loads(Path(folder, "summary.json").read_text())["config"]
    assert config.items() >= (summary["config"] | {"total_steps": int(longer)}).items()
    assert not config["normalize_obs"]
    assert not config["normalize_rewards"]
    if agent == "sac":
        # The targets have hardly moved, but version 1 had weights for a torque in [-2, 2].
        old, new = (load_file(f"{x}/checkpoint.safetensors") for x in (stored / agent, folder))
        name, radius = "state/target_critics/0/0/weights", 2 if stored is VERSION_1 else 1
        assert_close(new[name], old[name] * [[1], [1], [1], [radius]], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [VERSION_2, VERSION_3])
def test_a_stored_run_with_every_option_opens_whole(stored, compiles_once):
    folder = shutil.copytree(stored / "every_option", Path("run"))
    summary = json.loads((folder / "summary.json").read_text())
    actual = ps.agents.evaluate(folder, env="tests.cli.own:Camera")
    assert_close(actual["eval_returns"], summary["eval_returns"], 1e-3)
    again = [*EVERY_OPTION[:3], *EVERY_OPTION[-2:], "--steps", "96"]
    assert main([*again, "--out", "run", "--resume"]) == 0
    assert_goes_on(stored / "every_option", folder, "96")


@pytest.mark.slow
def test_a_stored_run_of_ones_own_agent_opens_whole(compiles_once):
    stored, folder = VERSION_3 / "own_agent", shutil.copytree(VERSION_3 / "own_agent", "run")
    actual = ps.agents.evaluate(folder, agent=OWN_AGENT[1], best=True)["eval_returns"]
    curves = np.reshape([float(row["eval_return"]) for row in rows(folder, "eval.csv")], (-1, 2))
    assert_close(actual, curves.max(0), 0.02)
    assert main([*OWN_AGENT, "--out", folder, "--resume"]) == 0
    assert_goes_on(stored, folder, "192")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "agent", "code"),
    [(VERSION_3, "sac", {"head": own.undeclared}), (VERSION_4, "ppo", {})],
    ids=["version3", "version4"],
)
def test_a_stored_run_on_frames_and_integers_opens_whole(stored, agent, code):
    """Version 3 has what a new run may not: raw integers, a guessed axis, a head with no traits."""
    folder, is_new = shutil.copytree(stored / "frames", Path("run")), stored is VERSION_4
    before = json.loads((folder / "summary.json").read_text())
    code = code | {"env": own.Frames()}
    assert_close(ps.agents.evaluate(folder, **code)["eval_returns"], before["eval_returns"], 1e-4)
    conv = ps.agents.networks.Conv(((2, 2, 2),), (4,))
    run = train(agent, **code, network=conv, resume=True, steps=2 * before["steps"])
    assert_goes_on(stored / "frames", folder, str(2 * before["steps"]))
    assert (
        run.summary["deterministic"] == run.summary["config"]["network"]["channels_first"] == is_new
    )
    for params in (run.state.params, ps.agents.load(folder, **code).params):
        assert (params.actor.obs_statistics["dial"] is not None) == is_new


def test_an_older_state_comes_back_without_statistics_of_its_integers():
    config = ps.agents.sac.Config(
        network=ps.agents.networks.Conv(((2, 2, 2),), (4,), "relu", False)
    )
    state = jax.eval_shape(lambda: ps.agents.sac.init(jax.random.key(0), own.Frames(), config))
    like, path = {"state": {"params": state.params}}, VERSION_3 / "frames/checkpoint.safetensors"
    statistics = ps.agents.checkpoint.load(path, like, partial=True)["state"][
        "params"
    ].actor.obs_statistics
    assert state.params.actor.obs_statistics["dial"] is not None
    assert (statistics["dial"], statistics["frames"].count) == (None, 24)


def test_an_eval_csv_that_an_older_release_left_does_not_lock_its_folder():
    folder = shutil.copytree(VERSION_1 / "ppo", Path("run"))
    shutil.copy(VERSION_3 / "own_agent/eval.csv", folder)
    ppo, options = ps.agents.ppo, {"resume": True, "eval_every": 32}
    assert first_config(ppo, train, ppo, "CartPole-v1", **options).from_checkpoint
    (folder / "eval.csv").write_text("steps,mine")
    with raises(ps.agents.RunError, "holds a eval.csv"):
        train(ppo, "CartPole-v1", **options)


def test_such_an_eval_csv_goes_with_the_run_that_is_replaced(compiles_once):
    folder = shutil.copytree(VERSION_1 / "ppo", Path("run"))
    shutil.copy(VERSION_3 / "own_agent/eval.csv", folder)
    train(overwrite=True)
    assert not (folder / "eval.csv").exists()


@pytest.mark.slow
def test_a_diverged_run_stops_and_keeps_its_last_good_state(capsys):
    folder = Path("runs/ppo-CartPole-v1-seed0")
    once = ["--set", "epochs=1", "--set", "minibatches=1", "--set", "learning_rate=1e30"]
    # These change nothing here, and would take a compilation of their own to try elsewhere.
    unusual = ["--set", "max_grad_norm=1e10", "--set", "clip=inf", "--deterministic"]
    assert main([*RUNS["ppo"], *once, *unusual]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "value_loss turned non-finite in the update that ended at step 64, for seed 0" in message
    assert "the checkpoint holds step 32" in message
    saved = load_file(folder / "checkpoint.safetensors")
    assert saved["state/updates"] == 1
    assert all(np.isfinite(x).all() for name, x in saved.items() if name.startswith("state"))
    assert not (folder / "summary.json").exists()


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        (["--seed", "9"], "has seed 0, and cannot go on with 9"),
        (["--set", "gamma=0.5"], "has gamma 0.99"),
        (["--steps", "1"], "beyond --steps"),
    ],
)
def test_a_run_goes_on_only_as_it_began(flags, fragment, capsys):
    before = contents(shutil.copytree(VERSION_1 / "ppo", "runs/ppo-CartPole-v1-seed0-2"))
    out = ["--out", "runs/ppo-CartPole-v1-seed0-2"] if "--seed" in flags else []
    assert main([*RUNS["ppo"][:3], "--resume", *flags, *out]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert fragment in line
    assert contents("runs/ppo-CartPole-v1-seed0-2") == before


def test_a_run_goes_on_only_in_its_own_environment(capsys):
    shutil.copytree(VERSION_1 / "ppo", "run")
    assert main(["train", "ppo", "Pendulum-v1", "--out", "run", "--resume"]) == 1
    assert "the checkpoint is of ppo on CartPole-v1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [["eval", "run"], *([*RUNS["ppo"], x, "--out", "run"] for x in ("--resume", "--overwrite"))],
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_broken_run_is_left_as_it_is(command, is_deleted, capsys):
    path = Path(shutil.copytree(VERSION_1 / "ppo", "run"), "checkpoint.safetensors")
    path.write_bytes(path.read_bytes()[:-10])
    if is_deleted:
        path.unlink()
    before = contents("run")
    assert main(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "checkpoint.safetensors" in line
    assert is_deleted or "cut off" in line
    assert contents("run") == before


class Moments:
    """Copies of a run's folder, as a kill would leave it after each change to a file's name."""

    def __init__(self, monkeypatch):
        self.copies, self.is_copying, self.last = [], False, None
        for module, name in ((os, "replace"), (os, "unlink"), (os, "mkdir"), (io, "open")):
            monkeypatch.setattr(module, name, self.followed(getattr(module, name)))

    def followed(self, function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            if not self.is_copying:
                self.is_copying = True
                self.copy()
                self.is_copying = False
            return result

        return call

    def copy(self):
        files = {path: path.stat().st_ino for path in Path("run").rglob("*")}
        if files and files != self.last:
            self.copies.append(shutil.copytree("run", f"killed-{len(self.copies)}"))
        self.last = files


@pytest.mark.parametrize("start", ["afresh", "resume", "overwrite"])
def test_a_run_resumes_after_a_kill_at_each_of_its_files(start, compiles_once, monkeypatch):
    def draw(folder, record):
        with replacing(folder / "curve.png") as partial:
            partial.write_bytes(b"curve")

    monkeypatch.setattr(_reports, "write_curve", draw)
    monkeypatch.setattr(_probes, "probe_all", lambda *_: {})  # They take most of a run's time.
    options = {"steps": 40, "eval_every": 10, "tensorboard": True, "checkpoint_seconds": 0}
    if start != "afresh":
        train(**options if start == "overwrite" else {"steps": 20})
    with monkeypatch.context() as patch:
        moments = Moments(patch)
        train(**options, resume=start == "resume", overwrite=start == "overwrite")
    names = {path.name for folder in moments.copies for path in Path(folder).rglob("*")}
    assert names > {"checkpoint.safetensors", "metrics.csv", "eval.csv", "summary.json"}
    assert len(moments.copies) > 15
    whole = contents("run")
    for folder in moments.copies:
        # It needs no option again, once it has a checkpoint.
        train(out=shutil.copytree(folder, f"{folder}-bare"), resume=True)
        train(out=folder, resume=True, **options)
        assert contents(folder).keys() == whole.keys()
        assert all(contents(folder)[name] == whole[name] for name in ("metrics.csv", "eval.csv"))
        assert scalars(f"{folder}/tensorboard", "loss") == [(10 * n, n) for n in range(1, 5)]


def test_a_resumed_run_keeps_its_options_unless_others_are_given(compiles_once):
    def options(*flags):
        assert main([*COUNTING, "--resume", *flags]) == 0
        summary = json.loads(contents("run")["summary.json"])
        return [summary[x] for x in ("deterministic", "tensorboard", "cache", "checkpoint_seconds")]

    flags = ["--deterministic", "--tensorboard", "--no-cache", "--checkpoint-seconds", "0"]
    assert options("--steps", "20", *flags) == options("--steps", "30") == [True, True, False, 0]
    assert len(scalars("run/tensorboard", "loss")) == 3
    flags = ["--no-deterministic", "--no-tensorboard", "--cache", "--checkpoint-seconds", "5"]
    assert options("--steps", "40", *flags) == options() == [False, False, True, 5]
    assert len(scalars("run/tensorboard", "loss")) == 3


def test_an_older_run_tells_its_devices_in_its_summary_and_a_smaller_host_is_told(capsys):
    path = Path(shutil.copytree(VERSION_1 / "ppo", "run"), "summary.json")
    path.write_text(json.dumps({"devices": 64, "deterministic": False}))
    assert main([*RUNS["ppo"][:3], "--out", "run", "--resume"]) == 1
    assert "the run is for 64 devices, but JAX has 1; pass --devices" in capsys.readouterr().err
