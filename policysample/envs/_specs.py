"""Action spaces. Each one's `size` is the `size` argument of the heads that fit it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads, logits, random
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, PyTree

# Environments write the largest float32, or half of it, for "no bound".
_NO_BOUND = 2.0**126


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An action space in which an action is one integer in `[0, size)`.

    Attributes:
        size: the number of actions.
    """

    size: int


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """An action space in which an action is several integers, `[len(size)]`.

    Attributes:
        size: the number of classes of each integer.

    Examples:
        >>> ps.multi_categorical.output_size(ps.envs.MultiDiscrete((3, 5)).size)
        8
    """

    size: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class MultiBinary:
    """An action space of binary actions `[size]`, each 0 or 1. One that is not legal stays 0.

    Attributes:
        size: the number of binary actions.
    """

    size: int


@dataclasses.dataclass(frozen=True)
class Box:
    """An action space in which an action is real numbers `[size]` between bounds.

    Attributes:
        size: the number of dimensions.
        low: the lower bound: one number, or a tuple with one for each dimension.
        high: the upper bound, in the same form.

    Examples:
        >>> ps.envs.Pendulum().action_spec
        Box(size=1, low=-2.0, high=2.0)
    """

    size: int
    low: float | tuple[float, ...]
    high: float | tuple[float, ...]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Spell out the bounds. One of magnitude 2^126 or more, like the largest float32, is none.

        Returns:
            The lower and the upper bound of each dimension, float64 `[size]`, which are infinite
            where there is none.

        Raises:
            ValueError: if no action lies between them.
        """
        low, high = (np.asarray(x, np.float64) for x in (self.low, self.high))
        if not {low.shape, high.shape} <= {(), (1,), (self.size,)}:
            raise value_error(
                f"each bound must be one number, or one for each dimension, got {self}"
            )
        low, high = (np.where(abs(x) >= _NO_BOUND, np.copysign(np.inf, x), x) for x in (low, high))
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise value_error(f"no action lies between the bounds of {self}")
        return np.broadcast_to(low, self.size), np.broadcast_to(high, self.size)


def require_specs(name: str, spec: PyTree) -> None:
    """Refuse anything but the four specs, and dicts and tuples of them."""
    kinds = (Discrete, MultiDiscrete, MultiBinary, Box)
    if spec is None or not all(type(part) in kinds for part in jax.tree.leaves(spec)):
        names = ", ".join(kind.__name__ for kind in kinds)
        raise type_error(f"{name} must be made of {names}, got {spec!r}")


@public
def random_action(key: random.Key, action_spec: PyTree, legal: PyTree = None) -> PyTree:
    """Draw one environment's action, uniformly among the legal ones.

    A dimension of a `Box` with no bound is standard normal, and one with a single bound is that
    far inside it.

    Args:
        key: a JAX key or a `Stream`.
        action_spec: the action space.
        legal: the mask of legal actions as in `Timestep.legal`, or None.

    Returns:
        The action.

    Examples:
        >>> print(ps.envs.random_action(jax.random.key(0), ps.envs.Discrete(2), [False, True]))
        1
    """
    require_specs("action_spec", action_spec)
    match action_spec:
        case Discrete(size):
            zeros = jnp.zeros(size, jnp.float32)
            masked = zeros if legal is None else logits.mask(zeros, legal)
            return heads.categorical.sample(key, masked)
        case MultiDiscrete(sizes):
            masks = None if legal is None else tuple(legal)
            return jnp.stack(random_action(key, tuple(map(Discrete, sizes)), masks))
        case MultiBinary(size):
            is_on = random.uniform(key, size) < 0.5
            return (is_on if legal is None else is_on & jnp.asarray(legal, bool)).astype(jnp.int32)
        case Box():
            return _random_in(key, action_spec)
    structure: Any
    parts, structure = jax.tree.flatten(action_spec, is_leaf=lambda x: x is not action_spec)
    each = [None] * len(parts) if legal is None else structure.flatten_up_to(legal)
    return structure.unflatten(map(random_action, random.split(key, len(parts)), parts, each))


def _random_in(key: random.Key, box: Box) -> Array:
    has_low, has_high = np.isfinite(np.stack(box.bounds()))
    low, high = np.nan_to_num(box.bounds(), posinf=0, neginf=0).astype(np.float32)
    uniform, normal = random.uniform(key, box.size), random.normal(key, box.size)
    between = jnp.clip(low * (1 - uniform) + high * uniform, low, high)
    choices = [between, low + abs(normal), high - abs(normal)]
    return jnp.select([has_low & has_high, has_low, has_high], choices, normal)
