"""The functions that object code calls by name, and their addresses in the C library.

LLVM would search the whole process, and first a table that Numba fills. On Windows that finds either of two
C runtimes, whose last bits differ. Where it finds nothing, the code would jump to address 0.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Iterator

# On Windows, the Universal C Runtime is Python's own, and ntdll has the probe for large stack frames.
LIBRARIES = {
    "win32": ("ucrtbase", "ntdll"),
    "darwin": ("/usr/lib/libSystem.B.dylib",),
    "linux": ("libm.so.6",),
}
ON_WINDOWS = {"hypotf": "_hypotf"}  # which its headers define inline
OF_THE_LINKER = {"_GLOBAL_OFFSET_TABLE_", ".TOC."}

ELF_SYMBOL_TABLE, MACH_O_SYMBOL_TABLE = 2, 2  # the type of that section, and of that load command
MACH_O_UNDEFINED = 1  # the type of a symbol that is external and in no section


def undefined(code: bytes) -> set[str]:
    """The C names that a 64-bit object file needs. For a JIT, LLVM writes ELF everywhere but on macOS."""
    return set(_in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)) - OF_THE_LINKER


def address(name: str) -> int | None:
    """Of a function of the C library, whatever else the process has loaded."""
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            function = library[ON_WINDOWS.get(name, name) if sys.platform == "win32" else name]
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """A library also gives the symbols of those that it needs, as libm does libc's."""
    try:
        return [ctypes.CDLL(name) for name in LIBRARIES[sys.platform]]
    except (KeyError, OSError):
        return [ctypes.CDLL(None)]


def _in_elf(code: bytes) -> Iterator[str]:
    first, header_size, count = struct.unpack_from("=40xQ10xHH", code)
    sections = [struct.unpack_from("=4xI16xQQI", code, first + k * header_size) for k in range(count)]
    for kind, start, size, strings in sections:
        if kind == ELF_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("=I2xH16x", code[start : start + size]):
                if name and not section:
                    yield _string(code, sections[strings][1] + name)


def _in_mach_o(code: bytes) -> Iterator[str]:
    (commands,), place = struct.unpack_from("=16xI", code), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("=II", code, place)
        if kind == MACH_O_SYMBOL_TABLE:
            start, count, strings = struct.unpack_from("=8xIII", code, place)
            for name, flags in struct.iter_unpack("=IB11x", code[start : start + 16 * count]):
                if flags == MACH_O_UNDEFINED:
                    yield _string(code, strings + name).removeprefix("_")
        place += size


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
