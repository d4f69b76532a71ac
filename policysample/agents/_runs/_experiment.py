"""What decides a run's results. A run trains one *member* for each swept value and each seed."""

import dataclasses
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import random
from policysample.agents import ppo, sac
from policysample.envs import Brax, CartPole, Env, Gymnax, Pendulum, Pgx

AGENTS = {"ppo": ppo, "sac": sac}


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An agent's task and seeds. `stored` says the same in JSON values, as the files have it."""

    agent: str
    env: Env
    config: Any
    seed: int
    seeds: int
    sweep: dict[str, list[float]]
    stored: dict[str, Any]

    @property
    def module(self) -> ModuleType:
        """`ppo` or `sac`."""
        return AGENTS[self.agent]

    @property
    def points(self) -> list[dict[str, float]]:
        """Each combination of the swept values. Without a sweep there is one, which is empty."""
        grid = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, values, strict=True)) for values in grid]

    @property
    def members(self) -> list[dict[str, Any]]:
        """The seed and the swept values of each member, in the order of the mapped axis."""
        seeds = range(self.seed, self.seed + self.seeds)
        return [{"seed": seed, **point} for point in self.points for seed in seeds]

    @property
    def title(self) -> str:
        """The run in words."""
        first, last = self.seed, self.seed + self.seeds - 1
        seeds = f"seed {first}" if first == last else f"seeds {first} to {last}"
        return f"{self.agent.upper()} on {self.stored['env'][:60]}, {seeds}"

    def key(self, seed: int, subsequence: int) -> random.Key:
        """0 trains, and 1 tests. A user's environment may call `jax.random`, so gets JAX keys."""
        stream = random.stream(seed, subsequence)
        is_ours = isinstance(self.env, CartPole | Pendulum | Gymnax | Pgx | Brax)
        return stream if is_ours else random.jax_key(stream)

    def inputs(self, subsequence: int) -> tuple[random.Key, dict[str, Any]]:
        """Each member's key, as a run of it alone has it, and its swept values."""
        keys = [self.key(member["seed"], subsequence) for member in self.members]
        if len(keys) == 1:
            return keys[0], {}
        values = {name: np.array([x[name] for x in self.members], "f4") for name in self.sweep}
        return jax.tree.map(lambda *words: jnp.stack(words), *keys), values

    def mapped(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """A function of the agent, taking `inputs` for its key, under `vmap` if it has members."""

        def bound(inputs: Any, *state: Any) -> Any:
            key, values = inputs
            config = dataclasses.replace(self.config, **values)
            return function(key, *state, self.env, config, **options)

        return jax.vmap(bound) if len(self.members) > 1 else bound

    def by_point(self, x: Any) -> np.ndarray:
        """An array with a leading axis of members, or of one member, as `[points, seeds, -1]`."""
        return np.reshape(x, (len(self.points), self.seeds, -1))


def in_words(values: dict[str, Any]) -> str:
    """Such as `seed 0, gamma 0.9`."""
    return ", ".join(f"{name} {value}" for name, value in values.items())
