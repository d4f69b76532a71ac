"""The `policysample` command."""

import importlib
import sys
from collections.abc import Sequence

import jax

from policysample.agents.checkpoint import CheckpointError
from policysample.cli._errors import Refusal
from policysample.cli._flags import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        options = parse(argv)
        # Imported late, so that `--help` and flag errors need no extra.
        importlib.import_module(f"policysample.cli._{options.command}").run(options)
    except ModuleNotFoundError as error:
        advice = f"{error.name} is missing; run: pip install 'policysample[train]'"
        return _fail(advice if error.name else str(error))  # A suite names its own extra.
    except (Refusal, CheckpointError, jax.errors.JaxRuntimeError) as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{str(error.filename)!r}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return _fail("interrupted; --resume goes on from a run's checkpoint", status=130)
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(f"policysample: {' '.join(message.splitlines())}", file=sys.stderr)
    return status
