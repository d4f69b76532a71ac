"""The adapter against plain loops over gymnasium's own environments."""

import collections
import dataclasses
import threading

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import policysample as ps
from policysample._kernels import host
from policysample.agents import ppo, rollout
from policysample.envs import Box, Gymnasium, MultiBinary, MultiDiscrete, _gymnasium
from tests.support import assert_close, assert_equal, quick_jit, raises

KEY = ps.random.stream(0)


class Walk(gym.Env):
    """It ends in both ways, reuses its arrays, and has a mask and actions that start at -1."""

    observation_space, action_space = spaces.Box(-99, 99, (2,), float), spaces.Discrete(3, start=-1)

    def __init__(self, log=None):
        self.obs, self.mask, self.log = np.zeros(2), np.zeros(3, np.int8), log
        self.thread = threading.current_thread()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.np_random.normal(), 0
        return self.seen()

    def step(self, action):
        assert self.action_space.contains(action)
        assert threading.current_thread() is self.thread
        self.obs += action + self.np_random.normal(), 1
        obs, info = self.seen()
        return obs, self.obs[0] * action, abs(self.obs[0]) > 2, self.obs[1] == 3, info

    def seen(self):
        self.mask[:] = self.obs[0] > 0, 1, self.obs[1] % 2
        return self.obs, {"action_mask": self.mask}

    def close(self):
        if self.log is not None:
            self.log.append(self)


def seeds(keys):
    return quick_jit(jax.vmap(lambda key: ps.random.bits(key, 1)[0]))(keys).tolist()


@pytest.mark.parametrize("call", [host.call_on_rows, host.call_on_rows_reference])
def test_steps_are_those_of_a_plain_loop_in_one_call_each(call, monkeypatch):
    monkeypatch.setattr("policysample.envs._gymnasium.call_on_rows", call)
    sizes, real = [], _gymnasium.Simulators.step

    def counted(self, handles, actions):
        sizes.append(len(handles))
        return real(self, handles, actions)

    monkeypatch.setattr(_gymnasium.Simulators, "step", counted)
    env, keys = Gymnasium(Walk), ps.random.split(jax.random.key(0), 6)
    actions = np.random.default_rng(0).integers(3, size=(6, 11))

    def play(key, actions):
        state, first = env.reset(key)
        return first, jax.lax.scan(lambda state, x: env.step(key, state, x), state, actions)[1]

    actual = quick_jit(jax.vmap(jax.vmap(play)))(keys.reshape(2, 3), actions.reshape(2, 3, 11))
    first, actual = jax.tree.map(lambda x: np.asarray(x).reshape(6, *x.shape[2:]), actual)
    assert sizes == [6] * 11
    assert (actual.terminated > actual.truncated).any()
    assert (actual.terminated < actual.truncated).any()
    for i, seed in enumerate(seeds(keys)):
        obs, info = (theirs := Walk()).reset(seed=seed)
        assert_close(first.obs[i], obs)
        assert_equal(first.legal[i], info["action_mask"])
        for t, action in enumerate(actions[i]):
            obs, reward, terminated, truncated, info = theirs.step(action - 1)
            assert_close(actual.final_obs[i, t], obs)
            assert_equal(actual.final_legal[i, t], info["action_mask"])
            assert_close(actual.reward[i, t], reward)
            assert (actual.terminated[i, t], actual.truncated[i, t]) == (terminated, truncated)
            obs, info = theirs.reset() if terminated or truncated else (obs, info)
            assert_close(actual.obs[i, t], obs)
            assert_equal(actual.legal[i, t], info["action_mask"])


