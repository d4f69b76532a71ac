"""Matrices `D @ A @ D` with `D` over six decades, as covariances of features in mixed units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from policysample import linalg
from policysample._kernels.eigh import cpu, eigh
from tests.linalg.matrices import graded_batch, graded_eigh
from tests.support import as_float64, assert_close, normals, quick_jit


@pytest.mark.parametrize("call", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_small_block_beside_a_large_one(call, monkeypatch):
    monkeypatch.undo()  # So that an eager call goes to the library.
    a = np.float32([[1e4, 0, 0], [0, 1e-4, 9e-5], [0, 9e-5, 1e-4]])
    np.testing.assert_allclose(call(linalg.eigh)(a)[0], [1e-5, 1.9e-4, 1e4], 1e-5)
    assert_close(call(lambda a: linalg.trace(linalg.funm(a, jnp.log)))(a), np.log(1.9e-5))


def test_jacobi_over_most_of_the_range_of_float32():
    a, _ = graded_batch(50, 4, decades=24)
    np.testing.assert_allclose(quick_jit(cpu.eigh)(a)[0], graded_eigh(a)[0], 1e-5)


def divided_differences(f, derivative, values):
    gaps = values[:, :, None] - values[:, None]
    rises = f(values)[:, :, None] - f(values)[:, None]
    return np.where(gaps == 0, derivative(values)[:, None], rises / np.where(gaps == 0, 1, gaps))


SLOW = [*((n, 40) for n in (2, *range(4, 17))), (12, 30), (24, 30)]


@pytest.mark.parametrize(
    ("n", "count"), [(3, 40), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_values_and_gradients_keep_their_digits(n, count):
    """On a CPU, 40 matrices take Jacobi at every size that it has, and 30 take LAPACK."""
    a, scales = graded_batch(count, n)
    weights = normals(count, n, n)
    values, vectors = graded_eigh(a)
    # Each entry of a gradient is judged in its own units, as the change that it predicts when that
    # entry of `A` changes by 1.
    units = scales[:, :, None] * scales[:, None]

    @quick_jit
    def ours(a):
        def gradient(f):
            return jax.grad(lambda a: (weights * f(a)).sum())(a)

        matrices = (
            lambda a: linalg.eigh(a)[1],
            lambda a: linalg.funm(a, jnp.log),
            lambda a: linalg.sqrtm(a) / np.sqrt(units, dtype="f4"),
        )
        logdet_gradient = jax.grad(lambda a: jnp.log(linalg.eigh(a)[0]).sum())(a)
        return linalg.eigh(a)[0], logdet_gradient, [(f(a), gradient(f)) for f in matrices]

    def matrix_function(f, derivative, scale):
        inner = (
            vectors.mT @ (weights / scale) @ vectors * divided_differences(f, derivative, values)
        )
        return vectors * f(values)[:, None] @ vectors.mT / scale, vectors @ inner @ vectors.mT

    gaps = values[:, None] - values[:, :, None] + np.diag(np.full(n, np.inf))
    vectors_gradient = vectors @ (vectors.mT @ weights / gaps) @ vectors.mT
    expected = [
        (vectors, vectors_gradient),
        matrix_function(np.log, np.reciprocal, 1),
        matrix_function(np.sqrt, lambda w: 0.5 / np.sqrt(w), np.sqrt(units)),
    ]
    our_values, logdet_gradient, results = jax.tree.map(as_float64, ours(a))
    tolerance = 2e-5 if count == 40 and eigh.table[0].default(a) else 2e-3
    np.testing.assert_allclose(our_values, values, tolerance)
    assert_close(logdet_gradient * units, np.linalg.inv(a / units), 10 * tolerance)
    for (value, gradient), (right, unsymmetric) in zip(results, expected, strict=True):
        right_gradient = (unsymmetric + unsymmetric.mT) / 2
        assert_close(value, right, 10 * tolerance)
        size = np.abs(right_gradient * units).max((1, 2), keepdims=True)
        assert_close(gradient * units / size, right_gradient * units / size, 50 * tolerance)
