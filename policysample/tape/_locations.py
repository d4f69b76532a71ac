"""Where in the user's code an equation was written."""

import functools
import linecache
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import jax

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_AGENTS = f"{_PACKAGE}agents{os.sep}"
# `@public` puts frames from these files between the user's line and the function that it calls.
_WRAPPERS = {f"{_PACKAGE}_core{os.sep}{name}.py" for name in ("errors", "sharding")}
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_INSTALLED = tuple(
    f"{folder}{os.sep}" for folder in (*site.getsitepackages(), site.getusersitepackages())
)
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"
# Whose code a file is. The tape answers in terms of the highest that it finds.
_MACHINERY, _PACKAGES, _USER = range(3)


class Frame(NamedTuple):
    """A line within a function."""

    function: str
    file: str
    line: int

    def where(self, *, short: bool = False) -> str:
        """`file:line`. A notebook's cell goes by its number, as its file is a temporary one."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if cell := shell and shell.compile.format_code_name(self.file):
            return f"{cell[1]}:{self.line}"
        return f"{Path(self.file).name if short else self.file}:{self.line}"

    @property
    def source(self) -> str:
        """The line's text."""
        return linecache.getline(self.file, self.line).strip()


class Location(NamedTuple):
    """The user's frames, outermost first, and the function of ours or JAX's that they call."""

    frames: tuple[Frame, ...] = ()
    call: str | None = None
    owner: int = _MACHINERY
    is_ours: bool = False
    is_mapped: bool = False


@functools.cache
def _owner(file: str) -> int:
    if file.startswith(_JAX) or (file.startswith(_PACKAGE) and not file.startswith(_AGENTS)):
        return _MACHINERY
    if file.startswith(_INSTALLED):
        return _PACKAGES
    return _MACHINERY if file.startswith(_STANDARD) else _USER


def location_of(equation: Any, outer: Location) -> Location:
    """An equation's location, given that of the call around it, at which its traceback ends."""
    traceback = equation.source_info.traceback
    frames = [
        Frame(f.function_name, f.file_name, f.line_num)
        for f in reversed(traceback.frames if traceback else [])
        if f.file_name not in _WRAPPERS
    ]
    owners = [_owner(frame.file) for frame in frames]
    owner = max(owners, default=_MACHINERY)
    location = outer
    if owner >= max(outer.owner, _PACKAGES):
        kept = [i for i, found in enumerate(owners) if found == owner]
        called = frames[kept[-1] + 1 : kept[-1] + 2]
        ours = [frame.function for frame in called if frame.file.startswith(_PACKAGE)]
        above = outer.frames if owner == outer.owner else ()
        location = Location(
            (*above, *(frames[i] for i in kept)), ours[0] if ours else None, owner, bool(ours)
        )
    location = location._replace(
        is_mapped=outer.is_mapped or "vmap(" in str(equation.source_info.name_stack)
    )
    if location.call is None and equation.primitive.name == "jit":
        return location._replace(call=equation.params["name"].strip("_"))
    return location


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
