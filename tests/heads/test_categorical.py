import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample import categorical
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

KEY = ps.random.stream(0)
MASKED = [0.0, 1.0, -inf]


def padded(rows, classes):
    """The same distributions over more classes, which take another path."""
    rows = np.array(rows, np.float32)
    return np.pad(rows, [(0, 0), (0, classes - rows.shape[-1])], constant_values=-inf)


def test_masked_entropy():
    assert_close(categorical.entropy(MASKED), 0.5822031089)
    assert_close(gradient(categorical.entropy, MASKED), [0.1966119332, -0.1966119332, 0])
    hessian = jax.jit(jax.hessian(categorical.entropy))(jnp.array(MASKED))
    assert_close(hessian[0, 0], -0.1057541856)
    assert_equal([hessian[2], hessian[:, 2]], np.zeros((2, 3)))


def test_masked_kl():
    q = [1.0, 0.0, -inf]
    assert_close(categorical.kl(MASKED, q), 0.4621171573)
    to_p, to_q = gradient(categorical.kl, MASKED, q, argnums=(0, 1))
    assert_close(to_p, [-0.3932238665, 0.3932238665, 0])
    assert_close(to_q, [0.4621171573, -0.4621171573, 0])


@pytest.mark.parametrize("classes", [2, 45])
def test_kl_reads_the_support_exactly(classes):
    p = padded([[0, -200], [0, -inf], [-inf, -inf], [0, 0], [0, 0]], classes)
    q = padded([[0, -inf], [0, 0], [0, 0], [-inf, -inf], [0, -1e30]], classes)
    assert_close(categorical.kl(p, q), [inf, np.log(2), 0, inf, 5e29])
    to_p, to_q = gradient(categorical.kl, p, q, argnums=(0, 1))
    assert np.isfinite([to_p, to_q]).all()
    assert not np.any(np.array([to_p, to_q])[:, [0, 2, 3]])


def test_an_empty_row():
    def masked(x):
        return ps.logits.mask(x, [[True, True], [False, False]])

    logits = masked([0, 1])
    action, log_prob = categorical.sample_and_log_prob(KEY, logits)
    assert (action[1], log_prob[1], categorical.entropy(logits)[1]) == (-1, 0, 0)
    assert categorical.mode(logits)[1] == -1
    of_entropy = gradient(lambda x: categorical.entropy(masked(x)), [0.0, 1.0])
    assert_close(of_entropy, [0.1966119332, -0.1966119332])
    assert_equal(gradient(categorical.log_prob, logits, action)[1], [0, 0])


def test_masked_and_out_of_range_actions():
    actions = np.array([2, 3, -1, -2, 2**32])
    assert_equal(categorical.log_prob(MASKED, actions), [-inf, nan, nan, nan, nan])
    assert_equal(gradient(lambda x: categorical.log_prob(x, actions), MASKED), [0, 0, 0])


def test_float16_at_its_limits():
    log_prob, entropy = categorical.log_prob_and_entropy(np.array([6e4, -6e4], np.float16), 1)
    assert (log_prob, entropy) == (-120000, 0)


@pytest.mark.parametrize("offset", [1e7, 1e9, -3e38])
def test_a_common_offset(offset):
    assert_close(categorical.log_prob_and_entropy([offset] * 3, 1), [-1.098612289, 1.098612289])


