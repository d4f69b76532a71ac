"""Transformations of logits, which you can chain before calling `ps.categorical`.

A filter (`top_k`, `top_p` or `min_p`) sets the classes that it drops to `-inf`, and leaves the
others unchanged. Classes with equal logits are kept or dropped together, so the result does not
depend on their order. A masked class stays masked, and a NaN logit stays NaN and is left out of the
ranking.
"""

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
    as_real,
    common_shape,
    per_row,
)
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import (
    broadcast_like,
    indices_along,
    promote,
    promote_and_broadcast,
    upcast,
    upcast_half,
)
from policysample._core.checks import check
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels import select
from policysample._kernels.xla.bitmask import as_mask_words, masked
from policysample._kernels.xla.row_sums import sum_pair
from policysample._kernels.xla.rows import as_columns, row_nanmax
from policysample.ops import argmax

__all__ = [
    "Bitmask",
    "epsilon_greedy",
    "mask",
    "min_p",
    "penalize",
    "temperature",
    "top_k",
    "top_p",
]

# Beyond this, float32 rounding of a scaled logit starts to show in the probabilities.
_LARGEST_UNSHIFTED = 64.0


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
    if not isinstance(k, jax.core.Tracer | list | tuple) and not np.ndim(k):
        k = as_count("k", cast(int, k), least=1)
        if k >= classes:
            return x
        if k > max_k:
            raise value_error(f"k must be at most max_k, {max_k}, got {k}")
        max_k = k
    return _top_k(x, per_row("k", as_index("k", k), x.shape[:-1]), max_k)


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


@public
def temperature(x: ArrayLike, t: ArrayLike) -> Array:
    """Divide logits by a temperature. Masked classes stay masked.

    If a row's largest result would exceed 64 in magnitude, the row is shifted to make that result
    0. This leaves the distribution unchanged, and keeps a tiny `t` from overflowing.

    Args:
        x: the logits, `[..., K]`.
        t: the temperature; a scalar or `[...]`, which may be traced. 0 is greedy: only the first
            largest logit stays legal. A negative or NaN value makes its row NaN.

    Returns:
        The logits `x / t`, `[..., K]`, in float32 or wider.

    Examples:
        >>> print(ps.logits.temperature([[1, 3, 2], [1, 3, 2]], [2.0, 0.0]))
        [[ 0.5  1.5  1. ]
         [-inf  0.  -inf]]
    """
    x = as_logits("x", x)
    may_be_greedy = not (isinstance(t, int | float) and t >= np.finfo("f4").tiny)
    return _temperature(x, per_row("t", as_float("t", t), x.shape[:-1]), may_be_greedy)


@public
def penalize(
    x: ArrayLike,
    counts: ArrayLike,
    *,
    repetition: ArrayLike = 1.0,
    presence: ArrayLike = 0.0,
    frequency: ArrayLike = 0.0,
) -> Array:
    """Apply repetition, presence and frequency penalties to the classes that have appeared.

        scaled = x / repetition if x > 0 else x * repetition
        penalized = scaled - presence - frequency * counts

    A class with a count of 0 is unchanged, and a masked class stays masked. The repetition penalty
    depends on the sign of a logit, so apply it before `temperature`, which may shift a row.

    Args:
        x: the logits, `[..., K]`.
        counts: how often each class has appeared, `[..., K]`, or booleans. It has no batch axes, or
            as many as `x`.
        repetition: a positive factor; a scalar or `[...]`, which may be traced. 1 is no penalty.
        presence: what a class loses for having appeared; a scalar or `[...]`, which may be traced.
        frequency: what it loses for each appearance; a scalar or `[...]`, which may be traced.

    Returns:
        The logits, `[..., K]`, in float32 or wider. A row is NaN if a penalty is not finite, if
        `repetition` is not positive, or if a count is negative.

    Examples:
        >>> print(ps.logits.penalize([4, -1, 4], [1, 3, 0], repetition=2.0, frequency=0.5))
        [ 1.5 -3.5  4. ]
    """
    x, counts = as_logits("x", x), as_array("counts", counts)
    counts = counts if counts.dtype == jnp.bool_ else as_real("counts", counts)
    rows = common_shape(x=x.shape, counts=counts.shape)[:-1]
    penalties = {"repetition": repetition, "presence": presence, "frequency": frequency}
    arrays = (per_row(name, as_float(name, value), rows) for name, value in penalties.items())
    return _penalize(x, counts, *arrays)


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


def _drop(x: Array, dropped: Array, setting: Array) -> Array:
    """`-inf` for the dropped classes, and NaN for each row whose `setting` is NaN."""
    invalid = jnp.isnan(setting)
    return jnp.where(dropped | invalid, jnp.where(invalid, setting, -jnp.inf).astype(x.dtype), x)


