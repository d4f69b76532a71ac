import threading
import tracemalloc

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from policysample import lazy
from tests.lazy.sources import Counting, memmap
from tests.support import assert_equal, raises

X = np.arange(24.0).reshape(12, 2)
KEY = jax.random.key(0)


def test_a_shape_costs_one_read_ever():
    source = Counting([{"obs": row, "action": 3} for row in X])
    t = lazy.of(source)
    assert t[:4].shape == {"obs": (4, 2), "action": (4,)}
    assert lazy.map(t, lambda row: row["obs"].sum()).dtype == np.float32
    assert source.reads == [0]


def test_ragged_rows_come_back_as_a_list():
    t = lazy.of(Counting([{"tokens": list(range(n)), "name": "x" * n, "n": n} for n in (1, 2, 3)]))
    rows = lazy.materialize(t[[2, 0]])
    assert [tokens.tolist() for tokens in rows["tokens"]] == [[0, 1, 2], [0]]
    assert rows["name"] == ["xxx", "x"]
    assert_equal(rows["n"], [3, 1])
    assert lazy.materialize(t[1])["name"] == "xx"
    assert_equal(lazy.materialize(lazy.map(t, lambda row: jnp.sum(row["tokens"]))), [0, 1, 3])


def test_a_reader_may_reuse_its_buffer():
    class Reusing(Counting):
        def __getitem__(self, i):
            self.rows[0] = i
            return self.rows

    assert_equal(lazy.materialize(lazy.of(Reusing(np.zeros(3))))[:, 0], [0, 1, 2])


def test_hdf5_files_as_people_save_them(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("obs", data=X.astype(">f8"), compression="gzip")
        file["time"] = 2**40 + np.arange(12)
        ragged = file.create_dataset("events", (12,), h5py.vlen_dtype(np.int32))
        ragged[3] = [7, 8]
        with raises(TypeError, "make a dict of its entries"):
            lazy.of(file)
        rows = lazy.materialize(lazy.of(dict(file))[[3, 0, 3]])
        assert lazy.equal(lazy.of(file["obs"]), lazy.of(file["obs"])).all()
    assert_equal(jax.jit(jnp.negative)(rows["obs"]), -X[[3, 0, 3]])
    assert_equal(rows["time"] - 2**40, [3, 0, 3])
    assert [events.tolist() for events in rows["events"]] == [[7, 8], [], [7, 8]]


def test_host_sources_and_arrays_mix(tmp_path):
    t = lazy.of((memmap(tmp_path, X), jnp.arange(12)))[[5, 2]]
    assert_equal(lazy.materialize(lazy.map(t, lambda row: row[0] * row[1])), [[50, 55], [8, 10]])


@pytest.mark.parametrize(
    "use",
    [
        lambda t: jax.jit(lazy.materialize)(t),
        lambda t: jax.jit(lambda: lazy.materialize(t[:2]))(),
        lambda t: jax.vmap(lambda i: t[i])(jnp.arange(2)),
        lambda t: lazy.minibatches(KEY, t, 2).scan(lambda *_: (0, None), 0),
    ],
)
def test_a_host_source_is_refused_in_traced_code(use):
    source = Counting(X)
    with raises(TypeError, "a host source cannot be read inside jit"):
        use(lazy.of(source))
    assert not source.reads


def test_a_minibatch_of_a_huge_source_takes_little_memory():
    def first_minibatch():
        return lazy.materialize(lazy.minibatches(KEY, lazy.of(range(2**31 - 1))[5:], 1000)[0])

    first_minibatch()
    tracemalloc.start()
    rows = first_minibatch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows)) == 1000
    assert 0.45 < rows.mean() / 2**31 < 0.55
    assert peak < 2e6


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("policysample")]


def test_prefetch_reads_ahead_by_its_depth_and_no_further():
    source = Counting(X)
    batches = lazy.prefetch(iter(lazy.map(lazy.of(source), jnp.negative)), depth=3)
    assert_equal(next(batches), -X[0])
    for thread in readers():
        thread.join(10)
    assert not readers()  # Though the loop is neither finished nor closed.
    assert source.reads == [0, 1, 2, 3]
    assert_equal(list(batches), -X[1:])
    assert source.reads == list(range(12))


def test_a_readers_error_comes_in_its_turn():
    class Failing(Counting):
        def __getitem__(self, i):
            if i == 2:
                raise OSError("bad sector")
            return super().__getitem__(i)

    source, seen = Failing(X), []
    with raises(OSError, "bad sector"):
        seen.extend(lazy.prefetch(lazy.of(source)))
    assert_equal(seen, X[:2])
    assert source.reads == [0, 1]
    assert not readers()


def test_an_error_of_the_iterable_comes_in_its_turn():
    t, seen = lazy.of(Counting(X)), []
    with raises(IndexError, "id 99"):
        seen.extend(lazy.prefetch(t[i] for i in (0, 1, 99)))
    assert_equal(seen, X[:2])


def test_leaving_the_loop_leaves_no_thread():
    for _ in lazy.prefetch(lazy.of(Counting(X))):
        break
    assert not readers()
