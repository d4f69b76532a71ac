"""What the three bounded heads do alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from tests.support import assert_close, assert_equal, nan, raises

bounded = pytest.mark.parametrize(
    "head", [ps.tanh_normal, ps.beta, ps.truncated_normal], ids=["tanh", "beta", "truncated"]
)


@bounded
def test_16_bit_parameters_do_not_widen_the_interval(head):
    params = head.from_output(jnp.zeros(2, jnp.bfloat16), 1, low=100, high=101.1)
    log_prob = head.log_prob(params, np.float32([[99.9], [100], [101.1], [101.2]]))
    assert_equal(np.isfinite(log_prob), [False, True, True, False])


@pytest.mark.parametrize("head", [ps.tanh_normal, ps.beta], ids=["tanh", "beta"])
def test_a_bound_gets_the_mean_density_over_half_a_step_of_its_own_dtype(head):
    narrow, wide = (
        head.from_output(jnp.zeros(2, dtype), 1) for dtype in (jnp.bfloat16, jnp.float32)
    )
    rounded_up = 1 - 2**-9 * (np.arange(512)[:, None] + 0.5) / 512
    expected = np.log(np.exp(head.log_prob(wide, rounded_up)).mean())
    assert_close(head.log_prob(narrow, jnp.ones(1, jnp.bfloat16)), expected, 1e-3)


@bounded
@pytest.mark.slow
def test_padded_dimensions_score_as_single_ones_and_make_no_nan(head):
    flat, action = (
        np.linspace(-1, 1, 12, dtype=np.float32),
        np.linspace(0.1, 0.9, 6, dtype=np.float32),
    )
    with jax.debug_nans():
        params = head.from_output(flat, 6)
        found, _ = jax.value_and_grad(head.log_prob)(params, action)
    singles = jax.tree.map(lambda x: x[:, None], params)
    assert_close(found, head.log_prob(singles, action[:, None]).sum(), 1e-5)


@bounded
def test_checks_find_a_nan_action(head):
    with raises(ps.CheckError, ".log_prob: action holds NaN, in row 1"):
        ps.checked(head.log_prob)(head.from_output([0, 0], 1), [[0.5], [nan]])


def test_a_truncated_mean_far_out_keeps_its_slope():
    slope = jax.grad(lambda flat: ps.truncated_normal.from_output(flat, 1).mean[0])
    assert_close(slope(jnp.array([10.0, 0]))[0] * np.cosh(10) ** 2, 1, 1e-5)
