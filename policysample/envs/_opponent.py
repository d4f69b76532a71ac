"""The other players of a game, who follow a trained policy or move at random."""

import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arrays import strongly_typed
from policysample._core.checks import check
from policysample._core.errors import type_error, user_code, value_error
from policysample._core.types import Array, PyTree
from policysample.heads import categorical
from policysample.logits import mask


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
        if any(np.isnan(x).any() or (x == np.inf).any() for x in self._arrays(vars_too=True)):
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
        # pgx would give the game to the agent.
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

    def in_words(self) -> str:
        """A name that changes with the parameters, by which a resumed run knows its opponent."""
        arrays = self._arrays(vars_too=False)
        digest = hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()[:8]
        return f"opponent={digest if arrays else repr(self.policy)}" + ", greedy=True" * self.greedy

    def _arrays(self, *, vars_too: bool) -> list[np.ndarray]:
        """The policy's parameters, and with `vars_too` any other arrays that it holds."""
        held = [getattr(self.policy, "params", getattr(self.policy, "actor", None))]
        if vars_too and held[0] is None:
            held += [self.policy, getattr(self.policy, "__dict__", None)]
        return [np.asarray(x) for x in jax.tree.leaves(held) if _is_numbers(x)]


def _is_numbers(x: object) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray) and not isinstance(x, jax.core.Tracer)
    return is_array and jnp.issubdtype(jax.typeof(x).dtype, jnp.number)
