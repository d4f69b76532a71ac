"""`ps.random` and `ps.tf_compat`, against `jax.random` with either kind of key."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.functions import Function
from benchmarks.functions.ops import logits

_NUMBERS = ({"rows": 8, "numbers": 6}, {"rows": 4096, "numbers": 64})
_KEYS = ({"keys": 8}, {"keys": 4096})
_CLASSES = ({"rows": 8, "classes": 6}, {"rows": 1024, "classes": 100})
_SAMPLES = 4


def _drawing(name: str, plain: Any, call: Callable[..., Any]) -> Function:
    """Only the shape of its input counts, which `vmap` makes that of one row."""

    def template(_: np.random.Generator, rows: int, numbers: int) -> list[Any]:
        return [np.zeros((rows, numbers), bool)]

    return Function(name, plain, template, _NUMBERS, call, differentiated=(), draws="rows")


def _by_key(name: str, plain: Callable[..., Any]) -> Function:
    return _drawing(name, lambda key, x: plain(key, x.shape), lambda f, key, x: f(key, x.shape))


def _by_seed(name: str, plain: Callable[..., Any]) -> Function:
    return _drawing(name, lambda key, x: plain(key, x.shape), lambda f, k, x: f(x.shape, _seed(k)))


def _seed(key: jax.Array) -> jax.Array:
    return jax.random.key_data(key)


def _with_next_key(draw: Callable[..., Any]) -> Callable[..., Any]:
    def stateful(key: jax.Array, *arguments: Any) -> Any:
        key, subkey = jax.random.split(key)
        return draw(subkey, *arguments), key

    return stateful


def _integers(rng: np.random.Generator, keys: int) -> list[Any]:
    return [rng.integers(2**31, size=keys)]


def _deriving(name: str, plain: Callable[..., Any], call: Callable[..., Any]) -> Function:
    """Both take a key and an integer. Batched, one key serves all the integers."""

    def for_each(f: Callable[..., Any], key: jax.Array, i: jax.Array) -> Any:
        return jax.vmap(f, (None, 0))(key, i) if i.ndim else f(key, i)

    return Function(
        name,
        lambda key, i: for_each(plain, key, i),
        _integers,
        _KEYS,
        lambda f, key, i: for_each(lambda key, i: call(f, key, i), key, i),
        differentiated=(),
        draws="keys",
    )


def _key_and_counter(key: jax.Array, block: Any = 0) -> tuple[jax.Array, jax.Array]:
    """A `Stream`'s arrays, with no carry between the counter's words."""
    return _seed(key)[:2], jnp.uint32(block) + jnp.arange(4, dtype=jnp.uint32)


def _by_gumbel(key: jax.Array, x: jax.Array) -> jax.Array:
    return jax.random.categorical(key, x[..., None, :], shape=(*x.shape[:-1], _SAMPLES))


def _by_inverse_cdf(key: jax.Array, x: jax.Array) -> jax.Array:
    totals = jnp.cumsum(jax.nn.softmax(x), -1)
    targets = jax.random.uniform(key, (*x.shape[:-1], _SAMPLES))
    return (totals[..., None, :] <= targets[..., None]).sum(-1)


def _categorical(name: str, peers: Any, call: Callable[..., Any]) -> Function:
    return Function(name, peers, logits, _CLASSES, call, differentiated=(), draws="rows")


_SAMPLERS = {"gumbel": _by_gumbel, "inverse cdf": _by_inverse_cdf}
FUNCTIONS = [
    *(_by_key(f"random.{x}", getattr(jax.random, x)) for x in ("bits", "uniform", "normal")),
    _by_key("random.gumbel", jax.random.gumbel),
    Function(
        "random.split",
        lambda key, i: jax.random.split(key, max(i.size, 2)),
        _integers,
        _KEYS,
        lambda f, key, i: f(key, max(i.size, 2)),
        differentiated=(),
        draws="keys",
    ),
    _deriving("random.fold_in", jax.random.fold_in, lambda f, key, i: f(key, i)),
    _deriving("random.skip", _key_and_counter, lambda f, key, i: f(key, i)),
    _deriving("random.as_stream", lambda key, _: _key_and_counter(key), lambda f, key, _: f(key)),
    _deriving("random.jax_key", lambda key, _: jax.random.fold_in(key, 0), lambda f, k, _: f(k)),
    _deriving(
        "random.stream", lambda _, i: _key_and_counter(jax.random.key(i)), lambda f, _, i: f(i)
    ),
    _deriving(
        "tf_compat.stateless_stream",
        lambda key, i: _key_and_counter(jax.random.fold_in(key, i)),
        lambda f, key, i: f([_seed(key)[0], i]),
    ),
    _by_seed("tf_compat.stateless_uniform", jax.random.uniform),
    _by_seed("tf_compat.stateless_normal", jax.random.normal),
    _by_key("tf_compat.generator_uniform", _with_next_key(jax.random.uniform)),
    _by_key("tf_compat.generator_normal", _with_next_key(jax.random.normal)),
    _categorical(
        "tf_compat.stateless_categorical",
        _SAMPLERS,
        lambda f, key, x: f(jnp.atleast_2d(x), _SAMPLES, _seed(key)),
    ),
    _categorical(
        "tf_compat.multinomial",
        {name: _with_next_key(f) for name, f in _SAMPLERS.items()},
        lambda f, key, x: f(key, jnp.atleast_2d(x), _SAMPLES),
    ),
]
