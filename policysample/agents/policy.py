"""From an observation to a distribution over an environment's actions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads
from policysample.agents import _actor, _any_network, _boxes, _parts, networks
from policysample.agents._actor import Actor
from policysample.agents._limits import errors_prefixed
from policysample.agents._pinned import Pinned
from policysample.envs import Box, Discrete, MultiBinary, MultiDiscrete, Timestep
from policysample.heads import Composite, Head

__all__ = ["Actor", "Policy", "for_actions"]

_DEFAULT_HEADS: dict[type, Head] = {
    Discrete: heads.categorical,
    MultiDiscrete: heads.multi_categorical,
    MultiBinary: heads.bernoulli,
    Box: heads.tanh_normal,
}


class Policy(NamedTuple):
    """How an actor's outputs become a distribution over actions. Make one with `for_actions`.

    Attributes:
        head: the distribution's head, such as `ps.categorical`.
        spec: the action space: one spec, or a dict or tuple of them.
        activation: the function between the layers of the default network.
        network: the actor's network, or None for a list of `networks.Layer`.
        shared_outputs: which of the head's inputs come from `Actor.log_std`, not from the network.
    """

    head: Head
    spec: Any
    activation: networks.Activation = jnp.tanh
    network: Any = None
    shared_outputs: tuple[int, ...] = ()

    @property
    def keeps_to_bounds(self) -> bool:
        """Whether no action can lie beyond a finite bound."""
        head: Any = self.head
        spec = self.spec
        if isinstance(head, Pinned):
            head, spec = head.free_head, head.free_spec
        return all(jax.tree.leaves(_parts.map_parts(_parts.keeps_to_bounds, head, spec)))

    @property
    def output_size(self) -> int:
        """How many outputs the actor's network needs."""
        return self.head.output_size(_parts.size(self.spec)) - len(self.shared_outputs)

    def initial_carry(self, batch_size: int) -> Any:
        """Make the memory with which episodes start.

        Args:
            batch_size: the number of episodes, `B`.

        Returns:
            A pytree of `[B, ...]`, or None if the network is not recurrent.
        """
        return _any_network.initial_carry(self.network, batch_size)

    def step(self, actor: Any, obs: Any, legal: Any, carry: Any) -> tuple[Any, Any]:
        """Compute the action distribution for one step of a batch of episodes, with any network.

        Args:
            actor: the actor's parameters, `state.params.actor`.
            obs: the observations as the environment gives them, a pytree of `[B, ...]`.
            legal: the masks of legal actions as in `Timestep.legal`, each `[B, size]`, or None.
            carry: the carry from `initial_carry`, or from the episodes' previous step.

        Returns:
            The head's parameters, with illegal actions masked out, and the next carry.
        """
        weights, inputs = _actor.whole(actor).network, _actor.normalized(actor, obs)
        outputs, carry = _any_network.apply(self._network, weights, inputs, carry)
        return self._from_outputs(actor, outputs, legal), carry

    def unroll(self, actor: Any, obs: Any, legal: Any, carry: Any, ended: jax.Array) -> Any:
        """Compute the action distributions along sequences, as `step` would one step at a time.

        Args:
            actor: the actor's parameters.
            obs: the observations, a pytree of `[T, B, ...]`.
            legal: the masks of legal actions, each `[T, B, size]`, or None.
            carry: the carry before the first step.
            ended: whether each step ended its episode, so that the carry is reset, `[T, B]`.

        Returns:
            The head's parameters for the `[T, B]` distributions.
        """
        weights, inputs = _actor.whole(actor).network, _actor.normalized(actor, obs)
        outputs = _any_network.unroll(self._network, weights, inputs, carry, ended)
        return self._from_outputs(actor, outputs, legal)

    def params(self, actor: Any, obs: Any, legal: Any) -> Any:
        """Compute the action distribution for a batch of observations, with no carry.

        Args:
            actor: the actor's parameters.
            obs: the observations, a pytree of `[B, ...]`.
            legal: the masks of legal actions as in `Timestep.legal`, each `[B, size]`, or None.

        Returns:
            The head's parameters for the `B` distributions, with illegal actions masked out.

        Raises:
            TypeError: if the network is recurrent. Use `step`.
        """
        if _any_network.is_recurrent(self.network):
            raise TypeError("policy.params: a recurrent network needs a carry; use Policy.step")
        return self.step(actor, obs, legal, None)[0]

    def greedy(self, actor: Any, timestep: Timestep) -> Any:
        """Choose the mode of the action distribution, among the legal actions, with no carry.

        Args:
            actor: the actor's parameters.
            timestep: a batch of timesteps, with arrays `[B, ...]`.

        Returns:
            The actions, `[B, ...]`.
        """
        return self.head.mode(self.params(actor, timestep.obs, timestep.legal))

    @property
    def _network(self) -> Any:
        return networks.Mlp(activation=self.activation) if self.network is None else self.network

    def _from_outputs(self, actor: Any, outputs: jax.Array, legal: Any) -> Any:
        flat = _actor.head_inputs(actor, outputs, self.shared_outputs)
        params = _parts.from_output(self.head, flat, self.spec)
        _check_legal(legal, self.spec)
        if not jax.tree.leaves(legal):
            return params
        if (mask := heads.traits_of(self.head).mask) is None:
            raise TypeError(
                f"policy.params: legal is given, but the head {self.head!r} declares no mask; "
                "give it traits=ps.heads.Traits(mask=...)"
            )
        return mask(params, legal)


