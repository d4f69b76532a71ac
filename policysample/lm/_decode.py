"""One decoding step: filter a row of logits, and draw a token from what is left."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample import logits as filters
from policysample._core.arguments import as_count, as_float, as_index, as_logits, per_row
from policysample._core.broadcasting import broadcast_like, indices_along
from policysample._core.checks import check
from policysample._core.dtypes import upcast
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.lm.bitmask import packed
from policysample._kernels.lm.shortlist import among_largest, shortlist
from policysample.heads import categorical
from policysample.random import Key, as_stream


class Draw(NamedTuple):
    """A decoding step's result.

    Attributes:
        token: the drawn classes, `[...]`, as int32. A row with no legal class gives -1.
        log_prob: their log-probabilities under the filtered distribution, `[...]`.
        support: the classes that every filter kept, for a scorer's `support=`. Under a static
            `top_k` or a `max_top_k` it is ids `[..., k]`, ascending and then padded with -1, and
            otherwise a `ps.logits.Bitmask`. It is None only if no filter was asked for.
    """

    token: Array
    log_prob: Array
    support: Array | filters.Bitmask | None


class _Filters(NamedTuple):
    temperature: Array
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None


@public
def sample(
    key: Key,
    logits: ArrayLike,
    *,
    legal: ArrayLike | filters.Bitmask | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    offset: int | Array = 0,
    max_top_k: int | None = None,
) -> Draw:
    """Filter logits in the order of the arguments, and draw a token from each row.

    The token is the one that `ps.categorical.sample` draws from the same chain of `ps.logits`
    filters, except that `top_k` keeps exactly `k` classes, and the lower class wins a tie. With a
    static `top_k` or a `max_top_k`, the logits are read once, and the rest works on `k` classes.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        logits: the next token's logits, `[..., V]`.
        legal: the classes that may be drawn, such as a grammar's, as in `ps.logits.mask`.
        temperature: the divisor; a scalar or `[...]`, which may be traced. 0 is greedy.
        top_k: how many classes to keep; a scalar or `[...]`, which may be traced. Without
            `max_top_k`, 0, -1 or `V` keeps all of a row.
        top_p: the probability to keep, as in `ps.logits.top_p`; a scalar or `[...]`.
        min_p: the smallest ratio to the likeliest class, as in `ps.logits.min_p`.
        offset: the global index of the first row, if this batch is a shard of a larger one.
        max_top_k: a static bound, under which a traced `top_k` is as fast as a static one.

    Returns:
        A `Draw`, which passes no gradient. A row that holds NaN, or whose setting is out of range,
        has a `log_prob` of NaN.

    Examples:
        >>> draw = ps.lm.sample(jax.random.key(0), [0.0, 9.0, 1.0, 8.0], top_k=3, top_p=0.9)
        >>> print(draw.support)
        [ 1  3 -1]
    """
    logits = as_logits("logits", logits)
    logits = logits if legal is None else filters.mask(logits, legal)
    batch = logits.shape[:-1]
    floats = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    settings: dict[str, Any] = {
        name: None if x is None else per_row(name, as_float(name, x), batch)
        for name, x in floats.items()
    }
    if top_k is None and max_top_k is not None:
        raise value_error("max_top_k needs top_k")
    is_filtered = any(x is not None for x in (legal, top_k, top_p, min_p))
    width = None if top_k is None else _widest(top_k, max_top_k, logits.shape[-1])
    if top_k is not None and (width is None or max_top_k is not None or np.ndim(top_k)):
        top_k = per_row("top_k", as_index("top_k", top_k), batch)
    else:
        top_k = None
    if not isinstance(offset, jax.Array):
        offset = as_count("offset", offset)
    draw = functools.partial(categorical.sample_and_log_prob, as_stream(key), offset=offset)
    given = lax.stop_gradient((logits, _Filters(top_k=top_k, **settings)))
    if width is None:
        x, words = _of_whole_rows(*given, is_filtered)
        return Draw(*draw(x), None if words is None else filters.Bitmask(words))
    x, classes, support = _shortlisted(*given, width)
    place, log_prob = draw(x)
    return Draw(_token(classes, place), log_prob, support)


def _widest(top_k: ArrayLike, max_top_k: int | None, classes: int) -> int | None:
    """The width of a shortlist that serves every row, if there is one."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(top_k)):
        return None if max_top_k is None else as_count("max_top_k", max_top_k, least=1)
    counts = [as_count("top_k", k, least=-1) for k in np.unique(top_k)] or [1]
    if max_top_k is None:
        return None if counts[0] < 1 or (np.ndim(top_k) and counts[-1] >= classes) else counts[-1]
    if counts[0] < 1:
        raise value_error(f"top_k={counts[0]} keeps a whole row, so leave max_top_k out")
    return as_count("max_top_k", max_top_k, least=counts[-1])


@functools.partial(jax.jit, static_argnums=2)
def _of_whole_rows(x: Array, settings: _Filters, is_filtered: bool) -> tuple[Array, Array | None]:
    """The filtered logits, and the words of their support."""
    if (k := settings.top_k) is not None:
        check("top_k must be at least -1, got {}", lambda: k < -1, lambda: k)
        x = jnp.where(among_largest(x, jnp.where(k < 1, x.shape[-1], k)), upcast(x), -jnp.inf)
        x = jnp.where(k[..., None] < -1, jnp.nan, x)
    x = _filtered(x, settings)
    return x, packed(x > -jnp.inf) if is_filtered else None


def _filtered(x: Array, settings: _Filters) -> Array:
    check("temperature is negative or NaN", lambda: ~(settings.temperature >= 0))
    x = filters.temperature(x, settings.temperature)
    if settings.top_p is not None:
        x = filters.top_p(x, _probability("top_p", settings.top_p))
    if settings.min_p is not None:
        x = filters.min_p(x, _probability("min_p", settings.min_p))
    return x


def _probability(name: str, p: Array) -> Array:
    check(f"{name} must lie in [0, 1]", lambda: ~((p >= 0) & (p <= 1)))
    return p


@functools.partial(jax.jit, static_argnums=2)
def _shortlisted(logits: Array, settings: _Filters, width: int) -> tuple[Array, Array, Array]:
    """The filtered logits of the `width` largest classes, those classes, and the support."""
    x, classes = shortlist(logits, min(width, logits.shape[-1]))
    for setting in jax.tree.leaves(settings):
        x, classes = (broadcast_like(y, setting[..., None]) for y in (x, classes))
    if (k := settings.top_k) is not None:
        valid = (k >= 1) & (k <= width)
        check(
            f"top_k must lie in [1, {width}], got {{}}; without max_top_k, 0 keeps all",
            lambda: ~valid,
            lambda: k,
        )
        x = jnp.where(indices_along(x, -1) < k[..., None], x, -jnp.inf)
        x = jnp.where(valid[..., None], x, jnp.nan)
    # In the order of the classes, the inverse CDF finds the token that it would in the whole row.
    classes, x = lax.sort((classes, x), num_keys=1, is_stable=False)
    x = _filtered(x, settings)
    # As unsigned numbers, the padding sorts last.
    support = jnp.sort(
        jnp.where(x > -jnp.inf, classes, -1).astype(jnp.uint32), stable=False
    ).astype(jnp.int32)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]
    return x, classes, jnp.pad(support, padding, constant_values=-1)


@jax.jit
def _token(classes: Array, place: Array) -> Array:
    token = jnp.take_along_axis(classes, place[..., None], -1, mode="clip")[..., 0]
    return jnp.where(place < 0, -1, token)
