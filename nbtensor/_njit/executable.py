"""Compiling the machine code of one call: its sweeps, and the tasks or kernels that they launch."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import added_product
from nbtensor._kernels.scalar.program import define
from nbtensor._njit.callback import CALLBACK_ADDRESS
from nbtensor._njit.codegen import CALLEE_WORDS, SharedTables, generate_source
from nbtensor._njit.launches import with_launches
from nbtensor._njit.program import LoopProgram
from nbtensor._njit.versioning import versioned
from nbtensor._runtime import hints, native, workspace
from nbtensor._runtime.jit import Function
from nbtensor._runtime.kernel import address

SPARE_WORDS = 256  # the initial arena, from which small arrays are allocated with no call to Python

_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Executable:
    """The code of `programs`, which share their memory: "forward" and, for a gradient, "reverse".

    A call's state array holds the fields of `_runtime.workspace`, then the arguments and results from index
    `words`, and then the initial arena from index `spare`.
    """

    def __init__(self, programs: dict[str, LoopProgram], on_gpu: bool) -> None:
        self.tables = tables = SharedTables()
        self.sources: dict[str, str] = {}
        self.arguments: dict[str, struct.Struct] = {}
        for name, program in programs.items():
            codes = "".join("d" if x.dtype.kind == "f" else "q" for x in program.numbers)
            self.arguments[name] = struct.Struct(f"{len(program.buffers)}q{codes}")
            program = with_launches(program, on_gpu, saves=len(programs) > 1)
            self.sources[name] = generate_source(
                program if on_gpu else versioned(program), name, tables, on_gpu
            )
        results = programs["forward"].results
        stops = [*itertools.accumulate((1 + len(x.shape) for x in results), initial=0)]
        self.results = [(stops[k], stops[k + 1], x.pointer.dtype) for k, x in enumerate(results)]
        self.returned = struct.Struct(f"{stops[-1]}q")
        self.words = workspace.OWN + tables.context_words
        self.spare = self.words + max(x.size for x in self.arguments.values()) // 8 + stops[-1]
        self.uses_pool = bool(tables.tasks) and not on_gpu
        self.calls_blas = any(x not in tables.tasks for x in tables.callees)
        self._entries: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "\n\n\n".join([*self.sources.values(), *self.tables.tasks])

    def entry(self, name: str) -> Any:
        """Return the C function of `(state, words, callees)` for a program, and compile it on first use."""
        if name not in self._entries:
            self._entries[name] = _ENTRY_POINT(_address(self.sources[name]))
        return self._entries[name]

    @functools.cached_property
    def first_state(self) -> Array:
        state = np.zeros(self.spare + SPARE_WORDS, int64)
        state[workspace.SERVICE] = CALLBACK_ADDRESS
        state[workspace.REFILL] = workspace.refill()
        state[workspace.RENEW] = workspace.renew()
        return state

    @functools.cached_property
    def callees(self) -> int:
        """The address of the table of the tasks and matrix products that the code calls."""
        table = np.zeros((len(self.tables.callees), CALLEE_WORDS), int64)
        for row, name in zip(table, self.tables.callees, strict=True):
            row[:] = _address(name) if name in self.tables.tasks else added_product.addresses(np.dtype(name))
        # Threads that race here all keep the same table.
        return address(vars(self).setdefault("_table", table))


def _address(source: str) -> int:
    return native.load(source, lambda: hints.scalar_code(function_of(source)), native.DIRECT)


def function_of(source: str, *modules: Any) -> Function:
    """Return a stub that carries `source` to the compiler.

    Python never compiles the source itself, because Python limits how deeply loops may nest.
    """
    names = {
        key: x for module in (workspace, hints, *modules) for key, x in vars(module).items() if key[0] != "_"
    }
    function = define(source[len("def ") : source.index(":\n")], ["pass"], **names)
    function.source = source
    return function
