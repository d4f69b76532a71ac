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
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import identity_like, symmetrize, where_rows
from policysample._core.checks import check
from policysample._core.errors import public, type_error, user_code, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.eigh import symmetric_eigh
from policysample._kernels.linalg.invalid import (
    argument_tangent,
    result_tangent,
    upcast_argument,
    with_placeholder,
)
from policysample._kernels.linalg.matmul import matmul

# `f` is trusted to this many rounding steps.
_ROUNDING_STEPS = 4


class _Points(NamedTuple):
    """Eigenvalues, and `f` with its first two derivatives at each."""

    x: Array
    f: Array
    first: Array
    second: Array  # Times `unit`, which keeps it in range where `x` is very large or small.
    unit: Array


@public
def funm(a: ArrayLike, f: Callable[[Array], Array]) -> Array:
    """A function of symmetric matrices: `V @ diag(f(w)) @ V.mT`, where `w, V = eigh(a)`.

    Unlike that expression, it has correct first and second derivatives at repeated and close
    eigenvalues. A third derivative raises an error. One that needs an infinite derivative of `f`,
    as of `jnp.sqrt` at 0, is NaN.

    Args:
        a: matrices, `[..., n, n]`, which are symmetrized as `(a + a.mT) / 2`.
        f: an elementwise JAX function, such as `jnp.log`, which is given the eigenvalues
            `[..., n]`. Values that it closes over can be differentiated too.

    Returns:
        The matrices `[..., n, n]`, in the dtype of `a`. If a matrix or any `f(w)` is not finite,
        that matrix gives NaN.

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
        mapped = f(values)
    if jnp.shape(mapped) != values.shape or jnp.iscomplexobj(mapped):
        raise value_error(
            f"f must be real and elementwise, but it turned {jax.typeof(values).str_short()} "
            f"into {jax.typeof(mapped).str_short()}"
        )
    if not any(isinstance(x, jax.core.Tracer) for x in (a, mapped)):
        # No derivative can be asked for, and each eager step of one would compile.
        return _expand(a, vectors, invalid, jnp.asarray(mapped, values.dtype))
    points = _points(f, values)
    return _expand(a, vectors, invalid, points.f, points)


def _points(f: Callable[[Array], Array], x: Array) -> _Points:
    derivative = _derivative(f)
    value, first, second = (_where_finite(g, x) for g in (f, derivative, _derivative(derivative)))
    step = float(jnp.finfo(x.dtype).eps) ** (1 / 3)
    above, below = x * (1 + step), x * (1 - step)
    rise = _where_finite(derivative, above) - _where_finite(derivative, below)
    return _repaired(_Points(x, value, first, second, x), f(above) == f(below), rise / (2 * step))


@jax.jit
def _repaired(points: _Points, is_flat: Array, x_times_second: Array) -> _Points:
    """Repair the derivatives that autodiff loses, from `f` and `f'` on either side."""
    x, f, first, second, _ = points
    # As in sqrt(maximum(x, 0)) below zero, where autodiff gives `0 * inf`.
    is_flat &= jnp.isnan(first) & (x != 0)
    first, second = (jnp.where(is_flat, 0, y) for y in (first, second))
    # Out here a power of `x` may overflow, as in the second derivative of log at 1e20.
    tiny, size = float(jnp.finfo(x.dtype).smallest_normal), jnp.abs(x)
    is_extreme = is_positive(size) & ((size < tiny**0.25) | (size > tiny**-0.25)) & ~is_flat
    unit = jnp.where(is_extreme, jnp.clip(size, tiny**0.75, tiny**-0.75), 1)
    is_lost = is_extreme & ~(is_positive(jnp.abs(second)) & jnp.isfinite(second))
    estimate = x_times_second * (unit / jnp.where(is_lost, x, 1))
    return _Points(x, f, first, jnp.where(is_lost, estimate, second * unit), unit)


def _where_finite(f: Callable[[Array], Array], x: Array) -> Array:
    """`f(x)`. An entry that is not finite adds no NaN to the gradient of what `f` closes over."""
    value = lax.stop_gradient(f(x))
    finite = jnp.isfinite(value)
    return jnp.where(finite, f(jnp.where(finite, x, 1)), value).astype(x.dtype)


def _derivative(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return jax.grad(lambda x: f(x).astype(x.dtype).sum())


@jax.jit
def _decompose(a: Array) -> tuple[Array, Array, Array]:
    values, vectors = symmetric_eigh(lax.stop_gradient(upcast_argument(a)))
    vectors, invalid = with_placeholder(vectors)
    return where_rows(invalid, 1, values), vectors, invalid


@jax.jit
def _expand(
    a: Array, vectors: Array, invalid: Array, f: Array, points: _Points | None = None
) -> Array:
    check("the matrix holds NaN or inf", lambda: invalid, place="at batch index")
    undefined = ~jnp.isfinite(f).all(-1)
    check("f is not finite at an eigenvalue", lambda: undefined, place="at batch index")
    invalid |= undefined
    series = identity_like(vectors) * jnp.where(jnp.isfinite(f), f, 0)[..., None]
    if points is not None:
        bad_first, bad_second = (where_rows(invalid, False, ~jnp.isfinite(y)) for y in points[2:4])
        points = _Points(*(jnp.where(jnp.isfinite(y), y, 1) for y in points))
        bad_first = bad_first[..., None] & (points.x[..., :, None] == points.x[..., None, :])
        change = _change(upcast_argument(a), vectors, bad_first)
        second_term = _second_term(change, points, bad_second)
        series = series + _first_differences(points) * change + second_term
    return _marked(symmetrize(matmul(vectors, series, vectors.mT)), invalid).astype(a.dtype)


def _zeros_from(like: Array, *others: Array) -> Array:
    """Zeros that `vmap` maps if it maps any of these, as JAX needs of a result whose tangent is."""
    return jnp.where(False, sum((x.astype(like.dtype) for x in others), like), 0)


@jax.custom_jvp
def _change(a: Array, vectors: Array, bad_first: Array) -> Array:
    """The series' `d`, whose `bad_first` entries meet an infinite derivative of `f`."""
    return _zeros_from(a, vectors, bad_first)


