"""Settings for every test and doctest."""

import gc
import os
from pathlib import Path

# These go through the environment so that the tests' subprocesses get them too.
# Workers, subprocesses and later runs share what any of them has compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Every core already has a worker, so splitting a compilation among threads only adds work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import jax.numpy as jnp
import pytest

import policysample as ps

# Tests run in several processes, and the first would otherwise take most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_numpy_rank_promotion", "raise")
# JAX's caches hold millions of objects, which the collector would otherwise keep walking.
gc.set_threshold(100_000)
# Part of the keys of JAX's caches, so that no other test gets an unoptimized program from them.
_UNOPTIMIZED = jax.make_user_context(False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Apply the mark `unoptimized` to a test, to its fixtures and to its subprocesses."""
    if not item.get_closest_marker("unoptimized"):
        return (yield)
    with pytest.MonkeyPatch.context() as patch, _UNOPTIMIZED(True):
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
        try:
            return (yield)
        finally:
            jax.config.update("jax_disable_most_optimizations", False)


def pytest_runtest_logfinish():
    # What outlives a test is in JAX's caches, and need never be walked again.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, ps=ps)
