"""From an observation to a distribution over an environment's actions."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample import logits
from policysample.agents import networks
from policysample.envs import Box, Discrete
from policysample.heads import Head, categorical, tanh_normal

__all__ = ["Policy", "for_actions"]


class Policy(NamedTuple):
    """A head, and the action space that it is used for."""

    head: Head
    spec: Discrete | Box

    @property
    def output_size(self) -> int:
        """How many outputs the actor needs."""
        return self.head.output_size(self.spec.size)

    def params(
        self, actor: Sequence[networks.Layer], obs: jax.Array, legal: jax.Array | None
    ) -> Any:
        """The head's parameters for a batch of observations, with illegal actions masked."""
        bounds: dict[str, Any] = {}
        takes_bounds = "low" in inspect.signature(self.head.from_output).parameters
        if isinstance(self.spec, Box) and takes_bounds:
            bounds = {"low": self.spec.low, "high": self.spec.high}
        params = self.head.from_output(networks.apply(actor, obs), self.spec.size, **bounds)
        return params if legal is None else logits.mask(params, legal)


def for_actions(spec: Discrete | Box, head: Head | None = None) -> Policy:
    """The policy with this head; by default `categorical` or `tanh_normal`, as `spec` needs.

    Example:
        >>> ps.agents.policy.for_actions(ps.envs.Box(3, -1.0, 1.0)).output_size
        6
    """
    discrete = isinstance(spec, Discrete)
    default: Head = categorical if discrete else tanh_normal
    chosen = default if head is None else head
    flat = jax.ShapeDtypeStruct((chosen.output_size(spec.size),), jnp.float32)
    action = jax.eval_shape(lambda x: chosen.mode(chosen.from_output(x, spec.size)), flat)
    if action.shape != (() if discrete else (spec.size,)):
        name = getattr(chosen, "__name__", chosen)
        raise ValueError(f"policy.for_actions: the head {name} does not fit the actions {spec}")
    return Policy(chosen, spec)
