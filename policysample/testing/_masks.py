"""Masks in the forms of `Timestep.legal`, and which actions they allow."""

import functools
from typing import Any

import jax
import numpy as np

from policysample._core.types import PyTree, Shape
from policysample.heads import Composite, Head, Mixture, traits_of
from policysample.testing._trial import BATCH, declares, is_float


def random_legal(head: Head, size: Any, action: PyTree, rng: np.random.Generator) -> PyTree:
    """Masks `[*BATCH, size]` for the parts that declare a mask and whose actions are integers."""

    def flags(count: int) -> np.ndarray:
        scores = rng.random((*BATCH, count))
        return (scores > 0.3) | (scores == scores.max(-1, keepdims=True))

    if isinstance(head, Mixture):
        return random_legal(head.head, size, action, rng)
    if isinstance(head, Composite):
        return jax.tree.map(functools.partial(random_legal, rng=rng), head.heads, size, action)
    is_discrete = isinstance(action, np.ndarray) and not is_float(action)
    if not (is_discrete and declares(head) and traits_of(head).mask):
        return None
    return tuple(map(flags, size)) if np.ndim(size) else flags(size)


def is_legal(action: PyTree, legal: PyTree, leading: Shape) -> np.ndarray:
    """Whether each action is allowed. An illegal entry of a binary action must stay at 0."""
    if legal is None:
        return np.ones(leading, bool)
    if not isinstance(action, jax.Array | np.ndarray):
        each = functools.partial(is_legal, leading=leading)
        parts = jax.tree.map(each, action, legal, is_leaf=lambda x: x is not action)
        return np.asarray(np.all(jax.tree.leaves(parts), 0))
    x = np.asarray(action)
    if isinstance(legal, tuple):
        return is_legal(tuple(np.moveaxis(x, -1, 0)), legal, leading)
    if x.shape == leading:
        return (legal & (x[..., None] == np.arange(legal.shape[-1]))).any(-1)
    return (legal | (x == 0)).all(-1)
