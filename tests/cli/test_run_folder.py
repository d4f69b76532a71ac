"""No run is lost to another run, a failed write or a signal."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from policysample.agents import checkpoint
from policysample.agents._runs import _reports, _train
from policysample.agents._runs._folder import Record, Table
from policysample.agents._runs._programs import Programs
from policysample.cli import main
from tests.cli.runs import SHORT, VERSION_1, contents, rows

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("compiles_once")]
DEFAULT = Path("runs/ppo-CartPole-v1-seed0")
FILES = {"checkpoint.safetensors", "metrics.csv", "curve.png", "summary.json"}


def before_call(monkeypatch, module, name, action, number=1):
    """Have `action` run just before one call of a function."""
    function, calls = getattr(module, name), itertools.count(1)

    def patched(*args):
        if next(calls) == number:
            action()
        return function(*args)

    monkeypatch.setattr(module, name, patched)


def saved_updates(folder):
    return checkpoint.metadata(Path(folder, "checkpoint.safetensors"))["updates"]


def fail():
    raise OSError("no space left")


@pytest.mark.parametrize(
    ("out", "fragment"),
    [
        ("old", "holds a summary.json that no checkpoint.safetensors there accounts for"),
        ("old/summary.json", "is a file"),
        ("old/summary.json/x", "is a file"),
    ],
)
def test_an_earlier_run_is_kept(out, fragment, capsys):
    Path("old").mkdir()
    Path("old/summary.json").write_text("mine")
    assert main([*SHORT, "--out", out]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert fragment in line
    assert contents("old") == {"summary.json": b"mine"}


def test_default_folders_are_numbered(no_curve):
    assert [main(SHORT) for _ in range(3)] == [0, 0, 0]
    assert sorted(Path("runs").iterdir()) == [Path(f"{DEFAULT}{x}") for x in ("", "-2", "-3")]


@pytest.mark.parametrize("stage", [(_train, "_prepare"), (_reports, "following")])
@pytest.mark.parametrize("flags", [[], ["--resume"], ["--out", str(DEFAULT)]])
def test_a_second_run_in_one_folder_is_refused(flags, stage, capsys, monkeypatch, no_curve):
    def start_others():
        out = ["--out", str(DEFAULT.absolute())]
        for others in (out, [*out, "--overwrite"], [*out, "--resume"], ["--resume"]):
            assert main([*SHORT, *others]) == 1
            assert "is in use by another run" in capsys.readouterr().err

    before_call(monkeypatch, *stage, start_others)
    assert main([*SHORT, *flags]) == 0
    assert list(Path("runs").iterdir()) == [DEFAULT]
    assert len(rows(DEFAULT)) == saved_updates(DEFAULT) == 6


def test_a_killed_run_leaves_no_lock_and_no_litter():
    Path("run").mkdir()
    mine = {"metrics.csv.old.partial", "notes.0a1b2c3d.partial", "eval.csv"}
    for name in ("checkpoint.safetensors.0a1b2c3d.partial.0a1b2c3d.partial", *mine):
        Path("run", name).touch()
    hold = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); input('.')"
    command = [sys.executable, "-c", hold, "run/.policysample.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"."
        assert main([*SHORT, "--out", "run"]) == 1
        process.kill()
    assert main([*SHORT, "--out", "run"]) == 0
    assert contents("run").keys() == FILES | mine
    assert contents("run")["curve.png"].startswith(b"\x89PNG")


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize("name", [*sorted(FILES), "eval.csv"])
def test_a_file_that_no_run_wrote_is_never_replaced(name, flag, capsys):
    if name == "eval.csv":
        shutil.copytree(VERSION_1 / "ppo", ".", dirs_exist_ok=True)
    Path(name).write_text("mine")
    before = contents(".")
    assert main([*SHORT, "--eval-every", "64", "--out", ".", flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert contents(".") == before


def test_a_run_is_replaced_only_when_that_is_asked_for(capsys, no_curve):
    Path(shutil.copytree(VERSION_1 / "sac", "run"), "eval.csv").write_text("mine")
    assert main([*SHORT, "--out", "run"]) == 1
    assert "already holds a run; pass --resume or --overwrite" in capsys.readouterr().err
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 0
    assert contents("run")["eval.csv"] == b"mine"
    assert saved_updates("run") == 6


def out_of_memory(*_, **__):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("compile", out_of_memory),
        ("step", out_of_memory),
        ("step", lambda _, state, done: (state, {}, {0: "a parameter"})),
    ],
)
def test_overwrite_waits_for_one_finite_update(name, fault, capsys, monkeypatch):
    before = contents(shutil.copytree(VERSION_1 / "sac", "run"))
    monkeypatch.setattr(Programs, name, fault)
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert contents("run") == before


def test_overwrite_keeps_the_old_run_if_the_first_write_fails(monkeypatch):
    before = contents(shutil.copytree(VERSION_1 / "sac", "run"))
    before_call(monkeypatch, os, "fsync", fail)
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 1
    assert contents("run") == before


def test_no_moment_of_an_overwrite_mixes_two_runs_or_shows_half_a_file(monkeypatch):
    old, moments = contents(shutil.copytree(VERSION_1 / "sac", "run")), []

    def look(function):
        def patched(*args, **kwargs):
            moments.append({name: x for name, x in contents("run").items() if name in FILES})
            return function(*args, **kwargs)

        return patched

    for name in ("unlink", "replace", "fsync"):
        monkeypatch.setattr(os, name, look(getattr(os, name)))
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 0
    assert moments[0] == old
    for files in moments:
        assert "checkpoint.safetensors" in files
        assert len({x == old.get(name) for name, x in files.items()}) == 1


@pytest.mark.parametrize("name", ["summary.json", "curve.png", "metrics.csv"])
def test_a_failed_write_leaves_no_part_of_a_file(name, monkeypatch):
    def fsync(descriptor):
        if any(Path("run").glob(f"{name}.*")):
            fail()

    before = contents(shutil.copytree(VERSION_1 / "ppo", "run"))
    monkeypatch.setattr(os, "fsync", fsync)
    assert main([*SHORT, "--out", "run", "--resume"]) == 1
    assert contents("run").keys() <= FILES
    # The summary of the earlier end goes as the run resumes.
    assert contents("run").get(name) == (None if name == "summary.json" else before.get(name))


def send(*numbers):
    def action():
        for number in numbers:
            assert callable(signal.getsignal(number))  # Or it would end the tests.
            signal.raise_signal(number)

    return action


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_and_a_second_does_not_prevent_it(number, monkeypatch, no_curve):
    previous = signal.signal(number, signal.default_int_handler)  # The tests may run under nohup.
    before_call(monkeypatch, Table, "append", send(number), 5)
    before_call(monkeypatch, Record, "save", send(number, signal.SIGTERM), 2)
    assert main([*SHORT, "--out", "run"]) == 128 + number
    assert signal.signal(number, previous) is signal.default_int_handler
    assert len(rows("run")) == saved_updates("run") == 5
    assert main([*SHORT, "--out", "run", "--resume"]) == main([*SHORT, "--out", "whole"]) == 0
    assert json.loads(contents("run")["summary.json"])["resumed_at_step"] == 5 * 32
    assert rows("run") == rows("whole")


def test_a_signal_does_not_wait_for_the_compiler_and_replaces_nothing(monkeypatch):
    before = contents(shutil.copytree(VERSION_1 / "sac", "run"))
    monkeypatch.setattr(Programs, "compile", lambda *_, **__: (send(signal.SIGTERM)(), fail()))
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 143
    assert contents("run") == before


def test_a_run_under_nohup_outlives_its_terminal(monkeypatch, no_curve):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before_call(monkeypatch, _reports, "following", lambda: signal.raise_signal(signal.SIGHUP))
    status = main(SHORT)
    signal.signal(signal.SIGHUP, previous)
    assert status == 0


def test_the_command_runs_in_any_thread(no_curve):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(main, SHORT).result() == 0
