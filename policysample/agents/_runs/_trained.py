"""A trained actor that takes observations as users have them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import random
from policysample.agents.policy import Policy
from policysample.envs import Env


class TrainedPolicy:
    """A trained actor, with its observation statistics frozen. `load` returns one.

    Args:
        env: the environment that it was trained on.
        policy: the result of the agent's `make_policy`.
        actor: the actor's parameters, `state.params.actor`.
    """

    def __init__(self, env: Env, policy: Policy, actor: Any) -> None:
        self.env, self.policy, self.actor = env, policy, actor
        self._obs = jax.eval_shape(env.reset, jax.random.key(0))[1].obs
        self._choose = jax.jit(self._on_batch, static_argnums=0)

    @property
    def recurrent(self) -> bool:
        """Whether `act` takes and returns a carry."""
        return hasattr(self.policy.network, "initial_carry")

    def act(
        self, obs: Any, *, legal: Any = None, key: random.Key | None = None, carry: Any = None
    ) -> Any:
        """Choose an action for one observation, or for each of a batch.

        Args:
            obs: an observation as the environment gives it, or a batch of them, `[B, ...]`.
            legal: the mask of legal actions as in `Timestep.legal`, batched if `obs` is.
            key: a JAX key or a `Stream` to sample with. None takes the most likely action.
            carry: for a recurrent policy, what the previous call returned. None starts an episode,
                as do the rows of `policy.initial_carry(B)`.

        Returns:
            The action, or `(action, carry)` from a recurrent policy. Outside `jit`, actions are
            NumPy arrays, which gymnasium's environments take.

        Raises:
            ValueError: if `obs` has another structure or shape than the environment's, or `legal`
                or `carry` does not go with it.
            TypeError: if it holds floats where the environment's holds integers.
        """
        if carry is not None and not self.recurrent:
            raise TypeError("act: the network is not recurrent, so it takes no carry")
        obs, is_batch = self._read(obs)
        legal = jax.tree.map(_array, legal, is_leaf=_is_mask)
        action, carry = self._choose(is_batch, self.actor, obs, legal, key, carry)
        return (jax.device_get(action), carry) if self.recurrent else jax.device_get(action)

    def _read(self, obs: Any) -> tuple[Any, bool]:
        """`obs` as arrays, and whether it is a batch."""
        structure: Any
        expected, structure = jax.tree.flatten(self._obs)
        shapes = jax.tree.map(lambda x: list(x.shape), self._obs)
        problem = f"act: obs must have the shape {shapes}, or be a batch of those"
        try:
            parts = [_array(x) for x in structure.flatten_up_to(obs)]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{problem}; {error}") from None
        batch = parts[0].shape[: parts[0].ndim - expected[0].ndim][:1]
        if any(x.shape != (*batch, *like.shape) for x, like in zip(parts, expected, strict=True)):
            raise ValueError(
                f"{problem}, got {structure.unflatten([list(x.shape) for x in parts])}"
            )
        for x, like in zip(parts, expected, strict=True):
            # Pixels that were scaled to [0, 1] would become zeros.
            if jnp.issubdtype(x.dtype, jnp.inexact) and not jnp.issubdtype(like.dtype, jnp.inexact):
                raise TypeError(f"act: obs must hold {like.dtype} as in training, got {x.dtype}")
        return structure.unflatten(parts), bool(batch)

    def _on_batch(
        self, is_batch: bool, actor: Any, obs: Any, legal: Any, key: Any, carry: Any
    ) -> tuple[Any, Any]:
        obs = jax.tree.map(lambda x, like: x.astype(like.dtype), obs, self._obs)
        legal = jax.tree.map(lambda x: x != 0, legal)  # gymnasium's masks are int8.
        if not is_batch:
            obs, legal, carry = jax.tree.map(lambda x: x[None], (obs, legal, carry))
        first = self.policy.initial_carry(len(jax.tree.leaves(obs)[0]))
        carry = first if carry is None else carry
        # Either would broadcast, and turn one action into many.
        if any(x.ndim > 2 for x in jax.tree.leaves(legal)):
            raise ValueError("act: legal must hold one mask [size] for each observation")
        if jax.tree.map(np.shape, carry) != jax.tree.map(np.shape, first):
            raise ValueError("act: carry must come from a call with as many observations")
        params, carry = self.policy.step(actor, obs, legal, carry)
        head = self.policy.head
        chosen = head.mode(params) if key is None else head.sample(key, params), carry
        return chosen if is_batch else jax.tree.map(lambda x: x[0], chosen)


def _is_mask(x: Any) -> bool:
    """Whether a list is one array. A `MultiDiscrete`'s several masks come in a tuple."""
    return isinstance(x, list)


def _array(x: Any) -> Any:
    return x if isinstance(x, jax.Array | np.ndarray) else jnp.asarray(x)
