"""The agents' building blocks. `vmap` maps whole inputs, as a run of several seeds does."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.functions import Function
from policysample.agents import networks, rollout
from policysample.agents.networks import Layer
from policysample.agents.normalization import Statistics

_SEEDS, _GAMMA, _ACTIONS, _ADAM = 2, 0.99, 6, optax.adam(1e-3)
_OBSERVATIONS = ({"rows": 32, "features": 4}, {"rows": 8192, "features": 105})
_ROLLOUTS = ({"steps": 1, "envs": 8}, {"steps": 128, "envs": 1024})
_MLPS = ({"rows": 128, "width": 64}, {"rows": 2048, "width": 256})
_SEQUENCES = ({"steps": 16, "rows": 4, "width": 64}, {"steps": 128, "rows": 16, "width": 64})
_IMAGES = ({"rows": 32, "side": 10}, {"rows": 8, "side": 84})


def _statistics(*shape: int) -> Statistics:
    zeros = np.zeros(shape)
    return Statistics(*jax.device_put((1e4, zeros, zeros + 1, (0.0, zeros, zeros))))


def _observations(rng: np.random.Generator, rows: int, features: int) -> list[Any]:
    return [_statistics(features), rng.normal(size=(rows, features))]


def _update(statistics: Statistics, x: jax.Array) -> tuple[jax.Array, ...]:
    """As gymnasium's `RunningMeanStd`, which keeps no rounding errors to compare with ours."""
    count, mean, variance, _ = statistics
    delta, total = x.mean(0) - mean, count + len(x)
    squares = variance * count + x.var(0) * len(x) + delta**2 * count * len(x) / total
    return total, mean + delta * len(x) / total, squares / total


def _standardize(statistics: Statistics, x: jax.Array) -> jax.Array:
    return jnp.clip(
        (x - statistics.mean[None]) * lax.rsqrt(statistics.variance + 1e-8)[None], -10, 10
    )


def _rollout(rng: np.random.Generator, steps: int, envs: int) -> list[Any]:
    rewards, ended = rng.normal(size=(steps, envs)), rng.random((steps, envs)) < 0.01
    return [_statistics(), rng.normal(size=envs), rewards, ended]


def _call_update_returns(f: Any, statistics: Statistics, sums: jax.Array, *steps: Any) -> Any:
    fields: Any = dict.fromkeys(rollout.Envs._fields) | {"discounted_return": sums}
    statistics, envs = f(statistics, rollout.Envs(**fields), *steps, _GAMMA)
    return statistics[:3], envs.discounted_return


