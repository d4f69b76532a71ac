"""What the hand-written derivative rules share, and forward mode for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import JVPTracer

from policysample._core.arrays import promote_and_broadcast, where_rows
from policysample._core.types import Array, PyTree

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def is_used(cotangent: Array) -> Array:
    """Whether the loss weighs this output.

    A NaN cotangent counts as unused: it is the `0 * NaN` that arrives when an invalid row passes
    through a nonlinear function and is then left out.
    """
    return jnp.abs(cotangent) > 0


def nan_if_used(gradient: Array, invalid: Array, used: Array) -> Array:
    """Give invalid rows a NaN gradient where the loss uses them, and zero where it does not.

    `invalid` and `used` have the batch shape, which leads the gradient's.
    """
    placeholder = jnp.where(used, jnp.nan, jnp.zeros((), gradient.dtype))
    return where_rows(
        invalid, jnp.expand_dims(placeholder, range(used.ndim, gradient.ndim)), gradient
    )


def with_transpose(
    forward: Callable[..., Sequence[Array]],
    backward: Callable[..., Sequence[Array]],
    *tangents: Array,
) -> tuple[Array, ...]:
    """`forward(*tangents)` in a JVP rule, where reverse mode applies `backward` to the cotangents.

    Unlike a `custom_vjp`, this leaves forward mode working. Neither function is differentiated, so
    they may only clear or mark entries. All the arrays have one type.
    """

    def stacked(f: Callable[..., Sequence[Array]]) -> Callable[[Any, Array], Array]:
        return lambda _, x: jnp.stack(f(*jnp.unstack(x)))

    # As separate operands, they have no second derivative on jax 0.10.2 if one is constant.
    solution = lax.custom_linear_solve(
        lambda x: x, jnp.stack(tangents), stacked(forward), stacked(backward)
    )
    return jnp.unstack(solution)


def nan_safe(f: Callable[..., _Result], *arguments: PyTree, axes: int = 0) -> _Result:
    """`f(*arguments)`, with no `0 * NaN` in the gradient of a row that the loss leaves out.

    The arguments have one shape of rows, then `axes` axes of their own, and the results start with
    those rows. With no such axes, the arguments are first promoted and broadcast.
    """
    leaves, structure = jax.tree.flatten(arguments)
    leaves, own = leaves if axes else promote_and_broadcast(*leaves), tuple(range(-axes, 0))
    # Make each argument depend on all, or `vmap` sums a shared one's cotangents before the gate.
    rows = functools.reduce(jnp.add, (lax.stop_gradient(x).sum(own, keepdims=True) for x in leaves))
    leaves = [x + jnp.where(False, rows, 0) for x in leaves]
    if axes:
        gated = [_gate([x]) for x in leaves]
        leaves = [x for (x,), _ in gated]
        zero = functools.reduce(jnp.add, (x.sum(own) for _, x in gated))
    else:
        leaves, zero = _gate(leaves)
    results = f(*jax.tree.unflatten(structure, leaves))

    def watched(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return x + jnp.expand_dims(zero, range(zero.ndim, x.ndim)).astype(x.dtype)

    return jax.tree.map(watched, results)


@jax.custom_jvp
def _gate(arrays: list[Array]) -> tuple[list[Array], Array]:
    """The arrays, and zeros to add to each result, whose cotangent shows which entries are used."""
    # Under `vmap`, JAX needs the zeros to be mapped if their tangent is.
    return arrays, jnp.where(False, functools.reduce(jnp.add, arrays), 0)


@functools.partial(_gate.defjvp, symbolic_zeros=True)
def _gate_jvp(primals: tuple[list[Array]], tangents: tuple[list[Any]]) -> Any:
    def forward(zero: Array, *arrays: Array) -> list[Array]:
        return [jnp.zeros_like(zero), *arrays]

    def backward(used: Array, *arrays: Array) -> list[Array]:
        return forward(used, *(jnp.where((used == 0) & ~jnp.isfinite(x), 0, x) for x in arrays))

    moving = {i: x for i, x in enumerate(*tangents) if not isinstance(x, SymbolicZero)}
    # JAX transposes only what depends on the tangents, so the zeros start as one of them.
    zero, *passed = with_transpose(forward, backward, next(iter(moving.values())), *moving.values())
    moved = dict(zip(moving, passed, strict=True))
    return _gate(*primals), ([moved.get(i, x) for i, x in enumerate(*tangents)], zero)


def with_gradient_of(x: Array, value: Array) -> Array:
    """Exactly `value`, with the derivatives of `x`."""
    return jax.lax.stop_gradient(value) + (x - jax.lax.stop_gradient(x))


def forward_mode(f: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Return `f` fit for `jax.jvp` and `jax.jacfwd`, by transposing its VJP.

    JAX refuses forward mode through a `custom_vjp`, which many of this library's functions hold. It
    shows where `f` calls them inside a `jit`, `vmap` or `scan`. `jax.hessian` needs no help.
    Pass whatever is differentiated as an argument, not through a closure.

    Args:
        f: any function that `jax.vjp` can differentiate.

    Returns:
        A function with the same arguments and results.

    Examples:
        >>> f = ps.forward_mode(ps.log_softmax)
        >>> print(jax.jvp(f, (jnp.zeros(2),), (jnp.array([1.0, 0.0]),))[1])
        [ 0.5 -0.5]
    """

    @functools.wraps(f, updated=())
    def run(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def call(arrays: dict[int, Array]) -> _Result:
            merged = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(structure, merged)
            return f(*args, **kwargs)

        with_jvp = jax.custom_jvp(call)
        with_jvp.defjvp(functools.partial(_jvp_from_vjp, call))
        return with_jvp(arrays)

    return run


def in_either_mode(f: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Have an `f` that holds a `custom_vjp` take `forward_mode` when `jax.jvp` hands it a tangent.

    Inside a `jit`, `vmap` or loop that is itself under `jax.jvp`, no argument shows its tangent.
    """

    @functools.wraps(f, updated=())
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        has_tangent = any(isinstance(x, JVPTracer) for x in jax.tree.leaves((args, kwargs)))
        return (forward_mode(f) if has_tangent else f)(*args, **kwargs)

    return call


def _jvp_from_vjp(
    f: Callable[..., Any], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[PyTree, PyTree]:
    out, vjp = jax.vjp(f, *primals)
    # A VJP is linear, so its own VJP, taken anywhere, is its transpose.
    _, jvp = jax.vjp(vjp, jax.tree.map(jax.custom_derivatives.zero_from_primal, out))
    return out, jvp(tangents)[0]


def values_of(primals: PyTree) -> PyTree:
    """The arrays that a `custom_vjp` with symbolic zeros hands to its forward pass."""
    return jax.tree.map(lambda primal: primal.value, primals)


def perturbed_fields(primals: Any) -> dict[str, None]:
    """Which fields of such a dataclass are differentiated, as a pytree that can be a residual."""
    fields = vars(primals).items()
    return {name: None for name, x in fields if getattr(x, "perturbed", False)}
