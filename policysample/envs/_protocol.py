"""What an agent may ask of an environment, and the action spaces.

A space's `size` is the `size` argument of the heads that fit it.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads, logits, random
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, PyTree
from policysample.random import Key

# Environments write the largest float32, or half of it, for "no bound".
_NO_BOUND = 2.0**126


class Timestep(NamedTuple):
    """What an environment's `reset` or `step` returns to the agent.

    Attributes:
        obs: the observation to act on next, an array or any pytree of arrays. When an episode has
            just ended, it is the first observation of the new one.
        reward: the scalar reward for the action just taken. It is 0 after `reset`.
        terminated: a boolean scalar, true if the episode reached a terminal state.
        truncated: a boolean scalar, true if the episode was cut off, as by a time limit. Its value
            should then be bootstrapped from `final_obs`.
        final_obs: the observation that the action led to, before any reset. Within an episode, it
            equals `obs`.
        legal: a boolean mask `[size]` of the actions allowed at `obs`, or None if all are allowed.
            `MultiDiscrete` has a tuple of masks. Nested specs have masks nested in the same way,
            with None for a part that has no mask.
        info: a dict of scalars, such as `{"success": ...}`, or None. The agents report the mean of
            each value at the ends of episodes.
        final_legal: the mask at `final_obs`, which a value-based agent needs after a truncation.
    """

    obs: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: PyTree
    legal: PyTree = None
    info: dict[str, Array] | None = None
    final_legal: PyTree = None


@runtime_checkable
class Env(Protocol):
    """The protocol for an environment, which resets itself at the end of an episode.

    Any object with these three members will do. It must be hashable, as a frozen dataclass is, to
    be a static argument of `jax.jit`. It may also have `render(state)`, which returns an image
    for `save_episode`, and `time_limit`, the most steps of an episode or None, as ours all do.

    - `key`: a JAX key or a `Stream`.
    """

    @property
    def action_spec(self) -> PyTree:
        """The actions that `step` takes: a spec such as `Discrete`, or a dict or tuple of them."""

    def reset(self, key: Key, /) -> tuple[PyTree, Timestep]:
        """Return the state, which is any pytree, and the first `Timestep` of a new episode."""

    def step(self, key: Key, state: PyTree, action: PyTree, /) -> tuple[PyTree, Timestep]:
        """Return the next `state` and a `Timestep` after one environment's `action`.

        If that ends the episode, the state and `obs` belong to a new one, which `key` also draws.
        """


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An action space in which an action is one integer in `[0, size)`."""

    size: int


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """An action space in which an action is `len(size)` integers, each below its own `size`.

    Examples:
        >>> ps.multi_categorical.output_size(ps.envs.MultiDiscrete((3, 5)).size)
        8
    """

    size: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class MultiBinary:
    """An action space of `size` binary actions, each 0 or 1. One that is not legal stays 0."""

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
        """Return the lower and upper bounds, float64 `[size]`, infinite where there is none.

        One of magnitude 2^126 or more, like the largest float32, is none.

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
    """Return one environment's action from `action_spec`, uniform among the legal ones.

    `key` is a JAX key or a `Stream`, and `legal` is as in `Timestep`. A dimension of a `Box` with
    no bound is standard normal, and one with a single bound is that far inside it.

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
    part_masks = [None] * len(parts) if legal is None else structure.flatten_up_to(legal)
    return structure.unflatten(map(random_action, random.split(key, len(parts)), parts, part_masks))


def _random_in(key: random.Key, box: Box) -> Array:
    has_low, has_high = np.isfinite(np.stack(box.bounds()))
    low, high = np.nan_to_num(box.bounds(), posinf=0, neginf=0).astype(np.float32)
    uniform, normal = random.uniform(key, box.size), random.normal(key, box.size)
    between = jnp.clip(low * (1 - uniform) + high * uniform, low, high)
    choices = [between, low + abs(normal), high - abs(normal)]
    return jnp.select([has_low & has_high, has_low, has_high], choices, normal)
