"""The log-determinant and the inverse, from the Cholesky factor."""

from collections.abc import Callable

from policysample._core.arrays import mirror_lower
from policysample._core.types import Array
from policysample._kernels.cholesky import cholesky_factor
from policysample._kernels.cholesky.pivots import Cholesky
from policysample._kernels.linalg.matmul import matmul
from policysample._kernels.linalg.triangles import is_general
from policysample._kernels.logdet.result import Logdet, marked_gradient, marked_value
from policysample._kernels.solve import linear_solve, triangular_inverse


def logdet(a: Array) -> tuple[Array, Array]:
    return _value(a, cholesky_factor(a))


def by_a_product(a: Array) -> Logdet:
    return _with_gradient(a, lambda _, inverse: matmul(inverse.mT, inverse))


def by_two_solves(a: Array) -> Logdet:
    return _with_gradient(a, lambda lower, inverse: linear_solve(lower, inverse, True))


def _value(a: Array, factor: Cholesky) -> tuple[Array, Array]:
    return marked_value(factor.logdet, factor.failed_pivot, is_general(a, factor.mirrored != 0))


def _with_gradient(a: Array, invert: Callable[[Array, Array], Array]) -> Logdet:
    factor = cholesky_factor(a)
    inverse = mirror_lower(invert(factor.lower, triangular_inverse(factor.lower)))
    value, failure = _value(a, factor)
    return Logdet(value, failure, marked_gradient(inverse, value, factor.mirrored != 0))
