import numpy as np
import pytest

import policysample as ps
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    gradient,
    inf,
    nan,
    normals,
    raises,
)


@pytest.mark.parametrize(("low", "high"), [(0.2, None), (0.1, 0.4), (1.5, 0.0)])
def test_ppo_policy_is_the_clipped_surrogate(low, high):
    new, old, advantages = normals(3, 200)
    ratio = np.exp(as_float64(new) - old)
    clipped = ratio.clip(1 - low, 1 + (low if high is None else high))
    found = ps.losses.ppo_policy(new, old, advantages, clip=low, clip_high=high)
    assert_close(found, -np.minimum(ratio * advantages, clipped * advantages))


def test_a_clipped_ratio_never_overflows():
    arrays = [0.0, 0.0, -inf, -inf], [-500.0, -500.0, 0.0, 0.0], [1.0, 0.0, -1.0, 1.0]
    assert_close(ps.losses.ppo_policy(*arrays), [-1.2, 0, 0.8, 0])
    assert_equal(gradient(ps.losses.ppo_policy, *arrays), [0, 0, 0, 0])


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
