"""NumPy's .npy and .npz formats. Each header is checked against the size of the data after it."""

from __future__ import annotations

import contextlib
import math
import os
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor.io._source import (
    Contents,
    Deferred,
    Entry,
    SourceFile,
    checked_shape,
    read_exactly,
    wrap_loaded,
)

MAGIC = b"\x93NUMPY"
MAX_DEFLATE_RATIO = 1032  # the maximum compression ratio of DEFLATE
MAX_END_BYTES = 22 + 0xFFFF  # the end record of a zip file, with the longest possible comment


def npy_contents(source: SourceFile) -> Contents:
    shape, dtype, fortran_order = _header(source.file, source.size, "the array")
    start = source.file.tell()
    return Contents(
        "npy",
        _entry(shape, dtype, fortran_order, lambda stored: source.array(start, stored, dtype, "the array")),
    )


def npz_contents(source: SourceFile) -> Contents:
    with _zip_errors():
        archive = source.stack.enter_context(zipfile.ZipFile(source.file))
    members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        raise ValueError(
            "it is a PyTorch pickle, and nothing is unpickled; save it as safetensors in PyTorch"
        )
    # `zipfile` ignores the number of members that the archive's end record gives, so it is checked here.
    tail = source.bytes(max(0, source.size - MAX_END_BYTES), min(source.size, MAX_END_BYTES), "its end")
    expected = int.from_bytes(tail[tail.rfind(b"PK\5\6") + 10 :][:2], "little")
    if expected != min(len(members), 0xFFFF):
        raise ValueError(f"it is damaged: it should have {expected} arrays, and {len(members)} are found")
    source.require(0, sum(member.compress_size for member in members), "its members")
    files = [
        member for member in members if not member.filename.startswith("__MACOSX/") and not _is_folder(member)
    ]
    leaves = {member.filename.removesuffix(".npy"): _member(source, archive, member) for member in files}
    if len(leaves) < len(files):
        raise ValueError("it is damaged: a name is repeated")
    if leaves and all(leaf.kind == "bytes" for leaf in leaves.values()):
        raise ValueError("it is a zip file with no .npy arrays in it; if it holds a checkpoint, unpack it")
    return Contents("npz", leaves)


def _is_folder(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith("/") and not member.file_size


def _member(source: SourceFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Entry | Deferred:
    name, stored = repr(member.filename), member.compress_type == zipfile.ZIP_STORED
    if not stored and member.compress_type != zipfile.ZIP_DEFLATED:
        raise ValueError(f"{name} is compressed in a way that NumPy does not write; unpack the archive")
    if member.file_size > member.compress_size * (1 if stored else MAX_DEFLATE_RATIO):
        raise ValueError(
            f"it is damaged: {name} claims {member.file_size:,} bytes, from {member.compress_size:,}"
        )
    with _zip_errors(), archive.open(member) as file:
        if not member.filename.endswith(".npy") and file.read(len(MAGIC)) != MAGIC:
            read_whole = _zip_errors()(lambda: archive.read(member))
            return Deferred("bytes", (member.file_size,), member.file_size, read_whole)
        shape, dtype, fortran_order = _header(file, member.file_size, name)
        header_size = file.tell()

    def read(sizes: Shape) -> Array:
        if stored and source.mmap:
            # The local header ends with the lengths of the file name and the extra field, which precede the
            # data.
            lengths = struct.unpack("<2H", source.bytes(member.header_offset + 26, 4, name))
            return source.array(member.header_offset + 30 + sum(lengths) + header_size, sizes, dtype, name)
        with _zip_errors(), archive.open(member) as file:
            file.read(header_size)
            return read_exactly(file, member.file_size - header_size, name).view(dtype).reshape(sizes)

    return _entry(shape, dtype, fortran_order, read)


def _entry(
    shape: Shape, dtype: DType, fortran_order: bool, read: Callable[[Shape], Array]
) -> Entry | Deferred:
    """Return a lazy entry for an array. An array of strings loads as plain Python values."""

    def array() -> Array:
        return read(shape[::-1]).T if fortran_order else read(shape)

    if dtype.kind == "U":
        return Deferred("str", shape, math.prod(shape) * dtype.itemsize, lambda: array().tolist())
    return Entry(shape, dtypes.as_dtype(dtype, "load"), lambda: wrap_loaded(array()))


def _header(file: IO[bytes], size: int, name: str) -> tuple[Shape, DType, bool]:
    file.seek(0)
    magic = file.read(12)
    length = int.from_bytes(magic[8:10] if magic[6:7] == b"\1" else magic[8:], "little")
    if len(magic) < 12 or not magic.startswith(MAGIC) or length > min(size, 1 << 20):
        raise ValueError(f"it is truncated or damaged: {name} has no whole .npy header")
    file.seek(8)
    parse = np.lib.format.read_array_header_1_0 if magic[6] == 1 else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            sizes, fortran_order, dtype = parse(file)
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(f"it is truncated or damaged: the header of {name}: {error!s:.200}") from None
    if dtype.hasobject:
        raise ValueError(f"{name} holds Python objects, and nothing is unpickled")
    if dtype.kind not in "biufcU" or dtype.char in "gG" or not dtype.itemsize:
        raise ValueError(f"{name} has the type {dtype}, which tensors cannot hold")
    shape, available = checked_shape(sizes, name, dtype.itemsize), size - file.tell()
    needed = math.prod(shape) * dtype.itemsize
    if needed < available:
        file.seek(needed, os.SEEK_CUR)
        if file.read(len(MAGIC)) == MAGIC:
            raise ValueError(
                "it holds several arrays, from repeated calls of np.save; read them with as many calls of "
                "np.load on the open file, or write them with np.savez"
            )
        raise ValueError(f"it is damaged, or was appended to: {available - needed:,} bytes follow {name}")
    if needed > available or (dtype.kind == "U" and not available and any(shape)):
        raise ValueError(
            f"it is truncated or damaged: {name} of shape {shape} needs {needed:,} bytes, "
            f"but has {available:,}"
        )
    return shape, dtype, fortran_order


@contextlib.contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError) as error:
        raise ValueError(f"it is a truncated or damaged zip file: {error}") from None


def write_npz(file: IO[bytes], entries: Mapping[str, Entry]) -> None:
    """Write an .npz file, holding one array in memory at a time."""
    for name, entry in entries.items():
        if entry.form or entry.dtype.kind == "V" or "\0" in name:
            raise ValueError(f".npz cannot hold {name!r}, of type {entry.kind}; write safetensors")
    with zipfile.ZipFile(file, "w") as archive:
        for name, entry in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(entry.read()), allow_pickle=False)
