import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    assert_trees_close,
    gradient,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)


@pytest.mark.parametrize(("low", "high"), [(0.2, None), (0.1, 0.4), (1.5, 0.0)])
def test_ppo_policy_is_the_clipped_surrogate(low, high):
    new, old, advantages = normals(3, 200)
    ratio = np.exp(as_float64(new) - old)
    clipped = ratio.clip(1 - low, 1 + (low if high is None else high))
    actual = ps.losses.ppo_policy(new, old, advantages, clip=low, clip_high=high)
    assert_close(actual, -np.minimum(ratio * advantages, clipped * advantages))


def test_a_clipped_ratio_never_overflows():
    arrays = [0.0, 0.0, -inf, -inf], [-500.0, -500.0, 0.0, 0.0], [1.0, 0.0, -1.0, 1.0]
    assert_close(ps.losses.ppo_policy(*arrays), [-1.2, 0, 0.8, 0])
    assert_equal(gradient(ps.losses.ppo_policy, *arrays), [0, 0, 0, 0])


def test_a_ratio_keeps_its_digits_until_it_overflows():
    x = np.float32([*np.linspace(-86.9, 88.72, 100_001), 0, -200, -inf, 88.73, 1e30, inf, nan])
    ratios = ps.losses.importance_weights(x, np.zeros_like(x), high=inf)
    np.testing.assert_allclose(ratios[:-7], np.exp(as_float64(x[:-7])), 2.4e-7)
    assert_equal(ratios[-7:], [1, 0, 0, inf, inf, inf, nan])


def test_the_gradient_of_ppo_policy_at_a_limit_at_nan_and_at_masked_actions():
    def loss(new):
        return ps.losses.ppo_policy(new, [0, 0, 0, -inf, -inf], [2, -2, 1, 1, 1], clip=0)

    assert_equal(gradient(loss, [0, 0, nan, nan, -inf]), [-2, 2, nan, nan, 0])


@pytest.mark.parametrize("clip", [None, 0.3])
def test_ppo_value_is_the_larger_squared_error(clip):
    values, targets, old = normals(3, 200)
    clipped = values if clip is None else values.clip(old - clip, old + clip)
    expected = 0.5 * np.maximum((values - targets) ** 2, (clipped - targets) ** 2)
    assert_close(ps.losses.ppo_value(values, targets, old_values=old, clip=clip), expected)


def both(new, old, target):
    value_loss = ps.losses.ppo_value(new, target, old_values=old, clip=0.3)
    return ps.losses.ppo_policy(new, old, target) + value_loss


def test_only_the_first_argument_gets_a_gradient():
    new, old, target = 0.3 * normals(3, 20)
    assert_derivatives(lambda new: both(new, old, target), new)
    assert not np.any(gradient(both, new, old, target, argnums=(1, 2)))


def test_nan_and_a_negative_clip_show():
    assert np.isnan(both(*np.where(np.eye(3), nan, 0))).all()
    assert np.isnan(ps.losses.ppo_policy(0, 0, 1, clip=-0.2))
    assert np.isnan(ps.losses.ppo_value(0, 0, old_values=0, clip=-0.2))


def test_bad_arguments():
    with raises(ValueError, "advantages must have the shape of log_prob, (2,), got (2, 1)"):
        ps.losses.ppo_policy([0, 0], [0, 0], [[1], [1]])
    with raises(ValueError, "losses.ppo_value: clip needs old_values"):
        ps.losses.ppo_value([0], [0], clip=0.2)


