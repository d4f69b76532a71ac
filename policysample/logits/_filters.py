"""Choose which classes stay legal."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from policysample._arguments import (
    as_array,
    as_count,
    as_float,
    as_logits,
    broadcast_to,
    common_shape,
)
from policysample._checks import check
from policysample._numerics import at_least, computed_once, largest_few, widen, widen_together
from policysample._softmax import largest_number
from policysample._types import Array, ArrayLike
from policysample.logits._nucleus import smallest_in_nucleus


def mask(x: ArrayLike, legal: ArrayLike) -> Array:
    """Set illegal classes to `-inf`, whatever they held. They get a zero gradient.

    `legal` is boolean, or integer with non-zero for legal. Its batch axes broadcast with those
    of `x`.

    Examples:
        >>> print(ps.logits.mask([0.0, 1.0, jnp.nan], [True, True, False]))
        [  0.   1. -inf]
    """
    x, legal = as_logits("logits.mask", "x", x), as_array("logits.mask", "legal", legal)
    if not (legal.dtype == jnp.bool_ or jnp.issubdtype(legal.dtype, jnp.integer)):
        # A float mask may be 1/0 or additive 0/-inf, and the two mean the opposite.
        raise TypeError(
            f"logits.mask: legal must be boolean or integer, got dtype {legal.dtype}; "
            "pass a comparison such as `legal > 0`"
        )
    shape = common_shape("logits.mask", x=x.shape, legal=legal.shape)
    return jnp.where(jnp.broadcast_to(legal.astype(bool), shape), x, -jnp.inf)


def top_k(x: ArrayLike, k: int) -> Array:
    """Keep the `k` largest logits, and all that tie with the last of them. `k` is static.

    Examples:
        >>> print(ps.logits.top_k([3, 1, 2, 2], 2))
        [  3. -inf   2.   2.]
    """
    x, k = as_logits("logits.top_k", "x", x), as_count("logits.top_k", "k", k, least=1)
    return x if k >= x.shape[-1] else _top_k(x, k)


def top_p(x: ArrayLike, p: ArrayLike) -> Array:
    """Keep the fewest largest logits whose probabilities sum to `p`, and all that tie with them.

    `p` is a scalar or has one entry a row, and may be traced. At 0 the largest logits stay, and
    at 1 all do. Outside [0, 1] it makes its row NaN. The sum is right to 1e-6, and needs no sort.

    Examples:
        >>> print(ps.logits.top_p([2, 0, 1], 0.8))
        [  2. -inf   1.]
    """
    return _top_p(*_with_probability("logits.top_p", "p", x, p))


def min_p(x: ArrayLike, p: ArrayLike) -> Array:
    """Keep the classes that are at least `p` times as likely as the likeliest; `p` as in `top_p`.

    Examples:
        >>> print(ps.logits.min_p([2, 0, 1], 0.25))
        [  2. -inf   1.]
    """
    return _min_p(*_with_probability("logits.min_p", "p", x, p))


def epsilon_greedy(q: ArrayLike, epsilon: ArrayLike) -> Array:
    """The log-probabilities of acting on action values `q`, in float32 or wider.

    The legal actions, those above `-inf`, share `epsilon`, and those tied for the largest value
    share the rest. `epsilon` is like `p` in `top_p`. `q` gets no gradient.

    Examples:
        >>> print(jnp.exp(ps.logits.epsilon_greedy([1, 2, -jnp.inf], 0.5)).round(2))
        [0.25 0.75 0.  ]
    """
    return _epsilon_greedy(*_with_probability("logits.epsilon_greedy", "epsilon", q, epsilon))


def _with_probability(function: str, name: str, x: ArrayLike, p: ArrayLike) -> tuple[Array, Array]:
    """The logits, and `p` as `[..., 1]`, NaN where it is no probability."""
    x = as_logits(function, "q" if name == "epsilon" else "x", x)
    p = broadcast_to(function, name, as_float(function, name, p), x.shape[:-1])
    valid = (p >= 0) & (p <= 1)
    check(function, f"{name} must lie in [0, 1]", lambda: ~valid)
    return x, jnp.where(valid, p, jnp.nan)[..., None]


def _ranked(x: Array) -> Array:
    return at_least(widen(lax.stop_gradient(x)), -jnp.inf)


def _without(x: Array, dropped: Array, p: Array) -> Array:
    return jnp.where(
        dropped | jnp.isnan(p), jnp.where(jnp.isnan(p), p, -jnp.inf).astype(x.dtype), x
    )


@functools.partial(jax.jit, static_argnums=1)
def _top_k(x: Array, k: int) -> Array:
    # A slice of the result would hide the pattern from XLA, which then sorts the whole row.
    smallest = largest_few(_ranked(x), k)[0].min(-1, keepdims=True)
    return jnp.where(widen(x) < smallest, -jnp.inf, x)


@jax.jit
def _top_p(x: Array, p: Array) -> Array:
    logits, p = lax.stop_gradient((x, widen(p)))
    smallest = jnp.where(p < 1, smallest_in_nucleus(logits, p), -jnp.inf)
    return _without(x, widen(x) < computed_once(smallest), p)


@jax.jit
def _min_p(x: Array, p: Array) -> Array:
    top, p = computed_once(largest_number(lax.stop_gradient(x))), lax.stop_gradient(p)
    return _without(x, widen(x) - top < jnp.log(widen(p)), p)


@jax.jit
def _epsilon_greedy(q: Array, epsilon: Array) -> Array:
    ranked, epsilon = widen_together(_ranked(q), epsilon)
    legal = ranked > -jnp.inf
    best = legal & (ranked == ranked.max(-1, keepdims=True))

    def shared(among: Array, mass: Array) -> Array:
        return mass / jnp.maximum(among.sum(-1, keepdims=True), 1).astype(mass.dtype)

    def log(probability: Array) -> Array:
        never = probability == 0
        return jnp.where(never, -jnp.inf, jnp.log(jnp.where(never, 1, probability)))

    explored = shared(legal, epsilon)
    of_best, of_others = computed_once((log(explored + shared(best, 1 - epsilon)), log(explored)))
    logs = jnp.where(best, of_best, jnp.where(legal, of_others, -jnp.inf))
    return jnp.where(jnp.isnan(q) | jnp.isnan(epsilon), jnp.nan, logs)
