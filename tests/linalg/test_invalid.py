"""An invalid matrix has a NaN derivative if the loss uses its result, and otherwise a zero one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import linalg
from tests.linalg.matrices import easy_batch
from tests.support import assert_equal, nan, quick_jit

pytestmark = pytest.mark.unoptimized

ONES = np.ones(2, "f4")
FUNCTIONS = {
    "cholesky": linalg.cholesky,
    "logdet": linalg.logdet,
    "det": linalg.det,
    "cho_solve": lambda a: linalg.cho_solve(linalg.cholesky(a), ONES),
    "solve_triangular": lambda a: linalg.solve_triangular(linalg.cholesky(a), ONES, transpose=True),
    "right side": lambda a: linalg.solve_triangular(np.tri(2)[None], linalg.cholesky(a)),
    "sqrtm": linalg.sqrtm,
    "funm": lambda a: linalg.funm(a, jnp.log),
    "eigenvalues of sqrtm": lambda a: linalg.eigh(linalg.sqrtm(a))[0],
    "eigenvectors of funm": lambda a: linalg.eigh(linalg.funm(a, jnp.log))[1],
    "logdet of sqrtm": lambda a: linalg.logdet(linalg.sqrtm(a)),
}
# Valid, indefinite, and NaN.
A = np.float32([easy_batch(n=2), [[1, 2], [2, 1]], np.full((2, 2), nan)])


def first_entries(name, a):
    return FUNCTIONS[name](a).reshape(len(a), -1)[:, 0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient(name):
    def loss(a, kept):
        return jnp.where(kept, first_entries(name, a), 0).sum()

    gradient = quick_jit(jax.grad(loss))
    used, left_out = (gradient(A, np.array([True, x, x])) for x in (True, False))
    assert_equal(np.isnan(used).mean((1, 2)), [0, 1, 1])
    assert_equal(left_out, [used[0], 0 * A[0], 0 * A[0]])
    assert used[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_mode_and_second_derivatives(name):
    def loss(a):
        return (first_entries(name, a) ** 3)[0]

    @quick_jit
    def derivatives(a):
        tangent = jax.jvp(ps.forward_mode(lambda a: first_entries(name, a)), [a], [a * 0 + 1])[1]
        return tangent, jax.hessian(loss)(a), jax.jacrev(jax.grad(loss))(a)

    tangent, *hessians = derivatives(np.nan_to_num(A[:2]))
    assert_equal(np.isnan(tangent), [False, True])
    for hessian in hessians:
        assert np.isfinite(hessian).all()
        assert hessian[0].any()
        assert not hessian[1].any()


def test_a_singular_system_that_the_loss_uses():
    lower = np.float32([[[1, 0], [1, 0]], [[1, 0], [1, 1]]])
    loss = lambda lower, b: linalg.cho_solve(lower, b)[:, 0].sum()  # noqa: E731
    to_lower, to_b = quick_jit(jax.grad(loss, (0, 1)))(lower, np.ones((2, 2), "f4"))
    assert_equal(np.isnan(to_lower), [np.tri(2), np.zeros((2, 2))])
    assert_equal(np.isnan(to_b), [[1, 1], [0, 0]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_a_chain_in_other_dtypes(dtype):
    def loss(a):
        return linalg.cho_solve(linalg.cholesky(a), ONES.astype(dtype)).sum()

    with jax.enable_x64():
        assert jnp.isnan(quick_jit(jax.grad(loss))(A[1].astype(dtype))).all()
