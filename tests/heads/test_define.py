"""Heads that users make with `define`, and what heads declare."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample.heads import Traits, traits_of
from tests.agents.tasks import Custom, forwarding
from tests.heads.laplace import Laplace, laplace
from tests.support import as_float64, assert_close, assert_equal, inf, normals, quick_jit, raises

KEY = ps.random.stream(5)
FORMULAS = {
    "output_size": lambda size: size,
    "from_output": lambda flat, size: flat,
    "from_noise": lambda mean, noise: mean + noise,
    "log_prob": lambda mean, action: -0.5 * ((action - mean) ** 2).sum(-1),
}


def define(name="mine", **changes):
    return ps.heads.define(name, **FORMULAS | changes)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_the_manuals_head_is_scipys_laplace_at_the_stated_words(dtype):
    params = Laplace(normals(4, 3).astype(dtype), np.array([0.5, 1, 2], dtype))

    @quick_jit
    def results(params):
        action, log_prob = laplace.sample_and_log_prob(KEY, params, shape=2, offset=1)
        uniforms = ps.random.uniform(KEY, (5, 2, 3), jnp.float32)[1:].swapaxes(0, 1) + 2.0**-24
        return action, log_prob, laplace.entropy(params), laplace.mode(params), uniforms

    action, log_prob, entropy, mode, uniforms = results(params)
    reference = stats.laplace(*map(as_float64, params))
    assert (action.dtype, mode.dtype, log_prob.dtype) == (dtype, dtype, np.float32)
    assert_close(action, reference.ppf(as_float64(uniforms)), max(jnp.finfo(dtype).eps, 1e-5))
    assert_close(log_prob, reference.logpdf(as_float64(action)).sum(-1), 1e-5)
    assert_close(entropy, reference.entropy().sum(-1), 1e-5)
    assert_close(mode, params.loc)


def test_a_discrete_head_with_a_scalar_action():
    def log_prob(logits, action):
        return ps.gather(ps.log_softmax(logits), action)

    def kl(p, q):
        return (jax.nn.softmax(p) * (ps.log_softmax(p) - ps.log_softmax(q))).sum(-1)

    head = define(
        noise="gumbel", from_noise=lambda x, g: (x + g).argmax(-1), log_prob=log_prob, kl=kl
    )
    logits = np.float32([[0, 1, -1], [0, np.nan, 0]])
    (action, found), mode, divergence = quick_jit(
        lambda x: (
            head.sample_and_log_prob(KEY, x, shape=4000),
            head.mode(x),
            head.kl(x, [0, 0, 0]),
        )
    )(logits)
    action, probs = np.asarray(action), special.softmax(logits[0])
    assert_equal(mode, np.int32([1, -1]))
    assert (action[:, 1] == -1).all()
    assert_close(np.asarray(found)[:, 0], np.log(probs)[action[:, 0]])
    assert_close(np.bincount(action[:, 0]) / 4000, probs, 0.04)
    assert_close(divergence, [stats.entropy(probs, [1, 1, 1]), np.nan])
    with raises(TypeError, "mine.log_prob: action must hold integers"):
        head.log_prob(logits, [0.5, 0.5])


def test_bounds_have_defaults_and_are_rounded_inward():
    head = define(
        from_output=lambda flat, size, low, high: {"low": low, "high": high},
        from_noise=lambda p, noise: jnp.where(noise < 0, p["low"], p["high"]),
        traits=Traits(takes_bounds=True),
    )
    from_output = quick_jit(lambda flat: head.from_output(flat, 2, high=0.1))
    params = from_output(np.zeros((3, 2), jnp.bfloat16))
    assert params["high"].dtype == jnp.bfloat16
    assert_close(params["low"], np.full((3, 2), -1))
    assert_close(params["high"], np.full((3, 2), 0.099609375))  # The nearest is 0.1001.


def test_a_missing_closed_form_is_declared_and_names_its_estimator():
    assert (traits_of(laplace).has_entropy, traits_of(laplace).has_kl) == (True, False)
    with raises(NotImplementedError, "mine.entropy: ", "ps.heads.estimate_entropy"):
        define().entropy([0.0])
    with raises(NotImplementedError, "mine.kl: ", "ps.heads.estimate_kl"):
        define().kl([0.0], [0.0])


X = np.zeros((4, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: define(noise="cauchy"), "define: noise must be one of normal"),
        (lambda: define(name=None), "define: name must be one word"),
        (lambda: define(entropy=1.0), "define: entropy must be a function"),
        (lambda: define(traits={}), "define: traits must be a ps.heads.Traits"),
        (lambda: Traits(keeps_to_bounds=True), "keeps_to_bounds needs takes_bounds"),
        (lambda: laplace.mode(Laplace(X, X[:3])), "laplace.mode: params must hold arrays"),
        (lambda: laplace.mode(Laplace(0.0, 1.0)), "laplace.mode: params must hold arrays"),
        (lambda: laplace.mode(Laplace(X, "wide")), "laplace.mode: params.scale must be"),
        (lambda: define().log_prob(X, X[:, :1]), "mine.log_prob: action must have shape (4, 2)"),
        (lambda: define(log_prob=jnp.subtract).log_prob(X, X), "sum it over the action's"),
        (lambda: define(from_noise=lambda p, _: p.sum()).mode(X), "from_noise must return one"),
        (lambda: define(from_output=lambda x, _: x.T).from_output(X, 2), "from_output must return"),
        (lambda: define(noise_size=lambda _: 2**31).sample(KEY, X), "mine.sample: a draw of shape"),
        (lambda: define(mode=lambda p: ps.losses.kl_k1(p, p.T)).mode(X), "losses.kl_k1: "),
    ],
)
def test_mistakes_are_named(call, message):
    with raises((TypeError, ValueError), message):
        jax.eval_shape(call)


def test_what_is_assumed_of_a_plain_object():
    class Wrapper:
        __getattr__ = staticmethod(functools.partial(getattr, ps.tanh_normal))

    assumed = dataclasses.replace(traits_of(Wrapper()), mask=None)
    assert assumed == Traits(takes_bounds=True, raw=ps.tanh_normal.traits.raw)
    assert traits_of(Custom(ps.tanh_normal, sample=ps.normal.sample)).raw is None
    assert traits_of(forwarding(ps.normal)).takes_bounds
    assert not traits_of(Custom(ps.normal)).takes_bounds


def test_a_composite_declares_what_holds_for_its_parts():
    head = ps.Composite({"a": (ps.multi_categorical, ps.truncated_normal), "b": [laplace]})
    traits, size = traits_of(head), {"a": ((1, 2), 1), "b": [1]}
    assert traits.keeps_to_bounds
    assert traits.has_entropy
    assert not any([traits.needs_finite_bounds, traits.reparameterized, traits.has_kl, traits.raw])
    low, high = ({"a": (None, bound), "b": [None]} for bound in (7.0, inf))
    assert_close(traits.initial_output(size, low=low, high=high), [0, 0, 0, 7, 0, 0, 0])

    def masked(legal):
        return traits.mask(head.from_output(np.zeros(7), size), legal)["a"][0].logits[1]

    legal = {"a": ((None, np.array([True, False])), None), "b": None}
    assert_close(quick_jit(masked)(legal), [0, -inf])
    with raises(TypeError, "legal['b'][0] must be None"):
        jax.eval_shape(masked, legal | {"b": [np.array([True])]})


@pytest.mark.slow
def test_the_manuals_head_passes_check_head():
    ps.testing.check_head(laplace, 3)
