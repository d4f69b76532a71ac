import jax
import numpy as np
import pytest

import policysample as ps
from policysample.agents import networks
from policysample.agents.policy import Actor, for_actions
from policysample.envs import Box, Discrete, MultiBinary, MultiDiscrete
from tests.agents.tasks import Custom, forwarding
from tests.support import assert_close, inf, normals, quick_jit, raises

OBS, MASK = np.zeros((2, 1), np.float32), np.array([[True, False, False]] * 2)


def shapes_of_params(spec, legal):
    policy = for_actions(spec)

    def params(key):
        return policy.params(policy.init(key, OBS, hidden_sizes=()), OBS, legal)

    return jax.eval_shape(params, ps.random.stream(0))


def test_the_default_head_suits_the_bounds():
    specs = Box(2, -1.0, 1.0), Box(2, (0.0, -inf), inf), Box(2, -inf, inf)
    assert for_actions(specs).head.heads == (ps.tanh_normal, ps.truncated_normal, ps.normal)


@pytest.mark.parametrize(
    ("spec", "head", "error", "message"),
    [
        (Box(2, 0.0, inf), ps.beta, ValueError, "does not fit"),
        (Box(1, 0.0, 1.0), forwarding(ps.normal), ValueError, "unexpected keyword argument"),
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


def greedy(spec, head, output=0.0):
    policy = for_actions(spec, head)
    actor = Actor([networks.Layer(np.zeros((1, n := policy.output_size)), np.full(n, output))])
    return quick_jit(lambda actor: policy.head.mode(policy.params(actor, OBS[:1], None)))(actor)


def test_bounds_reach_a_head_through_its_keywords():
    head, box = forwarding(ps.tanh_normal), Box(1, 10.0, 20.0)
    assert greedy(box, head) == 15
    assert greedy({"a": box}, ps.Composite({"a": head}))["a"] == 15
    assert greedy(box, Custom(ps.normal), 3.0) == 3
    whole = Custom(ps.Composite({"a": ps.beta, "b": ps.categorical}))
    assert greedy({"a": box, "b": Discrete(2)}, whole)["a"] == 15


def test_a_head_with_no_traits_keeps_to_the_bounds_that_its_signature_takes():
    def keeps(from_output):
        head = Custom(ps.tanh_normal, from_output=from_output)
        return for_actions(Box(1, 10.0, 20.0), head).keeps_to_bounds

    plain = ps.tanh_normal.from_output
    assert jax.eval_shape(lambda: np.zeros(int(keeps(lambda *a, **kw: plain(*a, **kw))))).size == 1
    assert not keeps(lambda flat, size: plain(flat, size))
    assert not keeps(lambda flat, size, low=None: plain(flat, size, low=low, high=99))


def test_a_fixed_dimension_is_constant_and_has_no_density():
    policy = for_actions(Box(3, (5.0, -2.0, 0.1), (5.0, 2.0, 0.1)))
    head, plain = policy.head, ps.tanh_normal.Params([[0.5]], [[0.0]], -2, 2)

    @quick_jit
    def results(key):
        params = head.from_output(np.float32([[0.5, 0]]), 3)
        action, log_prob = head.sample_and_log_prob(key, params)
        scores = log_prob, head.log_prob(params, action), head.entropy(params)
        actions = action, head.sample(key, params), head.mode(params)
        free, log_prob = ps.tanh_normal.sample_and_log_prob(key, plain)
        expected = log_prob, log_prob, ps.tanh_normal.entropy(plain)
        return actions, free[0, 0], scores, expected, head.kl(params, params)

    actions, free, scores, expected, kl = results(ps.random.stream(0))
    assert_close(actions, [[[5, x, 0.1]] for x in (free, free, 2 * np.tanh(0.5))])
    assert_close(scores, expected, 1e-5)
    assert kl == 0


def test_the_largest_float_is_no_bound():
    top = np.finfo(np.float32).max
    specs = Box(1, -top, top), Box(1, -3.4e38, 0.0), Box(1, -1e30, 1e30)
    assert for_actions(specs).head.heads == (ps.normal, ps.truncated_normal, ps.tanh_normal)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        (Box(1, 1.0, 0.0), "no action lies between"),
        (Box(1, np.nan, 0.0), "no action lies between"),
        (Box(1, inf, inf), "no action lies between"),
        (Box(3, (0.0, 0.0), 1.0), "one for each dimension"),
    ],
)
def test_an_impossible_box(box, message):
    with raises(ValueError, "policy.for_actions", message, str(box)):
        for_actions(box)


def test_a_users_error_is_the_cause():
    head = Custom(ps.categorical, from_output=lambda flat, size: flat.reshape(7, 11))
    with raises(ValueError, "does not fit", "cannot reshape", "(7, 11)") as caught:
        for_actions(Discrete(3), head)
    assert isinstance(caught.value.__cause__, TypeError)


@pytest.mark.parametrize(
    "use",
    [
        lambda head: for_actions(Discrete(3), head),
        lambda head: ps.agents.ppo.Config(head=head),
        lambda head: ps.agents.sac.Config(head=head),
        lambda head: ps.Composite([head]),
    ],
)
def test_a_missing_function_is_named(use):
    with raises(TypeError, "lacks kl and mode,"):
        use(Custom(ps.categorical, kl=None, mode=None))
