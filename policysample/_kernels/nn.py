"""The built-in networks' layers, and the parts of a batch that a CPU works on fastest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import by_backend
from policysample._kernels.xla.backend import may_be_sharded

_Arrays = tuple[Array, ...]
# Fewer rows are not worth two threads.
_LEAST_HALVED = 256
# A network gains from halves in this range, and from chunks once its activations leave the cache.
_HALVED_ROWS, _MOST_UNCHUNKED = range(384, 1025), 16384
# The activations of this many rows stay in the cache. A quarter of it no longer repays a loop.
_CHUNK = 4096


def convolve_reference(x: Array, weights: Array, bias: Array, stride: int) -> Array:
    x, weights = (y.astype(jnp.result_type(x, weights)) for y in (x, weights))
    layout = ("NHWC", "HWIO", "NHWC")
    features = lax.conv_general_dilated(
        x, weights, (stride, stride), "VALID", dimension_numbers=layout
    )
    return features + bias[None, None, None]


def convolve(x: Array, weights: Array, bias: Array, stride: int) -> Array:
    """On a CPU, the gradient of XLA's own convolution is slow at these sizes."""
    cpu, gpu = (functools.partial(f, stride=stride) for f in (_by_patches, convolve_reference))
    return by_backend(x, weights, bias, cpu=cpu, gpu=gpu)


def _by_patches(x: Array, weights: Array, bias: Array, stride: int) -> Array:
    for axis in (2, 1):
        size = weights.shape[axis - 1]
        span = x.shape[axis] - size + 1
        shifts = [lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)]
        x = jnp.concatenate(shifts, axis=3)
    weights = weights.reshape(x.shape[3], len(bias))
    rows = x.reshape(-1, len(weights)) @ weights + bias[None]
    return rows.reshape(*x.shape[:3], len(bias))


def gru_step(inputs: Array, recurrent: Array, state: Array) -> Array:
    """The next state. `inputs` and `recurrent` each hold `[reset, update, candidate]` terms."""
    size = state.shape[-1]
    x, h = ([y[..., i * size : (i + 1) * size] for i in range(3)] for y in (inputs, recurrent))
    return _gated(x, h, state)


def _gated(x: Sequence[Array], h: Sequence[Array], state: Array) -> Array:
    reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    candidate = jnp.tanh(x[2] + reset * h[2])
    return candidate + update * (state - candidate)


def gru_states_reference(inputs: Array, weights: Array, carry: Array, ended: Array) -> Array:
    def step(state: Array, now: _Arrays) -> tuple[Array, Array]:
        # The gradient of a split is one concatenation, and that of three slices a sum of pads.
        state = _gated(jnp.split(now[0], 3, -1), jnp.split(state @ weights, 3, -1), state)
        return jnp.where(now[1], 0, state), state

    return lax.scan(step, carry, (inputs, ended))[1]


def gru_states(inputs: Array, weights: Array, carry: Array, ended: Array) -> Array:
    """The state after each step. On a GPU, its own VJP takes half the launches of autodiff."""
    return by_backend(inputs, weights, carry, ended, cpu=gru_states_reference, gpu=_gru_states)


@jax.custom_vjp
def _gru_states(inputs: Array, weights: Array, carry: Array, ended: Array) -> Array:
    return _forward(inputs, weights, carry, ended)[0]


def _forward(inputs: Array, weights: Array, carry: Array, ended: Array) -> tuple[Array, _Arrays]:
    def step(state: Array, now: _Arrays) -> tuple[Array, _Arrays]:
        recurrent = state @ weights
        state = gru_step(now[0], recurrent, state)
        return jnp.where(now[1], 0, state), (state, recurrent)

    states, recurrent = lax.scan(step, carry, (inputs, ended))[1]
    before = jnp.concatenate([carry[None], jnp.where(ended, 0, states)[:-1]])
    return states, (inputs, recurrent, before, weights, ended)


