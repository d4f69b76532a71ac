"""Which matrices take the unrolled path, and which go to LAPACK or cuSOLVER."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jax import lax

from policysample._types import Array

_Result = TypeVar("_Result")


class Crossover(NamedTuple):
    """The largest matrix size that is unrolled, on a CPU and on any other backend."""

    cpu: int
    gpu: int


FACTOR = Crossover(cpu=16, gpu=8)
SOLVE = Crossover(cpu=16, gpu=8)
PRODUCT = Crossover(cpu=16, gpu=8)


def by_size(
    crossover: Crossover,
    size: int,
    unrolled: Callable[..., _Result],
    library: Callable[..., _Result],
    *arrays: Array,
) -> _Result:
    """Apply the path that suits matrices of this size, on the backend that compiles it."""
    on_cpu, on_gpu = (unrolled if size <= largest else library for largest in crossover)
    if on_cpu is on_gpu:
        return on_cpu(*arrays)
    return lax.platform_dependent(*arrays, cpu=on_cpu, default=on_gpu)
