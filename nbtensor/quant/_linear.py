"""Matrix products with quantized weights, which are never dequantized all at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, float32
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._kernels.schemes import SCHEMES
from nbtensor._ops.creation import full, zeros
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding
from nbtensor.quant._bad_values import describe_bad_value
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, from_parts, require_quantized, wrap_array

ACTIVATION_BLOCK = 32  # how many activations share a scale, when the weights are in blocks
# How many weights the fallback dequantizes at a time. It trades memory for the size of each product.
DEQUANTIZE_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 25}


def linear(
    x: TensorLike,
    weights: QuantizedTensor,
    bias: TensorLike | None = None,
    activations: Literal["float", "int8"] = "float",
) -> Tensor:
    """Return ``x @ weights.T + bias``, for a quantized matrix of shape (outputs, inputs).

    The product is computed in float32, and cast to the float dtype of `x`. Gradients flow to `x` and `bias`.

    Parameters
    ----------
    x
        The inputs, of shape (..., inputs). The result has shape (..., outputs).
    weights
        A matrix from `quantize`.
    bias
        An optional bias of shape (outputs,).
    activations
        "float" uses `x` as it is. "int8" first quantizes `x` dynamically, as `fake_quantize` does: with one
        scale per 32 values if the weights are in blocks, and otherwise one per vector. With an integer
        scheme, the product then uses integer arithmetic, on both the CPU and CUDA.

    Examples
    --------
    >>> weights = nbt.quant.quantize([[127.0, 0.0], [1.0, -127.0]], "int8")
    >>> nbt.quant.linear([2.0, 1.0], weights)
    Tensor([ 254., -125.])
    """
    form, parts = require_quantized(weights, "the weights", "linear")._format_and_parts()
    x = as_tensor(x, "linear", parts[0]._device)
    given, shape = x._array.dtype, x._array.shape
    dtypes.require_real(given, "linear")
    if activations not in ("float", "int8"):
        raise ValueError(f"linear: activations must be 'float' or 'int8', not {activations!r}")
    if len(form.shape) != 2 or shape[-1:] != form.shape[1:]:
        raise ValueError(
            "linear: x and the weights must have shapes (..., inputs) and (outputs, inputs), "
            f"not {shape} and {form.shape}"
        )
    dtype = given if dtypes.is_float(given) else float32
    if bias is not None:
        bias = as_tensor(bias, "linear", x.device, dtype)
        if not shapes.broadcasts_to(bias.shape, form.shape[:1]):
            raise ValueError(f"linear: the bias has shape {bias.shape}, but there are {len(weights)} outputs")
    vectors = x if given == float32 else x.astype(float32)
    out = apply(_FORWARD, vectors, *parts, form=form, int8_activations=activations == "int8")
    out = out if bias is None else out + bias
    return out if out._array.dtype == dtype else out.astype(dtype)


def _chunks(form: Format, parts: Sequence[Array]) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Yield slices of the weights' rows that are small enough to dequantize, with those rows."""
    weights = from_parts(form, [*map(wrap_array, parts)])
    step = max(1, DEQUANTIZE_CHUNK[weights.device.partition(":")[0]] // max(1, weights.shape[1]))
    for start in range(0, len(weights), step):
        yield slice(start, start + step), weights if step >= len(weights) else weights[start : start + step]


def _matrix(kernels: Any, x: Array) -> Array:
    """Return the vectors of `x` as the rows of a contiguous matrix."""
    return kernels.elementwise.contiguous(x).reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _times_transpose(kernels: Any, x: Array, *parts: Array, form: Format, int8_activations: bool) -> Array:
    shape = (*x.shape[:-1], form.shape[0])
    if not x.size or 0 in form.shape:
        return zeros(shape, float32, device=x.device)._array
    return _product(kernels, _matrix(kernels, x), parts, form, int8_activations).reshape(shape)


def _product(kernels: Any, x: Array, parts: Sequence[Array], form: Format, int8_activations: bool) -> Array:
    """Return ``x @ weights.T``, by an integer kernel, else a float kernel, else by dequantizing in chunks."""
    rows = form.as_rows(parts, to_read=True)
    if int8_activations:
        activation_format = Format(
            SCHEMES["int8"], x.shape, (1,), form.block_size and ACTIVATION_BLOCK, False
        )
        codes = _coding.encode(x, activation_format, 1.0)
        if not _coding.scales_are_finite(codes[1], activation_format.scheme):
            raise ValueError(f"linear: for int8 activations, {describe_bad_value(wrap_array(x), 'int8')}")
        if rows and (product := kernels.linear.with_bytes(*codes, rows)) is not None:
            return product
        x = _coding.decode(activation_format, *codes)
    if rows and (product := kernels.linear.with_floats(x, rows)) is not None:
        return product
    out = wrap_array(targets.empty((len(x), form.shape[0]), float32, x.device))
    with observed_by():
        for part, chunk in _chunks(form, parts):
            out[:, part] = wrap_array(x) @ chunk.dequantize().T
    return out._array


def _times_weights(kernels: Any, g: Array, *parts: Array, form: Format) -> Array:
    vectors = wrap_array(_matrix(kernels, g))
    out = full((len(vectors), form.shape[1]), 0, float32, device=g.device)
    with observed_by():
        for part, chunk in _chunks(form, parts):
            out += vectors[:, part] @ chunk.dequantize()
    return out._array.reshape((*g.shape[:-1], form.shape[1]))


def _batching(flags: Sequence[bool], size: int, **_: Any) -> Any:
    """The batching rule: examples that share the weights are just more input vectors."""
    return None if any(flags[1:]) else (flags, {})


_FORWARD: Primitive = Primitive(
    "linear",
    _times_transpose,
    lambda g, parts, form: apply(_BACKWARD, g, *parts, form=form),
    shape=lambda x, *_, form, int8_activations: ((*x.shape[:-1], form.shape[0]), float32),
    batching=_batching,
)
_BACKWARD: Primitive = Primitive(
    "linear",
    _times_weights,
    lambda g, parts, form: apply(_FORWARD, g, *parts, form=form, int8_activations=False),
    shape=lambda g, *_, form: ((*g.shape[:-1], form.shape[1]), float32),
    batching=_batching,
)
