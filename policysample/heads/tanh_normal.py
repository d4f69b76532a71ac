"""A diagonal Gaussian squashed by tanh into `[low, high]`, as SAC uses.

Once the raw (pre-tanh) value passes about 8, a float32 action lies on its bound, and the raw value
cannot be recovered from it. `log_prob` then scores the whole tail that the bound stands for.
`sample_and_log_prob`, `squash` and `log_prob_raw` work from the raw value.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import tanh
from policysample._core.arrays import broadcast_like, half_step, promote_and_broadcast, round_to
from policysample._core.autodiff import with_gradient_of
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.normal import log_tail, standardize
from policysample._kernels.special.tanh import log_tanh_derivative, tanh_saturation
from policysample._kernels.xla.elementwise import elementwise, sum_entries, where_rare
from policysample.heads import _bounds, _gaussian, normal
from policysample.heads._bounds import Bounded, Bounds
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import RawActions, Traits
from policysample.random import Key

__all__ = [
    "Params",
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "log_prob_raw",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
    "squash",
]

# The weights and scales of centered Gaussians whose mixture has the CDF (1 + tanh(x)) / 2, to 1e-6.
_LOGISTIC_WEIGHTS = (0.05078791, 0.31479205, 0.4267112, 0.18907127, 0.01863757)
_LOGISTIC_SCALES = (0.45135845, 0.63328788, 0.88676674, 1.24500196, 1.75272101)


class Params(NamedTuple):
    """The parameters of the Gaussian before tanh, and the action's bounds.

    The bounds are rounded inward to the action's dtype. They give NaN unless they are finite, with
    `low < high`.

    Attributes:
        mean: the Gaussian's mean, `[..., D]`.
        log_std: the log of its standard deviation: `[..., D]`, `[D]` or a scalar.
        low: the lower bounds, which must broadcast to `[..., D]`. None means -1.
        high: the upper bounds, which must broadcast to `[..., D]`. None means 1.

    Examples:
        >>> print(ps.tanh_normal.mode(ps.tanh_normal.Params([0.0], [0.0], low=-2, high=6)))
        [2.]
    """

    mean: ArrayLike
    log_std: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None


def _validate(params: Params, name: str = "params") -> Bounded:
    return _bounds.as_bounded(params, as_gaussian(params, name))


_kit = Kit(__name__, Params, _validate, "the `Params`, with a mean `[..., D]` and optional bounds")


@_kit.sample
def sample(request: DrawRequest, valid: Bounded) -> Array:
    """Draw `squash` of what `ps.normal.sample` draws, which is differentiable in the parameters.

    `low <= action <= high` holds exactly.
    """
    return _sample(request, valid)[0]


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, valid: Bounded) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    The log-probabilities come from the raw values, so they are exact even where tanh saturates.
    """
    return _sample(request, valid)


@_kit.log_prob
@jax.jit
def log_prob(valid: Bounded, action: Array) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions.

    An action beyond a bound gives `-inf`. One on a bound stands for every raw value that lands
    there, and gets their probability over the width of the actions that they round from.
    """

    def log_density(gaussian: Gaussian, below: Array, above: Array) -> Array:
        on_low, on_high = below < 0, above < 0
        below, above = jnp.abs(below), jnp.abs(above)
        width = below + above
        noise = standardize(0.5 * jnp.log(below / above) - gaussian.mean, gaussian.log_std)
        inside = _gaussian.log_density_of_noise(gaussian, noise)
        derivative = jnp.where(
            on_low, below, jnp.where(on_high, above, 2 * below * (above / width))
        )
        outward = jnp.where(on_low, -noise, noise)
        return where_rare(on_low | on_high, log_tail, (outward,), inside) - jnp.log(derivative)

    return valid.log_prob(action, elementwise(log_density, valid.base, *_gaps(valid, action)))


@public
def squash(params: Params, raw: ArrayLike) -> Array:
    """Return the actions `tanh(raw)`, rescaled from [-1, 1] to the bounds in `params`.

    `raw` is `[*samples, ..., D]`. The actions have its shape, and the parameters' dtype.
    """
    valid = _kit.validated(params)
    return _squash(valid, _kit.action("raw", raw, valid))


@public
def log_prob_raw(params: Params, raw: ArrayLike) -> Array:
    """Return the `log_prob` of the action that `squash` makes of `params` and `raw`.

    It is exact even where tanh saturates.

    Examples:
        >>> print(f"{ps.tanh_normal.log_prob_raw(ps.tanh_normal.Params([12.0], 0.0), [12.0]):.4f}")
        21.6948
    """
    valid = _kit.validated(params)
    return _log_prob_raw(valid, _kit.action("raw", raw, valid))


@_kit.entropy
@jax.jit
def entropy(valid: Bounded) -> Array:
    """The entropy of the squashed action in nats, to 1e-5 a dimension besides rounding."""
    mean, log_std = valid.base.computed()
    log_radius = jnp.log(valid.interval(mean).radius)
    log_jacobian = elementwise(_mean_log_tanh_derivative, mean, log_std) + log_radius
    return sum_entries(_gaussian.entropy(valid.base) + log_jacobian)


@_kit.kl
@jax.jit
def kl(p: Bounded, q: Bounded) -> Array:
    """The KL divergence KL(p || q) in nats, which for equal bounds is that of the Gaussians.

    It is `+inf` where `p` reaches beyond the bounds of `q`. Bounds that differ in any other way
    have no closed form, and give NaN.
    """
    like = broadcast_like(p.base.computed().mean, q.base.computed().mean)
    return _bounds.kl_if_equal(*_bounds.both_intervals(p, q, like), _gaussian.kl(p.base, q.base))


@_kit.mode
def mode(valid: Bounded) -> Array:
    """The greedy action, `squash(params, mean)`.

    Strictly this is the median, since the density may peak near the bounds.
    """
    return _squash(valid, jnp.broadcast_to(valid.base.mean, valid.shape))


@_kit.output_size
def output_size(size: int) -> int:
    """`2 * size`: a mean and a `log_std` for each dimension."""
    return 2 * size


@_kit.from_output_and_bounds
@_bounds.jit_with_bounds
def from_output(flat: Array, size: int, low: Any, high: Any) -> Params:
    """Split a network's output as `ps.normal.from_output` does, and attach the bounds."""
    mean, log_std = _gaussian.from_output(flat)
    params = Params(mean, log_std, low, high)
    return _bounds.with_validated_bounds(params, _validate(params).bounds)