class Nested(gym.Env):
    observation_space = spaces.Dict(
        room=spaces.Discrete(3, start=5),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(2)]),
        image=spaces.Box(0, 255, (2, 2), np.uint8),
    )
    action_space = spaces.Dict(
        dials=spaces.MultiDiscrete([[2, 3]], start=[[10, 20]]),
        rest=spaces.Tuple([spaces.MultiBinary([1, 2]), spaces.Box(-0.1, 0.1, (2, 1), float)]),
    )
    OBS = (("room", 7), ("pair", [[2, -1], [0, 1]]), ("image", np.full((2, 2), 200, np.uint8)))

    def __init__(self, log):
        self.log = log

    def reset(self, *, seed=None, options=None):
        return dict(self.OBS), {"action_mask": {"dials": np.int8([1, 0, 0, 1, 1])}}

    def step(self, action):
        self.log.append(action)
        return collections.OrderedDict(self.OBS), np.ones(1), True, False, {}


def test_nested_spaces():
    log = []
    env = Gymnasium(lambda: Nested(log))
    rest = MultiBinary(2), Box(2, (-0.1, -0.1), (0.1, 0.1))
    assert env.action_spec == {"dials": MultiDiscrete((2, 3)), "rest": rest}
    action = {"dials": np.array([0, 2]), "rest": (np.array([1, 0]), np.float32([0.1, -5]))}
    timestep = quick_jit(lambda: env.step(KEY, env.reset(KEY)[0], action)[1])()
    obs, legal = jax.tree.map(lambda x: x.tolist(), (timestep.obs, timestep.legal))
    assert obs == {"room": [0, 0, 1], "pair": ([0, 1, 1, 0, 0], [0, 1]), "image": [[200] * 2] * 2}
    assert timestep.obs["image"].dtype == np.uint8
    assert legal == {"dials": ([1, 0], [0, 1, 1]), "rest": None}
    assert env.read(None, {"dials": [1, 0, 0, 1, 1]})[1]["dials"][1].tolist() == [0, 1, 1]
    (received,) = log
    assert Nested.action_space.contains(received)
    expected = {"dials": [[10, 22]], "rest": ([[1, 0]], [[0.1], [-0.1]])}
    assert jax.tree.map(np.ndarray.tolist, received) == expected


def test_a_state_that_is_stepped_again_restarts_and_counts_no_episode():
    env = Gymnasium(Walk)
    step = quick_jit(lambda envs, action: rollout.step(KEY, env, envs, jnp.full(4, action)))
    first = quick_jit(lambda: rollout.reset(KEY, env, 4))()
    # A first state is known by its seed, so it can be used any number of times.
    second, twin = (jax.device_get(step(first, 2)) for _ in range(2))
    assert jax.tree.all(jax.tree.map(np.array_equal, second.timestep, twin.timestep))
    third, again = (jax.device_get(step(second, 2)) for _ in range(2))
    assert not third.state.restarted.any()
    assert (again.state.restarted & again.timestep.truncated & ~again.timestep.terminated).all()
    assert_equal(again.timestep.final_obs, second.timestep.obs)
    assert_equal(again.timestep.final_legal, second.timestep.legal)
    assert_equal(again.timestep.obs[:, 1], np.zeros(4))
    assert not (again.timestep.reward.any())
    assert not (again.running_return.any())
    assert_equal(again.episodes, second.episodes)
    assert_equal(again.last_return, second.last_return)
    # Both go on, each with its own copies.
    assert not any(step(envs, 1).state.restarted.any() for envs in (third, again))
    marked = step(first, -1).timestep
    assert np.isnan(marked.reward).all()
    assert marked.terminated.all()


def test_policies_under_vmap_play_the_same_episodes():
    made = []
    env = Gymnasium(lambda: made.append(None) or gym.make("CartPole-v1"))

    def returns(gain):
        def act(timestep):
            return (gain * (timestep.obs[:, 2] + timestep.obs[:, 3]) > 0).astype(int)

        return rollout.evaluate(KEY, env, act, episodes=3, max_steps=60)

    actual = quick_jit(jax.vmap(returns))(np.float32([-1, 1]))
    assert len(made) <= 2 + 6 + 3  # The loop that has finished takes one copy a row, and no more.
    for gain, totals in zip([-1, 1], actual.tolist(), strict=True):
        for seed, total in zip(seeds(ps.random.split(KEY, 3)), totals, strict=True):
            obs, _ = (theirs := gym.make("CartPole-v1")).reset(seed=seed)
            steps, ended = 0, False
            while not ended and steps < 60:
                obs, _, ended, *_ = theirs.step(int(gain * (obs[2] + obs[3]) > 0))
                steps += 1
            assert total == steps
    assert actual[0].max() < actual[1].min()


