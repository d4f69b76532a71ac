"""The adapter for pgx."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count
from policysample._core.errors import public, user_code, value_error
from policysample._core.types import Array, PyTree
from policysample.envs._adapter import Adapter, import_suite, require_name, untraced
from policysample.envs._episodes import Snapshot, Transition
from policysample.envs._specs import Discrete
from policysample.heads import categorical
from policysample.logits import mask

_AGENT = 0


class Pgx(Adapter):
    """An adapter for a pgx game, whose timesteps carry the mask of legal actions.

    The agent is player 0, who may or may not move first. Any other players make uniformly random
    legal moves within the agent's step. A wrapper that changes `state.observation` in a game with
    several players must change `observe` in the same way, or it is refused.

    Args:
        env: a pgx game, or the name of one.
        time_limit: the number of the agent's moves after which a game is truncated, since some
            games need never end.

    Examples:
        >>> _, timestep = jax.jit(ps.envs.Pgx("tic_tac_toe").reset)(jax.random.key(0))
        >>> timestep.legal.shape
        (9,)
    """

    @public
    def __init__(self, env: Any, time_limit: int = 10_000) -> None:
        name = env if isinstance(env, str) else None
        if name is not None:
            with untraced():
                pgx = import_suite("pgx")
                require_name("pgx", name, pgx.available_envs())
                env = pgx.make(name)
        super().__init__(as_count("time_limit", time_limit, least=1), name and f"pgx:{name}")
        self.env = env
        with user_code():
            mask_type = jax.eval_shape(lambda: env.init(jax.random.key(0)).legal_action_mask)
            self._wraps_steps = _overrides(env, "init") or _overrides(env, "step")
            has_two_views = self._wraps_steps and (
                env.num_players > 1 or _overrides(env, "observe")
            )
            is_ambiguous = has_two_views and not _views_agree(env)
        if is_ambiguous:
            raise value_error(
                f"{type(env).__name__} gives one observation in state.observation and another "
                "from observe, so one would be skipped; change both in the same way"
            )
        self.action_spec = Discrete(len(mask_type))

    def _start(self, key: Array) -> Snapshot:
        def deal(key: Array) -> tuple[Array, Any]:
            key, init_key, others_key = jax.random.split(key, 3)
            return key, self._others_move(others_key, self.env.init(init_key))[0]

        if self.env.num_players == 1:
            return self._snapshot(self.env.init(key))
        # Where the others can end a game before the agent has moved, it is dealt again.
        _, state = lax.while_loop(lambda c: c[1].terminated, lambda c: deal(c[0]), deal(key))
        return self._snapshot(state)

    def _move(self, key: Array, state: PyTree, action: Array) -> Transition:
        own_key, others_key = jax.random.split(key)
        state, reward = self._others_move(others_key, self.env.step(state, action, own_key))
        return Transition(self._snapshot(state), reward, state.terminated, state.truncated)

    def _others_move(self, key: Array, state: Any) -> tuple[Any, Array]:
        """The state at the agent's next turn, and its rewards from this state until then."""

        def waiting(carry: tuple[Array, Any, Array]) -> Array:
            state = carry[1]
            return (state.current_player != _AGENT) & ~(state.terminated | state.truncated)

        def move(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
            key, state, reward = carry
            key, action_key, step_key = jax.random.split(key, 3)
            logits = mask(jnp.zeros(self.action_spec.size), state.legal_action_mask)
            state = self.env.step(state, categorical.sample(action_key, logits), step_key)
            return key, state, reward + state.rewards[_AGENT]

        if self.env.num_players == 1:
            return state, state.rewards[_AGENT]
        return lax.while_loop(waiting, move, (key, state, state.rewards[_AGENT]))[1:]

    def _snapshot(self, state: Any) -> Snapshot:
        # A game's last state may be another player's turn, and `state.observation` their view.
        if not self._wraps_steps:
            obs = _observe(self.env, state, jnp.int32(_AGENT))
        elif self.env.num_players == 1:
            obs = state.observation
        else:
            own = _observe(self.env, state, jnp.int32(_AGENT))
            to_move = state.current_player == _AGENT
            obs = jax.tree.map(lambda x, y: jnp.where(to_move, x, y), state.observation, own)
        return Snapshot(state, obs, state.legal_action_mask)


def _observe(env: Any, state: Any, player: Array) -> PyTree:
    # Naming the player is deprecated, but pgx has no other way to a waiting player's view.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return env.observe(state, player)


def _overrides(env: Any, method: str) -> bool:
    """Whether a wrapper or subclass has put a method of its own in place of pgx's."""
    return not getattr(getattr(env, method), "__module__", "").startswith("pgx.")


def _views_agree(env: Any) -> bool:
    """Whether `observe` gives `state.observation`, at the start and after one move."""

    def agree() -> Array:
        key = jax.random.key(0)
        first = env.init(key)
        states = first, env.step(first, first.legal_action_mask.argmax(), key)
        views = [(s.observation, _observe(env, s, s.current_player)) for s in states]
        same = [jax.tree.map(jnp.array_equal, *pair) for pair in views]
        return jnp.stack(jax.tree.leaves(same)).all()

    # Compiled ahead of time, it gives a value even if the adapter is made under `jit`.
    return bool(jax.jit(agree).lower().compile()())