@pytest.mark.parametrize(
    ("classes", "dtype"), [(18, np.float32), (362, np.float32), (50257, jnp.bfloat16)]
)
def test_scores_and_gradient_agree_with_float64(classes, dtype):
    x = np.where(normals(3, classes, seed=1) > 1, -inf, 3 * normals(3, classes)).astype(dtype)
    q = normals(3, classes, seed=2, dtype=dtype)
    action = as_float64(x).argmax(-1)
    logs = special.log_softmax(as_float64(x), -1)
    probs, chosen = np.exp(logs), np.arange(classes) == action[:, None]
    entropy = stats.entropy(probs, axis=-1)

    assert_close(categorical.log_prob(x, action), logs[chosen])
    assert_close(categorical.log_prob_and_entropy(x, action), [logs[chosen], entropy])
    divergence = stats.entropy(probs, special.softmax(as_float64(q), -1), axis=-1)
    assert_close(categorical.kl(x, q), divergence)
    found = gradient(lambda x: sum(categorical.log_prob_and_entropy(x, action)), x)
    expected = chosen - probs + special.entr(probs) - probs * entropy[:, None]
    assert found.dtype == dtype
    np.testing.assert_allclose(as_float64(found), expected, float(jnp.finfo(dtype).eps), 2e-6)


@pytest.mark.parametrize("classes", [2, 45])
@pytest.mark.slow
def test_a_bad_row_that_the_loss_leaves_out_has_zero_derivatives(classes):
    x = padded([[0, 1], [nan, 0], [inf, 0], [-inf, -inf]], classes)

    def scores(x):
        log_prob, entropy = categorical.log_prob_and_entropy(x, np.zeros(4, int))
        return jnp.stack([log_prob, entropy, categorical.kl(x, 2 * x)])

    @jax.jit
    def derivatives(x):
        first = jax.grad(lambda x: jnp.exp(scores(x))[:, 0].sum())
        used = jax.grad(lambda x: scores(x)[1].sum())(x)
        second = jax.grad(lambda x: first(x)[0, 0])(x)
        return scores(x), used, [*jax.jvp(first, (x,), (jnp.ones_like(x).at[0, 0].set(2),)), second]

    values, used, left_out = derivatives(x)
    assert np.isnan(values[:, 1:3]).all()
    assert np.isnan(used[1:3, :2]).all()
    for derivative in left_out:
        assert np.isfinite(derivative).all()
        assert derivative[0].any()
        assert not derivative[1:].any()


@pytest.mark.parametrize("classes", [4, 23])
@pytest.mark.slow
def test_derivatives_under_a_mask(classes):
    legal = np.arange(2 * classes).reshape(2, classes) % 3 > 0

    def f(x):
        p, q = ps.logits.mask(x, legal[None])
        return categorical.log_prob_and_entropy(p, [1, 0]), categorical.kl(p, q)

    assert_derivatives(f, normals(2, 2, classes))


def test_shared_16_bit_logits_sum_their_gradient_in_float32():
    logits = jnp.zeros(2, jnp.bfloat16)
    assert_close(gradient(categorical.log_prob, logits, np.zeros(4096, int)), [2048, -2048])


def test_bad_arguments():
    with raises(TypeError, "categorical.log_prob: action must hold integers"):
        categorical.log_prob([0, 0], 1.0)
    with raises(ValueError, "categorical.sample: logits must have at least one class"):
        categorical.sample(KEY, [])


def test_cross_entropy():
    p, q = np.float32([[0, 1, -inf], [0, -200, 1], [-inf] * 3]), np.float32([1, 0, -inf])
    assert_close(ps.categorical.cross_entropy(p, q), [0.5822031089 + 0.4621171573, inf, 0])
    to_p, to_q = gradient(ps.categorical.cross_entropy, p, q, argnums=(0, 1))
    assert_close(to_p, [[-0.1966119332, 0.1966119332, 0], [0] * 3, [0] * 3])
    assert_close(to_q, [0.4621171573, -0.4621171573, 0])
    p, q = normals(2, 3, 50)
    expected = -(special.softmax(as_float64(p), -1) * special.log_softmax(as_float64(q), -1))
    assert_close(ps.categorical.cross_entropy(p, q), expected.sum(-1))


@pytest.mark.slow
def test_derivatives_of_the_cross_entropy():
    assert_derivatives(lambda both: ps.categorical.cross_entropy(*both), normals(2, 2, 3))
