"""From values to codes and back, on any device.

Groups that are runs in memory go to the target's fused kernels. All else takes reductions and elementwise
passes.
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
from nbtensor._kernels.scalar.program import Program, Step, formula
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.recorders import recorder
from nbtensor.quant import _packing
from nbtensor.quant._format import Format

FEW_SCALES = 1 << 13  # that NumPy checks before a kernel would start
FACTORS = tuple(0.95**k for k in range(24))  # of clipping, that the search tries: from 1 down to 0.3


def encode(x: Array, form: Format, clip: float | None) -> list[Array]:
    """The parts of `form` for the float array `x`. With no `clip`, each group's best is searched for."""
    kernels, parts = kernels_for(x.device), [targets.empty(*part, x.device) for part in form.parts().values()]
    if not x.size:
        for part, value in zip(parts[1:], (127 if form.scheme.scale == uint8 else 1, 0), strict=False):
            kernels.elementwise.assign(part, np.array(value, part.dtype))
        return parts
    rows = form.as_rows(parts, to_read=False) if clip and x.flags.c_contiguous else None
    if rows and kernels.quantize.encode_rows(x.reshape((len(rows.codes), rows.length)), rows, clip):
        return parts
    steps = targets.empty(form.scale_shape, float32, x.device)
    for axes, (values, *found) in form.views([x], [steps, *parts[2:]]):
        ends = _ends(kernels, values, axes, form)
        factor = np.array(clip, float32) if clip else _best_factors(kernels, values, axes, ends, form)
        for program, out in zip(_programs(form), found, strict=True):
            kernels.elementwise.evaluate(program, [*ends, factor], out)
    kernels.elementwise.evaluate(form.scheme.to_scale, [steps], parts[1])
    encode_by(x, form, parts[0], steps, *parts[2:])
    return parts


def encode_by(x: Array, form: Format, codes: Array, *scales: Array) -> None:
    """Fill `codes`, given the float32 steps and any offsets."""
    scheme, evaluate = form.scheme, kernels_for(x.device).elementwise.evaluate
    program = formula(scheme.encoded(form.shifted), (x.dtype, *[float32] * len(scales)), scheme.code, float32)
    if not x.size:
        return
    loose = _packing.loose_like(codes, scheme) if scheme.packed else codes
    within = loose[..., : form.shape[-1]] if scheme.packed else codes
    for _, (values, out, *given) in form.views([x, within], scales):
        evaluate(program, [values, *given], out)
    if scheme.packed:
        _packing.pack(loose, form.shape[-1], codes, scheme)


def decode(form: Format, codes: Array, *scales: Array) -> Array:
    """The float32 values."""
    scheme, kernels, out = (
        form.scheme,
        kernels_for(codes.device),
        targets.empty(form.shape, float32, codes.device),
    )
    rows = form.as_rows([codes, *scales], to_read=True)
    if not out.size or (rows and kernels.quantize.decode_rows(rows, out.reshape((-1, rows.length)))):
        return out
    if scheme.packed:
        codes = _packing.unpacked(codes, form.shape[-1], scheme)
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
    """Whether all of `x`, or of what `values` makes of it, is finite as a float32."""
    fold = out_of_range((values or Program((x.dtype,))).then("x", float32, float32))
    if not x.size:
        return True
    reductions = kernels_for(x.device).reduce
    if is_cuda(x.device) and not isinstance(getattr(x, "gpu", None), Recorder):
        return not reductions.greatest(fold.terms, x)
    return is_clear(reductions.reduce(fold, [x], tuple(range(x.ndim))))


def _programs(form: Format) -> list[Program]:
    """For the steps, and any offsets."""
    return [form.scheme.step_program(form.shifted), *[form.scheme.offset_program] * form.shifted]


def _ends(kernels: Any, x: Array, axes: Shape, form: Format) -> list[Array]:
    """What those programs take: the least and greatest values of each group, or its peak twice."""
    values = formula("x" if form.shifted else "abs(x)", (x.dtype,), float32, float32)
    if form.shifted:
        return [kernels.reduce.reduce(extreme_of(values, largest), [x], axes) for largest in (False, True)]
    if not form.scheme.signed_peak:
        return [kernels.reduce.reduce(extreme_of(values, True), [x], axes)] * 2
    first = kernels.reduce.reduce(Fold(values.then("to_bits(x)", int32), "argmax"), [x], axes)
    lines = [
        targets.arange(size, x.device).reshape((size, *[1] * (x.ndim - k - 1)))
        for k, size in enumerate(x.shape)
    ]
    return [kernels.elementwise.copy(kernels.index.gather(x, 0, [*lines[:-1], first]), float32)] * 2


def _best_factors(kernels: Any, x: Array, axes: Shape, ends: list[Array], form: Format) -> Array:
    """For each group, the first of `FACTORS` with the least squared error."""
    evaluate, scheme = kernels.elementwise.evaluate, form.scheme
    best, least = (
        kernels.elementwise.full(ends[0].shape, targets.placed(np.array(v), x.device)) for v in (1.0, np.inf)
    )
    for factor in FACTORS:
        step, *offset = (evaluate(program, [*ends, np.array(factor, float32)]) for program in _programs(form))
        scale = evaluate(scheme.from_scale, [evaluate(scheme.to_scale, [step])])
        errors = kernels.reduce.reduce(
            _squared_error(form.scheme, x.dtype, form.shifted), [x, step, scale, *(offset or [step])], axes
        )
        evaluate(
            formula("select(x < y, z, w)", (float64,) * 4, float64),
            [errors, least, np.array(factor), best],
            best,
        )
        evaluate(formula("select(x < y, x, y)", (float64,) * 2, float64), [errors, least], least)
    return kernels.elementwise.copy(best, float32)


@functools.cache
def _squared_error(scheme: Scheme, source: DType, shifted: bool) -> Fold:
    """Of the values, steps, scales as they are stored, and offsets."""
    steps = (
        Step(scheme.encoded(shifted), (0, 1, 3), (float32,) * 3, scheme.code),
        Step(scheme.decoded(shifted), (4, 2, 3), (scheme.code, float32, float32), float32),
        Step("(x - y) * (x - y)", (0, 5), (float64, float64), float64),
    )
    return summing(Program((source, *[float32] * 3), steps), "x", float64)