def test_sac_terms_and_who_gets_their_gradients():
    q, log_prob, rewards = normals(3, 4)
    terminated, alpha = np.array([0, 1, 0, 1], bool), 0.2

    def target(next_q):
        steps = {"rewards": rewards, "next_log_prob": log_prob, "terminated": terminated}
        return ps.losses.sac_target(**steps, next_q=next_q, gamma=0.9, alpha=alpha)

    expected = rewards + 0.9 * ~terminated * (q - alpha * log_prob)
    assert_close(target(np.where(terminated, nan, q)), expected)
    assert not gradient(target, q).any()

    def actor(log_prob, q, alpha):
        return ps.losses.sac_actor(log_prob, q, alpha=alpha)

    def temperature(log_alpha, log_prob):
        return ps.losses.sac_temperature(log_alpha, log_prob, target_entropy=-1.0)

    excess = alpha * (1 - log_prob)
    for f, arguments, value, grads in [
        (ps.losses.sac_critic, (q, rewards), (q - rewards) ** 2 / 2, (q - rewards, 0 * q)),
        (actor, (log_prob, q, alpha), alpha * log_prob - q, (0 * q + alpha, 0 * q - 1, 0)),
        (temperature, (np.log(alpha), log_prob), excess, (excess.sum(), 0 * q)),
    ]:
        assert_close(f(*arguments), value)
        assert_trees_close(gradient(f, *arguments, argnums=range(len(arguments))), grads)


def quantile_by_loops(quantiles, targets, taus, kappa):
    """One sample's loss, and its gradient."""
    loss, grads = 0.0, np.zeros(len(quantiles))
    for i, (quantile, tau) in enumerate(zip(as_float64(quantiles), taus, strict=True)):
        for error in as_float64(targets) - quantile:
            weight = abs(tau - (error < 0)) / len(targets)
            loss += weight * (special.huber(kappa, error) / kappa if kappa else abs(error))
            grads[i] -= weight * (np.clip(error / kappa, -1, 1) if kappa else np.sign(error))
    return loss, grads


@jax.jit
def quantile_and_grads(quantiles, targets, taus, kappa):
    def loss(quantiles, targets, taus, kappa):
        return ps.losses.quantile(quantiles, targets, taus=taus, kappa=kappa)

    value, vjp = jax.vjp(loss, quantiles, targets, taus, kappa)
    return value, *vjp(jnp.ones_like(value))


QUANTILES, TARGETS, TAUS = (
    normals(4, 3),
    normals(4, 5, seed=1),
    special.expit(normals(4, 3, seed=2)),
)
KAPPAS = np.float32([0, 0.5, 1, 3])


@pytest.mark.parametrize("unit", [1, 2.0**-80, 2.0**80])
def test_quantile_is_the_papers_double_sum_in_any_units(unit):
    actual = quantile_and_grads(unit * QUANTILES, unit * TARGETS, TAUS, unit * KAPPAS)
    expected = list(zip(*map(quantile_by_loops, QUANTILES, TARGETS, TAUS, KAPPAS), strict=True))
    assert_close(actual[0] / unit, expected[0])
    assert_close(actual[1], expected[1])
    assert not any(np.any(x) for x in actual[2:])


def test_quantile_defaults_to_the_midpoints_whose_quantiles_minimize_it():
    narrow = QUANTILES[0].astype(jnp.bfloat16)
    expected, _ = quantile_by_loops(narrow, TARGETS[0], [1 / 6, 3 / 6, 5 / 6], 1)
    assert_close(ps.losses.quantile(narrow, TARGETS[0]), expected)
    samples = np.exp(normals(600))
    best = np.quantile(samples, [1 / 6, 3 / 6, 5 / 6])
    assert_close(gradient(lambda x: ps.losses.quantile(x, samples, kappa=0), best), [0, 0, 0])


def test_quantile_marks_a_wrong_row_and_its_gradient():
    targets, taus, kappas = TARGETS.copy(), TAUS.copy(), KAPPAS.copy()
    targets[0, 1], taus[1, 2], kappas[2] = nan, 1.5, -1
    loss, grads = quantile_and_grads(QUANTILES, targets, taus, kappas)[:2]
    assert_equal(np.isnan(np.c_[loss, grads]), np.tile([[True], [True], [True], [False]], 4))
    for where, message in [([1, 1, 1, 1], "taus holds"), ([1, 0, 1, 1], "kappa is negative")]:
        with raises(ps.CheckError, f"losses.quantile: {message}", f"in row {1 + where.count(0)}"):
            ps.checked(ps.losses.quantile)(QUANTILES, targets, taus=taus, kappa=kappas, where=where)


