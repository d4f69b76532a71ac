"""A function's jaxpr as a flat graph of values, and the reverse sweep over it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.errors import type_error, value_error
from policysample._core.types import Array, PyTree
from policysample.tape import _equations
from policysample.tape._equations import Frame, Location, Rule, is_float, location_of, printable


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in the graph. It is `active` if JAX would carry a tangent from the arguments."""

    data: Any
    active: bool = False
    maker: "Node | None" = None
    argument: str | None = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    sensitivity: Array | None = None

    def array(self, is_backward: bool) -> Any:
        """The sensitivity or the data."""
        return self.sensitivity if is_backward else self.data


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One operation on a tape. `value` and `sensitivity` are tuples if it has several outputs.

    Attributes:
        index: its position in `Tape.nodes`. Inside a `scan`, `while` or `cond`, it is the position
            of the outermost of those.
        op: the name of the JAX primitive, or of a function with a custom derivative.

    Examples:
        >>> (node,) = ps.tape.record(jnp.exp, 0.0).nodes
        >>> print(node.op, node.value, node.sensitivity)
        exp 1.0 1.0
    """

    index: int
    op: str
    _location: Location
    _rule: Rule
    _inputs: list[Value]
    _outputs: list[Value]
    # The control flow around it, outermost first, each with its step if it is a loop.
    _around: tuple[tuple["Node", int | None], ...] = ()

    @property
    def value(self) -> Any:
        """The array that the operation computed."""
        return _one_or_all([output.data for output in self._outputs])

    @property
    def sensitivity(self) -> Any:
        """The derivative of the loss with respect to `value`, or None if none reaches it."""
        return _one_or_all([output.sensitivity for output in self._outputs])

    @property
    def parents(self) -> list["Node"]:
        """The nodes whose values it takes."""
        return list(dict.fromkeys(x.maker for x in self._inputs if x.maker))

    @property
    def call(self) -> str | None:
        """The library function that the user's line called, if the operation is part of one."""
        return self._location.call

    @property
    def file(self) -> str:
        """The file of the user's code that ran the operation."""
        return self._frame.file

    @property
    def line(self) -> int:
        """The line number in `file`."""
        return self._frame.line

    @property
    def source(self) -> str:
        """That line's text."""
        return self._frame.source

    @property
    def steps(self) -> tuple[int, ...]:
        """The step of each `scan` or `while` around the operation, outermost first."""
        return tuple(step for _, step in self._loops)

    @property
    def step(self) -> int | None:
        """The last of `steps`, or None outside a loop."""
        return self.steps[-1] if self.steps else None

    @property
    def _loops(self) -> list[tuple["Node", int]]:
        # Leave out the loops that are inside one call of this library.
        return [
            (loop, step)
            for loop, step in self._around
            if step is not None
            and not (loop._location.is_ours and loop._location.frames == self._location.frames)
        ]

    @property
    def _frame(self) -> Frame:
        return self._location.frames[-1] if self._location.frames else Frame("", "<unknown>", 0)

    @property
    def _label(self) -> str:
        return self.op if self.call in (None, self.op) else f"{self.op} in {self.call}"

    def __repr__(self) -> str:
        loops = (
            f", in step {step} of the {loop.op} at {loop._frame.where(short=True)}"
            for loop, step in reversed(self._loops)
        )
        return printable(f"{self._label} at {self._frame.where()}{''.join(loops)}")


