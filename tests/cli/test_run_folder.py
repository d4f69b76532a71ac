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

import numpy as np
import pytest

from policysample.agents._runs import _folder, _plan, _programs, _progress, _train
from policysample.cli import main
from tests.cli.runs import SHORT, VERSION_1, contents, rows
from tests.support import raises

pytestmark = pytest.mark.usefixtures("compiles_once")
DEFAULT = Path("runs/ppo-CartPole-v1-seed0")
FILES = {"checkpoint.safetensors", "metrics.csv", "curve.png", "summary.json"}


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing takes longer than all the rest of a tiny run."""
    monkeypatch.setattr(_folder, "write_curve", lambda *_: None)


def before_call(monkeypatch, module, name, action, number=1):
    """Have `action` run just before one call of a function."""
    function, calls = getattr(module, name), itertools.count(1)

    def patched(*args):
        if next(calls) == number:
            action()
        return function(*args)

    monkeypatch.setattr(module, name, patched)


def saved_updates(folder):
    return _progress.describe(Path(folder, "checkpoint.safetensors"))[1]


def fail():
    raise OSError("no space left")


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
    assert main([*SHORT, "--out", out]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert fragment in line
    assert contents("old") == {"summary.json": b"mine"}


def test_default_folders_are_numbered():
    with (
        _folder.locked(None, "run", resume=False) as first,
        _folder.locked(None, "run", resume=False) as second,
        _folder.locked(None, "run", resume=False) as third,
    ):
        assert [first.name, second.name, third.name] == ["run", "run-2", "run-3"]


@pytest.mark.parametrize("stage", [(_programs, "compile_all"), (_train, "_advance")])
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
    Path("run/checkpoint.safetensors.0a1b2c3d.partial").touch()
    hold = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); input('.')"
    command = [sys.executable, "-c", hold, f"run/{_folder._LOCK}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"."
        assert main([*SHORT, "--out", "run"]) == 1
        process.kill()
    assert main([*SHORT, "--out", "run"]) == 0
    assert contents("run").keys() == FILES
    assert contents("run")["curve.png"].startswith(b"\x89PNG")


def test_overwrite_removes_a_runs_files_and_no_others():
    for name in (*FILES, "notes.txt"):
        Path(name).touch()
    _folder.start(Path(), lambda path: path.write_text("new"))
    assert contents(".") == {"notes.txt": b"", "checkpoint.safetensors": b"new"}


def test_a_run_that_cannot_start_overwrites_nothing(capsys):
    Path("summary.json").write_text("mine")
    assert main([*SHORT, "--set", "hidden_sizes=99999,99999", "--out", ".", "--overwrite"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert Path("summary.json").read_text() == "mine"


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
def test_a_failed_write_leaves_the_file_as_it_was(name, monkeypatch):
    Path(name).write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: fail())
    experiment = _plan.plan("ppo", {"env": "CartPole-v1"}, None)
    writers = {
        "summary.json": lambda: _folder.write_summary(Path(), {}),
        "curve.png": lambda: _folder.write_curve(Path(), experiment, *np.ones((2, 3))),
        "metrics.csv": lambda: _folder.metrics_writer(Path(), [], [{}], []).__enter__(),
    }
    with raises(OSError, "no space left"):
        writers[name]()
    assert contents(".") == {name: b"old"}


def send(*numbers):
    def action():
        for number in numbers:
            assert callable(signal.getsignal(number))  # Or it would end the tests.
            signal.raise_signal(number)

    return action


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_and_a_second_does_not_spoil_that(number, monkeypatch, no_curve):
    previous = signal.signal(number, signal.default_int_handler)  # The tests may run under nohup.
    before_call(monkeypatch, _programs, "require_finite", send(number), 5)
    before_call(monkeypatch, _progress, "save", send(number, signal.SIGTERM), 2)
    assert main([*SHORT, "--out", "run"]) == 128 + number
    assert signal.signal(number, previous) is signal.default_int_handler
    assert len(rows("run")) == saved_updates("run") == 5
    assert main([*SHORT, "--out", "run", "--resume"]) == main([*SHORT, "--out", "whole"]) == 0
    assert json.loads(contents("run")["summary.json"])["resumed_at_step"] == 5 * 32
    assert rows("run") == rows("whole")


def test_a_signal_does_not_wait_for_the_compiler_and_replaces_nothing(monkeypatch):
    before = contents(shutil.copytree(VERSION_1 / "sac", "run"))
    monkeypatch.setattr(_programs, "compile_all", lambda *_: (send(signal.SIGTERM)(), fail()))
    assert main([*SHORT, "--out", "run", "--overwrite"]) == 143
    assert contents("run") == before


def test_a_run_under_nohup_outlives_its_terminal(monkeypatch, no_curve):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before_call(monkeypatch, _train, "_advance", lambda: signal.raise_signal(signal.SIGHUP))
    status = main(SHORT)
    signal.signal(signal.SIGHUP, previous)
    assert status == 0


def test_the_command_runs_in_any_thread(no_curve):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(main, SHORT).result() == 0
