import functools
import sys

import pytest

from policysample.agents._runs import _programs

_PROGRAMS = {}


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # `module:name` adds the folder to it.


@pytest.fixture
def compiles_once(monkeypatch):
    """Runs with the same settings share their compiled programs, as no real runs can."""
    compile = _programs.compile_all

    @functools.wraps(compile)
    def cached(experiment, *options):
        key = (
            experiment.seed,
            experiment.seeds,
            experiment.env,
            experiment.config,
            str(experiment.sweep),
        )
        if key not in _PROGRAMS:
            _PROGRAMS[key] = compile(experiment, *options)
        return _PROGRAMS[key]

    monkeypatch.setattr(_programs, "compile_all", cached)
    return cached
