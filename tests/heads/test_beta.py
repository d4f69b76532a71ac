import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample._kernels.special.beta import beta_logit_quantile
from policysample.heads.beta import Params
from tests.support import as_float64, assert_close, assert_equal, gradient, inf, nan, raises

KEY = ps.random.stream(9)
# Both sides of the change from the search to the series.
CONCENTRATIONS = np.float32([0.05, 0.3, 1, 1.3, 4, 30, 149, 151, 3e3, 6e4])
A, B = (x.reshape(-1, 1) for x in np.meshgrid(CONCENTRATIONS, CONCENTRATIONS))
UNIFORMS = np.float32([2**-24, 1e-4, *np.linspace(0.05, 0.95, 19), 1 - 1e-4, 1 - 2**-24])


def exact_logit(a, b, uniforms):
    a, b, uniforms = map(as_float64, (a, b, uniforms))
    return np.log(special.betaincinv(a, b, uniforms) / special.betainccinv(b, a, uniforms))


@pytest.mark.slow
def test_the_quantile_and_its_gradient_agree_with_scipy():
    a, b, uniforms = np.broadcast_arrays(A, B, UNIFORMS)

    @jax.jit
    def with_partials(a, b, uniforms):
        logit, vjp = jax.vjp(lambda a, b: beta_logit_quantile(a, b, uniforms), a, b)
        return logit, *vjp(jnp.ones_like(logit))

    logit, to_a, to_b = map(as_float64, with_partials(a, b, uniforms))
    lower, upper = (
        special.betainc(a, b, special.expit(logit)),
        special.betaincc(b, a, special.expit(-logit)),
    )
    assert np.abs(np.where(logit < 0, lower, upper) - uniforms).max() < 1e-5
    std = np.sqrt(special.polygamma(1, a) + special.polygamma(1, b))
    assert np.abs((logit - exact_logit(a, b, uniforms)) / std).max() < 1e-4
    up, down = np.float64(1 + 1e-5), np.float64(1 - 1e-5)
    by_a = (exact_logit(a * up, b, uniforms) - exact_logit(a * down, b, uniforms)) / 2e-5
    by_b = (exact_logit(a, b * up, uniforms) - exact_logit(a, b * down, uniforms)) / 2e-5
    assert_close(to_a * a, by_a, 1e-3)
    assert_close(to_b * b, by_b, 1e-3)


@pytest.mark.slow
def test_scores_stay_right_at_large_and_small_concentrations():
    a, b = as_float64(A), as_float64(B)
    x = stats.beta.ppf(0.3, a, b).clip(1e-30, 1 - 1e-7).astype(np.float32)
    assert_close(
        ps.beta.log_prob(Params(A, B), x), stats.beta.logpdf(as_float64(x), a, b)[:, 0], 1e-4
    )
    assert_close(ps.beta.entropy(Params(A, B)), stats.beta.entropy(a, b)[:, 0], 1e-5)
    c, d = as_float64(1.25 * A), as_float64(1.25 * B)
    logs = [special.digamma(x) - special.digamma(a + b) for x in (a, b)]
    kl = special.betaln(c, d) - special.betaln(a, b) + (a - c) * logs[0] + (b - d) * logs[1]
    assert_close(ps.beta.kl(Params(A, B), Params(c.astype("f"), d.astype("f"))), kl[:, 0], 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.slow
def test_bounds_are_exact_and_score_finitely(dtype):
    params = Params(np.full(1, 0.01, dtype), np.full(1, 0.01, dtype), -1.0, 0.1)
    action, log_prob = ps.beta.sample_and_log_prob(KEY, params, shape=999)
    assert as_float64(action).min() == -1
    assert 0.099 < as_float64(action).max() <= 0.1
    assert np.isfinite([log_prob, ps.beta.log_prob(params, action)]).all()
    if dtype == jnp.bfloat16:
        assert_close(log_prob, ps.beta.log_prob(params, action), 1e-5)


def test_actions_on_and_beyond_the_bounds():
    def log_prob(alpha):
        return ps.beta.log_prob(Params(alpha, 2.0), [[0.0], [1.0], [1.1]])

    assert_close(log_prob([1.0])[::2], [np.log(2), -inf])
    assert np.isfinite(gradient(log_prob, [3.0])).all()


def test_kl_needs_equal_bounds():
    p = Params([[2.0]] * 3, 2.0, high=[[1], [2], [0.5]])
    assert_close(ps.beta.kl(p, Params([2.0], 2.0)), [0, inf, nan])


def test_a_bad_concentration_marks_its_row():
    params = Params([[2.0], [0.0], [-1.0], [inf]], 2.0)
    for result in (ps.beta.sample(KEY, params), ps.beta.entropy(params), ps.beta.mode(params)):
        assert_equal(np.isnan(result).ravel(), [False, True, True, True])
    with raises(ps.CheckError, "beta.mode: alpha and beta must be positive and finite, in row 1"):
        ps.checked(ps.beta.mode)(params)
