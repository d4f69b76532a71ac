"""Masks and filters, which decide the classes that can be drawn."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import (
    as_array,
    as_count,
    as_float,
    as_index,
    as_logits,
    common_shape,
    per_row,
)
from policysample._core.arithmetic import at_least
from policysample._core.arrays import indices_along, promote, upcast, upcast_half
from policysample._core.checks import check
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels import select
from policysample._kernels.xla.bitmask import as_mask_words, masked
from policysample._kernels.xla.rows import as_columns, row_nanmax


class Bitmask(NamedTuple):
    """A set of classes for each row, at one bit a class, in the layout of grammar engines.

    Attributes:
        words: int32 or uint32, `[..., ceil(K / 32)]`. Class `v` is in the set if bit `v % 32` of
            word `v // 32` is set. Bits past the last class are ignored.

    Examples:
        >>> print(ps.logits.mask([1.0, 2.0, 3.0], ps.logits.Bitmask([0b101])))
        [  1. -inf   3.]
    """

    words: ArrayLike


@public
def mask(x: ArrayLike, legal: ArrayLike | Bitmask) -> Array:
    """Set the logits of illegal classes to `-inf`, even if they are NaN. They get a zero gradient.

    Args:
        x: the logits, `[..., K]`.
        legal: booleans, or integers with non-zero for legal, `[..., K]`, or a `Bitmask`. It has no
            batch axes, or as many as `x`.

    Returns:
        The masked logits, `[..., K]`, in the dtype of `x`.

    Raises:
        TypeError: if `legal` is floating-point, where 0 could mean either legal or illegal.

    Examples:
        >>> print(ps.logits.mask([0.0, 1.0, jnp.nan], [True, True, False]))
        [  0.   1. -inf]
    """
    x = _as_logits("x", x)
    if isinstance(legal, Bitmask):
        words = as_mask_words("legal", legal.words, x.shape[-1])
        common_shape(x=x.shape, legal=(*words.shape[:-1], x.shape[-1]))
        return masked(x, words)
    legal = as_array("legal", legal)
    if not (legal.dtype == jnp.bool_ or jnp.issubdtype(legal.dtype, jnp.integer)):
        # A float mask may be 1/0 or additive 0/-inf, and the two mean the opposite.
        raise type_error(
            f"legal must be boolean or integer, got dtype {legal.dtype}; "
            "pass a comparison such as `legal > 0`"
        )
    shape = common_shape(x=x.shape, legal=legal.shape)
    return jnp.where(jnp.broadcast_to(legal.astype(bool), shape), x, -jnp.inf)


@public
def top_k(x: ArrayLike, k: ArrayLike, *, max_k: int | None = None) -> Array:
    """Keep the `k` largest logits, and any that tie with the smallest of them.

    Args:
        x: the logits, `[..., K]`.
        k: how many classes to keep; an integer or `[...]`, which may be traced. `K` or more keeps
            them all. Any other value below 1 or above `max_k` makes its row NaN.
        max_k: a static bound on `k`. Without it, a `k` that is traced or given for each row costs a
            search that reads the row several times.

    Returns:
        The logits, `[..., K]`, in the dtype of `x`, with `-inf` for each dropped class.

    Raises:
        ValueError: if `k` is one static integer, and invalid.

    Examples:
        >>> print(ps.logits.top_k([3, 1, 2, 2], 2))
        [  3. -inf   2.   2.]
        >>> print(ps.logits.top_k([[3, 1, 2], [3, 1, 2]], [1, 2], max_k=2))
        [[  3. -inf -inf]
         [  3. -inf   2.]]
    """
    x = _as_logits("x", x)
    classes = x.shape[-1]
    max_k = classes if max_k is None else min(as_count("max_k", max_k, least=1), classes)
    if isinstance(k, jax.core.Tracer | list | tuple) or np.ndim(k):
        return _top_k_of_each(x, per_row("k", as_index("k", k), x.shape[:-1]), max_k)
    k = as_count("k", cast(int, k), least=1)
    if max_k < k < classes:
        raise value_error(f"k must be at most max_k, {max_k}, got {k}")
    return x if k >= classes else _top_k(x, k)


@public
def top_p(x: ArrayLike, p: ArrayLike) -> Array:
    """Keep the fewest largest logits whose probabilities sum to at least `p` (nucleus sampling).

    Classes that tie with a kept one are kept too. `p = 0` keeps only the largest logits, and
    `p = 1` keeps them all. The sum is accurate to 1e-6, and needs no sort.

    Args:
        x: the logits, `[..., K]`.
        p: the probability to keep; a scalar or `[...]`, which may be traced. A value outside [0, 1]
            makes its row NaN.

    Returns:
        The logits, `[..., K]`, in the dtype of `x`, with `-inf` for each dropped class.

    Examples:
        >>> print(ps.logits.top_p([2, 0, 1], 0.8))
        [  2. -inf   1.]
    """
    return _top_p(*_with_probability(_as_logits("x", x), "p", p))


@public
def min_p(x: ArrayLike, p: ArrayLike) -> Array:
    """Keep the classes that are at least `p` times as likely as the most likely one.

    Args:
        x: the logits, `[..., K]`.
        p: the smallest ratio to keep; a scalar or `[...]`, which may be traced. A value outside [0,
            1] makes its row NaN.

    Returns:
        The logits, `[..., K]`, in the dtype of `x`, with `-inf` for each dropped class.
    """
    return _min_p(*_with_probability(_as_logits("x", x), "p", p))


@public
def epsilon_greedy(q: ArrayLike, epsilon: ArrayLike) -> Array:
    """The log-probabilities of the epsilon-greedy policy for action values `q`.

    The legal actions share probability `epsilon` equally, and those tied for the largest value
    share the rest. `q` gets no gradient.

    Args:
        q: the action values, `[..., K]`, with `-inf` for an illegal action.
        epsilon: the probability of exploring; a scalar or `[...]`, which may be traced. A value
            outside [0, 1] makes its row NaN.

    Returns:
        The log-probabilities, `[..., K]`, in float32 or wider, for use as logits.

    Examples:
        >>> print(jnp.exp(ps.logits.epsilon_greedy([1, 2, -jnp.inf], 0.5)).round(2))
        [0.25 0.75 0.  ]
    """
    return _epsilon_greedy(*_with_probability(as_logits("q", q), "epsilon", epsilon))


def _as_logits(name: str, value: ArrayLike) -> Array:
    x = as_logits(name, value)
    return upcast(x) if x.dtype.itemsize == 1 else x  # Most 8-bit floats have no `-inf`.


def _with_probability(x: Array, name: str, p: ArrayLike) -> tuple[Array, Array]:
    """The logits, and `p` as `[..., 1]`, with NaN where it lies outside [0, 1]."""
    p = per_row(name, upcast_half(as_float(name, p)), x.shape[:-1])
    return x, _checked_probability(name, p)


@functools.partial(jax.jit, static_argnums=0)
def _checked_probability(name: str, p: Array) -> Array:
    valid = (p >= 0) & (p <= 1)
    check(f"{name} must lie in [0, 1]", lambda: ~valid)
    return jnp.where(valid, p, jnp.nan)[..., None]


def _for_ranking(x: Array) -> Array:
    return at_least(upcast(lax.stop_gradient(x)), -jnp.inf)


def _drop(x: Array, dropped: Array, p: Array) -> Array:
    return jnp.where(
        dropped | jnp.isnan(p), jnp.where(jnp.isnan(p), p, -jnp.inf).astype(x.dtype), x
    )


@functools.partial(jax.jit, static_argnums=1)
def _top_k(x: Array, k: int) -> Array:
    smallest = as_columns(select.top_k(_for_ranking(x), k=k)[0].min(-1))[0]
    return jnp.where(upcast(x) < smallest, -jnp.inf, x)


@functools.partial(jax.jit, static_argnums=2)
def _top_k_of_each(x: Array, k: Array, max_k: int) -> Array:
    keeps_all = k >= x.shape[-1]
    check("k must be at least 1, got {}", lambda: k < 1, lambda: k)
    check(
        f"k must be at most max_k, {max_k}, got {{}}", lambda: (k > max_k) & ~keeps_all, lambda: k
    )
    valid = keeps_all | ((k >= 1) & (k <= max_k))
    if max_k == x.shape[-1]:
        kth = select.count_threshold(lax.stop_gradient(x), k)
    else:
        largest = select.top_k(_for_ranking(x), k=max_k)[0]
        kth = jnp.where(indices_along(largest, -1) < k[..., None], largest, jnp.inf).min(-1)
    (smallest,) = as_columns(jnp.where(valid, jnp.where(keeps_all, -jnp.inf, kth), jnp.nan))
    return _drop(x, upcast(x) < smallest, smallest)


@jax.jit
def _top_p(x: Array, p: Array) -> Array:
    smallest, _ = select.mass_threshold(*lax.stop_gradient((x, upcast(p)[..., 0])), None)
    return _drop(x, upcast(x) < smallest[..., None], p)


@jax.jit
def _min_p(x: Array, p: Array) -> Array:
    (largest,), p = as_columns(row_nanmax(lax.stop_gradient(x))), lax.stop_gradient(p)
    return _drop(x, upcast(x) - largest < jnp.log(upcast(p)), p)


@jax.jit
def _epsilon_greedy(q: Array, epsilon: Array) -> Array:
    ranked, epsilon = promote(_for_ranking(q), epsilon)
    legal = ranked > -jnp.inf
    best = legal & (ranked == ranked.max(-1, keepdims=True))

    def shared(among: Array, mass: Array) -> Array:
        return mass[..., 0] / jnp.maximum(among.sum(-1), 1).astype(mass.dtype)

    def log(probability: Array) -> Array:
        never = probability == 0
        return jnp.where(never, -jnp.inf, jnp.log(jnp.where(never, 1, probability)))

    explored = shared(legal, epsilon)
    of_best, of_others = as_columns(log(explored + shared(best, 1 - epsilon)), log(explored))
    logs = jnp.where(best, of_best, jnp.where(legal, of_others, -jnp.inf))
    return jnp.where(jnp.isnan(q) | jnp.isnan(epsilon), jnp.nan, logs)
