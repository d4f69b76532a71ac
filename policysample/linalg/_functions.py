"""A scalar function of symmetric matrices, with derivatives that need no gap between eigenvalues.

In the eigenbasis of `a`, with `f[...]` the divided differences of `f` at the eigenvalues,

    f(a + d)_ij = f[i] I_ij + f[i, j] d_ij + sum_k f[i, k, j] d_ik d_kj + ...

`d` here is zero, and carries the derivatives of `a`. So the eigenvectors are never differentiated.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_square
from policysample._core.broadcasting import where_rows
from policysample._core.checks import check
from policysample._core.dtypes import upcast
from policysample._core.errors import public, type_error, user_code, value_error
from policysample._core.matrices import identity_like, symmetrize
from policysample._core.types import Array, ArrayLike
from policysample._kernels.linalg.crossovers import quick_when_eager
from policysample._kernels.linalg.eigh import symmetric_eigh
from policysample._kernels.linalg.matmul import matmul

# `f` is trusted to this many rounding steps.
_ROUNDING_STEPS = 4


class _Points(NamedTuple):
    """Eigenvalues, and `f` with its first two derivatives at each."""

    x: Array
    f: Array
    slope: Array
    curvature: Array


@public
@quick_when_eager
def funm(a: ArrayLike, f: Callable[[Array], Array]) -> Array:
    """A function of symmetric matrices: `V @ diag(f(w)) @ V.mT`, where `w, V = eigh(a)`.

    Unlike that expression, it has correct first and second derivatives at repeated and close
    eigenvalues. A third derivative raises an error. Where `f` has no finite derivative, as
    `jnp.sqrt` at 0, zero stands in for it.

    Args:
        a: matrices, `[..., n, n]`, which are symmetrized as `(a + a.mT) / 2`.
        f: an elementwise JAX function, such as `jnp.log`, which is given the eigenvalues
            `[..., n]`. Values that it closes over can be differentiated too.

    Returns:
        The matrices `[..., n, n]`, in the dtype of `a`. If a matrix or any `f(w)` is not finite,
        that matrix gives NaN, with a zero gradient.

    Examples:
        >>> print(jax.grad(lambda a: ps.linalg.funm(a, jnp.log).sum())(2 * jnp.eye(2)))
        [[0.5 0.5]
         [0.5 0.5]]
    """
    a = as_square("a", a)
    if not callable(f):
        raise type_error(f"f must be a function such as jnp.exp, got {f!r}")
    values, vectors, invalid = _decompose(a)
    with user_code():
        of_values = f(values)
    if jnp.shape(of_values) != values.shape or jnp.iscomplexobj(of_values):
        raise value_error(
            f"f must be real and elementwise, but it turned {jax.typeof(values).str_short()} "
            f"into {jax.typeof(of_values).str_short()}"
        )
    if not any(isinstance(x, jax.core.Tracer) for x in (a, of_values)):
        # No derivative can be asked for, and each eager step of one would compile.
        return _expand(a, vectors, invalid, values, jnp.asarray(of_values, values.dtype))
    slope = _derivative(f)
    found = (_where_finite(g, values) for g in (f, slope, _derivative(slope)))
    return _expand(a, vectors, invalid, values, *found)


def _where_finite(f: Callable[[Array], Array], x: Array) -> Array:
    """`f(x)`. An entry that is not finite adds no NaN to the gradient of what `f` closes over."""
    value = lax.stop_gradient(f(x))
    finite = jnp.isfinite(value)
    return jnp.where(finite, f(jnp.where(finite, x, 1)), value).astype(x.dtype)


def _derivative(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return jax.grad(lambda x: f(x).astype(x.dtype).sum())


@jax.jit
def _decompose(a: Array) -> tuple[Array, Array, Array]:
    values, vectors, invalid = symmetric_eigh(lax.stop_gradient(symmetrize(upcast(a))))
    # At the stand-in's zeros, `f` could give NaN to the gradient of what it closes over.
    return where_rows(invalid, 1, values), vectors, invalid


@jax.jit
def _expand(a: Array, vectors: Array, invalid: Array, x: Array, f: Array, *slopes: Array) -> Array:
    check("the matrix holds NaN or inf", lambda: invalid, place="at batch index")
    undefined = ~jnp.isfinite(f).all(-1)
    check("f is not finite at an eigenvalue", lambda: undefined, place="at batch index")
    invalid |= undefined
    x, f, *derivatives = (jnp.where(jnp.isfinite(y), y, 0) for y in (x, f, *slopes))
    series = identity_like(vectors) * f[..., None]
    if derivatives:
        points, matrix = _Points(x, f, *derivatives), where_rows(invalid, 0, symmetrize(upcast(a)))
        change = matmul(vectors.mT, matrix - lax.stop_gradient(matrix), vectors)
        series = series + _first_differences(points) * change + _second_term(change, points)
    result = symmetrize(matmul(vectors, series, vectors.mT))
    return where_rows(invalid, jnp.nan, result).astype(a.dtype)


def _quotient(rise: Array, run: Array, rounding: Array, limit: Array) -> Array:
    """`rise / run`, or its `limit` for a short run wherever that is as good.

    The limit is as good if it predicts the rise to within the rise's own rounding error.
    """
    is_as_good = (run == 0) | (jnp.abs(limit * run - rise) <= rounding)
    return jnp.where(is_as_good, limit, rise / jnp.where(is_as_good, 1, run))


def _rounding(*points: _Points) -> Array:
    """The rounding error of a sum or difference of `f` at these points."""

    def size(p: _Points) -> Array:
        # A function such as log(1 + x) rounds its argument on the scale over which it bends.
        bend = jnp.abs(p.slope / jnp.where(p.curvature == 0, jnp.inf, p.curvature))
        return jnp.abs(p.f) + jnp.abs(p.slope) * (jnp.abs(p.x) + jnp.minimum(bend, 1))

    sizes = list(map(size, points))
    return _ROUNDING_STEPS * jnp.finfo(sizes[0].dtype).eps * functools.reduce(jnp.add, sizes)


def _difference(p: _Points, q: _Points) -> Array:
    """`f[p, q]`, the mean slope between two points. The limit is the corrected trapezoid rule."""
    run = q.x - p.x
    limit = (p.slope + q.slope) / 2 - run * (q.curvature - p.curvature) / 12
    return _quotient(q.f - p.f, run, _rounding(p, q), limit)


def _first_differences(points: _Points) -> Array:
    """`f[i, j]`, as `[..., n, n]`."""
    rows, columns = (_Points(*(jnp.expand_dims(x, axis) for x in points)) for axis in (-1, -2))
    return _difference(rows, columns)


def _second_differences(points: _Points) -> Array:
    """`f[i, k, j]`, as `[..., n, n, n]`. It divides by the widest of the three gaps."""
    ascending = jnp.sort(jnp.indices(points.x.shape[-1:] * 3), 0)
    p, q, r = (_Points(*(x[..., indices] for x in points)) for indices in ascending)
    run = r.x - p.x
    rounding = _rounding(p, q, r) / jnp.where(run == 0, 1, run)
    limit = (p.curvature + q.curvature + r.curvature) / 6
    return _quotient(_difference(q, r) - _difference(p, q), run, rounding, limit)


@jax.custom_jvp
def _second_term(change: Array, points: _Points) -> Array:
    """The series' quadratic term. Its value and its first derivative are zero."""
    return jnp.zeros_like(change)


@_second_term.defjvp
def _second_term_jvp(
    primals: tuple[Array, _Points], tangents: tuple[Array, _Points]
) -> tuple[Array, Array]:
    change, points = primals

    def equations(unknowns: Array) -> Array:
        tangent, term = unknowns
        weights = _second_differences(points) * _differentiable_once(change)[..., None]
        half = (weights * tangent[..., None, :, :]).sum(-2)
        return jnp.stack([tangent, term - half - half.mT])

    # JAX evaluates the equations only to differentiate their solution, so a first derivative never
    # forms the n**3 second differences.
    right_side, solve = jnp.stack([tangents[0], jnp.zeros_like(change)]), lambda _, side: side
    _, term = lax.custom_linear_solve(equations, right_side, solve, solve)
    return _second_term(change, points), term


@jax.custom_jvp
def _differentiable_once(x: Array) -> Array:
    return x


@jax.custom_jvp
def _last_slope(x: Array) -> Array:
    return jnp.ones_like(x)


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError("linalg.funm: only its first and second derivatives are defined")


_differentiable_once.defjvps(lambda tangent, _, x: tangent * _last_slope(x))
_last_slope.defjvp(_refuse)
