"""An environment from the two functions of a bare simulator."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from policysample import random
from policysample._core.arguments import as_count
from policysample._core.dtypes import strongly_typed
from policysample._core.errors import names_errors, type_error, user_code
from policysample._core.types import Array, PyTree
from policysample.envs._episodes import AutoReset, Snapshot, Transition
from policysample.envs._protocol import Env
from policysample.envs._specs import random_action, require_specs


class State(NamedTuple):
    """The state of a built-in environment, or of one from `define`.

    Attributes:
        physics: the simulator's own state. It is in gymnasium's order, `[4]` for `CartPole` and
            `[2]` for `Pendulum`.
        time: the number of steps taken in this episode, an int32 scalar.
    """

    physics: PyTree
    time: Array


@names_errors
def define(
    *,
    reset: Callable[[Array], tuple[PyTree, PyTree]],
    step: Callable[[Array, PyTree, PyTree], tuple[PyTree, ...]],
    action_spec: PyTree,
    time_limit: int | None = None,
    legal: Callable[[PyTree], PyTree] | None = None,
) -> Env:
    """Make an `Env` from a simulator. This adds the reset, the time limit and `final_obs`.

    Args:
        reset: `(key) -> (state, obs)`, which starts one episode from a JAX key.
        step: `(key, state, action) -> (state, obs, reward, terminated)`. A fifth result is the
            timestep's `info`, a dict of scalars.
        action_spec: the action space: a spec such as `Discrete`, or a dict or tuple of them.
        time_limit: the number of steps after which an episode is truncated, or None for no limit.
        legal: `(state) -> mask` of the actions that are allowed, or None if all are.

    Returns:
        The environment.

    Examples:
        >>> corridor = ps.envs.define(
        ...     reset=lambda key: (0, 0),
        ...     step=lambda key, x, action: (x + action, x + action, -1.0, x + action == 3),
        ...     action_spec=ps.envs.Discrete(2),
        ... )
        >>> state, _ = corridor.reset(jax.random.key(0))
        >>> print(corridor.step(jax.random.key(1), state, 1)[1].obs)
        1
    """
    for name, function in {"reset": reset, "step": step, "legal": legal or reset}.items():
        if not callable(function):
            raise type_error(f"{name} must be a function, got {function!r}")
    require_specs("action_spec", action_spec)
    limit = None if time_limit is None else as_count("time_limit", time_limit, least=1)
    return Defined(reset, step, legal, action_spec, limit)


class FromFunctions(AutoReset[State]):
    """`_reset`, `_step` and `_legal` are the functions that `define` takes."""

    @abc.abstractmethod
    def _reset(self, key: random.Key) -> tuple[PyTree, PyTree]:
        """A random first state, and its observation."""

    @abc.abstractmethod
    def _step(self, key: random.Key, state: PyTree, action: PyTree) -> tuple[PyTree, ...]:
        """The next state, its observation, the reward, whether it is terminal, and any info."""

    def _legal(self, state: PyTree) -> PyTree:
        return None

    def _first(self, key: random.Key) -> Snapshot:
        state, obs = jax.tree.map(strongly_typed, self._reset(key))
        return Snapshot(state, obs, self._legal(state))

    def _next(self, key: random.Key, state: PyTree, action: PyTree) -> tuple[Transition, Snapshot]:
        state, obs, reward, terminated, *info = self._step(key, state, action)
        final = Snapshot(state, obs, self._legal(state))
        return Transition(final, reward, terminated, False, *info), self._first(key)

    def _with_time(self, state: PyTree, time: Array) -> State:
        return State(state, time)


@dataclasses.dataclass(frozen=True, eq=False)
class Defined(FromFunctions):
    """The result of `define`."""

    own_reset: Callable[..., PyTree] = dataclasses.field(repr=False)
    own_step: Callable[..., PyTree] = dataclasses.field(repr=False)
    own_legal: Callable[..., PyTree] | None = dataclasses.field(repr=False)
    action_spec: PyTree = dataclasses.field()
    time_limit: int | None = dataclasses.field()

    def _reset(self, key: random.Key) -> tuple[PyTree, PyTree]:
        key = random.jax_key(key)
        with user_code():
            found = self.own_reset(key)
        if not isinstance(found, tuple) or len(found) != 2:
            raise type_error(f"reset must return (state, obs), got {_described(found)}")
        return found

    def _step(self, key: random.Key, state: PyTree, action: PyTree) -> tuple[PyTree, ...]:
        # The next episode starts from `key` itself.
        own_key = random.jax_key(random.fold_in(key, 0))
        with user_code():
            found = self.own_step(own_key, state, action)
        has_info = (
            isinstance(found, tuple) and len(found) == 5 and isinstance(found[4], dict | None)
        )
        if not (has_info or (isinstance(found, tuple) and len(found) == 4)):
            raise type_error(
                "step must return (state, obs, reward, terminated), and may add a dict of info, "
                f"got {_described(found)}"
            )
        found = jax.tree.map(strongly_typed, found)
        _require_alike(jax.eval_shape(self._first, key)[:2], found[:2])
        return found

    def _legal(self, state: PyTree) -> PyTree:
        with user_code():
            return self.own_legal and jax.tree.map(strongly_typed, self.own_legal(state))

    def _first_info(self, key: random.Key, state: PyTree) -> dict[str, Array] | None:
        def info() -> dict[str, Array] | None:
            return self._next(key, state, random_action(key, self.action_spec))[0].info

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(info))


def _require_alike(first: PyTree, later: PyTree) -> None:
    """A step's results are cast to the dtypes of `reset`'s, which must not drop their fractions."""

    def fits(x: Array, y: Array) -> bool:
        return x.shape == y.shape and _kind(x) >= _kind(y)

    same_structure = len({*map(jax.tree.structure, (first, later))}) == 1
    if not (same_structure and jax.tree.all(jax.tree.map(fits, first, later))):
        raise type_error(
            f"step must return a state and obs like those of reset, {_described(first)}, "
            f"got {_described(later)}"
        )


def _kind(x: Array) -> int:
    return 2 if jnp.issubdtype(x.dtype, jnp.floating) else int(x.dtype != bool)


def _described(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.typeof(x).str_short(), tree)
