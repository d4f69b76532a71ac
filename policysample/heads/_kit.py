"""The decorators that turn a head's formulas into its public functions.

A formula gets validated arguments. Its decorator supplies the public signature, the argument
checks, the name in errors, and the `Args` and `Returns` beneath the formula's own docstring.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, Generic, ParamSpec, Protocol, TypeVar

import jax
import jax.numpy as jnp

from policysample._core.arguments import (
    as_count,
    as_float,
    as_shape,
    as_words,
    check_draw_size,
    check_ends_with,
    check_own_noise,
    common_shape,
)
from policysample._core.checks import check_no_nan
from policysample._core.errors import public, type_error, value_error
from policysample._core.types import Array, ArrayLike, PyTree, Shape, ShapeLike
from policysample._kernels.random.elements import Elements, elements_in_order
from policysample._kernels.random.noise import (
    gumbel32,
    gumbel32_in_order,
    normal32,
    normal32_in_order,
    open_uniform32,
    open_uniform32_in_order,
)
from policysample.random import Key, Stream, as_stream

_Params = TypeVar("_Params")
_Valid = TypeVar("_Valid")
_Size = TypeVar("_Size")
_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)
_Sampled = tuple[Array, Array]
_Bound = ArrayLike | None
_Convert = Callable[[Elements], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DrawRequest:
    """A sampler's validated key, `offset` (two uint32 words, or None for zero) and `shape`."""

    stream: Stream
    offset: Array | None
    shape: Shape = dataclasses.field(metadata={"static": True})

    def elements(self, batch: Shape, row: Shape) -> Elements:
        """The stream's elements for `batch` rows, each of shape `row`."""
        elements = elements_in_order(self.stream.key, self.stream.counter, batch + row)
        if self.offset is None or elements.position.size == 0:
            return elements
        return elements.skip_rows(self.offset, math.prod(row))

    def uniforms(self, shape: Shape) -> Array:
        """float32 uniforms in (0, 1), of shape `samples + shape`."""
        return self._numbers(shape, open_uniform32, open_uniform32_in_order)

    def gumbels(self, shape: Shape) -> Array:
        """float32 standard Gumbel numbers, of shape `samples + shape`."""
        return self._numbers(shape, gumbel32, gumbel32_in_order)

    def normals(self, shape: Shape) -> Array:
        """float32 standard normal numbers, of shape `samples + shape`."""
        return self._numbers(shape, normal32, normal32_in_order)

    def _numbers(self, shape: Shape, convert: _Convert, in_order: _Convert) -> Array:
        """Numbers `samples + shape` for draws of `shape = batch + (D,)`, numbered batch first."""
        batch, row = shape[:-1], (*self.shape, shape[-1])
        elements = self.elements(batch, row)
        starts_even = self.offset is None or math.prod(row) % 2 == 0
        numbers = in_order(elements) if starts_even else elements.to(convert)
        sample_axes = range(len(self.shape))
        return jnp.moveaxis(numbers, [len(batch) + i for i in sample_axes], sample_axes)


def as_request(
    key: Key, shape: ShapeLike, offset: int | Array, one_draw: Shape, params: PyTree = None
) -> DrawRequest:
    """Validate a request for `shape` draws, each of shape `one_draw`, from these `params`."""
    shape = as_shape("shape", shape)
    check_draw_size(shape + one_draw)
    stream = as_stream(key)
    check_own_noise(params, stream, offset=offset)
    if isinstance(offset, int) and offset == 0:
        return DrawRequest(stream, None, shape)
    words = as_words("offset", offset, 2)
    if not isinstance(offset, jax.Array) and offset < 0:
        raise value_error(f"offset must be at least 0, got {offset}")
    return DrawRequest(stream, words, shape)


def as_output(flat: ArrayLike, width: int) -> Array:
    """Validate a network's output, whose last axis must have `width` entries."""
    flat = as_float("flat", flat)
    if flat.shape[-1:] != (width,):
        raise value_error(
            f"flat must have a last axis of output_size(size) = {width}, got shape {flat.shape}"
        )
    return flat


