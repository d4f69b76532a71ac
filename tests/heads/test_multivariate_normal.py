import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from policysample import multivariate_normal as head
from policysample._kernels import dispatch
from policysample._kernels.linalg import sizes
from tests.linalg.matrices import easy_batch
from tests.support import as_float64, assert_close, assert_equal, gradient, nan, normals, raises

KEY = ps.random.stream(0)


@pytest.mark.parametrize("size", [1, 6, 17, 32])
@pytest.mark.slow
def test_a_factor_from_a_network(size):
    @jax.jit
    def scores(flat):
        params = head.from_output(flat, size)
        action, log_prob = head.sample_and_log_prob(KEY, params)
        return log_prob - head.log_prob(params, action), params.scale_tril

    flat = normals(500, head.output_size(size))
    assert np.abs(scores(flat)[0]).max() < 1e-3
    flat[:, 2 * size :] *= np.geomspace(1, 1e30, 500)[:, None]
    lower = as_float64(scores(flat)[1])
    stds = np.linalg.norm(lower, axis=-1, keepdims=True)
    assert_close(np.log(stds[..., 0]), ps.normal.from_output(flat[:, : 2 * size], size).log_std)
    assert np.linalg.svdvals(lower / stds).min() > 0.099


def test_only_a_traced_call_or_a_large_batch_is_unrolled():
    def scores(flat):
        params = head.from_output(flat, 2)
        return head.log_prob(params, params.mean), head.kl(params, params)

    def defaults(f, *arguments):
        """The implementations that the call would take on a CPU."""
        names, matrix = set(), jax.ShapeDtypeStruct((2, 2), "f4")

        def record(_, rows):
            names.add(next(row.name for row in rows if row.default(matrix, matrix)))

        with dispatch.choosing(record):
            return names, f(*arguments)

    flat, many = normals(7, 5), normals(sizes.LEAST_EAGER_BATCH, 5)
    names, (log_prob, kl) = defaults(scores, flat)
    assert names == {"library"}
    assert_close(log_prob, 1 - head.entropy(head.from_output(flat, 2)), 1e-5)
    assert_close(kl, np.zeros(7))
    assert defaults(jax.eval_shape, scores, flat)[0] == {"columns", "rows"}
    assert defaults(head.from_output, many, 2)[0] == {"columns"}


def test_from_output_reaches_strong_correlations():
    lower = head.from_output([[0, 0, 0, 0, 100], [0, 0, 0, 0, -100]], 2).scale_tril
    assert_close(lower[:, 1, 0], [0.99, -0.99], 1e-4)


def test_a_shared_factor_agrees_with_scipy(monkeypatch):
    monkeypatch.setattr(sizes, "LEAST_EAGER_BATCH", 0)  # Take the path of compiled code.
    mean, cov = normals(4, 3), easy_batch(n=3)
    params = head.from_covariance(mean, cov)
    action, log_prob = head.sample_and_log_prob(KEY, params, shape=2)
    law = stats.multivariate_normal(cov=cov)
    assert_close(log_prob, law.logpdf(action - mean[None]), 1e-5)
    assert_close(head.log_prob(params, action), log_prob, 1e-5)
    assert_close(head.entropy(params), [law.entropy()] * 4)
    distances = law.logpdf(0) - law.logpdf(mean)
    assert_close(head.kl(params, head.Params(np.zeros(3), params.scale_tril)), distances, 1e-5)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_shared_factor_is_not_copied(mapped):
    def score(params):
        return head.log_prob(params, head.sample(KEY, params))

    def loss(params):
        return (jax.vmap(score, [head.Params(0, None)]) if mapped else score)(params).sum()

    params = head.Params(jnp.zeros((4096, 32)), jnp.eye(32))
    memory = jax.jit(jax.grad(loss)).lower(params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * params.mean.nbytes


def test_a_diagonal_factor_draws_as_the_normal_head():
    params = head.Params(normals(4, 2), [[2, nan], [0, 3]])
    diagonal = ps.normal.Params(params.mean, np.log([2, 3]))
    for result, expected in zip(
        head.sample_and_log_prob(KEY, params, shape=3),
        ps.normal.sample_and_log_prob(KEY, diagonal, shape=3),
        strict=True,
    ):
        assert_close(result, expected)


def test_the_signs_of_the_factors_columns_do_not_matter():
    p, q = (head.Params([0, 0], [[2 * sign, 0], [sign, 3]]) for sign in (1, -1))
    assert_close([head.kl(p, q), head.log_prob(q, [1, 2])], [0, head.log_prob(p, [1, 2])])


def test_a_bad_covariance_marks_nothing_else():
    def log_prob(mean, scale):
        params = head.from_covariance(mean, scale * jnp.array([[[1.0]], [[-1.0]]]))
        return head.log_prob(params, [[2.0], [2.0]])

    assert_equal(np.isnan(log_prob([0.0], 1.0)), [False, True])
    to_mean, to_scale = gradient(lambda *x: log_prob(*x)[0], [0.0], 1.0, argnums=(0, 1))
    assert_close([*to_mean, to_scale], [2, 1.5])
    with raises(ps.CheckError, "from_covariance", "pivot 0", "at batch index 1"):
        ps.checked(log_prob)([0.0], 1.0)


def test_bad_parameters():
    with raises(ValueError, "mean and the rows of scale_tril must have the same last axis"):
        head.entropy(head.Params(np.zeros(2), np.eye(3)))
    with raises(ValueError, "scale_tril must have shape [..., n, n], got (2,)"):
        head.entropy(head.Params(np.zeros(2), np.ones(2)))
