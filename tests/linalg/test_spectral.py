import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import linalg
from policysample._kernels.eigh import cpu, eigh, library
from tests.linalg.matrices import (
    CONDITION,
    around,
    assert_stable,
    easy_batch,
    hard_batch,
    last_tuned,
    norm,
    symmetric,
    with_spectrum,
)
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    assert_trees_close,
    gradient,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)

both_paths = pytest.mark.parametrize("n", [3, max(4, last_tuned(eigh) + 1)])


def assert_decomposes(a, values, vectors, dtype):
    assert values.dtype == vectors.dtype == dtype
    a, values, vectors = map(as_float64, (a, values, vectors))
    assert (np.diff(values) >= 0).all()
    assert_stable(vectors * values[:, None] @ vectors.mT - a, norm(a), dtype)
    assert_stable(vectors.mT @ vectors - np.eye(a.shape[-1]), 1, dtype)
    sizes = np.abs(vectors)
    first_large = (sizes >= 0.9999 * sizes.max(1, keepdims=True)).argmax(1, keepdims=True)
    assert (np.take_along_axis(vectors, first_large, 1) > 0).all()


@around(eigh)
def test_backward_error(n, dtype):
    a = hard_batch(n, dtype)
    with jax.enable_x64(dtype == np.float64):
        decomposition, root = jax.jit(lambda a: (linalg.eigh(a), linalg.sqrtm(a)))(a)
    assert_decomposes(a, *decomposition, dtype)
    assert_stable(as_float64(root) @ as_float64(root) - a, norm(a), dtype)


@pytest.mark.parametrize("dtype", CONDITION)
@pytest.mark.parametrize("n", [2, 5, 8])
@pytest.mark.slow
def test_jacobi_converges_on_any_symmetric_matrix(n, dtype):
    indefinite = symmetric(500, n, n)
    special = [np.ones((n, n)), np.eye(n)[::-1], np.diag(-np.arange(1, n + 1)), 1 - np.eye(n)]
    scales = np.array([1e-30, 1e37])[:, None, None]
    a = np.concatenate([hard_batch(n, dtype), indefinite, special, scales * indefinite[:2]])
    with jax.enable_x64(dtype == np.float64):
        assert_decomposes(a.astype(dtype), *jax.jit(cpu.eigh)(a.astype(dtype)), dtype)


def test_both_paths_give_the_same_order_and_signs():
    # Every eigenvector of the last matrix has two largest entries.
    a = np.array([*easy_batch(200, n=4), 2 * np.eye(4) + np.eye(4, k=1) + np.eye(4, k=-1)], "f4")
    assert_trees_close(jax.jit(cpu.eigh)(a), jax.jit(library.eigh)(a), 2e-5)


def test_a_matrix_ignores_the_batch_around_it():
    a = np.stack([np.diag([3, 1, 2]) + 1e-3, symmetric(3, 3)]).astype("f4")
    mapped = jax.vmap(jax.vmap(linalg.eigh))(a[:, None])
    assert_trees_close([x[0, 0] for x in mapped], linalg.eigh(a[0]))
    for x, y in zip(linalg.eigh(a), linalg.eigh(a[[0, 0]]), strict=True):
        assert_equal(x[0], y[0])


def test_the_input_is_symmetrised():
    assert_close(linalg.eigh([[2, 2], [0, 2]])[0], [1, 3])
    assert_close(linalg.sqrtm([[5, 8], [0, 5]]), [[2, 1], [1, 2]])


def test_repeated_eigenvalues():
    assert_close(gradient(linalg.sqrtm, 4 * jnp.eye(2)), np.full((2, 2), 0.25))

    def top_product(a):
        top = linalg.eigh(a)[1][:, -1]
        return top[0] * top[2]

    expected = [[0, 0, 0.1], [0, 0, 0], [0.1, 0, 0]]
    assert_close(gradient(top_product, np.diag([2.0, 2.0, 7.0])), expected)