def test_quantile_guesses_no_axis():
    square = np.zeros((3, 3))
    with raises(ValueError, "losses.quantile: targets must have the batch axes", "[..., None]"):
        ps.losses.quantile(square, square[0])
    with raises(ValueError, "taus must hold 3 levels, one a quantile, got (3, 1)"):
        ps.losses.quantile(square, square, taus=square[:, :1])
    with raises(ValueError, "where must broadcast to shape (3,), got (3, 3)"):
        ps.losses.quantile(square, square, where=square)
    with raises(ValueError, "targets must have a last axis that is not empty, got (3, 0)"):
        ps.losses.quantile(square, square[:, :0])
    assert ps.losses.quantile(square[:0], square[:0]).shape == (0,)


def test_the_kl_estimators_average_to_the_kl():
    log_p = special.log_softmax(normals(9))
    log_q = special.log_softmax(log_p + 0.05 * normals(9, seed=1))
    p, kl = np.exp(log_p), stats.entropy(np.exp(as_float64(log_p)), np.exp(as_float64(log_q)))
    assert_close(p @ ps.losses.kl_k1(log_p, log_q), kl, 2e-7)
    assert_close(p @ ps.losses.kl_k3(log_p, log_q), kl, 2e-7)
    assert_close(p @ ps.losses.kl_k2(log_p, log_q) / kl, 1, 0.05)


def test_k3_keeps_its_digits_at_every_ratio():
    x = np.outer([1, -1], np.logspace(-6, 1.5, 99)).astype(np.float32)
    assert_close(ps.losses.kl_k3(0 * x, x) / (np.expm1(as_float64(x)) - x), 1 + 0 * x, 4e-6)
    assert_equal(ps.losses.kl_k3([0, -inf, -inf], [-inf, 0, -inf]), [inf, inf, 0])
    x = np.outer([1, -1], np.logspace(-6, 1.9, 99)).astype(np.float32)
    ratios = gradient(lambda x: ps.losses.kl_k3(0 * x, x), x) / np.expm1(as_float64(x))
    assert_close(ratios, 1 + 0 * x, 2e-6)


def test_derivatives_of_the_kl_estimators_where_the_policies_agree_and_differ():
    log_probs = 0.3 * normals(2, 9)
    log_probs[:, :3] = -1
    assert_derivatives(lambda x: (ps.losses.kl_k2(*x), ps.losses.kl_k3(*x)), log_probs)


@pytest.mark.parametrize("name", ["sac_critic", "kl_k1", "kl_k2", "kl_k3"])
def test_a_column_does_not_broadcast_against_a_row(name):
    with raises(ValueError, f"losses.{name}", "(3,), got (3, 1)"):
        getattr(ps.losses, name)(np.zeros(3), np.zeros((3, 1)))


@pytest.mark.parametrize(
    "term",
    [
        ps.losses.kl_k1,
        ps.losses.kl_k2,
        ps.losses.kl_k3,
        lambda x, y: ps.losses.ppo_policy(x, y, np.ones(5)),
    ],
)
def test_padding_that_is_left_out_has_a_zero_gradient(term):
    new, old = np.float32([[-1, -100, -inf, -1, -inf], [-1.1, -1, -1, -inf, -inf]])
    assert_equal(gradient(lambda x: term(x, old)[0], new)[1:], [0, 0, 0, 0])


