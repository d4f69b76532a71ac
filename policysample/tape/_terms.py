"""How hard each term of a loss pulls on each group of parameters, and in which direction."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from policysample._core.arguments import as_count
from policysample._core.errors import public, type_error, user_code
from policysample.tape import _graph, _loops, _views
from policysample.tape._locations import printable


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
    """Compare the gradients of a loss's terms: their norms, and the cosines between them.

    Args:
        f: a function that returns a dict of scalar loss terms.
        *args: its arguments, as pytrees.
        argnums: the positions of the arguments to differentiate. None means all of them.
        depth: how to group the parameters. Each subtree this many levels down an argument is one
            group.

    Returns:
        A `Terms` with the norms and the cosines in each group.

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
        found = _loops.sensitivities(graph.nodes, term)
        sweeps.append({leaf: found[leaf] for leaf in graph.parameters() if leaf in found})

    products: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros((len(terms),) * 2))
    for path, leaf in jax.tree.leaves_with_path(graph.arguments):
        if leaf.active:
            gradients = np.zeros((len(terms), leaf.data.size))
            for row, found in zip(gradients, sweeps, strict=True):
                row[:] = np.ravel(np.asarray(found.get(leaf, 0)))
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
