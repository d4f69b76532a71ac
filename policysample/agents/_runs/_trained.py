"""A trained actor that takes observations as users have them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import random
from policysample._core.errors import names_errors, type_error, user_code, value_error
from policysample._core.types import PyTree
from policysample.agents._runs import _programs
from policysample.agents._runs._experiment import Experiment
from policysample.agents.policy import Actor, Policy
from policysample.envs import Env, Gymnasium


class TrainedPolicy:
    """A trained actor, with its observation statistics frozen. `load` returns one.

    From `load`, it also has the run's `params` and `config`. It then has `policy` and `actor` only
    if the agent has `make_policy` and `params.actor`, as the built-in ones do.

    Args:
        env: the environment that it was trained on.
        policy: the result of the agent's `make_policy`.
        actor: the actor's parameters, `state.params.actor`.
    """

    def __init__(self, env: Env, policy: Policy, actor: Actor) -> None:
        self.policy, self.actor = policy, actor
        self._start(env, actor)

    def _start(self, env: Env, params: PyTree) -> None:
        self.env, self._params = env, params
        self._timestep = jax.eval_shape(env.reset, jax.random.key(0))[1]
        self._host = env if isinstance(env, Gymnasium) else None
        if self._host:
            self._timestep = self._timestep._replace(obs=self._host.gymnasium_obs)
        self._recurrent = jax.eval_shape(lambda: self.initial_carry(1)) is not None
        self._choose = jax.jit(self._on_batch, static_argnums=0)

    @property
    def recurrent(self) -> bool:
        """Whether `act` takes and returns a carry."""
        return self._recurrent

    def initial_carry(self, batch_size: int) -> PyTree:
        """Return the memory with which `batch_size` episodes start, or None if there is none."""
        return self.policy.initial_carry(batch_size)

    @names_errors
    def act(
        self,
        obs: PyTree,
        *,
        legal: PyTree = None,
        key: random.Key | None = None,
        carry: PyTree = None,
    ) -> PyTree:
        """Choose an action for one observation, or for each of a batch.

        If the environment is a `ps.envs.Gymnasium`, both are as gymnasium itself has them.

        Args:
            obs: an observation as the environment gives it, or a batch of them, `[B, ...]`.
            legal: the mask of legal actions as in `Timestep.legal`, batched if `obs` is. It is
                required if the environment has masks.
            key: a JAX key or a `Stream` to sample with. None takes the most likely action.
            carry: for a recurrent policy, what the previous call returned. None starts an episode,
                as do the rows of `initial_carry(B)`.

        Returns:
            The action, or `(action, carry)` from a recurrent policy. Outside `jit`, actions are
            NumPy arrays, which gymnasium's environments take.

        Raises:
            ValueError: if `obs` has another structure or shape than the environment's, or `legal`
                or `carry` does not go with it.
            TypeError: if it holds floats where the environment's holds integers.
        """
        if carry is not None and not self.recurrent:
            raise type_error("the network is not recurrent, so it takes no carry")
        obs, legal = self._host.read(obs, legal) if self._host else (obs, legal)
        obs, is_batch = self._read(obs)
        # A list is one mask. A `MultiDiscrete`'s several masks come in a tuple.
        legal = jax.tree.map(_array, legal, is_leaf=lambda x: isinstance(x, list))
        if len(jax.tree.leaves(legal)) < len(jax.tree.leaves(self._timestep.legal)):
            raise value_error("this environment has illegal actions, so pass its mask as legal=")
        action, carry = self._choose(is_batch, self._params, obs, legal, key, carry)
        action = jax.device_get(action)
        action = self._host.to_gymnasium(action) if self._host else action
        return (action, carry) if self.recurrent else action

    def _read(self, obs: PyTree) -> tuple[PyTree, bool]:
        """`obs` as arrays, and whether it is a batch."""
        structure: Any
        expected, structure = jax.tree.flatten(self._timestep.obs)
        shapes = jax.tree.map(lambda x: list(x.shape), self._timestep.obs)
        problem = f"obs must have the shape {shapes}, or be a batch of those"
        try:
            parts = [_array(x) for x in structure.flatten_up_to(obs)]
        except (TypeError, ValueError) as error:
            raise value_error(f"{problem}; {error}") from None
        batch = parts[0].shape[: parts[0].ndim - expected[0].ndim][:1]
        if any(x.shape != (*batch, *like.shape) for x, like in zip(parts, expected, strict=True)):
            raise value_error(
                f"{problem}, got {structure.unflatten([list(x.shape) for x in parts])}"
            )
        for x, like in zip(parts, expected, strict=True):
            # Pixels that were scaled to [0, 1] would become zeros.
            if jnp.issubdtype(x.dtype, jnp.inexact) and not jnp.issubdtype(like.dtype, jnp.inexact):
                raise type_error(f"obs must hold {like.dtype} as in training, got {x.dtype}")
        return structure.unflatten(parts), bool(batch)

    def _on_batch(
        self, is_batch: bool, params: PyTree, obs: PyTree, legal: PyTree, key: Any, carry: PyTree
    ) -> tuple[PyTree, PyTree]:
        obs = jax.tree.map(lambda x, like: x.astype(like.dtype), obs, self._timestep.obs)
        obs = self._host.from_gymnasium(obs) if self._host else obs
        if not is_batch:
            obs, legal, carry = jax.tree.map(lambda x: x[None], (obs, legal, carry))
        first = self.initial_carry(rows := len(jax.tree.leaves(obs)[0]))
        carry = first if carry is None else carry
        # Either would broadcast, and turn one action into many.
        if any(x.shape[:-1] not in ((), (1,), (rows,)) for x in jax.tree.leaves(legal)):
            raise value_error("legal must hold one mask [size] for each observation")
        if jax.tree.map(np.shape, carry) != jax.tree.map(np.shape, first):
            raise value_error("carry must come from a call with as many observations")
        # gymnasium's masks are int8.
        legal = jax.tree.map(lambda x: jnp.broadcast_to(x != 0, (rows, x.shape[-1])), legal)
        with user_code():
            chosen = self._act(key, params, obs, legal, carry)
        return chosen if is_batch else jax.tree.map(lambda x: x[0], chosen)

    def _act(self, key: Any, params: PyTree, obs: PyTree, legal: PyTree, carry: PyTree) -> PyTree:
        chosen = self.policy.act(key, params, obs, legal, carry)
        return chosen if self.recurrent else (chosen, None)


class OfAgent(TrainedPolicy):
    """One that acts through an agent's `act`."""

    def __init__(self, experiment: Experiment, params: PyTree) -> None:
        self._experiment, self.params, self.config = experiment, params, experiment.config
        if hasattr(params, "actor") and (make := getattr(experiment.agent, "make_policy", None)):
            self.policy, self.actor = make(experiment.env, self.config), params.actor
        self._start(experiment.env, params)

    def initial_carry(self, batch_size: int) -> PyTree:
        return _programs.initial_carry(self._experiment, batch_size)

    def _act(self, key: Any, params: PyTree, obs: PyTree, legal: PyTree, carry: PyTree) -> PyTree:
        key = random.jax_key(key) if isinstance(key, random.Stream) else key
        return _programs.act(self._experiment, key, params, obs, legal, carry)


def _array(x: Any) -> Any:
    return x if isinstance(x, jax.Array | np.ndarray) else jnp.asarray(x)
