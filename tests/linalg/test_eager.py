"""An eager call on a few matrices skips the unrolled code, and gives the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from policysample import linalg
from policysample._kernels import dispatch
from policysample._kernels.linalg import sizes
from tests.linalg.matrices import easy_batch

GOOD = easy_batch(2, n=3)
PAIRS = {
    "cholesky": (linalg.cholesky, np.linalg.cholesky),
    "logdet": (linalg.logdet, lambda a: np.linalg.slogdet(a)[1]),
    "cho_solve": (lambda a: linalg.cho_solve(linalg.cholesky(a), a @ a), lambda a: a),
    "eigh": (lambda a: linalg.eigh(a)[0], np.linalg.eigvalsh),
    "sqrtm": (linalg.sqrtm, scipy.linalg.sqrtm),
    "funm": (lambda a: linalg.funm(a, jnp.exp), scipy.linalg.expm),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_bad_matrix_marks_only_itself(name):
    ours, reference = PAIRS[name]
    result = np.asarray(ours(np.concatenate([GOOD, np.full((1, 3, 3), np.nan, "f4")])))
    np.testing.assert_allclose(result[:2], [reference(a) for a in GOOD.astype(float)], atol=2e-5)
    assert np.isnan(result[2]).all()


def test_only_a_traced_call_or_a_large_batch_is_unrolled():
    defaults, many = [], sizes.LEAST_EAGER_BATCH

    def record(_, fitting):
        matrix = jax.ShapeDtypeStruct((2, 2), "f4")
        defaults.append(next(row.name for row in fitting if row.default(matrix)))

    with dispatch.choosing(record):
        linalg.cholesky(easy_batch(many - 1, n=2))
        linalg.cholesky(easy_batch(many, n=2))
        jax.eval_shape(linalg.cholesky, easy_batch(many - 1, n=2))
    assert [name == "library" for name in defaults] == [True, False, False]


def test_an_eager_eigh_keeps_small_eigenvalues():
    """LAPACK loses the digits of a few of these."""
    scales = 10 ** np.random.default_rng(0).uniform(-3, 3, (1000, 4, 1))
    a = np.float32(scales * easy_batch(1000, n=4) * scales.swapaxes(1, 2))
    smallest = 1 / np.linalg.eigvalsh(np.linalg.inv(a.astype(float)))[:, -1]
    np.testing.assert_allclose(linalg.eigh(a)[0][:, 0], smallest, rtol=1e-4)


@pytest.mark.parametrize("bad", [[[1, 2], [2, 1]], [[2, 3], [1, 2]]])
def test_a_bad_determinant_has_a_nan_gradient_only_if_it_is_used(bad):
    gradients = jax.jit(jax.jacrev(linalg.det))(np.float32([[[2, 0], [0, 3]], bad]))
    np.testing.assert_allclose(gradients[0], [[[3, 0], [0, 2]], np.zeros((2, 2))], atol=1e-5)
    assert np.isnan(gradients[1, 1]).all()


def test_the_gradient_of_a_determinant_that_leaves_float32():
    """The last one's square root overflows too, and the loss uses it or leaves it out."""
    a = np.array([1e13, 1e15, 1e-18, 1, 1e30, 1e30])[:, None, None] * GOOD[0]
    weights = np.float32([1, -2, 3, 1, 1, 0])
    (gradients,) = jax.jit(lambda a: jax.vjp(linalg.det, a)[1](weights))(np.float32(a))
    cofactors = np.linalg.det(a)[:, None, None] * np.linalg.inv(a)
    np.testing.assert_allclose(gradients[:4], (weights[:, None, None] * cofactors)[:4], 1e-4)
    assert np.isnan(gradients[4]).all()
    assert not gradients[5].any()