def _backward(saved: _Arrays, cotangents: Array) -> tuple[Array | None, ...]:
    inputs, recurrent, before, weights, ended = saved
    # Units do not mix in `gru_step`, so one pass gives each one's partials at every step.
    partials = jax.vjp(gru_step, inputs, recurrent, before)[1](jnp.ones_like(before))
    input_partials, recurrent_partials, state_partials = partials
    transposed = weights.T

    def through_gates(partials: Array, cotangent: Array) -> Array:
        by_gate = partials.reshape(*cotangent.shape[:-1], 3, cotangent.shape[-1])
        return (by_gate * cotangent[..., None, :]).reshape(partials.shape)

    def step(later: Array, now: _Arrays) -> tuple[Array, Array]:
        cotangent, ended, recurrent_partial, state_partial = now
        total = cotangent + jnp.where(ended, 0, later)
        return state_partial * total + through_gates(recurrent_partial, total) @ transposed, total

    steps = (cotangents, ended, recurrent_partials, state_partials)
    carry_cotangent, totals = lax.scan(step, jnp.zeros_like(before[0]), steps, reverse=True)
    weights_cotangent = jnp.einsum("tbi,tbo->io", before, through_gates(recurrent_partials, totals))
    return through_gates(input_partials, totals), weights_cotangent, carry_cotangent, None


_gru_states.defvjp(_forward, _backward)


def by_rows_reference(f: Callable[[PyTree, Array], Array], params: PyTree, x: Array) -> Array:
    return f(params, x)


def by_rows(f: Callable[[PyTree, Array], Array], params: PyTree, x: Array) -> Array:
    """`f(params, x)`, for dense layers that treat each row of `x` alone.

    A CPU's threads share a product by the rows of its result, and a weight's gradient has few. With
    a copy of the weights for each half of the batch, they share every product by those halves.
    """
    if len(x) == 1:  # Under `vmap`, an axis of one row would slow the products down.
        return f(params, x[0])[None]
    size = _chunk_size(len(x))
    gains = len(x) in _HALVED_ROWS or len(x) > _MOST_UNCHUNKED
    if not gains or size % 2 or may_be_sharded(x):
        return f(params, x)

    def in_halves(params: PyTree, x: Array) -> Array:
        copies = jax.tree.map(lambda w: jnp.broadcast_to(w, (2, *w.shape)), params)
        on_chunk = functools.partial(jax.vmap(f), copies)
        chunks = x.reshape(len(x) // size, 2, size // 2, *x.shape[1:])
        outputs = lax.map(on_chunk, chunks) if len(chunks) > 1 else on_chunk(chunks[0])[None]
        return lax.collapse(outputs, 0, 3)

    return by_backend(params, x, cpu=in_halves, gpu=f)


def mean_in_chunks_reference(f: Callable[..., PyTree], params: PyTree, batch: PyTree) -> PyTree:
    return f(params, batch)


def mean_in_chunks(f: Callable[..., PyTree], params: PyTree, batch: PyTree) -> PyTree:
    """`f(params, batch)`, for an `f` whose results are means over the rows of `batch`.

    Each chunk is halved, as in `by_rows`, which cannot do so for rows that are mapped.
    """
    size = _chunk_size(len(jax.tree.leaves(batch)[0]))
    if size < _LEAST_HALVED or may_be_sharded(batch):
        return f(params, batch)
    return by_backend(params, batch, cpu=functools.partial(_mean, jax.jit(f), size), gpu=f)


def _chunk_size(rows: int) -> int:
    sizes = (size for size in range(_CHUNK, _CHUNK // 4, -1) if rows % size == 0)
    return next(sizes, rows) if rows > _CHUNK else rows


def _mean(f: Callable[..., PyTree], size: int, params: PyTree, batch: PyTree) -> PyTree:
    count, parts = len(jax.tree.leaves(batch)[0]) // size, 2 - size % 2
    copies = jax.tree.map(lambda w: jnp.broadcast_to(w, (parts, *jnp.shape(w))), params)
    chunks = jax.tree.map(lambda x: x.reshape(count, parts, size // parts, *x.shape[1:]), batch)
    on_chunk = functools.partial(jax.vmap(f), copies)
    first = jax.tree.map(lambda x: x[0], chunks)

    def add(totals: PyTree, chunk: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, totals, on_chunk(chunk)), None

    def wide_zeros(like: Any) -> Array:
        return jnp.zeros(like.shape, jnp.promote_types(like.dtype, jnp.float32))

    like = jax.eval_shape(on_chunk, first)
    zeros = jax.tree.map(wide_zeros, like)
    totals, _ = lax.scan(add, zeros, chunks) if count > 1 else add(zeros, first)
    return jax.tree.map(lambda total, x: (total.mean(0) / count).astype(x.dtype), totals, like)
