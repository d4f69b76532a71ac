"""From an observation to an action: a network, a head, bounds and statistics, put together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample import heads, random
from policysample._core.checks import check
from policysample._core.errors import named, type_error, value_error
from policysample._core.types import PyTree
from policysample.agents import _bounds, networks, normalization, rollout
from policysample.agents._bounds import ActionMap, with_fixed
from policysample.envs import Box, Discrete, Env, MultiBinary, MultiDiscrete, Timestep
from policysample.heads import Composite, Head, RawActions

__all__ = ["Actor", "Draw", "Policy", "for_actions"]

_DEFAULT_HEADS: dict[type, Head] = {
    Discrete: heads.categorical,
    MultiDiscrete: heads.multi_categorical,
    MultiBinary: heads.bernoulli,
    Box: heads.tanh_normal,
}


class Actor(NamedTuple):
    """All that a `Policy` needs to act, which is `params.actor`. A part that is not used is None.

    Attributes:
        network: the network's parameters.
        log_std: the learned vector of `shared_log_std`.
        bias: a learned shift of the network's outputs, which starts an action that has only one
            bound at that bound.
        obs_statistics: the `normalization.Statistics` of each leaf of an observation.
        return_statistics: those of the discounted return, by which rewards are normalized.
    """

    network: PyTree
    log_std: PyTree = None
    bias: PyTree = None
    obs_statistics: PyTree = None
    return_statistics: PyTree = None


class Draw(NamedTuple):
    """A batch of sampled actions.

    Attributes:
        action: the actions for the environment.
        raw_action: the same draws before tanh and before they were scaled to their bounds, from
            which they can be scored exactly. A discrete action is its own raw action.
        log_prob: their log-probabilities, in the environment's units.
    """

    action: PyTree
    raw_action: PyTree
    log_prob: jax.Array


class Policy(NamedTuple):
    """How an actor's outputs become a distribution over actions. Make one with `for_actions`.

    The methods share these arguments:

    - `key`: a JAX key or a `Stream`.
    - `actor`: an `Actor`, such as `state.params.actor`.
    - `obs`: the observations as the environment gives them, a pytree of `[B, ...]`.
    - `legal`: the masks of legal actions as in `Timestep.legal`, each `[B, size]`, or None.
    - `carry`: a recurrent network's memory, from `initial_carry` or from the previous step.
    - `ended`: for sequences `[T, B, ...]`, whether each step ended its episode and so its memory.

    Attributes:
        head: the distribution's head, such as `ps.categorical`.
        spec: the action space: one spec, or a dict or tuple of them.
        activation: the function between the layers of the default network.
        network: the actor's network, or None for a list of `networks.Layer`.
        shared_outputs: which of the head's inputs come from `Actor.log_std`, not from the network.
        obs_keys: the keys of a dict observation that the network reads, or None for all.
    """

    head: Head
    spec: PyTree
    activation: networks.Activation = jnp.tanh
    network: networks.Network | networks.RecurrentNetwork | None = None
    shared_outputs: tuple[int, ...] = ()
    obs_keys: tuple[str, ...] | None = None

    @property
    def keeps_to_bounds(self) -> bool:
        """Whether no action can lie beyond a finite bound."""
        return self._map.keeps_to_bounds

    @property
    def output_size(self) -> int:
        """How many outputs the actor's network needs."""
        return self.head.output_size(_bounds.size_of(self.spec)) - len(self.shared_outputs)

    @property
    def log_volume(self) -> float:
        """How much greater the entropy is in the environment's units than after `to_unit`."""
        return _bounds.log_volume(self.spec)

    @property
    def stepper(self) -> networks.Stepper:
        """The actor's network."""
        default = networks.Mlp(activation=self.activation)
        return networks.Stepper(default if self.network is None else self.network, "network")

    def init(
        self,
        key: random.Key,
        obs: PyTree,
        *,
        hidden_sizes: tuple[int, ...] = (64, 64),
        normalize_obs: bool = True,
        normalize_rewards: bool = True,
        integers: bool = False,
    ) -> Actor:
        """Return a new `Actor`, which has nearly the same distribution in every state.

        `hidden_sizes` are the default network's. `normalize_obs` and `normalize_rewards` give it
        those statistics. They cover integers if its network is built in, or with `integers`, which
        is for a built-in critic.
        """
        built_in = self.stepper.built_in
        integers = integers or built_in
        statistics = normalization.init(obs, integers=integers) if normalize_obs else None
        default = networks.Stepper(networks.Mlp(hidden_sizes))
        network = default if self.network is None else self.stepper
        inputs = normalization.standardize(statistics, obs, integers=built_in, keys=self.obs_keys)
        params = network.init(key, inputs, self.output_size, output_scale=0.01)
        bias = self._origin()
        if self.network is None:
            params[-1] = params[-1]._replace(bias=params[-1].bias + bias)
        return Actor(
            params,
            jnp.zeros(len(self.shared_outputs), jnp.float32) if self.shared_outputs else None,
            jnp.asarray(bias) if self.network is not None and bias.any() else None,
            statistics,
            normalization.init(jnp.zeros(1)) if normalize_rewards else None,
        )

    def initial_carry(self, batch_size: int) -> PyTree:
        """Return the memory with which `batch_size` episodes start, or None if there is none."""
        return self.stepper.initial_carry(batch_size)

    def step(
        self, actor: Actor, obs: PyTree, legal: PyTree, carry: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Return the head's parameters, with illegal actions masked out, and the next carry."""
        inputs = self._inputs(actor, obs, carry)
        outputs, carry = self.stepper.apply(actor.network, inputs, carry)
        return self._from_outputs(actor, outputs, legal), carry

    def unroll(
        self, actor: Actor, obs: PyTree, legal: PyTree, carry: PyTree, ended: jax.Array
    ) -> PyTree:
        """Return the head's parameters along sequences, as `step` would one step at a time."""
        inputs = self._inputs(actor, obs, carry)
        outputs = self.stepper.unroll(actor.network, inputs, carry, ended)
        return self._from_outputs(actor, outputs, legal)

    def params(self, actor: Actor, obs: PyTree, legal: PyTree) -> PyTree:
        """Return the head's parameters, as `step` does, from a network with no carry."""
        return self.step(actor, obs, legal, None)[0]

    def greedy(self, actor: Actor, timestep: Timestep) -> PyTree:
        """Return the most likely legal actions at a batched `timestep`, if there is no carry."""
        return self.head.mode(self.params(actor, timestep.obs, timestep.legal))

    def act(
        self, key: random.Key | None, actor: Actor, obs: PyTree, legal: PyTree, carry: PyTree = None
    ) -> PyTree:
        """Return actions as `Agent.act` does, and with them a recurrent network's next carry."""
        params, carry = self.step(actor, obs, legal, carry)
        action = self.head.mode(params) if key is None else self.head.sample(key, params)
        return (action, carry) if self.stepper.recurrent else action

    def sample(
        self, key: random.Key, actor: Actor, obs: PyTree, legal: PyTree, carry: PyTree = None
    ) -> tuple[Draw, PyTree]:
        """Return a `Draw` to learn from, and the next carry."""
        inner, action_map = self._inner()
        (params, carry), raw = inner.step(actor, obs, legal, carry), _raw(inner.head)
        raw_action = raw.sample(key, params)
        action = action_map.to_env(raw.to_action(params, raw_action))
        # `score` calls `log_prob` too, so that the ratio of the two starts at exactly 1.
        log_prob = raw.log_prob(params, raw_action) - action_map.log_scale
        return Draw(action, raw_action, log_prob), carry

    def score(
        self,
        actor: Actor,
        obs: PyTree,
        legal: PyTree,
        action: PyTree,
        raw_action: PyTree,
        *,
        carry: PyTree = None,
        ended: jax.Array | None = None,
        key: random.Key | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Return the log-probabilities of a `Draw`'s `action` and `raw_action`, and the entropies.

        Both are in the environment's units. An action that its raw action does not give is marked
        NaN, and None is not compared. Only an entropy with no closed form needs a key.
        """
        inner, action_map = self._inner()
        raw = _raw(inner.head)
        if ended is None:
            params = inner.params(actor, obs, legal)
        else:
            params = inner.unroll(actor, obs, legal, carry, ended)
        log_prob = raw.log_prob(params, raw_action) - action_map.log_scale
        with named("policy.score"):
            if action is not None:
                expected = action_map.to_env(
                    raw.to_action(jax.lax.stop_gradient(params), raw_action)
                )
                differs = _differs(self.spec, action, expected, log_prob.shape)
                check("action is not the one that raw_action gives", lambda: differs)
                log_prob *= jnp.where(differs, jnp.nan, 1)
            has_entropy = heads.traits_of(inner.head).has_entropy
            if key is None and not has_entropy:
                raise type_error("this head's entropy must be estimated, so pass key=")
        if key is None or has_entropy:
            entropy = inner.head.entropy(params)
        else:  # Each of two draws is the other's baseline.
            entropy = heads.estimate_entropy(inner.head, key, params, samples=2)
        return log_prob, entropy + action_map.log_scale

    def sample_unit(self, key: random.Key, actor: Actor, obs: PyTree) -> tuple[PyTree, jax.Array]:
        """Return reparameterized draws and their log-probabilities, on the scale of `to_unit`."""
        inner, _ = self._inner()
        action, log_prob = inner.head.sample_and_log_prob(key, inner.params(actor, obs, None))
        return _bounds.to_unit(inner.spec, action), log_prob + _bounds.log_volume(inner.spec)

    def to_unit(self, action: PyTree) -> PyTree:
        """Return the free dimensions of `action` with bounds at [-1, 1], or an only bound at 0."""
        return self._map.without_fixed(_bounds.to_unit(self.spec, action))

    def evaluate(self, key: random.Key, actor: Actor, env: Env, episodes: int) -> jax.Array:
        """Return the undiscounted returns of `episodes` new greedy episodes of `env`."""

        def act(timestep: Timestep, *carry: PyTree) -> PyTree:
            return self.act(None, actor, timestep.obs, timestep.legal, *carry)

        carry = self.initial_carry(episodes := rollout.round_up(env, episodes))
        return rollout.evaluate(key, env, act, episodes=episodes, carry=carry)

    @property
    def _map(self) -> ActionMap:
        return ActionMap(self.head, self.spec)

    def _inner(self) -> tuple["Policy", ActionMap]:
        """The policy that is trained, which takes the same actor, and the map from its actions."""
        action_map = self._map
        return self._replace(head=action_map.head, spec=action_map.spec), action_map

    def _origin(self) -> np.ndarray:
        """The network's outputs for the policy to start from."""
        head, spec = self._inner()[0][:2]
        if (initial_output := heads.traits_of(head).initial_output) is None:
            return np.zeros(self.output_size, np.float32)
        origin = initial_output(_bounds.size_of(spec), **_bounds.keywords(head, spec))
        return np.delete(np.asarray(origin, np.float32), list(self.shared_outputs))

    def _inputs(self, actor: Actor, obs: PyTree, carry: PyTree) -> PyTree:
        with named("policy.params"):
            if not isinstance(actor, Actor):
                raise type_error("actor must be an Actor; write policy.Actor(parameters)")
            if carry is None and self.stepper.recurrent:
                raise type_error("a recurrent network needs a carry; use Policy.step")
        return normalization.standardize(
            actor.obs_statistics, obs, integers=self.stepper.built_in, keys=self.obs_keys
        )

    def _from_outputs(self, actor: Actor, flat: jax.Array, legal: PyTree) -> PyTree:
        if actor.bias is not None:
            flat += jnp.broadcast_to(actor.bias, flat.shape)
        if shared := self.shared_outputs:
            log_std = jnp.broadcast_to(actor.log_std, (*flat.shape[:-1], len(shared)))
            flat = jnp.concatenate([flat, log_std], -1)
            places = [*(i for i in range(flat.shape[-1]) if i not in shared), *shared]
            flat = flat if places == sorted(places) else flat[..., np.argsort(places)]
        params = _bounds.from_output(self.head, flat, self.spec)
        if not jax.tree.leaves(legal):
            return params
        with named("policy.params"):
            _check_legal(legal, self.spec)
            if (mask := heads.traits_of(self.head).mask) is None:
                raise type_error(
                    f"legal is given, but the head {self.head!r} declares no mask; "
                    "give it traits=ps.heads.Traits(mask=...)"
                )
        return mask(params, legal)


def for_actions(
    spec: PyTree,
    head: Head | None = None,
    *,
    activation: networks.Activation = jnp.tanh,
    network: networks.Network | networks.RecurrentNetwork | None = None,
    shared_log_std: bool = False,
    obs_keys: tuple[str, ...] | None = None,
) -> Policy:
    """Return the `Policy` for the action space `spec`, with `head` or with None the default one.

    That is `categorical` for `Discrete`, `multi_categorical` for `MultiDiscrete`, `bernoulli` for
    `MultiBinary` and `tanh_normal` for `Box`. A `Box` with no finite bound gets `normal`, and one
    with only some gets `truncated_normal`. Nested specs get a `Composite`.

    A head is given a `Box`'s bounds if its `ps.heads.Traits` say that it takes them. A bound near
    the largest float32 is infinite. A dimension with `low == high` is constant, and such a head
    covers only the others.

    `activation`, `network` and `obs_keys` become the `Policy`'s. With `shared_log_std`, the head's
    `log_std` comes from `Actor.log_std`.

    Raises:
        ValueError: if the head does not fit the action space, or a `Box` is empty. An error that
            the head raised is its cause.

    Examples:
        >>> ps.agents.policy.for_actions(ps.envs.Box(3, -1.0, 1.0)).output_size
        6
    """
    with named("policy.for_actions"):
        if not all(type(part) in _DEFAULT_HEADS for part in jax.tree.leaves(spec)):
            names = ", ".join(kind.__name__ for kind in _DEFAULT_HEADS)
            raise type_error(f"spec must be made of {names}, got {spec!r}")
        defaults = jax.tree.map(_default_head, spec)
        default = with_fixed(defaults if isinstance(defaults, Head) else Composite(defaults), spec)
        head = default if head is None else _checked(head, spec, default)
        shared = _log_std_outputs(head, spec) if shared_log_std else ()
    return Policy(head, spec, activation, network, shared, obs_keys)


def _default_head(spec: object) -> Head:
    finite = np.isfinite(np.stack(spec.bounds())) if isinstance(spec, Box) else np.True_
    if finite.all():
        return _DEFAULT_HEADS[type(spec)]
    return heads.truncated_normal if finite.any() else heads.normal


def _raw(head: Head) -> RawActions:
    return heads.traits_of(head).raw or RawActions(head.sample, lambda _, x: x, head.log_prob)


def _checked(head: Head, spec: PyTree, default: Head) -> Head:
    """`head` on `spec`, if its actions are like the default head's and it has its bounds."""

    def actions(head: Head) -> PyTree:
        flat = jax.ShapeDtypeStruct((2, head.output_size(_bounds.size_of(spec))), jnp.float32)
        actual = jax.eval_shape(lambda x: head.mode(_bounds.from_output(head, x, spec)), flat)
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", actual)

    heads.traits_of(head)
    misfit = f"the head {getattr(head, '__name__', head)} does not fit the actions {spec}"
    try:
        actual = actions(with_fixed(head, spec))
    except (TypeError, ValueError) as error:
        raise value_error(f"{misfit}; it raised {type(error).__name__}: {error}") from error
    if actual != (expected := actions(default)):
        raise value_error(
            f"{misfit}; it gives {actual} for two actions, where {expected} is needed"
        )
    if ActionMap(head, spec).lacks_bounds:
        raise value_error(f"{misfit}; it needs two finite bounds in each dimension")
    return with_fixed(head, spec)


def _log_std_outputs(head: Head, spec: PyTree) -> tuple[int, ...]:
    """The positions of the outputs that `from_output` turns into a field named `log_std`."""

    def total(flat: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves_with_path(_bounds.from_output(head, flat, spec))
        fields = ((jax.tree_util.keystr(path[-1:], simple=True), x) for path, x in leaves)
        return sum((x.sum() for name, x in fields if name == "log_std"), jnp.float32(0))

    with jax.ensure_compile_time_eval():
        flat = jnp.zeros((1, head.output_size(_bounds.size_of(spec))), jnp.float32)
        positions = np.flatnonzero(np.asarray(jax.grad(total)(flat)))
    if not positions.size:
        raise value_error(
            "shared_log_std needs a head whose parameters have a log_std, such as ps.normal, "
            f"got {getattr(head, '__name__', head)} for the actions {spec}"
        )
    return tuple(positions.tolist())


def _differs(spec: PyTree, action: PyTree, expected: PyTree, rows: tuple[int, ...]) -> jax.Array:
    """The rows in which two actions differ by more than rounding."""

    def part_differs(space: object, x: jax.Array, y: jax.Array) -> jax.Array:
        if jnp.shape(x) != y.shape:
            raise value_error(f"action must have shape {y.shape}, got {jnp.shape(x)}")
        slack: float | jax.Array = 0
        if isinstance(space, Box):
            radius = jnp.broadcast_to(_bounds.center_and_radius(space)[1], y.shape)
            slack = 1e-5 * radius + 1e-6 * abs(y)
        return ~(abs(y - x) <= slack).all(tuple(range(len(rows), y.ndim)))

    parts = jax.tree.map(part_differs, spec, action, jax.tree.map(jnp.asarray, expected))
    return jax.tree.reduce(jnp.logical_or, parts)


def _check_legal(legal: PyTree, spec: PyTree) -> None:
    is_array = isinstance(legal, jax.Array | np.ndarray)
    if legal is None or (is_array and isinstance(spec, Discrete | MultiBinary)):
        return
    if isinstance(spec, MultiDiscrete) and not is_array and len(legal) == len(spec.size):
        legal, spec = tuple(legal), tuple(map(Discrete, spec.size))
    elif is_array or type(spec) in _DEFAULT_HEADS:
        raise type_error(
            f"legal does not fit the actions {spec}; Discrete and MultiBinary take "
            "an array, MultiDiscrete a tuple of arrays, one for each choice, and Box takes None"
        )
    jax.tree.map(_check_legal, legal, spec, is_leaf=lambda x: x is not legal)
