"""Example environments, to train on as `examples.tasks:NAME`."""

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
    """Pendulum in awkward units, which the agents' normalization undoes."""

    def observe(self, obs):
        return 1000 * obs + 10_000


@dataclasses.dataclass(frozen=True)
class Paid:
    """An environment whose rewards are multiplied by `scale`."""

    env: ps.envs.Env
    scale: float

    @property
    def action_spec(self):
        return self.env.action_spec

    def reset(self, key):
        return self.env.reset(key)

    def step(self, key, state, action):
        state, timestep = self.env.step(key, state, action)
        return state, timestep._replace(reward=self.scale * timestep.reward)


def milli_pendulum():
    return Paid(ps.envs.Pendulum(), 1e-3)


def kilo_pendulum():
    return Paid(ps.envs.Pendulum(), 1e3)


def milli_acrobot():
    return Paid(ps.envs.Gymnax("Acrobot-v1"), 1e-3)


def kilo_acrobot():
    return Paid(ps.envs.Gymnax("Acrobot-v1"), 1e3)
