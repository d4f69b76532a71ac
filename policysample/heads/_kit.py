"""The decorators that turn a head's formulas into its public functions.

A formula gets validated arguments. Its decorator supplies the public signature, the argument
checks, the name in errors, and the `Args` and `Returns` beneath the formula's own docstring.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from policysample._core.arguments import as_count, as_float, check_ends_with, common_shape
from policysample._core.checks import check_no_nan
from policysample._core.errors import public, type_error
from policysample._core.types import Array, ArrayLike, PyTree, Shape, ShapeLike
from policysample.heads._request import DrawRequest, as_output, as_request
from policysample.random import Key

_Given = TypeVar("_Given")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Sampled = tuple[Array, Array]


def _as_continuous(name: str, action: ArrayLike) -> Array:
    action = as_float(name, action)
    check_no_nan(**{name: action})
    return action


@dataclasses.dataclass
class Kit(Generic[_Given]):
    """How one head validates its arguments, and how its documentation describes them.

    Attributes:
        module: the head's `__name__`.
        params_type: its `Params` class, or None for any parameters.
        validate: `(params, name) -> given`, which formulas get. It has a `shape`, `[..., D]`.
        params_doc: the description of the parameters.
        params_name: their name in signatures.
        draw_shape: the shape of one draw from each row.
        as_action: `(name, action) -> action`, as an array of the right dtype.
        as_size: `size`, validated.
        size_doc: its description.
        action_doc: the description of actions. `{}` stands for the leading axes.
    """

    module: str
    params_type: type | None
    validate: Callable[[Any, str], _Given]
    params_doc: str
    params_name: str = "params"
    draw_shape: Callable[[Any], Shape] = lambda given: given.shape
    as_action: Callable[[str, ArrayLike], Array] = _as_continuous
    as_size: Callable[[Any], Any] = lambda size: as_count("size", size, least=1)
    size_doc: str = "the number of action dimensions, `D`"
    action_doc: str = "actions `[{}, D]` in the parameters' dtype"

    def given(self, params: PyTree, name: str | None = None) -> _Given:
        """The validated parameters."""
        name = name or self.params_name
        # Another head's `Params` may have the same fields.
        if self.params_type is not None and not isinstance(params, self.params_type):
            raise type_error(
                f"{name} must be a ps.{self.module.rpartition('.')[2]}.Params, got "
                f"{type(params).__module__}.{type(params).__name__}"
            )
        return self.validate(params, name)

    def action(self, name: str, action: ArrayLike, given: _Given) -> Array:
        """The validated actions, which may have leading sample axes."""
        action = self.as_action(name, action)
        check_ends_with(name, action, self.draw_shape(given))
        return action

    def sample(self, formula: Callable[[DrawRequest, _Given], Array]) -> Callable[..., Array]:
        def sample(
            key: Key, params: PyTree, *, shape: ShapeLike = (), offset: int | Array = 0
        ) -> Array:
            """Draw actions.

            Args:
                {draw_args}

            Returns:
                The {draws}.
            """
            given = self.given(params)
            return formula(as_request(key, shape, offset, self.draw_shape(given)), given)

        return self._publish(sample, formula)

    def sample_and_log_prob(
        self, formula: Callable[[DrawRequest, _Given], _Sampled]
    ) -> Callable[..., _Sampled]:
        def sample_and_log_prob(
            key: Key, params: PyTree, *, shape: ShapeLike = (), offset: int | Array = 0
        ) -> _Sampled:
            """Draw the same actions as `sample`, and compute their log-probabilities.

            Args:
                {draw_args}

            Returns:
                The {draws},
                and their log-probabilities, `[*shape, ...]`, in float32 or wider.
            """
            given = self.given(params)
            return formula(as_request(key, shape, offset, self.draw_shape(given)), given)

        return self._publish(sample_and_log_prob, formula)

    def log_prob(self, formula: Callable[[_Given, Array], Array]) -> Callable[..., Array]:
        def log_prob(params: PyTree, action: ArrayLike) -> Array:
            """The log-probability of each action, or its log-density if it is continuous.

            Args:
                {params}
                action: one for each row, as `sample` gives, with any leading sample axes.

            Returns:
                The log-probabilities, `[*samples, ...]`, in float32 or wider.
            """
            given = self.given(params)
            return formula(given, self.action("action", action, given))

        return self._publish(log_prob, formula)

    def entropy(self, formula: Callable[[_Given], Array]) -> Callable[..., Array]:
        def entropy(params: PyTree) -> Array:
            """The entropy of each distribution, in nats.

            Args:
                {params}

            Returns:
                The entropies, `[...]`, in float32 or wider.
            """
            return formula(self.given(params))

        return self._publish(entropy, formula)

    def kl(self, formula: Callable[[_Given, _Given], Array]) -> Callable[..., Array]:
        def kl(p: PyTree, q: PyTree) -> Array:
            """The KL divergence KL(p || q), in nats.

            Args:
                p: {params_doc}.
                q: the same, for the second distributions. The batch axes of the two broadcast.

            Returns:
                The divergences, `[...]`, in float32 or wider.
            """
            pair: list[Any] = [self.given(p, "p"), self.given(q, "q")]
            common_shape(p=pair[0].shape, q=pair[1].shape)
            return formula(*pair)

        return self._publish(kl, formula)

    def mode(self, formula: Callable[[_Given], Array]) -> Callable[..., Array]:
        def mode(params: PyTree) -> Array:
            """The greedy action of each distribution.

            Args:
                {params}

            Returns:
                The {actions}.
            """
            return formula(self.given(params))

        return self._publish(mode, formula)

    def output_size(self, formula: Callable[[Any], int]) -> Callable[..., int]:
        def output_size(size: Any) -> int:
            """The number of network outputs that `from_output` takes.

            Args:
                size: {size_doc}.

            Returns:
                The length of the last axis that `from_output` takes.
            """
            return formula(self.as_size(size))

        self._width = formula
        return self._publish(output_size, formula)

    def from_output(self, formula: Callable[[Array, Any], PyTree]) -> Callable[..., PyTree]:
        """It follows `output_size`, as `from_output_and_bounds` does."""

        def from_output(flat: ArrayLike, size: Any) -> PyTree:
            """Turn any finite network output into valid parameters.

            Args:
                {output_args}

            Returns:
                The parameters, with batch axes `[...]`, in the dtype of `flat`.

            Raises:
                ValueError: if the last axis of `flat` is not `output_size(size)` long.
            """
            size = self.as_size(size)
            return formula(as_output(flat, self._width(size)), size)

        return self._publish(from_output, formula)

    def from_output_and_bounds(
        self, formula: Callable[[Array, Any, Any, Any], PyTree]
    ) -> Callable[..., PyTree]:
        def from_output(
            flat: ArrayLike,
            size: Any,
            *,
            low: ArrayLike | None = None,
            high: ArrayLike | None = None,
        ) -> PyTree:
            """Turn any finite network output into valid parameters.

            Args:
                {output_args}
                low: the lower bounds, which broadcast to `[..., size]`, or None for the default.
                high: the upper bounds, in the same form.

            Returns:
                The parameters, with batch axes `[...]`, in the dtype of `flat`. Bounds that you
                give are broadcast to `[..., size]`.

            Raises:
                ValueError: if the last axis of `flat` is not `output_size(size)` long.
            """
            size = self.as_size(size)
            return formula(as_output(flat, self._width(size)), size, low, high)

        return self._publish(from_output, formula)

    def _publish(self, f: _Function, formula: Callable[..., Any]) -> _Function:
        """`f`, as if it had been written in the head's module."""
        f.__module__, f.__qualname__ = self.module, f.__name__
        kinds = dict.fromkeys(["params", "p", "q"], self.params_type or ArrayLike)
        f.__annotations__ = {x: kinds.get(x, kind) for x, kind in f.__annotations__.items()}
        f.__doc__ = self._docstring(
            inspect.getdoc(f) or "", inspect.cleandoc(formula.__doc__ or "")
        )
        if self.params_name != "params" and "params" in f.__annotations__:
            return public(_with_params_named(self.params_name, f))  # type: ignore[return-value]
        return public(f)  # type: ignore[return-value]

    def _docstring(self, shared: str, own: str) -> str:
        summary, _, sections = shared.partition("\n\n")
        description, heading, examples = own.partition("\n\nExamples:")
        params = f"{self.params_name}: {self.params_doc}."
        sections = sections.format(
            params=params,
            params_doc=self.params_doc,
            size_doc=self.size_doc,
            actions=self.action_doc.format("..."),
            draws=self.action_doc.format("*shape, ..."),
            draw_args=_DRAW_ARGS.format(params),
            output_args=_OUTPUT_ARGS.format(self.size_doc),
        )
        return f"{description or summary}\n\n{sections}{heading}{examples}\n"


def _with_params_named(name: str, f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose argument `params` goes by another name, such as `logits`."""

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            return f(*args, params=kwargs.pop(name), **kwargs)
        return f(*args, **kwargs)

    own = inspect.signature(f)
    renamed = [x.replace(name=name) if x.name == "params" else x for x in own.parameters.values()]
    vars(call)["__signature__"] = own.replace(parameters=renamed)
    return call


_DRAW_ARGS = """key: a JAX key or a `ps.random.Stream`.
    {}
    shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
    offset: the global index of the first row, if this batch is a shard of a larger one."""

_OUTPUT_ARGS = """flat: the network's output, `[..., output_size(size)]`.
    size: {}."""
