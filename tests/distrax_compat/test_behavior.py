"""What the grid does not show: draws, transforms, subclasses, errors and the differences."""

import copy
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from policysample import distrax_compat as d
from tests.distrax_compat.grid import CASES, inputs
from tests.support import (
    SIGNIFICANCE,
    assert_close,
    assert_equal,
    assert_trees_close,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)

KEY = jax.random.key(0)
X, SCALE = normals(2, 3), np.float32([0.5, 1, 2])


class TanhNormal(d.Transformed):
    """As offline RL programs write it."""

    def __init__(self, loc, scale):
        super().__init__(distribution=d.Normal(loc, scale), bijector=d.Tanh())
        self.label, self.bound = "policy", jnp.ones(())

    def mode(self):
        return self.bound * self.bijector.forward(self.distribution.mode())


class Exponential(d.Distribution):
    event_shape = ()

    def __init__(self, rate):
        self.rate = rate

    def _sample_n(self, key, n):
        return jax.random.exponential(key, (n, *self.rate.shape)) / self.rate[None]

    def log_prob(self, value):
        rate = jnp.broadcast_to(self.rate, value.shape)
        return jnp.log(rate) - rate * value


class Log(d.Bijector):
    def __init__(self):
        super().__init__(event_ndims_in=0)

    def forward_and_log_det(self, x):
        return jnp.log(x), -jnp.log(x)