def _squashed(interval: Bounds, raw: Array) -> Array:
    action = interval.center + interval.radius * tanh(raw)
    # Only rounding takes it past a bound, so the clip must not cut its gradient.
    return with_gradient_of(action, interval.clip(action))


def _gaps(valid: Bounded, action: Array) -> tuple[Array, Array]:
    """The action's distances to both bounds.

    A saturated action is moved to where saturation begins, and that distance is made negative.
    """
    dtype = _bounds.coarser(valid.action_dtype, action.dtype)
    saturated, rest = tanh_saturation(valid.action_dtype)
    low, high, action = promote_and_broadcast(*valid.interval(action), action)
    fixed = lax.stop_gradient(Bounds(low, high))

    def saturation(sign: float, bound: Array) -> tuple[Array, Array]:
        first = round_to(fixed.clip(fixed.center + fixed.radius * (sign * saturated)), dtype)
        gap = jnp.abs(bound - first) + half_step(first, -sign, dtype)
        return first, jnp.maximum(gap, fixed.radius * rest)

    (bottom, low_gap), (top, high_gap) = saturation(-1, fixed.low), saturation(1, fixed.high)
    tiny = jnp.finfo(action.dtype).tiny  # A GPU keeps subnormal gaps, whose gradient overflows.
    on_low, on_high = action - bottom < tiny, top - action < tiny
    return (
        jnp.where(on_low, -low_gap, jnp.where(on_high, high - low - high_gap, action - low)),
        jnp.where(on_high, -high_gap, jnp.where(on_low, high - low - low_gap, high - action)),
    )


def _log_jacobian(interval: Bounds, raw: Array) -> Array:
    """The log of the action's derivative with respect to the raw value."""
    return log_tanh_derivative(raw) + jnp.log(interval.radius)


def _mean_log_tanh_derivative(mean: Array, log_std: Array) -> Array:
    """The mean of `log(1 - tanh(x)**2) = 2 * (log(2) - log(2 * cosh(x)))` under a Gaussian.

    `log(2 * cosh(x))` is the mean of `|x + y|` over a logistic `y`. With a mixture of Gaussians for
    `y`, each `|x + y|` is a folded normal, whose mean has a closed form.
    """
    # Lengths are in units of max(std, 1), so that their squares do not overflow.
    log_unit = jnp.where(log_std > 0, log_std, 0)
    variance, per_unit = jnp.exp(2 * (log_std - log_unit)), jnp.exp(-log_unit)
    mean_sign = spread = jnp.zeros_like(mean)
    for weight, scale in zip(_LOGISTIC_WEIGHTS, _LOGISTIC_SCALES, strict=True):
        width = jnp.sqrt(2 * (variance + (scale * per_unit) ** 2))
        z = mean * per_unit / width
        mean_sign += weight * lax.erf(z)
        spread += weight / math.sqrt(math.pi) * width * jnp.exp(-z * z)
    return 2 * (math.log(2) - mean * mean_sign - jnp.exp(log_unit) * spread)


def _log_density(gaussian: Gaussian, interval: Bounds, raw: Array) -> Array:
    return _gaussian.log_density(gaussian, raw) - _log_jacobian(interval, raw)


@jax.jit
def _sample(request: DrawRequest, valid: Bounded) -> tuple[Array, Array]:
    def transform(interval: Bounds, raw: Array) -> tuple[Array, Array]:
        return _squashed(interval, raw), _log_jacobian(interval, raw)

    raw, noise = _gaussian.draw(request, valid.base)
    action, log_jacobian = elementwise(transform, valid.interval(raw), raw)
    log_density = _gaussian.log_density_of_noise(valid.base, noise) - log_jacobian
    return action.astype(valid.action_dtype), sum_entries(log_density)


@jax.jit
def _squash(valid: Bounded, raw: Array) -> Array:
    return elementwise(_squashed, valid.interval(raw), raw, pad=False).astype(valid.action_dtype)


@jax.jit
def _log_prob_raw(valid: Bounded, raw: Array) -> Array:
    return sum_entries(elementwise(_log_density, valid.base, valid.interval(raw), raw))


def _sample_raw(key: Key, params: Params, **options: Any) -> Array:
    return normal.sample(key, normal.Params(params.mean, params.log_std), **options)


def _sample_raw_and_log_prob(key: Key, params: Params, **options: Any) -> tuple[Array, Array]:
    """The noise is known here, which a raw value no longer shows if its spread is tiny."""
    return _sample_raw(key, params, **options), sample_and_log_prob(key, params, **options)[1]


traits = Traits(
    takes_bounds=True,
    keeps_to_bounds=True,
    needs_finite_bounds=True,
    scales_with_bounds=True,
    raw=RawActions(_sample_raw, squash, log_prob_raw, _sample_raw_and_log_prob),
)
