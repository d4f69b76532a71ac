import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import policysample as ps
from policysample._kernels.special.normal import central_quantile
from policysample.heads.truncated_normal import Params
from tests.support import as_float64, assert_close, assert_derivatives, gradient, inf, raises

KEY = ps.random.stream(10)
head = ps.truncated_normal
# On [0, 2], from far narrower than the interval to far wider, and from inside it to far outside.
GRID = list(itertools.product([-1e4, -30, -3, -0.1, 0, 0.5, 2, 2.5], [-3, -1, 0, 2, 9]))
MEAN, LOG_STD = np.float32(GRID).T[..., None]
PARAMS = Params(MEAN, LOG_STD, 0.0, 2.0)


class Tabulated:
    """One law on [0, 2], by Simpson's rule in float64 wherever it has mass."""

    def __init__(self, mean, log_std):
        self.mean, self.std, self.peak = (
            float(mean),
            np.exp(float(log_std)),
            np.clip(float(mean), 0, 2),
        )
        reach = min(9 * self.std, 40 * self.std**2 / (abs(self.mean - self.peak) + 1e-99))
        self.x = np.linspace(max(self.peak - reach, 0), min(self.peak + reach, 2), 20001)
        self.log_mass = 0
        self.log_mass = np.log(self.mean_of(1))

    def logpdf(self, x):
        return (
            -(x - self.peak) * (x + self.peak - 2 * self.mean) / (2 * self.std**2) - self.log_mass
        )

    def mean_of(self, values):
        return integrate.simpson(np.exp(self.logpdf(self.x)) * values, x=self.x)

    def cdf(self, x):
        table = integrate.cumulative_simpson(np.exp(self.logpdf(self.x)), x=self.x, initial=0)
        return np.interp(x, self.x, table)


LAWS = [Tabulated(*pair) for pair in np.float32(GRID)]


def test_a_draw_is_the_inverse_cdf_and_scores_rightly():
    action, log_prob = head.sample_and_log_prob(KEY, PARAMS, shape=500)
    scored, uniforms = head.log_prob(PARAMS, action), ps.random.uniform(KEY, (len(LAWS), 500))
    columns = map(as_float64, (action[..., 0].T, uniforms, log_prob.T, scored.T))
    for law, x, u, sampled, rescored in zip(LAWS, *columns, strict=True):
        rounding = np.spacing(np.float32(x))
        assert (law.cdf(x - rounding) - 1e-5 < u).all()
        assert (law.cdf(x + rounding) + 1e-5 > u).all()
        assert_close(rescored, law.logpdf(x), 1e-5)
        assert_close(sampled, law.logpdf(x), 1e-4)


@pytest.mark.parametrize("width", [1e-20, 0.1, 3, 5.2, 40])
def test_a_central_quantile_keeps_its_digits_out_to_the_last_uniform(width):
    shares = np.array([2**-23, 3 * 2**-23, 2e-5, 0.02, 0.5, 0.6, 0.9999])
    mass, widths = special.erf(width / np.sqrt(2)), np.full(7, width, np.float32)
    nearer, farther = np.float32([1 - shares, shares]) * np.float32(mass * np.sqrt(np.pi / 2))
    expected = np.sqrt(2) * special.erfinv((1 - shares) * mass)
    np.testing.assert_allclose(central_quantile(nearer, widths, farther), expected, rtol=1e-6)


def test_a_mean_beyond_a_bound_changes_no_bit_of_another_row():
    @jax.jit
    def with_gradient(mean):
        def draw(mean):
            return head.sample_and_log_prob(KEY, Params(mean, 0.0))

        results, vjp = jax.vjp(draw, mean)
        return *results, *vjp(results)

    mean = np.linspace(-1, 1, 40, dtype=np.float32)[:, None]
    for alone, beside in zip(
        with_gradient(mean), with_gradient(np.vstack([mean[:-1], [[9]]]).astype("f4")), strict=True
    ):
        np.testing.assert_array_equal(alone[:-1], beside[:-1])


def test_entropy_and_kl():
    entropies = [-law.mean_of(law.logpdf(law.x)) for law in LAWS]
    assert_close(head.entropy(PARAMS), entropies, 1e-5)
    for other in [(0.5, -1), (-3, 2)]:
        q = Tabulated(*other)
        expected = [p.mean_of(p.logpdf(p.x) - q.logpdf(p.x)) for p in LAWS]
        assert_close(head.kl(PARAMS, Params([other[0]], [other[1]], 0.0, 2.0)), expected, 1e-5)


