"""Recording the CPU's kernels, and NumPy's loops, as commands of the executor.

A kernel may write only to arrays from `buffer_pool`. Any other array must be passed as a `ConstPointer`, and
is copied into the program. Addresses are recognized by their values, so a kernel must get whole addresses,
and not the difference of two.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import partial
from threading import Lock, get_ident
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array, DType, float64, int64
from nbtensor._base.scopes import Scope, calls
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import loop_launches, nest
from nbtensor._kernels.cpu.loop_launches import LoopOperand
from nbtensor._kernels.cpu.placeholder import Placeholder
from nbtensor._kernels.layout import result_layout
from nbtensor._kernels.recording import Recorder
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.nest import Computed, Launch, Load, Memory, Nest, NestValue, Output, Place
from nbtensor._kernels.scalar.program import Program, cast
from nbtensor._runtime import kernel
from nbtensor._runtime.executor import ZERO_SLOT
from nbtensor._runtime.recorders import recorders

MAX_WORDS = 128  # the most arguments and table entries of a recorded launch, which are built on the stack
OWN_WORDS_SLOT = -1

# The command's words are the kernel's address, a count, and a slot and an offset for each of the kernel's
# arguments. Tables that hold addresses follow those arguments, and are reached through `OWN_WORDS_SLOT`.
_LAUNCH = f"""\
own = on_stack(np.int64, {MAX_WORDS})
for k in range(words[1]):
    slot = words[2 + 2 * k]
    own[k] = select(slot == {OWN_WORDS_SLOT}, address_of(own), slots[max(slot, 0)]) + words[3 + 2 * k]
