"""Evaluating any scalar program over broadcast arrays.

Adjacent threads take adjacent vectors of the result, so every warp's accesses coalesce. Contiguous operands
need no table of strides. Inputs that are transposed relative to the result go to `transposed`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import transposed, tuning
from nbtensor._kernels.cuda.offsets import locator, table_for
from nbtensor._kernels.cuda.operands import (
    DENSE,
    Form,
    Operand,
    Reader,
    compound,
    define_direct,
    forms_and_arguments,
    in_vectors,
    layouts_of,
    loop,
    vector_width,
    vectors_for,
)
from nbtensor._kernels.layout import axes_of, coalesce, result_layout
from nbtensor._kernels.scalar.program import Program, cast, formula, in_memory, stored
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES, load
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel, kernel_family
from nbtensor._runtime.intrinsics import from_bits, like
from nbtensor._runtime.jit import Function, Pointer, Scalar, by_kind, jitable

ELEMENTS = 4  # elements for each thread, where vector loads are not possible


def evaluate(program: Program, arrays: Sequence[Operand], out: DeviceArray | None = None) -> DeviceArray:
    """Run `program` over `arrays`, into `out` or a new array that is laid out as they are.

    `out` may be one of `arrays`, but must not overlap any of them otherwise.
    """
    gpu = out.gpu if out is not None else next(x.gpu for x in arrays if isinstance(x, DeviceArray))
    forms, words = forms_and_arguments(arrays, gpu)
    if out is None:
        shape, strides, launches = _plan_for_new_result(gpu, program, forms)
        out = gpu.empty(shape, program.dtype)
        out.strides = strides
    else:
        launches = _plan(gpu, program, (*forms, (out.shape, out.strides, out.address & VECTOR_BYTES - 1)))
    for kernel, blocks, arguments in launches:
        kernel.run(gpu, blocks, *arguments, *words, out)
    return out


def compute(
    program: Program, ufunc: object, arrays: Sequence[Operand], size: int, out: DeviceArray | None = None
) -> DeviceArray:
    """The same as `evaluate`. `ufunc` and `size` matter only on the CPU, which may use NumPy's loop."""
    return evaluate(program, arrays, out)


def assign(target: DeviceArray, source: Operand) -> DeviceArray:
    """`target[...] = source`, casting and broadcasting, where the two do not overlap."""
    if source.dtype != target.dtype:
        return evaluate(cast(source.dtype, target.dtype), [source], target)
    return evaluate(Program((SIGNED.get(source.itemsize, source.dtype),)), [source], target)


def copy(x: DeviceArray, dtype: DType | None = None) -> DeviceArray:
    """A copy of `x` in C order."""
    return assign(x.gpu.empty(x.shape, dtype or x.dtype), x)


def by_parts(linear: Callable[[DeviceArray], DeviceArray], x: DeviceArray, dtype: DType) -> DeviceArray:
    """Convert `x` to the complex `dtype`, and apply a real linear function to each of its two parts."""
    x = x if x.dtype == dtype else copy(x, dtype)
    return evaluate(formula("complex(x, y)", (x.real.dtype,) * 2, dtype), [linear(x.real), linear(x.imag)])


def contiguous(x: DeviceArray, dtype: DType | None = None) -> DeviceArray:
    """`x` in C order, copied only if it must be."""
    return x if x.c_contiguous and (dtype is None or dtype == x.dtype) else copy(x, dtype)


def full(shape: Shape, value: DeviceArray) -> DeviceArray:
    return assign(value.gpu.empty(shape, value.dtype), value)


def filled(gpu: Gpu, shape: Shape, value: float, dtype: DType) -> DeviceArray:
    return assign(gpu.empty(shape, dtype), np.array(value, dtype))


def concatenate(arrays: Sequence[DeviceArray], axis: int, dtype: DType) -> DeviceArray:
    shape = list(arrays[0].shape)
    shape[axis] = sum(a.shape[axis] for a in arrays)
    out, start = arrays[0].gpu.empty(tuple(shape), dtype), 0
    for part in arrays:
        assign(out[(slice(None),) * axis + (slice(start, start := start + part.shape[axis]),)], part)
    return out


# Each launch is a kernel, its number of blocks, and its leading arguments.
_Launches: TypeAlias = list[tuple[CudaKernel, int, tuple[Any, ...]]]


@tuning.planner
def _plan_for_new_result(
    gpu: Gpu, program: Program, forms: tuple[Form, ...]
) -> tuple[Shape, Shape, _Launches]:
    shape, order = result_layout(layouts_of(forms))
    strides, axes = shapes.dense_strides(shape, program.dtype.itemsize), order or range(len(shape))
    shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    return shape, strides, _plan(gpu, program, (*forms, (shape, strides, 0)))


