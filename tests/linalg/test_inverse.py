"""`logdet` has its own paths under `grad`, by the matrices' size and their number."""

import jax
import numpy as np
import pytest
from scipy.linalg import lapack

import policysample as ps
from policysample._kernels.logdet import logdet_and_gradient
from tests.linalg.matrices import assert_stable, easy_batch, hard_batch, last_tuned, norm
from tests.support import as_float64, assert_close, assert_equal, inf, nan, quick_jit

SWEPT = last_tuned(logdet_and_gradient)
with_gradient = jax.jit(jax.vmap(jax.value_and_grad(ps.linalg.logdet)))


@pytest.mark.parametrize(
    ("n", "count", "dtype"),
    [
        *((n, count, np.float32) for n in (2, 5, 20, SWEPT) for count in (18, 54)),
        (SWEPT + 1, 18, np.float32),
        *((n, 18, np.float64) for n in (2, 20)),
    ],
)
@pytest.mark.slow
def test_the_value_and_the_inverse_of_hard_matrices(n, count, dtype):
    a = hard_batch(n, dtype)[:count]
    with jax.enable_x64(dtype == np.float64):
        logdet, inverse = map(as_float64, with_gradient(a))
    a = as_float64(a)
    assert_stable(inverse @ a - np.eye(n), norm(a) * norm(np.linalg.inv(a)), dtype)
    expected = np.linalg.slogdet(a).logabsdet
    allowed = 4 * np.finfo(dtype).eps * (n * np.linalg.cond(a) + np.abs(expected))
    assert (np.abs(logdet - expected) <= allowed).all()


@pytest.mark.parametrize(("n", "count"), [(2, 8), (5, 12), (5, 50), (20, 26)])
def test_failed_pivots_are_lapacks_and_mark_no_other_matrix(n, count):
    a = easy_batch(count, n=n)
    for j in range(n):
        a[j, j, j] = -j
    expected = [lapack.spotrf(matrix, lower=True)[1] - 1 for matrix in a]
    a[-4, 0, 0], a[-3, -1, -1], a[-2, 1, 0], a[-1, :2, :2] = inf, inf, nan, 41**2
    expected[-4:] = 0, n - 1, 1, 1
    _, failure, gradient = quick_jit(logdet_and_gradient)(a)
    assert_equal(failure, expected)
    good = np.equal(expected, -1)
    assert_equal(np.isnan(gradient).mean((1, 2)), ~good)
    assert_close(np.asarray(gradient)[good], np.linalg.inv(as_float64(a[good])), 1e-5)


def test_a_2_x_2_determinant_beyond_the_range_of_its_dtype():
    scales = np.array([[3e38, 3e38], [2e-38, 2e-38], [1e30, 1e-30]])
    logdet, inverse = with_gradient(np.float32(scales[..., None] * np.eye(2)))
    np.testing.assert_allclose(logdet, np.log(scales).sum(-1), 1e-6, 1e-6)
    np.testing.assert_allclose(inverse, np.eye(2) / scales[..., None], 1e-6, 1e-38)


@pytest.mark.parametrize("n", [2, 5, SWEPT + 1])
def test_the_gradient_is_symmetric_to_the_bit(n):
    _, inverse = with_gradient(easy_batch(18, n=n))
    assert_equal(inverse, inverse.mT)
