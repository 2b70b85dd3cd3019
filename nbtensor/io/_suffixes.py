"""The format that a file name's suffix implies. Only writing uses this, since reading detects the format."""

from __future__ import annotations

import os
from pathlib import Path

FORMATS = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    ".params": "mxnet",
    ".param": "mxnet",
    ".nd": "mxnet",
    ".npy": "npy",
    ".gguf": "gguf",
    ".pt": "pytorch",
    ".pth": "pytorch",
}
WRITERS = {
    "safetensors": "nbtensor.save",
    "npz": "np.savez or `nbtensor convert`",
    "mxnet": "nbtensor.compat.mxnet.nd.save or `nbtensor convert`",
    "npy": "np.save",
    "gguf": "nbtensor.io.save_gguf or `nbtensor convert`",
    "pytorch": "torch.save",
}


def format_of(path: str | os.PathLike[str]) -> str | None:
    return FORMATS.get(Path(path).suffix.lower())


def mismatch(path: str | os.PathLike[str], written: str) -> str | None:
    """Return a warning message if the suffix of `path` implies a format other than `written`."""
    named = format_of(path)
    if named is None or named == written:
        return None
    return (
        f"{os.fspath(path)!r} is written in {written} format, whatever its suffix; "
        f"to write {Path(path).suffix}, use {WRITERS[named]}"
    )
