"""`nbtensor inspect` and `nbtensor convert`, and what `nbtensor quantize` shares with them."""

from __future__ import annotations

import collections
import math
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import IO, Any

from nbtensor.io import (
    _atomic,
    _formats,
    _gguf,
    _gguf_metadata,
    _gguf_writer,
    _llama,
    _mxnet,
    _native,
    _numpy_files,
    _safetensors,
    _suffixes,
)
from nbtensor.io._source import Contents, Deferred, Entry, map_leaves

OUTPUT_FORMATS = "safetensors", "npz", "mxnet", "gguf"
SUFFIXES = {suffix: kind for suffix, kind in _suffixes.FORMATS.items() if kind in OUTPUT_FORMATS}


def inspect(path: str) -> None:
    """List a file's tensors from its header, without reading their data."""
    with _formats.opened(path) as contents:
        leaves = named_leaves(contents.tree)
    entries = [leaf for _, leaf in leaves if isinstance(leaf, Entry)]
    width = name_width(leaves)
    for name, leaf in leaves:
        about = (
            f"{leaf.kind:<10}{size_text(leaf.nbytes):>10}  {leaf.shape}"
            if isinstance(leaf, Entry | Deferred)
            else f"{leaf!r:.60}"
        )
        print(f"{printable(name):<{width}}  {printable(about)}")
    values, size = sum(math.prod(entry.shape) for entry in entries), sum(entry.nbytes for entry in entries)
    count = _tensor_count(len(entries))
    print(f"{contents.format}: {count}, {values:,} values, {size_text(size)}")


def convert(source: str, target: str, kind: str | None) -> None:
    """Convert a file to the format `kind`, holding one tensor in memory at a time."""
    kind = kind or SUFFIXES.get(os.path.splitext(target)[1].lower())
    target = os.path.expanduser(target)
    if kind is None:
        raise ValueError(f"{target!r} ends with none of {', '.join(SUFFIXES)}; choose its format with --to")
    with _formats.opened(source) as contents, open_output(target, contents) as file:
        count = sum(isinstance(leaf, Entry) for _, leaf in named_leaves(contents.tree))
        if kind == "gguf":
            model = for_gguf(source, contents)
            _gguf_writer.write(file, model.entries, model.metadata)
            count = len(model.entries)
        elif kind == "safetensors":
            _write_safetensors(file, contents)
        elif kind == "npz":
            _numpy_files.write_npz(file, _flatten(contents.tree, kind))
        else:
            entries = _flatten(contents.tree, kind)
            # The arrays go unnamed if they came from a list, or from the positional arguments of np.savez.
            is_list = [*entries] == _positional_names(entries) and (
                zipfile.is_zipfile(os.path.expanduser(source)) or not isinstance(contents.tree, dict)
            )
            _mxnet.write(file, [*entries.values()], [] if is_list else [*entries])
    if kind == "gguf":
        warn_unless_model(target, model)
    elif kind != "safetensors" and (
        contents.format == _gguf.FORMAT or _gguf_metadata.PACKED_KEY in contents.metadata
    ):
        print_warning(f"{kind} holds only tensors, so the metadata and any vocabulary are left out")
    print(f"Wrote {printable(target)}: {_tensor_count(count)}, {size_text(os.path.getsize(target))}")


def for_gguf(source: str, contents: Contents) -> _llama.GgufModel:
    """Return what to write as GGUF. A directory with a config.json is converted for llama.cpp."""
    entries, folder = _flatten(contents.tree, "GGUF"), Path(source).expanduser()
    if (folder / "config.json").is_file():
        model = _llama.convert_model(entries, folder)
    else:
        model = _llama.GgufModel(entries, _gguf_metadata.from_texts(contents.metadata), {})
    # An alignment from safetensors metadata is a string, where GGUF needs an integer.
    if isinstance(model.metadata.get(_gguf_metadata.ALIGNMENT), str):
        del model.metadata[_gguf_metadata.ALIGNMENT]
    for name, entry in model.entries.items():
        _gguf_writer.type_of(model.origins.get(name, name), entry)
    return model


def warn_unless_model(target: str, model: _llama.GgufModel) -> None:
    """Warn if the metadata is all strings, since llama.cpp also needs numbers and a vocabulary."""
    if all(isinstance(value, str) for value in model.metadata.values()):
        print_warning(
            f"{target!r} has only tensors; for llama.cpp to run it, convert a directory with a config.json"
        )


def print_warning(message: str) -> None:
    print(f"nbtensor: warning: {printable(message)}", file=sys.stderr)


def string_metadata(contents: Contents) -> Mapping[str, str]:
    """Return the metadata as strings, which is all that safetensors can hold."""
    return (
        _gguf_metadata.as_texts(contents.metadata) if contents.format == _gguf.FORMAT else contents.metadata
    )


def _write_safetensors(file: IO[bytes], contents: Contents) -> None:
    """Write the native format, with checksums, unless that would rename or retype a safetensors tensor."""
    leaves = named_leaves(contents.tree)
    raws = {name: leaf.raw for name, leaf in leaves if isinstance(leaf, Entry) and leaf.raw}
    if len(raws) == len(leaves) and not all(_native.has_type(raw.code) for raw in raws.values()):
        _safetensors.write_raw(file, raws, contents.metadata)
    else:
        _native.write(file, map_leaves(contents.tree, read_if_deferred), string_metadata(contents))


def read_if_deferred(name: str, leaf: Any) -> Any:
    """Return `leaf` in a form that the native format can hold, reading it if it is `Deferred`."""
    if isinstance(leaf, Deferred) and leaf.kind == "bytes":
        raise ValueError(f"{name!r} is a file in the archive, not an array, and safetensors cannot hold it")
    return leaf.read() if isinstance(leaf, Deferred) else leaf


def _flatten(tree: Any, kind: str) -> dict[str, Entry]:
    """Flatten `tree` to a dict by dotted name. The items of a list get NumPy's names, such as "arr_0"."""
    leaves = named_leaves(tree)
    for name, leaf in leaves:
        if not isinstance(leaf, Entry):
            raise ValueError(f"{name!r} is not a tensor, and {kind} holds nothing else; write safetensors")
    is_list = not isinstance(tree, dict) and not any("." in name for name, _ in leaves)
    names = _positional_names(leaves) if is_list else [name for name, _ in leaves]
    if len(set(names)) < len(names):
        ((repeated, _),) = collections.Counter(names).most_common(1)
        raise ValueError(
            f"two tensors would have one name, {repeated!r}, since {kind} joins nested keys with dots; "
            "write safetensors"
        )
    return {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}


def _positional_names(items: Sized) -> list[str]:
    return [f"arr_{k}" for k in range(len(items))]


def open_output(target: str, contents: Contents) -> Any:
    """Return a context manager that replaces `target` atomically, unless it is one of the input's files."""
    if os.path.exists(target) and any(os.path.samefile(target, path) for path in contents.files):
        raise ValueError(f"{target!r} is the input, which would be lost; name another output")
    return _atomic.replacing(target)


def printable(text: str) -> str:
    """Escape control characters, and characters that the terminal cannot encode."""
    visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "ascii"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    leaves: list[tuple[str, Any]] = []
    map_leaves(tree, lambda name, leaf: leaves.append((name, leaf)))
    return leaves


def name_width(leaves: Sequence[tuple[str, Any]]) -> int:
    return min(70, max([len("Tensor"), *(len(printable(name)) for name, _ in leaves)]))


def _tensor_count(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count:,} tensors"


def size_text(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{count} B"
