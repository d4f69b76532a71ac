"""The adapter for gymnasium, and the copies of an environment that it steps on the host.

A compiled program holds a *handle* for each copy. Its token changes at every step, so a handle that
is used twice, or that comes from another process, finds no copy and gets a new one.
"""

import collections
import contextlib
import functools
import itertools
import operator
import secrets
import weakref
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample import random
from policysample._core.checks import check
from policysample._core.errors import named, names_errors, type_error, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.types import Array, PyTree
from policysample._kernels.host import call_on_rows
from policysample.envs import _spaces
from policysample.envs._protocol import Timestep

# A program never says that it is done with a copy, so the least recently stepped ones are closed.
BATCHES_KEPT = 8
_MOST_REMEMBERED = 2**16
# A token in two words, a seed, and a checksum of the first observation, which is 0 after a step.
HANDLE = jax.ShapeDtypeStruct((4,), np.uint32)


class HostState(NamedTuple):
    """The state of a `Gymnasium` environment, which refers to a copy on the host.

    Attributes:
        handle: which copy, at which of its steps.
        seen: the latest observation and mask.
        restarted: whether its copy was gone, so that a new episode has just begun in a new one.
    """

    handle: Array
    seen: PyTree
    restarted: Array


class Gymnasium:
    """An adapter for a gymnasium environment. One call to the host steps all the rows of a `vmap`.

    Discrete observations become one-hot, actions are flat and count from 0, and
    `info["action_mask"]` is `Timestep.legal`. A copy cannot be stored or wound back, so a state
    that was already stepped, closed or loaded has lost its episode. `resume` gives it a new one, as
    the agents do before each update. A `step` from it does the same, and reports a truncation.

    Args:
        make: a function with no arguments that returns a new environment, or a registered name.

    Attributes:
        action_spec: the action space.
        name: the name that `ps.envs.make` takes, or None if `make` is a function.
        time_limit: the steps of its `TimeLimit` wrapper, or None if it has none.
        updating_wrappers: the names of the wrappers whose running statistics are not frozen. The
            agents refuse those, since no other copy and no stored policy has the same statistics.

    Examples:
        >>> ps.envs.Gymnasium("FrozenLake-v1").action_spec
        Discrete(size=4)
    """

    @names_errors
    def __init__(self, make: Callable[[], Any] | str) -> None:
        gymnasium = import_extra("gymnasium")
        self.name = f"gymnasium:{make}" if isinstance(make, str) else None
        if isinstance(make, str):
            make = functools.partial(_make_by_name, gymnasium, make)
        if not callable(make):
            raise type_error(
                "make must be a function that returns a new environment, such as "
                f"lambda: gymnasium.make(name), got {type(make).__name__}"
            )
        with contextlib.nullcontext() if self.name else user_code():
            sample, other = make(), make()
        if not isinstance(sample, gymnasium.Env):
            raise type_error(
                f"make must return one gymnasium.Env, got {type(sample).__name__}; "
                "the adapter makes as many copies as it needs"
            )
        if sample.unwrapped is other.unwrapped:
            raise value_error(
                "make returned one environment twice, and each copy needs its own; "
                "call gymnasium.make or the class inside it"
            )
        with contextlib.closing(sample), contextlib.closing(other):
            with user_code():
                first = sample.reset(seed=0)
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
                raise type_error(f"reset must return (obs, info), got {first!r}")
            self._simulators = Simulators(make, sample, first[1])
            self._description = f"{sample}, {sample.observation_space}, {sample.action_space}"
        self.action_spec = self._simulators.action_spec
        layers = [sample]
        while isinstance(layers[-1], gymnasium.Wrapper):
            layers.append(layers[-1].env)
        limited = (x for x in layers if isinstance(x, gymnasium.wrappers.TimeLimit))
        self.time_limit: int | None = min((x._max_episode_steps for x in limited), default=None)
        self.updating_wrappers = tuple(type(x).__name__ for x in layers if _updates_statistics(x))

    def __repr__(self) -> str:
        return f"Gymnasium({self.name or self._description})"

    def reset(self, key: random.Key) -> tuple[HostState, Timestep]:
        """Return the state and the first `Timestep` of a new copy, which `key` seeds."""
        like = HANDLE, self._simulators.like
        handle, seen = call_on_rows(self._on_host("reset"), like, random.bits(key, 1))
        no = jnp.array(False)
        return HostState(handle, seen, no), self._timestep(seen, seen, jnp.float32(0), no, no)

    def step(self, key: random.Key, state: HostState, action: PyTree) -> tuple[HostState, Timestep]:
        """Return the next `state` and `Timestep`. A copy has its own randomness, and ignores `key`.

        An `action` that is NaN or out of range ends its episode with a reward of NaN.
        """
        action = jax.tree.map(lambda _, x: jnp.asarray(x), self.action_spec, action)
        expected = jax.tree.map(_spaces.action_shape, self.action_spec)
        if (shapes := jax.tree.map(jnp.shape, action)) != expected:
            with named("envs.Gymnasium.step"):
                raise value_error(
                    f"action must have shape {expected}, got {shapes}; "
                    "use jax.vmap for several environments"
                )
        seen, scalars = self._simulators.like, [((), jnp.float32), ((3,), bool)]
        like = Outcome(HANDLE, seen, seen, *(jax.ShapeDtypeStruct(*x) for x in scalars))
        handle, seen, final, reward, flags = call_on_rows(
            self._on_host("step"), like, state.handle, action
        )
        terminated, truncated, restarted = flags
        final = jax.tree.map(functools.partial(jnp.where, restarted), state.seen, final)
        timestep = self._timestep(seen, final, reward, terminated, truncated)
        return HostState(handle, seen, restarted), timestep

    def resume(self, state: HostState, timestep: Timestep) -> tuple[HostState, Timestep]:
        """Return one environment's `state` and latest `timestep`, in an episode that can go on.

        If its own was lost, the state is `restarted`, and the timestep is truncated.
        """
        like = HANDLE, self._simulators.like, jax.ShapeDtypeStruct((), bool)
        handle, seen, is_lost = call_on_rows(self._on_host("resume"), like, state.handle)
        cut = timestep._replace(
            obs=self.from_gymnasium(seen[0]), legal=seen[1], truncated=jnp.array(True)
        )
        timestep = jax.tree.map(functools.partial(jnp.where, is_lost), cut, timestep)
        return HostState(handle, seen, state.restarted | is_lost), timestep

    def render(self, state: HostState) -> np.ndarray:
        """Return an RGB image of one environment's latest `state`. It cannot be put under `jit`."""
        return self._on_host("render")(np.asarray(state.handle))

    def close(self) -> None:
        """Close every copy. The adapter can still be used."""
        self._on_host("close")()

    @property
    def gymnasium_obs(self) -> PyTree:
        """The shapes and dtypes of one observation as gymnasium gives it."""
        return self._simulators.like[0]

    def from_gymnasium(self, obs: PyTree) -> PyTree:
        """Return gymnasium's `obs`, one or a batch, as a `Timestep` has it."""
        return jax.tree.map(
            lambda space, x: _spaces.one_hot(space, jnp.asarray(x)), self._spaces_in(obs), obs
        )

    def read(self, obs: Any, mask: Any) -> tuple[PyTree, PyTree]:
        """Return gymnasium's `obs` in plain dicts and tuples, and its `mask` as `Timestep.legal`.

        They may be one environment's or a vector environment's.

        Raises:
            ValueError: if a discrete observation lies outside its space, or the mask does not fit.
        """
        spaces, batch = self._spaces_in(obs), ()
        obs = _spaces.nested_like(spaces, obs)
        for space, x in _spaces.with_values(spaces, obs):
            batch = x.shape[: x.ndim - len(space.shape)]
            if not isinstance(x, jax.core.Tracer) and _spaces.outside(space, np.asarray(x)).any():
                raise value_error(f"an observation does not fit {space}, got {x!r}")
        return obs, _spaces.as_legal(self.action_spec, mask, batch)

    def to_gymnasium(self, action: PyTree) -> PyTree:
        """Return an `action` of `action_spec`, one or a batch, as gymnasium takes it."""
        space = self._simulators.action_space
        action = jax.tree.map(_spaces.in_space, space, self.action_spec, action)
        return _spaces.in_order(space, action)

    def _outside(self, obs: PyTree) -> Array:
        """Which of gymnasium's traced observations `read` would refuse."""
        by_leaf = jax.tree.map(_spaces.outside, self._spaces_in(obs), obs)
        rows = jnp.asarray(jax.tree.reduce(operator.or_, by_leaf))
        check("an observation lies outside its discrete space", lambda: rows)
        return rows

    def _inside(self, obs: PyTree) -> PyTree:
        """Made-up observations, with each label moved into its discrete space."""
        return jax.tree.map(_spaces.inside, self._spaces_in(obs), obs)

    def _spaces_in(self, obs: Any) -> PyTree:
        """The observation's spaces, of which a policy with `obs_keys` is given only some."""
        spaces = self._simulators.obs_space
        if type(spaces) is dict and isinstance(obs, Mapping) and obs.keys() < spaces.keys():
            return {key: spaces[key] for key in obs}
        return spaces

    def _on_host(self, method: str) -> Callable[..., PyTree]:
        return functools.partial(self._simulators.call, method)

    def _timestep(self, seen: PyTree, final: PyTree, *scalars: Array) -> Timestep:
        reward, terminated, truncated = scalars
        obs, final_obs = self.from_gymnasium(seen[0]), self.from_gymnasium(final[0])
        return Timestep(obs, reward, terminated, truncated, final_obs, seen[1], None, final[1])


