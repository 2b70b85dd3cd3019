"""Encoding values as codes and decoding them, on any device.

Groups that are contiguous in memory go to the device's fused kernels. Other layouts fall back on reductions
and elementwise passes.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array, DType, float32, float64, int32, uint8
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.recording import Recorder, is_clear
from nbtensor._kernels.scalar.fold import Fold, extreme_of, out_of_range, summing
from nbtensor._kernels.scalar.program import Program, ScalarStep, formula
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.recorders import recorder
from nbtensor.quant import _packing
from nbtensor.quant._format import Format

# Up to this many scales, NumPy checks them in less time than a kernel takes to launch.
FEW_SCALES = 1 << 13
# The clipping ratios that `clip="mse"` tries, from 1 down to 0.3.
CLIP_RATIOS = tuple(0.95**k for k in range(24))


def encode(x: Array, form: Format, clip: float | None) -> list[Array]:
    """Return the codes, scales and any offsets of `x`. A `clip` of None tries each of `CLIP_RATIOS`."""
    kernels = kernels_for(x.device)
    parts = [targets.empty(*part, x.device) for part in form.parts().values()]
    if not x.size:
        # Fill in scales of 1 and offsets of 0. A uint8 scale is an exponent with a bias of 127.
        for part, value in zip(parts[1:], (127 if form.scheme.scale == uint8 else 1, 0), strict=False):
            kernels.elementwise.assign(part, np.array(value, part.dtype))
        return parts
    rows = form.as_rows(parts, to_read=False) if clip and x.flags.c_contiguous else None
    if rows and kernels.quantize.encode_rows(x.reshape((len(rows.codes), rows.length)), rows, clip):
        return parts
    steps = targets.empty(form.scale_shape, float32, x.device)
    for axes, (values, *outputs) in form.views([x], [steps, *parts[2:]]):
        extremes = _extremes(kernels, values, axes, form)
        ratio = np.array(clip, float32) if clip else _best_ratios(kernels, values, axes, extremes, form)
        for program, out in zip(_programs(form), outputs, strict=True):
            kernels.elementwise.evaluate(program, [*extremes, ratio], out)
    kernels.elementwise.evaluate(form.scheme.to_scale, [steps], parts[1])
    encode_with_scales(x, form, parts[0], steps, *parts[2:])
    return parts


def encode_with_scales(x: Array, form: Format, codes: Array, *scales: Array) -> None:
    """Fill `codes` from `x`, given the float32 step sizes and any offsets."""
    scheme, evaluate = form.scheme, kernels_for(x.device).elementwise.evaluate
    program = formula(scheme.encoded(form.shifted), (x.dtype, *[float32] * len(scales)), scheme.code, float32)
    if not x.size:
        return
    unpacked = _packing.empty_unpacked(codes, scheme) if scheme.packed else codes
    within = unpacked[..., : form.shape[-1]] if scheme.packed else codes
    for _, (values, out, *given) in form.views([x, within], scales):
        evaluate(program, [values, *given], out)
    if scheme.packed:
        _packing.pack(unpacked, form.shape[-1], codes, scheme)


def decode(form: Format, codes: Array, *scales: Array) -> Array:
    """Return the float32 values that the codes represent."""
    scheme, kernels = form.scheme, kernels_for(codes.device)
    out = targets.empty(form.shape, float32, codes.device)
    rows = form.as_rows([codes, *scales], to_read=True)
    if not out.size or (rows and kernels.quantize.decode_rows(rows, out.reshape((-1, rows.length)))):
        return out
    if scheme.packed:
        codes = _packing.unpack(codes, form.shape[-1], scheme)
    if scheme.scale != float32:
        scales = (kernels.elementwise.evaluate(scheme.from_scale, scales),)
    program = formula(scheme.decoded(form.shifted), (scheme.code, *[float32] * len(scales)), float32)
    for _, (target, *operands) in form.views([out, codes], scales):
        kernels.elementwise.evaluate(program, operands, target)
    return out


def scales_are_finite(scale: Array, scheme: Scheme) -> bool:
    if type(scale) is np.ndarray and scale.dtype.kind == "f" and scale.size <= FEW_SCALES and not recorder():
        return bool(np.isfinite(scale).all())
    return is_finite(scale, scheme.from_scale)


def is_finite(x: Array, values: Program | None = None) -> bool:
    """Return whether all of `x`, mapped through `values` if that is given, is finite as a float32."""
    fold = out_of_range((values or Program((x.dtype,))).then("x", float32, float32))
    if not x.size:
        return True
    reductions = kernels_for(x.device).reduce
    if is_cuda(x.device) and not isinstance(getattr(x, "gpu", None), Recorder):
        return not reductions.greatest(fold.terms, x)
    return is_clear(reductions.reduce(fold, [x], tuple(range(x.ndim))))


def _programs(form: Format) -> list[Program]:
    """Return the programs that compute a group's step size, and its offset if it has one."""
    step = form.scheme.step_program(form.shifted)
    return [step, form.scheme.offset_program] if form.shifted else [step]


