import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from tests.support import as_float64, assert_close, assert_equal, inf, nan, normals, raises

X = 3 * normals(4, 9)
X[:, 0], X[1, 1] = -inf, nan
COUNTS = np.random.default_rng(0).integers(0, 3, (4, 9))
COUNTS[1, :2] = 2
PENALTIES = np.float32([[1.3, 0.5, 1, 2], [0.5, -1, 0, 0], [0.25, 2, 0, -0.1]])


def penalize(x, counts, penalties):
    repetition, presence, frequency = penalties
    return ps.logits.penalize(
        x, counts, repetition=repetition, presence=presence, frequency=frequency
    )


@jax.jit
def with_gradients(x, counts, penalties):
    """The result, and the gradients of the sum of its finite entries."""
    results, vjp = jax.vjp(lambda x, penalties: penalize(x, counts, penalties), x, penalties)
    return results, *vjp(jnp.isfinite(results).astype(results.dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_values_and_gradients_against_a_loop(dtype):
    x = X.astype(dtype)
    expected, to_x, to_penalties = as_float64(x), as_float64(np.isfinite(X)), np.zeros((3, 4))
    for row, k in np.argwhere((COUNTS > 0) & np.isfinite(X)):
        repetition, presence, frequency = as_float64(PENALTIES[:, row])
        power = -1 if expected[row, k] > 0 else 1
        to_x[row, k] = repetition**power
        scaled = expected[row, k] * repetition**power
        expected[row, k] = scaled - presence - frequency * COUNTS[row, k]
        to_penalties[:, row] += power * scaled / repetition, -1, -COUNTS[row, k]
    results = with_gradients(x, COUNTS, PENALTIES)
    assert results[0].dtype == jnp.float32
    assert_close(results[0], expected)
    assert_close(results[1], to_x, float(jnp.finfo(dtype).eps))
    assert_close(results[2], to_penalties)


@pytest.mark.parametrize(
    ("which", "value", "message"),
    [
        (0, 0, "repetition is not positive"),
        (0, inf, "a penalty is infinite or NaN"),
        (1, nan, "a penalty is infinite or NaN"),
        (2, -inf, "a penalty is infinite or NaN"),
        (None, -1, "a count is negative"),
    ],
)
def test_a_wrong_value_marks_its_row(which, value, message):
    counts, penalties = COUNTS.copy(), PENALTIES.copy()
    if which is None:
        counts[2, 5] = value
    else:
        penalties[which, 2] = value
    results, *gradients = with_gradients(X, counts, penalties)
    assert_equal(np.isnan(results).all(-1), [False, False, True, False])
    assert all(np.isfinite(x).all() for x in gradients)
    with raises(ps.CheckError, f"logits.penalize: {message}", "in row 2"):
        ps.checked(penalize)(X, counts, penalties)


def test_defaults_booleans_and_shapes():
    assert_equal(ps.logits.penalize(X, COUNTS), X)
    results = ps.logits.penalize([1, 1], [[True, False], [False, True]], frequency=[1, 2])
    assert_equal(results, [[0, 1], [1, -1]])
    assert jax.eval_shape(ps.logits.penalize, X[:0], COUNTS[:0]).shape == (0, 9)
    with raises(ValueError, "logits.penalize: x and counts must have the same last axis"):
        ps.logits.penalize(X, COUNTS[:, :1])
    with raises(ValueError, "presence must broadcast to shape (4,), got (4, 1)"):
        ps.logits.penalize(X, COUNTS, presence=np.ones((4, 1)))
