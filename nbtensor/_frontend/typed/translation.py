"""A Python function, for arguments of certain kinds, as a routine."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbtensor._base.devices import is_cuda
from nbtensor._base.diagnostics import PerformanceWarning, warn
from nbtensor._frontend.source import CannotCompile
from nbtensor._frontend.typed.arrays import Array, Arrays, number, rebuilt
from nbtensor._frontend.typed.frame import TypedFrame
from nbtensor._frontend.typed.library import NUMBERS, Library
from nbtensor._frontend.typed.signatures import Capture, Kind, Parameters
from nbtensor._njit.analysis import written
from nbtensor._njit.builder import Builder
from nbtensor._njit.launches import is_work_for_one_thread
from nbtensor._njit.maths import choose_maths
from nbtensor._njit.program import ZERO, Block, Program, Result
from nbtensor._njit.reductions import in_pieces
from nbtensor._njit.rewriting import simplified
from nbtensor._njit.routine import Routine


class Settings(NamedTuple):
    parallel: bool
    fastmath: bool
    floats: tuple[int, ...]
    boundscheck: bool
    stack_budget: int

    @property
    def options(self) -> dict[str, Any]:
        """Those that hold for the function where another calls it."""
        return {"parallel": self.parallel, "fastmath": self.fastmath, "floats": self.floats}


class Returned(NamedTuple):
    """In place of a result: its number, or the position of the array that is itself returned."""

    position: int
    is_given: bool = False


class Translation(NamedTuple):
    """The routine's results are the function's own `count`, and then the buffers that it writes."""

    routine: Routine
    result: Any
    count: int  # type: ignore[assignment]
    captures: list[Capture]
    names: list[str]  # of the arrays
    only_checks: bool  # so its one result is False, and ours

    def returned(self, results: Sequence[Any], given: Sequence[Any]) -> Any:
        if type(self.result) is Returned and not self.result.is_given:
            return results[0]
        return _each(
            self.result,
            lambda x: (given if x.is_given else results)[x.position] if type(x) is Returned else x,
        )


def _each(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, tuple) and type(tree) is not Returned:
        return rebuilt(tree, [_each(x, change) for x in tree])
    return change(tree)


def translated(
    function: types.FunctionType,
    kinds: dict[str, Kind],
    device: str,
    settings: Settings,
    leaders: dict[int, int],
) -> Translation:
    """`kinds` are those of all its parameters, by name. `leaders` is as for `Parameters`."""
    options = settings.options

    def inlined(routine: types.FunctionType, values: Sequence[Any], named: dict[str, Any]) -> Any:
        return TypedFrame(routine, library, options | {"floats": ()}).call(values, named)

    with Builder() as b:
        program, arrays = Program(b.block), Arrays(b, is_cuda(device))
        parameters = Parameters(arrays, program, leaders)
        library = Library(arrays, settings.boundscheck, parameters.captured, inlined)
        frame = TypedFrame(function, library, options)
        b.place = frame.source.place(frame.source.body[0])
        try:
            given = {name: parameters.value_of(kind, name) for name, kind in kinds.items()}
        except TypeError as error:
            raise TypeError(f"njit: in the arguments of {function.__name__}, {error}") from None
        found = frame.call_with(given)
        b.place = frame.source.place(frame.source.body[-1])
        result = _each(found, lambda x: _result(x, arrays, parameters, program))
        if only_checks := not (program.results or written(program)):  # which a trace has to keep
            _result(False, arrays, parameters, program)
    count, program.numbers = len(program.results), program.numbers + parameters.windows
    for k in written(program):
        shape = (program.sizes[k],) if k in leaders else parameters.given[k].shape
        program.results.append(Result(program.buffers[k], shape))
    program = simplified(program)
    if is_cuda(device):
        _require_parallel(program.body)
    else:
        choose_maths(program)
    program, serial = in_pieces(program, is_cuda(device))
    for place, reason in serial.items():
        if is_cuda(device):
            raise CannotCompile(f"njit: this loop cannot run on a GPU, because {reason}\n{place}")
        warn(f"njit: this loop runs on one thread, because {reason}\n{place}", PerformanceWarning)
    routine = Routine(program, device, settings.stack_budget)
    return Translation(routine, result, count, parameters.captures, parameters.names, only_checks)


def _result(x: Any, arrays: Arrays, parameters: Parameters, program: Program) -> Any:
    if x is None or isinstance(x, str):
        return x
    if x in (given := parameters.given) if isinstance(x, Array) else False:
        return Returned(given.index(x), True)
    if not isinstance(x, (Array, *NUMBERS)):
        raise CannotCompile(f"njit: a result must be a number, an array or a tuple of them\n{arrays.b.place}")
    if not (isinstance(x, Array) and x.is_dense and x.offset is ZERO):
        x = arrays.copy(x if isinstance(x, Array) else number(x))
    program.results.append(Result(x.buffer, x.shape))
    return Returned(len(program.results) - 1)


def _require_parallel(block: Block) -> None:
    for op in block.ops:
        if is_work_for_one_thread(op) and not op.detail.is_ours:
            raise CannotCompile(
                "njit: on a GPU, a loop over the elements of arrays must be a prange loop or lie within one; "
                f"use prange, or move the tensors to the CPU\n{op.place}"
            )
        if op.detail is None or getattr(op.detail, "parallel", None) is None:
            for inner in op.blocks:
                _require_parallel(inner)