def logarithm(a):
    values, vectors = linalg.eigh(a)
    return jnp.matmul(vectors * jnp.log(values)[..., None, :], vectors.mT)[..., 0, 1].sum()


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_matrix_function_through_a_repeated_eigenvalue_is_marked(derivative):
    a, gradients = np.float32([np.diag([1, 2]), np.diag([2, 2])]), quick_jit(derivative(logarithm))
    assert_close(gradients(a)[0], np.log(2) / 2 * (1 - np.eye(2)))
    assert np.isnan(gradients(a)[1, 0, 1])
    with raises(ps.CheckError, "linalg.eigh: ", "use linalg.funm, at batch index 1"):
        ps.checked(gradients)(a)


def test_losses_that_are_right_at_a_repeated_eigenvalue_are_not_marked():
    def losses(a):
        def top(a):
            values, vectors = linalg.eigh(a)
            return values[2] * vectors[0, 2] * vectors[2, 2]

        def projector(a):
            return (linalg.eigh(a)[1][::2, :2].prod(0)).sum()

        return [jax.grad(f)(a) for f in (lambda a: linalg.eigh(a)[0].prod(), projector, top)]

    corners = np.eye(3)[::-1] * [[1], [0], [1]]
    result = ps.checked(quick_jit(losses))(np.diag(np.float32([2, 2, 7])))
    assert_trees_close(result, [np.diag([14, 14, 4]), -0.1 * corners, 0.7 * corners])


def test_a_second_derivative_at_a_repeated_eigenvalue_is_marked():
    hessian = quick_jit(jax.hessian(lambda a: jnp.log(linalg.eigh(a)[0]).sum()))
    assert_close(hessian(np.diag(np.float32([1, 2])))[0, 1, 0, 1], -0.25)
    assert np.isnan(hessian(np.diag(np.float32([2, 2])))[0, 1, 0, 1])


@both_paths
@pytest.mark.slow
def test_the_projector_onto_a_repeated_eigenvalue_has_the_right_gradient(n):
    a = with_spectrum([[2] * (n - 1) + [3]] * 200).astype("f4")
    weights = normals(1, n, n)

    def through(columns):
        def loss(a):
            vectors = linalg.eigh(a)[1][..., columns]
            return weights * jnp.matmul(vectors, vectors.mT, precision="highest")

        return gradient(loss, a)

    assert_close(through(slice(0, -1)), -through(slice(-1, None)), 1e-4)


@pytest.mark.parametrize("scale", [1e8, 1e-10])
def test_scale(scale):
    gradients = gradient(lambda a: linalg.eigh(a)[1][:, -1].prod(), scale * np.diag([1.0, 3.0]))
    assert_close(scale * gradients, [[0, 0.25], [0.25, 0]])


