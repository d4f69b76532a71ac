"""A run's programs: traced and checked first, and only then compiled."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import envs, random
from policysample._core.dtypes import strongly_typed
from policysample._core.types import PyTree
from policysample.agents import rollout
from policysample.agents._runs._errors import RunError
from policysample.agents._runs._experiment import Experiment, Inputs

Row = dict[str, np.ndarray]
# On a GPU, atomic additions make two runs of a program differ, and autotuning two compilations.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
_TAKE_STREAMS = envs.CartPole | envs.Pendulum | envs.Gymnax | envs.Pgx | envs.Brax


def initial_carry(experiment: Experiment, batch_size: int) -> PyTree:
    """The agent's memory at the start of episodes, or None if it has none."""
    make = getattr(experiment.agent, "initial_carry", None)
    return make and make(batch_size, experiment.config)


def act(
    experiment: Experiment, key: Any, params: PyTree, obs: PyTree, legal: PyTree, carry: PyTree
) -> tuple[PyTree, PyTree]:
    """The actions and the next carry, of any agent."""
    arguments = (key, params, obs, legal, experiment.env, experiment.config)
    if carry is None:
        return experiment.agent.act(*arguments), None
    return experiment.agent.act(*arguments, carry=carry)  # type: ignore[call-arg]


def evaluation(experiment: Experiment, episodes: int, *, samples: bool) -> Callable[..., PyTree]:
    """`(inputs, params) -> returns` of greedy and any sampled episodes, `[kinds, episodes]`."""

    def returns(member: Experiment, stream: random.Key, params: PyTree) -> jax.Array:
        # A run of an older format goes on playing the episodes that it was first tested on.
        is_old = experiment.stored["eval_seed"] is None and isinstance(member.env, _TAKE_STREAMS)
        key = stream if is_old else random.jax_key(stream)

        def choose(is_sampled: bool, timestep: envs.Timestep, memory: PyTree) -> PyTree:
            time, carry = memory
            # The environments fold in the times from 0 up.
            own_key = random.jax_key(random.fold_in(key, ~time)) if is_sampled else None
            action, carry = act(member, own_key, params, timestep.obs, timestep.legal, carry)
            return action, (time + 1, carry)

        first = (jnp.int32(0), initial_carry(member, episodes))
        play = functools.partial(rollout.evaluate, key, member.env, episodes=episodes, carry=first)
        kinds = (False, True)[: 1 + samples]
        return jnp.stack([play(functools.partial(choose, kind)) for kind in kinds])

    return experiment.mapped(returns)


def evaluation_row(returns: np.ndarray, diverged: Sequence[dict[str, Any]]) -> Row:
    """Each member's mean and standard error, from `[..., greedy and sampled, episodes]`."""
    returns, count = returns.astype(float), returns.shape[-1]
    for member in diverged:
        returns[member["index"]] = np.nan
    errors = returns.std(-1) / np.sqrt(count - 1 or np.nan)
    return {
        f"{prefix}_{name}": x[..., i]
        for i, prefix in enumerate(("eval", "sampled")[: returns.shape[-2]])
        for name, x in (("return", returns.mean(-1)), ("stderr", errors))
    }


def start(experiment: Experiment, **placement: Any) -> Callable[..., PyTree]:
    """`(inputs, params) -> state`, with the agent's own first parameters if `params` is None."""

    def state(member: Experiment, stream: random.Key, params: PyTree) -> PyTree:
        found = member.agent.init(random.jax_key(stream), member.env, member.config, **placement)
        if not hasattr(found, "params") or any(x is found for x in jax.tree.leaves(found)):
            raise RunError(
                "an agent's init must return a pytree with an attribute params, such as a "
                f"NamedTuple, got {type(found).__name__}"
            )
        found = found if params is None else _with_params(found, params)
        return jax.tree.map(strongly_typed, found)

    return experiment.mapped(state)


def of_one_member(experiment: Experiment, like: PyTree) -> PyTree:
    """Shapes without the axis over the members."""
    axes = len(experiment.shape)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), like)


