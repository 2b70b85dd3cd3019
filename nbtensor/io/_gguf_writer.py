"""Writing GGUF through the `gguf` package, a tensor at a time."""

from __future__ import annotations

import collections
import fnmatch
import math
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from nbtensor._base.dtypes import Array, int8, uint8
from nbtensor._core import targets
from nbtensor._ops.creation import ones_like
from nbtensor.io import _gguf
from nbtensor.io._gguf_metadata import ALIGNMENT, FILE_TYPE, QUANTIZATION_VERSION, SPLIT_KEYS, serialize
from nbtensor.io._source import Entry
from nbtensor.quant import QuantizedTensor, to_gguf
from nbtensor.quant._quantized_tensor import from_parts

BLOCK = 32  # the number of values in a block of each of these schemes
GGUF_SCHEMES = ("q8_0", "q5_0", "q4_0", "mxfp4")  # each is the GGUF type of that name
BLOCK_TYPES = {scheme: scheme.upper() for scheme in GGUF_SCHEMES} | {"q6_0": "Q8_0"}
UNQUANTIZED_TYPES = {dtype: name for name, dtype in _gguf.UNQUANTIZED.items()}
# The weights that must stay floats. llama.cpp adds them or reads them elementwise, or else quantizing them
# costs too much accuracy, as with a mixture of experts' router.
FLOAT_WEIGHTS = (
    *("*norm*", "*position_embd*", "*pos_embd*", "token_types.*", "*rel_b.*", "*rel_pos*", "*ffn_gate_inp*"),
    *("*conv*", "*patch_embd*", "*patch_merger*", "*altup*", "*laurel*", "per_layer_model_proj.*"),
    *("*time_mix_first.*", "*time_mix_?[012].*", "*time_mix_decay*", "*_mix_lerp*", "*sam.ne*"),
)


def stays_float(name: str) -> bool:
    """Return whether llama.cpp needs the tensor called `name` to be unquantized."""
    return not name.endswith("weight") or any(fnmatch.fnmatchcase(name, part) for part in FLOAT_WEIGHTS)


def type_of(name: str, entry: Entry) -> str:
    """Return the name of the GGUF type that holds the tensor exactly, or raise ValueError."""
    if entry.in_gguf:
        return entry.in_gguf.code
    kind, types = (
        (entry.form.scheme.name, BLOCK_TYPES) if entry.form else (entry.dtype.name, UNQUANTIZED_TYPES)
    )
    if kind not in types:
        what = f"quantized as {kind}" if entry.form else kind
        raise ValueError(f"{name!r} is {what}, which GGUF cannot hold; it takes {', '.join(types)}")
    if entry.form and entry.shape[-1] % BLOCK:
        raise ValueError(f"{name!r} has shape {entry.shape}, but GGUF needs whole blocks of {BLOCK}")
    return types[kind]


def write(file: IO[bytes], entries: Mapping[str, Entry], metadata: Mapping[str, Any]) -> None:
    """Write a GGUF file, holding one entry in memory at a time. An entry from a GGUF file keeps its bytes."""
    gguf = _gguf.import_gguf()
    types = {name: type_of(name, entry) for name, entry in entries.items()}
    metadata = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
    if not all(entry.in_gguf for entry in entries.values()):
        metadata = _with_file_type(
            metadata, [types[name] for name in entries if len(entries[name].shape) > 1]
        )
    alignment = _alignment(metadata)
    if ALIGNMENT in metadata:
        metadata[ALIGNMENT] = np.uint32(alignment)
    pairs, writer = serialize(metadata), gguf.GGUFWriter(file.name, "")
    writer.data_alignment, writer.kv_data = alignment, [metadata]  # the writer reads only the number of pairs
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, entry.shape, entry.dtype, math.prod(entry.shape) // block * size, kind)
    try:
        writer.write_header_to_file()
        writer.fout[0].write(pairs)
        writer.state = gguf.WriterState.KV_DATA
        writer.write_ti_data_to_file()
        writer.write_padding(writer.fout[0], writer.fout[0].tell())
        # The package writes with `tofile`, which can miss a disk that fills up near the end.
        for entry in entries.values():
            writer.write_padding(writer.fout[0], writer.fout[0].write(_bytes_of(entry).data))
    finally:
        writer.close()


def _alignment(metadata: Mapping[str, Any]) -> int:
    alignment = metadata.get(ALIGNMENT, _gguf.DEFAULT_ALIGNMENT)
    is_integer = isinstance(alignment, int | np.integer) and not isinstance(alignment, bool)
    if not (is_integer and 0 < alignment < 1 << 32 and int(alignment).bit_count() == 1):
        raise ValueError(f"the metadata {ALIGNMENT!r} must be a power of two, not {alignment!r:.40}")
    return int(alignment)


def _with_file_type(metadata: dict[str, Any], matrices: list[str]) -> dict[str, Any]:
    """Set the file type to the most common matrix type. A mix of K-quants keeps its current file type."""
    gguf = _gguf.import_gguf()
    if any(kind not in _gguf.UNQUANTIZED for kind in matrices):
        metadata = metadata | {QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION}
    elif FILE_TYPE not in metadata:
        return metadata
    for kind, _ in collections.Counter(matrices).most_common(1):
        name = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")
        if name in gguf.LlamaFileType.__members__:
            return metadata | {FILE_TYPE: gguf.LlamaFileType[name].value}
    return metadata


def _bytes_of(entry: Entry) -> Array:
    if entry.in_gguf:
        return entry.in_gguf.read()
    value = entry.read()
    if isinstance(value, QuantizedTensor):
        return to_gguf(_as_q8_0(value) if value.scheme == "q6_0" else value)
    return np.ascontiguousarray(targets.on_host(value._array)).reshape(-1).view(uint8)


def _as_q8_0(x: QuantizedTensor) -> QuantizedTensor:
    """Convert a q6_0 tensor to q8_0 losslessly: the same levels and scales, with a byte for each level."""
    levels = from_parts(x._format, [x.codes, ones_like(x.scale)]).dequantize().astype(int8)
    return QuantizedTensor(
        scheme="q8_0", codes=levels, scale=x.scale, offset=None, axis=x.axis, block_size=x.block_size
    )
