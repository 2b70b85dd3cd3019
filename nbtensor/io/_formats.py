"""Detecting a file's format from its content, and opening it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtensor.io import _gguf, _mxnet, _native, _numpy_files, _safetensors
from nbtensor.io._source import Contents, Deferred, Entry, SourceBuffer, SourceFile, map_leaves

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
SHARD = re.compile(r"\d-of-0*([2-9]|[1-9]\d+)\.safetensors$", re.IGNORECASE)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], mmap: bool = False, verify: bool = True) -> Iterator[Contents]:
    """Open a file of any supported format, and yield its contents.

    The entries can be read until the ``with`` block ends. If the file is damaged, either opening it or
    reading an entry raises ValueError.
    """
    with contextlib.ExitStack() as stack:
        with _path_in_errors(path):
            source = SourceFile(_file_in(Path(path).expanduser()), stack, mmap, verify)
            contents = _contents(source)
            tree = map_leaves(contents.tree, functools.partial(_with_path_in_errors, path))
        yield contents._replace(tree=tree, files=[*dict.fromkeys([source.path, *contents.files])])


def read_bytes(data: Any) -> Any:
    """Return the tree of tensors in an in-memory file of MXNet's or NumPy's format."""
    with contextlib.ExitStack() as stack, _path_in_errors("the buffer"):
        source = SourceBuffer(data, stack)
        if not source.bytes(0, 8, "its start").startswith((_mxnet.MAGIC, b"PK", _numpy_files.MAGIC)):
            raise ValueError("it is not in MXNet's format")
        return map_leaves(_contents(source).tree, lambda _, leaf: leaf.read())


def _with_path_in_errors(path: str | os.PathLike[str], _: str, leaf: Any) -> Any:
    """Wrap the `read` functions of `leaf` so that their errors name the file."""
    if isinstance(leaf, Entry) and leaf.raw:
        leaf = dataclasses.replace(leaf, raw=leaf.raw._replace(read=_path_in_errors(path)(leaf.raw.read)))
    if isinstance(leaf, Entry) and (raw := leaf.in_gguf):
        leaf = dataclasses.replace(leaf, in_gguf=raw._replace(read=_path_in_errors(path)(raw.read)))
    if isinstance(leaf, Entry | Deferred):
        return dataclasses.replace(leaf, read=_path_in_errors(path)(leaf.read))
    return leaf


@contextlib.contextmanager
def _path_in_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)!r}: {error}") from None
    except (TypeError, RecursionError) as error:  # a header field had an unexpected type
        raise ValueError(f"cannot load {os.fspath(path)!r}: its header is damaged ({error})") from None


def _file_in(path: Path) -> Path:
    """Return `path`, or if it is a directory, the single checkpoint in it."""
    if not path.is_dir():
        return path
    # In archives and on foreign file systems, macOS stores a file's attributes in a "._" companion file.
    children = [file for file in path.iterdir() if not file.name.startswith("._")]
    indices = [file for file in children if file.name.lower().endswith(INDEX_SUFFIX)]
    files = [file for file in children if file.name.lower().endswith(SUFFIX)]
    indexed = {str(shard).lower() for index in indices for shard in _weight_map(index).values()}
    shards = [file for file in files if SHARD.search(file.name) or file.name.lower() in indexed]
    checkpoints = indices + [file for file in files if file not in shards]
    if len(checkpoints) != 1:
        problem = (
            "shards but no index"
            if shards and not checkpoints
            else f"{len(checkpoints)} safetensors checkpoints"
        )
        raise ValueError(f"the directory has {problem}; name one file")
    return checkpoints[0]


def _contents(source: SourceFile) -> Contents:
    start = source.bytes(0, min(source.size, 64), "its start")
    if start.startswith(_gguf.MAGIC):
        return _gguf.contents(source)
    if start.startswith(_numpy_files.MAGIC):
        return _numpy_files.npy_contents(source)
    if (start[8:9] == b"{" or start[8:9].isspace()) and start[4:8] == bytes(4):
        return _from_safetensors(source)
    if start.startswith(_mxnet.MAGIC):
        return _mxnet.contents(source)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        return _numpy_files.npz_contents(source)
    if source.size > 8 and start.decode(json.detect_encoding(start), "replace").lstrip().startswith("{"):
        return _from_shards(source)
    if start[8:9] == b"{":
        return _from_safetensors(source)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith(b"\x80") and start[1:2] in b"\2\3\4\5" and source.size > 9:
        raise ValueError(
            "it looks like a pickle, and nothing is unpickled, since that can run code; "
            "if you trust the file, read it with the library that wrote it"
        )
    cause = f"it is truncated, at {source.size} bytes, or " if source.size < 9 else "it is "
    raise ValueError(f"{cause}not safetensors, .npy, .npz, GGUF or MXNet's format")


def _from_safetensors(source: SourceFile) -> Contents:
    arrays, metadata = _safetensors.read_header(source)
    if any(key in metadata for key in _native.KEYS):
        return _native.contents(source, arrays, metadata)
    entries = {name: _safetensors.entry_for(source, name, array) for name, array in arrays.items()}
    return Contents("safetensors", entries, metadata)


def _weight_map(index: Path) -> dict[str, Any]:
    """Return the index's map from each tensor's name to its shard."""
    if not index.is_file() or index.stat().st_size > _safetensors.MAX_HEADER_BYTES:
        raise ValueError(f"{index.name!r} is too large for an index of shards, or is not a regular file")
    weight_map = _safetensors.parse_json(index.read_bytes(), "its JSON").get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError("it is JSON, but not an index of shards, which has a 'weight_map'")
    return weight_map


def _from_shards(index: SourceFile) -> Contents:
    weight_map = _weight_map(index.path)
    entries: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for shard in dict.fromkeys(weight_map.values()):
        with index.shard(shard) as source:
            contents = _from_safetensors(source)
        if not isinstance(contents.tree, dict):
            raise ValueError(f"its shard {shard!r} does not hold tensors by name")
        entries |= {
            name: entry for name, entry in contents.tree.items() if weight_map.get(name, shard) == shard
        }
        metadata |= contents.metadata
    for name in weight_map:
        if name not in entries:
            raise ValueError(f"its index puts {name!r} in {weight_map[name]!r}, which does not have it")
    files = [index.path.parent / shard for shard in set(weight_map.values())]
    return Contents(
        "sharded safetensors", {name: entries[name] for name in (*weight_map, *entries)}, metadata, files
    )