# Each loss as a function of four arrays.
LOSSES = {
    "ppo_policy": lambda f, a, b, c, d, **kw: f(a, b, c, clip_high=abs(d), **kw),
    "dual_clip": lambda _, a, b, c, d, **kw: ps.losses.ppo_policy(
        a, b, c, dual_clip=1 + abs(d), **kw
    ),
    "cispo": lambda f, a, b, c, d, **kw: f(a, b, c, clip=abs(d), **kw),
    # Sequences of one token, so that leaving a sample out changes no other.
    "gspo": lambda f, a, b, c, d, where: f(
        *(x[:, None] for x in (a, b, c)), where=None if where is None else where[:, None]
    )[:, 0],
    "importance_weights": lambda f, a, b, c, d, **kw: f(a, b, high=abs(c), **kw),
    "ppo_value": lambda f, a, b, c, d, **kw: f(a, b, old_values=c, clip=abs(d), **kw),
    "quantile": lambda f, a, b, c, d, **kw: f(
        a[:, None], b[:, None], taus=jnp.minimum(abs(c), 1)[:, None], kappa=abs(d), **kw
    ),
    "sac_target": lambda f, a, b, c, d, **kw: f(
        rewards=a, next_q=b, next_log_prob=c, terminated=a > 1, gamma=0.9, alpha=d, **kw
    ),
    "sac_actor": lambda f, a, b, c, d, **kw: f(a, b, alpha=c, **kw),
    "sac_temperature": lambda f, a, b, c, d, **kw: f(a, b, target_entropy=c, **kw),
} | dict.fromkeys(
    ["sac_critic", "kl_k1", "kl_k2", "kl_k3"], lambda f, a, b, c, d, **kw: f(a, b, **kw)
)


def every_row_of(*values):
    return np.float32(list(itertools.product(values, repeat=4))).T


def terms_and_grads(name, arrays, weights, where=None):
    terms, vjp = jax.vjp(
        lambda x: LOSSES[name](getattr(ps.losses, name, None), *x, where=where), arrays
    )
    return terms, vjp(weights)[0]


@pytest.mark.parametrize("name", sorted({*ps.losses.__all__, *LOSSES} - {"aggregate"}))
def test_neither_a_left_out_sample_nor_an_overflow_makes_a_gradient_nan(name):
    finite = every_row_of(0, 1, -1, 100, -100, 1e30, 3e38, -3e38)
    junk = every_row_of(0, 1, -1, 100, 3e38, inf, -inf, nan)
    kept, ones = np.arange(8**4) % 3 == 0, np.ones(8**4, np.float32)
    both = quick_jit(lambda *args: (terms_and_grads(name, *args[:2]), terms_and_grads(name, *args)))

    (terms, grads), masked = both(finite, ones, kept)
    assert not np.isnan(grads).any()
    assert not np.any(both(finite, 0 * ones, kept)[0][1])
    assert_trees_close(masked, (np.where(kept, terms, 0), np.where(kept, grads, 0)))
    assert not any(np.any(x) for x in both(junk, nan * ones, ones == 0)[1])


def test_an_overflow_is_infinite_and_leaves_the_other_samples_their_gradient():
    def loss(w):
        terms = ps.losses.ppo_policy([w, w], [-1, -100], [-1, -1])
        return terms.mean(where=np.array([True, False]))

    assert gradient(loss, -1.0) == 1
    assert_equal(ps.losses.ppo_policy([0, 0], [-100, -100], [-1, 0], clip=inf), [inf, 0])
    assert_equal(ps.losses.sac_temperature(100, [0, 1, 2], target_entropy=-1), [inf, 0, -inf])
    assert_equal(gradient(ps.losses.sac_critic, [1e30], [0.0]), np.float32([1e30]))


def test_a_left_out_sample_adds_nothing_to_a_shared_scalar():
    def loss(log_alpha):
        return ps.losses.sac_temperature(log_alpha, [3, nan], target_entropy=-1, where=[1, 0])

    assert gradient(loss, 0.0) == -2


def test_where_with_16_bits_no_samples_vmap_and_checks():
    x, kept = normals(2, 3, 4).astype(jnp.bfloat16), normals(3, 4, seed=1) > 0
    actual = jax.vmap(lambda q, y, where: ps.losses.sac_critic(q, y, where=where))(*x, kept)
    assert_close(actual, kept * np.subtract(*as_float64(x)) ** 2 / 2)
    assert ps.losses.kl_k1([], [], where=[]).shape == (0,)
    assert ps.checked(ps.losses.ppo_value)([1], [0], old_values=[0], clip=[nan], where=[0]) == 0
    with raises(ValueError, "losses.kl_k1: where must broadcast to shape (2,), got (2, 1)"):
        ps.losses.kl_k1([0, 0], [0, 0], where=[[1], [1]])
