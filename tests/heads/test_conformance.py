"""Every head passes `check_head`, agrees with SciPy, and keeps the library's own rules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from tests.heads.subjects import SUBJECTS, row
from tests.support import (
    SIGNIFICANCE,
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    assert_trees_close,
    quick_jit,
    raises,
)

KEY = ps.random.stream(11)


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]


def scores(subject, flat, other, action):
    head, params = subject.head, subject.params(flat)
    closed_forms = subject.closed_forms(params, subject.params(other))
    return {"log_prob": head.log_prob(params, action), **closed_forms}


def everything(subject, key, flat, other, shape=()):
    """One result of each function. Tests share this, since compiling is most of their cost."""
    head, params = subject.head, subject.params(flat)
    action, log_prob = head.sample_and_log_prob(key, params, shape=shape)
    return {
        "sample": head.sample(key, params, shape=shape),
        "action": action,
        "sampled_log_prob": log_prob,
        "mode": head.mode(params),
        "params": (params, subject.params(other)),
        "kl_to_itself": subject.closed_forms(params, params).get("kl"),
        **scores(subject, flat, other, action),
    }


BATCH, SAMPLES = (2, 3), (2, 1)


@functools.cache
def compiled(subject):
    return jax.jit(functools.partial(everything, subject, shape=SAMPLES))


def inputs(subject, seed=0):
    return 0.4 * subject.flat(*BATCH, seed=seed), 0.4 * subject.flat(*BATCH, seed=seed + 1)


def test_every_head_is_a_subject():
    heads = {
        getattr(ps, name) for name in ps.__all__ if name not in ("Head", "Composite", "Mixture")
    }
    assert {x for x in heads if isinstance(x, ps.Head)} <= {s.head for s in SUBJECTS.values()}
    assert all(isinstance(subject.head, ps.Head) for subject in SUBJECTS.values())


@pytest.mark.slow
def test_passes_check_head(subject):
    ps.testing.check_head(subject.head, subject.size, **subject.options)


def test_agrees_with_scipy(subject):
    flat, other = inputs(subject)
    found = jax.device_get(compiled(subject)(KEY, flat, other))
    jax.tree.map(assert_equal, found["sample"], found["action"])
    assert found["log_prob"].shape == found["sampled_log_prob"].shape == SAMPLES + BATCH
    if subject.kl:
        assert (found["kl_to_itself"] >= 0).all()
        assert_close(found["kl_to_itself"], np.zeros(BATCH))
    p, q = found["params"]
    for index in np.ndindex(BATCH):
        action = jax.tree.map(lambda x, i=index: np.asarray(x)[:, :, *i], found["action"])
        expected = subject.log_prob(row(p, index), action)
        assert_close(found["log_prob"][:, :, *index], expected, 1e-4)
        assert_close(found["sampled_log_prob"][:, :, *index], expected, 1e-4)
        if subject.kl:
            assert_close(found["entropy"][index], subject.entropy(row(p, index)), 1e-4)
            assert_close(found["kl"][index], subject.kl(row(p, index), row(q, index)), 1e-5)


@pytest.mark.slow
def test_samples_follow_the_distribution(subject):
    @jax.jit
    def sample(key, flat):
        params = subject.params(flat)
        return params, subject.head.sample(key, params, shape=50_000)

    params, actions = jax.device_get(sample(KEY, 0.5 * subject.flat(2)))
    jitter = np.random.default_rng(0)
    uniforms = np.hstack(
        [
            subject.to_uniform(
                row(params, i), jax.tree.map(lambda x, i=i: x[:, i], actions), jitter
            )
            for i in range(2)
        ]
    )
    assert stats.kstest(uniforms, "uniform").pvalue.min() > SIGNIFICANCE
    correlations = np.corrcoef(uniforms.T) - np.eye(uniforms.shape[1])
    assert np.abs(correlations).max() < 5 / np.sqrt(len(uniforms))


@pytest.mark.slow
def test_derivatives_of_the_scores(subject):
    flat, other = inputs(subject)
    action = jax.tree.map(
        lambda x: x[:, 0, 0], jax.device_get(compiled(subject)(KEY, flat, other)["sample"])
    )
    assert_derivatives(lambda both: scores(subject, *both, action), (flat[0], other[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SUBJECTS if SUBJECTS[name].continuous])
def test_samples_are_reparameterised(name):
    subject = SUBJECTS[name]

    def sample(flat):
        return subject.head.sample_and_log_prob(KEY, subject.params(flat))

    assert_derivatives(sample, 0.4 * subject.flat(3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.slow
def test_continuous_draws_have_the_parameters_dtype(subject, dtype):
    def sample(flat):
        return subject.head.sample(KEY, subject.params(flat))

    for x in jax.tree.leaves(jax.eval_shape(sample, subject.flat(2).astype(dtype))):
        assert x.dtype == (dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


@pytest.mark.slow
def test_x64_changes_no_draw_and_no_dtype(subject):
    flat, other = inputs(subject)
    expected = compiled(subject)(KEY, flat, other)

    @quick_jit
    def sample(key, *flats):
        return [subject.head.sample(key, subject.params(x), shape=SAMPLES) for x in flats]

    with jax.enable_x64():
        shapes = jax.eval_shape(compiled(subject), KEY, flat, other)
        narrow, wide = sample(KEY, flat, as_float64(flat))
    assert jax.tree.map(jnp.result_type, expected) == jax.tree.map(lambda x: x.dtype, shapes)
    assert_trees_close(narrow, expected["sample"], 1e-5)
    assert_trees_close(wide, expected["sample"], 1e-5)


@pytest.mark.parametrize(("batch", "samples"), [(0, 2), pytest.param(2, 0, marks=pytest.mark.slow)])
def test_empty_batches_and_no_samples(subject, batch, samples):
    flat = subject.flat(batch)
    found = quick_jit(functools.partial(everything, subject, shape=samples))(KEY, flat, flat)
    assert found["log_prob"].shape == (samples, batch)
    assert not subject.entropy or found["entropy"].shape == (batch,)


def test_bad_arguments(subject):
    def zeros(f, *arguments):
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(f, *arguments))

    head, params = subject.head, zeros(subject.params, subject.flat(4))
    action = zeros(head.mode, params)
    with raises(ValueError, ".log_prob: action", "(4, 1"):
        head.log_prob(params, jax.tree.map(lambda x: x[:, None], action))
    with raises(ValueError, ".from_output: flat must have a last axis"):
        subject.params(subject.flat(4)[:, 1:])
    if subject.kl:
        with raises(ValueError, ".kl: p and q"):
            head.kl(params, zeros(subject.params, subject.flat(3)))
    with raises(ValueError, ".sample: offset must be at least 0"):
        head.sample(KEY, params, offset=-1)
    with raises(ValueError, ".sample: a draw of shape", "random words"):
        head.sample(KEY, params, shape=2**30)
    with raises(TypeError, ".sample: key must be a JAX key"):
        head.sample(0, params)


@pytest.mark.slow
def test_a_row_that_the_loss_leaves_out_passes_no_gradient_whatever_it_holds(subject):
    def spoiled(tree, junk):
        def spoil(x):
            # The sum keeps the gradient of the row, which a select would hide.
            return x.at[1].add(junk) if jnp.issubdtype(x.dtype, jnp.floating) else x

        return jax.tree.map(spoil, tree)

    def loss(flat, junk, weights):
        head, params = subject.head, spoiled(subject.params(spoiled(flat, junk[0])), junk[1])
        action, log_prob = head.sample_and_log_prob(KEY, params)
        stored = spoiled(head.mode(subject.params(jax.lax.stop_gradient(flat))), junk[2])
        scores = head.log_prob(params, stored), subject.closed_forms(params, params)
        results = [x for x in jax.tree.leaves((action, log_prob, scores)) if x.dtype == np.float32]
        return sum(jnp.where(weights, x.reshape(2, -1).sum(1), 0).sum() for x in results)

    slopes, flat = quick_jit(jax.grad(loss)), 0.4 * subject.flat(2)
    clean = slopes(flat, np.zeros(3), np.array([True, False]))
    assert clean[0].any()
    for junk in [np.nan, np.inf, -1e30]:
        for where in np.eye(3, dtype=bool):
            assert_equal(slopes(flat, np.where(where, junk, 0), np.array([True, False])), clean)
