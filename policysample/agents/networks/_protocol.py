"""What an agent asks of a network, one way to call every kind, and wrappers that supply it.

Flax and Equinox are imported only once they are used.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from policysample import random
from policysample._core.errors import named, names_errors, type_error, value_error
from policysample._core.types import PyTree
from policysample.agents.networks._built_in import Conv, Gru, Mlp


class Network(Protocol):
    """The protocol for a feedforward network. Any hashable object with these methods will do."""

    def init(self, key: jax.Array, obs: PyTree, outputs: int, /) -> PyTree:
        """Return a pytree of floating-point arrays, all of which are trained, given a JAX key."""

    def apply(self, params: PyTree, obs: PyTree, /) -> jax.Array:
        """Return the outputs, `[B, outputs]`. SAC's critic gets `(obs, action)` as its `obs`."""


class RecurrentNetwork(Protocol):
    """The protocol for a network with memory, which PPO resets between episodes."""

    def init(self, key: jax.Array, obs: PyTree, outputs: int, /) -> PyTree:
        """Return the parameters, as `Network.init` does."""

    def initial_carry(self, batch_size: int, /) -> PyTree:
        """Return the memory with which `batch_size` episodes start, a pytree of `[B, ...]`."""

    def apply(self, params: PyTree, obs: PyTree, carry: PyTree, /) -> tuple[jax.Array, PyTree]:
        """Return one step's outputs, `[B, outputs]`, and the next carry."""


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Calls any network as a recurrent one. A feedforward network's carry is None.

    Attributes:
        network: a `Network` or a `RecurrentNetwork`.
        name: what errors call it.
    """

    network: Any
    name: str = "network"

    @property
    def recurrent(self) -> bool:
        """Whether the network has a carry."""
        return hasattr(self.network, "initial_carry")

    @property
    def built_in(self) -> bool:
        """Whether it computes as `Mlp`, `Conv` or `Gru` does, which read integers as numbers."""
        return getattr(type(self.network), "apply", None) in (Mlp.apply, Conv.apply, Gru.apply)

    def check(self) -> None:
        """Refuse an object that is not a network."""
        name, network = self.name, self.network
        if "flax" in {kind.__module__.partition(".")[0] for kind in type(network).__mro__}:
            raise type_error(f"{name} is a Flax module; wrap it with networks.from_flax")
        methods = (getattr(network, method, None) for method in ("init", "apply"))
        if isinstance(network, type) or not all(map(callable, methods)):
            raise type_error(
                f"{name} must be an object with init and apply, such as networks.Mlp() or the "
                f"result of networks.from_flax or from_equinox, got {network!r}"
            )
        try:
            hash(network)
        except TypeError as error:
            raise type_error(f"{name} must be hashable, like a frozen dataclass; {error}") from None

    def init(
        self, key: random.Key, obs: PyTree, outputs: int, *, output_scale: float = 1.0
    ) -> PyTree:
        """Return the checked parameters. Only the built-in networks take `output_scale`."""
        network, rows = self.network, len(jax.tree.leaves(obs)[0])
        if getattr(type(network), "init", None) in (Mlp.init, Conv.init, Gru.init):
            params = network.init(key, obs, outputs, output_scale=output_scale)
        else:
            params = network.init(random.jax_key(key), obs, outputs)
        for path, x in jax.tree.leaves_with_path(params):
            if not (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)):
                leaf = f"{getattr(x, 'dtype', type(x))} at params{jax.tree_util.keystr(path)}"
                raise self._error(f"must have only floating-point parameters, got {leaf}", True)
        carry = jax.eval_shape(lambda: [self.initial_carry(rows)] if self.recurrent else [])
        if any(x.shape[:1] != (rows,) for x in jax.tree.leaves(carry)):
            wanted = f"arrays [{rows}, ...] from initial_carry({rows})"
            raise self._error(f"must return {wanted}, got {_types(carry[0])}")
        result = jax.eval_shape(lambda *args: network.apply(*args), params, obs, *carry)
        if self.recurrent:
            if not isinstance(result, tuple) or _types([*result[1:]]) != _types(carry):
                raise self._error(
                    "has initial_carry, so it must return (outputs, carry) with a carry like the "
                    f"first, {_types(carry[0])}, got {_types(result)}"
                )
            result = result[0]
        if (shape := getattr(result, "shape", None)) != (rows, outputs):
            wanted = f"shape [B, outputs] = {(rows, outputs)}"
            raise self._error(f"must return {wanted}, got {shape or _types(result)}")
        return params

    def initial_carry(self, batch_size: int) -> PyTree:
        """Return the memory with which `batch_size` episodes start, or None."""
        return self.network.initial_carry(batch_size) if self.recurrent else None

    def apply(self, params: PyTree, obs: PyTree, carry: PyTree = None) -> tuple[jax.Array, PyTree]:
        """Return one step's outputs, `[B, outputs]` in float32 or wider, and the next carry."""
        if self.recurrent:
            outputs, carry = self.network.apply(params, obs, carry)
        else:
            outputs = self.network.apply(params, obs)
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)), carry

    def reset(self, carry: PyTree, ended: jax.Array) -> PyTree:
        """Return the carry, started afresh where a step, `[B]`, has ended an episode."""

        def choose(first: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(ended, range(1, x.ndim)), first, x)

        return jax.tree.map(choose, self.initial_carry(len(ended)), carry)

    def unroll(self, params: PyTree, obs: PyTree, carry: PyTree, ended: jax.Array) -> jax.Array:
        """Return the outputs of a loop of `apply` and `reset`, `[T, B, outputs]`."""
        if not self.recurrent:
            return jax.vmap(lambda obs: self.apply(params, obs)[0])(obs)
        if type(self.network) is Gru:  # A subclass may have changed what a step does.
            return self.network.unroll(params, obs, carry, ended)

        def step(carry: PyTree, now: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
            outputs, carry = self.apply(params, now[0], carry)
            return self.reset(carry, now[1]), outputs

        return lax.scan(step, carry, (obs, ended))[1]

    def _error(self, problem: str, is_of_type: bool = False) -> Exception:
        with named("networks.Stepper.init"):
            return (type_error if is_of_type else value_error)(f"{self.name} {problem}")


def _types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


@names_errors
def from_flax(module: Any, *, initial_carry: Callable[[int], PyTree] | None = None) -> Any:
    """Return a `Network` for a Flax Linen module, which takes a batch.

    `module` is a function from the number of outputs to a module, such as a module's class whose
    first field is that number. A module itself will do if it has the right number, and
    `flax.nnx.bridge.to_linen` converts NNX's.

    With `initial_carry`, a function from the batch size to the first carry, the result is a
    `RecurrentNetwork`, and the module maps `(obs, carry)` to `(outputs, carry)`.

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
    """Return a `Network` for an Equinox module, which takes one observation.

    `make` is a function `(key, obs, outputs)` that builds the module from a JAX key, one example
    observation and the number of outputs. All its arrays are trained. `initial_carry` is as in
    `from_flax`, with arrays `[B, ...]`, of which the module gets one row.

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


def _unsupported(package: str, part: str) -> ValueError:
    with named(f"networks.from_{package}"):
        return value_error(
            f"the module has {part}, but an agent's network gets no key and keeps no state, so "
            "dropout and batch statistics are not supported; LayerNorm is"
        )
