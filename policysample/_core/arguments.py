"""Turn what callers pass into arrays, or say at trace time what is wrong with it.

Every helper takes the name of the argument, for the message.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.errors import type_error, value_error
from policysample._core.sharding import varying_axes
from policysample._core.types import Array, ArrayLike, DTypeLike, PyTree, Shape, ShapeLike

_LARGEST_INDEX = np.iinfo(np.int32).max
# Positions in a stream are uint32, and an offset may add up to 3 to them.
_MOST_WORDS = 2**32 - 4


def as_array(name: str, value: ArrayLike) -> Array:
    """Any numeric or boolean array."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise type_error(
            f"{name} must be a rectangular array of numbers, got {type(value).__name__} ({error})"
        ) from None


def as_real(name: str, value: ArrayLike) -> Array:
    """An integer or floating-point array, in its own dtype."""
    x = as_array(name, value)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise type_error(f"{name} must hold real numbers, got dtype {x.dtype}")
    return x


def as_float(name: str, value: ArrayLike) -> Array:
    """A floating-point array. Integers become float32, and Python numbers stay weakly typed."""
    x = as_real(name, value)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x * 1.0 if jax.typeof(x).weak_type else x.astype(jnp.float32)


def as_logits(name: str, value: ArrayLike) -> Array:
    """A floating-point array with at least one class on its last axis."""
    x = as_float(name, value)
    class_axis(name, x, -1)
    return x


def as_flags(name: str, value: ArrayLike) -> Array:
    """A boolean array, from booleans or numbers; non-zero is true."""
    x = as_array(name, value)
    return x if x.dtype == jnp.bool_ else as_real(name, x) != 0


def as_where(where: ArrayLike, shape: Shape) -> Array:
    """Flags for the samples that count: a value for each row of this shape."""
    where = as_flags("where", where)
    check_per_row("where", where.shape, shape)
    return where


def as_index(name: str, value: ArrayLike) -> Array:
    """An int32 array. Values beyond int32 saturate, so that none wraps into range."""
    # Host integers stay in NumPy until they are clipped: with x64 off, JAX would wrap them.
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    index = np.asarray(value) if on_host else as_array(name, value)
    if index.size and not jnp.issubdtype(index.dtype, jnp.integer):
        raise type_error(f"{name} must hold integers, got dtype {index.dtype}")
    if index.size and not np.can_cast(index.dtype, np.int32):
        lowest = max(np.iinfo(index.dtype).min, -_LARGEST_INDEX)
        index = index.clip(lowest, _LARGEST_INDEX)
    return jnp.asarray(index, jnp.int32)


def as_scalar_or_like(name: str, value: ArrayLike, like: Array) -> Array:
    """A floating-point value for each entry of `like`."""
    x = as_float(name, value)
    check_per_row(name, x.shape, like.shape)
    return x


