"""Every head, with SciPy's view of it. A new head joins the conformance suite by an entry here."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import integrate, special, stats

import policysample as ps
from tests.support import as_float64, normals


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """The reference functions take one row of float64 parameters.

    `to_uniform(params, actions, jitter)` maps right samples to independent uniforms `[S, D]`.
    `entropy` and `kl` are None for a head with no closed forms.
    """

    head: Any
    size: Any
    log_prob: Callable
    entropy: Callable | None
    kl: Callable | None
    to_uniform: Callable
    continuous: bool
    options: dict = dataclasses.field(default_factory=dict)

    def flat(self, *batch, seed=0):
        return normals(*batch, self.head.output_size(self.size), seed=seed)

    def params(self, flat):
        return self.head.from_output(flat, self.size, **self.options)

    def closed_forms(self, p, q):
        return {"entropy": self.head.entropy(p), "kl": self.head.kl(p, q)} if self.kl else {}


def row(params, index):
    return jax.tree.map(lambda x: as_float64(x)[index], params)


def _discrete_to_uniform(probs, actions, jitter):
    return (probs.cumsum() - probs)[actions] + jitter.random(actions.shape) * probs[actions]


def categorical(size):
    return Subject(
        ps.categorical,
        size,
        log_prob=lambda x, action: special.log_softmax(x)[action],
        entropy=lambda x: stats.entropy(special.softmax(x)),
        kl=lambda p, q: stats.entropy(special.softmax(p), special.softmax(q)),
        to_uniform=lambda x, a, jitter: _discrete_to_uniform(special.softmax(x), a, jitter)[
            :, None
        ],
        continuous=False,
    )


def _gaussian(params):
    return stats.norm(params.mean, np.exp(params.log_std))


def _gaussian_kl(p, q):
    p, q = _gaussian(p), _gaussian(q)
    nodes, weights = np.polynomial.hermite_e.hermegauss(3)  # Exact, for a quadratic.
    x = p.mean() + p.std() * nodes[:, None]
    return weights @ (p.logpdf(x) - q.logpdf(x)).sum(-1) / weights.sum()


def _raw(params, action):
    with np.errstate(divide="ignore"):
        return np.arctanh(2 * (action - params.low) / (params.high - params.low) - 1)


def _log_slope(params, raw):
    return np.log((params.high - params.low) / 2) - 2 * np.log(np.cosh(raw))


def _squashed_log_prob(params, action):
    raw = _raw(params, action)
    return (_gaussian(params).logpdf(raw) - _log_slope(params, raw)).sum(-1)


def _squashed_entropy(params):
    noise = np.linspace(-9, 9, 20001)[:, None]
    slopes = _log_slope(params, params.mean + np.exp(params.log_std) * noise)
    mean_slope = integrate.trapezoid(stats.norm.pdf(noise) * slopes, noise, axis=0)
    return (_gaussian(params).entropy() + mean_slope).sum()


def _correlated(params):
    return stats.multivariate_normal(params.mean, params.scale_tril @ params.scale_tril.T)


def _correlated_kl(p, q):
    # The mean of a quadratic is its mean over these 2 D points.
    steps = np.sqrt(len(p.mean)) * p.scale_tril.T
    x = p.mean + np.vstack([steps, -steps])
    return (_correlated(p).logpdf(x) - _correlated(q).logpdf(x)).mean()


def _correlated_to_uniform(params, actions, _):
    values, vectors = np.linalg.eigh(_correlated(params).cov)
    return stats.norm.cdf((actions - params.mean) @ vectors / np.sqrt(values))


def _joint(head, size, parts, unpack, columns, **more):
    """Independent parts. `unpack` lists their parameters, and `columns` their actions."""

    def each(name, *arguments):
        return [getattr(part, name)(*own) for part, *own in zip(parts, *arguments, strict=False)]

    return Subject(
        head,
        size,
        log_prob=lambda x, action: sum(each("log_prob", unpack(x), columns(action))),
        entropy=lambda x: sum(each("entropy", unpack(x))),
        kl=lambda p, q: sum(each("kl", unpack(p), unpack(q))),
        to_uniform=lambda x, actions, jitter: np.hstack(
            each("to_uniform", unpack(x), columns(actions), itertools.repeat(jitter))
        ),
        continuous=False,
        **more,
    )


def _columns(action):
    return np.moveaxis(action, -1, 0)


def _by_quadrature(head, law_of, options):
    """A bounded head whose dimensions follow the SciPy law `law_of(params)`."""

    def mean(params, f):
        # Tanh-sinh nodes, which crowd toward the bounds, where a beta density is not smooth.
        t = np.linspace(-3, 3, 401)[:, None]
        share = special.expit(np.pi * np.sinh(t))
        x = params.low + (params.high - params.low) * share
        weights = law_of(params).pdf(x) * np.cosh(t) * share * (1 - share)
        return ((weights * f(x)).sum(0) / weights.sum(0)).sum()

    return Subject(
        head,
        2,
        log_prob=lambda params, action: law_of(params).logpdf(action).sum(-1),
        entropy=lambda params: -mean(params, law_of(params).logpdf),
        kl=lambda p, q: mean(p, lambda x: law_of(p).logpdf(x) - law_of(q).logpdf(x)),
        to_uniform=lambda params, actions, _: law_of(params).cdf(actions),
        continuous=True,
        options=options,
    )


def _beta(params):
    return stats.beta(params.alpha, params.beta, params.low, params.high - params.low)


def _truncated(params):
    mean, std = params.mean, np.exp(params.log_std)
    return stats.truncnorm((params.low - mean) / std, (params.high - mean) / std, mean, std)


def _mixture_log_prob(params, action):
    logs = np.stack([_squashed_log_prob(x, action) for x in params.components], -1)
    return special.logsumexp(special.log_softmax(params.logits) + logs, -1)


def _mixture_to_uniform(params, actions, _):
    """The CDF of the first dimension, and that of the second given the first."""
    raw, gaussians = _raw(params.components[0], actions), list(map(_gaussian, params.components))
    cdfs, pdfs = np.array([(x.cdf(raw), x.pdf(raw)) for x in gaussians]).transpose(1, 3, 2, 0)
    prior = special.softmax(params.logits)
    second = (pdfs[0] * cdfs[1]) @ prior / (pdfs[0] @ prior)
    return np.stack([cdfs[0] @ prior, second], -1)


def _dirichlet_log_prob(params, action):
    # A rounded action is not quite on the simplex, and SciPy wants the entries first.
    shares = as_float64(action) / as_float64(action).sum(-1, keepdims=True)
    logs = stats.dirichlet.logpdf(shares.reshape(-1, shares.shape[-1]).T, params.concentration)
    return np.reshape(logs, shares.shape[:-1])


def _dirichlet_kl(p, q):
    (a,), (b,) = p, q
    log_norm_a, log_norm_b = (special.gammaln(x.sum()) - special.gammaln(x).sum() for x in (a, b))
    return log_norm_a - log_norm_b + (a - b) @ (special.digamma(a) - special.digamma(a.sum()))


def _dirichlet_to_uniform(params, actions, _):
    """Each entry's share of those up to it. The sampler breaks its stick from the other end."""
    (a,), shares = params, actions / actions.cumsum(-1)
    return stats.beta.cdf(shares[:, 1:], a[1:], a.cumsum()[:-1])


