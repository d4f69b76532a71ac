"""Read the rows of lazy tensors, at once or in the background, and run their plans."""

import collections
import functools
import itertools
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import as_count
from policysample._core.errors import named, names_errors
from policysample._core.types import Array, PyTree, Shape
from policysample.lazy import _ids
from policysample.lazy._host import HostRows, Ragged, collate
from policysample.lazy._recipe import Recipe, is_numeric, to_device
from policysample.lazy._tensor import Tensor, is_tensor, refuse_tracing

# For each host source, the ids that were read, in ascending order, and their rows.
_Reads: TypeAlias = dict[HostRows, tuple[np.ndarray, Any]]
# The generator runs after `prefetch` has returned, so it has to name its own errors.
_NAME = "lazy.prefetch"


@names_errors
def materialize(t: PyTree) -> PyTree:
    """Read the rows of lazy tensors, and apply their plans.

    Each row of a host source is read once, however many of the tensors hold it.

    Args:
        t: a lazy tensor, or a pytree that holds some. Other leaves pass through unchanged.

    Returns:
        `t`, with each tensor replaced by its data, `[*ids.shape, ...]`. Host rows come back as
        NumPy arrays unless a plan has run on them, and as a list if their shapes differ. A row
        whose traced id was out of range holds NaN, or -1 cast to its dtype.

    Raises:
        TypeError: if a host source would be read inside `jit`, `scan` or `vmap`.

    Examples:
        >>> t = ps.lazy.of(jnp.arange(10.0))
        >>> print(*ps.lazy.materialize((t[:2], t[jnp.array([9, 9])])))
        [0. 1.] [9. 9.]
    """
    return _finish(t, _read(_wanted_rows(t)))


def _wanted_rows(tree: PyTree) -> dict[HostRows, list[np.ndarray]]:
    """The ids that these tensors need from each host source."""
    wanted = collections.defaultdict(list)
    for t in filter(is_tensor, jax.tree.leaves(tree, is_tensor)):
        for host in t._recipe.hosts:
            wanted[host].append(np.ravel(t.ids))
    # An iota is traced only inside `jit` or `scan`, where the rows would become constants.
    if wanted and _ids.is_traced(jax.lax.iota(jnp.int32, 0)):
        refuse_tracing()
    return wanted


def _read(wanted: dict[HostRows, list[np.ndarray]]) -> _Reads:
    """Read each distinct row once. This calls no JAX function, so any thread may run it."""
    distinct = {host: np.unique(np.concatenate(parts)) for host, parts in wanted.items()}
    return {host: (ids, host.read(ids)) for host, ids in distinct.items()}


def _finish(tree: PyTree, reads: _Reads) -> PyTree:
    """Replace each tensor by its data, from the host rows that were read."""
    return jax.tree.map(lambda t: _rows(t, reads) if is_tensor(t) else t, tree, is_leaf=is_tensor)


def _rows(t: Tensor, reads: _Reads) -> PyTree:
    recipe, shape, ids = t._recipe, t.ids.shape, t.ids.ravel()
    if recipe.hosts:
        return _host_rows(recipe, ids, shape, reads)
    rows = jax.tree.map(lambda x: recipe.gather(x, ids), recipe.source)
    if recipe.functions:
        rows = jax.vmap(recipe.transform)(rows)
    # Filled last, so that no transform can hide an invalid row or take a NaN gradient from it.
    if not t._all_valid and (isinstance(ids, jax.Array) or (ids == _ids.INVALID).any()):
        rows = jax.tree.map(lambda x: _fill_invalid(x, ids), rows)
    return jax.tree.map(functools.partial(_unflatten_batch, shape), rows)


@jax.jit
def _fill_invalid(rows: Array, ids: Array) -> Array:
    if jnp.issubdtype(rows.dtype, jax.dtypes.prng_key):
        return rows
    fill = jnp.array(jnp.nan if jnp.issubdtype(rows.dtype, jnp.inexact) else -1).astype(rows.dtype)
    return jnp.where(jnp.expand_dims(ids == _ids.INVALID, range(1, rows.ndim)), fill, rows)


def _host_rows(recipe: Recipe, ids: np.ndarray, shape: Shape, reads: _Reads) -> PyTree:
    def picked(host: HostRows) -> Any:
        known, rows = reads[host]
        places = np.searchsorted(known, ids)
        return rows[places] if host.is_array else Ragged(rows[i] for i in places)

    columns = recipe.over_source(picked, lambda x: recipe.gather(x, ids))
    rows = jax.tree.map(lambda x: collate(x.rows) if isinstance(x, Ragged) else x, columns)
    if recipe.functions and is_numeric(rows):
        rows = jax.vmap(recipe.transform)(jax.tree.map(to_device, rows))
    elif recipe.functions:
        one_by_one = [jax.tree.map(lambda x, i=i: x[i], columns) for i in range(len(ids))]
        rows = collate([recipe.transform(row) for row in one_by_one])
    return jax.tree.map(functools.partial(_unflatten_batch, shape), rows)


def _unflatten_batch(shape: Shape, rows: Any) -> Any:
    """Give a flat batch the shape of the ids; for ragged rows, as nested lists."""
    if not isinstance(rows, Ragged):
        return rows.reshape(shape + rows.shape[1:])
    cells = np.fromiter(rows.rows, object, len(rows.rows))
    return cells.reshape(shape).tolist()


@names_errors
def prefetch(batches: Iterable[PyTree], depth: int = 2) -> Generator[PyTree, None, None]:
    """Return a generator of `materialize(batch)` for each of `batches`, reading `depth` ahead.

    `batches` is an iterable of lazy tensors or of pytrees of them, such as `minibatches` returns.
    They are read in the background, in order, and never two at once. An error from a read is raised
    where its batch would have come. Plans run in the caller's thread. Each background thread ends
    after one read, so an abandoned loop leaves none waiting.

    Examples:
        >>> batches = ps.lazy.minibatches(jax.random.key(0), ps.lazy.of(range(100)), 25)
        >>> print(sum(batch.sum() for batch in ps.lazy.prefetch(batches)))
        4950
    """
    return _prefetch(iter(batches), as_count("depth", depth, least=1))


def _prefetch(batches: Iterable[PyTree], depth: int) -> Generator[PyTree, None, None]:
    pending: collections.deque[_Read] = collections.deque()
    stopped = threading.Event()
    failure: Exception | None = None

    def fill() -> None:
        nonlocal failure
        try:
            for batch in itertools.islice(batches, 0 if failure else depth + 1 - len(pending)):
                pending.append(_Read(batch, pending[-1].thread if pending else None, stopped))
        except Exception as error:  # Raised after the batches before it.
            failure = error

    try:
        fill()
        while pending:
            yield pending[0].result()
            pending.popleft()
            fill()
        if failure:
            raise failure
    finally:
        stopped.set()
        for read in pending:
            read.thread.join()


class _Read:
    """One batch's read, in a thread that waits for the one before."""

    def __init__(
        self, batch: PyTree, before: threading.Thread | None, stopped: threading.Event
    ) -> None:
        with named(_NAME):
            wanted = _wanted_rows(batch)
        rows: Future[_Reads] = Future()

        def run() -> None:
            if before is not None:
                before.join()
            try:
                rows.set_result({} if stopped.is_set() else _read(wanted))
            except BaseException as error:
                stopped.set()
                rows.set_exception(error)

        self._batch, self._rows = batch, rows
        self.thread = threading.Thread(target=run, name="policysample.lazy.prefetch")
        self.thread.start()

    def result(self) -> PyTree:
        self.thread.join()
        with named(_NAME):
            return _finish(self._batch, self._rows.result())
