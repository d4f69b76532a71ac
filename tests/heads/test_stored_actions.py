"""Draws that were rounded onto a bound or a floor still give unbiased scores and estimates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample.heads import estimate_entropy, estimate_kl
from tests.support import as_float64, assert_close, quick_jit

KEY, DRAWS = ps.random.stream(5), 20_000
# Rows of a mean and two bounds. The center and radius of the last add up to less than its bound.
SQUASHED = [
    *((mean, -1, 1) for mean in (3, 7, 8, 10, 20, -8)),
    *((mean, 100, 103) for mean in (-6, 6)),
    (-8, 0, 0.1),
    (20, 0.1, 0.7),
]


def mean_score(sample, log_prob, params):
    """The mean gradient of `log_prob` over stored draws, which is zero for any distribution."""

    @jax.jit  # Unoptimized, `tanh` saturates elsewhere.
    def score(params):
        actions = sample(params)
        return jax.grad(lambda params: log_prob(params, actions).sum() / DRAWS)(params)

    return jax.device_get(score(params))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
def test_a_saturated_tanh_normal_has_no_drift(dtype):
    mean, low, high = np.array(SQUASHED).T[..., None]
    if dtype == np.float64:
        mean = mean + 10 * np.sign(mean)
    if dtype == jnp.bfloat16:
        mean, low, high = mean[:6], low[:6], high[:6]

    def params(x):
        return ps.tanh_normal.Params(*(y.astype(dtype) for y in x), low, high)

    with jax.enable_x64(dtype == np.float64):
        to_mean, to_log_std = mean_score(
            lambda x: ps.tanh_normal.sample(KEY, params(x), shape=DRAWS),
            lambda x, action: ps.tanh_normal.log_prob(params(x), action),
            (mean, 0 * mean),
        )
    assert np.abs(to_mean).max() < 0.05
    assert np.abs(to_log_std).max() < 0.1


def test_a_bound_gets_the_mass_of_its_tail():
    mean, log_std = np.float32([[-30, 0, 7, 9, 40], [0, -2, 1, 0, -1]])[..., None]
    found = ps.tanh_normal.log_prob(ps.tanh_normal.Params(mean, log_std, -2, 2), 2 + 0 * mean)
    start = np.linspace(7, 9, 100_001, dtype=np.float32)
    start = float(start[np.asarray(jnp.tanh(start)) < 1].max())  # A GPU also has stray earlier 1s.
    expected = stats.norm.logsf(start, mean, np.exp(log_std)) - np.log(2 - 2 * np.tanh(start))
    assert_close(found, expected[:, 0], 1e-4)


@pytest.mark.parametrize(
    ("head", "rows"),
    [
        (ps.beta, [[[0.02], [2.0], [0.05]], [[3.0], [0.05], [0.05]]]),
        (ps.dirichlet, [[[0.01, 0.03, 2.0]]]),
    ],
)
def test_small_concentrations_have_no_drift(head, rows):
    scores = mean_score(
        lambda x: head.sample(KEY, head.Params(*jnp.exp(x)), shape=DRAWS),
        lambda x, action: head.log_prob(head.Params(*jnp.exp(x)), action),
        np.log(np.float32(rows)),
    )
    assert np.abs(scores).max() < 0.04


def dirichlet_kl(a, b):
    def log_beta(x):
        return special.gammaln(x).sum() - special.gammaln(x.sum())

    return log_beta(b) - log_beta(a) + (a - b) @ (special.digamma(a) - special.digamma(a.sum()))


@pytest.mark.parametrize(
    ("head", "count", "concentration"),
    [
        (ps.dirichlet, 4, np.float32(0.03)),
        (ps.dirichlet, 4, np.float16(0.1)),
        (ps.beta, 2, np.float16(0.05)),
    ],
)
def test_no_floor_reaches_an_estimate(head, count, concentration):
    def params(a):
        a = jnp.broadcast_to(a, (DRAWS, count))
        return head.Params(a) if head is ps.dirichlet else head.Params(a[:, :1], a[:, 1:])

    @quick_jit
    def estimates(a):
        p, q = params(a), params(2 * a)
        return estimate_entropy(head, KEY, p), estimate_kl(head, KEY, p, q)

    a = np.full(count, float(concentration))
    expected = stats.dirichlet.entropy(a), dirichlet_kl(a, 2 * a)
    for rows, value in zip(map(as_float64, estimates(concentration)), expected, strict=True):
        assert abs(rows.mean() - value) < 4 * rows.std() / np.sqrt(DRAWS)


def test_rounding_reaches_no_estimate_of_a_composite():
    head, ones = ps.Composite([ps.normal, ps.tanh_normal]), jnp.ones((DRAWS, 1), jnp.bfloat16)
    params = [ps.normal.Params(ones, -8 * ones), ps.tanh_normal.Params(ones, -20 * ones)]
    rows = as_float64(quick_jit(lambda x: estimate_entropy(head, KEY, x))(params))
    expected = 2 * stats.norm.entropy() - 28 + np.log(1 - np.tanh(1) ** 2)
    assert abs(rows.mean() - expected) < 4 / np.sqrt(DRAWS)
