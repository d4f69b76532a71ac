"""gymnasium's spaces, as pytrees of its four simple ones, and their values as arrays."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.errors import type_error
from policysample._core.types import Array, PyTree
from policysample.envs._adapter import import_suite
from policysample.envs._specs import Box, Discrete, MultiBinary, MultiDiscrete

_SIMPLE = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")


def _kind(space: object) -> str | None:
    spaces = import_suite("gymnasium.spaces")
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
    """The shape of one action."""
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


def stacked(space: Any, rows: tuple[np.ndarray, ...]) -> np.ndarray:
    """Observations as a batch of `like(space)`, if they lose nothing by that or by `one_hot`."""
    if all(x.shape == space.shape for x in rows):
        given = np.array(rows)
        found = given.astype(_narrow(space), copy=False)
        is_kept = found.dtype.kind == "f" or (found == given).all()
        if is_kept and hasattr(space, "start"):
            labels = found - space.start
            is_kept = ((labels >= 0) & (labels < (space.nvec if space.shape else space.n))).all()
        if is_kept:
            return found
    misfit = next((x for x in rows if x.shape != space.shape), None)
    got = np.array(rows) if misfit is None else misfit
    raise ValueError(f"an observation does not fit {space}, got {got!r}")


def one_hot(space: Any, x: Array) -> Array:
    """A discrete observation is a label, which a network must not take for a quantity."""
    if not hasattr(space, "start"):
        return x
    labels = x.reshape(*x.shape[: x.ndim - len(space.shape)], -1)
    sizes, starts = np.ravel(space.nvec if space.shape else space.n), np.ravel(space.start)
    classes = [start + np.arange(size) for size, start in zip(sizes, starts, strict=True)]
    repeated = labels[..., np.repeat(np.arange(len(sizes)), sizes)]
    return repeated == jnp.broadcast_to(np.concatenate(classes).astype("i4"), repeated.shape)


def masks_like(spec: PyTree, mask: Any) -> PyTree:
    """The arrays of `Timestep.legal`, for an `info["action_mask"]`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, bool), as_legal(spec, mask))


def as_legal(spec: PyTree, mask: Any) -> PyTree:
    """`info["action_mask"]` as `Timestep.legal`. A `MultiDiscrete`'s masks may be joined."""
    if mask is None or isinstance(spec, Box):
        return None
    if isinstance(spec, dict) and isinstance(mask, dict) and mask.keys() <= spec.keys():
        return {key: as_legal(part, mask.get(key)) for key, part in spec.items()}
    if isinstance(spec, tuple) and isinstance(mask, tuple | list) and len(mask) == len(spec):
        return tuple(map(as_legal, spec, mask))
    if not isinstance(spec, dict | tuple) and not isinstance(mask, dict):
        flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves(mask)]) != 0
        if isinstance(spec, MultiDiscrete) and flat.size == sum(spec.size):
            return tuple(np.split(flat, np.cumsum(spec.size[:-1])))
        if flat.size == spec.size:
            return flat
    raise ValueError(f'info["action_mask"] does not fit the actions {spec}, got {mask!r}')
