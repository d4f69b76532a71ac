"""A head and an action space, side by side: which part serves which, and with what bounds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from policysample.agents import _boxes, _undeclared
from policysample.envs import Box
from policysample.heads import Composite, Head, Mixture, traits_of

_SIDES = ("low", "high")


def require_head(head: Any) -> None:
    """Refuse anything that is not a `Head`, in a message that the caller puts its name before."""
    try:
        traits_of(head)
    except TypeError as error:
        raise TypeError(str(error).partition(": ")[2]) from None


def map_parts(f: Callable[..., Any], head: Head, spec: Any) -> Any:
    """`f(part, its spec)` for each part inside any `Composite` or `Mixture`, nested as they are."""
    if isinstance(head, Mixture):
        return map_parts(f, head.head, spec)
    if isinstance(head, Composite):
        return jax.tree.map(functools.partial(map_parts, f), head.heads, spec)
    return f(head, spec)


def map_heads(f: Callable[[Head, Any], Head], head: Head, spec: Any) -> Head:
    """As `map_parts`, for an `f` that replaces the part."""
    if isinstance(head, Mixture):
        return Mixture(map_heads(f, head.head, spec), head.components)
    if isinstance(head, Composite):
        return Composite(jax.tree.map(functools.partial(map_heads, f), head.heads, spec))
    return f(head, spec)


def size(spec: Any) -> Any:
    """The `size` argument of a head for this action space."""
    return jax.tree.map(lambda space: space.size, spec)


def from_output(head: Head, flat: Any, spec: Any) -> Any:
    """`head.from_output`, given every bound that it takes."""
    return head.from_output(flat, size(spec), **bounds(head, spec))


def bounds(head: Head, spec: Any) -> dict[str, Any]:
    """The keywords `low` and `high` for the parts that take them, nested as the parts are."""

    def each(name: str) -> Any:
        return map_parts(lambda part, spec: _bounds_of_part(part, spec).get(name), head, spec)

    return {name: x for name in _SIDES if jax.tree.leaves(x := each(name))}


def lacks_bounds(part: Head, spec: Any) -> bool:
    """Whether the part needs finite bounds, and the action space has an infinite one."""
    if all(_boxes.is_bounded(box).all() for box in _boxes_in(spec)):
        return False
    if _declares(part):
        return traits_of(part).needs_finite_bounds
    taken = _bounds_of_part(part, spec)
    return bool(taken) and _undeclared.fails_with(part, size(spec), taken)


def keeps_to_bounds(part: Head, spec: Any) -> bool:
    """Whether none of the part's actions can lie beyond a finite bound."""
    finite = {
        x for x in _SIDES if any(np.isfinite(y).any() for y in jax.tree.leaves(_bound(spec, x)))
    }
    if not finite or _declares(part):
        return not finite or traits_of(part).keeps_to_bounds
    taken = _bounds_of_part(part, spec)
    return finite <= taken.keys() and _undeclared.keeps_to(part, size(spec), taken)


def _declares(head: Head) -> bool:
    return traits_of(head) == getattr(head, "traits", None)


def _boxes_in(spec: Any) -> list[Box]:
    return [space for space in jax.tree.leaves(spec) if isinstance(space, Box)]


def _bounds_of_part(part: Head, spec: Any) -> dict[str, Any]:
    if not _boxes_in(spec) or not traits_of(part).takes_bounds:
        return {}
    both = {name: _bound(spec, name) for name in _SIDES}
    return both if _declares(part) else _undeclared.bounds_taken(part, size(spec), both)


def _bound(spec: Any, name: str) -> Any:
    def of(space: Any) -> np.ndarray | None:
        if not isinstance(space, Box):
            return None
        each = _boxes.bounds(space)[name == "high"]
        return np.array(each if np.ndim(getattr(space, name)) else each[0])

    return jax.tree.map(of, spec)
