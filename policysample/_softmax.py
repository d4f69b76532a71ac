"""The few numbers a row of logits reduces to, from which every softmax quantity follows."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._checks import check
from policysample._numerics import (
    LOG_ZERO,
    MAXIMUM_SEES_NAN,
    across,
    at_least,
    computed_once,
    exp2_up_to_one,
    exp_of_floored,
    floored,
    nan_as_inf,
    widen,
)
from policysample._row_sums import UNROLLED_CLASSES, sum_pair
from policysample._types import Array

# Slices of a long row that are compared elementwise before it is reduced to its maximum.
_FOLDS = 16


class Summary(NamedTuple):
    """One entry a row. The log-probabilities are `(logits - top) - log_mass`.

    `top` and `log_mass` stay apart because their sum would round away `log_mass` under a large
    common offset. `top` counts as a constant, so `log_mass` carries the whole derivative.
    In an empty or bad row, `log_mass` and `entropy` are zero.
    """

    top: Array
    log_mass: Array
    entropy: Array

    @property
    def empty(self) -> Array:
        """Rows with no legal class."""
        return self.top == -jnp.inf

    @property
    def bad(self) -> Array:
        """Rows that hold NaN or +inf."""
        return ~(self.top < jnp.inf)

    def log_probs(self, logits: Array) -> Array:
        """Log-probabilities; -inf or NaN throughout an empty or bad row."""
        top, log_mass = self._columns()
        return (widen(logits) - top) - log_mass

    def probs_and_logs(self, logits: Array) -> tuple[Array, Array]:
        """`probs_and_logs` for these rows."""
        return probs_and_logs(logits, *self._columns())

    def _columns(self) -> tuple[Array, Array]:
        return computed_once((self.top[..., None], self.log_mass[..., None]))


def check_rows(function: str, logits: Array, name: str = "logits") -> None:
    """Under `checked`, report rows that describe no distribution."""
    check(function, f"{name} hold NaN", lambda: jnp.isnan(logits).any(-1))
    check(function, f"{name} hold +inf", lambda: (logits == jnp.inf).any(-1))
    check(
        function,
        f"no legal action: all {name} are -inf",
        lambda: (logits == -jnp.inf).all(-1),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def summarise(logits: Array, with_entropy: bool) -> Summary:
    """Reduce each row, in two reads. The entropy is zero unless it is asked for."""
    top = lax.platform_dependent(logits, cpu=_largest_on_cpu, default=_largest)
    if with_entropy or logits.shape[-1] <= UNROLLED_CLASSES or logits.dtype != top.dtype:
        mass, moment = sum_pair(_mass_and_moment, [logits], top)
    else:  # One plain sum has a faster library kernel on a CPU.
        mass = jnp.exp(logits - top[..., None]).sum(-1)
    usable = jnp.isfinite(top)
    log_mass = jnp.where(usable, jnp.log(mass), 0)
    if not with_entropy:
        return Summary(top, log_mass, jnp.zeros_like(top))
    return Summary(top, log_mass, jnp.where(usable, log_mass - moment / mass, 0))


@summarise.defjvp
def _summarise_jvp(
    with_entropy: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Summary, Summary]:
    # Second derivatives come through here, and so never meet the NaNs of a bad row.
    (logits,), (tangent,) = primals, tangents
    summary = summarise(logits, with_entropy)
    probs, logs = summary.probs_and_logs(logits)
    weighted = probs * jnp.where(probs > 0, widen(tangent), 0)
    constant = jnp.zeros_like(summary.top)
    entropy = -(weighted * (logs + summary.entropy[..., None])).sum(-1)
    return summary, Summary(constant, weighted.sum(-1), entropy if with_entropy else constant)


def probs_and_logs(logits: Array, top: Array, log_mass: Array) -> tuple[Array, Array]:
    """Probabilities, zero in empty and bad rows, and logs that are safe to multiply by them."""
    logs = floored((widen(logits) - top) - log_mass)
    return exp_of_floored(logs), logs


@jax.jit
def weight(logits: Array, top: Array) -> Array:
    """float32 `exp(logits - top)`. NaN weighs 0, and so does all below a `top` of +inf."""
    # Under +inf, a finite top and a penalty that only +inf survives cost each class nothing.
    penalty = jnp.where(top == jnp.inf, jnp.float32(LOG_ZERO), 0)
    shifted = widen(logits) - jnp.minimum(top, jnp.finfo(top.dtype).max)
    return exp2_up_to_one(shifted.astype(jnp.float32) * math.log2(math.e) + penalty)


def largest_number(*rows: Array, of: Callable[..., Array] = widen) -> Array:
    """The largest of the elementwise `of(*rows)` in each row, NaN left out, as `[..., 1]`."""
    classes = rows[0].shape[-1]
    width = 1 if classes <= 2 * _FOLDS else -(-classes // _FOLDS)
    largest: Any = -jnp.inf
    for start in range(0, classes, width):
        start = min(start, classes - width)  # The last slice may overlap, which a maximum allows.
        parts = (lax.slice_in_dim(x, start, start + width, axis=-1) for x in rows)
        largest = at_least(of(*parts), largest)
    return largest.max(-1, keepdims=True)


def _largest(logits: Array) -> Array:
    return widen(logits.max(-1))


def _largest_on_cpu(logits: Array) -> Array:
    if logits.shape[-1] <= UNROLLED_CLASSES:
        return widen(across(jnp.maximum, logits))
    return _largest(logits) if MAXIMUM_SEES_NAN else largest_number(logits, of=nan_as_inf)[..., 0]


@jax.jit
def _mass_and_moment(logits: Array, top: Array) -> tuple[Array, Array]:
    shifted = floored(widen(logits) - top)
    weights = exp_of_floored(shifted)
    return weights, weights * shifted
