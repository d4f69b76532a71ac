"""The arguments that all heads take alike: what to draw, and a network's flat output."""

import dataclasses

import jax
import jax.numpy as jnp

from policysample._arguments import as_float, as_shape
from policysample._types import Array, ArrayLike, Shape, ShapeLike
from policysample.random import Key, Stream, _elements
from policysample.random._keys import stream_of
from policysample.random._philox import words_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Request:
    """A sampler's key, `offset` (two words, or None for zero) and `shape`, all validated."""

    stream: Stream
    offset: Array | None
    shape: Shape = dataclasses.field(metadata={"static": True})

    def elements(self, batch: Shape, row: Shape) -> _elements.Elements:
        """The stream's elements for `batch` rows, each of shape `row`."""
        return _elements.in_rows(self.stream, batch, row, self.offset)

    def samples_first(self, shape: Shape) -> _elements.Elements:
        """Elements `samples + shape` for draws of `shape = batch + (D,)`, numbered batch first."""
        *batch, dimensions = shape
        stream, position = self.elements(tuple(batch), (*self.shape, dimensions))
        sample_axes = range(len(self.shape))
        moved = jnp.moveaxis(position, [len(batch) + i for i in sample_axes], sample_axes)
        return _elements.Elements(stream, moved)

    def uniforms(self, shape: Shape) -> Array:
        """float32 uniforms in (0, 1) for the elements of `samples_first`."""
        return self.samples_first(shape).to(_elements.open_uniform32)

    def gumbels(self, shape: Shape) -> Array:
        """float32 standard Gumbel numbers for the elements of `samples_first`."""
        return self.samples_first(shape).to(_elements.gumbel32)

    def normals(self, shape: Shape) -> Array:
        """float32 standard normal numbers for the elements of `samples_first`."""
        return self.samples_first(shape).to(_elements.normal32)


def as_request(
    function: str, key: Key, shape: ShapeLike, offset: int | Array, one_draw: Shape
) -> Request:
    """Validate a request for `shape` draws, each of shape `one_draw`."""
    shape = as_shape(function, "shape", shape)
    _elements.check_size(function, shape + one_draw)
    stream = stream_of(function, key)
    if isinstance(offset, int) and offset == 0:
        return Request(stream, None, shape)
    words = words_of(function, "offset", offset, 2)
    if not isinstance(offset, jax.Array) and offset < 0:
        raise ValueError(f"{function}: offset must be at least 0, got {offset}")
    return Request(stream, words, shape)


def check_kind(function: str, name: str, params: object, kind: type) -> None:
    """Require the head's own `Params`: another head's may have the same fields."""
    if not isinstance(params, kind):
        raise TypeError(
            f"{function}: {name} must be a ps.{function.partition('.')[0]}.Params, got "
            f"{type(params).__module__}.{type(params).__name__}"
        )


def as_output(function: str, flat: ArrayLike, width: int) -> Array:
    """A network's output, given that its last axis has `width` entries."""
    flat = as_float(function, "flat", flat)
    if flat.shape[-1:] != (width,):
        raise ValueError(
            f"{function}: flat must have a last axis of output_size(size) = {width}, "
            f"got shape {flat.shape}"
        )
    return flat
