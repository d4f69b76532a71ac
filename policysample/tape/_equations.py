"""One equation of a jaxpr: where the user wrote it, and JAX's rules to run and differentiate it.

This is the tape's only use of `jax.extend`.
"""

import dataclasses
import functools
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from policysample._core.types import Array

_Flags = tuple[bool, ...]
# Calls that have no derivative rule of their own, by the parameter that holds their body.
_BODIES = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_AGENTS = f"{_PACKAGE}agents{os.sep}"
# `@public` puts frames from these files between the user's line and the function that it calls.
_WRAPPERS = {f"{_PACKAGE}_core{os.sep}{name}.py" for name in ("errors", "sharding")}
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_INSTALLED = tuple(
    f"{folder}{os.sep}" for folder in (*site.getsitepackages(), site.getusersitepackages())
)
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"
# Whose code a file is. A location keeps the frames of the highest owner in its traceback.
_MACHINERY, _PACKAGES, _USER = range(3)


def is_literal(atom: Any) -> bool:
    """Whether this input of an equation is a number and not a variable."""
    return isinstance(atom, core.Literal)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def body_of(equation: Any) -> Any:
    """The jaxpr of a call that the tape looks inside, or None."""
    return equation.params.get(_BODIES.get(equation.primitive.name))


def holds_while(jaxpr: Any) -> bool:
    """Whether it runs a `while`, other than in a function with a custom derivative."""
    return any(map(_runs_while, opened(jaxpr)[0].eqns))


def _runs_while(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    inner = {"scan": [params.get("jaxpr")], "cond": params.get("branches")}
    bodies = inner.get(name) or [body_of(equation)]
    return name == "while" or any(holds_while(body) for body in bodies if body is not None)


def name_of(equation: Any) -> str:
    """The primitive's name, or that of a function with a custom rule."""
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return str(opened(equation.params["call_jaxpr"])[0].debug_info.func_name).strip("_")
    return str(equation.primitive.name)


def is_float(x: Any) -> bool:
    """Whether it can carry a gradient."""
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


class Rule:
    """An equation as functions of arrays. Equal equations share one, and so its compiled code."""

    def __init__(self, equation: Any) -> None:
        self.equation = equation
        self.is_control_flow = equation.primitive.name in ("scan", "while", "cond")
        self.holds_while = _runs_while(equation)
        # With x64 off, a program may still hold 64-bit values, from a local `jax.enable_x64`.
        dtypes = {str(atom.aval.dtype) for atom in (*equation.invars, *equation.outvars)}
        self._is_wide = not dtypes.isdisjoint(("int64", "uint64", "float64", "complex128"))
        self.run = self.in_its_precision(jax.jit(self._run))
        self.vjp = self.in_its_precision(jax.jit(self._vjp, static_argnums=0))
        self.active_outputs = functools.cache(self.in_its_precision(self._active_outputs))
        self.is_reversible = functools.cache(self.in_its_precision(self._is_reversible))
        self.add = self.in_its_precision(jnp.add)

    def in_its_precision(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """`f`, with x64 on if the equation has 64-bit values."""

        def wide(*args: Any) -> Any:
            with jax.enable_x64():
                return f(*args)

        return wide if self._is_wide else f

    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        return _types(self.equation.invars)

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        ins = [core.Var(atom.aval) for atom in self.equation.invars]
        outs = [core.Var(atom.aval) for atom in self.equation.outvars]
        alone = self.equation.replace(invars=ins, outvars=outs)
        about = core.DebugInfo("tape", name_of(alone), None, None)
        jaxpr = core.Jaxpr([], ins, outs, [alone], alone.effects, about)
        return jax.core.eval_jaxpr(jaxpr, [], *inputs)

    def _run_with(self, active: _Flags, inputs: Sequence[Array], varied: dict[int, Array]) -> Any:
        return self._run([varied[i] if active[i] else x for i, x in enumerate(inputs)])

    def _active_outputs(self, active: _Flags) -> _Flags:
        """The outputs for which JAX would carry a tangent, if these inputs had one."""
        seen: set[int] = set()

        def linearize(inputs: list[Array]) -> None:
            def watched(varied: dict[int, Array]) -> list[Array]:
                outputs = enumerate(self._run_with(active, inputs, varied))
                return [_tangent_spy(seen, i)(y) for i, y in outputs if is_float(y)]

            jax.vjp(watched, {i: x for i, x in enumerate(inputs) if active[i]})

        if any(active):
            jax.eval_shape(linearize, self.input_types())
        return tuple(i in seen for i in range(len(self.equation.outvars)))

    def _is_reversible(self, active: _Flags, sensitive: _Flags) -> bool:
        """Whether JAX has a VJP from these outputs to these inputs, as it has not for a `while`."""
        if not self.holds_while:
            return True
        pairs = zip(_types(self.equation.outvars), sensitive, strict=True)
        sensitivities = [y if is_sensitive else None for y, is_sensitive in pairs]
        try:
            jax.eval_shape(functools.partial(self._vjp, active), self.input_types(), sensitivities)
        except ValueError:  # If the cause is another, it is raised again within the body.
            return False
        return True

    def _vjp(
        self, active: _Flags, inputs: Sequence[Array], sensitivities: Sequence[Array | None]
    ) -> list[Array | None]:
        """Each input's cotangent, given the outputs' sensitivities.

        None is JAX's symbolic zero. An array of zeros would turn an infinite derivative into NaN.
        """
        seen: set[int] = set()

        def watched(varied: dict[int, Array]) -> list[Array]:
            spied = {i: _cotangent_spy(seen, i)(x) for i, x in varied.items()}
            outputs = zip(self._run_with(active, inputs, spied), sensitivities, strict=True)
            return [y for y, sensitivity in outputs if sensitivity is not None]

        _, backward = jax.vjp(watched, {i: x for i, x in enumerate(inputs) if active[i]})
        (cotangents,) = backward([part for part in sensitivities if part is not None])
        return [cotangents[i] if i in seen else None for i in range(len(inputs))]


def _types(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def _hashable(param: Any) -> Any:
    """Some custom rules cannot be hashed. Their id will do, since a `Rule` keeps them alive."""
    try:
        hash(param)
    except TypeError:
        return id(param)
    return param


@dataclasses.dataclass(frozen=True)
class _Key:
    identity: tuple[Any, ...]
    equation: Any = dataclasses.field(compare=False)


def rule_for(equation: Any) -> Rule:
    """The rule that an equal equation got, if there has been one."""
    types = tuple(atom.aval for atom in equation.invars)
    params = tuple((name, _hashable(x)) for name, x in equation.params.items())
    return _shared(_Key((equation.primitive, params, types, equation.ctx), equation))


@functools.lru_cache(maxsize=2048)
def _shared(key: _Key) -> Rule:
    return Rule(key.equation)


def _tangent_spy(seen: set[int], name: int) -> Callable[[Array], Array]:
    def rule(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
        if not isinstance(tangents[0], SymbolicZero):
            seen.add(name)
        return primals[0], tangents[0]

    spy = jax.custom_jvp(lambda x: x)
    spy.defjvp(rule, symbolic_zeros=True)
    return spy


def _cotangent_spy(seen: set[int], name: int) -> Callable[[Array], Array]:
    def backward(_: None, cotangent: Any) -> tuple[Any]:
        if isinstance(cotangent, SymbolicZero):
            return (None,)
        seen.add(name)
        return (cotangent,)

    spy = jax.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
    return spy


class Frame(NamedTuple):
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
        kept = [i for i, x in enumerate(owners) if x == owner]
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
    """With control characters spelled out, so that a name cannot send codes to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
