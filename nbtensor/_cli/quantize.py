"""`nbtensor quantize`."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from nbtensor import quant
from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, float32
from nbtensor._cli import checkpoints
from nbtensor._cli.checkpoints import named_leaves, printable, size_text
from nbtensor._core.targets import empty_cache
from nbtensor._kernels.schemes import SCHEMES
from nbtensor._tensor import Tensor
from nbtensor.io import _formats, _gguf, _gguf_writer, _native, _suffixes
from nbtensor.io._gguf_metadata import ARCHITECTURE
from nbtensor.io._llama import GgufModel
from nbtensor.io._source import Contents, Entry, StoredValue, map_leaves
from nbtensor.quant._format import Format

SHORTEST_ROW = 32  # a tensor with a shorter last axis is taken to hold a convolution's filters


class QuantizeOptions(NamedTuple):
    """The options of `nbtensor quantize`. `keep` holds glob patterns for the names of tensors to skip."""

    scheme: str
    block_size: int | None
    symmetric: bool
    clip: Any
    keep: Sequence[str]

    def format_for(self, name: str, entry: Entry) -> Format | str:
        """Return the format to quantize the tensor to, or the reason to leave it unchanged."""
        if entry.form:
            return "quantized already"
        if not dtypes.is_float(entry.dtype):
            return "not floats"
        if len(entry.shape) < 2:
            return "not a matrix"
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.keep):
            return "as asked"
        axis = -1 if self.block_size or SCHEMES[self.scheme].block_size else _row_axes(entry.shape)
        try:
            form = Format.of(self.scheme, entry.shape, axis, self.block_size, not self.symmetric, "quantize")
        except ValueError:
            return "not whole blocks"
        smaller = (
            dataclasses.replace(entry, form=form, stored_as=None).nbytes
            < math.prod(entry.shape) * entry.dtype.itemsize
        )
        return form if smaller else "would not shrink"

    def format_in_gguf(self, model: GgufModel, name: str, entry: Entry) -> Format | str:
        """Like `format_for`, for GGUF output. A quantized tensor is kept, as requantizing adds error."""
        if entry.in_gguf and entry.stored_as:
            return "quantized already"
        form = self.format_for(model.origins.get(name, name), entry)
        if isinstance(form, Format) and entry.shape[-1] % _gguf_writer.BLOCK:
            return "not whole blocks"
        if isinstance(form, Format) and ARCHITECTURE in model.metadata and _gguf_writer.stays_float(name):
            return "llama.cpp needs floats"
        return form


def _row_axes(shape: Sequence[int]) -> range:
    """Return the axes that share a scale: the last, or for a convolution's filters, all but the first."""
    return range(1 if shape[-1] < SHORTEST_ROW else len(shape) - 1, len(shape))


def run(source: str, target: str, settings: QuantizeOptions, kind: str | None) -> None:
    """Quantize a checkpoint, holding one tensor in memory at a time."""
    # Quantizing an empty matrix validates the options before any file is opened.
    quant.quantize(
        np.zeros((0, 32)), settings.scheme, -1, settings.block_size, settings.symmetric, clip=settings.clip
    )
    target = os.path.expanduser(target)
    with _formats.opened(source) as contents:
        names = [name for name, leaf in named_leaves(contents.tree) if isinstance(leaf, Entry)]
        for pattern in settings.keep:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"--keep {pattern!r} matches no tensor; `nbtensor inspect` lists their names"
                )
        model = _model_for(source, target, contents, settings.scheme, kind)
        report = _Report(model.entries if model else contents.tree, settings.clip)
        with report.bar, checkpoints.open_output(target, contents) as file:
            report.line("Tensor", "Before", "After", "Relative error")
            if model:
                entries = {
                    name: report.copied_or_converted(name, entry, settings.format_in_gguf(model, name, entry))
                    for name, entry in model.entries.items()
                }
                _gguf_writer.write(file, entries, model.metadata)
            else:

                def converted(name: str, leaf: Any) -> Any:
                    if not isinstance(leaf, Entry):
                        return checkpoints.read_if_deferred(name, leaf)
                    return report.converted(name, leaf, settings.format_for(name, leaf))

                _native.write(
                    file, map_leaves(contents.tree, converted), checkpoints.string_metadata(contents)
                )
    if model:
        checkpoints.warn_unless_model(target, model)
    before, after = sum(map(os.path.getsize, contents.files)), os.path.getsize(target)
    print(f"Wrote {printable(target)}: {size_text(after)}, {after / before:.1%} of {size_text(before)}")


