"""Action spaces. Each `size` is what the fitting heads take as theirs."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An action is one integer in `[0, size)`.

    Examples:
        >>> ps.envs.CartPole().action_spec
        Discrete(size=2)
    """

    size: int


@dataclasses.dataclass(frozen=True)
class MultiDiscrete:
    """An action is several integers, and `size` holds the number of classes of each.

    Examples:
        >>> ps.multi_categorical.output_size(ps.envs.MultiDiscrete((3, 5)).size)
        8
    """

    size: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class MultiBinary:
    """An action is `size` switches, each 0 or 1. A switch that is not legal stays 0.

    Examples:
        >>> ps.bernoulli.output_size(ps.envs.MultiBinary(4).size)
        4
    """

    size: int


@dataclasses.dataclass(frozen=True)
class Box:
    """An action is `size` real numbers, between bounds that are shared or given for each.

    Examples:
        >>> ps.envs.Pendulum().action_spec
        Box(size=1, low=-2.0, high=2.0)
    """

    size: int
    low: float | tuple[float, ...]
    high: float | tuple[float, ...]
