"""`check_head` passes right heads of unusual kinds, and names each planted fault."""

import math
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm

import policysample as ps
from policysample.testing import check_head
from policysample.testing._properties import PROPERTIES
from policysample.testing._statistics import bias
from tests.support import raises

normal, squashed, BOUNDS = ps.normal, ps.tanh_normal, {"low": [-2.0, 0.0], "high": 6.0}
FUNCTIONS = [name for name in vars(ps.Head) if not name.startswith("_")]


def changed(head, **functions):
    """A plain object. Its `sample_and_log_prob` follows a new `sample` or `log_prob`."""
    new = SimpleNamespace(**{name: getattr(head, name) for name in FUNCTIONS})
    if functions.keys() & {"sample", "log_prob"}:

        def sample_and_log_prob(key, params, **options):
            action = new.sample(key, params, **options)
            return action, new.log_prob(params, action)

        new.sample_and_log_prob = sample_and_log_prob
    vars(new).update(functions)
    return new


def log_prob_plus(term):
    return changed(normal, log_prob=lambda p, x: normal.log_prob(p, x) + term(p, x))


def drawing(f, head=normal):
    return changed(head, sample=lambda key, p, **more: f(p, head.sample(key, p, **more)))


def without_jacobian(p, action):
    return normal.log_prob(normal.Params(p.mean, p.log_std), jnp.arctanh(action * (1 - 1e-6)))


def same_for_all_samples(key, p, shape=(), offset=0):
    return jnp.broadcast_to(normal.sample(key, p, offset=offset), (*shape, *p.mean.shape))


def masking(mask):
    return changed(ps.categorical, traits=ps.heads.Traits(mask=mask))


def fault(name, label, head, *, quick=False, **bounds):
    return pytest.param(name, head, bounds, id=label, marks=[] if quick else pytest.mark.slow)


FAULTS = [
    fault("shapes", "no sum", changed(normal, entropy=lambda p: p.log_std), quick=True),
    fault("shapes", "an exception", changed(normal, mode=lambda p: p.median), quick=True),
    fault("bounds", "beyond", drawing(lambda _, x: x * 1.001, squashed), **BOUNDS),
    fault(
        "bounds",
        "beyond in one part",
        changed(ps.Composite({"a": normal, "b": (drawing(lambda _, x: x + 0.01, squashed),)})),
        low={"a": None, "b": ([-2.0, 0.0],)},
        high={"a": None, "b": (6.0,)},
    ),
    fault(
        "offset",
        "no offset",
        changed(
            normal, sample=lambda key, p, shape=(), offset=0: normal.sample(key, p, shape=shape)
        ),
        quick=True,
    ),
    fault("independence", "one sample", changed(normal, sample=same_for_all_samples)),
    fault(
        "independence",
        "no key",
        changed(normal, sample=lambda _, p, **more: normal.sample(jax.random.key(0), p, **more)),
    ),
    fault("support", "beyond the default bounds", drawing(lambda _, x: x * 1.01, squashed)),
    fault(
        "normalization",
        "no normalizer",
        log_prob_plus(lambda p, x: jnp.broadcast_to(p.log_std, x.shape).sum(-1)),
        quick=True,
    ),
    fault("normalization", "no constant", log_prob_plus(lambda *_: math.log(2 * math.pi))),
    fault("normalization", "a small constant", log_prob_plus(lambda *_: -0.05)),
    fault("normalization", "no Jacobian", changed(squashed, log_prob=without_jacobian)),
    fault(
        "normalization",
        "a discrete constant",
        changed(ps.categorical, log_prob=lambda x, a: ps.categorical.log_prob(x, a) - 0.05),
    ),
    fault("score", "too wide", drawing(lambda p, x: 1.04 * x)),
    fault(
        "sample_and_log_prob",
        "another draw",
        changed(
            normal,
            sample=drawing(lambda _, x: -x).sample,
            sample_and_log_prob=normal.sample_and_log_prob,
        ),
    ),
    fault("entropy", "entropy", changed(normal, entropy=lambda p: normal.entropy(p) + 0.05)),
    fault("kl", "reversed", changed(normal, kl=lambda p, q: normal.kl(q, p))),
    fault("kl", "discrete", changed(ps.categorical, kl=lambda p, q: ps.categorical.kl(q, p))),
    fault("reparameterization", "no gradient", drawing(lambda _, x: lax.stop_gradient(x))),
    fault(
        "raw_actions",
        "raw",
        changed(
            normal,
            traits=ps.heads.Traits(
                raw=ps.heads.RawActions(normal.sample, lambda _, x: -x, normal.log_prob)
            ),
        ),
    ),
    fault("mask", "no mask", masking(lambda x, _: x)),
    fault("mask", "a finite mask", masking(lambda x, legal: jnp.where(legal, x, -1e9))),
    fault("mask", "a NaN gradient", masking(lambda x, legal: jnp.log(jnp.exp(x) * legal))),
    fault(
        "transforms",
        "no streams",
        changed(
            normal,
            sample=lambda key, p, **more: normal.sample(jax.random.fold_in(key, 1), p, **more),
        ),
    ),
    fault(
        "nan", "spreads", changed(normal, entropy=lambda p: normal.entropy(p) + 0 * p.mean.sum())
    ),
    fault(
        "16_bit",
        "narrow",
        changed(normal, entropy=lambda p: normal.entropy(p).astype(p.mean.dtype)),
    ),
    fault(
        "large_outputs",
        "no limit",
        changed(normal, from_output=lambda flat, _: normal.Params(*jnp.split(flat, 2, -1))),
    ),
]


