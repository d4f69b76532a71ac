"""What a run compiles, where it keeps that, and what it prints as it goes."""

import contextlib
import types
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import policysample as ps
from policysample.agents._runs import _cache
from tests.cli import counting

pytestmark = pytest.mark.usefixtures("no_curve")


def train(agent=counting, **options):
    return ps.agents.train(agent, "CartPole-v1", eval_episodes=2, **options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache folder of a user who has set no cache for JAX."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr(_cache, "_LEAST_SECONDS", 0)
    theirs = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield tmp_path / "cache" / "policysample"
    jax.config.update("jax_compilation_cache_dir", theirs)
    compilation_cache.reset_cache()


@contextlib.contextmanager
def hits():
    found = []
    listener = lambda event, **_: found.extend([event] * event.endswith("/cache_hits"))  # noqa: E731
    jax.monitoring.register_event_listener(listener)
    yield found
    jax.monitoring.unregister_event_listener(listener)


def compile_in_the_cache(n=2):
    with _cache.kept(True), hits() as found:
        assert int(jax.jit(lambda x: x * n)(3)) == 3 * n
    return len(found)


def test_a_second_run_reads_its_programs_and_jax_is_left_as_it_was(folder):
    settings = dict(jax.config.values)
    first = train()
    assert dict(jax.config.values) == settings
    assert folder.stat().st_mode & 0o077 == 0
    with hits() as found:
        second = train(seed=1)
    assert len(found) >= 3
    assert (first.metrics["draw/uniform"] != second.metrics["draw/uniform"]).all()


def test_nothing_is_kept_if_that_is_turned_off_or_jax_has_its_own_cache(folder):
    with _cache.kept(False):
        assert jax.config.jax_compilation_cache_dir is None
    jax.config.update("jax_compilation_cache_dir", "theirs")
    with _cache.kept(True):
        assert jax.config.jax_compilation_cache_dir == "theirs"
    assert not folder.exists()


@pytest.mark.filterwarnings("error")
def test_a_damaged_cache_is_replaced_and_an_unusable_one_ignored(folder):
    assert [compile_in_the_cache() for _ in range(2)] == [0, 1]
    (entry,) = folder.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert [compile_in_the_cache() for _ in range(3)] == [0, 0, 1]
    (folder / ".lockfile").unlink(missing_ok=True)
    (folder / ".lockfile").mkdir()  # As for a read-only folder, JAX cannot take its lock.
    assert compile_in_the_cache() == 0
    folder.rename("moved")
    folder.touch()
    assert compile_in_the_cache() == 0


def test_the_cache_keeps_to_its_size(folder, monkeypatch):
    compile_in_the_cache()
    size = next(folder.glob("*-cache")).stat().st_size
    monkeypatch.setattr(_cache, "_MOST_BYTES", int(2.5 * size))
    assert [compile_in_the_cache(n) for n in (3, 5, 5, 2)] == [0, 0, 1, 0]
    assert len([*folder.glob("*-cache")]) == 2


def test_each_program_is_traced_once_and_a_log_gets_ten_plain_lines(capsys):
    calls = []

    def counted(name):
        return lambda *args: calls.append(name) or getattr(counting, name)(*args)

    members = {name: counted(name) for name in ("init", "step")}
    agent = types.SimpleNamespace(Config=counting.Config, act=counting.act, **members)
    train(agent, steps=300, out=Path("run"))
    assert calls == ["init", "step"]
    assert capsys.readouterr().err == "".join(f"step {n} of 300\n" for n in range(30, 301, 30))


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    train(steps=300)
    assert "100%" in capsys.readouterr().err
