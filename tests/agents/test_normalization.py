"""Running statistics, and what a NaN observation does with and without them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import policysample as ps
from policysample.agents import dqn, networks, normalization, ppo, rollout, sac
from policysample.envs import Box, Timestep
from tests.agents import tasks, test_ppo
from tests.agents.test_units import CONFIGS
from tests.support import assert_close, assert_equal, assert_trees_close, normals, quick_jit

KEY = ps.random.stream(0)


@jax.jit
def add_batches(statistics, batches):
    return lax.scan(lambda actual, x: (normalization.update(actual, x), None), statistics, batches)[
        0
    ]


def test_statistics_agree_with_float64_and_a_constant_feature_gives_zero():
    x = np.float32(normals(50, 7, 4) * [1000, 1e-9, 0, 0] + [1e4, 1e-8, 12345.678, 0])
    actual = add_batches(jax.jit(normalization.init)(x[0]), x)
    rows = np.float64(x).reshape(-1, 4)
    assert actual.count == len(rows)
    assert_equal(actual.variance[2:], [0, 0])
    standard = jax.jit(normalization.standardize)(actual, x).reshape(-1, 4)
    assert_close(standard[:, :2], (rows - rows.mean(0))[:, :2] / rows.std(0)[:2], 1e-5)
    assert_equal(standard[:, 2:], np.zeros((len(rows), 2)))


@pytest.mark.parametrize("constant", [0.0, 1e-20, -7.3])
def test_a_feature_gives_zero_until_it_has_been_seen_to_vary(constant):
    def before_and_after(seen, later):
        statistics = normalization.update(normalization.init(seen), seen)
        both = statistics, normalization.update(statistics, later)
        return [normalization.standardize(x, later) for x in both]

    later = np.float32(constant + np.array([1e-9, 1e-3, -1e6, 1e6]))
    before, after = quick_jit(before_and_after)(np.full(4, constant, "f4"), later)
    assert_equal(before, np.zeros(4))
    assert_close(after, [0, 0, -2, 2], 1e-5)


def as_integers(sign):
    return (5000 + 700 * sign).astype(jnp.int32)


class Halves(tasks.Bandit):
    action_spec = ps.envs.Discrete(2)

    def reward(self, sign, action):
        return action == (sign > 0)


@pytest.mark.slow
def test_ppo_learns_from_integers_as_from_floats():
    def returns(view):
        config = dataclasses.replace(test_ppo.SMALL, total_steps=20 * 256)
        return test_ppo.train(KEY, tasks.Seen(Halves(), view), config)[1].episode_return

    as_floats = returns(lambda sign: as_integers(sign).astype(jnp.float32))
    assert as_floats[-1] > 0.9
    assert_close(returns(as_integers), as_floats)


@pytest.mark.parametrize(
    ("agent", "own"),
    [
        (ppo, "network"),
        (ppo, "critic_network"),
        (sac, "network"),
        (sac, "critic_network"),
        (dqn, None),
        (dqn, "network"),
    ],
)
def test_only_a_built_in_network_gets_integers_normalized(agent, own, monkeypatch):
    dtypes, apply = {True: set(), False: set()}, networks.Mlp.apply

    def spy(network, params, obs):
        dtypes[type(network) is Own].add(str(jax.tree.leaves(obs)[0].dtype))
        return apply(network, params, obs)

    class Own(networks.Mlp):
        def apply(self, params, obs):
            return spy(self, params, obs)

    monkeypatch.setattr(networks.Mlp, "apply", spy)
    env = tasks.Seen(tasks.Reach() if agent is sac else Halves(), as_integers)
    parts = {} if agent is dqn else {"critic_network": networks.Mlp()}
    config = agent.Config(**parts | ({own: Own()} if own else {}))
    jax.eval_shape(lambda: agent.train(KEY, env, config))
    assert dtypes[True] == ({"int32"} if own else set())
    assert dtypes[False] == (set() if agent is dqn and own else {"float32"})


def test_statistics_still_move_after_a_billion_steps():
    # Each batch moves the count, the mean and the variance by less than half of float32's spacing.
    count, mean, variance = before = np.float32([1e9, 1e4, 1e6])
    x = 12000 + 1000 * normals(200_000, 4)
    actual = add_batches(normalization.Statistics(*before, (np.float32(0),) * 3), x)
    x, weight = np.float64(x), x.size / (float(count) + x.size)
    shift = x.mean() - mean
    moves = x.size, weight * shift, weight * (x.var() + (1 - weight) * shift**2 - variance)
    assert_close(np.float64(actual[:3]) - before, moves, 1e-3)


def test_returns_are_summed_as_a_plain_loop_would_and_the_best_policy_stays():
    rewards, ended, before = 100 + normals(7, 3), normals(7, 3, seed=1) > -1, normals(3, seed=2)

    def scaled(rewards):
        envs = rollout.reset(KEY, ps.envs.CartPole(), 3)._replace(discounted_return=before)
        first = normalization.init(jnp.zeros(1))
        statistics, envs = normalization.update_returns(first, envs, rewards, ended, 0.01)
        return statistics, envs, normalization.scale_rewards(statistics, rewards, 0.01 * ~ended)

    statistics, envs, actual = quick_jit(scaled)(rewards)
    totals, total = [], np.float64(before)
    for reward, end in zip(rewards, ended, strict=True):
        totals.append(0.01 * total + reward)
        total = np.where(end, 0, totals[-1])
    assert_close(envs.discounted_return, total)
    assert_close(statistics[:3], (21, np.mean(totals), np.var(totals)), 1e-4)
    # Every return, of one step or of two, loses one and the same constant.
    std, offset = np.std(totals), np.mean(totals) - 5 * np.std(totals)
    assert_close(actual[ended], (rewards[ended] - offset) / std, 1e-3)
    first = ~ended[:-1] & ended[1:]
    assert first.any()
    two_step = [(x[:-1] + 0.01 * x[1:])[first] for x in (actual, np.float64(rewards))]
    assert_close(two_step[0], (two_step[1] - offset) / std, 1e-3)


@dataclasses.dataclass(frozen=True)
class Paid(tasks.Bandit):
    """The best action is 0.5, whatever the bounds and however the rest is paid."""

    action_spec: Box
    scale: object
    bonus: object

    def reward(self, sign, action):
        return self.scale * (self.bonus - (action[0] - 0.5) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "bound", "tolerance", "payments"),
    [
        (ppo, 1, 0.1, PAYMENTS := [(1, 20), (1e-6, -3000)]),
        (sac, 1, 0.1, PAYMENTS),
        (sac, 100, 2, [(1, 0)]),
    ],
)
def test_default_settings_find_the_best_action(agent, bound, tolerance, payments):
    @jax.jit
    def best(scale, bonus):
        env = Paid(Box(1, -bound, bound), scale, bonus)
        config = agent.Config(total_steps=50_000 if agent is ppo else 6000)
        params = agent.train(KEY, env, config)[0].params
        return agent.act(None, params, jnp.array([[-1.0], [1.0]]), None, env, config)

    for payment in payments:
        assert abs(best(*map(np.float32, payment)) - 0.5).max() < tolerance


@dataclasses.dataclass(frozen=True)
class Noise:
    """Episodes of 3 steps, in units that may be traced. The observation at `bad_step` is NaN."""

    scale: object = 1.0
    shift: object = 0.0
    bad_step: object = -1
    action_spec = Box(1, -1.0, 1.0)

    def reset(self, key):
        return self.step(key, (jnp.int32(-1), jnp.zeros(2)), jnp.zeros(1))

    def step(self, key, state, action):
        time, x = state[0] + 1, ps.random.normal(key, 2)
        obs = jnp.where(time == self.bad_step, jnp.nan, self.scale * x + self.shift)
        reward = self.scale * (state[1][0] * action[0] + x[1])
        return (time, x), Timestep(obs, reward, time % 3 == 0, jnp.array(False), obs)


def decaying(learning_rate):
    return optax.adamw(learning_rate, eps=1e-3, weight_decay=0.5)


@functools.cache
def trainer(agent, normalizes):
    options = {"normalize_obs": normalizes, "normalize_rewards": normalizes, "optimizer": decaying}
    config = dataclasses.replace(CONFIGS[agent], **options, total_steps=48, gamma=0.5)
    if agent is sac and not normalizes:
        # One transition a step is sampled, so the bad one need not be.
        config = dataclasses.replace(config, num_envs=1, total_steps=12, batch_size=1)
    train = quick_jit(lambda *units: agent.train(KEY, Noise(*units), config))
    return lambda *units: jax.device_get(train(*units))


@pytest.mark.slow
@pytest.mark.parametrize("agent", [ppo, sac])
def test_normalized_training_is_the_same_in_any_units(agent):
    train = trainer(agent, True)
    (actual, metrics), (expected, plain) = train(1e3, 1e4, -1), train(1.0, 0.0, -1)
    assert_trees_close(metrics[3:], plain[3:], 1e-3)
    assert_trees_close(actual.params.actor.network, expected.params.actor.network, 1e-3)


@pytest.mark.slow
def test_the_statistics_are_those_of_every_step_whatever_the_optimizer_does():
    state, metrics = trainer(sac, True)(1e3, 1e4, -1)
    actor, steps = state.params.actor, int(metrics.steps[-1]) // 8
    obs = np.float64(state.buffer.obs[:steps]).reshape(-1, 2)
    assert_trees_close(actor.obs_statistics[:3], (len(obs), obs.mean(0), obs.var(0)), 1e-5)
    totals = np.float64(state.buffer.steps.reward[:steps])
    for time in range(1, steps):
        totals[time] += 0.5 * totals[time - 1] if time % 3 else 0
    assert_close(actor.return_statistics.variance, totals.var(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "normalizes", "bad_step"),
    [(ppo, True, 3), (ppo, False, 3), (sac, True, 4), (sac, False, 11)],
)
def test_a_nan_observation_shows_in_its_update(agent, normalizes, bad_step):
    # The second update acts on it: PPO's takes steps 2 and 3, and SAC's follow a warm-up.
    state, metrics = trainer(agent, normalizes)(1.0, 0.0, bad_step)
    assert np.isfinite([x[0] for x in metrics[3:7]]).all()
    assert not all(np.isfinite(x).all() for x in jax.tree.leaves(state.params))
