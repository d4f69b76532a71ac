"""Time compiled, warm calls, with the contenders interleaved."""

import dataclasses
import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.case import Contender

# Below this, Python's dispatch would show, so the calls run inside one compiled loop.
_LOOP_BELOW_SECONDS = 500e-6
_ROUND_SECONDS = 0.03


@dataclasses.dataclass
class Timer:
    """`run(n)` makes `n` calls and waits for them. The rest is what has been measured."""

    run: Callable[[int], object]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    error: float | None = None
    seconds: list[float] = dataclasses.field(default_factory=list)

    def summary(self) -> dict[str, float | None]:
        """The median, and the interquartile range as a share of it."""
        low, median, high = np.percentile(self.seconds, [25, 50, 75])
        return {
            "microseconds": float(median * 1e6),
            "spread": float((high - low) / median),
            "compile_seconds": self.compile_seconds,
            "temporary_bytes": self.temporary_bytes,
            "error": self.error,
        }


def jax_timer(contender: Contender) -> Timer:
    """Compile a contender from cold, check its result, and choose how to call it."""
    function, arguments = contender.function, tuple(contender.arguments)
    jax.clear_caches()
    start = time.perf_counter()
    donated = (0,) if contender.updates else ()
    compiled = jax.jit(function, donate_argnums=donated).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    if contender.updates:
        return Timer(_in_place(function, *arguments), compile_seconds, memory.temp_size_in_bytes)
    result = jax.block_until_ready(compiled(*arguments))
    error = contender.error(result) if contender.error else None

    def call_by_call(calls: int) -> None:
        for _ in range(calls):
            jax.block_until_ready(compiled(*arguments))

    quick = any(_seconds_a_call(call_by_call, 1) < _LOOP_BELOW_SECONDS for _ in range(3))
    run = _in_a_loop(function, arguments, result) if quick else call_by_call
    return Timer(run, compile_seconds, memory.temp_size_in_bytes, error)


def _in_a_loop(
    function: Callable[..., Any], arguments: Any, result: Any
) -> Callable[[int], object]:
    def step(_: int, carry: Any) -> Any:
        inputs, _, ballast = lax.optimization_barrier(carry)  # So that nothing is hoisted.
        return inputs, function(*inputs), -jnp.sort(ballast)

    def loop(calls: int, carry: Any) -> Any:
        return lax.fori_loop(0, calls, step, carry)[1:]

    # XLA's CPU backend compiles a small loop as one function, in which LLVM sees no barrier and
    # hoists the work. It cannot do so with a sort in the loop.
    carry = (arguments, result, jnp.zeros(2))
    compiled = jax.jit(loop).lower(1, carry).compile()
    return lambda calls: jax.block_until_ready(compiled(calls, carry))


def _in_place(function: Callable[..., Any], state: Any, *rest: Any) -> Callable[[int], object]:
    def step(_: int, carry: Any) -> Any:
        state, rest = lax.optimization_barrier(carry)
        return function(state, *rest), rest

    loop = jax.jit(
        lambda state, *args: lax.fori_loop(0, args[0], step, (state, args[1:]))[0], donate_argnums=0
    )

    def run(calls: int) -> None:
        nonlocal state
        state = jax.block_until_ready(loop(state, calls, *rest))

    return run


def torch_timer(contender: Contender) -> Timer:
    """Queue eager PyTorch calls on the device that JAX uses."""
    torch = importlib.import_module("torch")
    tensors = [torch.from_dlpack(jnp.copy(x)) for x in contender.arguments]

    def run(calls: int) -> None:
        for _ in range(calls):
            contender.function(torch, *tensors)
        if jax.default_backend() == "gpu":
            torch.cuda.synchronize()

    return Timer(run)


def interleave(timers: list[Timer], rounds: int) -> None:
    """Give every timer one measurement a round, so that drift in the machine hits all alike."""
    counts = [_calls_for_a_round(timer) for timer in timers]
    for _ in range(rounds):
        for timer, calls in zip(timers, counts, strict=True):
            timer.seconds.append(_seconds_a_call(timer.run, calls))


def _calls_for_a_round(timer: Timer) -> int:
    timer.run(1)
    calls = 1
    while (seconds := _seconds_a_call(timer.run, calls)) * calls < _ROUND_SECONDS / 4:
        calls *= 4
    return max(1, round(_ROUND_SECONDS / seconds))


def _seconds_a_call(run: Callable[[int], object], calls: int) -> float:
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls
