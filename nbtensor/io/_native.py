"""The native format: safetensors, with the tree and checksums in the metadata. See docs/files.md."""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, float32, uint8
from nbtensor._base.shapes import Shape
from nbtensor._tensor import Tensor
from nbtensor.io import _safetensors
from nbtensor.io._chunks import chunks_of
from nbtensor.io._safetensors import StoredArray
from nbtensor.io._source import (
    Contents,
    Entry,
    SourceFile,
    StoredValue,
    checked_shape,
    dotted_name,
    wrap_loaded,
)
from nbtensor.quant import QuantizedTensor
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import from_parts

VERSION = 1
KEYS = VERSION_KEY, TREE_KEY, CHECKSUMS_KEY = "nbtensor.version", "nbtensor.tree", "nbtensor.crc32"


def write(file: IO[bytes], tree: Any, metadata: Mapping[str, str]) -> None:
    """Write `tree`, whose tensors are `Entry` objects. Only one is held in memory at a time."""
    plan = _Plan()
    text = json.dumps({"root": plan.describe(tree, "")}, separators=(",", ":"))
    layouts, crcs = _safetensors.assign_offsets(plan.arrays), dict.fromkeys(plan.arrays, 0)

    def header() -> bytes:
        checksums = " ".join(f"{crc:08x}" for crc in (zlib.crc32(text.encode()), *crcs.values()))
        ours = {VERSION_KEY: str(VERSION), TREE_KEY: text, CHECKSUMS_KEY: checksums}
        return _safetensors.header_for(layouts, {**metadata, **ours})

    base = len(header())
    for entry, names in plan.entries:
        for name, array in zip(names, _arrays_of(entry.read()), strict=True):
            file.seek(base + layouts[name].start)
            crcs[name] = _initial_checksum(layouts[name])
            for chunk in chunks_of(array):
                crcs[name] = zlib.crc32(chunk, crcs[name])
                file.write(chunk)
            assert file.tell() == base + layouts[name].start + layouts[name].nbytes
        del array
    file.seek(0)
    file.write(header())


def _arrays_of(value: StoredValue) -> list[Array]:
    return value._arrays() if isinstance(value, QuantizedTensor) else [value._array]


def _initial_checksum(array: StoredArray) -> int:
    return zlib.crc32(f"{array.code}{list(array.shape)}".encode())


def has_type(code: str) -> bool:
    """Return whether the native format stores a tensor of this safetensors type under the same type."""
    return code in _safetensors.DTYPES and code != "C64"


class _Plan:
    """Builds the JSON description of a tree, and collects the arrays to write."""

    def __init__(self) -> None:
        self.arrays: dict[str, tuple[str, Shape]] = {}
        self.entries: list[tuple[Entry, list[str]]] = []

    def describe(self, value: Any, name: str) -> Any:
        if isinstance(value, Entry):
            return self._tensor(value, name or "tensor")
        if isinstance(value, dict):
            value = {int(key) if isinstance(key, np.integer) else key: item for key, item in value.items()}
            for key in value:
                if not (key is None or isinstance(key, str | int)):
                    raise TypeError(f"save: keys must be strings or integers, not {key!r:.60}")
            return {
                "dict": [[key, self.describe(item, dotted_name(name, key))] for key, item in value.items()]
            }
        if isinstance(value, list | tuple):
            return {
                type(value).__name__: [
                    self.describe(item, dotted_name(name, k)) for k, item in enumerate(value)
                ]
            }
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, complex):
            return {"complex": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"save: {name or 'the value'!r} is a {kind}; a file holds tensors, numbers, "
            "strings and None, in lists, tuples and dicts"
        )

    def _tensor(self, entry: Entry, name: str) -> dict[str, Any]:
        node: dict[str, Any]
        if form := entry.form:
            names = [self._add_array(f"{name}.{part}", *layout) for part, layout in form.parts().items()]
            node = {"quantized": names, "scheme": form.scheme.name, "shape": form.shape}
            node |= {"axis": form.axes, "block_size": form.block_size}
        elif entry.dtype.kind == "c":
            names = [self._add_array(name, (*entry.shape, 2), dtypes.real_of(entry.dtype))]
            node = {"pairs": names[0]} | ({"requires_grad": True} if entry.requires_grad else {})
        else:
            names = [self._add_array(name, entry.shape, entry.dtype)]
            node = {"tensor": names[0]} | ({"requires_grad": True} if entry.requires_grad else {})
        self.entries.append((entry, names))
        return node

    def _add_array(self, name: str, shape: Shape, dtype: DType) -> str:
        name = name.encode(errors="backslashreplace").decode()
        while name in self.arrays or name == _safetensors.METADATA:
            name += "_"
        self.arrays[name] = _safetensors.CODES[dtype.name], shape
        return name


