"""What the operations' tables are made of: conditions on a matrix's size, and the kernels' rows."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from policysample._core.types import Array
from policysample._kernels.dispatch import Implementation, lazily
from policysample._kernels.xla.backend import CPU_KEEPS_BARRIERS, may_be_sharded

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

# On fewer matrices, unrolled code takes hundreds of calls to win back its compilation.
LEAST_EAGER_BATCH = 2048

_prefers_library = jax.make_user_context(False)  # It is part of jit's cache key.


def batch_size(a: Array) -> int:
    """The number of matrices. A symbolic number, as in `jax.export`, counts as 1."""
    count = math.prod(a.shape[:-2])
    return 1 if jax.export.is_symbolic_dim(count) else count


def up_to(largest: int) -> Callable[..., bool]:
    """A row's `fits`: matrices of at most this size."""
    return lambda a, *_, **__: a.shape[-1] <= largest


def crossover(
    largest: int, *, older: int | None = None, smallest: int = 1, least_batch: int = 0
) -> Callable[..., bool]:
    """A row's `default`: matrices of these sizes, except in a small eager call.

    `older` is the size for a CPU before jax 0.11.2, which fuses across the barriers between steps.
    A row with a `least_batch` works in tiles, so it is also no default on several devices.
    """
    limit = largest if older is None or CPU_KEEPS_BARRIERS else older

    def is_default(a: Array, *_: Any, **__: Any) -> bool:
        if least_batch and (batch_size(a) < least_batch or may_be_sharded()):
            return False
        return smallest <= a.shape[-1] <= limit and not _prefers_library.value

    return is_default


def either(*conditions: Callable[..., bool]) -> Callable[..., bool]:
    return lambda *arrays, **options: any(holds(*arrays, **options) for holds in conditions)


def kernels(package: str, function: str, fits: Callable[..., bool]) -> list[Implementation]:
    """The rows of a Mosaic kernel: reading its arrays directly, or through shared memory."""
    return [
        Implementation(name, "mosaic", lazily(f"{package}.mosaic", function, staged=staged), fits)
        for name, staged in [("direct", False), ("staged", True)]
    ]


def quick_when_eager(f: Callable[_Args, _Result], axes: int = 2) -> Callable[_Args, _Result]:
    """Have `f` unroll nothing when it is given a few matrices, none of them traced.

    That also holds for what `f` calls. Each matrix is the last `axes` axes of an argument.
    """

    @functools.wraps(f)
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        leaves = jax.tree.leaves((args, kwargs))
        is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
        batch = max((math.prod(np.shape(x)[:-axes]) for x in leaves), default=0)
        with _prefers_library(
            _prefers_library.value or (not is_traced and batch < LEAST_EAGER_BATCH)
        ):
            return f(*args, **kwargs)

    return call