@pytest.mark.slow
def test_a_very_narrow_interval_is_uniform():
    def scores(log_std):
        p, q = Params([0.5], log_std, 0.0, 2.0), Params([0.5], [-1.0], 0.0, 2.0)
        return head.entropy(p), head.kl(p, q)

    log_std, q = np.float32([[12], [40], [69]]), Tabulated(0.5, -1)
    kl = integrate.simpson(0.5 * (np.log(0.5) - q.logpdf(q.x)), x=q.x)
    assert_close(scores(log_std), [[np.log(2)] * 3, [kl] * 3], 1e-5)
    assert_close(gradient(lambda x: jnp.add(*scores(x)), log_std), np.zeros((3, 1)), 1e-5)


def test_sample_gradients_far_out_in_a_tail():
    """There the law is exponential, so a draw is proportional to `std**2 / -mean`."""

    def log_of_draw(mean, log_std):
        return jnp.log(head.sample(KEY, Params(mean, log_std, 0.0, inf)))

    mean = -np.logspace(3, 8, 600, dtype=np.float32)
    to_mean, to_log_std = gradient(log_of_draw, mean, 0 * mean, argnums=(0, 1))
    assert_close(to_mean * -mean, np.ones(600), 1e-3)
    assert_close(to_log_std, np.full(600, 2), 1e-3)


@pytest.mark.slow
def test_derivatives_outside_the_interval_and_to_the_bounds():
    def results(fields):
        action, log_prob = head.sample_and_log_prob(KEY, Params(*fields))
        return action, log_prob, head.entropy(Params(*fields))

    mean = np.array([-4, 0.2, 3, 0.0])
    assert_derivatives(results, (mean, np.array([0, -1, 0.5, 7]), 0 * mean - 1, 0 * mean + 1))


@pytest.mark.slow
def test_with_no_bounds_it_is_the_normal():
    params = Params(np.float32([1, -2]), np.float32([0.5, -1]), -inf, inf)
    law = stats.norm(params.mean, np.exp(params.log_std))
    assert_close(law.cdf(head.sample(KEY, params, shape=99)), ps.random.uniform(KEY, (99, 2)))
    assert_close(head.entropy(params), law.entropy().sum())
    assert_close(gradient(lambda x: head.sample(KEY, params._replace(mean=x)), params.mean), [1, 1])


def test_std_underflows():
    def log_prob(mean, log_std):
        return head.log_prob(Params(mean, log_std), [0.5])

    assert_close(log_prob([0.5], [-110.0]), 109.0810615)
    assert_close(gradient(log_prob, [0.5], [-110.0], argnums=(0, 1)), [[0], [-1]])


@pytest.mark.slow
def test_std_underflows_outside_the_interval():
    def entropy(mean, log_std):
        return head.entropy(Params(mean, log_std))

    mean, log_std = np.full((4, 1), 3, np.float32), np.float32([[-20], [-30], [-75], [-110]])
    assert_close(entropy(mean, log_std), 1 + 2 * log_std[:, 0] - np.log(2))
    gradients = gradient(entropy, mean, log_std, argnums=(0, 1))
    assert_close(np.hstack(gradients), [[-0.5, 2]] * 4, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.slow
def test_bounds_are_exact(dtype):
    params = Params(np.array([1e6, 0], dtype), np.zeros(2, dtype), [-inf, -1], 0.1)
    action, log_prob = jax.jit(head.sample_and_log_prob, static_argnames="shape")(
        KEY, params, shape=99
    )
    assert 0.099 < as_float64(action).max() <= 0.1
    assert np.isfinite(log_prob).all()
    if dtype == jnp.bfloat16:
        assert_close(log_prob, head.log_prob(params, action), 1e-5)


def test_beyond_the_bounds_and_bad_bounds():
    assert head.log_prob(Params([0.0], 0.0), [1.1]) == -inf
    crossed = Params([0.0], 0.0, 1.0, -1.0)
    assert np.isnan(
        [head.sample(KEY, crossed)[0], head.mode(crossed)[0], head.entropy(crossed)]
    ).all()
    with raises(ps.CheckError, "truncated_normal.mode: bounds must have low < high"):
        ps.checked(head.mode)(crossed)
