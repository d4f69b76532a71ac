"""Draws without replacement, and one-hots that pass a gradient."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from tests.support import (
    SIGNIFICANCE,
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

KEY = ps.random.stream(4)
without_replacement = ps.categorical.sample_without_replacement


def plackett_luce(logits, order):
    left, probability = dict(enumerate(logits)), 1.0
    for chosen in order:
        probability *= special.softmax(list(left.values()))[list(left).index(chosen)]
        del left[chosen]
    return probability


@pytest.mark.parametrize(
    "logits",
    [[0, 1, -1, 0.5], [1e9] * 4, [0, 1, -1e9, -1e9], [1e7, 1e7 + 1, 0, 1]],
    ids=["plain", "a common offset", "a large finite mask", "two scales"],
)
def test_each_class_is_a_draw_from_those_left(logits):
    drawn = np.asarray(without_replacement(KEY, np.float32(logits), 3, shape=20_000))
    counts = collections.Counter(map(tuple, drawn.tolist()))
    probs = {order: plackett_luce(logits, order) for order in itertools.permutations(range(4), 3)}
    possible = [order for order in probs if probs[order] > 0]
    assert set(counts) == set(possible)
    expected = [len(drawn) * probs[order] for order in possible]
    assert stats.chisquare([counts[order] for order in possible], expected).pvalue > SIGNIFICANCE


def test_too_few_to_draw():
    logits = np.float32([[0, -inf, 0, -inf], [-inf] * 4, [nan, 0, inf, nan]])
    drawn = np.asarray(without_replacement(KEY, logits, 3, shape=200))
    assert [set(map(tuple, drawn[:, row].tolist())) for row in range(3)] == [
        {(0, 2, -1), (2, 0, -1)},
        {(-1, -1, -1)},
        {(2, 1, -1)},
    ]
    with raises(ValueError, "k must be at most the 4 classes, got 5"):
        without_replacement(KEY, logits, 5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_order_is_that_of_the_gumbel_noise(dtype):
    logits = normals(5, 300).astype(dtype)
    noisy = as_float64(logits)[:, None] + as_float64(ps.random.gumbel(KEY, (5, 2, 300)))
    expected = np.argsort(-noisy).swapaxes(0, 1)
    assert_equal(without_replacement(KEY, logits[2:], 7, shape=2, offset=2), expected[:, 2:, :7])
    soft = ps.categorical.relaxed(KEY, logits, temperature=0.5, shape=2)
    assert soft.dtype == dtype
    tolerance = 10 * float(jnp.finfo(dtype).eps) if dtype == np.float32 else 2**-8
    assert_close(soft, special.softmax(noisy / 0.5, -1).swapaxes(0, 1), tolerance)


def test_straight_through_is_the_sample_with_the_gradient_of_the_probabilities():
    logits, weights = normals(2, 6, 4)
    logits[:, 1] = -inf
    one_hots = ps.categorical.straight_through(KEY, logits, shape=3)
    assert_equal(one_hots, np.eye(4)[ps.categorical.sample(KEY, logits, shape=3)])
    probs = special.softmax(as_float64(logits), -1)
    expected = probs * (weights - (probs * weights).sum(-1, keepdims=True))
    found = gradient(lambda x: weights * ps.categorical.straight_through(KEY, x), logits)
    assert_close(found, expected)


@pytest.mark.slow
def test_a_hard_draw_has_the_gradient_of_the_soft_one():
    logits, weights = normals(2, 6, 4)

    def draw(x, hard):
        return ps.categorical.relaxed(KEY, x, hard=hard)

    assert_equal(draw(logits, True), np.eye(4)[draw(logits, False).argmax(-1)])
    assert_close(*(gradient(lambda x, h=h: weights * draw(x, h), logits) for h in (True, False)))


@pytest.mark.slow
def test_derivatives_of_a_relaxed_draw():
    def draw(both):
        return ps.categorical.relaxed(KEY, ps.logits.mask(both[0], [1, 0, 1]), temperature=both[1])

    assert_derivatives(draw, (normals(2, 3), np.array([0.5, 2])))


@pytest.mark.parametrize("draw", [ps.categorical.straight_through, ps.categorical.relaxed])
def test_one_hots_at_the_edges(draw):
    logits = np.float32([[-inf, 1e9], [-inf, -inf], [nan, 0], [inf, 0]])
    assert_equal(draw(KEY, logits), [[0, 1], [0, 0], [nan, nan], [nan, nan]])
    assert_equal(gradient(lambda x: draw(KEY, x)[:2, 0], logits), np.zeros((4, 2)))


def test_relaxed_at_temperature_zero_is_a_one_hot():
    found = jax.vmap(lambda t: ps.categorical.relaxed(KEY, [0, 1, 0], temperature=t))(jnp.zeros(1))
    assert_equal(found[0], np.eye(3)[without_replacement(KEY, [0, 1, 0], 1)[0]])
