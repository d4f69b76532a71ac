"""Random programs of lazy operations equal the same done eagerly."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from policysample import lazy
from tests.lazy.sources import Counting, memmap
from tests.support import assert_equal, quick_jit

DATA = np.arange(36, dtype=np.int32).reshape(12, 3) ** 2


def an_index(rng, length):
    match rng.integers(3) if length else 0:
        case 0:
            start, stop = (rng.choice([None, rng.integers(-length - 2, length + 3)]) for _ in "ab")
            return slice(start, stop, rng.choice([None, 2, -1, -3]))
        case 1:
            return rng.integers(-length, length, rng.integers(1, 15))
        case _:
            return rng.random(length) < 0.7


def affine(row, scale, shift):
    return row[::-1] * scale + shift


def run(seed, t, as_index=lambda index: index):
    """The lazy and the eager result of one random program."""
    rng, expected = np.random.default_rng(seed), DATA

    def converted(index):
        return as_index(index) if getattr(index, "dtype", bool) == np.int64 else index

    for _ in range(7):
        index = an_index(rng, len(t))
        match rng.integers(5):
            case 0 if len(expected[index]):
                t, expected = t[converted(index)], expected[index]
            case 1:
                others = rng.integers(len(t), size=len(expected[index]))
                t, expected = t.at[converted(index)].set(t[converted(others)]), expected.copy()
                expected[index] = expected[others]
            case 2:
                t = lazy.concatenate([t[converted(index)], t])
                expected = np.concatenate([expected[index], expected])
            case 3:
                t, expected = lazy.repeat(t, 2), expected.repeat(2, axis=0)
            case 4:
                scale, shift = rng.integers(1, 4, 2, dtype=np.int32)
                t = lazy.map(t, affine, scale, shift)
                expected = np.array([affine(row, scale, shift) for row in expected])
        assert len(t) == len(expected)
    return t, expected


@pytest.fixture
def sources(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        yield {
            "numpy": lambda data: data,
            "jax": jnp.asarray,
            "memmap": lambda data: memmap(tmp_path, data),
            "hdf5": lambda data: file.create_dataset("rows", data=data),
            "custom": Counting,
        }


@pytest.mark.parametrize("kind", ["numpy", "memmap", "hdf5", "custom"])
@pytest.mark.slow
def test_random_programs(kind, sources):
    source = sources[kind](DATA)
    for seed in range(25):
        t, expected = run(seed, lazy.of(source))
        assert (t.shape, t.dtype) == (expected.shape, expected.dtype)
        assert_equal(lazy.materialize(t), expected)


@pytest.mark.parametrize("seed", range(100, 110))
def test_random_programs_with_traced_ids(seed):
    def program(data, zero):
        t, expected = run(seed, lazy.of(data), lambda index: index + zero)
        return lazy.materialize(t), expected

    assert_equal(*quick_jit(program)(DATA, 0))


@pytest.mark.slow
def test_nothing_is_read_early_or_twice():
    for seed in range(25):
        source = Counting(DATA)
        (first, _), (second, _) = (run(s, lazy.of(source)) for s in (seed, seed + 1))
        batches = list(lazy.minibatches(jax.random.key(0), lazy.of(source), 5))
        assert "host Counting[12]" in repr(first)
        assert not source.reads
        lazy.materialize({"a": first, "b": (second, batches[0])})
        assert sorted(source.reads) == sorted({*first.ids, *second.ids, *batches[0].ids})


@pytest.mark.parametrize("kind", ["numpy", "jax", "memmap", "hdf5"])
def test_two_batch_axes_and_ids_of_any_shape(kind, sources):
    t = lazy.of(sources[kind](DATA.reshape(3, 4, 3)), batch_axes=2)
    for index in (7, -1, [[11, 3, 4], [3, 2, 5]], np.zeros((0, 2), int), slice(None)):
        assert t[index].shape == DATA[index].shape
        assert_equal(lazy.materialize(t[index]), DATA[index])
