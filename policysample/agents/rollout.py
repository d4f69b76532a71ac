"""Run many copies of an environment in parallel, and keep the results of their episodes.

- `key`: a JAX key or a `Stream`, for the environments.
- `env`: the environment to make copies of. If `ps.envs.define` gave it several `agents`, each is a
  row of its own, next to the others of its copy. Every count is then one of rows.
"""

import keyword
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample import random, replay
from policysample._core.errors import named, type_error, value_error
from policysample._core.types import DTypeLike, PyTree
from policysample.envs import Env, Gymnasium, HostState, Timestep, check, random_action

__all__ = [
    "Envs",
    "Episodes",
    "evaluate",
    "play",
    "reset",
    "resume",
    "round_up",
    "step",
    "step_limit",
]

_LEAST_STEPS, _MOST_STEPS, _STEPS_ON_THE_HOST = 100_000, 10**7, 500_000
# One running float32 sum of a long episode would round each reward the same way, and drift.
_STEPS_IN_A_SUM = 1024


class Envs(NamedTuple):
    """A batch of `N` environments. `step` leaves the last two fields to the agent.

    Attributes:
        state: the environments' states, a pytree of `[N, ...]`, or of `[N / agents, ...]`.
        timestep: their latest `Timestep`, with arrays `[N, ...]`.
        running_return: the sum of the rewards so far in each current episode, `[N]`.
        last_return: the return of each environment's last finished episode, `[N]`.
        episodes: the number of episodes that each has finished, `[N]`. It stops at 2^31 - 1.
        running_length: the steps so far in each current episode, `[N]`.
        last_length: the steps of each last finished episode, `[N]`. It is not positive if unknown.
        last_info: each value of `Timestep.info` at the end of that episode, as float32 `[N]`.
        discounted_return: the sums of `normalization.update_returns`, `[N]`.
        carry: a recurrent agent's memory of each current episode, a pytree of `[N, ...]`, or None.
    """

    state: PyTree
    timestep: Timestep
    running_return: jax.Array
    last_return: jax.Array
    episodes: jax.Array
    running_length: jax.Array
    last_length: jax.Array
    last_info: dict[str, jax.Array]
    discounted_return: jax.Array
    carry: PyTree = None

    @property
    def ended(self) -> jax.Array:
        """Whether the latest step ended each environment's episode, `[N]`."""
        return jnp.logical_or(self.timestep.terminated, self.timestep.truncated)

    def mean_return(self) -> jax.Array:
        """Return the mean of `last_return` where an episode has ended, or NaN until one has."""
        return self.last_return.mean(where=self.episodes > 0)

    def metrics(self, dtype: DTypeLike = jnp.int32) -> dict[str, jax.Array]:
        """Return the count of `episodes`, in this `dtype`, and means over the last ones, or NaN.

        The means are `episode_return`, `episode_length` and each name in the `info`.
        """
        metrics = {
            "episodes": self.episodes.sum(dtype=dtype),
            "episode_return": self.mean_return(),
            "episode_length": self.last_length.mean(dtype=jnp.float32, where=self.last_length > 0),
        }
        if taken := sorted(self.last_info.keys() & {"steps", *metrics}):
            with named("rollout.Envs.metrics"):
                raise value_error(f"an info may not be named {taken[0]!r}, which is a metric")
        return metrics | {k: x.mean(where=self.episodes > 0) for k, x in self.last_info.items()}


def round_up(env: Env, count: int) -> int:
    """Return the least number of rows from `count` on that whole copies of `env` fill."""
    return count + -count % (_agents(env) or 1)


