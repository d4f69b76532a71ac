"""An agent does the same whatever the units of its actions are."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from policysample.agents import networks, ppo, sac
from policysample.agents.policy import Actor, for_actions
from policysample.envs import Box
from tests.agents.tasks import RAW, Bandit, Custom, InUnits, MoveAndAim, Together, forwarding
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
BOUNDED = Custom(FORWARDING, traits=ps.heads.Traits(takes_bounds=True, keeps_to_bounds=True))
NEAR = InUnits(Box(4, (0, -inf, -inf, -1), (inf, 0, inf, 1)), (1, -1, 0, 0), (1, 1, 1, 1))
# A single bound may lie anywhere, and the largest float is none.
FAR = InUnits(
    Box(4, (100, -LARGEST, -LARGEST, 0), (LARGEST, -50, LARGEST, 2000)),
    (101, -51, 0, 1000),
    (1, 1, 1, 1000),
)


@dataclasses.dataclass(frozen=True)
class Constant(Bandit):
    """It has no free dimension."""

    action_spec: Box

    def reward(self, sign, action):
        return jnp.where((action == np.float32(self.action_spec.low)).all(), 0, jnp.nan)


def first_updates(agent, envs, heads=(None, None)):
    def train(key, env, head):
        return agent.train(key, env, dataclasses.replace(CONFIGS[agent], head=head))

    both = quick_jit(lambda key: [train(key, *task) for task in zip(envs, heads, strict=True)])
    return jax.device_get(both(KEY))


def assert_same_moved_actions(actions, unit_actions):
    unit = (np.float64(actions[:3, ..., :2]) - MOVED.origin) / MOVED.unit
    assert_close(unit, unit_actions[:3], 1e-4)
    assert (actions[:3, ..., 2] == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ppo, sac])
def test_an_update_is_the_same_in_any_units(agent):
    (actual, metrics), (expected, unit_metrics) = first_updates(agent, (MOVED, UNIT))
    assert_trees_close(actual.params, expected.params, 1e-4)
    entropy = metrics.entropy - np.log(1000 * 1e-9)
    assert_trees_close(metrics._replace(entropy=entropy), unit_metrics, 1e-4)
    if agent is sac:
        assert_same_moved_actions(actual.buffer.steps.action, expected.buffer.steps.action)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "head"), [(ppo, ps.beta), (sac, BOUNDED)])
def test_so_it_is_with_other_heads_single_bounds_and_constant_parts(agent, head):
    envs = [
        Together((("moved", moved), ("single", single), ("constant", Constant(Box(2, x, x)))))
        for moved, single, x in ((MOVED, FAR, 0.1), (UNIT, NEAR, 0.0))
    ]
    defaults = [for_actions(env.action_spec).head for env in envs]
    heads = [ps.Composite(getattr(x, "head", x).heads | {"moved": head}) for x in defaults]
    (actual, metrics), (expected, unit_metrics) = first_updates(agent, envs, heads)
    assert np.isfinite(metrics).all()
    # Two outputs for each free dimension, of which the means start at their single bounds.
    bias, starts = actual.params.actor.network[-1].bias, np.r_[[0] * 4, 100, -50, [0] * 6]
    assert bias.shape == starts.shape
    params = jax.tree.map(lambda x: x - starts if x is bias else x, actual.params)
    assert_trees_close(params, expected.params, 1e-4)
    entropy = metrics.entropy - np.log(1000 * 1e-9 * 1000)
    assert_trees_close(metrics._replace(entropy=entropy), unit_metrics, 1e-4)
    if agent is sac:
        assert_same_moved_actions(*(x.buffer.steps.action["moved"] for x in (actual, expected)))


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
        derivative = jax.grad(lambda params: ppo.loss(params, moved, policy, config)[1][3])(params)
        return (
            batch,
            derivative.actor.network[0].bias[0],
            ppo.loss(params, batch, policy, config)[1][3],
        )

    return jax.device_get(quick_jit(jax.vmap(run))(np.float32(means)))


@pytest.mark.slow
def test_ppo_scores_the_value_before_tanh():
    means = np.array([0.0, 7, 12, 20])
    batch, derivatives, kl = rollout_at(means, InUnits(Box(1, 10.0, 20.0)), 4096)
    assert (abs(derivatives) < 4.5 / np.sqrt(4096)).all()
    assert_close(
        derivatives, np.full(4, derivatives[0]), 1e-5
    )  # The noise is the same for each mean.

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

    expected, gradient, actual = quick_jit(scores)(KEY)
    assert_close(actual, expected * np.array([1, np.nan, np.nan, 1]))
    assert np.isnan(gradient.network[-1].bias).any()
    with raises(ps.CheckError, "action is not the one that raw_action gives, in row 1"):
        ps.checked(quick_jit(scores))(KEY)


def test_every_rollout_is_one_type_with_plain_fields():
    def batch(env, **changes):
        task = env, dataclasses.replace(CONFIGS[ppo], **changes)
        return jax.eval_shape(lambda: ppo.collect(KEY, ppo.init(KEY, *task), *task)[1])

    batches = batch(UNIT, head=FORWARDING), batch(MoveAndAim()), batch(UNIT, network=networks.Gru())
    for actual in batches:
        assert type(actual) is ppo.Batch
        assert actual.raw_action == actual.action
    with raises(TypeError, "raw_action"):
        ppo.Batch(*batches[0][:6])