@_change.defjvp
def _change_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    _, vectors, bad_first = primals
    tangent = matmul(vectors.mT, symmetrize(argument_tangent(tangents[0])), vectors)
    return _change(*primals), result_tangent(bad_first, tangent, ())


@jax.custom_jvp
def _marked(result: Array, invalid: Array) -> Array:
    return where_rows(invalid, jnp.nan, result)


@_marked.defjvp
def _marked_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _marked(*primals), result_tangent(primals[1][..., None, None], tangents[0], (-2, -1))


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
        bend = p.unit * jnp.abs(p.first / jnp.where(p.second == 0, jnp.inf, p.second))
        return jnp.abs(p.f) + jnp.abs(p.first) * (jnp.abs(p.x) + jnp.minimum(bend, 1))

    sizes = list(map(size, points))
    return _ROUNDING_STEPS * jnp.finfo(sizes[0].dtype).eps * functools.reduce(jnp.add, sizes)


def _difference(p: _Points, q: _Points) -> Array:
    """`f[p, q]`, a first divided difference. Its limit is the corrected trapezoid rule."""
    run = q.x - p.x
    limit = (p.first + q.first) / 2 - (run / q.unit * q.second - run / p.unit * p.second) / 12
    return _quotient(q.f - p.f, run, _rounding(p, q), limit)


def _first_differences(points: _Points) -> Array:
    """`f[i, j]`, as `[..., n, n]`."""
    rows, columns = (_Points(*(jnp.expand_dims(x, axis) for x in points)) for axis in (-1, -2))
    return _difference(rows, columns)


def _second_differences(points: _Points, bad_second: Array) -> tuple[Array, Array]:
    """`f[i, k, j]` times a unit, and that unit, as `[..., n, n, n]`. It divides by the widest gap.

    `bad_second` is where `f` has no finite second derivative.
    """
    ascending = jnp.sort(jnp.indices(points.x.shape[-1:] * 3), 0)
    p, q, r = (_Points(*(x[..., indices] for x in points)) for indices in ascending)
    run, unit = r.x - p.x, jnp.maximum(jnp.maximum(p.unit, q.unit), r.unit)
    rounding = _rounding(p, q, r) / jnp.where(run == 0, 1, run)
    limit = functools.reduce(jnp.add, (x.second * (unit / x.unit) for x in (p, q, r))) / 6
    limit = jnp.where(bad_second[..., ascending[0]] & (run == 0), jnp.nan, limit)
    return _quotient(_difference(q, r) - _difference(p, q), run / unit, rounding, limit), unit


@jax.custom_jvp
def _second_term(change: Array, points: _Points, bad_second: Array) -> Array:
    """The series' quadratic term. Its value and its first derivative are zero."""
    return _zeros_from(change, *(x[..., None] for x in (*points, bad_second)))


@_second_term.defjvp
def _second_term_jvp(
    primals: tuple[Array, _Points, Array], tangents: tuple[Array, _Points, Array]
) -> tuple[Array, Array]:
    change, points, bad_second = primals

    def equations(unknowns: Array) -> Array:
        tangent, term = unknowns
        differences, unit = _second_differences(points, bad_second)
        weights = differences * (_differentiable_once(change)[..., None] / unit)
        half = (weights * tangent[..., None, :, :]).sum(-2)
        return jnp.stack([tangent, term - half - half.mT])

    # JAX evaluates the equations only to differentiate their solution, so a first derivative never
    # forms the n**3 second differences.
    right_side, solve = jnp.stack([tangents[0], jnp.zeros_like(change)]), lambda _, side: side
    _, term = lax.custom_linear_solve(equations, right_side, solve, solve)
    return _second_term(*primals), term


@jax.custom_jvp
def _differentiable_once(x: Array) -> Array:
    return x


@jax.custom_jvp
def _last_derivative(x: Array) -> Array:
    return jnp.ones_like(x)


def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError("linalg.funm: only its first and second derivatives are defined")


_differentiable_once.defjvps(lambda tangent, _, x: tangent * _last_derivative(x))
_last_derivative.defjvp(_refuse)
