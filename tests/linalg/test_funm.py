import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import policysample as ps
from policysample import linalg
from tests.linalg.matrices import symmetric, with_spectrum
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    gradient,
    nan,
    quick_jit,
    raises,
)

GAPS = [0, *np.geomspace(1e-8, 1, 33)]
SPECTRA = [[1, 1 + gap, 3] for gap in GAPS] + [[-1, 1, 1], [-2, 0, 0], [0, 0, 0]]
A, W = with_spectrum(SPECTRA).astype("f4"), symmetric(len(SPECTRA), 3, 3).astype("f4")


@pytest.mark.slow
def test_the_square_at_any_gap():
    assert_close(gradient(lambda a: W * linalg.funm(a, jnp.square), A), W @ A + A @ W, 1e-5)


@pytest.mark.parametrize("axis", [0, pytest.param(None, marks=pytest.mark.slow)])
def test_the_gradient_of_a_mapped_call(axis):
    """Each call has its own factor in `f`, and its own matrix or the same."""
    factors, a, w = np.float32([1, 2, 3]), A[:3] if axis == 0 else A[0], W[:3]
    mapped = jax.vmap(lambda a, t: linalg.funm(a, lambda x: t * x * x), (axis, 0))
    to_a, to_factors = quick_jit(jax.grad(lambda *x: (w * mapped(*x)).sum(), (0, 1)))(a, factors)
    expected = factors[:, None, None] * (w @ a + a @ w)
    assert_close(to_a, expected if axis == 0 else expected.sum(0), 1e-5)
    assert_close(to_factors, (w * (a @ a)).sum((1, 2)), 1e-5)


@pytest.mark.slow
def test_the_exponential_at_any_gap():
    result = jax.jit(lambda a, w: jax.jvp(lambda a: linalg.funm(a, jnp.exp), [a], [w]))(A, W)
    expected = [scipy.linalg.expm_frechet(*pair) for pair in zip(as_float64(A), W, strict=True)]
    assert_close(np.stack(result, 1), expected, 2e-5)


@pytest.mark.slow
def test_a_function_that_cancels_inside():
    a = np.float32([np.diag(w) for w in ([1e-3, 1.00001e-3, 1], [0, 1e-8, 1])])
    gradients = gradient(lambda a: 2 * linalg.funm(a, lambda w: jnp.log(1 + w))[:, 0, 1], a)
    assert_close(gradients[:, 0, 1], [1 / 1.001, 1])


@pytest.mark.slow
def test_no_nan_reaches_what_f_closes_over():
    a = np.float32([np.diag([0, 1, 4]), np.diag([-1, 1, 4])])
    assert_close(gradient(lambda p: linalg.funm(a, lambda w: p * jnp.sqrt(w))[0], 0.5), 3)


@pytest.mark.slow
def test_a_kink_between_two_eigenvalues():
    gradients = gradient(lambda a: linalg.funm(a, lambda w: w.clip(0, 1)), np.diag([-5.0, 3, 3]))
    assert_close(gradients, np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0]]) / 8)


def test_a_bad_matrix_marks_nothing_else():
    a = with_spectrum([[1, 2, 3], [1, nan, 3], [-1, 2, 3]]).astype("f4")

    def loss(a):
        logs = linalg.funm(a, jnp.log)
        return linalg.trace(logs)[0], logs

    gradients, logs = jax.jit(jax.grad(loss, has_aux=True))(a)
    assert_equal(np.isnan(logs).mean((1, 2)), [0, 1, 1])
    assert_close(gradients, [np.linalg.inv(a[0]), 0 * a[0], 0 * a[0]])


@pytest.mark.slow
def test_second_derivatives_at_any_gap():
    def directional_derivative(a):
        return (W * jax.grad(lambda a: (W * linalg.funm(a, lambda w: w**4)).sum())(a)).sum()

    def expected(a):
        return (W * jax.grad(lambda a: (W * (a @ a @ a @ a)).sum())(a)).sum()

    with jax.default_matmul_precision("highest"):
        assert_close(gradient(directional_derivative, A) / 20, gradient(expected, A) / 20, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 9])
def test_derivatives_in_the_matrix_and_in_what_f_closes_over(n):
    a = with_spectrum([np.ones(n), 1 + np.arange(n) // 2])
    point, direction = (a, np.array(0.7)), (symmetric(2, n, n), np.array(0.3))
    assert_derivatives(lambda x: linalg.funm(x[0], lambda w: w ** x[1]), point, direction)


def test_errors():
    with raises(TypeError, "linalg.funm: f must be a function"):
        linalg.funm([[1]], "exp")
    with raises(ValueError, "linalg.funm: f must be real and elementwise"):
        linalg.funm([[1]], jnp.sum)
    with raises(ps.CheckError, "linalg.funm: f is not finite at an eigenvalue, at batch index 1"):
        ps.checked(jax.jit(lambda a: linalg.funm(a, jnp.log)))(np.float32([[[1]], [[-1]]]))
    third = jax.grad(jax.grad(jax.grad(lambda x: linalg.funm(x[None, None], jnp.exp).sum())))
    with raises(NotImplementedError, "linalg.funm: only its first and second derivatives"):
        jax.eval_shape(third, 1.0)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_second_derivative_at_any_scale(derivative):
    def loss(t, diagonal):
        return linalg.trace(linalg.funm((1 + t) * linalg.diag_embed(diagonal), jnp.log))

    diagonals = np.float32([[1e20, 1e20], [1e-20, 1e-20], [1e30, 2e30], [1e-20, 1e20], [1e12, 1]])
    second = quick_jit(jax.vmap(derivative(jax.grad(loss)), (None, 0)))(0.0, diagonals)
    assert_close(second, [-2] * 5, 1e-4)


def test_an_infinite_derivative_of_f_is_nan_where_it_is_used():
    def entry(a, i):
        return linalg.funm(a, lambda w: jnp.sqrt(jnp.maximum(w, 0)))[i, i]

    a = np.float32([np.diag([0, 4]), np.diag([0, 4]), np.diag([-1, 4])])
    gradients = quick_jit(jax.vmap(jax.grad(entry)))(a, np.array([0, 1, 0]))
    assert_close(gradients, [np.full((2, 2), nan), np.diag([0, 0.25]), np.zeros((2, 2))])
