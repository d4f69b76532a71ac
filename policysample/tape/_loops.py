"""Open one step of a `scan` or a `while`, or the branch of a `cond`, as a graph of its own.

A loop is one node of its graph. Opening it runs it again for a step's carry and the carry's
sensitivity, from which that step can be rebuilt.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.types import Array
from policysample.tape import _equations, _graph
from policysample.tape._equations import Location, Rule, is_float, opened
from policysample.tape._graph import Node, Value, sweep

_BYTES_PER_LEVEL = 2**26
_FEWEST_PER_LEVEL = 8
# Up to this many steps, running each one's operations singly is quicker than compiling the body.
_SHORT = 12


class Body(NamedTuple):
    """One step of a loop, or the chosen branch. Its first results are the next step's carry.

    Attributes:
        jaxpr: takes the last of the operation's inputs, as many as it has arguments.
        deciding: the inputs that decide what runs.
        carried: the inputs that start the carry.
        scanned: the inputs of which each step gets one row.
    """

    jaxpr: Any
    deciding: range
    carried: range = range(0)
    scanned: range = range(0)


def body_for(rule: Rule, inputs: Sequence[Any]) -> Body:
    """The body that a `scan`, `while` or `cond` runs on these inputs."""
    equation, params = rule.equation, rule.equation.params
    if equation.primitive.name == "cond":
        return Body(params["branches"][int(inputs[0])], range(1))
    if equation.primitive.name == "while":
        carried = range(len(inputs) - len(equation.outvars), len(inputs))
        return Body(_while_step(rule), range(params["cond_nconsts"]), carried)
    # Versions of JAX keep these counts in different forms, but the ranks tell them in all.
    inner = opened(params["jaxpr"])[0]
    end = _same_ranks(equation.invars, inner.invars)
    start = end - _same_ranks(equation.outvars, inner.outvars)
    return Body(params["jaxpr"], range(0), range(start, end), range(end, len(inputs)))


def _same_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))


def _evaluate(jaxpr: Any, inputs: Sequence[Any]) -> list[Array]:
    return jax.core.eval_jaxpr(*opened(jaxpr), *inputs)


@functools.partial(jax.jit, static_argnums=0)
def goes_on(rule: Rule, inputs: Sequence[Any]) -> Array:
    """A `while`'s condition. Under `vmap` it has an entry for each row."""
    params, carried = rule.equation.params, len(rule.equation.outvars)
    own = [*inputs[: params["cond_nconsts"]], *inputs[len(inputs) - carried :]]
    return _evaluate(params["cond_jaxpr"], own)[0]


@functools.lru_cache(maxsize=64)
def _while_step(rule: Rule) -> Any:
    """The body, in which any rows that have finished under `vmap` keep their carry."""
    params = rule.equation.params
    if not opened(params["cond_jaxpr"])[0].outvars[0].aval.ndim:
        return params["body_jaxpr"]

    def step(*inputs: Array) -> list[Array]:
        running, first = goes_on(rule, inputs), len(inputs) - len(rule.equation.outvars)

        def select(new: Array, old: Array) -> Array:
            rows = lax.broadcast_in_dim(running, old.shape, range(running.ndim))
            return lax.select(rows, new, old)

        # What a finished row goes on to compute must not reach its gradient as 0 * NaN.
        carry = [select(x, lax.stop_gradient(x)) if is_float(x) else x for x in inputs[first:]]
        results = _evaluate(params["body_jaxpr"], [*inputs[params["cond_nconsts"] : first], *carry])
        return list(map(select, results, inputs[first:]))

    return rule.in_its_precision(jax.make_jaxpr(step))(*rule.input_types())


class Checkpoints:
    """`first`, then `advance(0, first)`, and so on. A state is a list of arrays and Nones.

    A carry may be a buffer with a row for each step, and then all its states take quadratic memory.
    Near the last state asked for, all are kept. Each level further out keeps as many again, that
    many times further apart. A pass in reverse computes each state once for each level.
    """

    def __init__(self, first: list[Any], advance: Callable[[int, list[Any]], list[Any]]) -> None:
        size = sum(x.size * x.dtype.itemsize for x in first if x is not None)
        self._base = max(_BYTES_PER_LEVEL // max(size, 1), _FEWEST_PER_LEVEL)
        self._advance, self._kept, self._block = advance, {0: first}, 0

    def __getitem__(self, index: int) -> list[Any]:
        start = next(i for i in range(index, -1, -1) if i in self._kept)
        state = self._kept[start]
        if index // self._base != self._block:
            self._block = index // self._base
            self._kept = {i: x for i, x in self._kept.items() if self._is_near(i, index)}
        for i in range(start + 1, index + 1):
            state = self._advance(i - 1, state)
            if self._is_near(i, index):
                self._kept[i] = state
        return state

    def _is_near(self, kept: int, index: int) -> bool:
        span = self._base
        while kept and kept % span == 0:
            span *= self._base
        return not kept or kept // span == index // span


@dataclasses.dataclass(eq=False)
class Step:
    """A body's graph. `results` stand for `outputs` outside, with the sensitivity from there."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    results: list[Value]

    @functools.cached_property
    def values(self) -> list[Value]:
        """Every value, in an order that all steps share."""
        return [*self.inputs, *(y for node in self.nodes for y in node._outputs), *self.results]


@dataclasses.dataclass(eq=False)
class OpenStep(Step):
    """A step with its numbers. `position` counts the steps of `loop` that ran before it."""

    loop: "Loop"
    position: int


class Loop:
    """The steps of a node that lies in the step `inside`, if any. A `cond` has one step."""

    def __init__(
        self,
        node: Node,
        inside: OpenStep | None,
        inputs: Sequence[Any] = (),
        sensitivities: Sequence[Any] = (),
    ) -> None:
        self.node, self.inside = node, inside
        self._inputs = list(inputs or [x.data for x in node._inputs])
        self.body = body_for(node._rule, self._inputs)
        active = [x.active for x in node._inputs]
        for i, y in zip(self.body.carried, node._outputs, strict=False):
            active[i] |= y.active
        self._active = tuple(active)
        self._incoming = list(sensitivities or [y.sensitivity for y in node._outputs])
        if node.op == "scan":
            self._inputs[self.body.scanned.start :] = map(_on_host, self.scanned(self._inputs))
            self._incoming = list(map(_on_host, self._incoming))
        self.length = node._rule.equation.params.get("length", int(node.op == "cond"))
        self._carries = Checkpoints(self.carried(self._inputs), self._next_carry)
        while node.op == "while" and self._goes_on():
            self.length += 1

    @property
    def is_long(self) -> bool:
        """Whether to run its body compiled, and to open only some steps."""
        return bool(self.length > _SHORT)

    def carried(self, inputs: Sequence[Any]) -> list[Any]:
        """The carry among a step's inputs."""
        return [inputs[i] for i in self.body.carried]

    def scanned(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[i] for i in self.body.scanned]

    def index(self, position: int) -> int:
        """A step's index in a scan's inputs and outputs; or, from that index, its position."""
        is_reversed = self.node._rule.equation.params.get("reverse")
        return self.length - 1 - position if is_reversed else position

    def rows(self, position: int) -> tuple[int, ...]:
        """Where a step's results, other than the carry, lie in the node's outputs."""
        return (self.index(position),) if self.node.op == "scan" else ()

    def share(self, inputs: Sequence[Any], carry: Sequence[Any], position: int) -> list[Any]:
        """A step's part of arrays that are shaped like the node's inputs."""
        shared = inputs[: len(inputs) - len(carry) - len(self.body.scanned)]
        return [*shared, *carry, *(x[self.index(position), ...] for x in self.scanned(inputs))]

    def open(self, position: int) -> OpenStep:
        """The graph of one step, with its values and sensitivities."""
        seeds, arrays = self._seeds_at(position), self._arguments(position)
        step = _rebuild(self.body.jaxpr, self._active, arrays, seeds, self.node._location)
        label = None if self.node.op == "cond" else self.index(position)
        for node in step.nodes:
            node.index, node._around = self.node.index, (*self.node._around, (self.node, label))
        return OpenStep(step.nodes, step.inputs, step.outputs, step.results, self, position)

    def replay(
        self, summary: Callable[..., Any], position: int, *extra: Any, is_backward: bool = True
    ) -> Any:
        """`summary(step, *extra)` without keeping the step. Equal summaries are compiled once."""
        seeds = self._seeds_at(position) if is_backward else None
        return self._replay(summary, self._arguments(position), seeds, extra)

    def backward(self) -> Iterator[tuple[int, list[Any]]]:
        """Each step's position and the cotangents of its inputs, from the last step."""
        carry = self._last_sensitivities
        for position in reversed(range(self.length)):
            cotangents = self._vjp(position, carry)
            yield position, cotangents
            carry = self._filled(self.carried(cotangents), self._last_sensitivities)

    def cotangents(self) -> list[Array | None]:
        """The cotangents of the node's inputs, summed or stacked over the steps that ran."""
        totals: list[Any] = [None] * len(self._inputs)
        carry = self._last_sensitivities
        for position, cotangents in self.backward():
            carry = self.carried(cotangents)
            for i, part in enumerate(cotangents):
                if part is None or i in self.body.carried:
                    continue
                if i in self.body.scanned:
                    totals[i] = np.zeros_like(self._inputs[i]) if totals[i] is None else totals[i]
                    totals[i][self.index(position)] = part
                else:
                    totals[i] = part if totals[i] is None else self.node._rule.add(totals[i], part)
        totals[self.body.carried.start : self.body.carried.stop] = carry
        as_array = self.node._rule.in_its_precision(jnp.asarray)
        pairs = zip(self.node._inputs, totals, strict=True)
        return [as_array(total) if x.active and total is not None else None for x, total in pairs]

    def _goes_on(self) -> bool:
        condition = self.node._rule.in_its_precision(goes_on)
        return bool(np.asarray(condition(self.node._rule, self._arguments(self.length))).any())

    def _next_carry(self, position: int, carry: list[Any]) -> list[Any]:
        arrays = self.share(self._inputs, carry, position)
        return self._replay(_outputs, arrays, None)[: len(carry)]

    def _arguments(self, position: int) -> list[Any]:
        carry = self._carries[position] if self.body.carried else []
        return self.share(self._inputs, carry, position)

    def _vjp(self, position: int, carry: list[Any]) -> list[Any]:
        seeds = self._seeds(position, carry)
        return self._replay(_input_sensitivities, self._arguments(position), seeds)

    def _seeds_at(self, position: int) -> list[Any]:
        carry = self._last_sensitivities
        if any(x is not None for x in carry):
            carry = self._later[self.length - 1 - position]
        return self._seeds(position, carry)

    def _seeds(self, position: int, carry: list[Any]) -> list[Any]:
        rows, rest = self.rows(position), self._incoming[len(carry) :]
        return [*carry, *(x[*rows, ...] if rows and x is not None else x for x in rest)]

    @functools.cached_property
    def _last_sensitivities(self) -> list[Any]:
        """A scan gives zeros to a carry that only later steps read, and 0 * inf can come of it."""
        carry = self._incoming[: len(self.body.carried)]
        while self.node.op == "scan" and self.length and any(x is None for x in carry):
            cotangents = self.carried(self._vjp(self.length - 1, carry))
            if all(x is not None or y is None for x, y in zip(carry, cotangents, strict=True)):
                break
            carry = self._filled(carry, cotangents)
        return carry

    def _filled(self, carry: list[Any], like: list[Any]) -> list[Any]:
        pairs = zip(carry, like, strict=True)
        is_scan = self.node.op == "scan"
        return [
            np.zeros_like(y) if is_scan and x is None and y is not None else x for x, y in pairs
        ]

    @functools.cached_property
    def _later(self) -> Checkpoints:
        """The sensitivity of the carry that each step passes on, from the last step."""

        def earlier(count: int, carry: list[Any]) -> list[Any]:
            cotangents = self._vjp(self.length - 1 - count, carry)
            return self._filled(self.carried(cotangents), self._last_sensitivities)

        return Checkpoints(self._last_sensitivities, earlier)

    @functools.cached_property
    def _can_trace_backward(self) -> bool:
        holds_while = _equations.holds_while(self.body.jaxpr)
        return not holds_while or _is_reversible(self.node, self._incoming)

    def _replay(self, summary: Any, arrays: Any, seeds: Any, extra: tuple[Any, ...] = ()) -> Any:
        is_compiled = self.is_long and (seeds is None or self._can_trace_backward)
        run = self.node._rule.in_its_precision(_compiled if is_compiled else _summarize)
        return run(summary, self.body.jaxpr, self._active, arrays, seeds, extra)


def _on_host(x: Any) -> Any:
    """NumPy takes a row far sooner than JAX does, but has no keys."""
    return x if x is None or jnp.issubdtype(x.dtype, jax.dtypes.extended) else np.asarray(x)


def _rebuild(
    jaxpr: Any,
    active: tuple[bool, ...],
    arrays: list[Any],
    seeds: list[Any] | None,
    location: Location,
) -> Step:
    inputs = list(map(Value, arrays, active))
    unread = len(inputs) - len(_equations.opened(jaxpr)[0].invars)
    nodes, outputs = _graph.run(jaxpr, inputs[unread:], location)
    pairs = list(zip(outputs, seeds or [None] * len(outputs), strict=True))
    for value, sensitivity in sweep(nodes, pairs, cotangents).items():
        value.sensitivity = sensitivity
    results = [Value(y.data, y.active, sensitivity=seed) for y, seed in pairs]
    return Step(nodes, inputs, outputs, results)


def _summarize(summary: Any, jaxpr: Any, active: Any, arrays: Any, seeds: Any, extra: Any) -> Any:
    return summary(_rebuild(jaxpr, active, arrays, seeds, Location()), *extra)


_compiled = jax.jit(_summarize, static_argnums=(0, 1, 2))


def _outputs(step: Step) -> list[Any]:
    return [y.data for y in step.outputs]


def _input_sensitivities(step: Step) -> list[Any]:
    return [x.sensitivity for x in step.inputs]


def _is_reversible(node: Node, sensitivities: Sequence[Any]) -> bool:
    active = tuple(x.active for x in node._inputs)
    return node._rule.is_reversible(active, tuple(x is not None for x in sensitivities))


def sensitivities(nodes: list[Node], loss: Value) -> dict[Value, Array]:
    """The derivative of `loss` with respect to each value that it has one for."""
    return sweep(nodes, [(loss, jnp.ones_like(loss.data))], cotangents)


def cotangents(
    node: Node, inputs: Sequence[Any], sensitivities: Sequence[Any]
) -> list[Array | None]:
    """Each input's cotangent: by JAX's rule or, as a `while` has none, over the steps that ran."""
    if _is_reversible(node, sensitivities):
        return node._rule.vjp(tuple(x.active for x in node._inputs), inputs, sensitivities)
    return Loop(node, None, inputs, sensitivities).cotangents()
