"""Finding the undefined symbols of an object file, and resolving them in the C library.

Left to itself, LLVM searches a global table that Numba fills, and then the whole process. On Windows that
finds either of two C runtimes, whose results differ in the last bits. A symbol that it does not find becomes
a jump to address 0.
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
WINDOWS_NAMES = {"hypotf": "_hypotf"}  # the C headers define `hypotf` inline
LINKER_DEFINED = {"_GLOBAL_OFFSET_TABLE_", ".TOC."}

ELF_SYMBOL_TABLE, MACH_O_SYMBOL_TABLE = 2, 2  # the type of that section, and of that load command
MACH_O_UNDEFINED = 1  # the type of a symbol that is external and in no section


def undefined(code: bytes) -> set[str]:
    """The C names that a 64-bit object file needs. For a JIT, LLVM writes ELF everywhere but on macOS."""
    return set(_in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)) - LINKER_DEFINED


def address(name: str) -> int | None:
    """The address of a function of the C library, or None. Other loaded libraries do not affect it."""
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            function = library[WINDOWS_NAMES.get(name, name) if sys.platform == "win32" else name]
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    """The libraries to search. Each also gives the symbols of its dependencies, as libm does libc's."""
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
