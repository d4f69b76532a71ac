"""How a row is made from its id: a source, and a plan of transforms."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.errors import user_code, value_error
from policysample._core.types import Array, PyTree, Shape
from policysample._kernels.gather import take_rows
from policysample.lazy import _ids
from policysample.lazy._host import HostRows


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A pytree of arrays and `HostRows`, its batch axes, and what is done to each of its rows.

    A transformation replaces arrays by others. So from then on, `origins` holds the identity that
    each array of the source and the arguments had.
    """

    source: PyTree
    batch_shape: Shape
    functions: tuple[Callable[..., Any], ...] = ()
    arguments: tuple[tuple[Any, ...], ...] = ()
    origins: Any = None

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.source, self.arguments, self.identities()), (self.batch_shape, self.functions)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Recipe":
        (batch_shape, functions), (source, arguments, origins) = static, children
        return cls(source, batch_shape, functions, arguments, origins)

    def identities(self) -> Any:
        """The identity of each array, as it was before any transformation."""
        return _identities((self.source, self.arguments)) if self.origins is None else self.origins

    def then(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> "Recipe":
        """This recipe, with one more function in its plan."""
        origins = None if self.origins is None else self.origins + _identities(arguments)
        plan = (*self.functions, function), (*self.arguments, arguments)
        return Recipe(self.source, self.batch_shape, *plan, origins)

    @property
    def hosts(self) -> list[HostRows]:
        """The parts of the source that stay on the host."""
        return [part for part in jax.tree.leaves(self.source, _is_host) if _is_host(part)]

    def over_source(self, on_host: Callable[[HostRows], Any], other: Callable[[Any], Any]) -> Any:
        """The source, with each part replaced."""
        return jax.tree.map(
            lambda x: on_host(x) if _is_host(x) else other(x), self.source, is_leaf=_is_host
        )

    def transform(self, row: PyTree) -> PyTree:
        """Run the plan on one row."""
        with user_code():
            for function, arguments in zip(self.functions, self.arguments, strict=True):
                row = function(row, *arguments)
        return row

    def row_type(self) -> PyTree:
        """Something with the shapes and dtypes of a finished row."""

        def array_row_type(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(x.shape[len(self.batch_shape) :], dtype)

        row = self.over_source(HostRows.example, array_row_type)
        if not self.functions:
            return row
        return jax.eval_shape(self.transform, row) if is_numeric(row) else self.transform(row)

    def gather(self, x: Any, ids: Any) -> Array:
        """The rows of one array of the source. An invalid id gives an arbitrary row."""
        if isinstance(x, np.ndarray) and not _ids.is_traced(ids):  # Send only these rows.
            return to_device(x[np.unravel_index(np.maximum(ids, 0), self.batch_shape)])
        return take_rows(x, ids, len(self.batch_shape))


def _identities(tree: PyTree) -> tuple[np.uint32, ...]:
    return tuple(
        np.uint32(0 if np.isscalar(x) else id(x) // 8 % 2**32) for x in jax.tree.leaves(tree)
    )


def to_device(rows: Any) -> Array:
    """`jnp.asarray`, refusing 64-bit numbers that it would wrap or make infinite."""
    if rows.dtype == np.float64 and not jax.config.jax_enable_x64:
        try:
            with np.errstate(over="raise"):
                rows = rows.astype(np.float32)
        except FloatingPointError:
            raise value_error(
                "the rows hold numbers beyond float32; turn on jax_enable_x64, or scale them"
            ) from None
    narrowed = jnp.asarray(rows)
    if rows.dtype != narrowed.dtype and rows.dtype.kind in "iu" and rows.size:
        limits = np.iinfo(narrowed.dtype)
        if rows.min() < limits.min or rows.max() > limits.max:
            raise value_error(
                f"the rows hold integers beyond {narrowed.dtype}; "
                "turn on jax_enable_x64, or leave that array out of the source"
            )
    return narrowed


def _is_host(part: object) -> bool:
    return isinstance(part, HostRows)


def is_numeric(tree: PyTree) -> bool:
    """Whether JAX can trace all of it."""
    leaves = jax.tree.leaves(tree)
    return all(hasattr(x, "dtype") and getattr(x.dtype, "kind", "") not in [*"OSU"] for x in leaves)


def difference(ours: Recipe, theirs: Recipe) -> str | None:
    """What sets two recipes apart, as far as can be told without their values."""
    by_value = ours.origins is not None or theirs.origins is not None

    def same(x: Any, y: Any) -> bool:
        if x is y or (np.isscalar(x) and np.isscalar(y)):
            return x is y or x == y
        return by_value and np.shape(x) == np.shape(y)

    def same_tree(a: PyTree, b: PyTree) -> bool:
        structures = {jax.tree.structure(a), jax.tree.structure(b)}
        return len(structures) == 1 and all(map(same, jax.tree.leaves(a), jax.tree.leaves(b)))

    if ours.batch_shape != theirs.batch_shape or not same_tree(ours.source, theirs.source):
        return "source"
    if ours.functions != theirs.functions or not same_tree(ours.arguments, theirs.arguments):
        return "plan"
    return None


def agreement(ours: Recipe, theirs: Recipe, ids: Any) -> Any:
    """For each id, whether two recipes with no `difference` make the same row.

    Where a transformation has replaced an array, its origin must agree, and so must its rows:
    every tensor that one compiled program makes has the same origin.
    """
    agree = np.ones(ids.shape, bool)
    arrays = (jax.tree.leaves((recipe.source, recipe.arguments)) for recipe in (ours, theirs))
    for x, y, first, second in zip(*arrays, ours.identities(), theirs.identities(), strict=True):
        if x is not y:
            agree = agree & (first == second)
    for x, y in zip(*map(jax.tree.leaves, (ours.source, theirs.source)), strict=True):
        if x is not y:
            equal = _equal(ours.gather(x, ids), theirs.gather(y, ids))
            agree = agree & equal.all(range(ids.ndim, equal.ndim))
    for x, y in zip(*map(jax.tree.leaves, (ours.arguments, theirs.arguments)), strict=True):
        if x is not y and not (np.isscalar(x) and np.isscalar(y)):
            agree = agree & _equal(x, y).all()
    return agree


def _equal(x: Any, y: Any) -> Array:
    return jnp.asarray((x == y) | ((x != x) & (y != y)))
