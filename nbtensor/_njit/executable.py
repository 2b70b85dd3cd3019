"""From programs to the machine code of one call: its sweeps, and the tasks or kernels that they launch."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import added_product
from nbtensor._kernels.scalar import polygamma
from nbtensor._kernels.scalar.program import define
from nbtensor._njit.launches import with_launches
from nbtensor._njit.program import Program
from nbtensor._njit.source import CALLEE_WORDS, Tables, source_of
from nbtensor._njit.versioning import versioned
from nbtensor._runtime import hints, native, workspace
from nbtensor._runtime.jit import Function

Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Executable:
    """`programs` are named, and share their memory: a plain one, or a forward and a reverse sweep."""

    def __init__(self, programs: dict[str, Program], on_gpu: bool) -> None:
        self.tables, self.on_gpu, self.sources = Tables(), on_gpu, dict[str, str]()
        for name, program in programs.items():
            program = with_launches(program, on_gpu, saves=len(programs) > 1)
            self.sources[name] = source_of(program if on_gpu else versioned(program), name, self.tables, on_gpu)
        first = next(iter(programs.values()))
        self.results = [(pointer.dtype, len(shape)) for pointer, shape in first.results]
        self.calls_blas = any(x not in self.tables.tasks for x in self.tables.callees)
        self._entries: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "\n\n\n".join([*self.sources.values(), *self.tables.tasks])

    def entry(self, name: str) -> Any:
        """The C function of `(state, words, callees)`, which is compiled at its first use."""
        if name not in self._entries:
            self._entries[name] = Entry(_address(self.sources[name]))
        return self._entries[name]

    @functools.cached_property
    def callees(self) -> Array:
        table = np.zeros((len(self.tables.callees), CALLEE_WORDS), int64)
        for row, name in zip(table, self.tables.callees, strict=True):
            row[:] = _address(name) if name in self.tables.tasks else added_product.addresses(np.dtype(name))
        return table


def _address(source: str) -> int:
    return native.load(source, lambda: hints.scalar_code(function_of(source)), native.DIRECT)


def function_of(source: str, *modules: Any) -> Function:
    """The compiler reads the text. Python does not, since it has a limit on nested loops."""
    names = {key: x for module in (polygamma, workspace, hints, *modules) for key, x in vars(module).items() if key[0] != "_"}
    function = define(source[len("def ") : source.index(":\n")], ["pass"], **names)
    function.source = source
    return function
