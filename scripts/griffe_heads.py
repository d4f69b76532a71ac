"""Shows a head's public functions in the API reference, where its source has their formulas."""

import importlib
import inspect
from typing import Any

import griffe

# At run time the aliases have become long unions.
_ALIASES = {
    "key": "Key",
    "shape": "ShapeLike",
    "offset": "int | Array",
    "size": "int | Sequence[int]",
    "low": "ArrayLike | None",
    "high": "ArrayLike | None",
}


class KitFunctions(griffe.Extension):
    """Takes the parameters and the docstring of each `@_kit` function from the imported module."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not any(str(decorator.value).startswith("_kit.") for decorator in func.decorators):
            return
        public = getattr(importlib.import_module(func.module.path), func.name)
        func.docstring = griffe.Docstring(public.__doc__, parent=func, parser="google")
        func.parameters = griffe.Parameters(
            *map(_parameter, inspect.signature(public).parameters.values())
        )


def _parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    is_params = getattr(parameter.annotation, "__name__", "") == "Params"
    return griffe.Parameter(
        parameter.name,
        annotation="Params" if is_params else _ALIASES.get(parameter.name, "ArrayLike"),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
