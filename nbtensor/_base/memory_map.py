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
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p

import numpy as np

from nbtensor._base.dtypes import Array

MAP_FAILED = c_void_p(-1).value


class MemoryMap:
    """The first `size` bytes of a file on POSIX, for `np.asarray`. They are unmapped with their last view."""

    def __init__(self, descriptor: int, size: int, writeable: bool) -> None:
        protection = mmap.PROT_READ | mmap.PROT_WRITE * writeable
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
    if sys.platform == "win32":  # where a mapping holds a handle, of which there are millions
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(MemoryMap(descriptor, size, writeable=False))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes, libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t), c_void_p
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc
