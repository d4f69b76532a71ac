"""A distribution whose samples pass through a bijector."""

from typing import TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arithmetic import HALF_LOG_TWO_PI, negative_abs
from policysample._core.arrays import (
    broadcast_like,
    half_step,
    promote_and_broadcast,
    upcast,
    upcast_half,
)
from policysample._core.checks import check
from policysample._core.errors import names_errors, public, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.special.normal import log_tail
from policysample._kernels.special.tanh import tanh_saturation
from policysample._kernels.xla.elementwise import elementwise, where_rare
from policysample._kernels.xla.exp import short_log1p
from policysample.distrax_compat._bijectors import Bijector, Block, Chain, ScalarAffine, Tanh
from policysample.distrax_compat._continuous import Normal
from policysample.distrax_compat._distribution import Distribution, as_value
from policysample.distrax_compat._multivariate import Independent, MultivariateNormalDiag
from policysample.distrax_compat._node import Node, aligned, check_kind, joint_shape, with_rank
from policysample.random import Key

_Distribution = TypeVar("_Distribution", bound=Distribution)
_Bijector = TypeVar("_Bijector", bound=Bijector)


class Transformed(Distribution):
    """The distribution of `bijector.forward(x)`, where `x` is drawn from `distribution`.

    `sample_and_log_prob` works from `x`, so it is exact even where `Tanh` saturates. For a
    diagonal Gaussian through one `Tanh` and any `ScalarAffine`, `log_prob` scores a value on a
    bound as `ps.tanh_normal` does, by the whole tail that lands there.

    As in distrax, `mean`, `mode` and `entropy` need an affine bijector. `kl_divergence` needs the
    same bijector on both sides, and is NaN if their parameters differ.

    Examples:
        >>> from policysample import distrax_compat as distrax
        >>> gaussian = distrax.MultivariateNormalDiag(jnp.full(2, 20.0), jnp.ones(2))
        >>> policy = distrax.Transformed(gaussian, distrax.Block(distrax.Tanh(), 1))
        >>> bool(jnp.isfinite(policy.log_prob(policy.sample(seed=0))))
        True
    """

    _batched = ("_distribution", "_bijector")

    @names_errors
    def __init__(self, distribution: Distribution, bijector: Bijector) -> None:
        check_kind("distribution", distribution, Distribution)
        check_kind("bijector", bijector, Bijector)
        batch, event = distribution.batch_shape, distribution.event_shape
        if len(event) != bijector.event_ndims_in:
            raise value_error(
                f"{bijector.name} takes events of {bijector.event_ndims_in} axes, but "
                f"{distribution.name} has the event shape {event}; Block and Independent add axes"
            )
        shapes = [x.shape for x in bijector._parameters() if not isinstance(x, Node)]
        shape = joint_shape(distribution=batch + event, bijector=jnp.broadcast_shapes(*shapes))
        if (wider := shape[: len(shape) - len(event)]) != batch:
            # Each distribution in the bijector's batch must get noise of its own.
            distribution = distribution._map_parameters(
                lambda x: jnp.broadcast_to(x, wider + x.shape[len(batch) :])
            )
        self._distribution = distribution
        self._bijector = bijector._map_parameters(lambda x: with_rank(x, len(shape)))

    @property
    def distribution(self) -> Distribution:
        """The distribution before the map."""
        return self._distribution

    @property
    def bijector(self) -> Bijector:
        """The map."""
        return self._bijector

    @property
    def event_shape(self) -> Shape:
        return self._shapes()[1]

    @property
    def batch_shape(self) -> Shape:
        return self._shapes()[0]

    @public
    def log_prob(self, value: ArrayLike) -> Array:
        y = as_value(value, ())
        if jax.typeof(y).weak_type:  # A Python number follows the distribution's parameters.
            y = y.astype(jnp.result_type(jnp.float32, *jax.tree.leaves(self)))
        base, steps = _unwrapped(self._distribution, self._bijector)
        nonlinear = [i for i, step in enumerate(steps) if not _inverts_as(step, ScalarAffine)]
        event_axes = tuple(range(-self._bijector.event_ndims_out, 0))
        if _scores_as(base, Normal) and len(steps) == 1 and _inverts_as(steps[0], ScalarAffine):
            # One Gaussian is faster. Its mean would round a large shift, so `y` takes that.
            scaling: list[Bijector] = [ScalarAffine(0.0, steps[0].scale)]
            gaussian = Normal(*_after_affine(upcast_half(base._loc), base._scale, scaling))
            centered = jnp.subtract(*aligned(value=upcast(y), shift=upcast_half(steps[0].shift)))
            return gaussian.log_prob(centered).sum(event_axes)
        is_squashed = len(nonlinear) == 1 and _inverts_as(steps[nonlinear[0]], Tanh)
        if _scores_as(base, Normal) and is_squashed:
            before, after = steps[nonlinear[0] + 1 :], steps[: nonlinear[0]]
            return _squashed_log_prob(base, before, after, y).sum(event_axes)
        x, log_det = self._bijector.inverse_and_log_det(y)
        return _add(self._distribution.log_prob(x), log_det)

    def entropy(self) -> Array:
        self._require(self._bijector.is_constant_log_det, "entropy")
        log_det = self._bijector.forward_log_det_jacobian(self._placeholder_input())
        return _add(self._distribution.entropy(), log_det)

    def mean(self) -> Array:
        self._require(self._bijector.is_constant_jacobian, "mean")
        return self._bijector.forward(self._distribution.mean())

    def mode(self) -> Array:
        self._require(self._bijector.is_constant_log_det, "mode")
        return self._bijector.forward(self._distribution.mode())

    def _require(self, is_affine: bool, what: str) -> None:
        if not is_affine:
            raise self._lacks(f"{what}, because its bijector {self._bijector.name} is not affine")

    def _placeholder_input(self) -> Array:
        base = self._distribution
        return jnp.zeros(base.batch_shape + base.event_shape, jnp.float32)

    def _shapes(self) -> tuple[Shape, Shape]:
        shape = jax.eval_shape(lambda: self._bijector.forward(self._placeholder_input())).shape
        ndim = len(shape) - self._bijector.event_ndims_out
        return shape[:ndim], shape[ndim:]

    def _sample_n(self, key: Key, n: int) -> Array:
        return jax.vmap(self._bijector.forward)(self._distribution._sample_n(key, n))

    def _sample_n_and_log_prob(self, key: Key, n: int) -> tuple[Array, Array]:
        def transform(x: Array, log_prob: Array) -> tuple[Array, Array]:
            y, log_det = self._bijector.forward_and_log_det(x)
            return y, _add(log_prob, -log_det)

        return jax.vmap(transform)(*self._distribution._sample_n_and_log_prob(key, n))

    def _kl_to(self, other: Distribution) -> Array:
        q = self._require_family(other, Transformed)
        (ours, kind), (theirs, other_kind) = map(jax.tree.flatten, (self._bijector, q._bijector))
        if kind != other_kind:  # type: ignore[operator]
            raise self._lacks("kl_divergence to a distribution with another kind of bijector")
        kl = self._distribution.kl_divergence(q._distribution)
        # The parameters of a user's bijector may have any axes, so they count for every row.
        is_known = not any(isinstance(x, Node) for x in self._bijector._parameters())
        event_axes = tuple(range(-self._bijector.event_ndims_in, 0)) if is_known else None
        differs = jnp.zeros_like(kl, bool)
        for x, y in zip(ours, theirs, strict=True):
            unequal = jnp.not_equal(*aligned(bijector=x, other=y))
            differs |= broadcast_like(unequal.any(event_axes), kl)
        check("the two bijectors have different parameters", lambda: differs)
        return jnp.where(differs, jnp.nan, kl)


