"""Small tasks whose best policy is known."""

import dataclasses

import jax.numpy as jnp

import policysample as ps
from policysample.envs import Box, Discrete, Timestep


@dataclasses.dataclass(frozen=True)
class Bandit:
    """One-step episodes. The observation is a random sign, which says what the best action is."""

    def reset(self, key):
        sign = jnp.where(ps.random.uniform(key, 1) < 0.5, -1.0, 1.0).astype(jnp.float32)
        no = jnp.array(False)
        return sign, Timestep(sign, jnp.float32(0), no, no, sign, self.legal(sign[0]))

    def step(self, key, sign, action):
        state, timestep = self.reset(key)
        reward = self.reward(sign[0], action).astype(jnp.float32)
        return state, timestep._replace(reward=reward, terminated=jnp.array(True))

    def legal(self, sign):
        return None


@dataclasses.dataclass(frozen=True)
class MaskedChoice(Bandit):
    """Action 2 pays 1 where it is legal; else action 0 does. An illegal action pays NaN."""

    action_spec = Discrete(3)

    def legal(self, sign):
        return jnp.array([True, True, sign > 0])

    def reward(self, sign, action):
        best = jnp.where(sign > 0, 2, 0)
        return jnp.where(self.legal(sign)[action], action == best, jnp.nan)


@dataclasses.dataclass(frozen=True)
class Reach(Bandit):
    """Pays 1 at the target, less its squared distance."""

    action_spec = Box(2, -2.0, (2.0, 3.0))

    def reward(self, sign, action):
        return 1 - ((action - sign * jnp.array([1.0, -0.5])) ** 2).sum()


@dataclasses.dataclass(frozen=True)
class Endless(MaskedChoice):
    """Pays 1 whatever happens, and is cut off after every step."""

    def step(self, key, sign, action):
        state, timestep = self.reset(key)
        cut = {"reward": jnp.float32(1), "truncated": jnp.array(True), "final_obs": 0 * sign + 1}
        return state, timestep._replace(**cut)
