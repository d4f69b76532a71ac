"""The rollout of a recurrent PPO agent."""

from typing import Any, NamedTuple

import jax


class Sequences(NamedTuple):
    """A `Batch` with what a recurrent network needs to run through it again.

    Every array has time first and the environments second, also in a minibatch.

    Attributes:
        obs: the observations.
        legal: the masks of legal actions, or None.
        action: the actions taken.
        log_prob: their log-probabilities under the policy that took them.
        value: the critic's values of `obs` at the time of the rollout.
        advantage: the generalized advantage estimates, not yet normalized.
        draw: the draws that the actions were made from, or None if `loss` is to score the actions.
        ended: whether each step ended its episode.
        carry: the actor's and the critic's carries before the first step, with a time axis of
            length 1. A feedforward network's is None.
    """

    obs: Any
    legal: Any
    action: Any
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    draw: Any
    ended: jax.Array
    carry: tuple[Any, Any]

    @property
    def first_carry(self) -> tuple[Any, Any]:
        """`carry` without its time axis."""
        return jax.tree.map(lambda x: x[0], self.carry)

    def transposed(self) -> "Sequences":
        """Exchange the axes of time and of the environments.

        Returns:
            The same steps, with the first two axes of every array swapped.
        """
        return jax.tree.map(lambda x: x.swapaxes(0, 1), self)
