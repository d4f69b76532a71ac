import jax
import numpy as np
import pytest

import policysample as ps
from policysample.agents import networks
from policysample.agents.policy import for_actions
from policysample.envs import Box, Discrete, MultiBinary, MultiDiscrete
from tests.support import assert_close, inf, normals, raises

OBS, MASK = np.zeros((2, 1), np.float32), np.array([[True, False, False]] * 2)


def shapes_of_params(spec, legal):
    policy = for_actions(spec)

    def params(key):
        return policy.params(networks.init(key, (1, policy.output_size)), OBS, legal)

    return jax.eval_shape(params, ps.random.stream(0))


def test_the_default_head_suits_the_bounds():
    specs = Box(2, -1.0, 1.0), Box(2, (0.0, -inf), inf), Box(2, -inf, inf)
    assert for_actions(specs).head.heads == (ps.tanh_normal, ps.truncated_normal, ps.normal)


@pytest.mark.parametrize(
    ("spec", "head", "error", "message"),
    [
        (Box(2, 0.0, inf), ps.beta, ValueError, "does not fit"),
        (MultiBinary(2), ps.normal, ValueError, "does not fit"),
        (Discrete(2), "categorical", TypeError, "head must be one such as ps.normal"),
        (3, None, TypeError, "spec must be made of Discrete"),
    ],
)
def test_a_head_must_fit(spec, head, error, message):
    with raises(error, message):
        for_actions(spec, head)


def test_none_leaves_a_whole_branch_unmasked():
    spec = {"a": Discrete(3), "b": (Discrete(2), Box(1, 0.0, 1.0))}
    assert shapes_of_params(spec, {"a": MASK, "b": None})["a"].shape == (2, 3)


@pytest.mark.parametrize(
    ("spec", "legal"),
    [
        (MultiDiscrete((3, 3)), np.stack([MASK, MASK], 1)),
        (MultiDiscrete((3, 3)), (MASK,)),
        (Box(3, 0.0, 1.0), MASK),
        ((Discrete(3), Discrete(3)), MASK),
    ],
)
def test_a_mask_must_fit(spec, legal):
    with raises(TypeError, "legal does not fit the actions"):
        shapes_of_params(spec, legal)


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_a_network_is_the_plain_formula(outputs):
    first, last = layers = networks.init(ps.random.stream(0), (3, 5, outputs))
    obs = normals(4, 3)
    expected = np.tanh(obs @ np.asarray(first.weights)) @ np.asarray(last.weights)
    assert_close(jax.jit(networks.apply)(layers, obs), expected)
