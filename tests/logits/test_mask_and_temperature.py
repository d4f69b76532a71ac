import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import policysample as ps
from tests.lm.reference import as_bitmask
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


@pytest.mark.parametrize("junk", [nan, inf, 1e30])
def test_junk_under_a_mask(junk):
    def log_prob(x):
        return ps.categorical.log_prob(ps.logits.mask(x, [True, True, False]), 0)

    assert_close(log_prob([0, 1, junk]), -1.313261688)
    assert_close(gradient(log_prob, [0.0, 1.0, junk]), [0.7310585786, -0.7310585786, 0])


@pytest.mark.parametrize("form", [np.asarray, lambda x: x.view("i4"), np.ndarray.tolist])
def test_a_bitmask_is_its_flags(form):
    x, legal = normals(2, 3, 70), normals(2, 1, 96, seed=1) > 0
    legal[..., 31] = True
    results = ps.logits.mask(x, ps.logits.Bitmask(form(as_bitmask(legal).words)))
    assert_equal(results, np.where(legal[..., :70], x, -inf))


def test_8_bit_logits_can_be_masked():
    x = jnp.array([1, 2], jnp.float8_e4m3fn)
    assert_equal(ps.logits.mask(x, [True, False]), [1, -inf])
    assert_equal(ps.logits.top_k(x, 1), [-inf, 2])


@pytest.mark.parametrize(
    "call",
    [
        ps.logits.temperature,
        ps.logits.top_p,
        ps.logits.min_p,
        ps.logits.epsilon_greedy,
        lambda x, each: ps.logits.top_k(x, each.astype(int)),
        lambda x, each: ps.logits.mask(x, x[0] > 0),
        lambda x, each: ps.logits.mask(x, as_bitmask(x[0] > 0)),
        lambda x, each: ps.logits.penalize(x, x[0] > 0),
        lambda x, each: ps.logits.penalize(x, x > 0, presence=each),
    ],
)
def test_a_value_for_each_sequence_is_never_laid_along_time(call):
    with raises(ValueError, "must have no batch axes, or one for each of (3, 3)"):
        call(normals(3, 3, 5), np.ones(3))


def test_mask_broadcasts_batches_and_keeps_the_dtype():
    masked = ps.logits.mask(jnp.ones(2, jnp.bfloat16), [[1, 0], [0, 2]])
    assert masked.dtype == jnp.bfloat16
    assert_close(masked, [[1, -inf], [-inf, 1]])


@pytest.mark.parametrize("t", [1e-38, 1e-6, 0.01, 0.7, 100.0])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_temperature_gives_the_tempered_distribution(t, offset):
    x = np.float32([*(normals(5) + offset), -inf])
    results = special.softmax(as_float64(ps.logits.temperature(x, t)))
    assert_close(results, special.softmax(as_float64(x) / t), 1e-5)


def test_temperature_zero_is_greedy_and_a_negative_one_is_nan():
    logits = ps.logits.temperature([[1, 3, 2], [3, 3, 2], [-inf] * 3, [1, 2, 3]], [0, 0, 0, -1])
    assert_equal(logits, [[-inf, 0, -inf], [0, -inf, -inf], [-inf] * 3, [nan] * 3])
    assert_equal(ps.categorical.sample(ps.random.stream(0), logits[0], shape=99), [1] * 99)


@pytest.mark.parametrize("t", [0.0, 1e-30, 2.0])
def test_temperature_has_finite_gradients_under_masks(t):
    def entropy(x, t):
        return ps.categorical.entropy(ps.logits.temperature(x, t))

    to_x, to_t = gradient(entropy, [0.0, 1.0, -inf, -1e30], t, argnums=(0, 1))
    assert np.isfinite([*to_x, to_t]).all()


def test_temperature_derivatives():
    assert_derivatives(lambda xt: ps.logits.temperature(*xt), (normals(2, 3), np.array([0.5, 2])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ps.logits.mask([0, 1], [0.0, -inf]), TypeError, "boolean or integer"),
        (lambda: ps.logits.mask([0, 1], [True]), ValueError, "the same last axis"),
        (
            lambda: ps.logits.mask([0, 1], ps.logits.Bitmask([1, 1])),
            ValueError,
            "have 1 words for 2",
        ),
        (lambda: ps.logits.mask([0, 1], ps.logits.Bitmask([2**32])), ValueError, "fit in 32 bits"),
        (lambda: ps.logits.temperature([[0, 1]], [1, 2]), ValueError, "t must broadcast to"),
    ],
)
def test_bad_arguments(call, error, message):
    with raises(error, message):
        call()
