"""What every head must do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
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
    raises,
)

KEY = ps.random.stream(11)


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]


def scores(subject, flat, other, action):
    head, params = subject.head, subject.params(flat)
    return {
        "log_prob": head.log_prob(params, action),
        "entropy": head.entropy(params),
        "kl": head.kl(params, subject.params(other)),
    }


def everything(subject, key, flat, other, shape=()):
    """One result of each function. Tests share this, since compiling is most of their cost."""
    head, params = subject.head, subject.params(flat)
    action, log_prob = head.sample_and_log_prob(key, params, shape=shape)
    return {
        "sample": head.sample(key, params, shape=shape),
        "action": action,
        "sampled_log_prob": log_prob,
        "mode": head.mode(params),
        "kl_to_itself": head.kl(params, params),
        **scores(subject, flat, other, action),
    }


def run(subject, flat, other, shape=(), key=KEY):
    return jax.jit(functools.partial(everything, subject, shape=shape))(key, flat, other)


def test_every_head_is_a_subject():
    heads = {getattr(ps, name) for name in ps.__all__ if name != "Head"}
    assert {x for x in heads if isinstance(x, ps.Head)} <= {s.head for s in SUBJECTS.values()}
    assert all(isinstance(subject.head, ps.Head) for subject in SUBJECTS.values())


def test_agrees_with_scipy(subject):
    batch, samples = (2, 3), (2, 1)
    flat, other = 0.4 * subject.flat(*batch), 0.4 * subject.flat(*batch, seed=1)
    found = run(subject, flat, other, samples)
    jax.tree.map(assert_equal, found["sample"], found["action"])
    assert found["log_prob"].shape == found["sampled_log_prob"].shape == samples + batch
    assert (found["kl_to_itself"] >= 0).all()
    assert_close(found["kl_to_itself"], np.zeros(batch))
    p, q = subject.params(flat), subject.params(other)
    for index in np.ndindex(batch):
        action = jax.tree.map(lambda x, i=index: np.asarray(x)[:, :, *i], found["action"])
        expected = subject.log_prob(row(p, index), action)
        assert_close(found["log_prob"][:, :, *index], expected, 1e-4)
        assert_close(found["sampled_log_prob"][:, :, *index], expected, 1e-4)
        assert_close(found["entropy"][index], subject.entropy(row(p, index)), 1e-4)
        assert_close(found["kl"][index], subject.kl(row(p, index), row(q, index)), 1e-5)


def test_samples_follow_the_distribution(subject):
    params = subject.params(0.5 * subject.flat(2))
    actions = jax.device_get(subject.head.sample(KEY, params, shape=50_000))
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


def test_transforms_equal_a_loop(subject):
    inputs = ps.random.split(KEY, 3), 0.4 * subject.flat(3), 0.4 * subject.flat(3, seed=1)
    one = functools.partial(everything, subject)
    looped = jax.tree.map(lambda *rows: np.stack(rows), *map(one, *inputs))
    assert_trees_close(jax.jit(jax.vmap(one))(*inputs), looped, 1e-4)
    scanned = lax.map(lambda arguments: jax.checkpoint(one)(*arguments), inputs)
    assert_trees_close(scanned, looped, 1e-4)


def test_a_row_ignores_the_batch_around_it(subject):
    flat = subject.flat(6, 2)

    @jax.jit
    def sample(flat, offset):
        return subject.head.sample(KEY, subject.params(flat), shape=3, offset=offset)

    whole = subject.head.sample(KEY, subject.params(flat), shape=3)
    for first in (0, 1, 4):
        part = jax.tree.map(lambda x, first=first: x[:, first : first + 2], whole)
        assert_trees_close(sample(flat[first : first + 2], 2 * first), part)


def test_derivatives_of_the_scores(subject):
    flat, other = 0.4 * subject.flat(2, 2)
    action = subject.head.sample(KEY, subject.params(flat), shape=2)
    assert_derivatives(lambda both: scores(subject, *both, action), (flat, other))


@pytest.mark.parametrize("name", [name for name in SUBJECTS if SUBJECTS[name].continuous])
def test_samples_are_reparameterised(name):
    subject = SUBJECTS[name]

    def sample(flat):
        return subject.head.sample_and_log_prob(KEY, subject.params(flat))

    assert_derivatives(sample, 0.4 * subject.flat(2))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_parameters_are_computed_in_float32(subject, dtype):
    @jax.jit
    def results(params):
        action = subject.head.sample(KEY, params)
        return action, subject.head.entropy(params), subject.head.log_prob(params, action)

    params = subject.params((0.4 * subject.flat(50)).astype(dtype))
    action, entropy, log_prob = results(params)
    assert entropy.dtype == log_prob.dtype == jnp.float32
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), params)
    wide_action, wide_entropy, _ = results(wide)
    assert_close(entropy, wide_entropy)
    assert np.isfinite(log_prob).all()
    assert_trees_close(action, wide_action, float(jnp.finfo(dtype).eps) * subject.continuous)
    if subject.continuous:
        assert action.dtype == dtype


def test_x64_changes_no_draw_and_no_dtype(subject):
    flat = 0.4 * subject.flat(4)
    expected = run(subject, flat, flat)
    with jax.enable_x64():
        found = run(subject, flat, flat)
        wide = subject.head.sample(KEY, subject.params(as_float64(flat)))
    assert jax.tree.map(jnp.result_type, expected) == jax.tree.map(lambda x: x.dtype, found)
    assert_trees_close(found, expected)
    assert_trees_close(wide, expected["sample"], 1e-5)


def test_any_finite_output_gives_finite_results(subject):
    flat = np.vstack([scale * subject.flat(20) for scale in (0, 1, 10, 1e4)])

    def loss(flat):
        params = subject.params(flat)
        action, log_prob = subject.head.sample_and_log_prob(KEY, params)
        total = log_prob + subject.head.entropy(params)
        return total.sum(), (action, total)

    results = jax.jit(jax.grad(loss, has_aux=True))(flat)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_nan_spoils_its_own_row_alone(subject):
    flat = 0.4 * subject.flat(3)
    spoiled = flat.copy()
    spoiled[1] = np.nan
    compiled = jax.jit(functools.partial(everything, subject, KEY))
    clean, found = compiled(flat, flat), compiled(spoiled, flat)
    jax.tree.map(lambda x, y: assert_equal(x[::2], y[::2]), found, clean)
    assert all(np.isnan(found[name][1]) for name in ("log_prob", "entropy", "kl"))


def test_empty_batches_and_no_samples(subject):
    for batch, samples in [((0,), (2,)), ((2,), (0,))]:
        flat = subject.flat(*batch)
        found = run(subject, flat, flat, samples)
        assert (found["log_prob"].shape, found["entropy"].shape) == (samples + batch, batch)


def test_from_output_gives_every_leaf_the_batch_shape(subject):
    leaves = jax.tree.leaves(subject.params(subject.flat(7, 9)))
    assert {leaf.shape[:2] for leaf in leaves} == {(7, 9)}


def test_bad_arguments(subject):
    head, params = subject.head, subject.params(subject.flat(4))
    action = jax.eval_shape(head.mode, params)
    with raises(ValueError, ".log_prob: action", "(4, 1"):
        head.log_prob(params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype)[:, None], action))
    with raises(ValueError, ".from_output: flat must have a last axis"):
        subject.params(subject.flat(4)[:, 1:])
    with raises(ValueError, ".kl: p and q"):
        head.kl(params, subject.params(subject.flat(3)))
    with raises(ValueError, ".sample: offset must be at least 0"):
        head.sample(KEY, params, offset=-1)
    with raises(ValueError, ".sample: a draw of shape", "random words"):
        head.sample(KEY, params, shape=2**30)
    with raises(TypeError, ".sample: key must be a JAX key"):
        head.sample(0, params)