def contents(source: SourceFile, arrays: dict[str, StoredArray], metadata: dict[str, str]) -> Contents:
    """Return the contents of a safetensors file that has any of `KEYS` in its metadata."""
    version, text, checksums = (metadata.get(key, "") for key in (VERSION_KEY, TREE_KEY, CHECKSUMS_KEY))
    if not version.isdecimal():
        raise ValueError(f"its header is damaged: the format version is {version!r:.20}")
    if version != str(VERSION):
        raise ValueError(
            f"it has format version {version!r:.20}, and this nbtensor reads {VERSION}; upgrade nbtensor"
        )
    tree_sum, *crcs = checksums.split() or [""]
    if source.verify and (tree_sum != f"{zlib.crc32(text.encode()):08x}" or len(crcs) != len(arrays)):
        raise ValueError(
            "its header is damaged, or another program has changed it; verify=False reads it anyway"
        )
    reader = _Reader(source, arrays, crcs)
    tree = reader.restore(_safetensors.parse_json(text, "its structure").get("root"))
    if arrays:  # the reader removed those that the tree names
        extra = {name: _safetensors.entry_for(source, name, array) for name, array in arrays.items()}
        if not isinstance(tree, dict) or tree.keys() & extra.keys():
            raise ValueError(
                f"another program has added {list(extra)!r:.80}, which its structure has no place for"
            )
        tree |= extra
    others = {key: value for key, value in metadata.items() if key not in KEYS}
    return Contents(f"nbtensor {VERSION}", tree, others)


class _Reader:
    """Rebuilds a tree from its JSON description. Checksums are in the order that the tree names arrays."""

    def __init__(self, source: SourceFile, arrays: dict[str, StoredArray], checksums: list[str]) -> None:
        self.source, self.arrays, self.checksums = source, arrays, iter(checksums)

    def restore(self, node: Any) -> Any:
        match node:
            case None | str() | int() | float():
                return node
            case {"float": str(text)}:
                return float(text)
            case {"complex": str(text)}:
                return complex(text)
            case {"list": list(items)}:
                return [self.restore(item) for item in items]
            case {"tuple": list(items)}:
                return tuple(self.restore(item) for item in items)
            case {"dict": list(pairs)}:
                return {key: self.restore(item) for key, item in pairs}
            case {"tensor": str(name)}:
                array, read = self._array(name)
                tracked = "requires_grad" in node and dtypes.is_float(array.dtype)
                return Entry(checked_shape(array.shape, name), array.dtype, read, None, tracked)
            case {"pairs": str(name)}:
                array, read = self._array(name)
                if array.shape[-1:] == (2,) and array.code in ("F32", "F64"):
                    shape, dtype = array.shape[:-1], np.result_type(array.dtype, 1j)
                    return Entry(
                        shape, dtype, functools.partial(read, shape, dtype), None, "requires_grad" in node
                    )
            case {
                "quantized": list(names),
                "scheme": scheme,
                "shape": sizes,
                "axis": list(axes),
                "block_size": size,
            }:
                return self._quantized(names, scheme, checked_shape(sizes, str(names)), axes, size)
        raise ValueError(f"its structure is damaged at {node!r:.80}")

    def _quantized(
        self, names: list[str], scheme: str, shape: Shape, axes: list[int], size: int | None
    ) -> Entry:
        form = Format.stored(scheme, shape, tuple(axes), size, len(names) == 3, "its structure is damaged")
        parts = [self._array(name) for name in names]
        if [(array.shape, array.dtype) for array, _ in parts] != list(form.parts().values()):
            raise ValueError(f"it is damaged: {names} are not the parts of {scheme} values of shape {shape}")
        return Entry(shape, float32, lambda: from_parts(form, [read() for _, read in parts]), form)

    def _array(self, name: str) -> tuple[StoredArray, Callable[..., Tensor]]:
        if name not in self.arrays:
            raise ValueError(f"it is damaged: there is no tensor {name!r:.80}, which its structure names")
        source, array, checksum = self.source, self.arrays.pop(name), next(self.checksums, "")

        def read(shape: Shape = array.shape, dtype: DType = array.dtype) -> Tensor:
            data = source.array(array.start, (array.nbytes,), uint8, repr(name))
            checked = source.verify and not source.mmap
            if checked and checksum != f"{zlib.crc32(data.data, _initial_checksum(array)):08x}":
                raise ValueError(f"it is damaged: {name!r} fails its checksum; verify=False reads it anyway")
            return wrap_loaded(data.view(dtype).reshape(shape))

        return array, read