def test_old_copies_are_closed_and_their_states_refused():
    closed = []
    env = Gymnasium(lambda: Walk(closed))
    reset, step = quick_jit(env.reset), quick_jit(env.step)
    states = [jax.device_get(reset(KEY)[0]) for _ in range(10)]
    assert len(closed) == 2 + 2
    assert not step(KEY, states[2], 0)[0].restarted
    with raises(Exception, "only 8 batches are kept"):
        jax.block_until_ready(step(KEY, states[1], 0))
    env.close()
    assert len({*closed}) == len(closed) == 2 + 10


def changed(**members):
    return type("Changed", (Walk,), members)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        ("CartPool-v1", ValueError, "Did you mean: `CartPole`"),
        ("os:CartPole-v1", ValueError, "names a module"),
        (lambda env=Walk(): gym.Wrapper(env), ValueError, "one environment twice"),  # noqa: B008
        (Walk(), TypeError, "must be a function that returns a new environment"),
        (lambda: gym.make_vec("CartPole-v1"), TypeError, "must return one gymnasium.Env"),
        (changed(observation_space=spaces.Dict(a=spaces.Text(3))), TypeError, "space['a'] must"),
        (changed(action_space=spaces.Box(0, 3, (1,), int)), TypeError, "use MultiDiscrete"),
        (changed(action_space=spaces.Discrete(2)), ValueError, 'info["action_mask"] does not fit'),
        (changed(reset=lambda self, seed: np.zeros(2)), TypeError, "must return (obs, info)"),
    ],
)
def test_what_cannot_be_adapted_is_refused(make, error, message):
    with raises(error, message):
        Gymnasium(make)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((0.0, 0, False, False, {"action_mask": [1, 1, 1]}), "an observation does not fit Box"),
        (([0, 0], 0, False, True, {}), "must come from every reset and step"),
        (([0, 0], [1, 2], True, False, {}), "a reward must be one number"),
    ],
)
def test_a_wrong_result_of_step_is_named(result, message):
    simulators = Gymnasium(changed(step=lambda self, action: result))._simulators
    with raises(ValueError, message):
        simulators.step(simulators.reset(np.zeros((1, 1), int))[0], np.zeros(1, int))


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), [0.3, 0.9]),
        (spaces.Box(0, 2**40, (1,), np.int64), [2**35]),
        (spaces.Discrete(3, start=1), 0),
        (spaces.MultiDiscrete([2, 3]), [2, 2]),
    ],
)
def test_an_observation_that_would_lose_its_meaning_is_refused(space, obs):
    env = Gymnasium(changed(observation_space=space, reset=lambda self, seed: (obs, {})))
    with raises(ValueError, f"an observation does not fit {space}"):
        env._simulators.reset(np.zeros((1, 1), int))


def test_several_devices_are_refused():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("envs",))
    with raises(ValueError, "only one device"):
        jax.eval_shape(lambda: ppo.init(KEY, Gymnasium(Walk), ppo.Config(), mesh=mesh))


