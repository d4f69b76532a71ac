"""A graph folded into a few rows, as a table for terminals and a drawing for notebooks."""

import dataclasses
import functools
import html
import itertools
import textwrap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from policysample.tape._equations import is_float, printable
from policysample.tape._faults import Fault
from policysample.tape._graph import Graph, Node, Value

HEADINGS = ("op", "result", "value", "sensitivity", "line", "source")
_LONGEST_CELL = 60
_MAX_ARGUMENT_ROWS = 8
_FONT_SIZE, _CHARACTER_WIDTH, _ROW_HEIGHT, _ARCS_WIDTH = 12, 7.3, 20, 90
_INK, _EDGE, _FAULT, _FAULT_TINT = "#222", "#9aa5b1", "#c62828", "#fde8e8"


@dataclasses.dataclass
class Row:
    """Arguments or neighbouring nodes, and the earlier rows that they read."""

    cells: tuple[str, ...]
    is_faulty: bool
    is_origin: bool
    reads: set[int] = dataclasses.field(default_factory=set)


def fold(graph: Graph, fault: Fault | None, most: int) -> list[Row]:
    """The arguments, then at most `most` rows of nodes. A fault's origin has a row of its own."""
    origin, path = (fault.node, set(fault.path)) if fault else (None, set())
    if origin and origin._around:
        origin = origin._around[0][0]
    named = {fault.argument, fault.parameter} if fault else set()
    rows: list[Row] = []
    row_of: dict[Value, int] = {}
    for name, values in _argument_groups(graph):
        summary = _value_cells(values[0]) if len(values) == 1 else (f"{len(values)} arrays", "", "")
        cells = (name, *summary, "", "")
        row_of.update(dict.fromkeys(values, len(rows)))
        rows.append(Row(cells, any(x.argument in named for x in values), False))
    for group in _node_groups(graph.nodes, origin, most):
        reads = {row_of[x] for node in group for x in node._inputs if x in row_of}
        row_of.update((y, len(rows)) for node in group for y in node._outputs)
        rows.append(Row(_cells(group), not path.isdisjoint(group), origin in group, reads))
    for row in rows:
        row.cells = tuple(_shortened(printable(cell)) for cell in row.cells)
    return rows


def _argument_groups(graph: Graph) -> list[tuple[str, list[Value]]]:
    leaves = jax.tree.leaves(graph.arguments)
    if len(leaves) <= _MAX_ARGUMENT_ROWS:
        return [(f"argument {x.argument}", [x]) for x in leaves]
    groups = [(f"argument [{i}]", jax.tree.leaves(x)) for i, x in enumerate(graph.arguments)]
    groups = [group for group in groups if group[1]]
    return groups if len(groups) <= _MAX_ARGUMENT_ROWS else [("arguments", leaves)]


def _node_groups(nodes: list[Node], origin: Node | None, most: int) -> list[list[Node]]:
    """Fold library calls, then functions from the innermost out, and at last equal stretches."""
    deepest = max((len(node._location.frames) for node in nodes), default=0)
    stretch = -(-len(nodes) // max(most - 2, 1))
    keys: list[Callable[[Node], Hashable]] = [
        lambda node: node,
        lambda node: node._location if node.call else node,
        *(functools.partial(_callers, depth) for depth in range(deepest, 0, -1)),
        lambda node: node.index // stretch,
    ]
    for key in keys:
        labels = {node: (key(node), node is origin) for node in nodes}
        if len(groups := [list(run) for _, run in itertools.groupby(nodes, labels.get)]) <= most:
            break
    return groups


def _callers(depth: int, node: Node) -> Hashable:
    return node._location.frames[:depth]


def _cells(group: list[Node]) -> tuple[str, ...]:
    last = group[-1]
    stacks = list(zip(*(node._location.frames for node in group), strict=False))
    shared = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, stacks)]
    below = {frame.function for level in stacks[len(shared) :][:1] for frame in level}
    names = below or {node.call or node.op for node in group}
    name = f"{names.pop()}, " if len(names) == 1 else ""
    label = last._label if len(group) == 1 else f"{name}{len(group)} nodes"
    frame = shared[-1] if shared else last._frame
    cells = _value_cells(last._outputs[0]) if last._outputs else ("", "", "")
    return label, *cells, frame.where(short=True), frame.source


def _value_cells(value: Value) -> tuple[str, str, str]:
    kind = f"{value.data.dtype}{list(value.data.shape)}"
    return kind, _span(value.data), _span(value.sensitivity)


def _span(array: Any) -> str:
    if array is None or not array.size or not is_float(array):
        return ""
    x = np.asarray(array).real.astype(np.float64)
    if nans := np.isnan(x).sum():
        return "NaN" if x.size == 1 else f"{nans} NaN"
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in (x.min(), x.max())))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the cells in columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def text(title: str, rows: list[Row], notes: list[str]) -> str:
    """`>` marks a fault's origin, and `!` its path."""
    table: list[tuple[str, ...]] = [("", "#", "reads", *HEADINGS)]
    for i, row in enumerate(rows):
        mark = ">" if row.is_origin else "!" if row.is_faulty else ""
        reads = textwrap.shorten(" ".join(map(str, sorted(row.reads))), 14, placeholder=" ...")
        table.append((mark, str(i), reads, *row.cells))
    return "\n".join([title, *aligned(table), *notes])


def svg(title: str, rows: list[Row], notes: list[str]) -> str:
    """A dot for each row, an arc to each row that reads it, and a fault's path in red."""
    heading, *lines = aligned([HEADINGS, *(row.cells for row in rows)])
    notes = [part for note in notes for part in textwrap.wrap(note, 110, subsequent_indent="    ")]
    left = _ARCS_WIDTH + 14
    width = round(left + _CHARACTER_WIDTH * max(map(len, [title, heading, *lines, *notes])) + 8)
    height = _ROW_HEIGHT * (len(rows) + len(notes) + 3)

    def middle(row: int) -> float:
        return _ROW_HEIGHT * (row + 2.5)

    def write(row: int, words: str, color: str = _INK, weight: str = "normal") -> str:
        # Viewers differ on keeping runs of spaces, but all keep no-break ones.
        escaped = html.escape(words).replace(" ", "&#160;")
        style = f'fill="{color}" font-weight="{weight}"'
        return f'<text x="{left}" y="{middle(row) + 4}" {style}>{escaped}</text>'

    tints, arcs, elements = [], [], [write(-2, title, weight="bold"), write(-1, heading, "#667")]
    for i, (row, line) in enumerate(zip(rows, lines, strict=True)):
        color = _FAULT if row.is_faulty else _INK
        if row.is_origin:
            top = middle(i) - _ROW_HEIGHT / 2
            tints.append(
                f'<rect y="{top}" width="{width}" height="{_ROW_HEIGHT}" fill="{_FAULT_TINT}"/>'
            )
        for source in row.reads:
            is_red = row.is_faulty and rows[source].is_faulty
            bend = _ARCS_WIDTH - min(_ARCS_WIDTH * 1.25, 18 * (i - source - 1) ** 0.6)
            start, end = middle(source), middle(i)
            curve = (
                f"M{_ARCS_WIDTH} {start}C{bend:.0f} {start} {bend:.0f} {end} {_ARCS_WIDTH} {end}"
            )
            stroke = f'stroke="{_FAULT}" stroke-width="2"' if is_red else f'stroke="{_EDGE}"'
            arcs.append((is_red, f'<path d="{curve}" fill="none" {stroke}/>'))
        elements.append(f'<circle cx="{_ARCS_WIDTH}" cy="{middle(i)}" r="4" fill="{color}"/>')
        elements.append(write(i, line, color))
    elements += [write(len(rows) + i, note, _FAULT) for i, note in enumerate(notes)]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="{_FONT_SIZE}">',
            f'<rect width="{width}" height="{height}" fill="white"/>',
            *tints,
            *(arc for _, arc in sorted(arcs)),
            *elements,
            "</svg>",
        ]
    )
