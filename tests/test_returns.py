import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from tests.support import (
    as_float64,
    assert_close,
    assert_equal,
    gradient,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)

TIME_LIMIT = {
    "rewards": [1, 1, 1],
    "next_values": [2, 4, 6],
    "terminated": [False] * 3,
    "truncated": [False, True, False],
    "gamma": 0.5,
}
# Each function as a map from the shared arguments to one array.
FUNCTIONS = {
    "gae": lambda **steps: ps.returns.gae(**steps, values=steps["rewards"], lam=0.5),
    "discounted": ps.returns.discounted,
    "n_step": lambda **steps: ps.returns.n_step(**steps, n=3),
    "lambda_return": lambda **steps: ps.returns.lambda_return(**steps, lam=0.5),
    "vtrace": lambda **steps: sum(
        ps.returns.vtrace(**steps, values=steps["rewards"], log_ratios=steps["rewards"], lam=0.5)
    ),
    "retrace": lambda **steps: ps.returns.retrace(
        **steps, next_q=steps["next_values"], next_log_ratios=steps["rewards"]
    ),
}
every_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)

GAMMA, LAM = 0.9, 0.8
REWARDS, VALUES, NEXT_VALUES, LOG_RATIOS = normals(4, 30, 4)
TERMINATED, TRUNCATED = normals(2, 30, 4, seed=1) > 0.9
STEPS = {
    "rewards": REWARDS,
    "next_values": NEXT_VALUES,
    "terminated": TERMINATED,
    "truncated": TRUNCATED,
}
ERRORS = REWARDS + GAMMA * NEXT_VALUES * ~TERMINATED - VALUES


def by_loops(target):
    """`target(window)` for each start, where `window` indexes the rest of that episode."""
    expected = np.zeros(REWARDS.shape)
    for start, env in np.ndindex(REWARDS.shape):
        window = []
        for t in range(start, len(REWARDS)):
            window.append((t, env))
            if TERMINATED[t, env] or TRUNCATED[t, env]:
                break
        expected[start, env] = target(window)
    return expected


def bootstrapped(window):
    later = 0 if TERMINATED[window[-1]] else GAMMA ** len(window) * NEXT_VALUES[window[-1]]
    return sum(GAMMA**i * REWARDS[step] for i, step in enumerate(window)) + later


def test_the_episodes_end_in_both_ways():
    assert (TERMINATED & ~TRUNCATED).sum() > 5 < (TRUNCATED & ~TERMINATED).sum()


def test_gae_is_a_discounted_sum_of_errors():
    expected = by_loops(lambda w: sum((GAMMA * LAM) ** i * ERRORS[s] for i, s in enumerate(w)))
    assert_close(ps.returns.gae(**STEPS, values=VALUES, gamma=GAMMA, lam=LAM), expected)


@pytest.mark.parametrize("has_next_values", [True, False])
def test_gae_steps_over_what_is_left_out(has_next_values):
    kept, expected = normals(30, 4, seed=2) > -0.3, np.zeros(REWARDS.shape)
    kept[:, 0], kept[-3:, 1], kept[-1, 2] = False, False, True
    for env in range(4):
        advantage, value = 0.0, nan
        for t in np.flatnonzero(kept[:, env])[::-1]:
            if TERMINATED[t, env] or TRUNCATED[t, env]:
                advantage, value = 0.0, 0.0 if TERMINATED[t, env] else nan
            bridges = not np.isnan(value) and not kept[min(t + 1, 29), env]
            if has_next_values and not (TERMINATED[t, env] or bridges):
                value = float(NEXT_VALUES[t, env])
            error = float(REWARDS[t, env]) + GAMMA * value - float(VALUES[t, env])
            advantage, value = error + GAMMA * LAM * advantage, float(VALUES[t, env])
            expected[t, env] = advantage
    inputs = STEPS | {"values": VALUES, "gamma": GAMMA, "lam": LAM}
    inputs = {name: np.where(kept, x, nan).astype(np.float32) for name, x in inputs.items()}
    inputs |= {} if has_next_values else {"next_values": None}
    assert_close(ps.returns.gae(**inputs, where=kept), expected)


