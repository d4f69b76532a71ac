"""Environments by name."""

import re
from collections.abc import Callable

from policysample._core.errors import public, value_error
from policysample.envs._classic import CartPole, Pendulum
from policysample.envs._gymnasium import Gymnasium
from policysample.envs._gymnax import Gymnax
from policysample.envs._pgx import Pgx
from policysample.envs._physics import Brax, Playground
from policysample.envs._protocol import Env

_BUILT_IN: dict[str, Callable[[], Env]] = {"CartPole-v1": CartPole, "Pendulum-v1": Pendulum}
_IN_GYMNAX = ("Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0")


def _brax(task: str) -> Env:
    name, _, backend = task.partition(":")
    return Brax(name, backend=backend or None)


def _playground(task: str) -> Env:
    name, _, impl = task.partition(":")
    return Playground(name, impl=impl or None)


_SUITES: dict[str, Callable[[str], Env]] = {
    "gymnasium": Gymnasium,
    "gymnax": Gymnax,
    "pgx": Pgx,
    "brax": _brax,
    "playground": _playground,
}


def names() -> tuple[str, ...]:
    """Return the names of the built-in environments, which `make` accepts with no extra.

    Examples:
        >>> ps.envs.names()
        ('CartPole-v1', 'Pendulum-v1')
    """
    return tuple(_BUILT_IN)


@public
def make(name: str) -> Env:
    """Return the environment of this `name`, with its default settings.

    That is one of `names()`, or `gymnasium:NAME`, `gymnax:NAME`, `pgx:NAME`, `brax:NAME[:BACKEND]`
    or `playground:NAME[:IMPL]`, which need the extra of the same name. Two that are made from one
    name are equal, but for gymnasium's, which each hold their own copies.

    Raises:
        ValueError: if there is no such environment. The message lists the choices.
        ModuleNotFoundError: if the package is not installed.

    Examples:
        >>> ps.envs.make("CartPole-v1")
        CartPole(time_limit=500)
    """
    suite, colon, task = str(name).partition(":")
    if colon and suite in _SUITES:
        return _SUITES[suite](task)
    if name not in _BUILT_IN:
        choices = ", ".join([*names(), *(f"{suite}:NAME" for suite in _SUITES)])
        gym = re.fullmatch(r"(?:gym:)?(.*-v\d+)", str(name))
        hint = f". Did you mean gymnasium:{gym[1]}?" if gym else ""
        if name in _IN_GYMNAX or str(name).endswith(("-MinAtar", "-bsuite", "-misc")):
            hint = f". Did you mean gymnax:{name}?"
        raise value_error(f"name must be one of {choices}, got {name!r}{hint}")
    return _BUILT_IN[name]()


def check(env: object) -> None:
    """Require `env` to be an `Env`, as the agents do before they trace anything.

    The `TypeError` says how to wrap an environment of gymnasium, gymnax, pgx, brax or Playground.

    Examples:
        >>> ps.envs.check("CartPole-v1")
        Traceback (most recent call last):
        TypeError: env must have reset, step and action_spec, got str; pass ps.envs.make(name)
    """
    if isinstance(env, Env) and not isinstance(env, type):
        return
    remedies = {
        **{suite: f"wrap it in ps.envs.{suite.title()}" for suite in _SUITES},
        **dict.fromkeys(("gym", "gymnasium"), "pass ps.envs.Gymnasium a function that makes one"),
        "mujoco_playground": "wrap it in ps.envs.Playground",
    }
    packages = (base.__module__.partition(".")[0] for base in type(env).__mro__)
    remedy = next((remedies[name] for name in packages if name in remedies), "see ps.envs.Env")
    if isinstance(env, str | type):
        remedy = "pass ps.envs.make(name)" if isinstance(env, str) else "pass an instance"
    raise TypeError(
        f"env must have reset, step and action_spec, got {type(env).__name__}; {remedy}"
    )
