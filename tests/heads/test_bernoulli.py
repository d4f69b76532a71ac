import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import policysample as ps
from tests.support import (
    as_float64,
    assert_close,
    assert_equal,
    gradient,
    inf,
    nan,
    normals,
    raises,
)

KEY = ps.random.stream(6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_draw_is_the_inverse_cdf(dtype):
    logits = (4 * normals(2000, 50)).astype(dtype)
    past = as_float64(ps.random.uniform(KEY, logits.shape)) - special.expit(-as_float64(logits))
    clear = np.abs(past) > 1e-6
    assert_equal(np.asarray(ps.bernoulli.sample(KEY, logits))[clear], (past > 0)[clear])


def test_infinite_logits_are_certain():
    logits = np.float32([-inf, inf, 1])
    assert_equal(np.unique(ps.bernoulli.sample(KEY, logits, shape=999)[:, :2], axis=0), [[0, 1]])
    assert_close(ps.bernoulli.log_prob(logits, [[0, 1, 0], [1, 1, 0]]), [-1.313261688, -inf])
    assert_close(ps.bernoulli.entropy(logits), 0.5822031089)
    assert_close(gradient(ps.bernoulli.entropy, logits), [0, 0, -0.1966119332])
    assert_close(gradient(ps.bernoulli.log_prob, logits, [1, 0, 0]), [0, 0, -0.7310585786])
    other = np.float32([-inf, inf, -1])
    assert_close(ps.bernoulli.kl(logits, other), 0.4621171573)
    to_p, to_q = gradient(ps.bernoulli.kl, logits, other, argnums=(0, 1))
    assert_close([to_p, to_q], [[0, 0, 0.3932238665], [0, 0, -0.4621171573]])


def test_kl_and_its_gradient_keep_their_digits_at_rare_values():
    p, q = (x.reshape(-1, 1) for x in np.meshgrid([-30, -8, -1, 0, 2, 40.0], [-31, -7, 0.5, 41]))
    logs = [special.log_expit(s * p) - special.log_expit(s * q) for s in (1, -1)]
    kl = special.expit(p) * logs[0] + special.expit(-p) * logs[1]
    to_q = special.expit(q) * special.expit(-p) - special.expit(p) * special.expit(-q)
    expected = kl[:, 0], special.expit(p) * special.expit(-p) * (p - q), to_q
    p, q = np.float32(p), np.float32(q)
    results = ps.bernoulli.kl(p, q), *gradient(ps.bernoulli.kl, p, q, argnums=(0, 1))
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, exact, 1e-5)


def test_support_is_exact():
    assert_close(ps.bernoulli.kl([[-200], [inf], [-inf]], [[-inf], [-inf], [50]]), [inf, inf, 50])


def test_large_and_16_bit_logits():
    logits = np.float16([6e4, -6e4])
    assert ps.bernoulli.entropy(logits) == 0
    assert ps.bernoulli.log_prob(logits, [0, 1]) == -120000
    assert_close(ps.bernoulli.log_prob([30.0], [True]) / -np.exp(-30), 1)


def test_derivatives_at_even_odds():
    for f, derivative in [
        (ps.bernoulli.entropy, 0),
        (lambda x: ps.bernoulli.log_prob(x, [1]), 0.5),
    ]:
        assert_close(gradient(f, [0.0]), [derivative])
        assert_close(jax.jit(jax.hessian(f))(np.zeros(1)), [[-0.25]])


def test_bad_values():
    assert_equal(ps.bernoulli.sample(KEY, [nan, inf]), [-1, 1])
    assert np.isnan(ps.bernoulli.log_prob([0], [[2], [-1], [0.5]])).all()
    assert np.isnan(ps.bernoulli.log_prob([0], np.array([2**32 + 1])))
    head = ps.bernoulli
    for score in (head.entropy, lambda x: head.log_prob(x, [1, 1]), lambda x: head.kl(x, [0, 0])):
        assert_equal(np.isnan(gradient(score, [nan, 1.0])), [True, False])
    with raises(ps.CheckError, "bernoulli.log_prob: an action is neither 0 nor 1, in row 1"):
        ps.checked(ps.bernoulli.log_prob)([0], [[1], [2]])
    with raises(ps.CheckError, "bernoulli.sample: logits hold NaN, in row 1"):
        ps.checked(ps.bernoulli.sample)(KEY, [[0], [nan]])