def test_gae_bootstraps_across_a_gap_from_the_step_after_it():
    values, flags = np.float32([1, 100, 200, 2, 4, 8]), {"terminated": False, "truncated": False}
    steps = {"rewards": np.zeros(5), "values": values[:-1], "gamma": 0.5, "lam": 0, **flags}
    advantages = ps.returns.gae(**steps, next_values=values[1:], where=[1, 0, 0, 1, 1])
    assert_equal(advantages, [0.5 * 2 - 1, 0, 0, 0.5 * 4 - 2, 0.5 * 8 - 4])


def test_gae_takes_next_values_from_values_and_checks_where():
    ends = {"terminated": [0, 1, 1], "truncated": False}
    steps = TIME_LIMIT | ends | {"values": [1, 2, 10], "next_values": None, "lam": 0.5}
    assert_equal(ps.checked(ps.returns.gae)(**steps), [0.75, -1, -9])
    with raises(ValueError, "returns.gae: where must broadcast to shape (3,), got (3, 1)"):
        ps.returns.gae(**steps, where=np.ones((3, 1)))


@pytest.mark.parametrize(
    ("ends", "expected", "step"),
    [
        ({"terminated": [0, 0, 1], "truncated": [0, 1, 0]}, [nan, nan, -5], 1),
        ({"terminated": [1, 0, 0], "truncated": False}, [-5, nan, nan], 2),
        ({"terminated": [1, 0, 1], "truncated": False, "where": [1, 1, 0]}, [-5, nan, 0], 1),
    ],
)
def test_gae_marks_an_episode_that_it_cannot_bootstrap(ends, expected, step):
    steps = {"rewards": [0, 0, 0], "values": [5, 5, 5], "gamma": 1, "lam": 1, **ends}
    assert_equal(ps.returns.gae(**steps, next_values=None), expected)
    with raises(ps.CheckError, "returns.gae: next_values=None has no value", f"at step {step}"):
        ps.checked(ps.returns.gae)(**steps, next_values=None)


@every_function
def test_flags_may_be_scalars_or_shared_by_several_agents(f):
    agents = {name: STEPS[name][..., None] * np.float32([[[1, -2]]]) for name in list(STEPS)[:2]}
    actual = f(**agents, terminated=TERMINATED[..., None], truncated=False, gamma=[[[0.9, 0.5]]])
    for i, gamma in enumerate([0.9, 0.5]):
        alone = {name: x[..., i] for name, x in agents.items()}
        flags = {"terminated": TERMINATED, "truncated": np.zeros_like(TRUNCATED)}
        assert_close(actual[..., i], f(**alone, **flags, gamma=gamma))


@every_function
def test_many_environments_give_what_few_do(f):
    gamma = np.float32([[0.9, 0.5, 1, 0]])
    many = {name: np.tile(x, 8) for name, x in (STEPS | {"gamma": gamma}).items()}
    assert_close(f(**many), np.tile(f(**STEPS, gamma=gamma), 8))


def test_an_exported_return_takes_any_number_of_environments():
    def advantages(steps):
        return ps.returns.normalize(FUNCTIONS["gae"](**steps, gamma=GAMMA))

    shapes = jax.export.symbolic_args_specs(STEPS, "30, environments")
    assert_close(jax.export.export(jax.jit(advantages))(shapes).call(STEPS), advantages(STEPS))


def test_discounted():
    assert_close(ps.returns.discounted(**STEPS, gamma=GAMMA), by_loops(bootstrapped))


@pytest.mark.parametrize("n", [1, 2, 3, 6, 8, 10**9])
def test_n_step(n):
    expected = by_loops(lambda window: bootstrapped(window[:n]))
    assert_close(ps.returns.n_step(**STEPS, gamma=GAMMA, n=n), expected)


