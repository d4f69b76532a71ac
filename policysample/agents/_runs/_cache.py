"""Keep a run's programs in JAX's persistent cache, so that the next run need not compile them."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_MOST_BYTES, _LEAST_SECONDS = 2**28, 0.1
# JAX's settings are the whole process's, so runs in several threads take turns.
_turn = threading.Lock()


@contextlib.contextmanager
def kept(wanted: bool) -> Iterator[None]:
    """Compile into the user's cache folder, unless JAX has a cache already. Restore JAX after."""
    import platformdirs

    with _turn, contextlib.ExitStack() as stack:
        if wanted and not jax.config.jax_compilation_cache_dir:
            with contextlib.suppress(OSError):
                folder = platformdirs.user_cache_path("policysample")
                folder.mkdir(0o700, parents=True, exist_ok=True)  # What it holds gets executed.
                stack.enter_context(_cache_in(folder))
        yield


@contextlib.contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": _MOST_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _LEAST_SECONDS,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        _configure(settings)
        # JAX compiles afresh after any fault of the cache, and warns of it.
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".*(compilation cache|maximum cache size)")
            yield
    finally:
        _configure(before)
    for warning in caught:
        if "Error reading persistent compilation cache" in str(warning.message):
            with contextlib.suppress(OSError):  # JAX would never replace a damaged entry.
                for entry in (*folder.glob("*-cache"), *folder.glob("*-atime")):
                    entry.unlink()
        elif "cache" not in str(warning.message):
            warnings.warn(warning.message, stacklevel=1)


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings only once.