def _unwrapped(base: Distribution, bijector: Bijector) -> tuple[Distribution, list[Bijector]]:
    """The innermost distribution, and the bijectors that are not made of others, last first."""
    if _scores_as(base, Transformed):
        base, inner = _unwrapped(base._distribution, base._bijector)
        return base, _steps(bijector) + inner
    if _scores_as(base, Independent) or _scores_as(base, MultivariateNormalDiag):
        return _unwrapped(base._factors(), bijector)
    return base, _steps(bijector)


def _steps(bijector: Bijector) -> list[Bijector]:
    if _inverts_as(bijector, Block):
        return _steps(bijector.bijector)
    if _inverts_as(bijector, Chain):
        return [step for part in bijector.bijectors for step in _steps(part)]
    return [bijector]


def _scores_as(x: Distribution, kind: type[_Distribution]) -> TypeGuard[_Distribution]:
    """A user's subclass counts, unless it has a `log_prob` of its own."""
    return isinstance(x, kind) and type(x).log_prob is kind.log_prob


def _inverts_as(x: Bijector, kind: type[_Bijector]) -> TypeGuard[_Bijector]:
    return isinstance(x, kind) and type(x).inverse_and_log_det is kind.inverse_and_log_det


def _add(x: Array, log_det: Array) -> Array:
    return jnp.add(*aligned(distribution=x, bijector=log_det))


