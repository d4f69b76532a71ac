"""The built-in environments: two classic control tasks, with gymnasium's constants."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_count, as_float, as_index
from policysample._core.checks import check
from policysample._core.errors import named, value_error
from policysample._core.types import Array, ArrayLike, Shape
from policysample.envs._episodes import AutoReset, Snapshot, State, Transition
from policysample.envs._protocol import Box, Discrete
from policysample.random import Key, uniform

_POLE_GRAVITY, _POLE_SECONDS, _FORCE = 9.8, 0.02, 10.0
_POLE_MASS, _TOTAL_MASS, _HALF_LENGTH = 0.1, 1.1, 0.5
_TRACK_END, _FALLEN_ANGLE = 2.4, math.radians(12)
_PENDULUM_GRAVITY, _PENDULUM_SECONDS, _MAX_TORQUE, _MAX_SPIN = 10.0, 0.05, 2.0, 8.0
_INERTIA = 1 / 3  # A uniform rod of unit mass and length, about its end.


class Bar(NamedTuple):
    """A rectangle around the line between two points, each `x + 1j * y`."""

    start: complex
    end: complex
    width: float
    color: tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class BuiltIn(AutoReset):
    """An environment with a time limit, which can draw itself."""

    time_limit: int

    def __post_init__(self) -> None:
        with named(f"envs.{type(self).__name__}"):
            as_count("time_limit", self.time_limit, least=1)

    @abc.abstractmethod
    def _bars(self, physics: np.ndarray) -> list[Bar]:
        """A picture of a state, from back to front, in a view that spans [-3, 3] by [-2, 2]."""

    def render(self, state: State) -> np.ndarray:
        """Return an RGB image of one `state`, uint8 `[200, 300, 3]`. It runs on the host."""
        pixels = np.linspace(-3, 3, 300)[None] + 1j * np.linspace(2, -2, 200)[:, None]
        image = np.full((*pixels.shape, 3), 255, np.uint8)
        for start, end, width, color in self._bars(np.asarray(state.physics, float)):
            along = (pixels - start) / (end - start)
            across = abs(along.imag * (end - start))
            image[(abs(along.real - 0.5) <= 0.5) & (across <= width / 2)] = color
        return image


def _check_action_shape(action: Array, expected: Shape) -> None:
    if action.shape != expected:
        raise value_error(
            f"action must have shape {expected}, got {action.shape}; "
            "use jax.vmap for several environments"
        )


@dataclasses.dataclass(frozen=True)
class CartPole(BuiltIn):
    """gymnasium's `CartPole-v1`: push a cart left (0) or right (1) to keep a pole upright.

    The observation `[4]` is the cart's position and velocity, then the pole's angle and angular
    velocity. Each step earns a reward of 1. An action other than 0 or 1 ends the episode with a
    NaN reward. The physics is that of Barto, Sutton and Anderson (1983).

    Attributes:
        time_limit: the number of steps after which an episode is truncated.
        action_spec: `Discrete(2)`.

    Examples:
        >>> env, key = ps.envs.CartPole(), jax.random.key(0)
        >>> state, _ = env.reset(key)
        >>> print(env.step(key, state, 1)[1].reward)
        1.0
    """

    time_limit: int = 500
    action_spec: ClassVar[Discrete] = Discrete(2)

    def _start(self, key: Key) -> Snapshot:
        physics = 0.1 * uniform(key, 4) - 0.05
        return Snapshot(physics, physics)

    def _move(self, key: Key, physics: Array, action: ArrayLike) -> Transition:
        push = as_index("action", action)
        _check_action_shape(push, ())
        invalid = (push < 0) | (push > 1)
        check("action {} is neither 0 nor 1", lambda: invalid, lambda: push)
        _, velocity, angle, spin = physics
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        lever = _POLE_MASS * _HALF_LENGTH / _TOTAL_MASS
        drive = jnp.where(push == 1, _FORCE, -_FORCE) / _TOTAL_MASS + lever * spin**2 * sin
        spin_rate = (_POLE_GRAVITY * sin - drive * cos) / (4 / 3 * _HALF_LENGTH - lever * cos**2)
        acceleration = drive - lever * spin_rate * cos
        physics += _POLE_SECONDS * jnp.stack([velocity, acceleration, spin, spin_rate])
        fallen = (jnp.abs(physics[0]) > _TRACK_END) | (jnp.abs(physics[2]) > _FALLEN_ANGLE)
        reward = jnp.where(invalid, jnp.nan, jnp.float32(1))
        return Transition(Snapshot(physics, physics), reward, fallen | invalid)

    def _bars(self, physics: np.ndarray) -> list[Bar]:
        cart = physics[0] - 0.5j
        return [
            Bar(-_TRACK_END - 0.5j, _TRACK_END - 0.5j, 0.04, (160, 160, 160)),
            Bar(cart - 0.3, cart + 0.3, 0.3, (40, 40, 40)),
            Bar(cart, cart + 2j * _HALF_LENGTH * np.exp(-1j * physics[2]), 0.1, (200, 120, 60)),
        ]


@dataclasses.dataclass(frozen=True)
class Pendulum(BuiltIn):
    """gymnasium's `Pendulum-v1`: swing a pendulum up and balance it.

    The action `[1]` is a torque, which is clipped to [-2, 2]. The observation `[3]` is the cosine
    and sine of the angle from upright, then the angular velocity. Episodes end only at the time
    limit.

    Attributes:
        time_limit: the number of steps after which an episode is truncated.
        action_spec: `Box(1, -2.0, 2.0)`.

    Examples:
        >>> env, key = ps.envs.Pendulum(), jax.random.key(0)
        >>> state, _ = env.reset(key)
        >>> env.step(key, state, [0.5])[1].obs.shape
        (3,)
    """

    time_limit: int = 200
    action_spec: ClassVar[Box] = Box(1, -_MAX_TORQUE, _MAX_TORQUE)

    def _start(self, key: Key) -> Snapshot:
        physics = (2 * uniform(key, 2) - 1) * jnp.array([math.pi, 1], jnp.float32)
        return self._snapshot(physics)

    def _move(self, key: Key, physics: Array, action: ArrayLike) -> Transition:
        action = as_float("action", action)
        _check_action_shape(action, (1,))
        torque = jnp.clip(action[0].astype(physics.dtype), -_MAX_TORQUE, _MAX_TORQUE)
        angle, spin = physics
        from_upright = (angle + math.pi) % math.tau - math.pi
        cost = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin += _PENDULUM_SECONDS * (_PENDULUM_GRAVITY / 2 * jnp.sin(angle) + torque) / _INERTIA
        spin = jnp.clip(spin, -_MAX_SPIN, _MAX_SPIN)
        physics = jnp.stack([angle + _PENDULUM_SECONDS * spin, spin])
        return Transition(self._snapshot(physics), -cost, jnp.array(False))

    def _snapshot(self, physics: Array) -> Snapshot:
        angle, spin = physics
        return Snapshot(physics, jnp.stack([jnp.cos(angle), jnp.sin(angle), spin]))

    def _bars(self, physics: np.ndarray) -> list[Bar]:
        rod = Bar(0, 1.7j * np.exp(1j * physics[0]), 0.2, (200, 120, 60))
        return [rod, Bar(-0.06, 0.06, 0.12, (40, 40, 40))]
