"""What the user's own code does on fixed inputs, by which a run knows that code again.

Stored runs hold these numbers, so the inputs must never change.
"""

import contextlib
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from policysample import envs, random, testing
from policysample._core.types import PyTree
from policysample.agents import descent, networks
from policysample.agents._runs import _settings
from policysample.agents._runs._errors import RunError
from policysample.agents._runs._experiment import Experiment, first_timestep
from policysample.agents.policy import Actor, for_actions
from policysample.heads import Head

Probe = dict[str, Any]
_MOST_NUMBERS = 256
_ENVS = ("env", "eval_env")
# How far a number may be off, and what share of them by more. Rounding differs between machines:
# most in a 16-bit network, and where it flips a choice.
_TOLERANCES = {"agent": (1e-2, 0.01), "env": (1e-3, 0.02), "head": (1e-3, 0.01)}
_TOLERANCES["eval_env"] = _TOLERANCES["env"]
_TOLERANCES |= dict.fromkeys(_settings.NETWORK_FIELDS, (1e-2, 0))


def probe_all(experiment: Experiment, like_state: PyTree) -> dict[str, Probe]:
    """A probe of each piece of own code."""
    return {name: probe(name, experiment, like_state) for name in experiment.settings.own}


def require_same(
    saved: Mapping[str, Probe],
    experiment: Experiment,
    like_state: PyTree,
    known: Mapping[str, Probe],
) -> None:
    """Refuse code that does not do what the saved probes say. `known` ones are not made again."""
    for name, before in saved.items():
        now = known.get(name) or probe(name, experiment, like_state)
        # With another action space, the same code gives other actions, so it cannot be compared.
        if before["actions"] == now["actions"] and not agree(name, before, now):
            how = "" if name in (*_settings.NETWORK_FIELDS, "head") else " with `init_from`"
            raise RunError(
                f"this {name} does not do what the run's own did, which was {before['name']}; "
                f"give that code again, or start a new run{how}"
            )


def agree(name: str, before: Probe, now: Probe) -> bool:
    """Whether two probes show the same behavior. If they cannot tell, their names decide."""
    if before["actions"] != now["actions"]:
        return before["name"] == now["name"]
    if before["numbers"] is None or now["numbers"] is None:
        return before["name"] == now["name"] and before["numbers"] == now["numbers"]
    x, y = (np.nan_to_num(one["numbers"], posinf=0, neginf=0) for one in (before, now))
    tolerance, outliers = _TOLERANCES.get(name, (1e-4, 0))
    slack = tolerance * (abs(x) + np.median(abs(x)))
    if x.shape != y.shape or (abs(x - y) > slack).mean() > outliers:
        return False
    if name not in _ENVS:
        return True
    # Whole episodes may be chaotic, so only their means must agree.
    (x, x_error), (y, y_error) = (np.array(one["episodes"]) for one in (before, now))
    differs = (abs(x - y) > 5 * np.hypot(x_error, y_error) + tolerance * abs(x)).any()
    # Random play may never reach what a field changes, so one class must also have one repr.
    kinds = {one["name"].partition("(")[0] for one in (before, now)}
    return not differs and (len(kinds) > 1 or before["name"] == now["name"])


def probe(name: str, experiment: Experiment, like_state: PyTree) -> Probe:
    """What the agent, the environment or a field of the config does."""
    like = experiment.one_member(like_state).params
    code = getattr(experiment if name in ("agent", *_ENVS) else experiment.config, name)
    actions = repr(experiment.env.action_spec) if name in ("agent", "head") else None
    result: Probe = {"name": _settings.stable_repr(code), "actions": actions, "numbers": None}
    if isinstance(code, envs.Gymnasium):  # It may be slow, and need not follow its seed.
        return result
    if name in _ENVS:
        trial = testing.check_env(code)
        episodes = np.array([trial.returns, trial.lengths], float)
        means = [episodes.mean(1), episodes.std(1) / math.sqrt(episodes.shape[1])]
        numbers = _numbers(trial.first_steps[..., :15])
        return result | {"numbers": numbers, "episodes": np.array(means).tolist()}
    programs = dict.fromkeys(_settings.NETWORK_FIELDS, lambda: _network(code, name, experiment))
    programs["agent"] = lambda: _agent(experiment, like)
    programs["head"] = lambda: _head(code, experiment.env.action_spec)
    programs["optimizer"] = lambda: _optimizer(code, like)
    is_transformation = isinstance(code, optax.GradientTransformation)
    program = programs.get(name, lambda: _function(code))
    program = (lambda: _optimizer(lambda _: code, like)) if is_transformation else program
    # A user's own agent may hold anything in a field. What cannot be called so is known by name.
    with contextlib.suppress(Exception), jax.default_matmul_precision("highest"):
        quick = jax.jit(program, compiler_options={"xla_backend_optimization_level": 0})
        result["numbers"] = _numbers(jax.device_get(quick()))
    return result


