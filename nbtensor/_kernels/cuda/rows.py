"""Running a `Recipe` over each row.

A team holds a contiguous row in its registers through all the stages, so it crosses memory once. A longer
row is read again at each stage, mostly from cache. Every other layout takes a launch for each stage.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, team, tuning
from nbtensor._kernels.cuda.operands import (
    Form,
    Reader,
    bits_of,
    block,
    gathered,
    generated,
    layouts_of,
    loop,
    widest,
)
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.layout import axes_of, coalesce
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, in_memory, stored
from nbtensor._kernels.scalar.recipe import Recipe, in_passes
from nbtensor._runtime.cuda.gpu import MAX_THREADS
from nbtensor._runtime.cuda.kernel import THREADS, Kernel, kernel_family
from nbtensor._runtime.jit import Function, jitable

HELD_BYTES = 128  # of the inputs, in a thread's registers
HELD = (8, 32)  # and the least and most elements, which share the cost of joining
FEWEST_LONG_ROWS = 64  # fewer than this, at one block each, would leave the card idle


def run(
    recipe: Recipe,
    arrays: Sequence[Any],
    axes: Shape,
    out: DeviceArray | None = None,
    parameters: Sequence[float] = (),
    kept: Sequence[DeviceArray] = (),
) -> list[DeviceArray]:
    """Over `axes` of constants, and of arrays that broadcast to the first. `out` may be one of them.

    `parameters` are those of the first stages' folds. `kept` are contiguous arrays for the results to go to.
    """
    gpu, given = arrays[0].gpu, [*parameters, *[0.0] * (len(recipe.stages) - len(parameters))]
    forms, words = gathered([*arrays, arrays[0] if out is None else out], gpu)
    kinds = (*(x.dtype for x in arrays), arrays[0].dtype if out is None else out.dtype)
    if plan := _plan(recipe, kinds, forms, axes):
        kernel, blocks, threads, sizes = plan
        shape = shapes.collapsed(arrays[0].shape, axes)
        kept = list(kept) or [gpu.empty(shape, recipe.stages[k - len(arrays)].dtype) for k in recipe.kept]
        kernel.run(gpu, blocks, *sizes, *map(bits_of, given), *words, *kept, threads=threads)
        return kept
    found = in_passes(reduce, elementwise.evaluate, recipe, arrays, axes, out, given)
    return [elementwise.assign(*pair) for pair in zip(kept, found, strict=True)] if kept else found


@tuning.planner
def _plan(
    recipe: Recipe, kinds: tuple[DType, ...], forms: tuple[Form, ...], reduced: Shape
) -> tuple[Kernel, int, int, tuple[int, ...]] | None:
    """None unless each row is contiguous, and follows the one before or repeats it."""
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
    room = min(
        HELD[1], 1 << (HELD_BYTES // sum(size and max(4, size) for size in dense[:-1])).bit_length() - 1
    )
    held = length <= room * MAX_THREADS
    share = max(HELD[0], min(room, 1 << tuning.bits_for(length // 16)) if held else room // 2)
    if not held and rows < FEWEST_LONG_ROWS:
        return None
    width = widest(kinds, forms, axes[-1], axes[:-1]) if rows * length >= tuning.small_size else 1
    width = 1 if length % width else width
    bits = tuning.bits_for(min(tuning.parts(length, share), MAX_THREADS))
    threads, reader = max(THREADS, 1 << bits), Reader.of(kinds[:-1], forms, None, width, share // width)
    kernel = _rows(
        recipe, reader, held, threads, tuple(k for k, size in enumerate(dense) if size and repeated[k])
    )
    return kernel, tuning.parts(rows, threads >> bits), threads, (rows, length // width, bits)


@kernel_family
def _rows(recipe: Recipe, reader: Reader, held: bool, threads: int, repeated: tuple[int, ...]) -> Function:
    inputs, width = len(reader.kinds), reader.width
    names: dict[str, Any] = {}

    def called(program: Program, *sources: str) -> str:
        """As a function of its own, since each program gives its variables other types."""
        parameters = ", ".join(f"v{k}" for k in range(len(sources)))
        function = generated(f"stage({parameters})", [*program.statements(), f"return {program.result}"])
        names[name := f"stage{len(names)}"] = jitable(function)
        return f"{name}({', '.join(sources)})"

    def computed(program: Program, operands: Sequence[int]) -> str:
        return called(program, *(reader.value(k) if k < inputs else f"s{k}" for k in operands))

    def over_vectors(*lines: str) -> list[str]:
        return loop("u", reader.vectors, "j = first + (u << bits)", *lines)

    def offset(k: int) -> str:
        return f"({0 if k in repeated else 'start'} + min(j, length - 1)) * {reader.bytes(k)}"

    loads = over_vectors(*reader.loads(offset))

    def over_row(*lines: str) -> list[str]:
        if held:
            return over_vectors(*lines)
        advanced = f"first += {reader.vectors} << bits"
        return ["first = rank", *block("while first < length", *loads, *over_vectors(*lines), advanced)]

    body = [
        "rank = first = thread_index() & (1 << bits) - 1",
        f"row = block_index() * ({threads} >> bits) + (thread_index() >> bits)",
        "start, tag = min(row, rows - 1) * length, np.int64(0)",
        *reader.declarations(),
        *(loads if held else []),
    ]
    for k, (work, operands) in enumerate(recipe.stages, inputs):
        if isinstance(work, Fold):
            totals = team.totals_for(work.combine, work.terms.dtype)
            assert work.finish is not None and not totals.tagged
            names |= {f"START{k}": totals.start, f"merge{k}": totals.merge, f"join{k}": totals.join}
            term = f"np.{totals.dtype}({computed(work.terms, operands)})"
            given = f"np.{work.finish.inputs[0]}(total{k})", f"from_bits(0.0, parameter{k})"
            part = f"part{k} = merge{k}(part{k}, tag, {term}, tag)[0]"
            merged = f"total{k} = merge{k}(total{k}, tag, select(j < length, part{k}, START{k}), tag)[0]"
            body += [
                f"total{k}, scratch{k} = START{k}, shared(np.{totals.dtype}, {threads})",
                *over_row(f"part{k} = START{k}", *loop("e", width, part), merged),
                f"total{k} = join{k}(total{k}, tag, tag, bits, scratch{k}, scratch{k})[0]",
                f"s{k} = {called(work.finish, *given)}",
            ]
        else:
            body.append(f"s{k} = {computed(work, operands)}")
        if k in recipe.kept:
            kind = recipe.stages[k - inputs].dtype
            place = f"pointer(kept{k}, np.{in_memory(kind)})[row]"
            body += block("if (rank == 0) & (row < rows)", f"{place} = {stored(kind, f's{k}')}")
    if recipe.last is not None:
        last, operands = recipe.last
        assert isinstance(last, Program)
        element = f"results[e] = {stored(last.dtype, computed(last, operands))}"
        body += [
            f"results = registers(np.{in_memory(last.dtype)}, {width})",
            *over_row(
                *block(
                    "if (j < length) & (row < rows)",
                    *loop("e", width, element),
                    f"store(out + (start + j) * {width * last.dtype.itemsize}, results, 0, {width})",
                )
            ),
        ]
    parameters = [f"parameter{k}" for k in range(inputs, inputs + len(recipe.stages))]
    arguments = ", ".join([*parameters, reader.parameters, "out", *(f"kept{k}" for k in recipe.kept)])
    return generated(f"run(rows, length, bits, {arguments})", body, **names)
