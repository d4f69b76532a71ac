"""One decoding step: filter a row of logits, and draw a token from what is left."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_count, as_float, as_index, as_logits, per_row
from policysample._core.arrays import upcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.select.decoding import Filters, filter_rows, filter_top_k
from policysample.heads import categorical
from policysample.logits import Bitmask, mask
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
    support: Array | Bitmask | None


@public
def sample(
    key: Key,
    logits: ArrayLike,
    *,
    legal: ArrayLike | Bitmask | None = None,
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
    logits = upcast(logits) if logits.dtype.itemsize == 1 else logits  # Most have no `-inf`.
    logits = logits if legal is None else mask(logits, legal)
    batch = logits.shape[:-1]
    floats = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    settings: dict[str, Any] = {
        name: None if x is None else per_row(name, as_float(name, x), batch)
        for name, x in floats.items()
    }
    if top_k is None and max_top_k is not None:
        raise value_error("max_top_k needs top_k")
    is_filtered = any(x is not None for x in (legal, top_k, top_p, min_p))
    width = None if top_k is None else _static_bound(top_k, max_top_k, logits.shape[-1])
    if top_k is not None and (width is None or max_top_k is not None or np.ndim(top_k)):
        top_k = per_row("top_k", as_index("top_k", top_k), batch)
    else:
        top_k = None
    if not isinstance(offset, jax.Array):
        offset = as_count("offset", offset)
    draw = functools.partial(categorical.sample_and_log_prob, as_stream(key), offset=offset)
    logits, filters = lax.stop_gradient((logits, Filters(top_k=top_k, **settings)))
    if width is None:
        x, words = _filter_rows(logits, filters, is_filtered)
        return Draw(*draw(x), None if words is None else Bitmask(words))
    x, classes, support = _filter_top_k(logits, filters, width)
    place, log_prob = draw(x)
    return Draw(_token(classes, place), log_prob, support)


def _static_bound(top_k: ArrayLike, max_top_k: int | None, classes: int) -> int | None:
    """A static number of classes that holds every row's top-k, if there is one."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(top_k)):
        return None if max_top_k is None else as_count("max_top_k", max_top_k, least=1)
    counts = [as_count("top_k", k, least=-1) for k in np.unique(top_k)] or [1]
    if max_top_k is None:
        return None if counts[0] < 1 or (np.ndim(top_k) and counts[-1] >= classes) else counts[-1]
    if counts[0] < 1:
        raise value_error(f"top_k={counts[0]} keeps a whole row, so leave max_top_k out")
    return as_count("max_top_k", max_top_k, least=counts[-1])


def _checked(filters: Filters, valid_k: Array | bool) -> Filters:
    """Upcast the filters, and give a NaN temperature to each row that has one out of range."""
    t, top_p, min_p = jax.tree.map(upcast, (filters.temperature, filters.top_p, filters.min_p))
    check("temperature is negative or NaN", lambda: ~(t >= 0))
    valid = (t >= 0) & valid_k
    for name, p in {"top_p": top_p, "min_p": min_p}.items():
        if p is not None:
            in_range = (p >= 0) & (p <= 1)
            check(f"{name} must lie in [0, 1]", functools.partial(jnp.invert, in_range))
            valid &= in_range
    return Filters(jnp.where(valid, t, jnp.nan), filters.top_k, top_p, min_p)


@functools.partial(jax.jit, static_argnums=2)
def _filter_rows(logits: Array, filters: Filters, with_support: bool) -> tuple[Array, Array | None]:
    if (k := filters.top_k) is not None:
        check("top_k must be at least -1, got {}", lambda: k < -1, lambda: k)
        classes = logits.shape[-1]
        filters = filters._replace(top_k=jnp.where((k < 1) | (k > classes), classes, k))
    x, words = filter_rows(logits, _checked(filters, k is None or k >= -1))
    return x, words if with_support else None


@functools.partial(jax.jit, static_argnums=2)
def _filter_top_k(logits: Array, filters: Filters, width: int) -> tuple[Array, Array, Array]:
    """The filtered logits of the `width` largest classes, those classes, and the support."""
    valid: Any = True
    if (k := filters.top_k) is not None:
        valid = (k >= 1) & (k <= width)
        problem = f"top_k must lie in [1, {width}], got {{}}; without max_top_k, 0 keeps all"
        check(problem, lambda: ~valid, lambda: k)
    x, classes = filter_top_k(logits, _checked(filters, valid), min(width, logits.shape[-1]))
    padding = [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]
    return x, classes, jnp.pad(jnp.where(x > -jnp.inf, classes, -1), padding, constant_values=-1)


@jax.jit
def _token(classes: Array, place: Array) -> Array:
    token = jnp.take_along_axis(classes, place[..., None], -1, mode="clip")[..., 0]
    return jnp.where(place < 0, -1, token)
