"""Running any scalar program over broadcast arrays, and the copies, casts and fills built on that."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, DType, float32, is_half
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.tile_loops import c_order_shape, launcher
from nbtensor._kernels.layout import result_layout
from nbtensor._kernels.scalar.program import Program, cast
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.jit import Function
from nbtensor._runtime.launcher import launch
from nbtensor._runtime.recorders import preparation, recorder, recorders

_result_layout = tuning.planner(result_layout)


def evaluate(program: Program, arrays: Sequence[Array], out: Array | None = None) -> Array:
    """Run `program` over `arrays`, into `out` or a new array with their memory order.

    `out` may be one of `arrays`, but must not overlap any of them otherwise.
    """
    if recorders and (recording := recorder()):
        return recording.evaluate(program, arrays, out)
    if out is None:
        if type(shape := c_order_shape()(*arrays)) is tuple:
            out = buffer_pool.empty(shape, program.dtype)
        else:
            shape, order = _result_layout(tuple([(a.shape, a.strides) for a in arrays]))
            out = buffer_pool.empty(shape, program.dtype)
            out = out if order is None else out.transpose(order)
    if out.size:
        launch(launcher(program), None, *arrays, out)
    return out


@preparation
def prepare(program: Program) -> None:
    """Compile `program` now, so that a layout which needs it later causes no wait."""
    launcher(program)


def compute(
    program: Program, ufunc: Function | None, arrays: Sequence[Array], size: int, out: Array | None = None
) -> Array:
    """Run `program`, or the equivalent `ufunc` if there is one and `size` is small.

    A `size` of -1 selects the ufunc, however large the arrays are.
    """
    if recorders and (recording := recorder()):
        if ufunc is None or size >= 0:
            return evaluate(program, arrays, out)
        return ufunc(*arrays) if out is None else recording.assign(out, ufunc(*arrays))
    if ufunc is None or size >= tuning.small_size:
        return evaluate(program, arrays, out)
    if size < 0:  # the arrays may be large
        result = np.asarray(buffer_pool.reclaiming(quiet().run, ufunc, *arrays))
    elif out is not None and type(ufunc) is np.ufunc and len(program.steps) == 1:
        # A program of one step ends in no cast, so the ufunc gives the dtype of `out`.
        return quiet().run(ufunc, *arrays, out=out)
    else:
        result = np.asarray(quiet().run(ufunc, *arrays))
    return result if out is None else assign(out, result)


def assign(target: Array, source: Array) -> Array:
    """Do `target[...] = source`, with casting and broadcasting. The two must not overlap."""
    if recorders and (recording := recorder()):
        return recording.assign(target, source)
    size = target.size
    if size and size >= tuning.small_size:
        program, factor = _conversion(source.dtype, target.dtype)
        is_contiguous = target.flags.c_contiguous and source.flags.c_contiguous and source.size in (1, size)
        if not is_contiguous or size >= tuning.small_size * factor:
            return evaluate(program, [source], target)
    if source.dtype is target.dtype:
        target[...] = source
    else:
        quiet().run(np.copyto, target, source, "unsafe")
    return target


@tuning.planner
def _conversion(source: DType, target: DType) -> tuple[Program, int]:
    """Return the program for a cast, and NumPy's cutoff factor for it on contiguous arrays."""
    if source == target:
        return Program((source,)), tuning.numpy_cutoff_factor(source)
    if is_half(source) or is_half(target):  # NumPy converts these slowly
        return cast(source, target), 1
    return cast(source, target), min(tuning.numpy_cutoff_factor(source), tuning.numpy_cutoff_factor(target))


def copy(x: Array, dtype: DType | None = None) -> Array:
    """Return a copy of `x` in C order."""
    if x.size < tuning.small_size and not recorders:
        return x.copy() if dtype is None else quiet().run(x.astype, dtype, "C")
    return assign(buffer_pool.empty(x.shape, dtype or x.dtype), x)


def contiguous(x: Array, dtype: DType | None = None) -> Array:
    """Return `x` in C order, copied only if necessary."""
    if not tuning.left_to_numpy(x.size):
        _prepare_copy(x.dtype)
    return x if x.flags.c_contiguous and (dtype is None or dtype == x.dtype) else copy(x, dtype)


def widened(x: Array) -> Array:
    """Return `x`, converted to float32 if it is of half precision."""
    return copy(x, float32) if is_half(x.dtype) else x


def full(shape: Shape, value: Array) -> Array:
    """Return an array filled with the 0-d array `value`, in its dtype."""
    return assign(buffer_pool.empty(shape, value.dtype), value)


def full_of(shape: Shape, number: float, dtype: DType) -> Array:
    """Return an array filled with a Python number, which must fit in `dtype`."""
    out = buffer_pool.empty(shape, dtype)
    if recorders or out.size >= tuning.small_size:
        return assign(out, np.array(number, dtype))
    out.fill(number)
    return out


def padded(x: Array, shape: Shape) -> Array:
    """Return a new array of `shape` that has `x` at its start, and zeros elsewhere."""
    out = full(shape, np.zeros((), x.dtype))
    assign(out[tuple(map(slice, x.shape))], x)
    return out


def concatenate(arrays: Sequence[Array], axis: int, dtype: DType) -> Array:
    shape = list(arrays[0].shape)
    shape[axis] = sum(a.shape[axis] for a in arrays)
    out, start = buffer_pool.empty(tuple(shape), dtype), 0
    if out.size < tuning.small_size * len(arrays) and not recorder():
        return np.concatenate([a.astype(dtype, copy=False) for a in arrays], axis, out=out)
    for part in arrays:
        stop = start + part.shape[axis]
        assign(out[(slice(None),) * axis + (slice(start, stop),)], part)
        start = stop
    return out


@preparation
def _prepare_copy(dtype: DType) -> None:
    evaluate(Program((dtype,)), [np.zeros(1, dtype)])
