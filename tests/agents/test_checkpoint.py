import json
import os
import stat
from pathlib import Path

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
        actual = checkpoint.load(path, like)
        assert (actual["keys"] == keys).all()
        assert (actual["count"], actual["none"]) == (7, None)
        for x, y in zip(actual["arrays"], arrays, strict=True):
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


def test_every_dtype_that_is_accepted_comes_back(path):
    with pytest.raises(TypeError, match="cast it to one of") as caught:
        checkpoint.save(path, np.zeros(1, complex))
    names = str(caught.value).partition("one of ")[2].split(", ")
    tree = {name: np.arange(3).astype(name) for name in names}
    checkpoint.save(path, tree, {"sizes": (1, 2), "norm": float("inf"), "": "é\0"})
    assert checkpoint.metadata(path) == {"sizes": [1, 2], "norm": float("inf"), "": "é\0"}
    for name, x in checkpoint.load(path, tree).items():
        assert (x.dtype, x.tobytes()) == (tree[name].dtype, tree[name].tobytes())


@pytest.mark.parametrize(
    ("tree", "metadata", "message"),
    [
        *(
            ({"x": np.zeros(2, dtype)}, None, f"x has dtype {np.dtype(dtype)}")
            for dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, complex, ">f4", "U1", "V2")
        ),
        ({"x": 2**70}, None, "x has dtype object"),
        ({"__metadata__": 1.0}, None, "reserves the name '__metadata__'"),
        (TREE, {1: "a", "1": "b"}, "metadata has keys that are equal as strings"),
        (TREE, {"a": [{None: 0, "null": 1}]}, "metadata['a'][0] has keys that are equal"),
        (TREE, {"a": np.float32(1)}, "metadata['a'] must be a JSON value, got float32"),
    ],
)
def test_what_would_not_come_back_is_refused_before_any_write(path, tree, metadata, message):
    before = path.read_bytes()
    with raises((TypeError, ValueError), "checkpoint.save", message):
        checkpoint.save(path, tree, metadata)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_the_file_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []

    def record(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), checkpoint.metadata(path)))

    monkeypatch.setattr(os, "fsync", record)
    checkpoint.save(path, TREE, "new")
    assert synced == [(False, {"step": 12}), (True, "new")]


def test_two_writers_of_one_path_do_not_mix(path, monkeypatch):
    def after_another_save(partial, target):
        monkeypatch.undo()
        checkpoint.save(path, {"w": -TREE["w"]}, "inner")
        partial.replace(target)

    monkeypatch.setattr(Path, "replace", after_another_save)
    checkpoint.save(path, TREE, "outer")
    assert checkpoint.metadata(path) == "outer"
    assert_equal(checkpoint.load(path, TREE)["w"], TREE["w"])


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
        ({"policysample": json.dumps({"format_version": 5})}, "format version 5"),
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


def test_a_number_as_a_key_comes_back_as_a_string(path):
    checkpoint.save(path, TREE, {"returns": {100: 9.5}})
    assert checkpoint.metadata(path) == {"returns": {"100": 9.5}}
