"""A pytree of arrays in one safetensors file. It needs the `train` extra.

A tensor's name is its path in the pytree, joined by "/". The header's `policysample` entry is JSON:
`format_version`, a CRC-32 of each tensor in `checksums`, and the caller's `metadata`.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from policysample._core.errors import names_errors, type_error, value_error
from policysample._core.files import replacing
from policysample._core.types import PyTree
from policysample.agents import _migration

__all__ = ["FORMAT_VERSION", "CheckpointError", "arrays", "load", "metadata", "save"]

FORMAT_VERSION = 4
_ENTRY = "policysample"
# What safetensors both writes and reads back as NumPy arrays.
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64"),
)
_Path = str | os.PathLike[str]


class CheckpointError(ValueError):
    """The file is incomplete, damaged, too new, or not a checkpoint of this pytree."""


@names_errors
def save(path: _Path, tree: PyTree, metadata: Any = None) -> None:
    """Save a pytree of arrays. The file is replaced atomically, so it is never left half written.

    Under `jax.distributed`, every process must call this, and process 0 writes the file.

    Args:
        path: the file to write.
        tree: a pytree of arrays, JAX keys and Python numbers.
        metadata: any JSON value. A tuple comes back as a list, and a key as a string.

    Raises:
        TypeError: if a leaf has a dtype that the file cannot hold, such as float8, int4 or
            complex128, or if `metadata` is not JSON. Nothing is written.
        ValueError: if two leaves have one name, or a leaf is named `__metadata__`.
    """
    import safetensors.numpy

    tensors = {name: _on_host(name, leaf) for name, leaf in _named(tree).items()}
    if "__metadata__" in tensors:
        raise value_error("safetensors reserves the name '__metadata__'")
    _require_json("metadata", metadata)
    if jax.process_index():
        return
    checksums = {name: _checksum(x) for name, x in tensors.items()}
    header = {"format_version": FORMAT_VERSION, "checksums": checksums, "metadata": metadata}
    header["metadata_checksum"] = _metadata_checksum(header)
    contents = safetensors.numpy.save(tensors, {_ENTRY: json.dumps(header)})
    with replacing(Path(path)) as partial:
        partial.write_bytes(contents)


def metadata(path: _Path) -> Any:
    """Return the JSON value that `save` stored in the file at `path`, without reading its arrays.

    Examples:
        >>> path = getfixture("tmp_path") / "agent.safetensors"
        >>> ps.agents.checkpoint.save(path, [], {"step": 7})
        >>> ps.agents.checkpoint.metadata(path)
        {'step': 7}
    """
    with _open(path) as file:
        return _header(path, file)["metadata"]


@names_errors
def load(path: _Path, like: PyTree, *, partial: bool = False, action_spec: PyTree = None) -> PyTree:
    """Return the arrays at `path`, with their checksums verified and any older state converted.

    They take the structure, shapes, dtypes and shardings of `like`, which may come from
    `jax.eval_shape`, and with `partial` may leave some out. A `policy.Actor` that was saved without
    running statistics comes back without them. SAC's critics in a file of format 1 need the
    environment's `action_spec`, unless a run wrote the file.

    Raises:
        CheckpointError: if the file is damaged or too new, or its arrays do not match `like`.

    Examples:
        >>> path = getfixture("tmp_path") / "agent.safetensors"
        >>> ps.agents.checkpoint.save(path, {"weights": jnp.ones(3)})
        >>> print(ps.agents.checkpoint.load(path, {"weights": jnp.zeros(3)})["weights"])
        [1. 1. 1.]
    """
    with _open(path) as file:
        header = _header(path, file)
        saved, version = header["checksums"].keys(), header["format_version"]
        like = _migration.without_unsaved_parts(like, saved)
        wanted = _named(like)
        moved, added = _migration.to_version_3(like, saved) if version < 3 else ({}, {})
        added |= _migration.unknown_info(like, saved) if version < 4 else {}
        sources = {name: moved.get(name, name) for name in wanted if name not in added}
        if missing := sorted({*sources.values()} - saved):
            raise _checkpoint_error(path, f"holds no array {missing[0]!r}")
        if not partial and (extra := sorted(saved - {*sources.values()})):
            raise _checkpoint_error(path, f"holds an array {extra[0]!r} that has no place here")
        tensors = {name: _verified(path, file, header, old) for name, old in sources.items()}
    for name, x in tensors.items():
        _require_like(path, name, x, wanted[name])
    structure = jax.tree.structure(like)
    tree = jax.tree.unflatten(structure, map((tensors | added).get, wanted))
    if version == 1:
        tree = _migration.to_version_2(tree, action_spec, header["metadata"])
    return jax.tree.map(_restored, tree, like)


def arrays(path: _Path, prefix: str = "") -> dict[str, np.ndarray]:
    """Return the arrays at `path` whose names start with `prefix`, by the rest of their names."""
    with _open(path) as file:
        header = _header(path, file)
        names = [name for name in header["checksums"] if name.startswith(prefix)]
        return {name[len(prefix) :]: _verified(path, file, header, name) for name in names}


def _verified(path: _Path, file: Any, header: dict[str, Any], name: str) -> np.ndarray:
    if _checksum(x := file.get_tensor(name)) != header["checksums"][name]:
        raise _checkpoint_error(path, f"is damaged: {name!r} does not match its checksum")
    return x


def _named(tree: PyTree) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {_migration.name_of(path): x for path, x in leaves}
    if len(named) < len(leaves):
        raise value_error("two paths in the pytree have one name, once joined by '/'")
    return named


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _on_host(name: str, leaf: Any) -> np.ndarray:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise type_error(f"{name} must be an array, got {type(leaf).__name__}")
    x = jax.random.key_data(leaf) if isinstance(leaf, jax.Array) and _is_key(leaf) else leaf
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    x = np.asarray(x, order="C")
    if x.dtype not in _DTYPES:
        raise type_error(
            f"{name} has dtype {x.dtype}, which a checkpoint cannot hold; "
            f"cast it to one of {', '.join(_DTYPES)}"
        )
    return x


def _require_json(name: str, value: Any) -> None:
    """Refuse what would be lost. `json` turns the key 1 into "1", even beside a key "1"."""
    if isinstance(value, dict):
        if len(json.loads(json.dumps(dict.fromkeys(value)))) < len(value):
            raise type_error(f"{name} has keys that are equal as strings")
        for key, part in value.items():
            _require_json(f"{name}[{key!r}]", part)
    elif isinstance(value, list | tuple):
        for i, part in enumerate(value):
            _require_json(f"{name}[{i}]", part)
    elif not isinstance(value, str | int | float | None):
        raise type_error(f"{name} must be a JSON value, got {type(value).__name__}")


def _checksum(x: np.ndarray) -> int:
    return zlib.crc32(x.reshape(-1).view(np.uint8).data)


def _metadata_checksum(header: dict[str, Any]) -> int:
    """From format 3 it covers the version, since a damaged one would set off a conversion."""
    version = header["format_version"]
    return zlib.crc32(json.dumps(header["metadata"]).encode(), version if version > 2 else 0)


def _require_like(path: _Path, name: str, x: np.ndarray, like: Any) -> None:
    expected = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
    expected = expected if hasattr(expected, "dtype") else np.asarray(expected)
    if (x.shape, x.dtype) != (expected.shape, expected.dtype):
        actual, needed = (f"{y.dtype}{list(y.shape)}" for y in (x, expected))
        raise _checkpoint_error(path, f"holds {name!r} as {actual}, where {needed} is needed")


def _restored(x: np.ndarray, like: Any) -> Any:
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return x if hasattr(like, "dtype") else x.item()
    is_committed = getattr(like, "committed", True)
    if like.sharding is None or (len(like.sharding.device_set) == 1 and not is_committed):
        array = jnp.asarray(x)
    else:
        array = jax.make_array_from_callback(x.shape, like.sharding, x.__getitem__)
    dtype: Any = like.dtype
    return jax.random.wrap_key_data(array, dtype=dtype) if _is_key(like) else array


def _open(path: _Path) -> Any:
    import safetensors

    Path(path).open("rb").close()  # For Python's own errors, which name the file.
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise _checkpoint_error(
            path, f"is cut off, or is not a safetensors file ({error})"
        ) from None


def _header(path: _Path, file: Any) -> dict[str, Any]:
    if _ENTRY not in (file.metadata() or {}):
        raise _checkpoint_error(path, "is a safetensors file, but policysample did not write it")
    try:
        header = json.loads(file.metadata()[_ENTRY])
        newer = header["format_version"] > FORMAT_VERSION
        intact = newer or (
            header["format_version"] >= 1
            and isinstance(header["checksums"], dict)
            and _metadata_checksum(header) == header["metadata_checksum"]
        )
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise _checkpoint_error(path, "is damaged: its header has changed")
    if newer:
        raise _checkpoint_error(
            path,
            f"has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade policysample",
        )
    if set(file.keys()) != set(header["checksums"]):
        raise _checkpoint_error(path, "is damaged: its list of arrays has changed")
    return header


def _checkpoint_error(path: _Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{os.fspath(path)!r} {problem}")
