"""`D` independent binary actions. The parameters are logits `[..., D]`, and actions are 0 or 1.

A `-inf` logit always gives 0 and a `+inf` logit always gives 1, so `ps.logits.mask` keeps an action
at 0. The other value then has log-probability `-inf`, and the entropy and gradients stay finite. A
NaN logit gives action -1, and makes its own gradient and its row's log-probability and entropy NaN.
"""

import jax
import jax.numpy as jnp

from policysample._core.arguments import as_array, as_index, as_logits, as_real
from policysample._core.arithmetic import negative_abs, non_negative
from policysample._core.arrays import broadcast_like, upcast, upcast_half
from policysample._core.checks import check
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.bernoulli_quantile import bernoulli_quantile
from policysample._kernels.xla.elementwise import elementwise, sum_entries
from policysample._kernels.xla.exp import exp_and_clamped, exp_non_positive, short_log1p
from policysample.heads._kit import DrawRequest, LogitsKit
from policysample.heads._protocol import Traits
from policysample.logits import mask

__all__ = [
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]


def _as_action(name: str, action: ArrayLike) -> Array:
    values = as_array(name, action)
    if jnp.issubdtype(values.dtype, jnp.integer):
        return as_index(name, action)
    return values if values.dtype == jnp.bool_ else upcast_half(as_real(name, values))


_kit = LogitsKit(
    __name__,
    None,
    lambda logits, name: as_logits(name, logits),
    "the log-odds that each action is 1, `[..., D]`",
    as_action=_as_action,
    size_doc="the number of binary actions, `D`",
    action_doc="int32 actions, `[{}, D]`",
)
traits = Traits(reparameterized=False, mask=mask)


@_kit.sample
def sample(request: DrawRequest, logits: Array) -> Array:
    """Draw binary actions.

    Entry `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d` of
    float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.

    Examples:
        >>> print(ps.bernoulli.sample(jax.random.key(0), [-jnp.inf, jnp.inf]))
        [0 1]
    """
    return _sample(request, logits, False)[0]


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, logits: Array) -> tuple[Array, Array]:
    return _sample(request, logits, True)


@_kit.log_prob
@jax.jit
def log_prob(logits: Array, action: Array) -> Array:
    """The log-probability of each action, summed over its `D` entries.

    The entries are booleans or numbers. One that is neither 0 nor 1 gives NaN.
    """
    _check_logits(logits)
    valid = (action == 0) | (action == 1)
    check("an action is neither 0 nor 1", lambda: ~valid.all(-1))
    logits = broadcast_like(upcast(logits), action)
    log_odds = jnp.where(valid, jnp.where(action == 1, logits, -logits), jnp.nan)
    return sum_entries(elementwise(_log_sigmoid, log_odds))


@_kit.entropy
@jax.jit
def entropy(logits: Array) -> Array:
    def entropy(logits: Array) -> Array:
        odds, log_odds = exp_and_clamped(negative_abs(logits))  # Of the less likely value.
        return short_log1p(odds) - log_odds * odds / (1 + odds) + _zero_or_nan(logits)

    _check_logits(logits)
    return sum_entries(elementwise(entropy, logits))


@_kit.kl
@jax.jit
def kl(p: Array, q: Array) -> Array:
    """The KL divergence KL(p || q), in nats.

    It is `+inf`, with a zero gradient, exactly when `q` rules out a value that `p` allows.
    """
    _check_logits(p)
    _check_logits(q)
    total = non_negative(sum_entries(elementwise(_kl, p, q)))
    return jnp.where(total == jnp.inf, jnp.inf, total)


@_kit.mode
def mode(logits: Array) -> Array:
    """The greedy action: 1 where the logit is positive, -1 where it is NaN, and otherwise 0."""
    logits = upcast(logits)
    _check_logits(logits)
    return jnp.where(jnp.isnan(logits), -1, (logits > 0).astype(jnp.int32))


@_kit.output_size
def output_size(size: int) -> int:
    """`size`: one logit for each binary action."""
    return size


@_kit.from_output
def from_output(flat: Array, size: int) -> Array:
    """Check the width of a network's output, which serves as the logits unchanged."""
    return flat


def _check_logits(logits: Array) -> None:
    check("logits hold NaN", lambda: jnp.isnan(logits).any(-1))


def _zero_or_nan(logits: Array) -> Array:
    """Zero, but NaN in value and in gradient at a NaN logit, which the formulas would hide."""
    return jnp.where(jnp.isnan(logits), logits, 0) ** 2


def _log_sigmoid(log_odds: Array) -> Array:
    """The log-probability of a value with these log-odds. An impossible one has no gradient."""
    log_larger = -short_log1p(exp_non_positive(negative_abs(log_odds)))
    log_prob = log_larger + jnp.where(log_odds > 0, 0, log_odds) + _zero_or_nan(log_odds)
    return jnp.where(log_odds == -jnp.inf, -jnp.inf, log_prob)


@jax.custom_jvp
def _kl(p: Array, q: Array) -> Array:
    return _kl_and_partials(p, q)[0]


@_kl.defjvp
def _kl_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    kl, by_p, by_q = _kl_and_partials(*primals)
    return kl, by_p * tangents[0] + by_q * tangents[1]


def _kl_and_partials(p: Array, q: Array) -> tuple[Array, Array, Array]:
    """`sigmoid(p) * (p - q) + softplus(q) - softplus(p)`, and its derivatives in `p` and `q`."""
    # Negating both logits changes nothing, so take the side on which `sigmoid(p)` keeps its digits.
    sign = jnp.where(p > 0, -1, jnp.ones_like(p))
    is_nan, is_certain = jnp.isnan(p) | jnp.isnan(q), jnp.isinf(q)
    unsupported = is_certain & (p != q)
    p, q = (jnp.where(is_certain, 0, sign * x) for x in (p, q))
    (p_odds, p), q_odds = exp_and_clamped(p), exp_non_positive(negative_abs(q))
    rest = 1 / (1 + p_odds)
    gap = p_odds * rest * (p - q)
    kl = gap + jnp.where(q > 0, q, 0) + short_log1p((q_odds - p_odds) * rest)
    by_q = jnp.where(q > 0, 1, q_odds) * (1 / (1 + q_odds)) - p_odds * rest
    sign = jnp.where(is_nan, jnp.nan, sign)
    kl = jnp.where(is_nan, jnp.nan, jnp.where(unsupported, jnp.inf, kl))
    return kl, sign * gap * rest, sign * by_q


@jax.jit(static_argnums=2)
def _sample(request: DrawRequest, logits: Array, with_log_prob: bool) -> tuple[Array, Array | None]:
    def draw(logits: Array, uniforms: Array) -> tuple[Array, Array | None]:
        action = bernoulli_quantile(logits, uniforms)
        log_odds = jnp.where(action == 1, logits, -logits)
        return action, _log_sigmoid(log_odds) if with_log_prob else None

    _check_logits(logits)
    action, logs = elementwise(draw, logits, request.uniforms(logits.shape))
    return action, None if logs is None else sum_entries(logs)
