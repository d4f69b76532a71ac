"""The `policysample` command."""

import importlib
import sys
from collections.abc import Sequence

from policysample.cli._flags import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        options = parse(argv)
        # Imported late, so that `--help` and flag errors need no extra.
        importlib.import_module("policysample.cli._train").train(options)
    except ModuleNotFoundError as error:
        return _fail(f"{error.name} is missing; run: pip install 'policysample[train]'")
    except OSError as error:
        return _fail(f"{error.filename!r}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return _fail("interrupted; metrics.csv holds the updates that had finished", status=130)
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(f"policysample: {message}", file=sys.stderr)
    return status
