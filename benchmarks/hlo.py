"""Read optimised HLO: compare it, count a GPU's work, and rewrite that for any backend."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_NAME = re.compile(r"%[\w.-]+")
_METADATA = re.compile(r', metadata=\{(?:"(?:[^"\\]|\\.)*"|[^"}])*\}')
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})?")
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
# These touch only a part of their first operand.
_INDEXING = {"gather", "dynamic-slice", "dynamic-update-slice"}


class Launch(NamedTuple):
    """A kernel or a library call. `moved_bytes` is what it reads and writes in all its `trips`."""

    name: str
    result: str
    trips: int
    moved_bytes: int
    is_sort: bool


class Cost(NamedTuple):
    """What a program does. A loop's body counts once for each known trip.

    The host waits at each conditional and each loop of unknown length, to read a predicate.
    """

    kernels: Sequence[Launch]
    temporary_bytes: int
    host_waits: int

    @property
    def launches(self) -> int:
        return sum(x.trips for x in self.kernels)

    @property
    def sorts(self) -> int:
        return sum(x.trips for x in self.kernels if x.is_sort)

    @property
    def moved_bytes(self) -> int:
        return sum(x.moved_bytes for x in self.kernels)

    def passes(self, arguments: Any) -> float:
        """The bytes that all launches read and write, over those of the largest argument."""
        sizes = (math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arguments))
        return self.moved_bytes / max(sizes)


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str

    @property
    def inputs(self) -> list[str]:
        return _NAME.findall(self.operands)

    def callee(self, attribute: str) -> str:
        return re.findall(rf"\b{attribute}=(%[\w.-]+)", self.attributes)[0]


# A computation's instructions by name, with the root last.
_Computation = dict[str, _Instruction]


def _computations(text: str) -> dict[str, _Computation]:
    def instructions(body: str) -> _Computation:
        lines = sorted(body.splitlines(), key=lambda line: line.lstrip().startswith("ROOT "))
        matches = filter(None, map(_INSTRUCTION.match, lines))
        return {match[1]: _Instruction(*match.groups("")) for match in matches}

    return {entry or name: instructions(body) for entry, name, body in _COMPUTATION.findall(text)}


def fingerprint(text: str) -> str:
    """Equal for modules that differ only in names, in metadata or in the order of their lines."""
    digests: dict[str, str] = {}
    for name, body in _computations(_METADATA.sub("", text)).items():
        for op in body.values():
            digests[op.name] = _digest(_NAME.sub(lambda x: digests.get(x[0], ""), str(op[1:])))
        *others, root = (digests[x] for x in body)
        digests[name] = _digest(str([root, *sorted(others)]))
    return digests["ENTRY "]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def cost(text: str, temporary_bytes: int) -> Cost:
    """Count a module's work. A conditional costs as the branch that moves most bytes."""
    module = _computations(text)

    def count(name: str, trips: int) -> Cost:
        kernels: list[Launch] = []
        waits = 0
        for op in module[name].values():
            if op.opcode == "while":
                known = re.findall(r"known_trip_count\W+n\W+(\d+)", op.attributes)
                inner = count(op.callee("body"), trips * int(known[0]) if known else trips)
                waits += 0 if known else trips
            elif op.opcode == "conditional":
                branches = (count(x, trips) for x in _NAME.findall(op.attributes) if x in module)
                inner = max(branches, key=lambda branch: branch.moved_bytes)
                waits += trips
            elif op.opcode == "call":
                inner = count(op.callee("to_apply"), trips)
            elif op.opcode in _NO_LAUNCH or op.opcode.endswith("-done"):
                continue
            else:
                inner = Cost([_launch(op, module[name], module, trips)], 0, 0)
            kernels += inner.kernels
            waits += inner.host_waits
        return Cost(kernels, temporary_bytes, waits)

    return count("ENTRY ", 1)


def _launch(
    op: _Instruction, caller: _Computation, module: dict[str, _Computation], trips: int
) -> Launch:
    body = module[op.callee("calls")] if op.opcode == "fusion" else caller
    root = [*body.values()][-1] if op.opcode == "fusion" else op
    read = sum(_bytes(caller[name].shape) for name in _read_in_full(op, module))
    moved = trips * (read + _written_bytes(root, body))
    is_sort = root.opcode == "sort" or re.search(r'(?i)_call_target="[^"]*sort', op.attributes)
    return Launch(op.name, _without_layouts(op.shape), trips, moved, bool(is_sort))


def _read_in_full(op: _Instruction, module: dict[str, _Computation]) -> set[str]:
    """The operands that reach the result by some way other than indexing."""
    if op.opcode != "fusion":
        return set(op.inputs[op.opcode in _INDEXING :])
    body = module[op.callee("calls")]
    pending, reached = [[*body][-1]], set()
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += _read_in_full(body[name], module)
    return {op.inputs[int(body[x].operands)] for x in reached if body[x].opcode == "parameter"}


def _written_bytes(op: _Instruction, body: _Computation) -> int:
    """An update of a slice is made in place, so it writes only the slice."""
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written_bytes(body[name], body) for name in op.inputs)
    return _bytes(body[op.inputs[1]].shape if op.opcode == "dynamic-update-slice" else op.shape)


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
    placeholders: list[str] = []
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
            types = [_types(arrays[name])[0] for name in op.inputs]
            prefix = f"%library{len(placeholders)}."
            placeholder = hlo_of(functools.partial(_library_call, op), *types).replace("%", prefix)
            computations = _COMPUTATION.finditer(placeholder)
            placeholders += [found[0].removeprefix("ENTRY ") for found in computations]
            entry = re.findall(r"^ENTRY (%[\w.-]+)", placeholder, re.MULTILINE)[0]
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
    return "\n".join(["HloModule portable", *placeholders, *lines[first:]])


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
