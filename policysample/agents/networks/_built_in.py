"""The built-in networks: a multilayer perceptron, and with it convolutions or a recurrent unit."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from policysample import random
from policysample._core.errors import named, type_error, value_error
from policysample._core.types import PyTree
from policysample._kernels.nn import by_rows, convolve, gru_states, gru_step

Activation = Callable[[jax.Array], jax.Array]
_ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu")
_MOST_WEIGHTS = 2**31
# MinAtar's convolution, and the three of DQN, which need a side of 36 pixels.
_FOR_BOARDS = ((16, 3, 1),)
_FOR_SCREENS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SCREEN_SIDE = 36


class Layer(NamedTuple):
    """One dense layer, with `weights` `[inputs, outputs]` and a `bias` `[outputs]`."""

    weights: jax.Array
    bias: jax.Array


class _NormedLayer(NamedTuple):
    """A dense layer, and the learned scale and offset of the layer normalization after it."""

    weights: jax.Array
    bias: jax.Array
    scale: jax.Array
    offset: jax.Array


def init(key: random.Key, sizes: Sequence[int], *, output_scale: float = 1.0) -> list[Layer]:
    """Return float32 dense layers, with normal weights of variance `1 / inputs` and zero bias.

    `sizes` are the number of inputs, the width of each hidden layer, and the number of outputs.

    Examples:
        >>> layers = ps.agents.networks.init(jax.random.key(0), [4, 8, 2])
        >>> [layer.weights.shape for layer in layers]
        [(4, 8), (8, 2)]
    """
    shapes = list(itertools.pairwise(sizes))
    if (count := sum(map(math.prod, shapes))) > _MOST_WEIGHTS:
        with named("networks.init"):
            raise value_error(
                f"layers of the sizes {[*sizes]} have {count:.3g} weights, and the limit is 2**31; "
                "lower hidden_sizes, the size of a Gru, or the convolutions of a Conv"
            )
    noise = random.normal(key, count)
    layers = []
    for i, (inputs, outputs) in enumerate(shapes):
        weights, noise = jnp.split(noise, [inputs * outputs])
        scale = (output_scale if i == len(shapes) - 1 else 1) / math.sqrt(inputs)
        bias = jnp.zeros(outputs, jnp.float32)
        layers.append(Layer(scale * weights.reshape(inputs, outputs), bias))
    return layers


def apply(layers: Sequence[Layer], obs: PyTree, *, activation: Activation = jnp.tanh) -> jax.Array:
    """Return the outputs of the `layers` from `init`, `[B, outputs]`, at JAX's default precision.

    The leaves of `obs` are flattened, cast to float32 and joined. `activation` comes between
    layers, and not after the last.

    Examples:
        >>> layers = ps.agents.networks.init(jax.random.key(0), [4, 8, 2])
        >>> ps.agents.networks.apply(layers, jnp.zeros((5, 2, 2))).shape
        (5, 2)
    """

    def forward(layers: Sequence[Any], x: jax.Array) -> jax.Array:
        batch_axes = range(x.ndim - 1)
        for i, (weights, bias, *norm) in enumerate(layers):
            x = activation(x) if i else x
            x = x @ weights + jnp.expand_dims(bias, batch_axes)
            if norm:
                scale, offset = (jnp.expand_dims(y, batch_axes) for y in norm)
                variance = x.var(-1, keepdims=True)
                x = jax.nn.standardize(x, variance=variance, epsilon=1e-6) * scale + offset
        return x

    rows = [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(obs)]
    return by_rows(forward, layers, jnp.concatenate([x.astype(jnp.float32) for x in rows], axis=1))


@dataclasses.dataclass(frozen=True)
class Mlp:
    """A multilayer perceptron, which flattens and joins the leaves of an observation.

    Attributes:
        hidden_sizes: the width of each hidden layer.
        activation: "tanh", "relu", "elu", "gelu" or "silu", or a function.
        layer_norm: whether each hidden layer is normalized before its activation (Ba et al., 2016).

    Examples:
        >>> mlp, obs = ps.agents.networks.Mlp((8,)), {"a": jnp.ones((5, 2, 2)), "b": jnp.ones(5)}
        >>> jax.eval_shape(lambda key: mlp.apply(mlp.init(key, obs, 3), obs), jax.random.key(0))
        ShapeDtypeStruct(shape=(5, 3), dtype=float32)
    """

    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: str | Activation = "tanh"
    layer_norm: bool = False

    def __post_init__(self) -> None:
        with named("networks.Mlp"):
            _check_layers(self)
            if not isinstance(self.layer_norm, bool):
                raise type_error(f"layer_norm must be True or False, got {self.layer_norm!r}")

    def init(
        self, key: random.Key, obs: PyTree, outputs: int, *, output_scale: float = 1.0
    ) -> list[Any]:
        """Return the layers."""
        layers = init(key, (_width(obs), *self.hidden_sizes, outputs), output_scale=output_scale)
        if not self.layer_norm:
            return layers
        normed = (_NormedLayer(w, b, jnp.ones_like(b), jnp.zeros_like(b)) for w, b in layers[:-1])
        return [*normed, layers[-1]]

    def apply(self, params: Sequence[Layer], obs: PyTree) -> jax.Array:
        """Return the outputs, `[B, outputs]`."""
        return apply(params, obs, activation=_activation(self))


def _width(obs: PyTree) -> int:
    """How many numbers each observation of a batch holds."""
    return sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(obs))


def _activation(network: Any) -> Activation:
    name = network.activation
    return name if callable(name) else getattr(jax.nn, name)


def _check_layers(network: Any) -> None:
    """Check the two fields that every built-in network has."""
    object.__setattr__(network, "hidden_sizes", _as_sizes("hidden_sizes", network.hidden_sizes))
    if not (callable(network.activation) or network.activation in _ACTIVATIONS):
        raise value_error(
            f"activation must be a function or one of {', '.join(_ACTIVATIONS)}, "
            f"got {network.activation!r}"
        )


def _as_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    """A tuple of positive integers. A list would be unhashable, so unfit for `static_argnums`."""
    if not isinstance(sizes, Sequence):
        raise type_error(f"{name} must be a tuple, got {sizes!r}")
    for size in sizes:
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise type_error(f"{name} takes only integers, got {size!r}")
        if size < 1:
            raise value_error(f"{name} must lie in [1, inf], got {size}")
    return tuple(sizes)


class _ConvParams(NamedTuple):
    """The convolutions of each image, with weights `[height, width, in, out]`, and dense layers."""

    convolutions: list[list[Layer]]
    dense: list[Layer]


@dataclasses.dataclass(frozen=True)
class Conv:
    """Convolutions without padding, followed by a multilayer perceptron.

    Each leaf of the observations that is `[B, height, width, channels]` or `[B, height, width]` is
    an image, and gets convolutions of its own. A uint8 image is divided by 255. The other leaves,
    such as the action that SAC's critic gets, join the first dense layer.

    Attributes:
        convolutions: each layer's `(channels, kernel size, stride)`. A kernel is cut to the size of
            its input. None is `((16, 3, 1),)` for an image with a side under 36, as for MinAtar,
            and otherwise DQN's `((32, 8, 4), (64, 4, 2), (64, 3, 1))`.
        hidden_sizes: the widths of the dense layers after them.
        activation: "tanh", "relu", "elu", "gelu" or "silu", or a function.
        channels_first: whether an image with three axes is `[channels, height, width]`, as a stack
            of frames is. It is required if the first of them is under half of both others.

    Examples:
        >>> conv, obs = ps.agents.networks.Conv(), jnp.ones((5, 10, 10, 4), jnp.uint8)
        >>> jax.eval_shape(lambda key: conv.apply(conv.init(key, obs, 3), obs), jax.random.key(0))
        ShapeDtypeStruct(shape=(5, 3), dtype=float32)
    """

    convolutions: tuple[tuple[int, int, int], ...] | None = None
    hidden_sizes: tuple[int, ...] = (64,)
    activation: str | Activation = "relu"
    channels_first: bool | None = None

    def __post_init__(self) -> None:
        with named("networks.Conv"):
            _check_layers(self)
            if not isinstance(order := self.channels_first, bool | None):
                raise type_error(f"channels_first must be True or False, got {order!r}")
            if (layers := self.convolutions) is None:
                return
            if not isinstance(layers, tuple | list) or not all(
                isinstance(layer, tuple | list) and len(layer) == 3 for layer in layers
            ):
                raise type_error(
                    f"convolutions must be a tuple of (channels, kernel size, stride), got {layers}"
                )
            sizes = tuple(_as_sizes("convolutions", layer) for layer in layers)
        object.__setattr__(self, "convolutions", sizes)

    def init(
        self, key: random.Key, obs: PyTree, outputs: int, *, output_scale: float = 1.0
    ) -> _ConvParams:
        """Return the parameters, or raise `ValueError` if no leaf is an image."""
        images, others = self._images_and_others(obs)
        dense_key, *keys = random.split(key, 1 + len(images))
        stacks, sizes = zip(*map(self._init_stack, keys, images), strict=True)
        widths = (sum(sizes) + _width(others), *self.hidden_sizes, outputs)
        return _ConvParams(list(stacks), init(dense_key, widths, output_scale=output_scale))

    def apply(self, params: _ConvParams, obs: PyTree) -> jax.Array:
        """Return the outputs, `[B, outputs]`."""
        (images, others), features = self._images_and_others(obs), []
        activation = _activation(self)
        for image, stack in zip(images, params.convolutions, strict=True):
            x = image.astype(jnp.float32) / (255 if image.dtype == jnp.uint8 else 1)
            x = x if x.ndim == 4 else x[..., None]
            for layer, (_, _, stride) in zip(stack, self._layers(image), strict=True):
                x = activation(convolve(x, *layer, stride))
            features.append(x)
        return apply(params.dense, (features, others), activation=activation)

    def _layers(self, image: jax.Array) -> tuple[tuple[int, int, int], ...]:
        if self.convolutions is not None:
            return self.convolutions
        return _FOR_BOARDS if min(image.shape[1:3]) < _SCREEN_SIDE else _FOR_SCREENS

    def _init_stack(self, key: random.Key, image: jax.Array) -> tuple[list[Layer], int]:
        """One image's convolutions, and the number of features that they give."""
        sides, depth, stack = image.shape[1:3], math.prod(image.shape[3:]), []
        for i, (channels, size, stride) in enumerate(self._layers(image)):
            kernel = [min(size, side) for side in sides]
            shape = (math.prod(kernel) * depth, channels)
            # He's scale, since a rectifier halves the variance.
            (layer,) = init(random.fold_in(key, i), shape, output_scale=math.sqrt(2))
            stack.append(layer._replace(weights=layer.weights.reshape(*kernel, depth, channels)))
            sides = tuple((side - k) // stride + 1 for side, k in zip(sides, kernel, strict=True))
            depth = channels
        return stack, math.prod(sides) * depth

    def _images_and_others(self, obs: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
        leaves = jax.tree.leaves(obs)
        with named("networks.Conv"):
            if not (images := [self._channels_last(x) for x in leaves if x.ndim in (3, 4)]):
                raise value_error(
                    "obs must hold an image, [B, height, width, channels] or [B, height, width], "
                    f"got shapes {[x.shape for x in leaves]}; use networks.Mlp"
                )
        return images, [x for x in leaves if x.ndim not in (3, 4)]

    def _channels_last(self, image: jax.Array) -> jax.Array:
        if image.ndim == 3:
            return image
        if self.channels_first is None and 2 * image.shape[1] < min(image.shape[2:]):
            raise value_error(
                f"an image of shape {[*image.shape[1:]]} may have its channels or frames first; if "
                "so, write Conv(channels_first=True), or --set network.channels_first=true (and "
                "the same for a critic_network), and if they are last, False"
            )
        return jnp.moveaxis(image, 1, 3) if self.channels_first else image


class _GruParams(NamedTuple):
    """`recurrent` and the last layer of `inputs` give the terms of `gru_step`."""

    inputs: list[Layer]
    recurrent: jax.Array
    output: list[Layer]


@dataclasses.dataclass(frozen=True)
class Gru:
    """A recurrent network for PPO: dense layers, a gated recurrent unit, and a linear output.

    The reset gate of the unit (Cho et al., 2014) comes after the matrix product. Like `Mlp`, it
    flattens and joins the leaves of an observation.

    Attributes:
        size: the width of the carry.
        hidden_sizes: the widths of the dense layers before the recurrent unit.
        activation: theirs: "tanh", "relu", "elu", "gelu" or "silu", or a function.

    Examples:
        >>> gru, obs = ps.agents.networks.Gru(16), jnp.ones((5, 2))
        >>> first_step = lambda key: gru.apply(gru.init(key, obs, 3), obs, gru.initial_carry(5))
        >>> outputs, carry = jax.eval_shape(first_step, jax.random.key(0))
        >>> outputs.shape, carry.shape
        ((5, 3), (5, 16))
    """

    size: int = 64
    hidden_sizes: tuple[int, ...] = (64,)
    activation: str | Activation = "tanh"

    def __post_init__(self) -> None:
        with named("networks.Gru"):
            _as_sizes("size", [self.size])
            _check_layers(self)

    def init(
        self, key: random.Key, obs: PyTree, outputs: int, *, output_scale: float = 1.0
    ) -> _GruParams:
        """Return the parameters, which are float32."""
        input_key, recurrent_key, output_key = random.split(key, 3)
        return _GruParams(
            init(input_key, (_width(obs), *self.hidden_sizes, 3 * self.size)),
            init(recurrent_key, (self.size, 3 * self.size))[0].weights,
            init(output_key, (self.size, outputs), output_scale=output_scale),
        )

    def initial_carry(self, batch_size: int) -> jax.Array:
        """Return zeros, `[batch_size, size]`, as the carry of `batch_size` new episodes."""
        return jnp.zeros((batch_size, self.size), jnp.float32)

    def apply(
        self, params: _GruParams, obs: PyTree, carry: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return one step's outputs, `[B, outputs]`, and the next carry."""
        carry = gru_step(self._inputs(params, obs), carry @ params.recurrent, carry)
        return apply(params.output, carry), carry

    def unroll(
        self, params: _GruParams, obs: PyTree, carry: jax.Array, ended: jax.Array
    ) -> jax.Array:
        """Return what a loop of `apply` would, `[T, B, outputs]`, with a faster reverse mode."""
        inputs = jax.vmap(self._inputs, (None, 0))(params, obs)
        states = gru_states(inputs, params.recurrent, carry, ended[..., None])
        return jax.vmap(apply, (None, 0))(params.output, states)

    def _inputs(self, params: _GruParams, obs: PyTree) -> jax.Array:
        return apply(params.inputs, obs, activation=_activation(self))
