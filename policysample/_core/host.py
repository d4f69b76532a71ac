"""Calls from a compiled program to Python, whose exceptions JAX would reduce to their text."""

import collections
import contextlib
import uuid
from collections.abc import Callable, Iterator

import jax
import numpy as np

from policysample._core.types import PyTree

# An exception waits here, under the tag that JAX's own error quotes.
_raised: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=8)


def call_on_rows(f: Callable[..., PyTree], like: PyTree, words: jax.Array, *args: PyTree) -> PyTree:
    """One row's results, `like`. `f` gets NumPy arrays `[N, ...]` of all the rows of any `vmap`."""

    def on_host(words: jax.Array, *args: PyTree) -> PyTree:
        axes = words.shape[:-1]
        try:
            rows = jax.tree.map(
                lambda x: np.asarray(x).reshape(-1, *x.shape[len(axes) :]), (words, *args)
            )
            return jax.tree.map(lambda x: x.reshape(axes + x.shape[1:]), f(*rows))
        except BaseException as error:  # A signal's handler may raise in here too.
            _raised.append((tag := uuid.uuid4().hex, error))
            raise RuntimeError(f"{type(error).__name__}: {error} [{tag}]") from error

    return jax.pure_callback(on_host, like, words, *args, vmap_method="broadcast_all")


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise what `call_on_rows`'s function raised, in place of JAX's report of it."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as report:
        for tag, error in tuple(_raised):
            if tag in str(report):
                raise error from error.__cause__
        raise