def _numbers(tree: PyTree) -> list[float]:
    flat = np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
    return [float(f"{x:.7g}") for x in flat[:: -(-len(flat) // _MOST_NUMBERS) | 1]]


def noise(like: PyTree, rows: int | None = None) -> PyTree:
    """Fixed values: for parameters, or for a batch of `rows` inputs."""

    def fill(path: tuple[object, ...], x: jax.ShapeDtypeStruct) -> jax.Array:
        seed = zlib.crc32(jax.tree_util.keystr(path, simple=True).encode())
        shape = x.shape if rows is None else (rows, *x.shape[1:])
        uniform = np.random.RandomState(seed).uniform(size=shape)  # NumPy has frozen its draws.
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.asarray(np.floor(uniform * (256 if x.dtype == jnp.uint8 else 2)), x.dtype)
        if rows is None and x.ndim < 2:  # Such as a bias, or a variance, which must be positive.
            return jnp.asarray(0.1 + 0.4 * uniform, x.dtype)
        return jnp.asarray((uniform - 0.5) * 6 / math.sqrt(1 if rows else max(shape)), x.dtype)

    return jax.tree.map_with_path(fill, like)


def _agent(experiment: Experiment, like_params: PyTree) -> PyTree:
    key, rows = jax.random.key(0, impl="threefry2x32"), _MOST_NUMBERS // 2
    like = jax.eval_shape(lambda: first_timestep(experiment.env))
    legal = jax.tree.map(lambda x: jnp.ones((rows, *x.shape[1:]), bool), like.legal)
    inputs = noise(like_params), noise(like.obs, rows), legal
    carry = experiment.initial_carry(rows)
    return [experiment.act(x, *inputs, carry)[0] for x in (None, key)]


def _network(network: Any, name: str, experiment: Experiment) -> PyTree:
    calls = []

    class Spy:
        """Records the inputs and the number of outputs that the agent gives its network."""

        def __getattr__(self, attribute: str) -> Any:
            return getattr(network, attribute)

        def init(self, key: jax.Array, obs: PyTree, outputs: int) -> PyTree:
            calls.append((jax.eval_shape(lambda: obs), outputs))
            return network.init(key, obs, outputs)

    key, config = jax.random.key(0), experiment.with_values(**{name: Spy()}).config
    jax.eval_shape(lambda: experiment.agent.init(key, experiment.env, config))
    stepper, obs = networks.Stepper(network), noise(calls[0][0], 16)
    params = noise(jax.eval_shape(lambda: network.init(key, obs, calls[0][1])))
    first, carry = stepper.apply(params, obs, stepper.initial_carry(16))
    large = jax.tree.map(lambda x: 10 * x if jnp.issubdtype(x.dtype, jnp.floating) else x, obs)
    return first, stepper.apply(params, large, carry)[0] / 10


def _head(head: Head, action_spec: PyTree) -> PyTree:
    policy = for_actions(action_spec, head)
    outputs = noise(jax.ShapeDtypeStruct((1, size := policy.output_size), jnp.float32), 32) / 3
    params = policy.params(Actor([networks.Layer(jnp.eye(size), jnp.zeros(size))]), outputs, None)
    return policy.head.mode(params), policy.head.sample_and_log_prob(random.stream(0), params)


def _optimizer(make: Callable[..., Any], like_params: PyTree) -> PyTree:
    # The same tree, since an optimizer may tell parameters apart by their paths or ranks.
    small = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2,) * x.ndim, x.dtype), like_params)
    params, optimizer = noise(descent.trainable(small)), make(lambda count: 0.1 + 0.0 * count)
    state, steps = optimizer.init(params), []
    for scale in (1.0, 1e-6, -1e2, 1.0):  # For the epsilon, any clipping, and the momentum.
        gradients = jax.tree.map(lambda x, scale=scale: scale * jnp.cos(9 * x), params)
        updates, state = optimizer.update(gradients, state, params)
        steps.append(updates)
    return steps


def _function(function: Callable[..., jax.Array]) -> list[jax.Array]:
    """As a schedule of counts, as an activation, and on two numbers, where it takes those."""
    counts = np.unique(np.geomspace(1, 2**30, 120).round().astype(np.int32) - 1)
    floats, outputs = np.linspace(-8, 8, 70, dtype=np.float32), []
    for inputs in ([counts], [floats], [floats, np.cos(floats)]):
        with contextlib.suppress(Exception):
            outputs.append(
                jax.vmap(lambda *x: jnp.float32(function(*x)))(*map(jnp.asarray, inputs))
            )
    return outputs
