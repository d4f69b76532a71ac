"""Name the parameters that get no gradient, and the operations that hold it back."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from policysample._core.types import Array
from policysample.tape._equations import is_float, printable
from policysample.tape._graph import Graph, Node, Value
from policysample.tape._loops import Loop, OpenStep, Step

Masks = dict[Value, Any]
_Cause = tuple[str, Node]
_MOST_TELLING_FIRST = ("stop_gradient", "clip", "where", "flat", "discrete")
_DECISIVE = (False, _MOST_TELLING_FIRST.index("clip"))  # A rank that ends the search of a loop.
_CAUSES = {
    "stop_gradient": "stop_gradient",
    **dict.fromkeys(("max", "min", "clamp"), "clip"),
    "select_n": "where",
}
_SELECTIONS = ("slice", "dynamic_slice", "gather", "split", "unstack")
_EXPLANATIONS = {
    "stop_gradient": "stop_gradient holds it back",
    "clip": "it lies beyond a clip; start it inside the limits, or bound it softly, as with tanh",
    "where": "its branch is not the one chosen",
    "flat": "the derivative is zero at these values, or its parts cancel",
    "discrete": "no derivative passes through this operation",
    "unused": "the loss does not use it",
}


def propagate(node: Node, touched: Masks) -> Masks:
    """The output entries that touched input entries go into: those that a NaN in them reaches."""
    if node._rule.holds_while:  # With a NaN, it might never end.
        return {}
    return {y: mask for y, mask in _reached(node, touched, np).items() if mask.any()}


def has_gradient(value: Value, entries: Any, xp: Any = np) -> Any:
    """Whether any of these entries has a sensitivity that is neither zero nor NaN."""
    if value.sensitivity is None:
        return False
    return ((abs(xp.asarray(value.sensitivity)) > 0) & entries).any()


def outline(step: Step, masks: list[Array]) -> tuple[Array, list[Array]]:
    """For each value of a step, whether touched entries reach it and whether they meet a gradient.

    Steps with equal outlines hold the gradient back at the same operations. The second result is
    the entries of the step's results that are reached without meeting a gradient.
    """
    touched = {x: mask for x, mask in zip(step.inputs, masks, strict=True) if x.active}
    flags = [mask.any() for mask in masks]
    for node in step.nodes:
        if not (is_touched := [touched[x].any() for x in node._inputs if x in touched]):
            continue
        if node._rule.holds_while:
            reached = {y: jnp.ones(y.data.shape, bool) for y in node._outputs}
        else:
            reached = _reached(node, touched, jnp)
        reached = {y: mask & jnp.array(is_touched).any() for y, mask in reached.items() if y.active}
        is_met = jnp.array([has_gradient(*pair, jnp) for pair in reached.items()], bool).any()
        flags += [is_met, *(mask.any() for mask in reached.values())]
        touched.update((y, mask & ~is_met) for y, mask in reached.items())
    return jnp.array(flags), [touched.get(y, jnp.zeros(y.data.shape, bool)) for y in step.outputs]


def _reached(node: Node, touched: Masks, xp: Any) -> Masks:
    def with_nans(x: Value) -> Any:
        return xp.where(touched[x], np.nan, x.data).astype(x.data.dtype) if x in touched else x.data

    results = zip(node._outputs, node._rule.run(list(map(with_nans, node._inputs))), strict=True)
    return {y: xp.isnan(xp.asarray(data)) for y, data in results if is_float(data)}


class BlockSearch:
    """Searches of one graph, which share the loops that they open."""

    def __init__(self, graph: Graph, loss: Value) -> None:
        self._nodes = graph.nodes
        self._needed = _ancestors(graph.nodes, [loss])
        self._loop = functools.lru_cache(maxsize=8)(Loop)
        self._reaches_loss = False

    def cause_of(
        self, start: Value, entries: np.ndarray, inside: OpenStep | None = None
    ) -> tuple[str, Node | None]:
        """The cause, and the node after which there is a gradient that these entries do not get."""
        self._reaches_loss = start.sensitivity is not None
        touched, obstacles = {start: entries}, []
        while inside:
            within, touched = self._through(inside.loop, touched, inside)
            obstacles += within
            inside = inside.loop.inside
        obstacles += self._walk(touched, None)
        return min(reversed(obstacles), key=self._rank) if obstacles else ("unused", None)

    def _rank(self, obstacle: _Cause) -> tuple[bool, int]:
        # If one path to the loss is differentiable, a stop_gradient on another is not the cause.
        cause, node = obstacle
        is_open = any(y.sensitivity is not None for y in node._outputs)
        return is_open != self._reaches_loss, _MOST_TELLING_FIRST.index(cause)

    def _walk(self, touched: Masks, step: OpenStep | None) -> list[_Cause]:
        """The obstacles in the graph or in one step. What the entries reach joins `touched`."""
        obstacles, needed = [], self._needed_in(step)
        for node in step.nodes if step else self._nodes:
            if touched.keys().isdisjoint(node._inputs) or needed.isdisjoint(node._outputs):
                continue
            if node._rule.is_control_flow and not _is_held_back_later(node, touched):
                loop = self._loop(node, step)
                within, spread = self._through(loop, touched)
                obstacles += within if within or spread else _never_run(loop, touched)
                touched.update(spread)
                continue
            spread = {y: m for y, m in propagate(node, touched).items() if y.active}
            if not any(output.active for output in node._outputs):
                obstacles.append((_CAUSES.get(node.op, "discrete"), node))
            elif spread and not any(has_gradient(*pair) for pair in spread.items()):
                touched.update(spread)
            elif spread or node.op not in _SELECTIONS:
                obstacles.append((_CAUSES.get(node.op, "flat"), node))
        return obstacles

    def _through(
        self, loop: Loop, touched: Masks, begun: OpenStep | None = None
    ) -> tuple[list[_Cause], Masks]:
        """The obstacles in a loop, earliest step last, and the outputs that the entries reach.

        With `begun`, the touched values are those of that step.
        """
        inputs, outputs = _masks(loop.node._inputs, touched), _masks(loop.node._outputs, {})
        carry, outlines = loop.carried(inputs), set()
        obstacles: list[_Cause] = []
        has_opened = False
        for position in range(begun.position if begun else 0, loop.length):
            masks = loop.share(inputs, carry, position)
            if not begun and not any(mask.any() for mask in masks):
                continue
            is_new = True
            if has_opened and loop.is_long:
                flags, reached = loop.replay(outline, position, masks)
                is_new = (key := np.asarray(flags).tobytes()) not in outlines
                outlines.add(key)
            if is_new:
                step = begun or loop.open(position)
                pairs = zip(step.inputs, masks, strict=True)
                inner = dict(touched) if begun else {x: m for x, m in pairs if m.any()}
                obstacles = self._walk(inner, step) + obstacles
                reached, begun, has_opened = _masks(step.outputs, inner), None, True
                if any(self._rank(obstacle) <= _DECISIVE for obstacle in obstacles):
                    return obstacles, {}
            carry = [np.asarray(mask) for mask in reached[: len(carry)]]
            for output, mask in list(zip(outputs, reached, strict=True))[len(carry) :]:
                output[loop.rows(position)] = mask
        pairs = zip(loop.node._outputs, [*carry, *outputs[len(carry) :]], strict=True)
        return obstacles, {y: mask for y, mask in pairs if y.active and mask.any()}

    def _needed_in(self, step: OpenStep | None) -> set[Value]:
        """The values that the loss is computed from, in this step or through a later one."""
        if step is None:
            return self._needed
        outer = self._needed_in(step.loop.inside)
        pairs = zip(step.outputs, step.loop.node._outputs, strict=True)
        needed = _ancestors(step.nodes, (y for y, own in pairs if own in outer))
        carry = list(zip(step.loop.carried(step.inputs), step.outputs, strict=False))
        while more := {y for x, y in carry if x in needed} - needed:
            needed = _ancestors(step.nodes, needed | more)
        return needed


def _is_held_back_later(node: Node, touched: Masks) -> bool:
    """Whether the entries pass through a scan that gets no gradient, which need not be opened."""
    sensitivities = (y.sensitivity for y in node._outputs if y.sensitivity is not None)
    if node.op != "scan" or any(np.asarray(part).any() for part in sensitivities):
        return False
    return any(y.active for y in propagate(node, touched))


def _never_run(loop: Loop, touched: Masks) -> list[_Cause]:
    """The obstacle if the entries only choose what runs, or lie in a branch that is not taken."""
    if loop.node.op == "cond":
        return [("where", loop.node)]
    is_deciding = any(loop.node._inputs[i] in touched for i in loop.body.deciding)
    return [("discrete", loop.node)] if is_deciding else []


def _masks(values: list[Value], touched: Masks) -> list[np.ndarray]:
    return [touched[x] if x in touched else np.zeros(x.data.shape, bool) for x in values]


def _ancestors(nodes: list[Node], results: Iterable[Value]) -> set[Value]:
    """The values that these results are computed from."""
    ancestors = set(results)
    for node in reversed(nodes):
        if not ancestors.isdisjoint(node._outputs):
            ancestors.update(node._inputs)
    return ancestors


@dataclasses.dataclass(frozen=True, repr=False)
class Block:
    """The reason that a parameter's gradient is zero, as `blocked` reports it.

    Attributes:
        parameter: the parameter's path among the arguments.
        cause: "stop_gradient", "clip", "where", "flat" (a derivative of zero), "discrete" (no
            derivative, as in a comparison) or "unused".
        node: the operation responsible, with its `file` and `line`; None if the cause is "unused".
        entries: a boolean mask in the parameter's shape, true where the gradient is zero.

    Examples:
        >>> ps.tape.blocked(ps.tape.record(lambda x, y: x, 1.0, 2.0))["[1]"]
        [1] gets no gradient: the loss does not use it
    """

    parameter: str
    cause: str
    node: Node | None
    entries: np.ndarray

    @property
    def steps(self) -> tuple[int, ...]:
        """The first step at which `node` holds the gradient back, for each loop around it."""
        return self.node.steps if self.node else ()

    @property
    def step(self) -> int | None:
        """The last of `steps`, which is the innermost loop's, or None outside a loop."""
        return self.node.step if self.node else None

    def __repr__(self) -> str:
        count, size = self.entries.sum(), self.entries.size
        part = f" in {count} of {size} entries" if count < size else ""
        lines = [f"{self.parameter} gets no gradient{part}: {_EXPLANATIONS[self.cause]}"]
        if self.node:
            lines += [f"  {self.node!r}", f"    {self.node.source}"]
        return "\n".join(printable(line) for line in lines if line.strip())


def find_blocks(graph: Graph, loss: Value, partly: bool) -> dict[str, Block]:
    """A `Block` for each parameter with a zero gradient, in every entry or, if `partly`, in any."""
    search, blocks = BlockSearch(graph, loss), {}
    for leaf in graph.parameters():
        gradient = np.zeros(leaf.data.shape) if leaf.sensitivity is None else leaf.sensitivity
        zero = np.asarray(np.asarray(gradient) == 0)
        if zero.any() and (partly or zero.all()):
            name = str(leaf.argument)
            blocks[name] = Block(name, *search.cause_of(leaf, zero), zero)
    return blocks
