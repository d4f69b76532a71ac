"""Environments as pure functions. One call handles one environment; `jax.vmap` handles many."""

from policysample.envs._classic import CartPole, Pendulum
from policysample.envs._episodes import State, define
from policysample.envs._gymnasium import Gymnasium, HostState
from policysample.envs._gymnax import Gymnax
from policysample.envs._pgx import Pgx
from policysample.envs._physics import Brax, Playground
from policysample.envs._protocol import (
    Box,
    Discrete,
    Env,
    MultiBinary,
    MultiDiscrete,
    Timestep,
    random_action,
)
from policysample.envs._recording import save_episode
from policysample.envs._registry import check, make, names

__all__ = [
    "Box",
    "Brax",
    "CartPole",
    "Discrete",
    "Env",
    "Gymnasium",
    "Gymnax",
    "HostState",
    "MultiBinary",
    "MultiDiscrete",
    "Pendulum",
    "Pgx",
    "Playground",
    "State",
    "Timestep",
    "check",
    "define",
    "make",
    "names",
    "random_action",
    "save_episode",
]
