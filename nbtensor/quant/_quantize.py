"""`quantize`, `dequantize`, `fake_quantize` and `error`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, float32, float64
from nbtensor._base.shapes import Axes
from nbtensor._core import targets
from nbtensor._core.apply import apply, apply_several, check, common_device, raiser
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.scalar.fold import summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.data_types import finfo
from nbtensor._ops.norm import vector_norm
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding, _compensation
from nbtensor.quant._bad_values import describe_bad_value
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, from_parts, require_quantized, wrap_array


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
    """Quantize `x` to the codes of `scheme`, with one scale for each group of values.

    Values are read as float32, and those outside a group's range saturate. No gradient flows through this
    function, so use `fake_quantize` for training.

    Parameters
    ----------
    scheme
        "int8", "int6", "int5", "int4", "fp8_e4m3", "fp8_e5m2", "nf4", "mxfp4", "q8_0", "q6_0", "q5_0" or
        "q4_0".
    axis
        The axes along which values share a scale. The default gives one scale per row (per-channel), and None
        gives one for the whole tensor (per-tensor).
    block_size
        Split that single axis into blocks of this many values, each with its own scale. The last block may be
        shorter. The default is 64 for "nf4". "mxfp4" and "q4_0" to "q8_0" always have blocks of 32 along the
        last axis.
    symmetric
        If True, zero is represented exactly. If False, the codes of "int4" to "int8" span each group from its
        minimum to its maximum, using a float `offset` in place of an integer zero point.
    clip
        The fraction of each group's range that the codes cover. "mse" chooses for each group the fraction,
        from 1 down to 0.3, that gives the least squared error.
    scale, offset
        Fixed scales and offsets, such as another quantized tensor's, to use instead of measuring `x`.
    calibration
        Sample inputs of shape (..., inputs), for a layer whose weight is `x`, of shape (outputs, inputs).
        This enables GPTQ: codes compensate for each other's errors, so that ``calibration @ x.T`` changes
        little. Scales are searched for too, unless `scale` or a `clip` below 1 is given. Groups must lie
        along rows.

    Raises
    ------
    ValueError
        If a value is NaN or infinite as a float32. The message gives its position.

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
    ratio = None if clip == "mse" else float(clip)
    if calibration is None:
        return from_parts(form, apply_several(_ENCODE, x, *scales, form=form, ratio=ratio))
    gram = _gram_of(calibration, x, form)
    return from_parts(form, apply_several(_ENCODE_GPTQ, x, gram, *scales, form=form, clip=clip))


def _encode(_: Any, x: Array, *scales: Array, form: Format, ratio: float | None) -> Sequence[Array]:
    if scales:
        parts = [targets.empty(*form.parts()["codes"], x.device), *map(targets.duplicate, scales)]
        finite = _coding.is_finite(x)
        _coding.encode_with_scales(x, form, *parts)
    else:
        parts = _coding.encode(x, form, ratio)
        finite = _coding.scales_are_finite(parts[1], form.scheme)
    if not finite:
        raise ValueError(f"quantize: {describe_bad_value(wrap_array(x), form.scheme.name)}")
    return parts


_ENCODE = Primitive("quantize", _encode, results=..., shape=lambda *_, form, ratio: [*form.parts().values()])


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


def _encode_gptq(_: Any, x: Array, gram: Array, *scales: Array, form: Format, clip: Any) -> Sequence[Array]:
    return _compensation.encode(x, _compensation.factorize(gram), form, clip, *scales)


_ENCODE_GPTQ = Primitive(
    "quantize", _encode_gptq, results=..., shape=lambda *_, form, clip: [*form.parts().values()]
)


def _given_scales(form: Format, x: Tensor, clip: object, scale: Any, offset: Any) -> list[Tensor]:
    if form.scheme.fixed_blocks:
        raise ValueError(
            f"quantize: {form.scheme} computes its own scale for each block, and takes no scale="
        )
    if scale is None or clip != 1 or (form.shifted and offset is None):
        raise ValueError(
            "quantize: fixed scales need scale= and no clip=, with an offset= if symmetric=False"
        )
    scales = []
    named = {"scale": scale, "offset": offset} if form.shifted else {"scale": scale}
    for name, value in named.items():
        given = as_tensor(value, "quantize", x.device).detach().astype(float32, copy=False)
        common_device([x, given], "quantize")
        if not shapes.broadcasts_to(given.shape, form.scale_shape):
            raise ValueError(
                f"quantize: a {name} of shape {given.shape} does not fit the groups, which need "
                f"{form.scale_shape}; pass the axis and block_size that it was made with"
            )
        usable = isfinite(given) & (given > 0) if name == "scale" else isfinite(given)
        message = "quantize: scales must be positive and finite, and offsets must be finite"
        check(~usable, raiser(ValueError, message))
        scales.append(broadcast_to(given, form.scale_shape))
    return scales


