"""The few numbers a row of logits reduces to, from which every softmax quantity follows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._checks import check
from policysample._numerics import (
    FEW_CLASSES,
    LOG_ZERO,
    at_least,
    exp_non_positive,
    pairwise,
    widen,
)
from policysample._types import Array

# From this many classes on, a CPU sums `_FOLDS` slices of a row elementwise before it reduces.
_MANY_CLASSES = 2048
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
        return (widen(logits) - self.top[..., None]) - self.log_mass[..., None]

    def probs_and_logs(self, logits: Array) -> tuple[Array, Array]:
        """Probabilities, zero in empty and bad rows, and logs that are safe to multiply by them."""
        logs = at_least(self.log_probs(logits), LOG_ZERO)
        return exp_non_positive(logs), logs


def check_rows(function: str, logits: Array, name: str = "logits") -> None:
    """Under `checked`, report rows that describe no distribution."""
    check(function, f"{name} hold NaN", lambda: jnp.isnan(logits).any(-1))
    check(function, f"{name} hold +inf", lambda: (logits == jnp.inf).any(-1))
    check(
        function,
        f"no legal action: all {name} are -inf",
        lambda: (logits == -jnp.inf).all(-1),
    )


@jax.custom_jvp
def summarise(logits: Array) -> Summary:
    """Reduce each row, in two reads and with no temporary of the logits' size."""
    top, mass, moment = lax.platform_dependent(logits, cpu=_sums_on_cpu, default=_sums)
    usable = jnp.isfinite(top)
    log_mass = jnp.log(mass)
    return Summary(
        top, jnp.where(usable, log_mass, 0), jnp.where(usable, log_mass - moment / mass, 0)
    )


@summarise.defjvp
def _summarise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Summary, Summary]:
    # Second derivatives come through here, and so never meet the NaNs of a bad row.
    (logits,), (tangent,) = primals, tangents
    summary = summarise(logits)
    probs, logs = summary.probs_and_logs(logits)
    weighted = probs * jnp.where(probs > 0, widen(tangent), 0)
    return summary, Summary(
        top=jnp.zeros_like(summary.top),
        log_mass=weighted.sum(-1),
        entropy=-(weighted * (logs + summary.entropy[..., None])).sum(-1),
    )


def _sums(logits: Array) -> tuple[Array, Array, Array]:
    """The largest logit, and the sums of `exp(z)` and `z exp(z)` for `z = logits - top`."""
    top = widen(logits.max(-1))
    return top, *_sums_below(logits, top)


def _sums_below(logits: Array, top: Array) -> tuple[Array, Array]:
    shifted = jnp.maximum(widen(logits) - top[..., None], LOG_ZERO)
    weights = jnp.exp(shifted)
    return weights.sum(-1), (weights * shifted).sum(-1)


def _sums_on_cpu(logits: Array) -> tuple[Array, Array, Array]:
    """As `_sums`, for a backend that fuses neither two reductions nor a select into one."""
    classes = logits.shape[-1]
    if classes <= FEW_CLASSES:
        columns = [logits[..., k] for k in range(classes)]
        top = widen(pairwise(jnp.maximum, columns))
        return top, *_fold(columns, top)
    top = widen(logits.max(-1))
    if classes < _MANY_CLASSES:
        # The barrier makes each sum take its own exp(): a shared one would go through memory.
        mass, _ = _sums_below(logits, top)
        _, moment = _sums_below(*lax.optimization_barrier((logits, top)))
        return top, mass, moment
    width = classes // _FOLDS
    slices = [logits[..., i * width : (i + 1) * width] for i in range(_FOLDS)]
    masses, moments = _fold(slices, top[..., None])
    tail_mass, tail_moment = _sums_below(logits[..., _FOLDS * width :], top)
    return top, masses.sum(-1) + tail_mass, moments.sum(-1) + tail_moment


def _fold(parts: list[Array], top: Array) -> tuple[Array, Array]:
    masses, moments = zip(*(_terms(part, top) for part in parts), strict=True)
    # A CPU loop has one output. As one complex number, both sums share each exp().
    both = lax.optimization_barrier(
        lax.complex(pairwise(lax.add, masses), pairwise(lax.add, moments))
    )
    return both.real, both.imag


@jax.jit
def _terms(logits: Array, top: Array) -> tuple[Array, Array]:
    shifted = at_least(widen(logits) - top, LOG_ZERO)
    weights = exp_non_positive(shifted)
    return weights, weights * shifted
