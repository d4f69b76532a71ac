import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import policysample as ps
from policysample import tanh_normal
from tests.support import as_float64, assert_close, assert_equal, gradient, inf, nan, raises

KEY = ps.random.stream(0)
Params = tanh_normal.Params


def log_derivative(raw):
    return 2 * (np.log(2) - np.logaddexp(raw, -raw))


@pytest.mark.parametrize(("raw", "expected"), [(12.0, 21.69476711), (-7.0, 11.69476877)])
def test_saturation(raw, expected):
    assert_close(tanh_normal.log_prob_raw(Params([raw], [0.0]), [raw]), expected)


def test_a_saturated_sample_is_scored_by_its_raw_value():
    params = Params([[12.0], [-40.0], [0.5]], [0.0], -2.0, 6.0)
    raw = ps.normal.sample(KEY, ps.normal.Params(*params[:2]))
    action, log_prob = tanh_normal.sample_and_log_prob(KEY, params)
    assert_close(action, tanh_normal.squash(params, raw))
    expected = stats.norm.logpdf(raw, params.mean) - log_derivative(as_float64(raw)) - np.log(4)
    assert_close(log_prob, expected[:, 0], 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (0.0, 0.1)])
def test_an_action_on_the_bound(bounds, dtype):
    def log_prob(mean, log_std, action):
        return tanh_normal.log_prob(Params(mean, log_std, *bounds), action)

    arguments = np.zeros(1, dtype), np.zeros(1, dtype), np.array(bounds, np.float32)[:, None]
    assert np.isfinite(log_prob(*arguments)).all()
    for part in gradient(log_prob, *arguments, argnums=(0, 1, 2)):
        assert np.isfinite(as_float64(part)).all()


def test_an_action_beyond_the_bound_is_impossible():
    assert_equal(tanh_normal.log_prob(Params([0.0], 0.0), [[1.001], [nan]]), [-inf, nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("as_bound", [np.float64, jnp.float32], ids=["host", "device"])
def test_bounds_are_exact(dtype, as_bound):
    low = as_bound(np.append(-1, np.linspace(-3.3, 0.9, 200)))
    high = as_bound(np.append(0.1, np.linspace(1.1, 7.7, 200)))
    mean = np.outer([-20, 20], np.ones(201)).astype(dtype)
    action = as_float64(tanh_normal.mode(Params(mean, 0.0, low, high)))
    assert ((as_float64(low) <= action) & (action <= as_float64(high))).all()
    assert_close(action, [low, high], 2 * float(jnp.finfo(dtype).eps))


def test_rescaling_counts():
    assert_close(tanh_normal.log_prob(Params([0.0], [0.0], -2, 6), [4.0]), -2.168419442)


def test_squashed_entropy():
    entropy = tanh_normal.entropy(Params([[0], [0], [3]], np.log([[1], [5], [1]])))
    assert_close(entropy, [0.6698041182, -3.693955256, -3.226126302], 1e-4)


@pytest.mark.slow
def test_entropy_is_within_1e_5_at_any_width():
    mean, log_std = np.array(list(itertools.product([0, 0.7, -3, 9], np.arange(-8, 5.1, 0.25)))).T
    noise = np.linspace(-8, 8, 100_001)[:, None]
    integrand = stats.norm.pdf(noise) * log_derivative(mean + np.exp(log_std) * noise)
    expected = stats.norm.entropy(0, np.exp(log_std)) + integrate.trapezoid(
        integrand, noise, axis=0
    )
    entropy = tanh_normal.entropy(Params(mean[:, None], log_std[:, None]))
    assert_close(entropy, expected, 1e-5)


def test_entropy_at_widths_whose_squares_overflow():
    def entropy(log_std):
        return tanh_normal.entropy(Params([0.0], log_std))

    log_std, expected = np.float32([[-60], [60]]), -np.sqrt(8 / np.pi) * np.exp(60)
    assert_close(entropy(log_std), [stats.norm.entropy() - 60, expected], 1e-5)
    assert_close(gradient(entropy, log_std), [[1], [expected]], 1e-5)


def test_kl_with_different_bounds():
    p = Params(np.zeros((3, 1)), 0.0, high=[[1.0], [2.0], [0.5]])
    assert_equal(tanh_normal.kl(p, Params([0.0], 0.0)), [0, inf, nan])


def test_default_bounds_do_not_break_grad():
    gradients = jax.grad(lambda params: tanh_normal.mode(params).sum())(Params(jnp.zeros(1), 0.0))
    assert (gradients.mean, gradients.low) == (1, None)


def test_bad_bounds():
    bounds = [[1.0], [-inf], [0.0]], 1.0
    assert_equal(tanh_normal.mode(Params(np.zeros((3, 1)), 0.0, *bounds)), [[nan], [nan], [0.5]])
    with raises(ValueError, "tanh_normal.mode: low must broadcast to shape (3, 1), got (3,)"):
        tanh_normal.mode(Params(np.zeros((3, 1)), 0.0, low=np.zeros(3)))


def test_squash_keeps_its_gradient_where_tanh_has_rounded_to_one():
    raw = np.float32([[0], [0.5], [7], [10], [-10], [30]]).repeat(40, 1)
    # Some of these intervals' centers and radii add up to more than their upper bound.
    low, high = np.float32([np.linspace(-1, 0.3, 40), np.linspace(1, 0.9, 40)])
    gradients = gradient(lambda raw: tanh_normal.squash(Params(0 * low, 0, low, high), raw), raw)
    assert_close(gradients * np.cosh(as_float64(raw)) ** 2, np.tile((high - low) / 2, (6, 1)), 1e-5)