@both_paths
@pytest.mark.slow
def test_derivatives(n):
    assert_derivatives(linalg.eigh, easy_batch(2, n=n), symmetric(2, n, n))
    repeated = with_spectrum([np.ones(n), 1 + np.arange(n) // 2])
    assert_derivatives(linalg.sqrtm, repeated, symmetric(2, n, n))


@both_paths
def test_a_bad_matrix_marks_nothing_else(n):
    a = easy_batch(4, n=n)
    a[1, 0, 1], a[2, 0, 0], a[3] = nan, inf, -a[3]

    def loss(a):
        results = *linalg.eigh(a), linalg.sqrtm(a)
        return sum((x**3)[0].sum() for x in results), results

    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(a)
    nan_shares = [np.isnan(x).reshape(4, -1).mean(1) for x in results]
    assert_equal(nan_shares, [[0, 1, 1, 0], [0, 1, 1, 0], [0, 1, 1, 1]])
    assert np.isfinite(gradients).all()
    assert gradients[0].any()
    assert not gradients[1:].any()


def test_a_singular_matrix_has_a_root():
    a = np.concatenate([with_spectrum([[0, 0, 1]] * 99), np.zeros((1, 3, 3))]).astype("f4")
    assert_close(linalg.sqrtm(a), a, 1e-3)
    assert np.isfinite(gradient(linalg.sqrtm, a)).all()


def test_checked_names_the_bad_matrix():
    with raises(ps.CheckError, "linalg.eigh: the matrix holds NaN or inf, at batch index 1"):
        ps.checked(linalg.eigh)([[[1]], [[nan]]])
    with raises(ps.CheckError, "linalg.sqrtm", "semi-definite, at batch index 1"):
        ps.checked(linalg.sqrtm)([[[1]], [[-1]]])


@both_paths
def test_the_gradient_at_a_singular_matrix(n):
    x = normals(100, n) * np.float32(10) ** np.random.default_rng(0).integers(-1, 2, (100, n))
    x[0], x[1:20, 1] = [7, 7, 3] + [0] * (n - 3), 0
    x = x.astype("f4")
    gradients = gradient(lambda x: linalg.trace(linalg.sqrtm(x[..., None] * x[:, None])), x)
    assert_close(gradients, x / np.linalg.norm(as_float64(x), axis=1, keepdims=True), 1e-4)


def test_an_exact_small_eigenvalue_is_not_taken_for_zero():
    gradients = gradient(lambda a: linalg.trace(linalg.sqrtm(a)), np.diag(np.float32([1e-8, 1, 4])))
    assert_close(gradients, np.diag([5000, 0.5, 0.25]))


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_an_eigenvectors_derivative_is_right_beside_a_large_eigenvalue_and_nan_at_a_tie(derivative):
    a = np.float32([np.diag([1, 2, 7e5]), np.diag([1e-20, 2e-20, 1e10]), np.diag([1, 1, 7e5])])
    entry_derivative = quick_jit(jax.vmap(derivative(lambda a: linalg.eigh(a)[1][1, 0])))
    assert_close(entry_derivative(a)[:, 0, 1] * np.float32([1, 1e-20, 1]), [-0.5, -0.5, nan])
    with raises(ps.CheckError, "linalg.eigh: ", "repeated eigenvalue"):
        ps.checked(entry_derivative)(a)


def test_a_large_change_elsewhere_does_not_hide_the_splitting_of_a_tie():
    a, direction = np.diag(np.float32([1, 1, 1e8])), np.float32([[0, 1, 0], [1, 0, 0], [0, 0, 1e8]])
    _, (_, vectors_dot) = quick_jit(lambda a: jax.jvp(linalg.eigh, [a], [direction]))(a)
    assert np.isnan(vectors_dot[:, :2]).all()


def test_the_root_of_a_tiny_eigenvalue_has_its_derivative():
    a = np.float32([np.diag([1, 1e-13]), np.diag([1e15, 1e-15])])
    to_corner = gradient(lambda a: linalg.sqrtm(a)[:, 1, 1], a)[:, 1, 1]
    assert_close(to_corner * 2 * np.sqrt(a[:, 1, 1]), [1, 1])


def test_second_derivatives_at_any_scale():
    def losses(t, scale):
        a = scale * (np.float32([[1, 0], [0, 3]]) + t * np.float32([[1, 1], [1, 0]]))
        root, lower = jnp.sqrt(scale), linalg.cholesky(a)
        solution = linalg.cho_solve(lower, scale * jnp.ones(2))
        matrices = linalg.eigh(a)[1], linalg.sqrtm(a) / root, lower / root
        return jnp.stack([*(x[1, 0] for x in matrices), solution[0], linalg.logdet(a)])

    second = quick_jit(jax.vmap(jax.jacrev(jax.jacrev(losses)), (None, 0)))
    usual, *extreme = second(0.0, np.float32([1, 1e-25, 1e25]))
    assert (np.abs(usual) > 0.1).all()
    assert_close(extreme, [usual, usual], 1e-5)
