"""Make a contender ready to be timed. `queueing` does so for a GPU."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from benchmarks.case import Contender, Process

_MEASUREMENT_SECONDS, _LONG_SECONDS = 0.003, 0.02


@dataclasses.dataclass
class Timer:
    """`seconds()` takes one measurement of a call. `facts` are what compiling it showed."""

    seconds: Callable[[], float]
    facts: dict[str, float] = dataclasses.field(default_factory=dict)
    fingerprint: str = ""
    call: Callable[[], Any] | None = None


def compiled(contender: Contender, options: Mapping[str, Any] | None = None) -> Any:
    """One call's program, under these compiler options."""
    function = jax.jit(contender.function, donate_argnums=(0,) * contender.updates)
    return function.lower(*contender.arguments).compile(dict(options or {}))


def compiled_and_checked(
    contender: Contender, options: Mapping[str, Any] | None = None
) -> tuple[Any, dict[str, float]]:
    """The program, compiled from cold, with its time to compile, its memory and its error."""
    jax.clear_caches()
    start = time.perf_counter()
    program = compiled(contender, options)
    facts = {"compile_seconds": time.perf_counter() - start}
    facts["megabytes"] = program.memory_analysis().temp_size_in_bytes / 1e6
    if contender.error:
        facts["error"] = contender.error(program(*contender.arguments))
    return program, facts


def call_by_call(contender: Contender | Process) -> Timer:
    """Compile a contender from cold, check its result, and call it from Python."""
    if isinstance(contender, Process):
        return Timer(contender.seconds)
    program, facts = compiled_and_checked(contender)
    if contender.updates:
        return Timer(in_a_loop(contender), facts)

    call = functools.partial(program, *contender.arguments)

    def run(calls: int) -> None:
        for _ in range(calls):
            jax.block_until_ready(call())

    return Timer(repeated(run), facts, call=call)


def in_a_loop(contender: Contender) -> Callable[[], float]:
    """Time calls inside one compiled loop, with no dispatch, allocation or copy between them.

    This is for a CPU. A GPU's host would wait on every trip.
    """

    def step(_: int, carry: Any) -> Any:
        arguments, _, ballast = lax.optimization_barrier(carry)  # So that nothing is hoisted.
        result = _row_major(contender.function(*_row_major(arguments)))
        if contender.updates:
            arguments, result = [result, *arguments[1:]], None
        # XLA's CPU backend compiles a small loop as one function, in which LLVM sees no barrier and
        # hoists the work. It cannot do so with a sort in the loop.
        return arguments, result, -jnp.sort(ballast)

    arguments = list(contender.arguments)
    like = None if contender.updates else jax.eval_shape(contender.function, *arguments)
    result = jax.tree.map(_zeros_like, like)
    # Donated, or each measurement would begin with a copy of every argument.
    carry = jax.device_put((arguments, result, np.zeros(2)))
    carry = jax.device_put(carry, may_alias=False)
    loop = jax.jit(lambda calls, carry: lax.fori_loop(0, calls, step, carry), donate_argnums=1)

    def run(calls: int) -> None:
        nonlocal carry
        carry = jax.block_until_ready(loop(calls, carry))

    run(1)
    return repeated(run)


def _row_major(arrays: Any) -> Any:
    """Keep a call's layouts. A loop would take LAPACK's, and leave the transposing outside."""

    def constrained(x: Any) -> Any:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if jnp.ndim(x) > 2 else x

    return jax.tree.map(constrained, arrays)


def _zeros_like(x: jax.ShapeDtypeStruct) -> Any:
    """NumPy's where it has the dtype, since JAX's would compile for each shape."""
    return (np if isinstance(x.dtype, np.dtype) else jnp).zeros(x.shape, x.dtype)


def repeated(run: Callable[[int], None]) -> Callable[[], float]:
    """The time of one of `run`'s calls, from enough of them to fill a measurement."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    @functools.cache
    def enough() -> int:
        if seconds(1) > 1 or (each := seconds(1)) > _LONG_SECONDS:
            return 1
        # Starting a loop can cost milliseconds, so add calls until they stop getting cheaper.
        calls = 1
        while (more := seconds(4 * calls)) < 0.8 * each or 8 * calls * more < _MEASUREMENT_SECONDS:
            calls, each = 4 * calls, more
        return max(calls, round(_MEASUREMENT_SECONDS / more))

    return lambda: seconds(enough())
