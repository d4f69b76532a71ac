"""Follow one non-finite entry back to where it was made, through loops and branches.

An operation passed the entry on if it turns finite once the operation's inputs are finite. That is
tried by running the operation, so it holds for masks, selections and custom rules alike.
"""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from policysample.tape import _loops
from policysample.tape._equations import is_float
from policysample.tape._graph import Node, Value
from policysample.tape._loops import Loop, OpenStep, Step


@dataclasses.dataclass(frozen=True)
class Entry:
    """One place in a value's data or sensitivity, and the step of a loop that holds the value."""

    value: Value
    index: tuple[int, ...]
    inside: OpenStep | None = None


def first_nonfinite_index(array: Any) -> tuple[int, ...] | None:
    """The first entry that is NaN, or else infinite. A missing sensitivity has none."""
    x = np.asarray(0 if array is None else array)
    for mask in (np.isnan(x), np.isinf(x)):
        if mask.any():
            return unravel(mask.argmax(), x.shape)
    return None


def number_at(array: Any, index: tuple[int, ...]) -> float:
    """One entry; of a complex one, its size. A missing sensitivity is 0."""
    x = 0 if array is None else np.asarray(array)[index]
    return float(abs(x) if np.iscomplexobj(x) else x)


def unravel(place: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of a place in the flattened array."""
    return tuple(map(int, np.unravel_index(place, shape)))


def _responsible_entry(
    compute: Callable[[list[Any]], Any],
    arrays: Sequence[Any],
    order: Sequence[int],
    index: tuple[int, ...],
    number: float,
) -> tuple[int, tuple[int, ...]] | None:
    """The array and entry that put `number` at `index`, or None. They are suspected in `order`."""
    floats = {
        i: np.asarray(arrays[i]) for i in order if arrays[i] is not None and is_float(arrays[i])
    }
    # A mask is -inf, so that is the last to be suspected.
    kinds = (np.isnan, lambda x: x == np.inf, lambda x: x == -np.inf)
    groups = [(i, np.flatnonzero(kind(x))) for kind in kinds for i, x in floats.items()]
    owners = np.repeat([i for i, _ in groups], [len(places) for _, places in groups])
    if not owners.size:
        return None
    places = np.concatenate([places for _, places in groups])

    def number_with(kept: int, placeholder: Callable[[np.ndarray], Any]) -> float:
        repaired = list(arrays)
        for i in np.unique(owners[kept:]):
            x, spots = floats[i].copy(), places[kept:][owners[kept:] == i]
            x.flat[spots] = np.broadcast_to(placeholder(x), x.shape).flat[spots]
            repaired[i] = x
        return number_at(compute(repaired), index)

    for placeholder in (lambda _: 0.5, _positive_definite):

        def is_still_nonfinite(kept: int, placeholder: Any = placeholder) -> bool:
            result = number_with(kept, placeholder)
            return bool(np.isnan(result) if np.isnan(number) else not np.isfinite(result))

        if not is_still_nonfinite(0):
            last = bisect.bisect_left(range(1, len(owners)), True, key=is_still_nonfinite)
            return owners[last], unravel(places[last], floats[owners[last]].shape)
    return None


def _positive_definite(x: np.ndarray) -> Any:
    """A matrix of one constant would be singular, and a sum of halves may still be negative."""
    return 1e4 * np.eye(x.shape[-1]) if x.ndim > 1 and x.shape[-1] == x.shape[-2] else 1e4


@dataclasses.dataclass(frozen=True)
class _Pattern:
    """For one entry of each of a step's `values`, 2 if NaN and 1 if infinite; then the choices."""

    is_backward: bool
    values: tuple[int, ...]
    choices: tuple[int, ...]

    def __call__(self, step: Step, places: Any, xp: Any = jnp) -> Any:
        pattern = []
        for i, which in enumerate((*self.values, *self.choices)):
            is_choice = i >= len(self.values)
            array = step.values[which].array(self.is_backward and not is_choice)
            x: Any = 0.0 if array is None else xp.asarray(array).ravel()[places[i]]
            mark = x if is_choice else xp.where(xp.isnan(x), 2, xp.where(xp.isinf(x), 1, 0))
            pattern.append(mark.astype(np.int32))
        return xp.stack(pattern)


@dataclasses.dataclass(frozen=True)
class _Path:
    """An entry's path through one step, as indices into flattened arrays. It ends in a carry."""

    pattern: _Pattern
    places: np.ndarray
    expected: np.ndarray
    carry: int

    @property
    def end(self) -> int:
        return int(self.places[len(self.pattern.values) - 1])


class _KnownPaths:
    """The paths that one search has taken, by which it skips the steps that only hand an entry on.

    A NaN usually takes the same path through thousands of steps. A step is skipped if every entry
    on a known path is non-finite in that step too, and every `where` and `cond` chooses as it did.
    """

    def __init__(self, is_backward: bool) -> None:
        self._is_backward = is_backward
        self._by_start: dict[Any, list[_Path]] = collections.defaultdict(list)
        self._latest: dict[Any, list[_Path]] = collections.defaultdict(list)

    def beyond(self, step: OpenStep, visited: list[Entry], carry: int) -> Entry:
        """Where to go on from a step that the search leaves by its carry, at the last entry."""
        loop, order = step.loop, {value: i for i, value in enumerate(step.values)}
        choices = [x for x in map(_choice, visited) if x and x.value in order]
        values, chosen = (tuple(order[x.value] for x in part) for part in (visited, choices))
        pattern, entries = _Pattern(self._is_backward, values, chosen), visited + choices
        places = np.array([np.ravel_multi_index(x.index, x.value.data.shape) for x in entries])
        sizes = np.array([x.value.data.size for x in entries])
        path = _Path(pattern, places, pattern(step, places, np), carry)
        self._by_start[loop.body.jaxpr, values[0], places[0]].insert(0, path)
        starts, drift = [order[x] for x in self._ways_in(step)], self._drift(loop.body.jaxpr, path)

        def holds(path: _Path) -> bool:
            marks = loop.replay(path.pattern, position, path.places, is_backward=self._is_backward)
            return np.array_equal(marks, path.expected)

        direction, last = (1, loop.length - 1) if self._is_backward else (-1, 0)
        position = step.position + direction
        while loop.is_long and position != last:
            if drift is None:
                known = self._by_start.get((loop.body.jaxpr, starts[path.carry], path.end), [])
            else:
                moved = dataclasses.replace(path, places=path.places + drift)
                known = [moved] if ((moved.places >= 0) & (moved.places < sizes)).all() else []
            if (match := next(filter(holds, known), None)) is None:
                break
            path, position = match, position + direction
        step = loop.open(position)
        value = self._ways_in(step)[path.carry]
        return Entry(value, unravel(path.end, value.data.shape), step)

    def _ways_in(self, step: OpenStep) -> list[Any]:
        return step.loop.carried(step.inputs) if self._is_backward else step.results

    def _drift(self, body: Any, path: _Path) -> np.ndarray | None:
        """How far the path moves each step, if it does so evenly, as along a buffer's rows."""
        latest = self._latest[body] = [*self._latest[body][-2:], path]
        if [x.pattern for x in latest] != [path.pattern] * 3:
            return None
        before, drift = np.diff([x.places for x in latest], axis=0)
        is_joined = path.places[0] + drift[0] == path.end
        return drift if is_joined and drift.any() and (drift == before).all() else None


def _choice(entry: Entry) -> Entry | None:
    """The entry that chose this one, if a `where` or a `cond` made it."""
    node = entry.value.maker
    if node is None or node.op not in ("select_n", "cond"):
        return None
    return Entry(node._inputs[0], entry.index[: node._inputs[0].data.ndim])


class _LoopSearch:
    """Follows an entry, of values or else of sensitivities, into a loop, along it and out again."""

    def __init__(self, is_backward: bool) -> None:
        self._is_backward = is_backward
        self._visited: dict[OpenStep | None, list[Entry]] = collections.defaultdict(list)
        self._paths = _KnownPaths(is_backward)

    def visit(self, entry: Entry) -> float:
        """Note the entry, and return its number."""
        self._visited[entry.inside].append(entry)
        return self._number(entry)

    def enter(self, loop: Loop, which: int, index: tuple[int, ...]) -> Entry | None:
        """The entry behind one of a loop's outputs or, going backward, behind an input's cotangent.

        None if running the steps singly does not give a non-finite number there.
        """
        if not loop.length:
            return None
        carried, first = loop.body.carried, 0 if self._is_backward else loop.length - 1
        if which in (carried if self._is_backward else range(len(carried))):
            position = first
        elif self._is_backward and which not in loop.body.scanned:
            summed = _first_nonfinite_sum(loop, which, index)
            if summed is None:
                return None
            step = loop.open(summed)
            return Entry(step.inputs[which], index, step)
        elif loop.node.op == "scan":
            position, index = loop.index(index[0]), index[1:]
        else:
            position = 0
        step = loop.open(position)
        entry = Entry((step.inputs if self._is_backward else step.results)[which], index, step)
        return None if np.isfinite(self._number(entry)) else entry

    def leave(self, entry: Entry, step: OpenStep) -> Entry | None:
        """The entry behind one of a step's inputs or, going backward, behind one of its results.

        None if that one is finite, as it may be when the body is rounded as a whole.
        """
        loop, carried, index = step.loop, step.loop.body.carried, entry.index
        visited = self._visited.pop(step)
        if self._is_backward:
            which = carry = step.results.index(entry.value)
            is_stacked, outer = which >= len(carried), loop.node._outputs[which]
        else:
            which = step.inputs.index(entry.value)
            carry = which - carried.start
            is_stacked, outer = which in loop.body.scanned, loop.node._inputs[which]
        last = loop.length - 1 if self._is_backward else 0
        if carry in range(len(carried)) and step.position != last:
            entry = self._paths.beyond(step, visited, carry)
        else:
            rows = loop.rows(step.position) if is_stacked else ()
            entry = Entry(outer, (*rows, *index), loop.inside)
        return None if np.isfinite(self._number(entry)) else entry

    def _number(self, entry: Entry) -> float:
        return number_at(entry.value.array(self._is_backward), entry.index)


def _first_nonfinite_sum(loop: Loop, which: int, index: tuple[int, ...]) -> int | None:
    """The step at which the cotangent of an input shared by all turns NaN, or else infinite."""
    total, first_infinite = np.zeros((), loop.node._inputs[which].data.dtype), None
    for position, cotangents in loop.backward():
        if cotangents[which] is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                total = total + np.asarray(cotangents[which])[index]
        if np.isnan(total):
            return position
        if first_infinite is None and np.isinf(total):
            first_infinite = position
    return first_infinite


@dataclasses.dataclass(frozen=True)
class Occurrence:
    """A node, and the non-finite number that it made or passed on, at `index` of some array."""

    node: Node
    index: tuple[int, ...]
    number: float
    inside: OpenStep | None


def forward(entry: Entry) -> tuple[list[Occurrence], Entry | None]:
    """The occurrences from this entry to its origin; then any argument or constant at fault."""
    chain: list[Occurrence] = []
    search, inherited = _LoopSearch(is_backward=False), functools.lru_cache(8)(_inherited)
    while True:
        value, step, number = entry.value, entry.inside, search.visit(entry)
        if step and value in step.results:
            entry = Entry(step.outputs[step.results.index(value)], entry.index, step)
        elif step and value in step.inputs:
            if (earlier := search.leave(entry, step)) is None:
                return [*chain, Occurrence(step.loop.node, (), number, step.loop.inside)], None
            entry = earlier
            _forget_other_steps(chain, step)
        elif (node := value.maker) is None:
            return chain, entry
        else:
            chain.append(Occurrence(node, entry.index, number, step))
            which = node._outputs.index(value)
            source = _enter(search, chain[-1], which) or _input(chain[-1], which, inherited(step))
            if source is None:
                return chain, None
            entry = source


def backward(entry: Entry) -> tuple[list[Occurrence], Entry | None]:
    """The occurrences from a bad sensitivity to its origin; then any forward value at fault."""
    chain: list[Occurrence] = []
    search, number = _LoopSearch(is_backward=True), np.nan
    while True:
        step, here = entry.inside, search.visit(entry)
        number = number if np.isfinite(here) else here  # One step's share of a sum may be finite.
        if step and entry.value in step.results:
            if (later := search.leave(entry, step)) is None:
                return [*chain, Occurrence(step.loop.node, (), number, step.loop.inside)], None
            entry = later
            _forget_other_steps(chain, step)
            continue
        parts = _cotangents(entry)
        if result := _result(
            entry, max((_severity(link.number) for link, _ in parts), default=(0, 0))
        ):
            entry = result
            continue
        if not parts:
            return chain, None
        link, which = max(parts, key=lambda part: _severity(part[0].number))
        if np.isfinite(link.number):  # Finite cotangents, whose sum overflowed.
            return [*chain, dataclasses.replace(link, number=number)], None
        chain.append(link)
        if inner := _enter(search, link, which):
            entry = inner
            continue
        source, is_sensitivity = _cotangent_source(link, which)
        if source is None or not is_sensitivity:
            return chain, source
        entry = source


def _forget_other_steps(chain: list[Occurrence], step: OpenStep) -> None:
    """Drop the links that only hand on what leaves `step`, as each keeps its step's arrays."""

    def step_of(link: Occurrence) -> OpenStep | None:
        inside = link.inside
        while inside and inside.loop is not step.loop:
            inside = inside.loop.inside
        return inside

    end = len(chain)
    while step_of(chain[end - 1]) is step:
        end -= 1
    start, is_nan = end, np.isnan(chain[-1].number)
    while (
        end < len(chain)
        and step_of(chain[start - 1])
        and np.isnan(chain[start - 1].number) == is_nan
    ):
        start -= 1
    del chain[start:end]


def _enter(search: _LoopSearch, link: Occurrence, which: int) -> Entry | None:
    if not link.node._rule.is_control_flow:
        return None
    return search.enter(Loop(link.node, link.inside), which, link.index)


def _inherited(step: OpenStep | None) -> set[Value]:
    """The values of a step that an earlier step may have made non-finite."""
    if step is None:
        return set()

    def nonfinite(values: Sequence[Value]) -> set[Value]:
        return {x for x in values if is_float(x.data) and not np.isfinite(np.asarray(x.data)).all()}

    outer = _inherited(step.loop.inside)
    pairs = zip(step.inputs, step.loop.node._inputs, strict=True)
    inherited = nonfinite(
        [*step.loop.carried(step.inputs), *(x for x, own in pairs if own in outer)]
    )
    for node in step.nodes:
        if not inherited.isdisjoint(node._inputs):
            inherited |= nonfinite(node._outputs)
    return inherited


def _input(link: Occurrence, which: int, inherited: set[Value]) -> Entry | None:
    """The input behind an output. Of two that would do, the one from an earlier step came first."""
    inputs = link.node._inputs
    order = sorted(range(len(inputs)), key=lambda i: inputs[i] not in inherited)
    arrays = [x.data for x in inputs]
    source = _responsible_entry(
        lambda arrays: link.node._rule.run(arrays)[which], arrays, order, link.index, link.number
    )
    return source and Entry(inputs[source[0]], source[1], link.inside)


def _cotangent_source(link: Occurrence, which: int) -> tuple[Entry | None, bool]:
    """The entry behind the cotangent of an input, and whether it is in a sensitivity."""
    node, count = link.node, len(link.node._outputs)
    arrays = [y.sensitivity for y in node._outputs] + [x.data for x in node._inputs]

    def cotangent(arrays: list[Any]) -> Any:
        return _loops.cotangents(node, arrays[count:], arrays[:count])[which]

    source = _responsible_entry(cotangent, arrays, range(len(arrays)), link.index, link.number)
    if source is None:
        return None, False
    value = [*node._outputs, *node._inputs][source[0]]
    return Entry(value, source[1], link.inside), source[0] < count


def _cotangents(entry: Entry) -> list[tuple[Occurrence, int]]:
    """What each node adds to this sensitivity, and the input by which it does."""
    parts = []
    for node in entry.value.users:
        incoming = [y.sensitivity for y in node._outputs]
        if any(part is not None for part in incoming):
            cotangents = _loops.cotangents(node, [x.data for x in node._inputs], incoming)
            for i, part in enumerate(cotangents):
                if part is not None and node._inputs[i] is entry.value:
                    number = number_at(part, entry.index)
                    parts.append((Occurrence(node, entry.index, number, entry.inside), i))
    return parts


def _result(entry: Entry, worst: tuple[float, float]) -> Entry | None:
    """The entry as a result of its step, if a sensitivity at least this bad comes from outside."""
    step = entry.inside
    for y, result in zip(step.outputs, step.results, strict=True) if step else ():
        if y is entry.value:
            number = number_at(result.sensitivity, entry.index)
            if not np.isfinite(number) and _severity(number) >= worst:
                return Entry(result, entry.index, step)
    return None


def _severity(number: float) -> tuple[float, float]:
    return (1, 0) if np.isnan(number) else (0, abs(number))