def _model_for(
    source: str, target: str, contents: Contents, scheme: str, kind: str | None
) -> GgufModel | None:
    """Return the model to write as GGUF, or None to write safetensors.

    The suffix alone never makes the command fail, since scripts rely on getting safetensors under any name.
    """
    if (kind or _suffixes.format_of(target)) != "gguf":
        if not kind and (message := _suffixes.mismatch(target, "safetensors")):
            checkpoints.print_warning(message)
        return None
    try:
        if scheme not in _gguf_writer.GGUF_SCHEMES:
            raise ValueError(
                f"GGUF has no {scheme}; choose a --scheme of {', '.join(_gguf_writer.GGUF_SCHEMES)}"
            )
        model = checkpoints.for_gguf(source, contents)
        if not kind and (
            not isinstance(contents.tree, dict) or [*contents.tree] != [*dict(named_leaves(contents.tree))]
        ):
            raise ValueError("GGUF has no lists or nested dicts; --to gguf joins their keys with dots")
        _gguf.import_gguf()
    except (ImportError, ValueError) as error:
        if kind:
            raise
        checkpoints.print_warning(
            f"{target!r} is written in safetensors format, which llama.cpp cannot read: {error}"
        )
        return None
    return model


class _Report:
    """Wraps entries so that reading one quantizes it, and prints its sizes and error."""

    def __init__(self, tree: Any, clip: Any) -> None:
        entries = [(name, leaf) for name, leaf in named_leaves(tree) if isinstance(leaf, Entry)]
        total, self.clip = sum(entry.nbytes for _, entry in entries), clip
        self.width = checkpoints.name_width(entries)
        self.bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None)

    def line(self, name: str, before: str, after: str, remark: str) -> None:
        self.bar.write(f"{printable(name):<{self.width}}{before:>11}{after:>11}  {remark}")

    def converted(self, name: str, entry: Entry, form: Format | str) -> Entry:
        def read() -> StoredValue:
            value, remark = _quantize_value(name, entry.read(), form, self.clip)
            if entry.stored_as:
                remark += f" (decoded from {entry.kind})"
            self._done(name, entry, value.nbytes, remark)
            return value

        if isinstance(form, str):
            return dataclasses.replace(entry, read=read)
        return Entry(entry.shape, float32, read, form)

    def copied_or_converted(self, name: str, entry: Entry, form: Format | str) -> Entry:
        """Like `converted`, but an unchanged tensor from a GGUF file is copied without decoding."""
        if not (isinstance(form, str) and (raw := entry.in_gguf)):
            return self.converted(name, entry, form)

        def read() -> Array:
            self._done(name, entry, entry.nbytes, f"kept: {form}")
            return raw.read()

        return dataclasses.replace(entry, in_gguf=raw._replace(read=read))

    def _done(self, name: str, entry: Entry, nbytes: int, remark: str) -> None:
        self.line(name, size_text(entry.nbytes), size_text(nbytes), remark)
        self.bar.update(entry.nbytes)
        empty_cache()  # the next tensor is seldom the same size, so cached buffers would go unused


def _quantize_value(name: str, value: StoredValue, form: Format | str, clip: Any) -> tuple[StoredValue, str]:
    """Return the value to write, and the remark for its line of the report."""
    if isinstance(form, str):
        return value, f"kept: {form}"
    assert isinstance(value, Tensor)
    try:
        result = quant.quantize(
            value, form.scheme.name, form.axes, form.block_size, not form.shifted, clip=clip
        )
    except ValueError as error:
        raise ValueError(
            f"in {name!r}, {str(error).removeprefix('quantize: ')}; --keep leaves a tensor as it is"
        ) from None
    return result, f"{quant.error(value, result).relative:.2%}"
