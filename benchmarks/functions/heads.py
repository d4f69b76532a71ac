"""The heads but `categorical` and `multivariate_normal`, and the estimators."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import policysample as ps
from benchmarks import plain_heads as plain
from benchmarks.functions import Function

_DIMENSIONS = 6
_SIZES = ({"rows": 8, "dimensions": _DIMENSIONS}, {"rows": 4096, "dimensions": _DIMENSIONS})
_Shape = tuple[int, int]
_Actions = Callable[[np.random.Generator, _Shape], Any]


def _in_interval(rng: np.random.Generator, shape: _Shape) -> np.ndarray:
    return rng.uniform(0.05, 0.95, shape)


# Each head's name under `policysample`, its plain formulas, and actions that it can take.
_HEADS: dict[str, tuple[plain.Plain, _Actions]] = {
    "bernoulli": (plain.bernoulli, lambda rng, shape: rng.integers(2, size=shape)),
    "multi_categorical": (
        plain.multi_categorical,
        lambda rng, shape: rng.integers((2, 3, shape[1]), size=(shape[0], 3)),
    ),
    "normal": (plain.normal, _in_interval),
    "tanh_normal": (plain.tanh_normal, _in_interval),
    "beta": (plain.beta, _in_interval),
    "dirichlet": (plain.dirichlet, lambda rng, shape: rng.dirichlet([4] * shape[1], shape[0])),
    "truncated_normal": (plain.truncated_normal, _in_interval),
    "Composite": (
        plain.composite,
        lambda rng, shape: (rng.integers(shape[1], size=shape[0]), _in_interval(rng, shape)),
    ),
    "Mixture": (plain.mixture, _in_interval),
}


def _inputs(name: str, *kinds: str) -> Callable[..., list[Any]]:
    """Makes one argument of each kind: "flat", "params" or "action"."""
    formulas, actions = _HEADS[name]

    def make(rng: np.random.Generator, rows: int, dimensions: int, kind: str) -> Any:
        if kind == "action":
            return actions(rng, (rows, dimensions))
        size = formulas.size(dimensions)
        flat = np.float32(rng.uniform(-0.5, 0.5, (rows, formulas.head.output_size(size))))
        return (
            flat if kind == "flat" else jax.jit(formulas.from_output, static_argnums=1)(flat, size)
        )

    return lambda rng, **sizes: [make(rng, **sizes, kind=kind) for kind in kinds]


def _functions(name: str) -> Iterator[Function]:
    formulas = _HEADS[name][0]
    # A method takes its head first.
    owner = (formulas.head,) if name[0].isupper() else ()
    size = formulas.size(_DIMENSIONS)

    def entry(function: str, *kinds: str, **options: Any) -> Function:
        options.setdefault("call", lambda f, *inputs: f(*owner, *inputs))
        peer = options.pop("plain", getattr(formulas, function))
        return Function(f"{name}.{function}", peer, _inputs(name, *kinds), _SIZES, **options)

    yield entry(
        "from_output",
        "flat",
        plain=functools.partial(formulas.from_output, size=size),
        call=lambda f, flat: f(*owner, flat, size),
    )
    # The next entry has the gradient through a draw, which is slow to compile.
    yield entry("sample", "params", draws="rows", differentiated=())
    yield entry("sample_and_log_prob", "params", draws="rows")
    yield entry("log_prob", "params", "action")
    if formulas.entropy:
        yield entry("entropy", "params")
        yield entry("kl", "params", "params", differentiated=(0, 1))
    yield entry("mode", "params", differentiated=())


def _estimate_kl(key: jax.Array, p: Any, q: Any) -> jax.Array:
    raw, log_prob = plain.normal.sample_and_log_prob(key, p)
    return log_prob - plain.normal.log_prob(q, raw)  # The two Jacobians of tanh cancel.


FUNCTIONS = [
    *(function for name in _HEADS for function in _functions(name)),
    Function(
        "tanh_normal.squash",
        lambda params, raw: jnp.tanh(raw),
        _inputs("tanh_normal", "params", "action"),
        _SIZES,
        differentiated=(1,),
    ),
    Function(
        "tanh_normal.log_prob_raw",
        plain.log_prob_raw,
        _inputs("tanh_normal", "params", "action"),
        _SIZES,
    ),
    Function(
        "heads.estimate_entropy",
        lambda key, params: -plain.tanh_normal.sample_and_log_prob(key, params)[1],
        _inputs("tanh_normal", "params"),
        _SIZES,
        call=lambda f, *inputs: f(ps.tanh_normal, *inputs),
        draws="rows",
        variant="tanh_normal",
    ),
    Function(
        "heads.estimate_kl",
        _estimate_kl,
        _inputs("tanh_normal", "params", "params"),
        _SIZES,
        call=lambda f, *inputs: f(ps.tanh_normal, *inputs),
        differentiated=(0, 1),
        draws="rows",
        variant="tanh_normal",
    ),
]
