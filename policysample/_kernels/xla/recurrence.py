"""The linear recurrence `x[t] = terms[t] + decays[t] * x[t + 1]`, from the last step back."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.types import Array, PyTree
from policysample._kernels.dispatch import by_backend
from policysample._kernels.xla.backend import materialize

# A GPU launches twice for each trip of a loop, so a trip takes this many steps.
_CHUNK = 16
# From this length, solving all the chunks side by side takes fewer launches than the loop.
_LEAST_CHUNKED = 128
# From this many sequences, a CPU is faster if it makes each step's coefficients inside the loop.
_LEAST_FUSED = 32
# Up to this many spans, prepending each is faster than doubling their length.
_FEW_SPANS = 4

_Times = Callable[[Array, Array], Array]
_Coefficients = Callable[..., Sequence[Array]]


def sum_backwards_reference(coefficients: _Coefficients, inputs: PyTree, times: _Times) -> Array:
    terms, decays = coefficients(*inputs)
    sums = [jnp.zeros_like(terms[0])]
    for t in reversed(range(len(terms))):
        sums.append(terms[t] + times(decays[t], sums[-1]))
    return jnp.stack(sums[:0:-1])


def sum_backwards(coefficients: _Coefficients, inputs: PyTree, times: _Times) -> Array:
    """The elementwise `coefficients(*inputs)` gives the terms and the decays, of one type.

    `times` multiplies, and a decay of 0 cuts off a NaN.
    """
    return by_backend(
        inputs,
        cpu=functools.partial(_on_cpu, coefficients, times),
        gpu=lambda inputs: _by_chunks(times, *coefficients(*inputs)),
    )


def _on_cpu(coefficients: _Coefficients, times: _Times, inputs: PyTree) -> Array:
    terms, decays = coefficients(*inputs)
    # A lone sequence is most often one of many under `vmap`, and so is taken for wide.
    width = math.prod(terms.shape[1:])
    if terms.ndim > 1 and not jax.export.is_symbolic_dim(width) and width < _LEAST_FUSED:
        return _by_steps(times, 1, terms, decays)
    leaves, structure = jax.tree.flatten(inputs)
    shared = {
        i: x[0] if x.ndim else x for i, x in enumerate(leaves) if x.shape[:1] != terms.shape[:1]
    }

    # Recomputing a step for the gradient is faster than storing all that it made.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(later: Array, own: dict[int, Array]) -> tuple[Array, Array]:
        now = [x for _, x in sorted((shared | own).items())]
        term, decay = coefficients(*jax.tree.unflatten(structure, now))
        total = term + times(decay, later)
        return total, total

    per_step = {i: x for i, x in enumerate(leaves) if i not in shared}
    return lax.scan(step, _zero_step(terms), per_step, reverse=True)[1]


def _zero_step(terms: Array) -> Array:
    """Unlike plain zeros, this is sharded as a step of `terms` is."""
    return jnp.zeros_like(terms.sum(0))


def _by_steps(
    times: _Times, unroll: int, terms: Array, decays: Array, last: Array | None = None
) -> Array:
    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = now[0] + times(now[1], later)
        return total, total

    last = _zero_step(terms) if last is None else last
    return lax.scan(step, last, (terms, decays), reverse=True, unroll=unroll)[1]


def _by_chunks(times: _Times, terms: Array, decays: Array) -> Array:
    """Each chunk acts as one step of a shorter recurrence, which gives the value after it."""
    steps, *batch = terms.shape
    if steps < _LEAST_CHUNKED:
        return _by_steps(times, _CHUNK, terms, decays)

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, [(0, -steps % _CHUNK)] + [(0, 0)] * len(batch))
        return x.reshape(len(x) // _CHUNK, _CHUNK, *batch).swapaxes(0, 1)

    def compose(later: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple, None]:
        product = times(now[1], later[1])
        # An underflow is no episode's end, so it must not cut off a NaN.
        underflows = (product == 0) & (now[1] != 0) & (later[1] != 0)
        product += jnp.where(underflows, jnp.finfo(product.dtype).smallest_normal, 0)
        return (now[0] + times(now[1], later[0]), product), None

    terms, decays = chunked(terms), chunked(decays)
    start = terms[-1], decays[-1]
    whole, _ = lax.scan(compose, start, (terms[:-1], decays[:-1]), reverse=True, unroll=True)
    firsts = _by_chunks(times, *whole)
    after = jnp.concatenate([firsts[1:], jnp.zeros_like(firsts[:1])])
    sums = _by_steps(times, _CHUNK, terms, decays, after).swapaxes(0, 1)
    return lax.collapse(sums, 0, 2)[:steps]


def shifted_back(x: Array, steps: int) -> Array:
    """`x[t + steps]`, or zero past the end."""
    return jnp.pad(x[steps:], [(0, min(steps, len(x)))] + [(0, 0)] * (x.ndim - 1))


def sum_windows_reference(
    last: Array, terms: Array, decays: Array, stops: Array, n: int, times: _Times
) -> Array:
    total = last
    for _ in range(n - 1):
        total = jnp.where(stops, last, terms + times(decays, shifted_back(total, 1)))
    return total


def sum_windows(
    last: Array, terms: Array, decays: Array, stops: Array, n: int, times: _Times
) -> Array:
    """The recurrence over `n` steps from each, or up to a stop. A window's final term is `last`."""
    stops = materialize(stops)
    terms, decays = jnp.where(stops, last, terms), jnp.where(stops, 0, decays)
    total, span, spans_left = last, 1, n - 1
    while spans_left:
        if spans_left % 2 or spans_left <= _FEW_SPANS:
            total = terms + times(decays, shifted_back(total, span))
            spans_left -= 1
        else:
            terms = terms + times(decays, shifted_back(terms, span))
            decays = times(decays, shifted_back(decays, span))
            span, spans_left = 2 * span, spans_left // 2
    return total
