"""What a run compiles, where it keeps that, and what it prints as it goes."""

import contextlib
import os
import types
from pathlib import Path

import filelock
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
    actual = []
    listener = lambda event, **_: actual.extend([event] * event.endswith("/cache_hits"))  # noqa: E731
    jax.monitoring.register_event_listener(listener)
    yield actual
    jax.monitoring.unregister_event_listener(listener)


def compile_in_the_cache(n=2):
    with _cache.kept(True), hits() as actual:
        assert int(jax.jit(lambda x: x * n)(3)) == 3 * n
    return len(actual)


def test_a_second_run_reads_its_programs_and_jax_is_left_as_it_was(folder):
    settings = dict(jax.config.values)
    first = train()
    assert dict(jax.config.values) == settings
    assert folder.stat().st_mode & 0o077 == 0
    with hits() as actual:
        second = train(seed=1)
    assert len(actual) >= 3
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


def test_only_the_damaged_entry_goes(folder):
    compile_in_the_cache(2)
    (entry,) = folder.glob("*-cache")
    compile_in_the_cache(3)
    entry.write_bytes(b"damaged")
    assert [compile_in_the_cache(n) for n in (2, 3, 2, 2)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "expose",
    [
        lambda folder, patch: folder.chmod(0o770),
        lambda folder, patch: folder.chmod(0o1703),
        lambda folder, patch: folder.parent.chmod(0o777),
        lambda folder, patch: (folder.chmod(0o755), next(folder.glob("*-cache")).chmod(0o666)),
        lambda folder, patch: patch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1),
    ],
    ids=["group", "anyone", "parent", "entry", "owner"],
)
def test_no_program_is_read_from_where_others_can_write(expose, folder, monkeypatch, capsys):
    assert [compile_in_the_cache() for _ in range(2)] == [0, 1]
    expose(folder, monkeypatch)
    assert compile_in_the_cache() == 0
    assert f"others can write to {folder}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "place", [lambda name: Path("~/.cache", name), lambda _: Path("~?").expanduser()]
)
def test_a_user_with_no_home_has_no_cache(place, folder, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", place)
    assert compile_in_the_cache() == 0
    assert not any(Path().iterdir())


@pytest.mark.parametrize("is_taken_later", [False, True])
def test_a_cache_whose_lock_is_held_keeps_its_entries(is_taken_later, folder, monkeypatch):
    compile_in_the_cache()
    acquire = filelock.FileLock.acquire
    monkeypatch.setattr(filelock.FileLock, "acquire", lambda lock, **_: acquire(lock, timeout=0))
    if is_taken_later:
        monkeypatch.setattr(_cache, "_usable_folder", lambda: folder)
    with filelock.FileLock(folder / ".lockfile"):
        with _cache.kept(True):
            assert bool(jax.config.jax_compilation_cache_dir) == is_taken_later
        assert compile_in_the_cache() == 0
    assert compile_in_the_cache() == 1


def test_xlas_own_caches_are_off_in_ours_and_in_any_deterministic_run(folder):
    def inside(*arguments):
        with _cache.kept(*arguments):
            return jax.config.jax_persistent_cache_enable_xla_caches

    default = jax.config.jax_persistent_cache_enable_xla_caches
    assert inside(True) == "none" != default
    jax.config.update("jax_compilation_cache_dir", "theirs")
    assert (inside(True, True), inside(True, False)) == ("none", default)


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
