"""The agents with heads that declare their traits: users' own, and mixtures."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.agents import networks, ppo, sac
from policysample.agents.policy import Actor, for_actions
from policysample.envs import Box, Discrete
from policysample.heads import Traits
from tests.agents import tasks, test_ppo
from tests.heads.test_define import define
from tests.support import assert_close, inf, quick_jit, raises

KEY = ps.random.stream(0)


@dataclasses.dataclass(frozen=True)
class TwoPeaks(tasks.Bandit):
    """The best actions are -1.5 and 1.5."""

    action_spec = Box(1, -inf, inf)

    def reward(self, sign, action):
        return -((abs(action[0]) - 1.5) ** 2)


def shares_of_the_peaks(head, keys):
    """For each key, the share of the trained policy's draws near each peak, in its two states."""
    # Both peaks pay the same, so only the entropy bonus holds on to the second.
    env, config = TwoPeaks(), dataclasses.replace(test_ppo.SMALL, head=head, entropy_weight=0.5)

    @jax.jit
    def run(key):
        actor = ppo.train(key, env, config)[0].params.actor
        params = ppo.make_policy(env, config).params(actor, jnp.array([[-1.0], [1.0]]), None)
        actions = head.sample(key, params, shape=2000)
        return (abs(actions - jnp.array([[[-1.5, 1.5]]])) < 0.3).mean(0)

    return np.array([run(key) for key in keys])


@pytest.mark.slow
def test_ppo_with_a_mixture_keeps_both_peaks():
    shares = shares_of_the_peaks(ps.Mixture(ps.normal, 2), map(ps.random.stream, range(3)))
    # One Gaussian that reached both peaks would put most of its draws elsewhere.
    assert shares.min() > 0.3
    assert shares.sum(-1).min() > 0.9


@pytest.mark.parametrize("spec", [Box(1, -1.0, 1.0), Box(2, (0.0, 3.0), 3.0)])
def test_sac_refuses_a_mixture(spec):
    with raises(ValueError, "must be reparameterized", "Mixture(tanh_normal, 2)", "use ppo"):
        sac.make_policy(tasks.InUnits(spec), sac.Config(head=ps.Mixture(ps.tanh_normal, 2)))


def held_fixed(key, params):
    action = jax.lax.stop_gradient(ps.normal.sample(key, params))
    return action, ps.normal.log_prob(params, action)


@pytest.mark.parametrize("is_a_part", [False, True])
def test_sac_starts_only_with_a_head_that_has_traits(is_a_part):
    def start(head):
        env = tasks.Together((("a", TwoPeaks()),)) if is_a_part else TwoPeaks()
        config = sac.Config(head=ps.Composite({"a": head}) if is_a_part else head)
        return jax.eval_shape(lambda: sac.init(KEY, env, config))

    with raises(ValueError, "does not say whether its draws are reparameterized", "traits = "):
        start(tasks.Custom(ps.normal, sample_and_log_prob=held_fixed))
    assert start(tasks.Custom(ps.normal, traits=Traits())).updates.shape == ()


def test_bounds_masks_and_fixed_dimensions_reach_the_parts_of_a_mixture():
    parts = {"a": ps.categorical, "b": ps.tanh_normal, "c": ps.normal, "d": ps.beta}
    box = Box(2, (10.0, 7.0), (20.0, 7.0))
    spec = {"a": Discrete(2), "b": box, "c": box, "d": Box(1, 3.0, 3.0)}
    policy = for_actions(spec, ps.Mixture(ps.Composite(parts), 2))
    actor = Actor([networks.Layer(np.zeros((1, 18), np.float32), np.zeros(18, np.float32))])
    legal = dict.fromkeys(spec) | {"a": np.array([[False, True]])}
    mode = quick_jit(lambda: policy.head.mode(policy.params(actor, np.ones((1, 1), "f4"), legal)))()
    assert_close(np.concatenate([x.ravel() for x in mode.values()]), [1, 15, 7, 0, 0, 3])


def test_what_a_head_declares_is_believed():
    def head(**traits):
        return define(from_output=lambda flat, size, **_: flat, traits=Traits(**traits))

    box = Box(1, 0.0, inf)
    assert not for_actions(box, head(takes_bounds=True)).keeps_to_bounds
    assert for_actions(box, head(takes_bounds=True, keeps_to_bounds=True)).keeps_to_bounds
    with raises(ValueError, "needs two finite bounds"):
        for_actions(box, head(takes_bounds=True, needs_finite_bounds=True))


def test_a_mask_needs_a_head_that_declares_one():
    policy = for_actions(Discrete(2), define(from_noise=lambda x, noise: (x + noise).argmax(-1)))
    actor, obs = Actor([networks.Layer(np.zeros((1, 2)), np.zeros(2))]), np.zeros((1, 1))
    with raises(TypeError, "<head mine> declares no mask"):
        jax.eval_shape(lambda: policy.params(actor, obs, np.ones((1, 2), bool)))