def as_count(name: str, value: int, *, least: int = 0) -> int:
    """A static integer, no smaller than `least`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise type_error(f"{name} must be a static integer, got {value!r}") from None
    if count < least:
        raise value_error(f"{name} must be at least {least}, got {count}")
    return count


def as_shape(name: str, value: ShapeLike) -> Shape:
    """A static shape, from one size or a sequence of them."""
    sizes: Any = value if isinstance(value, Sequence) or np.ndim(value) == 1 else (value,)
    return tuple(as_count(f"each size in {name}", size) for size in sizes)


def as_dtype(dtype: DTypeLike, allowed: tuple[str, ...]) -> np.dtype:
    """One of the allowed dtypes. Python's `float` and `int` mean JAX's defaults."""
    is_python = dtype is float or dtype is int
    wanted = jax.dtypes.canonicalize_dtype(dtype) if is_python else np.dtype(dtype)
    if wanted.name not in allowed:
        raise type_error(f"dtype must be one of {', '.join(allowed)}, got {wanted}")
    return wanted


def class_axis(name: str, x: Array, axis: int) -> int:
    """`axis` counted from the front, given that `x` has it and it is not empty."""
    if not -x.ndim <= axis < x.ndim:
        raise value_error(f"{name} must have a class axis {axis}, got shape {x.shape}")
    if x.shape[axis] == 0:
        raise value_error(f"{name} must have at least one class, got shape {x.shape}")
    return axis % x.ndim


def check_ends_with(name: str, x: Array, expected: Shape) -> None:
    """Allow leading sample axes and nothing else: a stray axis of 1 must not broadcast."""
    if x.ndim < len(expected) or x.shape[x.ndim - len(expected) :] != expected:
        raise value_error(
            f"{name} must have shape {expected}, after any leading sample axes, got {x.shape}"
        )


def check_same_shape(**arrays: Array) -> None:
    """Require every array to have the shape of the first."""
    (first_name, first), *others = arrays.items()
    for name, x in others:
        if x.shape != first.shape:
            raise value_error(
                f"{name} must have the shape of {first_name}, {first.shape}, got {x.shape}"
            )


def broadcast_to(name: str, x: Array, shape: Shape) -> Array:
    """Broadcast `x` to `shape`, never the other way round."""
    _check_broadcasts(name, x.shape, shape)
    return jnp.broadcast_to(x, shape)


def _check_broadcasts(name: str, own: Shape, shape: Shape) -> None:
    trailing = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in trailing):
        raise value_error(f"{name} must broadcast to shape {shape}, got {own}")


def check_per_row(name: str, shape: Shape, batch: Shape, event: Shape = ()) -> None:
    """Require no batch axes, or as many as `batch` has, each of its size or of size 1.

    NumPy would line `[B]` up with the `T` of `[B, T]` whenever the two are equally long.
    """
    own = shape[: max(len(shape) - len(event), 0)]
    if len(own) < len(batch) and any(size != 1 for size in own):
        raise value_error(
            f"{name} must have no batch axes, or one for each of {batch}, got shape {shape}; "
            "add axes of size 1 where it is shared, as in x[:, None] or x[None]"
        )
    _check_broadcasts(name, shape, batch + event)


def per_row(name: str, x: Array, batch: Shape, event: Shape = ()) -> Array:
    """`x` at shape `batch + event`, given that it passes `check_per_row`."""
    check_per_row(name, x.shape, batch, event)
    return jnp.broadcast_to(x, batch + event)


def common_shape(**named_shapes: Shape) -> Shape:
    """The joint shape of arrays `[..., n]`, each with no batch axes or with all of them."""
    shape = broadcast_shape(**named_shapes)
    for name, own in named_shapes.items():
        check_per_row(name, own, shape[:-1], shape[-1:])
    return shape


def broadcast_shape(**named_shapes: Shape) -> Shape:
    """The joint shape of arrays whose last axes are equal and whose batch axes broadcast."""
    shapes = named_shapes.values()
    try:
        (last,) = {shape[-1] for shape in shapes}
        return (*np.broadcast_shapes(*(shape[:-1] for shape in shapes)), last)
    except (ValueError, IndexError):
        raise value_error(
            f"{' and '.join(named_shapes)} must have the same last axis and batch axes "
            f"that broadcast, got shapes {' and '.join(map(str, shapes))}"
        ) from None


def as_words(name: str, value: int | Array, count: int) -> Array:
    """An integer scalar as `count` words, in two's complement, whether or not x64 is on."""
    if not isinstance(value, jax.Array):
        try:
            number = operator.index(value)
        except TypeError:
            raise type_error(f"{name} must be one integer, got {value!r}") from None
        if not -(1 << (32 * count - 1)) <= number < 1 << (32 * count):
            raise value_error(f"{name} must fit in {32 * count} bits, got {number}")
        return jnp.asarray(np.array([number >> 32 * i & 0xFFFFFFFF for i in range(count)], "u4"))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise type_error(
            f"{name} must be one integer, got dtype {value.dtype} and shape "
            f"{value.shape}; use jax.vmap for several"
        )
    return _words_of(value, count)


@jax.jit(static_argnums=1)
def _words_of(value: Array, count: int) -> Array:
    words = [value, value >> 32] if value.dtype.itemsize == 8 else [value]
    sign = jnp.where(value < 0, np.uint32(0xFFFFFFFF), np.uint32(0))
    return jnp.stack([word.astype(jnp.uint32) for word in words] + [sign] * (count - len(words)))


def check_draw_size(shape: Shape, words_each: int = 1) -> None:
    """Refuse a draw whose positions would wrap."""
    if math.prod(shape) * words_each > _MOST_WORDS:
        raise value_error(
            f"a draw of shape {shape} needs more than the {_MOST_WORDS} random words "
            "that one call can index; draw it in parts, with ps.random.skip or `offset`"
        )


def check_own_noise(params: PyTree, key: PyTree, **offset: PyTree) -> None:
    """Refuse a draw that would give every shard the same noise. Pass any sampler's `offset=`."""
    if shared := sorted(varying_axes(params) - varying_axes((key, offset)), key=str):
        axis = repr(shared[0] if len(shared) == 1 else tuple(shared))
        index = f"jax.lax.axis_index({axis})"
        by_offset = f"pass offset={index} * rows, for the rows in a shard, or " if offset else ""
        raise value_error(
            f"the parameters vary over the mesh axis {axis} and the key does not, so every shard "
            f"would draw the same noise; {by_offset}give each shard a key of its own, as with "
            f"ps.random.fold_in(key, {index}), "
            f'or share the noise on purpose with jax.lax.pcast(key, {axis}, to="varying")'
        )


def as_square(name: str, value: ArrayLike) -> Array:
    """A floating-point array whose last two axes are equal."""
    return check_square(name, as_float(name, value))


def check_square(name: str, a: Array) -> Array:
    """`a`, given that its last two axes are equal."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise value_error(f"{name} must have shape [..., n, n], got {a.shape}")
    return a
