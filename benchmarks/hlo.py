"""Read the text of a GPU's optimised HLO: count its work, and rewrite it for any backend."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})?")
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Cost(NamedTuple):
    """`launches` counts kernels and library calls, and a loop's body once for each known trip.

    The host waits at each conditional and each loop of unknown length, to read a predicate.
    `moved_bytes` is what all launches read and write. One that gathers counts only its output.
    """

    launches: int
    temporary_bytes: int
    host_waits: int
    moved_bytes: int


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str

    def callee(self, attribute: str) -> str:
        return re.findall(rf"\b{attribute}=(%[\w.-]+)", self.attributes)[0]


def _instructions(body: str) -> Iterator[_Instruction]:
    found = map(_INSTRUCTION.match, body.splitlines())
    return (_Instruction(*match.groups("")) for match in found if match)


def cost(text: str, temporary_bytes: int) -> Cost:
    """Count a module's launches, waits and bytes. A conditional costs as its dearest branch."""
    bodies = {entry or name: body for entry, name, body in _COMPUTATION.findall(text)}

    def count(computation: str) -> np.ndarray:
        total, sizes = np.zeros(3, int), {}
        for op in _instructions(bodies[computation]):
            sizes[op.name] = _bytes(op.shape)
            if op.opcode == "while":
                trips = re.findall(r"known_trip_count\W+n\W+(\d+)", op.attributes)
                body = count(op.callee("body"))
                total += body * int(trips[0]) if trips else np.add(body, (0, 1, 0))
            elif op.opcode == "conditional":
                branches = [
                    name for name in re.findall(r"%[\w.-]+", op.attributes) if name in bodies
                ]
                total += np.add(np.max([count(name) for name in branches], 0), (0, 1, 0))
            elif op.opcode == "call":
                total += count(op.callee("to_apply"))
            elif op.opcode not in _NO_LAUNCH and not op.opcode.endswith("-done"):
                inside = bodies[op.callee("calls")] if op.opcode == "fusion" else f" {op.opcode}("
                gathers = re.search(r" (gather|dynamic-slice)\(", inside)
                read = set() if gathers else {*re.findall(r"%[\w.-]+", op.operands)}
                total += (1, 0, sum(sizes[name] for name in (op.name, *read)))
        return total

    launches, host_waits, moved_bytes = count("ENTRY ").tolist()
    return Cost(launches, temporary_bytes, host_waits, moved_bytes)


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return (
        sum([*_numbers(kind), 8][0] * math.prod(_numbers(sizes)) for kind, sizes, _ in arrays) // 8
    )


def portable(text: str, hlo_of: Callable[..., str]) -> str:
    """The module without layouts, fusions or CUDA's libraries, and otherwise as it was.

    `hlo_of(f, *types)` gives the HLO that stands in for a library call.
    """
    arrays: dict[str, str] = {}
    stand_ins: list[str] = []
    lines = []
    for line in text.splitlines():
        if not (match := _INSTRUCTION.match(line)):
            lines.append(_without_layouts(line))
            continue
        op = _Instruction(*match.groups(""))
        arrays[op.name], start = op.shape, line[: match.start(2)]
        if op.opcode == "bitcast":
            *steps, last = _bitcast(op, arrays[op.operands])
            lines += [*steps, start + last]
        elif op.opcode == "custom-call":
            types = [_types(arrays[name])[0] for name in re.findall(r"%[\w.-]+", op.operands)]
            prefix = f"%library{len(stand_ins)}."
            stand_in = hlo_of(functools.partial(_library_call, op), *types).replace("%", prefix)
            computations = _COMPUTATION.finditer(stand_in)
            stand_ins += [found[0].removeprefix("ENTRY ") for found in computations]
            entry = re.findall(r"^ENTRY (%[\w.-]+)", stand_in, re.MULTILINE)[0]
            lines.append(
                _without_layouts(f"{start}{op.shape} call({op.operands}), to_apply={entry}")
            )
        else:
            line = re.sub(
                r", (backend_config|frontend_attributes|control-predecessors)=.*", "", line
            )
            line = re.sub(r" fusion(\(.*\)), kind=\w+, calls=", r" call\1, to_apply=", line)
            lines.append(_without_layouts(line))
    first = next(i for i, line in enumerate(lines) if line.startswith(("%", "ENTRY ")))
    return "\n".join(["HloModule portable", *stand_ins, *lines[first:]])


def _without_layouts(line: str) -> str:
    return re.sub(r"\]\{[\d,]*(:[^}]*)?\}", "]", line)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _listed(numbers: Sequence[int] | np.ndarray) -> str:
    return ",".join(map(str, numbers))


def _types(shape: str) -> list[jax.ShapeDtypeStruct]:
    kinds = {"f": "float", "s": "int", "u": "uint", "bf": "bfloat"}
    return [
        jax.ShapeDtypeStruct(_numbers(sizes), re.sub(r"\D+", lambda kind: kinds[kind[0]], dtype))
        for dtype, sizes, _ in _ARRAY.findall(shape)
    ]


def _bitcast(op: _Instruction, operand: str) -> list[str]:
    """A transposition into memory order, a reshape, a change of dtype and a transposition back."""

    def in_memory(shape: str) -> tuple[str, str, list[int]]:
        dtype, sizes, layout = _ARRAY.findall(shape)[0]
        order = _numbers(layout)[::-1]
        return dtype, _listed([_numbers(sizes)[axis] for axis in order]), order

    (old, before, old_order), (new, after, order) = in_memory(operand), in_memory(op.shape)
    x, cast = op.name, "copy" if old == new else "bitcast-convert"
    back = _listed(np.argsort(order))
    return [
        f"{x}.a = {old}[{before}] transpose({op.operands}), dimensions={{{_listed(old_order)}}}",
        f"{x}.b = {old}[{after}] reshape({x}.a)",
        f"{x}.c = {new}[{after}] {cast}({x}.b)",
        f"{_without_layouts(op.shape)} transpose({x}.c), dimensions={{{back}}}",
    ]


def _library_call(op: _Instruction, x: jax.Array, *others: jax.Array) -> Any:
    """What a call to cuSOLVER, cuBLAS or XLA's top-k returns, with zeros for its workspace."""
    target, types = re.findall(r'custom_call_target="(.*?)"', op.attributes)[0], _types(op.shape)
    results: Sequence[jax.Array]
    if target == "cusolver_syevd_ffi":
        results = lax.linalg.eigh(x, symmetrize_input=False)
    elif target == "cusolver_potrf_ffi":
        lower = lax.linalg.cholesky(x, symmetrize_input=False)
        results = lower, jnp.isnan(lower).any((-2, -1)).astype(jnp.int32)
    elif target == "__cublas$triangularSolve":
        options = {name: f'"{name}":true' in op.attributes for name in ("left_side", "lower")}
        transpose = "NO_TRANSPOSE" not in op.attributes
        results = [lax.linalg.triangular_solve(x, *others, transpose_a=transpose, **options)]
    elif target == "__gpu$TopK":
        results = lax.top_k(x, types[0].shape[-1])
    else:
        raise NotImplementedError(f"nothing stands in for the library call {target}")
    workspace = (jnp.zeros(x.shape, x.dtype) for x in types[len(results) :])
    return tuple(itertools.chain(results, workspace))
