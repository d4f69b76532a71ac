import jax
import jax.numpy as jnp
import numpy as np

import policysample as ps
from tests.support import assert_close, assert_equal, gradient, nan, normals, raises

TIME_LIMIT = {
    "rewards": [1, 1, 1],
    "values": [1, 2, 10],
    "next_values": [2, 4, 6],
    "terminated": [False] * 3,
    "truncated": [False, True, False],
    "gamma": 0.5,
    "lam": 0.5,
}


def random_steps(length=30, width=4):
    rewards, values, next_values = normals(3, length, width)
    terminated, truncated = normals(2, length, width, seed=1) > 1
    return {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
    }


def test_gae_is_a_discounted_sum_of_errors():
    steps, gamma, lam = random_steps(), 0.9, 0.8
    rewards, values, next_values, terminated, truncated = steps.values()
    errors = rewards + gamma * next_values * ~terminated - values
    expected = np.zeros(errors.shape)
    for start, env in np.ndindex(errors.shape):
        for t in range(start, len(errors)):
            expected[start, env] += (gamma * lam) ** (t - start) * errors[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
    assert_close(ps.returns.gae(**steps, gamma=gamma, lam=lam), expected)
    mapped = jax.vmap(lambda steps: ps.returns.gae(**steps, gamma=gamma, lam=lam), 1, 1)
    assert_close(mapped(steps), expected)


def test_a_time_limit_is_no_termination():
    assert_equal(ps.returns.gae(**TIME_LIMIT), [1.25, 1, -6])
    of_values = gradient(lambda v: ps.returns.gae(**TIME_LIMIT | {"values": v}), [1.0, 2.0, 10.0])
    assert_equal(of_values, [0, 0, 0])


def test_junk_stays_in_its_own_episode():
    junk = {"terminated": [0, 1, 0], "next_values": [2, nan, nan]}
    assert_equal(ps.returns.gae(**TIME_LIMIT | junk), [0.75, -1, nan])


def test_16_bit_rewards_are_summed_in_float32():
    ones, zeros = jnp.ones(1000, jnp.bfloat16), jnp.zeros(1000, jnp.bfloat16)
    steps = dict.fromkeys(["values", "next_values", "terminated", "truncated"], zeros)
    assert ps.returns.gae(rewards=ones, **steps, gamma=1, lam=1)[0] == 1000


def test_no_steps():
    assert ps.returns.gae(**random_steps(length=0), gamma=1, lam=1).shape == (0, 4)


def test_shapes_must_be_equal():
    with raises(ValueError, "returns.gae: values must have the shape of rewards, (3,), got (3, 1)"):
        ps.returns.gae(**TIME_LIMIT | {"values": np.zeros((3, 1))})
    with raises(ValueError, "gamma must be a scalar or have shape (3,)"):
        ps.returns.gae(**TIME_LIMIT | {"gamma": [0.5]})
