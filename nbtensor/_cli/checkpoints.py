"""`nbtensor inspect`, `nbtensor convert` and `nbtensor quantize`."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import os
import sys
import zipfile
from collections.abc import Sequence, Sized
from typing import IO, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from nbtensor import quant
from nbtensor._base import dtypes
from nbtensor._base.dtypes import float32
from nbtensor._core.targets import empty_cache
from nbtensor._kernels.schemes import SCHEMES
from nbtensor._tensor import Tensor
from nbtensor.io import _atomic, _formats, _mxnet, _native, _numpy_files, _safetensors, _suffixes
from nbtensor.io._source import Contents, Deferred, Entry, Value, mapped
from nbtensor.quant._format import Format

SUFFIXES = {
    suffix: kind for suffix, kind in _suffixes.FORMATS.items() if kind in ("safetensors", "npz", "mxnet")
}
SHORTEST_ROW = 32


def inspect(path: str) -> None:
    """List a file from its header. Nothing large is read."""
    with _formats.opened(path) as contents:
        leaves = _leaves(contents.tree)
    entries = [leaf for _, leaf in leaves if isinstance(leaf, Entry)]
    width = _width(leaves)
    for name, leaf in leaves:
        about = (
            f"{leaf.kind:<10}{_size(leaf.nbytes):>10}  {leaf.shape}"
            if isinstance(leaf, Entry | Deferred)
            else f"{leaf!r:.60}"
        )
        print(f"{plain(name):<{width}}  {plain(about)}")
    values, size = sum(math.prod(entry.shape) for entry in entries), sum(entry.nbytes for entry in entries)
    count = f"{len(entries):,} tensor{'s' * (len(entries) != 1)}"
    print(f"{contents.format}: {count}, {values:,} values, {_size(size)}")


def convert(source: str, target: str, kind: str | None) -> None:
    """One tensor at a time is read and written."""
    kind, target = kind or SUFFIXES.get(os.path.splitext(target)[1].lower()), os.path.expanduser(target)
    if kind is None:
        raise ValueError(f"{target!r} ends with none of {', '.join(SUFFIXES)}; choose its format with --to")
    with _formats.opened(source) as contents, _replacing(target, contents) as file:
        count = sum(isinstance(leaf, Entry) for _, leaf in _leaves(contents.tree))
        if kind == "safetensors":
            _write_safetensors(file, contents)
        elif kind == "npz":
            _numpy_files.write_npz(file, _flat(contents.tree, kind))
        else:
            entries = _flat(contents.tree, kind)
            listed = [*entries] == _unnamed(entries) and (
                zipfile.is_zipfile(os.path.expanduser(source)) or not isinstance(contents.tree, dict)
            )
            _mxnet.write(file, [*entries.values()], [] if listed else [*entries])
    print(f"Wrote {plain(target)}: {count:,} tensor{'s' * (count != 1)}, {_size(os.path.getsize(target))}")


def _write_safetensors(file: IO[bytes], contents: Contents) -> None:
    """In our format, which has checksums, unless that would rename or retype a tensor of safetensors."""
    leaves = _leaves(contents.tree)
    raws = {name: leaf.raw for name, leaf in leaves if isinstance(leaf, Entry) and leaf.raw}
    if len(raws) == len(leaves) and not all(_native.has_type(raw.code) for raw in raws.values()):
        _safetensors.write_raw(file, raws, contents.metadata)
    else:
        _native.write(file, mapped(contents.tree, _resolved), contents.metadata)


def _resolved(name: str, leaf: Any) -> Any:
    """A leaf that our format can hold."""
    if isinstance(leaf, Deferred) and leaf.kind == "bytes":
        raise ValueError(f"{name!r} is a file in the archive, not an array, and safetensors cannot hold it")
    return leaf.read() if isinstance(leaf, Deferred) else leaf


def _flat(tree: Any, kind: str) -> dict[str, Entry]:
    """By name. The items of a list get NumPy's names."""
    leaves = _leaves(tree)
    for name, leaf in leaves:
        if not isinstance(leaf, Entry):
            raise ValueError(f"{name!r} is not a tensor, and {kind} holds nothing else; write safetensors")
    listed = not isinstance(tree, dict) and not any("." in name for name, _ in leaves)
    names = _unnamed(leaves) if listed else [name for name, _ in leaves]
    if len(set(names)) < len(names):
        raise ValueError(f"two tensors would have one name in {kind}; write safetensors")
    return {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}


