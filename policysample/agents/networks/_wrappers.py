"""Flax and Equinox modules as networks. Neither package is imported until it is used."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from policysample import random
from policysample._core.errors import named, names_errors, type_error, value_error
from policysample._core.types import PyTree


@names_errors
def from_flax(module: Any, *, initial_carry: Callable[[int], PyTree] | None = None) -> Any:
    """Wrap a Flax Linen module, which takes a batch. `flax.nnx.bridge.to_linen` converts NNX's.

    Args:
        module: a function from the number of outputs to a module, such as a module's class whose
            first field is that number. A module itself will do if it has the right number.
        initial_carry: for a recurrent module, a function from the batch size to the first carry.
            The module then maps `(obs, carry)` to `(outputs, carry)`.

    Returns:
        A `Network`, or a `RecurrentNetwork` if `initial_carry` is given.

    Examples:
        >>> import flax.linen as nn
        >>> mlp = lambda outputs: nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(outputs)])
        >>> config = ps.agents.ppo.Config(network=ps.agents.networks.from_flax(mlp))
    """
    if not callable(module):
        raise type_error(f"module must be a module or make one, got {module!r}")
    if any(kind.__module__.startswith("flax.nnx") for kind in type(module).__mro__):
        raise type_error(
            "an NNX module already has its weights; pass "
            "lambda outputs: flax.nnx.bridge.to_linen(YourModule, outputs)"
        )
    return _Flax(module) if initial_carry is None else _RecurrentFlax(module, initial_carry)


@names_errors
def from_equinox(
    make: Callable[[jax.Array, PyTree, int], Any],
    *,
    initial_carry: Callable[[int], PyTree] | None = None,
) -> Any:
    """Wrap an Equinox module, which takes one observation. All its arrays are trained.

    Args:
        make: a function `(key, obs, outputs)` that builds the module, given a JAX key, one example
            observation and the number of outputs.
        initial_carry: for a recurrent module, a function from the batch size to the first carry,
            with arrays `[B, ...]`. The module then maps one `(obs, carry)` to `(outputs, carry)`.

    Returns:
        A `Network`, or a `RecurrentNetwork` if `initial_carry` is given.

    Examples:
        >>> import equinox as eqx
        >>> mlp = lambda key, obs, outputs: eqx.nn.MLP(obs.size, outputs, 64, 2, key=key)
        >>> config = ps.agents.ppo.Config(network=ps.agents.networks.from_equinox(mlp))
    """
    import equinox

    if isinstance(make, equinox.Module) or not callable(make):
        raise type_error(
            "make must be a function (key, obs, outputs) that builds the "
            f"module, so that each seed and critic gets its own weights, got {type(make).__name__}"
        )
    return _Equinox(make) if initial_carry is None else _RecurrentEquinox(make, initial_carry)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Params:
    """A module's arrays, and the static data that `apply` needs to put it together again."""

    arrays: PyTree
    static: Any = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Flax:
    module: Any

    def init(self, key: random.Key, obs: PyTree, outputs: int) -> _Params:
        rows = len(jax.tree.leaves(obs)[0])
        carry = [self.initial_carry(rows)] if isinstance(self, _RecurrentFlax) else []
        variables = self._module(outputs).init(random.jax_key(key), obs, *carry)
        if others := sorted(variables.keys() - {"params"}):
            raise _unsupported("flax", f"the collections {others}")
        return _Params(variables, outputs)

    def apply(self, params: _Params, obs: PyTree, *carry: PyTree) -> PyTree:
        import flax.errors

        try:
            return self._module(params.static).apply(params.arrays, obs, *carry)
        except flax.errors.InvalidRngError as error:
            raise _unsupported("flax", "a layer that needs a random key") from error

    def _module(self, outputs: int) -> Any:
        import flax.linen

        return self.module if isinstance(self.module, flax.linen.Module) else self.module(outputs)


@dataclasses.dataclass(frozen=True)
class _RecurrentFlax(_Flax):
    initial_carry: Callable[[int], PyTree]


@dataclasses.dataclass(frozen=True)
class _Equinox:
    make: Callable[[jax.Array, PyTree, int], Any]

    def init(self, key: random.Key, obs: PyTree, outputs: int) -> _Params:
        import equinox

        module = self.make(random.jax_key(key), jax.tree.map(lambda x: x[0], obs), outputs)
        special = (equinox.nn.Dropout, equinox.nn.StateIndex)
        for part in jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, special)):
            is_off = getattr(part, "inference", False) or getattr(part, "p", 1) == 0
            if isinstance(part, special) and not is_off:
                raise _unsupported("equinox", f"a {type(part).__name__}")
        return _Params(*equinox.partition(module, equinox.is_array))

    def apply(self, params: _Params, obs: PyTree, *carry: PyTree) -> PyTree:
        import equinox

        return jax.vmap(equinox.combine(params.arrays, params.static))(obs, *carry)


@dataclasses.dataclass(frozen=True)
class _RecurrentEquinox(_Equinox):
    initial_carry: Callable[[int], PyTree]


def _unsupported(package: str, found: str) -> ValueError:
    with named(f"networks.from_{package}"):
        return value_error(
            f"the module has {found}, but an agent's network gets no key and keeps no state, so "
            "dropout and batch statistics are not supported; LayerNorm is"
        )