def masked(space, mask):
    """An environment that gives this mask, and keeps the actions that it gets."""

    def step(self, action):
        self.actions.append(action)
        return np.zeros(2), 0, False, False, {"action_mask": mask}

    def reset(self, seed, options=None):
        return np.zeros(2), {"action_mask": mask}

    return changed(action_space=space, reset=reset, step=step, actions=[])


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiBinary(3), np.int8([1, 0, 2])),
        (spaces.Dict(a=spaces.MultiBinary([1, 2])), {"a": np.int8([[2, 2]])}),
        (spaces.Discrete(2), [0, -np.inf]),
    ],
)
def test_a_mask_of_other_numbers_than_0_and_1_is_refused(space, mask):
    with raises(ValueError, "must hold 1 where", "in place of gymnasium's 2"):
        Gymnasium(masked(space, mask))
    ones = jax.tree.map(np.ones_like, mask)
    later = type("Later", (masked(space, mask),), {"reset": masked(space, ones).reset})
    simulators = Gymnasium(later)._simulators
    actions = jax.tree.map(lambda x: x[None], ps.envs.random_action(KEY, simulators.action_spec))
    with raises(ValueError, "must hold 1 where"):
        simulators.step(simulators.reset(np.zeros((1, 1), int))[0], jax.device_get(actions))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiDiscrete([3, 2], start=[4, 7]), (np.int8([0, 0, 1]), np.int8([0, 0]))),
        (spaces.Discrete(3, start=-1), np.int8([0, 0, 0])),
    ],
)
def test_a_mask_that_allows_nothing_gives_gymnasiums_own_choice(space, mask):
    env = Gymnasium(masked(space, mask))
    action = ps.envs.random_action(KEY, env.action_spec, quick_jit(env.reset)(KEY)[1].legal)
    assert_equal(env.to_gymnasium(np.asarray(action)), space.sample(mask))


def test_masks_in_another_order_than_their_choices_are_refused():
    with raises(ValueError, "does not fit the actions"):
        Gymnasium(masked(spaces.MultiDiscrete([3, 2]), (np.ones(2), np.ones(3))))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiBinary([2, 3]), np.int8([[1, 0, 0], [0, 1, 1]])),
        (spaces.MultiDiscrete([3, 3]), np.int8([[1, 0, 0], [0, 1, 1]])),
        (spaces.MultiDiscrete([2, 4]), np.int8([1, 0, 0, 0, 1, 1])),
        (spaces.MultiDiscrete([2, 4]), (np.int8([1, 0]), np.int8([0, 0, 1, 1]))),
        (spaces.MultiDiscrete([[2, 4]]), ((np.int8([1, 0]), np.int8([0, 0, 1, 1])),)),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(4)]), ([1, 0], [0, 0, 1, 1])),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(4)), {"a": [1, 0], "b": [0, 0, 1, 1]}),
    ],
)
def test_the_masks_of_one_environment_and_of_a_vector_one_are_read_alike(space, mask):
    env, vector = (
        Gymnasium(masked(space, mask)),
        gym.vector.SyncVectorEnv([masked(space, mask)] * 2),
    )
    obs, info = vector.reset(seed=0)
    expected = [1, 0, 0, 0, 1, 1]
    for one in (mask, jax.tree.map(jnp.asarray, mask)):
        assert_equal(np.hstack(jax.tree.leaves(env.read(obs[0], one)[1])), expected)
    assert_equal(np.hstack(jax.tree.leaves(env.read(obs, info["action_mask"])[1])), [expected] * 2)


def test_a_dict_action_arrives_in_the_order_of_its_space():
    pedals = spaces.Dict([("steer", spaces.Discrete(3)), ("brake", spaces.Discrete(2))])
    make = masked(spaces.Dict([("z", spaces.Tuple([pedals])), ("a", spaces.Discrete(2))]), None)
    env = Gymnasium(make)
    action = jax.device_get(ps.envs.random_action(KEY, env.action_spec))
    jax.block_until_ready(quick_jit(lambda: env.step(KEY, env.reset(KEY)[0], action))())
    for got in (make.actions[0], env.to_gymnasium(action)):
        assert ([*got], [*got["z"][0]]) == (["z", "a"], ["steer", "brake"])