def test_lambda_return_is_a_mixture_of_n_step_returns():
    def mixture(window):
        shares = [(1 - LAM) * LAM**i for i in range(len(window) - 1)] + [LAM ** (len(window) - 1)]
        return sum(share * bootstrapped(window[: i + 1]) for i, share in enumerate(shares))

    assert_close(ps.returns.lambda_return(**STEPS, gamma=GAMMA, lam=LAM), by_loops(mixture))


def test_vtrace_is_the_papers_sum():
    rho, c = np.exp(LOG_RATIOS).clip(max=1.5), LAM * np.exp(LOG_RATIOS).clip(max=0.7)

    def correction(window):
        traces = np.cumprod([1] + [GAMMA * c[step] for step in window])
        return sum(traces[i] * rho[step] * ERRORS[step] for i, step in enumerate(window))

    rates = {"gamma": GAMMA, "lam": LAM, "clip_rho": 1.5, "clip_c": 0.7}
    actual = ps.returns.vtrace(**STEPS, values=VALUES, log_ratios=LOG_RATIOS, **rates)
    assert_close(actual.targets, VALUES + by_loops(correction))
    later = by_loops(lambda window: correction(window[1:]))
    assert_close(actual.advantages, rho * (ERRORS + GAMMA * LAM * later))


def test_retrace_is_the_papers_sum():
    # Here `VALUES` are the Q-values of the actions taken, and `LOG_RATIOS` are those actions' too.
    c, errors = LAM * np.exp(as_float64(LOG_RATIOS)).clip(max=1), as_float64(ERRORS)

    def correction(window):
        traces = np.cumprod([1] + [GAMMA * c[step] for step in window[1:]])
        return sum(trace * errors[step] for trace, step in zip(traces, window, strict=True))

    next_q, ratios = (np.r_[x[1:], nan * x[:1]] for x in (VALUES, LOG_RATIOS))
    next_q[TERMINATED | TRUNCATED] = ratios[TERMINATED | TRUNCATED] = nan
    actual = ps.returns.retrace(
        **STEPS, next_q=next_q, next_log_ratios=ratios, gamma=GAMMA, lam=LAM
    )
    assert_close(actual, VALUES + by_loops(correction))


def with_gradients(rewards, values, next_values, log_ratios, gamma, lam, clip):
    """Every return, on steps whose episodes end at 1 and 3."""
    time, returns = np.arange(6)[:, None], ps.returns
    steps = {"rewards": rewards, "next_values": next_values, "gamma": gamma, "stop_gradient": False}
    steps |= {"terminated": time == 1, "truncated": time == 3}
    clips = {"clip_rho": clip, "clip_c": clip}
    return [
        returns.gae(**steps, values=values, lam=lam),
        returns.discounted(**steps),
        returns.n_step(**steps, n=2),
        returns.lambda_return(**steps, lam=lam),
        *returns.vtrace(**steps, values=values, log_ratios=log_ratios, lam=lam, **clips),
        returns.retrace(**steps, next_q=values, next_log_ratios=log_ratios, lam=lam),
    ]


def test_grads_are_right_where_a_weight_or_an_error_is_zero():
    rewards, values, next_values, log_ratios = normals(4, 6, 4)
    values[1], log_ratios[1], log_ratios[4, 0] = rewards[1], 0.5, 1000
    rates = [[[0.9, 0.9, 0.9, 0]], [[0.5, 1, 0, 0.5]], 2.0]
    point = [as_float64(x) for x in (rewards, values, next_values, log_ratios, *rates)]
    direction = [normals(*x.shape, seed=i, dtype=float) for i, x in enumerate(point)]

    def along(distance):
        return jnp.stack(
            with_gradients(*jax.tree.map(lambda x, v: x + distance * v, point, direction))
        )

    with jax.enable_x64():
        f = quick_jit(lambda distance: jax.jvp(along, (distance,), (1.0,)))
        behind, ahead = (as_float64(f(distance)[0]) for distance in (-1e-6, 1e-6))
        assert_close(f(0.0)[1], (ahead - behind) / 2e-6)


