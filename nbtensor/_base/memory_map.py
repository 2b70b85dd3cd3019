"""Mapping a file without keeping a descriptor.

Before Python 3.13, `mmap.mmap` holds a duplicate of its descriptor, and macOS allows a process only 256.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from ctypes import c_int, c_size_t, c_ssize_t, c_uint32, c_void_p

import numpy as np

from nbtensor._base.dtypes import Array

MAP_FAILED = c_void_p(-1).value
GENERIC_READ, SHARE_ALL = 1 << 31, 7  # on Windows: an access right, and what other handles may do


class MemoryMap:
    """The first `size` bytes of a file on POSIX, for `np.asarray`. They are unmapped with their last view."""

    def __init__(self, descriptor: int, size: int, writeable: bool) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writeable else 0)
        self.address: int = _libc().mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
        if self.address == MAP_FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, not writeable),
        }
        # Other threads and exit handlers may still read the memory while the interpreter shuts down.
        weakref.finalize(self, _libc().munmap, self.address, size).atexit = False


def read_only(descriptor: int, size: int) -> Array:
    """The first `size` bytes of a file, which may then be closed."""
    if sys.platform == "win32":  # a mapping holds a handle there, but a process may have millions
        with open(_renamable(descriptor), "rb", buffering=0) as file:
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(MemoryMap(descriptor, size, writeable=False))


if sys.platform == "win32":
    import msvcrt

    def _renamable(descriptor: int) -> int:
        """Another descriptor of the file, which unlike Python's lets it be renamed and deleted meanwhile."""
        reopen = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
        reopen.argtypes, reopen.restype = (c_void_p, c_uint32, c_uint32, c_uint32), c_ssize_t
        if (handle := reopen(msvcrt.get_osfhandle(descriptor), GENERIC_READ, SHARE_ALL, 0)) == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes, libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t), c_void_p
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc
