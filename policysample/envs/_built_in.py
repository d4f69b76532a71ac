"""What the built-in environments share."""

import abc
import dataclasses
from typing import NamedTuple

import numpy as np

from policysample._core.arguments import as_count
from policysample._core.errors import named, value_error
from policysample._core.types import Array, Shape
from policysample.envs._define import FromFunctions, State


class Bar(NamedTuple):
    """A rectangle around the line between two points, each `x + 1j * y`."""

    start: complex
    end: complex
    width: float
    color: tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class BuiltIn(FromFunctions):
    """An environment with a time limit, which can draw itself."""

    time_limit: int

    def __post_init__(self) -> None:
        with named(f"envs.{type(self).__name__}"):
            as_count("time_limit", self.time_limit, least=1)

    @abc.abstractmethod
    def _bars(self, physics: np.ndarray) -> list[Bar]:
        """A picture of a state, from back to front, in a view that spans [-3, 3] by [-2, 2]."""

    def render(self, state: State) -> np.ndarray:
        """Draw one environment's state. This runs on the host, and not under `jit`.

        Args:
            state: the state that `reset` or `step` returned.

        Returns:
            An RGB image, uint8 `[200, 300, 3]`.
        """
        pixels = np.linspace(-3, 3, 300)[None] + 1j * np.linspace(2, -2, 200)[:, None]
        image = np.full((*pixels.shape, 3), 255, np.uint8)
        for start, end, width, color in self._bars(np.asarray(state.physics, float)):
            along = (pixels - start) / (end - start)
            across = abs(along.imag * (end - start))
            image[(abs(along.real - 0.5) <= 0.5) & (across <= width / 2)] = color
        return image


def check_action_shape(action: Array, expected: Shape) -> None:
    """Require one environment's action."""
    if action.shape != expected:
        raise value_error(
            f"action must have shape {expected}, got {action.shape}; "
            "use jax.vmap for several environments"
        )
