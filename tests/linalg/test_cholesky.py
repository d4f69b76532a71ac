import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import lapack

import policysample as ps
from policysample import linalg
from policysample._kernels.cholesky import cholesky
from tests.linalg.matrices import (
    around,
    assert_stable,
    easy_batch,
    hard_batch,
    last_tuned,
    norm,
    symmetric,
)
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    gradient,
    inf,
    nan,
    raises,
)

ONE_BAD = np.array([[[4, 2], [2, 3]], [[1, 2], [2, 1]]], np.float32)
LARGE = last_tuned(cholesky) + 1
both_paths = pytest.mark.parametrize("n", [3, LARGE])


@around(cholesky)
def test_backward_error(n, dtype):
    a = hard_batch(n, dtype)
    with jax.enable_x64(dtype == np.float64):
        lower, logdet = jax.jit(lambda a: (linalg.cholesky(a), linalg.logdet(a)))(a)
    assert lower.dtype == logdet.dtype == dtype
    lower, a = as_float64(lower), as_float64(a)
    assert_equal(lower, np.tril(lower))
    assert_stable(lower @ lower.mT - a, norm(a), dtype)
    expected = np.linalg.slogdet(a).logabsdet
    allowed = 4 * np.finfo(dtype).eps * (n * np.linalg.cond(a) + np.abs(expected))
    assert (np.abs(as_float64(logdet) - expected) <= allowed).all()


@both_paths
def test_failed_pivots_are_lapacks(n):
    a = easy_batch(n + 1, n=n)
    for j in range(n):
        a[j, j, j] = -j
    expected = [lapack.spotrf(matrix, lower=True)[1] - 1 for matrix in a]
    junk = easy_batch(5, n=n)
    junk[4, 0, 0] = inf
    junk[0, 1, 1], junk[1, -1, -1], junk[2, 2, 0], junk[3, :2, :2] = nan, inf, inf, 4
    a = np.concatenate([a, junk])
    for try_cholesky in (linalg.try_cholesky, jax.vmap(linalg.try_cholesky)):
        lower, pivots = try_cholesky(a)
        assert_equal(pivots, [*expected, 1, n - 1, 2, 1, 0])
        assert_equal(np.isnan(lower).mean((1, 2)), pivots >= 0)


@both_paths
def test_cholesky_reads_only_the_lower_triangle(n):
    a = easy_batch(2, 2, n=n)
    one_triangle = np.where(np.tri(n, dtype=bool), a, nan)
    assert_close(linalg.cholesky(one_triangle), np.linalg.cholesky(as_float64(a)))


def test_one_bad_matrix_in_a_batch():
    assert_equal(linalg.try_cholesky(ONE_BAD)[1], [-1, 1])
    assert_close(gradient(lambda s: linalg.cholesky(s * ONE_BAD)[0], 1.0), 2.207106781)
    assert_close(linalg.det(ONE_BAD), [8, nan])
    for function in (linalg.cholesky, linalg.logdet):
        assert_equal(np.isnan(gradient(function, ONE_BAD)).mean((1, 2)), [0, 1])


@both_paths
def test_a_bad_matrix_that_the_loss_leaves_out_has_zero_derivatives(n):
    a = easy_batch(4, n=n)
    a[1], a[2], a[3, 0, 0] = -a[1], nan, inf

    def loss(a):
        return (linalg.cholesky(a) ** 3)[0].sum() + linalg.det(a / 4)[0]

    for derivative in jax.jit(lambda a: jax.jvp(jax.grad(loss), (a,), (jnp.ones_like(a),)))(a):
        assert np.isfinite(derivative).all()
        assert derivative[0].any()
        assert not derivative[1:].any()


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.logdet, linalg.det])
def test_checked_names_the_batch_index_and_the_pivot(function):
    with raises(ps.CheckError, function.__name__, "not positive definite: pivot 1", "index (0, 1)"):
        ps.checked(jax.jit(function))(ONE_BAD[None])


def test_a_failure_is_no_error_for_try_cholesky():
    assert_equal(ps.checked(linalg.try_cholesky)(ONE_BAD)[1], [-1, 1])


@both_paths
@pytest.mark.slow
def test_derivatives(n):
    def f(a):
        return linalg.cholesky(a), linalg.logdet(a), linalg.det(a[..., :2, :2])

    assert_derivatives(f, easy_batch(2, n=n), symmetric(2, n, n))


def test_the_gradient_is_symmetric():
    gradients = gradient(linalg.cholesky, easy_batch(n=3))
    assert_close(gradients, gradients.T)


def test_scale():
    assert_close(linalg.logdet([1e20 * np.eye(2), 1e-20 * np.eye(2)]), [92.10340376, -92.10340378])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_matrices(dtype):
    a = ONE_BAD[0].astype(dtype)
    assert_close(linalg.logdet(a), 2.079441542)
    assert linalg.cholesky(a).dtype == gradient(linalg.logdet, a).dtype == dtype


def test_two_large_library_calls_do_not_hang():
    a = np.broadcast_to(easy_batch(n=25), (2048, 25, 25))

    def loss(a, b):
        return linalg.cholesky(a).sum() + linalg.logdet(b).sum() + linalg.eigh(a + b)[0].sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))
    for _ in range(3):
        _, to_b = gradients(a, 2 * a)
        assert_close(to_b[-1], np.linalg.inv(2 * as_float64(a[0])) + np.eye(len(a[0])), 1e-5)