# The public functions' signatures, as editors and type checkers see them.
class _Draw(Protocol[_In, _Out]):
    def __call__(
        self, key: Key, params: _In, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> _Out: ...


class _DrawFromLogits(Protocol[_Out]):
    def __call__(
        self, key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> _Out: ...


class _LogProb(Protocol[_In]):
    def __call__(self, params: _In, action: ArrayLike) -> Array: ...


class _LogProbOfLogits(Protocol):
    def __call__(self, logits: ArrayLike, action: ArrayLike) -> Array: ...


class _Statistic(Protocol[_In]):
    def __call__(self, params: _In) -> Array: ...


class _StatisticOfLogits(Protocol):
    def __call__(self, logits: ArrayLike) -> Array: ...


class _Divergence(Protocol[_In]):
    def __call__(self, p: _In, q: _In) -> Array: ...


class _OutputSize(Protocol[_In]):
    def __call__(self, size: _In) -> int: ...


class _FromOutput(Protocol[_In, _Out]):
    def __call__(self, flat: ArrayLike, size: _In) -> _Out: ...


class _FromOutputAndBounds(Protocol[_Out]):
    def __call__(
        self, flat: ArrayLike, size: int, *, low: _Bound = None, high: _Bound = None
    ) -> _Out: ...


def _as_continuous(name: str, action: ArrayLike) -> Array:
    action = as_float(name, action)
    check_no_nan(**{name: action})
    return action


@dataclasses.dataclass
class _BaseKit(Generic[_Params, _Valid]):
    """How one head validates its arguments, and how its documentation describes them.

    Attributes:
        module: the head's `__name__`.
        params_type: its `Params` class, or None for any parameters.
        validate: maps `(params, name)` to what the formulas get, which has a `shape`, `[..., D]`.
        params_doc: the description of the parameters.
        draw_shape: the shape of one draw from each row.
        as_action: `(name, action) -> action`, as an array of the right dtype.
        as_size: `size`, validated.
        size_doc: its description.
        action_doc: the description of actions. `{}` stands for the leading axes.
    """

    params_name: ClassVar[str]

    module: str
    params_type: type[_Params] | None
    validate: Callable[[_Params, str], _Valid]
    params_doc: str
    draw_shape: Callable[[Any], Shape] = lambda valid: valid.shape
    as_action: Callable[[str, ArrayLike], Array] = _as_continuous
    as_size: Callable[[Any], Any] = lambda size: as_count("size", size, least=1)
    size_doc: str = "the number of action dimensions, `D`"
    action_doc: str = "actions `[{}, D]` in the parameters' dtype"

    def validated(self, params: _Params, name: str | None = None) -> _Valid:
        """The validated parameters."""
        name = name or self.params_name
        # Another head's `Params` may have the same fields.
        if self.params_type is not None and not isinstance(params, self.params_type):
            raise type_error(
                f"{name} must be a ps.{self.module.rpartition('.')[2]}.Params, got "
                f"{type(params).__module__}.{type(params).__name__}"
            )
        return self.validate(params, name)

    def action(self, name: str, action: ArrayLike, valid: _Valid) -> Array:
        """The validated actions, which may have leading sample axes."""
        action = self.as_action(name, action)
        check_ends_with(name, action, self.draw_shape(valid))
        return action

    def request(
        self, key: Key, params: _Params, shape: ShapeLike = (), offset: int | Array = 0
    ) -> tuple[DrawRequest, _Valid]:
        """A sampler's validated arguments."""
        valid = self.validated(params)
        return as_request(key, shape, offset, self.draw_shape(valid), params), valid

    def sample(self, formula: Callable[..., Any], /) -> Any:
        return self._draw("sample", formula)

    def sample_and_log_prob(self, formula: Callable[..., Any], /) -> Any:
        return self._draw("sample_and_log_prob", formula)

    def log_prob(self, formula: Callable[..., Any], /) -> Any:
        def log_prob(params: _Params, action: ArrayLike) -> Array:
            valid = self.validated(params)
            return formula(valid, self.action("action", action, valid))

        return self._publish("log_prob", log_prob, formula)

    def entropy(self, formula: Callable[..., Any], /) -> Any:
        return self._statistic("entropy", formula)

    def mode(self, formula: Callable[..., Any], /) -> Any:
        return self._statistic("mode", formula)

    def kl(self, formula: Callable[[_Valid, _Valid], Array]) -> _Divergence[_Params]:
        def kl(p: _Params, q: _Params) -> Array:
            pair: list[Any] = [self.validated(p, "p"), self.validated(q, "q")]
            common_shape(p=pair[0].shape, q=pair[1].shape)
            return formula(*pair)

        return self._publish("kl", kl, formula)

    def output_size(self, formula: Callable[[_Size], int]) -> _OutputSize[_Size]:
        def output_size(size: Any) -> int:
            return formula(self.as_size(size))

        self._width: Callable[[Any], int] = formula
        return self._publish("output_size", output_size, formula)

    def from_output(
        self, formula: Callable[[Array, _Size], _Result]
    ) -> _FromOutput[_Size, _Result]:
        """It follows `output_size`, as `from_output_and_bounds` does."""

        def from_output(flat: ArrayLike, size: Any) -> _Result:
            size = self.as_size(size)
            return formula(as_output(flat, self._width(size)), size)

        return self._publish("from_output", from_output, formula)

    def from_output_and_bounds(
        self, formula: Callable[[Array, int, Any, Any], _Params]
    ) -> _FromOutputAndBounds[_Params]:
        def from_output(
            flat: ArrayLike, size: int, *, low: _Bound = None, high: _Bound = None
        ) -> _Params:
            size = self.as_size(size)
            return formula(as_output(flat, self._width(size)), size, low, high)

        return self._publish("from_output", from_output, formula)

    def _draw(self, name: str, formula: Callable[..., Any]) -> Any:
        def draw(
            key: Key, params: _Params, *, shape: ShapeLike = (), offset: int | Array = 0
        ) -> Any:
            return formula(*self.request(key, params, shape, offset))

        return self._publish(name, draw, formula)

    def _statistic(self, name: str, formula: Callable[..., Any]) -> Any:
        def statistic(params: _Params) -> Array:
            return formula(self.validated(params))

        return self._publish(name, statistic, formula)

    def _publish(
        self, name: str, f: Callable[_Args, _Result], formula: Callable[..., Any]
    ) -> Callable[_Args, _Result]:
        """`f`, as if it had been written in the head's module, with `params_name` for `params`."""
        renamed = {"params": self.params_name}
        variables = tuple(renamed.get(x, x) for x in f.__code__.co_varnames)
        f.__module__, f.__name__, f.__qualname__ = self.module, name, name
        # The tape reads the code's names.
        f.__code__ = f.__code__.replace(co_name=name, co_qualname=name, co_varnames=variables)
        kinds = dict.fromkeys(["params", "p", "q"], self.params_type or ArrayLike)
        f.__annotations__ = {
            renamed.get(x, x): kinds.get(x, y) for x, y in f.__annotations__.items()
        }
        f.__annotations__["return"] = inspect.get_annotations(formula).get("return", Any)
        f.__doc__ = self._docstring(f, inspect.cleandoc(formula.__doc__ or ""))
        return public(f)

    def _docstring(self, f: Callable[..., Any], own: str) -> str:
        """The formula's `own` docstring, with `Args` and `Returns` before its examples."""
        summary, returns = _SUMMARIES_AND_RETURNS[f.__name__]
        description, heading, examples = own.partition("\n\nExamples:")
        docs = _ARGUMENTS | dict.fromkeys([self.params_name, "p"], self.params_doc)
        docs["size"] = self.size_doc
        args = "".join(f"    {x}: {docs[x]}.\n" for x in inspect.signature(f).parameters)
        returns = returns.format(
            actions=self.action_doc.format("..."), draws=self.action_doc.format("*shape, ...")
        )
        sections = f"Args:\n{args}\nReturns:\n    {returns}"
        return f"{description or summary}\n\n{sections}{heading}{examples}\n"


class Kit(_BaseKit[_Params, _Valid]):
    """For a head whose functions take `params`."""

    params_name = "params"
    sample: Callable[[Callable[[DrawRequest, _Valid], Array]], _Draw[_Params, Array]]
    sample_and_log_prob: Callable[[Callable[[DrawRequest, _Valid], Any]], _Draw[_Params, _Sampled]]
    log_prob: Callable[[Callable[[_Valid, Array], Array]], _LogProb[_Params]]
    entropy: Callable[[Callable[[_Valid], Array]], _Statistic[_Params]]
    mode: Callable[[Callable[[_Valid], Array]], _Statistic[_Params]]


class LogitsKit(_BaseKit[ArrayLike, Array]):
    """For a head whose functions take `logits`."""

    params_name = "logits"
    sample: Callable[[Callable[[DrawRequest, Array], Array]], _DrawFromLogits[Array]]
    sample_and_log_prob: Callable[[Callable[[DrawRequest, Array], Any]], _DrawFromLogits[_Sampled]]
    log_prob: Callable[[Callable[[Array, Array], Array]], _LogProbOfLogits]
    entropy: Callable[[Callable[[Array], Array]], _StatisticOfLogits]
    mode: Callable[[Callable[[Array], Array]], _StatisticOfLogits]


_ARGUMENTS = {
    "key": "a JAX key or a `ps.random.Stream`",
    "shape": "the sample axes, which go before the batch axes. `()` is one draw for each row",
    "offset": "the global index of the first row, if this batch is a shard of a larger one",
    "action": "one for each row, as `sample` gives, with any leading sample axes",
    "q": "the same, for the second distributions. Each of the two has no batch axes or all of\n"
    "        them, and an axis of size 1 is shared",
    "flat": "the network's output, `[..., output_size(size)]`",
    "low": "the lower bounds, as a scalar, `[size]` or `[..., size]`, or None for the default.\n"
    "        The parameters hold them as `[..., size]`",
    "high": "the upper bounds, in the same form",
}
_SUMMARIES_AND_RETURNS = {
    "sample": ("Draw actions.", "The {draws}."),
    "sample_and_log_prob": (
        "Draw the same actions as `sample`, with their log-probabilities.",
        "The {draws},\n    and their log-probabilities, `[*shape, ...]`, in float32 or wider.",
    ),
    "log_prob": (
        "The log-probability of each action, or its log-density if it is continuous.",
        "The log-probabilities, `[*samples, ...]`, in float32 or wider.",
    ),
    "entropy": (
        "The entropy of each row, in nats.",
        "The entropies, `[...]`, in float32 or wider.",
    ),
    "kl": ("KL(p || q), in nats.", "The divergences, `[...]`, in float32 or wider."),
    "mode": ("The greedy action of each distribution.", "The {actions}."),
    "output_size": (
        "The number of network outputs that `from_output` takes.",
        "The length of the last axis that `from_output` takes.",
    ),
    "from_output": (
        "Turn any finite network output into valid parameters.",
        "The parameters, with batch axes `[...]`, in the dtype of `flat`.\n\nRaises:\n"
        "    ValueError: if the last axis of `flat` is not `output_size(size)` long.",
    ),
}