def _unnamed(items: Sized) -> list[str]:
    return [f"arr_{k}" for k in range(len(items))]


def _replacing(target: str, contents: Contents) -> Any:
    if os.path.exists(target) and any(os.path.samefile(target, path) for path in contents.files):
        raise ValueError(f"{target!r} is the input, which would be lost; name another output")
    return _atomic.replacing(target)


class Recipe(NamedTuple):
    """What `quantize` does to each tensor. `keep` are patterns of names."""

    scheme: str
    block_size: int | None
    symmetric: bool
    clip: Any
    keep: Sequence[str]

    def format_for(self, name: str, entry: Entry) -> Format | str:
        """Or why the tensor stays as it is."""
        if entry.form or not dtypes.is_float(entry.dtype):
            return "quantized already" if entry.form else "not floats"
        if len(entry.shape) < 2 or any(fnmatch.fnmatchcase(name, pattern) for pattern in self.keep):
            return "not a matrix" if len(entry.shape) < 2 else "as asked"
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


def _row_axes(shape: Sequence[int]) -> range:
    """The last axis, or for the short ones of a convolution's filters, all but the first."""
    return range(1 if shape[-1] < SHORTEST_ROW else len(shape) - 1, len(shape))


def quantize(source: str, target: str, recipe: Recipe) -> None:
    """One tensor at a time is read, quantized and written."""
    quant.quantize(
        np.zeros((0, 32)), recipe.scheme, -1, recipe.block_size, recipe.symmetric, clip=recipe.clip
    )
    target = os.path.expanduser(target)
    if message := _suffixes.mismatch(target, "safetensors"):
        print(f"nbtensor: warning: {plain(message)}", file=sys.stderr)
    with _formats.opened(source) as contents:
        leaves = [(name, leaf) for name, leaf in _leaves(contents.tree) if isinstance(leaf, Entry)]
        for pattern in recipe.keep:
            if not any(fnmatch.fnmatchcase(name, pattern) for name, _ in leaves):
                raise ValueError(
                    f"--keep {pattern!r} matches no tensor; `nbtensor inspect` lists their names"
                )
        before, width = sum(entry.nbytes for _, entry in leaves), _width(leaves)
        bar = tqdm(total=before, unit="B", unit_scale=True, leave=False, disable=None)

        def converted(name: str, entry: Any) -> Any:
            if not isinstance(entry, Entry):
                return _resolved(name, entry)
            form = recipe.format_for(name, entry)

            def read() -> Value:
                value, remark = _quantized(name, entry.read(), form, recipe.clip)
                remark += f" (decoded from {entry.kind}, which our files lack)" * bool(entry.stored_as)
                bar.write(
                    f"{plain(name):<{width}}{_size(entry.nbytes):>11}{_size(value.nbytes):>11}  {remark}"
                )
                bar.update(entry.nbytes)
                empty_cache()  # the next tensor is seldom of the same size
                return value

            return (
                dataclasses.replace(entry, read=read)
                if isinstance(form, str)
                else Entry(entry.shape, float32, read, form)
            )

        with bar, _replacing(target, contents) as file:
            bar.write(f"{'Tensor':<{width}}{'Before':>11}{'After':>11}  Relative error")
            _native.write(file, mapped(contents.tree, converted), contents.metadata)
    before, after = sum(map(os.path.getsize, contents.files)), os.path.getsize(target)
    print(f"Wrote {plain(target)}: {_size(after)}, {after / before:.1%} of {_size(before)}")


def _quantized(name: str, value: Value, form: Format | str, clip: Any) -> tuple[Value, str]:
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


def plain(text: str) -> str:
    """With escapes for what would steer a terminal, and for what the terminal cannot show."""
    visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "ascii"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def _leaves(tree: Any) -> list[tuple[str, Any]]:
    leaves: list[tuple[str, Any]] = []
    mapped(tree, lambda name, leaf: leaves.append((name, leaf)))
    return leaves


def _width(leaves: Sequence[tuple[str, Any]]) -> int:
    return min(70, max([len("Tensor"), *(len(plain(name)) for name, _ in leaves)]))


def _size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{count} B"