@functools.partial(jax.jit, static_argnums=2)
def _top_k(x: Array, k: Array, max_k: int) -> Array:
    keeps_all = k >= x.shape[-1]
    too_large = (k > max_k) & ~keeps_all
    check("k must be at least 1, got {}", lambda: k < 1, lambda: k)
    check(f"k must be at most max_k, {max_k}, got {{}}", lambda: too_large, lambda: k)
    kth = jnp.where(keeps_all, -jnp.inf, select.kth_largest(lax.stop_gradient(x), k, max_k))
    (smallest,) = as_columns(jnp.where((k < 1) | too_large, jnp.nan, kth))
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
    def legal_and_best(q: Array, largest: Array) -> tuple[Array, Array]:
        return (q > -jnp.inf).astype(q.dtype), (q == largest).astype(q.dtype)

    def log(probability: Array) -> Array:
        is_zero = probability == 0
        return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, probability)))

    q, epsilon = promote(lax.stop_gradient(q), epsilon[..., 0])
    largest = row_nanmax(q)
    legal, best = (jnp.maximum(count, 1) for count in sum_pair(legal_and_best, [q], largest))
    explored = epsilon / legal
    largest, log_best, log_other = as_columns(
        largest, log(explored + (1 - epsilon) / best), log(explored)
    )
    logs = jnp.where(q > -jnp.inf, jnp.where(q == largest, log_best, log_other), q)
    return jnp.where(jnp.isnan(log_other), jnp.nan, logs)


@functools.partial(jax.jit, static_argnums=2)
def _temperature(x: Array, t: Array, may_be_greedy: bool) -> Array:
    x, t = promote(x, t)
    check("t is negative or NaN", lambda: ~(t >= 0))
    largest = row_nanmax(lax.stop_gradient(x), of=lambda x: jnp.where(x < jnp.inf, x, -jnp.inf))
    is_far = (jnp.abs(largest) > _LARGEST_UNSHIFTED * t) & (largest > -jnp.inf)
    (shift,), t = as_columns(jnp.where(is_far, largest, 0)), t[..., None]
    scaled = _divide(x - shift, jnp.where(is_positive(t), t, 1))
    if may_be_greedy:
        is_best = indices_along(x, -1) == argmax(x)[..., None]
        greedy = jnp.where(is_best, jnp.zeros((), x.dtype), -jnp.inf)
        scaled = jnp.where(jnp.isfinite(x) & ~is_positive(t), greedy, scaled)
    return jnp.where(t >= 0, scaled, jnp.nan)


@jax.custom_jvp
def _divide(x: Array, t: Array) -> Array:
    return jnp.where(jnp.isinf(x), x, x / t)  # A mask survives even an infinite `t`.


@_divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # JAX's rule forms x / t**2, which overflows for a tiny t or a large finite mask. The zero
    # cotangent of such a class would then make the gradient of t NaN.
    (x, t), (x_dot, t_dot) = primals, tangents
    out = _divide(x, t)
    return out, x_dot / t - jnp.where(jnp.isfinite(out), out, 0) * (t_dot / t)


@jax.jit
def _penalize(x: Array, counts: Array, *penalties: Array) -> Array:
    has_bad_count = row_nanmax(counts, of=lambda x: jnp.where(x >= 0, 0, np.float32(1))) > 0
    x, counts, *per_row = promote(x, counts, *penalties)
    x, counts, *_ = promote_and_broadcast(x, counts, *(p[..., None] for p in per_row))
    repetition, presence, frequency = per_row
    finite = jnp.isfinite(repetition) & jnp.isfinite(presence) & jnp.isfinite(frequency)
    check("a penalty is infinite or NaN", lambda: ~finite)
    check("repetition is not positive", lambda: ~is_positive(repetition))
    check("a count is negative or NaN", lambda: broadcast_like(has_bad_count, finite))
    in_range = finite & is_positive(repetition)
    (valid,) = as_columns(in_range & ~has_bad_count)

    # Placeholders keep a masked class or an invalid row from passing back `0 * inf`.
    seen = valid & (counts > 0) & jnp.isfinite(x)
    logit, counts = jnp.where(seen, x, 0), jnp.where(seen, counts, 0)
    repetition, presence, frequency = (jnp.where(in_range, p, 1)[..., None] for p in per_row)
    scaled = jnp.where(logit > 0, logit / repetition, logit * repetition)
    return jnp.where(valid, jnp.where(seen, scaled - presence - frequency * counts, x), jnp.nan)
