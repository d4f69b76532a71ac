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

from policysample._core.arguments import as_index, as_logits, as_shape, per_row
from policysample._core.autodiff import in_either_mode
from policysample._core.checks import check_logits
from policysample._core.errors import type_error, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample._kernels.random.noise import open_uniform32
from policysample._kernels.sample import categorical_quantile
from policysample.heads import categorical
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import Traits
from policysample.logits import mask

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


class _Choices(NamedTuple):
    parts: list[Array]

    @property
    def shape(self) -> Shape:
        return (*self.parts[0].shape[:-1], len(self.parts))


def _as_sizes(size: Sequence[int]) -> Shape:
    sizes = as_shape("size", size) if np.ndim(size) == 1 else ()
    if min(sizes, default=0) < 1:
        raise value_error(f"size must be a tuple of positive class counts, got {size}")
    return sizes


def _validate(params: Params, name: str) -> _Choices:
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
    return _Choices([per_row(f"logits[{d}]", x, batch, x.shape[-1:]) for d, x in enumerate(parts)])


_kit = Kit(
    __name__,
    Params,
    _validate,
    "the `Params`, with logits `[..., K]` for each of `D` choices",
    as_action=as_index,
    as_size=_as_sizes,
    size_doc="the number of classes of each choice, such as `(2, 3)`",
    action_doc="int32 actions, `[{}, D]`",
)


@_kit.sample
def sample(request: DrawRequest, choices: _Choices) -> Array:
    """Draw a class for each choice.

    Choice `d` is the inverse CDF at one random number: element `(row * samples + sample) * D + d`
    of float32 `ps.random.uniform(key, ...)`, plus `2**-24`. `row` runs over the flattened batch and
    starts at `offset`.
    """
    return _sample(request, choices)


@_kit.sample_and_log_prob
def sample_and_log_prob(request: DrawRequest, choices: _Choices) -> tuple[Array, Array]:
    action = _sample(request, choices)
    return action, _log_prob(choices, action)


@_kit.log_prob
def log_prob(choices: _Choices, action: Array) -> Array:
    """The log-probability of each action, summed over its `D` integer choices."""
    return _log_prob(choices, action)


@_kit.entropy
def entropy(choices: _Choices) -> Array:
    return _total([categorical.entropy(part) for part in choices.parts])


@_kit.kl
def kl(p: _Choices, q: _Choices) -> Array:
    return _total([categorical.kl(x, y) for x, y in zip(p.parts, q.parts, strict=True)])


@_kit.mode
def mode(choices: _Choices) -> Array:
    """The greedy action: each choice's most likely class, or the first of several that tie."""
    return jnp.stack([categorical.mode(part) for part in choices.parts], -1)


@_kit.output_size
def output_size(size: Sequence[int]) -> int:
    """`sum(size)`: one logit for each class of each choice."""
    return sum(size)


@_kit.from_output
def from_output(flat: Array, size: Sequence[int]) -> Params:
    """Split a network's output into logits `[..., size[d]]` for each choice `d`."""
    return Params(tuple(jnp.split(flat, list(itertools.accumulate(size[:-1])), -1)))


def _total(terms: list[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


@jax.jit
def _sample(request: DrawRequest, choices: _Choices) -> Array:
    parts = choices.parts
    elements = request.elements(choices.shape[:-1], (math.prod(request.shape), len(parts)))
    uniforms = elements.to(open_uniform32)
    for part in parts:
        check_logits(part)
    classes = [
        categorical_quantile(x, uniforms[..., d]) for d, x in enumerate(lax.stop_gradient(parts))
    ]
    return jnp.moveaxis(jnp.stack(classes, -1), -2, 0).reshape(request.shape + choices.shape)


@in_either_mode
@jax.jit
def _log_prob(choices: _Choices, action: Array) -> Array:
    return _total([categorical.log_prob(x, action[..., d]) for d, x in enumerate(choices.parts)])


def _mask(params: Params, legal: Sequence[ArrayLike | None]) -> Params:
    if not isinstance(legal, tuple | list) or len(legal) != len(params.logits):
        raise type_error(
            f"legal must be a tuple of {len(params.logits)} masks, one for each choice"
        )
    choices = zip(params.logits, legal, strict=True)
    return Params(tuple(x if allowed is None else mask(x, allowed) for x, allowed in choices))


traits = Traits(reparameterized=False, mask=_mask)
