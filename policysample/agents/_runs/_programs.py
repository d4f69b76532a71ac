"""A run's programs: traced and checked first, and only then compiled."""

import functools
import inspect
import itertools
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample import envs, random
from policysample._core.arrays import strongly_typed
from policysample._core.types import PyTree
from policysample.agents import _migration, rollout
from policysample.agents._runs import _sizes
from policysample.agents._runs._errors import RunError
from policysample.agents._runs._experiment import Experiment, Inputs

Row = dict[str, np.ndarray]
# On a GPU, atomic additions make two runs of a program differ, and autotuning two compilations.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}
_TAKE_STREAMS = envs.CartPole | envs.Pendulum | envs.Gymnax | envs.Pgx | envs.Brax
_SILENT_SECONDS = 3
EVALUATION_COLUMNS = ("steps", "eval_return", "eval_stderr", "sampled_return", "sampled_stderr")


def evaluation(experiment: Experiment, episodes: int, *, samples: bool) -> Callable[..., PyTree]:
    """`(inputs, params) -> Episodes`, greedy and any sampled, with arrays `[kinds, episodes]`."""
    if (env := experiment.eval_env) is not experiment.env:
        _require_same_spaces(experiment)

    def play_all(member: Experiment, stream: random.Key, params: PyTree) -> rollout.Episodes:
        # A run of an older format goes on playing the episodes that it was first tested on.
        is_old = experiment.settings.eval_seed is None and isinstance(env, _TAKE_STREAMS)
        key = stream if is_old else random.jax_key(stream)

        def choose(is_sampled: bool, timestep: envs.Timestep, memory: PyTree) -> PyTree:
            count, carry = memory
            # The environments fold in the times from 0 up.
            own_key = random.jax_key(random.fold_in(key, ~count)) if is_sampled else None
            action, carry = member.act(own_key, params, timestep.obs, timestep.legal, carry)
            return action, (count + 1, carry)

        first = (jnp.int32(0), member.initial_carry(episodes))
        play = functools.partial(rollout.play, key, env, episodes=episodes, carry=first)
        kinds = [play(functools.partial(choose, kind)) for kind in (False, True)[: 1 + samples]]
        return jax.tree.map(lambda *x: jnp.stack(x), *kinds)

    return experiment.mapped(play_all)


def _require_same_spaces(experiment: Experiment) -> None:
    def with_bounds_spelled_out(spec: object) -> object:
        return np.array(spec.bounds()).tolist() if isinstance(spec, envs.Box) else spec

    def spaces(env: envs.Env) -> tuple[PyTree, PyTree]:
        obs = experiment.policy_inputs(env).obs
        actions = jax.tree.map(with_bounds_spelled_out, env.action_spec)
        return jax.tree.map(lambda x: f"{x.dtype}{[*x.shape]}", obs), actions

    if (needed := spaces(experiment.env)) != (actual := spaces(experiment.eval_env)):
        raise RunError(
            f"`eval_env` must have the observations and actions of `env`, {needed}, got {actual}"
        )


def wait_for_episodes(
    play: Callable[[], rollout.Episodes], env: envs.Env, episodes: int, progress: bool
) -> rollout.Episodes:
    """The results of `play()` on the host. Say so while it takes long, and if it cuts episodes."""
    limit, done, started = rollout.step_limit(env, episodes), threading.Event(), time.monotonic()

    def show_progress() -> None:
        while not done.wait(max(_SILENT_SECONDS, min(time.monotonic() - started, 30))):
            text = f"{episodes} episodes of at most {limit} steps"
            print(f"evaluating {text}: {time.monotonic() - started:.0f} s", file=sys.stderr)

    if progress:
        threading.Thread(target=show_progress, daemon=True).start()
    try:
        played = jax.device_get(play())
    finally:
        done.set()
    if cut := played.cut.sum():
        print(
            f"{cut} of {played.cut.size} evaluated episodes were cut after {limit} steps, and "
            "count their rewards until then; a time limit on the environment replaces that bound",
            file=sys.stderr,
        )
    return played


