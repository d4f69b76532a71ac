"""The inputs, the masks and the compiled programs that the properties share."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.types import Array, PyTree, Shape
from policysample.heads import Composite, Head, Mixture, traits_of
from policysample.random import Key

BATCH, SAMPLES = (4, 16), (2, 1)
MOST_OUTPUTS = 1024
# The statistical checks repeat the first row of each of the batch's four groups, this many times
# for a small head and fewer for a wide one. Each repeat is drawn from twice.
_MOST_REPEATS, _MOST_ENTRIES = 2**14, 2**21

# For programs that run on a few rows, so that compiling is all their cost.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def declares(head: Head) -> bool:
    """Whether the head's traits are its own, and not what is assumed of a plain object."""
    return getattr(head, "traits", None) == traits_of(head)


class Draws(NamedTuple):
    """Actions `[2, 4, repeats, *event]`, their `log_prob`, and each repeat's summed gradient."""

    action: PyTree
    log_prob: np.ndarray
    score: np.ndarray


class Trial:
    """A head with seeded outputs. A program is compiled when a property first needs it."""

    def __init__(self, head: Head, size: Any, bounds: dict[str, Any], seed: int) -> None:
        self.head, self.size, self.bounds, self.traits = head, size, bounds, traits_of(head)
        self.rng = np.random.default_rng(seed)
        self.key, self.other_key = (jax.random.key(x) for x in self.rng.integers(2**31, size=2))
        width = head.output_size(size)
        # Draws stay clear of saturation, and `other` is far enough to show a reversed KL.
        self.flat, self.other = (
            self.rng.uniform(-limit, limit, (*BATCH, width)).astype(np.float32)
            for limit in (0.5, 1.5)
        )
        self.repeats = min(_MOST_REPEATS, _MOST_ENTRIES >> (width - 1).bit_length())
        self.params = quick_jit(self.from_output)
        self.results_of = quick_jit(self.everything)
        self._draw = jax.jit(self._draw_and_gradient)
        self._score = jax.jit(self._log_prob_and_gradient)

    def from_output(self, flat: Array) -> PyTree:
        return self.head.from_output(flat, self.size, **self.bounds)

    def everything(self, key: Key, p: PyTree, q: PyTree, shape: Shape = SAMPLES) -> dict[str, Any]:
        """One result of each function, by a name that reads well in a message."""
        head = self.head
        action, log_prob = head.sample_and_log_prob(key, p, shape=shape)
        results = {
            "sample": head.sample(key, p, shape=shape),
            "sampled action": action,
            "sampled log_prob": log_prob,
            "log_prob": head.log_prob(p, action),
            "mode": head.mode(p),
            "log_prob of the mode": head.log_prob(p, head.mode(p)),
        }
        if self.traits.has_entropy:
            results["entropy"] = head.entropy(p)
        if self.traits.has_kl:
            results |= {"kl": head.kl(p, q), "kl to itself": head.kl(p, p)}
        return results

    def results_at(self, flat: np.ndarray) -> dict[str, Any]:
        return jax.device_get(self.results_of(self.key, self.params(flat), self.params(self.other)))

    @functools.cached_property
    def results(self) -> dict[str, Any]:
        return self.results_at(self.flat)

    @functools.cached_property
    def large_outputs(self) -> np.ndarray:
        scales = np.array([0, 1, 10, 1e4], np.float32)[:, None, None]
        return scales * self.rng.standard_normal(self.flat.shape, np.float32)

    def repeated(self, flat: np.ndarray) -> np.ndarray:
        """The outputs for the statistical checks, `[4, repeats, width]`."""
        return flat[:, :1].repeat(self.repeats, 1)

    @functools.cached_property
    def draws(self) -> Draws:
        action = self.draw(self.key, self.repeated(self.flat))[0]
        return Draws(action, *self.score(self.repeated(self.flat), action))

    def draw(self, key: Key, flat: np.ndarray, weights: PyTree = None, weight: float = 0) -> Any:
        """Actions, log-probabilities, and the gradient of their sum under these weights."""
        if weights is None:
            weights = jax.tree.map(
                lambda x: np.zeros((2, *flat.shape[:2], *x.shape[2:]), np.float32),
                self.results["mode"],
            )
        return jax.device_get(self._draw(flat, key, weights, np.float32(weight)))

    def score(self, flat: np.ndarray, action: PyTree) -> tuple[np.ndarray, np.ndarray]:
        """The log-probabilities, and the gradient of their sum."""
        return jax.device_get(self._score(flat, action))

    def _draw_and_gradient(self, flat: Array, key: Key, weights: PyTree, weight: Array) -> Any:
        def total(flat: Array) -> tuple[Any, Any]:
            draw = self.head.sample_and_log_prob(key, self.from_output(flat), shape=(2,))
            terms = jax.tree.leaves(jax.tree.map(jnp.multiply, draw, (weights, weight)))
            return sum(x.sum() for x in terms), draw

        gradient, draw = jax.grad(total, has_aux=True)(flat)
        return *draw, gradient

    def _log_prob_and_gradient(self, flat: Array, action: PyTree) -> tuple[Array, Array]:
        value, vjp = jax.vjp(lambda x: self.head.log_prob(self.from_output(x), action), flat)
        return value, vjp(jnp.ones_like(value))[0]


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
