"""Why a run does not start, or stops."""

import contextlib
import importlib.metadata
import sys
import traceback
from collections.abc import Iterator

import jax

from policysample.agents.checkpoint import CheckpointError

# Each suite's name, which is also its distribution's, and its module.
SUITES = {"gymnax": "gymnax", "pgx": "pgx", "brax": "brax", "playground": "mujoco_playground"}
_NOT_THE_USERS = {"policysample", "jax", "numpy", "optax", *sys.stdlib_module_names}


class RunError(Exception):
    """A run cannot start, go on or be opened as asked. The message says why."""


@contextlib.contextmanager
def bad_input() -> Iterator[None]:
    """Report a failed check of the settings as a `RunError`, with any line of the user's code."""
    try:
        yield
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        places = [
            f" (at line {line} of {module})"
            for module, line in _frames(error)
            if module.partition(".")[0] not in _NOT_THE_USERS
        ]
        raise RunError(f"{error}{places[0] if places else ''}") from error


@contextlib.contextmanager
def leaked_sweeps(is_sweep: bool) -> Iterator[None]:
    """Add a likely cause to JAX's error for a leaked tracer, in a run that traces its config."""
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        if not is_sweep:
            raise
        raise RunError(
            "a traced value was kept outside the state's arrays, as a swept one is in the "
            "optimizer of a flax TrainState; make such objects from the config where they are "
            f"used. JAX says: {error}"
        ) from error


@contextlib.contextmanager
def suite_errors(env: str) -> Iterator[None]:
    """Blame a suite of environments for an error that passed through that package's own code."""
    suite = env.partition(":")[0]
    try:
        yield
    except Exception as error:
        for module, line in _frames(error):
            if module.partition(".")[0] == SUITES.get(suite):
                theirs, jax = map(importlib.metadata.version, (suite, "jax"))
                raise RunError(
                    f"{env} fails inside {suite} {theirs} itself, with jax {jax}, and not in "
                    f"policysample: {type(error).__name__} at line {line} of {module}: {error}"
                ) from error
        raise


def _frames(error: Exception) -> list[tuple[str, int]]:
    """The module and line of each call that the error passed through, innermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame.f_globals.get("__name__", ""), line) for frame, line in frames][::-1]