def evaluation_row(
    played: rollout.Episodes, env: envs.Env, diverged: Sequence[dict[str, Any]]
) -> Row:
    """Each member's means and standard errors, from `[..., greedy and sampled, episodes]`."""
    returns, *info = (np.array(x, float) for x in (played.returns, *played.info.values()))
    for x, member in itertools.product((returns, *info), diverged):
        x[member["index"]] = np.nan
    # The agents of one episode share their luck.
    returns = returns.reshape(*returns.shape[:-1], -1, rollout.round_up(env, 1)).mean(-1)
    errors = returns.std(-1) / np.sqrt(returns.shape[-1] - 1 or np.nan)
    return {
        f"{prefix}_{name}": x[..., i]
        for i, prefix in enumerate(("eval", "sampled")[: returns.shape[-2]])
        for name, x in (("return", returns.mean(-1)), ("stderr", errors))
    } | {name: x[..., 0, :].mean(-1) for name, x in zip(played.info, info, strict=True)}


def start(experiment: Experiment, **placement: Any) -> Callable[..., PyTree]:
    """`inputs -> state`."""

    def first_state(member: Experiment, stream: random.Key) -> PyTree:
        state = member.agent.init(random.jax_key(stream), member.env, member.config, **placement)
        if not hasattr(state, "params") or any(x is state for x in jax.tree.leaves(state)):
            raise RunError(
                "an agent's init must return a pytree with an attribute params, such as a "
                f"NamedTuple, got {type(state).__name__}"
            )
        if not member.settings.integer_statistics:
            state = _migration.without_integer_statistics(state)
        return jax.tree.map(strongly_typed, state)

    return experiment.mapped(first_state)


