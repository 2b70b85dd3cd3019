"""Arrays to and from files, tensors and DLPack."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import capsules
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.diagnostics import FormatWarning, warn
from nbtensor._core.state import alias, storage_of
from nbtensor._runtime.cuda.discovery import opened
from nbtensor.compat.mxnet._state import State, wrapped
from nbtensor.compat.mxnet.base import translated
from nbtensor.compat.mxnet.context import cpu, gpu
from nbtensor.compat.mxnet.ndarray import _creation
from nbtensor.io import _atomic, _formats, _mxnet, _suffixes
from nbtensor.io._source import Entry


def save(fname: str | os.PathLike[str], data: Any) -> None:
    """Write an array, or a list or dict of them, in MXNet's format.

    On failure, an existing file is left intact.
    """
    if not isinstance(data, State | list | dict):
        raise ValueError(f"save: needs an NDArray, or a list or dict of them, not a {type(data).__name__}")
    data = data if isinstance(data, State) else data.copy()  # another thread may be changing it
    names = list(data) if isinstance(data, dict) else []
    arrays = [data] if isinstance(data, State) else list(data.values() if isinstance(data, dict) else data)
    if not all(isinstance(name, str) for name in names) or not all(isinstance(x, State) for x in arrays):
        raise TypeError("save: keys must be strings, and values NDArrays")
    if message := _suffixes.mismatch(fname, "mxnet"):
        warn(f"save: {message}", FormatWarning)
    entries = [Entry(x.shape, x.dtype, x.detach) for x in (array._tensor.detach() for array in arrays)]
    with translated(), _atomic.replacing(fname) as file:
        _mxnet.write(file, entries, names)


def load(fname: str | os.PathLike[str]) -> Any:
    """Load a list or dict of host arrays from an MXNet file, or any other that `nbtensor.load` reads."""
    with translated():
        return _arrays_of(nbt.load(fname))


def load_frombuffer(buf: Any) -> Any:
    """Return what `load` would for a file with these bytes."""
    with translated():
        return _arrays_of(_formats.read_bytes(buf))


def _arrays_of(found: Any) -> Any:
    if isinstance(found, dict):
        return {name: from_tensor(x) for name, x in found.items()}
    return [*map(from_tensor, found if isinstance(found, list | tuple) else [found])]


def from_tensor(tensor: Tensor) -> Any:
    """Return an array over the memory of an nbtensor tensor. No gradient flows between the two."""
    if not isinstance(tensor, Tensor) or tensor.dtype.kind == "c":
        raise TypeError(f"from_tensor: needs an nbtensor Tensor that is not complex, not {tensor!r:.60}")
    number = int(tensor.device.partition(":")[2] or 0)
    if is_cuda(tensor.device):
        return wrapped(tensor.detach(), gpu(number))
    return wrapped(alias(tensor._array, storage_of(tensor), CPU), cpu(number))


from_tensor.__module__ = "nbtensor.compat.mxnet.ndarray"  # the module that pickles refer to


def from_numpy(ndarray: Any, zero_copy: bool = True) -> Any:
    """Return an array of the same dtype. With `zero_copy` it shares `ndarray`, which becomes read-only."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: needs a NumPy array, not a {type(ndarray).__name__}")
    if ndarray.dtype.kind not in "biuf":
        raise ValueError(f"from_numpy: needs bools, integers or floats, not {ndarray.dtype}")
    if not zero_copy:
        return _creation.array(ndarray, dtype=ndarray.dtype)
    if not (ndarray.flags.c_contiguous and ndarray.flags.aligned and ndarray.dtype.isnative):
        raise ValueError(
            "from_numpy: only aligned, C-contiguous arrays in native byte order can be shared; "
            "pass zero_copy=False"
        )
    array = from_tensor(nbt.asarray(ndarray))
    ndarray.flags.writeable = False
    return array


def to_dlpack_for_read(data: Any) -> Any:
    """Return a DLPack capsule over the same memory."""
    return data._tensor.__dlpack__()


to_dlpack_for_write = to_dlpack_for_read


def from_dlpack(dlpack: Any) -> Any:
    """Return an array over the memory of a capsule, which can be used once."""
    try:
        source = capsules.CapsuleProducer(dlpack)
    except ValueError as error:
        raise AssertionError(f"from_dlpack: {error}") from None
    tensor = nbt.from_dlpack(source)
    data: Any = tensor._array
    if is_cuda(tensor.device):
        data.writeable = True
    elif not data.flags.writeable:  # NumPy treats every legacy capsule as read-only
        fields = data.__array_interface__ | {"data": (data.ctypes.data, False)}
        tensor = nbt.asarray(
            np.asarray(SimpleNamespace(__array_interface__=fields, owner=data)).view(data.dtype)
        )
    return from_tensor(tensor)


def waitall() -> None:
    """Wait for the pending work on every GPU."""
    for used in list(opened.values()):
        used.synchronize()