def reset(key: random.Key, env: Env, count: int) -> Envs:
    """Return `count` new environments. Each starts the same way whatever `count` is.

    Examples:
        >>> ps.agents.rollout.reset(jax.random.key(0), ps.envs.CartPole(), 8).timestep.obs.shape
        (8, 4)
    """
    check(env)
    if wrappers := getattr(env, "updating_wrappers", ()):
        with named("rollout.reset"):
            raise value_error(
                f"{' and '.join(wrappers)} would keep other statistics in each copy of the "
                "environment, and none for evaluations or the stored policy; remove the wrapper "
                "and use the agent's normalize_obs and normalize_rewards, which are on by default, "
                "or freeze its statistics with update_running_mean = False"
            )
    if (agents := _agents(env)) and count % agents:
        with named("rollout.reset"):
            raise value_error(
                f"each of the {agents} agents is a row, so num_envs and episodes must be multiples "
                f"of {agents}, such as {round_up(env, count)}; got {count}"
            )
    state, timestep = jax.vmap(env.reset)(random.split(key, count // agents if agents else count))
    timestep = _as_rows(timestep, agents) if agents else timestep
    if not _is_ours(env):

        def optional(state: PyTree) -> PyTree:
            after = env.step(key, state, random_action(key, env.action_spec))[1]
            return after.info, after.final_legal

        # In an environment that is written by hand, `step` decides which of these there are.
        info, final_legal = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(optional), state))
        timestep = timestep._replace(
            info=info if timestep.info is None else timestep.info,
            final_legal=None if final_legal is None else timestep.legal,
        )
    with named("rollout.reset"):
        _check(timestep)
    zeros, counts = jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32)
    last_info = dict.fromkeys(timestep.info or (), zeros)
    return Envs(state, timestep, zeros, zeros, counts, counts, counts, last_info, zeros)


def step(key: random.Key, env: Env, envs: Envs, actions: PyTree) -> Envs:
    """Return the `envs` after `actions`, `[N, ...]`. One whose episode ends starts a new one.

    Examples:
        >>> env, key = ps.envs.CartPole(), jax.random.key(0)
        >>> envs = ps.agents.rollout.reset(key, env, 2)
        >>> print(ps.agents.rollout.step(key, env, envs, jnp.array([0, 1])).running_return)
        [1. 1.]
    """
    keys = random.split(key, len(envs.episodes) // ((agents := _agents(env)) or 1))
    if agents:
        actions = jax.tree.map(lambda x: x.reshape(len(keys), agents, *x.shape[1:]), actions)
    state, timestep = jax.vmap(env.step)(keys, envs.state, actions)
    timestep = _as_rows(timestep, agents) if agents else timestep
    with named("rollout.step"):
        _check(timestep)
    envs = envs._replace(state=state, timestep=timestep)
    total, length = envs.running_return + jnp.float32(timestep.reward), envs.running_length + 1
    ended, info = envs.ended, timestep.info or {}
    # An episode that was lost with its simulator has no return.
    finished = ended & ~state.restarted if isinstance(state, HostState) else ended

    def if_finished(now: jax.Array, before: jax.Array) -> jax.Array:
        return jnp.where(finished, now.astype(before.dtype), before)

    return envs._replace(
        running_return=jnp.where(ended, 0, total),
        last_return=if_finished(total, envs.last_return),
        episodes=if_finished(jnp.minimum(envs.episodes, 2**31 - 2) + 1, envs.episodes),
        running_length=jnp.where(ended, 0, length),
        last_length=if_finished(length, envs.last_length),
        last_info=jax.tree.map(if_finished, info, envs.last_info),
    )


def _agents(env: Env) -> int | None:
    """Another package's or a user's `agents` may mean anything."""
    return getattr(env, "agents", None) if _is_ours(env) else None


def _is_ours(env: Env) -> bool:
    return type(env).__module__.startswith("policysample.")


def _as_rows(timestep: Timestep, agents: int) -> Timestep:
    """From `[copies, agents, ...]`, or from `[copies]` for what the agents share."""

    def rows(x: jax.Array) -> jax.Array:
        if x.ndim == 1:
            return jnp.repeat(x, agents)
        return lax.collapse(x, 0, 2) if x.shape[1] == agents else x  # `_check` refuses that info.

    return jax.tree.map(rows, timestep)


def resume(env: Env, state: PyTree, carry: PyTree = None) -> PyTree:
    """Return an agent's `state` with a new episode in place of each one that was lost.

    A `Gymnasium` loses its episodes when a state is loaded or used twice. A step from such a state
    would be no real one, so the built-in agents and every run call this before each update. With
    any other environment it does nothing.

    It restarts any `Envs` in the state, or a `HostState` beside its `Timestep`, and calls
    `replay.interrupt` on any buffer. `carry` is the `Envs.carry` with which episodes start, and
    None is zeros.
    """
    if not isinstance(env, Gymnasium):
        return state
    restarts = []

    def resumed(node: PyTree) -> PyTree:
        if not (places := _host_places(node)):
            return node
        children, structure = _children(node)
        pair, one_env = [children[i] for i in places], env.resume
        for _ in range(pair[0].restarted.ndim):
            one_env = jax.vmap(one_env)
        children[places[0]], children[places[1]] = host, _ = one_env(*pair)
        restarts.append(host.restarted.any())
        node = structure.unflatten(children)
        return _cleared(node, host.restarted, carry) if isinstance(node, Envs) else node

    def interrupted(node: PyTree) -> PyTree:
        is_buffer = isinstance(node, replay.Buffer)
        return replay.interrupt(node, jnp.array(restarts, bool).any()) if is_buffer else node

    state = jax.tree.map(resumed, state, is_leaf=lambda node: bool(_host_places(node)))
    return jax.tree.map(interrupted, state, is_leaf=lambda node: isinstance(node, replay.Buffer))


def _children(node: PyTree) -> tuple[list[PyTree], Any]:
    return jax.tree.flatten(node, is_leaf=lambda x: x is not node)


def _host_places(node: PyTree) -> list[int]:
    """Where among its children a node has its one `HostState` and its one `Timestep`, if it has."""
    kinds = [*map(type, _children(node)[0])]
    pair = HostState, Timestep
    return [*map(kinds.index, pair)] if all(kinds.count(kind) == 1 for kind in pair) else []


def _cleared(envs: Envs, restarted: jax.Array, carry: PyTree) -> Envs:
    """`envs` with nothing left of the episodes that were lost."""
    names = ("running_return", "running_length", "discounted_return", "carry")
    current = {name: getattr(envs, name) for name in names}
    first = jax.tree.map(jnp.zeros_like, current) | ({} if carry is None else {"carry": carry})

    def choose(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(restarted, range(restarted.ndim, y.ndim)), x, y)

    return envs._replace(**jax.tree.map(choose, first, current))


class Episodes(NamedTuple):
    """The results of `play`.

    Attributes:
        returns: the undiscounted return of each episode, `[episodes]`.
        cut: whether it had not ended after `max_steps`, and so counts its rewards until then.
        info: each value of `Timestep.info` at its last step, as float32 `[episodes]`.
    """

    returns: jax.Array
    cut: jax.Array
    info: dict[str, jax.Array]


def play(
    key: random.Key,
    env: Env,
    act: Callable[..., PyTree],
    *,
    episodes: int = 100,
    max_steps: int | None = None,
    carry: PyTree = None,
) -> Episodes:
    """Return the results of a policy's `episodes`, which are run in parallel to their ends.

    Only the first episode of each environment counts, so short episodes get no extra weight. One is
    cut after `max_steps`, which by default is `step_limit(env, episodes)`.

    `act` maps a `Timestep` of arrays `[episodes, ...]` to actions. With a recurrent policy's
    initial `carry`, `act(timestep, carry)` also returns the next carry. Without one, `episodes` is
    rounded up by `round_up`.

    Examples:
        >>> push_left = lambda timestep: jnp.zeros(len(timestep.obs), int)
        >>> key, env = jax.random.key(0), ps.envs.CartPole()
        >>> print(*ps.agents.rollout.play(key, env, push_left, episodes=2, max_steps=3))
        [3. 3.] [ True  True] {}
    """
    episodes = round_up(env, episodes) if carry is None else episodes
    max_steps = step_limit(env, episodes) if max_steps is None else max_steps
    may_be_long = (_time_limit(env) or _MOST_STEPS) > _STEPS_IN_A_SUM

    def unfinished(loop: tuple[PyTree, ...]) -> jax.Array:
        time, envs, *_ = loop
        return (time < max_steps) & (envs.episodes == 0).any()

    def advance(loop: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        time, envs, memory, info, (earlier, recent) = loop
        actions, memory = (
            (act(envs.timestep), None) if carry is None else act(envs.timestep, memory)
        )
        after = step(random.fold_in(key, time), env, envs, actions)
        is_first, now = envs.episodes == 0, after.timestep.info or {}
        recent += jnp.where(is_first, after.timestep.reward.astype(jnp.float32), 0)
        info = {k: jnp.where(is_first, now[k].astype(x.dtype), x) for k, x in info.items()}
        if may_be_long:
            is_full = (time + 1) % _STEPS_IN_A_SUM == 0
            earlier, recent = earlier + jnp.where(is_full, recent, 0), jnp.where(is_full, 0, recent)
        return time + 1, after, memory, info, (earlier, recent)

    envs = reset(key, env, episodes)
    first = jnp.int32(0), envs, carry, envs.last_info, (envs.running_return, envs.running_return)
    _, envs, _, info, (earlier, recent) = lax.while_loop(unfinished, advance, first)
    return Episodes(earlier + recent, envs.episodes == 0, info)


def evaluate(
    key: random.Key,
    env: Env,
    act: Callable[..., PyTree],
    *,
    episodes: int = 100,
    max_steps: int | None = None,
    carry: PyTree = None,
) -> jax.Array:
    """Return the `returns` of `play` with this `act`, `episodes`, `max_steps` and `carry`.

    Examples:
        >>> push_left = lambda timestep: jnp.zeros(len(timestep.obs), int)
        >>> returns = ps.agents.rollout.evaluate(jax.random.key(0), ps.envs.CartPole(), push_left)
        >>> bool(returns.max() < 12)
        True
    """
    return play(key, env, act, episodes=episodes, max_steps=max_steps, carry=carry).returns


def step_limit(env: Env, episodes: int) -> int:
    """Return the steps for which `play` waits for `episodes` to end.

    That is `env.time_limit`, though at least 100,000 and at most 10**7. A gymnasium environment
    with no time limit gets 500,000 steps over all its episodes, and each from 1000 to 50,000.
    """
    if limit := _time_limit(env):
        return min(max(limit, _LEAST_STEPS), _MOST_STEPS)
    if isinstance(env, Gymnasium):
        return min(max(_STEPS_ON_THE_HOST // max(episodes, 1), 1000), 50_000)
    return _LEAST_STEPS


def _time_limit(env: Env) -> int | None:
    limit = getattr(env, "time_limit", None)
    return int(limit) if isinstance(limit, int | float | np.number) and limit < math.inf else None


def _is_field_name(name: object) -> bool:
    return str(name).isidentifier() and not (keyword.iskeyword(str(name)) or str(name)[0] == "_")


def _check(timestep: Timestep) -> None:
    info = {} if timestep.info is None else timestep.info
    if not isinstance(info, dict) or not all(map(_is_field_name, info)):
        raise type_error(f"info must be a dict whose keys can name a field, got {info!r}")
    scalars = {name: getattr(timestep, name) for name in ("reward", "terminated", "truncated")}
    for name, x in (scalars | {f"info[{name!r}]": x for name, x in info.items()}).items():
        if getattr(x, "ndim", None) != 1:
            shapes = jax.tree.map(lambda x: x.shape[1:], x)
            raise value_error(
                f"an environment's {name} must be a scalar, got shape {shapes}; "
                "for a value for each of several agents, use ps.envs.define(agents=N)"
            )
