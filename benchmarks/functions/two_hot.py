"""`ps.two_hot`. The peers are the dense and the indexed ways to write it in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.functions import Function

_SIZES = ({"rows": 32, "bins": 51}, {"rows": 4096, "bins": 255})
_SIGMA = 0.5


def _values(rng: np.random.Generator, rows: int, bins: int) -> list[Any]:
    return [3 * rng.normal(size=rows), np.linspace(-10, 10, bins)]


def _logits_and_values(rng: np.random.Generator, rows: int, bins: int) -> list[Any]:
    return [rng.normal(size=(rows, bins)), *_values(rng, rows, bins)]


def _logits(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return _logits_and_values(rng, **sizes)[::2]


def _bellman_targets(rng: np.random.Generator, rows: int, bins: int) -> list[Any]:
    rewards, support = _values(rng, rows, bins)
    return [rng.dirichlet(np.ones(bins), rows), rewards[:, None] + 0.9 * support, support]


def _neighbors(values: jax.Array, bins: jax.Array, method: str) -> tuple[jax.Array, jax.Array]:
    lower = (jnp.searchsorted(bins, values, side="right", method=method) - 1).clip(0, len(bins) - 2)
    share = ((values - bins[lower]) / (bins[lower + 1] - bins[lower])).clip(0, 1)
    return lower, share


def _one_hots(values: jax.Array, bins: jax.Array) -> jax.Array:
    lower, share = _neighbors(values, bins, "compare_all")
    below, above = (jax.nn.one_hot(lower + i, len(bins)) for i in (0, 1))
    return below + share[..., None] * (above - below)


def _dense_loss(logits: jax.Array, values: jax.Array, bins: jax.Array) -> jax.Array:
    return -(_one_hots(values, bins) * jax.nn.log_softmax(logits)).sum(-1)


def _gathered_loss(logits: jax.Array, values: jax.Array, bins: jax.Array) -> jax.Array:
    lower, share = _neighbors(values, bins, "scan_unrolled")
    pair = jnp.take_along_axis(logits, jnp.stack([lower, lower + 1], -1), -1)
    return jax.nn.logsumexp(logits, -1) - (1 - share) * pair[..., 0] - share * pair[..., 1]


def _dense_projection(probs: jax.Array, atoms: jax.Array, bins: jax.Array) -> jax.Array:
    return (probs[..., None] * _one_hots(atoms, bins)).sum(-2)


@functools.partial(jnp.vectorize, excluded={2}, signature="(a),(a)->(k)")
def _scattered_projection(probs: jax.Array, atoms: jax.Array, bins: jax.Array) -> jax.Array:
    lower, share = _neighbors(atoms, bins, "scan_unrolled")
    return jnp.zeros_like(bins).at[lower].add(probs * (1 - share)).at[lower + 1].add(probs * share)


def _gaussian(values: jax.Array, bins: jax.Array) -> jax.Array:
    half = (bins[1] - bins[0]) / 2
    edges = jnp.append(bins - half, bins[-1] + half)
    cdf = jax.lax.erf((edges - values.clip(bins[0], bins[-1])[..., None]) / (2**0.5 * _SIGMA))
    return jnp.diff(cdf) / (cdf[..., -1:] - cdf[..., :1])


FUNCTIONS = [
    Function("two_hot.encode", _one_hots, _values, _SIZES, differentiated=(), in_axes=(0, None)),
    Function(
        "two_hot.mean",
        lambda x, bins: jnp.dot(jax.nn.softmax(x), bins, precision="highest"),
        _logits,
        _SIZES,
        in_axes=(0, None),
    ),
    Function(
        "two_hot.loss",
        {"one-hots": _dense_loss, "gathers": _gathered_loss},
        _logits_and_values,
        _SIZES,
        in_axes=(0, 0, None),
    ),
    Function(
        "two_hot.loss",
        lambda x, values, bins: -(_gaussian(values, bins) * jax.nn.log_softmax(x)).sum(-1),
        _logits_and_values,
        _SIZES,
        lambda f, *x: f(*x, sigma=_SIGMA),
        in_axes=(0, 0, None),
        variant="HL-Gauss",
    ),
    Function(
        "two_hot.project",
        {"one-hots": _dense_projection, "scatters": _scattered_projection},
        _bellman_targets,
        [_SIZES[0], {"rows": 2048, "bins": 51}],
        differentiated=(),
        in_axes=(0, 0, None),
    ),
]
