"""The pytree that every distribution and bijector is, and the shapes of its parameters.

An object's parameters all have the same number of batch axes, though some may be of size 1. So the
axis that `vmap` or `scan` adds in front of each is one more batch axis, and no shape is stored.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_float
from policysample._core.errors import type_error, value_error
from policysample._core.types import Array, ArrayLike, Shape


class Node:
    """Every subclass is a pytree, whose children are the attributes that hold arrays."""

    # `_children` is set by unflattening, since JAX may put any object in the place of an array.
    __slots__ = ("__dict__", "__weakref__", "_children")
    _children: tuple[str, ...]
    # The attributes whose arrays start with the batch axes. They are unknown in a user's own class.
    _batched: ClassVar[tuple[str, ...] | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    @property
    def name(self) -> str:
        """The name of the class."""
        return type(self).__name__

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        known, fields = getattr(self, "_children", ()), dict(sorted(vars(self).items()))
        names = tuple(name for name, x in fields.items() if name in known or not _is_static(x))
        children = [(jax.tree_util.GetAttrKey(name), fields.pop(name)) for name in names]
        return children, (names, tuple(fields.items()))

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        node = object.__new__(cls)
        node._children, static = structure
        vars(node).update([*static, *zip(node._children, children, strict=True)])
        return node

    def _map_parameters(self, f: Callable[[Array], Array]) -> Self:
        """A copy, with `f` of each array that is known to start with the batch axes."""

        def apply(x: Any) -> Any:
            return x._map_parameters(f) if _is_node(x) else f(x)

        node = copy.copy(self)
        for name in self._batched or ():
            setattr(node, name, jax.tree.map(apply, getattr(self, name), is_leaf=_is_node))
        return node

    def _parameters(self) -> list[Any]:
        """The batched arrays, and any nested object whose parameters are unknown."""
        if self._batched is None:
            return [self]
        parts = jax.tree.leaves([getattr(self, name) for name in self._batched], _is_node)
        return [x for part in parts for x in (part._parameters() if _is_node(part) else [part])]


def _is_node(x: object) -> bool:
    return isinstance(x, Node)


def _is_static(x: object) -> bool:
    leaves = jax.tree.leaves(x, _is_node)
    return bool(leaves) and not any(isinstance(y, jax.Array | np.ndarray | Node) for y in leaves)


def check_kind(name: str, x: object, kind: type) -> None:
    """Refuse the real distrax's objects, and the functions that it takes as bijectors."""
    if not isinstance(x, kind):
        actual = f"{type(x).__module__}.{type(x).__name__}"
        raise type_error(f"{name} must be a distrax_compat.{kind.__name__}, got {actual}")


def joint_shape(**shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(map(str, shapes.values()))
        raise value_error(f"{' and '.join(shapes)} must broadcast, got shapes {listed}") from None


def with_rank(x: Array, ndim: int) -> Array:
    """`x`, with leading axes of size 1 if it has fewer than `ndim` axes."""
    return x if x.ndim >= ndim else jnp.expand_dims(x, range(ndim - x.ndim))


def aligned(**arrays: Array) -> list[Array]:
    """Arrays that broadcast, at one rank. A shared parameter stays small, and so does its work."""
    shape = joint_shape(**{name: x.shape for name, x in arrays.items()})
    return [with_rank(x, len(shape)) for x in arrays.values()]


def as_floats(**values: ArrayLike) -> list[Array]:
    """`aligned` floating-point arrays. Python numbers with no array to follow take JAX's dtype."""
    arrays = aligned(**{name: as_float(name, x) for name, x in values.items()})
    is_weak = all(jax.typeof(x).weak_type for x in arrays)
    return [x.astype(x.dtype) for x in arrays] if is_weak else arrays
