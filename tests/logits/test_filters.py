"""Each filter keeps what a sort would, ties included."""

import functools
import re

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

FILTERS = {
    "top_k": lambda x: ps.logits.top_k(x, 2),
    "top_p": lambda x: ps.logits.top_p(x, 0.8),
    "min_p": lambda x: ps.logits.min_p(x, 0.25),
}
every_filter = pytest.mark.parametrize("f", FILTERS.values(), ids=FILTERS)
# Both sides of top_p's change of path.
shapes = pytest.mark.parametrize(
    ("classes", "dtype"), [(1, "float32"), (32, "float16"), (33, "float32"), (50257, "bfloat16")]
)


def rows(classes, dtype):
    x = 2 * normals(40, classes)
    x[::2] = x[::2].round()
    x[::3] = np.where(normals(classes, seed=1) > 0, -inf, x[::3])
    x[::3, 0] = 0
    x[1::5] += 1e4
    x[7] = 0
    return x.astype(jnp.dtype(dtype))


def keeping(x, smallest):
    return np.where(as_float64(x) >= smallest, as_float64(x), -inf)


@shapes
def test_top_k(classes, dtype):
    x = rows(classes, dtype)
    for k in (1, 20):
        results = ps.logits.top_k(x, k)
        assert results.dtype == x.dtype
        assert_equal(as_float64(results), keeping(x, np.sort(as_float64(x))[:, [-min(k, classes)]]))


@shapes
def test_top_p(classes, dtype):
    x, p = rows(classes, dtype), np.random.default_rng(0).random(40, np.float32)
    p[:4] = 0, 1e-9, 0.9999, 1
    descending = -np.sort(-as_float64(x))
    before = special.softmax(descending, -1).cumsum(-1) - special.softmax(descending, -1)

    def by_sorting(p):
        return keeping(
            x, np.where(before < p[:, None], descending, descending[:, :1]).min(-1)[:, None]
        )

    results = ps.logits.top_p(x, p)
    assert results.dtype == x.dtype
    assert (by_sorting(p - 1e-6) <= as_float64(results)).all()
    assert (as_float64(results) <= by_sorting(p + 1e-6)).all()
    assert_equal(results[3], x[3])


@shapes
def test_min_p(classes, dtype):
    x, p = rows(classes, dtype), np.linspace(0, 1, 40, dtype=np.float32)
    probs = special.softmax(as_float64(x), -1)
    expected = np.where(probs >= p[:, None] * probs.max(-1, keepdims=True), as_float64(x), -inf)
    assert_equal(as_float64(ps.logits.min_p(x, p)), expected)


@pytest.mark.parametrize("padding", [0, 40])
@every_filter
def test_edge_rows(f, padding):
    def padded(x):
        return np.pad(np.float32(x), [(0, 0), (0, padding)], constant_values=-inf)

    x = padded([[2, 0, 1, nan], [-inf] * 4, [inf, 0, inf, 1], [1e9] * 4])
    assert_equal(f(x), padded([[2, -inf, 1, nan], [-inf] * 4, [inf, -inf, inf, -inf], [1e9] * 4]))
    assert f(x[:0]).shape == x[:0].shape


def test_filters_compose_under_vmap_and_pass_gradients_to_what_they_keep():
    def filtered(x, p):
        x = ps.logits.temperature(ps.logits.mask(x, [1, 1, 1, 1, 0]), 2.0)
        return ps.logits.min_p(ps.logits.top_p(ps.logits.top_k(x, 3), p), 0.01)

    x, p = np.float32([[0, 2, -4, -9, nan]] * 2), np.float32([0.9, 1])
    assert_equal(jax.vmap(filtered)(x, p), [[0, 1, -inf, -inf, -inf], [0, 1, -2, -inf, -inf]])
    gradients = gradient(lambda x: ps.categorical.entropy(filtered(x, 0.9)), x[0])
    assert_close(gradients, np.array([0.1966119332, -0.1966119332, 0, 0, 0]) / 2)


def test_top_p_does_not_sort():
    text = jax.jit(ps.logits.top_p).lower(np.zeros((2, 1000)), 0.9).as_text()
    assert "sort" not in text
    assert "top_k" not in text


