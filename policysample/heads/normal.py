"""A Gaussian over `D` real numbers, with a diagonal covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.dtypes import is_half, round_to, upcast
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample.heads import _gaussian
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._request import DrawRequest, as_action, as_pair, as_request
from policysample.heads._traits import Traits
from policysample.random import Key

__all__ = [
    "Params",
    "entropy",
    "from_output",
    "kl",
    "log_prob",
    "mode",
    "output_size",
    "sample",
    "sample_and_log_prob",
]


class Params(NamedTuple):
    """The parameters of a diagonal Gaussian.

    Attributes:
        mean: the mean, `[..., D]`.
        log_std: the log of the standard deviation: `[..., D]` for each state, `[D]` shared by all
            states, or a scalar.
    """

    mean: ArrayLike
    log_std: ArrayLike


@public
def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw `mean + exp(log_std) * noise`, which is differentiable in the parameters.

    The noise of entry `d` is element `(row * samples + sample) * D + d` of float32
    `ps.random.normal(key, ...)`, whatever the parameters' dtype. `row` runs over the flattened
    batch and starts at `offset`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with a mean `[..., D]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        The actions, `[*shape, ..., D]`, in the parameters' dtype.
    """
    gaussian = _validate(params)
    return _sample(as_request(key, shape, offset, gaussian.shape), gaussian)


@public
def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    A float16 or bfloat16 action gets the log-probability of its rounded value, as in `log_prob`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with a mean `[..., D]`.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        The actions, `[*shape, ..., D]`, in the parameters' dtype, and their log-probabilities,
        `[*shape, ...]`, in float32 or wider.

    Examples:
        >>> params = ps.normal.Params([0.0], [0.0])
        >>> action, log_prob = ps.normal.sample_and_log_prob(jax.random.key(0), params)
        >>> bool(jnp.isclose(log_prob, ps.normal.log_prob(params, action)))
        True
    """
    gaussian = _validate(params)
    return _sample_and_log_prob(as_request(key, shape, offset, gaussian.shape), gaussian)


@public
def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions.

    Args:
        params: the `Params`, with a mean `[..., D]`.
        action: the actions, `[*samples, ..., D]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, in float32 or wider.
    """
    gaussian = _validate(params)
    return _log_prob(gaussian, as_action("action", action, gaussian.shape))


@public
def entropy(params: Params) -> Array:
    """The entropy of each distribution, in nats.

    Args:
        params: the `Params`, with a mean `[..., D]`.

    Returns:
        The entropies, `[...]`, in float32 or wider.
    """
    return _entropy(_validate(params))


@public
def kl(p: Params, q: Params) -> Array:
    """The KL divergence KL(p || q), in nats.

    Args:
        p: the first distributions' `Params`.
        q: the second distributions' `Params`. The batch axes broadcast with those of `p`.

    Returns:
        The divergences, `[...]`, in float32 or wider.
    """
    return _gaussian.kl(*as_pair(_validate, p, q))


@public
def mode(params: Params) -> Array:
    """The greedy action, which is the mean.

    Args:
        params: the `Params`, with a mean `[..., D]`.

    Returns:
        The actions, `[..., D]`, in the parameters' dtype.
    """
    gaussian = _validate(params)
    return jnp.broadcast_to(upcast(gaussian.mean).astype(gaussian.action_dtype), gaussian.shape)


@public
def output_size(size: int) -> int:
    """The number of network outputs that `from_output` takes.

    Args:
        size: the number of action dimensions, `D`.

    Returns:
        `2 * size`: a mean and a `log_std` for each dimension.
    """
    return _gaussian.output_size(size)


@public
def from_output(flat: ArrayLike, size: int) -> Params:
    """Split a network's output into the mean (the first half) and `log_std` (the second).

    A scaled tanh keeps `log_std` within [-20, 2], and leaves values near zero almost unchanged.

    Args:
        flat: the network's output, `[..., 2 * size]`.
        size: the number of action dimensions, `D`.

    Returns:
        `Params` of shape `[..., size]`, in the dtype of `flat`.

    Raises:
        ValueError: if the last axis of `flat` is not `output_size(size)` long.
    """
    return Params(*_gaussian.from_output(flat, size))


def _validate(params: Params, name: str = "params") -> Gaussian:
    return as_gaussian(name, params, Params)


@jax.jit
def _sample(request: DrawRequest, gaussian: Gaussian) -> Array:
    return _gaussian.draw(request, gaussian)[0].astype(gaussian.action_dtype)


@jax.jit
def _sample_and_log_prob(request: DrawRequest, gaussian: Gaussian) -> tuple[Array, Array]:
    action, noise = _gaussian.draw(request, gaussian)
    action = action.astype(gaussian.action_dtype)
    if is_half(action.dtype):
        # Use the rounded action that the caller gets, or PPO's first ratio would not be 1.
        mean, log_std = gaussian.computed(request.shape)
        noise = _gaussian.standardize(round_to(action, action.dtype) - mean, log_std)
    return action, _gaussian.log_density_of_noise(gaussian, lax.stop_gradient(noise)).sum(-1)


@jax.jit
def _log_prob(gaussian: Gaussian, action: Array) -> Array:
    return _gaussian.log_density(gaussian, action).sum(-1)


@jax.jit
def _entropy(gaussian: Gaussian) -> Array:
    return _gaussian.entropy(gaussian).sum(-1)


traits = Traits()
