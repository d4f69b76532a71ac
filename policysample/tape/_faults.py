"""Decide which operation to name for a non-finite loss or gradient, and what to advise."""

import dataclasses
import itertools
from typing import Literal

import numpy as np

from policysample.tape import _blocked, _origins
from policysample.tape._equations import printable
from policysample.tape._graph import Graph, Node, Value
from policysample.tape._origins import Entry, Occurrence, first_nonfinite_index, number_at

_MASKED_PRODUCT = (
    "this is 0 * inf, as in p * log(p) under a mask; use ps.categorical.entropy or .kl, or replace "
    "the infinite entries with jnp.where before multiplying"
)
MASK_IN_LOSS = "a probability of zero reaches the loss; is the action legal, and within any bounds?"
_MASK_MISUSED = "an infinite mask went into arithmetic; does every row have a legal entry?"
_BAD_ARGUMENT = "it was not finite when it came in, so look at what made it"
_DROPPED = (
    "{!r} leaves this value out, but its gradient is 0 * NaN; make the input safe first, "
    "as in jnp.where(ok, f(jnp.where(ok, x, 1)), other)"
)
_ROOT = (
    "a root's derivative is infinite at 0, and it has no value below; add a small number inside "
    "it, and for a norm write jnp.sqrt((x**2).sum(-1) + 1e-12)"
)
_LOG = (
    "log needs a positive number; take log-probabilities from ps.log_softmax or a head's log_prob, "
    "and not as the log of a probability"
)
_MATRIX = (
    "the matrix is not positive definite; add a small multiple of the identity, or learn a factor "
    "as ps.multivariate_normal.from_output does; ps.linalg.try_cholesky names the pivot"
)
_GROWTH = (
    "it overflowed; a value or a gradient that grows at every step needs a bound, smaller "
    "recurrent weights or a shorter loop"
)
_ANGLE = "its derivative is infinite at -1 and 1, and it has no value beyond; clip to just inside"
_BY_NAME = {
    **dict.fromkeys(("log", "log1p"), _LOG),
    **dict.fromkeys(("sqrt", "rsqrt", "pow"), _ROOT),
    **dict.fromkeys(("cholesky", "logdet", "det", "from_covariance"), _MATRIX),
    **dict.fromkeys(("acos", "asin"), _ANGLE),
    **dict.fromkeys(
        ("exp", "expm1", "exp2"),
        "it overflowed; clip the exponent first, as ps.losses.ppo_policy does for a ratio",
    ),
    "atanh": (
        "tanh saturated at -1 or 1; keep the value from before it, with "
        "ps.tanh_normal.sample_and_log_prob or log_prob_raw"
    ),
    "div": "the divisor is 0 or tiny; add a small number to it, or subtract logs instead",
    "eigh": "JAX's gradient is not finite at repeated eigenvalues; use ps.linalg.funm or eigh",
    "convert_element_type": "the value is too large for this dtype; stay in float32",
}


def _remedy(node: Node, is_infinite: bool = False) -> str | None:
    """The remedy for a fault that this node made from finite numbers."""
    known = _BY_NAME.get(node.op) or _BY_NAME.get(str(node.call))
    if known is None and node.call and node._location.is_ours:
        return (
            f"an argument of {node.call} is invalid, which ps.checked would name, or is too large"
        )
    if known is None and node._rule.is_control_flow:
        return f"only the compiled {node.op} gives it, and not its operations run one at a time"
    if known is None and node.steps and node.op in ("mul", "add", "dot_general") and is_infinite:
        return _GROWTH
    return known


@dataclasses.dataclass(frozen=True, repr=False)
class Fault:
    """The origin of a NaN or an infinity, as `first_nonfinite` reports it.

    Attributes:
        node: the operation that made it, or the first to use an argument that held it. It is None
            if the loss is itself an argument or a constant.
        direction: "forward" if it reaches the loss, and "backward" if it reaches only a gradient.
        number: the value itself: NaN, inf or -inf.
        index: its index in the array.
        row: its index on the first axis, or under `vmap` on the outermost mapped axis.
        argument: the path of the argument that held it, if one did.
        parameter: the path of the argument whose gradient it reaches, or None if it reaches the
            loss.
        remedy: advice on how to avoid it, if the pattern is well known.
        path: the nodes that it passed through, starting with `node`. Of a loop's steps that
            only hand it on, most are left out.

    Examples:
        >>> t = ps.tape.record(lambda x: jnp.sqrt(x).sum(), jnp.array([4.0, 0.0]))
        >>> fault = ps.tape.first_nonfinite(t)
        >>> fault.op, fault.direction, fault.row
        ('sqrt', 'backward', 1)
    """

    node: Node | None
    direction: Literal["forward", "backward"]
    number: float
    index: tuple[int, ...]
    row: int | None
    argument: str | None = None
    parameter: str | None = None
    remedy: str | None = None
    path: tuple[Node, ...] = ()

    @property
    def op(self) -> str | None:
        """The name of `node`'s operation."""
        return self.node.op if self.node else None

    @property
    def file(self) -> str | None:
        """The file of the user's code that ran `node`."""
        return self.node.file if self.node else None

    @property
    def line(self) -> int | None:
        """The line number in `file`."""
        return self.node.line if self.node else None

    @property
    def steps(self) -> tuple[int, ...]:
        """The step of each `scan` or `while` around `node`, outermost first, counted from 0.

        A scan's step is the index into its inputs, even if it runs in reverse.
        """
        return self.node.steps if self.node else ()

    @property
    def step(self) -> int | None:
        """The step of the innermost loop around `node`, or None outside a loop."""
        return self.node.step if self.node else None

    def __repr__(self) -> str:
        number = "NaN" if np.isnan(self.number) else f"{self.number}"
        origin = f"argument {self.argument}" if self.argument else f"{self.direction} pass"
        entry = f", in row {self.row} (index {list(self.index)})" if self.index else ""
        reaches = f"the gradient of {self.parameter}" if self.parameter else "the loss"
        lines = [f"{number} in the {origin}{entry}, reaches {reaches}"]
        if self.node:
            verb = "used" if self.argument else "made"
            lines += [f"  {verb} by {self.node!r}", f"    {self.node.source}"]
        if self.remedy:
            lines.append(f"  remedy: {self.remedy}")
        return "\n".join(printable(line) for line in lines if line.strip())


def find_fault(graph: Graph, loss: Value) -> Fault | None:
    """The fault behind the loss if it has one, or else behind the first non-finite gradient."""
    if first_nonfinite_index(loss.data) is not None:
        return _explain(*_origins.forward(Entry(loss, ())))
    for leaf in graph.parameters():
        if (index := first_nonfinite_index(leaf.sensitivity)) is not None:
            chain, cause = _origins.backward(Entry(leaf, index))
            earlier, source = _origins.forward(cause) if cause else ([], None)
            fault = _explain(chain + earlier, source)
            dropped = None if source else _dropped_branch(graph, loss, chain[-1])
            remedy = dropped or fault.remedy
            return dataclasses.replace(
                fault, direction="backward", parameter=leaf.argument, remedy=remedy
            )
    return None


def _explain(chain: list[Occurrence], source: Entry | None) -> Fault:
    """`chain` leads from the damage back to its origin, which is `source` if no node made it."""
    origin = number_at(source.value.data, source.index) if source else chain[-1].number
    argument = source.value.argument if source else None
    chain = chain[::-1]
    first_nan = next((i for i, link in enumerate(chain) if np.isnan(link.number)), None)
    # An infinity that the user wrote is a mask, as is the log of one. Only its misuse is a fault.
    if np.isinf(origin) and first_nan is not None:
        is_product = chain[first_nan].node.op in ("mul", "dot_general")
        is_mask = source and (origin < 0 or not argument)
        if is_mask or (is_product and origin < 0 and chain[0].node.op == "log"):
            remedy = _MASKED_PRODUCT if is_product else _MASK_MISUSED
            return _fault(chain[first_nan:], remedy)
    if source is None:
        return _fault(chain, _remedy(chain[0].node, bool(np.isinf(origin))))
    remedy = MASK_IN_LOSS if origin == -np.inf else _BAD_ARGUMENT
    if not chain:
        return Fault(None, "forward", origin, source.index, _first(source.index), argument)
    if argument:
        fault, row = _fault(chain, remedy), _first(source.index)
        return dataclasses.replace(
            fault, number=origin, index=source.index, row=row, argument=argument
        )
    # A library function writes NaN into an invalid row on purpose.
    is_invalid_row = np.isnan(origin) and chain[0].node._location.is_ours
    return _fault(chain, _remedy(chain[0].node) if is_invalid_row else remedy)


def _fault(chain: list[Occurrence], remedy: str | None) -> Fault:
    first = chain[0]
    # A library function may reshape the batch inside, so the index is taken where the entry leaves.
    inside = itertools.takewhile(
        lambda s: s.node.call and s.node._location == first.node._location, chain
    )
    leaving = [link for link in inside if link.index] or [first]
    is_cast = first.node.op in ("convert_element_type", "broadcast_in_dim")
    node = leaving[-1].node if is_cast else first.node
    path = tuple(link.node for link in chain)
    index = leaving[-1].index
    row = _mapped_row(first) if first.node._location.is_mapped else None
    row = _first(index) if row is None else row
    return Fault(node, "forward", first.number, index, row, remedy=remedy, path=path)


def _first(index: tuple[int, ...]) -> int | None:
    return index[0] if index else None


def _mapped_row(first: Occurrence) -> int | None:
    """Inside `vmap` the batch may be on any axis, so follow the entry until it comes out."""
    value = first.node._outputs[0]
    entries = np.zeros(value.data.shape, bool)
    if len(first.index) != entries.ndim or not np.less(first.index, entries.shape).all():
        return None
    entries[first.index] = True
    while inner := [n for n in value.users if n._location.is_mapped or n.op == "transpose"]:
        reached = (_blocked.propagate(node, {value: entries}) for node in reversed(inner))
        if not (spread := next(filter(None, reached), None)):
            break
        value, entries = next(iter(spread.items()))
    return int(np.argwhere(entries)[0, 0]) if entries.ndim else None


def _dropped_branch(graph: Graph, loss: Value, first: Occurrence) -> str | None:
    """A remedy, if a `where` leaves out the result of the elementwise operation at fault."""
    output, *others = first.node._outputs
    shapes = {np.shape(x.data) for x in first.node._inputs}
    if others or shapes | {()} != {output.data.shape, ()}:
        return None
    entries = np.zeros(output.data.shape, bool)
    entries[first.index] = True
    if _blocked.has_gradient(output, entries):
        return None
    cause, node = _blocked.BlockSearch(graph, loss).cause_of(output, entries, first.inside)
    return _DROPPED.format(node) if node and cause == "where" else None
