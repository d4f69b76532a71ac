"""An agent does the same whatever the units of its actions are."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from policysample.agents import networks, ppo, sac
from policysample.agents.policy import Actor
from policysample.envs import Box
from tests.agents.tasks import RAW, InUnits, MoveAndAim, forwarding
from tests.support import assert_close, assert_equal, assert_trees_close, inf, quick_jit, raises

KEY, LARGEST = ps.random.stream(0), float(np.finfo(np.float32).max)
TINY = {"total_steps": 1, "num_envs": 8, "rollout_length": 2, "hidden_sizes": (4,)}
CONFIGS = {
    ppo: ppo.Config(**TINY, epochs=2, minibatches=1, learning_rate=0.03),
    sac: sac.Config(**TINY, warmup_steps=8, capacity=128, batch_size=8, learning_rate=0.03),
}
UNIT = InUnits(Box(2, -1.0, 1.0), (0, 0), (1, 1))
# Stretched, shrunk and shifted, and with a fixed dimension.
MOVED = InUnits(Box(3, (0.0, -3e-9, 7.0), (2000.0, -1e-9, 7.0)), (1000, -2e-9), (1000, 1e-9))
FORWARDING = forwarding(ps.tanh_normal)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def first_update(agent, env, head=None):
    config = dataclasses.replace(CONFIGS[agent], head=head)
    return quick_jit(lambda key: agent.train(key, env, config))(KEY)


@pytest.mark.parametrize(
    ("agent", "head"),
    [slow(sac, None), slow(ppo, None), slow(ppo, ps.beta), slow(sac, FORWARDING)],
)
def test_an_update_is_the_same_in_any_units(agent, head):
    (found, metrics), (expected, unit_metrics) = (
        first_update(agent, env, head) for env in (MOVED, UNIT)
    )
    assert_trees_close(found.params, expected.params, 1e-4)
    entropy = metrics.entropy - np.log(1000 * 1e-9)
    assert_trees_close(metrics._replace(entropy=entropy), unit_metrics, 1e-4)
    if agent is sac:
        actions, unit_actions = (state.buffer.steps.action[:3] for state in (found, expected))
        assert_close((np.float64(actions)[..., :2] - MOVED.origin) / MOVED.unit, unit_actions, 1e-4)
        assert (actions[..., 2] == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ppo, sac])
def test_a_single_bound_may_lie_anywhere_and_the_largest_float_is_none(agent):
    near = InUnits(Box(4, (0, -inf, -inf, -1), (inf, 0, inf, 1)), (1, -1, 0, 0), (1, 1, 1, 1))
    box = Box(4, (100, -LARGEST, -LARGEST, 0), (LARGEST, -50, LARGEST, 2000))
    far = InUnits(box, (101, -51, 0, 1000), (1, 1, 1, 1000))
    (_, found), (_, expected) = (first_update(agent, env) for env in (far, near))
    found = found._replace(entropy=found.entropy - np.log(1000))
    assert np.isfinite(found).all()
    assert_trees_close(found, expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ppo, sac])
def test_a_part_may_have_no_free_dimension(agent):
    class WithConstant(InUnits):
        def reward(self, sign, action):
            return UNIT.reward(sign, action[0]) + (action[1] - np.float32(0.1)).sum()

    state, metrics = first_update(agent, WithConstant((UNIT.action_spec, Box(2, 0.1, 0.1))))
    assert np.isfinite(metrics).all()
    assert state.params.actor.network[-1].bias.shape == (4,)


def rollout_at(means, env, steps):
    """PPO's batches under a policy with these means and a std of 1, and the loss's derivative."""
    config = ppo.Config(num_envs=steps, rollout_length=1, hidden_sizes=(), entropy_weight=0, **RAW)
    policy = ppo.make_policy(env, config)

    def run(mean):
        state = ppo.init(KEY, env, config)
        actor = Actor([networks.Layer(np.zeros((1, 2), np.float32), mean * np.float32([1, 0]))])
        params = state.params._replace(actor=actor)
        batch = ppo.collect(KEY, state._replace(params=params), env, config)[1]
        batch = jax.tree.map(lambda x: x[0], batch)
        # With each ratio at 2, k3's derivative is the mean derivative of the log-probability.
        moved = ppo.Batch(**batch._asdict() | {"log_prob": batch.log_prob - np.log(2)})
        slope = jax.grad(lambda params: ppo.loss(params, moved, policy, config)[1][3])(params)
        return batch, slope.actor.network[0].bias[0], ppo.loss(params, batch, policy, config)[1][3]

    return quick_jit(jax.vmap(run))(np.float32(means))


@pytest.mark.slow
def test_ppo_scores_the_value_before_tanh():
    means = np.array([0.0, 7, 12, 20])
    batch, slopes, kl = rollout_at(means, InUnits(Box(1, 10.0, 20.0)), 4096)
    assert (abs(slopes) < 4.5 / np.sqrt(4096)).all()
    assert_close(slopes, np.full(4, slopes[0]), 1e-5)  # The noise is the same for each mean.

    assert_equal(batch.action[3], np.full((4096, 1), 20))
    x = (np.float64(batch.action[0, :, 0]) - 15) / 5
    assert_close(batch.log_prob[0], stats.norm.logpdf(np.arctanh(x)) - np.log(5 - 5 * x * x), 1e-3)
    assert kl.max() < 1e-8


def test_an_action_that_its_raw_action_does_not_give_is_marked():
    policy, obs = ppo.make_policy(MoveAndAim(), CONFIGS[ppo]), np.float32([[1], [-1], [1], [1]])

    def scores(key):
        actor = policy.init(key, obs)
        draw, _ = policy.sample(key, actor, obs, None)
        move, aim = draw.action["move"], draw.action["aim"]
        action = {"move": move.at[1].set((move[1] + 1) % 3), "aim": aim.at[2, 1].add(1e-3)}

        def total(actor):
            log_prob = policy.score(actor, obs, None, action, draw.raw_action)[0]
            return log_prob[2], log_prob

        return draw.log_prob, *jax.grad(total, has_aux=True)(actor)

    expected, gradient, found = quick_jit(scores)(KEY)
    assert_close(found, expected * np.array([1, np.nan, np.nan, 1]))
    assert np.isnan(gradient.network[-1].bias).any()
    with raises(ps.CheckError, "action is not the one that raw_action gives, in row 1"):
        ps.checked(quick_jit(scores))(KEY)


def test_every_rollout_is_one_type_with_plain_fields():
    def batch(env, **changes):
        task = env, dataclasses.replace(CONFIGS[ppo], **changes)
        return jax.eval_shape(lambda: ppo.collect(KEY, ppo.init(KEY, *task), *task)[1])

    batches = batch(UNIT, head=FORWARDING), batch(MoveAndAim()), batch(UNIT, network=networks.Gru())
    for found in batches:
        assert type(found) is ppo.Batch is ppo.Sequences
        assert found.raw_action == found.action
    with raises(TypeError, "raw_action"):
        ppo.Batch(*batches[0][:6])
