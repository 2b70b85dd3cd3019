"""Bounds-checked reading of a file, and the lazy entries that stand for the tensors in it."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base import dtypes, memory_map
from nbtensor._base.dtypes import Array, DType, uint8
from nbtensor._base.shapes import Shape
from nbtensor._core.state import wrap
from nbtensor._runtime import buffer_pool
from nbtensor._tensor import Tensor
from nbtensor.quant import QuantizedTensor
from nbtensor.quant._format import Format

StoredValue: TypeAlias = "Tensor | QuantizedTensor"
MAX_AXES = 64  # NumPy's limit


class RawTensor(NamedTuple):
    """A tensor as a safetensors or GGUF file stores it: a type code, a shape, and a reader of its bytes."""

    code: str
    shape: Shape
    read: Callable[[], Array]


@dataclass(frozen=True)
class Entry:
    """A tensor that is not loaded until `read` is called. If it is quantized, `form` is its format."""

    shape: Shape
    dtype: DType
    read: Callable[[], StoredValue]
    form: Format | None = None
    requires_grad: bool = False
    stored_as: tuple[str, int] | None = None  # the type and size in the file, if reading converts it
    raw: RawTensor | None = None  # set if it is from another library's safetensors file
    in_gguf: RawTensor | None = None  # set if it is from a GGUF file

    @property
    def kind(self) -> str:
        """The name of the type in which the tensor is stored."""
        if self.stored_as:
            return self.stored_as[0]
        return self.form.scheme.name if self.form else self.dtype.name

    @property
    def nbytes(self) -> int:
        if self.stored_as:
            return self.stored_as[1]
        parts = self.form.parts().values() if self.form else [(self.shape, self.dtype)]
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)


@dataclass(frozen=True)
class Deferred:
    """Strings or zipped bytes, which are read lazily since they may be far larger than their file."""

    kind: str
    shape: Shape
    nbytes: int
    read: Callable[[], Any]


class Contents(NamedTuple):
    """What a file holds. The leaves of `tree` are `Entry` objects, `Deferred` objects and plain values."""

    format: str
    tree: Any
    metadata: Mapping[str, Any] = {}  # the values are strings, except in GGUF
    files: Sequence[Path] = ()


def map_leaves(tree: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """Return `tree` with each leaf replaced by ``change(name, leaf)``, where `name` is its dotted path.

    Each container is copied before it is traversed, since another thread may be changing it.
    """
    if isinstance(tree, Mapping):
        return {key: map_leaves(value, change, dotted_name(name, key)) for key, value in dict(tree).items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(value, change, dotted_name(name, k)) for k, value in enumerate(tuple(tree))]
        return items if isinstance(tree, list) else tuple(items)
    return change(name or "tensor", tree)


def dotted_name(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def checked_shape(sizes: Any, name: str, itemsize: int = 1, max_axes: int = MAX_AXES) -> Shape:
    """Validate a shape from a header. NumPy limits an empty array's size too, counting each 0 as 1."""
    valid = (
        isinstance(sizes, list | tuple)
        and len(sizes) <= max_axes
        and all(type(n) is int and n >= 0 for n in sizes)
    )
    if not valid or math.prod(size or 1 for size in sizes) * itemsize > sys.maxsize:
        raise ValueError(f"{name!r} has the impossible shape {sizes!r:.80}")
    return tuple(sizes)


class SourceFile:
    """An open file that checks every read against its size. `stack` closes it."""

    def __init__(self, path: Path, stack: contextlib.ExitStack, mmap: bool, verify: bool) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a regular file")
        self.path, self.stack, self.mmap, self.verify = path, stack, mmap, verify
        self.file: IO[bytes] = stack.enter_context(path.open("rb"))
        self.size, self._identity = os.fstat(self.file.fileno()).st_size, _identity(self.file)

    @contextlib.contextmanager
    def shard(self, name: str) -> Iterator[SourceFile]:
        """Open a file in the same directory, for as long as the ``with`` block reads its header.

        The shard is reopened to read each array, so there may be more shards than a process has file
        descriptors.
        """
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"its shard {name!r} is outside its directory")
        if not (self.path.parent / name).is_file():
            raise ValueError(f"its shard {name!r} is missing")
        try:
            with contextlib.ExitStack() as stack:
                yield SourceFile(self.path.parent / name, stack, self.mmap, self.verify)
        except ValueError as error:
            raise ValueError(f"in its shard {name!r}, {error}") from None

    def require(self, start: int, size: int, what: str) -> None:
        if start + size > self.size:
            raise ValueError(
                f"it is truncated or damaged: {what} would end at byte {start + size:,}, "
                f"but the file has {self.size:,}"
            )

    def bytes(self, start: int, size: int, what: str) -> bytes:
        self.require(start, size, what)
        self.file.seek(start)
        return self.file.read(size)

    def array(self, start: int, shape: Shape, dtype: DType, what: str) -> Array:
        """Return the array at byte `start`. It is read-only if the file is memory-mapped."""
        size = math.prod(shape) * dtype.itemsize
        self.require(start, size, what)
        if self.mmap and size:
            return self._mapping[start : start + size].view(dtype).reshape(shape)
        with self._opened() as file:
            file.seek(start)
            return read_exactly(file, size, what).view(dtype).reshape(shape)

    @functools.cached_property
    def _mapping(self) -> Array:
        with self._opened() as file:
            return memory_map.read_only(file.fileno(), self.size)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[Any]]:
        if not self.file.closed:
            yield self.file
            return
        with self.path.open("rb") as file:
            if _identity(file) != self._identity:
                raise ValueError(f"its shard {self.path.name!r} changed while it was being read")
            yield file


def _identity(file: IO[bytes]) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class SourceBuffer(SourceFile):
    """A `SourceFile` over bytes in memory."""

    def __init__(self, data: Any, stack: contextlib.ExitStack) -> None:
        self.file, self.size, self.stack, self.mmap = io.BytesIO(data), memoryview(data).nbytes, stack, False


class Cursor:
    """Reads consecutive little-endian fields. `what` names them in error messages."""

    def __init__(self, source: SourceFile, offset: int, what: str) -> None:
        self.source, self.offset, self.what = source, offset, what

    def read(self, size: int) -> bytes:
        self.offset += size
        return self.source.bytes(self.offset - size, size, self.what)

    def skip(self, size: int, what: str | None = None) -> None:
        self.source.require(self.offset, size, what or self.what)
        self.offset += size

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(struct.calcsize(f"<{code}")))[0]

    def count(self, min_bytes: int) -> int:
        """Read a count, and check that the file has room for that many items of at least `min_bytes` each."""
        count = self.number("Q")
        self.source.require(self.offset, count * min_bytes, self.what)
        return count


def read_exactly(file: Any, size: int, what: str) -> Array:
    data, done = buffer_pool.reclaiming(np.empty, size, uint8), 0
    while done < size:
        count = file.readinto(data[done : done + (1 << 24)])
        if not count:
            raise ValueError(f"it is truncated: {what} ends after {done:,} of {size:,} bytes")
        done += count
    return data


def wrap_loaded(array: Array) -> Tensor:
    """Wrap an array that nothing else writes to, copying it only if it is misaligned or byte-swapped."""
    native = dtypes.as_dtype(array.dtype, "load")
    if array.dtype != native or not array.flags.aligned:
        array = buffer_pool.reclaiming(array.astype, native)
    return wrap(array)
