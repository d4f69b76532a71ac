"""The adapter for pgx, and the other players, who follow a trained policy or move at random."""

import hashlib
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_count
from policysample._core.arrays import strongly_typed
from policysample._core.checks import check
from policysample._core.errors import public, type_error, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.types import Array, PyTree
from policysample.envs._episodes import Adapter, Snapshot, Transition, require_name, untraced
from policysample.envs._protocol import Discrete
from policysample.heads import categorical
from policysample.logits import mask

_AGENT = 0


class _WithMemory(NamedTuple):
    """A game, and a recurrent opponent's carry for each player."""

    game: Any
    memory: PyTree


class Pgx(Adapter):
    """An adapter for a pgx game, whose timesteps carry the mask of legal actions.

    The agent is player 0, whose seat pgx draws for each game. Any other players move within the
    agent's step. A wrapper that changes `state.observation` in a game with several players must
    change `observe` in the same way, or it is refused.

    Args:
        env: a pgx game, or the name of one.
        time_limit: the number of the agent's moves after which a game is truncated, since some
            games need never end.
        opponent: the policy of the other players, as `ps.agents.load` returns it. None makes
            uniformly random legal moves, and so does a policy in place of an illegal one. One with
            NaN parameters is refused, and one that chooses -1 makes the step's reward NaN.
        greedy: whether the opponent takes its most likely move, in place of sampling one. A greedy
            agent then meets only two distinct games, unless the game itself is random.

    Examples:
        >>> _, timestep = jax.jit(ps.envs.Pgx("tic_tac_toe").reset)(jax.random.key(0))
        >>> timestep.legal.shape
        (9,)
    """

    @public
    def __init__(
        self, env: Any, time_limit: int = 10_000, *, opponent: Any = None, greedy: bool = False
    ) -> None:
        name = env if isinstance(env, str) else None
        if name is not None:
            with untraced():
                pgx = import_extra("pgx")
                require_name("pgx", name, pgx.available_envs())
                env = pgx.make(name)
        super().__init__(as_count("time_limit", time_limit, least=1), name and f"pgx:{name}")
        self.env = env
        with user_code():
            like = jax.eval_shape(lambda: env.init(jax.random.key(0)))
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
        self.action_spec = Discrete(len(like.legal_action_mask))
        if opponent is not None and env.num_players == 1:
            raise value_error("this game has one player, so it takes no opponent")
        self._opponent = Opponent(opponent, bool(greedy))
        self._opponent.check_fits(like.observation, like.legal_action_mask)

    def _settings(self) -> str:
        others = "" if self._opponent.policy is None else f", {self._opponent.describe()}"
        return super()._settings() + others

    def _identity(self) -> object:
        return super()._identity(), id(self._opponent.policy), self._opponent.greedy

    def _start(self, key: Array) -> Snapshot:
        def deal(key: Array) -> tuple[Array, Any, PyTree]:
            key, init_key, others_key = jax.random.split(key, 3)
            memory = self._opponent.initial_memory(self.env.num_players)
            return key, *self._others_move(others_key, self.env.init(init_key), memory)[:2]

        if self.env.num_players == 1:
            return self._snapshot(self.env.init(key), None)
        # Where the others can end a game before the agent has moved, it is dealt again.
        _, game, memory = lax.while_loop(lambda c: c[1].terminated, lambda c: deal(c[0]), deal(key))
        return self._snapshot(game, memory)

    def _move(self, key: Array, state: PyTree, action: Array) -> Transition:
        own_key, others_key = jax.random.split(key)
        game, memory = game_and_memory(state)
        game = self.env.step(game, action, own_key)
        game, memory, reward = self._others_move(others_key, game, memory)
        return Transition(self._snapshot(game, memory), reward, game.terminated, game.truncated)

    def _others_move(self, key: Array, game: Any, memory: PyTree) -> tuple[Any, PyTree, Array]:
        """The game and the others' memory at the agent's next turn, and its rewards until then."""

        def waiting(loop: tuple[Array, Any, PyTree, Array]) -> Array:
            game = loop[1]
            return (game.current_player != _AGENT) & ~(game.terminated | game.truncated)

        def move(loop: tuple[Array, Any, PyTree, Array]) -> tuple[Array, Any, PyTree, Array]:
            key, game, memory, reward = loop
            key, action_key, step_key = jax.random.split(key, 3)
            turn = game.current_player, game.observation, game.legal_action_mask
            action, memory, failed = self._opponent.move(action_key, *turn, memory)
            game = self.env.step(game, action, step_key)
            if self._opponent.policy is not None:  # It chooses -1 where its outputs are NaN.
                reward = jnp.where(failed, jnp.nan, reward)
            return key, game, memory, reward + game.rewards[_AGENT]

        if self.env.num_players == 1:
            return game, memory, game.rewards[_AGENT]
        return lax.while_loop(waiting, move, (key, game, memory, game.rewards[_AGENT]))[1:]

    def _snapshot(self, state: Any, memory: PyTree) -> Snapshot:
        # A game's last state may be another player's turn, and `state.observation` their view.
        if not self._wraps_steps:
            obs = _observe(self.env, state, jnp.int32(_AGENT))
        elif self.env.num_players == 1:
            obs = state.observation
        else:
            own = _observe(self.env, state, jnp.int32(_AGENT))
            to_move = state.current_player == _AGENT
            obs = jax.tree.map(lambda x, y: jnp.where(to_move, x, y), state.observation, own)
        whole = state if memory is None else _WithMemory(state, memory)
        return Snapshot(whole, obs, state.legal_action_mask)


