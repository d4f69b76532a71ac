"""`D` independent choices, each among its own number of classes. Actions are int32 `[..., D]`.

Each choice behaves as `ps.categorical` does, masks and bad values included, and scores are sums
over the choices. So a choice with no legal class gives -1 and adds nothing to a score.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample._arguments import as_index, as_logits, as_shape, check_ends_with, common_shape
from policysample._types import Array, ArrayLike, Shape, ShapeLike
from policysample.heads import _choice
from policysample.heads._request import Request, as_output, as_request, check_kind
from policysample.random import Key
from policysample.random._elements import open_uniform32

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
    """A tuple of logits `[..., K]`, one for each choice. Their batch axes broadcast.

    Examples:
        >>> print(ps.multi_categorical.mode(ps.multi_categorical.Params(([0, 1], [0, 1, 2]))))
        [1 2]
    """

    logits: Sequence[ArrayLike]


def sample(key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0) -> Array:
    """Draw actions of shape `shape + batch + (D,)`.

    Choice `d` is the inverse CDF at element `(row * samples + sample) * D + d` of float32
    `ps.random.uniform(key, ...)`, so it consumes one word.

    Examples:
        >>> params = ps.multi_categorical.from_output(jnp.zeros((4, 5)), (2, 3))
        >>> ps.multi_categorical.sample(jax.random.key(0), params).shape
        (4, 2)
    """
    function = "multi_categorical.sample"
    parts = _validate(function, params)
    return _sample(function, as_request(function, key, shape, offset, _action_shape(parts)), parts)


def sample_and_log_prob(
    key: Key, params: Params, *, shape: ShapeLike = (), offset: int | Array = 0
) -> tuple[Array, Array]:
    """The same actions as `sample`, and their log-probabilities.

    Examples:
        >>> params = ps.multi_categorical.Params(([-jnp.inf, 0], [0]))
        >>> print(*ps.multi_categorical.sample_and_log_prob(jax.random.key(0), params))
        [1 0] 0.0
    """
    function = "multi_categorical.sample_and_log_prob"
    parts = _validate(function, params)
    request = as_request(function, key, shape, offset, _action_shape(parts))
    action = _sample(function, request, parts)
    return action, _log_prob(function, parts, action)


def log_prob(params: Params, action: ArrayLike) -> Array:
    """The log-probability of each action `[..., D]`, which may carry leading sample axes.

    Examples:
        >>> params = ps.multi_categorical.Params(([0, 0], [0, 0, 0]))
        >>> print(f"{jnp.exp(ps.multi_categorical.log_prob(params, [1, 2])):.4f}")
        0.1667
    """
    function = "multi_categorical.log_prob"
    parts, action = _validate(function, params), as_index(function, "action", action)
    check_ends_with(function, "action", action, _action_shape(parts))
    return _log_prob(function, parts, action)


def entropy(params: Params) -> Array:
    """The entropy in nats.

    Examples:
        >>> print(f"{ps.multi_categorical.entropy(ps.multi_categorical.Params(([0, 0],) * 2)):.4f}")
        1.3863
    """
    function = "multi_categorical.entropy"
    return _total([_choice.entropy(function, part) for part in _validate(function, params)])


def kl(p: Params, q: Params) -> Array:
    """KL(p || q). The batch axes broadcast.

    Examples:
        >>> p, q = (ps.multi_categorical.Params(([0, x], [0])) for x in (-jnp.inf, 0))
        >>> print(f"{ps.multi_categorical.kl(p, q):.4f}")
        0.6931
    """
    function = "multi_categorical.kl"
    first, second = _validate(function, p, "p"), _validate(function, q, "q")
    common_shape(function, p=_action_shape(first), q=_action_shape(second))
    pairs = list(zip(first, second, strict=True))
    for x, y in pairs:
        common_shape(function, p=x.shape, q=y.shape)
    return _total([_choice.divergence(function, True, x, y) for x, y in pairs])


def mode(params: Params) -> Array:
    """The first most likely class of each choice.

    Examples:
        >>> print(ps.multi_categorical.mode(ps.multi_categorical.Params(([3, 3], [-jnp.inf]))))
        [ 0 -1]
    """
    function = "multi_categorical.mode"
    return jnp.stack([_choice.mode(function, part) for part in _validate(function, params)], -1)


def output_size(size: Sequence[int]) -> int:
    """One logit for each class of each choice; `size` holds their class counts.

    Examples:
        >>> ps.multi_categorical.output_size((2, 3))
        5
    """
    return sum(_as_sizes("multi_categorical.output_size", size))


def from_output(flat: ArrayLike, size: Sequence[int]) -> Params:
    """Cut a network's output into the logits of each choice.

    Examples:
        >>> [x.shape for x in ps.multi_categorical.from_output(jnp.zeros((4, 5)), (2, 3)).logits]
        [(4, 2), (4, 3)]
    """
    function = "multi_categorical.from_output"
    *starts, width = itertools.accumulate(_as_sizes(function, size))
    return Params(tuple(jnp.split(as_output(function, flat, width), starts, -1)))


def _as_sizes(function: str, size: Sequence[int]) -> Shape:
    sizes = as_shape(function, "size", size) if np.ndim(size) == 1 else ()
    if min(sizes, default=0) < 1:
        raise ValueError(f"{function}: size must be a tuple of positive class counts, got {size}")
    return sizes


def _validate(function: str, params: Params, name: str = "params") -> list[Array]:
    check_kind(function, name, params, Params)
    if not isinstance(params.logits, tuple | list) or not params.logits:
        raise TypeError(
            f"{function}: logits must be a tuple of arrays, one for each choice and not empty, "
            f"got {type(params.logits).__name__}"
        )
    parts = [as_logits(function, f"logits[{d}]", part) for d, part in enumerate(params.logits)]
    try:
        batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    except ValueError:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(
            f"{function}: logits must have batch axes that broadcast, got shapes {shapes}"
        ) from None
    return [jnp.broadcast_to(part, (*batch, part.shape[-1])) for part in parts]


def _action_shape(parts: list[Array]) -> Shape:
    return (*parts[0].shape[:-1], len(parts))


def _total(terms: list[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


@functools.partial(jax.jit, static_argnums=0)
def _sample(function: str, request: Request, parts: list[Array]) -> Array:
    elements = request.elements(parts[0].shape[:-1], (math.prod(request.shape), len(parts)))
    uniforms = elements.to(open_uniform32)
    choices = [
        _choice.at_uniforms(function, part, uniforms[..., d], request.shape)
        for d, part in enumerate(parts)
    ]
    return jnp.stack(choices, -1)


@functools.partial(jax.jit, static_argnums=0)
def _log_prob(function: str, parts: list[Array], action: Array) -> Array:
    return _total(
        [_choice.score(function, False, x, action[..., d])[0] for d, x in enumerate(parts)]
    )
