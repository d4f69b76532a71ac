"""Make lazy tensors from a source and from each other. Nothing here reads a host source."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_count
from policysample._core.errors import names_errors, type_error, user_code, value_error
from policysample._core.types import ArrayLike, PyTree, Shape
from policysample.lazy import _ids, _recipe
from policysample.lazy._host import HostRows, is_host_source
from policysample.lazy._recipe import Recipe
from policysample.lazy._tensor import Tensor, is_tensor, refuse_tracing, require_tensor

MAX_ROWS = 2**31 - 1


@names_errors
def of(source: PyTree, *, ids: ArrayLike | None = None, batch_axes: int = 1) -> Tensor:
    """Make a lazy tensor over the rows of `source`, of which there may be up to 2**31 - 1.

    Args:
        source: an array, a host source, or a pytree of them with equal numbers of rows. A host
            source is read only as its rows are needed. It is a `np.memmap`, an h5py data set, or
            any other object with `__len__` and a `__getitem__` that takes one int. Dicts, lists
            and tuples are pytrees.
        ids: the rows to take, as integers of any shape. None takes every row, in order.
        batch_axes: how many leading axes count rows, such as 2 for `[time, environment, ...]`.

    Returns:
        A `Tensor` that materializes to `[rows, ...]`, or to `[*ids.shape, ...]` if `ids` is given.

    Raises:
        IndexError: if an id that is not traced is out of range.

    Examples:
        >>> t = ps.lazy.of({"obs": jnp.zeros((16, 8, 3)), "done": jnp.ones((16, 8))}, batch_axes=2)
        >>> t[:5].shape
        {'done': (5,), 'obs': (5, 3)}
    """
    batch_axes = as_count("batch_axes", batch_axes, least=1)
    leaves, structure = jax.tree.flatten_with_path(source, is_leaf=is_tensor)
    parts = {f"source{jax.tree_util.keystr(path)}": part for path, part in leaves}
    parts = {name: _as_part(name, part, batch_axes) for name, part in parts.items()}
    recipe = Recipe(jax.tree.unflatten(structure, parts.values()), _batch_shape(parts, batch_axes))
    rows = math.prod(recipe.batch_shape)
    if rows > MAX_ROWS:
        raise value_error(f"source may have at most {MAX_ROWS} rows, got {rows}")
    if ids is None:
        xp = _ids.namespace(*parts.values())
        return Tensor(
            range(rows) if recipe.hosts else xp.arange(rows, dtype=np.int32), recipe, True
        )
    if recipe.hosts and _ids.is_traced(ids):
        refuse_tracing()
    return Tensor(_ids.positions(ids, rows, from_end=False).astype(np.int32), recipe)


def _as_part(name: str, part: Any, batch_axes: int) -> Any:
    if is_host_source(part) and not is_tensor(part):
        return HostRows(part, batch_axes)
    if isinstance(part, jax.Array | np.ndarray):
        return part
    if hasattr(part, "keys"):
        advice = "; make a dict of its entries"
    else:
        advice = "; a list is a pytree, so make it an array" if np.isscalar(part) else ""
    raise type_error(
        f"{name} must be an array or a host source, got {type(part).__name__}"
        + ("; open a file with np.load(path, mmap_mode='r')" if _is_path(name, part) else advice)
    )


def _is_path(name: str, part: object) -> bool:
    return hasattr(part, "__fspath__") or (name == "source" and isinstance(part, str))


def _batch_shape(parts: dict[str, Any], batch_axes: int) -> Shape:
    if not parts:
        raise value_error("source must hold at least one array")
    first = next(iter(parts))
    expected = parts[first].shape[:batch_axes]
    for name, part in parts.items():
        if len(part.shape) < batch_axes:
            raise value_error(f"{name} must have {batch_axes} batch axes, got shape {part.shape}")
        if part.shape[:batch_axes] != expected:
            raise value_error(
                f"sources must have equal lengths, but {first} has {expected} rows "
                f"and {name} has {part.shape[:batch_axes]}"
            )
    return expected


@names_errors
def map(t: Tensor, fn: Callable[..., Any], *args: Any) -> Tensor:
    """Return a `Tensor` with the ids of `t`, whose rows become `fn(row, *args)`.

    `fn` is a JAX function of one row, which runs under `vmap` when the rows are materialized. Host
    rows of differing shapes are passed to it one at a time. `args` are the same for every row, and
    may be traced and differentiated.

    Examples:
        >>> t = ps.lazy.map(ps.lazy.of(jnp.arange(5)), jnp.multiply, 10)
        >>> print(ps.lazy.materialize(t[-2:]))
        [30 40]
    """
    require_tensor(t)
    if not callable(fn):
        raise type_error(f"fn must be a function of one row, got {type(fn).__name__}")
    return dataclasses.replace(t, _recipe=t._recipe.then(fn, args))


@names_errors
def concatenate(ts: Iterable[Tensor]) -> Tensor:
    """Return a `Tensor` with the rows of each of `ts` in turn.

    The tensors must have the same source and the same plan, or `ValueError` is raised.

    Examples:
        >>> t = ps.lazy.of(jnp.arange(10))
        >>> print(ps.lazy.materialize(ps.lazy.concatenate([t[8:], t[:1]])))
        [8 9 0]
    """
    with user_code():  # `ts` may be a generator.
        tensors = list(ts)
    if not tensors:
        raise value_error("ts must hold at least one tensor")
    require_tensor(tensors[0])
    parts = [tensors[0]._compatible_ids(t) for t in tensors]
    parts = [part if part.ndim else part[None] for part in parts]
    if len({part.shape[1:] for part in parts}) > 1:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise value_error(f"ids must agree after their first axis, got shapes {shapes}")
    return Tensor(_ids.namespace(*parts).concatenate(parts), tensors[0]._recipe)


@names_errors
def repeat(t: Tensor, n: int) -> Tensor:
    """Return a `Tensor` with `n` copies of each row of `t`, as `np.repeat`. `n` is static.

    Examples:
        >>> print(ps.lazy.materialize(ps.lazy.repeat(ps.lazy.of(jnp.array([7, 8])), 2)))
        [7 7 8 8]
    """
    require_tensor(t)
    ids = t.ids if t.ids.ndim else t.ids[None]
    return Tensor(ids.repeat(as_count("n", n), axis=0), t._recipe)


@names_errors
def equal(a: Tensor, b: Tensor) -> Any:
    """Return whether `a` and `b` hold the same row of the same source and plan, at each position.

    Different rows are unequal even if they hold the same numbers. The tensors' ids have one shape,
    which is the result's, or one of them is a single row.

    Examples:
        >>> t = ps.lazy.of(jnp.zeros(3))
        >>> print(ps.lazy.equal(t, t[::-1]))
        [False  True False]
    """
    require_tensor(a)
    require_tensor(b)
    ours, theirs = a.ids, b.ids
    if ours.ndim and theirs.ndim and ours.shape != theirs.shape:
        raise value_error(
            f"ids must have one shape, or one tensor be a single row, "
            f"got {ours.shape} and {theirs.shape}"
        )
    same = (ours == theirs) & (ours != _ids.INVALID)
    if _recipe.difference(a._recipe, b._recipe):
        return jnp.zeros(same.shape, bool)
    return jnp.asarray(same & _recipe.agreement(a._recipe, b._recipe, theirs))
