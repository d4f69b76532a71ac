"""The steps of PPO's rollout, and the draws that it scores in place of continuous actions."""

from typing import Any, NamedTuple

import jax

from policysample.heads import Head, RawActions, traits_of


class Batch(NamedTuple):
    """The steps of a rollout.

    The leading axes are `[rollout_length, num_envs]` from `collect`, and `[B]` in a minibatch.

    A float32 action on its bound has lost the value that was drawn. So if the head has raw actions
    or scales with its bounds, the batch from `collect` also holds each draw, before tanh and before
    it was scaled, as one more pytree leaf. `loss` scores that. It follows the batch through
    `jax.tree.map` and `_replace`. In a batch that you build field by field, or whose `action` you
    replace, `loss` scores the actions.

    Attributes:
        obs: the observations.
        legal: the masks of legal actions, or None.
        action: the actions taken.
        log_prob: their log-probabilities under the policy that took them.
        value: the critic's values of `obs` at the time of the rollout.
        advantage: the generalized advantage estimates, not yet normalized.
    """

    obs: jax.Array
    legal: Any
    action: Any
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array


class DrawnBatch(Batch):
    """A `Batch` that also holds the draws that its actions were made from."""

    draw: Any = None

    def _replace(self, **changes: Any) -> Any:
        return with_draw(
            Batch(*self)._replace(**changes), None if "action" in changes else self.draw
        )


def with_draw(fields: Any, draw: Any) -> DrawnBatch:
    """A batch with these fields and draws."""
    batch = DrawnBatch(*fields)
    batch.draw = draw
    return batch


def _from_leaves(*leaves: Any) -> DrawnBatch:
    return with_draw(leaves[:-1], leaves[-1])


_LEAVES = (*Batch._fields, "draw")
jax.tree_util.register_pytree_with_keys(
    DrawnBatch,
    lambda batch: ([(jax.tree_util.GetAttrKey(x), getattr(batch, x)) for x in _LEAVES], None),
    lambda _, leaves: _from_leaves(*leaves),
)


def draws_of(head: Head) -> RawActions:
    """How to make the head's draws, turn them into actions, and score those."""
    return traits_of(head).raw or RawActions(head.sample, lambda _, draw: draw, head.log_prob)
