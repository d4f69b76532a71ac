import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from policysample import lazy
from tests.support import SIGNIFICANCE, assert_equal, nan, raises

KEY = ps.random.stream(0)


def order(key, length):
    return lazy.minibatches(key, lazy.of(jnp.arange(length)), length)[0].ids


def orders(count, length):
    return np.asarray(jax.jit(jax.vmap(lambda k: order(k, length)))(ps.random.split(KEY, count)))


@pytest.mark.parametrize(("length", "size"), [(0, 3), (1, 1), (3, 8), (1000, 64)])
def test_every_row_comes_once(length, size):
    batches = lazy.minibatches(KEY, lazy.of(range(length)), size)
    assert sorted(i for batch in batches for i in batch.ids) == list(range(length))
    whole = lazy.minibatches(KEY, lazy.of(range(length)), size, drop_remainder=True)
    assert [len(batch) for batch in whole] == [size] * (length // size)


def test_the_order_is_frozen_and_the_same_however_it_is_read():
    expected = np.reshape([8, 1, 0, 4, 10, 7, 11, 9, 6, 5, 3, 2], (3, 4))
    t = lazy.of(jnp.arange(12.0))
    batches = lazy.minibatches(KEY, {"x": t, "y": t[::-1]}, 4)
    scanned = jax.jit(lambda b: b.scan(lambda _, batch: (0, lazy.materialize(batch)), 0)[1])(
        batches
    )
    assert_equal(scanned["x"], expected)
    assert_equal(scanned["y"], 11 - expected)
    indexed = jax.vmap(lambda i: lazy.materialize(batches[i]["x"]))(jnp.arange(4))
    assert_equal(indexed, [*expected, [nan] * 4])
    assert_equal(
        list(lazy.prefetch(lazy.minibatches(KEY, lazy.of(range(12)), 6))), expected.reshape(2, 6)
    )


@pytest.mark.slow
def test_all_orders_of_five_rows_are_equally_likely():
    _, counts = np.unique(orders(60_000, 5), axis=0, return_counts=True)
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


@pytest.mark.slow
def test_neighbours_are_unrelated():
    found = orders(2000, 256)
    for gaps in (found[:, 0], np.diff(found).ravel() % 256 - 1, (found[:, 1:] ^ found[:, :-1]) - 1):
        assert stats.chisquare(np.bincount(gaps.ravel())).pvalue > SIGNIFICANCE


def test_scan_copies_no_source():
    def total(x):
        batches = lazy.minibatches(KEY, lazy.of(x, batch_axes=2), 16)
        return batches.scan(lambda s, batch: (s + jnp.sin(lazy.materialize(batch)), None), x[0])

    x = jax.ShapeDtypeStruct((256, 16, 512), jnp.float32)
    assert jax.jit(total).lower(x).compile().memory_analysis().temp_size_in_bytes < x.size * 4 / 20


def test_errors_name_the_cause():
    t = lazy.of(np.zeros(5))
    with raises(ValueError, "2 does not divide 5 rows", "drop_remainder"):
        lazy.minibatches(KEY, t, 2).scan(lambda *_: (0, None), 0)
    with raises(ValueError, "equal lengths, got [4, 5]"):
        lazy.minibatches(KEY, (t, t[1:]), 2)
    with raises(TypeError, "expected a lazy tensor"):
        lazy.minibatches(KEY, np.zeros(5), 2)
    with raises(ValueError, "size must be at least 1"):
        lazy.minibatches(KEY, t, 0)
