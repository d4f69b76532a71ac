"""Derivatives at an invalid matrix: NaN where the loss uses its result, and otherwise zero.

A NaN cotangent is normally the `0 * NaN` of a result that the loss leaves out, and counts as
unused. So the gradient of a matrix that was used is a NaN with a payload of its own, and the rule
of the function that made that matrix can tell the two apart.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arrays import identity_like, is_half, upcast, where_rows
from policysample._core.autodiff import is_used, with_transpose
from policysample._core.types import Array
from policysample._kernels.linalg.batches import if_any

_Result = TypeVar("_Result")


def is_invalid(marked: Array) -> Array:
    """Which matrices are invalid, given that such a matrix is NaN throughout."""
    return jnp.isnan(marked[..., :1, :1].sum((-2, -1)))


def with_placeholder(marked: Array) -> tuple[Array, Array]:
    """Replace invalid matrices by the identity, for finite derivatives. Also returns `invalid`."""
    invalid = is_invalid(marked)
    return where_rows(invalid, identity_like(marked), marked), invalid


def _used_nan_bits(dtype: Any) -> np.integer[Any]:
    """A quiet NaN with the first bit of its payload set, which a cast to more bits keeps."""
    info = jnp.finfo(dtype)
    return np.dtype(f"int{info.bits}").type((2 ** (info.nexp + 2) - 1) << (info.nmant - 2))


def used_nan(dtype: Any) -> Array:
    """The gradient of an invalid matrix whose result the loss uses."""
    return lax.bitcast_convert_type(_used_nan_bits(dtype), dtype)


def reaches_loss(cotangent: Array) -> Array:
    """Whether each entry is a nonzero number or `used_nan`."""
    bits = _used_nan_bits(cotangent.dtype)
    return is_used(cotangent) | (lax.bitcast_convert_type(cotangent, bits.dtype) == bits)


def placeholder_gradient(used: Array, dtype: Any) -> Array:
    """The gradient of an invalid matrix."""
    return jnp.where(used, used_nan(dtype), 0)


def result_tangent(invalid: Array, tangent: Array, axes: tuple[int, ...]) -> Array:
    """The last step of a JVP rule, in which finite placeholders stood in for the invalid matrices.

    In either mode, an invalid result gets NaN if its tangent or cotangent is nonzero anywhere along
    `axes`. `invalid` broadcasts to the tangent.
    """
    forward, backward = _markers(invalid, axes)
    return with_transpose(forward, backward, tangent)[0]


def result_cotangent(invalid: Array, cotangent: Array, axes: tuple[int, ...]) -> Array:
    """The transpose of `result_tangent`, as the first step of a VJP rule."""
    forward, backward = _markers(invalid, axes)
    return with_transpose(backward, forward, cotangent)[0]


def _markers(invalid: Array, axes: tuple[int, ...]) -> list[Callable[[Array], list[Array]]]:
    """The functions that mark a tangent, and a cotangent."""

    def marker(is_nonzero: Callable[[Array], Array]) -> Callable[[Array], list[Array]]:
        def mark(x: Array, invalid: Array) -> Array:
            used = is_nonzero(x).any(axes, keepdims=True)
            return jnp.where(invalid, jnp.where(used, jnp.nan, jnp.zeros_like(x)), x)

        return lambda x: [if_any(invalid, mark, x, invalid) if axes else mark(x, invalid)]

    return [marker(lambda tangent: tangent != 0), marker(reaches_loss)]


def argument_tangent(tangent: Array) -> Array:
    """The first step of that rule. In reverse mode it turns the gradient's NaN into `used_nan`."""

    def relabel(x: Array) -> list[Array]:
        # As integers, since XLA computes with bfloat16 through casts that drop the payload.
        bits = _used_nan_bits(x.dtype)
        words = jnp.where(jnp.isnan(x), bits, lax.bitcast_convert_type(x, bits.dtype))
        return [lax.bitcast_convert_type(words, x.dtype)]

    return with_transpose(lambda x: [x], relabel, tangent)[0]


def upcast_argument(a: Array) -> Array:
    """`upcast`, whose gradient keeps `used_nan` when it is cast down to 16 bits."""
    return upcast(_relabeled(a)) if is_half(a.dtype) else upcast(a)


@jax.custom_jvp
def _relabeled(a: Array) -> Array:
    return a


_relabeled.defjvps(lambda tangent, *_: argument_tangent(tangent))


def with_derivatives_of(
    formula: Callable[..., _Result], f: Callable[..., _Result]
) -> Callable[..., _Result]:
    """`f`, differentiated as `formula`, which computes the same with finite placeholders."""
    run = jax.custom_jvp(f)
    run.defjvp(lambda primals, tangents: (run(*primals), jax.jvp(formula, primals, tangents)[1]))
    return run
