"""The losses of PPO's value function, and of a critic that predicts quantiles."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_float, as_scalar_or_like, as_where, check_per_row
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import promote, promote_and_broadcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample.losses._samples import (
    as_same_shape,
    gradient_where,
    half_square,
    masked,
    per_sample,
)


@public
def ppo_value(
    values: ArrayLike,
    targets: ArrayLike,
    *,
    old_values: ArrayLike | None = None,
    clip: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Half the squared error of a value function, with PPO's optional value clipping.

        clipped = clamp(values, old_values - clip, old_values + clip)
        loss = 0.5 * max((values - targets)**2, (clipped - targets)**2)

    Only `values` gets a gradient.

    Args:
        values: the critic's predictions, `[...]`.
        targets: the returns that it should predict, `[...]`.
        old_values: its predictions at the time of the rollout, `[...]`.
        clip: how far `values` may move from `old_values`; a scalar or `[...]`. None is no limit.

    Returns:
        The loss of each sample, `[...]`. It is NaN where `clip` is negative.

    Raises:
        ValueError: if `clip` is given without `old_values`.

    Examples:
        >>> print(ps.losses.ppo_value([3.0], [4.0], old_values=[1.0], clip=1.0))
        [2.]
    """
    if clip is not None and old_values is None:
        raise value_error("clip needs old_values, the values at the rollout")
    values, targets, old_values = as_same_shape(
        values=values, targets=targets, old_values=values if old_values is None else old_values
    )
    clip = as_scalar_or_like("clip", jnp.inf if clip is None else clip, values)
    return per_sample(_ppo_value, where, values, *lax.stop_gradient((targets, old_values, clip)))


def _ppo_value(kept: Array, values: Array, targets: Array, old_values: Array, clip: Array) -> Array:
    check("clip is negative or NaN", lambda: kept & ~(clip >= 0))
    values = gradient_where(kept, values)
    move, error = values - old_values, values - targets
    clipped_error = old_values + jnp.where(move > 0, clip, -clip) - targets
    clipped = (jnp.abs(move) > clip) & (jnp.abs(clipped_error) > jnp.abs(error))
    loss = jnp.where(clip >= 0, 1, jnp.nan) * half_square(jnp.where(clipped, clipped_error, error))
    return jnp.where(kept, loss, 0)


@public
def quantile(
    quantiles: ArrayLike,
    targets: ArrayLike,
    *,
    taus: ArrayLike | None = None,
    kappa: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """The quantile regression loss of QR-DQN and IQN (Dabney et al., 2018).

        error[i, j] = targets[j] - quantiles[i]
        weight[i, j] = abs(taus[i] - (error[i, j] < 0))
        loss = sum over i of the mean over j of weight * huber(error, kappa) / kappa

    Only `quantiles` gets a gradient.

    Args:
        quantiles: the critic's predictions, `[..., N]`.
        targets: equally likely samples of the return, `[..., M]`, in any order.
        taus: the level of each quantile, from 0 to 1; `[N]` or `[..., N]`. The default is the
            midpoints, `(i + 0.5) / N`.
        kappa: the size of error below which the loss is quadratic, in the units of the targets; a
            scalar or `[...]`. 0 is the plain pinball loss, which the true quantiles minimize.

    Returns:
        The loss of each sample, `[...]`. It is NaN where `kappa` is negative or a level lies
        outside `[0, 1]`.

    Examples:
        >>> print(ps.losses.quantile([0.0, 4.0], [2.0], kappa=0))
        1.0
    """
    quantiles, targets = as_float("quantiles", quantiles), as_float("targets", targets)
    for name, x in (("quantiles", quantiles), ("targets", targets)):
        if x.ndim == 0 or x.shape[-1] == 0:
            raise value_error(f"{name} must have a last axis that is not empty, got {x.shape}")
    batch, count = quantiles.shape[:-1], quantiles.shape[-1]
    if targets.shape[:-1] != batch:
        raise value_error(
            f"targets must have the batch axes of quantiles, {batch}, and then one of their own, "
            f"got {targets.shape}; for one target a sample, pass targets[..., None]"
        )
    if taus is not None:
        taus = as_float("taus", taus)
        if taus.shape[-1:] != (count,):
            raise value_error(f"taus must hold {count} levels, one a quantile, got {taus.shape}")
        check_per_row("taus", taus.shape, batch, (count,))
    kappa = as_float("kappa", kappa)
    check_per_row("kappa", kappa.shape, batch)
    kept = None if where is None else as_where(where, batch)
    return _quantile(quantiles, *lax.stop_gradient((targets, taus, kappa)), kept)


@jax.jit
def _quantile(
    quantiles: Array, targets: Array, taus: Array | None, kappa: Array, kept: Array | None
) -> Array:
    if taus is None:
        count, dtype = quantiles.shape[-1], promote(quantiles, targets)[0].dtype
        taus = jnp.asarray((np.arange(count) + 0.5) / count, dtype)
    taus, _ = promote_and_broadcast(taus, quantiles)
    outside = ~((taus >= 0) & (taus <= 1)).all(-1)
    kappa, _ = promote_and_broadcast(kappa, taus[..., 0])
    counts = True if kept is None else jnp.broadcast_to(kept, outside.shape)
    check("taus holds NaN or a level outside [0, 1]", lambda: outside & counts)
    check("kappa is negative or NaN", lambda: ~(kappa >= 0) & counts)
    kappa = jnp.where(outside | ~(kappa >= 0), jnp.nan, kappa)
    pairs = quantiles[..., None], targets[..., None, :], taus[..., None], kappa[..., None, None]
    terms = per_sample(_pair_loss, None if kept is None else kept[..., None, None], *pairs)
    return terms.mean(-1).sum(-1)


@masked
def _pair_loss(quantile: Array, target: Array, tau: Array, kappa: Array) -> Array:
    error = target - quantile
    weight = jnp.where(error < 0, 1 - tau, tau)
    error = jnp.where((weight == 0) & jnp.isinf(error), 0, error)
    near = is_positive(kappa) & (jnp.abs(error) < kappa)
    small = jnp.where(near, error, 0)
    # Unlike that of `abs`, this derivative is NaN for a NaN error.
    linear = jnp.sign(error) * error - kappa / 2
    huber = jnp.where(near, small * (small / jnp.where(near, kappa, 1)) / 2, linear)
    return jnp.where(jnp.isnan(kappa), jnp.nan, weight) * huber
