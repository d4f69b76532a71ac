"""What an agent asks of a network."""

from typing import Any, Protocol

import jax


class Network(Protocol):
    """The protocol for a feedforward network. Any hashable object with these methods will do."""

    def init(self, key: jax.Array, obs: Any, outputs: int, /) -> Any:
        """Make the parameters.

        Args:
            key: a JAX key.
            obs: an example batch: any pytree of arrays `[B, ...]`.
            outputs: the number of outputs for each observation.

        Returns:
            A pytree of floating-point arrays, all of which are trained.
        """

    def apply(self, params: Any, obs: Any, /) -> jax.Array:
        """Run the network on a batch.

        Args:
            params: the parameters from `init`.
            obs: a pytree of arrays `[B, ...]`. SAC's critic gets `(obs, action)`.

        Returns:
            The outputs, `[B, outputs]`.
        """


class RecurrentNetwork(Protocol):
    """The protocol for a network with memory, which PPO resets between episodes."""

    def init(self, key: jax.Array, obs: Any, outputs: int, /) -> Any:
        """Make the parameters.

        Args:
            key: a JAX key.
            obs: an example batch: any pytree of arrays `[B, ...]`.
            outputs: the number of outputs for each observation.

        Returns:
            A pytree of floating-point arrays, all of which are trained.
        """

    def initial_carry(self, batch_size: int, /) -> Any:
        """Make the memory with which an episode starts.

        Args:
            batch_size: the number of episodes, `B`.

        Returns:
            A pytree of arrays `[B, ...]`.
        """

    def apply(self, params: Any, obs: Any, carry: Any, /) -> tuple[jax.Array, Any]:
        """Run one step of each of a batch of episodes.

        Args:
            params: the parameters from `init`.
            obs: a pytree of arrays `[B, ...]`.
            carry: the carry from `initial_carry` or from the previous step.

        Returns:
            The outputs, `[B, outputs]`, and the next carry.
        """
