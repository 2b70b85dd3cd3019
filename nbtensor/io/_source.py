"""A file that is being read, and what is found in it, which is read only when asked for."""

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

Value: TypeAlias = "Tensor | QuantizedTensor"
MAX_AXES = 64  # NumPy's limit


class Raw(NamedTuple):
    """A tensor as a safetensors or GGUF file has it: its type code, its shape and its bytes."""

    code: str
    shape: Shape
    read: Callable[[], Array]


@dataclass(frozen=True)
class Entry:
    """A tensor to come. `form` is that of a quantized one, which has float32 values."""

    shape: Shape
    dtype: DType
    read: Callable[[], Value]
    form: Format | None = None
    requires_grad: bool = False
    stored_as: tuple[str, int] | None = None  # the type and bytes in the file, where reading converts them
    raw: Raw | None = None  # of a tensor in another library's safetensors file
    in_gguf: Raw | None = None  # of a tensor in a GGUF file

    @property
    def kind(self) -> str:
        return (
            self.stored_as[0] if self.stored_as else self.form.scheme.name if self.form else self.dtype.name
        )

    @property
    def nbytes(self) -> int:
        parts = self.form.parts().values() if self.form else [(self.shape, self.dtype)]
        return (
            self.stored_as[1]
            if self.stored_as
            else sum(math.prod(shape) * kind.itemsize for shape, kind in parts)
        )


@dataclass(frozen=True)
class Deferred:
    """A plain value to come, which may be far larger than its file: NumPy's strings, or a zipped file."""

    kind: str
    shape: Shape
    nbytes: int
    read: Callable[[], Any]


class Contents(NamedTuple):
    """`tree` is a leaf, or lists, tuples and dicts of leaves: entries and plain values, deferred or not."""

    format: str
    tree: Any
    metadata: Mapping[str, Any] = {}  # text, except in GGUF
    files: Sequence[Path] = ()


def mapped(tree: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """`tree` with each leaf changed. A leaf's name is its keys joined by dots.

    Each container is copied before it is walked, since another thread may be changing it.
    """
    if isinstance(tree, Mapping):
        return {key: mapped(value, change, joined(name, key)) for key, value in dict(tree).items()}
    if isinstance(tree, list | tuple):
        items = [mapped(value, change, joined(name, k)) for k, value in enumerate(tuple(tree))]
        return items if isinstance(tree, list) else tuple(items)
    return change(name or "tensor", tree)


def joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def checked_shape(sizes: Any, name: str, itemsize: int = 1, max_axes: int = MAX_AXES) -> Shape:
    """NumPy limits the bytes of an empty array too, as if its sizes of 0 were 1."""
    valid = (
        isinstance(sizes, list | tuple)
        and len(sizes) <= max_axes
        and all(type(n) is int and n >= 0 for n in sizes)
    )
    if not valid or math.prod(size or 1 for size in sizes) * itemsize > sys.maxsize:
        raise ValueError(f"{name!r} has the impossible shape {sizes!r:.80}")
    return tuple(sizes)


class Source:
    """Whatever is asked of it is first checked against the file's size. `stack` closes it."""

    def __init__(self, path: Path, stack: contextlib.ExitStack, mmap: bool, verify: bool) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a regular file")
        self.path, self.stack, self.mmap, self.verify = path, stack, mmap, verify
        self.file: IO[bytes] = stack.enter_context(path.open("rb"))
        self.size, self._identity = os.fstat(self.file.fileno()).st_size, _identity(self.file)

    @contextlib.contextmanager
    def shard(self, name: str) -> Iterator[Source]:
        """A file beside this one, open while its header is read in the block.

        It is opened again for each array, so there may be more shards than a process has descriptors.
        """
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"its shard {name!r} is outside its directory")
        if not (self.path.parent / name).is_file():
            raise ValueError(f"its shard {name!r} is missing")
        try:
            with contextlib.ExitStack() as stack:
                yield Source(self.path.parent / name, stack, self.mmap, self.verify)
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
        """Read-only if it is mapped."""
        size = math.prod(shape) * dtype.itemsize
        self.require(start, size, what)
        if self.mmap and size:
            return self._mapping[start : start + size].view(dtype).reshape(shape)
        with self._opened() as file:
            file.seek(start)
            return filled_from(file, size, what).view(dtype).reshape(shape)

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


class Buffered(Source):
    """Bytes in memory."""

    def __init__(self, data: Any, stack: contextlib.ExitStack) -> None:
        self.file, self.size, self.stack, self.mmap = io.BytesIO(data), memoryview(data).nbytes, stack, False


class Cursor:
    """Reads little-endian fields in turn. `what` names them in errors."""

    def __init__(self, source: Source, place: int, what: str) -> None:
        self.source, self.place, self.what = source, place, what

    def taken(self, size: int) -> bytes:
        self.place += size
        return self.source.bytes(self.place - size, size, self.what)

    def skip(self, size: int, what: str | None = None) -> None:
        self.source.require(self.place, size, what or self.what)
        self.place += size

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.taken(struct.calcsize(f"<{code}")))[0]

    def count(self, least_bytes: int) -> int:
        """Of things that each take so much of the file."""
        count = self.number("Q")
        self.source.require(self.place, count * least_bytes, self.what)
        return count


def filled_from(file: Any, size: int, what: str) -> Array:
    data, done = buffer_pool.reclaiming(np.empty, size, uint8), 0
    while done < size:
        count = file.readinto(data[done : done + (1 << 24)])
        if not count:
            raise ValueError(f"it is truncated: {what} ends after {done:,} of {size:,} bytes")
        done += count
    return data


def tensor_over(array: Array) -> Tensor:
    """Nobody else can write to `array`."""
    native = dtypes.as_dtype(array.dtype, "load")
    return wrap(
        array
        if array.dtype == native and array.flags.aligned
        else buffer_pool.reclaiming(array.astype, native)
    )
