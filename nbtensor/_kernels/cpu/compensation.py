"""The kernels of GPTQ, which compensates each weight's rounding error in later weights.

Rows of weights are independent, so each lane of a vector takes one. Every matrix here is therefore
transposed: it has a row for each input, or for each group of inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._kernels.cpu import matmul, tuning
from nbtensor._kernels.scalar.program import formula, scalar_function
from nbtensor._kernels.scalar.quantize import SMALLEST_NORMAL
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import fma, select
from nbtensor._runtime.jit import ConstPointer, Function, Pointer
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import load_lanes, splat, store_lanes

# Inputs whose errors propagate within one kernel call. Errors from earlier bands arrive by a matrix product.
BAND = 64
REGISTERS = 2  # registers of rows at a time; more hide latency, and take longer to compile


def best_scales(
    values: Array, energy: Array, clips: Array, scheme: Scheme, shifted: bool, block: int
) -> list[Array]:
    """Return each group's scale, and its offset if `shifted`, as float32 that can be stored exactly.

    This is a grid search over `clips`, which are fractions of the group's range. It takes the first that
    minimizes the squared errors weighted by `energy`.
    """
    (length, rows), width = values.shape, _width()
    out = buffer_pool.empty((2, -(-length // block), rows), float32)
    tasks = tuning.task_count(values.size * len(clips), -(-rows // width))
    arrays = values, energy, clips, *out, Scratch(float32, block * width)
    _search(scheme, shifted).run(tasks, *arrays, len(clips), length, rows, block, tasks)
    return list(out[: 1 + shifted])


def codes_of(
    values: Array, scales: Sequence[Array], order: Array, feedback: Array, scheme: Scheme, block: int
) -> Array:
    """Return a one-byte code for each value, rounding the inputs in the given `order`.

    Before input `order[j]` is rounded, it gains `feedback[j, k]` times the error of `order[k]`. Only the
    strict lower triangle of `feedback` is read. `scales` are as `best_scales` returns them.
    """
    (length, rows), width = values.shape, _width()
    codes, errors = buffer_pool.empty(values.shape, scheme.code), buffer_pool.empty(values.shape, float32)
    tasks = tuning.task_count(8 * BAND * rows, -(-rows // width))
    scratch = Scratch(float32, BAND * width)
    kernel = _round(scheme, len(scales) == 2)
    for start in range(0, length, BAND):
        band = slice(start, start + BAND)
        carried = matmul.matmul(feedback[band, :start], errors[:start], float32)
        given = values, scales[0], scales[-1], order[band], feedback[band, band], carried
        kernel.run(tasks, *given, codes, errors[band], scratch, len(carried), length, rows, block, tasks)
    return codes


def _width() -> int:
    return REGISTERS * tuning.register_bytes() // float32.itemsize


def _coder(scheme: Scheme, shifted: bool) -> tuple[Function, Function]:
    """Return the functions that encode a value and decode a code, given the scale and the offset."""
    return (
        scalar_function(formula(scheme.encoded(shifted), (float32,) * 3, scheme.code)),
        scalar_function(formula(scheme.decoded(shifted), (scheme.code, float32, float32), float32)),
    )


@functools.cache
def _search(scheme: Scheme, shifted: bool) -> Kernel:
    """Return the kernel of `best_scales`. It copies a group to the cache once, and tries every clip on it."""
    width = _width()
    signed = scheme.signed_peak
    code_of, value_of = _coder(scheme, shifted)
    step_of, offset_of, stored, restored = map(
        scalar_function,
        (scheme.step_program(shifted), scheme.offset_program, scheme.to_scale, scheme.from_scale),
    )

    def search(
        task: int, values: ConstPointer, energy: ConstPointer, clips: ConstPointer, scales: Pointer,
        offsets: Pointer, cached: Pointer, choices: int, length: int, rows: int, block: int, tasks: int,
    ) -> None:  # fmt: skip
        panels, zero = (rows + width - 1) // width, splat(np.float32(0), width)
        for group in range((length + block - 1) // block):
            first, size = group * block, min(block, length - group * block)
            for panel in range(panels * task // tasks, panels * (task + 1) // tasks):
                row, count = panel * width, min(width, rows - panel * width)
                low, high, extreme = zero + np.float32(math.inf), zero - np.float32(math.inf), zero
                for j in range(size):
                    x = load_lanes(values, (first + j) * rows + row, count, width)
                    store_lanes(cached, j * width, width, x)
                    low, high, extreme = min(low, x), max(high, x), select(abs(x) > abs(extreme), x, extreme)
                if not shifted:
                    low = high = extreme if signed else abs(extreme)
                # Errors are measured relative to the largest magnitude, which keeps their squares in range.
                unit = np.float32(1) / max(abs(extreme), np.float32(SMALLEST_NORMAL))
                least, best_scale, best_offset = zero, zero, zero
                for choice in range(choices):
                    scale, total = restored(stored(step_of(low, high, clips[choice]))), zero
                    offset = offset_of(low, high, clips[choice]) if shifted else zero
                    for j in range(size):
                        x = load_lanes(cached, j * width, width, width)
                        residual = (x - value_of(code_of(x, scale, offset), scale, offset)) * unit
                        total = fma(residual * energy[first + j], residual, total)
                    better = (total < least) | (choice == 0)
                    least = select(better, total, least)
                    best_scale = select(better, scale, best_scale)
                    best_offset = select(better, offset, best_offset)
                store_lanes(scales, group * rows + row, count, best_scale)
                store_lanes(offsets, group * rows + row, count, best_offset)

    return Kernel(search, (scheme, shifted), native.DIRECT)


@functools.cache
def _round(scheme: Scheme, shifted: bool) -> Kernel:
    """Return the kernel that rounds one band of inputs in order, with the band's errors in the cache."""
    width, (code_of, value_of) = _width(), _coder(scheme, shifted)

    def band(
        task: int, values: ConstPointer, scales: ConstPointer, offsets: ConstPointer, order: ConstPointer,
        feedback: ConstPointer, carried: ConstPointer, codes: Pointer, errors: Pointer, cached: Pointer,
        size: int, length: int, rows: int, block: int, tasks: int,
    ) -> None:  # fmt: skip
        panels = (rows + width - 1) // width
        for panel in range(panels * task // tasks, panels * (task + 1) // tasks):
            row, count = panel * width, min(width, rows - panel * width)
            for j in range(size):
                place, group = order[j] * rows + row, order[j] // block * rows + row
                x = load_lanes(values, place, count, width)
                change = load_lanes(carried, j * rows + row, count, width)
                scale = load_lanes(scales, group, count, width)
                offset = load_lanes(offsets, group, count, width)
                for k in range(j):
                    change = fma(
                        load_lanes(cached, k * width, width, width), feedback[j * length + k], change
                    )
                # Sums can overflow near the limit of float32. Such a value is rounded without compensation.
                code = code_of(select(abs(change) < np.float32(math.inf), x + change, x), scale, offset)
                error = x - value_of(code, scale, offset)
                store_lanes(codes, place, count, code)
                store_lanes(cached, j * width, width, error)
                store_lanes(errors, j * rows + row, count, error)

    return Kernel(band, (scheme, shifted), native.DIRECT)