class Programs:
    """`init`, `step` and the evaluation. Making this traces them, and raises for any bad input.

    It then knows the `like_state`, and the metrics' `kind` of container and their `names`.
    """

    def __init__(self, experiment: Experiment, devices: int, deterministic: bool) -> None:
        self.experiment, self.inputs = experiment, experiment.inputs()
        self._placement = _placement(experiment, devices)
        options = _DETERMINISTIC if deterministic else {}
        self._jit = functools.partial(jax.jit, compiler_options=options)
        self._init = self._jit(start(experiment, **self._placement))
        self.like_state = self._init.eval_shape(self.inputs, None)
        self._step = self._jit(self._checked_step)
        self._step.eval_shape(self.inputs, self.like_state, np.uint32(0))
        episodes, every = (experiment.stored[name] for name in ("eval_episodes", "eval_every"))
        self._eval_inputs = experiment.inputs(1, experiment.stored["eval_seed"])
        self._evaluate = self._jit(evaluation(experiment, episodes, samples=bool(every)))
        self._evaluate.eval_shape(self._eval_inputs, self.like_state.params)

    def compile(self, params: PyTree, *, starts: bool = True) -> PyTree:
        """Compile the programs side by side, and return the first state, or else only its types.

        `params` are another run's, or None.
        """
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.like_state)
        step = self._step
        if self._placement:
            # Fixed shardings make one program serve every update, here and in a resumed process.
            state = self._init(self.inputs, params)
            shardings = jax.tree.map(lambda x: x.sharding, state)
            step = self._jit(self._checked_step, out_shardings=(shardings, None))
        calls: list[Any] = [
            (step, self.inputs, state, np.uint32(0)),
            (self._evaluate, self._eval_inputs, state.params),
        ]
        calls += [(self._init, self.inputs, params)] * (starts and not self._placement)
        with ThreadPoolExecutor(len(calls)) as threads:
            jobs = [threads.submit(f.lower(*args).compile) for f, *args in calls]
        self._compiled_step, self._compiled_evaluate, *init = (job.result() for job in jobs)
        state = jax.block_until_ready(init[0](self.inputs, params)) if init else state
        self.inputs = jax.device_put(self.inputs)
        return state

    def step(self, state: PyTree, done: int) -> tuple[PyTree, Row, dict[int, str]]:
        """The next state, its metrics, and for each member that is not finite the likely cause."""
        state, report = self._compiled_step(self.inputs, state, np.uint32(done % 2**32))
        values, is_sound = jax.device_get(report)
        row = dict(zip(self.names, values, strict=True))
        steps = self.experiment.config.steps_after(done + 1)
        row["steps"] = np.full(self.experiment.shape, steps)[()]
        flags = is_sound.reshape(-1, len(self._causes))
        return state, row, {i: self._causes[x.argmin()] for i, x in enumerate(flags) if not x.all()}

    def evaluate(self, params: PyTree) -> np.ndarray:
        """The returns of `evaluation`."""
        return jax.device_get(self._compiled_evaluate(self._eval_inputs, params))

    def _checked_step(self, inputs: Inputs, state: PyTree, update: jax.Array) -> PyTree:
        def step(member: Experiment, stream: random.Key, state: PyTree) -> PyTree:
            key = random.fold_in(random.jax_key(stream), update)
            found = member.agent.step(key, state, member.env, member.config, **self._placement)
            if type(found) is not tuple or len(found) != 2:
                raise RunError("an agent's step must return (state, metrics)")
            after = jax.tree.map(strongly_typed, found[0])
            _require_like(state, after)
            metrics = _as_scalars(found[1])
            is_sound = _is_sound(after, metrics)
            self.kind, self.names, self._causes = type(found[1]), [*metrics], [*is_sound]
            return after, ([*metrics.values()], jnp.stack([*is_sound.values()]))

        return self.experiment.mapped(step)(inputs, state)


@jax.jit
def where_members(chosen: np.ndarray, tree: PyTree, others: PyTree) -> PyTree:
    """`tree` for the chosen members, and `others` for the rest."""

    def choose(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(chosen, range(chosen.ndim, x.ndim)), x, y)

    return jax.tree.map(choose, tree, others)


