import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample.heads.dirichlet import Params
from tests.heads.subjects import SUBJECTS
from tests.support import as_float64, assert_close, assert_equal, inf, nan, quick_jit, raises

KEY, SUBJECT = ps.random.stream(9), SUBJECTS["dirichlet"]
GRID = np.float32(list(itertools.product([0.01, 0.3, 1, 7, 200, 1e4], repeat=3)))


@jax.jit
def scores(a, action):
    def total(a):
        head, p = ps.dirichlet, Params(a)
        results = head.log_prob(p, action), head.entropy(p), head.kl(p, Params(1.25 * GRID))
        return results[0].sum(), (*results, head.mode(p))

    return jax.grad(total, has_aux=True)(a)


@pytest.mark.slow
def test_scores_stay_right_at_large_and_small_concentrations():
    a, rng = as_float64(GRID), np.random.default_rng(0)
    action = np.float32([rng.dirichlet(row).clip(1e-30) for row in a])
    x = as_float64(action) / as_float64(action).sum(-1, keepdims=True)
    gradients, (log_prob, entropy, kl, _) = scores(GRID, action)
    assert_close(log_prob, list(map(stats.dirichlet.logpdf, x, a)), 1e-4)
    assert_close(entropy, list(map(stats.dirichlet.entropy, a)), 1e-5)
    assert_close(kl, [SUBJECT.kl(Params(row), Params(1.25 * row)) for row in a], 1e-4)
    mean_logs = special.digamma(a) - special.digamma(a.sum(-1, keepdims=True))
    assert_close(gradients, np.log(x) - mean_logs, 1e-4)


def test_edges_of_the_simplex_and_bad_concentrations():
    a, action = np.full(GRID.shape, 2, np.float32), np.full(GRID.shape, 1 / 3, np.float32)
    a[:3] = [[1, 1, 1], [0.5, 3, 5], [0.5, 0.5, 0.1]]
    a[7:11, 1] = [0, -1, inf, nan]
    action[:3] = [1, 0, 0]
    action[3:7] = [[0.5, 0.6, -0.1], [0.33, 0.33, 0.33], [inf, 0, 0], [nan, 0.5, 0.5]]
    gradients, (log_prob, entropy, kl, mode) = jax.device_get(scores(a, action))
    assert np.isfinite(gradients).all()
    assert np.isfinite(log_prob[:3]).all()
    assert_close(
        log_prob[[0, *range(3, 12)]], [np.log(2), *[-inf] * 3, *[nan] * 5, np.log(120 / 27)], 1e-5
    )
    assert_close(mode[:3], [[1 / 3] * 3, [0, 1 / 3, 2 / 3], [0.5, 0.5, 0]])
    for x in (entropy, kl, *mode.T):
        assert_equal(np.flatnonzero(np.isnan(x)), np.arange(7, 11))


def broken_stick(a, uniforms):
    later = a[:, :0:-1].cumsum(-1)[:, ::-1]
    taken = special.betaincinv(a[:, :-1], later, uniforms)
    left = special.betainccinv(later, a[:, :-1], uniforms).cumprod(-1)
    return np.stack([taken[..., 0], left[..., 0] * taken[..., 1], left[..., 1]], -1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.float16])
def test_draws_are_exact_and_score_finitely_at_any_concentration(dtype):
    @quick_jit
    def draw(a):
        def total(a):
            action, log_prob = ps.dirichlet.sample_and_log_prob(
                KEY, Params(a.astype(dtype)), shape=20
            )
            return action[..., 0].sum() + 1e-3 * log_prob.mean(), (action, log_prob)

        gradients, (action, log_prob) = jax.grad(total, has_aux=True)(a)
        return action, log_prob, ps.dirichlet.log_prob(Params(a.astype(dtype)), action), gradients

    action, log_prob, again, gradients = map(as_float64, draw(GRID))
    assert all(np.isfinite(x).all() for x in (log_prob, gradients))
    assert (action > 0).all()
    assert_close(again, log_prob, 1e-5)
    uniforms = as_float64(ps.random.uniform(KEY, (len(GRID), 20, 2))).swapaxes(0, 1) + 2.0**-24
    expected, limits = broken_stick(as_float64(GRID.astype(dtype)), uniforms), jnp.finfo(dtype)
    # A concentration of 0.01 raises its uniform, and that one's rounding, to the power 100.
    np.testing.assert_allclose(action, expected, max(1e-3, limits.eps), float(limits.tiny))
    assert np.abs(action.sum(-1) - 1).max() < max(1e-6, limits.eps)


@pytest.mark.slow
def test_checked_names_a_wrong_value():
    log_prob = ps.checked(quick_jit(ps.dirichlet.log_prob))
    with raises(ps.CheckError, "dirichlet.log_prob: concentration must be positive and finite"):
        log_prob(Params(np.float32([1, 0])), np.float32([0.5, 0.5]))
    with raises(ps.CheckError, "dirichlet.log_prob: the action is not on the simplex"):
        log_prob(Params(np.float32([1, 1])), np.float32([0.5, 0.6]))


def test_a_simplex_needs_two_entries_and_room():
    for name, bound in (("low", [0, 0.1]), ("high", 0.9)):
        with raises(
            ValueError, f"dirichlet.from_output: {name} must be static, with [0, 1] within"
        ):
            ps.dirichlet.from_output(np.zeros(2), 2, **{name: bound})
    with raises(ValueError, "dirichlet.entropy: concentration must have shape [..., D]", "(1,)"):
        ps.dirichlet.entropy(Params([1.0]))
    with raises(ValueError, "dirichlet.output_size: size must be at least 2"):
        ps.dirichlet.output_size(1)


def test_from_output_is_exported_for_any_batch():
    def concentrations(flat):
        return ps.dirichlet.from_output(flat, 3).concentration

    flat = np.linspace(-2, 2, 60, dtype=np.float32).reshape(20, 3)
    exported = jax.export.export(jax.jit(concentrations))(
        jax.export.symbolic_args_specs(flat, "batch, 3")
    )
    assert_close(exported.call(flat), concentrations(flat))