def _one_or_all(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


class Graph(NamedTuple):
    """Nodes in the order that they ran, and `Value`s shaped like the arguments and the result."""

    nodes: list[Node]
    arguments: tuple[PyTree, ...]
    result: PyTree

    def parameters(self) -> list[Value]:
        """The arguments' leaves that get a gradient."""
        return [leaf for leaf in jax.tree.leaves(self.arguments) if leaf.active]


def build(
    f: Callable[..., Any], args: tuple[Any, ...], argnums: int | Sequence[int] | None
) -> Graph:
    """Trace `f` and run it, an equation at a time. What is not an array or a float stays static."""
    chosen = range(len(args)) if argnums is None else np.atleast_1d(argnums).tolist()
    if not all(isinstance(i, int) and 0 <= i < len(args) for i in chosen):
        raise value_error(f"argnums must count among {len(args)} arguments, got {argnums}")
    leaves, structure = jax.tree.flatten_with_path(args)
    values = {}
    for i, (path, leaf) in enumerate(leaves):
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
            data = jnp.asarray(leaf)
            active = is_float(data) and path[0].idx in chosen
            values[i] = Value(data, active, argument=jax.tree_util.keystr(path))

    def call(arrays: dict[int, Array]) -> Any:
        merged = (arrays.get(i, leaf) for i, (_, leaf) in enumerate(leaves))
        return f(*jax.tree.unflatten(structure, merged))

    arrays = {i: value.data for i, value in values.items()}
    jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(arrays)
    nodes, outputs = run(jaxpr, list(values.values()), Location())
    if any(isinstance(x.data, jax.core.Tracer) for x in (*outputs, *values.values())):
        raise type_error("it needs values, so it must go outside jit, vmap and grad")
    arguments = jax.tree.unflatten(structure, map(values.get, range(len(leaves))))
    return Graph(nodes, arguments, jax.tree.unflatten(jax.tree.structure(shapes), outputs))


class _Call:
    """A jaxpr that is being run: its remaining equations, and the values of its variables."""

    def __init__(
        self, jaxpr: Any, inputs: list[Value], location: Location, targets: Sequence[Any]
    ) -> None:
        self.jaxpr, constants = _equations.opened(jaxpr)
        self.equations: Iterator[Any] = iter(self.jaxpr.eqns)
        self.location, self.targets = location, targets
        variables = (*self.jaxpr.constvars, *self.jaxpr.invars)
        values = (Value(x if isinstance(x, jax.Array) else np.asarray(x)) for x in constants)
        self.values = dict(zip(variables, (*values, *inputs), strict=True))

    def read(self, atoms: Sequence[Any]) -> list[Value]:
        return [
            Value(np.asarray(x.val, x.aval.dtype)) if _equations.is_literal(x) else self.values[x]
            for x in atoms
        ]


def run(jaxpr: Any, inputs: list[Value], location: Location) -> tuple[list[Node], list[Value]]:
    """The nodes and the outputs of a jaxpr that is called at `location`."""
    nodes: list[Node] = []
    calls = [_Call(jaxpr, inputs, location, ())]
    while True:
        call = calls[-1]
        if (equation := next(call.equations, None)) is None:
            outputs = calls.pop().read(call.jaxpr.outvars)
            if not calls:
                return nodes, outputs
            calls[-1].values.update(zip(call.targets, outputs, strict=True))
            continue
        inputs, location = call.read(equation.invars), location_of(equation, call.location)
        if (body := _equations.body_of(equation)) is not None:
            calls.append(_Call(body, inputs, location, equation.outvars))
            continue
        rule = _equations.rule_for(equation)
        node = Node(len(nodes), _equations.name_of(equation), location, rule, inputs, [])
        active = rule.active_outputs(tuple(x.active for x in inputs))
        for data, is_active in zip(rule.run([x.data for x in inputs]), active, strict=True):
            node._outputs.append(Value(data, is_active, node))
        for x in dict.fromkeys(inputs):
            x.users.append(node)
        call.values.update(zip(equation.outvars, node._outputs, strict=True))
        nodes.append(node)


def require_scalar(name: str, result: Any) -> Value:
    if not isinstance(result, Value):
        raise type_error(
            f"{name} must be a scalar, got a {type(result).__name__}; use has_aux=True "
            "for a loss with other results, and tape.by_term for a dict of terms"
        )
    if result.data.shape or not jnp.issubdtype(result.data.dtype, jnp.floating):
        raise type_error(
            f"{name} must be a floating-point scalar, got "
            f"{result.data.dtype}{list(result.data.shape)}; take its mean or its sum"
        )
    return result


def sweep(
    nodes: list[Node],
    seeds: Sequence[tuple[Value, Any]],
    cotangents: Callable[[Node, list[Any], list[Any]], list[Array | None]],
) -> dict[Value, Array]:
    """The sensitivity of each value that has one. A node comes after all its users, and once.

    `seeds` pairs results with their sensitivities, and `cotangents` differentiates one node.
    """
    totals: dict[Value, Array] = {}

    def send(x: Value, cotangent: Any, add: Callable[..., Array]) -> None:
        if x.active and cotangent is not None:
            totals[x] = add(totals[x], cotangent) if x in totals else cotangent

    for y, seed in seeds:
        send(y, seed, y.maker._rule.add if y.maker else jnp.add)
    for node in reversed(nodes):
        sensitivities = [totals.get(output) for output in node._outputs]
        if any(part is not None for part in sensitivities):
            parts = cotangents(node, [x.data for x in node._inputs], sensitivities)
            for x, cotangent in zip(node._inputs, parts, strict=True):
                send(x, cotangent, node._rule.add)
    return totals