class Programs:
    """`init`, `step` and the evaluation. Making this traces them, and raises for any bad input.

    It then knows the `like_state`, the metrics' `kind` of container and `names`, and `eval_names`.
    """

    def __init__(self, experiment: Experiment, progress: bool) -> None:
        self.experiment, self.inputs, self._progress = experiment, experiment.inputs(), progress
        self._placement, settings = _placement(experiment), experiment.settings
        options = _DETERMINISTIC if settings.deterministic else {}
        self._jit = functools.partial(jax.jit, compiler_options=options)
        self._init = self._jit(start(experiment, **self._placement))
        self.like_state = self._init.eval_shape(self.inputs)
        self._step = self._jit(self._checked_step)
        self._eval_inputs = experiment.inputs(1, settings.eval_seed)
        play = evaluation(experiment, settings.eval_episodes, samples=bool(settings.eval_every))
        self._evaluate = self._jit(play)
        traced = [
            self._init.trace(self.inputs),
            self._step.trace(self.inputs, self.like_state, np.uint32(0)),
            self._evaluate.trace(self._eval_inputs, self.like_state.params),
        ]
        info = [*traced[-1].out_info.info]
        if taken := sorted({*info} & {*EVALUATION_COLUMNS, "seed"}):
            raise RunError(f"an info may not be named {taken[0]!r}, which evaluations report")
        self.eval_names = [*EVALUATION_COLUMNS, *info]
        # A step holds the state before it and after it.
        sizes = [2 * _sizes.byte_count(self.like_state)]
        sizes += [_sizes.least_bytes(x.jaxpr) for x in traced]
        _sizes.require_memory(experiment, max(sizes) / settings.devices)

    def compile(self, *, starts: bool = True) -> PyTree:
        """Compile the programs side by side, and return the first state, or else only its types."""
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.like_state)
        step = self._step
        if self._placement:
            # Fixed shardings make one program serve every update, here and in a resumed process.
            state = self._init(self.inputs)
            shardings = jax.tree.map(lambda x: x.sharding, state)
            step = self._jit(self._checked_step, out_shardings=(shardings, None))
        calls: list[Any] = [
            (step, self.inputs, state, np.uint32(0)),
            (self._evaluate, self._eval_inputs, state.params),
        ]
        calls += [(self._init, self.inputs)] * (starts and not self._placement)
        with ThreadPoolExecutor(len(calls)) as threads:
            jobs = [threads.submit(f.lower(*args).compile) for f, *args in calls]
        compiled = [job.result() for job in jobs]
        _sizes.require_memory(self.experiment, max(map(_sizes.planned_bytes, compiled)))
        self._compiled_step, self._compiled_evaluate, *init = compiled
        state = jax.block_until_ready(init[0](self.inputs)) if init else state
        self.inputs = jax.device_put(self.inputs)
        return state

    def step(self, state: PyTree, done: int) -> tuple[PyTree, Row, dict[int, str]]:
        """The next state, its metrics, and for each member that is not finite the likely cause."""
        state, report = self._compiled_step(self.inputs, state, np.uint32(done % 2**32))
        values, is_finite = jax.device_get(report)
        row = dict(zip(self.names, values, strict=True))
        steps = self.experiment.config.steps_after(done + 1)
        row["steps"] = np.full(self.experiment.settings.shape, steps)[()]
        flags = is_finite.reshape(-1, len(self._causes))
        return state, row, {i: self._causes[x.argmin()] for i, x in enumerate(flags) if not x.all()}

    def evaluate(self, params: PyTree) -> rollout.Episodes:
        play = functools.partial(self._compiled_evaluate, self._eval_inputs, params)
        env, episodes = self.experiment.eval_env, self.experiment.settings.eval_episodes
        return wait_for_episodes(play, env, episodes, self._progress)

    def _checked_step(self, inputs: Inputs, state: PyTree, update: jax.Array) -> PyTree:
        def step(member: Experiment, stream: random.Key, state: PyTree) -> PyTree:
            key = random.fold_in(random.jax_key(stream), update)
            state = rollout.resume(member.env, state)
            result = member.agent.step(key, state, member.env, member.config, **self._placement)
            if type(result) is not tuple or len(result) != 2:
                raise RunError("an agent's step must return (state, metrics)")
            after = jax.tree.map(strongly_typed, result[0])
            _require_like(state, after)
            metrics = _as_scalars(result[1])
            is_finite = _finite_parts(after, metrics)
            self.kind, self.names, self._causes = type(result[1]), [*metrics], [*is_finite]
            return after, ([*metrics.values()], jnp.stack([*is_finite.values()]))

        return self.experiment.mapped(step)(inputs, state)


@jax.jit
def where_members(chosen: np.ndarray, tree: PyTree, others: PyTree) -> PyTree:
    """`tree` for the chosen members, and `others` for the rest."""

    def choose(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(chosen, range(chosen.ndim, x.ndim)), x, y)

    return jax.tree.map(choose, tree, others)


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


def _finite_parts(state: PyTree, metrics: dict[str, jax.Array]) -> dict[str, jax.Array]:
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


def _placement(experiment: Experiment) -> dict[str, jax.sharding.Mesh]:
    """The `mesh` argument, if there is to be one."""
    if (devices := experiment.settings.devices) == 1:
        return {}
    if isinstance(experiment.env, envs.Gymnasium):
        raise RunError("`devices` must be 1 for gymnasium's environments, which run on the host")
    functions = (experiment.agent.init, experiment.agent.step)
    if not all("mesh" in inspect.signature(f).parameters for f in functions):
        raise RunError("`devices` is for an agent whose init and step take mesh=, such as ppo")
    if devices > jax.device_count():
        raise RunError(
            f"the run is for {devices} devices, but JAX has {jax.device_count()}; pass `devices` "
            f"with that many, or on a CPU set JAX_NUM_CPU_DEVICES={devices}"
        )
    return {"mesh": jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("envs",))}
