"""gymnasium's spaces, as pytrees of its four simple ones, and their values as arrays."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.checks import check
from policysample._core.errors import type_error
from policysample._core.extras import import_extra
from policysample._core.types import Array, PyTree, Shape
from policysample.envs._protocol import Box, Discrete, MultiBinary, MultiDiscrete

_SIMPLE = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")


def _kind(space: object) -> str | None:
    spaces = import_extra("gymnasium.spaces")
    kinds = (*_SIMPLE, "Dict", "Tuple")
    return next((name for name in kinds if isinstance(space, getattr(spaces, name))), None)


def as_tree(name: str, space: Any) -> PyTree:
    """A dict for a `Dict`, and a tuple for a `Tuple`."""
    match _kind(space):
        case "Dict":
            return {key: as_tree(f"{name}[{key!r}]", part) for key, part in space.items()}
        case "Tuple":
            return tuple(as_tree(f"{name}[{i}]", part) for i, part in enumerate(space))
        case None:
            raise type_error(
                f"{name} must be a {', '.join(_SIMPLE)}, Dict or Tuple, got "
                f"{type(space).__name__}; change it with one of gymnasium.wrappers"
            )
    return space


def spec_of(space: Any) -> Discrete | MultiDiscrete | MultiBinary | Box:
    """The spec of a simple action space, whose actions are flat and count from 0."""
    match _kind(space):
        case "Discrete":
            return Discrete(int(space.n))
        case "MultiDiscrete":
            return MultiDiscrete(tuple(space.nvec.ravel().tolist()))
        case "MultiBinary":
            return MultiBinary(math.prod(space.shape))
    if not np.issubdtype(space.dtype, np.floating):
        raise type_error(f"a Box of actions must hold floats, got {space}; use MultiDiscrete")
    return Box(space.low.size, *(tuple(x.ravel().tolist()) for x in (space.low, space.high)))


def action_shape(spec: Any) -> tuple[int, ...]:
    if isinstance(spec, Discrete):
        return ()
    return (len(spec.size) if isinstance(spec, MultiDiscrete) else spec.size,)


def is_action(spec: Any, x: np.ndarray) -> np.ndarray:
    """Which rows are actions, and not the NaN or -1 with which a head marks an invalid row."""
    sizes = 2 if isinstance(spec, MultiBinary) else spec.size
    valid = np.isfinite(x) if isinstance(spec, Box) else (x >= 0) & (x < sizes)
    return valid.reshape(len(x), -1).all(1)


def in_space(space: Any, spec: Any, x: Any) -> Any:
    """One action or a batch, as `space` holds it. Only a NumPy array is given its dtype."""
    x = x.reshape(x.shape[: x.ndim - len(action_shape(spec))] + space.shape)
    x = x if isinstance(x, jax.Array) else x.astype(space.dtype)
    if isinstance(spec, Box):
        return x.clip(*(np.broadcast_to(side, x.shape) for side in (space.low, space.high)))
    return x + np.broadcast_to(space.start, x.shape) if hasattr(space, "start") else x


def in_order(spaces: PyTree, action: PyTree) -> PyTree:
    """`action` with its keys in the order of the space's, which JAX would sort."""
    if type(spaces) is dict:
        return {key: in_order(part, action[key]) for key, part in spaces.items()}
    return tuple(map(in_order, spaces, action)) if type(spaces) is tuple else action


def like(space: Any) -> jax.ShapeDtypeStruct:
    """The array for a value of a simple space, in at most 32 bits."""
    return jax.ShapeDtypeStruct(space.shape, _narrow(space))


def _narrow(space: Any) -> str:
    return f"{space.dtype.kind}{min(space.dtype.itemsize, 4)}"


def nested_like(spaces: PyTree, obs: Any) -> PyTree:
    """`obs` in plain dicts and tuples, where gymnasium allows any mapping or sequence."""
    if type(spaces) is dict and isinstance(obs, Mapping) and obs.keys() == spaces.keys():
        return {key: nested_like(part, obs[key]) for key, part in spaces.items()}
    if type(spaces) is tuple:
        is_sequence = isinstance(obs, tuple | list) or getattr(obs, "ndim", 0) == 1
        if is_sequence and len(obs) == len(spaces):
            return tuple(map(nested_like, spaces, obs))
    return obs


def with_values(spaces: PyTree, obs: Any) -> Iterator[tuple[Any, Any]]:
    """Each simple space and its array, of the parts of `obs` that have the right shape."""
    with contextlib.suppress(TypeError, ValueError):
        structure: Any
        simple, structure = jax.tree.flatten(spaces)
        for space, x in zip(simple, structure.flatten_up_to(obs), strict=True):
            x = x if isinstance(x, jax.Array) else np.asarray(x)
            if x.dtype.kind in "biuf" and x.shape[x.ndim - len(space.shape) :] == space.shape:
                yield space, x


def stacked(space: Any, rows: tuple[np.ndarray, ...]) -> np.ndarray:
    """Observations as a batch of `like(space)`, if they lose nothing by that or by `one_hot`."""
    if all(x.shape == space.shape for x in rows):
        obs = np.array(rows)
        narrow = obs.astype(_narrow(space), copy=False)
        if (narrow.dtype.kind == "f" or (narrow == obs).all()) and not outside(space, obs).any():
            return narrow
    misfit = next((x for x in rows if x.shape != space.shape), None)
    culprit = np.array(rows) if misfit is None else misfit
    raise ValueError(f"an observation does not fit {space}, got {culprit!r}")


