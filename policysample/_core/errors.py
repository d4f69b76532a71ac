"""Every error message starts with the name of the public function that the user called.

Public functions carry `@public`, and code beneath them raises `value_error` or `type_error`.
The outermost one gives the name, so library code may call public functions freely.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

from policysample._core.sharding import mappable

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_caller: contextvars.ContextVar[str | None] = contextvars.ContextVar("caller", default=None)
# Both are part of jit's cache key. The first holds the id of the thread that is inside `checked`,
# so a checked program is traced apart from its unchecked twin. The second then holds the caller's
# name, which the program's checks report. Unchecked programs are shared between callers.
checking_thread = jax.make_user_context(None)
_checked_caller = jax.make_user_context(None)


def public(f: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """A public function of arrays: it `names_errors`, and is `mappable`."""
    return names_errors(mappable(f))


def names_errors(f: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Name the errors raised beneath `f` as users spell it, such as `linalg.eigh` or `gather`."""
    path = f"{f.__module__}.{f.__qualname__}".split(".")[1:]
    name = ".".join(part for part in path if part[0] != "_" and part not in ("heads", "ops"))

    @functools.wraps(f)
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with named(name):
            return f(*args, **kwargs)

    return call


def named(name: str) -> contextlib.AbstractContextManager[None]:
    """As `names_errors`, for a block of code or a name that is not a function's path."""
    return _called_by(name) if _caller.get() is None else contextlib.nullcontext()


def user_code() -> contextlib.AbstractContextManager[None]:
    """Around a call to the user's own function, whose calls to us keep their own names."""
    return _called_by(None)


def with_caller(message: str) -> str:
    """`message`, after the name of the public function that is running."""
    return f"{_caller.get() or 'policysample'}: {message}"


def value_error(message: str) -> ValueError:
    """The error to raise for a wrong shape or size."""
    return ValueError(with_caller(message))


def type_error(message: str) -> TypeError:
    """The error to raise for a wrong type or dtype."""
    return TypeError(with_caller(message))


@contextlib.contextmanager
def _called_by(name: str | None) -> Iterator[None]:
    token = _caller.set(name)
    try:
        with _checked_caller(None if checking_thread.value is None else name):
            yield
    except TypeError as error:
        if "forward-mode autodiff (jvp) to a custom_vjp" not in str(error):
            raise
        raise type_error(
            "for jax.jvp or jax.jacfwd, wrap your function in ps.forward_mode"
        ) from None
    finally:
        _caller.reset(token)
