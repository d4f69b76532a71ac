"""Estimators of the KL divergence from one sampled action."""

import math

import jax.numpy as jnp

from policysample._core.arithmetic import exp_remainder
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample._kernels.xla.exp import exp
from policysample.losses._samples import (
    as_same_shape,
    gradient_where,
    log_ratio,
    log_ratio_loss,
    masked,
    per_sample,
)


@public
def kl_k1(log_p: ArrayLike, log_q: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The unbiased estimator `log_p - log_q` of KL(p || q).

    Both arguments get the plain gradient of the formula, which ignores that the action was sampled
    from `p`.

    Args:
        log_p: the log-probability under `p` of an action sampled from `p`, `[...]`.
        log_q: the same action's log-probability under `q`, `[...]`.

    Returns:
        The estimate from each sample, `[...]`.

    Examples:
        >>> print(ps.losses.kl_k1([-1.0], [-3.0]))
        [2.]
    """
    return per_sample(_kl_k1, where, *as_same_shape(log_p=log_p, log_q=log_q))


@public
def kl_k2(log_p: ArrayLike, log_q: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """As `kl_k1`, with the estimator `(log_p - log_q)**2 / 2` of KL(p || q).

    It is never negative, but it is biased unless `log_q` is close to `log_p`. Both get a gradient,
    which is zero for an infinite estimate.

    Examples:
        >>> print(ps.losses.kl_k2([-1.0], [-4.0]))
        [4.5]
    """
    return per_sample(_kl_k2, where, *as_same_shape(log_p=log_p, log_q=log_q))


@public
def kl_k3(log_p: ArrayLike, log_q: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """As `kl_k1`, with the estimator `q / p - 1 - log(q / p)` of KL(p || q).

    It is never negative, and it stays accurate for a ratio near 1. It is unbiased if `p` allows
    every action that `q` does. `log_p` and `log_q` get a gradient, which is zero for an infinite
    estimate.

    Examples:
        >>> print(f"{ps.losses.kl_k3(0.0, 1e-6):.3e}")
        5.000e-13
    """
    return per_sample(_kl_k3, where, *as_same_shape(log_p=log_p, log_q=log_q)[::-1])


@masked
def _kl_k2(log_p: Array, log_q: Array) -> Array:
    x = log_ratio(log_p, log_q)
    finite = ~jnp.isinf(0.5 * x * x)
    x = gradient_where(finite, x)
    return gradient_where(finite, 0.5 * x * x)


def _k3_derivative(value: Array, x: Array) -> tuple[Array, Array]:
    """`exp(x) - 1`, from the value. Far below 0 that sum would lose the 1."""
    return jnp.where(x < math.log(jnp.finfo(x.dtype).eps), -1, value + x), ~jnp.isnan(x)


_kl_k1 = masked(log_ratio)
_kl_k3 = log_ratio_loss(lambda x: exp_remainder(x, exp), _k3_derivative)
