"""Products with quantized weights, whose floats never exist all at once."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, float32
from nbtensor._core.apply import apply
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._ops.creation import empty, zeros
from nbtensor._ops.repetition import pad
from nbtensor._tensor import Tensor
from nbtensor.quant._format import Format
from nbtensor.quant._quantize import quantize
from nbtensor.quant._quantized_tensor import QuantizedTensor, checked, made

DECODED = {"cpu": 1 << 21, "cuda": 1 << 25}  # values of the weights that are held as floats at a time


def linear(
    x: TensorLike,
    weights: QuantizedTensor,
    bias: TensorLike | None = None,
    activations: Literal["float", "int8"] = "float",
) -> Tensor:
    """Return ``x @ weights.T + bias``, for a quantized matrix of shape (outputs, inputs).

    It is computed in float32, and has the float type of `x`. Gradients flow to `x` and `bias`.

    Parameters
    ----------
    activations
        "int8" first rounds each vector of `x` as `fake_quantize` does. With the schemes of integers, the CPU
        then multiplies integers, which is quicker.

    Examples
    --------
    >>> weights = nbt.quant.quantize([[127.0, 0.0], [1.0, -127.0]], "int8")
    >>> nbt.quant.linear([2.0, 1.0], weights)
    Tensor([ 254., -125.])
    """
    x = as_tensor(x, "linear", checked(weights, "the weights", "linear").device)
    dtypes.require_real(x.dtype, "linear")
    if activations not in ("float", "int8"):
        raise ValueError(f"linear: activations must be 'float' or 'int8', not {activations!r}")
    if weights.ndim != 2 or x.shape[-1:] != weights.shape[1:]:
        raise ValueError(
            f"linear: needs weights of shape (outputs, inputs) for (..., inputs), "
            f"not {weights.shape} for {x.shape}"
        )
    if bias is not None:
        bias = as_tensor(bias, "linear", x.device, x.dtype if dtypes.is_float(x.dtype) else float32)
        if not shapes.broadcasts_to(bias.shape, weights.shape[:1]):
            raise ValueError(f"linear: the bias has shape {bias.shape}, but there are {len(weights)} outputs")
    vectors = x.astype(float32, copy=False).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = apply(_FORWARD, vectors, *weights._parts, form=weights._format, rounded=activations == "int8")
    out = out.reshape(*x.shape[:-1], len(weights))
    return (out if bias is None else out + bias).astype(
        x.dtype if dtypes.is_float(x.dtype) else float32, copy=False
    )


def _chunks(weights: QuantizedTensor) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Runs of rows that are few enough to decode."""
    step = max(1, DECODED[weights.device.partition(":")[0]] // max(1, weights.shape[1]))
    for start in range(0, len(weights), step):
        yield slice(start, start + step), weights if step >= len(weights) else weights[start : start + step]


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Array]:
    """The forward function of a primitive, from one on untracked tensors."""

    def forward(_: Any, x: Array, *parts: Array, form: Format, **options: Any) -> Array:
        tensors = [wrap(array, sys.intern(x.device)) for array in (x, *parts)]
        with observed_by():
            return function(tensors[0], made(form, tensors[1:]), **options)._data

    return forward


def _times_transpose(x: Tensor, weights: QuantizedTensor, rounded: bool) -> Tensor:
    if not x.size or not weights.size:
        return zeros((len(x), len(weights)), float32, device=x.device)
    kernels, rows = kernels_for(x.device), weights._format.as_rows(weights._arrays(), to_read=True)
    if rounded:
        try:
            codes = quantize(x, "int8")
        except ValueError as error:
            raise ValueError(
                f"linear: for int8 activations, {str(error).removeprefix('quantize: ')}"
            ) from None
        if (
            rows
            and (product := kernels.linear.with_bytes(codes.codes._data, codes.scale._data, rows)) is not None
        ):
            out = wrap(product, x.device)
            if rows.offset is not None:
                out += _group_sums(codes.dequantize(), rows.block) @ wrap(rows.offset, x.device).T
            return out
        x = codes.dequantize()
    if (
        rows
        and (product := kernels.linear.with_floats(kernels.elementwise.contiguous(x._data), rows)) is not None
    ):
        return wrap(product, x.device)
    out = empty((len(x), len(weights)), float32, device=x.device)
    for part, chunk in _chunks(weights):
        out[:, part] = x @ chunk.dequantize().T
    return out


def _group_sums(x: Tensor, block: int) -> Tensor:
    return pad(x, ((0, 0), (0, -x.shape[1] % block))).reshape(len(x), -1, block).sum(2)


def _times(g: Tensor, weights: QuantizedTensor) -> Tensor:
    out = zeros((len(g), weights.shape[1]), float32, device=g.device)
    for part, chunk in _chunks(weights):
        out += g[:, part] @ chunk.dequantize()
    return out


_FORWARD: Primitive = Primitive(
    "linear", _on_tensors(_times_transpose), lambda g, parts, form: apply(_BACKWARD, g, *parts, form=form)
)
_BACKWARD: Primitive = Primitive(
    "linear", _on_tensors(_times), lambda g, parts, form: apply(_FORWARD, g, *parts, form=form, rounded=False)
)
