"""`quantize`, its inverse, and the round trip."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, float32, float64
from nbtensor._base.shapes import Axes
from nbtensor._core import targets
from nbtensor._core.apply import apply, apply_several, check, common_device, refusal
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.scalar.fold import summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.data_types import finfo
from nbtensor._ops.norm import vector_norm
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding, _compensation
from nbtensor.quant._complaint import complaint
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, checked, made


def quantize(
    x: TensorLike,
    scheme: str,
    axis: Axes = -1,
    block_size: int | None = None,
    symmetric: bool = True,
    *,
    clip: float | Literal["mse"] = 1.0,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    calibration: TensorLike | None = None,
) -> QuantizedTensor:
    """Round `x` to the codes of `scheme`, with one scale for each group of values.

    Values are taken as float32. Those beyond a group's range get its last code. No gradient flows back.

    Parameters
    ----------
    scheme
        "int8", "int6", "int5", "int4", "fp8_e4m3", "fp8_e5m2", "nf4", "mxfp4", "q8_0", "q6_0", "q5_0" or
        "q4_0".
    axis
        The axes along which values share a scale. The default gives each row one, and None the whole tensor.
    block_size
        Cut that one axis into blocks of this many values, each with its own scale. The last may be short.
        It is 64 by default for "nf4", and always 32, along the last axis, for the last five schemes.
    symmetric
        If true, zero is exact. If not, the codes of "int4" to "int8" run from a group's least value to its
        greatest, which needs an offset.
    clip
        The share of each group's range that the codes cover. "mse" takes the share, from 1 down to 0.3, that
        leaves the group with the least squared error.
    scale, offset
        Use these, such as the attributes of another quantized tensor, rather than measure `x`.
    calibration
        Sample inputs, of shape (..., inputs), of a layer whose weights are `x`, of shape (outputs, inputs).
        Codes then make up for each other's errors, so that ``calibration @ x.T`` changes little (GPTQ).
        Scales are searched for too, unless they or a `clip` below 1 are given. Groups must lie along rows.

    Raises
    ------
    ValueError
        If a value is NaN or infinite as a float32. The message says which.

    Examples
    --------
    >>> q = nbt.quant.quantize([[0.5, -1.0, 0.25, 0.0]], "int8")
    >>> q.codes
    Tensor([[  64, -127,   32,    0]], dtype=int8)
    >>> nbt.quant.quantize([465.0], "fp8_e4m3", scale=1.0).dequantize()
    Tensor([448.], dtype=float32)
    """
    x = as_tensor(x, "quantize").detach()
    form = Format.of(scheme, x.shape, axis, block_size, not symmetric or offset is not None, "quantize")
    if not (clip == "mse" or (isinstance(clip, (float, numbers.Real)) and 0 < float(clip) <= 1)):
        raise ValueError(f"quantize: clip must be above 0 and at most 1, or 'mse', not {clip!r}")
    dtypes.require_real(x.dtype, "quantize")
    x = x if dtypes.is_float(x.dtype) else x.astype(float32)
    scales = [] if scale is None and offset is None else _given_scales(form, x, clip, scale, offset)
    share = None if clip == "mse" else float(clip)
    if calibration is None:
        return made(form, apply_several(_ENCODE, x, *scales, form=form, share=share))
    gram = _gram_of(calibration, x, form)
    return made(form, apply_several(_COMPENSATE, x, gram, *scales, form=form, clip=clip))


def _encoded(_: Any, x: Array, *scales: Array, form: Format, share: float | None) -> Sequence[Array]:
    if scales:
        parts = [targets.empty(*form.parts()["codes"], x.device), *map(targets.duplicate, scales)]
        finite = _coding.is_finite(x)
        _coding.encode_by(x, form, *parts)
    else:
        parts = _coding.encode(x, form, share)
        finite = _coding.scales_are_finite(parts[1], form.scheme)
    if not finite:
        raise ValueError(f"quantize: {complaint(wrap(x, sys.intern(x.device)), form.scheme.name)}")
    return parts


_ENCODE = Primitive("quantize", _encoded, results=..., shape=lambda *_, form, share: [*form.parts().values()])


def _gram_of(calibration: TensorLike, x: Tensor, form: Format) -> Tensor:
    samples = as_tensor(calibration, "quantize", x.device).detach()
    common_device([x, samples], "quantize")
    dtypes.require_real(samples.dtype, "quantize")
    _compensation.require_rows(form)
    count = math.prod(samples.shape[:-1])
    if samples.shape[-1:] != x.shape[1:] or not count:
        raise ValueError(
            f"quantize: weights of shape {x.shape} need calibration inputs of shape (..., {x.shape[1]}), "
            f"and at least one, not {samples.shape}"
        )
    wide = samples.astype(float64, copy=False).reshape(count, x.shape[1])
    return wide.T @ wide


def _compensated(_: Any, x: Array, gram: Array, *scales: Array, form: Format, clip: Any) -> Sequence[Array]:
    return _compensation.encode(x, _compensation.factored(gram), form, clip, *scales)


_COMPENSATE = Primitive(
    "quantize", _compensated, results=..., shape=lambda *_, form, clip: [*form.parts().values()]
)


def _given_scales(form: Format, x: Tensor, clip: object, scale: Any, offset: Any) -> list[Tensor]:
    if form.scheme.fixed_blocks:
        raise ValueError(f"quantize: {form.scheme} measures each block, and takes no scale")
    if scale is None or clip != 1 or (form.shifted and offset is None):
        raise ValueError(
            "quantize: give a scale, with an offset if and only if it is asymmetric, and no clip"
        )
    scales = []
    for name, value in (("scale", scale), ("offset", offset))[: 1 + form.shifted]:
        given = as_tensor(value, "quantize", x.device).detach().astype(float32, copy=False)
        common_device([x, given], "quantize")
        if not shapes.broadcasts_to(given.shape, form.scale_shape):
            raise ValueError(
                f"quantize: a {name} of shape {given.shape} does not fit the groups, which need "
                f"{form.scale_shape}; pass the axis and block_size that it was made with"
            )
        usable = isfinite(given) & (given > 0) if name == "scale" else isfinite(given)
        check(~usable, refusal(ValueError, "quantize: scales must be positive, and they and offsets finite"))
        scales.append(broadcast_to(given, form.scale_shape))
    return scales


def dequantize(quantized: QuantizedTensor, /) -> Tensor:
    """Return the values that `quantized` stands for, as float32.

    Examples
    --------
    >>> nbt.quant.dequantize(nbt.quant.quantize([-7.0, 1.2, 3.0], "int4"))
    Tensor([-7.,  1.,  3.], dtype=float32)
    """
    return checked(quantized, "the argument", "dequantize").dequantize()


def _round_trip(
    kernels: Any, x: Array, *given: Array, arguments: tuple[Any, ...], clip: Any, names: list[str]
) -> Array:
    tensor, *rest = (wrap(array, sys.intern(array.device)) for array in (x, *given))
    scales: dict[str, Any] = dict(zip(names, rest, strict=True))
    with observed_by():
        values = quantize(tensor, *arguments, clip=clip, **scales).dequantize()._array
    if dtypes.is_half(x.dtype):  # a scale that was rounded up may pass the largest half
        largest = finfo(x.dtype).max
        return kernels.elementwise.evaluate(
            formula(f"clamped(x, {-largest}, {largest})", (float32,), x.dtype), [values]
        )
    return kernels.elementwise.contiguous(values, x.dtype if dtypes.is_float(x.dtype) else float32)


_FAKE_QUANTIZE = Primitive(
    "fake_quantize",
    _round_trip,
    lambda g: g,
    shape=lambda x, *_, **__: (x.shape, x.dtype if dtypes.is_float(x.dtype) else float32),
)


def fake_quantize(
    x: TensorLike,
    scheme: str,
    axis: Axes = -1,
    block_size: int | None = None,
    symmetric: bool = True,
    *,
    clip: float | Literal["mse"] = 1.0,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
) -> Tensor:
    """Return `x` after `quantize` and `dequantize`, in its own float type.

    The gradient passes straight through, as if nothing had been rounded or clipped. None flows to `scale`.

    Examples
    --------
    >>> x = nbt.Tensor([-7.0, 1.2, 3.0], requires_grad=True)
    >>> nbt.quant.fake_quantize(x, "int4").sum().gradient(x)
    [Tensor([1., 1., 1.])]
    """
    x = as_tensor(x, "fake_quantize")
    given = {name: value for name, value in (("scale", scale), ("offset", offset)) if value is not None}
    # They are copied, since a checkpoint may run this again after they have changed.
    scales = [Tensor(as_tensor(value, "fake_quantize", x.device)) for value in given.values()]
    arguments = scheme, axis, block_size, symmetric
    return apply(_FAKE_QUANTIZE, x, *scales, arguments=arguments, clip=clip, names=[*given])


class Error(NamedTuple):
    """The result of `error`."""

    largest: float  # size of a difference
    rms: float  # their root mean square
    relative: float  # their norm, over that of the values


def error(x: TensorLike, quantized: QuantizedTensor, /) -> Error:
    """Return how far `quantized` is from the values `x`: at most, in the root mean square, and relatively.

    Examples
    --------
    >>> x = nbt.asarray([7.0, 0.5, 0.0, -7.0])
    >>> nbt.quant.error(x, nbt.quant.quantize(x, "int4"))
    Error(largest=0.5, rms=0.25, relative=0.050443327230531826)
    """
    x = as_tensor(x, "error", checked(quantized, "the second argument", "error").device).detach()
    if x.shape != quantized.shape:
        raise ValueError(
            f"error: the values have shape {x.shape}, but their quantization has {quantized.shape}"
        )
    gaps = quantized.dequantize().astype(dtypes.promoted(x.dtype, float32), copy=False)
    gaps -= x
    distance, size = _norm(gaps), _norm(x)
    relative = distance / size if size else math.inf if distance else 0.0
    return Error(vector_norm(gaps, ord=math.inf).item(), distance / math.sqrt(max(1, x.size)), relative)


def _norm(x: Tensor) -> float:
    """In float64, which a norm in the dtype of `x` might overflow."""
    fold, every = (
        summing(formula("x * x", (x.dtype,), float64, float64), "math.sqrt(x)", float64),
        tuple(range(x.ndim)),
    )
    return (
        targets.on_host(kernels_for(x.device).reduce.reduce(fold, [x._array], every)).item()
        if x.size
        else 0.0
    )