@pytest.mark.parametrize("environments", [1, pytest.param(32, marks=pytest.mark.slow)])
def test_junk_reaches_only_the_gradients_that_use_it(environments):
    @quick_jit
    def grads(arrays, weights):
        results, vjp = jax.vjp(with_gradients, *arrays, 0.9, 0.8, 1.0)
        *array_grads, gamma_grad, lam_grad, _ = vjp([weights] * len(results))
        return jnp.stack(array_grads), gamma_grad + lam_grad

    clean, time = normals(4, 6, environments), np.indices((6, environments), np.float32)[0]
    junk = np.where(time // 2 == 1, nan, clean)
    junk[2, 1] = nan  # A terminal value.
    others = np.float32(time // 2 != 1)
    expected = grads(clean, others)
    assert expected[0].any((1, 2)).all()
    for x, y in zip(grads(junk, others), expected, strict=True):
        assert_close(x, y)
    array_grads, rate_grads = grads(junk, np.where(others, 1, np.float32(nan)))
    assert_close(array_grads[:, others > 0], expected[0][:, others > 0])
    assert np.isnan([rate_grads, grads(junk, 1 + 0 * others)[1]]).all()


def test_gae_passes_no_gradient_to_what_is_left_out():
    def advantages(x):
        numbers = {"rewards": x[0], "values": x[1], "gamma": x[2], "lam": x[3]}
        flags = {"terminated": [0, 0, 1], "truncated": False, "where": [1, 0, 1]}
        return ps.returns.gae(**numbers, **flags, next_values=None, stop_gradient=False)[0]

    # The advantage is r0 + gamma * v2 - v0 + gamma * lam * (r2 - v2).
    actual = gradient(advantages, [[1, nan, 7], [2, nan, 3], [0.5, nan, 0.5], [0.25, nan, 1]])
    assert_close(actual, [[1, 0, 0.125], [-1, 0, 0.375], [4, 0, 0], [2, 0, 0]])


@jax.jit
def rescalings(x, epsilon):
    functions = ps.returns.signed_hyperbolic, ps.returns.signed_parabolic
    return [
        jax.vmap(jax.value_and_grad(lambda x, f=f: f(x, epsilon=epsilon)))(x) for f in functions
    ]


@pytest.mark.parametrize("epsilon", [0.0, 1e-6, 1e-3, 0.5])
def test_value_rescaling_keeps_its_digits(epsilon):
    def exact(x):
        with decimal.localcontext(prec=200):
            x, e = decimal.Decimal(float(x)), decimal.Decimal(epsilon)
            root = (abs(x) + 1).sqrt()
            # The paper's inverse is `inner**2 - 1`.
            inner = ((1 + 4 * e * (abs(x) + 1 + e)).sqrt() - 1) / (2 * e) if e else abs(x) + 1
            compressed = (root - 1).copy_sign(x) + e * x, 1 / (2 * root) + e
            return [compressed, ((inner**2 - 1).copy_sign(x), 1 / (1 / (2 * inner) + e))]

    x = np.outer([1, -1], np.r_[0, np.logspace(-30, 38.5, 138)]).astype(np.float32).ravel()
    with np.errstate(over="ignore"):
        expected = np.float32(np.float64([exact(value) for value in x])).transpose(1, 2, 0)
    inside = np.isfinite(expected).all(1, keepdims=True) | [[True], [False]]
    np.testing.assert_allclose(np.array(rescalings(x, epsilon))[inside], expected[inside], 1e-6)


@pytest.mark.parametrize("f", [ps.returns.signed_hyperbolic, ps.returns.signed_parabolic])
def test_value_rescaling_keeps_masks_and_marks_a_wrong_epsilon(f):
    x = np.float32([0, -inf, inf, nan])
    assert_equal(f(x), x)
    assert_equal(gradient(lambda x: f(x)[0], x)[1:], [0, 0, 0])
    assert np.isnan(f(x, epsilon=-1e-3)).all()
    with raises(ps.CheckError, f"returns.{f.__name__}: epsilon is negative"):
        ps.checked(f)(x, epsilon=-1e-3)


def test_a_time_limit_is_no_termination():
    def advantages(values):
        return ps.returns.gae(**TIME_LIMIT, values=values, lam=0.5)

    assert_equal(advantages([1, 2, 10]), [1.25, 1, -6])
    assert_equal(gradient(advantages, [1.0, 2.0, 10.0]), [0, 0, 0])


@every_function
def test_vmap_equals_a_batch_and_there_is_no_gradient(f):
    assert_close(jax.vmap(lambda x: f(**x, gamma=GAMMA), 1, 1)(STEPS), f(**STEPS, gamma=GAMMA))
    grads = gradient(lambda x: f(**STEPS | {"rewards": x, "next_values": x}, gamma=x), REWARDS)
    assert not grads.any()


@every_function
def test_junk_stays_in_its_own_episode(f):
    clean = TIME_LIMIT | {"terminated": [0, 1, 0]}
    actual = f(**clean | {"next_values": [2, nan, nan]})
    assert_equal(actual, [*f(**clean)[:2], nan])


@pytest.mark.parametrize("junk", ["rewards", "gamma"])
def test_a_long_window_takes_no_junk_from_the_next_episode(junk):
    def first_episode(steps):
        ends = {"terminated": np.arange(12) == 2, "truncated": False}
        return ps.returns.n_step(**steps, **ends, next_values=1, n=9, stop_gradient=False)[:3].sum()

    steps = {"rewards": np.ones(12), "gamma": np.full(12, 0.5)}
    steps[junk][3:] = nan
    total, gradients = quick_jit(jax.value_and_grad(first_episode))(steps)
    assert_close(total, 1.75 + 1.5 + 1)
    assert_close(gradients["rewards"], [1, 1.5, 1.75] + [0] * 9)
    assert_close(gradients["gamma"], [1.5, 1.5] + [0] * 10)


def test_discounted_reads_no_value_within_an_episode():
    assert_equal(ps.returns.discounted(**TIME_LIMIT | {"next_values": [nan, 4, 6]}), [2.5, 3, 4])


@every_function
def test_16_bit_steps_are_computed_in_float32(f):
    narrow = {name: x.astype(jnp.bfloat16) for name, x in STEPS.items()}
    wide = {name: x.astype(np.float32) for name, x in narrow.items()}
    assert_close(f(**narrow, gamma=0.99), f(**wide, gamma=0.99))


@every_function
def test_no_steps(f):
    assert f(**{name: x[:0] for name, x in STEPS.items()}, gamma=1).shape == (0, 4)


def test_shapes_must_be_equal():
    with raises(ValueError, "returns.gae: values must broadcast to shape (3,), got (3, 1)"):
        ps.returns.gae(**TIME_LIMIT, values=np.zeros((3, 1)), lam=1)
    square = {name: x[:4] for name, x in STEPS.items()} | {"gamma": GAMMA}
    for name in ("gamma", "next_values", "terminated", "truncated"):
        with raises(ValueError, f"{name} must have no batch axes, or one for each of (4, 4)"):
            ps.returns.discounted(**square | {name: np.ones(4)})
    with raises(ValueError, "returns.n_step: n must be at least 1"):
        ps.returns.n_step(**TIME_LIMIT, n=0)
    with raises(ValueError, "group_advantages: rewards must have a group axis 1"):
        ps.returns.group_advantages([1, 2], axis=1)


@pytest.mark.parametrize("axis", [0, -1])
def test_group_advantages_leave_out_truncated_episodes(axis):
    whole = np.ma.array(REWARDS.astype(float), mask=TRUNCATED)
    centred = whole - whole.mean(axis, keepdims=True)
    actual = ps.returns.group_advantages(REWARDS, truncated=TRUNCATED, axis=axis)
    assert_close(actual, (centred / (whole.std(axis, keepdims=True) + 1e-6)).filled(0))


@pytest.mark.parametrize("normalise", [False, True])
def test_leave_one_out_subtracts_the_mean_of_the_others(normalise):
    cut, expected = TRUNCATED.copy(), np.zeros(REWARDS.shape)
    cut[0], cut[1] = [True] * 4, [True, False, True, True]
    for group, i in np.argwhere(~cut):
        rewards = REWARDS[group].astype(float)
        if others := [rewards[j] for j in range(4) if j != i and not cut[group, j]]:
            scale = np.std([rewards[i], *others]) + 1e-6 if normalise else 1
            expected[group, i] = (rewards[i] - np.mean(others)) / scale
    options = {"truncated": cut, "axis": 1, "normalise": normalise, "leave_one_out": True}
    assert_close(ps.returns.group_advantages(np.where(cut, nan, REWARDS), **options), expected)


def test_group_advantages_ignore_the_scale():
    rewards = np.outer([1, 3], [1e-25, 1, 1e20]).astype(np.float32)
    assert_close(ps.returns.group_advantages(rewards, axis=0, epsilon=0), [[-1] * 3, [1] * 3])


def test_a_group_with_nothing_to_tell_apart_has_no_advantage():
    assert not ps.returns.group_advantages([1e4 / 3] * 7, epsilon=0).any()
    assert not ps.returns.group_advantages([nan, inf], truncated=[1, 1]).any()
    assert_equal(gradient(lambda x: ps.returns.group_advantages(x) ** 2, [1.0, 2.0]), [0, 0])


def test_normalize_leaves_entries_out():
    whole = np.ma.array(REWARDS.astype(float), mask=TRUNCATED)
    actual = ps.returns.normalize(np.where(TRUNCATED, nan, REWARDS), where=~TRUNCATED)
    assert_close(actual, ((whole - whole.mean()) / whole.std()).filled(0))
    assert not ps.returns.normalize(nan * REWARDS, where=np.zeros_like(TRUNCATED)).any()
    assert np.isnan(ps.returns.normalize(np.where(TRUNCATED, nan, 1 + 0 * REWARDS))).all()
    assert ps.returns.normalize([]).shape == (0,)
    with raises(ValueError, "returns.normalize: where must have the shape of x, (2,), got (2, 1)"):
        ps.returns.normalize([1, 2], where=[[1], [1]])


@pytest.mark.parametrize(
    "f", [ps.returns.normalize, lambda x: ps.returns.group_advantages(x, epsilon=0)]
)
def test_neither_rounding_nor_scale_reaches_normalized_advantages(f):
    each = jax.jit(jax.vmap(f))
    assert not each(np.float32([[9.7], [0.1], [-1e4 / 3], [3e38]]).repeat(512, 1)).any()
    signs = np.sign(normals(512))
    x = np.float32([3e38 * signs, 1e-30 * signs, 1e6 + signs / 16, 9.7 + 1e-6 * signs])
    assert_close(each(x), np.tile((signs - signs.mean()) / signs.std(), (4, 1)))


def test_normalize_reads_16_bits_and_passes_no_gradient():
    x = REWARDS.astype(jnp.bfloat16)
    wide = x.astype(float)
    assert_close(ps.returns.normalize(x, epsilon=0.5), (wide - wide.mean()) / (wide.std() + 0.5))
    assert_equal(gradient(lambda x: ps.returns.normalize(x)[0], [1.0, 2.0, 4.0]), [0, 0, 0])


def test_an_unclipped_ratio_that_overflows_makes_no_nan():
    steps = TIME_LIMIT | {"values": [2, 3, 3], "log_ratios": [200, 200, 200]}
    actual = ps.returns.vtrace(**steps, lam=1, clip_rho=inf, clip_c=inf)
    assert_equal(actual, [[2, 3, inf], [0, 0, inf]])
