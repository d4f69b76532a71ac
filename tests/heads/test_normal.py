import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from policysample import normal
from tests.heads.laplace import Laplace, laplace
from tests.support import (
    SIGNIFICANCE,
    as_float64,
    assert_close,
    assert_equal,
    gradient,
    normals,
    raises,
)

KEY = ps.random.stream(0)


@pytest.mark.slow
def test_noise_is_numbered_batch_first():
    actions = normal.sample(KEY, normal.Params(np.zeros((4, 3)), 0.0), shape=5)
    assert_close(actions, ps.random.normal(KEY, (4, 5, 3)).swapaxes(0, 1))


def test_std_underflows():
    def log_prob(mean, log_std):
        return normal.log_prob(normal.Params(mean, log_std), [1.0])

    assert_close(log_prob([1.0], [-110.0]), 109.0810615)
    assert_equal(gradient(log_prob, [1.0], [-110.0], argnums=(0, 1)), [[0], [-1]])


def test_16_bit_noise():
    zero = jnp.zeros(1, jnp.bfloat16)
    z = as_float64(normal.sample(KEY, normal.Params(zero, zero), shape=10**6))
    assert abs(z.mean()) < 4.5e-3
    assert stats.binomtest((z > 3).sum(), z.size, stats.norm.sf(3 + 2**-7)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_sample_is_scored_as_rounded(dtype):
    params = normal.Params(normals(99, 3, dtype=dtype), np.full(3, -4, dtype))
    action, log_prob = normal.sample_and_log_prob(KEY, params)
    expected = stats.norm.logpdf(as_float64(action), as_float64(params.mean), np.exp(-4)).sum(-1)
    assert_close(log_prob, expected, 1e-5)


@pytest.mark.parametrize("head", [ps.normal, ps.tanh_normal])
def test_parameters_out_of_vmap(head):
    params = jax.vmap(head.Params)(jnp.zeros((3, 1)), jnp.zeros((3, 1)))
    action = head.sample(KEY, params)
    assert action.shape == (3, 1)
    assert len(set(action.ravel().tolist())) == 3


def test_a_shared_log_std_gets_the_whole_batchs_gradient():
    def entropy(log_std):
        return normal.entropy(normal.Params(np.zeros((5, 2)), log_std))

    assert_equal(gradient(entropy, [0.0, 0.0]), [5, 5])


def test_kl_between_close_gaussians_keeps_its_digits():
    found = normal.kl(normal.Params([0.0], [2.0**-8]), normal.Params([0.0], [0.0]))
    np.testing.assert_allclose(found, 0.5 * np.expm1(2.0**-7) - 2.0**-8, rtol=1e-4)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (([0], [0]), TypeError, "params must be a ps.normal.Params"),
        (ps.tanh_normal.Params([0], [0]), TypeError, "params must be a ps.normal.Params"),
        (normal.Params(0, 0), ValueError, "mean must have shape [..., D]"),
        (normal.Params([[0], [0]], [0, 0]), ValueError, "the same last axis"),
    ],
)
def test_bad_parameters(params, error, message):
    with raises(error, "normal.entropy", message):
        normal.entropy(params)


@pytest.mark.parametrize(
    "log_prob",
    [
        lambda log_std, x: ps.normal.log_prob(ps.normal.Params(np.zeros((2, 1)), log_std), x),
        lambda log_std, x: ps.distrax_compat.Normal(0.0, jnp.exp(log_std)).log_prob(x[:, 0]),
        lambda log_std, x: laplace.log_prob(Laplace(np.zeros((2, 1)), jnp.exp(log_std)), x),
        lambda log_std, x: jax.vmap(ps.normal.log_prob, (None, 0))(
            ps.normal.Params(np.zeros(1), log_std), x
        ),
        lambda log_std, x: jax.vmap(
            lambda x: laplace.log_prob(Laplace(np.zeros(1), jnp.exp(log_std)), x)
        )(x),
    ],
    ids=["head", "distrax_compat", "defined", "mapped", "mapped and defined"],
)
def test_a_nan_action_reaches_a_shared_scale_only_if_the_loss_uses_its_row(log_prob):
    @jax.jit
    def slope(used):
        action = np.float32([[0], [np.nan]])
        return jax.grad(lambda x: jnp.where(used, log_prob(x, action), 0).sum())(0.0)

    assert slope(np.array([True, False])) == -1
    assert np.isnan(slope(np.array([True, True])))


def test_the_hessian_of_a_plain_log_prob():
    def log_prob(mean):
        return ps.normal.log_prob(ps.normal.Params(mean, np.log([1, 2])), [0.0, 1.0])

    for hessian in (jax.hessian, lambda f: jax.jacfwd(jax.jacfwd(f))):
        assert_close(jax.jit(hessian(log_prob))(np.zeros(2)), np.diag([-1, -0.25]))


def test_the_gradient_through_vmap_with_a_shared_scale():
    def loss(mean, log_std):
        score = jax.vmap(lambda x: ps.normal.log_prob(ps.normal.Params(x, log_std), [1.0]))
        return score(mean).sum()

    to_mean, to_log_std = jax.jit(jax.grad(loss, (0, 1)))(np.float32([[0], [3]]), 0.0)
    assert_close(to_mean, [[1], [-2]])
    assert_close(to_log_std, 3)
