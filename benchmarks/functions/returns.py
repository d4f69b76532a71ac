"""`ps.returns`, against a `lax.scan` that also tells a time limit from a termination.

A return passes no gradient by default, so only `lambda_return` is timed with one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.functions import Function

_ROLLOUTS = ({"steps": 128, "environments": 8}, {"steps": 32, "environments": 4096})
_GROUPS = ({"prompts": 8, "completions": 8}, {"prompts": 1024, "completions": 16})
_SAMPLES = ({"samples": 256}, {"samples": 262144})
_GAMMA, _LAM, _N, _EPSILON = 0.99, 0.95, 5, 1e-3

_Steps = dict[str, jax.Array]


def _scan(terms: jax.Array, decays: jax.Array) -> jax.Array:
    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (now[0] + now[1] * later,) * 2

    return lax.scan(step, jnp.zeros_like(terms[0]), (terms, decays), reverse=True)[1]


def _next(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])])


def _bootstrap(x: _Steps) -> jax.Array:
    return _GAMMA * ~x["terminated"] * x["next_values"]


def _continues(x: _Steps) -> jax.Array:
    return (~(x["terminated"] | x["truncated"])).at[-1].set(False)


def _gae(x: _Steps) -> jax.Array:
    decays = _GAMMA * _LAM * ~(x["terminated"] | x["truncated"])
    return _scan(x["rewards"] + _bootstrap(x) - x["values"], decays)


def _gae_in_one_scan(x: _Steps) -> jax.Array:
    def step(later: jax.Array, x: _Steps) -> tuple[jax.Array, jax.Array]:
        decay = _GAMMA * _LAM * ~(x["terminated"] | x["truncated"])
        return (x["rewards"] + _bootstrap(x) - x["values"] + decay * later,) * 2

    return lax.scan(step, jnp.zeros_like(x["rewards"][0]), x, reverse=True)[1]


def _lambda_return(x: _Steps, lam: float = _LAM) -> jax.Array:
    trace = lam * _continues(x)
    return _scan(x["rewards"] + (1 - trace) * _bootstrap(x), _GAMMA * trace)


def _n_step(x: _Steps) -> jax.Array:
    returns = one_step = x["rewards"] + _bootstrap(x)
    for _ in range(_N - 1):
        returns = jnp.where(_continues(x), x["rewards"] + _GAMMA * _next(returns), one_step)
    return returns


def _vtrace(x: _Steps) -> tuple[jax.Array, jax.Array]:
    rho, deltas = (
        jnp.minimum(jnp.exp(x["log_ratios"]), 1),
        x["rewards"] + _bootstrap(x) - x["values"],
    )
    decays = _GAMMA * _LAM * ~(x["terminated"] | x["truncated"])
    errors = _scan(rho * deltas, decays * rho)
    return x["values"] + errors, rho * (deltas + decays * _next(errors))


def _retrace(x: _Steps) -> jax.Array:
    decays = _GAMMA * _LAM * _continues(x) * jnp.minimum(jnp.exp(x["next_log_ratios"]), 1)
    return _scan(x["rewards"] + _bootstrap(x) - decays * x["next_q"], decays)


def _over_time(name: str, plain: Any, *arrays: str, **options: Any) -> Function:
    """A return, which takes these arrays beside those that all do. `vmap` maps the environments."""

    def inputs(rng: np.random.Generator, steps: int, environments: int) -> list[Any]:
        shape = steps, environments
        numbers = {name: rng.normal(size=shape) for name in ("rewards", "next_values", *arrays)}
        return [numbers, {name: rng.random(shape) < 0.02 for name in ("terminated", "truncated")}]

    peers = plain if isinstance(plain, dict) else {"plain": plain}
    has_gradient = options.get("stop_gradient") is False
    return Function(
        f"returns.{name}",
        {way: lambda numbers, flags, f=f: f(numbers | flags) for way, f in peers.items()},
        inputs,
        _ROLLOUTS,
        lambda f, numbers, flags: f(**numbers, **flags, gamma=_GAMMA, **options),
        differentiated=(0,) * has_gradient,
        in_axes=1,
        out_axes=1,
    )


def _standardized(x: jax.Array, axis: int | None, epsilon: float) -> jax.Array:
    return (x - x.mean(axis, keepdims=True)) / (x.std(axis, keepdims=True) + epsilon)


def _hyperbolic(x: jax.Array) -> jax.Array:
    return jnp.sign(x) * (jnp.sqrt(jnp.abs(x) + 1) - 1) + _EPSILON * x


def _parabolic(x: jax.Array) -> jax.Array:
    root = (jnp.sqrt(1 + 4 * _EPSILON * (jnp.abs(x) + 1 + _EPSILON)) - 1) / (2 * _EPSILON)
    return jnp.sign(x) * (root**2 - 1)


def _normals(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return [rng.normal(size=tuple(sizes.values()))]


def _by_group(f: Callable[..., jax.Array], rewards: jax.Array) -> jax.Array:
    return f(rewards, axis=-1)


FUNCTIONS = [
    _over_time("gae", {"scan of sums": _gae, "one scan": _gae_in_one_scan}, "values", lam=_LAM),
    _over_time("discounted", lambda x: _lambda_return(x, 1.0)),
    _over_time("n_step", _n_step, n=_N),
    # Dreamer's actor learns through this return.
    _over_time("lambda_return", _lambda_return, lam=_LAM, stop_gradient=False),
    _over_time("vtrace", _vtrace, "values", "log_ratios", lam=_LAM),
    _over_time("retrace", _retrace, "next_q", "next_log_ratios", lam=_LAM),
    Function(
        "returns.group_advantages",
        lambda x: _standardized(x, -1, 1e-6),
        _normals,
        _GROUPS,
        _by_group,
        differentiated=(),
    ),
    Function(
        "returns.normalize",
        lambda x: _standardized(x, None, 1e-8),
        _normals,
        _SAMPLES,
        differentiated=(),
        copies=2,
    ),
    Function("returns.signed_hyperbolic", _hyperbolic, _normals, _SAMPLES),
    Function("returns.signed_parabolic", _parabolic, _normals, _SAMPLES),
]
