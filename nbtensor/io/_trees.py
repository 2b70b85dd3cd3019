"""The public functions that save and load trees of tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbtensor._base import devices
from nbtensor._base.diagnostics import FormatWarning, warn
from nbtensor._base.dtypes import float32
from nbtensor._core.state import as_tensor
from nbtensor._tensor import Tensor
from nbtensor.io import _atomic, _formats, _gguf_metadata, _gguf_writer, _llama, _native, _suffixes
from nbtensor.io._source import Deferred, Entry, map_leaves
from nbtensor.quant import QuantizedTensor


def save(path: str | os.PathLike[str], tensors: Any) -> None:
    """Save a tensor, or nested lists, tuples and dicts of tensors and plain values, as safetensors.

    The save is atomic: if it fails or is killed, any existing file is left intact. Quantized tensors stay
    quantized, and NumPy arrays are saved as tensors. `requires_grad` is saved, but gradients and devices are
    not. The suffix does not select the format, and a misleading one such as ".npy" gives a `FormatWarning`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "state.safetensors")
    ...     nbt.save(path, {"step": 3, "weights": [nbt.ones(2)]})
    ...     nbt.load(path)
    {'step': 3, 'weights': [Tensor([1., 1.])]}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: the path comes first, and cannot be a {type(path).__name__}")
    if message := _suffixes.mismatch(path, "safetensors"):
        warn(f"save: {message}", FormatWarning)
    try:
        tree = map_leaves(tensors, _as_entry)
        with _atomic.replacing(path) as file:
            _native.write(file, tree, {})
    except RecursionError:
        raise ValueError("save: a list or dict holds itself, or is nested too deeply") from None


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
    *,
    pretrained: str | os.PathLike[str] | None = None,
) -> None:
    """Save a dict of tensors as GGUF, atomically. This needs the `gguf` extra.

    Quantized tensors keep their codes and scales. They must be "q8_0", "q5_0", "q4_0" or "mxfp4", or
    "q6_0", which is written as Q8_0.

    Parameters
    ----------
    path
        The file to write.
    tensors
        A flat dict from names to tensors, NumPy arrays or quantized tensors.
    metadata
        Strings, numbers and lists of them, as `load_metadata` returns. NumPy values keep their dtypes.
        "general.file_type" is set from the tensors.
    pretrained
        The directory of the Hugging Face Llama whose state dict is `tensors`. The file then gets the tensor
        names, row order, hyperparameters and vocabulary that llama.cpp needs to run it. Keys in `metadata`
        take precedence.

    Raises
    ------
    ValueError
        If GGUF cannot hold a tensor, or llama.cpp would not run the model correctly. No file is changed.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.gguf")
    ...     nbt.io.save_gguf(path, {"weight": nbt.quant.quantize(nbt.ones((2, 32)), "q8_0")})
    ...     nbt.load(path)["weight"].scheme
    'q8_0'
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save_gguf: the path comes first, and cannot be a {type(path).__name__}")
    for what, given in (("tensors", tensors), ("metadata", {} if metadata is None else metadata)):
        if not isinstance(given, Mapping):
            raise TypeError(f"save_gguf: {what} must be a dict, not a {type(given).__name__}")
    entries = {name: _as_entry(name, value) for name, value in dict(tensors).items()}
    for name, entry in entries.items():
        if not isinstance(name, str) or not isinstance(entry, Entry):
            raise TypeError(
                f"save_gguf: the dict must map strings to tensors, but it maps {name!r:.60} to "
                f"{tensors[name]!r:.60}"
            )
    if message := _suffixes.mismatch(path, "gguf"):
        warn(f"save_gguf: {message}", FormatWarning)
    try:
        if pretrained is not None:
            entries, settings, _ = _llama.convert_model(entries, Path(pretrained).expanduser())
            metadata = {**settings, **(metadata or {})}
        with _atomic.replacing(path) as file:
            _gguf_writer.write(file, entries, metadata or {})
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"save_gguf: {str(error).removeprefix('save: ')}") from None


def _as_entry(name: str, value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return Entry(value.shape, float32, lambda: value, value._format)
    if isinstance(value, Tensor | np.ndarray):
        tensor = as_tensor(value, f"save of {name!r}")
        view = tensor.detach()  # fixes the shape and dtype, even if another thread sets a parameter's data
        return Entry(view.shape, view.dtype, lambda: view, None, tensor.requires_grad)
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufcUV" else value


def load(
    path: str | os.PathLike[str], *, device: str | None = None, mmap: bool = False, verify: bool = True
) -> Any:
    """Load a file that `save` wrote, or the tensors of a safetensors, .npy, .npz, GGUF or MXNet file.

    The format is detected from the content. `path` may also be the index of a sharded safetensors checkpoint,
    a directory with one checkpoint, or a shard of a split GGUF model. Nothing is ever unpickled.

    Parameters
    ----------
    device
        The device to load the tensors onto. The default is "cpu".
    mmap
        Memory-map the file and return read-only tensors, whose data is read as it is used.
    verify
        Verify the checksums of a file that `save` wrote. Memory-mapped tensors are not verified.

    Raises
    ------
    ValueError
        If the file is truncated, damaged or in an unsupported format. The message gives the cause.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(pathlib.Path(folder, "arrays.npz"), counts=np.arange(3))
    ...     nbt.load(pathlib.Path(folder, "arrays.npz"))
    {'counts': Tensor([0, 1, 2])}
    """
    place = devices.as_device(device or devices.CPU, "load")

    def read(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Entry):
            return leaf.read() if isinstance(leaf, Deferred) else leaf
        value = leaf.read().to(place)
        return value.requires_grad_() if leaf.requires_grad and isinstance(value, Tensor) else value

    with _formats.opened(path, mmap, verify) as contents:
        return map_leaves(contents.tree, read)


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the metadata of a file that `load` can open, without reading any tensor.

    For GGUF, and for safetensors converted from GGUF, a number is a NumPy scalar of its exact type, and an
    array is a NumPy vector, a list of strings or a tuple of arrays. Other safetensors files have only
    strings, and other formats have no metadata.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     nbt.io.save_gguf(pathlib.Path(folder, "a.gguf"), {}, {"layers": 30, "tokens": ["a", "b"]})
    ...     nbt.io.load_metadata(pathlib.Path(folder, "a.gguf"))
    {'layers': np.uint32(30), 'tokens': ['a', 'b']}
    """
    with _formats.opened(path) as contents:
        return _gguf_metadata.from_texts(contents.metadata)
