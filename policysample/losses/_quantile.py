"""The loss of a critic that predicts quantiles of the return."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_float, as_where, check_per_row
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import promote, promote_and_broadcast
from policysample._core.checks import check
from policysample._core.errors import public, value_error
from policysample._core.types import Array, ArrayLike
from policysample.losses._terms import terms_of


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
        where: which samples count, `[...]`. The others give 0 and pass no gradient.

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
    terms = terms_of(_pair_loss, None if kept is None else kept[..., None, None], *pairs)
    return terms.mean(-1).sum(-1)


def _pair_loss(quantile: Array, target: Array, tau: Array, kappa: Array) -> Array:
    error = target - quantile
    weight = jnp.where(error < 0, 1 - tau, tau)
    error = jnp.where((weight == 0) & jnp.isinf(error), 0, error)
    near = is_positive(kappa) & (jnp.abs(error) < kappa)
    small = jnp.where(near, error, 0)
    # Unlike that of `abs`, this slope is NaN for a NaN error.
    linear = jnp.sign(error) * error - kappa / 2
    huber = jnp.where(near, small * (small / jnp.where(near, kappa, 1)) / 2, linear)
    return jnp.where(jnp.isnan(kappa), jnp.nan, weight) * huber
