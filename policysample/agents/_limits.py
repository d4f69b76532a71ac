"""The values that the agents' hyperparameters may take."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from policysample.agents._parts import require_head

# Steps are counted in int32, and a run is rounded up to whole updates.
MAX_STEPS = 10**9
FRACTION, NON_NEGATIVE = (0, 1), (0, math.inf)


@contextlib.contextmanager
def errors_prefixed(prefix: str) -> Iterator[None]:
    """A decorator that says whose check failed, so that the checks need not know."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"{prefix}: {error}",)
        raise


def check_config(
    config: Any,
    *,
    counts: Sequence[str],
    flags: Sequence[str],
    floats: Mapping[str, tuple[float, float]],
) -> None:
    """Check these fields, and those that all agents have. A field may be None if its default is."""
    object.__setattr__(config, "hidden_sizes", as_sizes("hidden_sizes", config.hidden_sizes))
    for name in counts:
        require(name, getattr(config, name), numbers.Integral, 1, MAX_STEPS)
    for name in ("normalize_obs", "normalize_rewards", *flags):
        if not isinstance(value := getattr(config, name), bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {_described(value)}")
    if not callable(config.learning_rate):
        floats = {**floats, "learning_rate": NON_NEGATIVE}
    for name, limits in floats.items():
        if not ((value := getattr(config, name)) is getattr(type(config), name) is None):
            object.__setattr__(config, name, _as_float(name, value, *limits))
    if config.head is not None:
        require_head(config.head)
    for name in ("network", "critic_network"):
        if (network := getattr(config, name)) is not None:
            _require_network(name, network)
    if not (config.optimizer is None or callable(config.optimizer)):
        raise TypeError(
            "optimizer must be a function from the learning rate to an optax transformation, "
            f"such as optax.adamw, got {type(config.optimizer).__name__}"
        )


def as_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    """A tuple of positive integers. A list would be unhashable, so unfit for `static_argnums`."""
    if not isinstance(sizes, Sequence):
        raise TypeError(f"{name} must be a tuple, got {_described(sizes)}")
    for size in sizes:
        require(f"each of {name}", size, numbers.Integral, 1, math.inf)
    return tuple(sizes)


def require(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    """Check one static value."""
    if not isinstance(value, kind):
        noun = "an integer" if kind is numbers.Integral else "a number"
        raise TypeError(f"{name} must be {noun}, got {_described(value)}")
    if not lowest <= value <= highest:  # type: ignore[operator]
        raise ValueError(f"{name} must lie in [{lowest}, {highest}], got {value}")


def _as_float(name: str, value: Any, lowest: float, highest: float) -> Any:
    """A number within its limits, or a traced scalar, whose value cannot be checked."""
    if isinstance(value, jax.Array | np.ndarray):
        if value.ndim:
            raise TypeError(
                f"{name} must be a scalar, got shape {value.shape}; to sweep it, "
                "make the Config inside a function, and vmap that"
            )
        if isinstance(value, jax.core.Tracer):
            return value.astype(np.float32)
        value = value.item()
    require(name, value, numbers.Real, lowest, highest)
    return value


def _described(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return "a traced value; it sets a shape or the program, so only floats can be swept"
    return repr(value)


def _require_network(name: str, network: Any) -> None:
    packages = {kind.__module__.partition(".")[0] for kind in type(network).__mro__}
    if "flax" in packages:  # A Linen module has `init` and `apply`, with other arguments.
        raise TypeError(f"{name} is a Flax module; wrap it with networks.from_flax")
    methods = (getattr(network, method, None) for method in ("init", "apply"))
    if isinstance(network, type) or not all(map(callable, methods)):
        raise TypeError(
            f"{name} must be an object with init and apply, such as networks.Mlp() or the result "
            f"of networks.from_flax or from_equinox, got {network!r}"
        )
    try:
        hash(network)
    except TypeError as error:
        raise TypeError(f"{name} must be hashable, as a frozen dataclass is; {error}") from None