_BOUNDS = {"low": [-2.0, 0.0], "high": 6.0}

SUBJECTS = {
    "categorical": categorical(5),
    "multi_categorical": _joint(
        ps.multi_categorical, (2, 3), [categorical(2), categorical(3)], lambda x: x.logits, _columns
    ),
    "bernoulli": _joint(
        ps.bernoulli, 3, [categorical(2)] * 3, lambda x: np.stack([0 * x, x], -1), _columns
    ),
    "beta": _by_quadrature(ps.beta, _beta, _BOUNDS),
    "dirichlet": Subject(
        ps.dirichlet,
        3,
        log_prob=_dirichlet_log_prob,
        entropy=lambda params: stats.dirichlet.entropy(params.concentration),
        kl=_dirichlet_kl,
        to_uniform=_dirichlet_to_uniform,
        continuous=True,
    ),
    "truncated_normal": _by_quadrature(ps.truncated_normal, _truncated, _BOUNDS),
    "normal": Subject(
        ps.normal,
        3,
        log_prob=lambda params, action: _gaussian(params).logpdf(action).sum(-1),
        entropy=lambda params: _gaussian(params).entropy().sum(),
        kl=_gaussian_kl,
        to_uniform=lambda params, actions, _: _gaussian(params).cdf(actions),
        continuous=True,
    ),
    "multivariate_normal": Subject(
        ps.multivariate_normal,
        3,
        log_prob=lambda params, x: _correlated(params).logpdf(x).reshape(x.shape[:-1]),
        entropy=lambda params: _correlated(params).entropy(),
        kl=_correlated_kl,
        to_uniform=_correlated_to_uniform,
        continuous=True,
    ),
    "tanh_normal": Subject(
        ps.tanh_normal,
        2,
        log_prob=_squashed_log_prob,
        entropy=_squashed_entropy,
        kl=_gaussian_kl,
        to_uniform=lambda params, actions, _: _gaussian(params).cdf(_raw(params, actions)),
        continuous=True,
        options=_BOUNDS,
    ),
}
SUBJECTS["composite"] = _joint(
    ps.Composite({"move": ps.categorical, "aim": (ps.normal,)}),
    {"move": 2, "aim": (3,)},
    [categorical(2), SUBJECTS["normal"]],
    *[lambda tree: [tree["move"], tree["aim"][0]]] * 2,
)
SUBJECTS["mixture"] = Subject(
    ps.Mixture(ps.tanh_normal, 2),
    2,
    log_prob=_mixture_log_prob,
    entropy=None,
    kl=None,
    to_uniform=_mixture_to_uniform,
    continuous=False,
    options=_BOUNDS,
)
