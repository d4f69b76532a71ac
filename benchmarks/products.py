"""The floor of a training run: its networks' matrix products, with nothing between them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.case import Contender

# More rows than this are multiplied in parts, which stay in the cache.
_MOST_ROWS = 4096


class Passes(NamedTuple):
    """`repeats` passes of `rows` rows through dense layers of these `(inputs, outputs)`."""

    repeats: int
    rows: int
    layers: Sequence[tuple[int, int]]
    to_inputs: bool = False
    to_weights: bool = False


def floor(*passes: Passes) -> Contender:
    """Each pass's forward products, and those of the gradients that it asks for."""
    return Contender(lambda x: [_repeated(x, one) for one in passes], [jnp.ones(())])


def _repeated(fill: jax.Array, passes: Passes) -> Any:
    rows = min(passes.rows, _MOST_ROWS)
    full = functools.partial(jnp.full, fill_value=fill)
    operands = [(full((rows, i)), full((i, o)), full((rows, o))) for i, o in passes.layers]

    def products(operands: Any) -> list[jax.Array]:
        found = [x @ w for x, w, _ in operands]
        if passes.to_inputs or passes.to_weights:
            found += [g @ w.T for _, w, g in operands[0 if passes.to_inputs else 1 :]]
        return found + [x.T @ g for x, _, g in operands if passes.to_weights]

    def step(_: int, carry: Any) -> Any:
        operands, _ = lax.optimization_barrier(carry)  # So that nothing is hoisted.
        return operands, products(operands)

    count = passes.repeats * passes.rows // rows
    return lax.fori_loop(1, count, step, (operands, products(operands)))[1]
