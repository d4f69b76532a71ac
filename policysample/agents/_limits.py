"""The values that the agents' hyperparameters may take."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from policysample.heads import Head

# Steps are counted in int32, and a run is rounded up to whole updates.
MAX_STEPS = 10**9


def check_config(
    agent: str,
    config: Any,
    *,
    counts: Sequence[str],
    fractions: Sequence[str],
    sizes: Sequence[str],
) -> None:
    """Check these fields, `hidden_sizes` and `head`. A size may be any number from 0, or None."""
    if not isinstance(config.hidden_sizes, Sequence):
        raise TypeError(
            f"{agent}.Config: hidden_sizes must be a tuple, got {config.hidden_sizes!r}"
        )
    # A list would make the config unhashable, and so unfit for `static_argnums`.
    object.__setattr__(config, "hidden_sizes", tuple(config.hidden_sizes))
    for width in config.hidden_sizes:
        require(agent, "each of hidden_sizes", width, numbers.Integral, 1, math.inf)
    for name in counts:
        require(agent, name, getattr(config, name), numbers.Integral, 1, MAX_STEPS)
    for name in fractions:
        require(agent, name, getattr(config, name), numbers.Real, 0, 1)
    for name in sizes:
        if not (getattr(config, name) is getattr(type(config), name) is None):
            require(agent, name, getattr(config, name), numbers.Real, 0, math.inf)
    if config.head is not None and not isinstance(config.head, Head):
        raise TypeError(f"{agent}.Config: head must be one such as ps.normal, got {config.head!r}")


def require(agent: str, name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    """Check one value."""
    if not isinstance(value, kind):
        noun = "an integer" if kind is numbers.Integral else "a number"
        raise TypeError(f"{agent}.Config: {name} must be {noun}, got {value!r}")
    if not lowest <= value <= highest:  # type: ignore[operator]
        raise ValueError(f"{agent}.Config: {name} must lie in [{lowest}, {highest}], got {value}")
