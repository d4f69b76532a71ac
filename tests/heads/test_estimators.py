"""The Monte Carlo estimates and their gradients, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.heads import estimate_entropy, estimate_kl
from tests.agents.tasks import Custom
from tests.support import assert_close, inf, normals, quick_jit, raises

KEY, ROWS = ps.random.stream(3), 20_000
slow = pytest.mark.slow
BOTH = ps.Composite([ps.categorical, ps.tanh_normal])


@pytest.mark.parametrize(
    ("head", "size", "samples"),
    [
        (ps.categorical, 3, 2),
        (ps.normal, 2, 1),
        pytest.param(Custom(ps.bernoulli), 2, 1, marks=slow),
        pytest.param(ps.tanh_normal, 1, 2, marks=slow),
        pytest.param(BOTH, [2, 1], 3, marks=slow),
    ],
)
def test_values_and_gradients_are_unbiased(head, size, samples):
    def exact(flat):
        p, q = (head.from_output(flat[..., i, :], size) for i in range(2))
        return head.entropy(p), head.kl(p, q)

    def estimates(flat):
        p, q = (head.from_output(flat[..., i, :], size) for i in range(2))
        entropy = estimate_entropy(head, KEY, p, samples=samples)
        return entropy, estimate_kl(head, KEY, p, q, samples=samples)

    def with_gradients(f, flat):
        (entropy, kl), pull_back = jax.vjp(f, flat)
        ones = jnp.ones_like(kl)
        return entropy, kl, *pull_back((ones, 0 * ones)), *pull_back((0 * ones, ones))

    flat = 0.5 * normals(1, 2, head.output_size(size))
    expected, found = quick_jit(
        lambda x: (with_gradients(exact, x), with_gradients(estimates, x.repeat(ROWS, 0)))
    )(flat)
    for rows, mean in zip(*jax.device_get((found, expected)), strict=True):
        error = 5 * rows.std(0, np.float64) / np.sqrt(ROWS) + 1e-3
        assert (abs(rows.mean(0, np.float64) - mean[0]) < error).all()


@slow
def test_the_kl_is_exact_where_tanh_saturates_and_allows_other_bounds():
    @quick_jit
    def kl(p, q):
        return estimate_kl(ps.tanh_normal, KEY, p, q, samples=ROWS)

    def params(mean, high=1.0):
        return ps.tanh_normal.Params(np.float32([mean]), 0.0, -1.0, high)

    assert abs(kl(params(20), params(21)) - 0.5) < 5 / np.sqrt(ROWS)
    actions = ps.tanh_normal.sample(KEY, params(0), shape=ROWS)
    log_p, log_q = (ps.tanh_normal.log_prob(x, actions) for x in (params(0), params(0, 3.0)))
    assert_close(kl(params(0), params(0, 3.0)), (log_p - log_q).mean(), 1e-3)


def test_a_draw_that_q_rules_out_gives_infinity_in_its_own_row():
    def kl(p):
        found = estimate_kl(ps.categorical, KEY, p, np.float32([[-inf, 0], [0, 0]]), samples=2)
        return found[1], found

    gradient, found = quick_jit(jax.grad(kl, has_aux=True))(np.float32([[0, -inf]] * 2))
    assert_close(found, [inf, np.log(2)])
    assert_close(gradient, np.zeros((2, 2)))


def test_bad_arguments():
    with raises(ValueError, "estimate_entropy: samples must be at least 1"):
        estimate_entropy(ps.categorical, KEY, np.zeros(2), samples=0)
    with raises(TypeError, "estimate_entropy: head must be one such as"):
        estimate_entropy(KEY, ps.categorical, np.zeros(2))
    with raises(ValueError, "estimate_kl: q must have the batch axes of p"):
        jax.eval_shape(
            lambda: estimate_kl(ps.categorical, KEY, np.zeros(2), np.zeros((3, 2)), samples=3)
        )
