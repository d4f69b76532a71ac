"""Open a stored run: to act with it on observations as users have them, to test it or watch it."""

import dataclasses
import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import envs, random
from policysample._core.errors import names_errors, type_error, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.types import PyTree
from policysample._kernels.host import own_errors
from policysample.agents import base, checkpoint, rollout
from policysample.agents._runs import _experiment, _folder, _probes, _programs, _reports, _sizes
from policysample.agents._runs._errors import RunError, bad_input, suite_errors
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._settings import MAX_ENVS, NETWORK_FIELDS, stable_repr, whole_number
from policysample.envs import Gymnasium
from policysample.heads import Head


class TrainedPolicy:
    """A trained actor, with its observation statistics frozen. Only `load` makes one.

    Attributes:
        env: the environment.
        config: the run's `Config`.
        params: the agent's parameters.
        policy: the result of the agent's `make_policy`, if it has one, as PPO and SAC do.
        actor: `params.actor`, of such an agent.
    """

    def __init__(self, *run: Any, **by_hand: object) -> None:
        if by_hand or [*map(type, run[:1])] != [Experiment]:
            raise TypeError(
                "TrainedPolicy: only ps.agents.load makes one; with a Policy and its actor, "
                "write policy.act(key, actor, obs, legal) for a batch of observations"
            )
        self._experiment, self.params = run
        self.env, self.config = self._experiment.env, self._experiment.config
        make_policy = getattr(self._experiment.agent, "make_policy", None)
        if make_policy and hasattr(self.params, "actor"):
            self.policy, self.actor = make_policy(self.env, self.config), self.params.actor
        self._timestep = self._experiment.policy_inputs(self.env)
        self._host = self.env if isinstance(self.env, Gymnasium) else None
        if self._host:
            obs = self._experiment.select(self._host.gymnasium_obs)
            self._timestep = self._timestep._replace(obs=obs)
        self._recurrent = jax.eval_shape(lambda: self.initial_carry(1)) is not None
        self._choose = jax.jit(self._on_batch, static_argnums=0)

    def __repr__(self) -> str:
        agent = self._experiment.settings.agent
        count = sum(map(np.size, jax.tree.leaves(self.params)))
        return f"TrainedPolicy({agent} on {stable_repr(self.env)}, {count} parameters)"

    @property
    def recurrent(self) -> bool:
        """Whether `act` takes and returns a carry."""
        return self._recurrent

    def initial_carry(self, batch_size: int) -> PyTree:
        """Return the memory with which `batch_size` episodes start, or None if there is none."""
        return self._experiment.initial_carry(batch_size)

    @names_errors
    def act(
        self,
        obs: PyTree,
        *,
        legal: PyTree = None,
        key: random.Key | None = None,
        carry: PyTree = None,
    ) -> PyTree:
        """Choose an action for one observation, or for each of a batch.

        If the environment is a `ps.envs.Gymnasium`, all are as gymnasium itself has them, from one
        environment or from a vector environment.

        Args:
            obs: an observation as the environment gives it, or a batch of them, `[B, ...]`. Of
                several agents it is one's, and it needs no keys but the config's `obs_keys`.
            legal: the mask of legal actions as in `Timestep.legal`, batched if `obs` is. It is
                required if the environment has masks.
            key: a JAX key or a `Stream` to sample with. None takes the most likely action.
            carry: for a recurrent policy, what the previous call returned. None starts an episode,
                as do the rows of `initial_carry(B)`.

        Returns:
            The action, or `(action, carry)` from a recurrent policy. Outside `jit`, actions are
            NumPy arrays, which gymnasium's environments take.

        Raises:
            ValueError: if `obs` has another structure or shape than the environment's, lies outside
                its dtype or its discrete space, or `legal` or `carry` does not go with it.
            TypeError: if it holds floats where the environment's holds integers.
        """
        if carry is not None and not self.recurrent:
            raise type_error("the network is not recurrent, so it takes no carry")
        obs = self._experiment.select(obs)
        obs, legal = self._host.read(obs, legal) if self._host else (obs, legal)
        obs, is_batch = self._read(obs)
        # A list is one mask. A `MultiDiscrete`'s several masks come in a tuple.
        legal = jax.tree.map(_array, legal, is_leaf=lambda x: isinstance(x, list))
        if len(jax.tree.leaves(legal)) < len(jax.tree.leaves(self._timestep.legal)):
            raise value_error("this environment has illegal actions, so pass its mask as legal=")
        action, carry = self._choose(is_batch, self.params, obs, legal, key, carry)
        action = jax.device_get(action)
        action = self._host.to_gymnasium(action) if self._host else action
        return (action, carry) if self.recurrent else action

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the greedy policy as one file, for any batch size, that runs without this library.

        The file's inputs are `obs`, then `legal` and `carry` if `act` takes them, each with a batch
        axis. Its outputs are `action`, then any `next_carry`. It is run once against `act` before
        it is written.

        Args:
            path: a name that ends in `.jax`, for `jax.export.deserialize` on a CPU or with CUDA, or
                in `.onnx`, which needs the `onnx` extra. A file of that name is replaced.

        Raises:
            RunError: if the name has another ending, or `act` does something that the format
                cannot hold. Nothing is written then.
        """
        # It imports jax.extend, which would add a tenth of a second to every command.
        from policysample.agents._runs import _export

        _export.write(_folder.expanded(path), self.act, self._examples(rows=16))

    def _examples(self, rows: int) -> dict[str, PyTree]:
        """Made-up arguments of `act`, without those that it does not take."""
        like = self._timestep.obs, self._timestep.legal
        batched = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), like)
        obs, legal = jax.device_get(_probes.noise(batched, rows))
        obs = self._host._inside(obs) if self._host else obs
        legal = jax.tree.map(lambda x: (x != 0) | ~x.any(-1, keepdims=True), legal)
        carry = self.act(obs, legal=legal)[1] if self.recurrent else None
        arguments = {"obs": obs, "legal": legal, "carry": carry}
        return {name: x for name, x in arguments.items() if jax.tree.leaves(x)}

    def _read(self, obs: PyTree) -> tuple[PyTree, bool]:
        """`obs` as arrays, and whether it is a batch."""
        structure: Any
        expected, structure = jax.tree.flatten(self._timestep.obs)
        shapes = jax.tree.map(lambda x: list(x.shape), self._timestep.obs)
        problem = f"obs must have the shape {shapes}, or be a batch of those"
        try:
            parts = [_array(x) for x in structure.flatten_up_to(obs)]
        except (TypeError, ValueError) as error:
            raise value_error(f"{problem}; {error}") from None
        batch = parts[0].shape[: parts[0].ndim - expected[0].ndim][:1]
        if any(x.shape != (*batch, *like.shape) for x, like in zip(parts, expected, strict=True)):
            actual = structure.unflatten([list(x.shape) for x in parts])
            raise value_error(f"{problem}, got {actual}")
        for x, like in zip(parts, expected, strict=True):
            if x.dtype == like.dtype or jnp.issubdtype(like.dtype, jnp.inexact):
                continue
            if jnp.issubdtype(x.dtype, jnp.inexact):  # Pixels in [0, 1] would become zeros.
                raise type_error(f"obs must hold {like.dtype} as in training, got {x.dtype}")
            is_traced = isinstance(x, jax.core.Tracer)
            if not is_traced and (np.asarray(x, like.dtype) != np.asarray(x)).any():
                raise value_error(f"obs must fit in {like.dtype} as in training, got {x!r}")
        return structure.unflatten(parts), bool(batch)

    def _on_batch(
        self, is_batch: bool, params: PyTree, obs: PyTree, legal: PyTree, key: Any, carry: PyTree
    ) -> tuple[PyTree, PyTree]:
        obs = jax.tree.map(lambda x, like: x.astype(like.dtype), obs, self._timestep.obs)
        if self._host:
            obs, outside = self._host.from_gymnasium(obs), self._host._outside(obs)
        if not is_batch:
            obs, legal, carry = jax.tree.map(lambda x: x[None], (obs, legal, carry))
        first = self.initial_carry(rows := len(jax.tree.leaves(obs)[0]))
        carry = first if carry is None else carry
        # A mask or a carry with more rows would broadcast, and turn one action into many.
        if any(x.shape[:-1] not in ((), (1,), (rows,)) for x in jax.tree.leaves(legal)):
            raise value_error("legal must hold one mask [size] for each observation")
        if jax.tree.map(np.shape, carry) != jax.tree.map(np.shape, first):
            raise value_error("carry must come from a call with as many observations")
        # gymnasium's masks are int8.
        legal = jax.tree.map(lambda x: jnp.broadcast_to(x != 0, (rows, x.shape[-1])), legal)
        key = random.jax_key(key) if isinstance(key, random.Stream) else key
        with user_code():
            chosen = self._experiment.act(key, params, obs, legal, carry)
        if self._host:
            chosen = _marked(chosen[0], outside), chosen[1]
        return chosen if is_batch else jax.tree.map(lambda x: x[0], chosen)


def _array(x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray):
        return x
    # NumPy keeps the integers that JAX would wrap.
    is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    if is_traced or (array := np.asarray(x)).dtype.kind not in "biuf":
        return jnp.asarray(x)
    return array


def _marked(action: PyTree, rows: jax.Array) -> PyTree:
    """The actions `[B, ...]`, with NaN or -1 in these rows."""

    def marked(x: jax.Array) -> jax.Array:
        mark = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else -1
        return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), mark, x)

    return jax.tree.map(marked, action)


def load(
    folder: str | os.PathLike[str],
    *,
    best: bool = False,
    seed_index: int = 0,
    sweep_index: int = 0,
    agent: base.Agent | str | None = None,
    env: envs.Env | str | None = None,
    network: object = None,
    head: Head | str | None = None,
    **own: object,
) -> TrainedPolicy:
    """Return the policy in a run's last checkpoint. It needs the `train` extra.

    `folder` is the run's folder, or its checkpoint. `best` takes the best of the evaluations during
    training, in place of the last. `seed_index` and `sweep_index` choose among the run's seeds and
    the rows of its sweep's results, counting from 0.

    A file never decides what code is imported. So pass the run's own `agent`, `env`, `network` or
    `head` again, as an object or as `"module:name"`, and in `own` any other code in its `Config`
    that `act` needs. `env` may also be another that fits.

    Raises:
        RunError: if that code is missing or does something else, or an index is out of range.
        checkpoint.CheckpointError: if the file is damaged, or does not fit the code.
    """
    own |= {"agent": agent, "env": env, "network": network, "head": head}
    experiment, _, params = _open(folder, best=best, evaluates=False, **own)
    return TrainedPolicy(*_member(experiment, params, seed_index, sweep_index))


@own_errors()
def evaluate(
    folder: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    **own: Any,
) -> dict[str, Any]:
    """Return the results of greedy episodes from a run's checkpoint, as `policysample eval` does.

    The result has the run's settings and results under the names in `summary.json`, such as
    `eval_return`. Nothing is written. `folder` and `own`, which holds `best` and the run's own
    code, are as in `load`. `own` may also hold `eval_env`, on which the episodes are played in
    place of the run's, or of an `env` that replaces a named one.

    `episodes` is their number for each seed and swept value, at most 65536, and `seed` decides
    them. With neither, it repeats the evaluation at the end of training. `progress` prints a line
    now and then while they take long.
    """
    experiment, saved, params = _open(folder, evaluates=True, **own)
    settings = experiment.settings
    with bad_input(), suite_errors(settings.env):
        episodes = settings.eval_episodes if episodes is None else episodes
        if (episodes := whole_number("episodes", episodes, 1)) > MAX_ENVS:
            raise RunError(f"episodes must be at most {MAX_ENVS}, got {episodes}")
        episodes = rollout.round_up(experiment.eval_env, episodes)
        inputs = experiment.inputs(1, _seed(seed, settings.eval_seed))
        program = jax.jit(_programs.evaluation(experiment, episodes, samples=False))
        play = functools.partial(program.lower(inputs, params).compile(), inputs, params)
        with _sizes.naming_the_sizes(lambda: f"lower `episodes` ({episodes})"):
            played = _programs.wait_for_episodes(play, experiment.eval_env, episodes, progress)
    diverged = [] if own.get("best") else saved.diverged
    return _reports.summarize(experiment, saved.updates, played, diverged)


@own_errors()
def watch(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    seed: int | None = None,
    seed_index: int = 0,
    sweep_index: int = 0,
    **own: Any,
) -> float:
    """Return the sum of the rewards in one greedy episode of a run, and save that to watch.

    This is `policysample eval --watch`. It writes at most 1000 steps to `path`, as
    `ps.envs.save_episode` does. `seed` decides the episode, and None takes the run's. `folder`,
    `seed_index`, `sweep_index` and `own`, with `best` and the run's own code, are as in `load`.
    """
    experiment, _, params = _open(folder, **own)
    member, params = _member(experiment, params, seed_index, sweep_index)
    # Several agents' timestep is a batch already.
    rows = jax.eval_shape(member.env.reset, jax.random.key(0))[1].reward.shape
    carry = member.initial_carry(math.prod(rows))

    @jax.jit
    def choose(params: PyTree, timestep: PyTree, carry: PyTree) -> PyTree:
        timestep = timestep if rows else jax.tree.map(lambda x: x[None], timestep)
        action, carry = member.act(None, params, timestep.obs, timestep.legal, carry)
        return action if rows else jax.tree.map(lambda x: x[0], action), carry

    def act(timestep: envs.Timestep) -> PyTree:
        nonlocal carry
        action, carry = choose(params, timestep, carry)
        return action

    with bad_input(), suite_errors(experiment.settings.env):
        key = random.jax_key(random.stream(_seed(seed, experiment.settings.seed), 1))
        return envs.save_episode(key, experiment.env, act, _folder.expanded(path))


def _open(
    folder: str | os.PathLike[str], *, best: bool = False, evaluates: bool = False, **own: object
) -> tuple[Experiment, _folder.Saved, PyTree]:
    """The run, what its checkpoint says of it, and its parameters."""
    import_extra("safetensors", "train")
    saved = _folder.describe(path := _folder.path_of(folder))
    request, runs_own = {name: x for name, x in own.items() if x is not None}, saved.settings.own
    accepted = {"agent", "env", "eval_env", "network", "head", *runs_own}
    if unknown := sorted(request.keys() - accepted):
        raise RunError(f"unexpected argument {unknown[0]!r}; a run takes only its own code again")
    if best and not checkpoint.arrays(path, "evaluations/"):
        raise RunError("`best` needs evaluations during training, which `eval_every` asks for")
    # The run's `eval_env` is not needed to act, nor if the caller gives another environment.
    keeps_eval_env = evaluates and ("env" not in request or "env" in runs_own)
    settings = saved.settings
    settings = settings if keeps_eval_env else dataclasses.replace(settings, eval_env=None)
    experiment = _experiment.plan(request, settings, only_to_act=True)
    absent = {*experiment.config.training_fields} - {*request}
    unchecked = {"env", "eval_env", *absent}
    probes = {name: x for name, x in saved.probes.items() if name not in unchecked}
    # The caller may choose another environment, and a probed agent may have another name.
    _experiment.require_same(saved.settings, experiment, {"env", "eval_env", *probes})
    with bad_input(), suite_errors(experiment.settings.env):
        like = jax.eval_shape(_programs.start(experiment), experiment.inputs())
        # The placeholder for an absent network has other parameters, which `act` does not read.
        has_placeholder = absent & {*runs_own} & {*NETWORK_FIELDS}
        wanted = _read_by_act(experiment, like) if has_placeholder else like.params
        params = _folder.load_params(path, experiment, like, wanted, best=best)
        _probes.require_same(probes, experiment, like, {})
    return experiment, saved, params


def _read_by_act(experiment: Experiment, like_state: PyTree) -> PyTree:
    """`like_state.params`, with None for each leaf that acting does not touch."""

    def act(params: PyTree) -> PyTree:
        return [experiment.first_action(x, params) for x in (None, jax.random.key(0))]

    jaxpr = jax.make_jaxpr(act)(experiment.one_member(like_state).params).jaxpr
    read = {id(x) for equation in jaxpr.eqns for x in equation.invars}
    leaves, structure = jax.tree.flatten(like_state.params)
    pairs = zip(leaves, jaxpr.invars, strict=True)
    return jax.tree.unflatten(structure, [x if id(name) in read else None for x, name in pairs])


def policies(experiment: Experiment, params: PyTree) -> TrainedPolicy | list[TrainedPolicy]:
    """The policy of these parameters, or with several members a list of each one's."""
    seeds, indices = experiment.settings.seeds, range(len(experiment.settings.members))
    members = [TrainedPolicy(*_member(experiment, params, i % seeds, i // seeds)) for i in indices]
    return members if experiment.settings.shape else members[0]


def _member(
    experiment: Experiment, params: PyTree, seed_index: int, sweep_index: int
) -> tuple[Experiment, PyTree]:
    """The settings and the parameters of one seed and one swept value."""
    settings = experiment.settings
    counts = {"seed_index": settings.seeds, "sweep_index": len(settings.points)}
    for (name, count), index in zip(counts.items(), (seed_index, sweep_index), strict=True):
        if index not in range(count):
            raise RunError(f"`{name}` must be from 0 to {count - 1} in this run, got {index!r}")
    row = int(sweep_index * settings.seeds + seed_index)
    params = jax.tree.map(lambda x: x[row], params) if settings.shape else params
    return experiment.with_values(**settings.points[int(sweep_index)]), params


def _seed(seed: int | None, default: Any) -> Any:
    if seed is not None and whole_number("seed", seed, 0) >= 2**64:
        raise RunError("`seed` must be below 2**64")
    return default if seed is None else int(seed)
