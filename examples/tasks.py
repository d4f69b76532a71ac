"""Two environments of one's own, to train on as `examples.tasks:NAME`."""

import dataclasses

import policysample as ps


class Observed:
    """Pass an environment's observations through `observe`, the final ones too."""

    def reset(self, key):
        return self._observed(*super().reset(key))

    def step(self, key, state, action):
        return self._observed(*super().step(key, state, action))

    def _observed(self, state, timestep):
        obs, final_obs = self.observe(timestep.obs), self.observe(timestep.final_obs)
        return state, timestep._replace(obs=obs, final_obs=final_obs)


@dataclasses.dataclass(frozen=True)
class HiddenCartPole(Observed, ps.envs.CartPole):
    """CartPole without its two velocities, which a policy needs memory to work out."""

    def observe(self, obs):
        return obs[::2]


@dataclasses.dataclass(frozen=True)
class ScaledPendulum(Observed, ps.envs.Pendulum):
    """Pendulum in awkward units, which a policy needs normalized observations to learn from."""

    def observe(self, obs):
        return 1000 * obs + 10_000
