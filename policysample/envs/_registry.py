"""Environments by name."""

from collections.abc import Callable

from policysample.envs._cartpole import CartPole
from policysample.envs._pendulum import Pendulum
from policysample.envs._protocol import Env

_MAKERS: dict[str, Callable[[], Env]] = {"CartPole-v1": CartPole, "Pendulum-v1": Pendulum}


def names() -> tuple[str, ...]:
    """The names that `make` takes.

    Example:
        >>> ps.envs.names()
        ('CartPole-v1', 'Pendulum-v1')
    """
    return tuple(_MAKERS)


def make(name: str) -> Env:
    """The environment of this name.

    Example:
        >>> ps.envs.make("CartPole-v1")
        CartPole(time_limit=500)
    """
    if name not in _MAKERS:
        raise ValueError(f"envs.make: name must be one of {', '.join(names())}, got {name!r}")
    return _MAKERS[name]()