def _with_params(state: PyTree, params: PyTree) -> PyTree:
    """A target network that is the very object of the parameters, or of a field, follows them."""

    def with_fields(tree: PyTree) -> list[PyTree]:
        return [tree, *jax.tree.leaves(tree, is_leaf=lambda x: x is not tree)]

    if sum(x is state.params for x in jax.tree.leaves(state)) > 1:
        raise RunError("`init_from` cannot tell which copies of a bare array follow; use a dict")
    pairs = zip(with_fields(state.params), with_fields(params), strict=True)
    new = {id(x): y for x, y in pairs if not isinstance(x, jax.Array | np.ndarray | float | int)}

    def replaced(path: tuple[object, ...], x: PyTree) -> PyTree:
        is_params = jax.tree_util.keystr(path, simple=True) == "params"
        return params if is_params else new.get(id(x), x)

    return jax.tree.map_with_path(replaced, state, is_leaf=lambda x: id(x) in new)


def _require_like(state: PyTree, after: PyTree) -> None:
    def types(tree: PyTree) -> set[str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {f"state{jax.tree_util.keystr(path)} as {x.dtype}{[*x.shape]}" for path, x in leaves}

    before, now = types(state), types(after)
    if before != now or len({*map(jax.tree.structure, (state, after))}) > 1:
        lost, new = min(before - now or ["the same nodes"]), min(now - before or ["others"])
        raise RunError(f"an agent's step must return init's kind of state, with {lost}, not {new}")


def _as_scalars(metrics: PyTree) -> dict[str, jax.Array]:
    """In the order of the CSV's columns, with a place for `steps`."""
    if not (isinstance(metrics, dict) or hasattr(metrics, "_fields")):
        raise RunError(f"metrics must be a dict or a named tuple, got {type(metrics).__name__}")
    named = metrics if isinstance(metrics, dict) else metrics._asdict()
    scalars = {} if "steps" in named else {"steps": jnp.int32(0)}
    for name, x in named.items():
        # A spreadsheet would take some other names for formulas.
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w./ -]*", name)) or name == "seed":
            raise RunError(f"a metric's name must be a word other than seed, got {name!r}")
        if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float) or np.ndim(x):
            raise RunError(f"the metric {name} must be a scalar, got {jax.tree.map(np.shape, x)}")
        x = jnp.asarray(x)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        scalars[name] = x.astype(jnp.promote_types(x.dtype, jnp.float32) if is_float else int)
    return scalars


def _is_sound(state: PyTree, metrics: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Whether each part of an update is finite, with the likeliest cause of a fault first."""

    def all_are(test: Callable[[jax.Array], jax.Array], tree: PyTree) -> jax.Array:
        floats = (x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact))
        return jnp.array([test(x).all() for x in floats], bool).all()

    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, envs.Timestep))
    timesteps = [x for x in nodes if isinstance(x, envs.Timestep)]
    obs, info = [x.obs for x in timesteps], [name for x in timesteps for name in x.info or ()]
    # Other metrics, such as a return or an info before any episode has ended, may well be NaN.
    names = [name for name in metrics if "loss" in name and name not in info]
    losses = {name: all_are(jnp.isfinite, metrics[name]) for name in names}
    # An update's last gradient step comes after its last loss was computed.
    params = all_are(jnp.isfinite, state.params)
    return {"an observation": all_are(lambda x: x == x, obs), **losses, "a parameter": params}


def _placement(experiment: Experiment, devices: int) -> dict[str, jax.sharding.Mesh]:
    """The `mesh` argument, if there is to be one."""
    if devices == 1:
        return {}
    if isinstance(experiment.env, envs.Gymnasium):
        raise RunError("`devices` must be 1 for gymnasium's environments, which run on the host")
    functions = (experiment.agent.init, experiment.agent.step)
    if not all("mesh" in inspect.signature(f).parameters for f in functions):
        raise RunError("`devices` is for an agent whose init and step take mesh=, such as ppo")
    if devices > jax.device_count():
        raise RunError(
            f"`devices` is {devices}, but JAX has {jax.device_count()}; "
            f"on a CPU, set JAX_NUM_CPU_DEVICES={devices}"
        )
    return {"mesh": jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("envs",))}