def dequantize(quantized: QuantizedTensor, /) -> Tensor:
    """Return the float32 values that `quantized` represents.

    Examples
    --------
    >>> nbt.quant.dequantize(nbt.quant.quantize([-7.0, 1.2, 3.0], "int4"))
    Tensor([-7.,  1.,  3.], dtype=float32)
    """
    return require_quantized(quantized, "the argument", "dequantize").dequantize()


def _round_trip(
    kernels: Any, x: Array, *given: Array, arguments: tuple[Any, ...], clip: Any, names: list[str]
) -> Array:
    tensor, *rest = map(wrap_array, (x, *given))
    scales: dict[str, Any] = dict(zip(names, rest, strict=True))
    with observed_by():
        values = quantize(tensor, *arguments, clip=clip, **scales).dequantize()._array
    if dtypes.is_half(x.dtype):  # a scale that was rounded up can overflow half precision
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
    """Quantize and then dequantize `x`, keeping its float dtype, as in quantization-aware training.

    The gradient is the straight-through estimator: it passes unchanged, even for clipped values. No gradient
    flows to `scale`. The parameters are those of `quantize`.

    Examples
    --------
    >>> x = nbt.Tensor([-7.0, 1.2, 3.0], requires_grad=True)
    >>> nbt.quant.fake_quantize(x, "int4").sum().gradient(x)
    [Tensor([1., 1., 1.])]
    """
    x = as_tensor(x, "fake_quantize")
    given = {name: value for name, value in (("scale", scale), ("offset", offset)) if value is not None}
    # The scales are copied, since a gradient checkpoint may rerun this op after they have changed.
    scales = [Tensor(as_tensor(value, "fake_quantize", x.device)) for value in given.values()]
    arguments = scheme, axis, block_size, symmetric
    return apply(_FAKE_QUANTIZE, x, *scales, arguments=arguments, clip=clip, names=[*given])


class Error(NamedTuple):
    """The result of `error`."""

    largest: float  # the maximum absolute error
    rms: float  # the root mean square error
    relative: float  # the norm of the errors, divided by the norm of the values


def error(x: TensorLike, quantized: QuantizedTensor, /) -> Error:
    """Return the maximum, root mean square and relative errors of `quantized` against the original `x`.

    Returns
    -------
    Error
        A named tuple of floats: `largest`, `rms`, and `relative`, which is the norm of the errors divided by
        the norm of `x`.

    Examples
    --------
    >>> x = nbt.asarray([7.0, 0.5, 0.0, -7.0])
    >>> nbt.quant.error(x, nbt.quant.quantize(x, "int4"))
    Error(largest=0.5, rms=0.25, relative=0.050443327230531826)
    """
    x = as_tensor(x, "error", require_quantized(quantized, "the second argument", "error").device).detach()
    if x.shape != quantized.shape:
        raise ValueError(
            f"error: the values have shape {x.shape}, but their quantization has {quantized.shape}"
        )
    errors = quantized.dequantize().astype(dtypes.promoted(x.dtype, float32), copy=False)
    errors -= x
    distance, size = _norm(errors), _norm(x)
    relative = math.inf if distance else 0.0
    if size:
        relative = distance / size
    return Error(vector_norm(errors, ord=math.inf).item(), distance / math.sqrt(max(1, x.size)), relative)


def _norm(x: Tensor) -> float:
    """Return the L2 norm, accumulated in float64 since the dtype of `x` might overflow."""
    if not x.size:
        return 0.0
    fold = summing(formula("x * x", (x.dtype,), float64, float64), "math.sqrt(x)", float64)
    return targets.on_host(kernels_for(x.device).reduce.reduce(fold, [x._array], tuple(range(x.ndim)))).item()
