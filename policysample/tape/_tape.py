"""Record a loss, and ask about it."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_count
from policysample._core.errors import public, type_error, user_code
from policysample._core.types import Array, PyTree
from policysample.tape import _blocked, _faults, _graph, _loops, _views
from policysample.tape._blocked import Block
from policysample.tape._equations import printable
from policysample.tape._faults import Fault
from policysample.tape._graph import Graph, Node, Value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tape:
    """The record of a loss's forward and backward pass. Make one with `record`.

    It prints as a table, and Jupyter shows it as a graph.

    - `rows`: the most rows of operations to show, at least 3. Neighbors are grouped to fit.

    Attributes:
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
        """The loss, a scalar."""
        return jnp.asarray(self._loss.data)

    @property
    def nodes(self) -> list[Node]:
        """Every operation, in the order that they ran."""
        return self._graph.nodes

    @public
    def text(self, rows: int = 40) -> str:
        """Return a table of values and gradients, and a report of any NaN or infinity."""
        return _views.text(*self._view(rows))

    @public
    def svg(self, rows: int = 40) -> str:
        """Return the text of an SVG graph, with the path of any NaN or infinity in red."""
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
    """Return the `Tape` of `f(*args)`, run forward and backward one operation at a time.

    `f` returns a scalar loss, or with `has_aux` a pair `(loss, aux)`, and `jax.jit` must be able to
    trace it. `argnums` are the positions of the `args` to differentiate, and None is all of them.
    Python integers and strings stay static. Integers, booleans and keys get no gradient.

    The tape looks inside `jit` and `checkpoint`. A `scan`, a `cond` or a `while` is one node, which
    `first_nonfinite` and `blocked` open at the steps that matter. A `while` is differentiated over
    the steps that ran. A function with a custom derivative is one node that stays closed.

    Raises:
        TypeError: if the loss is no floating-point scalar, or inside `jit`, `vmap` or `grad`.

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
    """Return the gradients on the tape `t` as `jax.grad` would, with a pytree for each argument.

    A leaf that is not differentiated, such as an integer, is None.

    Examples:
        >>> print(*ps.tape.partials(ps.tape.record(lambda x, y, n: x * n, 1.0, 2.0, 3)))
        3.0 0.0 None
    """

    def gradient(x: Value) -> Array | None:
        return jnp.zeros_like(x.data) if x.active and x.sensitivity is None else x.sensitivity

    return jax.tree.map(gradient, _require_tape(t)._graph.arguments)


@public
def partial_map(t: Tape) -> dict[str, Array]:
    """Return the gradients on the tape `t` by each parameter's path, such as `"[0]['w']"`.

    Leaves that no gradient reaches are left out.

    Examples:
        >>> list(ps.tape.partial_map(ps.tape.record(lambda p: p["w"] ** 2, {"w": 1.0, "b": 0.0})))
        ["[0]['w']"]
    """
    leaves = _require_tape(t)._graph.parameters()
    return {str(x.argument): x.sensitivity for x in leaves if x.sensitivity is not None}


@public
def first_nonfinite(t: Tape) -> Fault | None:
    """Return the `Fault` that made a NaN or an infinity in the loss or gradients of `t`, or None.

    One that reaches neither, such as a `-inf` mask, is not reported. If there are several, one that
    reaches the loss is preferred to one that reaches only a gradient.

    Examples:
        >>> ps.tape.first_nonfinite(ps.tape.record(jnp.log, 0.0)).op
        'log'
    """
    return _require_tape(t)._fault


@public
def blocked(t: Tape, *, partly: bool = False) -> dict[str, Block]:
    """Return a `Block` for each parameter whose gradient on the tape `t` is zero, by its path.

    With `partly`, that includes those whose gradient is zero in only some entries.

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


@dataclasses.dataclass(frozen=True, repr=False)
class Terms:
    """The result of `by_term`. It prints as a table.

    Attributes:
        values: each term's value.
        norms: `norms[group][term]` is the norm of that term's gradient in that group.
        cosines: `cosines[group][term, other]` is the cosine between two terms' gradients, in either
            order. It is NaN if either gradient is zero.

    Examples:
        >>> ps.tape.by_term(lambda x: {"up": -2 * x, "down": x}, 1.0)
        group  |up|  |down|  cos(up, down)
        [0]    2     1       -1
    """

    values: dict[str, float]
    norms: dict[str, dict[str, float]]
    cosines: dict[str, dict[tuple[str, str], float]]

    def __repr__(self) -> str:
        pairs = list(itertools.combinations(self.values, 2))
        table = [["group", *(f"|{a}|" for a in self.values), *(f"cos({a}, {b})" for a, b in pairs)]]
        for group, norms in self.norms.items():
            cosines = (
                f"{self.cosines[group][a, b]:.2g}" if norms[a] and norms[b] else ""
                for a, b in pairs
            )
            table.append([group, *(f"{norm:.3g}" for norm in norms.values()), *cosines])
        return "\n".join(_views.aligned([list(map(printable, cells)) for cells in table]))


@public
def by_term(
    f: Callable[..., Mapping[str, Any]],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    depth: int = 1,
) -> Terms:
    """Return the `Terms` of a loss: the norms of its terms' gradients, and their cosines.

    `f` returns a dict of scalar terms, and `args` and `argnums` are as in `record`. Each subtree
    that is `depth` levels down an argument is one group of parameters.

    Examples:
        >>> terms = lambda p: {"policy": 3 * p["actor"], "value": p["critic"] ** 2}
        >>> ps.tape.by_term(terms, {"actor": 1.0, "critic": 1.0}).norms["[0]['actor']"]
        {'policy': 3.0, 'value': 0.0}
    """
    depth = as_count("depth", depth)

    def in_order(*args: Any) -> Any:
        with user_code():
            terms = f(*args)
        if not isinstance(terms, Mapping):
            raise type_error(f"f must return a dict of terms, got {type(terms).__name__}")
        return collections.OrderedDict(terms)  # JAX would sort a plain dict.

    graph = _graph.build(in_order, args, argnums)
    terms = {
        name: _graph.require_scalar(f"the term {name!r}", x) for name, x in graph.result.items()
    }
    sweeps = []
    for term in terms.values():
        sweep = _loops.sensitivities(graph.nodes, term)
        sweeps.append({leaf: sweep[leaf] for leaf in graph.parameters() if leaf in sweep})

    products: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros((len(terms),) * 2))
    for path, leaf in jax.tree.leaves_with_path(graph.arguments):
        if leaf.active:
            gradients = np.zeros((len(terms), leaf.data.size))
            for row, sweep in zip(gradients, sweeps, strict=True):
                row[:] = np.ravel(np.asarray(sweep.get(leaf, 0)))
            with np.errstate(invalid="ignore"):
                products[jax.tree_util.keystr(path[: depth + 1])] += gradients @ gradients.T

    norms, cosines = {}, {}
    for group, gram in products.items():
        norms[group] = length = dict(zip(terms, np.sqrt(gram.diagonal()).tolist(), strict=True))
        cosines[group] = {
            (a, b): float(gram[i, j]) / (length[a] * length[b] or math.nan)
            for (i, a), (j, b) in itertools.permutations(enumerate(terms), 2)
        }
    return Terms({name: float(x.data) for name, x in terms.items()}, norms, cosines)
