"""`D` independent categorical choices, as in a `MultiDiscrete` space. Actions are int32.

Each choice has its own number of classes, and treats masks and NaN as `ps.categorical` does.
Log-probabilities and entropies are sums over the choices. A choice with no legal class gives action
-1 and adds nothing to those sums.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import (
    as_index,
    as_logits,
    as_shape,
    check_ends_with,
    common_shape,
)
from policysample._core.checks import check_logits
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, ArrayLike, Shape, ShapeLike
from policysample._kernels.categorical_quantile import categorical_quantile
from policysample._kernels.noise import open_uniform32
from policysample.heads import categorical
from policysample.heads._request import DrawRequest, as_output, as_request, check_params_type
from policysample.heads._traits import Traits
from policysample.logits import mask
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
    """The parameters of `D` independent categorical distributions.

    Attributes:
        logits: a tuple of `D` arrays `[..., K]`, one for each choice. `K` may differ between them,
            and their batch axes broadcast.

    Examples:
        >>> print(ps.multi_categorical.mode(ps.multi_categorical.Params(([0, 1], [0, 1, 2]))))
        [1 2]
    """

    logits: Sequence[ArrayLike]


@public
def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw a class for each choice.

    Choice `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d`
    of float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with logits `[..., K]` for each of `D` choices.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 actions, `[*shape, ..., D]`.
    """
    parts = _validate(params)
    return _sample(as_request(key, shape, offset, _action_shape(parts)), parts)


@public
def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """Draw the same actions as `sample`, and compute their log-probabilities.

    Args:
        key: a JAX key or a `ps.random.Stream`.
        params: the `Params`, with logits `[..., K]` for each of `D` choices.
        shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
        offset: the global index of the first row, if this batch is a shard of a larger one.

    Returns:
        int32 actions, `[*shape, ..., D]`, and their log-probabilities, `[*shape, ...]`, in float32
        or wider.
    """
    parts = _validate(params)
    request = as_request(key, shape, offset, _action_shape(parts))
    action = _sample(request, parts)
    return action, _log_prob(parts, action)


@public
def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-probability of each action, summed over its `D` choices.

    Args:
        params: the `Params`, with logits `[..., K]` for each of `D` choices.
        action: integer classes, `[*samples, ..., D]`, with optional leading sample axes.

    Returns:
        The log-probabilities, `[*samples, ...]`, in float32 or wider.
    """
    parts, action = _validate(params), as_index("action", action)
    check_ends_with("action", action, _action_shape(parts))
    return _log_prob(parts, action)


@public
def entropy(params: Params) -> Array:
    """The entropy of each distribution, in nats.

    Args:
        params: the `Params`, with logits `[..., K]` for each of `D` choices.

    Returns:
        The entropies, `[...]`, in float32 or wider.
    """
    return _total([categorical.entropy(part) for part in _validate(params)])


@public
def kl(p: Params, q: Params) -> Array:
    """The KL divergence KL(p || q), in nats.

    Args:
        p: the first distributions' `Params`.
        q: the second distributions' `Params`. The batch axes broadcast with those of `p`.

    Returns:
        The divergences, `[...]`, in float32 or wider.
    """
    first, second = _validate(p, "p"), _validate(q, "q")
    common_shape(p=_action_shape(first), q=_action_shape(second))
    return _total([categorical.kl(x, y) for x, y in zip(first, second, strict=True)])


@public
def mode(params: Params) -> Array:
    """The greedy action: each choice's most likely class, or the first of several that tie.

    Args:
        params: the `Params`, with logits `[..., K]` for each of `D` choices.

    Returns:
        int32 actions, `[..., D]`. A choice with no legal class gives -1.
    """
    return jnp.stack([categorical.mode(part) for part in _validate(params)], -1)


@public
def output_size(size: Sequence[int]) -> int:
    """The number of network outputs that `from_output` takes.

    Args:
        size: the number of classes of each choice, such as `(2, 3)`.

    Returns:
        `sum(size)`: one logit for each class of each choice.
    """
    return sum(_as_sizes(size))


@public
def from_output(flat: ArrayLike, size: Sequence[int]) -> Params:
    """Split a network's output into the logits of each choice.

    Args:
        flat: the network's output, `[..., sum(size)]`.
        size: the number of classes of each choice, such as `(2, 3)`.

    Returns:
        `Params` with logits `[..., size[d]]` for choice `d`, in the dtype of `flat`.

    Raises:
        ValueError: if the last axis of `flat` is not `output_size(size)` long.
    """
    *starts, width = itertools.accumulate(_as_sizes(size))
    return Params(tuple(jnp.split(as_output(flat, width), starts, -1)))


def _as_sizes(size: Sequence[int]) -> Shape:
    sizes = as_shape("size", size) if np.ndim(size) == 1 else ()
    if min(sizes, default=0) < 1:
        raise value_error(f"size must be a tuple of positive class counts, got {size}")
    return sizes


def _validate(params: Params, name: str = "params") -> list[Array]:
    check_params_type(name, params, Params)
    if not isinstance(params.logits, tuple | list) or not params.logits:
        raise type_error(
            f"logits must be a tuple of arrays, one for each choice and not empty, "
            f"got {type(params.logits).__name__}"
        )
    parts = [as_logits(f"logits[{d}]", part) for d, part in enumerate(params.logits)]
    try:
        batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    except ValueError:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise value_error(
            f"logits must have batch axes that broadcast, got shapes {shapes}"
        ) from None
    return [jnp.broadcast_to(part, (*batch, part.shape[-1])) for part in parts]


def _action_shape(parts: list[Array]) -> Shape:
    return (*parts[0].shape[:-1], len(parts))


def _total(terms: list[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


@jax.jit
def _sample(request: DrawRequest, parts: list[Array]) -> Array:
    elements = request.elements(parts[0].shape[:-1], (math.prod(request.shape), len(parts)))
    uniforms = elements.to(open_uniform32)
    for part in parts:
        check_logits(part)
    choices = [
        categorical_quantile(x, uniforms[..., d]) for d, x in enumerate(lax.stop_gradient(parts))
    ]
    return jnp.moveaxis(jnp.stack(choices, -1), -2, 0).reshape(request.shape + _action_shape(parts))


@jax.jit
def _log_prob(parts: list[Array], action: Array) -> Array:
    return _total([categorical.log_prob(x, action[..., d]) for d, x in enumerate(parts)])


def _mask(params: Params, legal: Sequence[ArrayLike | None]) -> Params:
    if not isinstance(legal, tuple | list) or len(legal) != len(params.logits):
        raise type_error(
            f"legal must be a tuple of {len(params.logits)} masks, one for each choice"
        )
    choices = zip(params.logits, legal, strict=True)
    return Params(tuple(x if allowed is None else mask(x, allowed) for x, allowed in choices))


traits = Traits(reparameterized=False, mask=_mask)
