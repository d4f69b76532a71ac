"""Value checks, which `checked` switches on and which otherwise leave no trace in a program."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arrays import upcast
from policysample._core.errors import checking_thread, with_caller
from policysample._core.types import Array, Shape

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_first_failure: dict[int, str] = {}
# Whether checks report in the program's order, which JAX cannot do across several devices.
_in_order = jax.make_user_context(False)


class CheckError(ValueError):
    """A wrong value, found under `checked`. The message names the function, cause and row."""


def checked(f: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Return `f` with value checks on, also through `jit`, `vmap`, `scan` and `grad` inside it.

    Compiled code cannot raise, so a wrong value normally gives NaN or action -1 in its row.
    The returned function runs `f` to its end and then raises for the first check in the program
    that failed, and its first such row. If `f` spans several devices, it may be any failed check.
    It goes outermost: `checked(jit(f))`, never `jit(checked(f))`.

    Args:
        f: any function that calls this library.

    Returns:
        A function with the same arguments and results.

    Raises:
        CheckError: from the returned function, naming the cause and the place.

    Examples:
        >>> ps.checked(jax.jit(ps.gather))(jnp.zeros((2, 3)), jnp.array([0, 3]))
        Traceback (most recent call last):
        policysample._core.checks.CheckError: gather: index 3 is out of range for 3 entries
        (indices are 0-based), in row 1
    """

    @functools.wraps(f, updated=())
    def run(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        thread = threading.get_ident()
        try:
            with checking_thread(thread):
                result = _in_order_if_possible(f, args, kwargs)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
                raise TypeError(
                    "checked: must go outermost, since traced code cannot raise; "
                    "write checked(jit(f)), not jit(checked(f)), and likewise for vmap and grad"
                )
            jax.block_until_ready(result)
        finally:
            jax.effects_barrier()
            failure = _first_failure.pop(thread, None)
        if failure is not None:
            raise CheckError(failure)
        return result

    return run


def _in_order_if_possible(f: Callable[..., _Result], args: Any, kwargs: Any) -> _Result:
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
    if all(jax.typeof(x).sharding.mesh.size <= 1 for x in arrays):
        try:
            with _in_order(True):
                return f(*args, **kwargs)
        except ValueError as error:
            # `f` shards its own arrays, which shows only when JAX refuses to compile it.
            if "ordered effects are not supported" not in str(error):
                raise
    return f(*args, **kwargs)


def unchecked() -> contextlib.AbstractContextManager[None]:
    """Turn checks off, around a call whose rows are not the caller's."""
    return checking_thread(None)


def check(
    problem: str,
    failed: Callable[[], Array],
    detail: Callable[[], Array] | None = None,
    *,
    place: str = "in row",
) -> None:
    """Under `checked`, report the first row in which `failed()` is true.

    `{}` in `problem` stands for that row's entry of the integer array `detail()`.
    Both are callables, so that nothing is traced while checks are off.
    """
    thread = checking_thread.value
    if thread is None or (rows := failed()).size == 0:
        return
    row = jnp.argmax(rows.ravel())
    value = row if detail is None else detail().ravel()[row]
    report = functools.partial(_record, thread, with_caller(problem), place, rows.shape)
    first = _first_mapped(rows.any(), row, value, jnp.int32(-1))
    jax.debug.callback(report, *first, ordered=_in_order.value)


def check_no_nan(**arrays: Array) -> None:
    """Under `checked`, report the first row of a named array `[..., D]` that holds NaN."""
    for name, x in arrays.items():
        check(f"{name} holds NaN", functools.partial(_nan_rows, x))


def check_logits(logits: Array, name: str = "logits") -> None:
    """Under `checked`, report rows that describe no categorical distribution."""
    check(f"{name} hold NaN", lambda: _nan_rows(logits))
    check(f"{name} hold +inf", lambda: (upcast(logits) == jnp.inf).any(-1))
    check(f"no legal action: all {name} are -inf", lambda: (upcast(logits) == -jnp.inf).all(-1))


def _nan_rows(x: Array) -> Array:
    return jnp.isnan(jnp.atleast_1d(x)).any(-1)


@jax.custom_batching.custom_vmap
def _first_mapped(failed: Array, row: Array, value: Array, call: Array) -> tuple[Array, ...]:
    """Under `vmap`, keep only the first failing call: a mapped callback is unrolled."""
    return failed, row, value, call


@_first_mapped.def_vmap
def _first_mapped_rule(
    size: int, batched: list[bool], *report: Array
) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
    # One more call that never fails keeps an empty mapped axis valid.
    failed, row, value, _ = (jnp.pad(jnp.broadcast_to(part, size), (0, 1)) for part in report)
    call = jnp.argmax(failed).astype(jnp.int32)
    return _first_mapped(failed[call], row[call], value[call], call), (False,) * 4


def _record(thread: int, problem: str, place: str, shape: Shape, *report: np.ndarray) -> None:
    failed, row, value, call = map(int, report)
    if not failed:
        return
    message = problem.format(value)
    if shape:
        index = tuple(map(int, np.unravel_index(row, shape)))
        message += f", {place} {index[0] if len(index) == 1 else index}"
    if call >= 0:
        message += f", in mapped call {call}"
    _first_failure.setdefault(thread, message)
