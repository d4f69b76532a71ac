"""Record a loss, and ask about it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_count
from policysample._core.errors import public, type_error, user_code
from policysample._core.types import Array, PyTree
from policysample.tape import _blocked, _faults, _graph, _loops, _views
from policysample.tape._blocked import Block
from policysample.tape._faults import Fault
from policysample.tape._graph import Graph, Node, Value
from policysample.tape._locations import printable


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tape:
    """The record of a loss's forward and backward pass. Make one with `record`.

    It prints as a table, and Jupyter shows it as a graph.

    Attributes:
        value: the loss, a scalar.
        nodes: every operation, in the order in which they ran.
        aux: the function's second result if `has_aux` was set, and otherwise None.

    Examples:
        >>> t = ps.tape.record(lambda x: jnp.sin(x) * x, 0.0)
        >>> print(t.value, [node.op for node in t.nodes])
        0.0 ['sin', 'mul']
    """

    _name: str
    _graph: Graph
    _loss: Value
    aux: PyTree = None

    @property
    def value(self) -> Array:
        """The loss."""
        return jnp.asarray(self._loss.data)

    @property
    def nodes(self) -> list[Node]:
        """Every operation, in the order that they ran."""
        return self._graph.nodes

    @public
    def text(self, rows: int = 40) -> str:
        """Format the tape as a table of values and gradients.

        Args:
            rows: the most rows of operations to show, at least 3. Neighboring operations are
                grouped to fit.

        Returns:
            The table, followed by a report of any NaN or infinity that reaches the results.
        """
        return _views.text(*self._view(rows))

    @public
    def svg(self, rows: int = 40) -> str:
        """Draw the tape as a graph, with the path of any NaN or infinity in red.

        Args:
            rows: the most rows of operations to show, at least 3. Neighboring operations are
                grouped to fit.

        Returns:
            The text of an SVG image.
        """
        return _views.svg(*self._view(rows))

    def __repr__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()

    @functools.cached_property
    def _fault(self) -> Fault | None:
        return _faults.find_fault(self._graph, self._loss)

    def _view(self, rows: int) -> tuple[str, list[_views.Row], list[str]]:
        folded = _views.fold(self._graph, self._fault, as_count("rows", rows, least=3))
        title = printable(f"{self._name} = {float(self.value):.6g}, in {len(self.nodes)} nodes")
        return title, folded, repr(self._fault).splitlines() if self._fault else []


@public
def record(
    f: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
) -> Tape:
    """Run `f(*args)` forward and backward one operation at a time, and keep every value.

    The tape looks inside `jit` and `checkpoint`. A `scan`, a `cond` or a `while` is one node, which
    `first_nonfinite` and `blocked` open at the steps that matter. A `while` is differentiated over
    the steps that ran. A function with a custom derivative is one node that stays closed.

    Args:
        f: a function that returns a scalar loss, and that `jax.jit` could trace.
        *args: its arguments, as pytrees. Python integers and strings stay static. Integers,
            booleans and keys get no gradient.
        argnums: the positions of the arguments to differentiate. None means all of them.
        has_aux: whether `f` returns `(loss, aux)`. The tape keeps the second as `aux`.

    Returns:
        A `Tape`.

    Raises:
        TypeError: if the loss is not a floating-point scalar, or if `record` is called inside
            `jit`, `vmap` or `grad`.

    Examples:
        >>> print(ps.tape.record(lambda x, n: (x**n).sum(), jnp.array([1.0, 2.0]), 3).value)
        9.0
    """

    def as_user_code(*args: Any) -> Any:
        with user_code():
            return f(*args)

    graph = _graph.build(as_user_code, args, argnums)
    if has_aux and not (isinstance(graph.result, tuple | list) and len(graph.result) == 2):
        raise type_error("with has_aux, f must return a pair, (loss, aux)")
    result, aux = graph.result if has_aux else (graph.result, None)
    loss = _graph.require_scalar("the loss", result)
    for value, sensitivity in _loops.sensitivities(graph.nodes, loss).items():
        value.sensitivity = sensitivity
    return Tape(getattr(f, "__name__", "loss"), graph, loss, jax.tree.map(lambda x: x.data, aux))


@public
def partials(t: Tape) -> tuple[PyTree, ...]:
    """The gradients of the recorded loss, as `jax.grad` gives them.

    Args:
        t: a tape from `record`.

    Returns:
        A tuple with a pytree for each argument, in that argument's shapes. A leaf that is not
        differentiated, such as an integer, is None.

    Examples:
        >>> print(*ps.tape.partials(ps.tape.record(lambda x, y, n: x * n, 1.0, 2.0, 3)))
        3.0 0.0 None
    """

    def gradient(x: Value) -> Array | None:
        return jnp.zeros_like(x.data) if x.active and x.sensitivity is None else x.sensitivity

    return jax.tree.map(gradient, _require_tape(t)._graph.arguments)


@public
def partial_map(t: Tape) -> dict[str, Array]:
    """The gradients of the recorded loss, by the path of each parameter.

    Args:
        t: a tape from `record`.

    Returns:
        A dict from a path such as `"[0]['w']"` to the gradient, in that leaf's shape. Leaves that
        no gradient reaches are left out.

    Examples:
        >>> list(ps.tape.partial_map(ps.tape.record(lambda p: p["w"] ** 2, {"w": 1.0, "b": 0.0})))
        ["[0]['w']"]
    """
    leaves = _require_tape(t)._graph.parameters()
    return {str(x.argument): x.sensitivity for x in leaves if x.sensitivity is not None}


@public
def first_nonfinite(t: Tape) -> Fault | None:
    """Find the origin of a NaN or an infinity that reaches the loss or a gradient.

    One that reaches neither, such as a `-inf` mask, is not reported. If there are several, one that
    reaches the loss is preferred to one that reaches only a gradient.

    Args:
        t: a tape from `record`.

    Returns:
        A `Fault` with the operation, its source line, its row and its step in a loop, or None if
        all is finite.

    Examples:
        >>> ps.tape.first_nonfinite(ps.tape.record(jnp.log, 0.0)).op
        'log'
    """
    return _require_tape(t)._fault


@public
def blocked(t: Tape, *, partly: bool = False) -> dict[str, Block]:
    """Find the parameters whose gradient is zero, and the reason for each.

    Args:
        t: a tape from `record`.
        partly: whether to include parameters whose gradient is zero in only some entries.

    Returns:
        A dict from each such parameter's path to a `Block`.

    Examples:
        >>> t = ps.tape.record(lambda log_std: jnp.clip(log_std, -5, 2), 3.0)
        >>> ps.tape.blocked(t)["[0]"].cause
        'clip'
    """
    return _blocked.find_blocks(_require_tape(t)._graph, t._loss, partly)


def _require_tape(t: Tape) -> Tape:
    if not isinstance(t, Tape):
        raise type_error(f"t must come from tape.record, got {type(t).__name__}")
    return t
