"""Which matrices take the unrolled path, and which go to LAPACK or cuSOLVER.

`python -m benchmarks.crossovers` measures a column of this table. The path depends on the
matrix's size alone, so the batch around a matrix does not change how it is computed.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import lax

from policysample._types import Array

_Result = TypeVar("_Result")


class Crossover(NamedTuple):
    """The largest size that is unrolled.

    `older_cpu` is for JAX before 0.11.2, which fuses across the barriers between the steps.
    `gpu` serves every backend but the CPU.
    """

    cpu: int
    older_cpu: int
    gpu: int


FACTOR = Crossover(cpu=24, older_cpu=8, gpu=8)
SOLVE_MATRIX = Crossover(cpu=12, older_cpu=8, gpu=8)
SOLVE_VECTOR = Crossover(cpu=24, older_cpu=24, gpu=8)
PRODUCT = Crossover(cpu=24, older_cpu=24, gpu=8)
# Up to this size, one loop gives both the log-determinant and the inverse.
INVERSE = Crossover(cpu=48, older_cpu=0, gpu=0)
EIGH = Crossover(cpu=8, older_cpu=4, gpu=0)


def on_backend(crossover: Crossover, backend: str) -> int:
    """The largest size that this backend unrolls."""
    if backend != "cpu":
        return crossover.gpu
    return crossover.cpu if jax.__version_info__ >= (0, 11, 2) else crossover.older_cpu


def by_size(
    crossover: Crossover,
    size: int,
    unrolled: Callable[..., _Result],
    library: Callable[..., _Result],
    *arrays: Array,
) -> _Result:
    """Apply the path that suits matrices of this size, on the backend that compiles it."""
    on_cpu, on_gpu = (
        unrolled if size <= on_backend(crossover, backend) else library
        for backend in ("cpu", "gpu")
    )
    if on_cpu is on_gpu:
        return on_cpu(*arrays)
    return lax.platform_dependent(*arrays, cpu=on_cpu, default=on_gpu)
