"""A head for dict and tuple action spaces."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import check_same_shape
from policysample._core.errors import names_errors, public, type_error, user_code, value_error
from policysample._core.types import Array, ArrayLike, PyTree, ShapeLike
from policysample.heads._kit import as_output
from policysample.heads._protocol import (
    FUNCTIONS,
    Head,
    RawActions,
    Traits,
    initial_output,
    raw_actions,
    sample_raw_and_log_prob,
    traits_of,
)
from policysample.random import Key, as_stream, fold_in

_Method = Callable[[Any], Callable[..., Any]]
# Each level takes about ten of Python's 1000 frames.
_MOST_LEVELS = 50


def check_depth(heads: PyTree) -> None:
    """Refuse containers, and heads made of heads, that are nested too deep for recursion."""
    level = [heads]
    for _ in range(_MOST_LEVELS + 1):
        level = [*{id(part): part for node in level for part in _children(node)}.values()]
        if not level:
            return
    raise value_error(f"heads may be nested at most {_MOST_LEVELS} deep; put them in one tuple")


def _children(node: Any) -> list[Any]:
    if isinstance(node, Composite):
        node = node.heads
    elif hasattr(node, "components") and hasattr(node, "head"):  # A `Mixture`.
        return [node.head]
    return [x for x in jax.tree.leaves(node, is_leaf=lambda x: x is not node) if x is not node]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Composite(Head):
    """A `Head` made of independent heads, for dict and tuple action spaces.

    Parameters, actions and sizes are nested as `heads` is. Log-probabilities, entropies and KL
    divergences are sums over the parts, which must have the same batch shape `[...]`. Part `i`, in
    the order of `jax.tree.leaves(heads)` (dict keys are sorted), draws with
    `fold_in(as_stream(key), i)` and takes the `i`-th slice of a network's output. A `Composite` is
    hashable, so it can be a static argument of `jax.jit`.

    Args:
        heads: heads such as `ps.normal`, nested in dicts, tuples and lists.

    Raises:
        TypeError: if `heads` is empty, or holds anything that is not a `Head`.
        ValueError: if it is nested more than 50 deep.

    Examples:
        >>> head = ps.Composite({"move": ps.categorical, "aim": ps.tanh_normal})
        >>> params = head.from_output(jnp.zeros((5, 7)), {"move": 3, "aim": 2})
        >>> action, log_prob = head.sample_and_log_prob(jax.random.key(0), params)
        >>> action["move"].shape, action["aim"].shape, log_prob.shape
        ((5,), (5, 2), (5,))
    """

    _parts: tuple[Head, ...]
    _structure: Any
    _traits: tuple[Traits, ...] = dataclasses.field(compare=False)

    @names_errors
    def __init__(self, heads: PyTree) -> None:
        check_depth(heads)
        parts, structure = jax.tree.flatten(heads)
        if not parts or not all(any(hasattr(part, name) for name in FUNCTIONS) for part in parts):
            raise type_error(
                f"heads must be a dict or tuple of heads like ps.normal, got {heads!r}"
            )
        object.__setattr__(self, "_traits", tuple(map(traits_of, parts)))
        object.__setattr__(self, "_parts", tuple(parts))
        object.__setattr__(self, "_structure", structure)

    def __repr__(self) -> str:
        names = [getattr(part, "__name__", "").rpartition(".")[2] or part for part in self._parts]
        return f"Composite({self._structure.unflatten(names)})"

    @property
    def heads(self) -> PyTree:
        """The heads, nested as they were given."""
        return self._structure.unflatten(self._parts)

    @functools.cached_property
    def traits(self) -> Traits:
        """What holds for all the parts, or for all that take bounds."""
        parts = self._traits
        bounded = [part for part in parts if part.takes_bounds]
        raw = RawActions(
            self._sample_raw, self._to_action, self._log_prob_raw, self._sample_raw_and_log_prob
        )
        return Traits(
            takes_bounds=bool(bounded),
            keeps_to_bounds=bool(bounded) and all(part.keeps_to_bounds for part in bounded),
            needs_finite_bounds=any(part.needs_finite_bounds for part in bounded),
            scales_with_bounds=bool(bounded) and all(part.scales_with_bounds for part in bounded),
            reparameterized=all(part.reparameterized for part in parts),
            has_entropy=all(part.has_entropy for part in parts),
            has_kl=all(part.has_kl for part in parts),
            mask=self._mask if any(part.mask for part in parts) else None,
            raw=raw if any(part.raw for part in parts) else None,
            initial_output=self._initial_output,
        )

    @public
    def sample(
        self, key: Key, params: PyTree, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> PyTree:
        """Return an action from each part, nested as `heads` is."""
        draws = self._draw(lambda head: head.sample, key, params, shape=shape, offset=offset)
        return self._joint(params, draws)

    @public
    def sample_and_log_prob(
        self, key: Key, params: PyTree, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> tuple[PyTree, Array]:
        """Return the same actions as `sample`, and their joint log-probabilities."""
        options = {"shape": shape, "offset": offset}
        return self._draw_and_score(lambda head: head.sample_and_log_prob, key, params, **options)

    @public
    def log_prob(self, params: PyTree, action: PyTree) -> Array:
        """Return the joint log-probability of each action."""
        return self._total(self._each(lambda head: head.log_prob, params=params, action=action))

    @public
    def entropy(self, params: PyTree) -> Array:
        """Return the sum of the parts' entropies."""
        return self._total(self._each(lambda head: head.entropy, params=params))

    @public
    def kl(self, p: PyTree, q: PyTree) -> Array:
        """Return the sum of the parts' divergences KL(`p` || `q`)."""
        return self._total(self._each(lambda head: head.kl, p=p, q=q))

    @public
    def mode(self, params: PyTree) -> PyTree:
        """Return the greedy action of each part, nested as `heads` is."""
        return self._joint(params, self._each(lambda head: head.mode, params=params))

    @public
    def output_size(self, size: PyTree) -> int:
        """Return the sum of the parts' output sizes."""
        return sum(self._each(lambda head: head.output_size, size=size))

    @public
    def from_output(
        self, flat: ArrayLike, size: PyTree, *, low: PyTree = None, high: PyTree = None
    ) -> PyTree:
        """Return each part's parameters, from its slice of a network's output.

        `low` and `high` hold each part's bounds, nested as `heads` is. None stands for a part that
        keeps its default or takes no bounds. Any other bound for the latter raises `TypeError`.
        """
        *starts, width = itertools.accumulate(self._each(lambda head: head.output_size, size=size))
        slices = jnp.split(as_output(flat, width), starts, -1)
        bounds = self._bounds(low, high)
        parts = zip(self._parts, slices, self._split("size", size), bounds, strict=True)
        with user_code():
            params = [head.from_output(x, n, **more) for head, x, n, more in parts]
        return self._structure.unflatten(params)

    def _bounds(self, low: PyTree, high: PyTree) -> list[dict[str, Any]]:
        """Each part's bounds, as keywords."""
        bounds: list[dict[str, Any]] = [{} for _ in self._parts]
        for name, tree in (("low", low), ("high", high)):
            for i, bound in enumerate([] if tree is None else self._split(name, tree)):
                if bound is None:
                    continue
                if not self._traits[i].takes_bounds:
                    raise type_error(
                        f"{name}{self._paths[i]} must be None, since that head takes no bounds"
                    )
                bounds[i][name] = bound
        return bounds

    def _initial_output(self, size: PyTree, *, low: PyTree = None, high: PyTree = None) -> Any:
        parts = zip(self._parts, self._split("size", size), self._bounds(low, high), strict=True)
        return np.concatenate([initial_output(head, n, **bounds) for head, n, bounds in parts])

    def _mask(self, params: PyTree, legal: PyTree) -> PyTree:
        def mask(path: Any, legal: PyTree, traits: Traits, params: PyTree) -> PyTree:
            if legal is None:
                return params
            if not isinstance(traits, Traits):
                return below(path, legal, traits, params)
            if traits.mask is None:
                where = jax.tree_util.keystr(path)
                raise type_error(f"legal{where} must be None, since that head cannot be masked")
            return traits.mask(params, legal)

        def below(path: Any, legal: PyTree, traits: PyTree, params: PyTree) -> PyTree:
            # One level at a time, since None may stand for a whole branch.
            return jax.tree.map_with_path(
                lambda step, traits, legal, params: mask(path + step, legal, traits, params),
                traits,
                legal,
                params,
                is_leaf=lambda x: x is not traits,
            )

        return mask((), legal, self._structure.unflatten(self._traits), params)

    def _sample_raw(self, key: Key, params: PyTree, **options: Any) -> PyTree:
        draws = self._draw(lambda head: raw_actions(head).sample, key, params, **options)
        return self._structure.unflatten(draws)

    def _sample_raw_and_log_prob(self, key: Key, params: PyTree, **options: Any) -> Any:
        def method(head: Head) -> Callable[..., Any]:
            return functools.partial(sample_raw_and_log_prob, head)

        return self._draw_and_score(method, key, params, **options)

    def _to_action(self, params: PyTree, raw: PyTree) -> PyTree:
        actions = self._each(lambda head: raw_actions(head).to_action, params=params, raw=raw)
        return self._structure.unflatten(actions)

    def _log_prob_raw(self, params: PyTree, raw: PyTree) -> Array:
        terms = self._each(lambda head: raw_actions(head).log_prob, params=params, raw=raw)
        return self._total(terms)

    @property
    def _paths(self) -> list[str]:
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self.heads)]

    def _split(self, name: str, tree: PyTree) -> list[Any]:
        try:
            return self._structure.flatten_up_to(tree)
        except (TypeError, ValueError):
            raise value_error(
                f"{name} must be nested as the heads are, {self._structure}, "
                f"got {jax.tree.structure(tree)}"
            ) from None

    def _each(self, method: _Method, **trees: PyTree) -> list[Any]:
        columns = [self._split(name, tree) for name, tree in trees.items()]
        parts = zip(self._parts, *columns, strict=True)
        with user_code():
            return [method(head)(*arguments) for head, *arguments in parts]

    def _draw(self, method: _Method, key: Key, params: PyTree, **options: Any) -> list[Any]:
        stream, parts = as_stream(key), zip(self._parts, self._split("params", params), strict=True)
        with user_code():
            return [method(x)(fold_in(stream, i), p, **options) for i, (x, p) in enumerate(parts)]

    def _draw_and_score(self, method: _Method, key: Key, params: PyTree, **options: Any) -> Any:
        actions, log_probs = zip(*self._draw(method, key, params, **options), strict=True)
        return self._structure.unflatten(actions), self._total(list(log_probs))

    def _joint(self, params: PyTree, actions: list[Any]) -> PyTree:
        """Nest the parts' actions, and check by tracing `log_prob` that they share one batch."""
        action = self._structure.unflatten(actions)
        jax.eval_shape(lambda: self.log_prob(params, action))
        return action

    def _total(self, terms: list[Array]) -> Array:
        paths = (f"the batch of part {path}" for path in self._paths)
        check_same_shape(**dict(zip(paths, terms, strict=True)))
        return functools.reduce(jnp.add, terms)
