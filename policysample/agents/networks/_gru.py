"""A gated recurrent unit (Cho et al., 2014), with the reset gate after the matrix product."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample.agents._limits import errors_prefixed, require
from policysample.agents.networks import _mlp
from policysample.agents.networks._mlp import Activation, Layer


class Params(NamedTuple):
    """The last of `inputs`, and `recurrent`, feed the reset gate, the update gate and the state."""

    inputs: list[Layer]
    recurrent: jax.Array
    output: list[Layer]


@dataclasses.dataclass(frozen=True)
class Gru:
    """A recurrent network for PPO: dense layers, a gated recurrent unit, and a linear output.

    Like `Mlp`, it flattens and joins the leaves of an observation.

    Attributes:
        size: the width of the carry.
        hidden_sizes: the widths of the dense layers before the recurrent unit.
        activation: theirs: "tanh", "relu", "elu", "gelu" or "silu", or a function.

    Examples:
        >>> gru, obs = ps.agents.networks.Gru(16), jnp.ones((5, 2))
        >>> first_step = lambda key: gru.apply(gru.init(key, obs, 3), obs, gru.initial_carry(5))
        >>> outputs, carry = jax.eval_shape(first_step, jax.random.key(0))
        >>> outputs.shape, carry.shape
        ((5, 3), (5, 16))
    """

    size: int = 64
    hidden_sizes: tuple[int, ...] = (64,)
    activation: str | Activation = "tanh"

    @errors_prefixed("networks.Gru")
    def __post_init__(self) -> None:
        require("size", self.size, numbers.Integral, 1, math.inf)
        _mlp.check_layers(self)

    def init(self, key: random.Key, obs: Any, outputs: int, *, output_scale: float = 1.0) -> Params:
        """Make the parameters.

        Args:
            key: a JAX key or a `Stream`.
            obs: an example batch: a pytree of arrays `[B, ...]`.
            outputs: the number of outputs for each observation.
            output_scale: a factor for the last layer's weights.

        Returns:
            A pytree of float32 arrays.
        """
        input_key, recurrent_key, output_key = random.split(key, 3)
        return Params(
            _mlp.init(input_key, (_mlp.width(obs), *self.hidden_sizes, 3 * self.size)),
            _mlp.init(recurrent_key, (self.size, 3 * self.size))[0].weights,
            _mlp.init(output_key, (self.size, outputs), output_scale=output_scale),
        )

    def initial_carry(self, batch_size: int) -> jax.Array:
        """Make the memory with which an episode starts.

        Args:
            batch_size: the number of episodes, `B`.

        Returns:
            Zeros, `[B, size]`.
        """
        return jnp.zeros((batch_size, self.size), jnp.float32)

    def apply(self, params: Params, obs: Any, carry: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Run one step of each of a batch of episodes.

        Args:
            params: the parameters from `init`.
            obs: a pytree of arrays `[B, ...]`.
            carry: the carry from `initial_carry` or from the previous step, `[B, size]`.

        Returns:
            The outputs, `[B, outputs]`, and the next carry.
        """
        carry = _gated(self._inputs(params, obs), carry @ params.recurrent, carry)
        return _mlp.apply(params.output, carry), carry

    def unroll(self, params: Params, obs: Any, carry: jax.Array, ended: jax.Array) -> jax.Array:
        """Run whole sequences. This equals a loop of `apply`, and is faster to differentiate.

        Args:
            params: the parameters from `init`.
            obs: a pytree of arrays `[T, B, ...]`.
            carry: the carry before the first step, `[B, size]`.
            ended: whether each step ended its episode, so that the carry is reset, `[T, B]`.

        Returns:
            The outputs, `[T, B, outputs]`. They can be differentiated in reverse mode.
        """
        inputs = jax.vmap(self._inputs, (None, 0))(params, obs)
        states = _states(inputs, params.recurrent, carry, ended[..., None])
        return jax.vmap(_mlp.apply, (None, 0))(params.output, states)

    def _inputs(self, params: Params, obs: Any) -> jax.Array:
        return _mlp.apply(params.inputs, obs, activation=_mlp.activation_of(self))


def _gated(inputs: jax.Array, recurrent: jax.Array, state: jax.Array) -> jax.Array:
    size = state.shape[-1]
    x, h = ([y[..., i * size : (i + 1) * size] for i in range(3)] for y in (inputs, recurrent))
    reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    candidate = jnp.tanh(x[2] + reset * h[2])
    return candidate + update * (state - candidate)


@jax.custom_vjp
def _states(inputs: jax.Array, weights: jax.Array, carry: jax.Array, ended: jax.Array) -> jax.Array:
    """The state after each step. Autodiff would add up the weights' gradient inside the loop."""
    return _forward(inputs, weights, carry, ended)[0]


def _forward(
    inputs: jax.Array, weights: jax.Array, carry: jax.Array, ended: jax.Array
) -> tuple[jax.Array, Any]:
    def step(state: jax.Array, now: Any) -> tuple[jax.Array, Any]:
        recurrent = state @ weights
        state = _gated(now[0], recurrent, state)
        return jnp.where(now[1], 0, state), (state, recurrent)

    states, recurrent = lax.scan(step, carry, (inputs, ended))[1]
    before = jnp.concatenate([carry[None], jnp.where(ended, 0, states)[:-1]])
    return states, (inputs, recurrent, before, weights, ended)


def _backward(saved: Any, cotangents: jax.Array) -> tuple[Any, ...]:
    inputs, recurrent, before, weights, ended = saved
    # Units do not mix in `_gated`, so one pass gives each one's slopes at every step.
    slopes = jax.vjp(_gated, inputs, recurrent, before)[1](jnp.ones_like(before))
    input_slopes, recurrent_slopes, state_slopes = slopes
    transposed = weights.T

    def through_gates(slopes: jax.Array, cotangent: jax.Array) -> jax.Array:
        by_gate = slopes.reshape(*cotangent.shape[:-1], 3, cotangent.shape[-1])
        return (by_gate * cotangent[..., None, :]).reshape(slopes.shape)

    def step(later: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        cotangent, ended, recurrent_slope, state_slope = now
        total = cotangent + jnp.where(ended, 0, later)
        return state_slope * total + through_gates(recurrent_slope, total) @ transposed, total

    steps = (cotangents, ended, recurrent_slopes, state_slopes)
    of_carry, totals = lax.scan(step, jnp.zeros_like(before[0]), steps, reverse=True)
    of_weights = jnp.einsum("tbi,tbo->io", before, through_gates(recurrent_slopes, totals))
    return through_gates(input_slopes, totals), of_weights, of_carry, None


_states.defvjp(_forward, _backward)
