"""A row for each head: a sample, its log-probability, and their gradient to the parameters.

The error is that of the log-probability, relative to SciPy's at the action drawn.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special, stats

import policysample as ps
from benchmarks import plain_heads as plain
from benchmarks.case import (
    KEY_IMPLS,
    Case,
    Contender,
    Race,
    checked_rows,
    copy_floor,
    keys,
    named_sizes,
    over_rows,
    relative_error,
    standard_normal,
)

_Draw = tuple[Any, jax.Array]


class _Work(NamedTuple):
    """`size` maps a row's dimension to the head's size. `reference` scores in float64."""

    head: Any
    plain: Callable[[jax.Array, Any], _Draw]
    reference: Callable[[Any, Any], np.ndarray]
    size: Callable[[int], Any] = lambda d: d


def case(name: str, rows: int, d: int) -> Case:
    """One of `WORKS`, with `d` classes or dimensions. `multi_categorical` has 2, 3 and `d`."""
    return Case(name, named_sizes(rows=rows, dimensions=d), functools.partial(_race, name, rows, d))


def in_two_calls(name: str, rows: int, d: int) -> Case:
    """`sample` and then `log_prob`, with no gradient, as a ported actor calls them."""
    build = functools.partial(_race, name, rows, d, acting=True)
    return Case(f"{name}, sample then log_prob", named_sizes(rows=rows, dimensions=d), build)


def beyond_the_bounds(rows: int, d: int) -> Case:
    """`truncated_normal` with means that no tanh has kept within the bounds."""
    build = functools.partial(_race, "truncated_normal", rows, d, stretch=5)
    return Case(
        "truncated_normal, means beyond the bounds", named_sizes(rows=rows, dimensions=d), build
    )


def _multivariate_normal(key: jax.Array, params: Any) -> _Draw:
    noise, lower = jax.random.normal(key, params.mean.shape), params.scale_tril
    spread = jnp.einsum("...ij,...j->...i", lower, noise, precision=lax.Precision.HIGHEST)
    return params.mean + spread, plain.log_density(noise, jnp.log(jnp.linalg.diagonal(lower)))


def _class_log_prob(x: np.ndarray, action: np.ndarray) -> np.ndarray:
    return special.log_softmax(x, -1)[np.arange(len(x)), action.astype(int)]


def _normal_log_prob(params: Any, action: np.ndarray) -> np.ndarray:
    return stats.norm.logpdf(action, params.mean, np.exp(params.log_std)).sum(-1)


def _squashed_log_prob(params: Any, action: np.ndarray) -> np.ndarray:
    return _normal_log_prob(params, np.arctanh(action)) - np.log1p(-(action**2)).sum(-1)


def _correlated_log_prob(params: Any, actions: np.ndarray) -> np.ndarray:
    rows = zip(actions, params.mean, params.scale_tril @ params.scale_tril.mT, strict=True)
    return np.array([stats.multivariate_normal.logpdf(*row) for row in rows])


def _dirichlet_log_prob(params: Any, actions: np.ndarray) -> np.ndarray:
    shares = actions / actions.sum(-1, keepdims=True)
    return np.array(list(map(stats.dirichlet.logpdf, shares, params.concentration)))


def _truncated_log_prob(params: Any, action: np.ndarray) -> np.ndarray:
    mean, std = params.mean, np.exp(params.log_std)
    return stats.truncnorm.logpdf(action, (-1 - mean) / std, (1 - mean) / std, mean, std).sum(-1)


def _mixture_log_prob(params: Any, action: np.ndarray) -> np.ndarray:
    logs = np.stack([_normal_log_prob(component, action) for component in params.components], -1)
    return special.logsumexp(special.log_softmax(params.logits, -1) + logs, -1)


def _work(formulas: plain.Plain, reference: Callable[[Any, Any], np.ndarray]) -> _Work:
    return _Work(formulas.head, formulas.sample_and_log_prob, reference, formulas.size)


WORKS = {
    "categorical": _work(plain.categorical, _class_log_prob),
    "multi_categorical": _work(
        plain.multi_categorical,
        lambda params, action: np.sum(list(map(_class_log_prob, params.logits, action.T)), 0),
    ),
    "bernoulli": _work(
        plain.bernoulli, lambda x, a: stats.bernoulli.logpmf(a, special.expit(x)).sum(-1)
    ),
    "normal": _work(plain.normal, _normal_log_prob),
    "tanh_normal": _work(plain.tanh_normal, _squashed_log_prob),
    "multivariate_normal": _Work(
        ps.multivariate_normal, _multivariate_normal, _correlated_log_prob
    ),
    "beta": _work(plain.beta, lambda p, a: stats.beta.logpdf(a, p.alpha, p.beta).sum(-1)),
    "dirichlet": _work(plain.dirichlet, _dirichlet_log_prob),
    "truncated_normal": _work(plain.truncated_normal, _truncated_log_prob),
    "mixture": _work(plain.mixture, _mixture_log_prob),
    "composite": _work(
        plain.composite,
        lambda p, a: _class_log_prob(p[0], a[0]) + _squashed_log_prob(p[1], a[1]),
    ),
}


def named(name: str) -> Any:
    """The head of one of `WORKS`."""
    return WORKS[name].head


def _race(
    name: str, rows: int, d: int, mapped: bool, *, acting: bool = False, stretch: float = 1
) -> Race:
    work, head = WORKS[name], named(name)
    flat = 0.3 * standard_normal((rows, head.output_size(work.size(d))))
    params = jax.jit(lambda flat: head.from_output(flat, work.size(d)))(flat)
    params = params if stretch == 1 else params._replace(mean=stretch * params.mean)
    weights = standard_normal((rows,), seed=1)

    def error(result: Any) -> float:
        action, log_prob = result[1]
        expected = work.reference(*jax.tree.map(checked_rows, (params, action)))
        return relative_error([log_prob], [expected])

    def contender(draw: Callable[..., _Draw], impl: str) -> Contender:
        def loss(params: Any, key: jax.Array, weights: jax.Array) -> tuple[Any, _Draw]:
            action, log_prob = over_rows(draw, mapped)(key, params)
            cost = sum((x * x).sum() for x in jax.tree.leaves(action) if x.dtype == jnp.float32)
            return None if acting else (weights * log_prob).sum() + cost, (action, log_prob)

        arguments = [params, keys(impl, rows, mapped), weights]
        return Contender(loss if acting else jax.grad(loss, has_aux=True), arguments, error)

    def sample_then_score(key: jax.Array, params: Any) -> _Draw:
        return (action := head.sample(key, params)), head.log_prob(params, action)

    ours = contender(sample_then_score if acting else head.sample_and_log_prob, KEY_IMPLS[0])
    peers = {impl: contender(work.plain, impl) for impl in KEY_IMPLS}
    return Race(ours, peers, copy_floor(flat))
