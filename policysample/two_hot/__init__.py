"""Critics that predict a value as a categorical distribution over fixed `bins`.

These arguments mean the same in every function:

- `bins`: the value of each bin, `[K]`: at least two finite values in increasing order. Any other
  values give NaN.
- `logits`: the critic's outputs, `[..., K]`. A bin whose logit is `-inf` has no mass.
"""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import (
    as_count,
    as_float,
    as_logits,
    as_scalar_or_like,
    as_where,
    common_shape,
)
from policysample._core.arrays import (
    broadcast_like,
    promote,
    promote_and_broadcast,
    upcast,
    where_rows,
)
from policysample._core.autodiff import in_either_mode
from policysample._core.checks import check, check_logits
from policysample._core.errors import names_errors, public, type_error, value_error
from policysample._core.sharding import with_whole_rows
from policysample._core.types import Array, ArrayLike
from policysample._kernels.xla.indexing import add_to_classes
from policysample.two_hot import _rules

__all__ = ["encode", "loss", "mean", "project", "symlog_bins"]

# Up to here, the distance between any two symlog bins is finite in float32.
_LARGEST_LIMIT = 88


@public
def encode(values: ArrayLike, bins: ArrayLike, *, sigma: ArrayLike | None = None) -> Array:
    """Turn each value into probabilities over the bins.

    The two bins around a value share its mass so that their mean is the value. A value beyond the
    bins is first clipped to them.

    With `sigma`, each bin gets the mass of a Gaussian around the value (HL-Gauss). A bin reaches
    halfway to its neighbors, and an end bin equally far outward. The Gaussian is truncated there.

    Args:
        values: the values, `[...]`.
        sigma: the Gaussian's standard deviation, in the units of the values; a scalar or `[...]`.

    Returns:
        The probabilities, `[..., K]`, in float32 or wider. A row is NaN if its value is NaN, or if
        its `sigma` is not positive and finite.

    Examples:
        >>> print(ps.two_hot.encode(0.25, [-1.0, 0.0, 1.0]))
        [0.   0.75 0.25]
    """
    values = as_float("values", values)
    return _encode(values, _as_bins(bins), _as_sigma(sigma, values))


@public
def mean(logits: ArrayLike, bins: ArrayLike) -> Array:
    """The value that a critic predicts: `sum(softmax(logits) * bins)`.

    If the bins are symmetric about 0, uniform logits give exactly 0. A plain sum would leave a
    rounding error of the size of the largest bin.

    Returns:
        The values, `[...]`, in float32 or wider. A row with NaN, `+inf` or no finite logit is NaN.

    Examples:
        >>> print(ps.two_hot.mean(jnp.zeros(255), ps.two_hot.symlog_bins(255, 20)))
        0.0
    """
    return _mean(*_as_logits_and_bins(logits, bins))


