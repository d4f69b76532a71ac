import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from policysample import linalg
from tests.support import assert_equal, gradient, inf, nan, raises

OF_ONE_MATRIX = ["cholesky", "try_cholesky", "logdet", "det", "eigh", "sqrtm", "diag", "trace"]


def test_diagonals_agree_with_numpy():
    a = np.arange(2 * 3 * 4 * 4).reshape(2, 3, 4, 4)
    entries = np.diagonal(a, axis1=-2, axis2=-1)
    assert_equal(linalg.diag(a), entries)
    assert_equal(linalg.trace(a), entries.sum(-1))
    assert_equal(linalg.diag_embed(entries), a * np.eye(4, dtype=int))
    assert_equal(jax.vjp(linalg.diag_embed, np.float32(entries))[1](np.float32(a))[0], entries)
    assert_equal(linalg.eye(4), np.eye(4))


def test_junk_off_the_diagonal_goes_nowhere():
    a = [[1, nan], [inf, 2]]
    assert linalg.trace(a) == 3
    assert_equal(gradient(linalg.trace, a), np.eye(2))
    assert_equal(gradient(linalg.diag_embed, [nan, inf]), [1, 1])


def test_a_16_bit_trace_is_summed_in_float32():
    assert linalg.trace(jnp.eye(257, dtype=jnp.bfloat16)) == 257


@pytest.mark.parametrize("name", OF_ONE_MATRIX)
def test_shapes(name):
    function = getattr(linalg, name)
    for shape in [(0, 3, 3), (2, 0, 0)]:
        assert all(len(x) == shape[0] for x in jax.tree.leaves(function(np.zeros(shape))))
    for shape in [(3,), (2, 3)]:
        with raises(ValueError, f"linalg.{name}: a must have shape [..., n, n], got {shape}"):
            function(np.zeros(shape))
    with raises(TypeError, "real numbers"):
        function([[1j]])


@pytest.mark.parametrize("name", ["cholesky", "eigh", "sqrtm", "cho_solve"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_matrices_keep_their_dtype_with_x64_on(name, dtype):
    a = jnp.eye(3, dtype=dtype)
    function = (
        functools.partial(linalg.cho_solve, a) if name == "cho_solve" else getattr(linalg, name)
    )
    with jax.enable_x64():
        results, vjp = jax.eval_shape(lambda a: jax.vjp(function, a), a)
        gradients = jax.eval_shape(lambda f, cotangent: f(cotangent), vjp, results)
    assert {x.dtype for x in jax.tree.leaves((results, gradients))} == {jnp.dtype(dtype)}


@pytest.mark.parametrize("n", [4, 13])
def test_a_symbolic_batch(n):
    def loss(a):
        x = linalg.cho_solve(linalg.cholesky(a), a)
        return x.sum() + linalg.logdet(a).sum() + linalg.sqrtm(a).sum()

    shape = jax.export.symbolic_shape(f"b, {n}, {n}")
    assert jax.eval_shape(jax.grad(loss), jax.ShapeDtypeStruct(shape, "f4")).shape == shape
