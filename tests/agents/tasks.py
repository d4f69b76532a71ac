"""Small tasks whose best policy is known."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import policysample as ps
from policysample.envs import Box, Discrete, MultiBinary, MultiDiscrete, Timestep

RAW = {"normalize_obs": False, "normalize_rewards": False}


class Custom(types.SimpleNamespace):
    """A user's head: the functions of `head`, but for these. None leaves one out."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, head, **changes):
        names = [name for name in vars(ps.heads.Head) if name[0] != "_"]
        functions = {name: getattr(head, name) for name in names} | changes
        super().__init__(**{name: f for name, f in functions.items() if f is not None})


def forwarding(head):
    """A user's head whose `from_output` passes its keywords on."""
    return Custom(head, from_output=lambda flat, size, **kw: head.from_output(flat, size, **kw))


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
class Unbounded(Reach):
    action_spec = Box(2, -jnp.inf, jnp.inf)


@dataclasses.dataclass(frozen=True)
class Allocate(Bandit):
    """Pays 1 for the right shares of a budget, and less with their squared distance."""

    action_spec = Box(3, 0.0, 1.0)

    def reward(self, sign, action):
        best = jnp.array([0.45, 0.1, 0.45]) + sign * jnp.array([0.35, 0.0, -0.35])
        return 1 - 2 * ((action - best) ** 2).sum()


@dataclasses.dataclass(frozen=True)
class InUnits(Bandit):
    """One task in any units: each free dimension should be half a unit from its origin."""

    action_spec: Box
    origin: tuple = (0.0,)
    unit: tuple = (1.0,)

    def reward(self, sign, action):
        x = (action[: len(self.unit)] - jnp.array(self.origin)) / jnp.array(self.unit)
        return 1 - ((x - 0.5 * sign) ** 2).sum()


@dataclasses.dataclass(frozen=True)
class Dials(Bandit):
    """A masked choice and a free one, which pay half each."""

    action_spec = MultiDiscrete((3, 2))

    def legal(self, sign):
        return MaskedChoice().legal(sign), jnp.ones(2, bool)

    def reward(self, sign, action):
        return (MaskedChoice().reward(sign, action[0]) + (action[1] == (sign < 0))) / 2


@dataclasses.dataclass(frozen=True)
class Switches(Bandit):
    """One switch should be on, as the sign says. The first is illegal when it should be off."""

    action_spec = MultiBinary(2)

    def legal(self, sign):
        return jnp.array([sign > 0, True])

    def reward(self, sign, action):
        right = (action == jnp.array([sign > 0, sign < 0])).all()
        return jnp.where((sign < 0) & (action[0] == 1), jnp.nan, right)


@dataclasses.dataclass(frozen=True)
class MoveAndAim(Bandit):
    """`MaskedChoice` and `Reach` at once."""

    @property
    def action_spec(self):
        return {"move": MaskedChoice.action_spec, "aim": Reach.action_spec}

    def legal(self, sign):
        return {"move": MaskedChoice().legal(sign), "aim": None}

    def reward(self, sign, action):
        return (
            MaskedChoice().reward(sign, action["move"]) + Reach().reward(sign, action["aim"])
        ) / 2


@dataclasses.dataclass(frozen=True)
class Together(Bandit):
    """Named bandits at once. It pays their mean, and reports what each pays."""

    parts: tuple[tuple[str, Bandit], ...]

    @property
    def action_spec(self):
        return {name: part.action_spec for name, part in self.parts}

    def legal(self, sign):
        return {name: part.legal(sign) for name, part in self.parts}

    def reset(self, key):
        sign, timestep = super().reset(key)
        return sign, timestep._replace(info=dict.fromkeys(self.action_spec, timestep.reward))

    def step(self, key, sign, action):
        state, timestep = self.reset(key)
        paid = {name: jnp.float32(x.reward(sign[0], action[name])) for name, x in self.parts}
        reward = sum(paid.values()) / len(paid)
        return state, timestep._replace(reward=reward, terminated=jnp.array(True), info=paid)


@dataclasses.dataclass(frozen=True)
class Endless(MaskedChoice):
    """Pays 1 whatever happens, and is cut off after every step."""

    def step(self, key, sign, action):
        state, timestep = self.reset(key)
        cut = {"reward": jnp.float32(1), "truncated": jnp.array(True), "final_obs": 0 * sign + 1}
        return state, timestep._replace(**cut)


@dataclasses.dataclass(frozen=True)
class Recall:
    """A cue is shown once. Three steps later, naming it pays 1, and action 2 is illegal.

    Until then one of the cues' actions is illegal, at random. An illegal action pays NaN.
    """

    action_spec = Discrete(3)

    def reset(self, key):
        cue = (ps.random.uniform(key, 1)[0] < 0.5).astype(jnp.int32)
        return self.at(key, cue, jnp.int32(0))

    def at(self, key, cue, time):
        obs = {"cue": jnp.where(time == 0, 2 * cue - 1, 0).astype(jnp.int8), "asks": time == 3}
        barred = jnp.where(time == 3, 2, ps.random.uniform(key, 2)[1] < 0.5)
        legal, no = jnp.arange(3) != barred, jnp.array(False)
        return (cue, time, legal), Timestep(obs, jnp.float32(0), no, no, obs, legal)

    def step(self, key, state, action):
        cue, time, legal = state
        state, timestep = jax.tree.map(
            lambda *x: jnp.where(time == 3, *x), self.reset(key), self.at(key, cue, time + 1)
        )
        reward = jnp.where(legal[action], (time == 3) & (action == cue), jnp.nan)
        return state, timestep._replace(reward=reward.astype(jnp.float32), terminated=time == 3)


@dataclasses.dataclass(frozen=True)
class Seen:
    """`env`, with each observation passed through `view`."""

    env: Any
    view: Callable

    @property
    def action_spec(self):
        return self.env.action_spec

    def reset(self, key):
        return self.viewed(*self.env.reset(key))

    def step(self, key, state, action):
        return self.viewed(*self.env.step(key, state, action))

    def viewed(self, state, timestep):
        obs, final_obs = self.view(timestep.obs), self.view(timestep.final_obs)
        return state, timestep._replace(obs=obs, final_obs=final_obs)
