"""`ps.returns`, against a `lax.scan` that also tells a time limit from a termination.

A return passes no gradient by default, so only `lambda_return` is timed with one.
"""

import functools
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


def _scans(coefficients: Callable[[_Steps], tuple[jax.Array, jax.Array]]) -> dict[str, Any]:
    """Sum `terms[t] + decays[t] * later`, with both made before the scan or inside it."""

    def scan(f: Callable[..., Any], xs: Any, like: jax.Array) -> jax.Array:
        def step(later: jax.Array, x: Any) -> tuple[jax.Array, jax.Array]:
            term, decay = f(x)
            return (term + decay * later,) * 2

        return lax.scan(step, jnp.zeros_like(like[0]), xs, reverse=True)[1]

    return {
        "scan of sums": lambda x: scan(tuple, coefficients(x), x["rewards"]),
        "one scan": lambda x: scan(coefficients, x, x["rewards"]),
    }


def _next(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])])


def _bootstrap(x: _Steps) -> jax.Array:
    return _GAMMA * ~x["terminated"] * x["next_values"]


def _continues(x: _Steps) -> jax.Array:
    return ~(x["terminated"] | x["truncated"] | x["is_last"])


def _gae(x: _Steps) -> tuple[jax.Array, jax.Array]:
    decays = _GAMMA * _LAM * ~(x["terminated"] | x["truncated"])
    return x["rewards"] + _bootstrap(x) - x["values"], decays


def _lambda_return(x: _Steps, lam: float = _LAM) -> tuple[jax.Array, jax.Array]:
    trace = lam * _continues(x)
    return x["rewards"] + (1 - trace) * _bootstrap(x), _GAMMA * trace


def _n_step(x: _Steps) -> jax.Array:
    returns = one_step = x["rewards"] + _bootstrap(x)
    continues = (~(x["terminated"] | x["truncated"])).at[-1].set(False)
    for _ in range(_N - 1):
        returns = jnp.where(continues, x["rewards"] + _GAMMA * _next(returns), one_step)
    return returns


def _rho(x: _Steps) -> jax.Array:
    return jnp.minimum(jnp.exp(x["log_ratios"]), 1)


def _vtrace(scan: Callable[[_Steps], jax.Array], x: _Steps) -> tuple[jax.Array, jax.Array]:
    errors, (deltas, decays) = scan(x), _gae(x)
    return x["values"] + errors, _rho(x) * (deltas + decays * _next(errors))


def _retrace(x: _Steps) -> tuple[jax.Array, jax.Array]:
    decays = _GAMMA * _LAM * _continues(x) * jnp.minimum(jnp.exp(x["next_log_ratios"]), 1)
    return x["rewards"] + _bootstrap(x) - decays * x["next_q"], decays


def _over_time(name: str, peers: dict[str, Any], *arrays: str, **options: Any) -> Function:
    """A return, which takes these arrays beside those that all do. `vmap` maps the environments."""

    def inputs(rng: np.random.Generator, steps: int, environments: int) -> list[Any]:
        shape = steps, environments
        numbers = {name: rng.normal(size=shape) for name in ("rewards", "next_values", *arrays)}
        return [numbers, {name: rng.random(shape) < 0.02 for name in ("terminated", "truncated")}]

    def peer(f: Callable[[_Steps], Any], numbers: _Steps, flags: _Steps) -> Any:
        steps, *batch = numbers["rewards"].shape
        is_last = (jnp.arange(steps) == steps - 1).reshape(steps, *[1] * len(batch))
        return f(numbers | flags | {"is_last": is_last})

    has_gradient = options.get("stop_gradient") is False
    return Function(
        f"returns.{name}",
        {way: functools.partial(peer, f) for way, f in peers.items()},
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


_TRACES = _scans(lambda x: (_rho(x) * _gae(x)[0], _rho(x) * _gae(x)[1]))
FUNCTIONS = [
    _over_time("gae", _scans(_gae), "values", lam=_LAM),
    _over_time("discounted", _scans(lambda x: _lambda_return(x, 1.0))),
    _over_time("n_step", {"shifts": _n_step}, n=_N),
    # Dreamer's actor learns through this return.
    _over_time("lambda_return", _scans(_lambda_return), lam=_LAM, stop_gradient=False),
    _over_time(
        "vtrace",
        {way: functools.partial(_vtrace, f) for way, f in _TRACES.items()},
        "values",
        "log_ratios",
        lam=_LAM,
    ),
    _over_time("retrace", _scans(_retrace), "next_q", "next_log_ratios", lam=_LAM),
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
