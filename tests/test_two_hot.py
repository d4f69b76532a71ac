"""Categorical critics, against NumPy's interpolation and SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample import two_hot
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    assert_trees_close,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)

BINS = np.float32([-3, -1, -0.5, 0, 0.25, 2, 7])
# Between bins, on one, on both ends, and beyond them.
VALUES = np.float32([0.1, -2.5, 4, -0.5, -3, 7, -9, inf])
LOGITS = 2 * normals(8, 7)


def encoded(values, bins, sigma=None):
    values, bins = as_float64(values), as_float64(bins)
    if sigma is None:
        return np.stack([np.interp(values, bins, hat) for hat in np.eye(len(bins))], -1)
    longer = np.pad(bins, 1, "reflect", reflect_type="odd")
    gaussian = stats.norm(values.clip(bins[0], bins[-1])[..., None], sigma)
    masses = np.diff(gaussian.cdf((longer[1:] + longer[:-1]) / 2))
    return masses / masses.sum(-1, keepdims=True)


def everything(logits, values, bins, used):
    """Each function, and gradients of the rows that are `used`."""

    def scores(logits):
        losses = (two_hot.loss(logits, values, bins, sigma=sigma) for sigma in (None, 0.5))
        return two_hot.mean(logits, bins), *losses

    actual, vjp = jax.vjp(scores, logits)
    grads = [vjp(tuple(used * (i == j) for j in range(3)))[0] for i in range(3)]
    projected = two_hot.project(jnp.array([0.25, 0.75]), jnp.stack([values, -values], -1), bins)
    targets = two_hot.encode(values, bins), two_hot.encode(values, bins, sigma=0.5), projected
    return [*actual, *targets], grads


def expected(logits, values, bins):
    logs, bins = special.log_softmax(as_float64(logits), -1), as_float64(bins)
    probs, targets = np.exp(logs), [encoded(values, bins, sigma) for sigma in (None, 0.5)]
    losses = [-(target * np.where(target > 0, logs, 0)).sum(-1) for target in targets]
    projected = 0.25 * targets[0] + 0.75 * encoded(-values, bins)
    grads = [probs * (bins - (probs @ bins)[:, None]), *(probs - target for target in targets)]
    return [probs @ bins, *losses, *targets, projected], grads


compiled, ALL = jax.jit(everything), np.ones(8, np.float32)


def test_agrees_with_float64():
    assert_trees_close(compiled(LOGITS, VALUES, BINS, ALL), expected(LOGITS, VALUES, BINS), 5e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "dtype"), [(2, jnp.float16), (50, jnp.bfloat16)])
def test_16_bit_inputs_are_computed_in_float32(count, dtype):
    arrays = normals(8, count), VALUES, np.linspace(-5, 5, count)
    arrays = [x.astype(dtype) for x in arrays]
    actual, grads = quick_jit(everything)(*arrays, ALL)
    right, right_grads = expected(*map(as_float64, arrays))
    assert {x.dtype.name for x in actual} == {"float32"}
    assert {x.dtype for x in grads} == {np.dtype(dtype)}
    assert_trees_close(actual, right, 5e-6)
    assert_trees_close(grads, right_grads, float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("count", [255, pytest.param(16, marks=pytest.mark.slow)])
def test_the_mean_of_an_encoded_value_is_the_value_and_symmetric_logits_give_zero(count):
    bins, mean = two_hot.symlog_bins(count, 20), jax.jit(two_hot.mean)
    values = np.float32(normals(64) * np.geomspace(1, 1e8, 64))
    with np.errstate(divide="ignore"):
        logits = np.log(np.asarray(two_hot.encode(values, bins)))
    assert_close(mean(logits, bins), values)
    symmetric = normals(64, count) + normals(64, count)[:, ::-1]
    symmetric[:3] = [[0], [0.3], [-1e4]]
    assert_equal(mean(symmetric, bins), np.zeros(64))


def test_the_mean_keeps_the_digits_of_a_small_bin():
    logits = np.float32([0, -inf, -inf, -60])
    np.testing.assert_allclose(two_hot.mean(logits, [1e-3, 1, 1e3, 1e9]), 1e-3, 1e-6)


def test_symlog_bins():
    bins = as_float64(two_hot.symlog_bins(8, 3))
    assert_close(np.sign(bins) * np.log1p(np.abs(bins)), np.linspace(-3, 3, 8))
    assert_equal(bins, -bins[::-1])


def test_a_wrong_value_stays_in_its_row():
    logits, values = LOGITS.copy(), VALUES.copy()
    logits[0, 1], logits[1, 2], logits[2], values[3] = nan, inf, -inf, nan
    clean = compiled(LOGITS, VALUES, BINS, ALL)
    actual, grads = jax.device_get(compiled(logits, values, BINS, ALL))
    for x, y in zip(*map(jax.tree.leaves, ((actual, grads), clean)), strict=True):
        assert_equal(x[4:], y[4:])
    assert all(np.isnan(x[:3]).all() for x in (*actual[:3], *grads))
    assert all(np.isnan(x[3]).all() for x in (*actual[1:], *grads[1:]))
    unused = compiled(logits, values, BINS, np.float32(np.arange(8) > 3))[1]
    assert not np.any(np.array(unused)[:, :4])


def test_a_masked_bin_matters_only_to_a_target_that_needs_it():
    logits = LOGITS.copy()
    logits[:, 3] = -inf
    (mean, loss, *_), grads = compiled(logits, VALUES, BINS, ALL)
    right, right_grads = expected(logits, VALUES, BINS)
    assert_close([mean, loss], right[:2], 5e-6)
    assert_equal(np.isinf(loss), np.arange(8) == 0)
    assert_close(grads[1], right_grads[1] * (np.arange(8) > 0)[:, None])


@pytest.mark.parametrize("wrong", [nan, inf, -1, 1])
def test_bins_that_are_not_finite_and_increasing_give_nan(wrong):
    bins = np.where(np.arange(7) == 2, wrong, BINS).astype(np.float32)
    assert all(np.isnan(x).all() for x in compiled(LOGITS, VALUES, bins, ALL)[0])


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [None, np.float32([0.5, nan])])
def test_where_leaves_out_whatever_a_sample_holds(sigma):
    def total(logits):
        return two_hot.loss(logits, [0.1, nan], BINS, sigma=sigma, where=[True, False]).sum()

    logits = np.float32([LOGITS[0], [nan] * 7])
    value, grads = ps.checked(quick_jit(jax.value_and_grad(total)))(logits)
    right, right_grads = expected(LOGITS, VALUES, BINS)
    which = 1 if sigma is None else 2
    assert_close(value, right[which][0])
    assert_close(grads, [right_grads[which][0], np.zeros(7)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("encode: values hold NaN, in row 1", lambda: two_hot.encode([0, nan], BINS)),
        ("encode: sigma must be positive", lambda: two_hot.encode(0, BINS, sigma=0)),
        ("mean: bins must be finite and increasing", lambda: two_hot.mean([0, 0], [1, 0])),
        ("loss: logits hold NaN", lambda: two_hot.loss([0, nan], 0, [0, 1])),
        (
            "project: probs must be finite and not negative",
            lambda: two_hot.project([-1], [0], BINS),
        ),
    ],
)
def test_checked_names_a_wrong_value(message, call):
    assert np.isnan(quick_jit(call)()).any()
    with raises(ps.CheckError, f"two_hot.{message}"):
        ps.checked(quick_jit(call))()


@pytest.mark.slow
def test_derivatives():
    def f(point):
        logits, values, bins = point
        return [
            two_hot.mean(logits, bins),
            [two_hot.loss(logits, VALUES[:2], BINS, sigma=sigma) for sigma in (None, 0.5)],
            [two_hot.encode(values, bins, sigma=sigma) for sigma in (None, values[0] + 1)],
            two_hot.project(jnp.exp(logits[:, :2]), values, bins),
        ]

    assert_derivatives(f, (LOGITS[:2], VALUES[:2], BINS))


@pytest.mark.slow
def test_vmap_over_bins_and_empty_batches():
    bins = np.stack([BINS, 2 * BINS + 1])
    actual = quick_jit(jax.vmap(everything, (None, None, 0, None)))(LOGITS, VALUES, bins, ALL)
    looped = [compiled(LOGITS, VALUES, own, ALL) for own in bins]
    assert_trees_close(actual, jax.tree.map(lambda *x: np.stack(x), *looped), 5e-6)
    empty = quick_jit(everything)(LOGITS[:0], VALUES[:0], BINS, ALL[:0])
    assert {x.shape for x in jax.tree.leaves(empty)} == {(0,), (0, 7)}


def test_bad_arguments():
    with raises(ValueError, "two_hot.encode: bins must have shape [K]", "(1,)"):
        two_hot.encode(0, [0])
    with raises(ValueError, "two_hot.mean: logits must have a last axis of 7", "(8, 6)"):
        two_hot.mean(LOGITS[:, 1:], BINS)
    with raises(ValueError, "two_hot.loss: targets must have the batch shape", "(8, 1)"):
        two_hot.loss(LOGITS, VALUES[:, None], BINS)
    with raises(ValueError, "two_hot.loss: sigma must broadcast to shape (8,)"):
        two_hot.loss(LOGITS, VALUES, BINS, sigma=BINS)
    with raises(ValueError, "two_hot.project: probs and atoms must have the same last axis"):
        two_hot.project(LOGITS, VALUES, BINS)
    with raises(ValueError, "two_hot.symlog_bins: limit must be above 0", "log(1 + v)"):
        two_hot.symlog_bins(5, 1000)
    with raises(TypeError, "two_hot.symlog_bins: limit must be one static number"):
        two_hot.symlog_bins(5, "20")
