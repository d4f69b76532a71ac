"""One way to call every network. A feedforward one has None as its carry."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample.agents.networks import Conv, Gru, Mlp


def is_recurrent(network: Any) -> bool:
    """Whether it has a carry."""
    return hasattr(network, "initial_carry")


def initial_carry(network: Any, batch_size: int) -> Any:
    """The carry with which episodes start."""
    return network.initial_carry(batch_size) if is_recurrent(network) else None


def init(
    role: str, network: Any, key: random.Key, obs: Any, outputs: int, *, output_scale: float = 1.0
) -> Any:
    """The parameters of a network that keeps to its protocol. Only ours take `output_scale`."""
    if getattr(type(network), "init", None) in (Mlp.init, Conv.init, Gru.init):
        params = network.init(key, obs, outputs, output_scale=output_scale)
    else:
        params = network.init(random.jax_key(key), obs, outputs)
    _check(f"{role}'s network", network, params, obs, outputs)
    return params


def apply(network: Any, params: Any, obs: Any, carry: Any) -> tuple[jax.Array, Any]:
    """One step: the outputs, in float32 or wider, and the next carry."""
    if is_recurrent(network):
        outputs, carry = network.apply(params, obs, carry)
    else:
        outputs = network.apply(params, obs)
    return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)), carry


def reset(network: Any, carry: Any, ended: jax.Array) -> Any:
    """`carry`, started afresh where an episode has ended."""

    def choose(first: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(ended, range(1, x.ndim)), first, x)

    return jax.tree.map(choose, initial_carry(network, len(ended)), carry)


def unroll(network: Any, params: Any, obs: Any, carry: Any, ended: jax.Array) -> jax.Array:
    """The outputs along sequences `[T, B, ...]`, with the carry reset after each `ended` step."""
    if not is_recurrent(network):
        return jax.vmap(lambda obs: apply(network, params, obs, None)[0])(obs)
    if type(network) is Gru:  # A subclass may have changed what a step does.
        return network.unroll(params, obs, carry, ended)

    def step(carry: Any, now: Any) -> tuple[Any, jax.Array]:
        outputs, carry = apply(network, params, now[0], carry)
        return reset(network, carry, now[1]), outputs

    return lax.scan(step, carry, (obs, ended))[1]


def _check(name: str, network: Any, params: Any, obs: Any, outputs: int) -> None:
    for path, x in jax.tree.leaves_with_path(params):
        if not (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)):
            raise TypeError(
                f"{name} must have only floating-point arrays as parameters, got "
                f"{getattr(x, 'dtype', type(x).__name__)} at params{jax.tree_util.keystr(path)}"
            )
    rows = len(jax.tree.leaves(obs)[0])
    if is_recurrent(network):
        first = jax.eval_shape(lambda: network.initial_carry(rows))
        if any(x.shape[:1] != (rows,) for x in jax.tree.leaves(first)):
            raise ValueError(
                f"{name} must return arrays [{rows}, ...] from initial_carry({rows}), "
                f"got {_described(first)}"
            )
        found = jax.eval_shape(lambda *args: network.apply(*args), params, obs, first)
        if not isinstance(found, tuple) or _described(found[1:]) != _described((first,)):
            raise ValueError(
                f"{name} has initial_carry, so it must return (outputs, carry) with a carry like "
                f"the first, {_described(first)}, got {_described(found)}"
            )
        found = found[0]
    else:
        found = jax.eval_shape(lambda *args: network.apply(*args), params, obs)
    if getattr(found, "shape", None) != (rows, outputs):
        raise ValueError(
            f"{name} must return shape [B, outputs] = {(rows, outputs)}, "
            f"got {getattr(found, 'shape', _described(found))}"
        )


def _described(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)
