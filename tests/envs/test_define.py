"""`envs.define`, what a rollout keeps of its episodes, and the check that an environment resets."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

import policysample as ps
from policysample.agents import ppo, rollout, sac
from policysample.envs import Box, Discrete, MultiBinary, MultiDiscrete, Timestep
from tests.agents import tasks
from tests.support import SIGNIFICANCE, assert_close, assert_equal, inf, quick_jit, raises

KEY = jax.random.key(0)


def corridor(**changes):
    """Walk from 0 to 3 within 4 steps. At 2, staying is illegal."""

    def step(key, x, action):
        x = x + action
        return x, 10 * x, -1, x == 3, {"success": x == 3, "reached": x}

    parts = {"reset": lambda key: (0, 0), "step": step, "action_spec": Discrete(2), "time_limit": 4}
    return ps.envs.define(**parts | {"legal": lambda x: jnp.array([x != 2, True])} | changes)


def test_episodes_are_those_of_a_plain_loop():
    env, actions = corridor(), np.random.default_rng(0).integers(2, size=(12, 5))

    def advance(envs, action):
        envs = rollout.step(ps.random.stream(0), env, envs, action)
        return envs, envs.timestep

    envs, seen = quick_jit(lambda: lax.scan(advance, rollout.reset(KEY, env, 5), actions))()
    seen, last, episodes = jax.device_get(seen), [], 0
    for i in range(5):
        x = time = 0
        for t, action in enumerate(actions[:, i]):
            x, time = x + action, time + 1
            flags = (seen.terminated[t, i], seen.truncated[t, i])
            assert (seen.final_obs[t, i], seen.reward[t, i], flags) == (
                10 * x,
                -1,
                (x == 3, time == 4),
            )
            if any(flags):
                results, episodes, x, time = (-time, time, x == 3, x), episodes + 1, 0, 0
            assert (seen.obs[t, i], seen.legal[t, i, 0]) == (10 * x, x != 2)
        last.append(results)
    names = ("episode_return", "episode_length", "success", "reached")
    metrics = quick_jit(rollout.Envs.metrics)(envs)
    assert_close([metrics[name] for name in names], np.mean(last, 0))
    assert 0 < metrics["success"] < 1
    assert metrics["episodes"] == episodes


def test_a_step_and_the_reset_after_it_get_independent_jax_keys():
    env = ps.envs.define(
        reset=lambda key: ((), jax.random.uniform(key)),
        step=lambda key, state, action: ((), jax.random.uniform(key), 0, True),
        action_spec=Discrete(1),
    )
    keys = ps.random.split(ps.random.stream(0), 2000)
    after = quick_jit(jax.vmap(lambda key: env.step(key, env.reset(key)[0], 0)[1]))(keys)
    assert stats.pearsonr(after.obs, after.final_obs).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reset": None}, "envs.define: reset must be a function"),
        ({"action_spec": 2}, "action_spec must be made of Discrete"),
        ({"time_limit": 0}, "time_limit must be at least 1"),
        ({"reset": lambda key: 0}, "reset must return (state, obs)"),
        ({"step": lambda *_: (0, 0, 0, False, False)}, "and may add a dict of info"),
        ({"step": lambda *_: (0.5, 0, 0, False)}, "a state and obs like those of reset"),
        ({"step": lambda *_: (0, jnp.zeros(2, int), 0, False)}, "like those of reset"),
        ({"step": lambda *_: (0, 0, jnp.ones(2), False)}, "for several agents, use define"),
        ({"step": lambda *_: (0, 0, 0, False, {"x": jnp.ones(2)})}, "info['x'] must be a scalar"),
        ({"step": lambda *_: (0, 0, 0, False, {"a b": 0})}, "whose keys can name a field"),
        ({"step": lambda *_: (0, 0, 0, False, {"return": 0})}, "whose keys can name a field"),
        ({"step": lambda *_: (0, 0, 0, False, {"entropy": 0})}, "two metrics are named 'entropy'"),
        ({"step": lambda *_: (0, 0, 0, False, {"episodes": 0})}, "may not be named 'episodes'"),
    ],
)
def test_a_bad_simulator_is_named(changes, message):
    with raises((TypeError, ValueError), message):
        jax.eval_shape(lambda: ppo.train(KEY, corridor(**changes), ppo.Config(hidden_sizes=())))


@dataclasses.dataclass(frozen=True)
class ByHand(tasks.Reach):
    """Only its `step` has an info."""

    changes: tuple = ()

    def step(self, key, sign, action):
        state, timestep = super().step(key, sign, action)
        return state, timestep._replace(info={"success": timestep.reward > 0}, **dict(self.changes))


@pytest.mark.parametrize("agent", [ppo, sac])
def test_an_agent_reports_the_info_beside_its_own_metrics(agent):
    metrics = jax.eval_shape(lambda: agent.train(KEY, ByHand(), agent.Config(hidden_sizes=())))[1]
    assert isinstance(metrics, agent.Metrics)
    assert metrics._fields == (*agent.Metrics._fields, "success")
    assert (
        pickle.loads(pickle.dumps(metrics._make(range(len(metrics))))).success == len(metrics) - 1
    )
    with raises(ValueError, "reward must be a scalar, got shape (2,)", "several agents"):
        jax.eval_shape(lambda: agent.train(KEY, ByHand((("reward", np.ones(2)),)), agent.Config()))


def test_a_random_action_is_uniform_among_the_legal_ones():
    box = Box(4, (1.0, 5.0, -inf, -inf), (3.0, inf, -5.0, inf))
    spec = {"a": Discrete(3), "b": (MultiDiscrete((2, 3)), MultiBinary(2)), "c": box}
    legal = {"a": [True, False, True], "b": (([False, True], [True] * 3), [False, True]), "c": None}
    draw = quick_jit(jax.vmap(lambda key: ps.envs.random_action(key, spec, legal)))
    actual = jax.device_get(draw(ps.random.split(KEY, 3000)))
    choices = [actual["a"], *actual["b"][0].T, *actual["b"][1].T]
    for x, allowed in zip(choices, ([0, 2], [1], [0, 1, 2], [0], [0, 1]), strict=True):
        values, counts = np.unique(x, return_counts=True)
        assert_equal(values, allowed)
        assert len(counts) == 1 or stats.chisquare(counts).pvalue > SIGNIFICANCE
    laws = stats.uniform(1, 2), stats.halfnorm(5), stats.halfnorm(5), stats.norm()
    for x, law in zip((actual["c"] * [1, 1, -1, 1]).T, laws, strict=True):
        assert stats.kstest(x, law.cdf).pvalue > SIGNIFICANCE


@dataclasses.dataclass(frozen=True)
class Counter:
    """It counts its actions, and `ends` says at which counts an episode ends."""

    ends: object
    resets: bool
    action_spec = Discrete(2)

    def reset(self, key):
        return 0, Timestep(0, 0.0, False, False, 0)

    def step(self, key, count, action):
        ended = self.ends(count + action, action)
        count = jnp.where(ended & self.resets, 0, count + action)
        return count, Timestep(count, 1.0, ended, False, count)


@pytest.mark.parametrize(
    "ends", [lambda x, action: x >= 5, lambda x, action: (x == 5) & (action == 1)]
)
def test_an_environment_that_never_resets_is_found(ends):
    with raises(ValueError, "testing.check_env", "never resets"):
        ps.testing.check_env(Counter(ends, resets=False))
    played = ps.testing.check_env(Counter(ends, resets=True))
    assert_equal(played.returns, played.lengths)
    assert abs(played.lengths.mean() - 10) < 5 * np.sqrt(10 / 64)  # A negative binomial's mean.


def test_episodes_of_one_step_are_valid():
    assert_equal(ps.testing.check_env(tasks.MaskedChoice()).lengths, np.ones(64))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_a_step_that_overflows_the_dtype_of_the_reset_is_named(dtype):
    env = ps.envs.define(
        reset=lambda key: (0, dtype(0)),
        step=lambda key, state, action: (0, 100_000 * action, 0, False),
        action_spec=ps.envs.Discrete(2),
    )
    key = jax.random.key(0)
    step = ps.checked(quick_jit(lambda action: env.step(key, env.reset(key)[0], action)[1].obs))
    assert step(0) == 0
    with raises(ps.CheckError, f"a step gives a number beyond {dtype.__name__}"):
        step(1)