@pytest.mark.parametrize(("name", "head", "bounds"), FAULTS)
def test_a_planted_fault_is_named(name, head, bounds):
    size = {"a": 1, "b": (2,)} if isinstance(bounds.get("low"), dict) else 2
    # The last few are independent of each other, and each compiles programs of its own.
    late = list(PROPERTIES)[-6:]
    with raises(AssertionError, f"check_head: the head fails `{name}`: ") as caught:
        check_head(head, size, skip=set(PROPERTIES) - {name} if name in late else (), **bounds)
    # A fault is found by its property, and not by an accident within it.
    assert name in ("shapes", "transforms") or isinstance(caught.value.__cause__, AssertionError)


def test_every_property_has_a_fault_and_a_line_in_the_docstring():
    assert {case.values[0] for case in FAULTS} == PROPERTIES.keys()
    assert all(f"| `{name}` |" in check_head.__doc__ for name in PROPERTIES)


def clipped_log_prob(mean, x):
    tail = norm.logcdf(jnp.sign(x) * mean - 1)
    return jnp.where(jnp.abs(x) < 1, norm.logpdf(x - mean), tail).sum(-1)


UNUSUAL = {
    "exponential, with no word of its support": {
        "noise": "uniform",
        "from_noise": lambda x, u: -jnp.log(u) * jnp.exp(x),
        "log_prob": lambda x, action: (-x - action * jnp.exp(-x)).sum(-1),
    },
    "cauchy": {
        "noise": "uniform",
        "from_noise": lambda x, u: x + jnp.tan(jnp.pi * (u - 0.5)),
        "log_prob": lambda x, action: -jnp.log(jnp.pi * (1 + (action - x) ** 2)).sum(-1),
    },
    "clipped": {"from_noise": lambda x, z: (x + z).clip(-1, 1), "log_prob": clipped_log_prob},
    "one-hot": {
        "noise": "gumbel",
        "from_noise": lambda x, noise: jax.nn.one_hot((x + noise).argmax(-1), x.shape[-1]),
        "log_prob": lambda x, action: (jax.nn.log_softmax(x) * action).sum(-1),
        "traits": ps.heads.Traits(reparameterized=False),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_head_passes(name):
    sizes = {"output_size": lambda size: size, "from_output": lambda flat, _: jnp.tanh(flat)}
    check_head(ps.heads.define("unusual", **sizes, **UNUSUAL[name]), 3)


def test_terms_too_rare_to_be_drawn_are_no_bias():
    probs = np.full(1000, 1e-3) * np.r_[np.full(500, 0.2), np.full(500, 1.8)]
    draws = np.random.default_rng(0).choice(1000, (2, 1000), p=probs)
    scores = (draws[..., None] == np.arange(1000)) - probs
    assert bias(scores) == 0
    assert bias(scores + 0.05) > 0.04


def test_bad_arguments():
    with raises(TypeError, "testing.check_head: head must be one such as ps.normal"):
        check_head("normal", 2)
    with raises(ValueError, "testing.check_head: skip must name some of shapes, ", "entropie"):
        check_head(normal, 2, skip="entropie")
    with raises(TypeError, "testing.check_head: low and high must be left out"):
        check_head(normal, 2, low=0)
    with raises(ValueError, "testing.check_head: size must need at most 1024 outputs"):
        check_head(normal, 10**9)


@pytest.mark.slow
def test_it_needs_no_test_runner():
    program = "import sys, policysample as ps; ps.testing; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
