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
    inf,
    nan,
    normals,
    raises,
)


@jax.jit
def probs_and_gradient(logits, weights):
    probs, pull_back = jax.vjp(ps.categorical.probs, logits)
    return ps.categorical.probs(logits), probs, *pull_back(weights)


@pytest.mark.parametrize(
    ("classes", "dtype"), [(3, jnp.float32), (5, jnp.bfloat16), (70, jnp.float32)]
)
def test_probs_with_masks_and_invalid_rows(classes, dtype):
    logits, weights = 4 * normals(2, 8, classes)
    logits[0] += 1e6
    logits[1, 0] = weights[1, 0] = logits[2] = -inf
    logits[3:5, 1], logits[5, 1], weights[4] = nan, inf, 0
    logits, valid = logits.astype(dtype), [0, 1, 6, 7]
    *found, slopes = map(as_float64, probs_and_gradient(logits, weights))
    expected, finite = special.softmax(as_float64(logits[valid]), -1), weights[valid].clip(-99)
    for probs in found:
        np.testing.assert_allclose(probs[valid], expected, 3e-6)
        assert_equal(probs[2:6], np.repeat([[0], [nan], [nan], [nan]], classes, 1))
    right = expected * (finite - (expected * finite).sum(-1, keepdims=True))
    assert_close(slopes[valid], right, 30 * 1e-7 + float(jnp.finfo(dtype).eps))
    assert_equal(slopes[2:6], np.repeat([[0], [nan], [0], [nan]], classes, 1))


def test_probs_has_second_derivatives_and_names_a_nan():
    assert_derivatives(ps.categorical.probs, normals(2, 3))
    with raises(ps.CheckError, "categorical.probs: logits hold NaN, in row 1"):
        ps.checked(ps.categorical.probs)([[0, 0], [0, nan]])


def test_a_masked_classes_infinite_cotangent_stays_out_of_a_second_derivative():
    logits, q = jnp.array([0, -jnp.inf, 1]), jnp.array([1, -jnp.inf, -3])

    def value(x):
        return (ps.categorical.probs(x) * q).sum(where=q > -jnp.inf)

    p = special.expit(-1)
    curvature = 4 * p * (1 - p) * (1 - 2 * p)
    assert_close(jax.jit(jax.jacrev(jax.grad(value)))(logits)[0], [curvature, 0, -curvature], 1e-5)
