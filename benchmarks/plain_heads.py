"""Each head in the plain JAX that people write, with no care for masks, tails or saturation."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import log_sigmoid, log_softmax, sigmoid
from jax.scipy import special

import policysample as ps

_Formula = Callable[..., Any]
_Draw = tuple[Any, jax.Array]
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_COMPONENTS = 4


class Plain(NamedTuple):
    """A head's functions, with `Head`'s arguments. `size` is its size for `d` dimensions.

    `sample` is the first result of `sample_and_log_prob`, since XLA drops the second.
    """

    head: Any
    from_output: _Formula
    sample_and_log_prob: _Formula
    log_prob: _Formula
    entropy: _Formula | None
    kl: _Formula | None
    mode: _Formula
    size: Callable[[int], Any] = lambda d: d

    def sample(self, key: jax.Array, params: Any) -> Any:
        return self.sample_and_log_prob(key, params)[0]


def _scored(sample: _Formula, log_prob: _Formula) -> tuple[_Formula, _Formula]:
    """`sample_and_log_prob` and `log_prob`, for a head whose sampler shares no work with them."""
    return lambda key, p: ((action := sample(key, p)), log_prob(p, action)), log_prob


def _total(*arguments: Any) -> jax.Array:
    return functools.reduce(jnp.add, map(*arguments))


def _lgamma_sum(a: jax.Array) -> jax.Array:
    return lax.lgamma(a).sum(-1) - lax.lgamma(a.sum(-1))


categorical = Plain(
    ps.categorical,
    lambda flat, size: flat,
    *_scored(
        jax.random.categorical,
        lambda x, action: jnp.take_along_axis(log_softmax(x), action[..., None], -1)[..., 0],
    ),
    lambda x: -(jnp.exp(log_p := log_softmax(x)) * log_p).sum(-1),
    lambda p, q: (jnp.exp(log_p := log_softmax(p)) * (log_p - log_softmax(q))).sum(-1),
    lambda x: jnp.argmax(x, -1),
)


def _choices(key: jax.Array, p: Any) -> jax.Array:
    keys = jax.random.split(key, len(p.logits))
    return jnp.stack(list(map(jax.random.categorical, keys, p.logits)), -1)


multi_categorical = Plain(
    ps.multi_categorical,
    lambda flat, size: ps.multi_categorical.Params(
        tuple(jnp.split(flat, np.cumsum(size[:-1]), -1))
    ),
    *_scored(
        _choices, lambda p, a: _total(categorical.log_prob, p.logits, jnp.unstack(a, axis=-1))
    ),
    lambda p: _total(categorical.entropy, p.logits),
    lambda p, q: _total(categorical.kl, p.logits, q.logits),
    lambda p: jnp.stack(list(map(categorical.mode, p.logits)), -1),
    lambda d: (2, 3, d),
)

bernoulli = Plain(
    ps.bernoulli,
    lambda flat, size: flat,
    *_scored(
        lambda key, x: jax.random.bernoulli(key, sigmoid(x)).astype(jnp.int32),
        lambda x, action: log_sigmoid(jnp.where(action, x, -x)).sum(-1),
    ),
    lambda x: (jax.nn.softplus(x) - sigmoid(x) * x).sum(-1),
    lambda p, q: (sigmoid(p) * (p - q) + jax.nn.softplus(q) - jax.nn.softplus(p)).sum(-1),
    lambda x: (x > 0).astype(jnp.int32),
)


def _mean_and_log_std(flat: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    limit = jnp.where(flat[..., size:] < 0, 20.0, 2.0)
    return flat[..., :size], limit * jnp.tanh(flat[..., size:] / limit)


def log_density(noise: jax.Array, log_std: jax.Array) -> jax.Array:
    return (-0.5 * noise**2 - log_std - _HALF_LOG_TWO_PI).sum(-1)


def _noise(p: Any, x: Any) -> jax.Array:
    return (x - p.mean) * jnp.exp(-p.log_std)


def _normal_draw(key: jax.Array, p: Any) -> _Draw:
    noise = jax.random.normal(key, p.mean.shape)
    return p.mean + jnp.exp(p.log_std) * noise, log_density(noise, p.log_std)


def _normal_entropy(p: Any) -> jax.Array:
    return (p.log_std + 0.5 + _HALF_LOG_TWO_PI).sum(-1)


def _normal_kl(p: Any, q: Any) -> jax.Array:
    log_ratio = 2 * (p.log_std - q.log_std)
    return 0.5 * (jnp.exp(log_ratio) - 1 - log_ratio + _noise(q, p.mean) ** 2).sum(-1)


normal = Plain(
    ps.normal,
    lambda flat, size: ps.normal.Params(*_mean_and_log_std(flat, size)),
    _normal_draw,
    lambda p, action: log_density(_noise(p, action), p.log_std),
    _normal_entropy,
    _normal_kl,
    lambda p: p.mean,
)


def _log_jacobian(raw: jax.Array) -> jax.Array:
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw)).sum(-1)


def log_prob_raw(p: Any, raw: jax.Array) -> jax.Array:
    return normal.log_prob(p, raw) - _log_jacobian(raw)


def _squashed_draw(key: jax.Array, p: Any) -> _Draw:
    raw, log_prob = _normal_draw(key, p)
    return jnp.tanh(raw), log_prob - _log_jacobian(raw)


def _squashed_entropy(p: Any) -> jax.Array:
    """By Gauss-Hermite quadrature, with just enough nodes for an error of 1e-3 on these inputs."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(28)
    raw = jax.vmap(lambda z: _log_jacobian(p.mean + jnp.exp(p.log_std) * z))(nodes)
    return _normal_entropy(p) + jnp.tensordot(weights / weights.sum(), raw, 1)


