import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import policysample as ps
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    gradient,
    inf,
    nan,
    normals,
    raises,
)


@pytest.mark.parametrize(("shape", "axis"), [((3, 5), -1), ((21, 3), 0), ((2, 300, 3), 1)])
def test_log_softmax_agrees_with_scipy(shape, axis):
    x = 10 * normals(*shape)
    assert_close(ps.log_softmax(x, axis=axis), special.log_softmax(as_float64(x), axis))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_log_softmax_rounds_16_bits_once(dtype):
    x = normals(2, 5000, dtype=dtype)
    result = ps.log_softmax(x)
    assert result.dtype == gradient(ps.log_softmax, x).dtype == dtype
    exact = special.log_softmax(as_float64(x), -1)
    np.testing.assert_allclose(as_float64(result), exact, rtol=0.51 * float(jnp.finfo(dtype).eps))


def test_log_softmax_at_the_edges():
    third, half = -1.098612289, -np.log(2)
    rows = {
        (1e7, 1e7, 1e7): [third] * 3,
        (1e9, 1e9, 1e9): [third] * 3,
        (0, -inf, 0): [half, -inf, half],
        (0, -1e4, 0): [half, half - 1e4, half],
        (-inf, -inf, -inf): [-inf] * 3,
        (0, nan, 0): [nan] * 3,
        (0, inf, 0): [nan] * 3,
    }
    assert_close(ps.log_softmax(list(rows)), list(rows.values()))


def test_log_softmax_keeps_the_cotangent_of_a_result_that_overflows():
    x = jnp.array([1e32, jnp.finfo(jnp.float32).min])
    assert_equal(jax.jit(jax.grad(lambda x: ps.log_softmax(x)[1]))(x), [-1, 1])


def test_log_softmax_at_the_edges_of_long_rows():
    x = np.full((5, 40), -inf, np.float32)
    x[1, :2], x[2, :2], x[3, 7], x[4, 7] = 1e9, np.finfo(np.float32).min, nan, inf
    expected = np.full(x.shape, -inf)
    expected[1:3, :2], expected[3:] = -np.log(2), nan
    assert_close(ps.log_softmax(np.tile(x, (200, 1))), np.tile(expected, (200, 1)))


@pytest.mark.parametrize("classes", [3, 45])
def test_log_softmax_drops_the_cotangent_of_masked_entries(classes):
    x, cotangent = np.full((2, 2, classes), -inf, np.float32)
    x[0, :2], cotangent[0, :2] = 0, [1, 0]
    (result,) = jax.vjp(ps.log_softmax, x)[1](cotangent)
    expected = np.zeros_like(x)
    expected[0, :2] = 0.5, -0.5
    assert_close(result, expected)


@pytest.mark.parametrize("junk", [nan, inf])
def test_a_bad_row_makes_the_gradient_nan_only_if_the_loss_uses_it(junk):
    x = np.array([[0, 0], [junk, 0]], np.float32)
    left_out = gradient(lambda x: jnp.exp(ps.log_softmax(x))[0, 0], x)
    assert_close(left_out, [[0.25, -0.25], [0, 0]])
    assert_close(gradient(lambda x: ps.log_softmax(x)[:, 0], x), [[0.5, -0.5], [nan, nan]])


def test_second_derivatives_survive_a_zero_cotangent():
    def loss(x):
        return ((ps.log_softmax(x) - jnp.log(0.5)) ** 2).sum()

    assert_close(jax.jit(jax.hessian(loss))(jnp.zeros(2)), [[1, -1], [-1, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("classes", [4, 23])
def test_derivatives(classes):
    legal = np.arange(3 * classes).reshape(classes, 3) % 5 > 0

    def f(x):
        logs = jnp.where(legal, ps.log_softmax(jnp.where(legal, x, -inf), axis=0), 0)
        return logs, ps.gather(x, [1, 0, 3], axis=0), ps.max(x)

    assert_derivatives(f, normals(classes, 3))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_agrees_with_numpy(axis):
    x = normals(3, 4, 5)
    index = normals(3, 4, 5, seed=1).argmax(axis, keepdims=True)
    found = ps.gather(x, index.squeeze(axis), axis=axis)
    assert_equal(found, np.take_along_axis(x, index, axis).squeeze(axis))


@pytest.mark.parametrize("index", [3, -1, np.int64(2**32 + 1), np.uint32(2**32 - 1), np.int8(-3)])
def test_gather_out_of_range_is_nan_with_zero_gradient(index):
    assert np.isnan(ps.gather([10, 20, 30], index))
    assert_equal(gradient(lambda x: ps.gather(x, index), [10.0, 20.0, 30.0]), [0, 0, 0])


def test_gather_ignores_the_other_entries():
    assert_equal(gradient(lambda x: ps.gather(x, 1) ** 2, [nan, 2.0, -inf]), [0, 4, 0])


def test_gather_holds_no_one_hot_array():
    x, index = jnp.zeros((64, 4096)), jnp.zeros(64, int)
    program = jax.jit(jax.value_and_grad(lambda x, i: ps.gather(x, i).sum())).lower(x, index)
    assert program.compile().memory_analysis().temp_size_in_bytes < x.size / 10


@pytest.mark.parametrize(("gap", "dtype"), [(1, "float32"), (14, "bfloat16"), (150, "float32")])
def test_argmax_and_max_with_ties_and_nan(gap, dtype):
    x = np.full((6, 2 * gap + 1), -inf, jnp.dtype(dtype))
    x[:5, ::gap] = [[1, nan, 3], [1, 2, 2], [nan, nan, nan], [-inf, nan, -inf], [nan, inf, inf]]
    first = gap * np.array([2, 1, 0, 0, 1, 0])
    assert_equal(ps.argmax(x), first)
    assert_equal(ps.argmax(x.T, axis=0), first)
    assert_equal(ps.max(x).astype("float32"), [3, 2, nan, -inf, inf, -inf])
    assert_equal(gradient(ps.max, x).astype("float32"), np.eye(x.shape[1])[first])


def test_argmax_keeps_large_integers_apart():
    assert ps.argmax([2**30, 2**30 + 1]) == 1


def test_empty_batches():
    x, index = np.zeros((0, 3), np.float32), np.zeros(0, int)
    assert ps.log_softmax(x).shape == gradient(lambda x: ps.gather(x, index), x).shape == (0, 3)
    assert ps.argmax(x).shape == ps.max(x).shape == (0,)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ps.log_softmax(1.0), ValueError, "log_softmax: x must have a class axis -1"),
        (lambda: ps.log_softmax([[]]), ValueError, "at least one class, got shape (1, 0)"),
        (lambda: ps.log_softmax([1j]), TypeError, "real numbers, got dtype complex64"),
        (lambda: ps.log_softmax([[1], [1, 2]]), TypeError, "rectangular"),
        (lambda: ps.argmax([1, 2], axis=1), ValueError, "argmax: x must have a class axis 1"),
        (lambda: ps.gather([[1, 2]], [[0]]), ValueError, "index must have shape (1,)"),
        (lambda: ps.gather([1, 2], 0.0), TypeError, "index must hold integers"),
    ],
)
def test_bad_arguments(call, error, message):
    with raises(error, message):
        call()
