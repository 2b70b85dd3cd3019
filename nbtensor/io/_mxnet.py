"""The format of MXNet's `nd.save`: a count, that many arrays, and then optionally their names.

Each array has its own version, from 0 to 3. Everything is little-endian, with no padding and no checksum.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import IO

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._runtime import buffer_pool
from nbtensor._tensor import Tensor
from nbtensor.io._chunks import chunks_of
from nbtensor.io._source import MAX_AXES, Contents, Cursor, Entry, SourceFile, checked_shape, wrap_loaded

MAGIC = struct.pack("<Q", 0x112)
V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA  # an array of version 0 starts with its number of axes
DENSE, ROW_SPARSE, CSR = range(3)  # each value is also the number of index arrays
HOST, DEVICE_TYPES = 1, (1, 2, 3, 5)
TYPES = (
    "float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool", "int16", "uint16", "uint32",
    "uint64", "bfloat16",
)  # fmt: skip

# Against decompression bombs, a file's sparse arrays may densify to at most `MAX_GROWTH` times its size. That
# limit is clamped between the two sizes in bytes.
MAX_GROWTH, MIN_DENSE_LIMIT, MAX_DENSE_LIMIT = 1000, 1 << 27, 1 << 33


def contents(source: SourceFile) -> Contents:
    cursor = Cursor(source, len(MAGIC) + 8, "an array's header")
    entries = [_entry(cursor, f"array {k}") for k in range(cursor.count(16))]
    cursor.what = "the list of names"
    if (count := cursor.count(8)) not in (0, len(entries)):
        raise ValueError(f"it is damaged: it has {count:,} names for {len(entries):,} arrays")
    try:
        names = [cursor.read(cursor.count(1)).decode() for _ in range(count)]
    except UnicodeDecodeError:
        raise ValueError("it is damaged: a name is not UTF-8") from None
    if len(set(names)) < count:
        raise ValueError("it is damaged: a name is repeated")
    dense = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in entries if entry.stored_as)
    if dense > (limit := min(MAX_DENSE_LIMIT, max(MIN_DENSE_LIMIT, MAX_GROWTH * source.size))):
        raise ValueError(
            f"its sparse arrays would take {dense:,} bytes when dense, over the limit of {limit:,}"
        )
    return Contents("MXNet", dict(zip(names, entries, strict=True)) if names else entries)


def _entry(cursor: Cursor, name: str) -> Entry:
    source, version = cursor.source, cursor.number("I")
    kind = cursor.number("i") if version in (V2, V3) else DENSE
    if kind not in (DENSE, ROW_SPARSE, CSR):
        raise ValueError(f"it is damaged: {name} has the unknown storage type {kind}")
    values_shape = _shape(cursor, name) if kind else None
    shape = _shape(cursor, name, None if version in (V1, V2, V3) else version)
    device, _ = cursor.number("i"), cursor.number("i")
    # In version 2, an empty shape should mean a missing array, but MXNet also wrote scalars that way. Only a
    # scalar is followed by a valid device context.
    if not shape and version != V3 and (version != V2 or device not in DEVICE_TYPES):
        raise ValueError(f"{name} was saved before it was given a shape, so it has no values")
    if device not in DEVICE_TYPES:
        raise ValueError(f"it is damaged: {name} is on the unknown type of device {device}")
    dtype, reads = _dtype(cursor, name), []
    layouts = [(shape if values_shape is None else values_shape, dtype)]
    for _ in range(kind):
        index_type = _dtype(cursor, name)
        layouts.append((_shape(cursor, name), index_type))
    start = cursor.offset
    for sizes, array_dtype in layouts:
        reads.append(functools.partial(_array, source, cursor.offset, sizes, array_dtype, name))
        cursor.skip(math.prod(sizes) * array_dtype.itemsize, name)
    if kind == DENSE:
        return Entry(shape, dtype, lambda: wrap_loaded(reads[0]()))
    _check_sparse(shape, layouts, name)
    stored_as = ("row_sparse" if kind == ROW_SPARSE else "csr"), cursor.offset - start
    return Entry(
        shape, dtype, lambda: _densify(shape, name, *(read() for read in reads)), stored_as=stored_as
    )


def _shape(cursor: Cursor, name: str, old_ndim: int | None = None) -> Shape:
    ndim = cursor.number("i") if old_ndim is None else old_ndim
    if not 0 <= ndim <= MAX_AXES:
        raise ValueError(f"it is damaged, or {name} was never given a shape: it claims {ndim:,} axes")
    return checked_shape([cursor.number("q" if old_ndim is None else "I") for _ in range(ndim)], name)


def _dtype(cursor: Cursor, name: str) -> DType:
    if not 0 <= (flag := cursor.number("i")) < len(TYPES):
        raise ValueError(f"it is damaged: {name} has the unknown type flag {flag}")
    return dtypes.as_dtype(TYPES[flag], "load")


def _array(source: SourceFile, start: int, shape: Shape, dtype: DType, name: str) -> Array:
    array = source.array(start, shape, dtype, name)
    return np.asarray(array.view(uint8) != 0) if dtype.kind == "b" else array


def _check_sparse(shape: Shape, layouts: list[tuple[Shape, DType]], name: str) -> None:
    stored = layouts[0][0][0] if layouts[0][0] else 0
    if len(layouts) == 1 + ROW_SPARSE:
        fits = bool(shape) and [sizes for sizes, _ in layouts] == [(stored, *shape[1:]), (stored,)]
    else:
        fits = len(shape) == 2 and [sizes for sizes, _ in layouts] == [(stored,), (shape[0] + 1,), (stored,)]
    if not fits or any(dtype.kind not in "iu" for _, dtype in layouts[1:]):
        raise ValueError(f"it is damaged: the parts of the sparse {name} do not fit its shape {shape}")


def _densify(shape: Shape, name: str, values: Array, *indices: Array) -> Tensor:
    """Densify an array from its row indices if it is row-sparse, or from CSR's row pointers and columns."""
    key = [indices[-1].astype(int64)]
    if len(indices) == CSR:
        indptr = indices[0].astype(int64)
        if indptr[0] or indptr[-1] != len(values) or indptr.min() < 0 or (np.diff(indptr) < 0).any():
            raise ValueError(f"it is damaged: the row pointers of {name} do not rise from 0 to {len(values)}")
        key.insert(0, np.repeat(np.arange(shape[0]), np.diff(indptr)))
    if key[-1].size and not 0 <= key[-1].min() <= key[-1].max() < shape[len(key) - 1]:
        raise ValueError(f"it is damaged: an index of {name} is outside its shape {shape}")
    if len(np.unique(np.stack(key), axis=1)[0]) < len(values):
        raise ValueError(f"it is damaged: an index of {name} is repeated")
    out = buffer_pool.reclaiming(np.zeros, shape, values.dtype)
    out[tuple(key)] = values
    return wrap_loaded(out)


def write(file: IO[bytes], entries: Sequence[Entry], names: Sequence[str]) -> None:
    """Write dense arrays. `names` may be empty.

    The version is 2, which every MXNet since 0.12 reads, or 3 if any array is a scalar.
    """
    for entry in entries:
        if entry.form or entry.dtype.name not in TYPES:
            raise ValueError(f"MXNet's format cannot hold {entry.kind}; write safetensors")
    version = V2 if all(entry.shape for entry in entries) else V3
    texts = [name.encode() for name in names]
    file.write(MAGIC + struct.pack("<2Q", 0, len(entries)))
    for entry in entries:
        ndim, value = len(entry.shape), entry.read()
        assert isinstance(value, Tensor)
        flag = TYPES.index(entry.dtype.name)
        file.write(struct.pack(f"<I2i{ndim}q3i", version, DENSE, ndim, *entry.shape, HOST, 0, flag))
        file.writelines(chunks_of(value._array))
    file.write(
        struct.pack("<Q", len(texts)) + b"".join(struct.pack("<Q", len(text)) + text for text in texts)
    )
