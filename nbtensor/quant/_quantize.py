"""`quantize` and its inverse."""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array, float32, float64, int8, is_half, require_real
from nbtensor._base.shapes import Axes
from nbtensor._core import targets
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._ops.comparison import isfinite
from nbtensor._tensor import Tensor
from nbtensor.quant._blocks import runs
from nbtensor.quant._quantized_tensor import QuantizedTensor


def quantize(
    x: TensorLike, scheme: str, axis: Axes = -1, block_size: int | None = None, symmetric: bool = True
) -> QuantizedTensor:
    """Round `x` to the codes of `scheme`, with one scale for each group of values.

    Values are taken as float32, and go to the nearest code, ties to even. No gradient flows back.

    Parameters
    ----------
    scheme
        "int8".
    axis
        The axes along which values share a scale. The default gives each row one, and None the whole tensor.
    block_size
        Cut that one axis into blocks of this many values, each with its own scale. The last may be short.
    symmetric
        If true, codes run from -127 to 127 and zero is exact. If not, they run from -128 at a group's
        least value to 127 at its greatest, which needs an offset.

    Raises
    ------
    ValueError
        If a value is NaN or infinite as a float32. The message says which.

    Examples
    --------
    >>> q = nbt.quant.quantize([[0.25, -1.0], [127.0, 3.0]], "int8")
    >>> q.codes
    Tensor([[  32, -127],
            [ 127,    3]], dtype=int8)
    """
    x = as_tensor(x, "quantize").detach()
    if scheme != "int8":
        raise ValueError(f"quantize: unknown scheme {scheme!r}; use 'int8'")
    axes = shapes.as_axes(axis, x.ndim, "quantize")
    if block_size is not None:
        block_size = shapes.as_int(block_size, "block_size", "quantize")
        if block_size < 1 or len(axes) != 1:
            raise ValueError(
                f"quantize: blocks need a positive size and one axis, got {block_size} and axis={axis}"
            )
    require_real(x.dtype, "quantize")
    if x.dtype not in (float32, float64) and not (is_cuda(x.device) and is_half(x.dtype)):
        x = x.astype(float32)
    codes = targets.empty(x.shape, int8, x.device)
    scale, offset = _encode(x, axes, block_size, bool(symmetric), codes)
    if scale.size and not np.isfinite(wrap(scale, x.device).max().item()):
        where = tuple(map(int, np.unravel_index(int(isfinite(x.astype(float32)).argmin()), x.shape)))
        raise ValueError(
            f"quantize: the value at {where} is {x[where].item()}, and must be finite as a float32"
        )
    return QuantizedTensor(
        scheme=scheme,
        codes=wrap(codes, x.device),
        scale=wrap(scale, x.device),
        offset=None if offset is None else wrap(offset, x.device),
        axis=axes,
        block_size=block_size,
    )


def dequantize(quantized: QuantizedTensor, /) -> Tensor:
    """Return the values that `quantized` stands for, as float32.

    Examples
    --------
    >>> nbt.quant.dequantize(nbt.quant.quantize([1.0, 127.0], "int8"))
    Tensor([  1., 127.], dtype=float32)
    """
    if not isinstance(quantized, QuantizedTensor):
        raise TypeError(f"dequantize: needs a QuantizedTensor, not {type(quantized).__name__}")
    return quantized.dequantize()


def _encode(
    x: Tensor, axes: tuple[int, ...], block_size: int | None, symmetric: bool, codes: Array
) -> tuple[Array, Array | None]:
    encode, assign = kernels_for(x.device).quantize.quantize, kernels_for(x.device).elementwise.assign
    if block_size is None:
        return encode(x._data, axes, symmetric, codes)
    (axis,) = axes
    shape = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
    scale, offset = (
        targets.empty(shape, float32, x.device),
        None if symmetric else targets.empty(shape, float32, x.device),
    )
    for run in runs(axis, x.shape[axis], block_size):
        scales, offsets = encode(run.of_values(x._data), (axis + 1,), symmetric, run.of_values(codes))
        assign(run.of_scales(scale), scales)
        if offset is not None:
            assign(run.of_scales(offset), offsets)
    return scale, offset
