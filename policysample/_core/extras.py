"""Importing the packages that only an extra installs."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str | None = None) -> ModuleType:
    """The module, or an error that says how to install it. The default extra is its package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f"pip install 'policysample[{extra or module.partition('.')[0]}]'"
        raise ModuleNotFoundError(f"{error.name} is missing; run: {command}") from None
