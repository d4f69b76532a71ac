"""The library as another commit has it."""

import functools
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def library_at(revision: str) -> Path:
    """A folder that holds that commit's `policysample`, until this process ends."""
    return Path(_exported(revision).name)


@functools.cache
def _exported(revision: str) -> "tempfile.TemporaryDirectory[str]":
    command = ["git", "archive", "--end-of-options", revision, "policysample"]
    archive, folder = subprocess.check_output(command, cwd=ROOT), tempfile.TemporaryDirectory()
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder.name, filter="data")
    return folder