def test_a_simulator_that_calls_jax_gets_the_cpu():
    devices = []

    def reset(self, seed):
        devices.append(jax.config.jax_default_device)
        return np.zeros(2), {}

    jax.block_until_ready(quick_jit(Gymnasium(changed(reset=reset)).reset)(KEY))
    assert devices[-1] == jax.devices("cpu")[0]


def test_the_time_limit_is_that_of_the_wrappers():
    assert Gymnasium("CartPole-v1").time_limit == 500
    assert Gymnasium(lambda: gym.wrappers.TimeLimit(gym.make("CartPole-v1"), 9)).time_limit == 9
    assert Gymnasium(Walk).time_limit is None


class OwnNormalizing(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = gym.wrappers.utils.RunningMeanStd()


@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, OwnNormalizing]
)
def test_a_wrapper_with_running_statistics_is_refused_unless_they_are_frozen(wrapper):
    def init(**attributes):
        def make():
            vars(env := wrapper(Walk())).update(attributes)
            return gym.wrappers.TimeLimit(env, 5)

        return jax.eval_shape(lambda: ppo.init(KEY, Gymnasium(make), ppo.Config()))

    with raises(ValueError, wrapper.__name__, "normalize_obs and normalize_rewards"):
        init()
    switch = "update_running_mean" if wrapper is OwnNormalizing else "_update_running_mean"
    assert init(**{switch: False}).updates.shape == ()


class Clock(gym.Env):
    """It shows the steps of its episode, which never ends, and pays 1 for each."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [0], {}

    def step(self, action):
        self.time += 1
        return [self.time], 1, False, False, {}


class Forgetful:
    """A recurrent network that counts its episode's steps from 7."""

    def init(self, key, obs, outputs):
        return jnp.zeros(outputs)

    def initial_carry(self, batch_size):
        return jnp.full(batch_size, 7.0)

    def apply(self, params, obs, carry):
        return 0 * obs + params[None], carry + 1


def test_ppo_collects_only_real_steps_from_a_state_that_lost_its_episodes():
    env = Gymnasium(Clock)
    config = ppo.Config(num_envs=2, rollout_length=3, minibatches=1, network=Forgetful(), gamma=0)
    config = dataclasses.replace(config, normalize_rewards=False)
    collect = quick_jit(lambda state: ppo.collect(KEY, state, env, config))
    state = quick_jit(lambda: ppo.init(KEY, env, config))()
    state = state._replace(envs=collect(state)[0])
    for start in (3, 0):
        envs, batch = jax.device_get(collect(state))
        assert_equal(batch.obs[:, 0, 0], start + np.arange(3))
        assert_equal(batch.advantage, np.ones((3, 2)))
        assert_equal(batch.first_carry, np.full((2, 2), 7 + start))
        assert_equal(envs.running_return, [start + 3] * 2)
        assert not envs.episodes.any()


@pytest.mark.unoptimized
@pytest.mark.parametrize("agent", [ps.agents.dqn, ps.agents.sac])
def test_a_buffer_gets_only_real_steps_from_a_state_that_lost_its_episodes(agent):
    actions = Clock.action_space if agent is ps.agents.dqn else spaces.Box(-1, 1, (1,))
    env = Gymnasium(type("Clock", (Clock,), {"action_space": actions}))
    sizes = {"num_envs": 2, "rollout_length": 3, "warmup_steps": 2, "batch_size": 2, "n_step": 1}
    config = agent.Config(**sizes, capacity=64, hidden_sizes=(), gradient_steps=1)
    step = jax.jit(lambda state: agent.step(KEY, state, env, config)[0])
    state = step(jax.jit(lambda: agent.init(KEY, env, config))())
    env.close()
    batch = ps.replay.sample(KEY, step(state).buffer, 200, gamma=1)
    assert_equal(batch.reward, np.ones(200))
    assert_equal(batch.next_obs, batch.obs + 1)
    assert_equal(np.unique(batch.obs), [0, 1, 2])
