"""Running a `Recipe` over each row.

A team holds a contiguous row in its registers through all the stages, so the row is read once. A longer row
is read again at each stage, mostly from cache. Every other layout falls back to a launch for each stage.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, tuning
from nbtensor._kernels.cuda.operands import MOST_LANES, Form, Reader, bits_of, forms_and_arguments, layouts_of
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.cuda.row_kernel import RowLayout, kernel_for
from nbtensor._kernels.layout import axes_of, coalesce
from nbtensor._kernels.scalar.recipe import Recipe, in_passes
from nbtensor._runtime.cuda.gpu import MAX_THREADS
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel

HELD_BYTES = 128  # the most bytes of input that a thread keeps in registers; more would spill
HELD = (8, 32)  # the fewest and most elements for each thread; more amortize the team's reduction
FEWEST_LONG_ROWS = 64  # fewer long rows, at one block each, would leave the GPU idle
LONGEST_LONE_ROW = 1 << 16  # but up to this length, that costs less than a launch for each stage
LONGEST_ROW = 1 << 30  # since offsets within a row have 32 bits


def run(
    recipe: Recipe,
    arrays: Sequence[Any],
    axes: Shape,
    out: DeviceArray | None = None,
    parameters: Sequence[float] = (),
    kept: Sequence[DeviceArray] = (),
) -> list[DeviceArray]:
    """Run `recipe` over `axes`, and return the results of the stages that it keeps.

    `arrays` are constants, and arrays that broadcast to the first. `out` receives the elementwise result, and
    may be one of them. `parameters` are those of the first stages' folds. If `kept` is given, its contiguous
    arrays receive the kept results.
    """
    gpu, given = arrays[0].gpu, [*parameters, *[0.0] * (len(recipe.stages) - len(parameters))]
    forms, words = forms_and_arguments([*arrays, arrays[0] if out is None else out], gpu)
    kinds = (*(x.dtype for x in arrays), arrays[0].dtype if out is None else out.dtype)
    if plan := _plan(recipe, kinds, forms, axes):
        kernel, blocks, threads, sizes = plan
        shape = shapes.after_reduction(arrays[0].shape, axes)
        kept = list(kept) or [gpu.empty(shape, recipe.stages[k - len(arrays)].dtype) for k in recipe.kept]
        kernel.run(gpu, blocks, *sizes, *map(bits_of, given), *words, *kept, threads=threads)
        return kept
    result = in_passes(reduce, elementwise.evaluate, recipe, arrays, axes, out, given)
    return [elementwise.assign(*pair) for pair in zip(kept, result, strict=True)] if kept else result


@tuning.planner
def _plan(
    recipe: Recipe, kinds: tuple[DType, ...], forms: tuple[Form, ...], reduced: Shape
) -> tuple[CudaKernel, int, int, tuple[int, ...]] | None:
    """Plan the single kernel, or return None unless each operand's rows are contiguous or broadcast.

    Which thread takes which element depends on sizes alone. Addresses decide only how it is loaded.
    """
    shape = forms[0][0]
    axes = coalesce(axes_of(shape, layouts_of(forms), reduced))
    if 0 in shape or [axis.reduced for axis in axes] not in ([True], [False, True]):
        return None
    dense = tuple(0 if form[2] is None else kind.itemsize for kind, form in zip(kinds, forms, strict=True))
    rows, length = math.prod(shape) // axes[-1].size, axes[-1].size
    repeated = tuple(rows > 1 and not pitch for pitch in axes[0].strides)
    pitches = tuple(0 if same else length * size for same, size in zip(repeated, dense, strict=True))
    if axes[-1].strides != dense or (rows > 1 and axes[0].strides != pitches):
        return None
    if length > (LONGEST_ROW if rows >= FEWEST_LONG_ROWS else LONGEST_LONE_ROW):
        return None
    room = min(
        HELD[1], 1 << (HELD_BYTES // sum(size and max(4, size) for size in dense[:-1])).bit_length() - 1
    )
    held = length <= room * MAX_THREADS
    share = max(HELD[0], min(room, 1 << tuning.ceil_log2(length // 16)) if held else room // 2)
    bits = tuning.ceil_log2(min(tuning.ceil_div(length, share), MAX_THREADS))
    width = min(MOST_LANES, VECTOR_BYTES // max(dense)) if rows * length >= tuning.small_size else 1
    # Peeling needs a thread for each element at the ends of a row. It also makes the order of a sum depend on
    # the row's number, which would show in float64, and 8-byte elements gain too little to justify that.
    if length % width and (1 << bits < 2 * width or max(dense) >= 8):
        width = 1
    peeled, arrays = length % width > 0, [k for k, size in enumerate(dense) if size]
    layout = RowLayout(
        max(THREADS, 1 << bits),
        held,
        peeled,
        tuple(k for k in arrays if repeated[k]),
        tuple(k for k in arrays if (forms[k][2] or 0) % (width * dense[k]) or (peeled and repeated[k])),
    )
    kernel = kernel_for(recipe, Reader.of(kinds[:-1], forms, None, width, share // width), layout)
    return kernel, tuning.ceil_div(rows, layout.threads >> bits), layout.threads, (rows, length, bits)
