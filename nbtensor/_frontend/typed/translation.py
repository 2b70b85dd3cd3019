"""Translating a Python function into a `Routine`, for given argument types."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor._base.devices import is_cuda
from nbtensor._base.diagnostics import PerformanceWarning, warn
from nbtensor._frontend.source import CannotCompile
from nbtensor._frontend.typed.arrays import ArrayBuilder, ArrayView, number, tuple_like
from nbtensor._frontend.typed.frame import TypedFrame
from nbtensor._frontend.typed.library import NUMBERS, Library
from nbtensor._frontend.typed.signatures import ArgumentType, Capture, Parameters
from nbtensor._njit.analysis import written
from nbtensor._njit.builder import ProgramBuilder
from nbtensor._njit.chunking import chunked
from nbtensor._njit.launches import is_work_for_one_thread
from nbtensor._njit.maths import choose_maths
from nbtensor._njit.program import ZERO, Block, LoopProgram, ResultBuffer
from nbtensor._njit.rewriting import simplified
from nbtensor._njit.routine import Routine


class Settings(NamedTuple):
    """The options of an `njit` function. Pickles refer to this class by its module and name."""

    parallel: bool
    fastmath: bool
    floats: tuple[int, ...]
    boundscheck: bool
    stack_budget: int

    @property
    def options(self) -> dict[str, Any]:
        """The settings that still apply when another function inlines this one."""
        return {"parallel": self.parallel, "fastmath": self.fastmath, "floats": self.floats}


class Returned(NamedTuple):
    """A placeholder in the return value: the position of a result or, if `is_given`, of an array argument."""

    position: int
    is_given: bool = False


class Translation(NamedTuple):
    """A function, translated for one combination of argument types.

    The routine's first `count` results are the function's own, and the rest are the buffers that it writes.
    `result` is the function's return value, with a `Returned` in place of each array and number.
    """

    routine: Routine
    result: Any
    count: int  # type: ignore[assignment]
    captures: list[Capture]
    names: list[str]  # of the array arguments, for error messages
    only_checks: bool  # the function neither returns nor writes data, so it was given the dummy result False

    def returned(self, results: Sequence[Any], given: Sequence[Any]) -> Any:
        if type(self.result) is Returned and not self.result.is_given:
            return results[0]
        return _map_tuples(
            self.result,
            lambda x: (given if x.is_given else results)[x.position] if type(x) is Returned else x,
        )


def _map_tuples(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, tuple) and type(tree) is not Returned:
        return tuple_like(tree, [_map_tuples(x, change) for x in tree])
    return change(tree)


def translate(
    function: types.FunctionType,
    kinds: dict[str, ArgumentType],
    device: str,
    settings: Settings,
    leaders: dict[int, int],
) -> Translation:
    """Translate `function`.

    `kinds` has each parameter's type by name, and `leaders` is as for `Parameters`.
    """
    options = settings.options

    def inline(routine: types.FunctionType, values: Sequence[Any], named: dict[str, Any]) -> Any:
        return TypedFrame(routine, library, options | {"floats": ()}).call(values, named)

    with ProgramBuilder() as b:
        program, arrays = LoopProgram(b.block), ArrayBuilder(b, is_cuda(device))
        parameters = Parameters(arrays, program, leaders)
        library = Library(arrays, settings.boundscheck, parameters.captured, inline)
        frame = TypedFrame(function, library, options)
        b.location = frame.source.location(frame.source.body[0])
        try:
            given = {name: parameters.value_of(kind, name) for name, kind in kinds.items()}
        except TypeError as error:
            raise TypeError(f"njit: in the arguments of {function.__name__}, {error}") from None
        found = frame.call_with(given)
        b.location = frame.source.location(frame.source.body[-1])
        result = _map_tuples(found, lambda x: _add_result(x, arrays, parameters, program))
        if only_checks := not (program.results or written(program)):  # a trace must keep its checks
            _add_result(False, arrays, parameters, program)
    count, program.numbers = len(program.results), program.numbers + parameters.windows
    for k in written(program):
        shape = (program.sizes[k],) if k in leaders else parameters.given[k].shape
        program.results.append(ResultBuffer(program.buffers[k], shape))
    program = simplified(program)
    if is_cuda(device):
        _require_parallel(program.body)
    else:
        choose_maths(program)
    program, serial = chunked(program, is_cuda(device))
    for location, reason in serial.items():
        if is_cuda(device):
            raise CannotCompile(
                f"njit: this loop cannot run on a GPU, because {reason}; make its iterations independent, "
                f"or move the tensors to the CPU\n{location}"
            )
        warn(
            (
                f"njit: this prange loop runs on one thread, because {reason}; make its iterations "
                f"independent, or use range\n{location}"
            ),
            PerformanceWarning,
        )
    routine = Routine(program, device, settings.stack_budget)
    return Translation(routine, result, count, parameters.captures, parameters.names, only_checks)


def _add_result(x: Any, arrays: ArrayBuilder, parameters: Parameters, program: LoopProgram) -> Any:
    """Register `x` as a result of the program, and return its placeholder."""
    if x is None or isinstance(x, str):
        return x
    if isinstance(x, ArrayView) and x in parameters.given:
        return Returned(parameters.given.index(x), True)
    if not isinstance(x, (ArrayView, *NUMBERS)):
        raise CannotCompile(
            "njit: the function must return None, a number, an array or a tuple of those"
            f"\n{arrays.b.location}"
        )
    if not (isinstance(x, ArrayView) and x.is_contiguous and x.offset is ZERO):
        x = arrays.copy(x if isinstance(x, ArrayView) else number(x))
    program.results.append(ResultBuffer(x.buffer, x.shape))
    return Returned(len(program.results) - 1)


def _require_parallel(block: Block) -> None:
    for op in block.ops:
        if is_work_for_one_thread(op) and not op.detail.is_library_code:
            raise CannotCompile(
                "njit: on a GPU, a loop over the elements of arrays must be a prange loop or lie within one; "
                f"use prange, or move the tensors to the CPU\n{op.location}"
            )
        if op.detail is None or getattr(op.detail, "parallel", None) is None:
            for inner in op.blocks:
                _require_parallel(inner)
