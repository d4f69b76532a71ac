"""Follow entries that get no gradient toward the loss, to the operations that hold it back."""

import functools
from collections.abc import Iterable

import numpy as np

from policysample.tape import _spread
from policysample.tape._graph import Graph, Node, Value
from policysample.tape._loops import Loop, OpenStep
from policysample.tape._spread import Masks

_Obstacle = tuple[str, Node]
_MOST_TELLING_FIRST = ("stop_gradient", "clip", "where", "flat", "discrete")
_DECISIVE = (False, _MOST_TELLING_FIRST.index("clip"))  # A rank that ends the search of a loop.
_CAUSES = {
    "stop_gradient": "stop_gradient",
    **dict.fromkeys(("max", "min", "clamp"), "clip"),
    "select_n": "where",
}
_SELECTIONS = ("slice", "dynamic_slice", "gather", "split", "unstack")


class Search:
    """Searches of one graph, which share the loops that they open."""

    def __init__(self, graph: Graph, loss: Value) -> None:
        self._nodes = graph.nodes
        self._needed = _ancestors(graph.nodes, [loss])
        self._loop = functools.lru_cache(maxsize=8)(Loop)
        self._has_a_way = False

    def obstacle(
        self, start: Value, entries: np.ndarray, inside: OpenStep | None = None
    ) -> tuple[str, Node | None]:
        """The cause, and the node after which there is a gradient that these entries do not get."""
        self._has_a_way = start.sensitivity is not None
        touched, found = {start: entries}, []
        while inside:
            within, touched = self._through(inside.loop, touched, inside)
            found += within
            inside = inside.loop.inside
        found += self._walk(touched, None)
        return min(reversed(found), key=self._rank) if found else ("unused", None)

    def _rank(self, obstacle: _Obstacle) -> tuple[bool, int]:
        # While JAX has a way to the loss, a stop_gradient on another way is not the cause.
        cause, node = obstacle
        is_open = any(y.sensitivity is not None for y in node._outputs)
        return is_open != self._has_a_way, _MOST_TELLING_FIRST.index(cause)

    def _walk(self, touched: Masks, step: OpenStep | None) -> list[_Obstacle]:
        """The obstacles in the graph or in one step. What the entries reach joins `touched`."""
        found, needed = [], self._needed_in(step)
        for node in step.nodes if step else self._nodes:
            if touched.keys().isdisjoint(node._inputs) or needed.isdisjoint(node._outputs):
                continue
            if node._rule.is_control_flow and not _is_held_back_later(node, touched):
                loop = self._loop(node, step)
                within, spread = self._through(loop, touched)
                found += within if within or spread else _never_run(loop, touched)
                touched.update(spread)
                continue
            spread = {y: m for y, m in _spread.spread_through(node, touched).items() if y.active}
            if not any(output.active for output in node._outputs):
                found.append((_CAUSES.get(node.op, "discrete"), node))
            elif spread and not any(_spread.has_gradient(*pair) for pair in spread.items()):
                touched.update(spread)
            elif spread or node.op not in _SELECTIONS:
                found.append((_CAUSES.get(node.op, "flat"), node))
        return found

    def _through(
        self, loop: Loop, touched: Masks, begun: OpenStep | None = None
    ) -> tuple[list[_Obstacle], Masks]:
        """The obstacles in a loop, earliest step last, and the outputs that the entries reach.

        With `begun`, the touched values are those of that step.
        """
        inputs, outputs = _masks(loop.node._inputs, touched), _masks(loop.node._outputs, {})
        carry, outlines = loop.carried(inputs), set()
        found: list[_Obstacle] = []
        has_opened = False
        for position in range(begun.position if begun else 0, loop.length):
            masks = loop.share(inputs, carry, position)
            if not begun and not any(mask.any() for mask in masks):
                continue
            is_new = True
            if has_opened and loop.is_long:
                outline, reached = loop.replay(_spread.outline, position, masks)
                is_new = (key := np.asarray(outline).tobytes()) not in outlines
                outlines.add(key)
            if is_new:
                step = begun or loop.open(position)
                pairs = zip(step.inputs, masks, strict=True)
                inner = dict(touched) if begun else {x: m for x, m in pairs if m.any()}
                found = self._walk(inner, step) + found
                reached, begun, has_opened = _masks(step.outputs, inner), None, True
                if any(self._rank(obstacle) <= _DECISIVE for obstacle in found):
                    return found, {}
            carry = [np.asarray(mask) for mask in reached[: len(carry)]]
            for output, mask in list(zip(outputs, reached, strict=True))[len(carry) :]:
                output[loop.rows(position)] = mask
        pairs = zip(loop.node._outputs, [*carry, *outputs[len(carry) :]], strict=True)
        return found, {y: mask for y, mask in pairs if y.active and mask.any()}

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
    """Whether the entries come out of a scan that gets no gradient, which can then stay shut."""
    sensitivities = (y.sensitivity for y in node._outputs if y.sensitivity is not None)
    if node.op != "scan" or any(np.asarray(part).any() for part in sensitivities):
        return False
    return any(y.active for y in _spread.spread_through(node, touched))


def _never_run(loop: Loop, touched: Masks) -> list[_Obstacle]:
    """The obstacle to entries that no step passes on, if it is the choice of what to run."""
    if loop.node.op == "cond":
        return [("where", loop.node)]
    is_deciding = any(loop.node._inputs[i] in touched for i in loop.body.deciding)
    return [("discrete", loop.node)] if is_deciding else []


def _masks(values: list[Value], touched: Masks) -> list[np.ndarray]:
    return [touched[x] if x in touched else np.zeros(x.data.shape, bool) for x in values]


def _ancestors(nodes: list[Node], results: Iterable[Value]) -> set[Value]:
    """The values that these results are computed from."""
    found = set(results)
    for node in reversed(nodes):
        if not found.isdisjoint(node._outputs):
            found.update(node._inputs)
    return found