def _update_returns(statistics: Statistics, sums: jax.Array, *steps: jax.Array) -> Any:
    def step(sums: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        sums = _GAMMA * sums + now[0]
        return jnp.where(now[1], 0, sums), sums

    sums, returns = lax.scan(step, sums, steps)
    return _update(statistics, returns.ravel()), sums


def _rewards(rng: np.random.Generator, steps: int, envs: int) -> list[Any]:
    statistics, _, rewards, ended = _rollout(rng, steps, envs)
    return [statistics, rewards, _GAMMA * ~ended]


def _values(rng: np.random.Generator, steps: int, envs: int) -> list[Any]:
    values, noise = rng.normal(size=(2, steps, envs))
    return [values, values + noise]


def _layers(rng: np.random.Generator, *sizes: int) -> list[Layer]:
    shapes = itertools.pairwise(sizes)
    layers = [(rng.normal(size=x) / math.sqrt(x[0]), rng.normal(size=x[1])) for x in shapes]
    return [Layer(*layer) for layer in jax.device_put(layers)]


def _descent(rng: np.random.Generator, width: int) -> list[Any]:
    params, gradients = (_layers(rng, 17, width, width, _ACTIONS) for _ in range(2))
    return [params, gradients, _ADAM.init(params)]


def _step(params: Any, gradients: Any, state: Any) -> Any:
    updates, state = _ADAM.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def _mlp_inputs(rng: np.random.Generator, rows: int, width: int) -> list[Any]:
    return [_layers(rng, 17, width, width, _ACTIONS), rng.normal(size=(rows, 17))]


def _mlp(layers: list[Layer], x: jax.Array) -> jax.Array:
    for i, (weights, bias) in enumerate(layers):
        x = (jnp.tanh(x) if i else x) @ weights + jnp.expand_dims(bias, range(x.ndim - 1))
    return x


def _random_params(rng: np.random.Generator, network: Any, obs: np.ndarray) -> Any:
    like = jax.eval_shape(lambda x: network.init(jax.random.key(0), x, _ACTIONS), obs)
    return jax.tree.map(lambda x: rng.normal(size=x.shape) / math.sqrt(x.size / x.shape[-1]), like)


def _gru_inputs(rng: np.random.Generator, steps: int, rows: int, width: int) -> list[Any]:
    obs, ended = rng.normal(size=(steps, rows, 17)), rng.random((steps, rows)) < 0.05
    params = _random_params(rng, networks.Gru(width), obs[0])
    return [params, obs, rng.normal(size=(rows, width)), ended]


def _gru(params: Any, obs: jax.Array, carry: jax.Array, ended: jax.Array) -> jax.Array:
    """Only the recurrent product is inside the loop."""

    def step(state: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, h = jnp.split(now[0], 3, -1), jnp.split(state @ params.recurrent, 3, -1)
        reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
        state = (1 - update) * jnp.tanh(x[2] + reset * h[2]) + update * state
        return jnp.where(now[1][:, None], 0, state), state

    return _mlp(params.output, lax.scan(step, carry, (_mlp(params.inputs, obs), ended))[1])


def _conv_inputs(rng: np.random.Generator, rows: int, side: int) -> list[Any]:
    images = rng.integers(256, size=(rows, side, side, 4), dtype=np.uint8)
    return [_random_params(rng, networks.Conv(), images), images]


def _conv(params: Any, images: jax.Array) -> jax.Array:
    """With tanh, since rounding may move a value across the kink of a ReLU, and so its gradient."""
    x, (layers,) = images / 255, params.convolutions
    for (weights, bias), stride in zip(layers, (4, 2, 1)[-len(layers) :], strict=True):
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, weights, (stride, stride), "VALID", None, None, layout)
        x = jnp.tanh(x + bias[None, None, None])
    return _mlp(params.dense, x.reshape(len(x), -1))


def _entry(name: str, *fields: Any, differentiated: Any = (), **options: Any) -> Function:
    options |= {"differentiated": differentiated, "copies": _SEEDS}
    return Function(f"agents.{name}", *fields, **options)


FUNCTIONS = [
    _entry(
        "normalization.init",
        lambda _, x: (x.mean(0), x.var(0)),
        _observations,
        _OBSERVATIONS,
        call=lambda f, _, x: f(x)[1:3],
    ),
    _entry(
        "normalization.update",
        _update,
        _observations,
        _OBSERVATIONS,
        call=lambda f, *inputs: f(*inputs)[:3],
    ),
    _entry("normalization.standardize", _standardize, _observations, _OBSERVATIONS),
    _entry(
        "normalization.update_returns",
        _update_returns,
        _rollout,
        _ROLLOUTS,
        call=_call_update_returns,
    ),
    _entry(
        "normalization.scale_rewards",
        lambda statistics, rewards, _: rewards * lax.rsqrt(statistics.variance + 1e-8),
        _rewards,
        _ROLLOUTS,
    ),
    _entry(
        "descent.step",
        _step,
        _descent,
        ({"width": 64}, {"width": 512}),
        call=lambda f, *inputs: f(_ADAM, *inputs),
    ),
    _entry(
        "descent.explained_variance", lambda v, t: 1 - (t - v).var() / t.var(), _values, _ROLLOUTS
    ),
    _entry(
        "networks.Mlp.apply",
        _mlp,
        _mlp_inputs,
        _MLPS,
        call=lambda f, *inputs: f(networks.Mlp(), *inputs),
        differentiated=(0,),
    ),
    _entry(
        "networks.Gru.unroll",
        _gru,
        _gru_inputs,
        _SEQUENCES,
        call=lambda f, *inputs: f(networks.Gru(), *inputs),
        differentiated=(0,),
    ),
    _entry(
        "networks.Conv.apply",
        _conv,
        _conv_inputs,
        _IMAGES,
        call=lambda f, *inputs: f(networks.Conv(activation="tanh"), *inputs),
        differentiated=(0,),
    ),
]