def for_actions(
    spec: Any,
    head: Head | None = None,
    *,
    activation: networks.Activation = jnp.tanh,
    network: Any = None,
    shared_log_std: bool = False,
) -> Policy:
    """Make the `Policy` for an action space.

    The default head is `categorical` for `Discrete`, `multi_categorical` for `MultiDiscrete`,
    `bernoulli` for `MultiBinary` and `tanh_normal` for `Box`. A `Box` with no finite bound gets
    `normal`, and one with only some gets `truncated_normal`. Nested specs get a `Composite`.

    A head is given a `Box`'s bounds if its `ps.heads.Traits` say that it takes them. A bound near
    the largest float32 is infinite. A dimension with `low == high` is constant, and such a head
    covers only the others.

    Args:
        spec: the action space: one spec, or a dict or tuple of them.
        head: the head to use, or None for the default.
        activation: the function between the layers of the default network.
        network: the actor's network, or None for a list of `networks.Layer`.
        shared_log_std: whether the head's `log_std` comes from `Actor.log_std`.

    Returns:
        A `Policy`.

    Raises:
        ValueError: if the head does not fit the action space, or a `Box` is empty. An error that
            the head raised is its cause.

    Examples:
        >>> ps.agents.policy.for_actions(ps.envs.Box(3, -1.0, 1.0)).output_size
        6
    """
    with errors_prefixed("policy.for_actions"):
        if not all(type(part) in _DEFAULT_HEADS for part in jax.tree.leaves(spec)):
            names = ", ".join(kind.__name__ for kind in _DEFAULT_HEADS)
            raise TypeError(f"spec must be made of {names}, got {spec!r}")
        defaults = jax.tree.map(_default_head, spec)
        default = _pinned(defaults if isinstance(defaults, Head) else Composite(defaults), spec)
        if head is not None:
            _parts.require_head(head)
    head = default if head is None else _fitted(head, spec, default)
    shared = _actor.log_std_outputs(head, spec) if shared_log_std else ()
    return Policy(head, spec, activation, network, shared)


def _default_head(spec: Any) -> Head:
    finite = np.isfinite(_boxes.bounds(spec)) if isinstance(spec, Box) else np.True_
    if finite.all():
        return _DEFAULT_HEADS[type(spec)]
    return heads.truncated_normal if finite.any() else heads.normal


def _pinned(head: Head, spec: Any) -> Head:
    pinned = Pinned(head, spec)
    return head if _parts.size(pinned.free_spec) == _parts.size(spec) else pinned


def _fitted(head: Head, spec: Any, default: Head) -> Head:
    """`head`, if its actions are like the default head's and it has any bounds that it needs."""

    def actions(head: Head) -> Any:
        flat = jax.ShapeDtypeStruct((2, head.output_size(_parts.size(spec))), jnp.float32)
        found = jax.eval_shape(lambda x: head.mode(_parts.from_output(head, x, spec)), flat)
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", found)

    name = getattr(head, "__name__", head)
    misfit = f"policy.for_actions: the head {name} does not fit the actions {spec}"
    try:
        found = actions(pinned := _pinned(head, spec))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{misfit}; it raised {type(error).__name__}: {error}") from error
    if found != (expected := actions(default)):
        raise ValueError(f"{misfit}; it gives {found} for two actions, where {expected} is needed")
    free = Pinned(head, spec)
    if any(jax.tree.leaves(_parts.map_parts(_parts.lacks_bounds, free.free_head, free.free_spec))):
        raise ValueError(f"{misfit}; it needs two finite bounds in each dimension")
    return pinned


def _check_legal(legal: Any, spec: Any) -> None:
    is_array = isinstance(legal, jax.Array | np.ndarray)
    if legal is None or (is_array and isinstance(spec, Discrete | MultiBinary)):
        return
    if isinstance(spec, MultiDiscrete) and not is_array and len(legal) == len(spec.size):
        legal, spec = tuple(legal), tuple(map(Discrete, spec.size))
    elif is_array or type(spec) in _DEFAULT_HEADS:
        raise TypeError(
            f"policy.params: legal does not fit the actions {spec}; Discrete and MultiBinary take "
            "an array, MultiDiscrete a tuple of arrays, one for each choice, and Box takes None"
        )
    jax.tree.map(_check_legal, legal, spec, is_leaf=lambda x: x is not legal)