@tuning.planner
def _plan(gpu: Gpu, program: Program, forms: tuple[Form, ...]) -> _Launches:
    """The launches that evaluate `program` on operands with these `forms`. The last is the result's."""
    size, kinds = math.prod(forms[-1][0]), (*program.inputs, program.dtype)
    if not size:
        return []
    axes = coalesce(sorted(axes_of(forms[-1][0], layouts_of(forms)), key=lambda axis: -abs(axis.strides[-1])))
    width, done = 1, 0
    launches: _Launches = []
    if axes and size >= tuning.small_size:
        if tiled := transposed.plan(gpu, program, forms, axes):
            return [tiled]
        if axes[-1].strides[-1]:
            width = vector_width(kinds, forms, axes[-1], axes[:-1])
    if width > 1 and size >= width and (len(axes) == 1 or axes[-1].size % width == 0):
        reader = Reader.of(program.inputs, forms, axes[-1], width, vectors_for(width))
        table = table_for(gpu, [*axes[:-1], in_vectors(axes[-1], width)], len(forms)) if axes[1:] else 0
        blocks = tuning.ceil_div(size // width, THREADS * reader.vectors)
        launches.append((_by_vectors(program, reader, len(axes) == 1), blocks, (size // width, table)))
        done = size - size % width
    if done < size:
        constants = sum(1 << k for k, form in enumerate(forms) if form[2] is None)
        arguments = done, size, table_for(gpu, axes, len(forms)), constants
        launches.append((_elementwise(program), tuning.ceil_div(size - done, THREADS * ELEMENTS), arguments))
    return launches


def _compute_and_store(program: Program, reader: Reader, offset: str) -> list[str]:
    """Source for the second half of a kernel, which computes and stores once the registers are loaded."""
    kind, width = program.dtype, reader.width
    elements = [*reader.values(), *program.statements(), f"results[e] = {stored(kind, program.result)}"]
    vector = [*loop("e", width, *elements), f"store(out + {offset}, results, 0, {width})"]
    return [
        f"results = registers(np.{in_memory(kind)}, {width})",
        *loop("u", reader.vectors, *compound(f"if first + u * {THREADS} < stop", *vector)),
    ]


@kernel_family
def _by_vectors(program: Program, reader: Reader, flat: bool) -> Function:
    """The kernel with vector loads and stores. If `flat`, it has one axis and needs no table of strides."""
    count, operands = reader.vectors, len(program.inputs) + 1

    def offset(k: int) -> str:
        if not flat:
            return f"at[u * {operands} + {k}]"
        step = reader.bytes(k) if k < operands - 1 else reader.width * program.dtype.itemsize
        return f"min(first + u * {THREADS}, stop - 1) * {step}"

    located = [
        f"at = registers(np.int64, {count * operands})",
        f"locate(table, first, {THREADS}, stop - 1, at)",
    ]
    body = [
        f"first = block_index() * {THREADS * count} + thread_index()",
        *reader.declarations(),
        *([] if flat else located),
        *loop("u", count, *reader.loads(offset)),
        *_compute_and_store(program, reader, offset(operands - 1)),
    ]
    return define_direct(f"run(stop, table, {reader.parameters}, out)", body, locate=locator(operands, count))


@kernel_family
def _elementwise(program: Program) -> Function:
    """The fallback kernel for any layout. A set bit of `constants` marks an input that is passed by value."""
    operands = len(program.inputs) + 1
    reader = Reader(program.inputs, (DENSE,) * len(program.inputs), 1, ELEMENTS)
    body = [
        f"first = start + block_index() * {THREADS * ELEMENTS} + thread_index()",
        f"at = registers(np.int64, {ELEMENTS * operands})",
        *reader.declarations(),
        f"locate(table, first, {THREADS}, stop - 1, at)",
        *(f"fetch(r{k}, a{k}, constants & {1 << k}, advance(at, {k}))" for k in range(operands - 1)),
        *_compute_and_store(program, reader, f"at[u * {operands} + {operands - 1}]"),
    ]
    signature = f"run(start, stop, table, constants, {reader.parameters}, out)"
    return define_direct(signature, body, locate=locator(operands, ELEMENTS), fetch=_fetcher(operands))


@functools.cache
def _fetcher(operands: int) -> Function:
    """The function that fills a thread's registers from `word`, which is an address or a constant's bits."""

    @jitable
    def fetch(to: Pointer, word: int, constant: int, offsets: Pointer) -> None:
        for u in range(ELEMENTS):
            to[u] = _from_word(to[u], word)
            if not constant:
                load(to, u, word + offsets[u * operands], 1)

    return fetch


@jitable
def _real(model: Scalar, word: int) -> Scalar:
    return from_bits(model, word)


@jitable
def _never_constant(model: Scalar, word: int) -> Scalar:
    return like(model, 0)


_from_word = by_kind(fiu=_real, c=_never_constant)
