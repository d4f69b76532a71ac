"""Rows for every public function of arrays. Each module here is a suite, and lists `FUNCTIONS`.

A function has a row on a small and a large input, batched and under `vmap`, with its gradient if it
has one. Then one more row times its value alone, on the large batch.
"""

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import policysample as ps
from benchmarks.case import KEY_IMPLS, Case, Contender, Race, keys, named_sizes

Sizes = Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class Function:
    """A public function, and the ways in which a good JAX user would write it.

    Attributes:
        name: its path under `policysample`.
        plain: a peer, or several by name. Each takes the inputs and returns what ours does.
        inputs: makes the arguments from a NumPy generator, and the sizes as keywords.
        sizes: those of a small input and of a large one.
        call: calls the function, which is its first argument, on the inputs.
        differentiated: the positions of the inputs that get a gradient.
        in_axes, out_axes: for `vmap`.
        draws: the size that `vmap` maps, if a key goes before the inputs.
        copies: if not 0, `vmap` maps this many whole inputs, as a sweep over seeds does.
        variant: tells two entries for one function apart.
    """

    name: str
    plain: Callable[..., Any] | Mapping[str, Callable[..., Any]]
    inputs: Callable[..., Sequence[Any]]
    sizes: Sequence[Sizes]
    call: Callable[..., Any] = operator.call
    differentiated: Sequence[int] = (0,)
    in_axes: Any = 0
    out_axes: Any = 0
    draws: str = ""
    copies: int = 0
    variant: str = ""


def cases(suite: str) -> list[Case]:
    """The rows of the module of this name."""
    functions = importlib.import_module(f"{__name__}.{suite}").FUNCTIONS
    return [case for function in functions for case in _cases(function)]


def _cases(function: Function) -> list[Case]:
    def case(sizes: Sizes, gradient: bool, maps: bool) -> Case:
        work = ", ".join(filter(None, [function.name, function.variant]))
        build = functools.partial(_race, function, sizes, gradient)
        work, shape = work + " and gradient" * gradient, named_sizes("float32", **sizes)
        return Case(work, shape, build, maps=maps, function=function.name)

    gradient = bool(function.differentiated)
    alone = [case(function.sizes[-1], False, False)] if gradient else []
    return [*(case(sizes, gradient, True) for sizes in function.sizes), *alone]


def _race(function: Function, sizes: Sizes, gradient: bool, mapped: bool) -> Race:
    rng = np.random.default_rng(0)
    inputs = jax.device_put(list(function.inputs(rng, **sizes)))
    if mapped and function.copies:
        inputs = jax.tree.map(lambda x: jnp.stack([x] * function.copies), inputs)
    in_axes = function.in_axes
    in_axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(inputs)

    def over_batch(f: Callable[..., Any]) -> Callable[..., Any]:
        def call(key: Any, inputs: list[Any]) -> Any:
            return f(key, *inputs) if function.draws else f(*inputs)

        return jax.vmap(call, (0, list(in_axes)), function.out_axes) if mapped else call

    def key(impl: str) -> Any:
        return keys(impl, sizes[function.draws], mapped) if function.draws else None

    peers = function.plain if isinstance(function.plain, Mapping) else {"plain": function.plain}
    results = jax.eval_shape(over_batch(next(iter(peers.values()))), key(KEY_IMPLS[0]), inputs)
    cotangents = [
        jax.device_put(rng.normal(size=x.shape).astype(x.dtype)) for x in _floats(results)
    ]

    def contender(f: Callable[..., Any], impl: str) -> Contender:
        if not gradient:
            return Contender(over_batch(f), [key(impl), inputs])
        with_gradient = functools.partial(_with_gradient, over_batch(f), function.differentiated)
        return Contender(with_gradient, [key(impl), inputs, cotangents])

    ours = functools.partial(function.call, operator.attrgetter(function.name)(ps))
    impls = KEY_IMPLS if function.draws else ("",)
    others = {f"{name} {x}".strip(): contender(f, x) for name, f in peers.items() for x in impls}
    return Race(contender(ours, KEY_IMPLS[0]), others, agree=not function.draws)


def _with_gradient(
    f: Callable[..., Any], positions: Sequence[int], key: Any, inputs: list[Any], cotangents: Any
) -> Any:
    def float_results(chosen: dict[int, Any]) -> tuple[list[jax.Array], Any]:
        results = f(key, [chosen.get(i, x) for i, x in enumerate(inputs)])
        return _floats(results), results

    _, vjp, results = jax.vjp(float_results, {i: inputs[i] for i in positions}, has_aux=True)
    return results, vjp(cotangents)


def _floats(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
