"""What a plain object with the eight functions does with bounds, found by calling it."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample.heads import Head


def bounds_taken(head: Head, size: Any, bounds: dict[str, Any]) -> dict[str, Any]:
    """Those of `low` and `high` that its `from_output` takes."""
    if named := _named(head):
        return {name: x for name, x in bounds.items() if name in named}
    # Only a call can tell whether `**keywords` end at a function that takes bounds.
    flat = jax.ShapeDtypeStruct((1, head.output_size(size)), jnp.float32)
    try:
        jax.eval_shape(lambda x: head.from_output(x, size, **bounds), flat)
    except TypeError as error:
        if "unexpected keyword argument 'low'" not in str(error):
            raise
        return {}
    return bounds


def fails_with(head: Head, size: Any, bounds: dict[str, Any]) -> bool:
    """Whether these bounds make its actions NaN, as an infinite one does in `tanh_normal`."""
    return any(np.isnan(x).any() for x in jax.tree.leaves(_modes(head, size, bounds, [0.0])))


def keeps_to(head: Head, size: Any, bounds: dict[str, Any]) -> bool:
    """Whether it keeps to the bounds that it takes."""

    def inside(action: np.ndarray, low: Any, high: Any) -> bool:
        return low is None or (np.clip(action, np.float32(low), np.float32(high)) == action).all()

    if _named(head):
        return True
    # `**keywords` may be ignored, so see where the most extreme outputs lead.
    modes = _modes(head, size, bounds, [-1e9, 1e9])
    return all(jax.tree.leaves(jax.tree.map(inside, modes, bounds["low"], bounds["high"])))


def _named(head: Head) -> set[str]:
    return {"low", "high"} & set(inspect.signature(head.from_output).parameters)


def _modes(head: Head, size: Any, bounds: dict[str, Any], outputs: list[float]) -> Any:
    """The greedy action when all the actor's outputs have each value, even while tracing."""
    flat = np.outer(outputs, np.ones(head.output_size(size)))
    with jax.ensure_compile_time_eval():
        params = head.from_output(jnp.asarray(flat, jnp.float32), size, **bounds)
        return jax.device_get(head.mode(params))