def test_importing_loads_no_extra_and_no_backend():
    program = """
import sys, jax
from policysample.distrax_compat import Categorical
assert not {"distrax", "tensorflow_probability", "chex", "optax", "scipy"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", CASES)
def test_the_axis_that_vmap_adds_is_a_batch_axis(name):
    case = CASES[name]
    p, _, _ = inputs(case)
    one = jax.eval_shape(lambda *p: case.make(d, *p), *p)
    seven = jax.vmap(lambda *p: case.make(d, *p))
    many = jax.eval_shape(seven, *(np.stack([x] * 7) for x in p))
    assert type(many) is type(one)

    def check(one, many):
        assert (many.batch_shape, many.event_shape) == ((7, *one.batch_shape), one.event_shape)
        assert many[0].batch_shape == one.batch_shape

    jax.eval_shape(check, one, many)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: d.MultivariateNormalDiag(x, SCALE),
        lambda x: d.Transformed(d.Normal(x, 2.0), d.ScalarAffine(x.sum(), SCALE)),
    ],
)
def test_results_of_vmap_and_scan_are_those_of_a_loop(make):
    # All the axes have one size, so a parameter that broadcast along the wrong one would not raise.
    x = normals(3, 3, 3)

    @quick_jit
    def scores(x):
        stacked = jax.vmap(make)(x), jax.lax.scan(lambda _, x: (make(x), make(x)), make(x[0]), x)[1]
        looped = jnp.stack([make(row).log_prob(jnp.sin(row)) for row in x])
        return (
            looped,
            [p.log_prob(jnp.sin(x)) for p in stacked],
            stacked[0][1].log_prob(jnp.sin(x[1])),
        )

    expected, (mapped, scanned), indexed = scores(x)
    assert_trees_close([mapped, scanned, indexed], [expected, expected, expected[1]])


@pytest.mark.slow
def test_draws_are_the_heads():
    @quick_jit
    def pairs(x):
        gaussian, column = ps.normal.Params(x, np.log(SCALE)), x[..., None]
        lower = jnp.tril(jnp.ones((3, 3)))
        beta = ps.beta.Params(jnp.exp(column), 2.0)
        ours = [
            d.Categorical(x),
            d.Bernoulli(x),
            d.Normal(x, SCALE),
            d.MultivariateNormalDiag(x, SCALE),
            TanhNormal(x, SCALE),
            d.MultivariateNormalTri(x, lower),
            d.Beta(jnp.exp(x), 2.0),
            d.Uniform(jnp.zeros(2)),
        ]
        return [p.sample(seed=0, sample_shape=4) for p in ours], [
            ps.categorical.sample(KEY, x, shape=4),
            ps.bernoulli.sample(KEY, column, shape=4)[..., 0],
            *[ps.normal.sample(KEY, gaussian, shape=4)] * 2,
            ps.tanh_normal.sample(KEY, ps.tanh_normal.Params(*gaussian), shape=4),
            ps.multivariate_normal.sample(KEY, ps.multivariate_normal.Params(x, lower), shape=4),
            ps.beta.sample(KEY, beta, shape=4)[..., 0],
            ps.random.uniform(KEY, (2, 4)).T,
        ]

    assert_trees_close(*pairs(X))


@pytest.mark.slow
def test_samples_and_their_log_probs_against_scipy():
    upper = np.float32([[1, 2], [0, 0.5]])

    @quick_jit
    def draw():
        distributions = [
            d.Uniform(-1, 3),
            d.Transformed(d.Normal(0.0, 1.0), d.ScalarAffine(jnp.array([1.0, 1.0]), -2.0)),
            d.MultivariateNormalTri(scale_tri=upper, is_lower=False),
            d.EpsilonGreedy([1.0, 1.0, 0.0], 0.3),
        ]
        return [p.sample_and_log_prob(seed=KEY, sample_shape=4096) for p in distributions]

    uniform, shifted, correlated, greedy = jax.device_get(draw())
    for (x, log_prob), scipy in [(uniform, stats.uniform(-1, 4)), (shifted, stats.norm(1, 2))]:
        assert stats.kstest(x.ravel(), scipy.cdf).pvalue > SIGNIFICANCE
        assert_close(log_prob, scipy.logpdf(x), 1e-5)
    # distrax gives the whole of a bijector's batch the same noise.
    assert stats.pearsonr(*shifted[0].T).pvalue > SIGNIFICANCE
    x, log_prob = correlated
    assert stats.kstest(np.linalg.solve(upper, x.T).ravel(), "norm").pvalue > SIGNIFICANCE
    assert_close(log_prob, stats.multivariate_normal(cov=upper @ upper.T).logpdf(x), 1e-5)
    probs = np.array([0.45, 0.45, 0.1])
    assert stats.chisquare(np.bincount(greedy[0]), 4096 * probs).pvalue > SIGNIFICANCE
    assert_close(greedy[1], np.log(probs[greedy[0]]))


@pytest.mark.slow
def test_kl_between_every_two_forms_of_a_gaussian():
    factor, means = normals(3, 3) + 3 * np.eye(3, dtype="f4"), normals(3, 3, seed=1)

    @quick_jit
    def divergences(means):
        forms = [
            d.MultivariateNormalDiag(means[0], SCALE),
            d.MultivariateNormalTri(means[1], factor),
            d.MultivariateNormalTri(means[2], factor, is_lower=False),
        ]
        return [p.kl_divergence(q) for p in forms for q in forms if p is not q]

    def kl(i, j):
        p, q = (factors[k].astype(float) @ factors[k].T for k in (i, j))
        ratio, gap = np.linalg.solve(q, p), means[i] - means[j]
        return (
            np.trace(ratio) + gap @ np.linalg.solve(q, gap) - 3 - np.log(np.linalg.det(ratio))
        ) / 2

    factors = [np.diag(SCALE), np.tril(factor), np.triu(factor)]
    assert_close(divergences(means), [kl(i, j) for i in range(3) for j in range(3) if i != j], 1e-5)


@pytest.mark.slow
def test_a_saturated_tanh_has_the_heads_log_probs_and_gradients():
    def ours(loc):
        p = d.Independent(TanhNormal(loc, SCALE), 1)
        action, log_prob = p.sample_and_log_prob(seed=KEY)
        return log_prob, p.log_prob(jax.lax.stop_gradient(action)), action

    def of_the_head(loc):
        params = ps.tanh_normal.Params(loc, np.log(SCALE))
        action, log_prob = ps.tanh_normal.sample_and_log_prob(KEY, params)
        return log_prob, ps.tanh_normal.log_prob(params, jax.lax.stop_gradient(action)), action

    loc = np.float32([30, -30, 0.5])
    found, expected = (
        quick_jit(lambda x, f=f: (f(x), jax.jacrev(f)(x)))(loc) for f in (ours, of_the_head)
    )
    assert_equal(found[0][2][:2], [1, -1])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert_trees_close(found, expected, 1e-5)


SQUASHED = {
    "tanh": lambda loc: TanhNormal(loc, 1.0),
    "rescaled": lambda loc: d.Transformed(
        d.MultivariateNormalDiag(loc[:, None]),
        d.Block(d.Chain([d.ScalarAffine(100.0, -1.5), d.Tanh(), d.ScalarAffine(1.0, -1.0)]), 1),
    ),
    "nested": lambda loc: d.Transformed(
        d.Independent(TanhNormal(loc[:, None], 1.0), 1), d.Block(d.ScalarAffine(0.3, 0.4), 1)
    ),
    "bfloat16": lambda loc: d.Transformed(
        TanhNormal(loc.astype(jnp.bfloat16), 1.0), d.ScalarAffine(0.5, 0.5)
    ),
}


@pytest.mark.parametrize("name", SQUASHED)
def test_stored_actions_on_a_bound_give_no_drift(name):
    @jax.jit  # Unoptimized, `tanh` saturates elsewhere.
    def mean_score(loc):
        actions = SQUASHED[name](loc).sample(seed=KEY, sample_shape=20_000)
        return jax.grad(lambda loc: SQUASHED[name](loc).log_prob(actions).mean(0).sum())(loc)

    assert np.abs(mean_score(np.float32([0, 7, 10, 20, -7, -10]))).max() < 0.05


def test_every_kind_of_mask_rules_a_class_out():
    @quick_jit
    def masked(huge):
        bad = d.Categorical(probs=[[0.1, -0.4, 0.2, 0.3], [-0.1, -0.4, -0.2, 0], [0, 0, 1, 0]])
        return [
            d.Categorical([0, 1, huge]).kl_divergence(d.Categorical([1, 0, -inf])),
            d.Categorical([0, 1, -50]).kl_divergence(d.Categorical([1, 0, -inf])),
            *d.Bernoulli([huge, -huge, huge]).kl_divergence(d.Bernoulli([-inf, inf, inf])),
            *d.EpsilonGreedy([1, 0, -inf], 0.3).probs,
            *bad.sample(seed=KEY),
            d.Greedy([-inf, -inf]).sample(seed=KEY),
            d.Softmax([1.0, 2.0], 0.0).sample(seed=KEY),
        ]

    expected = [np.tanh(0.5), inf, 0, 0, inf, 0.85, 0.15, 0, -1, -1, 2, -1, -1]
    for huge in (-1e3, -1e9, np.finfo(np.float32).min):
        assert_close(masked(np.float32(huge)), expected)


def test_the_batches_of_a_kl_broadcast_as_in_distrax():
    for make in (d.Categorical, d.Bernoulli, d.MultivariateNormalTri, lambda x: d.Beta(x, 1.0)):
        p, q = make(np.ones((4, 2, 3))), make(np.ones((2, 3)))
        for pair in ((p, q), (q, p)):
            assert jax.eval_shape(d.Distribution.kl_divergence, *pair).shape == p.batch_shape


def test_a_rescaled_action_on_its_bound_has_a_finite_log_prob():
    @jax.jit
    def log_prob(shift, scale):
        bijector = d.Chain([d.ScalarAffine(shift, scale), d.Tanh()])
        loc = jnp.sign(shift) * 30
        return d.Transformed(d.Normal(loc, 1.0), bijector).log_prob(bijector.forward(loc))

    assert np.isfinite(log_prob(normals(256), normals(256, seed=1))).all()


@pytest.mark.slow
def test_16_bit_samples_get_the_log_probs_of_their_rounded_values():
    @quick_jit
    def draw(x):
        return d.Normal(x, 0.01).sample_and_log_prob(seed=KEY), d.Categorical(x).probs

    x = jnp.asarray(X, jnp.bfloat16)
    (sample, log_prob), probs = draw(x)
    assert (sample.dtype, log_prob.dtype, probs.dtype) == (jnp.bfloat16, jnp.float32, jnp.float32)
    assert_close(log_prob, stats.norm(np.float64(x), 0.01).logpdf(np.float64(sample)), 1e-5)


@pytest.mark.slow
def test_the_edges_of_the_support():
    def total(p):
        classes, coin = d.Categorical(probs=p), d.Bernoulli(probs=p)
        return classes.entropy() + classes.log_prob(1) + (coin.log_prob(p) + coin.entropy()).sum()

    def tempered(t):
        return d.Softmax([0.0, -inf, 1.0], t).entropy()

    @quick_jit
    def edges(p):
        beta, squashed = d.Beta(2.0, 3.0), d.Transformed(d.Normal(0.0, 1.0), d.ScalarAffine(p))
        other = d.Transformed(d.Normal(1.0, 1.0), d.ScalarAffine(jnp.zeros(2)))
        return {
            "gradients": [*jax.grad(total)(p), jax.grad(tempered)(2.0), beta.log_prob(1.0)],
            "no class": d.Categorical(jnp.zeros(2)).log_prob([0.5, 1.0, 2.0]),
            "outside": [beta.log_prob(2.0), *beta.cdf([-1.0, 0.3, 2.0])],
            "kl": squashed.kl_divergence(other),
            "no noise": d.MultivariateNormalDiag(p, jnp.zeros(2)).sample(seed=KEY),
        }

    found = edges(np.float32([0, 1]))
    assert np.isfinite(found["gradients"]).all()
    assert_close(found["no class"], [-inf, -np.log(2), -inf])
    assert_close(found["outside"], [-inf, 0, stats.beta(2, 3).cdf(0.3), 1])
    assert_close(found["kl"], [0.5, nan])
    assert_equal(found["no noise"], [0, 1])


@pytest.mark.parametrize(
    ("base", "action", "expected"),
    [
        # The log-densities of 1 are -1 / (2 s**2) - log(s) plus a constant, and -1 / s - log(s).
        (lambda: d.Normal([0.0, nan], 1.0), [1, 1], 1 / 8 - 1 / 2),
        (lambda: d.Normal(0.0, 1.0), [1, nan], 1 / 8 - 1 / 2),
        (lambda: Exponential(jnp.ones(2)), [1, nan], 1 / 4 - 1 / 2),
    ],
)
def test_a_left_out_row_adds_nothing_to_the_gradient_of_an_affine_map(base, action, expected):
    def first_row(s):
        return d.Transformed(base(), d.ScalarAffine(0.0, s)).log_prob(np.float32(action))[0]

    assert_close(quick_jit(jax.grad(first_row))(2.0), expected)


def test_a_users_subclasses_are_pytrees_with_every_method():
    policy = quick_jit(jax.vmap(TanhNormal, (0, None)))(X, SCALE)
    policy = pickle.loads(pickle.dumps(copy.deepcopy(policy)))
    assert isinstance(policy, TanhNormal)
    assert policy.label == "policy"
    assert_close(quick_jit(jax.vmap(TanhNormal.mode))(policy), np.tanh(X))

    gumbel = d.Transformed(Exponential(SCALE), Log())
    assert (gumbel.batch_shape, gumbel.event_shape, gumbel.dtype) == ((3,), (), jnp.float32)
    x, log_prob = quick_jit(lambda p: p.sample_and_log_prob(seed=KEY, sample_shape=2))(gumbel)
    assert_close(log_prob, stats.gumbel_l(-np.log(SCALE)).logpdf(x), 1e-5)
    with raises(NotImplementedError, "Transformed has no indexing"):
        gumbel[0]


def test_under_x64_python_numbers_are_float64_unless_they_follow_an_array():
    def alone():
        shifted = d.Transformed(d.Normal(0, 0.3), d.ScalarAffine(0.1))
        found = [shifted.log_prob(0.7), d.Bernoulli(0.1).log_prob(1), d.Uniform(0, 3).entropy()]
        return [*found, d.Tanh().forward(0.1), d.ScalarAffine(0.1, 3).forward(0.1)]

    def following(x):
        p = d.Transformed(d.Normal(x, 1.0), d.ScalarAffine(0.1, 3.0))
        return *p.sample_and_log_prob(seed=0), p.log_prob(0.1), p.entropy(), p.mean()

    with jax.enable_x64():
        found, shapes = jax.device_get(quick_jit(alone)()), jax.eval_shape(following, X)
    expected = [stats.norm(0.1, 0.3).logpdf(0.7), -np.log1p(np.exp(-0.1)), np.log(3)]
    np.testing.assert_allclose(found, [*expected, np.tanh(0.1), 0.4], rtol=1e-13)
    assert {x.dtype.name for x in shapes} == {"float32"}


def test_same_as():
    assert d.Block(d.Tanh(), 1).same_as(d.Block(d.Tanh(), 1))
    assert not d.Block(d.Tanh(), 1).same_as(d.Block(d.Tanh(), 2))
    assert d.ScalarAffine(1.0, 2.0).same_as(d.ScalarAffine(1.0, 2.0))
    assert not d.ScalarAffine(1.0, 2.0).same_as(d.ScalarAffine(1.0, 3.0))


def gaussian(*shape):
    return d.MultivariateNormalDiag(np.zeros(shape))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (AttributeError, "does not offer 'Gamma'. It has Bernoulli", lambda: d.Gamma),
        (ValueError, "Categorical: give one of logits and probs, got neither", d.Categorical),
        (ValueError, "Bernoulli: give one of logits and probs", lambda: d.Bernoulli(0.0, 0.5)),
        (ValueError, "dtype must be an integer or", lambda: d.Categorical(X, dtype=bool)),
        (ValueError, "and epsilon must broadcast", lambda: d.EpsilonGreedy(X, [0.1, 0.2])),
        (ValueError, "write epsilon[..., None]", lambda: d.EpsilonGreedy(np.eye(3), SCALE)),
        (ValueError, "write temperature[..., None]", lambda: d.Softmax(np.eye(3), SCALE)),
        (ValueError, "Normal: loc and scale must broadcast", lambda: d.Normal(X, X.T)),
        (ValueError, "log_prob: value and the", lambda: gaussian(3).log_prob([0.0, 0.0])),
        (ValueError, "scale_diag must have shape [..., D]", lambda: d.MultivariateNormalDiag(X, 1)),
        (ValueError, "give loc or scale_tri", d.MultivariateNormalTri),
        (ValueError, "must be at most 1", lambda: d.Independent(gaussian(2, 3), 2)),
        (ValueError, "Block and Independent add", lambda: d.Transformed(gaussian(3), d.Tanh())),
        (TypeError, "must be a distrax_compat.Bijector", lambda: d.Block(jnp.tanh, 1)),
        (ValueError, "at most one of scale and log_scale", lambda: d.ScalarAffine(0, 1, 0)),
        (ValueError, "must not be empty", lambda: d.Chain([])),
        (ValueError, "Block adds axes", lambda: d.Chain([d.Block(d.Tanh(), 1), d.Tanh()])),
        (ValueError, "at least 1 axes", lambda: d.Block(d.Tanh(), 1).forward(0.0)),
        (ValueError, "event shape (3,), got (1,)", lambda: gaussian(3).kl_divergence(gaussian(1))),
        (NotImplementedError, "to Beta", lambda: d.Uniform().kl_divergence(d.Beta(1, 1))),
        (NotImplementedError, "Tanh is not affine", lambda: TanhNormal(X, 1.0).entropy()),
        (NotImplementedError, "no variance or stddev", lambda: d.Categorical(X).stddev()),
        (NotImplementedError, "no cdf or log_cdf", lambda: TanhNormal(X, 1.0).cdf(0.0)),
        (IndexError, "oo many indices", lambda: gaussian(2, 3)[0, 0]),
        (TypeError, "not iterable", lambda: list(gaussian(2, 3))),
    ],
)
def test_an_error_names_its_cause(error, message, call):
    with raises(error, message):
        jax.eval_shape(lambda: call())


def test_a_gaussians_jvp_in_its_mean_survives_an_overflow_in_the_other_partial():
    def log_prob(loc):
        return d.Normal(loc, np.float32([1e-15, 1])).log_prob(np.float32([1, 1e20]))

    assert_close(jax.jvp(log_prob, (jnp.zeros(2),), (jnp.ones(2),))[1], [1e30, 1e20])


def test_a_large_shift_costs_a_transformed_gaussian_no_digits():
    loc, scale, y = np.float32([0.3, 1e-3, 10000.001])
    shifted = d.Transformed(d.Normal(loc, 1.0), d.ScalarAffine(1e4, scale))
    expected = stats.norm.logpdf(float(y), 1e4 + float(loc) * float(scale), float(scale))
    assert_close(shifted.log_prob(y), expected, 1e-5)