def _updates_statistics(layer: Any) -> bool:
    """gymnasium's normalizing wrappers have a switch. Copies of them may hold only the moments."""
    if hasattr(layer, "update_running_mean"):
        return bool(layer.update_running_mean)
    is_wrapper = layer is not layer.unwrapped
    return is_wrapper and any(type(x).__name__ == "RunningMeanStd" for x in vars(layer).values())


def _make_by_name(gymnasium: Any, name: str) -> Any:
    # gymnasium would import the module of `module:name`, and a run's file may hold the name.
    if ":" in name:
        raise value_error(f"{name!r} names a module; import it, and pass a function that makes it")
    try:
        return gymnasium.make(name, disable_env_checker=True)
    except gymnasium.error.Error as error:
        raise value_error(f"gymnasium cannot make {name!r}: {error}") from error


class Outcome(NamedTuple):
    """The results of a step. `seen` and `final` are `(obs, legal)`, after and before any reset."""

    handle: PyTree
    seen: PyTree
    final: PyTree
    reward: PyTree
    flags: PyTree  # Terminated, truncated and restarted.


# An environment, and the leaves of its latest `(obs, legal)`.
_Copy = tuple[Any, list[np.ndarray]]


class Simulators:
    """The copies of one environment. `sample` is one, from which the spaces are read."""

    def __init__(self, make: Callable[[], Any], sample: Any, info: dict[str, Any]) -> None:
        self._make = make
        self.obs_space = _spaces.as_tree("observation_space", sample.observation_space)
        self.action_space = _spaces.as_tree("action_space", sample.action_space)
        self.action_spec = jax.tree.map(_spaces.spec_of, self.action_space)
        legal = _spaces.as_legal(self.action_spec, info.get("action_mask"))
        legal = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, bool), legal)
        self.like = jax.tree.map(_spaces.like, self.obs_space), legal
        self._structure: Any = jax.tree.structure(self.like)
        self._copies: collections.OrderedDict[int, _Copy] = collections.OrderedDict()
        self._closed: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._tokens, self._largest_batch = itertools.count(secrets.randbits(62)), 1
        # XLA calls from any thread, and a simulator may be bound to the one that made it.
        self._thread = ThreadPoolExecutor(1, "gymnasium")
        weakref.finalize(self, _close_all, self._copies)

    def call(self, method: str, *args: Any) -> PyTree:
        """Call one of the other methods, in the thread that made the copies."""

        def on_cpu() -> PyTree:
            # As in JAX's own callbacks: a simulator that called the waiting GPU would hang.
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                return getattr(self, method)(*args)

        return self._thread.submit(on_cpu).result()

    def reset(self, seeds: np.ndarray) -> tuple[np.ndarray, PyTree]:
        """The handles of new copies, and their `(obs, legal)`."""
        handles, seen = [], []
        for (seed,) in seeds.tolist():
            _, first = self._copies[token := next(self._tokens)] = self._new(seed)
            handles.append((token % 2**32, token >> 32, seed, _checksum(first)))
            seen.append(first)
        self._close_oldest(len(seeds))
        return np.array(handles, np.uint32), self._stacked(seen)

    def step(self, handles: np.ndarray, actions: PyTree) -> Outcome:
        """Step each handle's copy, and reset those whose episodes end."""
        valid = jax.tree.leaves(jax.tree.map(_spaces.is_action, self.action_spec, actions))
        actions = jax.tree.map(_spaces.in_space, self.action_space, self.action_spec, actions)
        structure: Any
        parts, structure = jax.tree.flatten(actions)
        per_copy = map(structure.unflatten, zip(*parts, strict=True))
        per_copy = map(functools.partial(_spaces.in_order, self.action_space), per_copy)
        rows = zip(handles.tolist(), per_copy, np.ravel(np.all(valid, 0)).tolist(), strict=True)
        uses: dict[int, int] = {}
        outcomes = [self._step(*row, uses) for row in rows]
        self._close_oldest(len(handles))
        words, seen, final, rewards, flags = zip(*outcomes, strict=True)
        both = self._stacked(seen), self._stacked(final)
        return Outcome(np.array(words, "u4"), *both, np.array(rewards, "f4"), np.array(flags, bool))

    def resume(self, handles: np.ndarray) -> tuple[np.ndarray, PyTree, np.ndarray]:
        """Handles that can be stepped, their `(obs, legal)`, and which have a new episode."""
        uses: dict[int, int] = {}
        words, seen, restarted = [], [], []
        for handle in handles.tolist():
            token, copy, is_lost = self._take(handle, uses)
            self._copies[token] = copy
            first = _checksum(copy[1]) if is_lost else handle[3]
            words.append((token % 2**32, token >> 32, handle[2], first))
            seen.append(copy[1])
            restarted.append(is_lost)
        self._close_oldest(len(handles))
        return np.array(words, "u4"), self._stacked(seen), np.array(restarted, bool)

    def render(self, handle: np.ndarray) -> np.ndarray:
        """An image of the copy of a handle that has not been stepped."""
        env = self._copies[int(handle[0]) | int(handle[1]) << 32][0].unwrapped
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError(f"{env} has nothing to draw: it has no render mode rgb_array")
        env.render_mode = "rgb_array"
        return env.render()

    def close(self) -> None:
        self._closed.clear()
        _close_all(self._copies)

    def _take(self, handle: list[int], uses: dict[int, int]) -> tuple[int, _Copy, bool]:
        """Remove a handle's copy, or make one. Returns `(token, copy, its episode was lost)`."""
        low, high, seed, first = handle
        if (copy := self._copies.pop(token := low | high << 32, None)) is not None:
            return token, copy, False
        if token in self._closed:
            raise RuntimeError(
                f"this state's environment was closed, as only {BATCHES_KEPT} batches are kept "
                "at once; give each agent a ps.envs.Gymnasium of its own"
            )
        # Under `vmap`, a finished loop goes on passing its last handle, which reuses this copy.
        uses[token] = uses.get(token, 0) + 1
        token = hash((token, uses[token])) % 2**64
        copy = self._copies.pop(token, None) or self._new(seed)
        return token, copy, first != _checksum(copy[1])

    def _step(self, handle: list[int], action: Any, is_valid: bool, uses: dict[int, int]) -> Any:
        """One row of an `Outcome`."""
        (token, copy, is_lost), seed = self._take(handle, uses), handle[2]
        if is_lost:
            self._copies[token] = copy
            return (token % 2**32, token >> 32, seed, 0), copy[1], copy[1], 0, (0, 1, 1)
        env, final = self._copies[token := next(self._tokens)] = copy  # Closed even if it raises.
        reward, terminated, truncated = np.nan, True, False
        if is_valid:
            obs, reward, terminated, truncated, info = env.step(action)
            final = self._read(obs, info, not terminated)
        seen = self._read(*env.reset()) if terminated or truncated else final
        self._copies[token] = env, seen
        words = token % 2**32, token >> 32, (seed + 1) % 2**32, 0
        return words, seen, final, _number(reward), (bool(terminated), bool(truncated), False)

    def _new(self, seed: int) -> _Copy:
        env = self._make()
        return env, self._read(*env.reset(seed=seed))

    def _read(self, obs: Any, info: Any, needs_mask: bool = True) -> list[np.ndarray]:
        """Copies of the leaves of `(obs, legal)`, since an environment may reuse its arrays."""
        mask, legal = info.get("action_mask"), self.like[1]
        if (mask is None) != (legal is None) and (needs_mask or legal is None):
            raise ValueError('info["action_mask"] must come from every reset and step, or none')
        if mask is not None:
            legal = _spaces.as_legal(self.action_spec, mask)
        elif legal is not None:
            legal = jax.tree.map(lambda x: np.ones(x.shape, bool), legal)
        try:
            obs = _spaces.nested_like(self.obs_space, obs)
            return [*map(np.array, self._structure.flatten_up_to((obs, legal)))]
        except ValueError:
            raise ValueError(f"an observation does not fit {self.obs_space}, got {obs!r}") from None

    def _stacked(self, rows: Any) -> PyTree:
        columns, spaces = [*zip(*rows, strict=True)], jax.tree.leaves(self.obs_space)
        obs, legal = map(_spaces.stacked, spaces, columns), map(np.array, columns[len(spaces) :])
        return self._structure.unflatten([*obs, *legal])

    def _close_oldest(self, batch_size: int) -> None:
        self._largest_batch = max(self._largest_batch, batch_size)
        while len(self._copies) > BATCHES_KEPT * self._largest_batch:
            token, (env, _) = self._copies.popitem(last=False)
            env.close()
            self._closed[token] = None
            if len(self._closed) > _MOST_REMEMBERED:
                self._closed.popitem(last=False)


def _close_all(copies: dict[int, _Copy]) -> None:
    while copies:
        copies.popitem()[1][0].close()


def _checksum(seen: list[np.ndarray]) -> int:
    return zlib.crc32(b"".join(x.tobytes() for x in seen)) | 1


def _number(reward: Any) -> float:
    if isinstance(reward, float):
        return reward
    if np.size(reward) != 1:
        raise ValueError(f"a reward must be one number, got {reward!r}")
    return float(np.asarray(reward).item())
