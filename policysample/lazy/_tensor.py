"""The lazy tensor, and the operations on its ids."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.checks import check
from policysample._core.errors import named, names_errors, type_error, value_error
from policysample._core.types import PyTree
from policysample.lazy import _ids, _recipe
from policysample.lazy._ids import Ids
from policysample.lazy._recipe import Recipe


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _HostIds:
    """Hides ids from tracing, so that `materialize` is reached and can say what is wrong."""

    ids: Ids


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A lazy selection of rows: their ids, a shared source, and a plan. Make one with `of`.

    `t[index]` and `t.at[index].set(other)` take an integer, a slice, an array of integers or a
    mask, as NumPy does on the first axis. An index that is out of range raises `IndexError`. A
    traced index cannot raise, so its row materializes as NaN (or -1), and `set` skips it.

    Attributes:
        ids: each row's position in the source.
        shape: the shape that `materialize` gives, or a pytree of shapes.
        dtype: the dtype that `materialize` gives, or a pytree of dtypes.
        at: the indexer for `t.at[index].set(other)`.

    Examples:
        >>> t = ps.lazy.of(jnp.zeros((100, 3)))[::10]
        >>> t
        lazy.Tensor(10 rows of float32[100, 3])
        >>> len(t), t.shape
        (10, (10, 3))
    """

    _ids: Ids
    _recipe: Recipe
    # True if no id can be invalid. It is dropped at a JAX transformation, so that it never
    # changes the structure of a scan's carry.
    _all_valid: bool = False

    def tree_flatten(self) -> tuple[Any, None]:
        return (_HostIds(self._ids) if self._recipe.hosts else self._ids, self._recipe), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Tensor":
        ids, recipe = children
        return cls(ids.ids if isinstance(ids, _HostIds) else ids, recipe)

    @property
    def ids(self) -> Any:
        """Each row's position in the source, with its batch axes counted in row-major order."""
        return _ids.to_array(self._ids)

    @property
    @names_errors
    def shape(self) -> PyTree:
        """The shape that `materialize` gives, or a pytree of them. Ragged rows count as row 0."""
        batch = _ids.shape_of(self._ids)
        return jax.tree.map(lambda x: batch + np.shape(x), self._recipe.row_type())

    @property
    @names_errors
    def dtype(self) -> PyTree:
        """The dtype that `materialize` gives, or a pytree of them."""
        return jax.tree.map(lambda x: getattr(x, "dtype", np.dtype("O")), self._recipe.row_type())

    @property
    def at(self) -> "_At":
        """`t.at[index].set(other)` is a copy of `t` with the rows of `other` at `index`."""
        return _At(self, None)

    @names_errors
    def __len__(self) -> int:
        if not (shape := _ids.shape_of(self._ids)):
            raise type_error("one row has no length and no index; use lazy.map")
        return shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    @names_errors
    def __getitem__(self, index: Any) -> "Tensor":
        if isinstance(index, slice) and _ids.shape_of(self._ids):
            return dataclasses.replace(self, _ids=self._ids[index])
        where = self._positions(index)
        all_valid = self._all_valid and not _ids.is_traced(where)
        return Tensor(_ids.take(self._ids, where), self._recipe, all_valid)

    @names_errors
    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise type_error("it holds no data; call lazy.materialize(t) for an array")

    def __repr__(self) -> str:
        def describe(x: Any) -> str:
            return f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__

        source = self._recipe.over_source(
            lambda host: _Text(
                f"host {describe(host.source) if host.is_array else _describe_host(host)}"
            ),
            lambda x: _Text(describe(x)),
        )
        shape = (len(self._ids),) if isinstance(self._ids, range) else np.shape(self._ids)
        rows = f"{' x '.join(map(str, shape))} rows" if shape else "a row"
        names = (getattr(f, "__name__", type(f).__name__) for f in self._recipe.functions)
        return f"lazy.Tensor({rows} of {source!r}{''.join(f' -> {name}' for name in names)})"

    def _positions(self, index: Any) -> Any:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        if isinstance(index, tuple | str) or index is None or index is Ellipsis:
            raise type_error(f"an index selects rows, got {index!r}; use lazy.map within a row")
        if self._recipe.hosts and _ids.is_traced(index):
            refuse_tracing()
        return _ids.positions(index, len(self), from_end=True)

    def _compatible_ids(self, other: "Tensor") -> Any:
        """The ids of `other`, for use with this tensor's source and plan."""
        require_tensor(other)
        cause = _recipe.difference(self._recipe, other._recipe)
        agree = cause is None and _recipe.agreement(self._recipe, other._recipe, other.ids)
        if _ids.is_traced(agree):
            check("the tensors differ in source or plan", lambda: ~jnp.asarray(agree))
            return jnp.where(agree, other.ids, _ids.INVALID)
        if not np.all(agree):
            raise value_error(
                f"the tensors must have the same {cause or 'source and plan'}, got "
                f"{self!r} and {other!r}; derive both from one tensor, or materialize them first"
            )
        return other.ids


class _Text(str):
    __repr__ = str.__str__


def _describe_host(host: Any) -> str:
    return f"{type(host.source).__name__}[{host.shape[0]}]"


@dataclasses.dataclass(frozen=True)
class _At:
    tensor: Tensor
    index: Any

    def __getitem__(self, index: Any) -> "_At":
        return _At(self.tensor, index)

    def set(self, other: Tensor) -> Tensor:
        tensor = self.tensor
        with named("lazy.Tensor.at[].set"):
            where, new = tensor._positions(self.index), tensor._compatible_ids(other)
            wanted = where.shape + tensor.ids.shape[1:]
            if new.shape not in (wanted, (), (1,) * len(wanted)):
                raise value_error(
                    f"other must be one row or have rows of shape {wanted}, got {new.shape}"
                )
        return Tensor(_ids.put(tensor.ids, where, new), tensor._recipe)


def is_tensor(x: object) -> bool:
    """Whether `x` is a lazy tensor, for use as `is_leaf`."""
    return isinstance(x, Tensor)


def require_tensor(x: object) -> None:
    """Raise unless `x` is a lazy tensor."""
    if not isinstance(x, Tensor):
        raise type_error(f"expected a lazy tensor, got {type(x).__name__}; use lazy.of")


def refuse_tracing() -> NoReturn:
    """Raise the error for a host source in traced code."""
    raise type_error(
        "a host source cannot be read inside jit, scan or vmap; materialize the rows "
        "outside and pass them in, or load the source with jnp.asarray"
    )