tanh_normal = Plain(
    ps.tanh_normal,
    lambda flat, size: ps.tanh_normal.Params(*_mean_and_log_std(flat, size)),
    _squashed_draw,
    lambda p, a: normal.log_prob(p, jnp.arctanh(a)) - jnp.log1p(-a * a).sum(-1),
    _squashed_entropy,
    _normal_kl,
    lambda p: jnp.tanh(p.mean),
)


def _concentration(flat: jax.Array) -> jax.Array:
    return 1 + jnp.exp(11 * jnp.tanh(flat / 11))


def _log_beta(p: Any) -> jax.Array:
    return lax.lgamma(p.alpha) + lax.lgamma(p.beta) - lax.lgamma(p.alpha + p.beta)


def _beta_log_prob(p: Any, log_x: jax.Array, log_y: jax.Array) -> jax.Array:
    return ((p.alpha - 1) * log_x + (p.beta - 1) * log_y - _log_beta(p)).sum(-1)


def _beta_cross_entropy(p: Any, q: Any) -> jax.Array:
    total = lax.digamma(p.alpha + p.beta)
    return -_beta_log_prob(q, lax.digamma(p.alpha) - total, lax.digamma(p.beta) - total)


beta = Plain(
    ps.beta,
    lambda flat, size: ps.beta.Params(*jnp.split(_concentration(flat), 2, -1)),
    *_scored(
        lambda key, p: jax.random.beta(key, p.alpha, p.beta),
        lambda p, action: _beta_log_prob(p, jnp.log(action), jnp.log1p(-action)),
    ),
    lambda p: _beta_cross_entropy(p, p),
    lambda p, q: _beta_cross_entropy(p, q) - _beta_cross_entropy(p, p),
    lambda p: (p.alpha - 1) / (p.alpha + p.beta - 2),
)


def _dirichlet_log_prob(p: Any, log_x: jax.Array) -> jax.Array:
    return ((p.concentration - 1) * log_x).sum(-1) - _lgamma_sum(p.concentration)


def _dirichlet_cross_entropy(p: Any, q: Any) -> jax.Array:
    a = p.concentration
    return -_dirichlet_log_prob(q, lax.digamma(a) - lax.digamma(a.sum(-1, keepdims=True)))


dirichlet = Plain(
    ps.dirichlet,
    lambda flat, size: ps.dirichlet.Params(_concentration(flat)),
    *_scored(
        lambda key, p: jax.random.dirichlet(key, p.concentration),
        lambda p, action: _dirichlet_log_prob(p, jnp.log(action)),
    ),
    lambda p: _dirichlet_cross_entropy(p, p),
    lambda p, q: _dirichlet_cross_entropy(p, q) - _dirichlet_cross_entropy(p, p),
    lambda p: (p.concentration - 1) / (p.concentration - 1).sum(-1, keepdims=True),
)


