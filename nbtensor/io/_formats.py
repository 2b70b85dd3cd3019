"""Telling what a file is by its content."""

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
from nbtensor.io._source import Buffered, Contents, Deferred, Entry, Source, mapped

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
SHARD = re.compile(r"\d-of-0*([2-9]|[1-9]\d+)\.safetensors$", re.IGNORECASE)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], mmap: bool = False, verify: bool = True) -> Iterator[Contents]:
    """Its entries can be read until the block ends. Finding them, or `read`, raises ValueError on damage."""
    with contextlib.ExitStack() as stack:
        with _naming(path):
            source = Source(_file_in(Path(path).expanduser()), stack, mmap, verify)
            found = _contents(source)
            tree = mapped(found.tree, functools.partial(_guarded, path))
        yield found._replace(tree=tree, files=[*dict.fromkeys([source.path, *found.files])])


def read_bytes(data: Any) -> Any:
    """The tree of tensors in a file of MXNet's or NumPy's that is in memory."""
    with contextlib.ExitStack() as stack, _naming("the buffer"):
        source = Buffered(data, stack)
        if not source.bytes(0, 8, "its start").startswith((_mxnet.MAGIC, b"PK", _numpy_files.MAGIC)):
            raise ValueError("it is not in MXNet's format")
        return mapped(_contents(source).tree, lambda _, leaf: leaf.read())


def _guarded(path: str | os.PathLike[str], _: str, leaf: Any) -> Any:
    if isinstance(leaf, Entry) and leaf.raw:
        leaf = dataclasses.replace(leaf, raw=leaf.raw._replace(read=_naming(path)(leaf.raw.read)))
    if isinstance(leaf, Entry) and (raw := leaf.in_gguf):
        leaf = dataclasses.replace(leaf, in_gguf=raw._replace(read=_naming(path)(raw.read)))
    if isinstance(leaf, Entry | Deferred):
        return dataclasses.replace(leaf, read=_naming(path)(leaf.read))
    return leaf


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)!r}: {error}") from None
    except (TypeError, RecursionError) as error:  # of a header that has the wrong thing in some place
        raise ValueError(f"cannot load {os.fspath(path)!r}: its header is damaged ({error})") from None


def _file_in(path: Path) -> Path:
    """A directory stands for its one checkpoint."""
    if not path.is_dir():
        return path
    # macOS keeps the attributes of a file in a "._" twin, in archives and on other systems' disks.
    named = [file for file in path.iterdir() if not file.name.startswith("._")]
    indices = [file for file in named if file.name.lower().endswith(INDEX_SUFFIX)]
    files = [file for file in named if file.name.lower().endswith(SUFFIX)]
    listed = {str(shard).lower() for index in indices for shard in _weight_map(index).values()}
    shards = [file for file in files if SHARD.search(file.name) or file.name.lower() in listed]
    found = indices + [file for file in files if file not in shards]
    if len(found) != 1:
        lack = "shards but no index" if shards and not found else f"{len(found)} safetensors checkpoints"
        raise ValueError(f"the directory has {lack}; name one file")
    return found[0]


def _contents(source: Source) -> Contents:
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
        raise ValueError("it looks like a pickle, and nothing is unpickled")
    cause = f"it is truncated, at {source.size} bytes, or " if source.size < 9 else "it is "
    raise ValueError(f"{cause}not safetensors, .npy, .npz, GGUF or MXNet's format")


def _from_safetensors(source: Source) -> Contents:
    arrays, metadata = _safetensors.read_header(source)
    if any(key in metadata for key in _native.KEYS):
        return _native.contents(source, arrays, metadata)
    entries = {name: _safetensors.entry_for(source, name, array) for name, array in arrays.items()}
    return Contents("safetensors", entries, metadata)


def _weight_map(index: Path) -> dict[str, Any]:
    """The shard of each tensor."""
    if not index.is_file() or index.stat().st_size > _safetensors.LONGEST_HEADER:
        raise ValueError(f"{index.name!r} is too large for an index of shards, or is not a regular file")
    places = _safetensors.parsed(index.read_bytes(), "its JSON").get("weight_map")
    if not isinstance(places, dict):
        raise ValueError("it is JSON, but not an index of shards, which has a 'weight_map'")
    return places


def _from_shards(index: Source) -> Contents:
    places = _weight_map(index.path)
    entries: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for shard in dict.fromkeys(places.values()):
        with index.shard(shard) as source:
            found = _from_safetensors(source)
        if not isinstance(found.tree, dict):
            raise ValueError(f"its shard {shard!r} does not hold tensors by name")
        entries |= {name: entry for name, entry in found.tree.items() if places.get(name, shard) == shard}
        metadata |= found.metadata
    for name in (name for name in places if name not in entries):
        raise ValueError(f"its index puts {name!r} in {places[name]!r}, which does not have it")
    files = [index.path.parent / shard for shard in set(places.values())]
    return Contents(
        "sharded safetensors", {name: entries[name] for name in (*places, *entries)}, metadata, files
    )
