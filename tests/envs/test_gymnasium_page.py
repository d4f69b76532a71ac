"""The manual's `collect` gives the same transitions in each of gymnasium's autoreset modes."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support import assert_equal

PAGE = Path(__file__).parents[2] / "docs" / "gymnasium.md"
OTHER = dict(zip(AutoresetMode, [*AutoresetMode][1:] + [*AutoresetMode][:1], strict=True))


class Counter(gym.Env):
    """It counts its steps, and ends in turn by termination and by truncation."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(1)

    def __init__(self, length):
        self.length, self.episodes = length, 0

    def reset(self, *, seed=None, options=None):
        self.time, self.episodes = 0, self.episodes + 1
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == self.length, self.episodes % 2 == 1
        return np.float32([self.time]), 1.0, ended and odd, ended and not odd, {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_only_real_transitions_are_valid(mode):
    names = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0], names)
    envs = SyncVectorEnv([lambda: Counter(2), lambda: Counter(3)], copy=False, autoreset_mode=mode)
    SyncVectorEnv([lambda: Counter(2)], autoreset_mode=OTHER[mode])
    envs.metadata["autoreset_mode"] = OTHER[mode]  # As that line does on gymnasium 1.1 to 1.3.
    place, parts = (envs.reset()[0], np.zeros(2, bool)), []
    for _ in range(4):  # Some episodes end on a rollout's last step.
        steps, *place = names["collect"](envs, lambda _: (np.zeros(2, int),) * 2, *place, 3)
        parts.append(steps)
    for i, length in enumerate((2, 3)):
        found = {k: np.hstack([x[k][x["valid"][:, i], i].ravel() for x in parts]) for k in steps}
        time = np.arange(len(found["obs"]))
        assert len(time) >= 8
        assert_equal(found["obs"], time % length)
        assert_equal(found["final_obs"], time % length + 1)
        assert_equal(found["terminated"], time % (2 * length) == length - 1)
        assert_equal(found["truncated"], time % (2 * length) == 2 * length - 1)
        assert (found["reward"] == 1).all()