def outside(space: Any, x: Any) -> Any:
    """Which observations hold a label that a discrete space lacks, and so have no one-hot."""
    if not hasattr(space, "start"):
        return np.False_
    counts = space.nvec if space.shape else space.n
    first, last = (np.broadcast_to(y, x.shape) for y in (space.start, space.start + (counts - 1)))
    return ((x < first) | (x > last)).any(tuple(range(x.ndim - len(space.shape), x.ndim)))


def inside(space: Any, x: np.ndarray) -> np.ndarray:
    """Any integers as labels of a discrete space. Other observations are left as they are."""
    if not hasattr(space, "start"):
        return x
    return (space.start + x % (space.nvec if space.shape else space.n)).astype(x.dtype)


def one_hot(space: Any, x: Array) -> Array:
    """A discrete observation is a label, which a network must not take for a quantity."""
    if not hasattr(space, "start"):
        return x
    labels = x.reshape(*x.shape[: x.ndim - len(space.shape)], -1)
    sizes, starts = np.ravel(space.nvec if space.shape else space.n), np.ravel(space.start)
    classes = [start + np.arange(size) for size, start in zip(sizes, starts, strict=True)]
    repeated = labels[..., np.repeat(np.arange(len(sizes)), sizes)]
    return repeated == jnp.broadcast_to(np.concatenate(classes).astype("i4"), repeated.shape)


def as_legal(spec: PyTree, mask: Any, batch: Shape = ()) -> PyTree:
    """`info["action_mask"]` as `Timestep.legal`: one mask, or with a `batch` a vector env's too."""
    if mask is None or isinstance(spec, Box):
        return None
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        if mask.shape != batch:
            return as_legal(spec, tuple(mask), batch)
        # A vector environment keeps tuples row by row, with None where an episode has ended.
        rows = [as_legal(spec, row) for row in mask]
        anything = jax.tree.map(np.ones_like, next((x for x in rows if x is not None), None))
        return jax.tree.map(lambda *x: np.stack(x), *(anything if x is None else x for x in rows))
    if isinstance(spec, dict) and isinstance(mask, Mapping):
        # Beside each key, a vector environment has `_key`, which says which rows gave it.
        if mask.keys() <= {*spec, *(f"_{key}" for key in spec if batch)}:
            return {key: as_legal(part, mask.get(key), batch) for key, part in spec.items()}
    elif isinstance(spec, tuple) and isinstance(mask, tuple | list) and len(mask) == len(spec):
        return tuple(as_legal(part, x, batch) for part, x in zip(spec, mask, strict=True))
    elif not isinstance(spec, dict | tuple) and not isinstance(mask, Mapping):
        sizes = spec.size if isinstance(spec, MultiDiscrete) else (spec.size,)
        if (flat := _joined(_pieces(mask), sizes, batch)) is not None:
            return _as_flags(spec, flat, sizes)
    raise ValueError(f'info["action_mask"] does not fit the actions {spec}, got {mask!r}')


def _pieces(mask: Any) -> list[Any]:
    """The arrays of a mask. A rectangular list is one array, which may be a batch."""
    if isinstance(mask, np.ndarray | jax.Array):
        return [mask]
    if not isinstance(mask, tuple | list):
        return [np.asarray(mask)]
    pieces = [x for part in mask for x in _pieces(part)]
    is_one = len(pieces) == len(mask) and len({x.shape for x in pieces}) == 1
    if is_one and (isinstance(mask, list) or not pieces[0].ndim):
        return [_numpy_of(pieces).stack(pieces)]
    return pieces


def _joined(pieces: list[Any], sizes: tuple[int, ...], batch: Shape) -> Any:
    """The pieces side by side, `[sum(sizes)]` or a batch of those, or None if they do not fit."""
    total, width = sum(x.size for x in pieces), sum(sizes)
    rows = () if total == width else batch
    if total != math.prod(rows) * width or any(x.shape[: len(rows)] != rows for x in pieces):
        return None
    pieces = [x.reshape(*rows, total and x.size * width // total) for x in pieces]
    if len(pieces) == 1:
        return pieces[0]
    # Masks in another order than their choices would add up to the same width.
    if len(sizes) > 1 and not {*accumulate(x.shape[-1] for x in pieces)} <= {*accumulate(sizes)}:
        return None
    return _numpy_of(pieces).concatenate(pieces, -1)


def _as_flags(spec: Any, flat: Any, sizes: tuple[int, ...]) -> PyTree:
    flags = flat != 0
    problem = (
        'info["action_mask"] must hold 1 where an action may be taken and 0 where not; for '
        "MultiBinary, write 1 in place of gymnasium's 2, and force an action on inside your step"
    )
    if isinstance(flat, jax.core.Tracer):
        check(problem, lambda: ((flat != 0) & (flat != 1)).any(-1))
    elif flat.dtype != bool and (flat != flags.astype(flat.dtype)).any():
        raise ValueError(f"{problem}, got {flat!r}")
    if isinstance(spec, MultiBinary):
        return flags
    parts = [flags[..., end - n : end] for n, end in zip(sizes, accumulate(sizes), strict=True)]
    return tuple(map(_or_first, parts)) if isinstance(spec, MultiDiscrete) else _or_first(flags)


def _or_first(flags: Any) -> Any:
    """Where a mask allows nothing, gymnasium takes the first action."""
    if isinstance(flags, np.ndarray) and flags.ndim == 1 and flags.any():
        return flags
    is_first = np.broadcast_to(np.arange(flags.shape[-1]) == 0, flags.shape)
    return flags | (is_first & ~flags.any(-1, keepdims=True))


def _numpy_of(arrays: list[Any]) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np
