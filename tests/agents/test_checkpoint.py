import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from policysample.agents import checkpoint
from tests.support import assert_equal, raises

TREE = {"w": np.arange(6.0, dtype=np.float32).reshape(2, 3)}


@pytest.fixture
def path(tmp_path):
    checkpoint.save(tmp_path / "saved", TREE, {"step": 12})
    return tmp_path / "saved"


def test_every_kind_of_leaf_comes_back(path):
    keys = jax.random.split(jax.random.key(1, impl="rbg"))
    arrays = [jnp.full(2, 1.5, jnp.bfloat16), jnp.zeros((0, 2), bool), jnp.int8(3), TREE["w"].T]
    tree = {"keys": keys, "arrays": arrays, "count": 7, "none": None}
    checkpoint.save(path, tree)
    for like in (tree, {**jax.eval_shape(lambda: tree), "count": 0}):
        found = checkpoint.load(path, like)
        assert (found["keys"] == keys).all()
        assert (found["count"], found["none"]) == (7, None)
        for x, y in zip(found["arrays"], arrays, strict=True):
            assert x.dtype == y.dtype
            assert_equal(x, y)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with raises(OSError, "no space left"):
        checkpoint.save(path, {"w": -TREE["w"]})
    assert_equal(checkpoint.load(path, TREE)["w"], TREE["w"])
    assert list(path.parent.iterdir()) == [path]


def test_no_cut_and_no_changed_byte_loads_as_other_data(path):
    whole = path.read_bytes()
    cut = [whole[:length] for length in range(len(whole))]
    changed = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for contents in cut + changed:
        path.write_bytes(contents)
        with raises(checkpoint.CheckpointError, str(path)):
            checkpoint.load(path, TREE)
        assert path.read_bytes() == contents


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "policysample did not write it"),
        ({"policysample": json.dumps({"format_version": 2})}, "format version 2"),
    ],
)
def test_a_foreign_or_newer_file_is_named(path, header, message):
    safetensors.numpy.save_file(TREE, path, header)
    with raises(checkpoint.CheckpointError, message):
        checkpoint.metadata(path)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": TREE["w"].T}, "holds 'w' as float32[2, 3], where float32[3, 2] is needed"),
        ({**TREE, "b": 1}, "holds no array 'b'"),
        ({}, "holds an array 'w' that has no place"),
    ],
)
def test_the_tree_must_fit(path, like, message):
    with raises(checkpoint.CheckpointError, message):
        checkpoint.load(path, like)
