"""A Gaussian over `D` real numbers, with a diagonal covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arrays import is_half, round_to, upcast
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.normal import standardize
from policysample._kernels.xla.elementwise import elementwise_sum, sum_entries
from policysample.heads import _gaussian
from policysample.heads._gaussian import Gaussian, as_gaussian
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import Traits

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


_kit = Kit(__name__, Params, as_gaussian, "the `Params`, with a mean `[..., D]`")
traits = Traits()


@_kit.sample
@jax.jit
def sample(request: DrawRequest, gaussian: Gaussian) -> Array:
    """Draw `mean + exp(log_std) * noise`, which is differentiable in the parameters.

    The noise of entry `d` is element `(row * samples + sample) * D + d` of float32
    `ps.random.normal(key, ...)`, whatever the parameters' dtype. `row` runs over the flattened
    batch and starts at `offset`.
    """
    return _gaussian.draw(request, gaussian)[0].astype(gaussian.action_dtype)


@_kit.sample_and_log_prob
@jax.jit
def sample_and_log_prob(request: DrawRequest, gaussian: Gaussian) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    A float16 or bfloat16 action gets the log-probability of its rounded value, as in `log_prob`.

    Examples:
        >>> params = ps.normal.Params([0.0], [0.0])
        >>> action, log_prob = ps.normal.sample_and_log_prob(jax.random.key(0), params)
        >>> bool(jnp.isclose(log_prob, ps.normal.log_prob(params, action)))
        True
    """
    action, noise = _gaussian.draw(request, gaussian)
    action = action.astype(gaussian.action_dtype)
    if is_half(action.dtype):
        # Use the rounded action that the caller gets, or PPO's first ratio would not be 1.
        mean, log_std = gaussian.computed(request.shape)
        noise = standardize(round_to(action, action.dtype) - mean, log_std)
    return action, sum_entries(_gaussian.log_density_of_noise(gaussian, lax.stop_gradient(noise)))


@_kit.log_prob
@jax.jit
def log_prob(gaussian: Gaussian, action: Array) -> Array:
    """The log-probability (log-density) of each action, summed over its `D` dimensions."""
    return elementwise_sum(_gaussian.log_density, gaussian, action)


@_kit.entropy
@jax.jit
def entropy(gaussian: Gaussian) -> Array:
    return sum_entries(_gaussian.entropy(gaussian))


@_kit.kl
def kl(p: Gaussian, q: Gaussian) -> Array:
    return _gaussian.kl(p, q)


@_kit.mode
def mode(gaussian: Gaussian) -> Array:
    """The greedy action, which is the mean."""
    return jnp.broadcast_to(upcast(gaussian.mean).astype(gaussian.action_dtype), gaussian.shape)


@_kit.output_size
def output_size(size: int) -> int:
    """`2 * size`: a mean and a `log_std` for each dimension."""
    return 2 * size


@_kit.from_output
def from_output(flat: Array, size: int) -> Params:
    """Split a network's output into the mean (the first half) and `log_std` (the second).

    A scaled tanh keeps `log_std` within [-20, 2], and leaves values near zero almost unchanged.
    """
    return Params(*_gaussian.from_output(flat))
