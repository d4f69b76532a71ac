"""What is particular to `Mixture`. The conformance suite has the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample.heads import estimate_entropy, estimate_kl, traits_of
from tests.support import (
    as_float64,
    assert_close,
    assert_equal,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)

KEY, Params = ps.random.stream(9), ps.Mixture.Params
PAIR, SQUASHED = ps.Mixture(ps.normal, 2), ps.Mixture(ps.tanh_normal, 2)


def gaussians(*means):
    return tuple(ps.normal.Params(np.float32(mean), -1.0) for mean in means)


def test_a_draw_is_the_chosen_components_and_has_no_gradient():
    @quick_jit
    def results(params):
        first, second = (ps.random.fold_in(KEY, i) for i in range(2))
        choice = ps.categorical.sample(first, jnp.broadcast_to(params.logits, (8, 2)), shape=3)
        draws = [ps.normal.sample(second, x, shape=3) for x in params.components]
        action, pull_back = jax.vjp(lambda x: PAIR.sample(KEY, x, shape=3), params)
        return action, choice, draws, pull_back(action), PAIR.mode(params)

    params = Params(np.float32([0, 0.2]), gaussians(*normals(2, 8, 1)))
    action, choice, draws, gradients, mode = jax.device_get(results(params))
    assert 0 < choice[0].mean() < 1  # The rows share their logits, but not their choices.
    assert_close(action, np.where(choice[..., None], draws[1], draws[0]))
    assert not any(np.any(x) for x in jax.tree.leaves(gradients))
    assert_close(mode, params.components[1].mean)


@pytest.mark.slow
def test_masks_and_invalid_rows():
    head, size = ps.Mixture(ps.Composite([ps.categorical, ps.normal]), 2), [3, 1]
    flat = normals(5, head.output_size(size))
    flat[2, 0], flat[3, :2], flat[4, :2] = -inf, -inf, nan
    legal = np.array([[True, False, True], [False] * 3, *[[True] * 3] * 3])

    def loss(flat):
        params = traits_of(head).mask(head.from_output(flat, size), [legal, None])
        action, log_prob = head.sample_and_log_prob(KEY, params, shape=200)
        illegal = head.log_prob(params, [jnp.ones(5, int), jnp.zeros((5, 1))])[0]
        second = head.head.log_prob(params.components[1], action)
        return log_prob[:, :3].sum() + illegal, (action, log_prob, illegal, second)

    gradient, found = jax.device_get(quick_jit(jax.grad(loss, has_aux=True))(flat))
    (move, aim), log_prob, illegal, second = found
    assert (set(move[:, 0]), set(move[:, 1]), set(move[:, 3:].flat)) == ({0, 2}, {-1}, {-1})
    assert np.isfinite(log_prob[:, :3]).all()
    assert_close(log_prob[:, 2], second[:, 2])
    assert np.isnan([aim[:, 3:, 0], log_prob[:, 3:]]).all()
    assert illegal == -inf
    assert np.isfinite(gradient[:3]).all()


@pytest.mark.slow
def test_squashed_components_are_exact_at_saturation_and_may_differ_in_their_bounds():
    def params(means, highs):
        parts = zip(np.float32(means), np.float32(highs), strict=True)
        squashed = (ps.tanh_normal.Params(mean[None], 0.0, -1.0, high) for mean, high in parts)
        return Params(np.zeros(2, np.float32), tuple(squashed))

    @quick_jit
    def results(params):
        action, log_prob = SQUASHED.sample_and_log_prob(KEY, params, shape=50)
        raw = traits_of(SQUASHED).raw.sample(KEY, params, shape=50)[1]
        return action, log_prob, raw, SQUASHED.log_prob(params, action)

    action, log_prob, raw, _ = map(as_float64, results(params([20, 21], [1, 1])))
    assert_close(action, np.ones((50, 1)))
    density = stats.norm.pdf(raw, [20, 21]).mean(-1) * np.cosh(raw[:, 0]) ** 2
    assert_close(log_prob, np.log(density), 1e-5)
    action, log_prob, _, of_action = results(params([0, 0], [1, 3]))
    assert action.max() > 1
    assert_close(log_prob, of_action, 1e-4)


@pytest.mark.slow
def test_the_estimates_and_their_gradients_agree_with_quadrature():
    rows, grid = 40_000, np.linspace(-15, 15, 6001)

    def log_density(flat):
        logs = stats.norm.logpdf(grid[:, None], flat[2::2], np.exp(flat[3::2]))
        return special.logsumexp(special.log_softmax(flat[:2]) + logs, -1)

    def exact(flat):
        log_p, log_q = log_density(flat[:6]), log_density(flat[6:])
        return np.trapezoid(np.exp(log_p) * [-log_p, log_p - log_q], grid)

    def params(x):
        parts = (ps.normal.Params(x[:, i, None], x[:, i + 1, None]) for i in (2, 4))
        return Params(x[:, :2], tuple(parts))

    @quick_jit
    def estimates(flat):
        p, q = lambda x: params(x[:, :6]), lambda x: params(x[:, 6:])
        both = (
            lambda x: estimate_entropy(PAIR, KEY, p(x), samples=2),
            lambda x: estimate_kl(PAIR, KEY, p(x), q(x), samples=2),
        )
        results = (jax.vjp(f, flat) for f in both)
        return jnp.stack([jnp.c_[y, pull_back(jnp.ones(rows))[0]] for y, pull_back in results])

    flat = np.array([0, 1, -1, -0.5, 1, 0, 1, 0, -0.5, 0, 2, 0.2])
    slopes = [(exact(flat + h) - exact(flat - h)) / 2e-5 for h in 1e-5 * np.eye(12)]
    found = as_float64(estimates(np.tile(np.float32(flat), (rows, 1))))
    error = abs(found.mean(1) - np.transpose([exact(flat), *slopes]))
    assert (error <= 5 * found.std(1) / np.sqrt(rows) + 1e-9).all()


def test_it_is_equal_by_value_and_declares_its_heads_bounds():
    assert len({PAIR, ps.Mixture(ps.normal, 2), ps.Mixture(ps.normal, 3), SQUASHED}) == 3
    assert repr(ps.Mixture(PAIR, 3)) == "Mixture(Mixture(normal, 2), 3)"
    traits = traits_of(SQUASHED)
    assert traits.keeps_to_bounds
    assert not any([traits.reparameterized, traits.has_entropy, traits.has_kl, traits.mask])
    start = traits_of(ps.Mixture(ps.truncated_normal, 2)).initial_output(1, low=7.0, high=inf)
    assert_equal(np.sort(start.reshape(3, 2), 0), [[0, 0], [6, 0], [8, 0]])
    start = traits_of(ps.Mixture(ps.categorical, 3)).initial_output(2)
    assert_equal(np.sort(start[3:].reshape(3, 2), 0), [[-1, -1], [0, 0], [1, 1]])


ONE, TWO = gaussians([0], [[0], [0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ps.Mixture("normal", 2), "Mixture: head must be one such as ps.normal"),
        (lambda: ps.Mixture(ps.normal, 0), "Mixture: components must be at least 1"),
        (lambda: PAIR.mode(ONE), "Mixture.mode: params must be a ps.Mixture.Params"),
        (lambda: PAIR.mode(Params([0, 0], ONE)), "components must be a tuple of 2"),
        (lambda: PAIR.mode(Params([0, 0, 0], (ONE, ONE))), "logits must have a last axis of 2"),
        (lambda: PAIR.mode(Params([[0, 0]], (ONE, ONE))), "logits must broadcast to shape (2,)"),
        (lambda: PAIR.mode(Params([0, 0], (ONE, TWO))), "the same batch shape, got [(), (2,)]"),
        (lambda: PAIR.mode(Params([0, 0], gaussians([0], [0, 0]))), "the action of component 1"),
        (lambda: PAIR.from_output(np.zeros(6), 1, low=0), "low must be None"),
        (lambda: PAIR.entropy(None), "Mixture.entropy: this head has no closed form"),
        (lambda: PAIR.kl(None, None), "use ps.heads.estimate_kl"),
    ],
)
def test_mistakes_are_named(call, message):
    with raises((TypeError, ValueError, NotImplementedError), message):
        jax.eval_shape(call)