def _extremes(kernels: Any, x: Array, axes: Shape, form: Format) -> list[Array]:
    """Return each group's minimum and maximum, or if symmetric, its value of largest magnitude twice."""
    values = formula("x" if form.shifted else "abs(x)", (x.dtype,), float32, float32)
    if form.shifted:
        return [kernels.reduce.reduce(extreme_of(values, largest), [x], axes) for largest in (False, True)]
    if not form.scheme.signed_peak:
        return [kernels.reduce.reduce(extreme_of(values, True), [x], axes)] * 2
    first = kernels.reduce.reduce(Fold(values.then("to_bits(x)", int32), "argmax"), [x], axes)
    indices = [
        targets.arange(size, x.device).reshape((size, *[1] * (x.ndim - k - 1)))
        for k, size in enumerate(x.shape)
    ]
    return [kernels.elementwise.copy(kernels.index.gather(x, 0, [*indices[:-1], first]), float32)] * 2


def _best_ratios(kernels: Any, x: Array, axes: Shape, extremes: list[Array], form: Format) -> Array:
    """Return for each group the first of `CLIP_RATIOS` that gives the least squared error."""
    evaluate, scheme = kernels.elementwise.evaluate, form.scheme
    best, least = (
        kernels.elementwise.full(extremes[0].shape, targets.placed(np.array(v), x.device))
        for v in (1.0, np.inf)
    )
    for ratio in CLIP_RATIOS:
        step, *offset = (
            evaluate(program, [*extremes, np.array(ratio, float32)]) for program in _programs(form)
        )
        scale = evaluate(scheme.from_scale, [evaluate(scheme.to_scale, [step])])
        errors = kernels.reduce.reduce(
            _squared_error(form.scheme, x.dtype, form.shifted), [x, step, scale, *(offset or [step])], axes
        )
        evaluate(
            formula("select(x < y, z, w)", (float64,) * 4, float64),
            [errors, least, np.array(ratio), best],
            best,
        )
        evaluate(formula("select(x < y, x, y)", (float64,) * 2, float64), [errors, least], least)
    return kernels.elementwise.copy(best, float32)


@functools.cache
def _squared_error(scheme: Scheme, source: DType, shifted: bool) -> Fold:
    """Return a fold of the squared error, over the values, step sizes, stored scales and offsets."""
    steps = (
        ScalarStep(scheme.encoded(shifted), (0, 1, 3), (float32,) * 3, scheme.code),
        ScalarStep(scheme.decoded(shifted), (4, 2, 3), (scheme.code, float32, float32), float32),
        ScalarStep("(x - y) * (x - y)", (0, 5), (float64, float64), float64),
    )
    return summing(Program((source, *[float32] * 3), steps), "x", float64)