@public
def loss(
    logits: ArrayLike,
    targets: ArrayLike,
    bins: ArrayLike,
    *,
    sigma: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The cross-entropy `-sum(encode(targets, bins, sigma=sigma) * log_softmax(logits))`.

    Only `logits` gets a gradient. Without `sigma`, the encoded targets are never built.

    Args:
        targets: the values that it should predict, `[...]`.
        sigma: the standard deviation of Gaussian-smoothed targets; a scalar or `[...]`.
        where: which samples count, `[...]`. The others give 0 and pass no gradient.

    Returns:
        The loss of each sample, `[...]`, in float32 or wider. It is NaN where `encode` or `mean`
        would be. It is `+inf`, with no gradient, where the target needs a bin that has no mass.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.25, 0.5, 0.25]]))
        >>> print(ps.two_hot.loss(logits, [0.5], [-1.0, 0.0, 1.0]).round(2))
        [1.04]
    """
    logits, bins = _as_logits_and_bins(logits, bins)
    targets = as_float("targets", targets)
    if targets.shape != logits.shape[:-1]:
        raise value_error(
            f"targets must have the batch shape of logits, {logits.shape[:-1]}, got {targets.shape}"
        )
    where = None if where is None else as_where(where, targets.shape)
    return _loss(logits, targets, bins, _as_sigma(sigma, targets), where)


@public
def project(probs: ArrayLike, atoms: ArrayLike, bins: ArrayLike) -> Array:
    """Move a distribution over `atoms` onto the bins, as C51 does with its Bellman target.

    The result is `sum(probs[..., None] * encode(atoms, bins), -2)`, with no `[..., A, K]` array.
    It keeps the total mass, and the mean too if no atom lies beyond the bins.

    Args:
        probs: the probability of each atom, `[..., A]`.
        atoms: their values, in any order, `[..., A]`, or `[A]` shared by all rows.

    Returns:
        The probabilities, `[..., K]`, in float32 or wider. A row is NaN if one of its atoms is NaN,
        or one of its probabilities is negative or not finite.

    Examples:
        >>> bins, reward, gamma = jnp.array([0.0, 1.0, 2.0]), 1.0, 0.5
        >>> print(ps.two_hot.project([0.5, 0.5, 0.0], reward + gamma * bins, bins))
        [0.   0.75 0.25]
    """
    probs, atoms = as_logits("probs", probs), as_logits("atoms", atoms)
    common_shape(probs=probs.shape, atoms=atoms.shape)
    return _project(probs, atoms, _as_bins(bins))


@names_errors
def symlog_bins(n: int, limit: float) -> Array:
    """Bins that are evenly spaced in `symlog(x) = sign(x) * log(1 + abs(x))`, as in DreamerV3.

    They are dense near 0, cover values of any scale, and are exactly symmetric about 0.

    Args:
        n: the number of bins. If it is odd, the middle bin is 0.
        limit: the symlog of the last bin, at most 88. So the bins reach `exp(limit) - 1`.

    Returns:
        The value of each bin, `[n]`, in float32.

    Examples:
        >>> print(ps.two_hot.symlog_bins(5, jnp.log(100)).round())
        [-99.  -9.   0.   9.  99.]
    """
    n = as_count("n", n, least=2)
    if isinstance(limit, jax.core.Tracer) or not isinstance(np.asarray(limit)[()], numbers.Real):
        raise type_error(f"limit must be one static number, got {limit!r}")
    if not 0 < limit <= _LARGEST_LIMIT:
        raise value_error(
            f"limit must be above 0 and at most {_LARGEST_LIMIT}, got {limit}; "
            "for bins that reach a value v, pass log(1 + v)"
        )
    symlogs = np.arange(1 - n, n, 2) / (n - 1) * float(limit)
    return jnp.asarray(np.sign(symlogs) * np.expm1(np.abs(symlogs)), jnp.float32)


def _as_bins(bins: ArrayLike) -> Array:
    bins = as_float("bins", bins)
    if bins.ndim != 1 or bins.size < 2:
        raise value_error(f"bins must have shape [K], with K at least 2, got {bins.shape}")
    return with_whole_rows(bins)


def _as_logits_and_bins(logits: ArrayLike, bins: ArrayLike) -> tuple[Array, Array]:
    logits, bins = as_logits("logits", logits), _as_bins(bins)
    if logits.shape[-1] != bins.size:
        raise value_error(
            f"logits must have a last axis of {bins.size}, one for each bin, got {logits.shape}"
        )
    return with_whole_rows(logits), bins


def _as_sigma(sigma: ArrayLike | None, like: Array) -> Array | None:
    return None if sigma is None else as_scalar_or_like("sigma", sigma, like)


@jax.jit
def _encode(values: Array, bins: Array, sigma: Array | None) -> Array:
    target, valid = _rules.distribution("values", values, bins, sigma)
    return where_rows(~valid, jnp.nan, target.over(bins.size))


@in_either_mode
@jax.jit
def _mean(logits: Array, bins: Array) -> Array:
    check_logits(logits)
    bins = promote(bins, logits)[0]
    bins = jnp.where(_rules.are_valid(bins), bins, jnp.nan)
    return _rules.mean(logits, broadcast_like(bins, logits))


@in_either_mode
@jax.jit
def _loss(
    logits: Array, targets: Array, bins: Array, sigma: Array | None, where: Array | None
) -> Array:
    targets = broadcast_like(promote(targets, logits)[0], logits[..., 0])
    if where is not None:
        where = broadcast_like(upcast(where), targets) != 0
        targets = jnp.where(where, targets, 0)
        sigma = None if sigma is None else jnp.where(where, sigma, 1)
    check_logits(logits if where is None else where_rows(~where, 0, logits))
    target, valid = _rules.distribution("targets", *lax.stop_gradient((targets, bins, sigma)))
    terms = _rules.cross_entropy(broadcast_like(logits, targets[..., None]), target, valid)
    return terms if where is None else jnp.where(where, terms, 0)


@jax.jit
def _project(probs: Array, atoms: Array, bins: Array) -> Array:
    probs, atoms = map(with_whole_rows, promote_and_broadcast(probs, atoms))
    is_mass = (probs >= 0) & (probs < jnp.inf)
    check("probs must be finite and not negative", lambda: ~is_mass.all(-1))
    target, valid = _rules.distribution("atoms", atoms, bins, None)
    assert isinstance(target, _rules.TwoHot)
    masses = jnp.where(is_mass, probs, 0)[..., None] * target.probs
    shape = (*probs.shape[:-1], 2 * probs.shape[-1])
    like = broadcast_like(jnp.zeros(bins.size, masses.dtype), probs[..., :1])
    totals = add_to_classes(masses.reshape(shape), target.classes.reshape(shape), like)
    return where_rows(~(valid & is_mass).all(-1), jnp.nan, totals)