def game_and_memory(state: PyTree) -> tuple[Any, PyTree]:
    """pgx's own state, and the opponent's memory or None."""
    return state if isinstance(state, _WithMemory) else (state, None)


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


class Opponent(NamedTuple):
    """`policy` is None, or has the members of `agents.TrainedPolicy`, which sits a layer above."""

    policy: Any
    greedy: bool

    def check_fits(self, obs: PyTree, legal: jax.ShapeDtypeStruct) -> None:
        """Raise unless the policy can play a game with such observations and masks."""
        if self.policy is None:
            if self.greedy:
                raise value_error("greedy needs an opponent")
            return
        if not callable(getattr(self.policy, "act", None)):
            raise type_error(
                f"opponent must be a trained policy, got {type(self.policy).__name__}; "
                "pass ps.agents.load(folder), or ps.agents.load(run.folder)"
            )
        if any(np.isnan(x).any() or (x == np.inf).any() for x in self._arrays(attributes=True)):
            raise value_error(
                "opponent has diverged: its parameters hold NaN or infinity; load an earlier one"
            )

        def first_move(obs: PyTree, legal: Array) -> Array:
            return self._choose(jax.random.key(0), 0, obs, legal, self.initial_memory(1))[0]

        try:
            action = jax.eval_shape(first_move, obs, legal)
        except (TypeError, ValueError) as error:
            raise value_error(f"opponent cannot play this game: {error}") from error
        if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
            raise value_error(f"opponent must choose one integer for a move, got {action}")

    def initial_memory(self, players: int) -> PyTree:
        """If it is recurrent, a carry for each player, so that none sees another's cards."""
        if not getattr(self.policy, "recurrent", False):
            return None
        return jax.tree.map(strongly_typed, self.policy.initial_carry(players))

    def move(
        self, key: Array, player: Array, obs: PyTree, legal: Array, memory: PyTree
    ) -> tuple[Array, PyTree, Array]:
        """A legal move for this player, the memory after it, and whether the policy has failed."""
        at_random = categorical.sample(key, mask(jnp.zeros(len(legal)), legal))
        if self.policy is None:
            return at_random, memory, jnp.array(False)
        action, memory = self._choose(jax.random.fold_in(key, 1), player, obs, legal, memory)
        # After an illegal move, pgx would declare the agent the winner.
        is_legal = (legal & (jnp.arange(len(legal)) == action)).any()
        check("the opponent chose the illegal move {}", lambda: ~is_legal, lambda: action)
        return jnp.where(is_legal, action.astype(jnp.int32), at_random), memory, action < 0

    def _choose(
        self, key: Array, player: Array | int, obs: PyTree, legal: Array, memory: PyTree
    ) -> tuple[Array, PyTree]:
        options = {"legal": legal, "key": None if self.greedy else key}
        with user_code():
            if memory is None:
                return jnp.asarray(self.policy.act(obs, **options)), None
            own = jax.tree.map(lambda x: x[player], memory)
            action, own = self.policy.act(obs, **options, carry=own)
        return jnp.asarray(action), jax.tree.map(lambda x, y: x.at[player].set(y), memory, own)

    def describe(self) -> str:
        """A name that changes with the parameters, by which a resumed run knows its opponent."""
        arrays = self._arrays(attributes=False)
        digest = hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:8]
        return f"opponent={digest if arrays else repr(self.policy)}" + ", greedy=True" * self.greedy

    def _arrays(self, *, attributes: bool) -> list[np.ndarray]:
        """The policy's parameters, and with `attributes` any arrays of one that has none."""
        held = [getattr(self.policy, "params", getattr(self.policy, "actor", None))]
        if attributes and held[0] is None:
            held += [self.policy, getattr(self.policy, "__dict__", None)]
        return [np.asarray(x) for x in jax.tree.leaves(held) if _is_concrete_array(x)]


def _is_concrete_array(x: object) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray) and not isinstance(x, jax.core.Tracer)
    return is_array and jnp.issubdtype(jax.typeof(x).dtype, jnp.number)
