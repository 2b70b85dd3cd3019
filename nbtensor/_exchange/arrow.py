"""The Arrow PyCapsule protocol, through which pyarrow and Polars see a tensor as a column.

Each axis after the first becomes a fixed-size list. pyarrow makes the capsules.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbtensor._base.devices import is_cuda
from nbtensor._core.arrow import library
from nbtensor._exchange.dlpack import require_untracked

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_OP = "export to Arrow"


def schema_capsule(x: Tensor, /) -> Any:
    """Return a capsule with the Arrow type of a row."""
    return _types(x)[0].__arrow_c_schema__()


def array_capsules(x: Tensor, /, requested_schema: Any = None) -> tuple[Any, Any]:
    """Return capsules with the type and the rows. They share the memory of numbers that are in C order."""
    return _column(x).__arrow_c_array__(requested_schema)


def stream_capsule(x: Tensor, /, requested_schema: Any = None) -> Any:
    """Return a capsule with a stream of one chunk."""
    return library(_OP).chunked_array([_column(x)]).__arrow_c_stream__(requested_schema)


def _types(x: Tensor) -> list[Any]:
    """Return the Arrow type of the items along each axis, outermost first."""
    if not x.ndim:
        raise TypeError(f"{_OP}: a 0-d tensor has no rows; use item(), or reshape it")
    if x.dtype.kind in "cV":
        raise TypeError(f"{_OP}: Arrow has no {x.dtype}; convert the tensor to a float type that it has")
    pa = library(_OP)
    types = [pa.from_numpy_dtype(x.dtype)]
    for size in x.shape[:0:-1]:
        types.insert(0, pa.list_(types[0], size))
    return types


def _column(x: Tensor) -> Any:
    require_untracked(x)
    if is_cuda(x.device):
        raise TypeError(f"{_OP}: the tensor is on {x.device}; copy it with .to('cpu')")
    types, pa = _types(x), library(_OP)
    column = pa.array(x.numpy().ravel())
    for axis in reversed(range(x.ndim - 1)):
        column = pa.Array.from_buffers(types[axis], math.prod(x.shape[: axis + 1]), [None], children=[column])
    return column