call(words[0], address_of(own), task, thread)"""


class HostRecorder(Recorder):
    """The CPU's recorder. While it is active, this thread's kernels call its methods instead of running."""

    device, first_address = CPU, 0x5EC0 << 48

    def __init__(self) -> None:
        self._lock = Lock()

    def _active(self) -> Scope:
        thread = get_ident()
        return Scope(
            calls(partial(recorders.__setitem__, thread, self)), calls(partial(recorders.pop, thread))
        )

    def _array(self, address: int, shape: Shape, dtype: DType) -> Placeholder:
        return Placeholder(self, None, address, shape, dtype)

    def _copy(self, x: Any) -> Any:
        return x.copy()

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self.array_over(Memory(math.prod(shape) * dtype.itemsize, CPU, False), shape, dtype)

    def constant(self, array: Array) -> Any:
        """Return a placeholder for a copy of `array`, with the values that it has now."""
        return self.array_over(
            Memory(array.nbytes, CPU, False, np.array(array, order="C")), array.shape, array.dtype
        )

    def address(self, x: Any) -> int:
        return x.address if type(x) is Placeholder and x.gpu is self else self.refuse()

    def _read(self, x: Any) -> Any:
        return x if type(x) is Placeholder else self.constant(np.asarray(x))

    # Hand-written kernels

    def launch(self, launch: kernel.BoundKernel, tasks: int, threads: int) -> None:
        """Record a kernel's launch, with each address among its arguments as a memory and an offset."""
        words = struct.unpack(f"{len(launch.words) // 8}q", launch.words)
        pairs = [*map(self.split_address, words), (Memory(threads * launch.scratch_bytes, CPU), 0)]
        for k, argument in enumerate(launch.arguments):
            if type(argument) is float:
                pairs[k] = ZERO_SLOT, words[k]
            elif type(argument) is np.ndarray and argument.size:
                if k not in launch.read_only or not argument.flags.c_contiguous:
                    self.refuse()
                if argument.dtype == int64 and argument.max() > self.first_address // 2:
                    pairs[k] = OWN_WORDS_SLOT, 8 * len(pairs)
                    pairs += map(self.split_address, argument.ravel().tolist())
                else:
                    pairs[k] = self.locate(self.constant(argument))
        if len(pairs) > MAX_WORDS:
            self.refuse()
        if tasks:
            words = launch.function, len(pairs), *(word for pair in pairs for word in pair)
            self.steps.append(Launch(_LAUNCH, list(words), tasks, threads=threads))

    # Elementwise ops and reductions become generated kernels, which compile faster

    def evaluate(self, program: Program, arrays: Sequence[Array], out: Any = None) -> Any:
        if out is None:
            shape, order = result_layout(tuple((x.shape, x.strides) for x in arrays))
            out = self.empty(shape, program.dtype).transpose(order or range(len(shape)))
        if shapes.may_overlap_itself(out):
            self.refuse()
        self._generate(program, arrays, out, out, None)
        return out

    def reduce(self, fold: Fold, arrays: Sequence[Array], axes: Shape, parameter: float) -> Any:
        if fold.finish is None:
            self.refuse()
        shape = shapes.after_reduction(arrays[0].shape, axes)
        totals = self.empty(shape, fold.terms.dtype)
        self._generate(
            fold.terms, arrays, totals, arrays[0], fold.combine if shape != arrays[0].shape else None
        )
        return self.evaluate(
            fold.finish, [totals, np.array(parameter, float64)], self.empty(shape, fold.finish.dtype)
        )

    def assign(self, target: Any, source: Any) -> Any:
        return self.evaluate(cast(source.dtype, target.dtype), [source], target)

    def _generate(
        self, program: Program, arrays: Sequence[Any], out: Any, lead: Any, combine: str | None
    ) -> None:
        """Record a generated kernel, whose loops go over the shape of `lead` in its memory order."""
        if not lead.size:
            return
        order = sorted(
            (k for k in range(lead.ndim) if lead.shape[k] > 1), key=lambda k: -abs(lead.strides[k])
        )

        def place(x: Any, dtype: DType) -> Place:
            if x.itemsize != dtype.itemsize:
                self.refuse()
            memory, offset = self.locate(x)
            strides = shapes.broadcast_strides(x.shape, x.strides, lead.ndim)
            steps = [(axis, strides[k] // x.itemsize) for axis, k in enumerate(order) if strides[k]]
            return Place(memory, offset // x.itemsize, tuple(steps))

        values: list[NestValue] = []
        for x, dtype in zip(arrays, program.inputs, strict=True):
            loaded = place(self._read(x), dtype)
            values.append(Load(dtype, loaded.axes, loaded))
        for step in program.steps:
            operands = tuple(values[k] for k in step.registers)
            values.append(
                Computed(step.dtype, frozenset().union(*(x.axes for x in operands)), step, operands)
            )
        sizes = {axis: lead.shape[k] for axis, k in enumerate(order)}
        self.steps += nest.launches(
            Nest(sizes, list(sizes), [Output(values[-1], place(out, program.dtype), combine)])
        )

    # NumPy's loops

    def ufunc(
        self, ufunc: np.ufunc, inputs: Sequence[Any], out: Sequence[Any] = (), calls_blas: bool = False
    ) -> Any:
        """Record a call of a ufunc's C loop. One with core dimensions needs `out`.

        Integer powers are refused, since they may raise.
        """
        given = [getattr(x, "dtype", type(x)) for x in (*inputs, *out)]
        kinds = ufunc.resolve_dtypes((*given, *[None] * (ufunc.nargs - len(given))))
        if any(dtype.kind not in ("fc" if ufunc is np.power else "fcbiu") for dtype in kinds):
            self.refuse()
        inputs = [
            x.astype(dtype, copy=False) if type(x) is Placeholder else self.constant(np.asarray(x, dtype))
            for x, dtype in zip(inputs, kinds, strict=False)
        ]
        if not (out or ufunc.signature):
            shape = shapes.broadcast(ufunc.__name__, *(x.shape for x in inputs))
            out = [self.empty(shape, dtype) for dtype in kinds[ufunc.nin :]]
        if [x.dtype for x in out] != list(kinds[ufunc.nin :]) or not all(x.size for x in (*inputs, *out)):
            self.refuse()

        def launch(*arrays: Any) -> Launch | None:
            operands = [LoopOperand(*self.locate(x), x.shape, x.strides, x.dtype) for x in arrays]
            if ufunc is np.matmul:
                return loop_launches.product(operands)
            return loop_launches.of_ufunc(ufunc, operands, calls_blas)

        # If the axes do not merge, the broadcast inputs are materialized for a second try.
        if (step := launch(*inputs, *out)) is None:
            ranks = [len(names) for names in loop_launches.core_axes(ufunc)]
            stack = out[0].shape[: out[0].ndim - ranks[ufunc.nin]]
            inputs = [
                x.broadcast(stack + x.shape[x.ndim - n :]).copy() for x, n in zip(inputs, ranks, strict=False)
            ]
        self.steps.append(step or launch(*inputs, *out) or self.refuse())
        return out[0] if len(out) == 1 else tuple(out)