def _after_affine(loc: Array, scale: Array, steps: list[Bijector]) -> tuple[Array, Array]:
    """A Gaussian's parameters after these affine maps."""
    loc, scale = Chain(steps).forward(loc), upcast_half(scale)
    for step in cast(list[ScalarAffine], steps):
        scale = jnp.multiply(*aligned(scale=scale, bijector=jnp.abs(upcast_half(step.scale))))
    return loc, scale


def _squashed_log_prob(
    gaussian: Normal, before: list[Bijector], after: list[Bijector], y: Array
) -> Array:
    """The log-density of each entry of `y`, with affine maps `before` and `after` the `Tanh`."""
    loc, scale = gaussian._loc, gaussian._scale
    if before:
        loc, scale = _after_affine(loc, scale, before)
    dtype = max(jnp.result_type(loc, gaussian._scale), y.dtype, key=lambda x: jnp.finfo(x).eps)
    saturated, rest = tanh_saturation(dtype)
    rest = max(rest, float(jnp.finfo(dtype).eps) / 4)
    rescale = Chain(after or [ScalarAffine(0.0)])
    unit, log_det = rescale.inverse_and_log_det(y) if after else (upcast(y), jnp.float32(0))

    def saturation(sign: float) -> tuple[Array, Array]:
        """Whether `y` has reached this end, and the gap in which the draws that do so lie."""
        end, log_factor = lax.stop_gradient(
            rescale.forward_and_log_det(jnp.asarray(sign * saturated, dtype))
        )
        other = lax.stop_gradient(rescale.forward(jnp.asarray(-sign, dtype)))
        end, inward = upcast(end.astype(y.dtype)), jnp.sign(upcast(other) - upcast(end))
        gap = jnp.maximum(half_step(end, inward, dtype) * jnp.exp(-log_factor), rest)
        value, end, gap = promote_and_broadcast(y, end, gap)
        return (value == end) | ((saturated <= sign * unit) & (sign * unit <= 1)), gap

    (on_low, low_gap), (on_high, high_gap) = saturation(-1.0), saturation(1.0)
    gap = jnp.where(on_low, -low_gap, jnp.where(on_high, high_gap, 0))
    arrays = aligned(loc=loc, scale=scale, value=unit, gap=gap)
    logs = elementwise(_squashed_log_density, *arrays, pad=False)
    return logs + with_rank(log_det, logs.ndim)


def _squashed_log_density(loc: Array, scale: Array, unit: Array, gap: Array) -> Array:
    """The density at `unit`, or on a bound its mean over the `gap` there: negative at -1."""
    on_bound, is_high = gap != 0, jnp.where(gap == 0, unit, gap) > 0
    size = jnp.where(on_bound, 1 - jnp.abs(gap), -negative_abs(unit))
    rest = jnp.where(on_bound, jnp.abs(gap), 1 - size)
    farther, nearer = short_log1p(size), jnp.log(rest)
    nearer = jnp.where(size < 0.5, short_log1p(-jnp.minimum(size, 0.75)), nearer)
    outward = (0.5 * (farther - nearer) - jnp.where(is_high, loc, -loc)) / scale
    inside = -0.5 * outward * outward - (jnp.log(scale) + HALF_LOG_TWO_PI) - farther
    return where_rare(on_bound, log_tail, (outward,), inside) - nearer