def _truncated_params(flat: jax.Array, size: int) -> Any:
    mean, log_std = _mean_and_log_std(flat, size)
    return ps.truncated_normal.Params(jnp.tanh(mean), log_std)


def _mass(p: Any) -> jax.Array:
    return (
        special.erf(_noise(p, 1) / math.sqrt(2)) - special.erf(_noise(p, -1) / math.sqrt(2))
    ) / 2


def _truncated_draw(key: jax.Array, p: Any) -> _Draw:
    noise = jax.random.truncated_normal(key, _noise(p, -1), _noise(p, 1))
    return p.mean + jnp.exp(p.log_std) * noise, log_density(noise, p.log_std + jnp.log(_mass(p)))


def _truncated_cross_entropy(p: Any, q: Any) -> jax.Array:
    low, high = _noise(p, -1), _noise(p, 1)
    at_low, at_high = (jnp.exp(-0.5 * x * x - _HALF_LOG_TWO_PI) / _mass(p) for x in (low, high))
    mean, square = at_low - at_high, 1 + low * at_low - high * at_high
    if q is not p:
        shift, ratio = _noise(q, p.mean), jnp.exp(p.log_std - q.log_std)
        square = shift * shift + ratio * (2 * shift * mean + ratio * square)
    return (0.5 * square + q.log_std + jnp.log(_mass(q)) + _HALF_LOG_TWO_PI).sum(-1)


truncated_normal = Plain(
    ps.truncated_normal,
    _truncated_params,
    _truncated_draw,
    lambda p, action: log_density(_noise(p, action), p.log_std + jnp.log(_mass(p))),
    lambda p: _truncated_cross_entropy(p, p),
    lambda p, q: _truncated_cross_entropy(p, q) - _truncated_cross_entropy(p, p),
    lambda p: jnp.clip(p.mean, -1, 1),
)


def _both(name: str, *arguments: Any) -> tuple[Any, ...]:
    """The results of the two parts of the composite."""
    formulas = getattr(categorical, name), getattr(tanh_normal, name)
    return tuple(map(operator.call, formulas, *arguments))


def _composite_draw(key: jax.Array, params: Any) -> _Draw:
    actions, log_probs = zip(
        *_both("sample_and_log_prob", jax.random.split(key), params), strict=True
    )
    return actions, jnp.add(*log_probs)


composite = Plain(
    ps.Composite((ps.categorical, ps.tanh_normal)),
    lambda flat, size: _both("from_output", jnp.split(flat, size[:1], -1), size),
    _composite_draw,
    lambda params, action: jnp.add(*_both("log_prob", params, action)),
    lambda params: jnp.add(*_both("entropy", params)),
    lambda p, q: jnp.add(*_both("kl", p, q)),
    lambda params: _both("mode", params),
    lambda d: (d, d),
)


def _mixture_params(flat: jax.Array, size: int) -> Any:
    slices = jnp.split(flat[..., _COMPONENTS:], _COMPONENTS, -1)
    components = tuple(normal.from_output(x, size) for x in slices)
    return ps.Mixture.Params(flat[..., :_COMPONENTS], components)


def _stacked(p: Any) -> Any:
    return jax.tree.map(lambda *x: jnp.stack(x, -2), *p.components)


def _component(p: Any, choice: jax.Array) -> Any:
    index = choice[..., None, None]
    return jax.tree.map(lambda x: jnp.take_along_axis(x, index, -2)[..., 0, :], _stacked(p))


def _mixture_sample(key: jax.Array, p: Any) -> jax.Array:
    first, second = jax.random.split(key)
    return lax.stop_gradient(
        normal.sample(second, _component(p, categorical.sample(first, p.logits)))
    )


def _mixture_log_prob(p: Any, action: jax.Array) -> jax.Array:
    log_probs = normal.log_prob(_stacked(p), action[..., None, :])
    return jax.nn.logsumexp(log_softmax(p.logits) + log_probs, -1)


mixture = Plain(
    ps.Mixture(ps.normal, _COMPONENTS),
    _mixture_params,
    *_scored(_mixture_sample, _mixture_log_prob),
    None,
    None,
    lambda p: _component(p, categorical.mode(p.logits)).mean,
)
