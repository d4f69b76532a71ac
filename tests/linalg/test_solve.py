import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import linalg
from policysample._kernels.solve import solve
from tests.linalg.matrices import around, assert_stable, easy_batch, hard_batch, last_tuned, norm
from tests.support import as_float64, assert_close, assert_derivatives, inf, nan, normals, raises

both_paths = pytest.mark.parametrize("n", [3, last_tuned(solve, 1) + 1])


def solutions(lower, b):
    return [
        linalg.solve_triangular(lower, b),
        linalg.solve_triangular(lower, b, transpose=True),
        linalg.cho_solve(lower, b),
    ]


def systems(lower):
    lower = np.tril(as_float64(lower))
    return [lower, lower.mT, lower @ lower.mT]


def easy_factors(*batch, n):
    return np.linalg.cholesky(easy_batch(*batch, n=n))


@around(solve, 2)
def test_backward_error_for_matrices(n, dtype):
    assert_solves(n, 2, dtype)


@around(solve, 1)
@pytest.mark.slow
def test_backward_error_for_vectors(n, dtype):
    assert_solves(n, 1, dtype)


def assert_solves(n, columns, dtype):
    lower = np.linalg.cholesky(as_float64(hard_batch(n, dtype))).astype(dtype)
    b = normals(len(lower), n, columns, dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        result = jax.jit(solutions)(np.where(np.tri(n, dtype=bool), lower, nan), b)
    for a, x in zip(systems(lower), result, strict=True):
        assert x.dtype == dtype
        assert_stable(a @ as_float64(x) - b, norm(a) * norm(x), dtype)


@pytest.mark.parametrize(
    ("batch", "shape", "are_vectors"),
    [
        ((), (3,), True),
        ((3,), (3, 3), True),
        ((4, 2), (3,), True),
        ((1, 2), (4, 1, 3), True),
        ((), (3, 3), False),
        ((2, 1), (5, 1, 4, 3, 2), False),
        ((0,), (0, 3), True),
    ],
)
def test_batches_broadcast(batch, shape, are_vectors):
    lower, b = easy_factors(*batch, n=3), normals(*shape)
    for a, x in zip(systems(lower), jax.jit(solutions)(lower, b), strict=True):
        expected = (
            np.linalg.solve(a, b[..., None])[..., 0] if are_vectors else np.linalg.solve(a, b)
        )
        assert_close(x, expected)


def test_a_shared_matrix_is_not_copied():
    lower, b = jnp.eye(64)[None], jnp.ones((4096, 64))
    gradients = jax.jit(jax.grad(lambda *system: linalg.cho_solve(*system).sum(), (0, 1)))
    assert gradients.lower(lower, b).compile().memory_analysis().temp_size_in_bytes < 10 * b.nbytes


@both_paths
@pytest.mark.slow
def test_derivatives(n):
    assert_derivatives(lambda system: solutions(*system), (easy_factors(1, n=n), normals(2, n)))


def test_forward_mode_needs_no_help():
    lower, b = easy_factors(n=3), normals(3)
    assert_close(jax.jit(jax.jacfwd(linalg.solve_triangular, 1))(lower, b), np.linalg.inv(lower))


@both_paths
def test_bad_systems_spoil_nothing_else(n):
    lower, b = easy_factors(4, 1, n=n), normals(1, 2, n)
    lower[1, 0, 1, 1], lower[2, 0, 2, 0], lower[3, 0, 0, 0], b[0, 1, 0] = 0, nan, inf, nan

    def loss(lower, b):
        x = linalg.cho_solve(lower, b)
        return (x**2)[0, 0].sum(), x

    gradients = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    (to_lower, to_b), x = gradients(lower, b)
    assert_close(np.isnan(x).mean(-1), [[0, 1], [1, 1], [1, 1], [1, 1]])
    alone, _ = gradients(lower[:1], b[:, :1])
    assert_close(to_lower, np.pad(alone[0], [(0, 3), (0, 0), (0, 0), (0, 0)]))
    assert_close(to_b, np.pad(alone[1], [(0, 0), (0, 1), (0, 0)]))


def test_checked_names_a_singular_system():
    with raises(ps.CheckError, "linalg.cho_solve: no finite solution", "at batch index 1"):
        ps.checked(linalg.cho_solve)([[[1]], [[0]]], [1])


@pytest.mark.parametrize(("batch", "shape"), [((), (4,)), ((), (5, 3)), ((2,), (4, 3)), ((), ())])
def test_bad_shapes(batch, shape):
    with raises(ValueError, "linalg.solve_triangular", f"got {shape}", "pass l[None]"):
        linalg.solve_triangular(np.ones((*batch, 3, 3)), np.ones(shape))