def test_exploration_stays_under_the_mask():
    q = [[1, 2, -inf], [5, 1, 5], [-inf] * 3, [1, 2, 3]]
    probs = np.exp(ps.logits.epsilon_greedy(q, [0.3, 0.3, 0.3, 0]))
    assert_close(probs, [[0.15, 0.85, 0], [0.45, 0.1, 0.45], [0, 0, 0], [0, 0, 1]])
    assert np.isnan(ps.categorical.entropy(ps.logits.epsilon_greedy([1, nan], 0.1)))

    def greedy_log_prob(q, epsilon):
        return ps.categorical.log_prob(ps.logits.epsilon_greedy(q, epsilon), 1)

    to_q, to_epsilon = gradient(greedy_log_prob, [1.0, 2.0, -inf], 0.3, argnums=(0, 1))
    assert_close([*to_q, to_epsilon], [0, 0, 0, -0.5 / 0.85])


@pytest.mark.parametrize("f", [ps.logits.top_p, ps.logits.min_p, ps.logits.epsilon_greedy])
def test_a_probability_out_of_range_marks_its_row(f):
    x, p = np.zeros((4, 2), np.float32), [0.5, -0.1, 90, nan]
    assert_equal(np.isnan(f(x, p)).all(-1), [False, True, True, True])
    with raises(ps.CheckError, f.__name__, "must lie in [0, 1], in row 1"):
        ps.checked(f)(x, p)


def test_k_must_be_a_count():
    with raises(ValueError, "logits.top_k: k must be at least 1"):
        ps.logits.top_k([0, 1], 0)
    with raises(ValueError, "logits.top_k: k must be at most max_k, 1, got 2"):
        ps.logits.top_k([0, 1, 2], 2, max_k=1)
    with raises(TypeError, "logits.top_k: k must be a static integer"):
        ps.logits.top_k([0, 1], 1.0)
    with raises(TypeError, "logits.top_k: k must hold integers"):
        jax.jit(ps.logits.top_k)(np.zeros(2), 1.0)
    with raises(ValueError, "logits.top_k: k must broadcast to shape (2,), got (2, 1)"):
        ps.logits.top_k(np.zeros((2, 3)), [[1], [1]])


@pytest.mark.parametrize(("max_k", "dtype"), [(None, "bfloat16"), (20, "float32")])
def test_top_k_for_each_row(max_k, dtype):
    x, k = rows(33, dtype), np.resize([1, 2, 7, 19, 20, 33, 10**9], 40)
    x[8, 3], x[9], x[10, :2] = nan, -inf, inf
    expected = as_float64(x)
    for row, count in zip(expected, k, strict=True):
        row[row < min(sorted(row[~np.isnan(row)])[-count:])] = -inf

    @jax.jit
    def everything(x, k):
        f = functools.partial(ps.logits.top_k, max_k=max_k)
        return f(x, k), jax.vmap(f)(x, k), jax.grad(lambda x: f(x, k).sum())(x), f(x[:0], k[:0])

    results, mapped, gradients, empty = everything(x, k)
    assert (results.dtype, empty.shape) == (x.dtype, (0, 33))
    assert_equal(as_float64([results, mapped]), [expected] * 2)
    legal = as_float64(x) > -inf
    assert_equal(as_float64(gradients)[legal], (expected > -inf)[legal])


@pytest.mark.parametrize(("k", "cause"), [(0, "least 1"), (-1, "least 1"), (3, "most max_k, 2")])
def test_a_k_out_of_range_marks_its_row(k, cause):
    x = [[0, 1, 2, 3]] * 2
    assert_equal(ps.logits.top_k(x, [2, k], max_k=2), [[-inf, -inf, 2, 3], [nan] * 4])
    with raises(ps.CheckError, f"logits.top_k: k must be at {cause}, got {k}, in row 1"):
        ps.checked(ps.logits.top_k)(x, [2, k], max_k=2)


def test_a_k_for_each_row_takes_no_sort_of_a_whole_row():
    def sorts_a_row(**options):
        f = jax.jit(functools.partial(ps.logits.top_k, **options))
        text = f.lower(np.zeros((2, 1999)), np.ones(2, int)).compile().as_text()
        return bool(re.search(r"\[2,1999\].* sort\(", text))

    assert [sorts_a_row(), sorts_a_row(max_k=5)] == [False, False]
