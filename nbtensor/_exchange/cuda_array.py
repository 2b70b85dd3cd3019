"""The CUDA array interface, through which CuPy, PyTorch and Numba see a tensor on a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtensor._base.devices import is_cuda
from nbtensor._exchange.dlpack import require_untracked
from nbtensor._ops.conversion import exported

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def interface(x: Tensor) -> dict[str, Any]:
    """Return version 3 of the interface. The consumer must synchronize with the stream that it names."""
    if not is_cuda(x.device) or x.dtype.kind == "V":
        raise AttributeError(
            "__cuda_array_interface__ is for tensors on a GPU, and has no bfloat16; use DLPack"
        )
    require_untracked(x)
    from nbtensor._runtime.cuda.gpu import OUR_STREAM

    array: Any = exported(x)
    return {
        "data": (array.address if array.size else 0, not array.writeable),
        "shape": array.shape,
        "strides": None if array.c_contiguous else array.strides,
        "typestr": array.dtype.str,
        "stream": OUR_STREAM,
        "version": 3,
    }
