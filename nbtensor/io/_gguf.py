"""Reading GGUF. The `gguf` package defines the types, and dequantizes those that have no scheme here.

That package's reader trusts the counts in a header, so this module parses and validates the header itself.
"""

from __future__ import annotations

import importlib
import math
import re
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import float32, uint8
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._runtime import buffer_pool
from nbtensor._tensor import Tensor
from nbtensor.io._gguf_metadata import ALIGNMENT, SPLIT_KEYS, HeaderReader
from nbtensor.io._source import MAX_AXES, Contents, Entry, RawTensor, SourceFile, checked_shape, wrap_loaded
from nbtensor.quant._format import Format
from nbtensor.quant._gguf_blocks import from_gguf

FORMAT, MAGIC = "GGUF", b"GGUF"
UNQUANTIZED = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
UNQUANTIZED |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
STAY_QUANTIZED = ("Q8_0", "Q4_0", "MXFP4")  # for compatibility, all other block types load as float32
DEFAULT_ALIGNMENT = 32
SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)


def import_gguf() -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise ImportError("GGUF needs the gguf package: run `pip install 'nbtensor[gguf]'`") from None


def contents(source: SourceFile) -> Contents:
    """Return the contents of a GGUF file. Given one shard of a split model, return the whole model."""
    entries, metadata = _one_file(source)
    _, count, total = _split_info(metadata)
    names = []
    if count and count > 1:
        if not (parts := SHARD.fullmatch(source.path.name)):
            raise ValueError(
                f"it is one of {count} shards, and the others cannot be found from its name; "
                f"name them as in 'model-00001-of-{count:05}.gguf'"
            )
        entries, metadata = {}, {}
        for number in range(count):
            names.append(f"{parts[1]}-{number + 1:05}-of-{count:05}{parts[2]}")
            with source.shard(names[-1]) as shard:
                shard_entries, shard_metadata = _one_file(shard)
                if (
                    _split_info(shard_metadata) != [number, count, total]
                    or shard_entries.keys() & entries.keys()
                ):
                    raise ValueError(f"the header is not that of shard {number + 1} of this model")
            entries |= shard_entries
            metadata |= {key: value for key, value in shard_metadata.items() if key not in metadata}
        if total not in (None, len(entries)):
            raise ValueError(
                f"it is damaged: its shards should have {total} tensors, and have {len(entries)}"
            )
    metadata = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
    return Contents(FORMAT, entries, metadata, [source.path.parent / name for name in names])


def _split_info(metadata: dict[str, Any]) -> list[int | None]:
    """Return this shard's index, the number of shards and the total number of tensors. Each may be None."""
    return [int(x) if isinstance(x, np.integer) else None for x in map(metadata.get, SPLIT_KEYS)]


def _one_file(source: SourceFile) -> tuple[dict[str, Entry], dict[str, Any]]:
    header = HeaderReader(source, 0, "the header")
    if header.read(len(MAGIC)) != MAGIC:
        raise ValueError("it is not GGUF")
    version = header.number("I")
    if version in (2 << 24, 3 << 24):
        raise ValueError("it is big-endian GGUF, which is not read; use the little-endian file of the model")
    if version not in (2, 3):
        raise ValueError(f"it has GGUF version {version}; only versions 2 and 3 are read")
    tensor_count = header.count(24)  # a name's length, a rank, a type and an offset take 24 bytes
    metadata = header.pairs()
    infos = []
    for _ in range(tensor_count):
        name = header.text("replace")
        sizes = [header.number("Q") for _ in range(min(header.number("I"), MAX_AXES + 1))]
        infos.append((name, checked_shape(sizes[::-1], name), header.number("I"), header.number("Q")))
    alignment = metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or alignment < 1:
        raise ValueError(f"its header is damaged: the alignment is {alignment!r:.40}")
    base = header.offset + -header.offset % int(alignment)
    entries = {name: _entry(source, name, shape, code, base + at) for name, shape, code, at in infos}
    if len(entries) < len(infos):
        raise ValueError("its header is damaged: a name is repeated")
    source.require(0, sum(entry.nbytes for entry in entries.values()), "its tensors")
    return entries, metadata


def _entry(source: SourceFile, name: str, shape: Shape, code: int, start: int) -> Entry:
    gguf = import_gguf()
    if code not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"{name!r} has the unknown GGUF type {code}; a newer gguf package may know it")
    kind, (block, size) = gguf.GGMLQuantizationType(code), gguf.GGML_QUANT_SIZES[code]
    if (shape or (1,))[-1] % block:
        raise ValueError(f"its header is damaged: {name!r} of shape {shape} is not whole blocks of {block}")
    nbytes = math.prod(shape) // block * size
    source.require(start, nbytes, repr(name))
    raw = RawTensor(kind.name, shape, lambda: source.array(start, (nbytes,), uint8, repr(name)))
    if kind.name in UNQUANTIZED:
        dtype = dtypes.as_dtype(UNQUANTIZED[kind.name], "load")
        return Entry(shape, dtype, lambda: wrap_loaded(raw.read().view(dtype).reshape(shape)), in_gguf=raw)
    if kind.name in STAY_QUANTIZED:
        form = Format.of(kind.name.lower(), shape, -1, None, False, "load")
        return Entry(shape, float32, lambda: from_gguf(raw.read(), form), form, in_gguf=raw)

    def decoded() -> Tensor:
        if not nbytes:
            return wrap_loaded(np.empty(shape, float32))
        rows = raw.read().reshape(*shape[:-1], -1)
        try:
            return wrap_loaded(buffer_pool.reclaiming(quiet().run, gguf.quants.dequantize, rows, kind))
        except NotImplementedError:
            raise ValueError(
                f"{name!r} has the GGUF type {kind.name}, which the gguf package cannot decode"
            ) from None

    return Entry(shape, float32, decoded, stored_as=(kind.name.lower(), nbytes), in_gguf=raw)
